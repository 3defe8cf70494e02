//! `dequantize`.

use crate::{Attributes, Call, ElemType, OpError, Operator, Role, Signature, Tensors, Types, ensure};

/// `scale * f32(q - zero_point)`, as `f32` unless another float type is declared.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dequantize;

impl Attributes for Dequantize {}

impl Operator for Dequantize {
    fn name(&self) -> &'static str {
        "dequantize"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [x] = signature.exactly()?;
        ensure!(x.elem.is_quantized(), "its operand should be quantized, but is {}", x.summary());
        Ok(vec![x.with_elem(signature.declared(0).filter(|elem| elem.is_float()).cloned().unwrap_or(ElemType::F32))])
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
