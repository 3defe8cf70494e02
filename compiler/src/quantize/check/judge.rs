//! Some samples, with a reference model's outputs for them.

use qcc_ir::diagnostic::{Error, Result};
use qcc_ir::{Graph, Tensor};

use super::Check;
use super::finds::rare_finds;
use super::kept::Kept;
use crate::eval::{Scorer, Scores, labels_are_not_classes, max_drop_needs_labels};
use crate::model::state::cache_outputs;
use crate::quantize::job::Job;
use crate::quantize::sampler::Calibration;

/// With fewer samples than this, each is needed for the ranges.
const LEAST_TO_SHARE: usize = 4;
/// A small set gives a quarter of its samples to the check, up to this many.
const FEW: usize = 8;
/// A large set gives an eighth, up to this many. More would hardly move a figure in decibels.
const MANY: usize = 32;
/// A quality target takes a quarter, up to this many, since the reference's outputs are kept.
const MOST_FOR_A_TARGET: usize = 256;
/// Fewer samples than this hardly show how an output's columns spread, so some that set ranges help with that.
const ENOUGH_FOR_SPREADS: usize = 16;

pub(in crate::quantize) struct Judge<'a> {
    samples: Calibration<'a>,
    are_unseen: bool,
    scorer: Scorer,
    /// What every check starts from: nothing, or the spreads of the outputs over some more samples.
    start: Scores,
    /// The positions of the outputs that count.
    judged: Vec<usize>,
    exact: Kept,
    /// Each sample's, or nothing if accuracy does not matter.
    labels: Vec<Tensor>,
}

impl<'a> Judge<'a> {
    /// Takes samples away from the job's calibration, and runs `source` on them.
    pub fn set_aside(job: &mut Job<'a>, source: &Graph) -> Result<Self> {
        let options = job.options;
        let available = job.calibration.as_ref().map_or(0, Calibration::len);
        let is_enough = available >= LEAST_TO_SHARE || !options.has_quality_target();
        let Some(all) = job.calibration.as_mut().filter(|_| is_enough) else {
            let message = format!("a quality target needs at least {LEAST_TO_SHARE} samples");
            return Err(Error::options(message).with_help("give --calib DATA"));
        };
        if [options.min_sqnr, options.max_drop].iter().flatten().any(|limit| limit.is_nan()) {
            return Err(Error::options("a threshold must be a number"));
        }
        if options.max_drop.is_some() && !all.has_labels() {
            return Err(max_drop_needs_labels());
        }
        let everything = all.clone();
        let (samples, are_unseen) = if !job.plan.uses_samples() {
            (all.first(if options.has_quality_target() { MOST_FOR_A_TARGET } else { MANY }), true)
        } else if available < LEAST_TO_SHARE {
            (all.clone(), false)
        } else if options.has_quality_target() {
            (all.set_aside((available / 4).min(MOST_FOR_A_TARGET)), true)
        } else {
            (all.set_aside((available / 4).min(FEW).max(available / 8).min(MANY)), true)
        };
        let mut judge = Self::new(samples, source, options.label_offset)?;
        if are_unseen && job.plan.uses_samples() && options.states.is_empty() && !options.has_quality_target() {
            let finds = rare_finds(&judge.exact)?;
            if !finds.is_empty() {
                judge = Self::new(all.exchange(&judge.samples, &finds), source, options.label_offset)?;
            }
        }
        let is_in_profile = options.profile.as_ref().is_some_and(|profile| judge.samples.overlaps(&profile.samples));
        judge.are_unseen = are_unseen && !is_in_profile;
        if are_unseen && job.plan.uses_samples() && judge.samples.len() < FEW {
            judge.learn_spreads(&all.first(ENOUGH_FOR_SPREADS - judge.samples.len()), source)?;
        }
        if options.max_drop.is_some() {
            judge.labels =
                (0..judge.samples.len()).map(|position| judge.samples.labels(position)).collect::<Result<_>>()?;
            judge.check_labels(&everything)?;
        }
        Ok(judge)
    }

    pub fn new(samples: Calibration<'a>, reference: &Graph, label_offset: i64) -> Result<Self> {
        let (caches, mut exact) = (cache_outputs(reference), Kept::default());
        let judged: Vec<_> = (0..reference.outputs().len()).filter(|output| !caches.contains(output)).collect();
        let keep = |_, outputs: &[Tensor]| picked(outputs, &judged);
        samples.map("running the float model", reference, samples.len(), keep, |outputs| exact.push(outputs))?;
        let mut shown = reference.clone();
        for output in picked(&shown.take_outputs(), &judged) {
            shown.add_output(&output.name, output.value);
        }
        let scorer = Scorer::new(&shown, label_offset);
        let start = scorer.empty_scores();
        Ok(Self { samples, are_unseen: false, start, scorer, judged, exact, labels: Vec::new() })
    }

    fn learn_spreads(&mut self, others: &Calibration<'_>, source: &Graph) -> Result<()> {
        let score = |position, outputs: &[Tensor]| {
            let outputs = picked(outputs, &self.judged);
            self.scorer.score(others.as_sample(position, &outputs, &outputs, None)?)
        };
        others.map("running the float model", source, others.len(), score, |scored| {
            self.start.add_spreads(scored?);
            Ok(())
        })
    }

    pub fn samples(&self) -> &Calibration<'a> {
        &self.samples
    }

    /// Refuses the labels that `eval` would, among all the samples. Only the outputs' shapes matter for that.
    fn check_labels(&self, all: &Calibration<'_>) -> Result<()> {
        let (mut scores, first) = (self.scorer.empty_scores(), self.exact.get(0)?);
        for position in 0..all.len() {
            let labels = all.labels(position)?;
            let sample = all.as_sample(position, &first, &[], Some(&labels))?;
            scores.add(self.scorer.score(sample)?).map_err(|error| all.blame(position, error))?;
        }
        let mut scores = self.scorer.empty_scores();
        for (position, labels) in self.labels.iter().enumerate() {
            let exact = self.exact.get(position)?;
            let sample = self.samples.as_sample(position, &exact, &[], Some(labels))?;
            scores.add(self.scorer.score(sample)?).map_err(|error| self.samples.blame(position, error))?;
        }
        match scores.labelled() {
            Some(output) if output.quality(false).accuracy.top1.is_some() => Ok(()),
            _ => Err(labels_are_not_classes()),
        }
    }

    /// A judge of these samples and some that set ranges, if these are too few to show a rare large error.
    pub fn with_seen_samples(&self, seen: &Calibration<'a>, source: &Graph) -> Result<Option<Self>> {
        let samples = self.samples.followed_by(seen).first(MANY);
        (samples.len() >= 2 * self.samples.len()).then(|| Self::new(samples, source, 0)).transpose()
    }

    pub fn check(&self, graph: &Graph) -> Result<Check> {
        self.check_on(&self.samples, graph)
    }

    /// The same, and the user hears what the back end says of `graph`.
    pub fn check_with_remarks(&self, graph: &Graph) -> Result<Check> {
        self.check_on(&self.samples.with_remarks(), graph)
    }

    fn check_on(&self, samples: &Calibration<'_>, graph: &Graph) -> Result<Check> {
        let mut scores = self.start.clone();
        let score = |position: usize, outputs: &[Tensor]| {
            let (outputs, exact) = (picked(outputs, &self.judged), self.exact.get(position)?);
            self.scorer.score(self.samples.as_sample(position, &outputs, &exact, self.labels.get(position))?)
        };
        samples.map("measuring", graph, self.samples.len(), score, |scored| scores.add(scored?))?;
        Ok(Check::new(&scores, self.samples.len(), self.are_unseen))
    }
}

fn picked<T: Clone>(all: &[T], positions: &[usize]) -> Vec<T> {
    positions.iter().map(|&position| all[position].clone()).collect()
}
