//! The steps for 64-bit Arm: `smmla` or `sdot` where the core has them, and widening multiplies everywhere. None saturates.

use std::arch::aarch64::*;
use std::arch::asm;

use bytemuck::cast;

use super::{Dot, Form, Job, Kernel, panel};
use crate::simd::lane_dot;

const ROWS: usize = 4;

/// Rates are what `llvm-mca` gives the loops on a Neoverse N1. That of `smmla` keeps its ratio to `sdot` on a V1.
const WORDS: Kernel = Kernel {
    name: "neon words",
    form: Form::Words,
    weight_size: 2,
    lanes: 8,
    group: 1,
    step: 4,
    rows: ROWS,
    rate: 12.0,
    limit: None,
    crossing: None,
    has_matrix_registers: false,
    run: widening::<false>,
};

/// The first needs `smmla`, and the second `sdot`.
pub(super) static KERNELS: [Kernel; 4] = [
    Kernel {
        name: "neon smmla",
        form: Form::SignedBytes,
        weight_size: 1,
        group: 8,
        step: 8,
        rate: 132.0,
        run: smmla,
        ..WORDS
    },
    Kernel {
        name: "neon sdot",
        form: Form::SignedBytes,
        weight_size: 1,
        group: 4,
        step: 8,
        rate: 76.0,
        run: sdot,
        ..WORDS
    },
    // Widening shares no port with the multiplies on most cores, and halves what the small caches must hold.
    Kernel { name: "neon widened", weight_size: 1, run: widening::<true>, ..WORDS },
    WORDS,
];

#[target_feature(enable = "neon")]
unsafe fn widening<const WIDEN: bool>(job: &Job<'_>) {
    // SAFETY: the caller vouches for the job.
    unsafe { panel::<Words<WIDEN>, ROWS>(job) }
}

#[target_feature(enable = "neon,dotprod")]
unsafe fn sdot(job: &Job<'_>) {
    // SAFETY: the caller vouches for the job.
    unsafe { panel::<Bytes, ROWS>(job) }
}

#[target_feature(enable = "neon,dotprod,i8mm")]
unsafe fn smmla(job: &Job<'_>) {
    // SAFETY: the caller vouches for the job.
    unsafe { panel::<Squares, ROWS>(job) }
}

/// `smlal` by lane. With `WIDEN`, the weights are stored as bytes.
struct Words<const WIDEN: bool>;

impl<const WIDEN: bool> Words<WIDEN> {
    #[inline(always)]
    unsafe fn lane<const LANE: i32, const R: usize, const V: usize>(
        sums: &mut [[[int32x4_t; 2]; V]; R],
        x: &[int16x4_t; R],
        w: *const u8,
    ) {
        // SAFETY: a step has a vector of weights for each lane and each of `V`.
        unsafe {
            for vector in 0..V {
                let at = 8 * (LANE as usize * V + vector);
                let weights = if WIDEN { vmovl_s8(vld1_s8(w.add(at).cast())) } else { vld1q_s16(w.add(2 * at).cast()) };
                for (sums, &x) in sums.iter_mut().zip(x) {
                    let [low, high] = &mut sums[vector];
                    *low = vmlal_lane_s16::<LANE>(*low, vget_low_s16(weights), x);
                    *high = vmlal_high_lane_s16::<LANE>(*high, weights, x);
                }
            }
        }
    }
}

impl<const WIDEN: bool> Dot for Words<WIDEN> {
    type Sums = [int32x4_t; 2];
    const LANES: usize = 8;
    const X_BYTES: usize = 8;
    const WEIGHT_BYTES: usize = if WIDEN { 32 } else { 64 };

    #[inline(always)]
    unsafe fn step<const R: usize, const V: usize>(sums: &mut [[Self::Sums; V]; R], x: [*const u8; R], w: *const u8) {
        // SAFETY: a step has four words in each row.
        unsafe {
            let mut words = [vdup_n_s16(0); R];
            for (words, x) in words.iter_mut().zip(x) {
                *words = vld1_s16(x.cast());
            }
            Self::lane::<0, R, V>(sums, &words, w);
            Self::lane::<1, R, V>(sums, &words, w);
            Self::lane::<2, R, V>(sums, &words, w);
            Self::lane::<3, R, V>(sums, &words, w);
        }
    }
}

/// `sdot` by lane.
struct Bytes;

impl Bytes {
    #[inline(always)]
    unsafe fn lane<const LANE: usize, const R: usize, const V: usize>(
        sums: &mut [[[int32x4_t; 2]; V]; R],
        x: &[int8x8_t; R],
        w: *const u8,
    ) {
        // SAFETY: a step has two registers of weights for each lane and each of `V`.
        unsafe {
            for register in 0..2 * V {
                let weights = vld1q_s8(w.add(16 * (LANE * 2 * V + register)).cast());
                for (sums, &x) in sums.iter_mut().zip(x) {
                    let sum = &mut sums[register / 2][register % 2];
                    *sum = add_dot::<LANE>(*sum, weights, x);
                }
            }
        }
    }
}

impl Dot for Bytes {
    type Sums = [int32x4_t; 2];
    const LANES: usize = 8;
    const X_BYTES: usize = 8;
    const WEIGHT_BYTES: usize = 64;

    #[inline(always)]
    unsafe fn step<const R: usize, const V: usize>(sums: &mut [[Self::Sums; V]; R], x: [*const u8; R], w: *const u8) {
        // SAFETY: a step has eight bytes in each row.
        unsafe {
            let mut bytes = [vdup_n_s8(0); R];
            for (bytes, x) in bytes.iter_mut().zip(x) {
                *bytes = vld1_s8(x.cast());
            }
            Self::lane::<0, R, V>(sums, &bytes, w);
            Self::lane::<1, R, V>(sums, &bytes, w);
        }
    }
}

/// Stable Rust has no intrinsic for `sdot`.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn add_dot<const LANE: usize>(mut sum: int32x4_t, weights: int8x16_t, x: int8x8_t) -> int32x4_t {
    // SAFETY: the instruction is enabled, and works on registers alone.
    unsafe {
        asm!(
            "sdot {sum:v}.4s, {w:v}.16b, {x:v}.4b[{lane}]",
            sum = inout(vreg) sum, w = in(vreg) weights, x = in(vreg) x, lane = const LANE,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

/// `smmla`: two rows times two columns, eight deep. Between steps, the registers of two rows hold such squares.
struct Squares;

impl Squares {
    /// Turns four columns of two rows into two squares, or back.
    #[inline(always)]
    unsafe fn exchange<const R: usize, const V: usize>(sums: &mut [[[int32x4_t; 2]; V]; R]) {
        for [upper, lower] in sums.as_chunks_mut::<2>().0 {
            for (upper, lower) in upper.as_flattened_mut().iter_mut().zip(lower.as_flattened_mut()) {
                let [a, b]: [int64x2_t; 2] = cast([*upper, *lower]);
                // SAFETY: the caller vouches for NEON.
                [*upper, *lower] = cast(unsafe { [vzip1q_s64(a, b), vzip2q_s64(a, b)] });
            }
        }
    }
}

impl Dot for Squares {
    type Sums = [int32x4_t; 2];
    const LANES: usize = 8;
    const X_BYTES: usize = 8;
    const WEIGHT_BYTES: usize = 64;

    #[inline(always)]
    unsafe fn begin<const R: usize, const V: usize>(sums: &mut [[Self::Sums; V]; R]) {
        // SAFETY: the caller vouches for NEON.
        unsafe { Self::exchange(sums) }
    }

    #[inline(always)]
    unsafe fn step<const R: usize, const V: usize>(sums: &mut [[Self::Sums; V]; R], x: [*const u8; R], w: *const u8) {
        // SAFETY: a step has eight bytes in each row and in each column.
        unsafe {
            // Each two rows share a register. A single row is there twice.
            let mut pairs = [vdupq_n_s32(0); R];
            for row in (0..R).step_by(2) {
                pairs[row] = cast(vcombine_s8(vld1_s8(x[row].cast()), vld1_s8(x[(row + 1) % R].cast())));
            }
            for four in 0..2 * V {
                let [left, right] = w.cast::<[int32x4_t; 2]>().add(four).read_unaligned();
                let (vector, half) = (four / 2, four % 2);
                if R == 1 {
                    let zero = vdupq_n_s32(0);
                    let dots = vpaddq_s32(lane_dot::sdot(zero, pairs[0], left), lane_dot::sdot(zero, pairs[0], right));
                    sums[0][vector][half] = vaddq_s32(sums[0][vector][half], dots);
                }
                for (index, [upper, lower]) in sums.as_chunks_mut::<2>().0.iter_mut().enumerate() {
                    upper[vector][half] = add_square(upper[vector][half], pairs[2 * index], left);
                    lower[vector][half] = add_square(lower[vector][half], pairs[2 * index], right);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn finish<const R: usize, const V: usize>(sums: &mut [[Self::Sums; V]; R], _: &Job<'_>, _: usize) {
        // SAFETY: the caller vouches for NEON.
        unsafe { Self::exchange(sums) }
    }
}

/// Stable Rust has no intrinsic for `smmla`.
#[inline]
#[target_feature(enable = "neon,i8mm")]
fn add_square(mut sums: int32x4_t, rows: int32x4_t, columns: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction is enabled, and works on registers alone.
    unsafe {
        asm!(
            "smmla {sums:v}.4s, {rows:v}.16b, {columns:v}.16b",
            sums = inout(vreg) sums, rows = in(vreg) rows, columns = in(vreg) columns,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}
