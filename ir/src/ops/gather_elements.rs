//! `gather_elements`.

use super::indexing::{element_offsets, element_shape};
use crate::{Call, OpError, OperandRole, Operator, Role, Signature, TensorType, Tensors, Types, attributes};

/// Picks one element of `data` for each of `indices`: the one at the same place, but for its index along an axis.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct GatherElements {
    /// The axis that the indices pick from.
    pub axis: usize,
}

attributes!(GatherElements { axis });

impl GatherElements {
    /// A gather with this `axis`.
    pub fn new(axis: usize) -> Self {
        Self { axis }
    }
}

impl Operator for GatherElements {
    fn name(&self) -> &'static str {
        "gather_elements"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [data, indices] = signature.exactly()?;
        data.check_movable()?;
        Ok(vec![data.with_shape(element_shape(data, indices, self.axis)?)])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let data = call.operand(0)?;
        Ok(vec![data.take(&call.shape(), &element_offsets(data.shape(), call.operand(1)?, self.axis)?)])
    }

    fn role(&self) -> Role {
        Role::MovesValues
    }

    fn operand_role(&self, index: usize, _: &TensorType) -> OperandRole {
        if index == 0 { OperandRole::Data } else { OperandRole::Index }
    }
}
