//! Layer norm and RMS norm along the last axis, in integers.

use crate::pool::{Pool, Scratch};
use crate::simd::{Simd, dispatch, round_small};
use crate::{Decoder, Encoder, Isa};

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

#[inline(always)]
fn rows<S: Simd>(simd: S, job: &IntegerNorm, input: &[u8], first: usize, out: &mut [u8], scratch: &mut Scratch) {
    let len = job.scale.len();
    let mut room = scratch.carve(2 * Scratch::bytes_for::<i32>(len));
    let (values, codes) = (room.take::<f32>(len), room.take::<i32>(len));
    for (row, out) in (first..).zip(out.chunks_exact_mut(len * job.output.storage.size())) {
        let (mut sum, mut squares) = (0, 0);
        for (code, &value) in codes.iter_mut().zip(job.input.decode(input, row * len, values)) {
            *code = round_small(value);
            sum += i64::from(*code);
            squares += i64::from(*code) * i64::from(*code);
        }
        let sum = if job.rms { 0 } else { sum };
        let variance = (len as i128 * i128::from(squares) - i128::from(sum).pow(2)) as u128 + u128::from(job.epsilon);
        let inverse = ((1 << 68) / (variance << 32).isqrt()) as i64;
        for (((value, &code), &scale), &shift) in values.iter_mut().zip(&*codes).zip(&job.scale).zip(&job.shift) {
            let normalized = ((len as i64 * i64::from(code) - sum) * inverse + (1 << 35)) >> 36;
            *value = (normalized * i64::from(scale) + shift) as f32;
        }
        job.output.encode(simd, values, out);
    }
}
