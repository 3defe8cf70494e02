//! One executor's way through a plan. Only what depends on a size that has changed is worked out again.

use std::sync::Arc;
use std::time::Instant;

use qcc_backend::{Error, StepProfile};
use qcc_ir::ops::Concat;
use qcc_ir::{OpError, Tensor};
use smallvec::SmallVec;

use super::bind::{Running, bind, infer, measure};
use super::memory::{Buffer, Kept, Memory};
use crate::context::Context;
use crate::plan::{Action, Place, Plan, Stage};
use crate::step::{Io, Resources, Step, TensorStep};

/// A plan, with working memory and the steps for the sizes that ran last.
pub(crate) struct Frame {
    plan: Arc<Plan>,
    memory: Memory,
    /// One for each stage.
    running: Vec<Running>,
}

impl Frame {
    pub fn new(plan: Arc<Plan>) -> Self {
        Self { memory: Memory::new(&plan), running: plan.stages.iter().map(Running::at_first).collect(), plan }
    }

    fn take_shapes(&mut self, inputs: &[Tensor]) -> Result<(), Error> {
        let graph = self.plan.analysis.context().graph;
        let fits = |(&number, tensor): (&usize, &Tensor)| {
            let ty = &self.plan.entries[number].ty;
            let mut sizes = ty.shape.iter().zip(tensor.shape());
            ty.elem == *tensor.elem()
                && ty.rank() == tensor.rank()
                && sizes.all(|(dim, &size)| dim.fixed().is_none_or(|own| own == size))
        };
        if inputs.len() != self.plan.inputs.len() || !self.plan.inputs.iter().zip(inputs).all(fits) {
            graph.check_inputs(inputs)?;
        }
        for (input, (&number, tensor)) in self.plan.inputs.iter().zip(inputs).enumerate() {
            match &self.memory.kept[input] {
                Some(kept) => self.memory.set_type(number, kept.entry.ty.clone()),
                None => self.memory.set_shape(number, tensor.shape()),
            }
        }
        Ok(())
    }

    /// Runs the plan, and leaves its outputs where they are. An input that is [kept](Self::keep) is not read.
    pub fn compute(&mut self, inputs: &[Tensor], resources: &mut Resources) -> Result<(), Error> {
        self.take_shapes(inputs)?;
        self.run_actions(inputs, resources)
    }

    pub fn output_count(&self) -> usize {
        self.plan.outputs.len()
    }

    /// A copy of an output of the run that had `inputs`.
    pub fn output(&self, output: usize, inputs: &[Tensor]) -> Result<Tensor, Error> {
        Ok(self.memory.tensor(&self.plan.outputs[output], inputs).map_err(|cause| cause.at("outputs"))?)
    }

    /// The buffer of `output`, if that is `input` and then more.
    fn lengthening(&self, input: usize, output: usize) -> Option<usize> {
        let Place::Buffer(buffer) = self.plan.outputs[output].place else { return None };
        let graph = self.plan.analysis.context().graph;
        let is_same_form = graph.producer::<Concat>(graph.outputs()[output].value).is_some();
        (is_same_form && self.plan.lengthened.get(&buffer) == Some(&input)).then_some(buffer)
    }

    pub fn can_keep(&self, input: usize, output: usize) -> bool {
        self.lengthening(input, output).is_some()
    }

    /// Makes `output`, as it now is, the `input` of later runs.
    pub fn keep(&mut self, input: usize, output: usize) {
        let entry = self.memory.entries[self.plan.outputs[output].number].clone();
        self.memory.kept[input] = self.lengthening(input, output).map(|buffer| Kept { buffer, entry });
    }

    /// A copy of `input`, if it is kept.
    pub fn kept(&self, input: usize) -> Option<Result<Tensor, Error>> {
        let Kept { buffer, entry } = self.memory.kept[input].as_ref()?;
        let bytes = self.memory.buffers[*buffer].bytes(entry.bytes);
        let tensor = Tensor::from_bytes(entry.ty.elem.clone(), &entry.ty.fixed_shape()?, bytes);
        Some(tensor.map_err(|cause| cause.at("state").into()))
    }

    fn run_actions(&mut self, inputs: &[Tensor], resources: &mut Resources) -> Result<(), Error> {
        let Self { plan, memory, running } = self;
        let cx = plan.analysis.context();
        for action in &plan.actions {
            match action {
                Action::Infer(node) | Action::Measure(node)
                    if !memory.any_changed(node.operands.iter().flatten().copied()) => {}
                Action::Infer(node) => {
                    infer(&cx, node, memory)?;
                }
                Action::Measure(node) => {
                    let tensor = measure(&cx, node, memory)?;
                    memory.set_known(node.result, tensor);
                }
                Action::Look(value) => {
                    let tensor = memory.tensor(value, inputs).map_err(Error::failed)?;
                    memory.set_known(value.number, tensor);
                }
                Action::Run(index) => {
                    let turn = Turn { cx, stage: &plan.stages[*index], inputs, memory, resources };
                    turn.take(&mut running[*index])?;
                }
            }
        }
        memory.forget_changes();
        Ok(())
    }
}

impl TensorStep for Frame {
    fn run(&mut self, inputs: &[Tensor], resources: &mut Resources) -> Result<Vec<Tensor>, Error> {
        self.compute(inputs, resources)?;
        (0..self.output_count()).map(|output| self.output(output, inputs)).collect()
    }
}

/// One stage's part in a run.
struct Turn<'a> {
    cx: Context<'a>,
    stage: &'a Stage,
    inputs: &'a [Tensor],
    memory: &'a mut Memory,
    resources: &'a mut Resources,
}

impl Turn<'_> {
    fn take(mut self, running: &mut Running) -> Result<(), Error> {
        let stage = self.stage;
        let started = self.resources.profile.as_ref().map(|rows| (rows.len(), Instant::now()));
        let has_changed = self.memory.any_changed(stage.watched.iter().copied());
        if has_changed && stage.is_open {
            bind(&self.cx, stage, self.memory, running)?;
        }
        if self.is_lengthened_in_place() {
            self.append().map_err(|cause| self.blame(cause))?;
        } else if has_changed || !stage.is_steady {
            match running {
                Running::Step(bound) => self.run_step(&*bound.step).map_err(|cause| self.blame(cause))?,
                Running::OnTensors { step, .. } => self.run_on_tensors(&mut **step)?,
                Running::Nothing => {}
            }
        }
        if has_changed && stage.is_steady {
            (stage.node.result..).take(stage.writes.len()).for_each(|number| self.memory.mark_changed(number));
        }
        // A step that runs a plan has left that plan's rows.
        if let Some((count, start)) = started
            && let Some(rows) = self.resources.profile.as_mut().filter(|rows| rows.len() == count)
        {
            let shown = &self.cx.graph[stage.planned.shown_as.unwrap_or(stage.node.id)];
            let kernel = running.kernel().to_owned() + stage.planned.suffix;
            let mut row = StepProfile::new(shown.name(), shown.op().name(), kernel, start.elapsed());
            row.macs = running.macs();
            rows.push(row);
        }
        Ok(())
    }

    fn blame(&self, cause: OpError) -> Error {
        cause.at(self.cx.graph[self.stage.planned.shown_as.unwrap_or(self.stage.node.id)].name()).into()
    }

    fn is_lengthened_in_place(&self) -> bool {
        let kept = self.stage.lengthens.and_then(|input| self.memory.kept[input].as_ref());
        kept.is_some_and(|kept| kept.buffer == self.stage.writes[0])
    }

    fn append(&mut self) -> Result<(), OpError> {
        let (stage, buffer) = (self.stage, self.stage.writes[0]);
        let mut cache = std::mem::take(&mut self.memory.buffers[buffer]);
        let len = self.memory.entries[stage.reads[0].number].bytes;
        let result = cache.append(len, self.memory.bytes(&stage.reads[1], self.inputs));
        self.memory.buffers[buffer] = cache;
        result
    }

    fn run_step(&mut self, step: &dyn Step) -> Result<(), OpError> {
        let writes = &self.stage.writes;
        let mut taken: SmallVec<[Buffer; 3]> =
            writes.iter().map(|&buffer| std::mem::take(&mut self.memory.buffers[buffer])).collect();
        let result = self.run_into(step, &mut taken);
        for (&buffer, taken) in writes.iter().zip(taken) {
            self.memory.buffers[buffer] = taken;
        }
        result
    }

    fn run_into(&mut self, step: &dyn Step, buffers: &mut [Buffer]) -> Result<(), OpError> {
        let mut outputs = SmallVec::<[&mut [u8]; 4]>::new();
        for (buffer, entry) in buffers.iter_mut().zip(&self.memory.entries[self.stage.node.result..]) {
            outputs.push(buffer.room(entry.bytes)?);
        }
        let mut inputs = SmallVec::<[&[u8]; 8]>::new();
        inputs.extend(self.stage.reads.iter().map(|value| self.memory.bytes(value, self.inputs)));
        let Resources { workspace, pool, .. } = self.resources;
        step.run(Io { inputs: &inputs, outputs: &mut outputs, workspace, pool })
    }

    fn run_on_tensors(&mut self, step: &mut dyn TensorStep) -> Result<(), Error> {
        let reads: Result<Vec<_>, _> = self.stage.reads.iter().map(|x| self.memory.tensor(x, self.inputs)).collect();
        let results = step.run(&reads.map_err(|cause| self.blame(cause))?, self.resources)?;
        self.keep(&results).map_err(|cause| self.blame(cause))
    }

    fn keep(&mut self, results: &[Tensor]) -> Result<(), OpError> {
        let types = self.cx.graph[self.stage.node.id].types();
        if results.len() != types.len() {
            return Err(OpError::mismatch("the number of results", types.len(), results.len()));
        }
        for (index, (result, ty)) in results.iter().zip(types).enumerate() {
            if !result.ty().is_compatible(ty) {
                return Err(OpError::mismatch("a result", ty.summary(), result.ty().summary()));
            }
            self.memory.set_shape(self.stage.node.result + index, result.shape());
            self.memory.buffers[self.stage.writes[index]].room(result.bytes().len())?.copy_from_slice(result.bytes());
        }
        Ok(())
    }
}
