//! Fusion that only saves time. It changes no bit of an integer result, and is never stored in a graph.

use qcc_ir::ops::{Binary, BinaryKind, Conv, MatMul};
use qcc_ir::{Graph, NodeId, Value};

/// An add that a conv or matmul can do as it stores its result, which then never reaches memory.
///
/// A fused integer kernel must keep both roundings: first to the product's grid, then the add's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ResidualAdd {
    /// The conv or matmul, whose result only the add reads.
    pub product: NodeId,
    /// The add's other operand, which has the same shape.
    pub addend: Value,
    /// Which operand of the add the product is: 0 or 1.
    pub side: usize,
}

impl ResidualAdd {
    /// The ways, at most two, in which node `add` is such an add. See [`schedule`](crate::schedule) for how to fuse it.
    pub fn candidates(graph: &Graph, add: NodeId) -> impl Iterator<Item = Self> + '_ {
        let is_add = graph[add].op_as::<Binary>().is_some_and(|op| op.kind == BinaryKind::Add);
        (0..2).filter(move |_| is_add).filter_map(move |side| {
            let (result, addend) = (graph[add].operand(side)?, graph[add].operand(1 - side)?);
            let is_product = graph[result.node()].is::<Conv>() || graph[result.node()].is::<MatMul>();
            let same_shape = graph.ty(result).fixed_shape()? == graph.ty(addend).fixed_shape()?;
            let fuses = is_product && same_shape && graph.only_reader(result) == Some(add);
            fuses.then_some(Self { product: result.node(), addend, side })
        })
    }
}
