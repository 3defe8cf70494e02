//! The layers that multiply rows by a constant matrix.

use indexmap::IndexMap;
use ndarray::{ArrayView2, ShapeBuilder};
use qcc_ir::ops::{Concat, Conv, FakeQuant, Input, MatMul, Padding};
use qcc_ir::{Clamp, ElemType, Graph, Node, NodeId, Tensor, Value};

use crate::quantize::has_attention;

/// A matmul with constant `f32` weights, or a 1×1 convolution, which is the same thing.
pub(super) struct Layer {
    pub node: NodeId,
    pub clamp: Clamp,
    /// The constant that holds the weights.
    pub source: Value,
    tensor: Tensor,
    shape: [usize; 2],
    /// Whether the constant holds one column after another.
    pub by_column: bool,
}

impl Layer {
    fn of(graph: &Graph, id: NodeId) -> Option<Self> {
        Self::with_weights(graph, id, graph[id].operand(1)?)
    }

    fn with_weights(graph: &Graph, id: NodeId, source: Value) -> Option<Self> {
        let node = &graph[id];
        let tensor =
            graph.constant(source).filter(|tensor| *tensor.elem() == ElemType::F32 && !tensor.is_empty())?.clone();
        let (clamp, by_column) = match (node.op_as::<MatMul>(), node.op_as::<Conv>()) {
            (Some(matmul), _) if tensor.rank() == 2 => (matmul.clamp, matmul.transpose_b),
            (_, Some(conv)) if is_pointwise(conv, tensor.shape()) => (conv.clamp, true),
            _ => return None,
        };
        let (first, last) = (tensor.shape()[0], tensor.shape()[tensor.rank() - 1]);
        let shape = if by_column { [first, last] } else { [last, first] };
        Some(Self { node: id, clamp, source, tensor, shape, by_column })
    }

    /// The weights as `[columns, depth]`.
    pub fn weights(&self) -> ArrayView2<'_, f32> {
        let values = self.tensor.as_slice().expect("the weights are f32");
        ArrayView2::from_shape(self.shape.set_f(!self.by_column), values).expect("the shape is the tensor's")
    }
}

/// Whether the node multiplies rows by a constant matrix, perhaps behind a fake-quant.
pub fn can_be_dynamic(graph: &Graph, id: NodeId) -> bool {
    let Some(weights) = graph[id].operand(1) else { return false };
    let rounded = graph[weights.node()].operand(0).filter(|_| graph[weights.node()].is::<FakeQuant>());
    Layer::with_weights(graph, id, rounded.unwrap_or(weights)).is_some()
}

fn is_pointwise(conv: &Conv, weights: &[usize]) -> bool {
    let is_unpadded = !matches!(conv.window.padding, Padding::Explicit(pads) if pads != [0; 4]);
    conv.groups == 1
        && conv.window.stride == [1, 1]
        && is_unpadded
        && weights[1..weights.len() - 1].iter().all(|&size| size == 1)
}

/// The layers that read each value, in the graph's order.
pub(super) fn layers_by_input(graph: &Graph) -> IndexMap<Value, Vec<Layer>> {
    let mut groups = IndexMap::<_, Vec<_>>::new();
    for id in graph.live_order() {
        if let Some((layer, input)) = Layer::of(graph, id).zip(graph[id].operand(0)) {
            groups.entry(input).or_default().push(layer);
        }
    }
    groups
}

/// Whether the model has attention, and joins new values to an input of a free length that it then returns.
pub(super) fn keeps_a_cache(graph: &Graph) -> bool {
    let is_past = |value: Value| {
        let ty = graph.ty(value);
        graph[value.node()].is::<Input>() && ty.elem.is_float() && ty.rank() >= 3 && ty.fixed_shape().is_none()
    };
    let extends_the_past = |node: &Node| node.is::<Concat>() && node.present_operands().any(is_past);
    has_attention(graph) && graph.outputs().iter().any(|output| extends_the_past(&graph[output.value.node()]))
}
