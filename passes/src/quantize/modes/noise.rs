//! Measures how much a way of quantizing a layer disturbs its result, on sampled rows and some of its columns.

use ndarray::{Array2, ArrayView1, Axis, s};
use qcc_ir::OpError;

use super::layers::Layer;
use super::rounding::{Format, nearest};

/// About how many of a layer's columns are measured.
const COLUMNS: usize = 64;

/// Which values share an 8-bit grid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ranges {
    PerRow,
    PerTensor,
}

pub(super) struct Trial {
    /// The sampled rows.
    pub rows: Array2<f32>,
    weights: Array2<f32>,
    exact: Array2<f32>,
    peaks: Vec<f32>,
    ranges: Ranges,
}

impl Trial {
    /// A trial of `layers`, which all read `rows`. `peaks` are the greatest sizes in all of calibration.
    pub fn new(layers: &[Layer], rows: Array2<f32>, peaks: &[f32], ranges: Ranges) -> Self {
        let step = layers.iter().map(|layer| layer.weights().nrows()).sum::<usize>().div_ceil(COLUMNS);
        let parts: Vec<_> = layers.iter().map(|layer| layer.weights().slice_move(s![..;step, ..])).collect();
        let weights = ndarray::concatenate(Axis(0), &parts).expect("the layers read rows of one length");
        Self { exact: rows.dot(&weights.t()), rows, weights, peaks: peaks.to_vec(), ranges }
    }

    /// The signal-to-noise ratio in decibels, with the rows divided by `factors` and the weights multiplied by them.
    ///
    /// Every row counts alike, as it does once the next norm has seen it.
    pub fn decibels(&self, format: Format, factors: Option<&[f32]>) -> Result<f32, OpError> {
        let (mut rows, mut peaks) = (self.rows.clone(), self.peaks.clone());
        if let Some(factors) = factors {
            rows /= &ArrayView1::from(factors);
            peaks.iter_mut().zip(factors).for_each(|(peak, factor)| *peak /= factor);
        }
        let span = |values: &mut dyn Iterator<Item = &f32>| {
            let (low, high) = values.fold((0.0f32, 0.0f32), |(low, high), &x| (low.min(x), high.max(x)));
            high - low
        };
        let whole = peaks.into_iter().fold(span(&mut rows.iter()), f32::max);
        for mut row in rows.rows_mut() {
            let step = if self.ranges == Ranges::PerRow { span(&mut row.iter()) } else { whole } / 255.0;
            row.mapv_inplace(|x| nearest(x / step) * step);
        }
        let error = rows.dot(&format.round(self.weights.view(), factors)?.values().t()) - &self.exact;
        let energy = |row: ArrayView1<'_, f32>| row.iter().map(|&x| f64::from(x) * f64::from(x)).sum::<f64>();
        let weighted = |results: &Array2<f32>| {
            let pairs = results.rows().into_iter().zip(self.rows.rows());
            pairs.map(|(result, row)| energy(result) / energy(row)).sum::<f64>() + 1e-300
        };
        Ok((10.0 * (weighted(&self.exact) / weighted(&error)).log10()) as f32)
    }
}
