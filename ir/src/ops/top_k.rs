//! `top_k`.

use super::split_at_axis;
use crate::{
    Call, DType, Dim, OpError, OperandRole, Operator, Signature, Tensor, TensorType, Tensors, Types, attributes, ensure,
};

/// The `count` largest or smallest values along an axis, best first, and their `i64` indices. Earlier ones win ties.
///
/// A second operand, if there is one, holds the count.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct TopK {
    /// The axis that is searched.
    pub axis: usize,
    /// How many values are kept, unless that is an operand.
    pub count: usize,
    /// Whether the smallest are kept.
    pub smallest: bool,
}

attributes!(TopK { axis, count, smallest });

impl TopK {
    /// The `count` largest or smallest values along `axis`.
    pub fn new(axis: usize, count: usize, smallest: bool) -> Self {
        Self { axis, count, smallest }
    }

    fn stated_count(&self, signature: &Signature<'_>) -> Result<Dim, OpError> {
        let Some(ty) = signature.optional(1) else { return Ok(self.count.into()) };
        let is_single = ty.shape.iter().all(|dim| dim.may_equal(&1.into()));
        let is_integer = ty.elem.dtype().is_integer() && !ty.elem.is_quantized();
        ensure!(is_single && is_integer, "its count should be one integer, but is {}", ty.summary());
        let Ok(entries) = signature.entries(1) else { return Ok(Dim::UNKNOWN) };
        ensure!(entries[0].int().is_none_or(|count| count >= 0), "its count is negative");
        Ok(entries[0].dim().unwrap_or(Dim::UNKNOWN))
    }
}

impl Operator for TopK {
    fn name(&self) -> &'static str {
        "top_k"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        signature.at_most(2)?;
        let x = signature.ty(0)?;
        x.check_movable()?;
        let (dim, count) = (x.dim(self.axis)?, self.stated_count(signature)?);
        let fits = dim.fixed().zip(count.fixed()).is_none_or(|(size, count)| count <= size);
        ensure!(fits, "it cannot keep {count} values from an axis of {dim}");
        let mut values = x.clone();
        values.shape[self.axis] = count;
        let indices = values.with_elem(DType::I64);
        Ok(vec![values, indices])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let (x, shape) = (call.operand(0)?, call.shape());
        let ([outer, length, inner], values) = (split_at_axis(x.shape(), self.axis), x.centered());
        let count = shape[self.axis];
        // Adding 0 makes the two zeros equal.
        let key = |offset: usize| if self.smallest { values[offset] + 0.0 } else { 0.0 - values[offset] };
        let better = |a: &(f64, usize), b: &(f64, usize)| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1));
        let mut offsets = vec![0; outer * count * inner];
        let mut order = Vec::with_capacity(length);
        for line in 0..outer * inner * count.min(1) {
            let first = line / inner * length * inner + line % inner;
            order.clear();
            order.extend((0..length).map(|i| first + i * inner).map(|offset| (key(offset), offset)));
            order.select_nth_unstable_by(count - 1, better);
            order[..count].sort_unstable_by(better);
            for (place, &(_, offset)) in order[..count].iter().enumerate() {
                offsets[(line / inner * count + place) * inner + line % inner] = offset;
            }
        }
        let indices = offsets.iter().map(|offset| (offset / inner % length) as i64).collect();
        Ok(vec![x.take(&shape, &offsets), Tensor::from_vec(&shape, indices)])
    }

    fn operand_role(&self, index: usize, _: &TensorType) -> OperandRole {
        if index == 0 { OperandRole::Data } else { OperandRole::Index }
    }
}
