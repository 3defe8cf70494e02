//! Sums that may not fit an `i32`. They are taken in parts that do, and added in `i64`, unless the rows at hand show
//! that they fit after all.

use std::ops::Range;

use bytemuck::cast_slice;

use super::dot::Form;
use super::panels::{Panels, Rows};
use super::{Codes, Filter};
use crate::Isa;
use crate::simd::{Simd, dispatch};

pub(super) struct Wide {
    isa: Isa,
    /// The terms of a part.
    part: usize,
    starts: Vec<i64>,
    /// The zero point, as it is in the rows.
    zero: i32,
    /// No sum overflows if a row's distances from the zero point add up to less than this.
    norm_limit: u64,
}

impl Wide {
    /// `None` if even one step of the kernel could overflow.
    pub fn new(isa: Isa, filter: &Filter<'_>, codes: Codes, zero: i32, step: usize) -> Option<Self> {
        let peak = filter.extremes().map(|weight| u64::from(weight.unsigned_abs())).into_iter().fold(1, u64::max);
        let greatest_code = if codes.storage.size() == 1 { 255 } else { 1 << 15 };
        let part = (i32::MAX as u64 / (greatest_code * peak)) as usize / step * step;
        let greatest_bias = filter.bias.iter().map(|bias| bias.unsigned_abs()).max().unwrap_or(0);
        // A bias that overflows by itself leaves no row small enough.
        let norm_limit = (1_u64 << 31).saturating_sub(greatest_bias) / peak;
        let starts = (0..filter.outputs).map(|output| filter.start(output, zero)).collect();
        (part > 0).then_some(Self { isa, part, starts, zero, norm_limit })
    }

    /// Whether every sum of these rows fits an `i32`, as it nearly always does: few inputs are near the ends of their range.
    pub fn fits(&self, panels: &Panels, x: &Rows<'_>) -> bool {
        let row = |row: usize| cast_slice(&x.bytes[row * x.stride..][..2 * panels.depth()]);
        panels.kernel().form == Form::Words
            && (0..x.count)
                .all(|index| dispatch!(narrow self.isa, norm(row(index), self.zero as i16)) < self.norm_limit)
    }

    /// Writes to `totals` the sums of `x` times the panels `own`, which are those of `outputs`.
    pub fn multiply(
        &self,
        panels: &Panels,
        [own, outputs]: [Range<usize>; 2],
        x: &Rows<'_>,
        stride: usize,
        sums: &mut [i32],
        totals: &mut [i64],
    ) {
        let totals = &mut totals[..x.count * stride];
        for row in totals.chunks_exact_mut(stride) {
            row[..outputs.len()].copy_from_slice(&self.starts[outputs.clone()]);
        }
        for first in (0..panels.depth()).step_by(self.part) {
            panels.multiply_part(own.clone(), Some(first..panels.depth().min(first + self.part)), x, sums, stride);
            for (total, &sum) in totals.iter_mut().zip(&*sums) {
                *total = total.wrapping_add(sum.into());
            }
        }
    }
}

#[inline(always)]
fn norm<S: Simd>(_: S, row: &[i16], zero: i16) -> u64 {
    let mut total = 0;
    // Short runs are added in 32 bits, which vectorizes better.
    for run in row.chunks(1 << 16) {
        let mut sum = 0_u32;
        for &code in run {
            sum = sum.wrapping_add(code.abs_diff(zero).into());
        }
        total += u64::from(sum);
    }
    total
}
