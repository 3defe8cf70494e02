//! Evaluation: a model beside the one it was made from, on the same samples.

mod alignment;
mod clipping;
mod closeness;
mod display;
mod evaluation;
mod interval;
mod language;
mod options;
mod scorer;
mod scoring;
mod tally;
mod varying;

pub(crate) use alignment::aligned;
pub(crate) use closeness::{BROKEN_DB, CLOSE_DB, LEAST_MATCHED};
pub(crate) use display::decibels;
pub use evaluation::{Accuracy, Evaluation, Measured, Quality};
pub use language::Predictions;
pub use options::{EvalOptions, Thresholds};
pub(crate) use scorer::{Entries, OutputScore, Sample, Scorer, Scores};
use scoring::{Contender, Scoring, Totals};
use tally::Tally;

use crate::machine::peak_memory_bytes;
use crate::{Compiler, Dataset, Model, Port, Samples};
use qcc_ir::diagnostic::{Error, Result, quoted};

const FORMAT_VERSION: u32 = 1;

impl Compiler {
    /// Measures `model` on `data`. A missed threshold is part of the result: see [`Evaluation::check`].
    pub fn evaluate(&self, model: &Model, data: &Dataset, options: &EvalOptions) -> Result<Evaluation> {
        let _span = tracing::info_span!("evaluate").entered();
        let aligned = options.against.as_ref().map(|other| aligned(model, other, data)).transpose()?;
        let (other, data) = aligned.as_ref().map_or((model, data), |(other, data)| (other, data));
        let contender = |model, as_run: &Model| -> Result<_> {
            let samples = data.samples(&as_run.inputs())?;
            Ok(Contender { model, session: self.session(as_run, &options.session)?, samples })
        };
        let own = contender(model, model)?;
        let against = options.against.as_ref().or(options.outputs.as_ref().map(|_| model));
        let against = against.map(|against| contender(against, other)).transpose()?;
        let given = options.outputs.as_ref().map(|outputs| given_outputs(outputs, data, model)).transpose()?;
        check_request(options, &own, against.as_ref())?;
        let scoring =
            Scoring { own: &own, given: given.as_ref(), against: against.as_ref(), label_offset: options.label_offset };
        let totals = scoring.run(self.progress())?;

        let contenders: Vec<_> = [Some(&own), against.as_ref()].into_iter().flatten().collect();
        let mut measured = measure(&contenders, options)?.into_iter();
        let quality = |name: String, tally: &Tally| Quality::new(name, tally, against.is_some());
        let class_name = |class: usize| {
            let label = usize::try_from(class as i64 - options.label_offset).ok();
            label.and_then(|label| own.samples.class_names().get(label).cloned()).unwrap_or_else(|| class.to_string())
        };
        let inputs = model.inputs();
        let scores = &totals.scores;
        let main = scores.labelled().or(scores.outputs.first());
        let classes = main.into_iter().flat_map(|main| &main.classes);
        let groups = main.into_iter().flat_map(|main| &main.groups);
        let mut evaluation = Evaluation {
            format_version: FORMAT_VERSION,
            machine: own.session.machine(),
            samples: totals.rows,
            model: measured.next().expect("the model under test is measured"),
            against: measured.next(),
            outputs: scores.outputs.iter().map(|output| output.quality(against.is_some())).collect(),
            main_output: main.map(|main| main.name().to_owned()),
            classes: worst_first(classes.map(|(&class, tally)| quality(class_name(class), tally))),
            groups: worst_first(groups.map(|(group, tally)| quality(group.clone(), tally))),
            clipped: totals
                .ranges
                .iter()
                .map(|range| (inputs[range.input].name.clone(), range.clipped_percent()))
                .collect(),
            predictions: totals.language.predictions(),
            peak_memory_bytes: peak_memory_bytes(),
            warnings: Vec::new(),
            thresholds: options.thresholds.clone(),
            missed: Vec::new(),
        };
        evaluation.missed = evaluation.find_missed()?;
        evaluation.warnings = warnings(&evaluation, &totals, &own.samples, options.label_offset);
        evaluation.warnings.iter().for_each(|warning| self.progress().warn(warning));
        Ok(evaluation)
    }
}

fn given_outputs(outputs: &Dataset, data: &Dataset, model: &Model) -> Result<Samples> {
    let count = |data: &Dataset, ports: &[Port]| Ok::<_, Error>(data.clone().limit(usize::MAX).samples(ports)?.len());
    let input_ports = model.inputs();
    let needed = count(data, &input_ports)?;
    // A file for each sample may hold any number of rows.
    let whole: Vec<_> = model.outputs().into_iter().map(|port| Port { is_whole: true, ..port }).collect();
    let output_ports = if count(outputs, &whole).is_ok_and(|files| files == needed) { whole } else { model.outputs() };
    let given = count(outputs, &output_ports)?;
    if given != needed {
        return Err(Error::data(format!("there are outputs for {given} samples, but the data has {needed}"))
            .with_help(
                "give the outputs of all the samples, in the data's order: joined along axis 0, or a file each",
            ));
    }
    Ok(outputs.clone().limit(data.samples(&input_ports)?.len()).samples(&output_ports)?.allow_non_finite())
}

/// Refuses now what could only be refused after all the samples had run.
fn check_request(options: &EvalOptions, own: &Contender, against: Option<&Contender>) -> Result<()> {
    let Thresholds { max_drop, min_sqnr, max_ms, .. } = options.thresholds;
    let problem = match against {
        _ if [max_drop, min_sqnr, max_ms].iter().flatten().any(|limit| limit.is_nan()) => {
            "a threshold must be a number"
        }
        None if max_drop.or(min_sqnr).is_some() => {
            "`--max-drop` and `--min-sqnr` need a model to compare with: give `--against`"
        }
        _ if max_drop.is_some() && !own.samples.has_labels() => return Err(max_drop_needs_labels()),
        _ if max_ms.is_some() && options.outputs.is_some() => {
            "`--max-ms` cannot apply to outputs that were made elsewhere"
        }
        Some(against)
            if against.samples.rows(0)? != own.samples.rows(0)? || against.samples.len() != own.samples.len() =>
        {
            "the two models take batches of different sizes: make them alike with `--shape`"
        }
        _ => return Ok(()),
    };
    Err(Error::options(problem))
}

pub(crate) fn max_drop_needs_labels() -> Error {
    Error::options("`--max-drop` needs labels; without them, use `--min-sqnr`")
}

pub(crate) fn labels_are_not_classes() -> Error {
    Error::options("`--max-drop` is about top-1, and the labels are not classes of any output")
        .with_help("use `--min-sqnr` for other tasks")
}

fn measure(contenders: &[&Contender], options: &EvalOptions) -> Result<Vec<Measured>> {
    let unmeasured =
        |contender: &&Contender| Measured { summary: contender.model.summary(), latency: None, memory_bytes: None };
    let mut measured: Vec<_> = contenders.iter().map(unmeasured).collect();
    if options.outputs.is_none() {
        let jobs = contenders.iter().map(|contender| Ok((&contender.session, contender.samples.get(0)?)));
        let jobs: Vec<_> = jobs.collect::<Result<_>>()?;
        let latencies = crate::session::time_in_turns(&jobs, options.timing)?;
        for ((measured, latency), (session, inputs)) in measured.iter_mut().zip(latencies).zip(&jobs) {
            measured.latency = Some(latency);
            measured.memory_bytes = Some(session.memory_bytes(inputs)?);
        }
    }
    Ok(measured)
}

fn worst_first(parts: impl Iterator<Item = Quality>) -> Vec<Quality> {
    let mut parts: Vec<_> = parts.collect();
    parts.sort_by(|a, b| {
        a.merit().iter().zip(b.merit()).fold(std::cmp::Ordering::Equal, |order, (a, b)| order.then(a.total_cmp(&b)))
    });
    parts
}

fn warnings(evaluation: &Evaluation, totals: &Totals, samples: &Samples, label_offset: i64) -> Vec<String> {
    let mut warnings = samples.warnings().to_vec();
    let classified = totals.scores.labelled().map(|output| &output.tally).filter(|tally| tally.is_classified());
    warnings.extend(classified.and_then(|tally| samples.class_count_warning(tally.classes, label_offset)));
    warnings.extend(
        totals.ranges.iter().filter_map(|range| range.warning(&evaluation.model.summary.inputs[range.input].name)),
    );
    if totals.has_calibration_samples {
        warnings.push(
            "the test data holds samples that the model was calibrated on, so these figures may flatter it".into(),
        );
    }
    if let Some((output, db)) = evaluation.least_close_output()
        && let Some(part) = &output.worst_part
        && db < CLOSE_DB
        && output.sqnr_db >= Some(CLOSE_DB)
    {
        let name = quoted(&output.name);
        warnings.push(format!("the SQNR of output {name} flatters it: for {part}, it is only {}", decibels(db)));
    }
    for output in &evaluation.outputs {
        let name = quoted(&output.name);
        if output.by_spectrum {
            warnings.push(format!(
                "the length of output {name} depends on values, so only its spectrum and length are compared"
            ));
        } else if output.other_sizes > 0 && output.matched.is_none() {
            let count = output.other_sizes;
            warnings.push(format!("output {name} differs in size on {count} of the samples, which are left out"));
        }
    }
    // Timings of equal models differ by a few percent.
    if let Some(ratio) = evaluation.speed_up().filter(|&ratio| ratio < 0.95) {
        warnings.push(format!(
            "the model is slower than the one it is compared with ({ratio:.2}x the speed); `qcc bench --profile` shows where the time goes"
        ));
    }
    if totals.scores.labelled().is_none() && evaluation.predictions.is_none() {
        match (samples.has_labels(), &evaluation.against) {
            (true, _) => warnings.push("the labels fit the shape of no output, so they were not used".into()),
            (false, None) => warnings.push("quality was not measured: give labels, or a model to compare with".into()),
            (false, Some(_)) => {}
        }
    }
    warnings
}
