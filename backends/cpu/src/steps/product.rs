//! Convolutions and matrix products of every number type, and the residual add that they do as they store.

use std::cmp::Reverse;

use qcc_ir::ops::{Binary, BinaryKind};
use qcc_ir::{Clamp, NodeId, Value};

use super::transformer::{blocks, dynamic, weight_only};
use super::{float, integer, one_hot, per_tensor};
use crate::context::Context;
use crate::step::Planned;

/// The add that follows a product.
#[derive(Clone, Copy)]
pub(crate) struct Residual {
    pub add: NodeId,
    pub addend: Value,
    /// The add's activation.
    pub clamp: Clamp,
}

/// Offers a step for a product and any add after it, or declines.
type Chooser = fn(&Context<'_>, NodeId, Option<Residual>) -> Option<Planned>;

/// The float kernels come last, since they take any weights by widening them.
const CHOOSERS: [Chooser; 7] = [
    one_hot::plan,
    blocks::plan,
    dynamic::plan,
    per_tensor::plan_product,
    weight_only::plan,
    integer::plan,
    float::plan,
];

pub(crate) fn plan(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    with_residual(cx, id, |product, residual| offer(cx, product, residual)).or_else(|| offer(cx, id, None))
}

/// What `offer` gives for the product before the add `id`.
pub(super) fn with_residual(
    cx: &Context<'_>,
    id: NodeId,
    offer: impl Fn(NodeId, Option<Residual>) -> Option<Planned>,
) -> Option<Planned> {
    let add = cx.graph[id].op_as::<Binary>().filter(|op| op.kind == BinaryKind::Add)?;
    let (a, b) = (cx.graph[id].operand(0)?, cx.graph[id].operand(1)?);
    if ![a, b].iter().all(|&operand| cx.are_alike(operand, id.value())) {
        return None;
    }
    // The later product takes the add, so that no result has to wait in memory for longer than it did.
    let mut candidates = [(a, b), (b, a)];
    candidates.sort_by_key(|(product, _)| Reverse(cx.position(product.node())));
    candidates.into_iter().filter(|&(product, _)| cx.graph.only_reader(product) == Some(id)).find_map(
        |(product, addend)| {
            let planned = offer(product.node(), Some(Residual { add: id, addend, clamp: add.clamp }))?;
            Some(planned.followed_by(" + add").without_broadcasting([a, b]))
        },
    )
}

fn offer(cx: &Context<'_>, product: NodeId, residual: Option<Residual>) -> Option<Planned> {
    if !cx.has_no_empty_tensor(product) {
        return None;
    }
    let mut planned = CHOOSERS.into_iter().find_map(|choose| choose(cx, product, residual))?;
    planned.shown_as.get_or_insert(product);
    Some(planned)
}
