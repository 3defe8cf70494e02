//! What [`Rules::short_depthwise_sums`](qcc_ir::settings::Rules::short_depthwise_sums) asks of a 3×3 window's weights.

/// 255 times this still fits 16 bits.
const GREATEST_NORM: f32 = 257.0;
/// The taps that are multiplied together, and the most that their weights of one sign may add up to.
const PAIRS: [[usize; 2]; 4] = [[0, 3], [1, 4], [2, 5], [6, 7]];
const GREATEST_PAIR: f32 = 128.0;

/// The least scale at which the nine `weights` meet the limit.
pub(super) fn least_scale(weights: &[f32]) -> f32 {
    let norm: f32 = weights.iter().map(|weight| weight.abs()).sum();
    // Weights of opposite signs cannot saturate, and their sum is smaller than the larger one.
    let pairs = PAIRS.iter().map(|&[first, second]| (weights[first] + weights[second]).abs() / GREATEST_PAIR);
    pairs.fold(norm / GREATEST_NORM, f32::max)
}

pub(super) fn is_met(integers: &[i8]) -> bool {
    least_scale(&integers.iter().map(|&integer| f32::from(integer)).collect::<Vec<_>>()) <= 1.0
}
