//! Functions of one value, such as `sigmoid` and `gelu`.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::BinaryKind;
use crate::arithmetic::table;
use crate::{
    Backward, Call, Clamp, DType, Error, Gradients, Grid, OpError, Operator, Role, Signature, Tensor, Tensors, Term,
    Types, Value, attributes, word_attribute,
};

/// Which function a [`Unary`] applies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum UnaryKind {
    #[default]
    Abs,
    Acos,
    Acosh,
    Asin,
    Asinh,
    Atan,
    Atanh,
    Ceil,
    Cos,
    Cosh,
    /// `beta · x` above 0, else `beta · alpha · (exp(x) − 1)`.
    Elu,
    Erf,
    Exp,
    Floor,
    Gelu,
    GeluTanh,
    /// `clamp(alpha · x + beta, 0, 1)`.
    HardSigmoid,
    HardSwish,
    IsInf,
    IsNan,
    /// `x` above 0, else `alpha · x`.
    LeakyRelu,
    Log,
    Mish,
    Neg,
    Not,
    Reciprocal,
    /// Ties go to even.
    Round,
    Rsqrt,
    Sigmoid,
    Sign,
    Silu,
    Sin,
    Sinh,
    Softplus,
    Softsign,
    Sqrt,
    Square,
    Tan,
    Tanh,
}

word_attribute!(UnaryKind {
    Abs = "abs", Acos = "acos", Acosh = "acosh", Asin = "asin", Asinh = "asinh", Atan = "atan", Atanh = "atanh",
    Ceil = "ceil", Cos = "cos", Cosh = "cosh", Elu = "elu", Erf = "erf", Exp = "exp", Floor = "floor", Gelu = "gelu",
    GeluTanh = "gelu_tanh", HardSigmoid = "hard_sigmoid", HardSwish = "hard_swish", IsInf = "is_inf", IsNan = "is_nan",
    LeakyRelu = "leaky_relu", Log = "log", Mish = "mish", Neg = "neg", Not = "not", Reciprocal = "reciprocal",
    Round = "round", Rsqrt = "rsqrt", Sigmoid = "sigmoid", Sign = "sign", Silu = "silu", Sin = "sin", Sinh = "sinh",
    Softplus = "softplus", Softsign = "softsign", Sqrt = "sqrt", Square = "square", Tan = "tan", Tanh = "tanh",
});

/// A function of each element, named after its kind. The integer form looks each value up in [`Unary::table`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Unary {
    /// The function.
    pub kind: UnaryKind,
    /// The function's first parameter, if it has one.
    pub alpha: f32,
    /// Its second.
    pub beta: f32,
}

attributes!(Unary { alpha, beta });

impl Default for Unary {
    fn default() -> Self {
        Self::new(UnaryKind::default())
    }
}

impl Unary {
    /// A function with both parameters 1.
    pub fn new(kind: UnaryKind) -> Self {
        Self::with_parameters(kind, 1.0, 1.0)
    }

    /// A function with parameters.
    pub fn with_parameters(kind: UnaryKind, alpha: f32, beta: f32) -> Self {
        Self { kind, alpha, beta }
    }

    /// The function's value, the same on every platform.
    pub fn apply(&self, x: f64) -> f64 {
        use UnaryKind::*;
        let (alpha, beta) = (f64::from(self.alpha), f64::from(self.beta));
        let sigmoid = || 1.0 / (1.0 + libm::exp(-x));
        let softplus = || x.max(0.0) + libm::log1p(libm::exp(-x.abs()));
        match self.kind {
            Abs => x.abs(),
            Acos => libm::acos(x),
            Acosh => libm::acosh(x),
            Asin => libm::asin(x),
            Asinh => libm::asinh(x),
            Atan => libm::atan(x),
            Atanh => libm::atanh(x),
            Ceil => x.ceil(),
            Cos => libm::cos(x),
            Cosh => libm::cosh(x),
            Elu => beta * if x > 0.0 { x } else { alpha * libm::expm1(x) },
            Erf => libm::erf(x),
            Exp => libm::exp(x),
            Floor => x.floor(),
            Gelu => 0.5 * x * libm::erfc(-x * std::f64::consts::FRAC_1_SQRT_2),
            GeluTanh => 0.5 * x * (1.0 + libm::tanh(std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x))),
            HardSigmoid => (alpha * x + beta).clamp(0.0, 1.0),
            HardSwish => x * (x / 6.0 + 0.5).clamp(0.0, 1.0),
            IsInf => x.is_infinite().into(),
            IsNan => x.is_nan().into(),
            LeakyRelu => x * if x > 0.0 { 1.0 } else { alpha },
            Log => libm::log(x),
            Mish => x * libm::tanh(softplus()),
            Neg => -x,
            Not => (x == 0.0).into(),
            Reciprocal => 1.0 / x,
            Round => x.round_ties_even(),
            Rsqrt => 1.0 / x.sqrt(),
            Sigmoid => sigmoid(),
            Sign => x.signum() * f64::from(x != 0.0),
            Silu => x * sigmoid(),
            Sin => libm::sin(x),
            Sinh => libm::sinh(x),
            Softplus => softplus(),
            Softsign => x / (1.0 + x.abs()),
            Sqrt => x.sqrt(),
            Square => x * x,
            Tan => libm::tan(x),
            Tanh => libm::tanh(x),
        }
    }

    /// The integer form's [`table`].
    pub fn table(&self, input: &Grid, output: &Grid) -> Vec<i32> {
        table(input, output, |x| self.apply(x))
    }

    /// Whether its slope grows without bound near zero, so that rounding a small operand ruins the result.
    pub fn is_steep_near_zero(&self) -> bool {
        matches!(self.kind, UnaryKind::Log | UnaryKind::Reciprocal | UnaryKind::Rsqrt | UnaryKind::Sqrt)
    }

    fn is_test(&self) -> bool {
        matches!(self.kind, UnaryKind::IsInf | UnaryKind::IsNan | UnaryKind::Not)
    }
}

impl Operator for Unary {
    fn name(&self) -> &'static str {
        self.kind.name()
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [x] = signature.exactly()?;
        Ok(vec![x.with_elem(if self.is_test() { DType::Bool.into() } else { signature.computed_elem(&[0])? })])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let x = call.operand(0)?;
        if x.elem().grid().is_none()
            && x.dtype().is_integer()
            && let Some(function) = self.on_integers()
        {
            return Ok(vec![Tensor::from_i64(
                x.dtype(),
                x.shape(),
                &x.to_i64().into_iter().map(function).collect::<Vec<_>>(),
            )?]);
        }
        // Quantizing each result gives what the table holds.
        call.result(&x.to_f64().into_iter().map(|x| self.apply(x)).collect::<Vec<_>>())
    }

    fn role(&self) -> Role {
        match self.kind {
            _ if self.is_test() => Role::Plain,
            UnaryKind::Sigmoid | UnaryKind::HardSigmoid => Role::Bounded { min: 0.0, max: 1.0 },
            UnaryKind::Tanh | UnaryKind::Erf | UnaryKind::Softsign | UnaryKind::Sin | UnaryKind::Cos => {
                Role::Bounded { min: -1.0, max: 1.0 }
            }
            _ => Role::Arithmetic,
        }
    }

    fn is_elementwise(&self) -> bool {
        true
    }

    fn gradient(&self, b: &Backward<'_>) -> Result<Option<Gradients>, Error> {
        let Some(slope) = self.slope(b, b.operand(0)?, b.result())? else { return Ok(Some(Gradients::new())) };
        b.summed([b.mul(b.gradient(), slope)?])
    }

    fn keeps_channel_scales(&self, _: usize) -> bool {
        matches!(self.kind, UnaryKind::LeakyRelu | UnaryKind::Abs | UnaryKind::Neg)
    }
}

impl Unary {
    /// The derivative at `x`, where the function's value is `y`. `None` for a function that only has steps.
    fn slope(&self, b: &Backward<'_>, x: Value, y: Value) -> Result<Option<Term>, Error> {
        use UnaryKind::*;
        let (alpha, beta) = (self.alpha, self.beta);
        let square = |value| b.unary(Square, value);
        let tanh_slope = |tanh| b.sub(1.0, square(tanh)?);
        let is_positive = || b.binary(BinaryKind::Greater, x, 0.0);
        let slope = match self.kind {
            Abs => b.unary(Sign, x),
            Acos => b.unary(Neg, b.unary(Rsqrt, b.sub(1.0, square(x)?)?)?),
            Acosh => b.unary(Rsqrt, b.sub(square(x)?, 1.0)?),
            Asin => b.unary(Rsqrt, b.sub(1.0, square(x)?)?),
            Asinh => b.unary(Rsqrt, b.add(square(x)?, 1.0)?),
            Atan => b.div(1.0, b.add(square(x)?, 1.0)?),
            Atanh => b.div(1.0, b.sub(1.0, square(x)?)?),
            Cos => b.unary(Neg, b.unary(Sin, x)?),
            Cosh => b.unary(Sinh, x),
            Elu => b.select(is_positive()?, beta, b.add(y, alpha * beta)?),
            Erf => b.mul(b.unary(Exp, b.unary(Neg, square(x)?)?)?, FRAC_2_SQRT_PI),
            Exp => Ok(y),
            Gelu => {
                let below = b.mul(b.add(b.unary(Erf, b.mul(x, FRAC_1_SQRT_2)?)?, 1.0)?, 0.5)?;
                let density = b.mul(b.unary(Exp, b.mul(square(x)?, -0.5)?)?, 0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2)?;
                b.add(below, b.mul(x, density)?)
            }
            GeluTanh => {
                // It is `x · sigmoid(u)`, for a cubic `u`.
                let scale = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
                let cubic = |factor: f32| b.mul(x, b.add(b.mul(square(x)?, factor * 0.044715 * scale)?, scale)?);
                let gate = b.unary(Sigmoid, cubic(1.0)?)?;
                b.mul(gate, b.add(b.mul(cubic(3.0)?, b.sub(1.0, gate)?)?, 1.0)?)
            }
            HardSigmoid => b.unclamped(b.constant(Tensor::scalar(alpha)), y, Clamp { min: 0.0, max: 1.0 }),
            HardSwish => {
                let middle = b.unclamped(b.add(b.div(x, 3.0)?, 0.5)?, x, Clamp { min: -3.0, max: 3.0 })?;
                b.select(b.binary(BinaryKind::Less, x, 3.0)?, middle, 1.0)
            }
            LeakyRelu => b.select(is_positive()?, 1.0, alpha),
            Log => b.unary(Reciprocal, x),
            Mish => {
                let gate = b.unary(Tanh, b.unary(Softplus, x)?)?;
                b.add(gate, b.mul(b.mul(x, tanh_slope(gate)?)?, b.unary(Sigmoid, x)?)?)
            }
            Neg => return Ok(Some(Term::Number(-1.0))),
            Reciprocal => b.unary(Neg, square(y)?),
            Rsqrt => b.div(b.mul(y, -0.5)?, x),
            Sigmoid => b.mul(y, b.sub(1.0, y)?),
            Silu => b.add(y, b.mul(b.unary(Sigmoid, x)?, b.sub(1.0, y)?)?),
            Sin => b.unary(Cos, x),
            Sinh => b.unary(Cosh, x),
            Softplus => b.unary(Sigmoid, x),
            Softsign => square(b.sub(1.0, b.unary(Abs, y)?)?),
            // A quantized operand is often exactly 0, where the true slope would make every gradient infinite.
            Sqrt => b.select(is_positive()?, b.div(0.5, y)?, 0.0),
            Square => b.mul(x, 2.0),
            Tan => b.add(square(y)?, 1.0),
            Tanh => tanh_slope(y),
            Ceil | Floor | IsInf | IsNan | Not | Round | Sign => return Ok(None),
        };
        Ok(Some(slope?.into()))
    }

    /// The function on plain integers, where a trip through `f64` could lose digits.
    fn on_integers(&self) -> Option<fn(i64) -> i64> {
        match self.kind {
            UnaryKind::Abs => Some(i64::wrapping_abs),
            UnaryKind::Neg => Some(i64::wrapping_neg),
            _ => None,
        }
    }
}
