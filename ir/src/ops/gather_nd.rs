//! `gather_nd`.

use super::indexing::{slice_offsets, slice_shape};
use crate::{Call, OpError, OperandRole, Operator, Role, Signature, TensorType, Tensors, Types, attributes};

/// Picks a slice of `data` for each row of `indices`, which is a place in its leading axes.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct GatherNd {
    /// How many leading axes the data and the indices share. The places count from after them.
    pub batch_axes: usize,
}

attributes!(GatherNd { batch_axes });

impl GatherNd {
    /// A gather with this `batch_axes`.
    pub fn new(batch_axes: usize) -> Self {
        Self { batch_axes }
    }
}

impl Operator for GatherNd {
    fn name(&self) -> &'static str {
        "gather_nd"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [data, indices] = signature.exactly()?;
        data.check_movable()?;
        Ok(vec![data.with_shape(slice_shape(data, indices, self.batch_axes)?)])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let data = call.operand(0)?;
        Ok(vec![data.take(&call.shape(), &slice_offsets(data.shape(), call.operand(1)?, self.batch_axes)?)])
    }

    fn role(&self) -> Role {
        Role::MovesValues
    }

    fn operand_role(&self, index: usize, _: &TensorType) -> OperandRole {
        if index == 0 { OperandRole::Data } else { OperandRole::Index }
    }
}
