//! Control flow: operators that hold graphs, and decide when those run.

mod branch;
mod collect;
mod repeat;
mod require;

pub use branch::If;
pub(crate) use branch::joined_types;
pub(crate) use collect::empty_watch;
pub use repeat::Loop;
pub(crate) use repeat::{LoopTypes, step_count};
pub use require::Require;

use crate::{DType, Dim, Graph, OpError, Signature, Tensor, TensorType, Types, ensure};

/// Checks that a value can be the one number of type `dtype` that `what` is.
pub(crate) fn check_single(ty: &TensorType, dtype: DType, what: &str) -> Result<(), OpError> {
    let is_single = ty.shape.iter().all(|dim| dim.may_equal(&1.into()));
    if is_single && ty.elem == dtype.into() {
        return Ok(());
    }
    Err(OpError::mismatch(what, format!("one {dtype}"), ty.summary()))
}

/// The truth that a condition holds.
fn truth(condition: &Tensor) -> Result<bool, OpError> {
    check_single(&condition.ty(), DType::Bool, "a condition")?;
    Ok(condition.bytes()[0] != 0)
}

/// The types of the operands from `first` on, which must all be there.
pub(crate) fn types_from(signature: &Signature<'_>, first: usize) -> Result<Types, OpError> {
    (first..signature.operand_count()).map(|index| signature.ty(index).cloned()).collect()
}

/// The tensors of the operands from `first` on, which must all be there.
fn tensors_from(operands: &[Option<&Tensor>], first: usize) -> Result<Vec<Tensor>, OpError> {
    (first..operands.len()).map(|index| operands[index].cloned().ok_or(OpError::MissingOperand { index })).collect()
}

/// The types that `body` gives for inputs of the types `given`.
fn body_results(body: &Graph, given: &[TensorType]) -> Result<Types, OpError> {
    let inputs = body.inputs();
    ensure!(inputs.len() == given.len(), "a body has {} inputs, but is given {}", inputs.len(), given.len());
    let mut symbols_hold = true;
    for (&input, given) in inputs.iter().zip(given) {
        let own = body.ty(input);
        if !own.is_compatible(given) {
            let what = format!("the value of a body's input `{}`", body.value_name(input).escape_debug());
            return Err(OpError::mismatch(what, own.summary(), given.summary()));
        }
        let is_named = |dim: &Dim| dim.fixed().is_none() && *dim != Dim::UNKNOWN;
        symbols_hold &= own.shape.iter().zip(&given.shape).all(|(own, given)| own == given || !is_named(own));
    }
    // A body's symbols mean something outside it only if they came from there.
    let outside = |dim: &Dim| if symbols_hold || dim.fixed().is_some() { dim.clone() } else { Dim::UNKNOWN };
    let types = body.outputs().iter().map(|output| body.ty(output.value));
    Ok(types.map(|ty| ty.with_shape(ty.shape.iter().map(outside))).collect())
}

/// The type of a value that is either of two. `what` names it in the error.
fn either(a: &TensorType, b: &TensorType, what: impl FnOnce() -> String) -> Result<TensorType, OpError> {
    if a.elem != b.elem || a.rank() != b.rank() {
        let (a, b) = (a.summary(), b.summary());
        return Err(OpError::Invalid(format!("{} is {a} or {b}, but needs one element type and rank", what())));
    }
    let dims = a.shape.iter().zip(&b.shape);
    Ok(a.with_shape(dims.map(|(a, b)| if a.must_equal(b) { a.clone() } else { Dim::UNKNOWN })))
}
