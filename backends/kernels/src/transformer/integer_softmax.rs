//! Softmax along the last axis, in integers.

use super::reduce::greatest;
use crate::pool::{Pool, Scratch};
use crate::simd::{Simd, dispatch, round_small};
use crate::{Decoder, Encoder, Isa};

/// Softmax of each row of a matrix of codes.
#[derive(Clone, Debug)]
pub struct IntegerSoftmax {
    /// The length of a row.
    pub len: usize,
    /// Reads the codes, with a scale of 1.
    pub input: Decoder,
    /// The exponential of each distance below a row's greatest code.
    pub table: Vec<i32>,
    /// Requantizes probabilities in units of 2⁻²⁴.
    pub output: Encoder,
}

impl IntegerSoftmax {
    /// `input` and `out` have as many elements.
    pub fn run(&self, isa: Isa, input: &[u8], out: &mut [u8], pool: &mut Pool) {
        pool.rows(out, self.len * self.output.storage.size(), 2 * input.len(), |first, band, scratch| {
            dispatch!(narrow isa, rows(self, input, first, band, scratch));
        });
    }
}

#[inline(always)]
fn rows<S: Simd>(simd: S, job: &IntegerSoftmax, input: &[u8], first: usize, out: &mut [u8], scratch: &mut Scratch) {
    /// Short rows are decoded and encoded about this many values at a time.
    const RUN: usize = 256;
    let (len, size) = (job.len, job.output.storage.size());
    let run = RUN.next_multiple_of(len);
    let mut room = scratch.carve(2 * Scratch::bytes_for::<f32>(run));
    let (values, entries) = (room.take::<f32>(run), room.take::<i32>(len));
    for (start, out) in (first * len..).step_by(run).zip(out.chunks_mut(run * size)) {
        let values = &mut values[..out.len() / size];
        job.input.decode_into(simd, input, start, values);
        for row in values.chunks_exact_mut(len) {
            let top = match len < S::LANES {
                true => row.iter().fold(f32::MIN, |top, &code| if code > top { code } else { top }),
                false => greatest(simd, row, f32::MIN),
            };
            let mut total = 0;
            for (entry, &code) in entries.iter_mut().zip(&*row) {
                *entry = job.table[round_small(top - code) as usize];
                total += i64::from(*entry);
            }
            let inverse = (1 << 50) / total.max(1);
            for (value, &entry) in row.iter_mut().zip(&*entries) {
                *value = ((i64::from(entry) * inverse) >> 26) as i32 as f32;
            }
        }
        job.output.encode(simd, values, out);
    }
}
