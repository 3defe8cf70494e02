//! `range`.

use crate::{
    Attributes, Call, Dim, OpError, OperandRole, Operator, Signature, Tensor, TensorType, Tensors, Types, ensure,
};

/// The numbers from `start` up to, but without, `end`, in steps of `step`. The three operands are plain scalars.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Range;

impl Attributes for Range {}

impl Range {
    fn length(signature: &Signature<'_>) -> Result<Dim, OpError> {
        let known = |index| signature.known(index).map(|scalar| scalar.to_f64()[0]);
        ensure!(known(2) != Some(0.0), "its step is 0");
        Ok(match (known(0), known(1), known(2)) {
            (Some(start), Some(end), Some(step)) => (((end - start) / step).ceil() as usize).into(),
            (_, _, Some(1.0)) => {
                let size = |index| signature.entries(index).ok().and_then(|entries| entries[0].dim());
                match (known(0), size(0), size(1)) {
                    (Some(0.0), _, Some(end)) => end,
                    (_, Some(start), Some(end)) => end.minus(&start),
                    _ => Dim::UNKNOWN,
                }
            }
            _ => Dim::UNKNOWN,
        })
    }
}

impl Operator for Range {
    fn name(&self) -> &'static str {
        "range"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        for operand in signature.exactly::<3>()? {
            let is_scalar = operand.element_count() == Some(1) && !operand.elem.is_quantized();
            ensure!(is_scalar, "its operands should be single plain numbers, but one is {}", operand.summary());
        }
        Ok(vec![TensorType::new(signature.computed_elem(&[0, 1, 2])?, [Self::length(signature)?])])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let (start, step, shape) = (call.operand(0)?, call.operand(2)?, call.shape());
        if start.elem().is_float() {
            let (start, step) = (start.to_f64()[0], step.to_f64()[0]);
            return call.result(&(0..shape[0]).map(|index| start + index as f64 * step).collect::<Vec<_>>());
        }
        let (start, step) = (start.to_i64()[0], step.to_i64()[0]);
        let values: Vec<_> = (0..shape[0] as i64).map(|index| start.wrapping_add(index.wrapping_mul(step))).collect();
        Ok(vec![Tensor::from_i64(call.elem().clone(), &shape, &values)?])
    }

    fn operand_role(&self, _: usize, _: &TensorType) -> OperandRole {
        OperandRole::Index
    }
}
