//! The functions of floats that an elementwise operator can apply.

use super::MAX_OPERANDS;
use crate::simd::{Simd, clamp, math};

/// A function of one or more floats.
#[derive(Debug)]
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
    Add,
    Sub,
    Mul,
    Div,
    Max,
    Min,
    SquaredDifference,
    /// The second operand is the slope for negative values.
    Prelu,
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
            Add | Sub | Mul | Div | Max | Min | SquaredDifference | Prelu => 2,
            _ => 1,
        }
    }

    /// About how many nanoseconds eight elements take.
    pub(super) fn cost(&self) -> usize {
        use Function::*;
        match self {
            Exp | Sigmoid | Tanh | Erf | Gelu | GeluTanh | Silu => 5,
            _ => self.operands(),
        }
    }

    #[inline(always)]
    pub(super) fn apply<S: Simd>(&self, simd: S, [x, y, ..]: [&[f32]; MAX_OPERANDS], out: &mut [f32]) {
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
            Self::Add => map!(out, |x, y| x + y),
            Self::Sub => map!(out, |x, y| x - y),
            Self::Mul => map!(out, |x, y| x * y),
            Self::Div => map!(out, |x, y| x / y),
            Self::Max => map!(out, |x, y| x.max(y)),
            Self::Min => map!(out, |x, y| x.min(y)),
            Self::SquaredDifference => map!(out, |x, y| (x - y) * (x - y)),
            Self::Prelu => map!(out, |x, y| if x < 0.0 { x * y } else { x }),
        }
    }
}
