//! Masked attention in float, a tile of queries and keys at a time, so that the matrix of scores is never stored.

mod few_queries;
mod rounded;

use std::ops::Range;

use super::reduce::greatest;
use super::softmax::{NEGLIGIBLE, exponentiate};
use crate::Isa;
use crate::float::pack::packed_len;
use crate::float::product::{PANEL, Product};
use crate::int::lanes::LaneKernel;
use crate::pool::{Pool, Scratch, Tile};
use crate::simd::{Floats, Simd, dispatch, map_lanes, math};

/// The queries and the keys of a tile, whose scores stay near the first-level cache. Product tiles divide both.
const BAND: usize = 48;
const KEY_BLOCK: usize = 192;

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
    /// Where the keys and the values are.
    pub layout: KeyLayout,
}

/// How keys and values lie in memory. Each one's own numbers are side by side.
#[derive(Clone, Copy, Debug)]
pub struct KeyLayout {
    /// How many heads in a row read one head of keys and values.
    pub group: usize,
    /// The keys' steps from one sequence, position and head to the next.
    pub key: [usize; 3],
    /// The values'.
    pub value: [usize; 3],
}

impl KeyLayout {
    /// Keys and values that are laid out as the queries are.
    pub fn dense(shape: AttentionShape) -> Self {
        let strides = |width: usize| [shape.keys * shape.heads * width, shape.heads * width, width];
        Self { group: 1, key: strides(shape.depth), value: strides(shape.value_depth) }
    }
}

/// Which keys each query sees.
#[derive(Clone, Copy, Debug, Default)]
pub struct Visible<'a> {
    /// What is added to the scores.
    pub mask: Option<Mask<'a>>,
    /// For each query of each sequence, how many keys come before those that are shut out. If it is empty, none is.
    pub ends: &'a [usize],
}

impl Visible<'_> {
    #[inline(always)]
    fn end(&self, shape: AttentionShape, sequence: usize, query: usize) -> usize {
        self.ends.get(sequence * shape.queries + query).map_or(shape.keys, |&end| end.min(shape.keys))
    }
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

    /// Adds the entries of one query to `scores`, which are those of the keys from `first` on.
    #[inline(always)]
    fn apply(&self, at: [usize; 3], first: usize, scores: &mut [f32]) {
        let span = self.span(at, scores.len());
        let span = span.start + first * self.strides[3]..span.end + first * self.strides[3];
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
    pub fn run(&self, isa: Isa, operands: [&[f32]; 3], visible: Visible<'_>, out: &mut [f32], pool: &mut Pool) {
        if few_queries::suits(self.shape) {
            return few_queries::run(self, isa, operands, visible, out, pool);
        }
        self.shape.for_each_head(out, 1, pool, |sequence, head, tile, scratch| {
            dispatch!(isa, attend(self, operands, visible, [sequence, head], tile, scratch));
        });
    }

    /// Whether [`Self::run_rounded`] would save time. Rounding the keys and values must pay for itself.
    pub fn gains_by_rounding(&self, isa: Isa, bits: usize) -> bool {
        self.shape.queries.min(self.shape.keys) >= rounded::LEAST_POSITIONS && LaneKernel::new(isa, bits).is_some()
    }

    /// Like [`Self::run`], with both products on codes of 8 or 16 `bits` if `isa` has a kernel for those.
    pub fn run_rounded(
        &self,
        isa: Isa,
        bits: usize,
        operands: [&[f32]; 3],
        visible: Visible<'_>,
        out: &mut [f32],
        pool: &mut Pool,
    ) {
        let Some(kernel) = LaneKernel::new(isa, bits) else { return self.run(isa, operands, visible, out, pool) };
        let job = rounded::Job::new(self, kernel, bits, operands, visible);
        self.shape.for_each_head(out, 1, pool, |sequence, head, tile, scratch| {
            job.run(isa, [sequence, head], tile, scratch);
        });
    }
}

#[inline(always)]
fn attend<S: Simd>(
    simd: S,
    attention: &Attention,
    [query, key, value]: [&[f32]; 3],
    visible: Visible<'_>,
    [sequence, head]: [usize; 2],
    mut out: Tile<'_, f32>,
    scratch: &mut Scratch,
) {
    let AttentionShape { keys, heads, depth, value_depth, .. } = attention.shape;
    let ([query_start, ..], layout) = (attention.shape.starts(sequence, head), attention.layout);
    let [key_start, value_start] = [layout.key, layout.value].map(|by| sequence * by[0] + head / layout.group * by[2]);
    let (value_width, band, block) =
        (value_depth.next_multiple_of(PANEL), BAND.min(out.rows().len()), KEY_BLOCK.min(keys.next_multiple_of(PANEL)));
    let lens = [packed_len(depth, keys), packed_len(keys, value_depth), band * depth, band * block, band * value_width];
    let mut carver = scratch.carve(lens.map(Scratch::bytes_for::<f32>).iter().sum());
    let [packed_keys, packed_values, queries, scores, sums] = lens.map(|len| carver.take::<f32>(len));

    pack_keys(&key[key_start..], layout.key[1], [depth, keys], packed_keys);
    for (first, packed) in (0..keys).step_by(KEY_BLOCK).zip(packed_values.chunks_mut(KEY_BLOCK * value_width)) {
        let len = KEY_BLOCK.min(keys - first);
        for position in 0..len {
            let value = &value[value_start + (first + position) * layout.value[1]..][..value_depth];
            for column in (0..value_width).step_by(S::LANES) {
                let at = (column / PANEL * len + position) * PANEL + column % PANEL;
                simd.load_part(&value[column.min(value_depth)..]).store(&mut packed[at..]);
            }
        }
    }

    for top in out.rows().step_by(BAND) {
        let height = BAND.min(out.rows().end - top);
        for (row, scaled) in queries.chunks_exact_mut(depth).take(height).enumerate() {
            let query = &query[query_start + (top + row) * heads * depth..];
            map_lanes!(simd: S, scaled, |query| query * simd.splat(attention.scale));
        }
        // Each row's best score so far, and the total of its exponentials from there.
        let (mut best, mut totals) = ([f32::MIN; BAND], [0.0; BAND]);
        let band_end = (top..top + height).map(|row| visible.end(attention.shape, sequence, row)).fold(1, usize::max);
        for first in (0..band_end).step_by(KEY_BLOCK) {
            let len = KEY_BLOCK.min(keys - first);
            let product =
                Product::of_matrices([height, depth, len.min(band_end - first).next_multiple_of(PANEL)], depth, block);
            product.run_here(simd, [queries, &packed_keys[first * depth..]], scores, false);
            for (row, scores) in scores.chunks_exact_mut(block).take(height).enumerate() {
                let seen = visible.end(attention.shape, sequence, top + row).saturating_sub(first).min(len);
                let (scores, unseen) = scores[..len].split_at_mut(seen);
                unseen.fill(0.0);
                if let Some(mask) = &visible.mask {
                    mask.apply([sequence, head, top + row], first, scores);
                }
                let before = best[row];
                best[row] = greatest(simd, scores, before);
                if first > 0 && best[row] > before {
                    let (sums, fading) = (
                        &mut sums[row * value_width..][..value_width],
                        math::exp(simd, simd.splat(before - best[row])),
                    );
                    map_lanes!(simd: S, in place sums, | | sums * fading);
                    totals[row] *= fading.fold(|first, _| first);
                }
                totals[row] += exponentiate(simd, scores, best[row], NEGLIGIBLE);
            }
            let product = Product::of_matrices([height, len, value_width], block, value_width);
            product.run_here(simd, [scores, &packed_values[first * value_width..]], sums, first > 0);
        }
        for (row, sums) in sums.chunks_exact(value_width).take(height).enumerate() {
            let (out, share) =
                (out.row(top + row), simd.splat(if totals[row] == 0.0 { 0.0 } else { 1.0 / totals[row] }));
            map_lanes!(simd: S, out, |sums| sums * share);
        }
    }
}

/// Makes each key, which lie `stride` apart, a column of the packed matrix.
#[inline(never)]
fn pack_keys(key: &[f32], stride: usize, [depth, keys]: [usize; 2], packed: &mut [f32]) {
    for (first, panel) in (0..keys).step_by(PANEL).zip(packed.as_chunks_mut::<PANEL>().0.chunks_exact_mut(depth)) {
        let len = PANEL.min(keys - first);
        if len < PANEL {
            panel.fill([0.0; PANEL]);
        }
        for column in 0..len {
            for (line, &x) in panel.iter_mut().zip(&key[(first + column) * stride..][..depth]) {
                line[column] = x;
            }
        }
    }
}
