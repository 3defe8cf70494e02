//! Elementary functions without branches or calls, so that a loop over them vectorizes.
//!
//! They are good to a few parts in ten million, but their last bits depend on the instruction set: integer operators
//! must not use them.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LOG2_E};

use super::{ROUNDER, Simd, clamp};

/// The coefficients run from the highest power down.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(simd: S, x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[0];
    for &coefficient in &coefficients[1..] {
        sum = simd.mul_add(sum, x, coefficient);
    }
    sum
}

/// Results below about 2⁻¹²⁵ are 0.
#[inline(always)]
pub(crate) fn exp<S: Simd>(simd: S, x: f32) -> f32 {
    // ln 2 in two parts, the first short enough that its product with `power` is exact.
    const PARTS: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let x = clamp(x, -87.3, 89.0);
    let shifted = simd.mul_add(x, LOG2_E, ROUNDER);
    let power = shifted - ROUNDER;
    let rest = simd.mul_add(power, -PARTS[1], simd.mul_add(power, -PARTS[0], x));
    // Twice the series and half the power of two, since 2¹²⁸ is not a float.
    let series = [2.0 / 720.0, 2.0 / 120.0, 2.0 / 24.0, 2.0 / 6.0, 1.0, 2.0, 2.0];
    polynomial(simd, rest, series) * f32::from_bits(shifted.to_bits().wrapping_add(126) << 23)
}

/// `exp(x) - 1`, without losing digits near 0.
#[inline(always)]
pub(crate) fn exp_m1<S: Simd>(simd: S, x: f32) -> f32 {
    let near_zero = x * polynomial(simd, x, [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0]);
    if x.abs() < 0.3 { near_zero } else { exp(simd, x) - 1.0 }
}

#[inline(always)]
pub(crate) fn log<S: Simd>(simd: S, x: f32) -> f32 {
    let (normal, lift) = if x < f32::MIN_POSITIVE { (x * 16_777_216.0, 24.0) } else { (x, 0.0) };
    // `normal` is `mantissa * 2^power`, with the mantissa between √½ and √2.
    let power = normal.to_bits().wrapping_sub(FRAC_1_SQRT_2.to_bits()) as i32 >> 23;
    let mantissa = f32::from_bits(normal.to_bits().wrapping_sub((power << 23) as u32));
    let t = (mantissa - 1.0) / (mantissa + 1.0);
    let series = t * polynomial(simd, t * t, [2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0]);
    let finite = simd.mul_add(power as f32 - lift, LN_2, series);
    // The square root of infinity, NaN or a negative number is also its logarithm.
    let special = if x == 0.0 { f32::NEG_INFINITY } else { x.sqrt() };
    if x > 0.0 && x < f32::INFINITY { finite } else { special }
}

#[inline(always)]
pub(crate) fn sigmoid<S: Simd>(simd: S, x: f32) -> f32 {
    1.0 / (1.0 + exp(simd, -x))
}

#[inline(always)]
pub(crate) fn tanh<S: Simd>(simd: S, x: f32) -> f32 {
    let near_zero = x * polynomial(simd, x * x, [62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0]);
    let elsewhere = (1.0 - 2.0 / (exp(simd, 2.0 * x.abs()) + 1.0)).copysign(x);
    if x.abs() < 0.3 { near_zero } else { elsewhere }
}

/// `1 - erf(x)` for `x >= 0`, by Abramowitz and Stegun's formula 7.1.26.
#[inline(always)]
fn erf_tail<S: Simd>(simd: S, x: f32) -> f32 {
    let t = 1.0 / simd.mul_add(x, 0.327_591_1, 1.0);
    t * polynomial(simd, t, [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6]) * exp(simd, -x * x)
}

#[inline(always)]
pub(crate) fn erf<S: Simd>(simd: S, x: f32) -> f32 {
    let near_zero = FRAC_2_SQRT_PI * x * polynomial(simd, x * x, [1.0 / 216.0, -1.0 / 42.0, 0.1, -1.0 / 3.0, 1.0]);
    if x.abs() < 0.4 { near_zero } else { (1.0 - erf_tail(simd, x.abs())).copysign(x) }
}

#[inline(always)]
pub(crate) fn gelu<S: Simd>(simd: S, x: f32) -> f32 {
    let tail = 0.5 * erf_tail(simd, x.abs() * FRAC_1_SQRT_2);
    x * if x < 0.0 { tail } else { 1.0 - tail }
}

/// The approximation of GELU that is usually written with `tanh`.
#[inline(always)]
pub(crate) fn gelu_tanh<S: Simd>(simd: S, x: f32) -> f32 {
    const SLOPE: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    x * sigmoid(simd, x * simd.mul_add(x * x, 0.044_715 * SLOPE, SLOPE))
}
