//! Softmax from a fixed-point exponential and reciprocal. A name ending in `_qN` has N bits after the point.

use super::{doubled_high, mantissa_and_shift, saturated, shifted_right};
use crate::{Grid, OpError, Tensor};

const ONE_Q31: i64 = i32::MAX as i64;

fn times(a: i64, b: i64) -> i64 {
    doubled_high(a, b, 32)
}

fn fixed(x: f64, fraction_bits: u32) -> i64 {
    (x * (1u64 << fraction_bits) as f64).round() as i64
}

/// `exp(x)` for `x <= 0`: a series around −1/8 for what lies within a quarter, and a factor for each higher bit.
fn exp_q31(x_q26: i64) -> i64 {
    const QUARTER_Q26: i64 = 1 << 24;
    if x_q26 == 0 {
        return ONE_Q31;
    }
    let near_q26 = (x_q26 & (QUARTER_Q26 - 1)) - QUARTER_Q26;
    let offset = (near_q26 << 5) + (1 << 28);
    let square = times(offset, offset);
    let higher = times(shifted_right(times(square, square), 2) + times(square, offset), fixed(1.0 / 3.0, 31));
    let centre = fixed(libm::exp(-0.125), 31);
    let series = centre + times(centre, offset + shifted_right(higher + square, 1));
    let set_bits = (0..7).filter(|bit| (near_q26 - x_q26) & (QUARTER_Q26 << bit) != 0);
    set_bits.fold(series, |product, bit| times(product, fixed(libm::exp(-f64::from(1 << bit) / 4.0), 31)))
}

/// `1 / (1 + x)` for `0 <= x < 1`, by three of Newton's steps.
fn reciprocal_q31(x_q31: i64) -> i64 {
    let half_divisor = (x_q31 + ONE_Q31 + 1) / 2;
    let mut guess_q29 = fixed(48.0 / 17.0, 29) + times(half_divisor, fixed(-32.0 / 17.0, 29));
    for _ in 0..3 {
        guess_q29 += saturated(times(guess_q29, (1 << 29) - times(half_divisor, guess_q29)) << 2, 32);
    }
    saturated(guess_q29 << 1, 32)
}

/// The stored results, on a grid of 256ths that starts at its lowest integer.
pub(super) fn along(x: &Tensor, axis: usize, result: &Grid) -> Result<Vec<i64>, OpError> {
    let scale = f64::from(x.elem().per_tensor_grid()?.scale());
    let (mantissa, shift) = mantissa_and_shift((scale * f64::from(1 << 26)).min(f64::from(1 << 29)))?;
    let exp_below = |steps: i64| if steps << shift <= 31 << 26 { exp_q31(times(-steps << shift, mantissa)) } else { 0 };
    let exps: Vec<_> = (0..256).map(exp_below).collect();

    let (length, inner) = (x.shape()[axis], x.shape()[axis + 1..].iter().product::<usize>());
    let mut values = x.to_i64();
    for line in 0..values.len().checked_div(length).unwrap_or(0) {
        let places = (0..length).map(|index| (line / inner * length + index) * inner + line % inner);
        let max = places.clone().map(|at| values[at]).max().unwrap_or_default();
        let sum_q19: i64 = places.clone().map(|at| shifted_right(exps[(max - values[at]) as usize], 12)).sum();
        let top_bit = sum_q19.ilog2() as i32;
        let reciprocal = reciprocal_q31(((i128::from(sum_q19) << 31) >> top_bit) as i64 - (1 << 31));
        for at in places {
            let steps = shifted_right(times(reciprocal, exps[(max - values[at]) as usize]), top_bit - 19 + 31 - 8);
            values[at] = steps.min(255) + i64::from(result.zero_point());
        }
    }
    Ok(values)
}
