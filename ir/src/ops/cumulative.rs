//! `cumsum` and `cumprod`.

use super::split_at_axis;
use crate::{Call, OpError, Operator, Signature, Tensors, Types, attributes, ensure};

/// The running sum or product of plain numbers along an axis.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Cumulative {
    /// Whether values multiply rather than add.
    pub product: bool,
    /// The axis to run along.
    pub axis: usize,
    /// Whether each result leaves out its own element.
    pub exclusive: bool,
    /// Whether it runs from the end.
    pub reverse: bool,
}

attributes!(Cumulative { axis, exclusive, reverse });

impl Cumulative {
    /// A running sum or, with `product`, product along `axis`.
    pub fn new(product: bool, axis: usize) -> Self {
        Self { product, axis, ..Self::default() }
    }
}

impl Operator for Cumulative {
    fn name(&self) -> &'static str {
        if self.product { "cumprod" } else { "cumsum" }
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [x] = signature.exactly()?;
        x.dim(self.axis)?;
        ensure!(!x.elem.is_quantized(), "it has no integer form; dequantize its operand");
        Ok(vec![x.clone()])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let x = call.operand(0)?;
        let ([outer, length, inner], mut values) = (split_at_axis(x.shape(), self.axis), x.to_f64());
        for line in 0..outer * inner {
            let mut total = f64::from(self.product);
            for step in 0..length {
                let index = if self.reverse { length - 1 - step } else { step };
                let value = &mut values[(line / inner * length + index) * inner + line % inner];
                let next = if self.product { total * *value } else { total + *value };
                *value = if self.exclusive { total } else { next };
                total = next;
            }
        }
        call.result(&values)
    }
}
