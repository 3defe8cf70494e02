//! Neighbouring convolutions on large images, as one step.

use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use qcc_ir::ops::Conv;
use qcc_ir::{Clamp, Dim, ElemType, NodeId, Value};
use qcc_kernels::Window;
use qcc_kernels::float::{Activation, Chain, ConvShape, Finish};
use smallvec::SmallVec;

use super::{Choice, conv_shape};
use crate::context::Context;
use crate::step::{Bound, Planned};
use crate::steps::activation;
use crate::steps::product::Residual;

/// A convolution that a chain takes, with constant weights, over images of a fixed size.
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
        let shape = conv_shape(op, &image, &cx.fixed_shape(weights)?).filter(|shape| Chain::takes(cx.isa, shape))?;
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

/// The step for the chain whose last convolution is `id`.
pub(super) fn plan(
    cx: &Context<'_>,
    id: NodeId,
    residual: Option<Residual>,
    activation: Option<&Activation>,
) -> Option<Planned> {
    let before = |layer: &Layer| layer.before(cx).filter(|before| Chain::pays_after(&before.shape));
    let last = Layer::of(cx, id, activation.cloned());
    let mut layers: Vec<_> = std::iter::successors(last, before).take(Chain::MOST_LAYERS).collect();
    if layers.len() < 2 {
        return None;
    }
    layers.reverse();
    let data = layers[0].data;
    let with_weights = |layer: Layer| {
        let Choice { kernel, layout, .. } = Choice::conv(layer.shape);
        Some((kernel.packed(cx, layer.weights, layout)?, kernel.packed_len(), layer))
    };
    let layers: Arc<[_]> = layers.into_iter().map(with_weights).collect::<Option<_>>()?;
    cx.planned(id, [data].into_iter().chain(residual.map(|residual| residual.addend)), move |sizes| {
        let batch = sizes.shape(data)[0];
        let batched = |shape: ConvShape| ConvShape { window: Window { batch, ..shape.window }, ..shape };
        let shapes: Vec<_> = layers.iter().map(|(.., layer)| batched(layer.shape)).collect();
        let macs = shapes.iter().map(|&shape| Choice::conv(shape).macs).sum();
        let (kernel, layers) = (Chain::new(sizes.isa, shapes), layers.clone());
        let bound = Bound::from_fn("f32 chain", move |io| {
            let mut parameters = SmallVec::<[_; Chain::MOST_LAYERS]>::new();
            for (packed, len, layer) in layers.iter() {
                let residual = residual.filter(|_| parameters.len() + 1 == layers.len());
                let residual =
                    residual.map(|Residual { clamp, .. }| (cast_slice(io.inputs[1]), [clamp.min, clamp.max]));
                parameters
                    .push((packed.view(*len), Finish { residual, ..layer.finish() }.then(layer.activation.as_ref())));
            }
            kernel.run(cast_slice(io.inputs[0]), &parameters, cast_slice_mut(io.outputs[0]), io.pool);
        });
        Some(bound.macs(macs))
    })
}
