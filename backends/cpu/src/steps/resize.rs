//! Linear and cubic resizing. Resizing that picks pixels is a gather.

use qcc_ir::ops::Resize;
use qcc_ir::{Clamp, NodeId};
use qcc_kernels::reduce::Resample;
use qcc_kernels::{Decoder, Scaling};

use super::numbers::{decoder, encoder, factor, plane};
use crate::context::Context;
use crate::sizes::Sizes;
use crate::step::{Bound, Planned};

pub(crate) fn plan(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    cx.graph[id].op_as::<Resize>().filter(|op| !op.picks_pixels())?;
    cx.planned(id, cx.graph[id].operand(0), move |sizes| bind(sizes, id))
}

fn bind(cx: &Sizes<'_>, id: NodeId) -> Option<Bound> {
    let (op, x) = (cx.graph[id].op_as::<Resize>()?, cx.graph[id].operand(0)?);
    let (elem, result, shape) = (&cx.graph.ty(x).elem, &cx.graph[id].ty().elem, cx.shape(x));
    let (from, to) = (plane(&shape), plane(&cx.shape(id.value())));
    let taps = [0, 1].map(|axis| match elem.is_quantized() {
        true => as_floats(op.integer_taps(axis, from[axis], to[axis])),
        false => as_floats(op.taps(axis, from[axis], to[axis])),
    });
    let factor = match elem.grid() {
        Some(grid) => factor(Resize::store(grid, result, cx.graph.rounding()))?,
        None => elem.is_float().then_some(1.0)?,
    };
    let (Decoder { storage, zero, .. }, isa) = (decoder(elem, 1.0)?, cx.isa);
    let (offset, encoder) = (
        i64::from(zero) * i64::from(Resize::WEIGHT_UNIT).pow(2),
        encoder(result, Scaling::Times(factor), Clamp::NONE)?,
    );
    let kernel = Resample { input: from, channels: shape[shape.len() - 1], taps, storage, offset, encoder };
    Some(Bound::from_fn("resample", move |io| kernel.run(isa, io.inputs[0], io.outputs[0], io.pool)))
}

fn as_floats(taps: Vec<Vec<(usize, impl Into<f64>)>>) -> Vec<Vec<(usize, f32)>> {
    taps.into_iter().map(|taps| taps.into_iter().map(|(at, weight)| (at, weight.into() as f32)).collect()).collect()
}
