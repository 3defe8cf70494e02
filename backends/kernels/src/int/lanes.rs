//! Products of operands that are rounded from floats in each run, and so are packed a whole lane at a time.
#![allow(unsafe_code)]

use super::dot::{Form, Job, Kernel, Spread};
use crate::Isa;
use crate::simd::Simd;

/// A kernel in whose panels a lane holds four bytes or two words of one column.
#[derive(Clone, Copy)]
pub(crate) struct LaneKernel(&'static Kernel);

impl LaneKernel {
    /// The fastest one that is exact for codes of `bits` bits, if `isa` has any.
    pub fn new(isa: Isa, bits: usize) -> Option<Self> {
        let suits = |kernel: &&Kernel| {
            let is_wide_enough = match kernel.form {
                Form::UnsignedBytes => bits <= 8,
                form => form == Form::Words && kernel.weight_size == 2,
            };
            let has_no_conditions = kernel.limit.is_none() && kernel.crossing.is_none();
            is_wide_enough && has_no_conditions && kernel.group * kernel.weight_size == 4 && kernel.lanes == isa.lanes()
        };
        Kernel::all(isa).iter().filter(suits).max_by(|a, b| a.rate.total_cmp(&b.rate)).map(Self)
    }

    /// The codes in a lane.
    pub fn group(self) -> usize {
        self.0.group
    }

    /// What the left operand's codes must have added, if they are signed.
    pub fn left_offset(self) -> i32 {
        if self.group() == 4 { 128 } else { 0 }
    }

    /// How many rows to multiply at a time.
    pub fn band(self) -> usize {
        self.0.rows.max(24)
    }

    /// The lanes of a row that must be multiplied for the sake of its first `codes`.
    pub fn lanes_for(self, codes: usize) -> usize {
        codes.next_multiple_of(if self.0.has_matrix_registers { 64 } else { 4 }) / self.group()
    }

    /// The columns of a panel, which is `[depth / group][column]` lanes.
    pub fn width(self) -> usize {
        self.0.width()
    }

    /// Puts four vectors of codes side by side, as run number `run` of `out`.
    ///
    /// Bytes are written with `offset` added, and must then be positive.
    #[inline(always)]
    pub fn narrow<S: Simd>(self, simd: S, codes: [S::I; 4], offset: i16, run: usize, out: &mut [i32]) {
        if self.group() == 4 {
            simd.store_ints_part(simd.narrow_to_bytes(codes, offset), &mut out[run * S::LANES..][..S::LANES]);
        } else {
            let out = &mut out[2 * run * S::LANES..][..2 * S::LANES];
            simd.store_ints_part(simd.narrow_to_words([codes[0], codes[1]]), &mut out[..S::LANES]);
            simd.store_ints_part(simd.narrow_to_words([codes[2], codes[3]]), &mut out[S::LANES..2 * S::LANES]);
        }
    }

    /// Writes `start + x · panels` in rows of `stride`. `start` has a value for each column of the panels.
    ///
    /// `x` has rows `x_stride` lanes apart, and `depth` lanes of each are read: whole steps of the kernel. The panels
    /// have `panel_depth` lanes of each column.
    pub fn multiply(
        self,
        x: &[i32],
        [x_stride, panel_depth, depth]: [usize; 3],
        panels: &[i32],
        start: &[i32],
        sums: &mut [i32],
        stride: usize,
    ) {
        let (kernel, rows, width) = (self.0, x.len() / x_stride, self.width());
        assert!(depth <= x_stride.min(panel_depth) && (depth * kernel.group).is_multiple_of(kernel.step));
        assert!(start.len() <= stride && rows * stride <= sums.len());
        let panel = |index: usize| &panels[index * panel_depth * width..][..depth * width];
        let (for_twins, mut index) = (kernel.spread().filter(|(_, takes_twins)| *takes_twins), 0);
        while let Some(own_start) = start.get(index * width..(index + 1) * width) {
            let job = Job {
                x: x.as_ptr().cast(),
                x_stride: 4 * x_stride,
                rows,
                steps: (depth * kernel.group) >> kernel.step.trailing_zeros(),
                weights: panel(index).as_ptr().cast(),
                full: true,
                start: own_start,
                row_terms: &[],
                sums: sums[index * width..].as_mut_ptr(),
                sums_stride: stride,
                ahead: panel(index).as_ptr_range().end.cast(),
                ahead_len: 0,
            };
            let twin = for_twins.zip(start.get((index + 1) * width..(index + 2) * width));
            // SAFETY: this CPU can run the kernel, and the slices and the assertions cover the job.
            unsafe {
                match twin {
                    Some(((run, _), start)) => run(
                        &job,
                        &Spread { lines: 1, line_stride: 0, twin: Some((panel(index + 1).as_ptr().cast(), start)) },
                    ),
                    None => (kernel.run)(&job),
                }
            }
            index += 1 + usize::from(twin.is_some());
        }
    }
}
