//! Operators that pick by value: `WHERE`, `UNIQUE`, and the suppression of boxes.

use qcc_ir::diagnostic::Result;
use qcc_ir::ops::{Binary, Concat, Gather, NonMaxSuppression, NonZero, Reshape, ShapeOf, Unique};
use qcc_ir::{DType, Tensor, Value};

use super::site::{Site, invalid, size};

pub(super) fn places(site: &mut Site<'_, '_>) -> Result<()> {
    let condition = site.input(0)?;
    let columns = site.add(NonZero, &[condition])?;
    let rows = site.transposed(columns, &[1, 0])?;
    site.finish(rows)
}

pub(super) fn unique(site: &mut Site<'_, '_>) -> Result<()> {
    let x = site.input(0)?;
    let found = site.add(Unique::new(0, false), &[x])?.node();
    site.define_all(&[found.result(0), found.result(2)])
}

impl Site<'_, '_> {
    /// Makes these values the operator's results.
    pub(super) fn define_all(&mut self, values: &[Value]) -> Result<()> {
        if self.output_count() != values.len() {
            return Err(invalid(format!("it should have {} results, but has {}", values.len(), self.output_count())));
        }
        values.iter().enumerate().try_for_each(|(position, &value)| self.define(position, value))
    }

    pub(super) fn real_input(&mut self, position: usize) -> Result<Value> {
        let value = self.input(position)?;
        self.real(value)
    }

    /// The slice of `x` at `index` along `axis`, without that axis.
    pub(super) fn pick(&mut self, x: Value, axis: usize, index: i64) -> Result<Value> {
        let index = self.constant(Tensor::scalar(index));
        self.add(Gather::new(axis), &[x, index])
    }

    /// The length of the first axis of `x`, as a scalar.
    pub(super) fn row_count(&mut self, x: Value) -> Result<Value> {
        let shape = self.add(ShapeOf, &[x])?;
        self.pick(shape, 0, 0)
    }

    /// `x` with rows of zeros added, up to `count`. Its other sizes are fixed.
    pub(super) fn filled_up(&mut self, x: Value, count: usize) -> Result<Value> {
        let ty = self.ty(x);
        let mut shape = vec![count];
        for axis in 1..ty.rank() {
            shape.push(self.size_of(x, axis)?);
        }
        let zeros = self.constant(Tensor::zeros(ty.elem, &shape)?);
        let joined = self.add(Concat::new(0), &[x, zeros])?;
        let rows = self.sliced(joined, 0, 0, count)?;
        self.add(Reshape::to(&shape), &[rows])
    }

    /// The float just below `bound`, which is not negative, so that "above" it means "at least `bound`".
    pub(super) fn just_below(&mut self, bound: Value) -> Result<Value> {
        let factor = self.constant(Tensor::scalar(1.0f32.next_down()));
        let least = self.constant(Tensor::scalar(f32::MIN_POSITIVE));
        let lowered = self.add(Binary::MUL, &[bound, factor])?;
        self.add(Binary::SUB, &[lowered, least])
    }
}

/// Version 5 takes a sigma, and gives the scores too. Both fill their lists up with zeros.
pub(super) fn suppress(site: &mut Site<'_, '_>, is_version_5: bool) -> Result<()> {
    let (boxes, scores) = (site.real_input(0)?, site.real_input(1)?);
    let most = site.int(2, "the most boxes")?;
    let count = site.ty(boxes).dim(0)?.clone();
    let boxes = site.reshaped(boxes, &[1.into(), count.clone(), 4.into()])?;
    let scores = site.reshaped(scores, &[1.into(), 1.into(), count])?;
    let overlap = site.real_input(3)?;
    let mut operands = vec![boxes, scores, site.input(2)?, site.just_below(overlap)?, site.real_input(4)?];
    if is_version_5 {
        operands.push(site.real_input(5)?);
    }

    let picks = site.add(NonMaxSuppression::new(false), &operands)?.node();
    let indices = site.pick(picks.value(), 1, 2)?;
    let indices = site.convert(indices, DType::I32.into())?;
    let mut results = vec![site.filled_up(indices, size(most)?)?];
    if is_version_5 {
        results.push(site.filled_up(picks.result(1), size(most)?)?);
    }
    results.push(site.row_count(indices)?);
    site.define_all(&results)
}
