//! The softmax inside integer attention, whose scores are too wide for a table with an entry each.

/// The table's entries for each unit of the exponent.
const RESOLUTION: f64 = 256.0;

/// Turns integer scores into shares of [`Exponential::ONE`].
///
/// With `d = min(best − score, reach)`, `e = table[(d · multiplier + 2³⁹) >> 40]`, or 0 past the table's end. Then
/// `r = (ONE << 30) / Σe`, rounded down, and the share is `(e · r + 2²⁹) >> 30`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Exponential {
    /// `round(ONE · exp(−index / 256))`, up to the first 0.
    pub table: Vec<i16>,
    /// The entries to one step of a score, with 40 bits after the point.
    pub multiplier: i64,
    /// A distance below the best score at which the table has ended.
    pub reach: i64,
}

impl Exponential {
    /// The share of a score that has no rival.
    pub const ONE: i16 = i16::MAX;

    /// The function for scores whose real value is `unit`, a positive number, for each step.
    pub fn new(unit: f64) -> Self {
        let entry = |index: i32| (f64::from(Self::ONE) * libm::exp(-f64::from(index) / RESOLUTION)).round() as i16;
        let table: Vec<_> = (0..).map(entry).take_while(|&entry| entry > 0).chain([0]).collect();
        let multiplier = ((unit * RESOLUTION * (1i64 << 40) as f64).round() as i64).clamp(1, 1 << 52);
        Self { reach: ((table.len() as i64) << 40) / multiplier + 1, table, multiplier }
    }

    /// The share of each score. One that is absent gets none.
    pub fn shares(&self, scores: &[Option<i64>]) -> Vec<i64> {
        let Some(best) = scores.iter().flatten().max() else { return vec![0; scores.len()] };
        let entry = |score: i64| {
            let index = ((best - score).min(self.reach) * self.multiplier + (1 << 39)) >> 40;
            self.table.get(index as usize).map_or(0, |&entry| i64::from(entry))
        };
        let entries: Vec<_> = scores.iter().map(|score| score.map_or(0, entry)).collect();
        let inverse = (i64::from(Self::ONE) << 30) / entries.iter().sum::<i64>();
        entries.into_iter().map(|entry| (entry * inverse + (1 << 29)) >> 30).collect()
    }
}
