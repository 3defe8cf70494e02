//! Quantizing rows, each block on a symmetric grid of its own.

use bytemuck::{Pod, Zeroable};

use super::BLOCK;
use crate::simd::round_small;

/// One block of one row.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct RowBlock {
    pub codes: [i8; BLOCK],
    pub scale: f32,
    /// Minus the sum of the codes, which the weights' zero points multiply. It fits 16 bits.
    pub negated_sum: i32,
}

/// Fills `out` from the first rows of `left`: the first block of every row, then the second, and so on.
#[inline(always)]
pub(super) fn quantize(left: &[f32], depth: usize, out: &mut [RowBlock]) {
    let rows = out.len() / depth.div_ceil(BLOCK);
    for (row, values) in left[..rows * depth].chunks_exact(depth).enumerate() {
        let (whole, rest) = values.as_chunks();
        for (block, values) in whole.iter().enumerate() {
            quantize_block(values, &mut out[block * rows + row]);
        }
        if !rest.is_empty() {
            let mut padded = [0.0; BLOCK];
            padded[..rest.len()].copy_from_slice(rest);
            quantize_block(&padded, &mut out[whole.len() * rows + row]);
        }
    }
}

#[inline(always)]
fn quantize_block(values: &[f32; BLOCK], out: &mut RowBlock) {
    // Sizes are ordered as their bits are, with NaN the greatest, and integers can be compared in any order.
    let mut peak = 0;
    for value in values {
        peak = value.abs().to_bits().max(peak);
    }
    let peak = f32::from_bits(peak);
    let scale = (peak / 127.0).max(f32::MIN_POSITIVE);
    let factor = 1.0 / scale;
    let mut sum = 0i32;
    for (code, value) in out.codes.iter_mut().zip(values) {
        let rounded = round_small(value * factor);
        *code = rounded as i8;
        sum = sum.wrapping_sub(rounded);
    }
    out.scale = if peak.is_finite() { scale } else { f32::NAN };
    out.negated_sum = sum;
}
