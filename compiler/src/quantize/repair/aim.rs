//! What a model has to reach, and by how many decibels it falls short.

use crate::Quality;
use crate::eval::{BROKEN_DB, CLOSE_DB, Entries, LEAST_MATCHED};
use crate::quantize::check::{Check, Margin};
use crate::quantize::job::Job;

/// An output of indices, such as an arg-max, may differ in this share of its values. Near ties flip with any noise.
const UNEQUAL_SHARE: f64 = 0.1;
/// No figure counts for more than this, so that an output that is NaN can still be compared with others.
const MOST_DB: f64 = 300.0;
/// Halving the noise about halves the answers that flip, so a point of top-1 too many stands for this much noise.
const DB_FOR_A_POINT: f64 = 3.0;

/// The margin on qcc's own threshold is at most this, so that a handful of samples costs a good model no speed.
const WIDEST_UNASKED_MARGIN_DB: f64 = 3.0;

/// How much of a figure's uncertainty is held against it.
#[derive(Clone, Copy, PartialEq)]
enum Caution {
    None,
    /// The plain SQNR's and top-1's. A part's figure has the benefit of the doubt, so that chance starts no repair.
    Usual,
    /// A part's too: the search picks the trial that happens to measure well.
    Full,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Aim {
    /// The least closeness of every output.
    closeness_db: Option<f64>,
    /// Whether a column or channel need only not be broken, as long as its output as a whole is close.
    tolerates_noisy_parts: bool,
    min_sqnr: Option<f64>,
    max_drop: Option<f64>,
}

impl Aim {
    /// The user's thresholds and, with `demands_closeness`, qcc's own.
    pub fn new(job: &Job<'_>, demands_closeness: bool) -> Self {
        let closeness_db = Self::close(job).closeness_db.filter(|_| demands_closeness);
        Self {
            closeness_db,
            tolerates_noisy_parts: false,
            min_sqnr: job.options.min_sqnr,
            max_drop: job.options.max_drop,
        }
    }

    /// qcc's own threshold alone. A user who names a lower one is content with that.
    pub fn close(job: &Job<'_>) -> Self {
        let closeness_db = CLOSE_DB.min(job.options.min_sqnr.unwrap_or(CLOSE_DB));
        Self { closeness_db: Some(closeness_db), tolerates_noisy_parts: false, min_sqnr: None, max_drop: None }
    }

    pub fn tolerating_noisy_parts(self) -> Self {
        Self { tolerates_noisy_parts: true, ..self }
    }

    pub fn named_only(self) -> Self {
        Self { closeness_db: None, ..self }
    }

    pub fn is_met(&self, check: &Check) -> bool {
        self.shortfall(check, Caution::None) <= 0.0
    }

    pub fn is_met_with_margin(&self, check: &Check) -> bool {
        self.shortfall_with_margin(check) <= 0.0
    }

    pub fn shortfall_with_margin(&self, check: &Check) -> f64 {
        self.shortfall(check, Caution::Usual)
    }

    /// Whether the samples are also enough to show the drop: with ten, no lost answer proves no drop of one point.
    pub fn is_proven(&self, check: &Check) -> bool {
        let step = check.labelled.map_or(0.0, |labelled| check.margins[labelled].top1_step);
        self.is_met_with_margin(check) && self.max_drop.is_none_or(|most| step <= most)
    }

    pub fn shortfall_after_repair(&self, check: &Check) -> f64 {
        self.shortfall(check, Caution::Full)
    }

    /// The noise in the worst output, in units that add up over its causes.
    pub fn noise(&self, check: &Check) -> f64 {
        let min_sqnr = self.min_sqnr.or(self.max_drop.map(|_| CLOSE_DB));
        let aim = Self { min_sqnr, max_drop: None, ..*self };
        10f64.powf(aim.shortfall(check, Caution::None) / 10.0)
    }

    pub fn outputs_that_miss<'a>(&self, check: &'a Check) -> impl Iterator<Item = &'a Quality> {
        let outputs = check.outputs.iter().zip(&check.margins);
        outputs.filter(|(output, margin)| self.of_output(output, margin, Caution::None) > 0.0).map(|(output, _)| output)
    }

    /// The figures that the user's thresholds are about.
    pub fn outcome(&self, check: &Check) -> String {
        let sqnrs: Option<Vec<_>> = check.outputs.iter().map(|output| output.sqnr_db).collect();
        let mut outcome = match sqnrs.map(|sqnrs| sqnrs.into_iter().fold(f64::INFINITY, f64::min)) {
            None => "an output differs in size from float's".to_owned(),
            Some(f64::INFINITY) => "the outputs are the same as float's".to_owned(),
            Some(sqnr) => format!("the worst output has an SQNR of {sqnr:.1} dB"),
        };
        if let Some((drop, _)) = top1_drop(check).filter(|_| self.max_drop.is_some()) {
            outcome += &format!(", and top-1 drops by {drop:.1} points");
        }
        outcome
    }

    fn shortfall(&self, check: &Check, caution: Caution) -> f64 {
        let outputs = check.outputs.iter().zip(&check.margins);
        let mut worst =
            outputs.map(|(output, margin)| self.of_output(output, margin, caution)).fold(-MOST_DB, f64::max);
        if let Some((most, (drop, margin))) = self.max_drop.zip(top1_drop(check)) {
            let margin = if caution == Caution::None { 0.0 } else { margin };
            // A drop of exactly the limit must pass, whatever the subtraction rounds to.
            worst = worst.max(DB_FOR_A_POINT * (drop + margin - most - 1e-9));
        }
        worst.min(MOST_DB)
    }

    fn of_output(&self, output: &Quality, margin: &Margin, caution: Caution) -> f64 {
        let plain_margin = if caution == Caution::None { 0.0 } else { margin.db };
        let unasked_margin = plain_margin.min(WIDEST_UNASKED_MARGIN_DB);
        let part_margin = if caution == Caution::Full { unasked_margin } else { 0.0 };
        let mut worst = f64::NEG_INFINITY;
        if let Some(least) = self.min_sqnr {
            // An output that was never compared has not shown that it meets anything.
            worst = least + plain_margin - output.sqnr_db.unwrap_or(0.0);
        }
        if let Some(Entries { all, paired }) = margin.entries.filter(|_| self.min_sqnr.or(self.closeness_db).is_some())
        {
            worst = worst.max(excess_db(all - paired, all, 1.0 - LEAST_MATCHED / 100.0));
        }
        let Some(least) = self.closeness_db else { return worst };
        if let Some((closeness, sqnr)) = output.closeness_db.zip(output.sqnr_db) {
            let part_needs = if self.tolerates_noisy_parts { BROKEN_DB } else { least + part_margin };
            worst = worst.max(least + unasked_margin - sqnr).max(part_needs - closeness);
        }
        if let Some(equal) = output.equal.filter(|_| margin.entries.is_none()) {
            let unequal = ((1.0 - equal / 100.0) * margin.values as f64).round() as usize;
            worst = worst.max(excess_db(unequal, margin.values, UNEQUAL_SHARE) + least - CLOSE_DB);
        }
        worst
    }
}

/// By how many decibels `misses` among `count` exceed the share that is `allowed`.
fn excess_db(misses: usize, count: usize, allowed: f64) -> f64 {
    // One standard error fewer, so that a single flip among a few samples is no alarm.
    let share = (misses as f64 - (misses as f64).sqrt()) / count.max(1) as f64;
    10.0 * (share / allowed).log10()
}

/// The loss of top-1 in points, and its margin.
fn top1_drop(check: &Check) -> Option<(f64, f64)> {
    let labelled = check.labelled?;
    Some((0.0 - check.outputs[labelled].top1_change?, check.margins[labelled].top1_points))
}
