//! Masked attention in integers.

mod tiled;

use std::ops::Range;

use super::{AttentionShape, Mask, MaskValues};
use crate::pool::{Pool, Scratch, Tile};
use crate::simd::{Simd, dispatch, round_small};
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
    const MASKED: i64 = i64::MIN;

    /// Writes the softmax of `scores`, on a scale where the table's first entry is 1.
    #[inline(always)]
    fn shares(&self, scores: &[i64], out: &mut [i32]) {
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

/// Exact scores, a softmax by table, and an exact weighted sum, which alone is requantized.
#[derive(Clone, Debug)]
pub struct IntegerAttention {
    /// The sizes.
    pub shape: AttentionShape,
    /// These read the codes of queries, keys and values, with a scale of 1.
    pub inputs: [Decoder; 3],
    /// Turns scores into shares.
    pub exponential: Exponential,
    /// The real value of a step of a score, to which a float mask is rounded.
    pub score_unit: f64,
    /// Requantizes the weighted sum.
    pub output: Encoder,
}

#[inline(always)]
fn dot(left: &[i32], right: &[i32]) -> i64 {
    let mut sum = 0_i64;
    for (&a, &b) in left.iter().zip(right) {
        sum = sum.wrapping_add(i64::from(a) * i64::from(b));
    }
    sum
}

/// A float mask's entry in steps of a score, unless it shuts the key out.
fn steps(entry: f32, unit: f64) -> Option<i64> {
    (entry != f32::NEG_INFINITY).then(|| ((f64::from(entry) / unit).round() as i64).clamp(-1 << 60, 1 << 60))
}

impl IntegerAttention {
    /// The operands are the queries, the keys and the values. False and −∞ in a mask shut a key out wholly, and a
    /// query with no key left gives zeros.
    pub fn run(&self, isa: Isa, operands: [&[u8]; 3], mask: Option<Mask<'_>>, out: &mut [u8], pool: &mut Pool) {
        let tiled = tiled::Tiled::new(isa, self);
        self.shape.for_each_head(out, self.output.storage.size(), pool, |sequence, head, tile, scratch| match &tiled {
            Some(tiled) => tiled.run(operands, mask, [sequence, head], tile, scratch),
            None => dispatch!(narrow isa, attend(self, operands, mask, [sequence, head], tile, scratch)),
        });
    }
}

/// One dot product at a time, in 64 bits, which serves any codes and sizes.
#[inline(always)]
fn attend<S: Simd>(
    simd: S,
    job: &IntegerAttention,
    operands: [&[u8]; 3],
    mask: Option<Mask<'_>>,
    [sequence, head]: [usize; 2],
    mut out: Tile<'_, u8>,
    scratch: &mut Scratch,
) {
    let AttentionShape { keys, heads, depth, value_depth, .. } = job.shape;
    let (starts, widest) = (job.shape.starts(sequence, head), depth.max(value_depth));
    let bytes = 2 * Scratch::bytes_for::<i32>(keys * widest) + 5 * Scratch::bytes_for::<i64>(keys.max(widest));
    let mut room = scratch.carve(bytes);
    let (key_rows, value_columns) = (room.take::<i32>(keys * depth), room.take::<i32>(keys * value_depth));
    let (floats, query, scores) = (room.take::<f32>(widest), room.take::<i32>(depth), room.take::<i64>(keys));
    let shares = room.take::<i32>(keys);
    let mut read = |operand: usize, position: usize, width: usize, out: &mut [i32], step: usize| {
        let start = starts[operand] + position * heads * width;
        for (at, &value) in
            job.inputs[operand].decode(simd, operands[operand], start, &mut floats[..width]).iter().enumerate()
        {
            out[at * step] = round_small(value);
        }
    };
    for position in 0..keys {
        read(1, position, depth, &mut key_rows[position * depth..], 1);
        read(2, position, value_depth, &mut value_columns[position..], keys);
    }

    for row in out.rows() {
        let codes = job.inputs[0].decode(simd, operands[0], starts[0] + row * heads * depth, &mut floats[..depth]);
        for (out, &code) in query.iter_mut().zip(codes) {
            *out = round_small(code);
        }
        for (score, key) in scores.iter_mut().zip(key_rows.chunks_exact(depth)) {
            *score = dot(query, key);
        }
        if let Some(mask) = mask {
            apply(mask.values, mask.span([sequence, head, row], keys), job.score_unit, scores);
        }
        job.exponential.shares(scores, shares);
        for (sum, values) in floats.iter_mut().zip(value_columns.chunks_exact(keys)) {
            *sum = dot(shares, values) as f32;
        }
        job.output.encode(simd, &floats[..value_depth], out.row(row));
    }
}

fn apply(mask: MaskValues<'_>, span: Range<usize>, unit: f64, scores: &mut [i64]) {
    match mask {
        MaskValues::Keep(keep, _) => {
            for (score, &keep) in scores.iter_mut().zip(keep[span].iter().cycle()) {
                *score = if keep == 0 { Exponential::MASKED } else { *score };
            }
        }
        MaskValues::Add(values) => {
            for (score, &value) in scores.iter_mut().zip(values[span].iter().cycle()) {
                *score = steps(value, unit).map_or(Exponential::MASKED, |steps| *score + steps);
            }
        }
    }
}
