//! Vectors as arrays, which the compiler turns into pairs of NEON or SSE registers.

use std::ops::{Add, Div, Mul, Sub};

use super::{Floats, LANES, Simd, clamp, round_small};

#[derive(Clone, Copy)]
pub(crate) struct Portable;

#[derive(Clone, Copy)]
#[repr(align(16))]
pub(crate) struct Array([f32; LANES]);

impl Array {
    #[inline(always)]
    fn from_fn(lane: impl Fn(usize) -> f32) -> Self {
        Self([lane(0), lane(1), lane(2), lane(3), lane(4), lane(5), lane(6), lane(7)])
    }
}

impl Simd for Portable {
    type F = Array;

    #[inline(always)]
    fn splat(self, value: f32) -> Array {
        Array([value; LANES])
    }

    #[inline(always)]
    fn vector(self, values: [f32; LANES]) -> Array {
        Array(values)
    }

    #[inline(always)]
    fn mul_add(self, a: f32, b: f32, c: f32) -> f32 {
        // Without the instruction, `f32::mul_add` is a slow library call.
        if cfg!(any(target_arch = "aarch64", target_feature = "fma")) { a.mul_add(b, c) } else { a * b + c }
    }

    #[inline(always)]
    fn round_to_bytes(self, values: [Array; 4], zero: i32) -> [u8; 4 * LANES] {
        let mut bytes = [0; 4 * LANES];
        for (at, byte) in bytes.iter_mut().enumerate() {
            *byte = round_small(values[at / LANES].0[at % LANES]).wrapping_add(zero) as u8;
        }
        bytes
    }
}

impl Floats for Array {
    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        self.0
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self::from_fn(|lane| Portable.mul_add(self.0[lane], factor.0[lane], addend.0[lane]))
    }

    #[inline(always)]
    fn clamp(self, low: Self, high: Self) -> Self {
        Self::from_fn(|lane| clamp(self.0[lane], low.0[lane], high.0[lane]))
    }

    #[inline(always)]
    fn nan_to_zero(self) -> Self {
        Self::from_fn(|lane| if self.0[lane].is_nan() { 0.0 } else { self.0[lane] })
    }
}

macro_rules! operators {
    ($($name:ident $method:ident),*) => {$(
        impl $name for Array {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self::from_fn(|lane| self.0[lane].$method(other.0[lane]))
            }
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul, Div div);
