//! Vectors as AVX2 registers.
#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::ops::{Add, Div, Mul, Sub};

use super::{Floats, LANES, Simd};
use crate::Isa;

/// Proof that this CPU has AVX2, FMA and F16C.
#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

/// Only an [`Avx2`] makes one, so it is the same proof.
#[derive(Clone, Copy)]
pub(crate) struct Register(__m256);

impl Avx2 {
    #[inline(always)]
    pub(crate) fn new(isa: Isa) -> Option<Self> {
        isa.has_avx2().then_some(Self(()))
    }

    /// Calls `kernel` in a function that may use these instructions, into which it must be inlined.
    #[inline(always)]
    pub(crate) fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn with_features<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` proves the features.
        unsafe { with_features(kernel) }
    }
}

impl Simd for Avx2 {
    type F = Register;

    #[inline(always)]
    fn splat(self, value: f32) -> Register {
        // SAFETY: `self` proves AVX2.
        Register(unsafe { _mm256_set1_ps(value) })
    }

    #[inline(always)]
    fn vector(self, values: [f32; LANES]) -> Register {
        Register(bytemuck::cast(values))
    }

    #[inline(always)]
    fn widen_bytes(self, values: [i8; LANES]) -> Register {
        // SAFETY: `self` proves AVX2.
        Register(unsafe { _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bytemuck::cast(values)))) })
    }

    #[inline(always)]
    fn widen_nibbles(self, values: [u8; LANES]) -> [Register; 2] {
        // SAFETY: `self` proves AVX2.
        unsafe {
            let pairs = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bytemuck::cast(values)));
            let (low, high) = (_mm256_and_si256(pairs, _mm256_set1_epi32(15)), _mm256_srli_epi32::<4>(pairs));
            [Register(_mm256_cvtepi32_ps(low)), Register(_mm256_cvtepi32_ps(high))]
        }
    }

    #[inline(always)]
    fn widen_halves(self, values: [half::f16; LANES]) -> Register {
        // SAFETY: `self` proves F16C.
        Register(unsafe { _mm256_cvtph_ps(bytemuck::cast(values)) })
    }

    #[inline(always)]
    fn mul_add(self, a: f32, b: f32, c: f32) -> f32 {
        a.mul_add(b, c)
    }

    #[inline(always)]
    fn round_to_bytes(self, [a, b, c, d]: [Register; 4], zero: i32) -> [u8; 4 * LANES] {
        // SAFETY: `self` proves AVX2.
        unsafe {
            let (zero, low_byte) = (_mm256_set1_epi16(zero as i16), _mm256_set1_epi16(0xff));
            let low = _mm256_packs_epi32(_mm256_cvtps_epi32(a.0), _mm256_cvtps_epi32(b.0));
            let high = _mm256_packs_epi32(_mm256_cvtps_epi32(c.0), _mm256_cvtps_epi32(d.0));
            let low = _mm256_and_si256(_mm256_add_epi16(low, zero), low_byte);
            let high = _mm256_and_si256(_mm256_add_epi16(high, zero), low_byte);
            // Packing works within each half of a register, which interleaves the groups of four.
            let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
            bytemuck::cast(_mm256_permutevar8x32_epi32(_mm256_packus_epi16(low, high), order))
        }
    }
}

impl Floats for Register {
    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        bytemuck::cast(self.0)
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        // SAFETY: `self` proves FMA.
        Self(unsafe { _mm256_fmadd_ps(self.0, factor.0, addend.0) })
    }

    #[inline(always)]
    fn clamp(self, low: Self, high: Self) -> Self {
        // SAFETY: `self` proves AVX2. Both instructions give their second operand when it is NaN.
        Self(unsafe { _mm256_min_ps(high.0, _mm256_max_ps(low.0, self.0)) })
    }

    #[inline(always)]
    fn nan_to_zero(self) -> Self {
        // SAFETY: `self` proves AVX2.
        Self(unsafe { _mm256_and_ps(self.0, _mm256_cmp_ps::<_CMP_ORD_Q>(self.0, self.0)) })
    }
}

macro_rules! operators {
    ($($name:ident $method:ident $intrinsic:ident),*) => {$(
        impl $name for Register {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                // SAFETY: `self` proves AVX2.
                Self(unsafe { $intrinsic(self.0, other.0) })
            }
        }
    )*};
}
operators!(Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);
