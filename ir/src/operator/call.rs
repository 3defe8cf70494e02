//! What a reference evaluation is given.

use crate::ops::Reshape;
use crate::{ElemType, OpError, OperandRole, Operator, Role, Rounding, Tensor, TensorType, Tensors};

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

    /// The reference evaluation of an operator that has bodies: it [drives](Operator::drive) the interpreter.
    pub fn interpret_bodies(&self, op: &dyn Operator) -> Result<Tensors, OpError> {
        op.drive(self.operands, &mut |index, inputs| {
            crate::interpret_with(&op.bodies()[index], inputs, |_, _| {}).map_err(crate::Error::in_body)
        })
    }

    /// About the most memory that `op`'s reference evaluation takes, beside its operands.
    pub(crate) fn working_bytes(&self, op: &dyn Operator) -> usize {
        /// Arithmetic is done on copies in `f64` or `i64`, and values are moved by offsets of the same size.
        const WIDE: usize = size_of::<f64>();
        let written: usize = self.results.iter().filter_map(TensorType::element_count).sum();
        let stored = self.elem().dtype().size();
        let is_data = |(slot, x): &(usize, &Tensor)| op.operand_role(*slot, &x.ty()) != OperandRole::Index;
        let read = match op.role() {
            _ if op.downcast::<Reshape>().is_some() || !op.bodies().is_empty() => return 0,
            Role::Converts => return written.saturating_mul(size_of::<f32>() + stored),
            Role::MovesValues | Role::JoinsValues => 0,
            _ if op.is_elementwise() => written * self.operands.len(),
            _ => {
                let present = self.operands.iter().enumerate().filter_map(|(slot, x)| Some((slot, (*x)?)));
                present.filter(is_data).map(|(_, x)| x.len()).sum()
            }
        };
        (read + written).saturating_mul(WIDE + stored)
    }

    /// The one result, from its real values, which are cast or quantized to its type.
    pub fn result(&self, values: &[f64]) -> Result<Tensors, OpError> {
        Ok(vec![Tensor::from_f64(self.elem().clone(), &self.shape(), values)?])
    }
}
