//! Rounding a matrix column by column, each column making up for the errors of those before it.
//!
//! With the data's covariance as `M·D·Mᵀ`, the noise in a result is `Σₖ D[k]·(Σⱼ M[j][k]·error[j])²`, so each
//! weight is rounded to cancel its own term.

use qcc_ir::Grid;
use qcc_ir::settings::GroupLimit;
use rayon::prelude::*;

use super::moments::{Factor, Moments};
use super::scales::best_scale;
use super::short_sums;
use crate::quantize::config::power_of_two_above;

/// How many rows, or scales of a row, are rounded side by side.
const LANES: usize = 16;
type Lanes = [f32; LANES];
/// The multiply-adds that one layer may spend on trying several scales.
const TRIAL_BUDGET: usize = 1 << 26;

/// Weights to round: `rows` output channels, row-major.
pub(crate) struct Problem<'a> {
    pub values: &'a [f32],
    pub rows: usize,
    /// A grid of signed bytes over the rows' whole ranges, per tensor or per row.
    pub grid: &'a Grid,
    /// For each row, the scale that it may not go below.
    pub least_scales: Vec<f32>,
    /// Whether scales may leave part of the range out.
    pub searches: bool,
    pub power_of_two: bool,
    pub moments: Option<&'a Moments>,
}

pub(crate) struct Rounded {
    pub integers: Vec<i8>,
    /// One for each row.
    pub scales: Vec<f32>,
    /// The variance that the errors add, summed over the results.
    pub noise: f64,
}

/// One row rounded at one scale.
struct Trial {
    integers: Vec<i8>,
    scale: f32,
    noise: f64,
}

impl Problem<'_> {
    fn width(&self) -> usize {
        self.values.len() / self.rows
    }

    fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.width()..][..self.width()]
    }

    fn groups(&self) -> usize {
        self.moments.map_or(1, Moments::groups)
    }

    fn rows_of(&self, group: usize) -> std::ops::Range<usize> {
        group * self.rows / self.groups()..(group + 1) * self.rows / self.groups()
    }

    fn variances(&self, group: usize) -> Vec<f32> {
        self.moments.map_or_else(|| vec![1.0; self.width()], |moments| moments.variances(group))
    }

    fn is_symmetric(&self) -> bool {
        self.grid.zero_points().iter().all(|&point| point == 0)
    }

    /// The sum of the squared weights, which multiplies any noise in the data.
    pub fn energy(&self) -> f64 {
        self.values.chunks(64).map(|run| f64::from(run.iter().map(|w| w * w).sum::<f32>())).sum()
    }

    /// Whether these integers are wide enough to break `limit`, and can be made to meet it.
    pub fn can_break(&self, limit: GroupLimit) -> bool {
        self.is_symmetric() && -self.grid.storage().min() * limit.size as i32 > limit.limit
    }

    /// By what factor `limit` is expected to raise the noise, judged on some of the rows.
    pub fn estimated_growth(&self, limit: GroupLimit) -> f64 {
        let variances = self.variances(0);
        let noise = |limit| -> f64 {
            let rows = self.rows_of(0).step_by(self.rows_of(0).len().div_ceil(64));
            rows.map(|row| best_scale(self.row(row), &variances, self.grid.storage(), limit).1).sum()
        };
        (noise(Some(limit)) / noise(None).max(f64::MIN_POSITIVE)).max(1.0)
    }

    /// Each row's scale before any trials.
    fn scales(&self, limit: Option<GroupLimit>) -> Vec<f32> {
        let searches = self.is_symmetric() && (self.searches || limit.is_some());
        let group = |group| {
            let variances = self.variances(group);
            let own = |row| {
                let found = searches.then(|| best_scale(self.row(row), &variances, self.grid.storage(), limit).0);
                found.filter(|&scale| scale > 1e-18).unwrap_or(self.grid.channel(row).0).max(self.least_scales[row])
            };
            self.rows_of(group).into_par_iter().map(own).collect::<Vec<_>>()
        };
        let mut scales: Vec<_> = (0..self.groups()).flat_map(group).collect();
        if self.grid.is_per_tensor() {
            let widest = scales.iter().copied().fold(0.0, f32::max);
            scales.fill(widest);
        }
        if self.power_of_two {
            scales.iter_mut().for_each(|scale| *scale = power_of_two_above(*scale));
        }
        scales
    }

    fn scales_may_vary(&self) -> bool {
        self.searches && self.is_symmetric() && !self.power_of_two && !self.grid.is_per_tensor()
    }

    /// The factors by which each row's scale is varied. In a short row, one scale can be far luckier than another.
    fn trial_factors(&self, has_limit: bool) -> Vec<f32> {
        let is_narrow = self.grid.storage().bits() < 7;
        let affordable =
            (TRIAL_BUDGET << if is_narrow { 5 } else { 0 }) / (self.values.len() * self.width().clamp(64, 288));
        let count = if self.scales_may_vary() { affordable.clamp(1, LANES) } else { 1 };
        let (low, high) = if is_narrow {
            (0.85, 1.25)
        } else if has_limit {
            (0.95, 1.08)
        } else {
            (0.995, 1.08)
        };
        [1.0].into_iter().chain((1..count).map(|trial| low + (high - low) * trial as f32 / count as f32)).collect()
    }

    /// Rounds every row, meeting `limit` if there is one.
    pub fn round(&self, limit: Option<GroupLimit>) -> Rounded {
        let limit = limit.filter(|&limit| self.can_break(limit));
        let (scales, trials) = (self.scales(limit), self.trial_factors(limit.is_some()));
        self.best_trials(&scales, &trials, limit, &|_| true).expect("every trial is accepted")
    }

    /// Rounds the rows of a 3×3 depthwise convolution so that their sums fit 16 bits, if their scales are free to allow it.
    pub fn round_for_short_sums(&self) -> Option<Rounded> {
        /// The steps are coarse and the rows short, so a lucky scale is worth a long search.
        const TRIALS: usize = 8 * LANES;
        if !self.scales_may_vary() {
            return None;
        }
        let widened = |(row, scale): (usize, f32)| scale.max(short_sums::least_scale(self.row(row)));
        let scales: Vec<_> = self.scales(None).into_iter().enumerate().map(widened).collect();
        let trials: Vec<_> = (0..TRIALS).map(|trial| 0.99 + 0.2 * trial as f32 / TRIALS as f32).collect();
        self.best_trials(&scales, &trials, None, &short_sums::is_met)
    }

    /// Rounds each row at its scale times each of `trials`, and keeps the best that it `accepts`. `None` if a row has none.
    fn best_trials(
        &self,
        scales: &[f32],
        trials: &[f32],
        limit: Option<GroupLimit>,
        accepts: &(dyn Fn(&[i8]) -> bool + Sync),
    ) -> Option<Rounded> {
        let round_group = |group| {
            let alone = || {
                (0..self.width()).map(|column| Factor { columns: vec![column], triangle: vec![vec![1.0]] }).collect()
            };
            let factors = self.moments.map_or_else(alone, |moments| moments.factors(group));
            let scaled = |row: usize| trials.iter().map(move |factor| (row, factor));
            let jobs: Vec<_> = self
                .rows_of(group)
                .flat_map(scaled)
                .map(|(row, factor)| (row, (scales[row] * factor).max(self.least_scales[row])))
                .collect();
            let mut tried: Vec<_> = jobs
                .par_chunks(LANES)
                .flat_map_iter(|jobs| self.round_lanes(jobs, &factors, limit))
                .map(|trial| accepts(&trial.integers).then_some(trial))
                .collect();
            let noise = |trial: &Option<Trial>| trial.as_ref().map_or(f64::INFINITY, |trial| trial.noise);
            let best =
                |trials: &mut [Option<Trial>]| trials.iter_mut().min_by(|a, b| noise(a).total_cmp(&noise(b)))?.take();
            tried.chunks_mut(trials.len()).filter_map(best).collect::<Vec<_>>()
        };
        let rows: Vec<_> = (0..self.groups()).into_par_iter().flat_map_iter(round_group).collect();
        (rows.len() == self.rows).then(|| Rounded {
            integers: rows.iter().flat_map(|row| &row.integers).copied().collect(),
            scales: rows.iter().map(|row| row.scale).collect(),
            noise: rows.iter().map(|row| row.noise).sum(),
        })
    }

    /// Rounds up to [`LANES`] pairs of a row and a scale, working in steps of each one's scale.
    fn round_lanes(&self, jobs: &[(usize, f32)], factors: &[Factor], limit: Option<GroupLimit>) -> Vec<Trial> {
        let job = |lane: usize| jobs[lane.min(jobs.len() - 1)];
        let zero_points: Lanes = std::array::from_fn(|lane| self.grid.channel(job(lane).0).1 as f32);
        let [low, high] = [self.grid.storage().min(), self.grid.storage().max()]
            .map(|end| zero_points.map(|point| end as f32 - point));
        let mut columns = vec![[0.0; LANES]; self.width()];
        for lane in 0..LANES {
            let inverse = 1.0 / job(lane).1;
            columns.iter_mut().zip(self.row(job(lane).0)).for_each(|(column, w)| column[lane] = w * inverse);
        }
        let mut budgets = limit.map(|limit| Budgets::new(&columns, limit));
        let (mut noise, mut errors) = ([0.0f32; LANES], Vec::<Lanes>::new());
        for factor in factors {
            errors.clear();
            for (&column, shares) in factor.columns.iter().zip(&factor.triangle) {
                let exact = columns[column];
                let target = compensated(exact, &errors, shares);
                let (floor, ceiling) =
                    budgets.as_mut().map_or((low, high), |budgets| budgets.allow(column, exact, target, (low, high)));
                let rounded: Lanes =
                    std::array::from_fn(|lane| nearest(larger(smaller(target[lane], ceiling[lane]), floor[lane])));
                budgets.iter_mut().for_each(|budgets| budgets.spend(column, rounded));
                let pivot = shares[errors.len()];
                noise = std::array::from_fn(|lane| noise[lane] + pivot * (target[lane] - rounded[lane]).powi(2));
                errors.push(std::array::from_fn(|lane| exact[lane] - rounded[lane]));
                columns[column] = rounded;
            }
        }
        let trial = |(lane, &(_, scale)): (usize, &(usize, f32))| Trial {
            integers: columns.iter().map(|column| (column[lane] + zero_points[lane]) as i8).collect(),
            scale,
            noise: f64::from(noise[lane]) * f64::from(scale).powi(2),
        };
        jobs.iter().enumerate().map(trial).collect()
    }

    /// For each row, by how much the rounded weights fall short of the exact ones on the mean of the data.
    pub fn mean_errors(&self, rounded: &Rounded, moments: &Moments) -> Vec<f32> {
        let group = |group| {
            let means = moments.means(group);
            self.rows_of(group).map(move |row| {
                let (integers, zero_point) = (&rounded.integers[row * self.width()..], self.grid.channel(row).1);
                let error = |(w, &q): (&f32, &i8)| w - rounded.scales[row] * (i32::from(q) - zero_point) as f32;
                self.row(row).iter().zip(integers).map(error).zip(&means).map(|(error, mean)| error * mean).sum::<f32>()
            })
        };
        (0..self.groups()).flat_map(group).collect()
    }
}

/// `exact`, plus each earlier column's error times its share.
#[inline(never)]
fn compensated(exact: Lanes, errors: &[Lanes], shares: &[f32]) -> Lanes {
    let mut target = exact;
    for (error, share) in errors.iter().zip(shares) {
        for lane in 0..LANES {
            target[lane] += share * error[lane];
        }
    }
    target
}

// These three vectorize on any x86-64, where the library's `min`, `max` and `round_ties_even` do not.
fn smaller(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

fn nearest(x: f32) -> f32 {
    const NO_FRACTION: f32 = (3 << 22) as f32;
    (x + NO_FRACTION) - NO_FRACTION
}

/// What each group under a [`GroupLimit`] may still spend, and what its unrounded weights still want, of each sign.
struct Budgets {
    limit: GroupLimit,
    left: Vec<[Lanes; 2]>,
    wanted: Vec<[Lanes; 2]>,
}

const SIGNS: [f32; 2] = [-1.0, 1.0];

fn add_by_sign(sums: &mut [Lanes; 2], values: Lanes, factor: f32) {
    for (sums, sign) in sums.iter_mut().zip(SIGNS) {
        *sums = std::array::from_fn(|lane| sums[lane] + factor * larger(sign * values[lane], 0.0));
    }
}

impl Budgets {
    fn new(columns: &[Lanes], limit: GroupLimit) -> Self {
        let groups = columns.len().next_multiple_of(limit.span) / limit.size;
        let mut wanted = vec![[[0.0; LANES]; 2]; groups];
        columns
            .iter()
            .enumerate()
            .for_each(|(column, &exact)| add_by_sign(&mut wanted[limit.group_of(column)], exact, 1.0));
        Self { limit, left: vec![[[limit.limit as f32; LANES]; 2]; groups], wanted }
    }

    /// The bounds on one weight: its share of what the group has left, so that any shortfall is spread.
    fn allow(&mut self, column: usize, exact: Lanes, target: Lanes, (low, high): (Lanes, Lanes)) -> (Lanes, Lanes) {
        let group = self.limit.group_of(column);
        add_by_sign(&mut self.wanted[group], exact, -1.0);
        let share = |side: usize, lane: usize| {
            let own = target[lane].abs() + 1e-6;
            self.left[group][side][lane] * smaller(own / (own + self.wanted[group][side][lane]).abs(), 1.0)
        };
        (
            std::array::from_fn(|lane| larger(-share(0, lane), low[lane])),
            std::array::from_fn(|lane| smaller(share(1, lane), high[lane])),
        )
    }

    fn spend(&mut self, column: usize, rounded: Lanes) {
        add_by_sign(&mut self.left[self.limit.group_of(column)], rounded, -1.0);
    }
}
