//! The modes, and which one a model gets.

use crate::model::is_convolution;
use qcc_ir::diagnostic::{Error, Result};
use qcc_ir::ops::Recurrent;
use qcc_ir::{Graph, NodeId};
use qcc_passes::quantize::{Io, has_attention};

use super::Repair;
use super::job::{Goal, Job};
use super::sampler::Calibration;
use super::work::Work;

/// Below this many multiply-adds in convolutions, converting to and from integers costs more than they save.
const LEAST_CONVOLUTION_WORK: usize = 2_000_000;
/// Convolutions are worth ranges of their own until the other layers have this many times their work. In float, a
/// multiply-add takes up to four times as long as theirs.
const OTHER_WORK: usize = 24;
/// In a mobile network, at least one convolution in this many is wider than 1×1. In a transformer that spells its
/// products as convolutions, hardly any is.
const WIDE_AMONG_ALL: usize = 5;

/// What is quantized, and when its ranges are taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Chooses for you, and raises the precision of layers where the result is not close to float.
    ///
    /// A network with attention or recurrence is dynamic or weight-only layer by layer, with static convolutions if
    /// they take much of the time. Any other network is static, and so is one whose options need calibrated ranges.
    #[default]
    Auto,
    /// Weights and activations, with calibrated ranges. Only this can give an integer-only model.
    Static,
    /// Weights, and the rows that they multiply, each with a range taken at run time. It needs no data.
    Dynamic,
    /// Weights alone: 8 bits with a scale for each channel, or fewer with one for each block of 32.
    WeightOnly,
    /// Weights as half-size floats.
    Fp16,
}

qcc_ir::word_attribute!(Mode { Auto = "auto", Static = "static", Dynamic = "dynamic", WeightOnly = "weight-only", Fp16 = "fp16" });

/// What a job will do to its model.
#[derive(Clone, Copy, Debug)]
pub(super) struct Plan {
    /// [`Mode::Auto`] only if the samples choose layer by layer.
    pub mode: Mode,
    /// Whether some activations get calibrated ranges: all in the static mode, and else those of convolutions.
    pub has_ranges: bool,
    /// Whether weights of fewer than 8 bits that have no calibrated ranges are rounded on the samples.
    pub compensates: bool,
}

impl Plan {
    pub fn undecided(asked: Mode) -> Self {
        Self { mode: asked, has_ranges: false, compensates: false }
    }

    pub fn choose(job: &Job<'_>, graph: &Graph) -> Result<Self> {
        let mode = choose_mode(job, graph)?;
        let has_ranges = match &job.calibration {
            Some(samples) if mode == Mode::Auto => rests_on_convolutions(graph, samples)?,
            _ => mode == Mode::Static,
        };
        let is_narrow = |id| job.config.settings(graph, id).weight_bits.is_some_and(|bits| bits < 8);
        let compensates = mode != Mode::Fp16
            && job.calibration.is_some()
            && job.options.repairs(Repair::Compensate)
            && graph.live_order().into_iter().any(is_narrow);
        Ok(Self { mode, has_ranges, compensates })
    }

    /// Whether the samples have a say in the result.
    pub fn uses_samples(self) -> bool {
        matches!(self.mode, Mode::Auto | Mode::Static) || self.compensates
    }
}

fn choose_mode(job: &Job<'_>, graph: &Graph) -> Result<Mode> {
    let asked = job.options.mode;
    let weight_bits = job.config.defaults.weight_bits;
    match job.goal {
        Goal::Integers => {}
        Goal::Profile => return Ok(Mode::Static),
        Goal::Simulation | Goal::Training if matches!(asked, Mode::Auto | Mode::Static) => return Ok(Mode::Static),
        Goal::Simulation | Goal::Training => {
            let message = format!("the {} mode cannot be simulated or trained", asked.name());
            return Err(Error::options(message).with_help("leave out --mode"));
        }
    }
    Ok(match (asked, option_that_needs_ranges(job)) {
        (Mode::Static, _) | (Mode::Auto, Some(_)) => Mode::Static,
        (mode, Some(option)) => {
            let message = format!("{option} needs calibrated ranges, which --mode {} does not take", mode.name());
            return Err(Error::options(message).with_help("use --mode static, with --calib DATA"));
        }
        (Mode::Fp16, None) if weight_bits.is_some() => {
            return Err(Error::options("--mode fp16 has no integer weights for --weight-bits to apply to")
                .with_help("use --mode weight-only"));
        }
        (Mode::Auto, None) if job.has_trained_grids || !is_sequential(graph) => Mode::Static,
        // So few bits need a scale for each block, which calibrated layers cannot take.
        (Mode::Auto, None) if weight_bits.is_some_and(|bits| bits < 8) => Mode::Dynamic,
        (Mode::Auto, None) if job.calibration.is_none() => Mode::Dynamic,
        (mode, None) => mode,
    })
}

/// The option, if any, that only the static mode can honour.
fn option_that_needs_ranges(job: &Job<'_>) -> Option<&'static str> {
    let options = job.options;
    let reasons = [
        (options.require_integer, "--require-integer"),
        (job.config.rules.integer_only, "an integer-only target"),
        (options.io != Io::Float, "integer --io"),
        (options.profile.is_some(), "--profile"),
        (options.rounding.is_some(), "--rounding"),
        (options.quantizer.is_some(), "a quantizer of your own"),
        (options.defaults.method.is_some(), "--method"),
        (options.defaults.activation_bits.is_some_and(|bits| bits != 8), "--activation-bits"),
    ];
    reasons.into_iter().find_map(|(applies, reason)| applies.then_some(reason))
}

fn is_sequential(graph: &Graph) -> bool {
    has_attention(graph) || graph.live_order().into_iter().any(|id| graph[id].is::<Recurrent>())
}

/// Whether much of the work is in convolutions wider than 1×1, which only calibrated ranges make integer, or most of it
/// in a network of those and 1×1 ones, which would otherwise convert its values at every layer.
fn rests_on_convolutions(graph: &Graph, samples: &Calibration<'_>) -> Result<bool> {
    let is_wide = |id: &NodeId| {
        let Some(weights) = graph[*id].operand(1) else { return false };
        let shape = &graph.ty(weights).shape;
        shape[1..shape.len() - 1].iter().any(|size| !size.is(1))
    };
    let (convolutions, others): (Vec<_>, Vec<_>) =
        graph.live_order().into_iter().partition(|&id| is_convolution(graph, id));
    let (wide, pointwise): (Vec<_>, Vec<_>) = convolutions.iter().copied().partition(is_wide);
    if wide.is_empty() {
        return Ok(false);
    }
    let work = Work::measure(graph, samples)?;
    let [in_wide, in_pointwise, in_others] = [&wide, &pointwise, &others]
        .map(|nodes| nodes.iter().map(|&id| work.multiply_adds(graph, id)).fold(0, usize::saturating_add));
    let is_mobile = WIDE_AMONG_ALL * wide.len() >= convolutions.len() && in_pointwise >= in_others;
    let gaining = if is_mobile { in_wide.saturating_add(in_pointwise) } else { in_wide };
    Ok(gaining >= LEAST_CONVOLUTION_WORK.max(in_pointwise.saturating_add(in_others) / OTHER_WORK))
}
