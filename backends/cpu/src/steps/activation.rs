//! Activations that the layer before them applies as it stores its results.

use qcc_ir::fixed_point::has_own_formula;
use qcc_ir::ops::{Binary, BinaryKind, Conv, ConvTranspose, Unary, UnaryKind};
use qcc_ir::{ElemType, NodeId, Value};
use qcc_kernels::float::Activation;

use super::integer::{self, Fused};
use super::one_hot::OneHot;
use super::product::{self, Residual};
use super::{float, table};
use crate::context::Context;
use crate::step::Planned;

pub(crate) fn plan(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let x = cx.graph[id].operand(0).filter(|&x| cx.graph.only_reader(x) == Some(id) && cx.are_alike(x, id.value()))?;
    if !cx.graph[id].op().is_elementwise() || cx.is_constant(x) || has_own_formula(cx.graph, x.node()) {
        return None;
    }
    if OneHot::of(cx, x.node()).is_some() {
        return None;
    }
    if cx.graph.ty(x).elem == ElemType::F32 {
        let activation = of_floats(cx, id)?;
        // The kernels of matrix products with compressed weights apply none.
        return after(cx, x, |product, residual| {
            let is_conv = cx.graph[product].is::<Conv>() || cx.graph[product].is::<ConvTranspose>();
            is_conv.then(|| float::plan_activated(cx, product, residual, Some(activation.clone())))?
        });
    }
    if let Some(slopes) = slopes(cx, id) {
        return after(cx, x, |product, residual| {
            residual
                .is_none()
                .then(|| integer::layer(cx, product, Fused::Prelu { prelu: id, slopes: slopes.clone() }))?
        });
    }
    table::is_of_bytes(cx, id, x).then_some(())?;
    after(cx, x, |product, residual| integer::layer(cx, product, Fused::Table { function: id, residual }))
}

/// What `offer` gives for the product that makes `x`, alone or with an add.
fn after(cx: &Context<'_>, x: Value, offer: impl Fn(NodeId, Option<Residual>) -> Option<Planned>) -> Option<Planned> {
    let offer = |product: NodeId, residual| {
        cx.has_no_empty_tensor(product).then(|| offer(product, residual))?.map(|planned| planned.shown_as(product))
    };
    match product::with_residual(cx, x.node(), offer) {
        Some(planned) => Some(planned.followed_by(" + add + activation")),
        None => Some(offer(x.node(), None)?.followed_by(" + activation")),
    }
}

pub(super) fn of_floats(cx: &Context<'_>, id: NodeId) -> Option<Activation> {
    let Some(op) = cx.graph[id].op_as::<Unary>() else {
        return slopes(cx, id)
            .filter(|_| cx.graph[id].op().fused_clamp().is_none_or(|clamp| clamp.is_none()))
            .map(Activation::Slopes);
    };
    match op.kind {
        UnaryKind::LeakyRelu => Some(Activation::Slopes(vec![op.alpha; cx.row_len(id.value())?])),
        UnaryKind::HardSwish => Some(Activation::HardSwish),
        UnaryKind::Silu => Some(Activation::Silu),
        UnaryKind::Gelu => Some(Activation::Gelu),
        _ => None,
    }
}

/// A prelu's slope for each channel, if they are constant and vary along no other axis. Codes count from their zero.
fn slopes(cx: &Context<'_>, id: NodeId) -> Option<Vec<f32>> {
    cx.graph[id].op_as::<Binary>().filter(|op| op.kind == BinaryKind::Prelu)?;
    let (slopes, channels) = (cx.graph[id].operand(1)?, cx.row_len(id.value())?);
    let len = cx.fixed_len(slopes).filter(|&len| len == 1 || (len == channels && cx.row_len(slopes) == Some(len)))?;
    let slopes = cx.constant(slopes)?;
    let values: Vec<f32> = match slopes.elem() {
        ElemType::Plain(_) => slopes.to_f32().into(),
        quantized => {
            let zero = i64::from(quantized.per_tensor_grid().ok()?.zero_point());
            slopes.to_i64().into_iter().map(|code| (code - zero) as f32).collect()
        }
    };
    Some(values.repeat(channels / len))
}
