//! How far a measured change in accuracy, or a measured SQNR, can be trusted.

use serde::{Deserialize, Serialize};

const Z_95: f64 = 1.959_964;

/// A 95% interval for the change in accuracy when two models answer the same `count` samples, of which the second
/// `gained` some and `lost` others.
///
/// This is the Wald interval with one more sample of each kind, which keeps it honest when few answers differ.
pub(super) fn paired_interval(gained: usize, lost: usize, count: usize) -> [f64; 2] {
    let [gained, lost] = [gained, lost].map(|samples| (samples + 1) as f64 / (count + 2) as f64);
    let change = gained - lost;
    let margin = Z_95 * ((gained + lost - change * change) / (count + 2) as f64).sqrt();
    [(change - margin).max(-1.0), (change + margin).min(1.0)]
}

/// How much the samples differ in signal and noise, and so how far their SQNR can be trusted.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Scatter {
    count: f64,
    signal: f64,
    noise: f64,
    signal_squared: f64,
    noise_squared: f64,
    product: f64,
}

impl Scatter {
    /// Both these samples and the next ones err, so the margin is this many standard errors of one.
    const STANDARD_ERRORS: f64 = 2.5;
    /// A few samples can agree by chance. One gets a margin of this many decibels, and four half of it.
    const MARGIN_OF_ONE: f64 = 5.0;
    /// A wider margin than a whole bit comes from one odd sample, and would ask for float everywhere.
    const WIDEST_MARGIN: f64 = 6.0;

    pub fn add(&mut self, signal: f64, noise: f64) {
        self.count += 1.0;
        self.signal += signal;
        self.noise += noise;
        self.signal_squared += signal * signal;
        self.noise_squared += noise * noise;
        self.product += signal * noise;
    }

    pub fn merge(&mut self, other: &Self) {
        self.count += other.count;
        self.signal += other.signal;
        self.noise += other.noise;
        self.signal_squared += other.signal_squared;
        self.noise_squared += other.noise_squared;
        self.product += other.product;
    }

    /// How far the SQNR of as many new samples may well lie below that of these, in dB.
    pub fn margin_db(&self) -> f64 {
        // The variance of the logarithm of signal over noise, to first order.
        let variance = self.signal_squared / self.signal.powi(2) + self.noise_squared / self.noise.powi(2)
            - 2.0 * self.product / (self.signal * self.noise);
        let error = 10.0 / std::f64::consts::LN_10 * (variance * self.count / (self.count - 1.0).max(1.0)).sqrt();
        // Without any noise the error is NaN, which `max` passes over.
        (Self::STANDARD_ERRORS * error).max(Self::MARGIN_OF_ONE / self.count.sqrt()).min(Self::WIDEST_MARGIN)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_holds_the_true_change_about_95_times_in_100() {
        let mut random = fastrand::Rng::with_seed(1);
        let (gain, loss, count) = (0.01, 0.03, 500);
        let held = (0..1000).filter(|_| {
            let draws: Vec<_> = (0..count).map(|_| random.f64()).collect();
            let gained = draws.iter().filter(|&&draw| draw < gain).count();
            let lost = draws.iter().filter(|&&draw| draw > 1.0 - loss).count();
            let [low, high] = paired_interval(gained, lost, count);
            (low..=high).contains(&(gain - loss))
        });
        assert!((930..=980).contains(&held.count()));
    }

    #[test]
    fn equal_answers_on_few_samples_prove_little() {
        assert!(paired_interval(0, 0, 10)[0] < -0.2);
        assert!(paired_interval(0, 0, 10_000)[0] > -0.001);
    }
}
