//! The last step of an integer operator: scale the sum, add the zero point, clamp.

use super::{Clamp, Multiplier, Rounding};
use crate::{ElemType, Grid, OpError, Tensor};

/// Where a result lands on its grid: the zero point, and the stored bounds with any fused clamp applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Bounds {
    /// The result's zero point.
    pub zero_point: i32,
    /// The lowest stored value.
    pub low: i32,
    /// The highest stored value.
    pub high: i32,
}

impl Bounds {
    /// The bounds of a per-tensor `grid` under `clamp`.
    pub fn new(grid: &Grid, clamp: Clamp) -> Self {
        let high = grid.quantize(clamp.max);
        Self { zero_point: grid.zero_point(), low: grid.quantize(clamp.min).min(high), high }
    }

    /// The stored value that lies `steps` from the zero point.
    #[inline]
    pub fn place(self, steps: i32) -> i32 {
        steps.saturating_add(self.zero_point).clamp(self.low, self.high)
    }
}

/// Turns exact integer sums into a result, with one multiplier for all channels or one for each.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Store {
    /// One multiplier, or one for each channel of the last axis.
    pub multipliers: Vec<Multiplier>,
    /// For a quantized result, `bounds.place(multiplier.apply(sum))`. `None` for an `f32` one: `clamp(f32(sum) * m)`.
    pub bounds: Option<Bounds>,
    /// The fused clamp, which `bounds` already includes.
    pub clamp: Clamp,
    result: ElemType,
}

impl Store {
    /// The store for means of `count` values whose real value is `units[channel]` for each step.
    pub fn new(
        units: &[f64],
        count: usize,
        result: &ElemType,
        clamp: Clamp,
        rounding: Rounding,
    ) -> Result<Self, OpError> {
        let grid = if result.is_quantized() { Some(result.per_tensor_grid()?) } else { None };
        let (scale, rounding) = grid.map_or((1.0, Rounding::Float), |grid| (grid.scale().into(), rounding));
        let multipliers = units.iter().map(|unit| Multiplier::averaging(unit / scale, count, rounding));
        let bounds = grid.map(|grid| Bounds::new(grid, clamp));
        Ok(Self { multipliers: multipliers.collect::<Result<_, _>>()?, bounds, clamp, result: result.clone() })
    }

    /// The store for sums of products of per-tensor `data` and per-tensor or per-channel `weights`.
    pub fn for_products(
        data: &Grid,
        weights: &Grid,
        result: &ElemType,
        clamp: Clamp,
        rounding: Rounding,
    ) -> Result<Self, OpError> {
        let units: Vec<_> = weights.scales().iter().map(|&scale| f64::from(data.scale()) * f64::from(scale)).collect();
        Self::new(&units, 1, result, clamp, rounding)
    }

    /// The store for sums of `count` values on the per-tensor grid `data`. With 1, it is a requantization.
    pub fn for_mean(data: &Grid, count: usize, result: &ElemType, rounding: Rounding) -> Result<Self, OpError> {
        Self::new(&[data.scale().into()], count, result, Clamp::NONE, rounding)
    }

    /// The multiplier of one channel.
    #[inline]
    pub fn multiplier(&self, channel: usize) -> Multiplier {
        self.multipliers[channel % self.multipliers.len()]
    }

    /// The result for one sum: a stored integer, or a real value if the result is `f32`.
    #[inline]
    pub fn apply(&self, sum: i64, channel: usize) -> f64 {
        let multiplier = self.multiplier(channel);
        match self.bounds {
            Some(bounds) => bounds.place(multiplier.apply(sum)).into(),
            None => self.clamp.apply(sum as f32 * multiplier.as_f32().unwrap_or(f32::NAN)).into(),
        }
    }

    /// The result tensor for row-major whole-number `sums` whose last axis is the channel.
    pub fn finish(&self, shape: &[usize], sums: &[f64]) -> Result<Tensor, OpError> {
        let results: Vec<_> = sums.iter().enumerate().map(|(index, &sum)| self.apply(sum as i64, index)).collect();
        Tensor::from_f64(self.result.dtype(), shape, &results)?.with_elem(self.result.clone())
    }
}
