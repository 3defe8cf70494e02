//! `quantize`.

use crate::{Attributes, Call, OpError, Operator, Role, Signature, Tensors, Types};

/// Rounds floats onto the result's declared grid, by [`arithmetic::quantize`](crate::arithmetic::quantize).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quantize;

impl Attributes for Quantize {}

impl Operator for Quantize {
    fn name(&self) -> &'static str {
        "quantize"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        signature.at_most(1)?;
        let elem = signature.declared(0).filter(|elem| elem.is_quantized());
        let elem = elem.ok_or_else(|| OpError::Invalid("its result needs a declared grid".into()))?;
        Ok(vec![signature.float(0)?.with_elem(elem.clone())])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        Ok(vec![call.operand(0)?.converted(call.elem().clone())?])
    }

    fn role(&self) -> Role {
        Role::Converts
    }

    fn is_elementwise(&self) -> bool {
        true
    }
}
