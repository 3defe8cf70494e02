//! How the channels of a layer's input vary together, and what that says about the order and the shares of rounding.

use std::ops::Range;

use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView2, Axis, s};
use qcc_ir::Tensor;

/// The most channels whose products are kept together, which bounds the memory. It is a whole number of blocks.
const SPAN: usize = 4096;

/// Rows wait until there are this many, so that each pass over the products is worth its memory traffic.
const PENDING_ROWS: usize = 256;

/// Only the lower triangle is summed, in strips of this many channels.
const STRIP: usize = 192;

/// How many channels are factored, or rounded, between two matrix products.
pub(super) const BATCH: usize = 32;

/// A row counts for at most this many usual ones. A language model's first token would otherwise drown all the others.
const LOUDEST_ROW: f32 = 4.0;

/// Each channel's energy is raised by this share, so that no correlation is trusted fully: other data will differ.
const DAMPING: f32 = 0.1;

/// And by this times the channels for each row, since few rows show correlations that are not there.
const DAMPING_FOR_FEW_ROWS: f32 = 0.25;

/// Each channel is also given this share of the median one's energy, so that one that was quiet still matters.
const FLOOR: f32 = 0.1;

/// Sums of products of channels.
pub(super) struct Covariance {
    depth: usize,
    /// A lower triangle for each span.
    products: Vec<Array2<f32>>,
    pending: Vec<f32>,
    rows: usize,
}

/// One span's covariance as `Lᵀ·D·L`, with `L` unit lower triangular and the channels in the order of rounding.
///
/// The noise in a result is then `Σₖ D[k]·(Σⱼ L[k][j]·error[j])²`, so each weight can be rounded to cancel its own term.
pub(super) struct Factor {
    pub channels: Vec<usize>,
    /// `L`, without its diagonal.
    pub shares: Array2<f32>,
    /// `D`.
    pub pivots: Vec<f32>,
}

/// At most `most` of the tensor's rows, evenly spread, with the loudest turned down and the useless left out.
pub(super) fn usable_rows(tensor: &Tensor, most: usize) -> Vec<f32> {
    let depth = tensor.shape().last().copied().unwrap_or(1).max(1);
    let values = tensor.to_f32();
    let energy = |row: &[f32]| row.iter().map(|x| x * x).sum::<f32>();
    let step = (values.len() / depth).div_ceil(most).max(1);
    let rows = values.chunks_exact(depth).step_by(step).map(|row| (row, energy(row)));
    let rows: Vec<_> = rows.filter(|(_, energy)| energy.is_normal()).collect();
    let loudest = LOUDEST_ROW * median(rows.iter().map(|(_, energy)| *energy).collect());
    let mut kept = Vec::with_capacity(rows.len() * depth);
    for (row, energy) in rows {
        let factor = (loudest / energy).min(1.0).sqrt();
        kept.extend(row.iter().map(|x| x * factor));
    }
    kept
}

fn median(mut values: Vec<f32>) -> f32 {
    values.sort_by(f32::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(0.0)
}

fn pieces(len: usize, size: usize) -> impl DoubleEndedIterator<Item = Range<usize>> {
    (0..len).step_by(size).map(move |start| start..len.min(start + size))
}

impl Covariance {
    pub fn new(depth: usize) -> Self {
        let products = pieces(depth, SPAN).map(|span| Array2::zeros((span.len(), span.len()))).collect();
        Self { depth, products, pending: Vec::new(), rows: 0 }
    }

    /// How many floats it takes for rows of `depth`.
    pub fn size(depth: usize) -> usize {
        depth * depth.min(SPAN)
    }

    pub fn add(&mut self, rows: &[f32]) {
        self.pending.extend_from_slice(rows);
        if self.pending.len() >= PENDING_ROWS * self.depth {
            self.flush();
        }
    }

    fn flush(&mut self) {
        let pending = std::mem::take(&mut self.pending);
        let rows = ArrayView2::from_shape((pending.len() / self.depth, self.depth), &pending).expect("whole rows");
        for (products, rows) in self.products.iter_mut().zip(rows.axis_chunks_iter(Axis(1), SPAN)) {
            for strip in pieces(rows.ncols(), STRIP) {
                let mut sums = products.slice_mut(s![strip.clone(), ..strip.end]);
                let earlier = rows.slice(s![.., ..strip.end]);
                general_mat_mul(1.0, &rows.slice(s![.., strip]).t(), &earlier, 1.0, &mut sums);
            }
        }
        self.rows += rows.nrows();
    }

    /// The factor of each span, or none if the samples showed nothing of use.
    pub fn factors(mut self) -> Vec<Factor> {
        self.flush();
        let energies: Vec<_> = self.products.iter().flat_map(|products| products.diag().to_vec()).collect();
        let usual = median(energies.iter().copied().filter(|&energy| energy > 0.0).collect());
        if !usual.is_normal() || !energies.iter().all(|energy| (energy / usual).is_finite()) {
            return Vec::new();
        }
        let factor = |(index, products): (usize, Array2<f32>)| {
            let damping = DAMPING + DAMPING_FOR_FEW_ROWS * products.nrows() as f32 / self.rows as f32;
            // The channels that matter most go first, while the most others are left to make up for them.
            let mut order: Vec<_> = (0..products.nrows()).collect();
            order.sort_by(|&a, &b| products[(b, b)].total_cmp(&products[(a, a)]));
            let mut matrix = Array2::zeros(products.dim());
            for (k, &a) in order.iter().enumerate() {
                for (j, &b) in order[..k].iter().enumerate() {
                    matrix[(k, j)] = products[(a.max(b), a.min(b))] / usual;
                }
                matrix[(k, k)] = products[(a, a)] / usual * (1.0 + damping) + FLOOR;
            }
            let pivots = decompose(&mut matrix);
            Factor { channels: order.iter().map(|channel| index * SPAN + channel).collect(), shares: matrix, pivots }
        };
        self.products.into_iter().enumerate().map(factor).collect()
    }
}

/// Turns the lower triangle of a covariance into [`Factor::shares`], from the last row up, and returns the pivots.
fn decompose(matrix: &mut Array2<f32>) -> Vec<f32> {
    let len = matrix.nrows();
    let mut pivots = vec![0.0; len];
    for Range { start, end } in pieces(len, BATCH).rev() {
        let (mut open, done) = matrix.view_mut().split_at(Axis(0), end);
        let weighted = Array2::from_shape_fn((end - start, len - end), |(k, i)| done[(i, start + k)] * pivots[end + i]);
        general_mat_mul(-1.0, &weighted, &done.slice(s![.., ..end]), 1.0, &mut open.slice_mut(s![start.., ..end]));

        let values = matrix.as_slice_mut().expect("the matrix is row-major");
        for k in (start..end).rev() {
            let (earlier, own) = values[start * len..(k + 1) * len].split_at_mut((k - start) * len);
            // Damping keeps a pivot above this, but for rounding.
            let pivot = own[k].max(FLOOR / 100.0);
            pivots[k] = pivot;
            own[k..].fill(0.0);
            for (row, j) in earlier.chunks_exact_mut(len).zip(start..) {
                let share = own[j] / pivot;
                row[..=j].iter_mut().zip(&own[..=j]).for_each(|(x, own)| *x -= share * own);
            }
            own[..k].iter_mut().for_each(|x| *x /= pivot);
        }
    }
    pivots
}

impl Factor {
    /// The energy of the results of `weights`, which are `[columns, depth]`, from this span.
    pub fn energy(&self, weights: ArrayView2<'_, f32>) -> f64 {
        let ordered = weights.select(Axis(1), &self.channels);
        let terms = ordered.dot(&self.shares.t()) + &ordered;
        terms.indexed_iter().map(|((_, k), &term)| f64::from(self.pivots[k]) * f64::from(term).powi(2)).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_factors_multiply_back_to_the_covariance() {
        let mut rng = fastrand::Rng::with_seed(1);
        let rows = Array2::from_shape_simple_fn((300, 2 * BATCH + 7), || rng.f32() - 0.3);
        let exact = rows.t().dot(&rows);
        let mut lower = exact.clone();
        let pivots = decompose(&mut lower);
        lower.diag_mut().fill(1.0);
        let found = lower.t().dot(&(&lower * &ndarray::Array1::from(pivots).insert_axis(Axis(1))));
        assert!((found - exact).iter().all(|difference| difference.abs() < 1e-3));
    }
}
