//! Elementary functions of vectors.
//!
//! They are good to a few parts in ten million, but their last bits depend on the instruction set: integer operators
//! must not use them.

use std::f32::consts::{FRAC_1_PI, FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LOG2_E};

use super::{Floats, ROUNDER, Simd};

/// The coefficients run from the highest power down.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(simd: S, x: S::F, coefficients: [f32; N]) -> S::F {
    let mut sum = simd.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, simd.splat(coefficient));
    }
    sum
}

/// `near` where `x` is less than `bound` in size, else `far`.
#[inline(always)]
fn by_size<S: Simd>(simd: S, x: S::F, bound: f32, near: S::F, far: S::F) -> S::F {
    simd.select(simd.less(simd.abs(x), simd.splat(bound)), near, far)
}

/// Results below about 2⁻¹²⁵ are 0.
#[inline(always)]
pub(crate) fn exp<S: Simd>(simd: S, x: S::F) -> S::F {
    // ln 2 in two parts, the first short enough that its product with `power` is exact.
    const PARTS: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let x = x.clamp(simd.splat(-87.3), simd.splat(89.0));
    let shifted = x.mul_add(simd.splat(LOG2_E), simd.splat(ROUNDER));
    let power = shifted - simd.splat(ROUNDER);
    let rest = power.mul_add(simd.splat(-PARTS[1]), power.mul_add(simd.splat(-PARTS[0]), x));
    // Twice the series and half the power of two, since 2¹²⁸ is not a float.
    let series = [2.0 / 720.0, 2.0 / 120.0, 2.0 / 24.0, 2.0 / 6.0, 1.0, 2.0, 2.0];
    let exponent = simd.shl_ints(simd.add_ints(simd.bits_of(shifted), simd.splat_int(126)), 23);
    polynomial(simd, rest, series) * simd.float_of_bits(exponent)
}

/// `exp(x) - 1`, without losing digits near 0.
#[inline(always)]
pub(crate) fn exp_m1<S: Simd>(simd: S, x: S::F) -> S::F {
    let near_zero = x * polynomial(simd, x, [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0]);
    by_size(simd, x, 0.3, near_zero, exp(simd, x) - simd.splat(1.0))
}

#[inline(always)]
pub(crate) fn log<S: Simd>(simd: S, x: S::F) -> S::F {
    let (zero, one) = (simd.splat(0.0), simd.splat(1.0));
    let is_tiny = simd.less(x, simd.splat(f32::MIN_POSITIVE));
    let normal = simd.bits_of(simd.select(is_tiny, x * simd.splat(16_777_216.0), x));
    let lift = simd.select(is_tiny, simd.splat(24.0), zero);
    // `normal` is `mantissa * 2^power`, with the mantissa between √½ and √2.
    let power = simd.shr_ints(simd.sub_ints(normal, simd.bits_of(simd.splat(FRAC_1_SQRT_2))), 23);
    let mantissa = simd.float_of_bits(simd.sub_ints(normal, simd.shl_ints(power, 23)));
    let t = (mantissa - one) / (mantissa + one);
    let series = t * polynomial(simd, t * t, [2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0]);
    let finite = (simd.to_floats(power) - lift).mul_add(simd.splat(LN_2), series);
    let positive = simd.select(simd.less(x, simd.splat(f32::INFINITY)), finite, x);
    let special = simd.select(simd.equal(x, zero), simd.splat(f32::NEG_INFINITY), simd.splat(f32::NAN));
    simd.select(simd.less(zero, x), positive, special)
}

/// Beyond this size, [`wave`] loses digits.
pub(crate) const WAVE_LIMIT: f32 = 12_000.0;

/// `sin(x + turn * π)`, where `turn` is 0 or ½, for `x` within [`WAVE_LIMIT`].
#[inline(always)]
pub(crate) fn wave<S: Simd>(simd: S, x: S::F, turn: f32) -> S::F {
    // π in four parts, the first three short enough that their products with `turns` are exact.
    const PARTS: [f32; 4] = [201.0 / 64.0, 507.0 / 524_288.0, 337.0 / 536_870_912.0, 1.215_420_1e-10];
    let shifted = x.mul_add(simd.splat(FRAC_1_PI), simd.splat(turn)) + simd.splat(ROUNDER);
    let turns = shifted - simd.splat(ROUNDER) - simd.splat(turn);
    let mut rest = x;
    for part in PARTS {
        rest = turns.mul_add(simd.splat(-part), rest);
    }
    let series = polynomial(simd, rest * rest, [2.608_316e-6, -1.981_069e-4, 8.333_079e-3, -0.166_666_6, 1.0]);
    // An odd number of half turns changes the sign.
    simd.times_sign(rest * series, simd.float_of_bits(simd.shl_ints(simd.bits_of(shifted), 31)))
}

#[inline(always)]
pub(crate) fn sigmoid<S: Simd>(simd: S, x: S::F) -> S::F {
    simd.splat(1.0) / (simd.splat(1.0) + exp(simd, simd.splat(0.0) - x))
}

#[inline(always)]
pub(crate) fn hard_swish<S: Simd>(simd: S, x: S::F) -> S::F {
    x * (x * simd.splat(1.0 / 6.0) + simd.splat(0.5)).clamp(simd.splat(0.0), simd.splat(1.0))
}

#[inline(always)]
pub(crate) fn tanh<S: Simd>(simd: S, x: S::F) -> S::F {
    let (one, two) = (simd.splat(1.0), simd.splat(2.0));
    let near_zero = x * polynomial(simd, x * x, [62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0]);
    let size = one - two / (exp(simd, two * simd.abs(x)) + one);
    by_size(simd, x, 0.3, near_zero, simd.times_sign(size, x))
}

/// `1 - erf(x)` for `x >= 0`, by Abramowitz and Stegun's formula 7.1.26.
#[inline(always)]
fn erf_tail<S: Simd>(simd: S, x: S::F) -> S::F {
    let t = simd.splat(1.0) / x.mul_add(simd.splat(0.327_591_1), simd.splat(1.0));
    let series = polynomial(simd, t, [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6]);
    t * series * exp(simd, simd.splat(0.0) - x * x)
}

#[inline(always)]
pub(crate) fn erf<S: Simd>(simd: S, x: S::F) -> S::F {
    let series = polynomial(simd, x * x, [1.0 / 216.0, -1.0 / 42.0, 0.1, -1.0 / 3.0, 1.0]);
    let size = simd.splat(1.0) - erf_tail(simd, simd.abs(x));
    by_size(simd, x, 0.4, simd.splat(FRAC_2_SQRT_PI) * x * series, simd.times_sign(size, x))
}

/// `max(x, 0) − |x| · tail(|x|)`, with the tail of the normal distribution.
#[inline(always)]
pub(crate) fn gelu<S: Simd>(simd: S, x: S::F) -> S::F {
    /// Fitted to the tail's eighth root, which is smooth enough to need neither `exp` nor a division.
    const ROOT: [f32; 8] = [
        3.487_135_3e-6,
        -3.881_879e-5,
        -2.446_009e-5,
        1.591_88e-3,
        -7.415_187e-4,
        -0.031_901_33,
        -0.091_461_3,
        0.917_004_1,
    ];
    const REACH: f32 = 5.6;
    let (zero, size) = (simd.splat(0.0), simd.abs(x));
    let root = polynomial(simd, size, ROOT);
    let (square, positive) = (root * root, zero.max(x));
    let fourth = square * square;
    simd.select(simd.less(size, simd.splat(REACH)), positive - (size * fourth) * fourth, positive)
}

/// The approximation of GELU that is usually written with `tanh`.
#[inline(always)]
pub(crate) fn gelu_tanh<S: Simd>(simd: S, x: S::F) -> S::F {
    const SLOPE: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    x * sigmoid(simd, x * (x * x).mul_add(simd.splat(0.044_715 * SLOPE), simd.splat(SLOPE)))
}

/// A leaky relu. Choosing between results, and not factors, could become a masked store, which is very slow on AMD.
#[inline(always)]
pub(crate) fn leak<S: Simd>(simd: S, x: S::F, slope: S::F) -> S::F {
    x * simd.select(simd.less(x, simd.splat(0.0)), slope, simd.splat(1.0))
}
