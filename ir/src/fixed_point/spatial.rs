//! Averages and interpolations of stored integers, whose ties go away from 0 rather than from the zero point.

use super::rounded_quotient;
use crate::ops::{AvgPool, Coordinates, Resize};
use crate::{OpError, Tensor};

/// Positions and weights have ten bits after the point.
const UNIT: i64 = 1 << 10;

pub(super) fn average(op: &AvgPool, x: &Tensor) -> Result<Vec<i64>, OpError> {
    let (geometry, zero_point) = (op.window.geometry(x.shape(), op.kernel)?, x.elem().per_tensor_grid()?.zero_point());
    let (values, channels) = (x.to_i64(), geometry.channels);
    let mut means = vec![0; geometry.pixel_count() * channels];
    for (pixel, row) in means.chunks_mut(channels.max(1)).enumerate() {
        for (_, source) in geometry.taps(pixel) {
            row.iter_mut().zip(&values[source * channels..]).for_each(|(sum, x)| *sum += x);
        }
        match geometry.taps(pixel).count() {
            0 => row.fill(zero_point.into()),
            count => row.iter_mut().for_each(|sum| *sum = rounded_quotient(*sum, count as i64)),
        }
    }
    Ok(means)
}

pub(super) fn has_bilinear_kernel(op: &Resize) -> bool {
    let is_known =
        matches!(op.coordinates, Coordinates::HalfPixel | Coordinates::Asymmetric | Coordinates::AlignCorners);
    is_known && !op.antialias && op.scale.is_none_or(|scale| scale.iter().all(|factor| factor.fract() == 0.0))
}

/// For each result pixel along one axis, the two pixels that it reads and their weights.
fn taps(coordinates: Coordinates, from: usize, to: usize) -> Vec<[(usize, i64); 2]> {
    let ends = i64::from(coordinates == Coordinates::AlignCorners && to > 1);
    let (from, to) = (from as i64, to as i64);
    let step = rounded_quotient(UNIT * (from - ends), (to - ends).max(1));
    let first = if coordinates == Coordinates::HalfPixel { step / 2 - UNIT / 2 } else { 0 };
    let pixel = |index: i64| {
        let at = first + index * step;
        let [before, after] = [at, at + UNIT - 1].map(|at| (at / UNIT).min(from - 1).max(0));
        [(before as usize, UNIT - (at - before * UNIT)), (after as usize, at - before * UNIT)]
    };
    (0..to).map(pixel).collect()
}

pub(super) fn bilinear(op: &Resize, x: &Tensor, shape: &[usize]) -> Vec<i64> {
    let (values, from, channels) = (x.to_i64(), x.shape(), shape[3]);
    let [rows, columns] = [1, 2].map(|axis| taps(op.coordinates, from[axis], shape[axis]));
    let mut stored = Vec::with_capacity(shape.iter().product());
    for image in values.chunks((from[1] * from[2] * channels).max(1)) {
        for (down, across) in rows.iter().flat_map(|down| columns.iter().map(move |across| (down, across))) {
            stored.extend((0..channels).map(|channel| {
                let value = |y: usize, x: usize| image[(y * from[2] + x) * channels + channel];
                let terms = down.iter().flat_map(|&(y, wy)| across.iter().map(move |&(x, wx)| value(y, x) * wy * wx));
                rounded_quotient(terms.sum(), UNIT * UNIT)
            }));
        }
    }
    stored
}
