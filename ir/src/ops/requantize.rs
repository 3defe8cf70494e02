//! `requantize`.

use crate::arithmetic::Store;
use crate::{Attributes, Call, OpError, Operator, Role, Signature, Tensors, Types};

/// Moves values from one per-tensor grid to the declared one, in integers, by [`Store::for_mean`] of one value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Requantize;

impl Attributes for Requantize {}

impl Operator for Requantize {
    fn name(&self) -> &'static str {
        "requantize"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [x] = signature.exactly()?;
        x.elem.per_tensor_grid()?;
        let elem = signature.declared(0).ok_or_else(|| OpError::Invalid("its result needs a declared grid".into()))?;
        Ok(vec![x.with_elem(elem.per_tensor_grid()?.clone())])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let x = call.operand(0)?;
        let store = Store::for_mean(x.elem().per_tensor_grid()?, 1, call.elem(), call.rounding())?;
        Ok(vec![store.finish(x.shape(), &x.centered())?])
    }

    fn role(&self) -> Role {
        Role::Converts
    }

    fn is_elementwise(&self) -> bool {
        true
    }
}
