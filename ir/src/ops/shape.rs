//! `shape`.

use crate::{
    Attributes, Call, DType, Entry, OpError, OperandRole, Operator, Signature, Tensor, TensorType, Tensors, Types,
};

/// A tensor's shape, as a list of `i64`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ShapeOf;

impl Attributes for ShapeOf {}

impl Operator for ShapeOf {
    fn name(&self) -> &'static str {
        "shape"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [x] = signature.exactly()?;
        Ok(vec![TensorType::new(DType::I64, [x.rank()])])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        Ok(vec![Tensor::vector(call.operand(0)?.shape().iter().map(|&size| size as i64).collect())])
    }

    fn operand_role(&self, _: usize, _: &TensorType) -> OperandRole {
        OperandRole::Index
    }

    fn sketch(&self, signature: &Signature<'_>) -> Option<Vec<Entry>> {
        Some(signature.optional(0)?.shape.iter().cloned().map(Entry::from).collect())
    }
}
