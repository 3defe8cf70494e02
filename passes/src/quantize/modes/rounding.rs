//! The grids that a matrix is rounded to, and rounding to the nearest point of one for each row.

use ndarray::{Array2, ArrayView2};
use qcc_ir::ops::BlockMatMul;
use qcc_ir::settings::GroupLimit;
use qcc_ir::{Granularity, Grid, OpError, Storage, Tensor, ensure};
use rayon::prelude::*;

use super::blocks;

/// How many weights of fewer than 8 bits share a scale.
pub(super) const BLOCK: usize = BlockMatMul::BLOCK;

pub(super) const LARGEST_HALF: f32 = 65504.0;

/// The shares of a row's peak at which its range may end. With few steps, clipping a little often pays.
const CLIPS: [f32; 4] = [1.0, 0.93, 0.86, 0.79];

/// Which grid a matrix is rounded to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Format {
    pub bits: u8,
    /// Whether each [`BLOCK`] of a row has its own scale, rather than each row.
    pub in_blocks: bool,
    /// Whether each block has its own zero point too.
    pub has_zero_points: bool,
    /// It applies only to rows with one scale.
    pub limit: Option<GroupLimit>,
}

/// The rows of a matrix, rounded.
pub(super) struct Rounded {
    pub format: Format,
    /// The length of a row.
    pub depth: usize,
    pub codes: Vec<i8>,
    /// For each row, the scale of each block.
    pub scales: Vec<f32>,
    /// One for each scale.
    pub zero_points: Vec<i32>,
}

impl Format {
    /// A symmetric grid for each row.
    pub fn per_row(bits: u8, limit: Option<GroupLimit>) -> Self {
        Self { bits, in_blocks: false, has_zero_points: false, limit }
    }

    /// A symmetric grid for each row at 8 bits, and a grid for each block below that.
    pub fn for_width(bits: u8, is_symmetric: bool) -> Self {
        Self { bits, in_blocks: bits < 8, has_zero_points: bits < 8 && !is_symmetric, limit: None }
    }

    pub fn storage(self) -> Result<Storage, OpError> {
        ensure!((2..=8).contains(&self.bits), "outside the static mode, weights have 2 to 8 bits, not {}", self.bits);
        Storage::new(self.bits, true, !self.in_blocks)
    }

    /// Rounds `weights`, with each row first multiplied by `factors`, if there are any. Blocks take none.
    pub fn round(self, weights: ArrayView2<'_, f32>, factors: Option<&[f32]>) -> Result<Rounded, OpError> {
        if self.in_blocks {
            return Ok(blocks::round(self, weights, &[])?.0);
        }
        let storage = self.storage()?;
        let (rows, depth) = weights.dim();
        let mut codes = vec![0; rows * depth];
        let mut scales = vec![0.0; rows];
        codes.par_chunks_mut(depth).zip(&mut scales).enumerate().try_for_each(|(index, (codes, scale))| {
            let mut row = weights.row(index).to_vec();
            row.iter_mut().zip(factors.unwrap_or_default()).for_each(|(weight, factor)| *weight *= factor);
            ensure!(row.iter().all(|weight| weight.is_finite()), "its weights hold NaN or infinity");
            *scale = self.round_run(&row, storage, codes);
            Ok::<_, OpError>(())
        })?;
        Ok(Rounded { format: self, depth, codes, scales, zero_points: vec![0; rows] })
    }

    /// Writes the codes of weights that share a scale, and returns it.
    fn round_run(self, weights: &[f32], storage: Storage, codes: &mut [i8]) -> f32 {
        let (low, high) = (storage.min() as f32, storage.max() as f32);
        let code = |weight: f32, scale: f32| nearest((weight / scale).clamp(low, high));
        let mut scale = weights.iter().fold(1e-18, |scale: f32, &weight| scale.max(weight / high).max(weight / low));
        if self.bits < 8 {
            let error = |scale: f32| weights.iter().map(|&w| (w - code(w, scale) * scale).powi(2)).sum::<f32>();
            let candidates = CLIPS.map(|clip| (error(scale * clip), scale * clip));
            scale = candidates.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)).map_or(scale, |best| best.1);
        }
        if let Some(limit) = self.limit {
            // Each weight of a group may round up by half a step.
            let room = limit.limit as f32 - (limit.size - 1) as f32 / 2.0 - 0.01;
            scale = scale.max(largest_group_sum(weights, limit) / room);
        }
        codes.iter_mut().zip(weights).for_each(|(out, &weight)| *out = code(weight, scale) as i8);
        scale
    }
}

/// `round_ties_even` for small numbers, without the library call that it is on baseline x86-64.
pub(super) fn nearest(x: f32) -> f32 {
    const SHIFT: f32 = 12_582_912.0;
    x + SHIFT - SHIFT
}

/// The greatest sum of a group's positive weights, or of the sizes of its negative ones.
fn largest_group_sum(weights: &[f32], limit: GroupLimit) -> f32 {
    let mut sums = vec![[0.0f32; 2]; weights.len()];
    for (index, weight) in weights.iter().enumerate() {
        let sums = &mut sums[limit.group_of(index)];
        *sums = [sums[0] + weight.max(0.0), sums[1] - weight.min(0.0)];
    }
    sums.into_iter().flatten().fold(0.0, f32::max)
}

impl Rounded {
    /// The quantized matrix.
    pub fn into_tensor(self) -> Result<Tensor, OpError> {
        let granularity =
            if self.format.in_blocks { Granularity::Block { axis: 1, size: BLOCK } } else { Granularity::Axis(0) };
        let grid = Grid::new(self.format.storage()?, granularity, self.scales, self.zero_points)?;
        Tensor::from_vec(&[self.codes.len() / self.depth, self.depth], self.codes).with_elem(grid)
    }

    /// The weights that the codes stand for.
    pub fn values(&self) -> Array2<f32> {
        let span = if self.format.in_blocks { BLOCK } else { self.depth };
        Array2::from_shape_fn((self.codes.len() / self.depth, self.depth), |(row, at)| {
            let grid = row * self.depth.div_ceil(span) + at / span;
            (i32::from(self.codes[row * self.depth + at]) - self.zero_points[grid]) as f32 * self.scales[grid]
        })
    }
}
