//! The common store, from sums to bytes, on AVX2. It clamps after packing, where one instruction does 32 results.

use std::arch::x86_64::*;

use super::Runs;
use super::requantize::{Residual, Scaled};
use crate::{Encoder, Isa, Scaling, Storage};

/// The codes of a result that fits a byte. It also proves that this CPU has AVX2.
#[derive(Clone, Copy)]
pub(super) struct ByteRange {
    least: u8,
    /// The zero point and the greatest code, counted from the least.
    zero: i16,
    span: u8,
}

impl ByteRange {
    /// `None` unless the result is bytes, and no float that is converted can overflow an `i32`.
    pub(super) fn new(
        isa: Isa,
        multipliers: &[f32],
        result: &Encoder,
        residual: Option<&Residual>,
        leak: Option<f32>,
    ) -> Option<Self> {
        let gain = match (result.scaling, leak) {
            (Scaling::Times(1.0), None) => 1.0,
            (Scaling::Over(step), Some(slope)) if slope.abs() <= 1.0 => 2.0 / step,
            _ => return None,
        };
        let converts = match residual {
            None => multipliers.iter().all(|multiplier| (multiplier * gain).abs() < 1.0),
            Some(Residual { multiplier, other, .. }) => {
                let moderate = [multiplier, &other.scale].iter().all(|factor| factor.abs() < 1024.0);
                moderate && other.storage.size() == 1 && multipliers.iter().all(|multiplier| multiplier.is_finite())
            }
        };
        let [low, high] = result.clamp.map(|bound| bound.round_ties_even() as i32);
        if !(isa.has_avx2() && converts && result.storage.size() == 1) {
            return None;
        }
        let span = u8::try_from(high.checked_sub(low)?).ok()?;
        Some(Self { least: low.wrapping_add(result.zero) as u8, zero: i16::try_from(low.checked_neg()?).ok()?, span })
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn packer(self) -> Packer {
        let [least, span] = [_mm256_set1_epi8(self.least as i8), _mm256_set1_epi8(self.span as i8)];
        Packer { least, span, zero: _mm256_set1_epi16(self.zero) }
    }

    #[inline(always)]
    pub(super) fn write(self, scaled: &Scaled, runs: Runs<'_, i32>, other: &[u8]) {
        // SAFETY: `self` proves AVX2.
        unsafe {
            if let (Some(slope), Scaling::Over(step)) = (scaled.leak, scaled.result.scaling) {
                return write(self, &scaled.multipliers, runs, Leaky { slope, step }, other);
            }
            match &scaled.residual {
                None if self.zero == 0 && self.span == u8::MAX => {
                    write(self, &scaled.multipliers, runs, Alone::<true>, other)
                }
                None => write(self, &scaled.multipliers, runs, Alone::<false>, other),
                Some(residual) => write(self, &scaled.multipliers, runs, Added::new(residual), other),
            }
        }
    }
}

/// A [`ByteRange`] in registers.
#[derive(Clone, Copy)]
struct Packer {
    least: __m256i,
    span: __m256i,
    zero: __m256i,
}

impl Packer {
    /// Rounds two vectors into words. Each half of the register holds four of `a`, then four of `b`.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn words<F: Finish>(self, a: __m256, b: __m256) -> __m256i {
        let words = _mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b));
        if F::PACKING_CLAMPS { words } else { _mm256_adds_epi16(words, self.zero) }
    }

    /// Clamps two results of [`Self::words`] into codes. Each half holds eight of `a`, then eight of `b`.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn bytes<F: Finish>(self, a: __m256i, b: __m256i) -> __m256i {
        let bytes = _mm256_packus_epi16(a, b);
        _mm256_add_epi8(if F::PACKING_CLAMPS { bytes } else { _mm256_min_epu8(bytes, self.span) }, self.least)
    }
}

/// What happens between scaling and rounding.
trait Finish: Copy {
    const ADDS: bool;
    /// Results run from 0 to 255 steps, as after a relu, so packing clamps them by itself.
    const PACKING_CLAMPS: bool = false;

    /// Needs AVX2 and, if it adds, eight bytes at `other`.
    unsafe fn apply(self, scaled: __m256, other: *const u8) -> __m256;
}

#[derive(Clone, Copy)]
struct Alone<const PACKING_CLAMPS: bool>;

impl<const PACKING_CLAMPS: bool> Finish for Alone<PACKING_CLAMPS> {
    const ADDS: bool = false;
    const PACKING_CLAMPS: bool = PACKING_CLAMPS;

    #[inline(always)]
    unsafe fn apply(self, scaled: __m256, _: *const u8) -> __m256 {
        scaled
    }
}

/// The slope is at most 1, so the greater of the two is the right one.
#[derive(Clone, Copy)]
struct Leaky {
    slope: f32,
    step: f32,
}

impl Finish for Leaky {
    const ADDS: bool = false;

    #[inline(always)]
    unsafe fn apply(self, scaled: __m256, _: *const u8) -> __m256 {
        // SAFETY: the caller vouches for AVX2.
        unsafe {
            _mm256_div_ps(
                _mm256_max_ps(scaled, _mm256_mul_ps(scaled, _mm256_set1_ps(self.slope))),
                _mm256_set1_ps(self.step),
            )
        }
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

/// Where some results come from and go to. The methods need AVX2, and as many elements as they take.
#[derive(Clone, Copy)]
struct Cursor<F> {
    packer: Packer,
    finish: F,
    sums: *const i32,
    other: *const u8,
    out: *mut u8,
}

impl<F: Finish> Cursor<F> {
    #[inline(always)]
    fn moved(self, sums: usize, results: usize) -> Self {
        let (other, out) = (self.other.wrapping_add(results), self.out.wrapping_add(results));
        Self { sums: self.sums.wrapping_add(sums), other, out, ..self }
    }

    #[inline(always)]
    unsafe fn words(self, multipliers: [__m256; 2]) -> __m256i {
        // SAFETY: the caller vouches for 16 elements.
        unsafe {
            let mut values = multipliers;
            for (half, value) in values.iter_mut().enumerate() {
                let sums = _mm256_cvtepi32_ps(_mm256_loadu_si256(self.sums.add(8 * half).cast()));
                *value = self.finish.apply(_mm256_mul_ps(sums, *value), self.other.wrapping_add(8 * half));
            }
            self.packer.words::<F>(values[0], values[1])
        }
    }

    /// The codes of 16 results from here, then of 16 from `next`.
    #[inline(always)]
    unsafe fn bytes(self, next: Self, multipliers: [[__m256; 2]; 2]) -> __m256i {
        // SAFETY: the caller vouches for 16 elements at each.
        unsafe {
            let bytes = self.packer.bytes::<F>(self.words(multipliers[0]), next.words(multipliers[1]));
            _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))
        }
    }

    #[inline(always)]
    unsafe fn write_32(self, multipliers: [[__m256; 2]; 2]) {
        // SAFETY: the caller vouches for 32 elements.
        unsafe { _mm256_storeu_si256(self.out.cast(), self.bytes(self.moved(16, 16), multipliers)) }
    }

    #[inline(always)]
    unsafe fn write_16(self, multipliers: [__m256; 2]) {
        // SAFETY: the caller vouches for 16 elements.
        unsafe { _mm_storeu_si128(self.out.cast(), _mm256_castsi256_si128(self.bytes(self, [multipliers; 2]))) }
    }

    #[inline(always)]
    unsafe fn write_8(self, multipliers: __m256) {
        // SAFETY: the caller vouches for eight elements.
        unsafe {
            let scaled = _mm256_mul_ps(_mm256_cvtepi32_ps(_mm256_loadu_si256(self.sums.cast())), multipliers);
            let values = self.finish.apply(scaled, self.other);
            let words = self.packer.words::<F>(values, values);
            let bytes = self.packer.bytes::<F>(words, words);
            let bytes = _mm_unpacklo_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256::<1>(bytes));
            _mm_storel_epi64(self.out.cast(), bytes);
        }
    }

    /// Writes fewer than 16.
    #[inline(always)]
    unsafe fn write_few(self, len: usize, multipliers: [__m256; 2]) {
        let (mut sums, mut other, mut out) = ([0; 16], [0; 16], [0; 16]);
        // SAFETY: the caller vouches for `len` elements, and the copies have 16.
        unsafe {
            self.sums.copy_to_nonoverlapping(sums.as_mut_ptr(), len);
            if F::ADDS {
                self.other.copy_to_nonoverlapping(other.as_mut_ptr(), len);
            }
            Self { sums: sums.as_ptr(), other: other.as_ptr(), out: out.as_mut_ptr(), ..self }.write_16(multipliers);
            self.out.copy_from_nonoverlapping(out.as_ptr(), len);
        }
    }
}

#[target_feature(enable = "avx2")]
fn write<F: Finish>(range: ByteRange, multipliers: &[f32], runs: Runs<'_, i32>, finish: F, other: &[u8]) {
    let runs = if runs.len.is_multiple_of(32) { runs } else { runs.joined() };
    let Runs { count, len, mut column, at, width, sums, stride, out, element_size, .. } = runs;
    assert!(element_size == 1 && multipliers.len() >= width + 56);
    assert!(!F::ADDS || at + (count - 1) * width + len <= other.len());
    let other = other.as_ptr().wrapping_add(at);
    let mut first = Cursor { packer: range.packer(), finish, sums: sums.as_ptr(), other, out };
    let (advance, mut left) = (if width > 32 { 32 } else { 32 % width }, len);
    // SAFETY: each step stays within the runs, and within 56 multipliers of a column.
    unsafe {
        let from = |column: usize| multipliers.as_ptr().add(column).cast::<[[__m256; 2]; 2]>().read_unaligned();
        let each_run = |first: Cursor<F>| (0..count).map(move |run| first.moved(run * stride, run * width));
        // Down the runs first, so that the multipliers stay in registers.
        while left >= 32 {
            let multipliers = from(column);
            if count == 1 {
                first.write_32(multipliers);
            } else {
                for cursor in each_run(first) {
                    cursor.write_32(multipliers);
                }
            }
            (first, left, column) = (first.moved(32, 32), left - 32, column + advance);
            column -= if column >= width { width } else { 0 };
        }
        if left >= 16 {
            let [multipliers, _] = from(column);
            for cursor in each_run(first) {
                cursor.write_16(multipliers);
            }
            (first, left, column) = (first.moved(16, 16), left - 16, column + 16);
        }
        if left >= 8 {
            let [[multipliers, _], _] = from(column);
            for cursor in each_run(first) {
                cursor.write_8(multipliers);
            }
            (first, left, column) = (first.moved(8, 8), left - 8, column + 8);
        }
        if left > 0 && len >= 8 {
            // The last eight overlap those before them.
            let [[multipliers, _], _] = from((column + left + 8 * width - 8) % width);
            for cursor in each_run(first.moved(left.wrapping_sub(8), left.wrapping_sub(8))) {
                cursor.write_8(multipliers);
            }
        } else if left > 0 {
            let [multipliers, _] = from(column);
            for cursor in each_run(first) {
                cursor.write_few(left, multipliers);
            }
        }
    }
}
