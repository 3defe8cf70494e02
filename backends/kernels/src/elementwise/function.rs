//! The functions of floats that an elementwise operator can apply.

use super::MAX_OPERANDS;
use crate::simd::{Floats, Simd, map_lanes, math};

/// A function of one or more floats.
#[allow(missing_docs)]
pub enum Function {
    Identity,
    Neg,
    Abs,
    Sqrt,
    Rsqrt,
    Reciprocal,
    Exp,
    Sigmoid,
    Tanh,
    Erf,
    Gelu,
    GeluTanh,
    Silu,
    HardSwish,
    /// `clamp(slope * x + offset, 0, 1)`.
    HardSigmoid {
        slope: f32,
        offset: f32,
    },
    /// The slope is for negative values.
    LeakyRelu(f32),
    /// `beta * x` above 0, else `beta * alpha * (exp(x) - 1)`.
    Elu {
        alpha: f32,
        beta: f32,
    },
    Log,
    Sin,
    Cos,
    Square,
    Floor,
    Round,
    /// Any other function, an element at a time.
    Scalar(Box<dyn Fn(f32) -> f32 + Send + Sync>),
    Add,
    Sub,
    Mul,
    Div,
    Max,
    Min,
    Pow,
    /// `x * factors[0]` from 0 up, else `(x * y) * factors[1]`.
    Prelu {
        factors: [f32; 2],
    },
    /// A comparison gives 1 or 0.
    Equal,
    NotEqual,
    Less,
    LessEqual,
    /// `x * y + z`.
    MulAdd,
    /// `y` where `x` is not 0, else `z`.
    Select,
    /// Of `x, scale, low, high`: `round_ties_even(clamp(x / scale, low, high)) * scale`, with NaN as 0. The bounds are
    /// whole numbers below 2²² in size.
    FakeQuant,
    /// The same as TensorFlow computes it, which rounds ties up.
    NudgedFakeQuant,
    /// Of `value, x, low, high`: `value` where `low < x < high`, else 0.
    PassOpen,
    /// The same, with the bounds themselves within.
    PassClosed,
}

impl Function {
    pub(super) fn operands(&self) -> usize {
        use Function::*;
        match self {
            Add | Sub | Mul | Div | Max | Min | Pow | Prelu { .. } | Equal | NotEqual | Less | LessEqual => 2,
            MulAdd | Select => 3,
            FakeQuant | NudgedFakeQuant | PassOpen | PassClosed => 4,
            _ => 1,
        }
    }

    /// About how many nanoseconds eight elements take.
    pub(super) fn cost(&self) -> usize {
        use Function::*;
        match self {
            Exp | Sigmoid | Tanh | Erf | Gelu | GeluTanh | Silu | Elu { .. } | Log | Sin | Cos => 5,
            Scalar(_) | Pow => 80,
            _ => self.operands(),
        }
    }

    /// Fills `out` from as many elements of each operand.
    #[inline(always)]
    pub(crate) fn apply<S: Simd>(&self, simd: S, operands: [&[f32]; MAX_OPERANDS], out: &mut [f32]) {
        simd.enter(
            #[inline(always)]
            || self.apply_here(simd, operands, out),
        );
    }

    #[inline(always)]
    fn apply_here<S: Simd>(&self, simd: S, [x, y, z, w]: [&[f32]; MAX_OPERANDS], out: &mut [f32]) {
        macro_rules! map {
            (|$($name:ident),*| $body:expr) => {
                map_lanes!(simd: S, out, |$($name),*| $body)
            };
        }
        let (zero, half, one) = (simd.splat(0.0), simd.splat(0.5), simd.splat(1.0));
        match *self {
            Self::Identity => out.copy_from_slice(x),
            Self::Neg => map!(|x| simd.times_sign(x, simd.splat(-1.0))),
            Self::Abs => map!(|x| simd.abs(x)),
            Self::Sqrt => map!(|x| x.sqrt()),
            Self::Rsqrt => map!(|x| one / x.sqrt()),
            Self::Reciprocal => map!(|x| one / x),
            Self::Exp => map!(|x| math::exp(simd, x)),
            Self::Sigmoid => map!(|x| math::sigmoid(simd, x)),
            Self::Tanh => map!(|x| math::tanh(simd, x)),
            Self::Erf => map!(|x| math::erf(simd, x)),
            Self::Gelu => map!(|x| math::gelu(simd, x)),
            Self::GeluTanh => map!(|x| math::gelu_tanh(simd, x)),
            Self::Silu => map!(|x| x * math::sigmoid(simd, x)),
            Self::HardSwish => map!(|x| math::hard_swish(simd, x)),
            Self::HardSigmoid { slope, offset } => {
                map!(|x| (x * simd.splat(slope) + simd.splat(offset)).clamp(zero, one))
            }
            Self::LeakyRelu(slope) => map!(|x| math::leak(simd, x, simd.splat(slope))),
            Self::Elu { alpha, beta } => {
                let (alpha, beta) = (simd.splat(alpha), simd.splat(beta));
                map!(|x| beta * simd.select(simd.less(zero, x), x, alpha * math::exp_m1(simd, x)))
            }
            Self::Log => map!(|x| math::log(simd, x)),
            Self::Sin => {
                map!(|x| math::wave(simd, x, 0.0));
                mend_far_angles(x, out, f32::sin);
            }
            Self::Cos => {
                map!(|x| math::wave(simd, x, 0.5));
                mend_far_angles(x, out, f32::cos);
            }
            Self::Square => map!(|x| x * x),
            Self::Floor => map!(|x| x.floor()),
            Self::Round => map!(|x| x.round_ties_even()),
            Self::Scalar(ref function) => out.iter_mut().zip(x).for_each(|(out, &x)| *out = function(x)),
            Self::Add => map!(|x, y| x + y),
            Self::Sub => map!(|x, y| x - y),
            Self::Mul => map!(|x, y| x * y),
            Self::Div => map!(|x, y| x / y),
            Self::Max => map!(|x, y| simd.select(simd.equal(x, x), x.max(y), x)),
            Self::Min => map!(|x, y| simd.select(simd.equal(x, x), x.min(y), x)),
            Self::Pow => out.iter_mut().zip(x).zip(y).for_each(|((out, x), &y)| *out = x.powf(y)),
            Self::Prelu { factors } => {
                let (above, below) = (simd.splat(factors[0]), simd.splat(factors[1]));
                map!(|x, y| simd.select(simd.less_equal(zero, x), x * above, x * y * below))
            }
            Self::Equal => map!(|x, y| simd.select(simd.equal(x, y), one, zero)),
            Self::NotEqual => map!(|x, y| simd.select(simd.equal(x, y), zero, one)),
            Self::Less => map!(|x, y| simd.select(simd.less(x, y), one, zero)),
            Self::LessEqual => map!(|x, y| simd.select(simd.less_equal(x, y), one, zero)),
            Self::MulAdd => map!(|x, y, z| x.mul_add(y, z)),
            Self::Select => map!(|x, y, z| simd.select(simd.equal(x, zero), z, y)),
            Self::FakeQuant => {
                map!(|x, y, z, w| simd.round_small(simd.select(simd.equal(x, x), x / y, zero).clamp(z, w)) * y)
            }
            Self::NudgedFakeQuant => map!(|x, y, z, w| ((x.clamp(z * y, w * y) - z * y) / y + z + half).floor() * y),
            Self::PassOpen => {
                map!(|x, y, z, w| simd.select(simd.less(z, y), simd.select(simd.less(y, w), x, zero), zero))
            }
            Self::PassClosed => {
                map!(|x, y, z, w| simd.select(simd.less_equal(z, y), simd.select(simd.less_equal(y, w), x, zero), zero))
            }
        }
    }
}

/// Computes again, with `exact`, the results for angles that are too large for [`math::wave`].
#[inline(always)]
fn mend_far_angles(angles: &[f32], out: &mut [f32], exact: fn(f32) -> f32) {
    let is_far = |angle: f32| angle.abs() > math::WAVE_LIMIT;
    // Without an early exit, the search runs on vectors.
    if angles[..out.len()].iter().fold(false, |any, &angle| any | is_far(angle)) {
        out.iter_mut().zip(angles).filter(|(_, angle)| is_far(**angle)).for_each(|(out, &angle)| *out = exact(angle));
    }
}
