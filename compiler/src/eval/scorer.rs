//! Scoring a model's outputs against labels and a reference, for `eval`, `report` and `quantize` alike.

use std::collections::BTreeMap;

use qcc_ir::diagnostic::{Error, Result, quoted};
use qcc_ir::{Graph, Tensor};
use serde::{Deserialize, Serialize};

use super::Quality;
use super::closeness::{Closeness, may_hold_probabilities};
use super::interval::Scatter;
use super::tally::{Difference, Row, Tally};
use super::varying::{self, Aligned, Freedom, squeezed};

/// A part is named only if it is this much worse than its whole output.
const NOTABLE_DB: f64 = 1.0;

/// What is known of one output before any sample has run.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Output {
    name: String,
    may_hold_probabilities: bool,
    #[serde(default)]
    is_cache: bool,
}

/// Scores samples, on any thread. [`Scores`] adds them up.
#[derive(Clone, Debug)]
pub(crate) struct Scorer {
    outputs: Vec<Output>,
    label_offset: i64,
    freedoms: Vec<Freedom>,
}

/// One inference.
pub(crate) struct Sample<'a> {
    pub outputs: &'a [Tensor],
    /// The reference's value of each output, or nothing.
    pub reference: &'a [Tensor],
    pub labels: Option<&'a Tensor>,
    /// The group of each row, or nothing.
    pub groups: Vec<String>,
    /// How many rows are real. The rest of a last batch are repeats.
    pub rows: usize,
    pub batch: usize,
}

pub(crate) struct ScoredSample {
    outputs: Vec<ScoredOutput>,
    groups: Vec<String>,
}

#[derive(Default)]
struct ScoredOutput {
    has_other_size: bool,
    entries: Option<Entries>,
    by_spectrum: bool,
    /// Each row's tally, and its class if it has exactly one.
    rows: Vec<(Tally, Option<usize>)>,
    closeness: Option<Closeness>,
    misfit: Option<Error>,
}

/// How many entries some lists have, and how many of them both models gave.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Entries {
    pub all: usize,
    pub paired: usize,
}

/// The totals of each output.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Scores {
    pub outputs: Vec<OutputScore>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct OutputScore {
    about: Output,
    pub(super) tally: Tally,
    pub(super) classes: BTreeMap<usize, Tally>,
    pub(super) groups: BTreeMap<String, Tally>,
    closeness: Option<Closeness>,
    scatter: Scatter,
    other_sizes: usize,
    pub entries: Option<Entries>,
    by_spectrum: bool,
    /// Whether the labels have this output's shape, but one is not among its classes.
    has_misfit: bool,
}

impl Scorer {
    pub fn new(graph: &Graph, label_offset: i64) -> Self {
        let caches = crate::model::state::cache_outputs(graph);
        // What an output holds may be decided inside a branch.
        let flat = graph.flattened();
        let graph = flat.as_deref().unwrap_or(graph);
        let output = |(position, output): (usize, &qcc_ir::Output)| Output {
            name: output.name.clone(),
            may_hold_probabilities: may_hold_probabilities(graph, output.value),
            is_cache: caches.contains(&position),
        };
        Self {
            outputs: graph.outputs().iter().enumerate().map(output).collect(),
            label_offset,
            freedoms: varying::freedoms(graph),
        }
    }

    pub fn empty_scores(&self) -> Scores {
        let empty = |about: &Output| OutputScore {
            about: about.clone(),
            tally: Tally::default(),
            classes: BTreeMap::new(),
            groups: BTreeMap::new(),
            closeness: None,
            scatter: Scatter::default(),
            other_sizes: 0,
            entries: None,
            by_spectrum: false,
            has_misfit: false,
        };
        Scores { outputs: self.outputs.iter().map(empty).collect() }
    }

    pub fn score(&self, sample: Sample<'_>) -> Result<ScoredSample> {
        let mut outputs = Vec::new();
        let aligned = varying::align(&self.freedoms, sample.outputs, sample.reference)?;
        for (index, (about, aligned)) in self.outputs.iter().zip(aligned).enumerate() {
            let blame = |error: Error| error.within(format_args!("output {}", quoted(&about.name)));
            let output = &sample.outputs[index];
            let reference = sample.reference.get(index);
            let mut scored = match aligned {
                Aligned::InPlace => self.score_in_place(&sample, output, reference).map_err(blame)?,
                Aligned::Paired { own, reference, entries } => ScoredOutput::of_pairs(&own, &reference, entries),
                Aligned::Spectra { own, reference } => ScoredOutput::of_spectra(&own, &reference),
                Aligned::Incomparable => ScoredOutput::default(),
            };
            scored.has_other_size = reference.is_some_and(|reference| reference.len() != output.len());
            scored.misfit = scored.misfit.map(blame);
            outputs.push(scored);
        }
        Ok(ScoredSample { outputs, groups: sample.groups })
    }

    fn score_in_place(&self, sample: &Sample<'_>, output: &Tensor, reference: Option<&Tensor>) -> Result<ScoredOutput> {
        let has_rows = output.shape().first() == Some(&sample.batch);
        let row_count = if has_rows { sample.rows } else { 1 };
        let row_shape = &output.shape()[usize::from(has_rows)..];
        let shape = squeezed(row_shape);
        let holds_indices = holds_indices(output);
        let values = output.to_f32();
        let reference = reference.map(Tensor::to_f32);
        let labels = sample.labels.filter(|_| has_rows || sample.batch == 1);
        let labels = labels.map(|labels| (squeezed(&labels.shape()[1..]), labels.to_f32()));

        let mut scored = ScoredOutput::default();
        for row in 0..row_count {
            let own = Row { shape: &shape, values: row_of(&values, &shape, row) };
            let exact = reference.as_ref().map(|values| row_of(values, &shape, row));
            let labels = labels.as_ref().map(|(shape, values)| Row { shape, values: row_of(values, shape, row) });
            let tally = |labels| Tally::of_row(&own, exact, labels, self.label_offset);
            let (mut tally, class) = match tally(labels.as_ref()) {
                Ok(found) => found,
                Err(misfit) => {
                    scored.misfit.get_or_insert(misfit);
                    tally(None)?
                }
            };
            // `[anchors, 1]` is a score for each place, not one for each class.
            if !tally.fits_labels() && (holds_indices || matches!(row_shape, [_, 1])) {
                tally.forget_agreement();
            }
            tally.holds_indices = holds_indices;
            scored.rows.push((tally, class));
        }
        if let Some(reference) = reference.filter(|_| !holds_indices) {
            let real = row_count * shape.iter().product::<usize>();
            scored.closeness = Some(Closeness::of(output.shape(), has_rows, &values[..real], &reference[..real]));
        }
        Ok(scored)
    }
}

impl ScoredOutput {
    fn of_values(own: &Tensor, reference: &Tensor) -> Self {
        let difference = Difference::between(&own.to_f32(), &reference.to_f32());
        let tally = Tally { rows: 1, difference, holds_indices: holds_indices(own), ..Tally::default() };
        Self { rows: vec![(tally, None)], ..Self::default() }
    }

    fn of_pairs(own: &Tensor, reference: &Tensor, entries: usize) -> Self {
        let closeness = || Closeness::of(own.shape(), true, &own.to_f32(), &reference.to_f32());
        Self {
            entries: Some(Entries { all: entries, paired: own.shape()[0] }),
            closeness: (!holds_indices(own)).then(closeness),
            ..Self::of_values(own, reference)
        }
    }

    /// A spectrum has no columns to judge apart.
    fn of_spectra(own: &Tensor, reference: &Tensor) -> Self {
        Self { by_spectrum: true, closeness: Some(Closeness::default()), ..Self::of_values(own, reference) }
    }
}

fn holds_indices(output: &Tensor) -> bool {
    !output.elem().is_float() && !output.elem().is_quantized()
}

fn row_of<'a>(values: &'a [f32], shape: &[usize], row: usize) -> &'a [f32] {
    let len: usize = shape.iter().product();
    &values[row * len..][..len]
}

impl Scores {
    /// Fails once every output that has the labels' shape has met a label that is not among its classes.
    pub fn add(&mut self, sample: ScoredSample) -> Result<()> {
        let mut new_misfit = None;
        for (total, scored) in self.outputs.iter_mut().zip(sample.outputs) {
            if !total.has_misfit && scored.misfit.is_some() {
                total.has_misfit = true;
                new_misfit = scored.misfit.clone();
            }
            total.add(scored, &sample.groups);
        }
        match new_misfit {
            Some(misfit) if !self.outputs.iter().any(OutputScore::fits_labels) => Err(misfit),
            _ => Ok(()),
        }
    }

    /// Adds the totals of other samples, from the same scorer.
    pub fn merge(&mut self, other: &Self) {
        self.outputs.iter_mut().zip(&other.outputs).for_each(|(own, other)| own.merge(other));
    }

    /// Takes from a sample only how its reference's columns spread.
    pub fn add_spreads(&mut self, sample: ScoredSample) {
        for (total, scored) in self.outputs.iter_mut().zip(sample.outputs) {
            if let Some(closeness) = scored.closeness {
                total.closeness.get_or_insert_default().merge(closeness.only_for_spreads());
            }
        }
    }

    /// The output that the labels are for: of those that they fit, the one that gets most of them right.
    pub fn labelled(&self) -> Option<&OutputScore> {
        let fitting = self.outputs.iter().filter(|output| output.fits_labels());
        // Of equals, `max_by_key` takes the last.
        fitting.rev().max_by_key(|output| output.tally.most_right())
    }
}

impl OutputScore {
    fn add(&mut self, scored: ScoredOutput, groups: &[String]) {
        self.other_sizes += usize::from(scored.has_other_size);
        self.by_spectrum |= scored.by_spectrum;
        self.add_entries(scored.entries);
        for (row, (tally, class)) in scored.rows.into_iter().enumerate() {
            self.tally += tally;
            self.scatter.add(tally.difference.signal, tally.difference.noise);
            if let Some(class) = class {
                *self.classes.entry(class).or_default() += tally;
            }
            if let Some(group) = groups.get(row) {
                *self.groups.entry(group.clone()).or_default() += tally;
            }
        }
        if let Some(closeness) = scored.closeness {
            self.closeness.get_or_insert_default().merge(closeness);
        }
    }

    fn add_entries(&mut self, entries: Option<Entries>) {
        if let Some(Entries { all, paired }) = entries {
            let total = self.entries.get_or_insert_default();
            total.all += all;
            total.paired += paired;
        }
    }

    fn merge(&mut self, other: &Self) {
        self.tally += other.tally;
        self.scatter.merge(&other.scatter);
        self.other_sizes += other.other_sizes;
        self.by_spectrum |= other.by_spectrum;
        self.has_misfit |= other.has_misfit;
        self.add_entries(other.entries);
        for (&class, &tally) in &other.classes {
            *self.classes.entry(class).or_default() += tally;
        }
        for (group, &tally) in &other.groups {
            *self.groups.entry(group.clone()).or_default() += tally;
        }
        if let Some(closeness) = &other.closeness {
            self.closeness.get_or_insert_default().merge(closeness.clone());
        }
    }

    pub fn name(&self) -> &str {
        &self.about.name
    }

    pub fn fits_labels(&self) -> bool {
        !self.has_misfit && self.tally.fits_labels()
    }

    /// How far the SQNR on as many new samples may well lie below this one, in dB.
    pub fn sqnr_margin(&self) -> f64 {
        self.scatter.margin_db()
    }

    /// The standard error of the change in top-1, in points.
    pub fn top1_margin(&self) -> f64 {
        self.top1_step() * ((self.tally.gained + self.tally.lost()) as f64).sqrt()
    }

    /// What one answer weighs in top-1, in points.
    pub fn top1_step(&self) -> f64 {
        100.0 / self.tally.labelled.max(1) as f64
    }

    /// How many values were compared with the reference's.
    pub fn value_count(&self) -> usize {
        self.tally.difference.values
    }

    pub fn quality(&self, compared: bool) -> Quality {
        let mut tally = self.tally;
        if self.has_misfit {
            tally.forget_labels();
        }
        let has_fixed_order = self.closeness.as_ref().is_some_and(Closeness::has_columns_in_fixed_order);
        if !tally.fits_labels() && has_fixed_order && !self.about.may_hold_probabilities {
            tally.forget_agreement();
        }
        let has_no_pairs = self.entries.is_some_and(|entries| entries.all > 0 && tally.difference.values == 0);
        let was_ever_compared = compared && (self.other_sizes == 0 || tally.rows > 0) && !has_no_pairs;
        let mut quality = Quality::new(self.about.name.clone(), &tally, was_ever_compared);
        quality.other_sizes = self.other_sizes;
        quality.is_cache = self.about.is_cache;
        quality.by_spectrum = self.by_spectrum;
        if let Some(Entries { all, paired }) = self.entries.filter(|entries| entries.all > 0) {
            quality.matched = Some(100.0 * paired as f64 / all as f64);
            // Integers are paired only if they are equal.
            quality.equal = quality.equal.and(quality.matched);
        }
        if let Some((closeness, plain)) = self.closeness.as_ref().zip(quality.sqnr_db) {
            let part = closeness.worst_part(self.about.may_hold_probabilities).filter(|part| part.db < plain);
            quality.closeness_db = Some(part.as_ref().map_or(plain, |part| part.db));
            quality.worst_part = part.filter(|part| part.db < plain - NOTABLE_DB).map(|part| part.name);
        }
        quality
    }
}
