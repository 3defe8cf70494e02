//! An evaluation as tables.

use std::fmt;

use super::{Accuracy, Evaluation, Measured, Quality};
use crate::PortSummary;
use crate::text::{Columns, byte_size, shortened, significant};
use qcc_ir::diagnostic::{listed, quoted};

/// How many of the worst classes and groups the text shows.
const WORST: usize = 5;

/// A heading and rows of cells, for the terminal or a page.
pub(crate) type Table = Vec<Vec<String>>;

fn percent(share: f64) -> String {
    format!("{share:.2}%")
}

pub(crate) fn decibels(db: f64) -> String {
    if db == f64::INFINITY { "identical".into() } else { format!("{db:.1} dB") }
}

/// Drops the columns, after the first, that have nothing below their heading.
fn without_empty_columns(table: Table) -> Table {
    let is_kept = |column: usize| column == 0 || table.iter().skip(1).any(|row| !row[column].is_empty());
    let kept: Vec<_> = (0..table[0].len()).filter(|&column| is_kept(column)).collect();
    table.iter().map(|row| kept.iter().map(|&column| row[column].clone()).collect()).collect()
}

impl Quality {
    /// Such as ``output `boxes`, column 4``.
    pub(crate) fn place_of_worst_part(&self) -> String {
        let output = format!("output {}", quoted(&shortened(&self.name)));
        match &self.worst_part {
            Some(part) => format!("{output}, {part}"),
            None => output,
        }
    }

    pub(crate) fn change_text(&self) -> Option<String> {
        let interval = self.top1_change_interval.map(|[low, high]| format!(" (95%: {low:+.2} to {high:+.2})"));
        self.top1_change.map(|change| format!("{change:+.2} points{}", interval.unwrap_or_default()))
    }
}

impl Evaluation {
    /// What to call the other model and this one.
    pub(crate) fn headings(&self) -> [String; 2] {
        let name = |measured: &Measured| {
            Some(std::path::Path::new(measured.summary.file.as_ref()?).file_name()?.display().to_string())
        };
        let own = if self.model.latency.is_some() { name(&self.model) } else { Some("given outputs".into()) };
        [self.against.as_ref().and_then(name).unwrap_or("float".into()), own.unwrap_or("quantized".into())]
    }

    /// The two models side by side.
    pub(crate) fn comparison(&self) -> Table {
        let [other, own] = self.headings();
        let mut table = vec![vec![String::new(), other, own, String::new()]];
        let mut row = |title: &str, other: Option<String>, own: Option<String>, note: Option<String>| {
            table.extend(
                own.map(|own| vec![title.to_owned(), other.unwrap_or_default(), own, note.unwrap_or_default()]),
            );
        };
        if let Some(output) = self.main_output() {
            let mut accuracy = |title, text: &dyn Fn(&Accuracy) -> Option<String>, note| {
                row(title, output.against.as_ref().and_then(text), text(&output.accuracy), note);
            };
            accuracy("top-1", &|accuracy| accuracy.top1.map(percent), output.change_text());
            accuracy("top-5", &|accuracy| accuracy.top5.map(percent), None);
            accuracy("RMS error", &|accuracy| accuracy.rmse.map(significant), None);
            row("agreement", None, output.agreement.map(percent), None);
        }
        if let Some(predictions) = &self.predictions {
            let note = format!("over {} tokens", predictions.tokens);
            let [other, own] =
                [predictions.against_perplexity, Some(predictions.perplexity)].map(|x| x.map(significant));
            row("perplexity", other, own, Some(note));
            row("divergence", None, predictions.divergence.map(significant), Some("of the next token, in nats".into()));
        }
        let lowest = (self.judged_outputs().count() > 1).then(|| "the lowest of the outputs".into());
        row("SQNR", None, self.noisiest_output().map(|(_, db)| decibels(db)), lowest);
        if let Some((output, db)) = self.least_close_output() {
            row("closeness", None, Some(decibels(db)), Some(output.place_of_worst_part()));
        }
        if let Some((output, matched)) = self.least_matched_output() {
            let note = format!("of the entries of output {}", quoted(&shortened(&output.name)));
            row("matched", None, Some(percent(matched)), Some(note));
        }
        let mut cost = |title, text: &dyn Fn(&Measured) -> Option<String>, note| {
            row(title, self.against.as_ref().and_then(text), text(&self.model), note);
        };
        let share = |size: &dyn Fn(&Measured) -> Option<u64>| {
            let (own, other) = (size(&self.model)?, size(self.against.as_ref()?)?.max(1));
            Some(format!("{:.0}%", 100.0 * own as f64 / other as f64))
        };
        let latency = |model: &Measured| Some(format!("{} ms", significant(model.latency.as_ref()?.median_ms)));
        cost("latency", &latency, self.speed_up().map(|ratio| format!("{ratio:.2}x the speed")));
        cost("peak memory", &|model| model.memory_bytes.map(byte_size), share(&|model| model.memory_bytes));
        cost(
            "size",
            &|model| Some(byte_size(model.summary.size_bytes())),
            share(&|model| Some(model.summary.size_bytes())),
        );
        cost("inputs", &|model| Some(types(&model.summary.inputs)), None);
        cost("outputs", &|model| Some(types(&model.summary.outputs)), None);
        cost("float nodes", &|model| Some(model.summary.float_ops.len().to_string()), float_note(&self.model));
        without_empty_columns(table)
    }

    /// Tables by output, class and group, of at most `limit` classes or groups.
    pub(crate) fn breakdowns(&self, limit: usize) -> Vec<Table> {
        let outputs: Vec<_> = self.judged_outputs().cloned().collect();
        let outputs = if outputs.len() > 1 { &outputs[..] } else { &[] };
        let parts = [("output", outputs, usize::MAX), ("class", &self.classes, limit), ("group", &self.groups, limit)];
        let parts = parts.into_iter().filter(|(_, rows, _)| !rows.is_empty());
        parts.map(|(title, rows, limit)| breakdown(title, rows, limit)).collect()
    }
}

fn float_note(model: &Measured) -> Option<String> {
    match &model.summary.float_ops[..] {
        [] => Some("integer-only".into()),
        few @ ([_] | [_, _] | [_, _, _]) => Some(listed(few.iter().map(|name| shortened(name)))),
        _ => Some("`qcc inspect --json` lists them".into()),
    }
}

fn types(ports: &[PortSummary]) -> String {
    let mut types: Vec<_> = ports.iter().map(|port| port.dtype.as_str()).collect();
    types.sort_unstable();
    types.dedup();
    types.join(", ")
}

fn breakdown(title: &str, rows: &[Quality], limit: usize) -> Table {
    let title = if rows.len() > limit { format!("{title} (worst {limit} of {})", rows.len()) } else { title.into() };
    let headings = [
        &title,
        "samples",
        "top-1",
        "change",
        "RMS error",
        "agreement",
        "equal",
        "matched",
        "SQNR",
        "closeness",
        "largest error",
    ];
    let cells = |row: &Quality| {
        let cells = [
            Some(shortened(&row.name)),
            Some(row.samples.to_string()),
            row.accuracy.top1.map(percent),
            row.top1_change.map(|change| format!("{change:+.2}")),
            row.accuracy.rmse.map(significant),
            row.agreement.map(percent),
            row.equal.map(percent),
            row.matched.map(percent),
            row.sqnr_db.map(decibels),
            row.closeness_db.map(decibels),
            row.max_error.map(significant),
        ];
        cells.map(Option::unwrap_or_default).to_vec()
    };
    without_empty_columns(
        [headings.map(str::to_owned).to_vec()].into_iter().chain(rows.iter().take(limit).map(cells)).collect(),
    )
}

fn columns(table: Table, numeric: std::ops::Range<usize>) -> Columns {
    let mut columns = Columns::numeric(numeric);
    table.into_iter().for_each(|row| columns.row(row));
    columns
}

impl fmt::Display for Evaluation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} samples; {}\n", self.samples, self.machine)?;
        columns(self.comparison(), 1..2 + usize::from(self.against.is_some())).fmt(f)?;
        self.breakdowns(WORST).into_iter().try_for_each(|table| write!(f, "\n{}", columns(table, 1..usize::MAX)))
    }
}
