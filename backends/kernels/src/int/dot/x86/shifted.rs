//! The steps on bytes for a core with one integer multiplier, where a multiply is too dear to widen every sum with.
//!
//! A panel's second vector is not widened at each step. Its 16-bit sums are added up twice: as they are, which wraps
//! around, and shifted right by eight bits, which does not. The two totals together give the exact one. Doing so for
//! both vectors would take more registers and more additions than there are.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::Zeroable;

use super::vector::Vector;
use super::{Fours, Pairs, ROWS_256, Shuffled};
use crate::int::dot::{Ahead, Dot, Job, panel, rows};
use crate::simd::opaque;

/// The low bytes of twice as many sums add up to less than 2¹⁵.
const MOST_STEPS: usize = 64;
/// Joining the totals takes the multiplies that two steps save.
const LEAST_STEPS: usize = 3;

// SAFETY: any bits are a vector.
static ONES: __m256i = unsafe { std::mem::transmute([1_i16; 16]) };

/// The sums of a row.
#[derive(Clone, Copy, Zeroable)]
pub(super) struct Sums {
    /// The first vector's.
    left: __m256i,
    /// The second vector's two totals, in words.
    wrapped: __m256i,
    shifted: __m256i,
}

impl Sums {
    /// The second vector's sums.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn right(self) -> __m256i {
        let low = _mm256_sub_epi16(self.wrapped, _mm256_slli_epi16::<8>(self.shifted));
        let high = _mm256_madd_epi16(self.shifted, _mm256_set1_epi16(256));
        _mm256_add_epi32(high, _mm256_madd_epi16(low, _mm256_set1_epi16(1)))
    }

    /// Multiplies `x` by the two vectors at `weights`, which meet the limit on pairs.
    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn add_pairs(mut self, x: __m256i, weights: *const u8) -> Self {
        // SAFETY: the caller vouches for the weights.
        unsafe {
            asm!(
                "vpmaddubsw {t}, {x}, [{w}]",
                "vpmaddubsw {x}, {x}, [{w} + 32]",
                "vpmaddwd {t}, {t}, [{ones}]",
                "vpaddw {wrapped}, {wrapped}, {x}",
                "vpsraw {x}, {x}, 8",
                "vpaddw {shifted}, {shifted}, {x}",
                "vpaddd {left}, {left}, {t}",
                left = inout(ymm_reg) self.left, wrapped = inout(ymm_reg) self.wrapped,
                shifted = inout(ymm_reg) self.shifted, x = inout(ymm_reg) x => _, t = out(ymm_reg) _,
                w = in(reg) weights, ones = in(reg) &ONES,
                options(readonly, nostack, preserves_flags),
            );
        }
        self
    }

    /// Multiplies each of `x` by two of the four vectors at `weights`, which meet the limit on fours.
    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn add_fours(mut self, x: [__m256i; 2], weights: *const u8) -> Self {
        // SAFETY: the caller vouches for the weights.
        unsafe {
            asm!(
                "vpmaddubsw {t}, {x0}, [{w}]",
                "vpmaddubsw {u}, {x1}, [{w} + 64]",
                "vpmaddubsw {x1}, {x1}, [{w} + 96]",
                "vpmaddubsw {x0}, {x0}, [{w} + 32]",
                "vpaddw {t}, {t}, {u}",
                "vpaddw {x0}, {x0}, {x1}",
                "vpsraw {x1}, {x0}, 8",
                "vpaddw {wrapped}, {wrapped}, {x0}",
                "vpmaddwd {t}, {t}, [{ones}]",
                "vpaddd {left}, {left}, {t}",
                "vpaddw {shifted}, {shifted}, {x1}",
                left = inout(ymm_reg) self.left, wrapped = inout(ymm_reg) self.wrapped,
                shifted = inout(ymm_reg) self.shifted, x0 = inout(ymm_reg) x[0] => _, x1 = inout(ymm_reg) x[1] => _,
                t = out(ymm_reg) _, u = out(ymm_reg) _, w = in(reg) weights, ones = in(reg) &ONES,
                options(readonly, nostack, preserves_flags),
            );
        }
        self
    }
}

/// A step that has this form too, on the same panels.
pub(super) trait Shifted: Dot {
    /// [`Dot::step`] for one row of a full panel.
    unsafe fn add(sums: Sums, x: *const u8, w: *const u8) -> Sums;
}

impl Shifted for Pairs<__m256i> {
    #[inline(always)]
    unsafe fn add(sums: Sums, x: *const u8, w: *const u8) -> Sums {
        // SAFETY: a step has one group of weights, and four bytes in each row.
        unsafe { sums.add_pairs(Vector::broadcast(x), w) }
    }
}

impl Shifted for Fours<__m256i> {
    #[inline(always)]
    unsafe fn add(sums: Sums, x: *const u8, w: *const u8) -> Sums {
        // SAFETY: a step has two groups of weights, and eight bytes in each row.
        unsafe { sums.add_fours([Vector::broadcast(x), Vector::broadcast(x.add(4))], w) }
    }
}

impl<const FOURS: bool> Shifted for Shuffled<__m256i, FOURS> {
    #[inline(always)]
    unsafe fn add(sums: Sums, x: *const u8, w: *const u8) -> Sums {
        // SAFETY: a step has two shuffles and two groups of weights, and 16 bytes in each row.
        unsafe {
            let (x, w) = (Vector::deal(x, w), w.add(Self::SHARED_BYTES));
            if FOURS { sums.add_fours(x, w) } else { sums.add_pairs(x[0], w).add_pairs(x[1], w.add(64)) }
        }
    }
}

#[target_feature(enable = "avx2")]
pub(super) unsafe fn run<D: Shifted>(job: &Job<'_>) {
    // SAFETY: the caller vouches for the job.
    unsafe {
        if !job.full || job.steps < LEAST_STEPS {
            return panel::<D, ROWS_256>(job);
        }
        let (mut ahead, whole) = (Ahead::of::<D, ROWS_256, 2>(job), job.rows / ROWS_256 * ROWS_256);
        for row in (0..whole).step_by(ROWS_256) {
            tile::<D, ROWS_256>(job, row, &mut ahead);
        }
        for row in whole..job.rows {
            tile::<D, 1>(job, row, &mut ahead);
        }
    }
}

#[inline(always)]
unsafe fn tile<D: Shifted, const R: usize>(job: &Job<'_>, row: usize, ahead: &mut Ahead) {
    let (step_bytes, mut offsets) = (D::SHARED_BYTES + 2 * D::WEIGHT_BYTES, [0; R]);
    for (row, offset) in offsets.iter_mut().enumerate().skip(1) {
        *offset = opaque(row * job.x_stride);
    }
    // SAFETY: the job covers `steps` steps of these rows, and two vectors of starts and sums.
    unsafe {
        let (mut x, mut weights) = (job.x.add(row * job.x_stride), job.weights);
        let (end, out) = (weights.add(job.steps * step_bytes), job.sums.add(row * job.sums_stride));
        // The sums so far, and the distance between their rows.
        let (mut before, mut stride) = (job.start.as_ptr(), 0);
        loop {
            let mut sums = [Sums::zeroed(); R];
            for (row, sums) in sums.iter_mut().enumerate() {
                sums.left = _mm256_loadu_si256(before.add(row * stride).cast());
            }
            let stop = end.min(weights.wrapping_add(MOST_STEPS * step_bytes));
            loop {
                for (sums, x) in sums.iter_mut().zip(rows(x, offsets)) {
                    *sums = D::add(*sums, x, weights);
                }
                ahead.prefetch(1);
                (x, weights) = (x.add(D::X_BYTES).map_addr(opaque), weights.add(step_bytes));
                if weights == stop {
                    break;
                }
            }
            for (row, sums) in sums.iter().enumerate() {
                let right = _mm256_add_epi32(sums.right(), _mm256_loadu_si256(before.add(row * stride + 8).cast()));
                out.add(row * job.sums_stride).cast::<[__m256i; 2]>().write_unaligned([sums.left, right]);
            }
            if weights == end {
                return;
            }
            (before, stride) = (out.cast_const(), job.sums_stride);
        }
    }
}
