//! The stages that measure the result, and mend it or say what is wrong.

use qcc_ir::Graph;
use qcc_ir::diagnostic::{Error, ErrorKind, Result};
use qcc_passes::Context;

use super::Builtin;
use crate::quantize::job::{Goal, Job};
use crate::quantize::provenance::{LayerCounts, float_reasons};
use crate::quantize::{Mode, repair, target};

pub(in crate::quantize) const CHECK: Builtin = Builtin {
    name: "check",
    summary: "Measures each output against the source's, on the samples that were set aside",
    applies: |_, job| job.judge.is_some(),
    run: |graph, job, _| {
        let Some(judge) = &job.judge else { return Ok(()) };
        match judge.check_with_remarks(graph) {
            Ok(check) => job.check = Some(check),
            // The back end that calibrated may run floats alone, and the model may be right all the same.
            Err(error) if error.kind() == ErrorKind::Unsupported && !job.options.has_quality_target() => {
                job.warn(format!("the result could not be checked: {error}"));
            }
            Err(error) => return Err(error),
        }
        Ok(())
    },
};

pub(super) const RAISE_PRECISION: Builtin = Builtin {
    name: "raise-precision",
    summary: "Where an output falls short, raises the layers that cost least to mend it, or names the tensor at fault",
    applies: |_, job| repair::is_needed(job),
    run: |graph, job, _| repair::mend(job, graph),
};

pub(super) const CHECK_TARGET: Builtin = Builtin {
    name: "check-target",
    summary: "Names the nodes that the target will refuse or run slowly, and those in float where none may be",
    applies: |_, job| job.goal != Goal::Simulation,
    run: check_target,
};

fn check_target(graph: &mut Graph, job: &mut Job<'_>, _: &mut Context) -> Result<()> {
    if job.config.wants_all_integer() {
        let floats = float_reasons(graph, &job.remarks);
        if !floats.is_empty() {
            let floats = floats.join("\n  ");
            let message = format!("the result must be integer-only, but these nodes compute in float:\n  {floats}");
            return Err(
                Error::new(ErrorKind::Unsupported, message).with_help("--cut-at NAMES leaves out the end of a model")
            );
        }
    }
    if job.mode() != Mode::Static && LayerCounts::of(graph, &job.remarks).is_empty() {
        job.warn("the model has no float weights to quantize");
    }
    if let Some(warning) = target::refusals(job, graph) {
        job.warn(warning);
    }
    let was_run = job.options.session.is_on_cpu() && job.check.as_ref().is_some_and(|check| check.raised.is_empty());
    if target::name(job.options) == "cpu" && !was_run {
        match job.calibration.as_ref().and_then(|samples| samples.with_first_shapes(graph).ok()) {
            Some(sized) => job.compiler.warn_of_slow_nodes(&sized),
            None => job.compiler.warn_of_slow_nodes(graph),
        }
    }
    Ok(())
}
