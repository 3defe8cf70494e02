//! What the quantization passes are asked for, and the grids that follow from it.

use qcc_ir::ops::Conv;
use qcc_ir::settings::{LayerMode, Recipe, Rules, Settings};
use qcc_ir::{Granularity, Graph, Grid, NodeId, OpError, Storage, ensure, word_attribute};

/// The types of a quantized model's inputs and outputs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Io {
    /// Floats, which the model quantizes and dequantizes itself.
    #[default]
    Float,
    /// Signed bytes on a grid.
    Int8,
    /// Unsigned bytes on a grid.
    Uint8,
}

word_attribute!(Io { Float = "float", Int8 = "int8", Uint8 = "uint8" });

/// What the quantization passes obey. Start from the default, and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Config {
    /// What the target can run.
    pub rules: Rules,
    /// The user's settings, which override the graph's annotations.
    pub recipe: Recipe,
    /// The settings of a node that neither the recipe nor an annotation covers.
    pub defaults: Settings,
    /// The types of the model's inputs and outputs.
    pub io: Io,
    /// Whether every node that has an integer form takes it, even where float would be closer or faster.
    pub require_integer: bool,
    /// Whether matrix products, attention, norms and recurrent layers stay in float, for [`Compress`](super::Compress).
    pub convolutions_only: bool,
    /// Whether a trained grid that breaks the rules is moved rather than refused.
    pub move_trained_grids: bool,
    /// Outputs that return as inputs, by name. Each pair gets one grid.
    pub states: Vec<(String, String)>,
}

impl Config {
    /// Everything that is set for one node.
    pub fn settings(&self, graph: &Graph, id: NodeId) -> Settings {
        self.defaults
            .overridden_by(&graph.annotations().settings(graph, id))
            .overridden_by(&self.recipe.settings(graph, id))
    }

    /// Why the settings keep the node's activations off calibrated grids, if they do.
    pub(crate) fn reason_for_no_ranges(&self, graph: &Graph, id: NodeId) -> Option<&'static str> {
        let settings = self.settings(graph, id);
        if settings.float == Some(true) {
            let is_annotated = graph.annotations().settings(graph, id).float == Some(true);
            return Some(if is_annotated { "it is marked to stay in float" } else { "the recipe keeps it in float" });
        }
        let has_weights = super::flow::weight(graph, id).is_some();
        settings.mode.filter(|_| has_weights).map(|_| "the recipe makes it dynamic or weight-only")
    }

    /// Whether the node is a weight-only convolution whose weights are rounded on the samples, as an integer one's are.
    pub(crate) fn rounds_only_weights(&self, graph: &Graph, id: NodeId) -> bool {
        if !graph[id].is::<Conv>() {
            return false;
        }
        let settings = self.settings(graph, id);
        settings.mode == Some(LayerMode::WeightOnly)
            && settings.float != Some(true)
            && settings.weight_bits.is_none_or(|bits| bits == 8)
    }

    /// Whether the user or the target allows no node in float.
    pub fn wants_all_integer(&self) -> bool {
        self.require_integer || self.rules.integer_only
    }

    pub(crate) fn signed_activations(&self) -> bool {
        self.rules.signed_activations.unwrap_or(self.io == Io::Int8 || self.rules.symmetric_activations)
    }

    pub(crate) fn symmetric_activations(&self, settings: &Settings) -> bool {
        self.rules.symmetric_activations || settings.symmetric_activations == Some(true)
    }

    /// The integers of an activation. `is_wide` means that 16 bits would cost little.
    pub(crate) fn activation_storage(&self, settings: &Settings, is_wide: bool) -> Result<Storage, OpError> {
        let widens = is_wide && self.io == Io::Float && self.rules.mixed_widths;
        let bits =
            width("activations", settings.activation_bits, if widens { 16 } else { 8 }, &self.rules.activation_bits)?;
        Storage::new(bits, bits > 8 || self.signed_activations(), false)
    }

    /// The integers of a weight, and whether its grid is symmetric.
    pub(crate) fn weight_storage(&self, settings: &Settings) -> Result<(Storage, bool), OpError> {
        let bits = width("weights", settings.weight_bits, 8, &self.rules.weight_bits)?;
        let symmetric = settings.symmetric_weights.unwrap_or(true);
        ensure!(symmetric || !self.rules.symmetric_weights, "the target takes only symmetric weights");
        // Runtimes assume that 8-bit weights leave out −128. Narrower ones need every level that they have.
        Ok((Storage::new(bits, true, symmetric && bits >= 8)?, symmetric))
    }

    /// The finest grid that the rules allow over `ranges`.
    pub(crate) fn cover(
        &self,
        storage: Storage,
        granularity: Granularity,
        ranges: &[(f32, f32)],
        symmetric: bool,
    ) -> Result<Grid, OpError> {
        let grid = Grid::covering(storage, granularity, ranges, symmetric)?;
        if !self.rules.power_of_two_scales {
            return Ok(grid);
        }
        let scales = grid.scales().iter().map(|&scale| power_of_two_above(scale)).collect();
        Grid::new(storage, granularity, scales, grid.zero_points().to_vec())
    }
}

fn width(what: &str, asked: Option<u8>, default: u8, allowed: &[u8]) -> Result<u8, OpError> {
    let fallback = || [default, 8].into_iter().find(|bits| allowed.contains(bits)).or(allowed.iter().copied().max());
    let bits = asked.or_else(fallback).unwrap_or(default);
    ensure!(allowed.contains(&bits), "the target takes {what} of {allowed:?} bits, not {bits}");
    Ok(bits)
}

/// The least power of two that is not more than a hundredth below `scale`.
pub(crate) fn power_of_two_above(scale: f32) -> f32 {
    const MANTISSA: u32 = (1 << 23) - 1;
    f32::from_bits(((scale * 0.99).to_bits() + MANTISSA) & !MANTISSA)
}
