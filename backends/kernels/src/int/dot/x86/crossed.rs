//! The steps that have a [`Crossing`], for processors on which some ports add and do not multiply.

use std::arch::asm;
use std::arch::x86_64::*;

use super::vector::{Vector, vectors};
use crate::int::dot::{Crossing, Dot, Job};

/// As many instructions as the plain step for words, but half as many of them multiply.
pub(super) struct Crossed;

impl Crossed {
    pub const CROSSING: Crossing = Crossing { runs: 1, row_terms: row_terms::<4> };
}

impl Dot for Crossed {
    type Sums = __m256i;
    const LANES: usize = 8;
    const X_BYTES: usize = 8;
    const WEIGHT_BYTES: usize = 64;

    #[inline(always)]
    unsafe fn step<const R: usize, const V: usize>(sums: &mut [[__m256i; V]; R], x: [*const u8; R], w: *const u8) {
        // SAFETY: a step has two groups of weights, and four words in each row.
        unsafe {
            let (first, second) = (vectors::<_, V>(w, 0), vectors::<_, V>(w, V));
            for (sums, x) in sums.iter_mut().zip(x) {
                let x = [__m256i::broadcast(x), __m256i::broadcast(x.add(4))];
                for (vector, sum) in sums.iter_mut().enumerate() {
                    *sum = add_crossed(*sum, x[0], x[1], first[vector], second[vector]);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn finish<const R: usize, const V: usize>(sums: &mut [[__m256i; V]; R], job: &Job<'_>, row: usize) {
        // SAFETY: the job has a term for each row.
        unsafe {
            for (index, sums) in sums.iter_mut().enumerate() {
                let term = _mm256_set1_epi32(*job.row_terms.get_unchecked(row + index));
                for sum in sums {
                    *sum = _mm256_sub_epi32(*sum, term);
                }
            }
        }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn add_crossed(mut sum: __m256i, x0: __m256i, x1: __m256i, w0: __m256i, w1: __m256i) -> __m256i {
    // SAFETY: AVX2 instructions on registers alone.
    unsafe {
        asm!(
            "vpaddw {t}, {x0}, {w1}",
            "vpaddw {u}, {x1}, {w0}",
            "vpmaddwd {t}, {t}, {u}",
            "vpaddd {sum}, {sum}, {t}",
            sum = inout(ymm_reg) sum, x0 = in(ymm_reg) x0, x1 = in(ymm_reg) x1, w0 = in(ymm_reg) w0,
            w1 = in(ymm_reg) w1, t = out(ymm_reg) _, u = out(ymm_reg) _,
            options(nomem, nostack, preserves_flags),
        );
    }
    sum
}

/// Sixteen words with VNNI. The last four are not crossed, so that there are about as many multiplies as additions.
pub(in crate::int::dot) struct MostlyCrossed;

impl MostlyCrossed {
    pub const STEP: usize = 16;
    pub const CROSSING: Crossing = Crossing { runs: 3, row_terms: row_terms::<3> };
}

impl Dot for MostlyCrossed {
    type Sums = __m512i;
    const LANES: usize = 16;
    const X_BYTES: usize = 2 * Self::STEP;
    const WEIGHT_BYTES: usize = Self::X_BYTES * Self::LANES;
    const PREFETCHES: usize = 8;

    #[inline(always)]
    unsafe fn step<const R: usize, const V: usize>(sums: &mut [[__m512i; V]; R], x: [*const u8; R], w: *const u8) {
        // SAFETY: a step has eight groups of weights, and sixteen words in each row.
        unsafe {
            // The two kinds take turns, since the processor does not look far enough ahead to mix them.
            add_run::<R, V, true>(sums, x, w, [0, 6]);
            add_run::<R, V, true>(sums, x, w, [2, 7]);
            add_run::<R, V, false>(sums, x, w, [4, 0]);
        }
    }

    #[inline(always)]
    unsafe fn finish<const R: usize, const V: usize>(sums: &mut [[__m512i; V]; R], job: &Job<'_>, row: usize) {
        // SAFETY: the job has a term for each row.
        unsafe {
            for (index, sums) in sums.iter_mut().enumerate() {
                let term = _mm512_set1_epi32(*job.row_terms.get_unchecked(row + index));
                for sum in sums {
                    *sum = _mm512_sub_epi32(*sum, term);
                }
            }
        }
    }
}

/// Adds the crossed products of group `crossed` and the next, and with `PLAIN` the products of group `plain`.
#[inline(always)]
unsafe fn add_run<const R: usize, const V: usize, const PLAIN: bool>(
    sums: &mut [[__m512i; V]; R],
    x: [*const u8; R],
    w: *const u8,
    [crossed, plain]: [usize; 2],
) {
    // SAFETY: the groups lie within the step.
    unsafe {
        let weights = [vectors::<_, V>(w, crossed * V), vectors(w, (crossed + 1) * V), vectors(w, plain * V)];
        for (sums, x) in sums.iter_mut().zip(x) {
            let pair = [__m512i::broadcast(x.add(4 * crossed)), __m512i::broadcast(x.add(4 * crossed + 4))];
            for (vector, sum) in sums.iter_mut().enumerate() {
                let first = _mm512_add_epi16(pair[0], weights[1][vector]);
                *sum = add_products(*sum, first, _mm512_add_epi16(pair[1], weights[0][vector]));
            }
            if PLAIN {
                let x = __m512i::broadcast(x.add(4 * plain));
                for (sum, weights) in sums.iter_mut().zip(weights[2]) {
                    *sum = add_products(*sum, x, weights);
                }
            }
        }
    }
}

/// `vpdpwssd`. It is not `pure`, so that the products keep their order.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn add_products(mut sum: __m512i, x: __m512i, weights: __m512i) -> __m512i {
    // SAFETY: an enabled instruction on registers alone.
    unsafe {
        asm!(
            "vpdpwssd {}, {}, {}",
            inout(zmm_reg) sum, in(zmm_reg) x, in(zmm_reg) weights,
            options(nomem, nostack, preserves_flags),
        );
    }
    sum
}

/// `Σ x₀x₂ + x₁x₃` over the first `RUNS` runs of four in each 16 words, for rows in fours. Rows are read to a multiple
/// of 16 words.
#[target_feature(enable = "avx2")]
fn row_terms<const RUNS: usize>(x: &[i16], stride: usize, depth: usize, terms: &mut [i32]) {
    let last = (depth - 1) / 16 * 16;
    assert!(terms.len().is_multiple_of(4) && terms.len().saturating_sub(1) * stride + last + 16 <= x.len());
    let in_row =
        _mm256_cmpgt_epi32(_mm256_set1_epi32((depth - last) as i32), _mm256_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14));
    let crossed = _mm256_cmpgt_epi64(_mm256_set1_epi64x(RUNS as i64), _mm256_setr_epi64x(0, 1, 2, 3));
    let products = |words| _mm256_madd_epi16(words, _mm256_srli_epi64::<32>(words));
    for (four, terms) in terms.as_chunks_mut::<4>().0.iter_mut().enumerate() {
        // SAFETY: the assertion covers every row up to `last + 16`.
        let load = |row: usize, at: usize| unsafe {
            _mm256_loadu_si256(x.as_ptr().add((4 * four + row) * stride + at).cast())
        };
        let mut sums = [_mm256_setzero_si256(); 4];
        for (row, sum) in sums.iter_mut().enumerate() {
            *sum = products(_mm256_and_si256(load(row, last), in_row));
        }
        for at in (0..last).step_by(16) {
            for (row, sum) in sums.iter_mut().enumerate() {
                *sum = _mm256_add_epi32(*sum, products(load(row, at)));
            }
        }
        if RUNS < 4 {
            for sum in &mut sums {
                *sum = _mm256_and_si256(*sum, crossed);
            }
        }
        // The odd lanes are zero, so two rows fit in one register.
        let low = _mm256_or_si256(sums[0], _mm256_slli_epi64::<32>(sums[1]));
        let high = _mm256_or_si256(sums[2], _mm256_slli_epi64::<32>(sums[3]));
        let all = _mm256_add_epi32(_mm256_unpacklo_epi64(low, high), _mm256_unpackhi_epi64(low, high));
        *terms = bytemuck::cast(_mm_add_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256::<1>(all)));
    }
}
