//! Evaluation: a model beside the one it was made from, on the same samples.

mod alignment;
mod clipping;
mod closeness;
mod display;
mod evaluation;
mod evidence;
mod interval;
mod language;
mod options;
mod scorer;
mod scoring;
mod tally;
mod varying;
mod warnings;

pub(crate) use alignment::aligned;
pub(crate) use closeness::{BROKEN_DB, CLOSE_DB, LEAST_MATCHED};
pub(crate) use display::decibels;
pub use evaluation::{Accuracy, Evaluation, Measured, Quality};
use evidence::{Evidence, RanOn, Setting, weights_checksum};
pub use language::Predictions;
pub use options::{EvalOptions, Thresholds};
pub(crate) use scorer::{Entries, OutputScore, Sample, Scorer, Scores};
use scoring::{Contender, Scoring};

use crate::machine::peak_memory_bytes;
use crate::{Compiler, Dataset, Machine, Model, Port, Samples};
use qcc_ir::diagnostic::{Error, Result};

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
        let Machine { cpu, backend, isa, threads, .. } = own.session.machine();
        let evidence = Evidence {
            setting: Setting {
                weights: contenders.iter().map(|contender| weights_checksum(contender.model)).collect(),
                class_names: own.samples.class_names().into(),
                has_labels: own.samples.has_labels(),
                label_offset: options.label_offset,
            },
            ran_on: RanOn { cpu, backend, isa, threads },
            model: measured.next().expect("the model under test is measured"),
            against: measured.next(),
            peak_memory_bytes: peak_memory_bytes(),
            data_warnings: own.samples.warnings().into(),
            thresholds: options.thresholds.clone(),
            totals,
        };
        let evaluation = evidence.into_evaluation()?;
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
