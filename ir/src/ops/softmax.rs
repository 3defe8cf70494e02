//! `softmax`.

use super::{ReduceKind, UnaryKind, split_at_axis};
use crate::arithmetic::Store;
use crate::{
    Backward, Call, Clamp, ElemType, Error, Gradients, Grid, OpError, Operator, Role, Rounding, Signature, Tensors,
    Types, attributes,
};

/// `exp(x) / Σ exp(x)` along one axis, or its logarithm.
///
/// In the integer form, `e = exp_table[max − q]` and `r = 2⁵⁰ / Σe`, rounded down. Then `(e·r) >> 26` is the
/// probability in units of 2⁻²⁴, which [`Softmax::store`] puts on the result's grid.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Softmax {
    /// The axis whose values sum to 1.
    pub axis: usize,
    /// Whether the result is the logarithm, which has no integer form.
    pub log: bool,
}

attributes!(Softmax { axis, log });

impl Softmax {
    /// A softmax along `axis`.
    pub fn new(axis: usize) -> Self {
        Self { axis, log: false }
    }

    /// `round(2²⁰ · exp(−scale · d))` for each distance `d` below the largest stored value.
    pub fn exp_table(input: &Grid) -> Vec<i32> {
        let distances = 0..=input.storage().max() - input.storage().min();
        distances
            .map(|d| (libm::exp(-f64::from(input.scale()) * f64::from(d)) * f64::from(1 << 20)).round() as i32)
            .collect()
    }

    /// The store for probabilities in units of 2⁻²⁴.
    pub fn store(result: &ElemType, rounding: Rounding) -> Result<Store, OpError> {
        Store::new(&[1.0 / f64::from(1 << 24)], 1, result, Clamp::NONE, rounding)
    }

    fn float_row(&self, row: &mut [f64]) {
        let max = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let sum: f64 = row.iter().map(|x| libm::exp(x - max)).sum();
        row.iter_mut().for_each(|x| *x = if self.log { *x - max - libm::log(sum) } else { libm::exp(*x - max) / sum });
    }
}

fn integer_row(row: &mut [f64], table: &[i32]) {
    let max = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let exp = |q: f64| i64::from(table[(max - q) as usize]);
    let reciprocal = (1 << 50) / row.iter().map(|&q| exp(q)).sum::<i64>().max(1);
    row.iter_mut().for_each(|q| *q = ((exp(*q) * reciprocal) >> 26) as f64);
}

impl Operator for Softmax {
    fn name(&self) -> &'static str {
        "softmax"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [x] = signature.exactly()?;
        x.dim(self.axis)?;
        if self.log || !x.elem.is_quantized() {
            signature.float(0)?;
        }
        Ok(vec![x.with_elem(signature.computed_elem(&[0])?)])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let x = call.operand(0)?;
        let [outer, length, inner] = split_at_axis(x.shape(), self.axis);
        let (mut values, table) = (x.centered(), x.elem().grid().map(Self::exp_table));
        for line in 0..outer * inner {
            let offsets = (0..length).map(|i| (line / inner * length + i) * inner + line % inner);
            let mut row: Vec<_> = offsets.clone().map(|at| values[at]).collect();
            match &table {
                Some(table) => integer_row(&mut row, table),
                None => self.float_row(&mut row),
            }
            offsets.zip(row).for_each(|(at, y)| values[at] = y);
        }
        match table {
            Some(_) => Ok(vec![Self::store(call.elem(), call.rounding())?.finish(x.shape(), &values)?]),
            None => call.result(&values),
        }
    }

    fn role(&self) -> Role {
        if self.log { Role::Plain } else { Role::Bounded { min: 0.0, max: 1.0 } }
    }

    fn gradient(&self, b: &Backward<'_>) -> Result<Option<Gradients>, Error> {
        let (y, dy) = (b.result(), b.gradient());
        let sum = |x| b.reduce(ReduceKind::Sum, x, [self.axis]);
        b.summed([match self.log {
            true => b.sub(dy, b.mul(b.unary(UnaryKind::Exp, y)?, sum(dy)?)?)?,
            false => b.mul(y, b.sub(dy, sum(b.mul(dy, y)?)?)?)?,
        }])
    }
}
