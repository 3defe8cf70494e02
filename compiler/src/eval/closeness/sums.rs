//! Sums over some values of an output and of its reference, with possible fillers kept apart.

use qcc_passes::quantize::{FILLER_GAP, is_filler};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Sums {
    pub count: usize,
    /// How many of those values the noise is from. The others only show the spread.
    pub compared: usize,
    /// How many of the reference's values are not zero.
    pub nonzero: usize,
    sum: f64,
    pub energy: f64,
    pub noise: f64,
    pub min: f64,
    pub max: f64,
}

impl Default for Sums {
    fn default() -> Self {
        Self {
            count: 0,
            compared: 0,
            nonzero: 0,
            sum: 0.0,
            energy: 0.0,
            noise: 0.0,
            min: f64::INFINITY,
            max: f64::NEG_INFINITY,
        }
    }
}

impl Sums {
    fn add(&mut self, value: f64, exact: f64) {
        let error = if value.is_nan() { f64::INFINITY } else { value - exact };
        self.count += 1;
        self.compared += 1;
        self.nonzero += usize::from(exact != 0.0);
        self.sum += exact;
        self.energy += exact * exact;
        self.noise += error * error;
        self.min = self.min.min(exact);
        self.max = self.max.max(exact);
    }

    pub fn merge(&mut self, other: &Self) {
        self.count += other.count;
        self.compared += other.compared;
        self.nonzero += other.nonzero;
        self.sum += other.sum;
        self.energy += other.energy;
        self.noise += other.noise;
        self.min = self.min.min(other.min);
        self.max = self.max.max(other.max);
    }

    pub fn mean(&self) -> f64 {
        self.sum / self.count.max(1) as f64
    }

    pub fn variance(&self) -> f64 {
        (self.energy - self.sum * self.mean()).max(0.0) / self.count.saturating_sub(1).max(1) as f64
    }

    pub fn peak(&self) -> f64 {
        self.max.max(-self.min).max(0.0)
    }

    pub fn lies_within_0_and_1(&self) -> bool {
        self.min >= 0.0 && self.max <= 1.0
    }
}

/// The sums of one column or channel.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Cell {
    ordinary: Sums,
    huge: Sums,
}

impl Cell {
    /// Places where the reference is not finite are left to the plain SQNR, which demands that they be equal.
    pub fn add(&mut self, values: &[f32], reference: &[f32]) {
        for (&value, &exact) in values.iter().zip(reference).filter(|(_, exact)| exact.is_finite()) {
            let sums = if is_filler(exact) { &mut self.huge } else { &mut self.ordinary };
            sums.add(value.into(), exact.into());
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.ordinary.merge(&other.ordinary);
        self.huge.merge(&other.huge);
    }

    pub fn forget_comparison(&mut self) {
        self.ordinary.compared = 0;
        self.huge.compared = 0;
    }

    pub fn has_fillers(&self) -> bool {
        let smallest_huge = self.huge.min.abs().min(self.huge.max.abs());
        self.huge.count > 0 && self.ordinary.count > 0 && self.ordinary.peak() * f64::from(FILLER_GAP) < smallest_huge
    }

    /// The sums of the values that are not fillers.
    pub fn real(&self) -> Sums {
        let mut sums = self.ordinary;
        if !self.has_fillers() {
            sums.merge(&self.huge);
        }
        sums
    }
}
