//! Attention for the few queries of a step of decoding. Memory sets its speed, so each key and value is read once, in
//! place and in order, for all the heads that share it.

use std::ops::Range;

use super::{Attention, AttentionShape, Visible};
use crate::Isa;
use crate::pool::{Pool, Scratch};
use crate::simd::{Floats, Simd, dispatch, map_lanes, prefetch_floats};
use crate::transformer::reduce::greatest;
use crate::transformer::softmax::{NEGLIGIBLE, exponentiate};

/// With more queries than this, packing the keys for the product's tiles pays, unless there are only so many scores.
const MAX_QUERIES: usize = 4;
const FEW_SCORES: usize = 128;

/// The positions that are taken at once, and how many ahead memory is asked for.
const STEP: usize = 4;
const AHEAD: usize = 8;

pub(super) fn suits(shape: AttentionShape) -> bool {
    shape.queries <= MAX_QUERIES || shape.queries * shape.keys <= FEW_SCORES
}

pub(super) fn run(
    attention: &Attention,
    isa: Isa,
    operands: [&[f32]; 3],
    visible: Visible<'_>,
    out: &mut [f32],
    pool: &mut Pool,
) {
    let AttentionShape { queries, keys, heads, depth, value_depth, .. } = attention.shape;
    let (group, nanos) = (attention.layout.group, heads * keys * (depth + value_depth) / 8);
    for (row, out) in out.chunks_exact_mut(heads * value_depth).enumerate() {
        let query = [row / queries, row % queries];
        pool.rows(out, group * value_depth, nanos, |first, out, scratch| {
            let shared = first..first + out.len() / (group * value_depth);
            dispatch!(isa, attend(attention, operands, visible, query, shared, out, scratch));
        });
    }
}

/// One query's heads that read the `shared` heads of keys and values.
#[inline(always)]
#[allow(clippy::too_many_arguments)]
fn attend<S: Simd>(
    simd: S,
    attention: &Attention,
    [query, key, value]: [&[f32]; 3],
    visible: Visible<'_>,
    [sequence, row]: [usize; 2],
    shared: Range<usize>,
    out: &mut [f32],
    scratch: &mut Scratch,
) {
    let (AttentionShape { queries, heads, depth, value_depth, .. }, layout) = (attention.shape, attention.layout);
    let keys = visible.end(attention.shape, sequence, row);
    out.fill(0.0);
    if keys == 0 {
        return;
    }
    let (first_head, count) = (shared.start * layout.group, shared.len() * layout.group);
    let query = &query[((sequence * queries + row) * heads + first_head) * depth..][..count * depth];
    let row_len = keys.next_multiple_of(STEP);
    let scores = scratch.slice::<f32>(count * row_len);

    for first in (0..keys).step_by(STEP) {
        for (own, head) in shared.clone().enumerate() {
            let rows = rows_from(key, layout.key, [sequence, first, head], keys, depth);
            for own in own * layout.group..(own + 1) * layout.group {
                let products = dots(simd, &query[own * depth..][..depth], rows);
                for (score, product) in scores[own * row_len + first..].iter_mut().zip(products) {
                    *score = product * attention.scale;
                }
            }
        }
    }
    for (scores, head) in scores.chunks_exact_mut(row_len).zip(first_head..) {
        let (scores, beyond) = scores.split_at_mut(keys);
        beyond.fill(0.0);
        if let Some(mask) = &visible.mask {
            mask.apply([sequence, head, row], 0, scores);
        }
        let total = exponentiate(simd, scores, greatest(simd, scores, f32::MIN), NEGLIGIBLE);
        let share = simd.splat(if total == 0.0 { 0.0 } else { 1.0 / total });
        map_lanes!(simd: S, in place scores, | | scores * share);
    }
    for first in (0..keys).step_by(STEP) {
        for (own, head) in shared.clone().enumerate() {
            let [a, b, c, d] = rows_from(value, layout.value, [sequence, first, head], keys, value_depth);
            for own in own * layout.group..(own + 1) * layout.group {
                let sums = &mut out[own * value_depth..][..value_depth];
                let shares = &scores[own * row_len + first..][..STEP];
                let [p, q] = [simd.splat(shares[0]), simd.splat(shares[1])];
                let [r, s] = [simd.splat(shares[2]), simd.splat(shares[3])];
                map_lanes!(simd: S, in place sums, |a, b, c, d| a.mul_add(p, b * q) + c.mul_add(r, d.mul_add(s, sums)));
            }
        }
    }
}

/// One head's rows at the positions from `first`. The last of `count` stands in for those beyond it.
#[inline(always)]
fn rows_from(
    all: &[f32],
    strides: [usize; 3],
    [sequence, first, head]: [usize; 3],
    count: usize,
    width: usize,
) -> [&[f32]; STEP] {
    let mut rows = [&all[..0]; STEP];
    for (position, row) in (first..).zip(&mut rows) {
        *row = &all[sequence * strides[0] + position.min(count - 1) * strides[1] + head * strides[2]..][..width];
        prefetch_floats(row.as_ptr().wrapping_add(AHEAD * strides[1]), width);
    }
    rows
}

#[inline(always)]
fn dots<S: Simd>(simd: S, query: &[f32], keys: [&[f32]; STEP]) -> [f32; STEP] {
    let mut sums = [simd.splat(0.0); STEP];
    let whole = query.len() / S::LANES * S::LANES;
    for at in (0..whole).step_by(S::LANES) {
        let query = simd.load(&query[at..]);
        for (sum, key) in sums.iter_mut().zip(keys) {
            *sum = simd.load(&key[at..]).mul_add(query, *sum);
        }
    }
    let mut products = [0.0; STEP];
    for ((product, mut sum), key) in products.iter_mut().zip(sums).zip(keys) {
        if whole < query.len() {
            sum = simd.load_part(&key[whole..]).mul_add(simd.load_part(&query[whole..]), sum);
        }
        *product = sum.fold(|a, b| a + b);
    }
    products
}
