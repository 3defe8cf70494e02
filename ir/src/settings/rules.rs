//! What a target can run, stated as data that the passes obey.

use crate::{Clamp, Grid, Rounding};

/// A bound on neighbouring weights that lets a kernel add their products in 16 bits.
///
/// In each group of an output channel's weights, the positive ones sum to at most `limit`, and so do the sizes of the
/// negative ones. Each aligned run of `span` weights deals its pairs of neighbours out to its groups in turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupLimit {
    /// How many weights make a group.
    pub size: usize,
    /// How many weights in a row the groups are drawn from.
    pub span: usize,
    /// The largest sum of either sign.
    pub limit: i32,
}

impl GroupLimit {
    /// What adding two neighbouring products of unsigned 8-bit data in 16 bits needs.
    pub const PAIRS: Self = Self::new(1, 1, 128);
    /// What adding the pairs of two registers needs: weights 0, 1, 4 and 5 are a group, and 2, 3, 6 and 7 another.
    pub const FOURS: Self = Self::new(2, 2, 128);

    /// A limit on groups of `pairs` pairs, where `interleaved` groups take their pairs in turn.
    ///
    /// # Panics
    /// If any of the three is not positive.
    pub const fn new(pairs: usize, interleaved: usize, limit: i32) -> Self {
        assert!(pairs > 0 && interleaved > 0 && limit > 0);
        Self { size: 2 * pairs, span: 2 * pairs * interleaved, limit }
    }

    /// The group of the weight at `index` within its output channel.
    #[inline]
    pub fn group_of(self, index: usize) -> usize {
        let interleaved = self.span / self.size;
        index / self.span * interleaved + index / 2 % interleaved
    }
}

/// A target's quantization rules. Start from the default, which forbids nothing, and set fields.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rules {
    /// The widths that weights may have.
    pub weight_bits: Vec<u8>,
    /// The widths that activations may have.
    pub activation_bits: Vec<u8>,
    /// Whether one operator may read one width of activation and write another.
    pub mixed_widths: bool,
    /// Whether a layer does the add that alone reads its result, so that 16 bits between the two cost nothing.
    pub fuses_residuals: bool,
    /// Whether 8-bit activations must be signed (`Some(true)`) or unsigned. If either will do, qcc chooses unsigned.
    pub signed_activations: Option<bool>,
    /// Whether activations must have their zero point mid-range.
    pub symmetric_activations: bool,
    /// Whether weights must be signed, with a zero point of 0. qcc's own always are, unless a recipe says otherwise.
    pub symmetric_weights: bool,
    /// Whether weights may have a scale for each output channel.
    pub per_channel_weights: bool,
    /// Whether every scale must be a power of two.
    pub power_of_two_scales: bool,
    /// How the target requantizes.
    pub rounding: Rounding,
    /// The operators, by name, whose data operands and result must share one grid.
    pub equal_grids: Vec<String>,
    /// The operators, by name, whose result must lie on a given grid.
    pub fixed_grids: Vec<(String, Grid)>,
    /// The activations that may be fused into the operator before them. `None` allows any.
    pub fused_activations: Option<Vec<Clamp>>,
    /// The operators, by name, that the target runs only in float.
    pub float_operators: Vec<String>,
    /// Whether the target has no floating point, so that every node must be integer.
    pub integer_only: bool,
    /// Limits that make the target faster, best first. qcc meets one in the layers where that loses little.
    pub preferred_limits: Vec<GroupLimit>,
    /// From this many result pixels on, a convolution that is 3×3 of stride 1, or 5×5 and more, gains nothing from those limits.
    pub winograd_pixels: Option<usize>,
    /// Whether a 3×3 depthwise convolution of unsigned bytes is faster if its sums fit 16 bits. qcc sees to that where it loses little.
    ///
    /// The sizes of a channel's weights then add up to at most 257. Those of taps 0 and 3, 1 and 4, 2 and 5, and 6 and 7,
    /// counted line by line, each meet [`GroupLimit::PAIRS`].
    pub short_depthwise_sums: bool,
    /// A limit without which the target gives wrong sums. qcc meets it in all the weights that it rounds.
    pub required_limit: Option<GroupLimit>,
}

impl Default for Rules {
    fn default() -> Self {
        Self {
            weight_bits: (2..=8).collect(),
            activation_bits: (2..=16).collect(),
            mixed_widths: true,
            fuses_residuals: false,
            signed_activations: None,
            symmetric_activations: false,
            symmetric_weights: false,
            per_channel_weights: true,
            power_of_two_scales: false,
            rounding: Rounding::Float,
            equal_grids: Vec::new(),
            fixed_grids: Vec::new(),
            fused_activations: None,
            float_operators: Vec::new(),
            integer_only: false,
            preferred_limits: Vec::new(),
            winograd_pixels: None,
            short_depthwise_sums: false,
            required_limit: None,
        }
    }
}

impl Rules {
    /// Whether `clamp` may be fused into the operator before it.
    pub fn fuses(&self, clamp: Clamp) -> bool {
        clamp.is_none() || self.fused_activations.as_ref().is_none_or(|allowed| allowed.contains(&clamp))
    }
}
