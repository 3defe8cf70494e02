//! A product with so few columns, as in a head that gives a score for each pixel, that vectors run along the depth.

use super::Store;
use super::product::PANEL;
use crate::simd::{Floats, MAX_LANES, Simd};

pub(super) const MOST_COLUMNS: usize = 3;
/// The weights are rearranged in each run, on the stack.
pub(super) const DEPTHS: std::ops::RangeInclusive<usize> = 32..=512;
/// The rows whose chains of additions overlap, and those that are stored together.
const TILE: usize = 4;
const BLOCK: usize = 32;

/// Writes the products of `rows` of `left`, which are `depth` long and adjoin, with the one panel `right`.
#[inline(always)]
pub(super) fn multiply<S: Simd>(
    simd: S,
    [left, right]: [&[f32]; 2],
    [depth, columns]: [usize; 2],
    store: Store<'_>,
    out: &mut [f32],
) {
    let mut weights = [[0.0; *DEPTHS.end()]; MOST_COLUMNS];
    for (at, row) in right.chunks_exact(PANEL).take(depth).enumerate() {
        weights.iter_mut().zip(&row[..columns]).for_each(|(column, &weight)| column[at] = weight);
    }
    let targets: [usize; BLOCK] = std::array::from_fn(|row| row * columns);
    let mut sums = [0.0; BLOCK * MAX_LANES];
    for (index, (left, out)) in left.chunks(BLOCK * depth).zip(out.chunks_mut(BLOCK * columns)).enumerate() {
        let rows = out.len() / columns;
        for (column, weights) in weights[..columns].iter().enumerate() {
            let bias = store.finish.bias.map_or(0.0, |bias| bias[column]);
            for top in (0..rows).step_by(TILE) {
                // Spare rows repeat the last.
                let tile: [_; TILE] = std::array::from_fn(|row| &left[(top + row).min(rows - 1) * depth..][..depth]);
                let mut products = [simd.splat(0.0); TILE];
                for (vector, weights) in weights[..depth].chunks_exact(S::LANES).enumerate() {
                    for (product, row) in products.iter_mut().zip(tile) {
                        *product = simd.load(&row[vector * S::LANES..]).mul_add(simd.load(weights), *product);
                    }
                }
                for (row, product) in products.into_iter().enumerate() {
                    sums[(top + row) * S::LANES + column] = bias + product.fold(|a, b| a + b);
                }
            }
        }
        // SAFETY: `out` has these rows.
        unsafe {
            store.skip(index * BLOCK * columns, 0).write(simd, &sums, columns, &targets[..rows], out.as_mut_ptr())
        };
    }
}
