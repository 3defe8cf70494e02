//! `gather`.

use super::{BinaryKind, Scatter, split_at_axis};
use crate::{
    Backward, Call, Entry, Error, Gradients, OpError, OperandRole, Operator, Role, Signature, Tensor, TensorType,
    Tensors, Types, attributes, ensure,
};

/// Picks slices of `data` along an axis by `indices`, as in an embedding lookup. Negative indices count from the end.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Gather {
    /// The axis that the indices pick from.
    pub axis: usize,
}

attributes!(Gather { axis });

impl Gather {
    /// A gather along `axis`.
    pub fn new(axis: usize) -> Self {
        Self { axis }
    }

    /// The place in an axis of `size` that `index` means.
    pub fn position(index: i64, size: usize) -> Result<usize, OpError> {
        let position =
            usize::try_from(if index < 0 { index + size as i64 } else { index }).ok().filter(|&at| at < size);
        position.ok_or_else(|| OpError::Invalid(format!("the index {index} is outside an axis of {size}")))
    }
}

impl Operator for Gather {
    fn name(&self) -> &'static str {
        "gather"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [data, indices] = signature.exactly()?;
        data.dim(self.axis)?;
        data.check_movable()?;
        let is_integer = indices.elem.dtype().is_integer() && !indices.elem.is_quantized();
        ensure!(is_integer, "its indices should be plain integers, but are {}", indices.summary());
        Ok(vec![
            data.with_shape(data.shape[..self.axis].iter().chain(&indices.shape).chain(&data.shape[self.axis + 1..])),
        ])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let data = call.operand(0)?;
        let [outer, length, inner] = split_at_axis(data.shape(), self.axis);
        let picks: Result<Vec<_>, _> =
            call.operand(1)?.to_i64().into_iter().map(|index| Self::position(index, length)).collect();
        let (picks, run) = (picks?, inner * data.dtype().size());
        let mut bytes = Vec::with_capacity(outer * picks.len() * run);
        for row in 0..outer {
            picks.iter().for_each(|pick| bytes.extend_from_slice(&data.bytes()[(row * length + pick) * run..][..run]));
        }
        Ok(vec![Tensor::from_bytes(data.elem().clone(), &call.shape(), &bytes)?])
    }

    fn role(&self) -> Role {
        Role::MovesValues
    }

    fn operand_role(&self, index: usize, _: &TensorType) -> OperandRole {
        if index == 0 { OperandRole::Data } else { OperandRole::Index }
    }

    fn sketch(&self, signature: &Signature<'_>) -> Option<Vec<Entry>> {
        signature.moved_entries(self)
    }

    fn gradient(&self, b: &Backward<'_>) -> Result<Option<Gradients>, Error> {
        let (indices, shape) = (b.operand(1)?, b.operand_shape(0)?);
        let ([outer, length, inner], count) = (split_at_axis(&shape, self.axis), b.shape(indices)?.iter().product());
        let picked = b.swap_axes(b.reshape(b.gradient(), &[outer, count, inner])?, 0, 1)?;
        let operands = [b.broadcast(0.0, &[length, outer, inner])?, b.reshape(indices, &[count, 1])?, picked];
        let sums = b.node(Scatter::new(None, Some(BinaryKind::Add)), &operands)?;
        b.summed([b.reshape(b.swap_axes(sums, 0, 1)?, &shape)?])
    }
}
