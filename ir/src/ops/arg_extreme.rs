//! `arg_max` and `arg_min`.

use super::split_at_axis;
use crate::{Call, DType, ElemType, OpError, Operator, Signature, TensorType, Tensors, Types, attributes, ensure};

/// The index of the largest or smallest value along an axis, as `i64` unless `i32` is declared.
///
/// Quantizing preserves order, so the operand may be on a per-tensor grid.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ArgExtreme {
    /// Whether it looks for the smallest value.
    pub smallest: bool,
    /// The axis that is searched.
    pub axis: usize,
    /// Whether that axis stays, with size 1.
    pub keep_dims: bool,
    /// Whether the last of equal values wins, rather than the first.
    pub last: bool,
}

attributes!(ArgExtreme { axis, keep_dims, last });

impl ArgExtreme {
    /// A search along `axis`, which the result leaves out.
    pub fn new(smallest: bool, axis: usize) -> Self {
        Self { smallest, axis, ..Self::default() }
    }
}

impl Operator for ArgExtreme {
    fn name(&self) -> &'static str {
        if self.smallest { "arg_min" } else { "arg_max" }
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [x] = signature.exactly()?;
        x.check_movable()?;
        ensure!(!x.dim(self.axis)?.is(0), "axis {} of {} is empty", self.axis, x.shape_text());
        let mut shape = x.shape.clone();
        shape.remove(self.axis);
        shape.insert_many(self.axis, self.keep_dims.then(|| 1.into()));
        let is_narrow = signature.declared(0) == Some(&ElemType::Plain(DType::I32));
        Ok(vec![TensorType::new(if is_narrow { DType::I32 } else { DType::I64 }, shape)])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let x = call.operand(0)?;
        let ([outer, length, inner], values) = (split_at_axis(x.shape(), self.axis), x.centered());
        let search = |line: usize| {
            let sign = if self.smallest { -1.0 } else { 1.0 };
            let at = |index: usize| sign * values[(line / inner * length + index) * inner + line % inner];
            let wins = |index, best| at(index) > at(best) || (self.last && at(index) == at(best));
            (1..length).fold(0, |best, index| if wins(index, best) { index } else { best }) as f64
        };
        call.result(&(0..outer * inner).map(search).collect::<Vec<_>>())
    }
}
