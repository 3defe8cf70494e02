//! The lanes for x86-64, in 256 and 512 bits, with and without VNNI.
//!
//! Without it, products are added in 16 bits. Codes below 16 cannot overflow those in a whole block, so wider codes are
//! multiplied as two halves.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use super::lanes::{GROUPS, Kernel, Lanes, kernel};
use super::rows::RowBlock;

pub(super) const AVX2: Kernel = kernel!(Ymm<false>, 1, "avx2,f16c");
pub(super) const AVX_VNNI: Kernel = kernel!(Ymm<true>, 1, "avx2,f16c,avxvnni");
pub(super) const AVX512: Kernel = kernel!(Zmm<false>, 2, "avx512f,avx512bw,avx512vl");
pub(super) const AVX512_VNNI: Kernel = kernel!(Zmm<true>, 2, "avx512f,avx512bw,avx512vl,avx512vnni");

macro_rules! lanes {
    (
        $name:ident, $integers:ty, $floats:ty, $bytes:ty;
        $splat:ident, $and:ident, $shift:ident, $add16:ident, $add32:ident, $maddubs:ident, $madd:ident, $dpbusd:ident,
        $widen:ident, $from_halves:ident, $to_floats:ident, $splat_float:ident, $mul:ident, $add:ident
    ) => {
        #[derive(Clone, Copy)]
        struct $name<const VNNI: bool>;

        impl<const VNNI: bool> Lanes for $name<VNNI> {
            const COLUMNS: usize = size_of::<$integers>() / 4;
            type Codes = $integers;
            type Integers = $integers;
            type Floats = $floats;

            #[inline(always)]
            unsafe fn codes(bytes: *const u8) -> $integers {
                // SAFETY: the caller vouches for the pointer.
                unsafe { bytes.cast::<$integers>().read_unaligned() }
            }

            #[inline(always)]
            unsafe fn nibbles(codes: $integers) -> [$integers; 2] {
                // SAFETY: the caller vouches for the instruction set.
                unsafe {
                    let mask = $splat(0x0f0f_0f0f);
                    [$and(codes, mask), $and($shift::<4>(codes), mask)]
                }
            }

            #[inline(always)]
            unsafe fn zero_points(bytes: *const u8) -> $integers {
                // SAFETY: the caller vouches for the pointer and the instruction set.
                unsafe { $widen(bytemuck::cast(u128::from(bytes.cast::<$bytes>().read_unaligned()))) }
            }

            #[inline(always)]
            unsafe fn scales(bytes: *const u8, are_halves: bool) -> $floats {
                // SAFETY: the caller vouches for the pointer and the instruction set.
                unsafe {
                    match are_halves {
                        true => $from_halves(std::ptr::read_unaligned(bytes.cast())),
                        false => bytes.cast::<$floats>().read_unaligned(),
                    }
                }
            }

            #[inline(always)]
            unsafe fn dot<const WIDE: bool>(
                codes: &[$integers; GROUPS],
                zero_points: $integers,
                row: &RowBlock,
            ) -> $integers {
                // SAFETY: the caller vouches for the instruction set, and a row has four codes for each group.
                unsafe {
                    let fours = row.codes.as_ptr().cast::<i32>();
                    let mut sums = $madd(zero_points, $splat(row.negated_sum));
                    let mut low_sums = $splat(0);
                    let mut high_sums = $splat(0);
                    for (group, &codes) in codes.iter().enumerate() {
                        let four = $splat(fours.add(group).read_unaligned());
                        if VNNI {
                            sums = $dpbusd(sums, codes, four);
                        } else if WIDE {
                            let [low, high] = Self::nibbles(codes);
                            low_sums = $add16(low_sums, $maddubs(low, four));
                            high_sums = $add16(high_sums, $maddubs(high, four));
                        } else {
                            low_sums = $add16(low_sums, $maddubs(codes, four));
                        }
                    }
                    if !VNNI {
                        sums = $add32(sums, $madd(low_sums, $splat(0x0001_0001)));
                    }
                    if !VNNI && WIDE {
                        sums = $add32(sums, $madd(high_sums, $splat(0x0010_0010)));
                    }
                    sums
                }
            }

            #[inline(always)]
            unsafe fn add_scaled(sums: *mut f32, dots: $integers, scales: $floats, scale: f32) {
                // SAFETY: the caller vouches for the pointer and the instruction set.
                unsafe {
                    let sums = sums.cast::<$floats>();
                    let term = $mul($to_floats(dots), $mul(scales, $splat_float(scale)));
                    sums.write_unaligned($add(sums.read_unaligned(), term));
                }
            }

            #[inline(always)]
            unsafe fn prefetch(address: *const u8) {
                // SAFETY: every x86-64 has this instruction, and it never faults.
                unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
            }
        }
    };
}

lanes!(
    Ymm, __m256i, __m256, u64;
    _mm256_set1_epi32, _mm256_and_si256, _mm256_srli_epi16, _mm256_add_epi16, _mm256_add_epi32, _mm256_maddubs_epi16,
    _mm256_madd_epi16, _mm256_dpbusd_avx_epi32, _mm256_cvtepu8_epi32, _mm256_cvtph_ps, _mm256_cvtepi32_ps,
    _mm256_set1_ps, _mm256_mul_ps, _mm256_add_ps
);

lanes!(
    Zmm, __m512i, __m512, u128;
    _mm512_set1_epi32, _mm512_and_si512, _mm512_srli_epi16, _mm512_add_epi16, _mm512_add_epi32, _mm512_maddubs_epi16,
    _mm512_madd_epi16, _mm512_dpbusd_epi32, _mm512_cvtepu8_epi32, _mm512_cvtph_ps, _mm512_cvtepi32_ps,
    _mm512_set1_ps, _mm512_mul_ps, _mm512_add_ps
);
