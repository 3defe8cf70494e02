//! The step for a node that has no kernel.

use qcc_backend::Error;
use qcc_ir::{Graph, Node, NodeId, Rounding, Tensor, Value, evaluate_node, interpret};

use crate::context::Context;
use crate::step::{Planned, Resources, TensorStep};

pub(crate) const NAME: &str = "reference";

#[derive(Clone)]
struct Evaluate {
    node: Node,
    rounding: Rounding,
}

pub(crate) fn reads(cx: &Context<'_>, id: NodeId) -> Vec<Value> {
    cx.graph[id].present_operands().filter(|&value| !cx.is_constant(value)).collect()
}

pub(crate) fn plan(cx: &Context<'_>, id: NodeId) -> Planned {
    cx.analysis.remarks.note_reference(&cx.graph[id]);
    by_evaluation(NAME, cx, id)
}

/// The operator's own evaluation as a step. Under another name than [`NAME`], it is one that no kernel would beat.
pub(crate) fn by_evaluation(kernel: &'static str, cx: &Context<'_>, id: NodeId) -> Planned {
    let step = Evaluate { node: cx.graph[id].clone(), rounding: cx.graph.rounding() };
    Planned::on_tensors(kernel, cx.graph[id].present_operands(), move || step.clone())
}

impl TensorStep for Evaluate {
    fn run(&mut self, reads: &[Tensor], _: &mut Resources) -> Result<Vec<Tensor>, Error> {
        let mut reads = reads.iter();
        let operands: Vec<_> = self.node.operands().iter().map(|slot| slot.and_then(|_| reads.next())).collect();
        Ok(evaluate_node(&self.node, &operands, self.rounding)?)
    }
}

/// A whole graph, by reference.
pub(crate) struct Interpret(pub Graph);

impl TensorStep for Interpret {
    fn run(&mut self, reads: &[Tensor], _: &mut Resources) -> Result<Vec<Tensor>, Error> {
        Ok(interpret(&self.0, reads)?)
    }
}
