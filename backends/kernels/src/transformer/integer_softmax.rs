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
    let len = job.len;
    let mut room = scratch.carve(2 * Scratch::bytes_for::<f32>(len));
    let (values, entries) = (room.take::<f32>(len), room.take::<i32>(len));
    for (row, out) in (first..).zip(out.chunks_exact_mut(len * job.output.storage.size())) {
        let codes = job.input.decode(simd, input, row * len, values);
        let (top, mut total) = (greatest(simd, codes, f32::MIN), 0);
        for (entry, &code) in entries.iter_mut().zip(codes) {
            *entry = job.table[round_small(top - code) as usize];
            total += i64::from(*entry);
        }
        let inverse = (1 << 50) / total.max(1);
        for (value, &entry) in values.iter_mut().zip(&*entries) {
            *value = ((i64::from(entry) * inverse) >> 26) as i32 as f32;
        }
        job.output.encode(simd, values, out);
    }
}
