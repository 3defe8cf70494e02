//! The store for activations that were quantized at run time, each row on its own grid.

use super::{Run, Runs};
use crate::Isa;
use crate::simd::{MAX_LANES, Simd, dispatch, prefetch};

/// Makes `f32(sum − row_zero · column_sum) · (row_scale · column_scale) + bias + residual`, from left to right.
///
/// The weights must have been packed for a zero point of 0, and each row's zero point must fit its codes.
#[derive(Clone, Copy, Debug)]
pub struct ScaledRows<'a> {
    /// The scale of each row of the input.
    pub row_scales: &'a [f32],
    /// The zero point of each row of the input.
    pub row_zero_points: &'a [i32],
    /// The scale of each column's weights.
    pub column_scales: &'a [f32],
    /// The sum of each column's weights.
    pub column_sums: &'a [i32],
    /// One for each column, or empty.
    pub bias: &'a [f32],
    /// One for each result, or empty.
    pub residual: &'a [f32],
}

impl ScaledRows<'_> {
    pub(super) fn write(&self, isa: Isa, runs: Runs<'_, i32>) {
        dispatch!(isa, write(self, runs));
    }

    pub(super) fn write_wide(&self, runs: Runs<'_, i64>) {
        for Run { row, column, at, sums, out } in runs {
            for (index, (out, sum)) in bytemuck::cast_slice_mut::<u8, f32>(out).iter_mut().zip(sums).enumerate() {
                let share = i64::from(self.row_zero_points[row]) * i64::from(self.column_sums[column + index]);
                *out = sum.wrapping_sub(share) as f32 * (self.row_scales[row] * self.column_scales[column + index]);
                for addend in [self.bias.get(column + index), self.residual.get(at + index)].into_iter().flatten() {
                    *out += addend;
                }
            }
        }
    }
}

#[inline(always)]
fn write<S: Simd>(simd: S, scales: &ScaledRows<'_>, runs: Runs<'_, i32>) {
    let Runs { count, len, at, width, element_size, .. } = runs;
    assert!(
        element_size == 4 && (scales.residual.is_empty() || at + (count - 1) * width + len <= scales.residual.len())
    );
    let mut first = 0;
    // SAFETY: the columns lie within the runs, and the assertion covers the residual.
    unsafe {
        // Rows often compete for one set of the cache, so a line is best written in one go.
        while S::REGISTERS >= 32 && first + 4 * S::LANES <= len {
            write_columns::<S, 4, true>(simd, scales, &runs, first);
            first += 4 * S::LANES;
        }
        while S::REGISTERS >= 16 && first + 2 * S::LANES <= len {
            write_columns::<S, 2, true>(simd, scales, &runs, first);
            first += 2 * S::LANES;
        }
        while first < len {
            write_columns::<S, 1, false>(simd, scales, &runs, first);
            first += S::LANES;
        }
    }
}

/// Goes down the runs with `N` vectors of columns, whose constants stay in registers, and fetches the next block.
///
/// # Safety
/// With `WHOLE`, the runs must have all those columns. Any residual must be as large as the result.
#[inline(always)]
unsafe fn write_columns<S: Simd, const N: usize, const WHOLE: bool>(
    simd: S,
    scales: &ScaledRows<'_>,
    runs: &Runs<'_, i32>,
    first: usize,
) {
    let Runs { count, len, row, column, at, width, sums, stride, out, .. } = *runs;
    // Adding −0 changes nothing, not even the sign of a zero.
    let mut constants = [(simd.splat_int(0), simd.splat(0.0), simd.splat(-0.0)); N];
    for (vector, (sums, factors, bias)) in constants.iter_mut().enumerate() {
        let columns = column + first + vector * S::LANES..column + len;
        *sums = simd.load_ints_part(&scales.column_sums[columns.clone()]);
        *factors = simd.load_part(&scales.column_scales[columns.clone()]);
        if !scales.bias.is_empty() {
            *bias = simd.load_part(&scales.bias[columns]);
        }
    }
    let (lanes, residual) = (S::LANES.min(len - first), scales.residual);
    let (row_scales, row_zeros) = (&scales.row_scales[row..row + count], &scales.row_zero_points[row..row + count]);
    for run in 0..count {
        let (scale, zero) = (simd.splat(row_scales[run]), simd.splat_int(row_zeros[run]));
        for (vector, &(column_sums, factors, bias)) in constants.iter().enumerate() {
            let (place, starts_a_line) = (first + vector * S::LANES, (vector * S::LANES).is_multiple_of(MAX_LANES));
            // SAFETY: the caller's promises.
            unsafe {
                let from = sums.as_ptr().add(run * stride + place);
                let sums = if WHOLE { simd.read(from) } else { simd.read_part(from, lanes) };
                let centred = simd.sub_ints(sums, simd.mul_ints(zero, column_sums));
                let mut result = simd.to_floats(centred) * (scale * factors) + bias;
                if !residual.is_empty() {
                    let from = residual.as_ptr().add(at + run * width + place);
                    result =
                        result + simd.float_of_bits(if WHOLE { simd.read(from) } else { simd.read_part(from, lanes) });
                    if starts_a_line {
                        prefetch(from.wrapping_add(len));
                    }
                }
                let to = out.add(4 * (run * width + place));
                if WHOLE {
                    to.cast::<S::F>().write_unaligned(result);
                } else {
                    simd.write_part(to, simd.bits_of(result), 4 * lanes);
                }
                if starts_a_line {
                    prefetch(to.wrapping_add(4 * len));
                }
            }
        }
    }
}
