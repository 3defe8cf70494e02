//! Which outputs a rounding may lengthen or reorder.

use std::collections::HashSet;

use qcc_ir::ops::{
    Attention, Expand, NonMaxSuppression, NonZero, Range, Reduce, Scatter, ShapeOf, Slice, TopK, Unique,
};
use qcc_ir::{Graph, Node, NodeId, OperandRole, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::eval) enum Kind {
    /// Each value has its place.
    Fixed,
    /// The model picks its entries by their scores, as a detector does.
    Picked,
    /// The model computes its length, as it does for speech.
    Stretched,
}

/// The values of a graph that each thing holds for.
#[derive(Default)]
struct Traits {
    /// Quantizing changes it.
    noisy: HashSet<Value>,
    /// It follows a size that quantizing may change.
    resized: HashSet<Value>,
    /// It is the places of the largest scores, or is computed from them.
    ranked: HashSet<Value>,
    picked: HashSet<Value>,
}

pub(in crate::eval) fn of_outputs(graph: &Graph) -> Vec<Kind> {
    let mut traits = Traits::default();
    for id in graph.live_order() {
        traits.visit(graph, id);
    }
    let outputs = || graph.outputs().iter().map(|output| output.value);
    // A classifier's five best classes have their places. A detector's classes go with its boxes.
    let picks_any = outputs().any(|value| traits.picked.contains(&value));
    let kind = |value: Value| {
        if traits.picked.contains(&value) || (picks_any && traits.ranked.contains(&value)) {
            Kind::Picked
        } else if traits.resized.contains(&value) && graph.ty(value).element_count().is_none() {
            Kind::Stretched
        } else {
            Kind::Fixed
        }
    };
    outputs().map(kind).collect()
}

impl Traits {
    fn visit(&mut self, graph: &Graph, id: NodeId) {
        let node = &graph[id];
        let results = graph.results(id);
        let reads = |set: &HashSet<Value>| node.present_operands().any(|operand| set.contains(&operand));
        let is_indexed_by = |set: &HashSet<Value>| {
            roles(graph, node).any(|(operand, role)| role == OperandRole::Index && set.contains(&operand))
        };
        let is_layer = roles(graph, node).any(|(_, role)| matches!(role, OperandRole::Weight { .. }));
        let is_noisy = is_layer || (reads(&self.noisy) && !node.is::<ShapeOf>());
        let selects = node.is::<NonMaxSuppression>() || node.is::<NonZero>() || node.is::<Unique>();
        let takes_a_size = node.is::<Range>() || node.is::<Slice>() || node.is::<Expand>();
        let resizes = (selects && is_noisy) || (takes_a_size && is_indexed_by(&self.noisy));
        let keeps_entries = !(is_layer || forgets_entries(node));
        let is_picked =
            (selects && is_noisy) || (keeps_entries && (reads(&self.picked) || is_indexed_by(&self.ranked)));
        let is_ranked = keeps_entries && reads(&self.ranked);
        let is_resized = resizes || reads(&self.resized);

        let sets = [
            (is_noisy, &mut self.noisy),
            (is_resized, &mut self.resized),
            (is_ranked, &mut self.ranked),
            (is_picked, &mut self.picked),
        ];
        for (_, set) in sets.into_iter().filter(|(holds, _)| *holds) {
            set.extend(results.iter().copied());
        }
        if node.is::<TopK>() && is_noisy {
            self.ranked.insert(id.result(1));
        }
    }
}

fn forgets_entries(node: &Node) -> bool {
    node.is::<ShapeOf>() || node.is::<Scatter>() || node.is::<Reduce>() || node.is::<Attention>()
}

fn roles<'a>(graph: &'a Graph, node: &'a Node) -> impl Iterator<Item = (Value, OperandRole)> + 'a {
    node.operands().iter().enumerate().filter_map(move |(slot, operand)| {
        let operand = (*operand)?;
        Some((operand, node.op().operand_role(slot, graph.ty(operand))))
    })
}
