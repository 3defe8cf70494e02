//! What a reference evaluation is given.

use crate::{ElemType, OpError, Rounding, Tensor, TensorType, Tensors};

/// A node's operand values, with the result types that its type rule gave for them.
pub struct Call<'a> {
    pub(crate) operands: &'a [Option<&'a Tensor>],
    pub(crate) results: &'a [TensorType],
    pub(crate) rounding: Rounding,
}

impl<'a> Call<'a> {
    /// The number of operand slots, absent ones included.
    pub fn operand_count(&self) -> usize {
        self.operands.len()
    }

    /// A required operand.
    pub fn operand(&self, index: usize) -> Result<&'a Tensor, OpError> {
        self.optional(index).ok_or(OpError::MissingOperand { index })
    }

    /// An operand that may be absent.
    pub fn optional(&self, index: usize) -> Option<&'a Tensor> {
        *self.operands.get(index)?
    }

    /// The types of all the results.
    pub fn results(&self) -> &'a [TensorType] {
        self.results
    }

    /// The element type of the first result.
    pub fn elem(&self) -> &'a ElemType {
        &self.results[0].elem
    }

    /// The shape of the first result. A size that the type rule left unknown is 0.
    pub fn shape(&self) -> Vec<usize> {
        self.results[0].shape.iter().map(|dim| dim.fixed().unwrap_or(0)).collect()
    }

    /// The graph's rounding scheme.
    pub fn rounding(&self) -> Rounding {
        self.rounding
    }

    /// The one result, from its real values, which are cast or quantized to its type.
    pub fn result(&self, values: &[f64]) -> Result<Tensors, OpError> {
        Ok(vec![Tensor::from_f64(self.elem().clone(), &self.shape(), values)?])
    }
}
