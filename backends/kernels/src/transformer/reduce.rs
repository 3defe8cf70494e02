//! Reductions of one row, with enough partial results that they never wait on one another.

use crate::simd::{Floats, Simd};

/// Folds `step` over each lane, then `merge` over the parts. Merging `start` must change nothing.
#[inline(always)]
fn fold<S: Simd>(
    simd: S,
    row: &[f32],
    start: f32,
    step: impl Fn(S::F, S::F) -> S::F,
    merge: impl Fn(S::F, S::F) -> S::F,
) -> S::F {
    let mut parts = [simd.splat(start); 4];
    let mut blocks = row.chunks_exact(parts.len() * S::LANES);
    for block in &mut blocks {
        for (index, part) in parts.iter_mut().enumerate() {
            *part = step(*part, simd.load(&block[index * S::LANES..]));
        }
    }
    let mut lanes = merge(merge(parts[0], parts[1]), merge(parts[2], parts[3]));
    for values in blocks.remainder().chunks(S::LANES) {
        lanes = simd.select(simd.first_lanes(values.len()), step(lanes, simd.load_part(values)), lanes);
    }
    lanes
}

#[inline(always)]
pub(super) fn sum<S: Simd>(simd: S, row: &[f32]) -> f32 {
    fold(
        simd,
        row,
        0.0,
        #[inline(always)]
        |sum, x| sum + x,
        #[inline(always)]
        |a, b| a + b,
    )
    .fold(|a, b| a + b)
}

#[inline(always)]
pub(super) fn squared_distance<S: Simd>(simd: S, row: &[f32], centre: f32) -> f32 {
    let centre = simd.splat(centre);
    fold(
        simd,
        row,
        0.0,
        #[inline(always)]
        |sum, x| (x - centre).mul_add(x - centre, sum),
        #[inline(always)]
        |a, b| a + b,
    )
    .fold(|a, b| a + b)
}

/// The greatest of `floor` and the row, leaving out NaN.
#[inline(always)]
pub(super) fn greatest<S: Simd>(simd: S, row: &[f32], floor: f32) -> f32 {
    fold(
        simd,
        row,
        floor,
        #[inline(always)]
        |best, x| x.max(best),
        #[inline(always)]
        |a, b| a.max(b),
    )
    .fold(|a, b| if a > b { a } else { b })
}
