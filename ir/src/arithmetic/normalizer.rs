//! Layer norm and RMS norm in integers.

use super::{Clamp, Rounding, Store};
use crate::ops::LayerNorm;
use crate::{ElemType, Grid, OpError, Tensor, ensure};

/// The constants of an integer norm. Gamma and beta become integers here, as scales become multipliers.
///
/// For a row of `n` values `d = q − z`, let `S = Σd`, or 0 in an RMS norm, and `V = n·Σd² − S² + epsilon`. With
/// `r = 2⁶⁸ / isqrt(V << 32)`, rounded down, `t = ((n·d − S)·r + 2³⁵) >> 36` is the normalized value with 16 bits after
/// the point. The store takes `t · scale + shift`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Normalizer {
    /// Gamma, in 16 bits.
    pub scale: Vec<i32>,
    /// Beta, in the units of `t · scale`.
    pub shift: Vec<i64>,
    /// Epsilon, in the units of `V`. At least 1.
    pub epsilon: u64,
    /// Whether the mean is left in.
    pub rms: bool,
    /// Puts the result on its grid.
    pub store: Store,
}

impl Normalizer {
    /// The longest row whose sums cannot overflow.
    pub const MAX_WIDTH: usize = 1 << 20;

    /// The constants of `norm` for rows of `width` values on the grid `input`.
    pub fn new(
        norm: &LayerNorm,
        input: &Grid,
        width: usize,
        parameters: [Option<&Tensor>; 2],
        result: &ElemType,
        rounding: Rounding,
    ) -> Result<Self, OpError> {
        ensure!(width <= Self::MAX_WIDTH, "an integer norm takes rows of up to {} values", Self::MAX_WIDTH);
        let gamma = parameters[0].map_or(vec![1.0; width], Tensor::to_f64);
        let beta = parameters[1].map_or(vec![0.0; width], Tensor::to_f64);
        ensure!(gamma.iter().chain(&beta).all(|x| x.is_finite()), "its gamma and beta must be finite");
        let largest = |values: &[f64]| values.iter().fold(0.0, |top: f64, x| top.max(x.abs()));
        // Beta must fit as well. A power of two suits every rounding scheme.
        let top = largest(&gamma).max(largest(&beta) / 1024.0).max(1e-12);
        let step = libm::ldexp(1.0, libm::frexp(top).1 - 15);
        let unit = step / 65536.0;
        let epsilon = f64::from(norm.epsilon) * (width as f64 / f64::from(input.scale())).powi(2);
        Ok(Self {
            scale: gamma.iter().map(|gamma| (gamma / step).round() as i32).collect(),
            shift: beta.iter().map(|beta| (beta / unit).round() as i64).collect(),
            epsilon: (epsilon.round() as u64).max(1),
            rms: norm.rms,
            store: Store::new(&[unit], 1, result, Clamp::NONE, rounding)?,
        })
    }

    /// Replaces a row of centered values with what the store takes.
    pub(crate) fn apply(&self, row: &mut [f64]) {
        let count = row.len() as i128;
        let sum: i128 = if self.rms { 0 } else { row.iter().map(|&d| d as i128).sum() };
        let variance =
            count * row.iter().map(|&d| (d * d) as i128).sum::<i128>() - sum * sum + i128::from(self.epsilon);
        let inverse = (1 << 68) / (variance << 32).isqrt();
        for ((d, &scale), &shift) in row.iter_mut().zip(&self.scale).zip(&self.shift) {
            let normalized = ((count * *d as i128 - sum) * inverse + (1 << 35)) >> 36;
            *d = (normalized as i64 * i64::from(scale) + shift) as f64;
        }
    }
}
