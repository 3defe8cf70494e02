//! Attention on bytes, a band of queries at a time, on the kernels of integer products.
#![allow(unsafe_code)]

use std::ops::Range;

use super::{Exponential, IntegerAttention, steps};
use crate::Isa;
use crate::int::Codes;
use crate::int::words::{Centre, Lines, WordMatrix};
use crate::pool::{Scratch, Tile};
use crate::simd::{Floats, MAX_LANES, Simd, dispatch};
use crate::transformer::{AttentionShape, Mask, MaskValues};

/// The queries that share each load of keys and values. Every kernel's rows divide it.
const BAND: usize = 24;

/// Scores are smaller than this, and the exponential's table ends within twice as many steps.
const SCORE_LIMIT: i32 = 1 << 28;

/// An offset that puts any score further below any other than the table reaches.
const SHUT_OUT: i32 = -4 * SCORE_LIMIT;

pub(super) struct Tiled<'a> {
    isa: Isa,
    job: &'a IntegerAttention,
    keys: WordMatrix,
    values: WordMatrix,
}

impl<'a> Tiled<'a> {
    /// `None` unless the operands are bytes, and scores and the totals of exponentials fit 32 bits.
    pub fn new(isa: Isa, job: &'a IntegerAttention) -> Option<Self> {
        let AttentionShape { keys, depth, value_depth, .. } = job.shape;
        let fits = job.inputs.iter().all(|input| input.storage.size() == 1)
            && depth < SCORE_LIMIT as usize / (255 * 255)
            && job.exponential.reach <= i64::from(2 * SCORE_LIMIT)
            && keys < 1 << 16;
        fits.then(|| Self {
            isa,
            job,
            keys: WordMatrix::new(isa, [depth, keys]),
            values: WordMatrix::new(isa, [keys, value_depth]),
        })
    }

    pub fn run(
        &self,
        operands: [&[u8]; 3],
        mask: Option<Mask<'_>>,
        at: [usize; 2],
        out: Tile<'_, u8>,
        scratch: &mut Scratch,
    ) {
        dispatch!(self.isa, attend(self, operands, mask, at, out, scratch));
    }
}

#[inline(always)]
fn attend<S: Simd>(
    simd: S,
    tiled: &Tiled<'_>,
    operands: [&[u8]; 3],
    mask: Option<Mask<'_>>,
    [sequence, head]: [usize; 2],
    mut out: Tile<'_, u8>,
    scratch: &mut Scratch,
) {
    let Tiled { job, keys: key_matrix, values: value_matrix, .. } = *tiled;
    let AttentionShape { keys, heads, depth, value_depth, .. } = job.shape;
    let starts = job.shape.starts(sequence, head);
    let centres = job.inputs.map(|input| Centre::new(Codes { storage: input.storage, zero: input.zero }));
    let (query_len, shares_len) = (key_matrix.padded_depth(), value_matrix.padded_depth());
    let (scores_len, sums_len) = (keys.next_multiple_of(MAX_LANES), value_depth.next_multiple_of(MAX_LANES));
    let spare_len = key_matrix.spare_len().max(value_matrix.spare_len());
    let word_lens =
        [key_matrix.packed_len(), value_matrix.packed_len(), spare_len, BAND * query_len, BAND * shares_len];
    let int_lens = [BAND * scores_len, BAND * sums_len, scores_len, scores_len.max(sums_len), sums_len];
    let bytes = word_lens.map(Scratch::bytes_for::<i16>).into_iter().chain(int_lens.map(Scratch::bytes_for::<i32>));
    let mut carver = scratch.carve(bytes.sum());
    let [packed_keys, packed_values, spare, queries, shares] = word_lens.map(|len| carver.take::<i16>(len));
    let [scores, sums, offsets, zeros, floats] = int_lens.map(|len| carver.take::<i32>(len));
    let floats = bytemuck::cast_slice_mut::<i32, f32>(floats);
    zeros.fill(0);

    let lines = |operand: usize, width: usize, are_columns: bool| Lines {
        bytes: &operands[operand][starts[operand]..],
        stride: heads * width,
        centre: centres[operand],
        are_columns,
    };
    key_matrix.pack(simd, lines(1, depth, true), packed_keys, spare);
    value_matrix.pack(simd, lines(2, value_depth, false), packed_values, spare);

    // Scores past the last key come from stale weights, and are overwritten before they are read.
    offsets[..keys].fill(0);
    offsets[keys..].fill(SHUT_OUT);
    let (mut known_span, mut has_keys) = (0..0, true);
    for top in out.rows().step_by(BAND) {
        let height = BAND.min(out.rows().end - top);
        let (queries, shares) = (&mut queries[..height * query_len], &mut shares[..height * shares_len]);
        for (row, query) in queries.chunks_exact_mut(query_len).enumerate() {
            centres[0].write(simd, &operands[0][starts[0] + (top + row) * heads * depth..][..depth], query);
        }
        key_matrix.multiply(queries, packed_keys, 0..keys, zeros, scores, scores_len);
        for (row, (scores, shares)) in
            scores.chunks_exact_mut(scores_len).zip(shares.chunks_exact_mut(shares_len)).enumerate()
        {
            if let Some(mask) = mask {
                let span = mask.span([sequence, head, top + row], keys);
                if span != known_span {
                    has_keys = find_offsets(mask.values, span.clone(), job.score_unit, &mut offsets[..keys]);
                    known_span = span;
                }
            }
            if has_keys {
                scores[keys..].fill(0);
                softmax(simd, &job.exponential, scores, offsets, shares);
            } else {
                shares.fill(0);
            }
        }
        value_matrix.multiply(shares, packed_values, 0..value_depth, zeros, sums, sums_len);
        for (row, sums) in sums.chunks_exact(sums_len).take(height).enumerate() {
            for (floats, sums) in floats.chunks_exact_mut(S::LANES).zip(sums.chunks_exact(S::LANES)) {
                simd.to_floats(simd.load_ints(sums)).store(floats);
            }
            job.output.encode(simd, &floats[..value_depth], out.row(top + row));
        }
    }
}

/// Writes what the mask adds to each score, less the most that it adds to any, which changes no share. Tells whether
/// any key is left.
fn find_offsets(mask: MaskValues<'_>, span: Range<usize>, unit: f64, offsets: &mut [i32]) -> bool {
    let len = span.len();
    match mask {
        MaskValues::Keep(keep, _) => {
            for (offset, &keep) in offsets.iter_mut().zip(&keep[span]) {
                *offset = if keep == 0 { SHUT_OUT } else { 0 };
            }
        }
        MaskValues::Add(entries) => {
            let most = entries[span.clone()].iter().filter_map(|&entry| steps(entry, unit)).max().unwrap_or(0);
            for (offset, &entry) in offsets.iter_mut().zip(&entries[span]) {
                *offset = steps(entry, unit).map_or(SHUT_OUT, |steps| (steps - most).max(SHUT_OUT.into()) as i32);
            }
        }
    }
    let first = offsets[0];
    offsets[len..].fill(first);
    offsets.contains(&0)
}

/// Writes the shares of `scores + offsets`, which are whole lines, and uses up `scores`. The compiler vectorizes it.
#[inline(always)]
fn softmax<S: Simd>(simd: S, exponential: &Exponential, scores: &mut [i32], offsets: &[i32], shares: &mut [i16]) {
    let (table, reach, multiplier) = (&exponential.table[..], exponential.reach as u32, exponential.multiplier as u64);
    let last = u32::try_from(table.len() - 1).expect("a table has an end");
    let mut best = i32::MIN;
    for (score, offset) in scores.iter_mut().zip(offsets) {
        *score += offset;
        best = best.max(*score);
    }
    for score in scores.iter_mut() {
        let distance = (best.wrapping_sub(*score) as u32).min(reach);
        *score = last.min(((u64::from(distance) * multiplier + (1 << 39)) >> 40) as u32) as i32;
    }
    let mut total = 0;
    for score in scores.iter_mut() {
        // SAFETY: the index is at most `last`.
        *score = unsafe { *table.get_unchecked(*score as u32 as usize) }.into();
        total += *score;
    }
    let inverse = ((i64::from(table[0]) << 30) / i64::from(total)) as u32;
    for score in scores.iter_mut() {
        *score = ((u64::from(*score as u32) * u64::from(inverse) + (1 << 29)) >> 30) as i32;
    }
    for (shares, scores) in shares.chunks_mut(2 * S::LANES).zip(scores.chunks(2 * S::LANES)) {
        let halves = [simd.load_ints(scores), simd.load_ints(&scores[scores.len() - S::LANES..])];
        simd.store_ints_part(simd.narrow_to_words(halves), shares);
    }
}
