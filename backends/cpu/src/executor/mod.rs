//! Runs a plan's steps over an arena.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use qcc_backend::{Error, Executor, StepProfile};
use qcc_ir::{OpError, Tensor};
use qcc_kernels::pool::{Pool, Scratch};
use smallvec::SmallVec;

use crate::plan::{PlacedStep, Plan, Slot};
use crate::step::Io;

pub(crate) struct CpuExecutor {
    plan: Arc<Plan>,
    arena: Scratch,
    workspace: Scratch,
    pool: Pool,
}

impl CpuExecutor {
    pub fn new(plan: Arc<Plan>) -> Result<Self, Error> {
        let arena = Scratch::try_new(plan.arena_size).ok_or_else(|| {
            let needed = plan.arena_size >> 20;
            Error::Failed(format!(
                "there is not enough memory for {needed} MiB of tensors; try a smaller input or batch"
            ))
        })?;
        Ok(Self { arena, workspace: Scratch::default(), pool: Pool::new(plan.threads), plan })
    }

    fn run_steps(&mut self, inputs: &[Tensor], mut after_step: impl FnMut(&PlacedStep)) -> Result<(), Error> {
        check_inputs(&self.plan, inputs)?;
        let arena = self.arena.slice(self.plan.arena_size);
        for step in &self.plan.steps {
            run_step(step, inputs, arena, &mut self.workspace, &mut self.pool)
                .map_err(|cause| cause.at(&step.label.node))?;
            after_step(step);
        }
        Ok(())
    }
}

impl Executor for CpuExecutor {
    fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>, Error> {
        self.run_steps(inputs, |_| {})?;
        let arena = &*self.arena.slice::<u8>(self.plan.arena_size);
        let outputs = self.plan.outputs.iter().map(|(slot, ty, shape)| {
            let bytes = resolve(slot, inputs, |range| &arena[range]);
            Tensor::from_bytes(ty.elem.clone(), shape, bytes).map_err(|cause| cause.at("outputs").into())
        });
        outputs.collect()
    }

    fn profile(&mut self, inputs: &[Tensor]) -> Result<Vec<StepProfile>, Error> {
        let mut profile: Vec<_> = self.plan.steps.iter().map(|step| step.label.clone()).collect();
        let (mut rows, mut start) = (profile.iter_mut(), Instant::now());
        self.run_steps(inputs, |_| {
            let end = Instant::now();
            rows.next().expect("a row for each step").time = end - std::mem::replace(&mut start, end);
        })?;
        Ok(profile)
    }
}

fn check_inputs(plan: &Plan, inputs: &[Tensor]) -> Result<(), qcc_ir::Error> {
    if inputs.len() != plan.inputs.len() {
        return Err(OpError::mismatch("the number of inputs", plan.inputs.len(), inputs.len()).at("inputs"));
    }
    for ((name, ty), tensor) in plan.inputs.iter().zip(inputs) {
        let same_shape =
            ty.rank() == tensor.rank() && ty.shape.iter().zip(tensor.shape()).all(|(dim, &size)| dim.is(size));
        if !same_shape || ty.elem != *tensor.elem() {
            return Err(OpError::mismatch("the input", ty.summary(), tensor.ty().summary()).at(name));
        }
    }
    Ok(())
}

fn resolve<'a>(slot: &'a Slot, inputs: &'a [Tensor], arena: impl FnOnce(Range<usize>) -> &'a [u8]) -> &'a [u8] {
    match slot {
        Slot::Input(index) => inputs[*index].bytes(),
        Slot::Constant(tensor) => tensor.bytes(),
        Slot::Arena(range) => arena(range.clone()),
    }
}

fn run_step(
    step: &PlacedStep,
    inputs: &[Tensor],
    mut arena: &mut [u8],
    workspace: &mut Scratch,
    pool: &mut Pool,
) -> Result<(), OpError> {
    // The results are cut out of the arena. Each operand lies whole in one of the pieces that are left.
    let mut outputs: SmallVec<[&mut [u8]; 8]> = step.writes.iter().map(|_| &mut [][..]).collect();
    let (mut pieces, mut start) = (SmallVec::<[(usize, &[u8]); 9]>::new(), 0);
    for (index, range) in &step.writes {
        let (before, rest) = arena.split_at_mut(range.start - start);
        (outputs[*index], arena) = rest.split_at_mut(range.len());
        pieces.push((start, before));
        start = range.end;
    }
    pieces.push((start, arena));
    let in_arena = |range: Range<usize>| {
        let (start, piece) = *pieces.iter().rfind(|(start, _)| *start <= range.start).expect("the first starts at 0");
        &piece[range.start - start..range.end - start]
    };
    let mut operands = SmallVec::<[&[u8]; 64]>::new();
    operands.extend(step.reads.iter().map(|slot| resolve(slot, inputs, in_arena)));
    step.step.run(Io { inputs: &operands, outputs: &mut outputs, workspace, pool })
}
