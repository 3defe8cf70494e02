//! The stages that take a prepared float graph to integers.

use qcc_ir::Graph;
use qcc_ir::diagnostic::{Error, Result, listed};
use qcc_passes::quantize::{
    Compress, Compression, Config, Dedupe, FreezeRanges, InsertFakeQuant, Lower, LowerRecurrent, MissingRanges,
    Observations, RoundWeights, observe,
};
use qcc_passes::{Context, PassError};

use super::{Builtin, has_ranges, read};
use crate::quantize::job::{Goal, Job};
use crate::quantize::{Mode, Repair};

pub(crate) const INSERT_FAKE_QUANT: Builtin = Builtin {
    name: "insert-fake-quant",
    summary: "Inserts fake-quant on weights, arithmetic results, and model inputs and constants",
    applies: has_ranges,
    run: |graph, job, context| Ok(context.run(&InsertFakeQuant::new(job.config()), graph)?),
};

/// Raising a layer only takes ranges away, so the trials of a repair need no new statistics.
pub(super) const CALIBRATE: Builtin = Builtin {
    name: "calibrate",
    summary: "Runs the samples in float, and gathers statistics of each tensor and layer",
    applies: |_, job| job.plan.has_ranges && job.observations.is_none(),
    run: calibrate,
};

fn calibrate(graph: &mut Graph, job: &mut Job<'_>, _: &mut Context) -> Result<()> {
    if job.options.repairs(Repair::Search) {
        job.repairs.push(Repair::Search);
    }
    let mut observations = Observations::default();
    if let Some(samples) = job.samples() {
        let compensates = job.options.repairs(Repair::Compensate);
        observations = observe(graph, samples, job.quantizer(), compensates)?;
        if compensates {
            job.repairs.push(Repair::Compensate);
        }
        if job.has_trained_grids {
            let gaps = observations.profile.len();
            job.warn(format!(
                "the model's own grids are kept; the calibration data fills only the {gaps} ranges that it lacks"
            ));
        }
    }
    if let Some(profile) = &job.options.profile {
        profile.add_to(&mut observations.profile, job, graph)?;
        let is_skipped = |repair: &Repair| job.options.repairs(*repair) && !job.repairs.contains(repair);
        let skipped: Vec<_> = [Repair::Equalize, Repair::Compensate].into_iter().filter(is_skipped).collect();
        if !skipped.is_empty() {
            let names = listed(skipped.into_iter().map(Repair::name));
            job.warn(format!("with a profile, these repairs are skipped: {names}; --calib alone makes them all"));
        }
    }
    job.observations = Some(observations);
    Ok(())
}

pub(super) const FREEZE_RANGES: Builtin = Builtin {
    name: "freeze-ranges",
    summary: "Chooses each activation's grid from its statistics",
    applies: has_ranges,
    run: |graph, job, context| {
        let Some(observations) = &job.observations else { return Ok(()) };
        let pass = FreezeRanges::new(job.config(), &observations.profile).with_quantizer(job.quantizer());
        match context.run(&pass, graph) {
            Err(PassError::Failed { cause, .. }) if cause.is::<MissingRanges>() => Err(lack_of_ranges(graph, cause)),
            outcome => Ok(outcome?),
        }
    },
};

fn lack_of_ranges(graph: &Graph, cause: impl std::fmt::Display) -> Error {
    const GIVE_SAMPLES: &str = "give --calib DATA: about a hundred samples like those that the model will see";
    if !qcc_passes::quantize::has_only_weights_quantized(graph) {
        return Error::options(cause).with_help(GIVE_SAMPLES);
    }
    Error::options("the model is already quantized, dynamically or weight-only: its activations have no ranges")
        .with_help(format!("run it as it is or, to make it integer-only, {GIVE_SAMPLES}"))
}

pub(super) const DEDUPE: Builtin = Builtin {
    name: "dedupe",
    summary: "Shares one grid, or requantizes, wherever quantization parameters conflict",
    applies: has_ranges,
    run: |graph, job, context| Ok(context.run(&Dedupe::new(job.config()), graph)?),
};

pub(crate) const ROUND_WEIGHTS: Builtin = Builtin {
    name: "round-weights",
    summary: "Searches each weight scale, rounds so that errors cancel, and corrects the biases",
    applies: has_ranges,
    run: |graph, job, context| {
        let task = job.compiler.progress().task("rounding weights", 1);
        context.run(&weight_rounding(job, job.config()), graph)?;
        task.advance()
    },
};

pub(in crate::quantize) fn weight_rounding<'a>(job: &'a Job<'_>, config: &'a Config) -> RoundWeights<'a> {
    let mut pass = RoundWeights::new(config);
    if let Some(observations) = &job.observations {
        pass = pass.with_observations(observations);
    }
    if job.options.repairs(Repair::Search) { pass } else { pass.plain() }
}

pub(crate) const LOWER: Builtin = Builtin {
    name: "lower",
    summary: "Makes the operators between fake-quants integer, and removes the conversions",
    applies: |_, job| lowers(job) && job.plan.has_ranges,
    run: |graph, job, context| Ok(context.run(&Lower::new(job.config()), graph)?),
};

pub(super) const LOWER_RECURRENT: Builtin = Builtin {
    name: "lower-recurrent",
    summary: "Makes the products inside LSTM and GRU layers integer",
    applies: |_, job| lowers(job) && job.mode() == Mode::Static,
    run: |graph, job, context| Ok(context.run(&LowerRecurrent::new(job.config()), graph)?),
};

pub(super) const COMPRESS: Builtin = Builtin {
    name: "compress",
    summary: "Makes the layers that have no calibrated ranges dynamic, weight-only or half-size",
    applies: |graph, job| {
        let sets_a_mode =
            |recipe: &qcc_ir::settings::Recipe| recipe.entries().iter().any(|entry| entry.1.mode.is_some());
        lowers(job)
            && (job.mode() != Mode::Static || sets_a_mode(&job.config.recipe) || sets_a_mode(graph.annotations()))
    },
    run: |graph, job, context| {
        let compression = match (job.mode(), job.samples()) {
            (Mode::Static, _) => Compression::AsSet,
            (Mode::Fp16, _) => Compression::Fp16,
            (Mode::WeightOnly, _) => Compression::WeightOnly,
            (Mode::Auto, Some(samples)) => Compression::Measured(samples),
            _ => Compression::Dynamic,
        };
        let mut pass = Compress::new(compression, job.config());
        if job.options.mode == Mode::Auto {
            pass = pass.sparing_small_layers();
        }
        if let Some(samples) = job.samples().filter(|_| job.plan.compensates) {
            pass = pass.compensating_on(samples);
        }
        if job.options.repairs(Repair::Raise) {
            pass = pass.raising_worst_layers();
        }
        Ok(context.run(&pass, graph)?)
    },
};

pub(super) const CLEANUP_LOWERED: Builtin = Builtin {
    name: "cleanup-lowered",
    summary: "Merges and removes what lowering made redundant",
    applies: |_, job| lowers(job),
    run: |graph, job, context| {
        graph.clear_annotations();
        read::clean_up(graph, job, context)
    },
};

fn lowers(job: &Job<'_>) -> bool {
    job.goal != Goal::Simulation
}
