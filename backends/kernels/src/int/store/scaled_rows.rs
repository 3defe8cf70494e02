//! The store for activations that were quantized at run time, each row on its own grid.

use super::{Run, Runs};
use crate::Isa;
use crate::simd::{Simd, dispatch};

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

/// Goes down the runs with each vector of columns, whose constants then stay in registers.
#[inline(always)]
fn write<S: Simd>(simd: S, scales: &ScaledRows<'_>, runs: Runs<'_, i32>) {
    let Runs { count, len, row, column, at, width, sums, stride, out, element_size } = runs;
    let (row_scales, row_zeros) = (&scales.row_scales[row..row + count], &scales.row_zero_points[row..row + count]);
    assert!(
        element_size == 4 && (scales.residual.is_empty() || at + (count - 1) * width + len <= scales.residual.len())
    );
    for first in (0..len).step_by(S::LANES) {
        let (columns, lanes) = (column + first..column + len, S::LANES.min(len - first));
        let column_sums = simd.load_ints_part(&scales.column_sums[columns.clone()]);
        let column_scales = simd.load_part(&scales.column_scales[columns.clone()]);
        // Adding −0 changes nothing, not even the sign of a zero.
        let bias = if scales.bias.is_empty() { simd.splat(-0.0) } else { simd.load_part(&scales.bias[columns]) };
        macro_rules! down {
            (|$from:ident| $read:expr, |$to:ident, $result:ident| $write:expr) => {
                for (run, (&scale, &zero)) in row_scales.iter().zip(row_zeros).enumerate() {
                    // SAFETY: the runs and the assertion cover these lanes of each run.
                    unsafe {
                        let $from = sums.as_ptr().add(run * stride + first);
                        let centred = simd.sub_ints($read, simd.mul_ints(simd.splat_int(zero), column_sums));
                        let mut $result = simd.to_floats(centred) * (simd.splat(scale) * column_scales) + bias;
                        if !scales.residual.is_empty() {
                            let $from = scales.residual.as_ptr().add(at + run * width + first);
                            $result = $result + simd.float_of_bits($read);
                        }
                        let $to = out.add(4 * (run * width + first));
                        $write;
                    }
                }
            };
        }
        if lanes == S::LANES {
            down!(|from| simd.read(from), |to, result| to.cast::<S::F>().write_unaligned(result));
        } else {
            down!(|from| simd.read_part(from, lanes), |to, result| simd.write_part(
                to,
                simd.bits_of(result),
                4 * lanes
            ));
        }
    }
}
