//! A weight that waits to be rounded, seen as a matrix with a row for each output channel.

use qcc_ir::ops::{Conv, FakeQuant, MatMul};
use qcc_ir::settings::{GroupLimit, Rules};
use qcc_ir::{Graph, Grid, NodeId, OpError, Tensor, Use, Value};

use super::moments::Unfolding;
use crate::quantize::flow;

pub(crate) struct Layer {
    /// The first reader's result, by its unique name.
    pub key: String,
    pub weights_name: String,
    pub fake_quant: NodeId,
    /// The nodes that multiply by these weights.
    pub readers: Vec<NodeId>,
    /// What the first reader multiplies.
    pub data: Value,
    /// The grid over the weights' whole range.
    pub grid: Grid,
    weights: Tensor,
    axis: usize,
}

impl Layer {
    /// Each constant weight behind a fake-quant that qcc chose, in order.
    pub fn all(graph: &Graph) -> Vec<Self> {
        let (names, mut seen) = (graph.unique_names(), std::collections::HashSet::new());
        let layer = |id: NodeId| {
            let (_, rounded, axis) = flow::weight(graph, id)?;
            let grid = graph.producer::<FakeQuant>(rounded).filter(|op| op.movable)?.grid.clone()?;
            let source = graph[rounded.node()].operand(0)?;
            let weights = graph
                .constant(source)
                .filter(|weights| !weights.is_empty() && grid.storage().dtype() == qcc_ir::DType::I8)?
                .clone();
            let others = graph.uses(rounded).into_iter().filter_map(|place| match place {
                Use::Operand(reader, _) if reader != id => Some(reader),
                _ => None,
            });
            let layer = Self {
                key: names[&id.value()].clone(),
                weights_name: graph.value_name(source).to_owned(),
                fake_quant: rounded.node(),
                readers: [id].into_iter().chain(others).collect(),
                data: graph[id].operand(0)?,
                grid,
                weights,
                axis: axis?,
            };
            Some(layer)
        };
        graph.live_order().into_iter().filter_map(layer).filter(|layer| seen.insert(layer.fake_quant)).collect()
    }

    fn channels_first(&self) -> Vec<usize> {
        [self.axis].into_iter().chain((0..self.weights.rank()).filter(|&axis| axis != self.axis)).collect()
    }

    /// The weights with their output channels first.
    pub fn matrix(&self) -> Result<Tensor, OpError> {
        self.weights.transposed(&self.channels_first())
    }

    /// Integers in the shape of [`matrix`](Self::matrix), back in the weights' own and on `grid`.
    pub fn restore(&self, integers: Tensor, grid: Grid) -> Result<Tensor, OpError> {
        integers.transposed(&qcc_ir::ops::Transpose::new(self.channels_first()).inverse().perm)?.with_elem(grid)
    }

    /// How to take from the data the rows that the matrix multiplies, if that is known for this operator.
    pub fn unfolding(&self, graph: &Graph, samples: usize) -> Option<Unfolding> {
        let (&[reader], shape) = (&self.readers[..], self.weights.shape()) else { return None };
        let bits = self.grid.storage().bits();
        match graph[reader].op_as::<Conv>() {
            Some(conv) => {
                Some(Unfolding::new(Some((conv.clone(), shape.to_vec())), shape[shape.len() - 1], bits, samples))
            }
            None if graph[reader].is::<MatMul>() && shape.len() == 2 => {
                Some(Unfolding::new(None, shape[1 - self.axis], bits, samples))
            }
            None => None,
        }
    }

    /// How many input channels each output channel reads.
    fn depth(&self) -> usize {
        self.channels_first().last().map_or(1, |&axis| self.weights.shape()[axis])
    }

    pub fn is_depthwise(&self, graph: &Graph) -> bool {
        self.depth() == 1
            && graph[self.readers[0]].op_as::<Conv>().is_some_and(|conv| conv.groups == self.weights.shape()[0])
    }

    /// Whether the target would run this layer faster if its sums fit 16 bits.
    pub fn gains_from_short_sums(&self, graph: &Graph, rules: &Rules) -> bool {
        let is_whole_vector = matches!(self.weights.shape(), &[channels, 3, 3, 1] if channels >= 16);
        let slides = |conv: &Conv| conv.window.dilation[1] == 1 && conv.window.stride[1] <= 2;
        rules.short_depthwise_sums
            && is_whole_vector
            && self.is_depthwise(graph)
            && graph[self.readers[0]].op_as().is_some_and(slides)
    }

    /// Whether the target would run this layer faster if its weights met `limit`.
    pub fn gains_from(&self, graph: &Graph, limit: GroupLimit, rules: &Rules) -> bool {
        let (node, shape) = (&graph[self.readers[0]], self.weights.shape());
        let pixels =
            qcc_ir::Dim::product(node.ty().shape.get(1..node.ty().rank().max(1) - 1).unwrap_or_default()).fixed();
        let suits_winograd = |conv: &Conv| {
            let is_plain = shape[1..] == [3, 3, self.depth()] && conv.window.stride == [1, 1];
            let is_large = matches!(shape, [_, height, width, _] if *height.min(width) >= 5)
                && conv.window.stride.iter().all(|&stride| stride <= 2);
            (is_plain || is_large) && conv.groups == 1 && conv.window.dilation == [1, 1]
        };
        let has_own_method = node.op_as().is_some_and(suits_winograd)
            && rules.winograd_pixels.is_some_and(|least| pixels.is_none_or(|pixels| pixels >= least));
        // One row is bound by memory, whatever the inner loop.
        self.depth().is_multiple_of(limit.span.max(4)) && pixels != Some(1) && !has_own_method
    }
}
