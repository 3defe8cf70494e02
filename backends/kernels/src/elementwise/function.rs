//! The functions of floats that an elementwise operator can apply.

use super::MAX_OPERANDS;
use crate::simd::{Simd, clamp, math, round_small};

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

/// `out[i] = body`, with the names bound to element `i` of each operand. A closure might not be inlined.
macro_rules! map {
    ($out:ident, |$($name:ident),*| $body:expr) => {{
        $(let $name = &$name[..$out.len()];)*
        for at in 0..$out.len() {
            $(let $name = $name[at];)*
            $out[at] = $body;
        }
    }};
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
            Exp | Sigmoid | Tanh | Erf | Gelu | GeluTanh | Silu | Elu { .. } | Log => 5,
            Scalar(_) | Pow => 80,
            _ => self.operands(),
        }
    }

    #[inline(always)]
    pub(super) fn apply<S: Simd>(&self, simd: S, [x, y, z, w]: [&[f32]; MAX_OPERANDS], out: &mut [f32]) {
        match *self {
            Self::Identity => out.copy_from_slice(x),
            Self::Neg => map!(out, |x| -x),
            Self::Abs => map!(out, |x| x.abs()),
            Self::Sqrt => map!(out, |x| x.sqrt()),
            Self::Rsqrt => map!(out, |x| 1.0 / x.sqrt()),
            Self::Reciprocal => map!(out, |x| 1.0 / x),
            Self::Exp => map!(out, |x| math::exp(simd, x)),
            Self::Sigmoid => map!(out, |x| math::sigmoid(simd, x)),
            Self::Tanh => map!(out, |x| math::tanh(simd, x)),
            Self::Erf => map!(out, |x| math::erf(simd, x)),
            Self::Gelu => map!(out, |x| math::gelu(simd, x)),
            Self::GeluTanh => map!(out, |x| math::gelu_tanh(simd, x)),
            Self::Silu => map!(out, |x| x * math::sigmoid(simd, x)),
            Self::HardSwish => map!(out, |x| x * clamp(x * (1.0 / 6.0) + 0.5, 0.0, 1.0)),
            Self::HardSigmoid { slope, offset } => map!(out, |x| clamp(x * slope + offset, 0.0, 1.0)),
            Self::LeakyRelu(slope) => map!(out, |x| if x < 0.0 { x * slope } else { x }),
            Self::Elu { alpha, beta } => {
                map!(out, |x| beta * if x > 0.0 { x } else { alpha * math::exp_m1(simd, x) })
            }
            Self::Log => map!(out, |x| math::log(simd, x)),
            Self::Square => map!(out, |x| x * x),
            Self::Floor => map!(out, |x| x.floor()),
            Self::Round => map!(out, |x| x.round_ties_even()),
            Self::Scalar(ref function) => map!(out, |x| function(x)),
            Self::Add => map!(out, |x, y| x + y),
            Self::Sub => map!(out, |x, y| x - y),
            Self::Mul => map!(out, |x, y| x * y),
            Self::Div => map!(out, |x, y| x / y),
            Self::Max => map!(out, |x, y| if x > y || x.is_nan() { x } else { y }),
            Self::Min => map!(out, |x, y| if x < y || x.is_nan() { x } else { y }),
            Self::Pow => map!(out, |x, y| x.powf(y)),
            Self::Prelu { factors } => map!(out, |x, y| if x >= 0.0 { x * factors[0] } else { x * y * factors[1] }),
            Self::Equal => map!(out, |x, y| f32::from(x == y)),
            Self::NotEqual => map!(out, |x, y| f32::from(x != y)),
            Self::Less => map!(out, |x, y| f32::from(x < y)),
            Self::LessEqual => map!(out, |x, y| f32::from(x <= y)),
            Self::MulAdd => map!(out, |x, y, z| simd.mul_add(x, y, z)),
            Self::Select => map!(out, |x, y, z| if x != 0.0 { y } else { z }),
            Self::FakeQuant => map!(out, |x, y, z, w| fake_quant(x, y, z, w)),
            Self::NudgedFakeQuant => map!(out, |x, y, z, w| nudged_fake_quant(x, y, z, w)),
            Self::PassOpen => map!(out, |x, y, z, w| if (z < y) & (y < w) { x } else { 0.0 }),
            Self::PassClosed => map!(out, |x, y, z, w| if (z <= y) & (y <= w) { x } else { 0.0 }),
        }
    }
}

#[inline(always)]
fn fake_quant(x: f32, scale: f32, low: f32, high: f32) -> f32 {
    round_small(clamp(if x.is_nan() { 0.0 } else { x / scale }, low, high)) as f32 * scale
}

#[inline(always)]
fn nudged_fake_quant(x: f32, scale: f32, low: f32, high: f32) -> f32 {
    ((clamp(x, low * scale, high * scale) - low * scale) / scale + low + 0.5).floor() * scale
}
