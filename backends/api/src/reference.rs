//! The reference interpreter as a back end.

use std::sync::Arc;
use std::time::Instant;

use qcc_ir::{Graph, Tensor, interpret, interpret_with};

use crate::{Backend, CompileOptions, Error, Executor, Program, StepProfile};

/// Runs every node by its reference evaluation: slowly, and by definition correctly.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reference;

struct Interpreted(Graph);

impl Backend for Reference {
    fn name(&self) -> &str {
        "reference"
    }

    fn compile(&self, graph: &Graph, _: &CompileOptions) -> Result<Arc<dyn Program>, Error> {
        Ok(Arc::new(Interpreted(graph.clone())))
    }
}

impl Program for Interpreted {
    fn executor(self: Arc<Self>) -> Result<Box<dyn Executor>, Error> {
        Ok(Box::new(self))
    }
}

impl Executor for Arc<Interpreted> {
    fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>, Error> {
        Ok(interpret(&self.0, inputs)?)
    }

    fn profile(&mut self, inputs: &[Tensor]) -> Result<Vec<StepProfile>, Error> {
        let (mut steps, mut start) = (Vec::new(), Instant::now());
        interpret_with(&self.0, inputs, |id, _| {
            let node = &self.0[id];
            if !node.operands().is_empty() {
                steps.push(StepProfile::new(node.name(), node.op().name(), "reference", start.elapsed()));
            }
            start = Instant::now();
        })?;
        Ok(steps)
    }
}
