//! Functions of two broadcast values, such as `add`, `mul` and `less`.

use std::sync::Arc;

use super::UnaryKind;
use crate::arithmetic::{Adder, Bounds, Store};
use crate::{
    Backward, Call, Clamp, DType, Dim, Entry, Error, Gradients, Grid, OpError, Operator, Role, Signature, Tensor,
    TensorType, Tensors, Types, attributes, broadcast_shapes, ensure, word_attribute,
};

/// Which function a [`Binary`] applies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum BinaryKind {
    #[default]
    Add,
    Sub,
    Mul,
    /// Integers round towards zero.
    Div,
    FloorDiv,
    /// The remainder with the divisor's sign.
    Mod,
    /// The remainder with the dividend's sign.
    Rem,
    Pow,
    Min,
    Max,
    /// `a` above 0, else `a · b`.
    Prelu,
    Equal,
    NotEqual,
    Less,
    LessEqual,
    Greater,
    GreaterEqual,
    /// Logical on booleans, bitwise on integers; so are `Or` and `Xor`.
    And,
    Or,
    Xor,
}

word_attribute!(BinaryKind {
    Add = "add", Sub = "sub", Mul = "mul", Div = "div", FloorDiv = "floor_div", Mod = "mod", Rem = "rem", Pow = "pow",
    Min = "min", Max = "max", Prelu = "prelu", Equal = "equal", NotEqual = "not_equal", Less = "less",
    LessEqual = "less_equal", Greater = "greater", GreaterEqual = "greater_equal", And = "and", Or = "or", Xor = "xor",
});

use BinaryKind::*;

impl BinaryKind {
    /// Whether the result is a boolean.
    pub fn is_comparison(self) -> bool {
        matches!(self, Equal | NotEqual | Less | LessEqual | Greater | GreaterEqual)
    }

    fn compare<T: PartialOrd>(self, a: T, b: T) -> bool {
        match self {
            Equal => a == b,
            NotEqual => a != b,
            Less => a < b,
            LessEqual => a <= b,
            Greater => a > b,
            _ => a >= b,
        }
    }

    #[doc(hidden)]
    pub fn on_floats(self, a: f64, b: f64) -> f64 {
        match self {
            Add => a + b,
            Sub => a - b,
            Mul => a * b,
            Div => a / b,
            FloorDiv => (a / b).floor(),
            Mod if a % b != 0.0 && (a < 0.0) != (b < 0.0) => a % b + b,
            Mod | Rem => a % b,
            Pow => libm::pow(a, b),
            Min | Max if a.is_nan() || b.is_nan() => f64::NAN,
            Min => a.min(b),
            Max => a.max(b),
            Prelu => a * if a >= 0.0 { 1.0 } else { b },
            _ => self.compare(a, b).into(),
        }
    }

    /// `None` for a division by zero.
    #[doc(hidden)]
    #[inline(always)]
    pub fn on_integers(self, a: i64, b: i64) -> Option<i64> {
        if b == 0 && matches!(self, Div | FloorDiv | Mod | Rem) {
            return None;
        }
        let rounds_up = || a.wrapping_rem(b) != 0 && (a < 0) != (b < 0);
        Some(match self {
            Add => a.wrapping_add(b),
            Sub => a.wrapping_sub(b),
            Mul => a.wrapping_mul(b),
            Div => a.wrapping_div(b),
            FloorDiv => a.wrapping_div(b) - i64::from(rounds_up()),
            Mod => a.wrapping_rem(b) + b * i64::from(rounds_up()),
            Rem => a.wrapping_rem(b),
            Pow => u32::try_from(b).map_or_else(|_| libm::pow(a as f64, b as f64) as i64, |b| a.wrapping_pow(b)),
            Min => a.min(b),
            Max => a.max(b),
            Prelu => a.wrapping_mul(if a >= 0 { 1 } else { b }),
            And => a & b,
            Or => a | b,
            Xor => a ^ b,
            _ => self.compare(a, b).into(),
        })
    }
}

/// A function of two broadcast operands of one type, named after its kind.
///
/// Integer forms: `add` and `sub` use an [`Adder`]; `mul` applies [`Store::for_products`] to `(a − za)·(b − zb)`;
/// `min` and `max` requantize both and compare; `prelu` requantizes `a` above its zero point, and is `mul` below.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Binary {
    /// The function.
    pub kind: BinaryKind,
    /// The fused activation.
    pub clamp: Clamp,
}

attributes!(Binary { clamp });

impl Binary {
    /// `a + b`.
    pub const ADD: Self = Self::new(Add);
    /// `a − b`.
    pub const SUB: Self = Self::new(Sub);
    /// `a · b`.
    pub const MUL: Self = Self::new(Mul);
    /// `a / b`.
    pub const DIV: Self = Self::new(Div);

    /// A function with no fused activation.
    pub const fn new(kind: BinaryKind) -> Self {
        Self { kind, clamp: Clamp::NONE }
    }

    /// The same with another fused activation.
    pub fn with_clamp(&self, clamp: Clamp) -> Self {
        Self { clamp, ..self.clone() }
    }

    /// The stored results for operands on grids.
    fn on_grids(&self, a: &Tensor, b: &Tensor, call: &Call<'_>) -> Result<Vec<f64>, OpError> {
        let (a_grid, b_grid) = (a.elem().per_tensor_grid()?, b.elem().per_tensor_grid()?);
        let pairs = a.centered().into_iter().zip(b.centered()).map(|(a, b)| (a as i64, b as i64));
        let rescale = |grid: &Grid| Store::new(&[grid.scale().into()], 1, call.elem(), self.clamp, call.rounding());
        if let Add | Sub = self.kind {
            let result = call.elem().per_tensor_grid()?;
            let (adder, bounds) =
                (Adder::new(a_grid, b_grid, result, call.rounding())?, Bounds::new(result, self.clamp));
            let sign = if self.kind == Sub { -1 } else { 1 };
            return Ok(pairs.map(|(a, b)| bounds.place(adder.apply(a as i32, sign * b as i32)).into()).collect());
        }
        let product = Store::for_products(a_grid, b_grid, call.elem(), self.clamp, call.rounding())?;
        let (left, right) = (rescale(a_grid)?, rescale(b_grid)?);
        let result = |(a, b)| match self.kind {
            Min | Max => self.kind.on_floats(left.apply(a, 0), right.apply(b, 0)),
            Prelu if a >= 0 => left.apply(a, 0),
            _ => product.apply(a * b, 0),
        };
        Ok(pairs.map(result).collect())
    }
}

impl Operator for Binary {
    fn name(&self) -> &'static str {
        self.kind.name()
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [a, b] = signature.exactly()?;
        let (elem, name) = (signature.computed_elem(&[0, 1])?, self.name());
        if a.elem.is_quantized() {
            ensure!(self.role() == Role::Arithmetic, "`{name}` has no integer form; dequantize its operands");
            ensure!(elem.is_quantized(), "an integer `{name}` needs a quantized result");
        } else if !a.elem.is_float() {
            ensure!(self.clamp.is_none(), "`{name}` on plain integers takes no clamp");
        }
        ensure!(!(a.elem.is_float() && matches!(self.kind, And | Or | Xor)), "`{name}` does not take floats");
        let elem = if self.kind.is_comparison() { DType::Bool.into() } else { elem };
        Ok(vec![TensorType::new(elem, broadcast_shapes(&a.shape, &b.shape)?)])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let shape = call.shape();
        let (a, b) = (call.operand(0)?.broadcast_to(&shape)?, call.operand(1)?.broadcast_to(&shape)?);
        if a.elem().is_quantized() {
            let stored = Tensor::from_f64(call.elem().dtype(), &shape, &self.on_grids(&a, &b, call)?)?;
            return Ok(vec![stored.with_elem(call.elem().clone())?]);
        }
        if a.elem().is_float() {
            let pairs = a.to_f64().into_iter().zip(b.to_f64());
            return call
                .result(&pairs.map(|(a, b)| self.clamp.apply_f64(self.kind.on_floats(a, b))).collect::<Vec<_>>());
        }
        let (left, right) = (a.to_i64(), b.to_i64());
        if a.dtype() == DType::U64
            && left.iter().chain(&right).any(|&x| x < 0)
            && !matches!(self.kind, Add | Sub | Mul | And | Or | Xor)
        {
            return Err(OpError::Unsupported(format!("`{}` of a u64 above 2^63", self.name())));
        }
        let results: Option<Vec<_>> = left.into_iter().zip(right).map(|(a, b)| self.kind.on_integers(a, b)).collect();
        let results = results.ok_or_else(|| OpError::Invalid("an integer is divided by zero".into()))?;
        Ok(vec![Tensor::from_i64(call.elem().clone(), &shape, &results)?])
    }

    fn fused_clamp(&self) -> Option<Clamp> {
        matches!(self.kind, Add | Sub | Mul).then_some(self.clamp)
    }

    fn with_fused_clamp(&self, clamp: Clamp) -> Option<Arc<dyn Operator>> {
        self.fused_clamp().map(|_| Arc::new(self.with_clamp(clamp)) as _)
    }

    fn role(&self) -> Role {
        if matches!(self.kind, Add | Sub | Mul | Min | Max | Prelu) { Role::Arithmetic } else { Role::Plain }
    }

    fn is_elementwise(&self) -> bool {
        true
    }

    fn sketch(&self, signature: &Signature<'_>) -> Option<Vec<Entry>> {
        let (a, b) = (signature.entries(0).ok()?, signature.entries(1).ok()?);
        let is_flat = signature.optional(0)?.rank().max(signature.optional(1)?.rank()) <= 1;
        let combine = |(a, b): (&Entry, &Entry)| match (self.kind, a.int().zip(b.int()), a.dim().zip(b.dim())) {
            (_, Some((a, b)), _) => self.kind.on_integers(a, b).map_or(Entry::Unknown, Entry::Int),
            (Add, _, Some((a, b))) => a.plus(&b).into(),
            (Mul, _, Some((a, b))) => a.times(&b).into(),
            (Div | FloorDiv, _, Some((a, b))) => a.floor_divided_by(&b).into(),
            (Sub, _, Some((a, b))) if a.minus(&b) != Dim::UNKNOWN => a.minus(&b).into(),
            // Exporters test sizes against -1 before an expand.
            (Equal, ..) if a.dim().is_some() && b.int().is_some_and(|b| b < 0) => Entry::Int(0),
            _ => Entry::Unknown,
        };
        is_flat.then(|| a.iter().cycle().zip(b.iter().cycle()).take(a.len().max(b.len())).map(combine).collect())
    }

    fn gradient(&self, b: &Backward<'_>) -> Result<Option<Gradients>, Error> {
        let (x, y, dz) = (b.operand(0)?, b.operand(1)?, b.gradient());
        // Only some kinds offer their clamp for fusing, but any may have one.
        let dz = if self.fused_clamp().is_some() { dz } else { b.unclamped(dz, b.result(), self.clamp)? };
        let negated = |value| b.unary(UnaryKind::Neg, value);
        let split = |first_wins| Ok::<_, Error>([b.select(first_wins, dz, 0.0)?, b.select(first_wins, 0.0, dz)?]);
        b.summed(match self.kind {
            Add => [dz, dz],
            Sub => [dz, negated(dz)?],
            Mul => [b.mul(dz, y)?, b.mul(dz, x)?],
            Div => {
                let dx = b.div(dz, y)?;
                [dx, negated(b.mul(dx, b.result())?)?]
            }
            Mod | Rem => [dz, b.mul(dz, b.div(b.sub(b.result(), x)?, y)?)?],
            Pow => {
                let slope = b.mul(y, b.binary(Pow, x, b.sub(y, 1.0)?)?)?;
                [b.mul(dz, slope)?, b.mul(dz, b.mul(b.result(), b.unary(UnaryKind::Log, x)?)?)?]
            }
            Min => split(b.binary(LessEqual, x, y)?)?,
            Max => split(b.binary(GreaterEqual, x, y)?)?,
            Prelu => {
                let [above, below] = split(b.binary(GreaterEqual, x, 0.0)?)?;
                [b.add(above, b.mul(below, y)?)?, b.mul(below, x)?]
            }
            _ => return Ok(Some(Gradients::new())),
        })
    }

    fn keeps_channel_scales(&self, _: usize) -> bool {
        matches!(self.kind, Add | Sub | Min | Max)
    }
}
