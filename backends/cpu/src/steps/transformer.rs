//! The steps for norms, softmax, attention, and products whose weights or rows are quantized on their own.

mod attention;
pub(super) mod blocks;
pub(super) mod dynamic;
mod rotary;
mod rows;
pub(super) mod weight_only;

use qcc_ir::NodeId;

use crate::context::Context;
use crate::step::Planned;

pub(crate) fn plan(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let choosers = [attention::plan, rotary::plan, rows::quantize, rows::norm, rows::softmax];
    choosers.into_iter().find_map(|choose| choose(cx, id))
}
