//! `const`.

use crate::{Attributes, Call, OpError, Operator, Signature, Tensor, Tensors, Types};

/// A tensor that is part of the model. Made by [`Graph::add_constant`](crate::Graph::add_constant).
#[derive(Clone, Debug, PartialEq)]
pub struct Constant {
    tensor: Tensor,
}

impl Constant {
    pub(crate) fn new(tensor: Tensor) -> Self {
        Self { tensor }
    }

    /// The value.
    pub fn tensor(&self) -> &Tensor {
        &self.tensor
    }
}

impl Attributes for Constant {}

impl Operator for Constant {
    fn name(&self) -> &'static str {
        "const"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [] = signature.exactly()?;
        Ok(vec![self.tensor.ty()])
    }

    fn eval(&self, _: &Call<'_>) -> Result<Tensors, OpError> {
        Ok(vec![self.tensor.clone()])
    }
}
