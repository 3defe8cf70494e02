//! The cost model that picks a kernel for the direct method. It counts, and never times, so it always agrees with itself.

use super::dot::{Form, Kernel};
use super::limit::LANES;
use super::lines::Reading;
use super::shuffled;
use super::{Codes, Filter, SizeClass};
use crate::{Isa, Window};

/// How many of each take a nanosecond: extras, bytes of weights from memory, gathered bytes, and results.
const EXTRA_RATE: f32 = 2.2;
const MEMORY_RATE: f32 = 16.0;
const GATHER_RATE: f32 = 64.0;
pub(super) const STORE_RATE: f32 = 14.0;
/// What gathering a line of a window takes beyond its bytes, for each byte of an element.
const LINE_NANOS: f32 = 0.65;
/// With fewer rows, matrix registers are mostly empty.
const LEAST_MATRIX_ROWS: usize = 4;

pub(super) struct Choice {
    pub kernel: &'static Kernel,
    /// Present if it reads the windows where they lie.
    pub in_place: Option<Reading>,
    /// The time for one row of one group.
    pub row_nanos: f32,
    /// The extras for each eight columns and each four inputs.
    extra_share: f32,
}

/// The fastest way that is exact for these operands. `narrow` says that every result fits an `i32`.
pub(super) fn choose(
    isa: Isa,
    filter: &Filter<'_>,
    codes: Codes,
    window: &Window,
    class: SizeClass,
    narrow: bool,
) -> Choice {
    let (depth, columns) = (filter.depth(), filter.outputs / filter.groups);
    let [least, greatest] = filter.extremes();
    let byte_codes = codes.storage.size() == 1;
    let exact = Kernel::all(isa).iter().filter(|kernel| {
        let [low, high] = kernel.weight_range();
        (least >= low && greatest <= high)
            && (kernel.form == Form::Words || byte_codes)
            && (kernel.limit.is_none() || narrow)
            && (!kernel.has_matrix_registers || (narrow && window.output_pixels() >= LEAST_MATRIX_ROWS))
            && (kernel.crossing.is_none() || (narrow && byte_codes && greatest <= i16::MAX - 255))
    });
    let in_place = |kernel: &'static Kernel| {
        Reading::new(kernel, filter, window)
            .filter(|_| narrow && class != SizeClass::FewRows && kernel.spread().is_some())
    };
    let row_nanos = |kernel: &'static Kernel, extra_share: f32| {
        let stores = columns as f32 / STORE_RATE;
        if let Some(reading) = in_place(kernel) {
            return reading.nanos + stores;
        }
        let extras = extra_share * (depth.div_ceil(4) * columns.div_ceil(LANES)) as f32 / EXTRA_RATE;
        let lines = if window.taps() > 1 { (window.kernel[0] * kernel.form.size()) as f32 * LINE_NANOS } else { 0.0 };
        kernel.row_nanos(depth, columns) + extras + (depth * kernel.form.size()) as f32 / GATHER_RATE + lines + stores
    };
    let cost = |choice: &Choice| match class {
        SizeClass::FewRows => {
            let Choice { kernel, extra_share, .. } = choice;
            let size = kernel.step_bytes(kernel.width()) as f32 / (kernel.step * kernel.width()) as f32 + extra_share;
            choice.row_nanos + (depth * columns) as f32 * size / MEMORY_RATE
        }
        _ => choice.row_nanos,
    };
    let choice = |kernel, extra_share| Choice {
        kernel,
        in_place: in_place(kernel),
        row_nanos: row_nanos(kernel, extra_share),
        extra_share,
    };
    let mut best: Option<Choice> = None;
    for kernel in exact {
        // Counting extras takes a while, so it is left out where none at all would not help.
        let loses = |choice: &Choice| best.as_ref().is_some_and(|best| cost(best) <= cost(choice));
        if loses(&choice(kernel, 0.0)) {
            continue;
        }
        let extra_share = kernel.limit.map_or(0.0, |limit| match kernel.form {
            Form::Mirrored => shuffled::extra_share(limit, filter.weights, depth),
            _ => limit.extra_share(filter.weights, depth),
        });
        best = Some(choice(kernel, extra_share)).filter(|choice| !loses(choice)).or(best);
    }
    best.expect("one kernel has no conditions")
}
