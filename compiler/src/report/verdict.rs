//! The few sentences at the top of the page.

use qcc_ir::diagnostic::quoted;
use serde::Serialize;

use crate::Evaluation;
use crate::eval::{BROKEN_DB, CLOSE_DB, LEAST_MATCHED, decibels};

/// A loss of top-1 up to this many points is what int8 usually costs.
const USUAL_DROP: f64 = 1.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Good,
    Doubt,
    Bad,
}

#[derive(Serialize)]
pub(super) struct Verdict {
    level: Level,
    pub headline: &'static str,
    findings: Vec<(Level, String)>,
}

impl Verdict {
    pub fn on(evaluation: &Evaluation) -> Self {
        let mut findings: Vec<_> = evaluation.missed.iter().map(|missed| (Level::Bad, missed.clone())).collect();
        findings.extend(accuracy(evaluation));
        findings.extend(closeness(evaluation));
        findings.extend(matches(evaluation));
        findings.extend(costs(evaluation));
        findings.push(match evaluation.model.summary.float_ops.len() {
            0 => (Level::Good, "it is integer-only".into()),
            count => (Level::Doubt, format!("{count} of its nodes compute in float")),
        });
        findings.extend(evaluation.warnings.iter().map(|warning| (Level::Doubt, warning.clone())));
        let worst = findings.iter().map(|(level, _)| *level).max().unwrap_or(Level::Good);
        let (level, headline) = match worst {
            _ if !evaluation.missed.is_empty() => (Level::Bad, "It misses a threshold"),
            Level::Bad if !evaluation.thresholds.any() => (worst, "It is measurably worse than the float model"),
            Level::Good if evaluation.thresholds.any() => (worst, "It meets the thresholds"),
            _ if evaluation.thresholds.any() => (Level::Doubt, "It meets the thresholds, with points to check"),
            Level::Good => (worst, "It stays close to the float model"),
            _ => (worst, "There are points to check"),
        };
        Self { level, headline, findings }
    }
}

fn closeness(evaluation: &Evaluation) -> Option<(Level, String)> {
    let (output, db) = evaluation.least_close_output()?;
    // Where labels judge that very output, top-1 has the last word.
    let level = match db {
        CLOSE_DB.. => Level::Good,
        _ if db >= BROKEN_DB || output.top1_change.is_some() => Level::Doubt,
        _ => Level::Bad,
    };
    Some((level, format!("the furthest from float is {}: {}", output.place_of_worst_part(), decibels(db))))
}

fn matches(evaluation: &Evaluation) -> Option<(Level, String)> {
    let (output, matched) = evaluation.least_matched_output()?;
    let level = if matched >= LEAST_MATCHED { Level::Good } else { Level::Bad };
    Some((level, format!("both models give {matched:.0}% of the entries of output {}", quoted(&output.name))))
}

fn accuracy(evaluation: &Evaluation) -> Option<(Level, String)> {
    let output = evaluation.main_output()?;
    let change = output.top1_change?;
    let is_certain = output.top1_change_interval.is_none_or(|[_, high]| high < 0.0);
    let level = match (-change > USUAL_DROP, is_certain) {
        (false, _) => Level::Good,
        (true, false) => Level::Doubt,
        (true, true) => Level::Bad,
    };
    Some((level, format!("top-1 changes by {}", output.change_text()?)))
}

fn costs(evaluation: &Evaluation) -> Option<(Level, String)> {
    let (speed, float_size) = (evaluation.speed_up()?, evaluation.against.as_ref()?.summary.size_bytes());
    let size = 100.0 * evaluation.model.summary.size_bytes() as f64 / float_size.max(1) as f64;
    let level = if speed >= 1.0 && size <= 100.0 { Level::Good } else { Level::Doubt };
    Some((level, format!("it runs at {speed:.2}x the speed, in {size:.0}% of the size")))
}
