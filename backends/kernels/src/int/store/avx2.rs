//! The common store, from sums to bytes, on AVX2. It clamps after packing, where one instruction does 32 results.

use std::arch::x86_64::*;

use super::Run;
use super::requantize::{Residual, Scaled};
use crate::{Encoder, Isa, Scaling, Storage};

/// The codes of a result that fits a byte. It also proves that this CPU has AVX2.
#[derive(Clone, Copy)]
pub(in crate::int) struct ByteRange {
    least: u8,
    /// The zero point and the greatest code, counted from the least.
    zero: i16,
    span: u8,
}

impl ByteRange {
    /// `None` unless the result is bytes, and no float that is converted can overflow an `i32`.
    pub(super) fn new(isa: Isa, multipliers: &[f32], result: &Encoder, residual: Option<&Residual>) -> Option<Self> {
        let converts = match residual {
            None => multipliers.iter().all(|multiplier| multiplier.abs() < 1.0),
            Some(Residual { multiplier, other, .. }) => {
                let moderate = [multiplier, &other.scale].iter().all(|factor| factor.abs() < 1024.0);
                moderate && other.storage.size() == 1 && multipliers.iter().all(|multiplier| multiplier.is_finite())
            }
        };
        let [low, high] = result.clamp.map(|bound| bound.round_ties_even() as i32);
        let bytes = result.storage.size() == 1 && result.scaling == Scaling::Times(1.0);
        if !(isa.has_avx2() && converts && bytes) {
            return None;
        }
        let span = u8::try_from(high.checked_sub(low)?).ok()?;
        Some(Self { least: low.wrapping_add(result.zero) as u8, zero: i16::try_from(low.checked_neg()?).ok()?, span })
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    pub(in crate::int) fn packer(self) -> Packer {
        let [least, span] = [_mm256_set1_epi8(self.least as i8), _mm256_set1_epi8(self.span as i8)];
        Packer { least, span, zero: _mm256_set1_epi16(self.zero) }
    }

    #[inline(always)]
    pub(super) fn write<'a>(
        self,
        scaled: &Scaled,
        columns: usize,
        runs: impl Iterator<Item = Run<'a, i32>>,
        other: &[u8],
    ) {
        // SAFETY: `self` proves AVX2.
        unsafe {
            match &scaled.residual {
                None => write(self, &scaled.multipliers, columns, runs, Alone, other),
                Some(residual) => write(self, &scaled.multipliers, columns, runs, Added::new(residual), other),
            }
        }
    }
}

/// A [`ByteRange`] in registers.
#[derive(Clone, Copy)]
pub(in crate::int) struct Packer {
    least: __m256i,
    span: __m256i,
    zero: __m256i,
}

impl Packer {
    /// Rounds two vectors into words. Each half of the register holds four of `a`, then four of `b`.
    #[inline]
    #[target_feature(enable = "avx2")]
    pub(in crate::int) fn words(self, a: __m256, b: __m256) -> __m256i {
        _mm256_adds_epi16(_mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b)), self.zero)
    }

    /// Clamps two results of [`Self::words`] into codes. Each half holds eight of `a`, then eight of `b`.
    #[inline]
    #[target_feature(enable = "avx2")]
    pub(in crate::int) fn bytes(self, a: __m256i, b: __m256i) -> __m256i {
        _mm256_add_epi8(_mm256_min_epu8(_mm256_packus_epi16(a, b), self.span), self.least)
    }
}

/// What happens between scaling and rounding.
trait Finish: Copy {
    const ADDS: bool;

    /// Needs AVX2 and, if it adds, eight bytes at `other`.
    unsafe fn apply(self, scaled: __m256, other: *const u8) -> __m256;
}

#[derive(Clone, Copy)]
struct Alone;

impl Finish for Alone {
    const ADDS: bool = false;

    #[inline(always)]
    unsafe fn apply(self, scaled: __m256, _: *const u8) -> __m256 {
        scaled
    }
}

#[derive(Clone, Copy)]
struct Added {
    clamp: [f32; 2],
    multiplier: f32,
    other_scale: f32,
    /// Turns the residual's byte into the float 2²³ + byte, with the sign bit flipped if it is signed.
    other_bits: i32,
    other_zero: f32,
}

impl Added {
    #[inline(always)]
    fn new(&Residual { clamp, multiplier, other }: &Residual) -> Self {
        const BASE: f32 = 8_388_608.0;
        let flip = if other.storage == Storage::I8 { 128 } else { 0 };
        let (other_bits, other_zero) = (BASE.to_bits() as i32 | flip, BASE + (other.zero + flip) as f32);
        Self { clamp, multiplier, other_scale: other.scale, other_bits, other_zero }
    }
}

impl Finish for Added {
    const ADDS: bool = true;

    #[inline(always)]
    unsafe fn apply(self, scaled: __m256, other: *const u8) -> __m256 {
        // SAFETY: the caller vouches for AVX2 and the bytes.
        unsafe {
            let own =
                _mm256_min_ps(_mm256_max_ps(scaled, _mm256_set1_ps(self.clamp[0])), _mm256_set1_ps(self.clamp[1]));
            let own = _mm256_round_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(own);
            let other = _mm256_xor_si256(
                _mm256_cvtepu8_epi32(_mm_loadl_epi64(other.cast())),
                _mm256_set1_epi32(self.other_bits),
            );
            let other = _mm256_sub_ps(_mm256_castsi256_ps(other), _mm256_set1_ps(self.other_zero));
            _mm256_add_ps(
                _mm256_mul_ps(own, _mm256_set1_ps(self.multiplier)),
                _mm256_mul_ps(other, _mm256_set1_ps(self.other_scale)),
            )
        }
    }
}

/// Needs AVX2, and 16 elements at each pointer that is used.
#[inline(always)]
unsafe fn sixteen(
    packer: Packer,
    finish: impl Finish,
    sums: *const i32,
    multipliers: *const f32,
    other: *const u8,
) -> __m256i {
    // SAFETY: the caller vouches for all of it.
    unsafe {
        let mut values = [_mm256_setzero_ps(); 2];
        for (half, value) in values.iter_mut().enumerate() {
            let sums = _mm256_cvtepi32_ps(_mm256_loadu_si256(sums.add(8 * half).cast()));
            let scaled = _mm256_mul_ps(sums, _mm256_loadu_ps(multipliers.add(8 * half)));
            *value = finish.apply(scaled, other.wrapping_add(8 * half));
        }
        packer.words(values[0], values[1])
    }
}

#[target_feature(enable = "avx2")]
fn write<'a, F: Finish>(
    range: ByteRange,
    multipliers: &[f32],
    columns: usize,
    runs: impl Iterator<Item = Run<'a, i32>>,
    finish: F,
    other: &[u8],
) {
    let packer = range.packer();
    let in_order = |bytes| _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    let advance = if columns > 32 { 32 } else { 32 % columns };
    assert!(multipliers.len() >= columns + 32);
    for Run { mut column, at, sums, out, .. } in runs {
        let len = sums.len();
        let other = if F::ADDS { &other[at..][..len] } else { &[] };
        assert!(column < columns && out.len() == len);
        let mut done = 0;
        // SAFETY: each step stays within `len` elements, and within 32 multipliers of a column.
        unsafe {
            let words = |index: usize, column: usize| {
                sixteen(
                    packer,
                    finish,
                    sums.as_ptr().add(index),
                    multipliers.as_ptr().add(column),
                    other.as_ptr().wrapping_add(index),
                )
            };
            while done + 32 <= len {
                let bytes = in_order(packer.bytes(words(done, column), words(done + 16, column + 16)));
                _mm256_storeu_si256(out.as_mut_ptr().add(done).cast(), bytes);
                (done, column) = (done + 32, column + advance);
                column -= if column >= columns { columns } else { 0 };
            }
            if done + 16 <= len {
                let words = words(done, column);
                _mm_storeu_si128(
                    out.as_mut_ptr().add(done).cast(),
                    _mm256_castsi256_si128(in_order(packer.bytes(words, words))),
                );
                (done, column) = (done + 16, column + 16);
            }
            if done < len {
                let (mut last_sums, mut last_other) = ([0; 16], [0; 16]);
                last_sums[..len - done].copy_from_slice(&sums[done..]);
                if F::ADDS {
                    last_other[..len - done].copy_from_slice(&other[done..]);
                }
                let words =
                    sixteen(packer, finish, last_sums.as_ptr(), multipliers.as_ptr().add(column), last_other.as_ptr());
                let bytes: [u8; 32] = bytemuck::cast(in_order(packer.bytes(words, words)));
                out[done..].copy_from_slice(&bytes[..len - done]);
            }
        }
    }
}
