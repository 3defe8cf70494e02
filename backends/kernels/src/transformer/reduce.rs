//! Reductions of one row, with enough partial results that they vectorize and never wait on one another.

use crate::simd::LANES;

const PARTS: usize = 4 * LANES;

/// Folds `step` over each lane, then `merge` over the lanes. Merging `start` must change nothing.
#[inline(always)]
fn fold(row: &[f32], start: f32, step: impl Fn(f32, f32) -> f32, merge: impl Fn(f32, f32) -> f32) -> f32 {
    let (blocks, rest) = row.as_chunks::<PARTS>();
    let mut parts = [start; PARTS];
    for block in blocks {
        for lane in 0..PARTS {
            parts[lane] = step(parts[lane], block[lane]);
        }
    }
    let mut lanes = [start; LANES];
    for lane in 0..LANES {
        let part = |vector: usize| parts[vector * LANES + lane];
        lanes[lane] = merge(merge(part(0), part(1)), merge(part(2), part(3)));
    }
    let (vectors, tail) = rest.as_chunks::<LANES>();
    for vector in vectors {
        for lane in 0..LANES {
            lanes[lane] = step(lanes[lane], vector[lane]);
        }
    }
    // Otherwise the compiler shapes the loops above after the scalar tree below, in vectors of two.
    let [a, b, c, d, e, f, g, h] = std::hint::black_box(lanes);
    let mut result = merge(merge(merge(a, e), merge(b, f)), merge(merge(c, g), merge(d, h)));
    for &value in tail {
        result = step(result, value);
    }
    result
}

#[inline(always)]
pub(super) fn sum(row: &[f32]) -> f32 {
    fold(row, 0.0, |sum, x| sum + x, |a, b| a + b)
}

#[inline(always)]
pub(super) fn squared_distance(row: &[f32], centre: f32) -> f32 {
    fold(row, 0.0, |sum, x| sum + (x - centre) * (x - centre), |a, b| a + b)
}

/// The greatest of `floor` and the row, leaving out NaN.
#[inline(always)]
pub(super) fn greatest(row: &[f32], floor: f32) -> f32 {
    let greater = |best: f32, x: f32| if x > best { x } else { best };
    fold(row, floor, greater, greater)
}

/// The least of `ceiling` and the row, leaving out NaN.
#[inline(always)]
pub(super) fn least(row: &[f32], ceiling: f32) -> f32 {
    let lesser = |best: f32, x: f32| if x < best { x } else { best };
    fold(row, ceiling, lesser, lesser)
}
