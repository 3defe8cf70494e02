//! `top_k`.

use super::split_at_axis;
use crate::{Call, DType, OpError, Operator, Signature, Tensor, Tensors, Types, attributes, ensure};

/// The `count` largest or smallest values along an axis, best first, and their `i64` indices. Earlier ones win ties.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct TopK {
    /// The axis that is searched.
    pub axis: usize,
    /// How many values are kept.
    pub count: usize,
    /// Whether the smallest are kept.
    pub smallest: bool,
}

attributes!(TopK { axis, count, smallest });

impl TopK {
    /// The `count` largest or smallest values along `axis`.
    pub fn new(axis: usize, count: usize, smallest: bool) -> Self {
        Self { axis, count, smallest }
    }
}

impl Operator for TopK {
    fn name(&self) -> &'static str {
        "top_k"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [x] = signature.exactly()?;
        x.check_movable()?;
        let (dim, count) = (x.dim(self.axis)?, self.count);
        ensure!(dim.fixed().is_none_or(|size| count <= size), "it cannot keep {count} values from an axis of {dim}");
        let mut values = x.clone();
        values.shape[self.axis] = count.into();
        let indices = values.with_elem(DType::I64);
        Ok(vec![values, indices])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let (x, shape) = (call.operand(0)?, call.shape());
        let ([outer, length, inner], values) = (split_at_axis(x.shape(), self.axis), x.centered());
        let mut offsets = vec![0; outer * self.count * inner];
        for line in 0..outer * inner {
            let mut order: Vec<_> = (0..length).map(|i| (line / inner * length + i) * inner + line % inner).collect();
            // Adding 0 makes the two zeros equal.
            let key = |offset: usize| if self.smallest { values[offset] + 0.0 } else { 0.0 - values[offset] };
            order.sort_by(|&a, &b| key(a).total_cmp(&key(b)));
            for (place, &offset) in order[..self.count].iter().enumerate() {
                offsets[(line / inner * self.count + place) * inner + line % inner] = offset;
            }
        }
        let indices = offsets.iter().map(|offset| (offset / inner % length) as i64).collect();
        Ok(vec![x.take(&shape, &offsets), Tensor::from_vec(&shape, indices)])
    }
}
