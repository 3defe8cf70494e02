//! A plan behind the back-end traits.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use qcc_backend::{EmittedFile, Error, Executor, Program, StepProfile};
use qcc_ir::{OpError, Tensor};

use crate::device::{Instance, Loaded};
use crate::emit;
use crate::emulator::Emulator;
use crate::error::CudaError;
use crate::gpu::Gpu;
use crate::plan::{Plan, Port, Space};

/// Where a program runs.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Target {
    Gpu,
    Emulator { shuffle_seed: Option<u64> },
}

pub(crate) struct CudaProgram {
    plan: Arc<Plan>,
    target: Target,
    /// Filled by the first executor, so that writing the files needs no device.
    loaded: Mutex<Option<Box<dyn Loaded>>>,
}

impl CudaProgram {
    pub fn new(plan: Plan, target: Target) -> Self {
        Self { plan: Arc::new(plan), target, loaded: Mutex::new(None) }
    }

    fn load(&self) -> Result<Box<dyn Loaded>, CudaError> {
        Ok(match self.target {
            Target::Gpu => Box::new(Gpu::load(self.plan.clone())?),
            Target::Emulator { shuffle_seed } => Box::new(Emulator::load(self.plan.clone(), shuffle_seed)?),
        })
    }
}

impl From<CudaError> for Error {
    fn from(error: CudaError) -> Self {
        Self::Failed(error.to_string())
    }
}

impl Program for CudaProgram {
    fn executor(self: Arc<Self>) -> Result<Box<dyn Executor>, Error> {
        let mut slot = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        let loaded = match slot.take() {
            Some(loaded) => loaded,
            None => self.load()?,
        };
        let instance = slot.insert(loaded).instance()?;
        Ok(Box::new(CudaExecutor { plan: self.plan.clone(), instance, staging: Vec::new() }))
    }

    fn files(&self) -> Vec<EmittedFile> {
        emit::files(&self.plan)
    }
}

struct CudaExecutor {
    plan: Arc<Plan>,
    instance: Box<dyn Instance>,
    /// Where an output lands on its way from the device.
    staging: Vec<u8>,
}

impl CudaExecutor {
    fn upload(&mut self, inputs: &[Tensor]) -> Result<(), Error> {
        if inputs.len() != self.plan.inputs.len() {
            return Err(OpError::mismatch("the number of inputs", self.plan.inputs.len(), inputs.len())
                .at("inputs")
                .into());
        }
        for (port, input) in self.plan.inputs.iter().zip(inputs) {
            if input.ty() != port.ty {
                return Err(OpError::mismatch("the input", port.ty.summary(), input.ty().summary())
                    .at(&port.name)
                    .into());
            }
            if !input.is_empty() {
                self.instance.write(port.region, input.bytes())?;
            }
        }
        Ok(())
    }

    /// Reports anything that a kernel found wrong in the last run.
    fn check_status(&mut self) -> Result<(), Error> {
        let mut status = [0; 4];
        if !self.plan.checks.is_empty() {
            self.instance.read(Plan::STATUS, &mut status)?;
        }
        let failed = (u32::from_le_bytes(status) as usize).checked_sub(1).and_then(|index| self.plan.checks.get(index));
        let Some(check) = failed else { return Ok(()) };
        self.instance.write(Plan::STATUS, &[0; 4])?;
        Err(OpError::Invalid(check.cause.clone()).at(&check.node).into())
    }

    fn download(&mut self, port: &Port) -> Result<Tensor, Error> {
        let bytes = match port.region.space {
            _ if port.region.bytes == 0 => &[],
            Space::Constants => &self.plan.constants[port.region.range()],
            Space::Arena => {
                self.staging.resize(self.staging.len().max(port.region.bytes), 0);
                self.instance.read(port.region, &mut self.staging[..port.region.bytes])?;
                &self.staging[..port.region.bytes]
            }
        };
        let shape = port.ty.fixed_shape().unwrap_or_default();
        Ok(Tensor::from_bytes(port.ty.elem.clone(), &shape, bytes).map_err(|cause| cause.at(&port.name))?)
    }
}

impl Executor for CudaExecutor {
    fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>, Error> {
        self.upload(inputs)?;
        self.instance.run()?;
        self.check_status()?;
        self.plan.clone().outputs.iter().map(|port| self.download(port)).collect()
    }

    fn profile(&mut self, inputs: &[Tensor]) -> Result<Vec<StepProfile>, Error> {
        self.upload(inputs)?;
        let times: Vec<Duration> = self.instance.run_timed()?;
        self.check_status()?;
        let steps = self.plan.kernels.iter().zip(times).map(|(kernel, time)| {
            let mut step = StepProfile::new(&kernel.node, kernel.operator, &kernel.name, time);
            step.macs = kernel.macs;
            step
        });
        Ok(steps.collect())
    }
}
