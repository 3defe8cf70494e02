//! The steps for AVX2, which has no dot product that is both fast and exact for all weights.
//!
//! The arithmetic is in short `asm!` blocks. With intrinsics the compiler reorders the multiplies and spills the tile.

use std::arch::asm;
use std::arch::x86_64::*;

use super::{Dot, Form, Job, Kernel, panel};
use crate::int::limit::Limit;
use crate::int::shuffled::SHUFFLE_BYTES;

const ROWS: usize = 4;

const WORDS: Kernel = Kernel {
    name: "avx2 words",
    form: Form::Words,
    weight_size: 2,
    lanes: 8,
    group: 2,
    step: 4,
    rows: ROWS,
    rate: 72.0,
    limit: None,
    row_terms: None,
    run: run::<Words<false>>,
};

const PAIRS: Kernel = Kernel {
    name: "avx2 pairs",
    form: Form::UnsignedBytes,
    weight_size: 1,
    group: 4,
    rate: 90.0,
    limit: Some(Limit::Pairs),
    run: run::<Pairs>,
    ..WORDS
};

const SHUFFLED: Kernel = Kernel {
    name: "avx2 shuffled pairs",
    form: Form::Mirrored,
    step: 8,
    rate: 88.0,
    run: run::<Shuffled<false>>,
    ..PAIRS
};

pub(super) static KERNELS: [Kernel; 7] = [
    Kernel { name: "avx2 fours", step: 8, rate: 114.0, limit: Some(Limit::Fours), run: run::<Fours>, ..PAIRS },
    PAIRS,
    Kernel {
        name: "avx2 shuffled fours",
        rate: 106.0,
        limit: Some(Limit::Fours),
        run: run::<Shuffled<true>>,
        ..SHUFFLED
    },
    SHUFFLED,
    Kernel { name: "avx2 crossed", rate: 80.0, row_terms: Some(row_terms), run: run::<Crossed>, ..WORDS },
    WORDS,
    Kernel { name: "avx2 widened", weight_size: 1, rate: 64.0, run: run::<Words<true>>, ..WORDS },
];

#[target_feature(enable = "avx2")]
unsafe fn run<D: Dot>(job: &Job<'_>) {
    // SAFETY: the caller vouches for the job.
    unsafe { panel::<D, ROWS>(job) }
}

/// Four bytes, in every lane.
#[inline(always)]
unsafe fn broadcast(at: *const u8) -> __m256i {
    // SAFETY: the caller vouches for the bytes and for AVX2.
    unsafe { _mm256_set1_epi32(at.cast::<i32>().read_unaligned()) }
}

#[inline(always)]
unsafe fn vectors<const V: usize>(at: *const u8, first: usize) -> [__m256i; V] {
    // SAFETY: the caller vouches for the vectors.
    unsafe { at.cast::<__m256i>().add(first).cast::<[__m256i; V]>().read_unaligned() }
}

/// `vpmaddwd`: exact for any operands. With `WIDEN`, the weights are stored as bytes.
struct Words<const WIDEN: bool>;

impl<const WIDEN: bool> Dot for Words<WIDEN> {
    type Sums = __m256i;
    const LANES: usize = 8;
    const X_BYTES: usize = 8;
    const WEIGHT_BYTES: usize = if WIDEN { 32 } else { 64 };

    #[inline(always)]
    unsafe fn step<const R: usize, const V: usize>(sums: &mut [[__m256i; V]; R], x: [*const u8; R], w: *const u8) {
        // SAFETY: a step has two groups of weights, and four words in each row.
        unsafe {
            for half in 0..2 {
                let mut weights = [_mm256_setzero_si256(); V];
                for (vector, weights) in weights.iter_mut().enumerate() {
                    *weights = match WIDEN {
                        true => _mm256_cvtepi8_epi16(_mm_loadu_si128(w.cast::<__m128i>().add(half * V + vector))),
                        false => vectors::<1>(w, half * V + vector)[0],
                    };
                }
                for (sums, x) in sums.iter_mut().zip(x) {
                    let x = broadcast(x.add(4 * half));
                    for (sum, weights) in sums.iter_mut().zip(weights) {
                        *sum = add_words(*sum, x, weights);
                    }
                }
            }
        }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn add_words(mut sum: __m256i, x: __m256i, weights: __m256i) -> __m256i {
    // SAFETY: AVX2 instructions on registers alone.
    unsafe {
        asm!(
            "vpmaddwd {t}, {x}, {w}",
            "vpaddd {sum}, {sum}, {t}",
            sum = inout(ymm_reg) sum, x = in(ymm_reg) x, w = in(ymm_reg) weights, t = out(ymm_reg) _,
            options(nomem, nostack, preserves_flags),
        );
    }
    sum
}

/// Winograd's inner product: `x₀w₀ + x₂w₂ = (x₀ + w₂)(x₂ + w₀) − x₀x₂ − w₀w₂`.
///
/// It takes as many instructions as [`Words`], but half as many are multiplies, which only some ports can do.
struct Crossed;

impl Dot for Crossed {
    type Sums = __m256i;
    const LANES: usize = 8;
    const X_BYTES: usize = 8;
    const WEIGHT_BYTES: usize = 64;

    #[inline(always)]
    unsafe fn step<const R: usize, const V: usize>(sums: &mut [[__m256i; V]; R], x: [*const u8; R], w: *const u8) {
        // SAFETY: a step has two groups of weights, and four words in each row.
        unsafe {
            let (first, second) = (vectors::<V>(w, 0), vectors::<V>(w, V));
            for (sums, x) in sums.iter_mut().zip(x) {
                let x = [broadcast(x), broadcast(x.add(4))];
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

/// `Σ x₀x₂ + x₁x₃` over each row's runs of four, for rows in fours. Rows are read to a multiple of 16 words.
#[target_feature(enable = "avx2")]
fn row_terms(x: &[i16], stride: usize, depth: usize, terms: &mut [i32]) {
    let last = (depth - 1) / 16 * 16;
    assert!(terms.len().is_multiple_of(4) && terms.len().saturating_sub(1) * stride + last + 16 <= x.len());
    let in_row =
        _mm256_cmpgt_epi32(_mm256_set1_epi32((depth - last) as i32), _mm256_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14));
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
        // The odd lanes are zero, so two rows fit in one register.
        let low = _mm256_or_si256(sums[0], _mm256_slli_epi64::<32>(sums[1]));
        let high = _mm256_or_si256(sums[2], _mm256_slli_epi64::<32>(sums[3]));
        let all = _mm256_add_epi32(_mm256_unpacklo_epi64(low, high), _mm256_unpackhi_epi64(low, high));
        *terms = bytemuck::cast(_mm_add_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256::<1>(all)));
    }
}

/// `vpmaddubsw`, widened each time: exact under [`Limit::Pairs`].
struct Pairs;

impl Dot for Pairs {
    type Sums = __m256i;
    const LANES: usize = 8;
    const X_BYTES: usize = 4;
    const WEIGHT_BYTES: usize = 32;

    #[inline(always)]
    unsafe fn step<const R: usize, const V: usize>(sums: &mut [[__m256i; V]; R], x: [*const u8; R], w: *const u8) {
        // SAFETY: a step has one group of weights, and four bytes in each row.
        unsafe {
            let weights = vectors::<V>(w, 0);
            for (sums, x) in sums.iter_mut().zip(x) {
                let x = broadcast(x);
                for (sum, weights) in sums.iter_mut().zip(weights) {
                    *sum = add_pairs(*sum, x, weights);
                }
            }
        }
    }

    /// Adds the sparse remainder.
    #[inline(always)]
    unsafe fn finish<const R: usize, const V: usize>(sums: &mut [[__m256i; V]; R], job: &Job<'_>, row: usize) {
        for vector in 0..V {
            for extra in job.extras[vector] {
                for (index, sums) in sums.iter_mut().enumerate() {
                    // SAFETY: an extra lies within the depth of its panel.
                    unsafe {
                        let x = broadcast(job.x.add((row + index) * job.x_stride + extra.at as usize));
                        sums[vector] = add_pairs(sums[vector], x, bytemuck::cast(extra.weights));
                    }
                }
            }
        }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn add_pairs(mut sum: __m256i, x: __m256i, weights: __m256i) -> __m256i {
    // SAFETY: AVX2 instructions on registers alone.
    unsafe {
        asm!(
            "vpmaddubsw {t}, {x}, {w}",
            "vpmaddwd {t}, {t}, {ones}",
            "vpaddd {sum}, {sum}, {t}",
            sum = inout(ymm_reg) sum, x = in(ymm_reg) x, w = in(ymm_reg) weights, t = out(ymm_reg) _,
            ones = in(ymm_reg) _mm256_set1_epi16(1),
            options(nomem, nostack, preserves_flags),
        );
    }
    sum
}

/// Two `vpmaddubsw` added in 16 bits, then widened: exact under [`Limit::Fours`].
struct Fours;

impl Dot for Fours {
    type Sums = __m256i;
    const LANES: usize = 8;
    const X_BYTES: usize = 8;
    const WEIGHT_BYTES: usize = 64;

    #[inline(always)]
    unsafe fn step<const R: usize, const V: usize>(sums: &mut [[__m256i; V]; R], x: [*const u8; R], w: *const u8) {
        // SAFETY: a step has two groups of weights, and eight bytes in each row.
        unsafe {
            let weights = [vectors::<V>(w, 0), vectors::<V>(w, V)];
            for (sums, x) in sums.iter_mut().zip(x) {
                add_fours_to_row(sums, [broadcast(x), broadcast(x.add(4))], weights, w);
            }
        }
    }

    #[inline(always)]
    unsafe fn finish<const R: usize, const V: usize>(sums: &mut [[__m256i; V]; R], job: &Job<'_>, row: usize) {
        // SAFETY: the remainder has the same form under both limits.
        unsafe { Pairs::finish(sums, job, row) }
    }
}

/// Needs AVX2. `weights` are those at `step`.
#[inline(always)]
unsafe fn add_fours_to_row<const V: usize>(
    sums: &mut [__m256i; V],
    x: [__m256i; 2],
    [first, second]: [[__m256i; V]; 2],
    step: *const u8,
) {
    // SAFETY: the caller vouches for both.
    unsafe {
        match &mut sums[..] {
            [left, right] => {
                [*left, *right] = add_fours_twice([*left, *right], x, [first[0], second[0], first[V - 1]], step)
            }
            _ => sums[0] = add_fours(sums[0], x, first[0], second[0]),
        }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn add_fours(mut sum: __m256i, x: [__m256i; 2], w0: __m256i, w1: __m256i) -> __m256i {
    // SAFETY: AVX2 instructions on registers alone.
    unsafe {
        asm!(
            "vpmaddubsw {t}, {x0}, {w0}",
            "vpmaddubsw {u}, {x1}, {w1}",
            "vpaddw {t}, {t}, {u}",
            "vpmaddwd {t}, {t}, {ones}",
            "vpaddd {sum}, {sum}, {t}",
            sum = inout(ymm_reg) sum, x0 = in(ymm_reg) x[0], x1 = in(ymm_reg) x[1], w0 = in(ymm_reg) w0,
            w1 = in(ymm_reg) w1, t = out(ymm_reg) _, u = out(ymm_reg) _, ones = in(ymm_reg) _mm256_set1_epi16(1),
            options(nomem, nostack, preserves_flags),
        );
    }
    sum
}

/// [`add_fours`] for two vectors. The tile leaves no register for the last of their weights, so it is read from `step`.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn add_fours_twice(
    [mut left, mut right]: [__m256i; 2],
    x: [__m256i; 2],
    w: [__m256i; 3],
    step: *const u8,
) -> [__m256i; 2] {
    // SAFETY: the caller vouches for four vectors at `step`.
    unsafe {
        asm!(
            "vpmaddubsw {t}, {x0}, {w0}",
            "vpmaddubsw {u}, {x1}, {w1}",
            "vpmaddubsw {x0}, {x0}, {w2}",
            "vpmaddubsw {x1}, {x1}, [{step} + 96]",
            "vpaddw {t}, {t}, {u}",
            "vpaddw {x0}, {x0}, {x1}",
            "vpmaddwd {t}, {t}, {ones}",
            "vpmaddwd {x0}, {x0}, {ones}",
            "vpaddd {left}, {left}, {t}",
            "vpaddd {right}, {right}, {x0}",
            left = inout(ymm_reg) left, right = inout(ymm_reg) right,
            x0 = inout(ymm_reg) x[0] => _, x1 = inout(ymm_reg) x[1] => _, t = out(ymm_reg) _, u = out(ymm_reg) _,
            w0 = in(ymm_reg) w[0], w1 = in(ymm_reg) w[1], w2 = in(ymm_reg) w[2], step = in(reg) step,
            ones = in(ymm_reg) _mm256_set1_epi16(1),
            options(readonly, nostack, preserves_flags),
        );
    }
    [left, right]
}

/// [`Fours`] or [`Pairs`] on inputs that each lane picks for itself, so that nearly all weights meet the limit.
struct Shuffled<const FOURS: bool>;

impl<const FOURS: bool> Dot for Shuffled<FOURS> {
    type Sums = __m256i;
    const LANES: usize = 8;
    const X_BYTES: usize = 16;
    const WEIGHT_BYTES: usize = 64;
    const SHARED_BYTES: usize = SHUFFLE_BYTES;

    #[inline(always)]
    unsafe fn step<const R: usize, const V: usize>(sums: &mut [[__m256i; V]; R], x: [*const u8; R], w: *const u8) {
        // SAFETY: a step has two shuffles and two groups of weights, and 16 bytes in each row.
        unsafe {
            let (shuffles, w) = (w, w.add(SHUFFLE_BYTES));
            let weights = [vectors::<V>(w, 0), vectors::<V>(w, V)];
            for (sums, x) in sums.iter_mut().zip(x) {
                let x = deal(x, shuffles);
                if FOURS {
                    add_fours_to_row(sums, x, weights, w);
                    continue;
                }
                for (x, weights) in x.into_iter().zip(weights) {
                    for (sum, weights) in sums.iter_mut().zip(weights) {
                        *sum = add_pairs(*sum, x, weights);
                    }
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn finish<const R: usize, const V: usize>(sums: &mut [[__m256i; V]; R], job: &Job<'_>, row: usize) {
        // SAFETY: the remainder has the same form.
        unsafe { Pairs::finish(sums, job, row) }
    }
}

/// Sixteen bytes of a row, through each of two shuffles. The tile leaves no registers for those.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn deal(x: *const u8, shuffles: *const u8) -> [__m256i; 2] {
    let (first, second);
    // SAFETY: the caller vouches for the bytes, and for two vectors at `shuffles`.
    unsafe {
        asm!(
            "vpshufb {first}, {x}, [{shuffles}]",
            "vpshufb {x}, {x}, [{shuffles} + 32]",
            x = inout(ymm_reg) _mm256_broadcastsi128_si256(_mm_loadu_si128(x.cast())) => second,
            first = out(ymm_reg) first, shuffles = in(reg) shuffles,
            options(readonly, nostack, preserves_flags),
        );
    }
    [first, second]
}
