//! `expand`.

use crate::{
    Attributes, Backward, Call, Dim, Entry, Error, Gradients, OpError, OperandRole, Operator, Role, Shape, Signature,
    TensorType, Tensors, Types, broadcast_shapes, ensure,
};

/// Broadcasts `x` with the shape in its second operand.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Expand;

impl Attributes for Expand {}

impl Operator for Expand {
    fn name(&self) -> &'static str {
        "expand"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [x, _] = signature.exactly()?;
        x.check_movable()?;
        let entries = signature.entries(1)?;
        ensure!(entries.iter().filter_map(Entry::int).all(|size| size >= 0), "its shape has a negative size");
        let shape: Shape = entries.iter().map(|entry| entry.dim().unwrap_or(Dim::UNKNOWN)).collect();
        Ok(vec![x.with_shape(broadcast_shapes(&x.shape, &shape)?)])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        Ok(vec![call.operand(0)?.broadcast_to(&call.shape())?])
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
        b.summed([b.gradient()])
    }
}
