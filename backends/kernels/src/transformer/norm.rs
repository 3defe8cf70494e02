//! Layer norm and RMS norm along the last axis, in float.

use super::reduce::{squared_distance, sum};
use crate::Isa;
use crate::pool::Pool;
use crate::simd::{Floats, Simd, dispatch, map_lanes};

/// `(x - mean) / sqrt(variance + epsilon) * scale + shift` for each row.
#[derive(Clone, Copy, Debug)]
pub struct Norm<'a> {
    /// One for each element of a row.
    pub scale: &'a [f32],
    /// One for each element of a row.
    pub shift: &'a [f32],
    /// What is added to the variance.
    pub epsilon: f32,
    /// Whether the mean is taken as zero.
    pub rms: bool,
}

impl Norm<'_> {
    /// `input` and `out` have the same size.
    pub fn run(&self, isa: Isa, input: &[f32], out: &mut [f32], pool: &mut Pool) {
        let len = self.scale.len();
        pool.rows(out, len, input.len() / 4, |first, band, _| dispatch!(isa, rows(self, &input[first * len..], band)));
    }

    #[inline(always)]
    pub(super) fn row<S: Simd>(&self, simd: S, row: &[f32], out: &mut [f32]) {
        let len = row.len() as f32;
        let mean = if self.rms { 0.0 } else { sum(simd, row) / len };
        let factor = 1.0 / (squared_distance(simd, row, mean) / len + self.epsilon).sqrt();
        let (Self { scale, shift, .. }, mean, factor) = (self, simd.splat(mean), simd.splat(factor));
        map_lanes!(simd: S, out, |row, scale, shift| ((row - mean) * factor).mul_add(scale, shift));
    }
}

#[inline(always)]
fn rows<S: Simd>(simd: S, norm: &Norm<'_>, input: &[f32], out: &mut [f32]) {
    for (row, out) in input.chunks_exact(norm.scale.len()).zip(out.chunks_exact_mut(norm.scale.len())) {
        norm.row(simd, row, out);
    }
}
