//! `where`.

use crate::{
    Attributes, Backward, Call, DType, Entry, Error, Gradients, OpError, OperandRole, Operator, Role, Signature,
    Tensor, TensorType, Tensors, Types, broadcast_shapes, ensure,
};

/// Picks from the second operand where the first is true, and from the third elsewhere. All three broadcast.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Where;

impl Attributes for Where {}

impl Operator for Where {
    fn name(&self) -> &'static str {
        "where"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [condition, a, b] = signature.exactly()?;
        a.check_movable()?;
        ensure!(condition.elem == DType::Bool.into(), "its condition should be bool, but is {}", condition.summary());
        ensure!(a.elem == b.elem, "it cannot pick between {} and {}", a.summary(), b.summary());
        Ok(vec![a.with_shape(broadcast_shapes(&condition.shape, &broadcast_shapes(&a.shape, &b.shape)?)?)])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let shape = call.shape();
        let operand = |index| call.operand(index)?.broadcast_to(&shape);
        let (condition, a, b) = (operand(0)?, operand(1)?, operand(2)?);
        let size = a.dtype().size();
        let pairs = a.bytes().chunks(size).zip(b.bytes().chunks(size));
        let bytes: Vec<_> =
            pairs.zip(condition.bytes()).flat_map(|((a, b), &holds)| if holds != 0 { a } else { b }).copied().collect();
        Ok(vec![Tensor::from_bytes(a.elem().clone(), &shape, &bytes)?])
    }

    fn role(&self) -> Role {
        Role::JoinsValues
    }

    fn operand_role(&self, index: usize, _: &TensorType) -> OperandRole {
        if index == 0 { OperandRole::Index } else { OperandRole::Data }
    }

    fn is_elementwise(&self) -> bool {
        true
    }

    fn sketch(&self, signature: &Signature<'_>) -> Option<Vec<Entry>> {
        signature.moved_entries(self)
    }

    fn gradient(&self, b: &Backward<'_>) -> Result<Option<Gradients>, Error> {
        let (condition, dy) = (b.operand(0)?, b.gradient());
        b.summed([None, Some(b.select(condition, dy, 0.0)?), Some(b.select(condition, 0.0, dy)?)])
    }
}
