//! `scatter`.

use super::BinaryKind;
use super::indexing::{element_offsets, element_shape, slice_offsets, slice_shape};
use crate::{
    Call, OpError, OperandRole, Operator, Role, Signature, Tensor, TensorType, Tensors, Types, attributes, ensure,
};

/// A copy of `data` with `updates` written, in order, where `indices` say: `data, indices, updates`.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Scatter {
    /// With an axis, indices are those of [`GatherElements`](super::GatherElements); else of [`GatherNd`](super::GatherNd).
    pub axis: Option<usize>,
    /// How an update combines with the value there: `add`, `mul`, `min` or `max`. With none, it replaces it.
    pub combine: Option<BinaryKind>,
}

attributes!(Scatter { axis, combine });

impl Scatter {
    /// A scatter of elements along `axis` or, with none, of slices.
    pub fn new(axis: Option<usize>, combine: Option<BinaryKind>) -> Self {
        Self { axis, combine }
    }
}

impl Operator for Scatter {
    fn name(&self) -> &'static str {
        "scatter"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [data, indices, updates] = signature.exactly()?;
        data.check_movable()?;
        let expected = data.with_shape(match self.axis {
            Some(axis) => element_shape(data, indices, axis)?,
            None => slice_shape(data, indices, 0)?,
        });
        if !updates.is_compatible(&expected) {
            return Err(OpError::mismatch("the updates", expected.summary(), updates.summary()));
        }
        if let Some(kind) = self.combine {
            let is_known = matches!(kind, BinaryKind::Add | BinaryKind::Mul | BinaryKind::Min | BinaryKind::Max);
            ensure!(is_known && !data.elem.is_quantized(), "it cannot combine {} by `{}`", data.summary(), kind.name());
        }
        Ok(vec![data.clone()])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let (data, indices, updates) = (call.operand(0)?, call.operand(1)?, call.operand(2)?);
        let offsets = match self.axis {
            Some(axis) => element_offsets(data.shape(), indices, axis)?,
            None => slice_offsets(data.shape(), indices, 0)?,
        };
        let Some(kind) = self.combine else {
            let (mut bytes, size) = (data.bytes().to_vec(), data.dtype().size());
            for (offset, update) in offsets.into_iter().zip(updates.bytes().chunks(size)) {
                bytes[offset * size..][..size].copy_from_slice(update);
            }
            return Ok(vec![Tensor::from_bytes(data.elem().clone(), data.shape(), &bytes)?]);
        };
        let mut values = data.to_f64();
        for (offset, update) in offsets.into_iter().zip(updates.to_f64()) {
            values[offset] = kind.on_floats(values[offset], update);
        }
        call.result(&values)
    }

    fn role(&self) -> Role {
        if self.combine.is_none() { Role::JoinsValues } else { Role::Plain }
    }

    fn operand_role(&self, index: usize, _: &TensorType) -> OperandRole {
        if index == 1 { OperandRole::Index } else { OperandRole::Data }
    }
}
