//! Running the samples, through a model and the one that it is compared with.

use std::collections::HashSet;

use qcc_ir::Tensor;
use serde::{Deserialize, Serialize};

use super::clipping::{InputRange, Seen};
use super::language;
use super::scorer::{Sample, ScoredSample, Scorer, Scores};
use crate::data::{SampleHash, recorded_calibration_samples, take_rows};
use crate::inputs::convert;
use crate::model::{InputRole, logits_output};
use crate::parallel::in_order;
use crate::{Model, Port, Progress, Runner, Samples, Session};
use qcc_ir::diagnostic::{Error, Result, listed};

/// A model with the data as it takes it.
pub(super) struct Contender<'a> {
    pub model: &'a Model,
    pub session: Session,
    pub samples: Samples,
}

pub(super) struct Scoring<'a> {
    pub own: &'a Contender<'a>,
    /// Outputs from elsewhere, which stand in for `own`'s.
    pub given: Option<&'a Samples>,
    pub against: Option<&'a Contender<'a>>,
    pub label_offset: i64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Totals {
    pub rows: usize,
    pub scores: Scores,
    pub ranges: Vec<InputRange>,
    pub has_calibration_samples: bool,
    pub language: language::Sums,
}

struct Scored {
    sample: ScoredSample,
    rows: usize,
    seen: Vec<Seen>,
    was_calibrated_on: bool,
    language: language::Sums,
}

/// What every sample needs, worked out once.
struct Plan {
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    /// For each output, its place among the other model's.
    counterparts: Vec<usize>,
    /// Whether the same tensors can feed both models.
    shares_inputs: bool,
    ranges: Vec<InputRange>,
    calibration: HashSet<SampleHash>,
    scorer: Scorer,
    /// The output that predicts the next token, if the samples are texts to continue.
    logits: Option<usize>,
}

impl Scoring<'_> {
    pub fn run(&self, progress: &Progress) -> Result<Totals> {
        let (model, count) = (self.own.model, self.own.samples.len());
        let plan = Plan {
            inputs: model.inputs(),
            outputs: model.outputs(),
            counterparts: self.against.map_or(Ok(Vec::new()), |against| counterparts(model, against.model))?,
            shares_inputs: self.against.is_some_and(|against| are_alike(&model.inputs(), against.session.inputs())),
            ranges: InputRange::of_inputs(model.graph()),
            calibration: recorded_calibration_samples(model.graph()).into_iter().collect(),
            scorer: Scorer::new(model.graph(), self.label_offset),
            logits: logits_output(model.graph()).filter(|_| self.own.samples.is_continued_text()),
        };
        let mut totals = Totals {
            rows: 0,
            scores: plan.scorer.empty_scores(),
            ranges: InputRange::of_inputs(model.graph()),
            has_calibration_samples: false,
            language: language::Sums::default(),
        };
        let runners = self.own.session.runners_for(&self.own.samples).into_iter();
        let mut workers: Vec<_> =
            runners.map(|own| (own, self.against.map(|against| against.session.sample_runner()))).collect();
        let task = progress.task("evaluating", count);
        let score =
            |(own, against): &mut (Runner, Option<Runner>), index| self.score(&plan, own, against.as_mut(), index);
        in_order(&mut workers, count, score, |index, scored| {
            totals.add(scored).map_err(|error| self.own.samples.blame(index, error))?;
            task.advance()
        })?;
        Ok(totals)
    }

    fn score(&self, plan: &Plan, own: &mut Runner, against: Option<&mut Runner>, index: usize) -> Result<Scored> {
        let samples = &self.own.samples;
        let real = real_values(samples.as_stored(index)?, &plan.inputs).map_err(|error| samples.blame(index, error))?;
        let inputs = samples.convert(index, &real)?;
        let outputs = match self.given {
            Some(given) => {
                real_values(given.as_stored(index)?, &plan.outputs).map_err(|error| given.blame(index, error))?
            }
            None => own.run_sample(samples, index, &inputs)?,
        };
        let reference = match against.zip(self.against) {
            Some((runner, against)) if plan.shares_inputs => runner.run_sample(&against.samples, index, &real)?,
            Some((runner, against)) => runner.run_sample(&against.samples, index, &against.samples.get(index)?)?,
            None => Vec::new(),
        };
        let (rows, batch) = samples.rows(index)?;
        let labels = samples.has_labels().then(|| samples.labels(index)).transpose()?;
        let reference: Vec<_> = plan.counterparts.iter().map(|&other| reference[other].clone()).collect();
        let groups = samples.groups(index)?;
        let sample = Sample { outputs: &outputs, reference: &reference, labels: labels.as_ref(), groups, rows, batch };
        Ok(Scored {
            sample: plan.scorer.score(sample).map_err(|error| samples.blame(index, error))?,
            rows,
            language: plan.predictions(&inputs, &outputs, &reference).unwrap_or_default(),
            seen: plan.ranges.iter().map(|range| range.measure(&real[range.input])).collect(),
            was_calibrated_on: plan.was_calibrated_on(&samples.in_saved_layout(&real)?, batch)?,
        })
    }
}

impl Plan {
    fn predictions(&self, inputs: &[Tensor], outputs: &[Tensor], reference: &[Tensor]) -> Option<language::Sums> {
        let logits = self.logits?;
        let input = |has_role: fn(&InputRole) -> bool| {
            Some(&inputs[self.inputs.iter().position(|port| port.role.as_ref().is_some_and(has_role))?])
        };
        let tokens = input(|role| matches!(role, InputRole::Tokens { .. }))?;
        Some(language::Sums::of(
            tokens,
            input(|role| *role == InputRole::Mask),
            &outputs[logits],
            reference.get(logits),
        ))
    }

    /// Calibration takes a fixed batch whole or row by row, so both are looked for.
    fn was_calibrated_on(&self, inputs: &[Tensor], batch: usize) -> Result<bool> {
        if self.calibration.is_empty() {
            return Ok(false);
        }
        let mut hashes = vec![SampleHash::of(inputs)];
        if batch > 1 && inputs.iter().all(|input| input.shape().first() == Some(&batch)) {
            for row in 0..batch {
                let row: Vec<_> = inputs.iter().map(|input| take_rows(input, row..row + 1)).collect::<Result<_>>()?;
                hashes.push(SampleHash::of(&row));
            }
        }
        Ok(hashes.iter().any(|hash| self.calibration.contains(hash)))
    }
}

fn are_alike(own: &[Port], other: &[Port]) -> bool {
    let is_alike = |(a, b): (&Port, &Port)| {
        (own.len() == 1 || a.name == b.name) && a.ty.with_elem(b.ty.elem.clone()).is_compatible(&b.ty)
    };
    own.len() == other.len() && own.iter().zip(other).all(is_alike)
}

/// Floats mean themselves; integers meant for a quantized port are points of its grid.
fn real_values(tensors: Vec<Tensor>, ports: &[Port]) -> Result<Vec<Tensor>> {
    let real = |(tensor, port): (Tensor, &Port)| match tensor.elem().is_float() || !port.ty.elem.is_quantized() {
        true => Ok(tensor),
        false => convert(&tensor, &port.ty.elem),
    };
    tensors.into_iter().zip(ports).map(real).collect()
}

/// Pairs the outputs by name or, if each model has one, regardless.
fn counterparts(model: &Model, against: &Model) -> Result<Vec<usize>> {
    let (own, other) = (model.outputs(), against.outputs());
    let by_name = own.iter().map(|output| other.iter().position(|other| other.name == output.name));
    by_name.collect::<Option<_>>().or_else(|| (own.len() == 1 && other.len() == 1).then(|| vec![0])).ok_or_else(|| {
        let [own, other] = [&own, &other].map(|ports| listed(ports.iter().map(|port| &port.name)));
        let error = Error::options(format!("its outputs are {other}, but those of the model under test are {own}"));
        against.blame(error.with_help("compare with the model that it was made from, with the same `--cut-at`"))
    })
}

impl Totals {
    pub fn merge(&mut self, other: &Self) {
        self.rows += other.rows;
        self.language.add(other.language);
        self.has_calibration_samples |= other.has_calibration_samples;
        self.ranges.iter_mut().zip(&other.ranges).for_each(|(own, other)| own.merge(other));
        self.scores.merge(&other.scores);
    }

    fn add(&mut self, scored: Scored) -> Result<()> {
        self.rows += scored.rows;
        self.language.add(scored.language);
        self.has_calibration_samples |= scored.was_calibrated_on;
        self.ranges.iter_mut().zip(scored.seen).for_each(|(range, seen)| range.add(seen));
        self.scores.add(scored.sample)
    }
}
