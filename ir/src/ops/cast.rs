//! `cast`.

use crate::{Attributes, Call, DType, Entry, OpError, Operator, Signature, Tensors, Types, ensure};

/// Converts plain numbers to the declared plain type. Floats truncate and saturate to integers; integers wrap.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cast;

impl Attributes for Cast {}

impl Operator for Cast {
    fn name(&self) -> &'static str {
        "cast"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [x] = signature.exactly()?;
        ensure!(!x.elem.is_quantized(), "its operand is quantized; use dequantize or reinterpret");
        let elem = signature.declared(0).filter(|elem| !elem.is_quantized());
        Ok(vec![
            x.with_elem(elem.ok_or_else(|| OpError::Invalid("its result needs a declared plain type".into()))?.clone()),
        ])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        Ok(vec![call.operand(0)?.converted(call.elem().clone())?])
    }

    fn is_elementwise(&self) -> bool {
        true
    }

    fn sketch(&self, signature: &Signature<'_>) -> Option<Vec<Entry>> {
        let holds_any_size = matches!(signature.declared(0)?.dtype(), DType::I32 | DType::I64);
        signature.entries(0).ok().filter(|_| holds_any_size)
    }
}
