//! `non_zero`.

use crate::{
    Attributes, Call, DType, Dim, OpError, Operator, Signature, Tensor, TensorType, Tensors, Types, check_memory,
};

/// The places of the elements that are not 0, in row-major order: an `i64` row for each axis, a column for each place.
///
/// A scalar counts as a list of one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NonZero;

impl Attributes for NonZero {}

impl NonZero {
    /// The result for `x`.
    pub fn places(x: &Tensor) -> Result<Tensor, OpError> {
        let offsets: Vec<_> = if x.dtype() == DType::Bool {
            x.bytes().iter().enumerate().filter(|(_, holds)| **holds != 0).map(|(offset, _)| offset).collect()
        } else {
            x.centered().into_iter().enumerate().filter(|(_, x)| *x != 0.0).map(|(offset, _)| offset).collect()
        };
        let shape = if x.rank() == 0 { &[1] } else { x.shape() };
        check_memory(shape.len() * offsets.len() * size_of::<i64>())?;
        let mut places = Vec::with_capacity(shape.len() * offsets.len());
        for (axis, &size) in shape.iter().enumerate() {
            let stride: usize = shape[axis + 1..].iter().product();
            places.extend(offsets.iter().map(|offset| (offset / stride % size) as i64));
        }
        Ok(Tensor::from_vec(&[shape.len(), offsets.len()], places))
    }
}

impl Operator for NonZero {
    fn name(&self) -> &'static str {
        "non_zero"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [x] = signature.exactly()?;
        Ok(vec![TensorType::new(DType::I64, [x.rank().max(1).into(), Dim::UNKNOWN])])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        Ok(vec![Self::places(call.operand(0)?)?])
    }
}
