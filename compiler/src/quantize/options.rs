//! What a user can ask of quantization.

use std::sync::Arc;

use qcc_ir::settings::{Method, Recipe, Settings};
use qcc_ir::{Graph, Rounding};
use qcc_passes::Pipeline;
use qcc_passes::quantize::{Io, Quantizer};

use super::{Mode, Profile};
use crate::{Dataset, SessionOptions};

/// A way of winning back accuracy without training. All are on by default.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Repair {
    /// Scales small channels up in one layer and down in the next. It needs samples.
    Equalize,
    /// Searches each weight scale, rather than covering the whole range.
    Search,
    /// Rounds weights so that their errors cancel, and corrects biases for the rest. It needs samples.
    Compensate,
    /// Raises the precision of the layers that cost least, where an output is not close to float. It needs samples.
    Raise,
}

qcc_ir::word_attribute!(Repair { Equalize = "equalize", Search = "search", Compensate = "compensate", Raise = "raise" });

type Watcher = dyn Fn(&str, &Graph) + Send + Sync;

/// How to quantize. The default is 8 bits, for the CPU, with no data.
#[derive(Clone, Default)]
pub struct QuantizeOptions {
    pub(crate) mode: Mode,
    pub(crate) data: Option<Dataset>,
    pub(crate) profile: Option<Profile>,
    pub(crate) target: Option<String>,
    pub(crate) session: SessionOptions,
    pub(crate) defaults: Settings,
    pub(crate) recipe: Recipe,
    pub(crate) io: Io,
    pub(crate) rounding: Option<Rounding>,
    pub(crate) require_integer: bool,
    pub(crate) move_trained_grids: bool,
    pub(crate) full_range_weights: bool,
    pub(crate) states: Vec<(String, String)>,
    pub(crate) skipped: Vec<Repair>,
    pub(crate) min_sqnr: Option<f64>,
    pub(crate) max_drop: Option<f64>,
    pub(crate) label_offset: i64,
    pub(crate) quantizer: Option<Arc<dyn Quantizer>>,
    pub(crate) float_passes: Pipeline,
    pub(crate) skips_check: bool,
    pub(crate) watcher: Option<Arc<Watcher>>,
    pub(crate) stop_after: Option<String>,
}

impl QuantizeOptions {
    /// What is quantized, and when its ranges are taken.
    #[must_use]
    pub fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// The samples to calibrate on. A model that carries its ranges needs none.
    #[must_use]
    pub fn calibration(self, data: Dataset) -> Self {
        Self { data: Some(data), ..self }
    }

    /// Statistics from [`Compiler::calibrate`](crate::Compiler::calibrate), to use with or without samples.
    #[must_use]
    pub fn profile(self, profile: Profile) -> Self {
        Self { profile: Some(profile), ..self }
    }

    /// Whose rules to obey: a back end's name, `onnx` or `tflite`. The default is `cpu`.
    #[must_use]
    pub fn target(self, name: impl Into<String>) -> Self {
        Self { target: Some(name.into()), ..self }
    }

    /// What runs the model while it is calibrated.
    #[must_use]
    pub fn session(self, session: SessionOptions) -> Self {
        Self { session, ..self }
    }

    /// The width of weights, 2 to 8.
    #[must_use]
    pub fn weight_bits(self, bits: u8) -> Self {
        Self { defaults: self.defaults.weight_bits(bits), ..self }
    }

    /// The width of every activation, 2 to 16. By default it is 8, and 16 where that costs little and the target allows.
    #[must_use]
    pub fn activation_bits(self, bits: u8) -> Self {
        Self { defaults: self.defaults.activation_bits(bits), ..self }
    }

    /// How activations' ranges are chosen.
    #[must_use]
    pub fn method(self, method: Method) -> Self {
        Self { defaults: self.defaults.method(method), ..self }
    }

    /// Chooses the ranges that hold this percentage of the values.
    #[must_use]
    pub fn percentile(self, percentile: f32) -> Self {
        Self { defaults: self.defaults.method(Method::Percentile).percentile(percentile), ..self }
    }

    /// Settings layer by layer, which override the others.
    #[must_use]
    pub fn recipe(self, recipe: Recipe) -> Self {
        Self { recipe, ..self }
    }

    /// The types of the result's inputs and outputs.
    #[must_use]
    pub fn io(self, io: Io) -> Self {
        Self { io, ..self }
    }

    /// How integer operators rescale, in place of the target's way.
    #[must_use]
    pub fn rounding(self, rounding: Rounding) -> Self {
        Self { rounding: Some(rounding), ..self }
    }

    /// Fails, naming each node, unless the result is integer-only.
    #[must_use]
    pub fn require_integer(self, require_integer: bool) -> Self {
        Self { require_integer, ..self }
    }

    /// Moves a trained grid that breaks the target's rules, and reports the loss, rather than refusing it.
    #[must_use]
    pub fn move_trained_grids(self, move_trained_grids: bool) -> Self {
        Self { move_trained_grids, ..self }
    }

    /// Ignores the target's limits on neighbouring weights, which only processors without VNNI or `sdot` gain from.
    #[must_use]
    pub fn full_range_weights(self, full_range_weights: bool) -> Self {
        Self { full_range_weights, ..self }
    }

    /// Feeds `output` back as `input` while calibrating, starting from zeros, and gives both one grid.
    #[must_use]
    pub fn state(mut self, output: impl Into<String>, input: impl Into<String>) -> Self {
        self.states.push((output.into(), input.into()));
        self
    }

    /// Leaves out one repair.
    #[must_use]
    pub fn without(mut self, repair: Repair) -> Self {
        self.skipped.push(repair);
        self
    }

    /// Raises the precision of the layers that cost least, until they give the worst output this SQNR, on samples set aside.
    #[must_use]
    pub fn min_sqnr(self, decibels: f64) -> Self {
        Self { min_sqnr: Some(decibels), ..self }
    }

    /// The same, until top-1 accuracy is at most this many points below the float model's. The data needs labels.
    #[must_use]
    pub fn max_drop(self, points: f64) -> Self {
        Self { max_drop: Some(points), ..self }
    }

    /// Adds this to each label, for [`max_drop`](Self::max_drop) and for training: 1 where class 0 is the background.
    #[must_use]
    pub fn label_offset(self, label_offset: i64) -> Self {
        Self { label_offset, ..self }
    }

    /// Lets `quantizer` observe activations and choose their grids.
    #[must_use]
    pub fn quantizer(self, quantizer: impl Quantizer + 'static) -> Self {
        Self { quantizer: Some(Arc::new(quantizer)), ..self }
    }

    /// Passes of your own, to run on the float graph after qcc's clean-up and before any fake-quant is inserted.
    #[must_use]
    pub fn float_passes(self, float_passes: Pipeline) -> Self {
        Self { float_passes, ..self }
    }

    /// Whether some samples are set aside to measure the result on, as they are by default. If not, all set ranges.
    #[must_use]
    pub fn check(self, check: bool) -> Self {
        Self { skips_check: !check, ..self }
    }

    /// Calls `watcher` with the name of each [stage](crate::Stage) that runs, and the graph that it leaves.
    #[must_use]
    pub fn after_each_stage(self, watcher: impl Fn(&str, &Graph) + Send + Sync + 'static) -> Self {
        Self { watcher: Some(Arc::new(watcher)), ..self }
    }

    /// Ends after the stage called `name`, and gives the graph as it is then.
    #[must_use]
    pub fn stop_after(self, name: impl Into<String>) -> Self {
        Self { stop_after: Some(name.into()), ..self }
    }

    pub(crate) fn has_quality_target(&self) -> bool {
        self.min_sqnr.is_some() || self.max_drop.is_some()
    }

    pub(crate) fn repairs(&self, repair: Repair) -> bool {
        !self.skipped.contains(&repair)
    }
}
