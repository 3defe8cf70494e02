//! Eight floats at a time, so that a kernel is written once for AVX2 and for every other CPU.
//!
//! Write `#[inline(always)] fn kernel<S: Simd>(simd: S, ..)` and call it with `dispatch!(isa, kernel(..))`. Everything
//! that it calls must be `#[inline(always)]` too. Plain loops in it are vectorized for the same instruction set.

#[cfg(target_arch = "x86_64")]
mod avx2;
pub(crate) mod math;
mod portable;

use std::ops::{Add, Div, Mul, Sub};

#[cfg(target_arch = "x86_64")]
pub(crate) use avx2::Avx2;
pub(crate) use portable::Portable;

pub(crate) const LANES: usize = 8;

/// Proof that the CPU can run a kind of vector, and the only way to make one.
pub(crate) trait Simd: Copy {
    type F: Floats;

    fn splat(self, value: f32) -> Self::F;

    fn vector(self, values: [f32; LANES]) -> Self::F;

    /// The first eight of `values`.
    #[inline(always)]
    fn load(self, values: &[f32]) -> Self::F {
        self.vector(*values.first_chunk().expect("a whole vector"))
    }

    #[inline(always)]
    fn widen_bytes(self, values: [i8; LANES]) -> Self::F {
        self.vector(values.map(f32::from))
    }

    /// The low halves of the bytes, then the high halves.
    #[inline(always)]
    fn widen_nibbles(self, values: [u8; LANES]) -> [Self::F; 2] {
        [self.vector(values.map(|pair| (pair & 15).into())), self.vector(values.map(|pair| (pair >> 4).into()))]
    }

    #[inline(always)]
    fn widen_halves(self, values: [half::f16; LANES]) -> Self::F {
        self.vector(values.map(f32::from))
    }

    /// `a * b + c` on single floats, fused where that is fast.
    fn mul_add(self, a: f32, b: f32, c: f32) -> f32;

    /// `round_ties_even(value) + zero`, for values where that is a byte, signed or not.
    fn round_to_bytes(self, values: [Self::F; 4], zero: i32) -> [u8; 4 * LANES];
}

/// Eight floats.
pub(crate) trait Floats:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    fn to_array(self) -> [f32; LANES];

    /// `self * factor + addend`, fused where that is fast. Not for integer operators, whose bits are fixed.
    fn mul_add(self, factor: Self, addend: Self) -> Self;

    /// Holds each lane between the bounds. NaN stays NaN.
    fn clamp(self, low: Self, high: Self) -> Self;

    fn nan_to_zero(self) -> Self;

    /// Writes the first eight of `out`.
    #[inline(always)]
    fn store(self, out: &mut [f32]) {
        *out.first_chunk_mut().expect("a whole vector") = self.to_array();
    }
}

/// Calls `kernel(simd, arguments..)`, compiled for the best vectors that `isa` allows.
macro_rules! dispatch {
    ($isa:expr, $kernel:ident $(::<$($generic:tt),*>)? ($($argument:expr),* $(,)?)) => {{
        let isa: $crate::Isa = $isa;
        match isa.has_avx2() {
            #[cfg(target_arch = "x86_64")]
            true => {
                let simd = $crate::simd::Avx2::new(isa).expect("checked above");
                simd.enter(#[inline(always)] || $kernel $(::<_, $($generic),*>)? (simd, $($argument),*))
            }
            _ => $kernel $(::<_, $($generic),*>)? ($crate::simd::Portable, $($argument),*),
        }
    }};
}
pub(crate) use dispatch;

/// Adding this to a float below 2²² in size leaves its nearest integer, ties to even, in the low bits.
const ROUNDER: f32 = 12_582_912.0;

/// `value.round_ties_even() as i32` for values below 2²² in size, in a form that vectorizes on every CPU.
#[inline(always)]
pub(crate) fn round_small(value: f32) -> i32 {
    (value + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32
}

/// Holds `value` between the bounds in two instructions. NaN stays NaN.
#[inline(always)]
pub(crate) fn clamp(value: f32, low: f32, high: f32) -> f32 {
    let value = if low > value { low } else { value };
    if high < value { high } else { value }
}
