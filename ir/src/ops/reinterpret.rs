//! `reinterpret`.

use crate::{Attributes, Call, OpError, Operator, Signature, Tensors, Types, ensure};

/// Puts the declared grid on plain integers, or takes a grid off. The stored integers do not change.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reinterpret;

impl Attributes for Reinterpret {}

impl Operator for Reinterpret {
    fn name(&self) -> &'static str {
        "reinterpret"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [x] = signature.exactly()?;
        let dtype = x.elem.dtype();
        let elem = signature.declared(0).cloned().unwrap_or(dtype.into());
        ensure!(dtype.is_integer() && elem.dtype() == dtype, "{} cannot be read as {}", x.summary(), elem.summary());
        Ok(vec![x.with_elem(elem)])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        Ok(vec![call.operand(0)?.with_elem(call.elem().clone())?])
    }

    fn is_elementwise(&self) -> bool {
        true
    }
}
