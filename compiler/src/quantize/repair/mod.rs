//! Mending a model that is not close enough to its source, by the cheapest raise in precision that will do.
//!
//! [`sources`] measures how much noise each grid and layer causes. [`ladder`] orders the possible raises by the noise
//! that each removes for the time that it adds, and [`regions`] tidies what they leave. This file finds how far up
//! the ladder the model must go.

mod aim;
mod choices;
mod cost;
mod ladder;
mod regions;
mod sources;
mod switchboard;

use aim::Aim;
use ladder::Ladder;
use qcc_ir::Graph;
use qcc_ir::diagnostic::{Error, ErrorKind, Result, quoted};
use qcc_ir::settings::Settings;
use qcc_passes::quantize::Io;
use sources::Sources;

use super::check::{Check, Judge, figure};
use super::job::{Conversion, Goal, Job};
use super::{Mode, Repair};
use crate::eval::CLOSE_DB;

/// Where the aim is out of reach, the search settles for this much less than the best that can be had.
const NEARLY_THE_BEST_DB: f64 = 1.0;
/// It then raises nothing unless that gains at least this much.
const WORTHWHILE_DB: f64 = 3.0;
/// Most of a model's error is often in one sample out of dozens. So a few samples that pass by less than this do not
/// settle it, and the model must pass on some that set ranges too.
const CLOSE_CALL_DB: f64 = 4.0;
/// The search stops once it could save no more than this share of the model's time.
const NEGLIGIBLE_TIME: f64 = 0.02;
/// Before that, it must also be within this share of the steps, since each may add to the file.
const NEGLIGIBLE_STEPS: f64 = 0.25;

/// A conversion with the first `steps` of the ladder.
struct Trial {
    steps: usize,
    conversion: Conversion,
    check: Check,
    /// The same on more samples, some of which set ranges.
    second_opinion: Option<Check>,
}

impl Trial {
    fn checks(&self) -> impl Iterator<Item = &Check> {
        std::iter::once(&self.check).chain(&self.second_opinion)
    }

    fn shortfall(&self, aim: &Aim) -> f64 {
        self.checks().map(|check| aim.shortfall_after_repair(check)).fold(f64::NEG_INFINITY, f64::max)
    }
}

pub(super) fn is_needed(job: &Job<'_>) -> bool {
    let Some(check) = &job.check else { return false };
    job.options.has_quality_target() || Aim::close(job).shortfall_with_margin(check) > -CLOSE_CALL_DB
}

/// The option that rules out a repair which nobody asked for, with the way around it.
fn obstacle(job: &Job<'_>) -> Option<String> {
    let options = job.options;
    let is_narrow = |bits: Option<u8>| bits.is_some_and(|bits| bits < 8);
    let narrows =
        |(_, settings): &(_, Settings)| is_narrow(settings.weight_bits) || is_narrow(settings.activation_bits);
    let flags = [
        (job.goal == Goal::Simulation, "--simulated".to_owned()),
        (options.mode != Mode::Auto, format!("--mode {}", options.mode.name())),
        (options.defaults.weight_bits.is_some(), "--weight-bits".to_owned()),
        (options.defaults.activation_bits.is_some(), "--activation-bits".to_owned()),
        (options.recipe.entries().iter().any(narrows), "the recipe's widths below 8 bits".to_owned()),
        (options.require_integer, "--require-integer".to_owned()),
        (options.io != Io::Float, format!("--io {}", options.io.name())),
        (!options.repairs(Repair::Raise), "--without raise".to_owned()),
    ];
    let given: Vec<_> = flags.into_iter().filter(|(is_given, _)| *is_given).map(|(_, flag)| flag).collect();
    if job.config.rules.integer_only {
        return Some("the target is integer-only: give that tensor 16 bits in a recipe, or use `qcc train`".into());
    }
    let other_ways = if job.goal == Goal::Simulation { "" } else { "; or give --min-sqnr, or use `qcc train`" };
    (!given.is_empty()).then(|| format!("leave out {}, so that qcc may raise it{other_ways}", given.join(" and ")))
}

pub(super) fn mend(job: &mut Job<'_>, graph: &mut Graph) -> Result<()> {
    let Some(check) = job.check.take() else { return Ok(()) };
    let mut way_out = obstacle(job);
    let mut aim = Aim::new(job, way_out.is_none());
    let conversion = Conversion { graph: graph.clone(), remarks: job.remarks.clone() };
    let second_judge = match (&job.judge, &job.calibration, &job.prepared) {
        (Some(judge), Some(seen), Some(float)) if way_out.is_none() => judge.with_seen_samples(seen, &float.graph)?,
        _ => None,
    };
    let second_opinion = second_judge.as_ref().map(|judge| judge.check(graph)).transpose()?;
    let mut best = Trial { steps: 0, conversion, check, second_opinion };

    let mut ladder = Ladder::towards(job, &aim, best.checks())?;
    let mut culprit = ladder.as_ref().and_then(|ladder| ladder.noisiest.clone());
    // Samples that hardly move an output make its columns look noisy. Nobody has asked to give up the speed for that.
    let lenient = aim.tolerating_noisy_parts();
    let shortfall = best.shortfall(&aim);
    if !job.options.has_quality_target()
        && best.shortfall(&lenient) < shortfall
        && ladder.as_ref().is_some_and(|ladder| !ladder.is_cheap(ladder.steps_to_remove(shortfall)))
    {
        aim = lenient;
        ladder = Ladder::towards(job, &aim, best.checks())?;
        way_out =
            Some(format!("mending it would cost much of the speed; `--min-sqnr {CLOSE_DB}` mends it all the same"));
    }
    if let Some(ladder) = ladder {
        best = climb(job, &ladder, &aim, second_judge.as_ref(), best)?;
        best.check.raised = ladder.describe(best.steps);
        job.config.recipe = ladder.recipe(&job.options.recipe, best.steps);
    }
    if job.options.has_quality_target() {
        let outcome = aim.outcome(&best.check);
        let count = best.check.raised.len();
        best.check.quality =
            Some(format!("on {} samples set aside, with {count} of the layers raised, {outcome}", best.check.samples));
        if !aim.named_only().is_proven(&best.check) {
            job.warn(format!("the quality target is met, but {} samples are too few to prove it", best.check.samples));
        }
    }

    let close = Aim::close(job);
    if !close.is_met(&best.check) {
        if best.steps > 0 {
            // The tensor that was worst before the repair may be innocent now.
            culprit = None;
        } else if culprit.is_none() && is_small_enough_to_search(job) {
            culprit = Sources::of(job, &close)?.find_noisiest()?;
        }
        let way_out =
            way_out.unwrap_or("no raise that the recipe and the target allow mends it; try `qcc train`".into());
        job.warn(shortfall_warning(&close, &best.check, culprit, &way_out));
    }
    *graph = best.conversion.graph;
    job.remarks = best.conversion.remarks;
    job.check = Some(best.check);
    Ok(())
}

/// Naming the noisiest tensor runs the float model dozens of times, which for a large one takes longer than all the rest.
fn is_small_enough_to_search(job: &Job<'_>) -> bool {
    job.settled.is_some() && job.calibration.as_ref().is_some_and(|samples| !samples.is_for_a_large_model())
}

fn shortfall_warning(close: &Aim, check: &Check, culprit: Option<String>, way_out: &str) -> String {
    let mut warning = format!("the result is not close to float, for which each output needs {CLOSE_DB} dB:");
    for output in close.outputs_that_miss(check) {
        warning += &format!("\n  output {}", figure(output));
    }
    if let Some(culprit) = culprit {
        warning += &format!("\n  the most noise comes from tensor {}", quoted(&culprit));
    }
    format!("{warning}\n  help: {way_out}")
}

/// The trial with the fewest steps that meets the aim or, failing that, comes near the best that any does.
fn climb(
    job: &mut Job<'_>,
    ladder: &Ladder,
    aim: &Aim,
    second_judge: Option<&Judge<'_>>,
    start: Trial,
) -> Result<Trial> {
    let Some(prepared) = job.prepared.clone() else { return Ok(start) };
    let mut attempt = |steps: usize| -> Result<Trial> {
        let conversion = job.convert_again(&prepared, ladder.recipe(&job.options.recipe, steps))?;
        let judge = job.judge.as_ref().expect("only a judge finds that a repair is needed");
        let second_opinion = second_judge.map(|judge| judge.check(&conversion.graph)).transpose()?;
        Ok(Trial { steps, check: judge.check(&conversion.graph)?, second_opinion, conversion })
    };
    let shortfall = |trial: &Trial| trial.shortfall(aim);

    // Upwards from the estimate, until a trial is good enough or the ladder ends.
    let mut too_few = 0;
    let mut upper = None;
    let mut steps = ladder.steps_to_remove(shortfall(&start));
    while steps > too_few {
        let trial = upper.insert(attempt(steps)?);
        if shortfall(trial) <= 0.0 || steps == ladder.len() {
            break;
        }
        too_few = steps;
        steps = (2 * steps).min(ladder.len());
    }
    let highest = upper.as_ref().unwrap_or(&start);
    if !aim.named_only().is_met(&highest.check) {
        let message =
            format!("the quality target cannot be met: with every layer raised, {}", aim.outcome(&highest.check));
        return Err(Error::new(ErrorKind::Threshold, message).with_help("lower the target, or allow float layers"));
    }
    let Some(mut upper) = upper else { return Ok(start) };

    let mut allowed = 0.0;
    if shortfall(&upper) > 0.0 {
        if shortfall(&start) < shortfall(&upper) + WORTHWHILE_DB && aim.named_only().is_met(&start.check) {
            return Ok(start);
        }
        allowed = shortfall(&upper) + NEARLY_THE_BEST_DB;
        too_few = 0;
    }
    let could_save = |fewest: usize, steps: usize| {
        (steps - fewest) as f64 > NEGLIGIBLE_STEPS * steps as f64
            || ladder.time(fewest) < (1.0 - NEGLIGIBLE_TIME) * ladder.time(steps)
    };
    while upper.steps > too_few + 1 && could_save(too_few + 1, upper.steps) {
        let trial = attempt(too_few.midpoint(upper.steps))?;
        if shortfall(&trial) <= allowed && aim.named_only().is_met(&trial.check) {
            upper = trial;
        } else {
            too_few = trial.steps;
        }
    }
    Ok(upper)
}
