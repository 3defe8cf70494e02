//! The evidence that an evaluation gives.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::evidence::Evidence;
use super::interval::paired_interval;
use super::tally::Tally;
use super::{LEAST_MATCHED, Predictions, Thresholds};
use crate::text::significant;
use crate::{Latency, Machine, Summary};
use qcc_ir::diagnostic::{Error, ErrorKind, Result, quoted};

/// Quality, speed, memory and size. Its `Display` is the text of `qcc eval`, and it serializes to that command's JSON.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The version of this layout.
    pub format_version: u32,
    /// What it ran on.
    pub machine: Machine,
    /// How many samples were scored.
    pub samples: usize,
    /// The model under test.
    pub model: Measured,
    /// The model that it was compared with.
    pub against: Option<Measured>,
    /// The quality of each output.
    pub outputs: Vec<Quality>,
    /// The name of the [main output](Self::main_output).
    pub(super) main_output: Option<String>,
    /// The quality by class, worst first, of the main output.
    pub classes: Vec<Quality>,
    /// The quality by group, likewise.
    pub groups: Vec<Quality>,
    /// Perplexity and divergence, if the model continues text.
    pub predictions: Option<Predictions>,
    /// For each quantized input, the percentage of values outside its range.
    pub clipped: BTreeMap<String, f64>,
    /// The most memory that the whole process has held, where the system tells.
    pub peak_memory_bytes: Option<u64>,
    /// What might make these figures mislead.
    pub warnings: Vec<String>,
    /// The limits that were asked for.
    pub thresholds: Thresholds,
    /// A sentence for each limit that was missed.
    pub missed: Vec<String>,
    #[serde(skip)]
    pub(super) evidence: Arc<Evidence>,
}

/// One model's costs.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Measured {
    /// What the file holds.
    #[serde(flatten)]
    pub summary: Summary,
    /// The time of one inference, unless another runtime's outputs were scored.
    pub latency: Option<Latency>,
    /// The memory that one inference needs at its peak, with the weights.
    pub memory_bytes: Option<u64>,
}

/// The quality of one output, class or group. Shares are percentages; a measure that does not apply is absent.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Quality {
    /// The name of the output, class or group.
    pub name: String,
    /// How many samples it covers.
    pub samples: usize,
    /// The model against the labels.
    #[serde(flatten)]
    pub accuracy: Accuracy,
    /// The other model against the labels.
    pub against: Option<Accuracy>,
    /// The model's top-1 less the other's, in points.
    pub top1_change: Option<f64>,
    /// A paired 95% confidence interval for that change.
    pub top1_change_interval: Option<[f64; 2]>,
    /// How often both models chose the same class, if the output is the scores of classes.
    pub agreement: Option<f64>,
    /// The other model's signal over the difference, in dB. JSON gives 999 for identical outputs.
    #[serde(serialize_with = "serialize_db")]
    pub sqnr_db: Option<f64>,
    /// The largest difference between the two models.
    pub max_error: Option<f64>,
    /// For an output, the lower of the SQNR and its worst column's or channel's, each taken against its own spread.
    #[serde(serialize_with = "serialize_db")]
    pub closeness_db: Option<f64>,
    /// That column or channel, in words, if it is notably worse than the SQNR.
    pub worst_part: Option<String>,
    /// How many values are the same in both models, if they are plain integers such as classes.
    pub equal: Option<f64>,
    /// On how many samples the two models gave different sizes.
    pub other_sizes: usize,
    /// For a list, such as a detector's, how many entries both models gave. The other figures are of those entries.
    pub matched: Option<f64>,
    /// Whether it is a signal of a length that the model computes, so that the figures are of its spectrum and length.
    pub by_spectrum: bool,
    /// Whether it is a key-value cache. Its noise shows in the other outputs, so no summary or threshold counts it.
    pub is_cache: bool,
}

/// One model against the labels.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Accuracy {
    /// How often the label is the best class.
    pub top1: Option<f64>,
    /// How often it is among the best five, where there are more than five.
    pub top5: Option<f64>,
    /// The root-mean-square error, where the labels are values.
    pub rmse: Option<f64>,
}

/// JSON has no infinity.
fn serialize_db<S: serde::Serializer>(db: &Option<f64>, serializer: S) -> Result<S::Ok, S::Error> {
    db.map(|db| db.clamp(-999.0, 999.0)).serialize(serializer)
}

fn percent(part: usize, whole: usize) -> f64 {
    100.0 * part as f64 / whole as f64
}

impl Quality {
    pub(super) fn new(name: String, tally: &Tally, compared: bool) -> Self {
        let classified = tally.is_classified();
        let [accuracy, against] = tally.scores.map(|score| Accuracy {
            top1: classified.then(|| percent(score.top1, tally.labelled)),
            top5: (classified && tally.classes > 5).then(|| percent(score.top5, tally.labelled)),
            rmse: (tally.valued_rows > 0).then(|| score.error.root_mean_square()),
        });
        let against = (compared && tally.fits_labels()).then_some(against);
        let top1_change =
            accuracy.top1.zip(against.as_ref().and_then(|against| against.top1)).map(|(new, old)| new - old);
        // The pixels or tokens of one sample are not independent trials.
        let interval = top1_change.filter(|_| tally.labelled <= tally.rows);
        let interval = interval.map(|_| paired_interval(tally.gained, tally.lost(), tally.labelled));
        Self {
            name,
            samples: tally.rows,
            accuracy,
            against,
            top1_change,
            top1_change_interval: interval.map(|ends| ends.map(|end| 100.0 * end)),
            agreement: (tally.compared > 0 && tally.valued_rows == 0).then(|| percent(tally.agreed, tally.compared)),
            sqnr_db: compared.then(|| tally.difference.sqnr_db()),
            max_error: compared.then_some(tally.difference.largest),
            closeness_db: None,
            worst_part: None,
            other_sizes: 0,
            matched: None,
            by_spectrum: false,
            is_cache: false,
            equal: (compared && tally.holds_indices && tally.difference.values > 0)
                .then(|| percent(tally.difference.equal, tally.difference.values)),
        }
    }

    /// Lower is worse: the greatest loss first, then the noisiest, then the least accurate.
    pub(super) fn merit(&self) -> [f64; 4] {
        let error = self.accuracy.rmse.map(|rmse| -rmse);
        [self.top1_change, self.sqnr_db, self.accuracy.top1, error].map(|measure| measure.unwrap_or(0.0))
    }
}

impl Evaluation {
    /// The output that the labels are for, or else the first. If they fit several, it is the one that gets most right.
    pub fn main_output(&self) -> Option<&Quality> {
        self.outputs.iter().find(|output| Some(&output.name) == self.main_output.as_ref())
    }

    pub(crate) fn judged_outputs(&self) -> impl Iterator<Item = &Quality> {
        self.outputs.iter().filter(|output| !output.is_cache)
    }

    /// The output with the lowest [closeness](Quality::closeness_db).
    pub fn least_close_output(&self) -> Option<(&Quality, f64)> {
        let measured = self.judged_outputs().filter_map(|output| Some((output, output.closeness_db?)));
        measured.min_by(|a, b| a.1.total_cmp(&b.1))
    }

    /// The list with the fewest [matched](Quality::matched) entries.
    pub(crate) fn least_matched_output(&self) -> Option<(&Quality, f64)> {
        let measured = self.outputs.iter().filter_map(|output| Some((output, output.matched?)));
        measured.min_by(|a, b| a.1.total_cmp(&b.1))
    }

    /// The output with the lowest SQNR.
    pub fn noisiest_output(&self) -> Option<(&Quality, f64)> {
        let measured = self.judged_outputs().filter_map(|output| Some((output, output.sqnr_db?)));
        measured.min_by(|a, b| a.1.total_cmp(&b.1))
    }

    /// The other model's median latency over this one's.
    pub fn speed_up(&self) -> Option<f64> {
        Some(self.against.as_ref()?.latency.as_ref()?.median_ms / self.model.latency.as_ref()?.median_ms)
    }

    /// Fails, with [`ErrorKind::Threshold`], if a limit was missed.
    pub fn check(&self) -> Result<()> {
        if self.missed.is_empty() { Ok(()) } else { Err(Error::new(ErrorKind::Threshold, self.missed.join("; "))) }
    }

    pub(super) fn find_missed(&self) -> Result<Vec<String>> {
        let Thresholds { max_drop, min_sqnr, max_ms, max_bytes } = self.thresholds;
        let mut missed = Vec::new();
        if let Some(limit) = max_drop {
            let change =
                self.main_output().and_then(|output| output.top1_change).ok_or_else(super::labels_are_not_classes)?;
            // A drop of exactly the limit must pass, whatever the subtraction rounds to.
            if -change > limit + 1e-9 {
                missed.push(format!("top-1 fell by {:.2} points, and `--max-drop` is {limit}", -change));
            }
        }
        if let Some((limit, (output, db))) = min_sqnr.zip(self.noisiest_output()).filter(|(limit, (_, db))| db < limit)
        {
            missed.push(format!(
                "output {} has an SQNR of {db:.1} dB, and `--min-sqnr` is {limit}",
                quoted(&output.name)
            ));
        }
        if let Some(limit) = min_sqnr {
            let lacks_entries = |output: &&Quality| output.matched.is_some_and(|matched| matched < LEAST_MATCHED);
            for output in self.judged_outputs().filter(|output| output.sqnr_db.is_none() || lacks_entries(output)) {
                let name = quoted(&output.name);
                missed.push(format!("too little of output {name} matches the other model's for `--min-sqnr {limit}`"));
            }
        }
        let median = self.model.latency.as_ref().map(|latency| latency.median_ms);
        if let Some((limit, median)) = max_ms.zip(median).filter(|(limit, median)| median > limit) {
            missed.push(format!("the median latency is {} ms, and `--max-ms` is {limit}", significant(median)));
        }
        let size = self.model.summary.size_bytes();
        if let Some(limit) = max_bytes.filter(|&limit| size > limit) {
            missed.push(format!("the model takes {size} bytes, and `--max-bytes` is {limit}"));
        }
        Ok(missed)
    }
}
