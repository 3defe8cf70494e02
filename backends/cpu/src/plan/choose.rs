//! Picking the step for one node.

use qcc_ir::NodeId;
use qcc_ir::fixed_point::has_own_formula;

use crate::context::Context;
use crate::step::{Planned, Work};
use crate::steps;

/// Offers a step for a node, or declines. No operand or result of the node is known to be empty.
type Chooser = fn(&Context<'_>, NodeId) -> Option<Planned>;

/// The first offer is taken, so those that fuse several nodes come first.
const CHOOSERS: &[Chooser] = &[
    steps::transformer::plan,
    steps::product::plan,
    steps::integer::plan_leaky,
    steps::per_tensor::plan_quantize,
    steps::per_tensor::plan_scale,
    steps::per_tensor::plan_zero_point,
    steps::planar::plan,
    steps::table::plan_chain,
    steps::activation::plan,
    steps::elementwise::plan,
    steps::half::plan,
    steps::table::plan,
    steps::plain::plan,
    steps::fake_quant::plan,
    steps::float::plan_weight_gradient,
    steps::resize::plan,
    steps::pool::plan,
    steps::reduce::plan,
    steps::reduce::plan_search,
    steps::recurrent::plan,
    steps::movement::plan,
    steps::gather::plan,
    steps::gather::plan_per_axis,
    steps::gather::plan_scatter,
];

/// These are asked first, and about nodes with empty operands too.
const CHOOSERS_FOR_ANY_SIZE: &[Chooser] = &[
    steps::movement::plan_concat,
    steps::control::plan,
    steps::selection::plan,
    steps::selection::plan_empty_scatter,
    steps::whole_reduce::plan,
];

pub(super) fn choose(cx: &Context<'_>, id: NodeId) -> Planned {
    if cx.graph.results(id).iter().all(|&result| cx.fixed_len(result) == Some(0)) {
        return Planned::from_fn("nothing", steps::reference::reads(cx, id), |_| {}).taking_empty_operands();
    }
    if let Some(planned) = offer(cx, id).and_then(|last| steps::chain::plan(cx, id, last, offer)) {
        return planned;
    }
    if cx.is_open(id) {
        // A chooser may yet take it at fixed sizes.
        return Planned::of(Work::Open(Box::new(|_| None)), steps::reference::reads(cx, id));
    }
    steps::reference::plan(cx, id)
}

fn offer(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    if let Some(planned) = CHOOSERS_FOR_ANY_SIZE.iter().find_map(|chooser| chooser(cx, id)) {
        return Some(planned);
    }
    if !cx.has_no_empty_tensor(id) {
        return None;
    }
    // A table is filled by the reference evaluation, so it serves any formula.
    let choosers = if has_own_formula(cx.graph, id) { &[steps::table::plan as Chooser] } else { CHOOSERS };
    let planned = choosers.iter().find_map(|chooser| chooser(cx, id))?;
    planned.reads.iter().all(|&value| cx.fixed_len(value) != Some(0)).then_some(planned)
}
