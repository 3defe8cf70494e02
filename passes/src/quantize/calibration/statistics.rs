//! What is kept of one tensor's values. It holds only extremes and counts, so it merges exactly, in any order.

use std::collections::BTreeMap;

/// A bin is a float's sign, exponent and five mantissa bits, so it is at most 3% wide.
const BIN_SHIFT: u32 = 18;
const BIN_COUNT: usize = 1 << (32 - BIN_SHIFT);
/// Only this many of a large tensor's values are counted. Its extremes still see them all.
const MAX_COUNTED: usize = 1 << 15;

type Counts = BTreeMap<u16, u64>;

/// The extremes and the histogram of one tensor over some samples.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Statistics {
    min: f32,
    max: f32,
    values: Counts,
    /// Each sample's lowest value, and each sample's highest.
    extremes: [Counts; 2],
}

fn bin(x: f32) -> u16 {
    (x.to_bits() >> BIN_SHIFT) as u16
}

/// The ends of a bin: nearer to zero, then farther.
fn edges(bin: u16) -> [f32; 2] {
    let near = u32::from(bin) << BIN_SHIFT;
    [near, near | ((1 << BIN_SHIFT) - 1)].map(f32::from_bits)
}

impl Statistics {
    /// The statistics of one sample. Values that are not finite are left out.
    pub fn of(values: &[f32]) -> Self {
        // A sample that does not reach the tensor says nothing about it.
        if values.is_empty() {
            return Self::default();
        }
        let (min, max) = extremes(values);
        let mut counts = vec![0u32; BIN_COUNT];
        // Whole runs, a prime number of them apart, so that every channel has its share.
        const RUN: usize = 16;
        let step = (values.len().div_ceil(MAX_COUNTED).max(1)..)
            .find(|&n| (2..n).take_while(|d| d * d <= n).all(|d| n % d != 0) && ![2, 3, 5, 7].contains(&n));
        let step = step.unwrap_or(1);
        for x in values.chunks(RUN).step_by(step).flatten().filter(|x| x.is_finite()) {
            counts[usize::from(bin(*x))] += 1;
        }
        let filled = counts.into_iter().enumerate().filter(|&(_, count)| count > 0);
        let mut counted: Counts = filled.map(|(bin, count)| (bin as u16, u64::from(count) * step as u64)).collect();
        for extreme in [min, max].into_iter().filter(|&extreme| extreme != 0.0) {
            counted.entry(bin(extreme)).or_insert(1);
        }
        Self { min, max, values: counted, extremes: [min, max].map(|extreme| Counts::from([(bin(extreme), 1)])) }
    }

    /// Adds the samples of `other`.
    pub fn merge(&mut self, other: &Self) {
        (self.min, self.max) = (self.min.min(other.min), self.max.max(other.max));
        let own = std::iter::once(&mut self.values).chain(&mut self.extremes);
        for (own, other) in own.zip(std::iter::once(&other.values).chain(&other.extremes)) {
            for (&bin, &count) in other {
                let total = own.entry(bin).or_default();
                *total = total.saturating_add(count);
            }
        }
    }

    /// The lowest and highest of zero and the values.
    pub fn range(&self) -> (f32, f32) {
        (self.min, self.max)
    }

    /// How many samples were seen.
    pub fn sample_count(&self) -> u64 {
        self.extremes[0].values().fold(0, |sum, &count| sum.saturating_add(count))
    }

    /// The histogram, from the lowest values up: the middle of each bin that is not empty, and its count.
    pub fn histogram(&self) -> Vec<(f32, u64)> {
        self.sorted(&self.values, |[near, far]| near / 2.0 + far / 2.0)
    }

    /// The same for each sample's lowest value, and for each sample's highest, by the bins' outer edges.
    pub fn sample_extremes(&self) -> [Vec<(f32, u64)>; 2] {
        [0, 1].map(|side| self.sorted(&self.extremes[side], |[_, far]| far))
    }

    fn sorted(&self, counts: &Counts, point: impl Fn([f32; 2]) -> f32) -> Vec<(f32, u64)> {
        let value = |bin| if edges(bin)[0] == 0.0 { 0.0 } else { point(edges(bin)).max(self.min).min(self.max) };
        let mut sorted: Vec<_> = counts.iter().map(|(&bin, &count)| (value(bin), count)).collect();
        sorted.sort_by(|a, b| a.0.total_cmp(&b.0));
        sorted
    }

    /// The three lists of bins with their counts. With the [`range`](Self::range), they are all that needs storing.
    pub fn bins(&self) -> [Vec<(u16, u64)>; 3] {
        let [lows, highs] = &self.extremes;
        [&self.values, lows, highs].map(|counts| counts.iter().map(|(&bin, &count)| (bin, count)).collect())
    }

    /// The statistics with this range and these [`bins`](Self::bins), or `None` if no values could give them.
    pub fn from_parts((min, max): (f32, f32), bins: [Vec<(u16, u64)>; 3]) -> Option<Self> {
        let is_finite = |&(bin, _): &(u16, u64)| usize::from(bin) < BIN_COUNT && edges(bin)[0].is_finite();
        let is_valid =
            min.is_finite() && max.is_finite() && min <= 0.0 && max >= 0.0 && bins.iter().flatten().all(is_finite);
        let [values, lows, highs] = bins.map(Counts::from_iter);
        is_valid.then_some(Self { min, max, values, extremes: [lows, highs] })
    }
}

/// The lowest and highest of zero and the finite values.
pub(crate) fn extremes(values: &[f32]) -> (f32, f32) {
    const LANES: usize = 16;
    let (mut low, mut high) = ([0.0f32; LANES], [0.0f32; LANES]);
    let (blocks, tail) = values.as_chunks::<LANES>();
    let mut padded = [0.0; LANES];
    padded[..tail.len()].copy_from_slice(tail);
    // Plain comparisons vectorize, and pass over NaN.
    for block in blocks.iter().chain([&padded]) {
        for lane in 0..LANES {
            low[lane] = if block[lane] < low[lane] { block[lane] } else { low[lane] };
            high[lane] = if block[lane] > high[lane] { block[lane] } else { high[lane] };
        }
    }
    let (min, max) = (low.into_iter().fold(0.0, f32::min), high.into_iter().fold(0.0, f32::max));
    if min.is_finite() && max.is_finite() {
        return (min, max);
    }
    values.iter().filter(|x| x.is_finite()).fold((0.0, 0.0), |(min, max), &x| (x.min(min), x.max(max)))
}
