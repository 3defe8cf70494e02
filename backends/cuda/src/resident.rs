//! State that stays in the arena from one run to the next.

use qcc_backend::{Error, StatefulExecutor};
use qcc_ir::{OpError, Tensor};

use crate::executor::CudaExecutor;
use crate::plan::{Region, Space};

pub(crate) struct Resident {
    executor: CudaExecutor,
    /// How many tensors the state has.
    count: usize,
    /// From the outputs that kernels compute to their inputs.
    copies: Vec<(Region, Region)>,
    /// The positions in the state of outputs that are a constant or another input, which a copy might overwrite.
    through_host: Vec<usize>,
}

impl Resident {
    pub fn new(mut executor: CudaExecutor, state: &[Tensor]) -> Result<Self, Error> {
        let (plan, count) = (executor.plan.clone(), state.len());
        let most = plan.inputs.len().min(plan.outputs.len());
        if count > most {
            return Err(OpError::mismatch("the number of tensors", format!("at most {most}"), count)
                .at("state")
                .into());
        }
        executor.upload(&plan.inputs[..count], state)?;
        let (mut copies, mut through_host) = (Vec::new(), Vec::new());
        for (index, (output, input)) in plan.outputs[plan.outputs.len() - count..].iter().zip(&plan.inputs).enumerate()
        {
            if output.ty != input.ty {
                let mismatch = OpError::mismatch("the next state", input.ty.summary(), output.ty.summary());
                return Err(mismatch.at(&output.name).into());
            }
            let (from, to) = (output.region, input.region);
            if from == to || from.bytes == 0 {
                continue;
            }
            if from.space == Space::Constants || plan.inputs[..count].iter().any(|other| other.region == from) {
                through_host.push(index);
            } else {
                copies.push((from, to));
            }
        }
        Ok(Self { executor, count, copies, through_host })
    }
}

impl StatefulExecutor for Resident {
    fn step(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>, Error> {
        let (plan, executor) = (self.executor.plan.clone(), &mut self.executor);
        executor.upload(&plan.inputs[self.count..], inputs)?;
        executor.instance.run()?;
        executor.check_status()?;
        // Everything is read before the state changes, since an output may be a view of it.
        let (results, next) = plan.outputs.split_at(plan.outputs.len() - self.count);
        let outputs = results.iter().map(|port| executor.download(port)).collect::<Result<_, _>>()?;
        let passed = self.through_host.iter().map(|&index| executor.download(&next[index]));
        for (&index, tensor) in self.through_host.iter().zip(passed.collect::<Result<Vec<_>, _>>()?) {
            executor.instance.write(plan.inputs[index].region, tensor.bytes())?;
        }
        self.copies.iter().try_for_each(|&(from, to)| executor.instance.copy(from, to))?;
        Ok(outputs)
    }

    fn state(&mut self) -> Result<Vec<Tensor>, Error> {
        self.executor.plan.clone().inputs[..self.count].iter().map(|port| self.executor.download(port)).collect()
    }
}
