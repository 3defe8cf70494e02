//! `concat`.

use super::Slice;
use crate::{
    Backward, Call, Entry, Error, Gradients, OpError, Operator, Role, Signature, Tensor, TensorType, Tensors, Types,
    attributes,
};

/// Joins tensors of one element type along an axis.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Concat {
    /// The axis that grows.
    pub axis: usize,
}

attributes!(Concat { axis });

impl Concat {
    /// A concat along `axis`.
    pub fn new(axis: usize) -> Self {
        Self { axis }
    }
}

impl Operator for Concat {
    fn name(&self) -> &'static str {
        "concat"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let parts: Result<Vec<_>, _> =
            (0..signature.operand_count()).map(|index| signature.ty(index).cloned()).collect();
        Ok(vec![TensorType::concat(&parts?, self.axis)?])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let parts: Result<Vec<_>, _> = (0..call.operand_count()).map(|index| call.operand(index)).collect();
        Ok(vec![Tensor::concat(&parts?, self.axis)?])
    }

    fn role(&self) -> Role {
        Role::JoinsValues
    }

    fn sketch(&self, signature: &Signature<'_>) -> Option<Vec<Entry>> {
        signature.moved_entries(self)
    }

    fn gradient(&self, b: &Backward<'_>) -> Result<Option<Gradients>, Error> {
        let (mut gradients, mut start) = (Gradients::new(), 0);
        while let Some(part) = b.optional(gradients.len()) {
            let end = start + b.shape(part)?[self.axis] as i64;
            gradients.push(Some(b.node(Slice::new(vec![self.axis], vec![start], vec![end]), &[b.gradient()])?));
            start = end;
        }
        Ok(Some(gradients))
    }
}
