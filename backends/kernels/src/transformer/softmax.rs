//! Softmax along the last axis, in float.

use super::reduce::{greatest, sum};
use crate::Isa;
use crate::pool::Pool;
use crate::simd::{Simd, dispatch, math};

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
        let top = greatest(row, f32::NEG_INFINITY);
        out.copy_from_slice(row);
        let total = exponentiate(simd, out, top);
        if softmax.log {
            let log_total = total.ln();
            for (out, &x) in out.iter_mut().zip(row) {
                *out = x - top - log_total;
            }
        } else {
            let share = 1.0 / total;
            for out in out {
                *out *= share;
            }
        }
    }
}

/// Replaces each `x` with `exp(x - top)`, and returns their sum.
#[inline(always)]
pub(super) fn exponentiate<S: Simd>(simd: S, row: &mut [f32], top: f32) -> f32 {
    for x in row.iter_mut() {
        *x = math::exp(simd, *x - top);
    }
    sum(row)
}
