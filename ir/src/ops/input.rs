//! `input`.

use crate::{Attributes, Call, OpError, Operator, Signature, TensorType, Tensors, Types};

/// A value that the caller gives. Made by [`Graph::add_input`](crate::Graph::add_input).
#[derive(Clone, Debug, PartialEq)]
pub struct Input {
    ty: TensorType,
}

impl Input {
    pub(crate) fn new(ty: TensorType) -> Self {
        Self { ty }
    }
}

impl Attributes for Input {}

impl Operator for Input {
    fn name(&self) -> &'static str {
        "input"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [] = signature.exactly()?;
        Ok(vec![self.ty.clone()])
    }

    fn eval(&self, _: &Call<'_>) -> Result<Tensors, OpError> {
        Err(OpError::Invalid("no value was given for this input".into()))
    }
}
