//! The cost model that picks a kernel for the direct method. It counts, and never times, so it always agrees with itself.

use super::dot::{Form, Kernel};
use super::limit::Limit;
use super::order::Order;
use super::{Codes, Filter, SizeClass};
use crate::Isa;

/// How many of each take a nanosecond: extras, bytes of weights from memory, gathered bytes, and results.
const EXTRA_RATE: f32 = 2.2;
const MEMORY_RATE: f32 = 16.0;
const GATHER_RATE: f32 = 64.0;
const STORE_RATE: f32 = 14.0;

pub(super) struct Choice {
    pub kernel: &'static Kernel,
    /// The time for one row of one group.
    pub row_nanos: f32,
    /// See [`Limit::extra_share`].
    extra_share: f32,
    pub reordered: Option<Reordered>,
}

/// Weights in another order: see [`Order::weights`].
pub(super) struct Reordered {
    pub order: Order,
    pub weights: Vec<i16>,
    pub lacking: Vec<i64>,
}

/// The fastest way that is exact for these operands. `narrow` says that every result fits an `i32`.
pub(super) fn choose(isa: Isa, filter: &Filter<'_>, codes: Codes, class: SizeClass, narrow: bool) -> Choice {
    let (depth, columns) = (filter.depth(), filter.outputs / filter.groups);
    let [least, greatest] = filter.extremes();
    let byte_codes = codes.storage.size() == 1;
    let exact = Kernel::all(isa).iter().filter(|kernel| {
        (kernel.weight_size == 2 || (least >= -128 && greatest <= 127))
            && (kernel.form == Form::Words || byte_codes)
            && (kernel.limit.is_none() || narrow)
            && (kernel.row_terms.is_none() || (narrow && byte_codes && greatest <= i16::MAX - 255))
    });
    let row_nanos = |kernel: &Kernel, extra_share: f32| {
        let extras = extra_share * (depth.div_ceil(4) * columns.div_ceil(kernel.lanes)) as f32 / EXTRA_RATE;
        let around = (depth * kernel.form.size()) as f32 / GATHER_RATE + columns as f32 / STORE_RATE;
        kernel.row_nanos(depth, columns) + extras + around
    };
    let cost = |choice: &Choice| match class {
        SizeClass::FewRows => {
            let size = choice.kernel.weight_size as f32 + choice.extra_share;
            choice.row_nanos + (depth * columns) as f32 * size / MEMORY_RATE
        }
        _ => choice.row_nanos,
    };
    let as_they_are = exact.clone().map(|kernel| {
        let extra_share = kernel.limit.map_or(0.0, |limit| limit.extra_share(filter.weights, depth));
        Choice { kernel, row_nanos: row_nanos(kernel, extra_share), extra_share, reordered: None }
    });
    let best = as_they_are.min_by(|a, b| cost(a).total_cmp(&cost(b))).expect("one kernel has no conditions");

    let reordered_nanos = |kernel: &Kernel, share: f32| row_nanos(kernel, share) + depth as f32 / GATHER_RATE;
    let may_gain =
        |kernel: &&Kernel| kernel.limit == Some(Limit::Pairs) && reordered_nanos(kernel, 0.0) < best.row_nanos;
    let Some(kernel) = exact.clone().find(may_gain).filter(|_| filter.groups == 1 && class != SizeClass::FewRows)
    else {
        return best;
    };
    let order = Order::new(isa, filter.weights, depth);
    let (weights, lacking) = order.weights(filter.weights, depth);
    let extra_share = Limit::Pairs.extra_share(&weights, depth.next_multiple_of(4));
    let row_nanos = reordered_nanos(kernel, extra_share);
    if row_nanos < best.row_nanos {
        Choice { kernel, row_nanos, extra_share, reordered: Some(Reordered { order, weights, lacking }) }
    } else {
        best
    }
}
