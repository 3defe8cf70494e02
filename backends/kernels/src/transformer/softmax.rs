//! Softmax along the last axis, in float.

use super::reduce::greatest;
use crate::Isa;
use crate::pool::Pool;
use crate::simd::{Floats, Simd, dispatch, map_lanes, math};

/// Softmax of each row of a matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Softmax {
    /// The length of a row.
    pub len: usize,
    /// Whether to give the logarithm of the result.
    pub log: bool,
}

impl Softmax {
    /// `input` and `out` have the same size.
    pub fn run(self, isa: Isa, input: &[f32], out: &mut [f32], pool: &mut Pool) {
        pool.rows(out, self.len, input.len(), |first, band, _| {
            dispatch!(isa, rows(self, &input[first * self.len..], band));
        });
    }
}

#[inline(always)]
fn rows<S: Simd>(simd: S, softmax: Softmax, input: &[f32], out: &mut [f32]) {
    for (row, out) in input.chunks_exact(softmax.len).zip(out.chunks_exact_mut(softmax.len)) {
        let top = greatest(simd, row, f32::NEG_INFINITY);
        out.copy_from_slice(row);
        let total = exponentiate(simd, out, top, f32::NEG_INFINITY);
        if softmax.log {
            let (top, log_total) = (simd.splat(top), simd.splat(total.ln()));
            map_lanes!(simd: S, out, |row| row - top - log_total);
        } else {
            let share = simd.splat(1.0 / total);
            map_lanes!(simd: S, in place out, | | out * share);
        }
    }
}

/// Attention drops scores this far below the best. Their products could be subnormal, which many processors are slow on.
pub(super) const NEGLIGIBLE: f32 = -50.0;

#[inline(always)]
fn exp_above<S: Simd>(simd: S, x: S::F, least: f32) -> S::F {
    simd.select(simd.less(x, simd.splat(least)), simd.splat(0.0), math::exp(simd, simd.splat(least).max(x)))
}

/// Replaces each `x` with `exp(x - top)`, or with 0 if that exponent is below `least`, and returns their sum.
#[inline(always)]
pub(super) fn exponentiate<S: Simd>(simd: S, row: &mut [f32], top: f32, least: f32) -> f32 {
    let (top, mut totals) = (simd.splat(top), simd.splat(0.0));
    let mut vectors = row.chunks_exact_mut(S::LANES);
    for values in &mut vectors {
        let powers = exp_above(simd, simd.load(values) - top, least);
        powers.store(values);
        totals = totals + powers;
    }
    let rest = vectors.into_remainder();
    if !rest.is_empty() {
        let powers = exp_above(simd, simd.load_part(rest) - top, least);
        simd.store_part(powers, rest);
        totals = simd.select(simd.first_lanes(rest.len()), totals + powers, totals);
    }
    totals.fold(|a, b| a + b)
}
