//! `reduce`.

use super::BinaryKind;
use crate::arithmetic::Store;
use crate::{
    Backward, Call, DType, Dim, Entry, Error, Gradients, OpError, Operator, Role, Signature, TensorType, Tensors,
    Types, attributes, word_attribute,
};

/// How a [`Reduce`] combines values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum ReduceKind {
    #[default]
    Sum,
    Mean,
    Max,
    Min,
    Prod,
}

word_attribute!(ReduceKind { Sum = "sum", Mean = "mean", Max = "max", Min = "min", Prod = "prod" });

/// Combines the values along some axes. An integer sum or mean sums `x − zx` exactly, then applies [`Store::for_mean`].
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Reduce {
    /// How values combine.
    pub kind: ReduceKind,
    /// The axes to combine along. With none, values stay as they are.
    pub axes: Vec<usize>,
    /// Whether those axes stay, with size 1.
    pub keep_dims: bool,
}

attributes!(Reduce { kind, axes, keep_dims });

impl Reduce {
    /// A reduction along `axes`.
    pub fn new(kind: ReduceKind, axes: Vec<usize>, keep_dims: bool) -> Self {
        Self { kind, axes, keep_dims }
    }
}

impl Operator for Reduce {
    fn name(&self) -> &'static str {
        "reduce"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [x] = signature.exactly()?;
        self.axes.iter().try_for_each(|&axis| x.dim(axis).map(drop))?;
        let elem = match self.role() {
            Role::Arithmetic => signature.computed_elem(&[0])?,
            Role::MovesValues => x.check_movable().map(|()| x.elem.clone())?,
            _ if x.elem.is_quantized() => return Err(OpError::Unsupported("a product of quantized values".into())),
            _ => x.elem.clone(),
        };
        let dim = |(axis, dim): (usize, &Dim)| {
            if self.axes.contains(&axis) { self.keep_dims.then(|| 1.into()) } else { Some(dim.clone()) }
        };
        Ok(vec![TensorType::new(elem, x.shape.iter().enumerate().filter_map(dim))])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let x = call.operand(0)?;
        let (reduced, kept): (Vec<_>, Vec<_>) = (0..x.rank()).partition(|axis| self.axes.contains(axis));
        let count: usize = reduced.iter().map(|&axis| x.shape()[axis]).product();
        let grouped = x.transposed(&[kept, reduced].concat())?;
        let values = if self.role() == Role::Arithmetic { grouped.centered() } else { grouped.to_f64() };
        let combine = |index: usize| {
            let group = values[index * count..][..count].iter().copied();
            match self.kind {
                ReduceKind::Sum | ReduceKind::Mean => group.fold(0.0, |sum, x| sum + x),
                ReduceKind::Prod => group.product(),
                ReduceKind::Max => group.fold(if x.dtype() == DType::Bool { 0.0 } else { f64::NEG_INFINITY }, f64::max),
                ReduceKind::Min => group.fold(f64::INFINITY, f64::min),
            }
        };
        let combined: Vec<_> = (0..call.shape().iter().product()).map(combine).collect();
        let divisor = if self.kind == ReduceKind::Mean { count } else { 1 };
        match x.elem().grid().filter(|_| self.role() == Role::Arithmetic) {
            Some(grid) => Ok(vec![
                Store::for_mean(grid, divisor, call.elem(), call.rounding())?.finish(&call.shape(), &combined)?,
            ]),
            None => call.result(&combined.iter().map(|x| x / divisor as f64).collect::<Vec<_>>()),
        }
    }

    fn role(&self) -> Role {
        match self.kind {
            ReduceKind::Sum | ReduceKind::Mean => Role::Arithmetic,
            ReduceKind::Max | ReduceKind::Min => Role::MovesValues,
            ReduceKind::Prod => Role::Plain,
        }
    }

    fn sketch(&self, signature: &Signature<'_>) -> Option<Vec<Entry>> {
        let dims: Option<Vec<_>> = signature.entries(0).ok()?.iter().map(Entry::dim).collect();
        Some(vec![Dim::product(&dims.filter(|_| self.kind == ReduceKind::Prod && !self.axes.is_empty())?).into()])
    }

    fn gradient(&self, b: &Backward<'_>) -> Result<Option<Gradients>, Error> {
        let (x, shape) = (b.operand(0)?, b.operand_shape(0)?);
        let kept: Vec<_> =
            (0..shape.len()).map(|axis| if self.axes.contains(&axis) { 1 } else { shape[axis] }).collect();
        let (y, dy) = (b.reshape(b.result(), &kept)?, b.reshape(b.gradient(), &kept)?);
        let count = shape.iter().product::<usize>() as f32 / kept.iter().product::<usize>() as f32;
        b.summed([match self.kind {
            ReduceKind::Sum => b.broadcast(dy, &shape)?,
            ReduceKind::Mean => b.broadcast(b.div(dy, count)?, &shape)?,
            ReduceKind::Max | ReduceKind::Min => {
                // Equal extremes share the gradient.
                let wins = b.select(b.binary(BinaryKind::Equal, x, y)?, 1.0, 0.0)?;
                b.mul(wins, b.div(dy, b.reduce(ReduceKind::Sum, wins, self.axes.iter().copied())?)?)?
            }
            ReduceKind::Prod => {
                // The product of the others, found without dividing by zero.
                let (is_zero, axes) = (b.binary(BinaryKind::Equal, x, 0.0)?, || self.axes.iter().copied());
                let (zero, factor) = (b.select(is_zero, 1.0, 0.0)?, b.select(is_zero, 1.0, x)?);
                let no_other_zero = b.binary(BinaryKind::Equal, b.reduce(ReduceKind::Sum, zero, axes())?, zero)?;
                b.mul(dy, b.select(no_other_zero, b.div(b.reduce(ReduceKind::Prod, factor, axes())?, factor)?, 0.0)?)?
            }
        }])
    }

    fn keeps_channel_scales(&self, rank: usize) -> bool {
        self.kind != ReduceKind::Prod && !self.axes.contains(&rank.wrapping_sub(1))
    }
}
