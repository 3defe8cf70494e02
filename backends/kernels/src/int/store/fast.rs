//! The common store, which goes from sums to codes in one pass.

use super::Runs;
use super::requantize::{Prelu, Residual, Scaled, Then, ThroughCodes};
use crate::narrowing::{Bytes, Narrowing, Words};
use crate::simd::{Floats, Simd, dispatch};
use crate::{Encoder, Scaling, Storage};

#[derive(Clone, Copy)]
pub(super) enum Fast {
    Bytes(Bytes<false>),
    Words(Words),
}

impl Fast {
    /// `None` unless the result is bytes or signed words, and no float that is converted can overflow an `i32`.
    pub(super) fn new(multipliers: &[f32], result: &Encoder, then: &Then) -> Option<Self> {
        let is_bytes = result.storage.size() == 1;
        let are_small = |gain: f32| multipliers.iter().all(|multiplier| (multiplier * gain).abs() < 1.0);
        let are_finite = multipliers.iter().all(|multiplier| multiplier.is_finite());
        let is_moderate = |factor: f32| factor.abs() < 1024.0;
        let converts = match (result.scaling, then) {
            (Scaling::Times(1.0), Then::Nothing) if is_bytes => are_small(1.0),
            (Scaling::Times(1.0), Then::Nothing) => are_finite,
            (Scaling::Over(step), Then::Leak(slope, through)) => {
                let is_in_range = match through {
                    Some(ThroughCodes { scale, .. }) => are_finite && is_moderate(*scale) && is_moderate(scale / step),
                    None => is_bytes && are_small(2.0 / step),
                };
                slope.abs() <= 1.0 && is_in_range
            }
            (Scaling::Times(1.0), Then::Add(Residual { multiplier, other, .. })) => {
                are_finite && is_moderate(*multiplier) && is_moderate(other.scale) && other.storage.size() <= 2
            }
            (Scaling::Times(1.0), Then::Prelu(Prelu { factors, slopes, .. })) => {
                is_bytes
                    && are_finite
                    && is_moderate(factors[0])
                    && slopes.iter().all(|slope| is_moderate(slope * factors[1]))
            }
            _ => false,
        };
        let fast = if is_bytes { Bytes::new(result).map(Self::Bytes) } else { Words::new(result).map(Self::Words) };
        fast.filter(|_| converts)
    }

    #[inline(always)]
    pub(super) fn write(self, scaled: &Scaled, runs: Runs<'_, i32>, other: &[u8]) {
        macro_rules! with {
            ($narrowing:expr, $finish:expr) => {{
                let finish = $finish;
                dispatch!(scaled.isa, write::<_, _>($narrowing, scaled, runs, finish, other))
            }};
        }
        macro_rules! adding {
            ($narrowing:expr, $residual:expr) => {
                match $residual.other.storage.size() {
                    1 => with!($narrowing, Added::<1>::new($residual)),
                    _ => with!($narrowing, Added::<2>::new($residual)),
                }
            };
        }
        match (self, &scaled.then, scaled.result.scaling) {
            (Self::Words(words), Then::Add(residual), _) => adding!(words, residual),
            (Self::Words(words), &Then::Leak(slope, Some(through)), Scaling::Over(step)) => {
                with!(words, Leaky { before: through, slope, step })
            }
            (Self::Words(words), ..) => with!(words, Alone),
            (Self::Bytes(bytes), &Then::Leak(slope, through), Scaling::Over(step)) => match through {
                Some(through) => with!(bytes, Leaky { before: through, slope, step }),
                None => with!(bytes, Leaky { before: Alone, slope, step }),
            },
            (Self::Bytes(bytes), Then::Add(residual), _) => adding!(bytes, residual),
            (Self::Bytes(bytes), &Then::Prelu(Prelu { clamp, factors, .. }), _) => {
                with!(bytes, Sloped { clamp, factors })
            }
            (Self::Bytes(bytes), ..) => match bytes.full() {
                Some(full) => with!(full, Alone),
                None => with!(bytes, Alone),
            },
        }
    }
}

/// What happens between scaling and rounding.
trait Finish: Copy {
    /// The bytes of a code of the residual, or 0 if there is none.
    const RESIDUAL_SIZE: usize = 0;
    const HAS_SLOPES: bool = false;

    /// `other` has the residual's codes, without a sign, if this adds, and the bits of the slopes if it has them.
    fn apply<S: Simd>(self, simd: S, scaled: S::F, other: S::I) -> S::F;
}

#[derive(Clone, Copy)]
struct Alone;

impl Finish for Alone {
    #[inline(always)]
    fn apply<S: Simd>(self, _: S, scaled: S::F, _: S::I) -> S::F {
        scaled
    }
}

impl Finish for ThroughCodes {
    #[inline(always)]
    fn apply<S: Simd>(self, simd: S, scaled: S::F, _: S::I) -> S::F {
        self.real(simd, scaled)
    }
}

/// The slope is at most 1, so the greater of the two is the right one.
#[derive(Clone, Copy)]
struct Leaky<F> {
    before: F,
    slope: f32,
    step: f32,
}

impl<F: Finish> Finish for Leaky<F> {
    #[inline(always)]
    fn apply<S: Simd>(self, simd: S, scaled: S::F, other: S::I) -> S::F {
        let real = self.before.apply(simd, scaled, other);
        real.max(real * simd.splat(self.slope)) / simd.splat(self.step)
    }
}

/// The layer's own result, less its zero point.
#[inline(always)]
pub(super) fn rounded<S: Simd>(simd: S, scaled: S::F, [low, high]: [f32; 2]) -> S::F {
    let own = scaled.clamp(simd.splat(low), simd.splat(high));
    // Portable code has no instruction that rounds.
    if S::REGISTERS < 16 { simd.round_small(own) } else { own.round_ties_even() }
}

/// See [`Prelu`].
#[inline(always)]
pub(super) fn sloped<S: Simd>(simd: S, own: S::F, slopes: S::F, [above, below]: [f32; 2]) -> S::F {
    simd.select(simd.less(own, simd.splat(0.0)), own * slopes * simd.splat(below), own * simd.splat(above))
}

#[derive(Clone, Copy)]
struct Sloped {
    clamp: [f32; 2],
    factors: [f32; 2],
}

impl Finish for Sloped {
    const HAS_SLOPES: bool = true;

    #[inline(always)]
    fn apply<S: Simd>(self, simd: S, scaled: S::F, slopes: S::I) -> S::F {
        sloped(simd, rounded(simd, scaled, self.clamp), simd.float_of_bits(slopes), self.factors)
    }
}

#[derive(Clone, Copy)]
struct Added<const SIZE: usize> {
    clamp: [f32; 2],
    multiplier: f32,
    other_scale: f32,
    /// Turns the residual's code into the float 2²³ + code, with the sign bit flipped if it is signed.
    other_bits: i32,
    other_zero: f32,
}

impl<const SIZE: usize> Added<SIZE> {
    #[inline(always)]
    fn new(&Residual { clamp, multiplier, other }: &Residual) -> Self {
        const BASE: f32 = 8_388_608.0;
        let flip = match other.storage {
            Storage::I8 => 1 << 7,
            Storage::I16 => 1 << 15,
            _ => 0,
        };
        let (other_bits, other_zero) = (BASE.to_bits() as i32 | flip, BASE + (other.zero + flip) as f32);
        Self { clamp, multiplier, other_scale: other.scale, other_bits, other_zero }
    }
}

impl<const SIZE: usize> Finish for Added<SIZE> {
    const RESIDUAL_SIZE: usize = SIZE;

    #[inline(always)]
    fn apply<S: Simd>(self, simd: S, scaled: S::F, other: S::I) -> S::F {
        let own = rounded(simd, scaled, self.clamp);
        let other = simd.float_of_bits(simd.xor(other, simd.splat_int(self.other_bits))) - simd.splat(self.other_zero);
        own * simd.splat(self.multiplier) + other * simd.splat(self.other_scale)
    }
}

/// Where the first of some runs comes from and goes to.
struct Cursor<S, R, F> {
    simd: S,
    narrowing: R,
    finish: F,
    count: usize,
    /// The distances between runs, of sums and of results.
    stride: usize,
    width: usize,
    /// From the first column of the result on.
    multipliers: *const f32,
    slopes: *const f32,
    sums: *const i32,
    other: *const u8,
    out: *mut u8,
}

impl<S: Simd, R: Narrowing, F: Finish> Cursor<S, R, F> {
    /// Writes `len` results of each run, which end in the last of `N` vectors, and fill it if `WHOLE`.
    ///
    /// The pointers must cover them, and all `N` vectors of multipliers and slopes from `column` on.
    #[inline(always)]
    unsafe fn write<const N: usize, const WHOLE: bool>(&self, column: usize, len: usize) {
        let Self { simd, narrowing, finish, mut sums, mut other, mut out, .. } = *self;
        let (zero, last) = (simd.splat_int(0), len - (N - 1) * S::LANES);
        // SAFETY: the caller's promise.
        unsafe {
            let multipliers = self.multipliers.add(column).cast::<[S::F; N]>().read_unaligned();
            for _ in 0..self.count {
                let mut codes = [zero; 4];
                for vector in 0..N {
                    let (at, is_whole) = (vector * S::LANES, WHOLE || vector + 1 < N);
                    let sums = if is_whole { simd.read(sums.add(at)) } else { simd.read_part(sums.add(at), last) };
                    let other = match F::RESIDUAL_SIZE {
                        2 if is_whole => simd.read(other.cast::<u16>().add(at)),
                        2 => simd.read_part(other.cast::<u16>().add(at), last),
                        1 if is_whole => simd.read(other.add(at)),
                        1 => simd.read_part(other.add(at), last),
                        _ if F::HAS_SLOPES => simd.read(self.slopes.add(column + at)),
                        _ => zero,
                    };
                    codes[vector] =
                        narrowing.round(simd, finish.apply(simd, simd.to_floats(sums) * multipliers[vector], other));
                }
                let vectors = narrowing.narrow(simd, codes);
                if WHOLE {
                    out.copy_from_nonoverlapping(vectors.as_ptr().cast(), N * S::LANES * R::SIZE);
                } else {
                    const { assert!(WHOLE || N <= 2) };
                    simd.write_part(out, vectors[0], len * R::SIZE);
                }
                sums = sums.wrapping_add(self.stride);
                other = other.wrapping_add(self.width * F::RESIDUAL_SIZE);
                out = out.wrapping_add(self.width * R::SIZE);
            }
        }
    }

    #[inline(always)]
    fn advance(&mut self, len: usize) {
        self.sums = self.sums.wrapping_add(len);
        self.other = self.other.wrapping_add(len * F::RESIDUAL_SIZE);
        self.out = self.out.wrapping_add(len * R::SIZE);
    }
}

#[inline(always)]
fn write<S: Simd, R: Narrowing, F: Finish>(
    simd: S,
    narrowing: R,
    scaled: &Scaled,
    runs: Runs<'_, i32>,
    finish: F,
    other: &[u8],
) {
    let block = 4 * S::LANES;
    let runs = if runs.len.is_multiple_of(block) { runs } else { runs.joined() };
    let Runs { count, len, mut column, at, width, sums, stride, out, element_size, .. } = runs;
    let slopes = if let Then::Prelu(prelu) = &scaled.then { &prelu.slopes } else { &scaled.multipliers };
    assert!(element_size == R::SIZE && scaled.multipliers.len().min(slopes.len()) >= width + 2 * block);
    let (multipliers, slopes) = (scaled.multipliers.as_ptr(), slopes.as_ptr());
    assert!((at + (count - 1) * width + len) * F::RESIDUAL_SIZE <= other.len());
    let other = other.as_ptr().wrapping_add(at * F::RESIDUAL_SIZE);
    let mut cursor =
        Cursor { simd, narrowing, finish, count, stride, width, multipliers, slopes, sums: sums.as_ptr(), other, out };
    let (advance, mut left) = (if width > block { block } else { usize::from(block as u8 % width as u8) }, len);
    // SAFETY: each step stays within the runs, and within two blocks of multipliers of a column.
    unsafe {
        // Down the runs first, so that the multipliers stay in registers.
        while left >= block {
            cursor.write::<4, true>(column, block);
            cursor.advance(block);
            (left, column) = (left - block, column + advance);
            column -= if column >= width { width } else { 0 };
        }
        if left >= block / 2 {
            cursor.write::<2, true>(column, block / 2);
            cursor.advance(block / 2);
            (left, column) = (left - block / 2, column + block / 2);
        }
        match left {
            0 => {}
            _ if left == S::LANES => cursor.write::<1, true>(column, left),
            _ if left < S::LANES => cursor.write::<1, false>(column, left),
            _ => cursor.write::<2, false>(column, left),
        }
    }
}
