//! Adding or subtracting values that lie on two different grids.

use super::{Multiplier, Rounding};
use crate::{Grid, OpError};

/// Brings `a − za` and `b − zb` to the result's scale and sums them. For a subtraction, negate the second.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Adder {
    /// `round_ties_even(f32(a) * ma + f32(b) * mb)`, never fused.
    Float {
        /// `ma` and `mb`.
        factors: [f32; 2],
    },
    /// `result(operands[0](a << headroom) + operands[1](b << headroom))`.
    Integer {
        /// How far both are shifted left first.
        headroom: u32,
        /// Brings each to a common scale.
        operands: [Multiplier; 2],
        /// Brings the sum to the result's scale.
        result: Multiplier,
    },
}

impl Adder {
    /// The adder for per-tensor grids.
    pub fn new(a: &Grid, b: &Grid, result: &Grid, rounding: Rounding) -> Result<Self, OpError> {
        let (scales, result_scale) = ([a.scale(), b.scale()].map(f64::from), f64::from(result.scale()));
        let both = |unit: f64| -> Result<_, OpError> {
            Ok([Multiplier::new(scales[0] / unit, rounding)?, Multiplier::new(scales[1] / unit, rounding)?])
        };
        if rounding == Rounding::Float {
            return Ok(Self::Float { factors: both(result_scale)?.map(|factor| factor.as_f32().unwrap_or_default()) });
        }
        let headroom = if a.storage().bits().max(b.storage().bits()) > 8 { 15 } else { 20 };
        let common = 2.0 * scales[0].max(scales[1]);
        let result = Multiplier::new(common / (f64::from(1u32 << headroom) * result_scale), rounding)?;
        Ok(Self::Integer { headroom, operands: both(common)?, result })
    }

    /// How many of the result's steps from its zero point the sum lies, given each operand's steps from its own.
    #[inline]
    pub fn apply(self, a: i32, b: i32) -> i32 {
        match self {
            Self::Float { factors } => (a as f32 * factors[0] + b as f32 * factors[1]).round_ties_even() as i32,
            Self::Integer { headroom, operands, result } => {
                let scaled = |x: i32, by: Multiplier| i64::from(by.apply(i64::from(x) << headroom));
                result.apply(scaled(a, operands[0]) + scaled(b, operands[1]))
            }
        }
    }
}
