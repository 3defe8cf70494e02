//! The three convolutions of a mobile network's block, as one step.

use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use qcc_ir::ops::Conv;
use qcc_ir::{Clamp, Dim, ElemType, NodeId, Value};
use qcc_kernels::Window;
use qcc_kernels::float::{Activation, Bottleneck, ConvShape, Finish};
use qcc_kernels::pool::Scratch;

use super::{Choice, conv_shape};
use crate::context::Context;
use crate::step::{Bound, Planned};
use crate::steps::activation;
use crate::steps::product::Residual;

/// A convolution with constant weights, over images of a fixed size.
struct Layer {
    data: Value,
    weights: Value,
    /// For one image.
    shape: ConvShape,
    bias: Option<Vec<f32>>,
    clamp: Clamp,
    activation: Option<Activation>,
}

impl Layer {
    fn of(cx: &Context<'_>, id: NodeId, activation: Option<Activation>) -> Option<Self> {
        let (node, op) = (&cx.graph[id], cx.graph[id].op_as::<Conv>()?);
        let data =
            node.operand(0).filter(|&data| cx.graph.ty(data).elem == ElemType::F32 && cx.has_no_empty_tensor(id))?;
        let weights = node.operand(1).filter(|&weights| cx.is_constant(weights))?;
        let sizes = cx.graph.ty(data).shape.iter().skip(1).map(Dim::fixed);
        let image: Vec<_> = [Some(1)].into_iter().chain(sizes).collect::<Option<_>>()?;
        let bias = match node.operand(2) {
            Some(bias) => Some(cx.constant(bias)?.to_f32().into()),
            None => None,
        };
        let shape = conv_shape(op, &image, &cx.fixed_shape(weights)?)?;
        Some(Self { data, weights, shape, bias, clamp: op.clamp, activation })
    }

    /// The layer that makes this one's data, with any activation, if nothing else reads their results.
    fn before(&self, cx: &Context<'_>) -> Option<Self> {
        let node = cx.graph.only_use(self.data).map(|_| self.data.node())?;
        let Some(activation) = activation::of_floats(cx, node) else { return Self::of(cx, node, None) };
        let x = cx.graph[node].operand(0).filter(|&x| cx.graph.only_use(x).is_some() && cx.are_alike(x, self.data))?;
        Self::of(cx, x.node(), Some(activation))
    }

    fn finish(&self) -> Finish<'_> {
        Finish { bias: self.bias.as_deref(), clamp: [self.clamp.min, self.clamp.max], residual: None }
    }
}

/// The step for the block whose last convolution is `id`.
pub(super) fn plan(
    cx: &Context<'_>,
    id: NodeId,
    residual: Option<Residual>,
    activation: Option<&Activation>,
) -> Option<Planned> {
    let narrow = Layer::of(cx, id, activation.cloned())?;
    let wide = narrow.before(cx)?;
    let layers = Arc::new([wide.before(cx)?, wide, narrow]);
    Bottleneck::new(cx.isa, layers.each_ref().map(|layer| layer.shape))?;
    let pack = |layer: &Layer| {
        let Choice { kernel, layout, .. } = Choice::conv(layer.shape);
        Some((kernel.packed(cx, layer.weights, layout)?, kernel.packed_len()))
    };
    let packed: [(Arc<Scratch>, usize); 3] = [pack(&layers[0])?, pack(&layers[1])?, pack(&layers[2])?];
    let data = layers[0].data;
    cx.planned(id, [data].into_iter().chain(residual.map(|residual| residual.addend)), move |sizes| {
        let batch = sizes.shape(data)[0];
        let shapes =
            layers.each_ref().map(|layer| ConvShape { window: Window { batch, ..layer.shape.window }, ..layer.shape });
        let (kernel, layers, packed) = (Bottleneck::new(sizes.isa, shapes)?, layers.clone(), packed.clone());
        let bound = Bound::from_fn("f32 bottleneck", move |io| {
            let mut finishes = layers.each_ref().map(Layer::finish);
            finishes[2].residual =
                residual.map(|Residual { clamp, .. }| (cast_slice(io.inputs[1]), [clamp.min, clamp.max]));
            let stores = [0, 1, 2].map(|index| finishes[index].then(layers[index].activation.as_ref()));
            let packed = packed.each_ref().map(|(weights, len)| weights.view(*len));
            kernel.run(cast_slice(io.inputs[0]), packed, stores, cast_slice_mut(io.outputs[0]), io.pool);
        });
        Some(bound.macs(shapes.map(|shape| Choice::conv(shape).macs).iter().sum()))
    })
}
