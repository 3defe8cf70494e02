//! The ways of choosing a range from statistics.

use qcc_ir::settings::Method;

use super::Statistics;

type Range = (f32, f32);

/// Clipping a sample loses it, so that takes twice the reach of a stray, and beyond nearly all the others.
const CLIPPED_REACH: f32 = 2.0 * super::STRAY_REACH;
/// Clipping errors share a sign and add up downstream, where rounding errors cancel.
const CLIPPING_WEIGHT: f64 = 2.5;
/// After a relu, or before a map, they count for more still, since the rare peaks are the features that were found.
const PEAK_CLIPPING_WEIGHT: f64 = 32.0;
/// Fewer samples than this may hold nothing that a detector looks for, and a find then reaches twice as far as any did.
const ENOUGH_FOR_A_MAP: f64 = 64.0;
/// The values beyond a few samples count at most this many times over, so that the range stays within a bit of theirs.
const MOST_DOUBT: f64 = 16.0;
/// A finer grid than this loses nothing that a histogram could show.
const MAX_ENTROPY_LEVELS: u32 = 1 << 9;

/// The grid that a range is for.
#[derive(Clone, Copy)]
pub(super) struct Aim {
    pub levels: u32,
    pub symmetric: bool,
    /// Whether no pool over the image hides a clipped peak from the outputs.
    pub keeps_peaks: bool,
    /// To its reader, a value beyond this range is as good as the nearer end.
    pub useful: Range,
}

/// The range that `method` gives, from the values within `limits`.
pub(super) fn choose(
    statistics: &Statistics,
    method: Method,
    percentile: f32,
    limits: Range,
    Aim { levels, symmetric, keeps_peaks, useful }: Aim,
) -> Range {
    let mut bins = statistics.histogram();
    bins.retain(|bin| (limits.0..=limits.1).contains(&bin.0));
    bins.iter_mut().for_each(|bin| bin.0 = bin.0.max(useful.0).min(useful.1));
    let limits = useful;
    let step =
        |(min, max): Range| f64::from(if symmetric { 2.0 * max.max(-min) } else { max - min }) / f64::from(levels - 1);
    match method {
        Method::MeanExtremes => {
            let [min, max] = statistics.sample_extremes().map(|side| {
                let sum: f64 =
                    side.iter().map(|&(x, count)| f64::from(x.max(limits.0).min(limits.1)) * count as f64).sum();
                (sum / statistics.sample_count().max(1) as f64) as f32
            });
            (min, max)
        }
        Method::Percentile => {
            let spare = total(&bins) * (1.0 - f64::from(percentile) / 100.0)
                / if limits.0 < 0.0 && limits.1 > 0.0 { 2.0 } else { 1.0 };
            (past(bins.iter(), spare).min(0.0), past(bins.iter().rev(), spare).max(0.0))
        }
        Method::Mse => {
            let seen = bins.iter().map(|&(x, count)| (x, count as f64));
            let points: Vec<_> = seen.chain(unseen_tails(statistics, limits, keeps_peaks.then_some(&bins))).collect();
            let reach = points.iter().fold(limits, |(min, max), point| (min.min(point.0), max.max(point.0)));
            search(reach, |range| squared_error(&points, range, step(range), keeps_peaks))
        }
        Method::Entropy if levels <= MAX_ENTROPY_LEVELS => {
            search(limits, |range| divergence(&bins, range, step(range)))
        }
        _ => limits,
    }
}

/// The range of the values, less what only a few outlying samples reach.
pub(super) fn without_outliers(statistics: &Statistics) -> Range {
    let ((min, max), [lows, highs]) = (statistics.range(), statistics.sample_extremes());
    let spare = (statistics.sample_count() as f64 / 100.0).max(1.0);
    let usual = (past(lows.iter(), spare), past(highs.iter().rev(), spare));
    let reach = usual.1.max(-usual.0);
    if statistics.sample_count() < 3 || reach == 0.0 || max.max(-min) <= reach * CLIPPED_REACH {
        return (min, max);
    }
    (min.max(2.0 * usual.0), max.min(2.0 * usual.1))
}

/// The values that as many new samples are likely to bring beyond `limits`, with their expected counts.
///
/// About one lies past each end, by a distance that falls off as the samples' own extremes do. In a small tensor,
/// clipping it would cost more than all the rounding. In a map, what is found covers many pixels, so a sample that goes
/// further takes as many values with it as the `map`'s histogram shows for the farthest so far, and more
/// where the samples are too few to have met a real find.
fn unseen_tails(statistics: &Statistics, limits: Range, map: Option<&Vec<(f32, u64)>>) -> Vec<(f32, f64)> {
    let [lows, mut highs] = statistics.sample_extremes();
    highs.reverse();
    let farthest = (statistics.sample_count() as f64 / 4.0).clamp(1.0, 16.0).floor();
    let doubt = ((ENOUGH_FOR_A_MAP / statistics.sample_count().max(1) as f64).powi(2) - 1.0).clamp(0.0, MOST_DOUBT);
    let tail = |(extremes, end): (Vec<(f32, u64)>, f32)| {
        let within = |x: f32| x.max(limits.0).min(limits.1);
        let threshold = within(past(extremes.iter(), farthest));
        let beyond = extremes.iter().take_while(|bin| within(bin.0).abs() > threshold.abs());
        let mean_excess =
            beyond.map(|&(x, count)| (within(x) - threshold) * count as f32).sum::<f32>() / farthest as f32;
        let steps = if statistics.sample_count() > 3 && (end + 6.0 * mean_excess).is_finite() { 0..6u8 } else { 0..0 };
        let is_beyond = |bin: &&(f32, u64)| bin.0 * threshold > threshold * threshold;
        let values: u64 = map.into_iter().flatten().filter(is_beyond).map(|bin| bin.1).sum();
        let count = (doubt * values as f64 / farthest).max(1.0);
        steps.map(move |step| (end + (f32::from(step) + 0.5) * mean_excess, count * 0.63 * 0.37f64.powi(step.into())))
    };
    [(lows, limits.0), (highs, limits.1)].into_iter().flat_map(tail).collect()
}

fn total(bins: &[(f32, u64)]) -> f64 {
    bins.iter().map(|bin| bin.1 as f64).sum()
}

/// The first value after `spare` have been passed over.
fn past<'a>(mut bins: impl Iterator<Item = &'a (f32, u64)>, mut spare: f64) -> f32 {
    let found = bins.find(|bin| {
        spare -= bin.1 as f64;
        spare < 0.0
    });
    found.map_or(0.0, |bin| bin.0)
}

/// Shrinks each end in turn, twice over, while that lowers the cost.
fn search(limits: Range, cost: impl Fn(Range) -> f64) -> Range {
    let mut best = (limits, cost(limits));
    for moves_max in [true, false, true, false] {
        let (min, max) = best.0;
        for share in std::iter::successors(Some(1.0f32), |share| Some(share * 0.97)).take(120) {
            let range = if moves_max { (min, limits.1 * share) } else { (limits.0 * share, max) };
            if range != best.0 && range.0 < range.1 {
                let own = cost(range);
                best = if own < best.1 { (range, own) } else { best };
            }
        }
    }
    best.0
}

fn squared_error(points: &[(f32, f64)], (min, max): Range, step: f64, keeps_peaks: bool) -> f64 {
    let weight = if min < 0.0 && !keeps_peaks { CLIPPING_WEIGHT } else { PEAK_CLIPPING_WEIGHT };
    let error = |x: f32| {
        let clipped = f64::from(x - x.max(min).min(max));
        // A value well within the first step rounds to zero, and loses only itself.
        (step * step / 12.0).min(f64::from(x) * f64::from(x)) + weight * clipped * clipped
    };
    points.iter().map(|&(x, count)| error(x) * count).sum()
}

/// The Kullback–Leibler divergence from the clipped values to their rounded form, on cells of a quarter step.
fn divergence(bins: &[(f32, u64)], (min, max): Range, step: f64) -> f64 {
    const SPLIT: usize = 4;
    let position = |x: f64| (x - f64::from(min)) / step * SPLIT as f64;
    let cells = (position(max.into()).ceil() as usize).clamp(1, 1 << 12).next_multiple_of(SPLIT);
    let (mut inside, mut clipped) = (vec![0.0; cells], [0.0; 2]);
    // Zero is on every grid, so its count says nothing about the range.
    for &(x, count) in bins.iter().filter(|bin| bin.0 != 0.0) {
        let width = f64::from(x.abs()) / 32.0;
        let [first, last] = [-0.5, 0.5].map(|side| (position(f64::from(x) + side * width) as usize).min(cells - 1));
        match (x < min, x > max) {
            (false, false) => {
                inside[first..=last].iter_mut().for_each(|cell| *cell += count as f64 / (last - first + 1) as f64)
            }
            (_, is_above) => clipped[usize::from(is_above)] += count as f64,
        }
    }
    let (kept, mut real) = (inside.iter().sum::<f64>().max(1.0), inside.clone());
    real[0] += clipped[0];
    real[cells - 1] += clipped[1];
    let all = kept + clipped[0] + clipped[1];
    let level = |(real, inside): (&[f64], &[f64])| -> f64 {
        let filled = real.iter().filter(|&&count| count > 0.0);
        let rounded = inside.iter().sum::<f64>().max(0.5) / filled.clone().count().max(1) as f64;
        filled.map(|&count| count / all * ((count / all) / (rounded / kept)).ln()).sum()
    };
    real.chunks(SPLIT).zip(inside.chunks(SPLIT)).map(level).sum()
}
