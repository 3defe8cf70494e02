//! Operators that search, sort or count.
//!
//! Their own evaluations are heaps, partial sorts and single passes over the data. SIMD would not beat those, so a
//! kernel would only be a second copy.

use qcc_ir::NodeId;
use qcc_ir::ops::{Cumulative, NonMaxSuppression, NonZero, Random, Range, Require, RoiAlign, Scatter, TopK, Unique};

use super::reference::by_evaluation;
use crate::context::Context;
use crate::step::Planned;

pub(crate) fn plan(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let node = &cx.graph[id];
    let kernels = [
        (node.is::<NonZero>(), "scan"),
        (node.is::<Cumulative>(), "scan"),
        (node.is::<NonMaxSuppression>(), "heap"),
        (node.is::<TopK>(), "partial sort"),
        (node.is::<Unique>(), "sort"),
        (node.is::<RoiAlign>(), "bilinear cells"),
        (node.is::<Range>(), "count"),
        (node.is::<Random>(), "splitmix"),
        (node.is::<Require>(), "check"),
    ];
    let (_, kernel) = kernels.into_iter().find(|(fits, _)| *fits)?;
    Some(by_evaluation(kernel, cx, id))
}

/// A scatter to the places that a search has found, where it has found none.
pub(crate) fn plan_empty_scatter(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let node = Some(&cx.graph[id]).filter(|node| node.is::<Scatter>())?;
    let data = node.operand(0).filter(|_| node.operand(2).is_some_and(|updates| cx.fixed_len(updates) == Some(0)))?;
    Some(Planned::from_fn("copy", [data], |io| io.outputs[0].copy_from_slice(io.inputs[0])).taking_empty_operands())
}
