//! Measuring a quantized model against its source, on samples that set no range.

mod finds;
mod judge;
mod kept;

use std::fmt;

pub(super) use judge::Judge;
use qcc_ir::diagnostic::quoted;

use crate::Quality;
use crate::eval::{Entries, Scores, decibels};

/// How close a quantized model is to its source. Its `Display` is what `qcc quantize` prints.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Check {
    /// How many samples it was measured on.
    pub samples: usize,
    /// Whether none of them set a range. With fewer than four samples, none can be spared.
    pub is_on_unseen_samples: bool,
    /// The quality of each output. A key-value cache is left out: its noise shows in what the model makes of it.
    pub outputs: Vec<Quality>,
    /// A line for each layer whose precision was raised.
    pub raised: Vec<String>,
    /// How a quality target was met.
    pub(crate) quality: Option<String>,
    /// For each output, how far its figures may be off by chance.
    pub(super) margins: Vec<Margin>,
    /// The position of the output that the labels are for.
    pub(super) labelled: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Margin {
    pub db: f64,
    pub top1_points: f64,
    /// What one answer weighs, in points.
    pub top1_step: f64,
    /// How many values the output's figures rest on.
    pub values: usize,
    pub entries: Option<Entries>,
}

impl Check {
    fn new(scores: &Scores, samples: usize, is_on_unseen_samples: bool) -> Self {
        let margin = |output: &crate::eval::OutputScore| Margin {
            db: output.sqnr_margin(),
            top1_points: output.top1_margin(),
            top1_step: output.top1_step(),
            values: output.value_count(),
            entries: output.entries,
        };
        let labelled = scores.labelled().map(|labelled| labelled.name());
        Self {
            samples,
            is_on_unseen_samples,
            outputs: scores.outputs.iter().map(|output| output.quality(true)).collect(),
            raised: Vec::new(),
            quality: None,
            margins: scores.outputs.iter().map(margin).collect(),
            labelled: scores.outputs.iter().position(|output| Some(output.name()) == labelled),
        }
    }

    fn heading(&self) -> String {
        let samples = if self.samples == 1 { "1 sample".into() } else { format!("{} samples", self.samples) };
        let kind = if self.is_on_unseen_samples { "that set no range" } else { "that also set its ranges" };
        format!("closeness to float, on {samples} {kind}")
    }

    /// The heading, and a line for each output.
    pub(super) fn figures(&self) -> Vec<String> {
        [self.heading()].into_iter().chain(self.outputs.iter().map(figure)).collect()
    }
}

/// Such as `` `y` 31.2 dB (column 1; plain SQNR 49.0 dB) ``.
pub(super) fn figure(output: &Quality) -> String {
    let name = quoted(&output.name);
    let figure = match (output.equal, output.closeness_db.zip(output.sqnr_db), &output.worst_part) {
        (Some(equal), ..) => return format!("{name} {equal:.1}% equal"),
        (_, Some((closeness, plain)), Some(part)) => {
            format!("{name} {} (for {part}; plain SQNR {})", decibels(closeness), decibels(plain))
        }
        (_, Some((closeness, _)), None) => format!("{name} {}", decibels(closeness)),
        _ => format!("{name} could not be compared"),
    };
    match (output.matched, output.other_sizes) {
        _ if output.by_spectrum => format!("{figure}, by its spectrum and length"),
        (Some(matched), _) => format!("{figure}; {matched:.1}% of its entries are found by both models"),
        (None, 0) => figure,
        (None, count) => format!("{figure}; its size differs from float's on {count} of the samples"),
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        writeln!(f, "{}:", self.heading())?;
        let listed = if self.outputs.len() > 2 * SHOWN { SHOWN } else { self.outputs.len() };
        let (first, rest) = self.outputs.split_at(listed);
        for output in first {
            writeln!(f, "  {}", figure(output))?;
        }
        let closeness = |output: &Quality| output.closeness_db.unwrap_or(f64::INFINITY);
        if let Some(worst) = rest.iter().min_by(|a, b| closeness(a).total_cmp(&closeness(b))) {
            writeln!(f, "  and {} more outputs, of which the least close is {}", rest.len(), figure(worst))?;
        }
        if !self.raised.is_empty() {
            writeln!(f, "raised to get there:")?;
        }
        for line in self.raised.iter().take(SHOWN) {
            writeln!(f, "  {line}")?;
        }
        if self.raised.len() > SHOWN {
            writeln!(f, "  and {} more, which `--write-recipe` saves", self.raised.len() - SHOWN)?;
        }
        Ok(())
    }
}
