//! What calibration keeps of the rows that enter a layer.

use std::collections::{BTreeMap, HashMap};

use ndarray::Array2;
use qcc_ir::{Graph, Tensor, Value};

use super::layers::layers_by_input;
use crate::PassError;
use crate::quantize::calibration::{Sampler, watch};

/// Enough rows to measure a layer's noise within a fraction of a decibel.
const KEPT_ROWS: usize = 384;

/// The sample of each value that a layer reads.
pub(super) type RowSamples = HashMap<Value, RowSample>;

/// Runs the graph on the samples, if there are any.
pub(super) fn sample_rows(graph: &Graph, sampler: Option<&dyn Sampler>) -> Result<RowSamples, PassError> {
    let inputs: Vec<_> = layers_by_input(graph).into_keys().collect();
    let Some(sampler) = sampler.filter(|_| !inputs.is_empty()) else { return Ok(RowSamples::new()) };
    let mut samples = vec![RowSample::default(); inputs.len()];
    let digest = |_, tensors: &[Tensor]| tensors.iter().map(RowSample::of).collect::<Vec<_>>();
    watch(sampler, "measuring layers", graph.clone(), &inputs, sampler.count(), digest, |own| {
        samples.iter_mut().zip(&own).for_each(|(all, own)| all.merge(own));
    })?;
    Ok(inputs.into_iter().zip(samples).collect())
}

/// A bounded, random choice of rows, and each channel's peak. It does not depend on the order in which rows come.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct RowSample {
    /// The rows with the lowest hashes.
    rows: BTreeMap<u64, Vec<f32>>,
    pub peaks: Vec<f32>,
    pub count: usize,
}

impl RowSample {
    /// A row that is all zero, or not finite, says nothing and is only counted.
    fn of(tensor: &Tensor) -> Self {
        let width = tensor.shape().last().copied().unwrap_or(1);
        let mut sample = Self { peaks: vec![0.0; width], ..Self::default() };
        for row in tensor.to_f32().chunks_exact(width.max(1)) {
            sample.count += 1;
            if row.iter().all(|x| x.is_finite()) && row.iter().any(|x| x.is_normal()) {
                sample.raise_peaks(row);
                sample.offer(hash(row), row);
            }
        }
        sample
    }

    fn merge(&mut self, other: &Self) {
        self.peaks.resize(self.peaks.len().max(other.peaks.len()), 0.0);
        self.raise_peaks(&other.peaks);
        other.rows.iter().for_each(|(&hash, row)| self.offer(hash, row));
        self.count += other.count;
    }

    fn raise_peaks(&mut self, row: &[f32]) {
        self.peaks.iter_mut().zip(row).for_each(|(peak, x)| *peak = peak.max(x.abs()));
    }

    fn offer(&mut self, hash: u64, row: &[f32]) {
        if self.rows.len() < KEPT_ROWS || self.rows.last_key_value().is_some_and(|(&last, _)| hash < last) {
            self.rows.insert(hash, row.to_vec());
        }
        if self.rows.len() > KEPT_ROWS {
            self.rows.pop_last();
        }
    }

    /// The rows that were kept, if there are any.
    pub fn rows(&self) -> Option<Array2<f32>> {
        let values = self.rows.values().flatten().copied().collect();
        Array2::from_shape_vec((self.rows.len(), self.peaks.len()), values).ok().filter(|rows| !rows.is_empty())
    }
}

/// Written out, since the standard hashers may change between releases, and the model would change with them.
fn hash(row: &[f32]) -> u64 {
    row.iter()
        .fold(0, |hash: u64, x| (hash.rotate_left(29) ^ u64::from(x.to_bits())).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}
