//! The store for activations that were quantized at run time, each row on its own grid.

use super::{Run, Runs, Sum};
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
    pub(super) fn write<T: Sum>(&self, isa: Isa, runs: Runs<'_, T>) {
        dispatch!(isa, write(self, runs));
    }
}

#[inline(always)]
fn write<S: Simd, T: Sum>(_: S, scales: &ScaledRows<'_>, runs: Runs<'_, T>) {
    for Run { row, column, at, sums, out } in runs {
        let (out, len) = (bytemuck::cast_slice_mut::<u8, f32>(out), sums.len());
        let (scale, zero) = (scales.row_scales[row], scales.row_zero_points[row]);
        let columns = scales.column_sums[column..][..len].iter().zip(&scales.column_scales[column..][..len]);
        for ((out, sum), (&column_sum, &column_scale)) in out.iter_mut().zip(sums).zip(columns) {
            *out = sum.less_product(zero, column_sum) * (scale * column_scale);
        }
        for (addends, first) in [(scales.bias, column), (scales.residual, at)] {
            if !addends.is_empty() {
                for (out, addend) in out.iter_mut().zip(&addends[first..][..len]) {
                    *out += addend;
                }
            }
        }
    }
}
