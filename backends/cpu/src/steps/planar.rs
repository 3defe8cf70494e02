//! A channels-first float input, quantized and made channels-last in one pass.

use qcc_ir::ops::{Quantize, Transpose};
use qcc_ir::{Clamp, ElemType, NodeId};
use qcc_kernels::Scaling;
use qcc_kernels::elementwise::quantize_planes;

use super::numbers::encoder;
use crate::context::Context;
use crate::step::{Bound, Planned};

/// With more channels than this, a blocked transpose is faster.
const MAX_CHANNELS: usize = 8;

/// Takes a quantize and a transpose in either order.
pub(crate) fn plan(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let between = cx.graph[id].operand(0).filter(|&value| cx.graph.only_reader(value) == Some(id))?;
    let (first, second) = (&cx.graph[between.node()], &cx.graph[id]);
    let (quantize, transpose) = if first.is::<Quantize>() { (between.node(), second) } else { (id, first) };
    let (source, elem) = (first.operand(0)?, &second.ty().elem);
    let shape = &cx.graph.ty(source).shape;
    let fits = cx.graph[quantize].is::<Quantize>()
        && !qcc_ir::fixed_point::has_own_formula(cx.graph, quantize)
        && transpose.op_as() == Some(&Transpose::channels_last(shape.len()))
        && cx.graph.ty(source).elem == ElemType::F32
        && elem.dtype().size() == 1
        && shape.get(1)?.fixed()? <= MAX_CHANNELS;
    let encoder = encoder(elem, Scaling::Over(elem.grid().filter(|_| fits)?.scale()), Clamp::NONE)?;
    let planned = cx.planned(id, [source], move |sizes| {
        let shape = sizes.shape(source);
        let (isa, planes) = (sizes.isa, [shape[1], shape[2..].iter().product()]);
        Some(Bound::from_fn("quantize + transpose", move |io| {
            quantize_planes(isa, &encoder, planes, bytemuck::cast_slice(io.inputs[0]), io.outputs[0], io.pool);
        }))
    })?;
    Some(planned.shown_as(quantize))
}
