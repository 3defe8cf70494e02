//! About how long a node takes in each form. The unit is one 8-bit multiply-add of a dense layer.
//!
//! These are rough rates of the CPU kernels, and not timings, so that a model does not depend on where it was made.

use qcc_ir::ops::{Conv, FakeQuant};
use qcc_ir::{Graph, NodeId, OperandRole, Role, Value};

use crate::quantize::work::Work;

/// How a node computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Arithmetic {
    Bytes,
    /// On 16-bit data.
    Words,
    /// On bytes whose range is found at run time.
    Dynamic,
    Float,
}

/// Converting one value between a grid and float.
const CONVERSION: f64 = 20.0;
/// Each byte more in the file counts as this much time, so that a layer's weights stay small where that will do.
pub(super) const BYTE: f64 = 2.0;

#[derive(Clone, Copy)]
pub(super) struct Costs<'a> {
    pub graph: &'a Graph,
    pub work: &'a Work,
}

impl Costs<'_> {
    pub fn of(self, id: NodeId, arithmetic: Arithmetic) -> f64 {
        let is_depthwise = self.graph[id].op_as::<Conv>().is_some_and(|conv| conv.groups > 1);
        let for_a_product = match (arithmetic, is_depthwise) {
            (Arithmetic::Bytes, false) => 1.0,
            (Arithmetic::Dynamic, false) => 1.4,
            (Arithmetic::Words, false) => 1.8,
            (Arithmetic::Float, false) => 3.2,
            (Arithmetic::Bytes, true) => 3.0,
            (Arithmetic::Words, true) if self.slides(id) => 4.0,
            (Arithmetic::Words, true) => 12.0,
            (_, true) => 8.0,
        };
        let for_a_result = match arithmetic {
            Arithmetic::Bytes | Arithmetic::Float => 20.0,
            Arithmetic::Words | Arithmetic::Dynamic => 30.0,
        };
        for_a_product * self.work.multiply_adds(self.graph, id) as f64 + for_a_result * self.values(id.value())
    }

    /// Whether a depthwise convolution has one of the windows that have a fast kernel.
    fn slides(self, id: NodeId) -> bool {
        let shape = self.graph[id].operand(1).and_then(|weights| self.graph.ty(weights).fixed_shape());
        matches!(shape.as_deref(), Some([_, 3, 3, 1] | [_, 5, 5, 1]))
    }

    pub fn conversion(self, value: Value) -> f64 {
        CONVERSION * self.values(value)
    }

    fn values(self, value: Value) -> f64 {
        self.work.values(self.graph, value) as f64
    }

    pub fn whole(self, arithmetic: Arithmetic) -> f64 {
        let graph = self.graph;
        let takes_time = |id: &NodeId| !graph[*id].operands().is_empty() && graph[*id].op().role() != Role::Converts;
        graph.live_order().into_iter().filter(takes_time).map(|id| self.of(id, arithmetic)).sum::<f64>().max(1.0)
    }

    /// How many constant weights the node multiplies by.
    pub fn weight_count(self, id: NodeId) -> usize {
        let graph = self.graph;
        let mut count = 0;
        for (slot, operand) in graph[id].operands().iter().enumerate() {
            let Some(operand) = *operand else { continue };
            let stored = graph[operand.node()].operand(0).filter(|_| graph[operand.node()].is::<FakeQuant>());
            if is_weight(graph, id, slot, operand) {
                count += graph.constant(stored.unwrap_or(operand)).map_or(0, |weights| weights.len());
            }
        }
        count
    }
}

pub(super) fn is_weight(graph: &Graph, reader: NodeId, slot: usize, operand: Value) -> bool {
    matches!(graph[reader].op().operand_role(slot, graph.ty(operand)), OperandRole::Weight { .. })
}
