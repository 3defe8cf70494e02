//! Operators that search, sort or count.
//!
//! Their own evaluations are heaps, partial sorts and single passes over the data. SIMD would not beat those, so a
//! kernel would only be a second copy.

use qcc_ir::NodeId;
use qcc_ir::ops::{Cumulative, NonMaxSuppression, NonZero, Random, Range, Require, RoiAlign, TopK, Unique};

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
