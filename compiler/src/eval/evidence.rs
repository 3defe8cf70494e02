//! The sums that an evaluation's figures follow from. Those of several parts of a data set add up.

use std::sync::Arc;

use qcc_ir::diagnostic::{Error, Result};
use serde::{Deserialize, Serialize};

use super::scoring::Totals;
use super::tally::Tally;
use super::warnings::warnings;
use super::{Evaluation, Measured, Quality, Thresholds};
use crate::{Machine, Model};

/// The version of an evaluation's JSON.
const FORMAT_VERSION: u32 = 1;

/// What [`Evaluation::to_bytes`] starts with. The last byte is the version of what follows.
const MAGIC: &[u8] = b"qcc evaluation\x01";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Evidence {
    pub setting: Setting,
    pub ran_on: RanOn,
    pub model: Measured,
    pub against: Option<Measured>,
    pub peak_memory_bytes: Option<u64>,
    pub data_warnings: Vec<String>,
    pub thresholds: Thresholds,
    pub totals: Totals,
}

/// What evaluations must share to be merged.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Setting {
    /// A checksum for the model, and one for any that it is compared with.
    pub weights: Vec<u32>,
    pub class_names: Vec<String>,
    pub has_labels: bool,
    pub label_offset: i64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct RanOn {
    pub cpu: String,
    pub backend: String,
    pub isa: String,
    pub threads: usize,
}

/// A checksum of a model's constants and grids, in any order.
pub(super) fn weights_checksum(model: &Model) -> u32 {
    let mut sum = 0u32;
    for graph in model.graph().with_all_bodies() {
        for value in graph.live_order().into_iter().flat_map(|id| graph.results(id)) {
            let values = graph.constant(value).map_or(0, |tensor| crc32fast::hash(tensor.bytes()));
            let scale = graph.ty(value).elem.per_tensor_grid().map_or(0, |grid| grid.scale().to_bits());
            sum = sum.wrapping_add(values).wrapping_add(scale);
        }
    }
    sum
}

impl Evaluation {
    /// Adds an evaluation of the same models on other samples. The figures are then those of all the samples together.
    ///
    /// The times, the machine and the thresholds stay this one's.
    pub fn merge(&mut self, other: &Self) -> Result<()> {
        let (mut merged, other) = (Evidence::clone(&self.evidence), &*other.evidence);
        merged.check_alike(other)?;
        merged.totals.merge(&other.totals);
        merged.peak_memory_bytes = merged.peak_memory_bytes.max(other.peak_memory_bytes);
        for warning in &other.data_warnings {
            if !merged.data_warnings.contains(warning) {
                merged.data_warnings.push(warning.clone());
            }
        }
        *self = merged.into_evaluation()?;
        Ok(())
    }

    /// The evaluation with the sums behind it, so that another process can [merge](Self::merge) it.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = MAGIC.to_vec();
        rmp_serde::encode::write_named(&mut bytes, &*self.evidence).map_err(Error::data)?;
        let checksum = crc32fast::hash(&bytes);
        bytes.extend(checksum.to_le_bytes());
        Ok(bytes)
    }

    /// Reads what [`to_bytes`](Self::to_bytes) gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let whole =
            bytes.split_last_chunk().filter(|(rest, checksum)| crc32fast::hash(rest).to_le_bytes() == **checksum);
        let (whole, _) = whole.ok_or_else(|| Error::data("these bytes are not a whole evaluation"))?;
        let body = whole.strip_prefix(MAGIC).ok_or_else(|| {
            Error::data("this evaluation is from a newer qcc").with_help("use one release in all the processes")
        })?;
        rmp_serde::from_slice::<Evidence>(body).map_err(Error::data)?.into_evaluation()
    }
}

impl Evidence {
    fn check_alike(&self, other: &Self) -> Result<()> {
        let (own, setting) = (&self.setting, &other.setting);
        let [outputs, other_outputs] = [self, other].map(|it| it.totals.scores.outputs.iter().map(|it| it.name()));
        let (cause, help) = if own.weights != setting.weights || !outputs.eq(other_outputs) {
            ("are of different models", "give every part the same model, and the same one to compare with")
        } else if own.has_labels != setting.has_labels {
            ("differ in whether they had labels", "give every part labels, or none")
        } else if own.class_names != setting.class_names || own.label_offset != setting.label_offset {
            ("number the classes differently", "give every part the same `--classes` and `--label-offset`")
        } else {
            return Ok(());
        };
        Err(Error::data(format!("the evaluations cannot be merged, since they {cause}")).with_help(help))
    }

    fn class_name(&self, class: usize) -> String {
        let label = usize::try_from(class as i64 - self.setting.label_offset).ok();
        label.and_then(|label| self.setting.class_names.get(label).cloned()).unwrap_or_else(|| class.to_string())
    }

    pub fn into_evaluation(self) -> Result<Evaluation> {
        let is_compared = self.against.is_some();
        let quality = |name: String, tally: &Tally| Quality::new(name, tally, is_compared);
        let Totals { rows, scores, ranges, language, .. } = &self.totals;
        let main = scores.labelled().or(scores.outputs.first());
        let classes = main.into_iter().flat_map(|main| &main.classes);
        let groups = main.into_iter().flat_map(|main| &main.groups);
        let inputs = &self.model.summary.inputs;
        let RanOn { cpu, backend, isa, threads } = &self.ran_on;
        let mut evaluation = Evaluation {
            format_version: FORMAT_VERSION,
            machine: Machine { cpu: cpu.clone(), ..Machine::new(backend, isa, *threads) },
            samples: *rows,
            model: self.model.clone(),
            against: self.against.clone(),
            outputs: scores.outputs.iter().map(|output| output.quality(is_compared)).collect(),
            main_output: main.map(|main| main.name().to_owned()),
            classes: worst_first(classes.map(|(&class, tally)| quality(self.class_name(class), tally))),
            groups: worst_first(groups.map(|(group, tally)| quality(group.clone(), tally))),
            clipped: ranges.iter().map(|range| (inputs[range.input].name.clone(), range.clipped_percent())).collect(),
            predictions: language.predictions(),
            peak_memory_bytes: self.peak_memory_bytes,
            warnings: Vec::new(),
            thresholds: self.thresholds.clone(),
            missed: Vec::new(),
            evidence: Arc::new(self),
        };
        evaluation.missed = evaluation.find_missed()?;
        evaluation.warnings = warnings(&evaluation);
        Ok(evaluation)
    }
}

fn worst_first(parts: impl Iterator<Item = Quality>) -> Vec<Quality> {
    let mut parts: Vec<_> = parts.collect();
    parts.sort_by(|a, b| {
        a.merit().iter().zip(b.merit()).fold(std::cmp::Ordering::Equal, |order, (a, b)| order.then(a.total_cmp(&b)))
    });
    parts
}
