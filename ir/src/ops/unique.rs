//! `unique`.

use std::cmp::Ordering;

use super::split_at_axis;
use crate::{Call, DType, Dim, OpError, Operator, Signature, Tensor, TensorType, Tensors, Types, attributes};

/// The different slices along an axis.
///
/// Three lists of `i64` follow them: where each first stands, which of them each slice of the operand is, and how often
/// each occurs.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Unique {
    /// The axis whose slices are compared.
    pub axis: usize,
    /// Whether they come in ascending order, rather than as they first occur.
    pub sorted: bool,
}

attributes!(Unique { axis, sorted });

/// A number that orders as `x` does. The two zeros are one value, and so are all NaNs.
fn ordered(x: f64) -> i64 {
    let bits = if x.is_nan() { f64::NAN.abs() } else { x + 0.0 }.to_bits() as i64;
    if bits < 0 { bits ^ i64::MAX } else { bits }
}

impl Unique {
    /// The different slices along `axis`.
    pub fn new(axis: usize, sorted: bool) -> Self {
        Self { axis, sorted }
    }

    /// The results for `x`.
    pub fn find(&self, x: &Tensor) -> Tensors {
        let [outer, length, inner] = split_at_axis(x.shape(), self.axis);
        let keys: Vec<_> = match x.dtype() {
            dtype if dtype.is_float() => x.to_f64().into_iter().map(ordered).collect(),
            DType::U64 => x.to_i64().into_iter().map(|bits| bits ^ i64::MIN).collect(),
            _ => x.to_i64(),
        };
        let run = |row: usize, index: usize| (row * length + index) * inner..(row * length + index + 1) * inner;
        let compare = |&a: &usize, &b: &usize| {
            let mut orders = (0..outer).map(|row| keys[run(row, a)].cmp(&keys[run(row, b)]));
            orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
        };
        let mut order: Vec<_> = (0..length).collect();
        order.sort_by(compare);
        let mut groups: Vec<_> = order.chunk_by(|a, b| compare(a, b).is_eq()).collect();
        if !self.sorted {
            groups.sort_unstable_by_key(|group| group[0]);
        }

        let mut inverse = vec![0; length];
        for (number, group) in groups.iter().enumerate() {
            group.iter().for_each(|&index| inverse[index] = number as i64);
        }
        let mut shape = x.shape().to_vec();
        shape[self.axis] = groups.len();
        let mut offsets = Vec::new();
        for row in 0..outer {
            offsets.extend(groups.iter().flat_map(|group| run(row, group[0])));
        }
        vec![
            x.take(&shape, &offsets),
            Tensor::vector(groups.iter().map(|group| group[0] as i64).collect()),
            Tensor::vector(inverse),
            Tensor::vector(groups.iter().map(|group| group.len() as i64).collect()),
        ]
    }
}

impl Operator for Unique {
    fn name(&self) -> &'static str {
        "unique"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [x] = signature.exactly()?;
        x.check_movable()?;
        let inverse = TensorType::new(DType::I64, [x.dim(self.axis)?]);
        let mut slices = x.clone();
        slices.shape[self.axis] = Dim::UNKNOWN;
        let for_each = TensorType::new(DType::I64, [Dim::UNKNOWN]);
        Ok(vec![slices, for_each.clone(), inverse, for_each])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        Ok(self.find(call.operand(0)?))
    }
}
