//! Scaling an integer by a real number, under each rounding scheme.

use crate::{OpError, ensure};

/// How a graph's integer operators rescale their sums.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rounding {
    /// One `f32` multiplication, rounded to even.
    #[default]
    Float,
    /// A 31-bit multiplier and a shift, as in LiteRT's reference kernels. A few operators have
    /// [formulas of their own](crate::fixed_point).
    FixedPoint,
    /// The same, but a fully connected layer rounds twice like any other, as in TFLite Micro.
    FixedPointMicro,
    /// A rounding shift alone. Every scale is a power of two.
    Shift,
}

crate::word_attribute!(Rounding {
    Float = "float", FixedPoint = "fixed-point", FixedPointMicro = "fixed-point-micro", Shift = "shift",
});

/// A real factor, in the form that a [`Rounding`] scheme applies to integers.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Multiplier {
    /// `round_ties_even(f32(x) * m)`.
    Float(f32),
    /// `x * mantissa * 2^(shift - 31)`, rounded twice: half up after the product, half away from zero after the shift.
    FixedPoint {
        /// 2³⁰ to 2³¹ − 1, or less in an average, or 0.
        mantissa: i32,
        /// Left if positive, right if negative.
        shift: i32,
    },
    /// `x * 2^shift / divisor`, rounded half up.
    Shift {
        /// Left if positive, right if negative.
        shift: i32,
        /// 1, except in an average.
        divisor: u32,
    },
}

impl Multiplier {
    /// The multiplier for a positive `factor`.
    pub fn new(factor: f64, rounding: Rounding) -> Result<Self, OpError> {
        Self::averaging(factor, 1, rounding)
    }

    /// The multiplier for `factor / count`, which turns a sum of `count` values into their mean.
    pub fn averaging(factor: f64, count: usize, rounding: Rounding) -> Result<Self, OpError> {
        let count = count.max(1);
        let real = factor / count as f64;
        ensure!((real as f32).is_finite(), "the ratio of the operands' scales to the result's, {real:e}, is too large");
        match rounding {
            Rounding::Float => Ok(Self::Float(real as f32)),
            Rounding::FixedPoint | Rounding::FixedPointMicro => {
                let (fraction, exponent) = libm::frexp(factor);
                let mantissa = (fraction * f64::from(1u32 << 31)).round() as i64;
                let (mantissa, shift) =
                    if mantissa == 1 << 31 { (1 << 30, exponent + 1) } else { (mantissa, exponent) };
                let (mantissa, shift) = if shift < -31 { (0, 0) } else { (mantissa as i32, shift.min(30)) };
                // TFLite divides the rounded mantissa by the count, with as many more bits as it can keep.
                let spare = (count.ilog2() as i32).min(31 + shift);
                let mantissa = ((i64::from(mantissa) << spare) / count as i64) as i32;
                Ok(Self::FixedPoint { mantissa, shift: shift - spare })
            }
            Rounding::Shift => {
                let (fraction, exponent) = libm::frexp(factor);
                ensure!(
                    fraction == 0.5,
                    "shift-only rounding needs power-of-two scales, but their ratio is {factor}; \
                     `qcc quantize --rounding shift` chooses such scales"
                );
                Ok(Self::Shift { shift: (exponent - 1).clamp(-62, 31), divisor: count as u32 })
            }
        }
    }

    /// `x` times the factor, rounded, and saturated to an `i32`.
    #[inline]
    pub fn apply(self, x: i64) -> i32 {
        let wide = match self {
            Self::Float(factor) => return (x as f32 * factor).round_ties_even() as i32,
            Self::FixedPoint { mantissa, shift } => {
                let product = ((i128::from(x) << shift.max(0)) * i128::from(mantissa) + (1 << 30)) >> 31;
                let right = (-shift).max(0);
                product.signum() * ((product.abs() + ((1 << right) >> 1)) >> right)
            }
            Self::Shift { shift, divisor } => {
                let divisor = i128::from(divisor) << (-shift).max(0);
                ((i128::from(x) << shift.max(0)) + divisor / 2).div_euclid(divisor)
            }
        };
        wide.clamp(i32::MIN.into(), i32::MAX.into()) as i32
    }

    /// The factor as an `f32`, if the scheme is [`Rounding::Float`].
    pub fn as_f32(self) -> Option<f32> {
        match self {
            Self::Float(factor) => Some(factor),
            _ => None,
        }
    }
}
