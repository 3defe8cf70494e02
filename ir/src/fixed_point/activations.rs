//! Activations that TFLite computes with multipliers, where qcc otherwise has a table of exact values.

use super::{doubled_high, mantissa_and_shift, saturated, shifted_right};
use crate::arithmetic::{Bounds, Multiplier};
use crate::{Clamp, Grid, OpError, Rounding, Tensor};

fn map_steps(x: &Tensor, result: &Grid, function: impl Fn(i64) -> i32) -> Vec<i64> {
    let bounds = Bounds::new(result, Clamp::NONE);
    x.centered().into_iter().map(|steps| bounds.place(function(steps as i64)).into()).collect()
}

pub(super) fn leaky_relu(x: &Tensor, alpha: f32, result: &Grid) -> Result<Vec<i64>, OpError> {
    let scale = f64::from(x.elem().per_tensor_grid()?.scale());
    let multiplier =
        |slope: f32| Multiplier::new(scale * f64::from(slope) / f64::from(result.scale()), Rounding::FixedPoint);
    let (above, below) = (multiplier(1.0)?, multiplier(alpha)?);
    Ok(map_steps(x, result, |steps| if steps >= 0 { above } else { below }.apply(steps)))
}

/// All in 16 bits: `x` on the result's scale, times `x / 3` saturated to ±1 and moved to 0 to 1.
pub(super) fn hard_swish(x: &Tensor, result: &Grid) -> Result<Vec<i64>, OpError> {
    const SPARE_BITS: u32 = 7;
    let fine_scale = x.elem().per_tensor_grid()?.scale() / (1 << SPARE_BITS) as f32;
    let short = |scale: f32| {
        let (mantissa, shift) = mantissa_and_shift((fine_scale / scale).into())?;
        Ok::<_, OpError>((saturated((mantissa + (1 << 15)) >> 16, 16), shift))
    };
    let ((to_result, result_shift), (to_gate, gate_shift)) = (short(result.scale())?, short(3.0 / 32768.0)?);
    Ok(map_steps(x, result, |steps| {
        let fine = steps << SPARE_BITS;
        let gate = match gate_shift {
            1.. => saturated(doubled_high(saturated(fine << (gate_shift - 1), 16), to_gate, 16) << 1, 16),
            _ => shifted_right(doubled_high(fine, to_gate, 16), -gate_shift),
        };
        let product = ((gate + (1 << 15)) >> 1) * doubled_high(fine, to_result, 16) / (1 << 15);
        shifted_right(product, -result_shift) as i32
    }))
}
