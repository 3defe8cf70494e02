//! From four vectors of scaled values to their codes.

use crate::simd::{Floats, Simd};
use crate::{Encoder, Storage};

pub(crate) trait Narrowing: Copy {
    /// The bytes of a code.
    const SIZE: usize;

    fn round<S: Simd>(self, simd: S, scaled: S::F) -> S::I;

    /// The codes, in order. Only words reach the second vector.
    fn narrow<S: Simd>(self, simd: S, rounded: [S::I; 4]) -> [S::I; 2];
}

/// Clamps after narrowing, where one instruction does four vectors of results.
///
/// With `FULL`, results run from 0 to 255 steps, as after a relu, so narrowing clamps them by itself.
#[derive(Clone, Copy)]
pub(crate) struct Bytes<const FULL: bool> {
    least: u8,
    /// The zero point and the greatest code, counted from the least.
    zero: i16,
    span: u8,
}

impl Bytes<false> {
    pub fn new(result: &Encoder) -> Option<Self> {
        let [low, high] = result.clamp.map(|bound| bound.round_ties_even() as i32);
        let span = u8::try_from(high.checked_sub(low)?).ok()?;
        Some(Self { least: low.wrapping_add(result.zero) as u8, zero: i16::try_from(low.checked_neg()?).ok()?, span })
    }

    pub fn full(self) -> Option<Bytes<true>> {
        let Self { least, zero, span } = self;
        (zero == 0 && span == u8::MAX).then_some(Bytes { least, zero, span })
    }
}

impl<const FULL: bool> Narrowing for Bytes<FULL> {
    const SIZE: usize = 1;

    #[inline(always)]
    fn round<S: Simd>(self, simd: S, scaled: S::F) -> S::I {
        simd.round_to_ints(scaled)
    }

    #[inline(always)]
    fn narrow<S: Simd>(self, simd: S, rounded: [S::I; 4]) -> [S::I; 2] {
        let bytes = match FULL {
            true => simd.narrow_to_bytes(rounded, 0),
            false => simd.min_bytes(
                simd.narrow_to_bytes(rounded, self.zero),
                simd.splat_int(i32::from_ne_bytes([self.span; 4])),
            ),
        };
        [simd.add_bytes(bytes, simd.splat_int(i32::from_ne_bytes([self.least; 4]))); 2]
    }
}

/// Signed words.
#[derive(Clone, Copy)]
pub(crate) struct Words {
    clamp: [f32; 2],
    zero: i32,
}

impl Words {
    pub fn new(result: &Encoder) -> Option<Self> {
        (result.storage == Storage::I16).then_some(Self { clamp: result.clamp, zero: result.zero })
    }
}

impl Narrowing for Words {
    const SIZE: usize = 2;

    #[inline(always)]
    fn round<S: Simd>(self, simd: S, scaled: S::F) -> S::I {
        let clamped = scaled.clamp(simd.splat(self.clamp[0]), simd.splat(self.clamp[1]));
        simd.add_ints(simd.round_to_ints(clamped), simd.splat_int(self.zero))
    }

    #[inline(always)]
    fn narrow<S: Simd>(self, simd: S, [a, b, c, d]: [S::I; 4]) -> [S::I; 2] {
        [simd.narrow_to_words([a, b]), simd.narrow_to_words([c, d])]
    }
}
