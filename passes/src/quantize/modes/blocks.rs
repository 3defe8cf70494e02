//! Rounding weights of a few bits: a searched grid for each block and, given a covariance, errors that cancel.

use std::array::from_fn;

use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView2, Axis, s};
use qcc_ir::{OpError, Storage, ensure};
use rayon::prelude::*;

use super::covariance::{BATCH, Factor};
use super::rounding::{BLOCK, Format, LARGEST_HALF, Rounded, nearest};

/// How many columns are searched side by side.
const LANES: usize = 8;
type Lanes = [f32; LANES];

/// How many columns one thread rounds at a time: enough for fast matrix products, and few enough for the cache.
const CHUNK: usize = 96;

/// How many widths of a block's range are tried.
const WIDTHS: usize = 8;

/// The widest, as a share of the block's own. A little slack can put the weights nearer to the levels.
const WIDEST: f32 = 1.06;

/// Scales are kept to the precision of 16-bit floats, which halves their size, if the largest weight lies in this range.
const PEAKS_FOR_HALVES: std::ops::Range<f32> = 1.0 / 256.0..LARGEST_HALF;

/// What the grids of one matrix have in common.
#[derive(Clone, Copy)]
struct Levels {
    low: f32,
    high: f32,
    has_zero_points: bool,
    has_half_scales: bool,
}

/// Some columns, with one row for each channel. Their count is padded to whole lanes.
struct Chunk {
    codes: Array2<f32>,
    /// One row for each block.
    scales: Array2<f32>,
    zero_points: Array2<f32>,
}

/// Rounds `weights`, which are `[columns, depth]`. Also returns the noise, in the units of the `factors`, if there are any.
pub(super) fn round(
    format: Format,
    weights: ArrayView2<'_, f32>,
    factors: &[Factor],
) -> Result<(Rounded, f64), OpError> {
    let storage = format.storage()?;
    let peak = f32::from_bits(weights.fold(0, |peak, weight| weight.abs().to_bits().max(peak)));
    ensure!(peak.is_finite(), "its weights hold NaN or infinity");
    let levels = Levels::new(storage, format.has_zero_points, peak);
    let (columns, depth) = weights.dim();
    let blocks = depth.div_ceil(BLOCK);
    let mut importance = vec![1.0; depth];
    for factor in factors {
        factor.channels.iter().zip(&factor.pivots).for_each(|(&channel, &pivot)| importance[channel] = pivot);
    }

    let mut codes = vec![0; columns * depth];
    let mut scales = vec![0.0; columns * blocks];
    let mut zero_points = vec![0; columns * blocks];
    let outputs = (
        codes.par_chunks_mut(CHUNK * depth),
        scales.par_chunks_mut(CHUNK * blocks),
        zero_points.par_chunks_mut(CHUNK * blocks),
    );
    let noises = outputs.into_par_iter().enumerate().map(|(index, (codes, scales, zero_points))| {
        let count = codes.len() / depth;
        let mut exact = Array2::zeros((depth, count.next_multiple_of(LANES)));
        exact.slice_mut(s![.., ..count]).assign(&weights.slice(s![index * CHUNK..index * CHUNK + count, ..]).t());
        let mut chunk = Chunk::searched(levels, &exact, &importance);
        let noise = chunk.round(levels, &exact, factors);
        write_by_column(&chunk.codes, codes, |code| code as i8);
        write_by_column(&chunk.scales, scales, |scale| scale);
        write_by_column(&chunk.zero_points, zero_points, |point| point as i32);
        noise
    });
    // Summed in order, so that the threads do not change the total.
    let noises: Vec<f64> = noises.collect();
    Ok((Rounded { format, depth, codes, scales, zero_points }, noises.iter().sum()))
}

fn write_by_column<T>(matrix: &Array2<f32>, out: &mut [T], convert: impl Fn(f32) -> T) {
    for (column, out) in matrix.columns().into_iter().zip(out.chunks_mut(matrix.nrows())) {
        out.iter_mut().zip(column).for_each(|(out, &x)| *out = convert(x));
    }
}

fn row(matrix: &Array2<f32>, index: usize) -> &[f32] {
    matrix.row(index).to_slice().expect("the matrix is row-major")
}

fn row_mut(matrix: &mut Array2<f32>, index: usize) -> &mut [f32] {
    matrix.row_mut(index).into_slice().expect("the matrix is row-major")
}

/// `x` held between the bounds, in a form that vectorizes on any x86-64.
fn between(x: f32, low: f32, high: f32) -> f32 {
    let x = if x > low { x } else { low };
    if x < high { x } else { high }
}

/// The nearest positive number that a 16-bit float holds.
fn nearest_half(scale: f32) -> f32 {
    const LEAST: f32 = 1.0 / (1 << 24) as f32;
    const DROPPED_BITS: u32 = (1 << 13) - 1;
    let scale = between(scale, LEAST, LARGEST_HALF);
    if scale < 1024.0 * LEAST {
        return nearest(scale / LEAST) * LEAST;
    }
    f32::from_bits((scale.to_bits() + DROPPED_BITS / 2) & !DROPPED_BITS)
}

impl Levels {
    fn new(storage: Storage, has_zero_points: bool, peak: f32) -> Self {
        let has_half_scales = PEAKS_FOR_HALVES.contains(&peak);
        Self { low: storage.min() as f32, high: storage.max() as f32, has_zero_points, has_half_scales }
    }

    /// The scales and zero points that leave the least error in one block, with each channel's weighed by `importance`.
    fn search(self, block: &mut [Lanes], importance: &[f32]) -> [Lanes; 2] {
        let Self { low, high, .. } = self;
        let mut least = [0.0f32; LANES];
        let mut most = [0.0f32; LANES];
        for weights in &*block {
            least = from_fn(|lane| least[lane].min(weights[lane]));
            most = from_fn(|lane| most[lane].max(weights[lane]));
        }
        // In units of each column's peak, no sum can overflow.
        let unit: Lanes = from_fn(|lane| most[lane].max(-least[lane]).max(f32::MIN_POSITIVE));
        for weights in block.iter_mut().chain([&mut least, &mut most]) {
            *weights = from_fn(|lane| weights[lane] / unit[lane]);
        }
        let covering: Lanes = from_fn(|lane| match self.has_zero_points {
            true => (most[lane] - least[lane]).max(1.0) / (high - low),
            false => (most[lane] / high).max(least[lane] / low).max(-1.0 / low),
        });
        // The fewer the levels, the more it pays to clip.
        let narrowest = 1.0 - 0.9 / (high - low).powf(0.6);
        let shifts: &[f32] = if self.has_zero_points { &[-0.5, 0.5] } else { &[0.0] };

        let mut best_gain = [0.0; LANES];
        let mut best_scale = covering;
        let mut best_zero = [0.0; LANES];
        for step in 0..WIDTHS {
            let width = WIDEST + (narrowest - WIDEST) * step as f32 / (WIDTHS - 1) as f32;
            let factor: Lanes = covering.map(|scale| 1.0 / (scale * width));
            for shift in shifts {
                let centred = |lane: usize| (low + high - (least[lane] + most[lane]) * factor[lane]) / 2.0;
                let zero: Lanes = match self.has_zero_points {
                    true => from_fn(|lane| nearest(between(centred(lane) + shift, low, high))),
                    false => [0.0; LANES],
                };
                let [products, squares] = sums(block, importance, factor, [low, high].map(|end| zero.map(|z| end - z)));
                for lane in 0..LANES {
                    // For these codes this scale is the best, and it takes `gain` off the error of an empty block.
                    let scale = products[lane] / squares[lane];
                    let gain = products[lane] * scale;
                    if gain > best_gain[lane] {
                        (best_gain[lane], best_scale[lane], best_zero[lane]) = (gain, scale, zero[lane]);
                    }
                }
            }
        }
        let stored =
            |scale: f32| if self.has_half_scales { nearest_half(scale) } else { between(scale, 1e-18, f32::MAX) };
        [from_fn(|lane| stored(best_scale[lane] * unit[lane])), best_zero]
    }
}

/// The sums of `importance · steps · weight` and of `importance · steps²`.
#[inline(never)]
fn sums(block: &[Lanes], importance: &[f32], factor: Lanes, [low, high]: [Lanes; 2]) -> [Lanes; 2] {
    let mut products = [0.0; LANES];
    let mut squares = [0.0; LANES];
    for (weights, importance) in block.iter().zip(importance) {
        for lane in 0..LANES {
            let steps = nearest(between(weights[lane] * factor[lane], low[lane], high[lane]));
            products[lane] += importance * steps * weights[lane];
            squares[lane] += importance * steps * steps;
        }
    }
    [products, squares]
}

impl Chunk {
    /// The grids for `exact`, with no codes yet.
    fn searched(levels: Levels, exact: &Array2<f32>, importance: &[f32]) -> Self {
        let grids = Array2::zeros((exact.nrows().div_ceil(BLOCK), exact.ncols()));
        let mut chunk = Self { codes: Array2::zeros(exact.dim()), scales: grids.clone(), zero_points: grids };
        let mut block = Vec::new();
        for (index, importance) in importance.chunks(BLOCK).enumerate() {
            for lanes in 0..exact.ncols() / LANES {
                block.clear();
                block.extend((0..importance.len()).map(|at| row(exact, index * BLOCK + at).as_chunks().0[lanes]));
                let [scales, zero_points] = levels.search(&mut block, importance);
                row_mut(&mut chunk.scales, index).as_chunks_mut().0[lanes] = scales;
                row_mut(&mut chunk.zero_points, index).as_chunks_mut().0[lanes] = zero_points;
            }
        }
        chunk
    }

    /// Gives one channel the codes nearest to `targets`, and writes the weights that they stand for.
    fn round_channel(&mut self, levels: Levels, channel: usize, targets: &[f32], rounded: &mut [f32]) {
        let grids = row(&self.scales, channel / BLOCK).iter().zip(row(&self.zero_points, channel / BLOCK));
        let results = row_mut(&mut self.codes, channel).iter_mut().zip(rounded);
        for (((code, rounded), (scale, zero_point)), target) in results.zip(grids).zip(targets) {
            *code = nearest(between(target / scale + zero_point, levels.low, levels.high));
            *rounded = (*code - zero_point) * scale;
        }
    }

    /// Rounds channel by channel, each making up for the errors of those before it, and returns the noise that is left.
    fn round(&mut self, levels: Levels, exact: &Array2<f32>, factors: &[Factor]) -> f64 {
        let mut rounded = vec![0.0; exact.ncols()];
        if factors.is_empty() {
            (0..exact.nrows()).for_each(|at| self.round_channel(levels, at, row(exact, at), &mut rounded));
        }
        let mut noise = 0.0;
        for factor in factors {
            let mut errors = Array2::zeros((factor.channels.len(), exact.ncols()));
            for (start, channels) in (0..).step_by(BATCH).zip(factor.channels.chunks(BATCH)) {
                let shares = factor.shares.slice(s![start..start + channels.len(), ..]);
                let mut targets = Array2::zeros((channels.len(), exact.ncols()));
                general_mat_mul(1.0, &shares.slice(s![.., ..start]), &errors.slice(s![..start, ..]), 0.0, &mut targets);
                for ((k, &channel), targets) in (start..).zip(channels).zip(targets.axis_iter_mut(Axis(0))) {
                    let targets = targets.into_slice().expect("the matrix is row-major");
                    add_scaled(targets, 1.0, row(exact, channel));
                    (start..k).for_each(|j| add_scaled(targets, factor.shares[(k, j)], row(&errors, j)));
                    self.round_channel(levels, channel, targets, &mut rounded);
                    let own = row_mut(&mut errors, k);
                    own.copy_from_slice(row(exact, channel));
                    add_scaled(own, -1.0, &rounded);
                    let missed: f32 = targets.iter().zip(&rounded).map(|(a, b)| (a - b) * (a - b)).sum();
                    noise += f64::from(factor.pivots[k]) * f64::from(missed);
                }
            }
        }
        noise
    }
}

fn add_scaled(sums: &mut [f32], factor: f32, values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
}
