//! The instructions that the steps are made of, on registers of 256 and of 512 bits.
//!
//! The arithmetic is in short `asm!` blocks. With intrinsics the compiler reorders the multiplies and spills the tile.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::Pod;

/// A register of either width. Every method needs its instruction set, and pointers to as much as it reads.
pub(super) trait Vector: Pod {
    const LANES: usize;

    /// Four bytes, in every lane.
    unsafe fn broadcast(at: *const u8) -> Self;
    /// Signed bytes, as words.
    unsafe fn widen(at: *const u8) -> Self;
    /// Sixteen bytes of a row, through each of the two shuffles at `shuffles`.
    unsafe fn deal(x: *const u8, shuffles: *const u8) -> [Self; 2];

    unsafe fn add_words(self, x: Self, weights: Self) -> Self;
    unsafe fn add_pairs(self, x: Self, weights: Self) -> Self;
    unsafe fn add_fours(self, x: [Self; 2], weights: [Self; 2]) -> Self;

    /// [`Self::add_fours`] for a row of a tile. `weights` are those at `step`.
    #[inline(always)]
    unsafe fn add_fours_to_row<const V: usize>(
        sums: &mut [Self; V],
        x: [Self; 2],
        weights: [[Self; V]; 2],
        _step: *const u8,
    ) {
        for vector in 0..V {
            // SAFETY: the caller vouches for the instruction set.
            sums[vector] = unsafe { sums[vector].add_fours(x, [weights[0][vector], weights[1][vector]]) };
        }
    }
}

/// The methods of [`Vector`] that differ only in their class of register.
macro_rules! multiplies {
    ($features:literal, $class:ident, $ones:expr) => {
        #[inline]
        #[target_feature(enable = $features)]
        unsafe fn add_words(mut self, x: Self, weights: Self) -> Self {
            // SAFETY: enabled instructions on registers alone.
            unsafe {
                asm!(
                    "vpmaddwd {t}, {x}, {w}",
                    "vpaddd {sum}, {sum}, {t}",
                    sum = inout($class) self, x = in($class) x, w = in($class) weights, t = out($class) _,
                    options(nomem, nostack, preserves_flags),
                );
            }
            self
        }

        #[inline]
        #[target_feature(enable = $features)]
        unsafe fn add_pairs(mut self, x: Self, weights: Self) -> Self {
            // SAFETY: enabled instructions on registers alone.
            unsafe {
                asm!(
                    "vpmaddubsw {t}, {x}, {w}",
                    "vpmaddwd {t}, {t}, {ones}",
                    "vpaddd {sum}, {sum}, {t}",
                    sum = inout($class) self, x = in($class) x, w = in($class) weights, t = out($class) _,
                    ones = in($class) $ones,
                    options(nomem, nostack, preserves_flags),
                );
            }
            self
        }

        #[inline]
        #[target_feature(enable = $features)]
        unsafe fn add_fours(mut self, x: [Self; 2], weights: [Self; 2]) -> Self {
            // SAFETY: enabled instructions on registers alone.
            unsafe {
                asm!(
                    "vpmaddubsw {t}, {x0}, {w0}",
                    "vpmaddubsw {u}, {x1}, {w1}",
                    "vpaddw {t}, {t}, {u}",
                    "vpmaddwd {t}, {t}, {ones}",
                    "vpaddd {sum}, {sum}, {t}",
                    sum = inout($class) self, x0 = in($class) x[0], x1 = in($class) x[1], w0 = in($class) weights[0],
                    w1 = in($class) weights[1], t = out($class) _, u = out($class) _, ones = in($class) $ones,
                    options(nomem, nostack, preserves_flags),
                );
            }
            self
        }
    };
}

impl Vector for __m256i {
    const LANES: usize = 8;

    multiplies!("avx2", ymm_reg, _mm256_set1_epi16(1));

    #[inline(always)]
    unsafe fn broadcast(at: *const u8) -> Self {
        // SAFETY: the caller's promises.
        unsafe { _mm256_set1_epi32(at.cast::<i32>().read_unaligned()) }
    }

    #[inline(always)]
    unsafe fn widen(at: *const u8) -> Self {
        // SAFETY: the caller's promises.
        unsafe { _mm256_cvtepi8_epi16(_mm_loadu_si128(at.cast())) }
    }

    /// The tile leaves no registers for the shuffles.
    #[inline(always)]
    unsafe fn deal(x: *const u8, shuffles: *const u8) -> [Self; 2] {
        // SAFETY: the caller's promises.
        unsafe {
            let x = _mm256_broadcastsi128_si256(_mm_loadu_si128(x.cast()));
            [_mm256_shuffle_epi8(x, read_anew(shuffles, 0)), _mm256_shuffle_epi8(x, read_anew(shuffles, 1))]
        }
    }

    #[inline(always)]
    unsafe fn add_fours_to_row<const V: usize>(
        sums: &mut [Self; V],
        x: [Self; 2],
        [first, second]: [[Self; V]; 2],
        step: *const u8,
    ) {
        // SAFETY: the caller's promises.
        unsafe {
            match &mut sums[..] {
                [left, right] => {
                    [*left, *right] = add_fours_twice([*left, *right], x, [first[0], second[0], first[V - 1]], step)
                }
                _ => sums[0] = sums[0].add_fours(x, [first[0], second[0]]),
            }
        }
    }
}

impl Vector for __m512i {
    const LANES: usize = 16;

    multiplies!("avx512f,avx512bw", zmm_reg, _mm512_set1_epi16(1));

    #[inline(always)]
    unsafe fn broadcast(at: *const u8) -> Self {
        // SAFETY: the caller's promises.
        unsafe { _mm512_set1_epi32(at.cast::<i32>().read_unaligned()) }
    }

    #[inline(always)]
    unsafe fn widen(at: *const u8) -> Self {
        // SAFETY: the caller's promises.
        unsafe { _mm512_cvtepi8_epi16(_mm256_loadu_si256(at.cast())) }
    }

    #[inline(always)]
    unsafe fn deal(x: *const u8, shuffles: *const u8) -> [Self; 2] {
        // SAFETY: the caller's promises.
        unsafe {
            let (x, [first, second]) = (_mm512_broadcast_i32x4(_mm_loadu_si128(x.cast())), vectors(shuffles, 0));
            [_mm512_shuffle_epi8(x, first), _mm512_shuffle_epi8(x, second)]
        }
    }
}

#[inline(always)]
pub(super) unsafe fn vectors<T: Vector, const V: usize>(at: *const u8, first: usize) -> [T; V] {
    // SAFETY: the caller vouches for the vectors.
    unsafe { at.cast::<T>().add(first).cast::<[T; V]>().read_unaligned() }
}

/// Vector `index` of a panel's step, which is aligned. It is read for each row, and so is never kept in a register.
#[inline(always)]
unsafe fn read_anew(step: *const u8, index: usize) -> __m256i {
    // SAFETY: the caller vouches for the vector.
    unsafe { step.cast::<__m256i>().add(index).read_volatile() }
}

/// [`Vector::add_fours`] for two vectors. The tile leaves no register for the last of their weights, so it is read from `step`.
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
        let last = _mm256_maddubs_epi16(x[1], read_anew(step, 3));
        asm!(
            "vpmaddubsw {t}, {x0}, {w0}",
            "vpmaddubsw {x1}, {x1}, {w1}",
            "vpmaddubsw {x0}, {x0}, {w2}",
            "vpaddw {t}, {t}, {x1}",
            "vpaddw {x0}, {x0}, {last}",
            "vpmaddwd {t}, {t}, {ones}",
            "vpmaddwd {x0}, {x0}, {ones}",
            "vpaddd {left}, {left}, {t}",
            "vpaddd {right}, {right}, {x0}",
            left = inout(ymm_reg) left, right = inout(ymm_reg) right,
            x0 = inout(ymm_reg) x[0] => _, x1 = inout(ymm_reg) x[1] => _, t = out(ymm_reg) _, last = in(ymm_reg) last,
            w0 = in(ymm_reg) w[0], w1 = in(ymm_reg) w[1], w2 = in(ymm_reg) w[2],
            ones = in(ymm_reg) _mm256_set1_epi16(1),
            options(nomem, nostack, preserves_flags),
        );
    }
    [left, right]
}
