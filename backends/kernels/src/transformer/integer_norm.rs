//! Layer norm and RMS norm along the last axis, in integers.

use crate::pool::{Pool, Scratch};
use crate::simd::{Simd, dispatch, round_small};
use crate::{Decoder, Encoder, Isa};

/// About how many values are in the first-level cache at a time.
const BLOCK: usize = 1024;

/// Normalizes each row of codes to fixed point with 16 bits after the point, then scales, shifts and requantizes it.
#[derive(Clone, Debug)]
pub struct IntegerNorm {
    /// Reads the codes, with a scale of 1.
    pub input: Decoder,
    /// One for each element of a row.
    pub scale: Vec<i32>,
    /// One for each element of a row, in the units of the scaled value.
    pub shift: Vec<i64>,
    /// What is added to the variance, in units of the square of a step over the row's length. At least 1.
    pub epsilon: u64,
    /// Whether the mean is taken as zero.
    pub rms: bool,
    /// Requantizes the result.
    pub output: Encoder,
}

impl IntegerNorm {
    /// `input` and `out` have as many elements.
    pub fn run(&self, isa: Isa, input: &[u8], out: &mut [u8], pool: &mut Pool) {
        pool.rows(out, self.scale.len() * self.output.storage.size(), input.len(), |first, band, scratch| {
            dispatch!(isa, rows(self, input, first, band, scratch));
        });
    }
}

/// The fraction bits of a row's reciprocal deviation, beyond those of the normalized value.
const FRACTION: u32 = 36;

/// Every whole number here is below 2⁵³, so `f64` holds it exactly. Unlike `i64`, it has vector multiplies everywhere.
#[inline(always)]
fn rows<S: Simd>(simd: S, job: &IntegerNorm, input: &[u8], first: usize, out: &mut [u8], scratch: &mut Scratch) {
    let (len, size) = (job.scale.len(), job.output.storage.size());
    // Short rows are decoded and encoded several at a time.
    let block = (BLOCK / len).max(1) * len;
    let mut room = scratch.carve(Scratch::bytes_for::<f32>(block) + 2 * Scratch::bytes_for::<f64>(len));
    let (values, scales, shifts) = (room.take::<f32>(block), room.take::<f64>(len), room.take::<f64>(len));
    scales.iter_mut().zip(&job.scale).for_each(|(out, &scale)| *out = scale.into());
    shifts.iter_mut().zip(&job.shift).for_each(|(out, &shift)| *out = shift as f64);
    for (index, out) in out.chunks_mut(block * size).enumerate() {
        let values = &mut values[..out.len() / size];
        job.input.decode_into(simd, input, first * len + index * block, values);
        for row in values.chunks_exact_mut(len) {
            let [(step, fine_step), (start, fine_start)] = job.line(row);
            for ((value, &scale), &shift) in row.iter_mut().zip(&*scales).zip(&*shifts) {
                let code = f64::from(*value);
                let normalized = code * step + start + (code * fine_step + fine_start).floor();
                *value = (normalized * scale + shift) as f32;
            }
        }
        job.output.encode(simd, values, out);
    }
}

impl IntegerNorm {
    /// The slope and the offset that normalize a row's codes, each as a whole part and a fraction.
    #[inline(always)]
    fn line(&self, row: &[f32]) -> [(f64, f64); 2] {
        let (mut sum, mut squares) = (0_i64, 0_u64);
        for &value in row {
            let code = round_small(value);
            sum = sum.wrapping_add(code.into());
            squares = squares.wrapping_add((code.wrapping_mul(code) as u32).into());
        }
        let (len, sum) = (row.len() as i128, if self.rms { 0 } else { i128::from(sum) });
        let variance = (len * i128::from(squares) - sum * sum) as u128 + u128::from(self.epsilon);
        let inverse = ((1 << 68) / u128::from(square_root(variance))) as i128;
        [len * inverse, (1 << (FRACTION - 1)) - sum * inverse].map(|fixed| {
            let fraction = fixed as i64 & ((1 << FRACTION) - 1);
            ((fixed >> FRACTION) as i64 as f64, fraction as f64 / (1_i64 << FRACTION) as f64)
        })
    }
}

/// `(variance << 32).isqrt()`, several times faster. The variance is below 2⁷³.
#[inline(always)]
fn square_root(variance: u128) -> u64 {
    let mut root = (((variance >> 24) as i64 as f64 * 16_777_216.0 + f64::from(variance as u32 & 0xff_ffff)).sqrt()
        * 65_536.0) as i64 as u64;
    while u128::from(root).pow(2) > variance << 32 {
        root -= 1;
    }
    while u128::from(root + 1).pow(2) <= variance << 32 {
        root += 1;
    }
    root
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_square_root_is_exact_beside_perfect_squares_of_every_size() {
        for bits in 0..37 {
            let square = (fastrand::Rng::with_seed(bits).u128(..1 << bits) + 1).pow(2);
            for variance in [square, square + 1, (square - 1).max(1), 2 * square] {
                assert_eq!(u128::from(super::square_root(variance)), (variance << 32).isqrt());
            }
        }
    }
}
