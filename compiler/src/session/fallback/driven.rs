//! A branch or a loop that the CPU decides, while its bodies go to the preferred back end.

use std::collections::HashMap;
use std::sync::Arc;

use qcc_backend::{EmittedFile, Error, Executor, Program, StepProfile};
use qcc_ir::{Graph, NodeId, OpError, Tensor, Value, evaluate_node};

use super::WithFallback;
use super::sized_late::{SizedLate, is_heavy};

/// Whether the node has bodies that do enough work to be worth programs of their own.
pub(super) fn has_heavy_bodies(graph: &Graph, id: NodeId) -> bool {
    let mut graphs = graph[id].op().bodies().iter().flat_map(Graph::with_all_bodies);
    graphs.any(|body| body.live_order().into_iter().any(|id| is_heavy(body, id)))
}

pub(super) struct Driven {
    /// The one node that has bodies, and the constants that it reads.
    graph: Graph,
    order: Vec<NodeId>,
    bodies: Vec<Arc<SizedLate>>,
}

impl Driven {
    pub fn new(graph: &Graph, backend: &WithFallback, threads: usize) -> Self {
        let order = graph.live_order();
        let bodies = order.last().map_or(&[][..], |&id| graph[id].op().bodies());
        let bodies = bodies.iter().map(|body| Arc::new(SizedLate::by_shapes(body.clone(), backend, threads))).collect();
        Self { graph: graph.clone(), order, bodies }
    }
}

impl Program for Driven {
    fn executor(self: Arc<Self>) -> Result<Box<dyn Executor>, Error> {
        let bodies = self.bodies.iter().map(|body| body.clone().executor()).collect::<Result<_, _>>()?;
        Ok(Box::new(Driver { program: self, bodies }))
    }

    /// Emitted code has nothing to drive it, so there the CPU gets the bodies too.
    fn files(&self) -> Vec<EmittedFile> {
        vec![EmittedFile::new("model.qcm", qcc_formats::qcm_bytes(&self.graph))]
    }

    fn remarks(&self) -> Vec<String> {
        self.bodies.iter().flat_map(|body| body.remarks()).collect()
    }
}

struct Driver {
    program: Arc<Driven>,
    bodies: Vec<Box<dyn Executor>>,
}

impl Driver {
    fn run_with(
        &mut self,
        inputs: &[Tensor],
        mut run: impl FnMut(&mut dyn Executor, &[Tensor]) -> Result<Vec<Tensor>, Error>,
    ) -> Result<Vec<Tensor>, Error> {
        let Driven { graph, order, .. } = &*self.program;
        let mut values: HashMap<Value, Tensor> = graph.inputs().iter().copied().zip(inputs.iter().cloned()).collect();
        for &id in &order[inputs.len()..] {
            let node = &graph[id];
            let operands: Vec<_> = node.operands().iter().map(|slot| slot.map(|value| &values[&value])).collect();
            let results = if Some(&id) == order.last() {
                let mut fault = None;
                let results = node.op().drive(&operands, &mut |index, inputs| {
                    let outputs = run(&mut *self.bodies[index], inputs);
                    outputs.map_err(|error| OpError::Invalid(fault.insert(error).to_string()))
                });
                results.map_err(|cause| fault.unwrap_or_else(|| cause.at(node.name()).into()))?
            } else {
                evaluate_node(node, &operands, graph.rounding())?
            };
            values.extend(graph.results(id).into_iter().zip(results));
        }
        Ok(graph.outputs().iter().map(|output| values[&output.value].clone()).collect())
    }
}

impl Executor for Driver {
    fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>, Error> {
        self.run_with(inputs, |body, inputs| body.run(inputs))
    }

    fn profile(&mut self, inputs: &[Tensor]) -> Result<Vec<StepProfile>, Error> {
        let mut steps = Vec::new();
        self.run_with(inputs, |body, inputs| {
            steps.extend(body.profile(inputs)?);
            body.run(inputs)
        })?;
        Ok(StepProfile::summed(steps))
    }
}
