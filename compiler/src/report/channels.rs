//! Comparing a layer's values with the float model's, even where quantizing scaled its channels.

use qcc_ir::Tensor;

/// Fewer values than this to a channel would fit any gain.
const MIN_ROWS: usize = 16;
/// A long last axis is not one of channels.
const MAX_CHANNELS: usize = 1 << 14;

/// Sums for each index along the last axis.
#[derive(Default)]
pub(super) struct Channels {
    sums: Vec<Sums>,
    rows: usize,
}

#[derive(Clone, Copy, Default)]
struct Sums {
    exact_squares: f64,
    error_squares: f64,
    /// Of the exact values with the errors.
    products: f64,
    min: f32,
    max: f32,
}

impl Sums {
    fn add(&mut self, other: Self) {
        self.exact_squares += other.exact_squares;
        self.error_squares += other.error_squares;
        self.products += other.products;
        (self.min, self.max) = (self.min.min(other.min), self.max.max(other.max));
    }

    /// How much larger than the exact values the channel is. Equalizing only scales up.
    fn excess(&self) -> f64 {
        if self.exact_squares > 0.0 { (self.products / self.exact_squares).max(0.0) } else { 0.0 }
    }

    fn signal_and_noise(&self, excess: f64) -> [f64; 2] {
        let noise = self.error_squares - 2.0 * excess * self.products + excess * excess * self.exact_squares;
        [(1.0 + excess).powi(2) * self.exact_squares, noise.max(0.0)]
    }
}

/// What the sums come to.
pub(super) struct Comparison {
    pub sqnr_db: f64,
    /// What each channel of the exact values is multiplied by; empty if they compare as they are.
    pub gains: Vec<f32>,
    /// The extremes of the exact values, after the gains, with zero.
    pub extremes: (f32, f32),
}

impl Channels {
    pub fn of(values: &Tensor, exact: &Tensor) -> Self {
        let channels =
            exact.shape().last().copied().filter(|channels| (1..=MAX_CHANNELS).contains(channels)).unwrap_or(1);
        let (values, exact, mut sums) = (values.to_f32(), exact.to_f32(), vec![Sums::default(); channels]);
        for (values, exact) in values.chunks(channels).zip(exact.chunks(channels)) {
            // A mask's huge negative values are not signal.
            for ((sums, &value), &exact) in
                sums.iter_mut().zip(values).zip(exact).filter(|(_, exact)| exact.abs() < 1e30)
            {
                let (wide, error) = (f64::from(exact), f64::from(value - exact));
                sums.add(Sums {
                    exact_squares: wide * wide,
                    error_squares: error * error,
                    products: wide * error,
                    min: exact,
                    max: exact,
                });
            }
        }
        Self { rows: exact.len() / channels, sums }
    }

    pub fn add(&mut self, mut other: Self) {
        if self.sums.is_empty() {
            self.sums.resize(other.sums.len(), Sums::default());
        } else if self.sums.len() != other.sums.len() {
            self.merge_channels();
            other.merge_channels();
        }
        self.sums.iter_mut().zip(other.sums).for_each(|(sums, other)| sums.add(other));
        self.rows += other.rows;
    }

    pub fn is_empty(&self) -> bool {
        self.rows == 0
    }

    fn merge_channels(&mut self) {
        let mut all = Sums::default();
        self.sums.drain(..).for_each(|sums| all.add(sums));
        self.sums.push(all);
    }

    pub fn compare(&self, may_be_scaled: bool) -> Comparison {
        let sqnr_db = |excess: &dyn Fn(&Sums) -> f64| {
            let parts = self.sums.iter().map(|sums| sums.signal_and_noise(excess(sums)));
            let [signal, noise] = parts.fold([0.0; 2], |total, part| [total[0] + part[0], total[1] + part[1]]);
            if noise == 0.0 { f64::INFINITY } else { 10.0 * (signal / noise).log10() }
        };
        let (plain, fitted) = (sqnr_db(&|_| 0.0), sqnr_db(&Sums::excess));
        let is_scaled = may_be_scaled && self.rows >= MIN_ROWS && fitted > plain + 2.0;
        let gain = |sums: &Sums| if is_scaled { 1.0 + sums.excess() as f32 } else { 1.0 };
        let widen =
            |(min, max): (f32, f32), sums: &Sums| (min.min(sums.min * gain(sums)), max.max(sums.max * gain(sums)));
        Comparison {
            sqnr_db: if is_scaled { fitted } else { plain },
            gains: self.sums.iter().filter(|_| is_scaled).map(gain).collect(),
            extremes: self.sums.iter().fold((0.0, 0.0), widen),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scaled_channel_is_not_mistaken_for_error() {
        let exact: Vec<f32> = (0..200).map(|index| (index as f32).sin()).collect();
        let noisy =
            |scale: f32| exact.iter().enumerate().map(move |(index, x)| x * [1.0, scale][index % 2] + 0.01).collect();
        let compare = |scale| {
            Channels::of(&Tensor::from_vec::<f32>(&[100, 2], noisy(scale)), &Tensor::from_vec(&[100, 2], exact.clone()))
                .compare(true)
        };
        let (same, scaled) = (compare(1.0), compare(8.0));
        assert!(same.gains.is_empty() && (same.sqnr_db - 37.0).abs() < 0.2, "{}", same.sqnr_db);
        assert!((scaled.gains[1] - 8.0).abs() < 0.01 && scaled.sqnr_db > same.sqnr_db);
    }
}
