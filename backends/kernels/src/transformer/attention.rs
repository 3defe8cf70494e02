//! Masked attention in float, a few queries at a time, so that the matrix of scores is never stored.

use std::ops::Range;

use super::reduce::greatest;
use super::softmax::exponentiate;
use super::tile::{Line, PANEL, TILE_ROWS, accumulate};
use crate::Isa;
use crate::pool::{Pool, Scratch, Tile};
use crate::simd::{Simd, dispatch};

/// The queries that meet each panel of keys or values while it is in the first-level cache.
const BAND: usize = 4 * TILE_ROWS;

/// The sizes of attention. Queries, keys, values and the result are each `[batch, position, head, width]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttentionShape {
    /// The number of sequences.
    pub batch: usize,
    /// The number of queries in a sequence.
    pub queries: usize,
    /// The number of keys, and of values, in a sequence. At least one.
    pub keys: usize,
    /// The number of heads.
    pub heads: usize,
    /// The width of a query or key. At least one.
    pub depth: usize,
    /// The width of a value. At least one.
    pub value_depth: usize,
}

/// A mask over `[batch, head, query, key]`.
#[derive(Clone, Copy, Debug)]
pub struct Mask<'a> {
    /// What it holds.
    pub values: MaskValues<'a>,
    /// The step along each axis, or 0 where it is broadcast. The last is 0 or 1.
    pub strides: [usize; 4],
}

/// The two kinds of mask.
#[derive(Clone, Copy, Debug)]
pub enum MaskValues<'a> {
    /// Where the byte is 0, the number is added to the score.
    Keep(&'a [u8], f32),
    /// These are added to the scores.
    Add(&'a [f32]),
}

/// `softmax(scale · query · keyᵀ + mask) · value`. A query whose scores are all −∞ gives zeros.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    /// The sizes.
    pub shape: AttentionShape,
    /// What multiplies the scores.
    pub scale: f32,
}

impl AttentionShape {
    /// Cuts the result into tiles of one head and some queries, and calls `job(sequence, head, tile, scratch)`.
    pub(super) fn for_each_head<T: Send>(
        &self,
        out: &mut [T],
        units_per_value: usize,
        pool: &mut Pool,
        job: impl Fn(usize, usize, Tile<'_, T>, &mut Scratch) + Sync,
    ) {
        let width = self.value_depth * units_per_value;
        if out.is_empty() {
            return;
        }
        let nanos = self.heads * self.queries * self.keys * (self.depth + self.value_depth) / 30;
        let rows = self.queries.div_ceil(pool.tasks_for(nanos).min(pool.threads()).div_ceil(self.heads));
        for (sequence, out) in out.chunks_exact_mut(self.queries * self.heads * width).enumerate() {
            pool.tiles(out, self.heads * width, [rows, width], |tile, scratch| {
                job(sequence, tile.columns().start / width, tile, scratch);
            });
        }
    }

    /// Where a head's query, key and value start, at the first position of a sequence.
    pub(super) fn starts(&self, sequence: usize, head: usize) -> [usize; 3] {
        let start = |positions: usize, width: usize| (sequence * positions * self.heads + head) * width;
        [start(self.queries, self.depth), start(self.keys, self.depth), start(self.keys, self.value_depth)]
    }
}

impl Mask<'_> {
    /// Where the mask holds one query's entries: one for each key, or a single one for all.
    #[inline(always)]
    pub(super) fn span(&self, [sequence, head, query]: [usize; 3], keys: usize) -> Range<usize> {
        let start = sequence * self.strides[0] + head * self.strides[1] + query * self.strides[2];
        start..start + if self.strides[3] == 0 { 1 } else { keys }
    }

    #[inline(always)]
    fn apply(&self, at: [usize; 3], scores: &mut [f32]) {
        let span = self.span(at, scores.len());
        match self.values {
            MaskValues::Keep(keep, fill) => add(scores, &keep[span], |keep| if keep == 0 { fill } else { 0.0 }),
            MaskValues::Add(values) => add(scores, &values[span], |value| value),
        }
    }
}

#[inline(always)]
fn add<T: Copy>(scores: &mut [f32], mask: &[T], value: impl Fn(T) -> f32) {
    if let [only] = mask {
        for score in scores {
            *score += value(*only);
        }
    } else {
        for (score, &entry) in scores.iter_mut().zip(mask) {
            *score += value(entry);
        }
    }
}

impl Attention {
    /// The operands are the queries, the keys and the values.
    pub fn run(&self, isa: Isa, operands: [&[f32]; 3], mask: Option<Mask<'_>>, out: &mut [f32], pool: &mut Pool) {
        self.shape.for_each_head(out, 1, pool, |sequence, head, tile, scratch| {
            dispatch!(isa, attend(self, operands, mask, [sequence, head], tile, scratch));
        });
    }
}

#[inline(always)]
fn attend<S: Simd>(
    simd: S,
    attention: &Attention,
    [query, key, value]: [&[f32]; 3],
    mask: Option<Mask<'_>>,
    [sequence, head]: [usize; 2],
    mut out: Tile<'_, f32>,
    scratch: &mut Scratch,
) {
    let AttentionShape { keys, heads, depth, value_depth, .. } = attention.shape;
    let [query_start, key_start, value_start] = attention.shape.starts(sequence, head);
    let (key_panels, value_panels) = (keys.div_ceil(PANEL), value_depth.div_ceil(PANEL));
    let lines = scratch.slice::<Line>(key_panels * (depth + BAND) + value_panels * keys);
    let (packed_keys, lines) = lines.split_at_mut(key_panels * depth);
    let (packed_values, scores) = lines.split_at_mut(value_panels * keys);

    packed_keys[(key_panels - 1) * depth..].fill([0.0; PANEL]);
    for position in 0..keys {
        let key = &key[key_start + position * heads * depth..][..depth];
        for (line, &x) in packed_keys[position / PANEL * depth..].iter_mut().zip(key) {
            line[position % PANEL] = x * attention.scale;
        }
        let (whole, rest) = value[value_start + position * heads * value_depth..][..value_depth].as_chunks();
        for (panel, line) in whole.iter().enumerate() {
            packed_values[panel * keys + position] = *line;
        }
        if !rest.is_empty() {
            let line = &mut packed_values[whole.len() * keys + position];
            *line = [0.0; PANEL];
            line[..rest.len()].copy_from_slice(rest);
        }
    }

    for top in out.rows().step_by(BAND) {
        let height = BAND.min(out.rows().end - top);
        let mut sums = [[0.0; PANEL]; BAND];
        let query = &query[query_start + top * heads * depth..];
        for (index, panel) in packed_keys.chunks_exact(depth).enumerate() {
            accumulate(simd, query, heads * depth, panel, &mut sums[..height]);
            for (row, sum) in sums[..height].iter_mut().enumerate() {
                scores[row * key_panels + index] = std::mem::take(sum);
            }
        }
        let (scores, mut shares) = (scores.as_flattened_mut(), [0.0; BAND]);
        for (row, scores) in scores.chunks_exact_mut(key_panels * PANEL).take(height).enumerate() {
            if let Some(mask) = &mask {
                mask.apply([sequence, head, top + row], &mut scores[..keys]);
            }
            // With the padding shut out, whole vectors can be taken.
            scores[keys..].fill(f32::NEG_INFINITY);
            let total = exponentiate(simd, scores, greatest(scores, f32::MIN));
            shares[row] = if total == 0.0 { 0.0 } else { 1.0 / total };
        }
        for (index, panel) in packed_values.chunks_exact(keys).enumerate() {
            accumulate(simd, scores, key_panels * PANEL, panel, &mut sums[..height]);
            for (row, sum) in sums[..height].iter_mut().enumerate() {
                for (out, sum) in out.row(top + row)[index * PANEL..].iter_mut().zip(&std::mem::take(sum)) {
                    *out = sum * shares[row];
                }
            }
        }
    }
}
