//! Softmax along the last axis, in integers.

use crate::pool::{Pool, Scratch};
use crate::simd::{Simd, dispatch};
use crate::{Decoder, Encoder, Isa};

/// The exponential function on integer scores, as a table.
#[derive(Clone, Debug)]
pub struct Exponential {
    /// Falls from its first entry, which stands for 1, to its last, which is 0.
    pub table: Vec<i16>,
    /// The entries to one step of a score, with 40 bits after the point.
    pub multiplier: i64,
    /// A distance below the best score at which the table has ended.
    pub reach: i64,
}

impl Exponential {
    /// The score of a key that is masked out.
    pub(super) const MASKED: i64 = i64::MIN;

    /// Writes the softmax of `scores`, on a scale where the table's first entry is 1.
    #[inline(always)]
    pub(super) fn shares(&self, scores: &[i64], out: &mut [i32]) {
        let (top, last) = (scores.iter().copied().max().unwrap_or(Self::MASKED), self.table.len() - 1);
        if top == Self::MASKED {
            return out.fill(0);
        }
        let mut total = 0;
        for (out, &score) in out.iter_mut().zip(scores) {
            let index = (top.saturating_sub(score).min(self.reach) * self.multiplier + (1 << 39)) >> 40;
            *out = self.table[last.min(index as usize)].into();
            total += i64::from(*out);
        }
        let inverse = ((i64::from(self.table[0]) << 30) / total) as i32;
        for out in out {
            *out = ((i64::from(*out) * i64::from(inverse) + (1 << 29)) >> 30) as i32;
        }
    }
}

/// Softmax of each row of a matrix of codes.
#[derive(Clone, Debug)]
pub struct IntegerSoftmax {
    /// The length of a row.
    pub len: usize,
    /// Reads the codes, with a scale of 1.
    pub input: Decoder,
    /// Turns them into shares.
    pub exponential: Exponential,
    /// Requantizes the shares.
    pub output: Encoder,
}

impl IntegerSoftmax {
    /// `input` and `out` have as many elements.
    pub fn run(&self, isa: Isa, input: &[u8], out: &mut [u8], pool: &mut Pool) {
        pool.rows(out, self.len * self.output.storage.size(), 2 * input.len(), |first, band, scratch| {
            dispatch!(isa, rows(self, input, first, band, scratch));
        });
    }
}

#[inline(always)]
fn rows<S: Simd>(simd: S, job: &IntegerSoftmax, input: &[u8], first: usize, out: &mut [u8], scratch: &mut Scratch) {
    let len = job.len;
    let mut room = scratch.carve(3 * Scratch::bytes_for::<i64>(len));
    let (values, scores, shares) = (room.take::<f32>(len), room.take::<i64>(len), room.take::<i32>(len));
    for (row, out) in (first..).zip(out.chunks_exact_mut(len * job.output.storage.size())) {
        for (score, &code) in scores.iter_mut().zip(job.input.decode(input, row * len, values)) {
            *score = code as i64;
        }
        job.exponential.shares(scores, shares);
        for (value, &share) in values.iter_mut().zip(&*shares) {
            *value = share as f32;
        }
        job.output.encode(simd, values, out);
    }
}
