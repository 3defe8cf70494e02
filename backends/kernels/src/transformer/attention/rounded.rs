//! Float attention whose two products are integer ones.
//!
//! Queries, keys and values lose their means first, which are put back exactly. Then each query and each key has a
//! scale, as has each column of the values, and each query's shares of one block of keys.

use std::f32::consts::LOG2_E;

use bytemuck::{cast_slice, cast_slice_mut};

use super::{Attention, AttentionShape, Visible};
use crate::Isa;
use crate::int::lanes::LaneKernel;
use crate::pool::{Scratch, Tile};
use crate::simd::{Floats, MAX_LANES, ROUNDER, Simd, map_lanes, math, prefetch};
use crate::transformer::reduce::{greatest, sum};

pub(super) const LEAST_POSITIONS: usize = 96;

const KEY_BLOCK: usize = 256;
/// Room for any kernel's band of rows, in whole vectors.
const PADDED_BAND: usize = 32;

pub(super) struct Job<'a> {
    attention: &'a Attention,
    kernel: LaneKernel,
    operands: [&'a [f32]; 3],
    visible: Visible<'a>,
    /// The greatest code of a query or key, of a value and of a share. No sum of their products overflows.
    most: [f32; 3],
}

/// One head's queries, keys or values.
#[derive(Clone, Copy)]
struct Rows<'a> {
    values: &'a [f32],
    count: usize,
    stride: usize,
    width: usize,
}

/// One head's keys and values, ready for its queries. What runs along a row is padded to whole runs of four vectors.
struct Head<'a> {
    keys: &'a mut [i32],
    key_starts: &'a mut [i32],
    key_scales: &'a mut [f32],
    /// Each key's score for the mean query.
    key_offsets: &'a mut [f32],
    query_means: &'a mut [f32],
    query_factors: &'a mut [f32],
    values: &'a mut [i32],
    value_means: &'a mut [f32],
    value_scales: &'a mut [f32],
}

/// Room for a band of queries.
struct Band<'a> {
    queries: &'a mut [i32],
    scores: &'a mut [i32],
    shares: &'a mut [i32],
    sums: &'a mut [i32],
    results: &'a mut [f32],
    zeros: &'a [i32],
}

impl<'a> Job<'a> {
    pub fn new(
        attention: &'a Attention,
        kernel: LaneKernel,
        bits: usize,
        operands: [&'a [f32]; 3],
        visible: Visible<'a>,
    ) -> Self {
        let widest = ((i32::MAX as usize / attention.shape.depth).isqrt() - 1).min(i16::MAX as usize - 1) as f32;
        let most = if bits <= 8 { [widest.min(127.0), 127.0, 255.0] } else { [widest, 2046.0, 4094.0] };
        Self { attention, kernel, operands, visible, most }
    }

    /// Only x86-64 has such kernels, so nothing is compiled for the other sets.
    pub fn run(&self, isa: Isa, at: [usize; 2], out: Tile<'_, f32>, scratch: &mut Scratch) {
        #[cfg(target_arch = "x86_64")]
        match crate::simd::Avx512::new(isa) {
            Some(simd) => crate::simd::dispatch!(@on Some(simd), attend(self, at, out, scratch)),
            None => crate::simd::dispatch!(@on crate::simd::Avx2::new(isa), attend(self, at, out, scratch)),
        }
        #[cfg(not(target_arch = "x86_64"))]
        crate::simd::dispatch!(isa, attend(self, at, out, scratch));
    }

    fn rows(&self, [sequence, head]: [usize; 2]) -> [Rows<'a>; 3] {
        let (shape, layout) = (self.attention.shape, self.attention.layout);
        let shared = |operand: usize, by: [usize; 3], width| {
            let values = &self.operands[operand][sequence * by[0] + head / layout.group * by[2]..];
            Rows { values, count: shape.keys, stride: by[1], width }
        };
        let values = &self.operands[0][shape.starts(sequence, head)[0]..];
        let queries = Rows { values, count: shape.queries, stride: shape.heads * shape.depth, width: shape.depth };
        [queries, shared(1, layout.key, shape.depth), shared(2, layout.value, shape.value_depth)]
    }
}

impl<'a> Rows<'a> {
    #[inline(always)]
    fn row(self, index: usize) -> &'a [f32] {
        &self.values[index * self.stride..][..self.width]
    }

    /// Writes each column's mean, and its greatest distance from that.
    #[inline(always)]
    fn measure<S: Simd>(self, simd: S, means: &mut [f32], reaches: &mut [f32]) {
        means.fill(0.0);
        reaches.fill(0.0);
        for first in (0..self.width).step_by(4 * S::LANES) {
            let [mut totals, mut lows, mut highs] =
                [[simd.splat(0.0); 4], [simd.splat(f32::MAX); 4], [simd.splat(f32::MIN); 4]];
            for index in 0..self.count {
                let row = self.row(index);
                for part in 0..4 {
                    let x = simd.load_part(&row[(first + part * S::LANES).min(self.width)..]);
                    (totals[part], lows[part], highs[part]) = (totals[part] + x, lows[part].min(x), highs[part].max(x));
                }
            }
            for part in 0..4 {
                let (at, mean) = (first + part * S::LANES, totals[part] / simd.splat(self.count as f32));
                mean.store(&mut means[at..]);
                (highs[part] - mean).max(mean - lows[part]).store(&mut reaches[at..]);
            }
        }
    }
}

/// Rounds `row`, which is whole runs, into `lanes`. Gives the step, and the sum of the codes.
#[inline(always)]
fn round_row<S: Simd>(simd: S, job: &Job<'_>, row: &[f32], lanes: &mut [i32]) -> (f32, f32) {
    let mut reach = simd.splat(f32::MIN_POSITIVE * job.most[0]);
    for values in row.chunks_exact(S::LANES) {
        reach = reach.max(simd.abs(simd.load(values)));
    }
    let step = reach.fold(|a, b| if a > b { a } else { b }) / job.most[0];
    let (factor, mut total) = (simd.splat(1.0 / step), simd.splat_int(0));
    for (run, values) in row.chunks_exact(4 * S::LANES).enumerate() {
        let mut codes = [total; 4];
        for (part, codes) in codes.iter_mut().enumerate() {
            *codes = simd.round_to_ints(simd.load(&values[part * S::LANES..]) * factor);
            total = simd.add_ints(total, *codes);
        }
        job.kernel.narrow(simd, codes, 128, run, lanes);
    }
    (step, simd.to_floats(total).fold(|a, b| a + b))
}

impl Head<'_> {
    /// `spare` has four rows. Tells whether all the values are finite.
    #[inline(always)]
    fn take_keys<S: Simd>(
        &mut self,
        simd: S,
        job: &Job<'_>,
        [queries, keys]: [Rows<'_>; 2],
        spare: &mut [f32],
    ) -> bool {
        let (depth, width) = (self.query_means.len(), job.kernel.width());
        let [means, factors, row, lanes] = [(); 4].map({
            let mut rows = spare.chunks_exact_mut(depth);
            move |()| rows.next().expect("there are four")
        });
        queries.measure(simd, self.query_means, self.query_factors);
        keys.measure(simd, means, factors);
        // A column that is large on one side shares that with the other.
        for (query, key) in self.query_factors.iter_mut().zip(factors.iter_mut()) {
            let balance = if *query > 0.0 && *key > 0.0 { (*key / *query).sqrt().clamp(1e-3, 1e3) } else { 1.0 };
            (*query, *key) = (balance, 1.0 / balance);
        }
        let (lanes, scale) =
            (&mut cast_slice_mut::<f32, i32>(lanes)[..depth / job.kernel.group()], job.attention.scale);
        let to_signed = if job.kernel.left_offset() == 0 { 0 } else { i32::from_ne_bytes([128; 4]) };
        row.fill(0.0);
        for index in 0..keys.count {
            let (key, query_means) = (keys.row(index), &*self.query_means);
            let own = &mut row[..keys.width];
            map_lanes!(simd: S, own, |key, means, query_means| (key - means) * query_means);
            self.key_offsets[index] = scale * sum(simd, row);
            let own = &mut row[..keys.width];
            map_lanes!(simd: S, own, |key, means, factors| (key - means) * factors);
            let (step, total) = round_row(simd, job, row, lanes);
            self.key_scales[index] = scale * step;
            self.key_starts[index] = -job.kernel.left_offset() * total as i32;
            let panel = &mut self.keys[index / width * width * lanes.len()..][..width * lanes.len()];
            for (line, lane) in lanes.iter().enumerate() {
                panel[line * width + (index & (width - 1))] = lane ^ to_signed;
            }
        }
        self.key_scales[keys.count..].fill(0.0);
        self.key_offsets[keys.count..].fill(f32::NEG_INFINITY);
        means.iter().chain(&*self.query_means).all(|mean| mean.is_finite())
    }

    #[inline(always)]
    fn take_values<S: Simd>(&mut self, simd: S, job: &Job<'_>, values: Rows<'_>) {
        values.measure(simd, self.value_means, self.value_scales);
        for scale in self.value_scales.iter_mut() {
            *scale = (*scale / job.most[1]).max(f32::MIN_POSITIVE);
        }
        let (group, width, columns) = (job.kernel.group(), job.kernel.width(), self.value_means.len());
        let bits = 32 / group as i32;
        let low_bits = simd.splat_int((1 << bits) - 1);
        for (first, block) in
            (0..values.count).step_by(KEY_BLOCK).zip(self.values.chunks_mut(KEY_BLOCK / group * columns))
        {
            let depth = block.len() / columns;
            for column in (0..values.width).step_by(S::LANES) {
                let mean = simd.load(&self.value_means[column..]);
                let factor = simd.splat(1.0) / simd.load(&self.value_scales[column..]);
                let panel = &mut block[column / width * width * depth + column % width..];
                // Past the last key, the shares are 0.
                for line in 0..(values.count - first).div_ceil(group).min(depth) {
                    let mut lanes = simd.splat_int(0);
                    for place in (0..group).rev() {
                        let row = values.row((first + line * group + place).min(values.count - 1));
                        let codes = simd.round_to_ints((simd.load_part(&row[column..]) - mean) * factor);
                        lanes = simd.or(simd.shl_ints(lanes, bits), simd.and(codes, low_bits));
                    }
                    simd.store_ints_part(lanes, &mut panel[line * width..][..S::LANES]);
                }
            }
        }
    }
}

#[inline(always)]
fn attend<S: Simd>(simd: S, job: &Job<'_>, at: [usize; 2], mut out: Tile<'_, f32>, scratch: &mut Scratch) {
    let AttentionShape { keys, depth, value_depth, .. } = job.attention.shape;
    let ([keys, depth, columns], group) =
        ([keys, depth, value_depth].map(|len| len.next_multiple_of(4 * S::LANES)), job.kernel.group());
    let band_rows = job.kernel.band();
    let float_lens = [keys, keys, depth, depth, columns, columns, 4 * depth, band_rows * columns];
    let (scores_len, sums_len) = (band_rows * KEY_BLOCK, band_rows * columns);
    let int_lens = [
        keys * depth / group,
        keys,
        keys * columns / group,
        band_rows * depth / group,
        scores_len,
        scores_len / group,
        sums_len,
        columns,
    ];
    let mut carver = scratch.carve(float_lens.iter().chain(&int_lens).map(|&len| Scratch::bytes_for::<i32>(len)).sum());
    let [key_scales, key_offsets, query_means, query_factors, value_means, value_scales, spare, results] =
        float_lens.map(|len| carver.take::<f32>(len));
    let [keys, key_starts, values, queries, scores, shares, sums, zeros] = int_lens.map(|len| carver.take::<i32>(len));
    zeros.fill(0);
    let mut head = Head {
        keys,
        key_starts,
        key_scales,
        key_offsets,
        query_means,
        query_factors,
        values,
        value_means,
        value_scales,
    };
    let mut band = Band { queries, scores, shares, sums, results, zeros };

    let [queries, keys, values] = job.rows(at);
    if !head.take_keys(simd, job, [queries, keys], spare) {
        return out.rows().for_each(|row| out.row(row).fill(f32::NAN));
    }
    head.take_values(simd, job, values);
    let (row, lanes_of_a_query) = (&mut spare[..depth], depth / group);
    row.fill(0.0);
    for top in out.rows().step_by(band_rows) {
        let height = band_rows.min(out.rows().end - top);
        let mut steps = [0.0; PADDED_BAND];
        for (index, lanes) in band.queries.chunks_exact_mut(lanes_of_a_query).take(height).enumerate() {
            // Heads mostly follow one another, and no processor foresees such strides.
            for rows in [queries, keys, values] {
                fetch(rows.values.as_ptr().wrapping_add((top + index) * rows.stride + rows.width), rows.width);
            }
            fetch(out.row(top + index).as_ptr(), value_depth);
            let (query, means, factors) = (queries.row(top + index), &*head.query_means, &*head.query_factors);
            let own = &mut row[..queries.width];
            map_lanes!(simd: S, own, |query, means, factors| (query - means) * factors);
            steps[index] = round_row(simd, job, row, lanes).0;
        }
        let totals = band.mix(simd, job, &head, [at[0], at[1], top], &steps[..height]);
        for (index, results) in band.results.chunks_exact(columns).take(height).enumerate() {
            let (out, means, scales) = (out.row(top + index), &*head.value_means, &*head.value_scales);
            if totals[index] == 0.0 {
                out.fill(0.0);
            } else {
                let share = simd.splat(1.0 / totals[index]);
                map_lanes!(simd: S, out, |results, scales, means| (results * share).mul_add(scales, means));
            }
        }
    }
}

#[inline(always)]
fn fetch(first: *const f32, len: usize) {
    for at in (0..len).step_by(MAX_LANES) {
        prefetch(first.wrapping_add(at));
    }
}

impl Band<'_> {
    /// Leaves each query's weighted sum of the values' codes in `results`, and gives the totals of the weights.
    #[inline(always)]
    fn mix<S: Simd>(
        &mut self,
        simd: S,
        job: &Job<'_>,
        head: &Head<'_>,
        [sequence, at, top]: [usize; 3],
        steps: &[f32],
    ) -> [f32; PADDED_BAND] {
        let (shape, kernel, height) = (job.attention.shape, job.kernel, steps.len());
        let (depth, columns, shares_len) =
            (self.queries.len() / kernel.band(), self.zeros.len(), KEY_BLOCK / kernel.group());
        let ends = |row: usize| job.visible.end(shape, sequence, top + row);
        let (mut best, mut totals) = ([f32::MIN; PADDED_BAND], [0.0; PADDED_BAND]);
        self.results.fill(0.0);
        for first in (0..(0..height).map(ends).fold(0, usize::max)).step_by(KEY_BLOCK) {
            let block = first..head.key_scales.len().min(first + KEY_BLOCK);
            let (queries, keys) = (&self.queries[..height * depth], &head.keys[first * depth..]);
            // The padding's scores and shares are not worth their products.
            let real = block.len().min(shape.keys - first);
            let starts = &head.key_starts[first..][..real.next_multiple_of(kernel.width())];
            kernel.multiply(queries, [depth; 3], keys, starts, self.scores, KEY_BLOCK);

            // Each step goes through all the rows, so that they do not wait for one another.
            let (mut peaks, mut counts) = ([f32::MIN; PADDED_BAND], [0.0; PADDED_BAND]);
            for (row, scores) in
                cast_slice_mut::<i32, f32>(self.scores).chunks_exact_mut(KEY_BLOCK).take(height).enumerate()
            {
                let scores = &mut scores[..block.len()];
                peaks[row] = scale(simd, scores, steps[row], &head.key_scales[first..], &head.key_offsets[first..]);
                if job.visible.mask.is_some() || ends(row) < shape.keys {
                    let (seen, unseen) = scores.split_at_mut(ends(row).saturating_sub(first).min(block.len()));
                    unseen.fill(f32::NEG_INFINITY);
                    if let Some(mask) = job.visible.mask.as_ref().filter(|_| !seen.is_empty()) {
                        mask.apply([sequence, at, top + row], first, seen);
                    }
                    peaks[row] = greatest(simd, seen, f32::MIN);
                }
            }
            for row in 0..height {
                let scores = cast_slice(&self.scores[row * KEY_BLOCK..][..block.len()]);
                counts[row] = share_out(simd, job, scores, peaks[row], &mut self.shares[row * shares_len..]);
            }
            let (shares, values) =
                (&self.shares[..height * shares_len], &head.values[first / kernel.group() * columns..]);
            let depths = [shares_len, block.len() / kernel.group(), kernel.lanes_for(real)];
            kernel.multiply(shares, depths, values, self.zeros, self.sums, columns);

            let (mut fadings, mut weights) = ([0.0; PADDED_BAND], [0.0; PADDED_BAND]);
            for row in (0..height).step_by(S::LANES) {
                let (before, peak) = (simd.load(&best[row..]), simd.load(&peaks[row..]));
                let now = before.max(peak);
                let (fading, weight) = (math::exp(simd, before - now), math::exp(simd, peak - now));
                simd.load(&totals[row..]).mul_add(fading, simd.load(&counts[row..]) * weight).store(&mut totals[row..]);
                now.store(&mut best[row..]);
                fading.store(&mut fadings[row..]);
                weight.store(&mut weights[row..]);
            }
            for row in 0..height {
                let (results, sums) =
                    (&mut self.results[row * columns..][..columns], &self.sums[row * columns..][..columns]);
                let (fading, weight) = (simd.splat(fadings[row]), simd.splat(weights[row]));
                for (vector, results) in results.chunks_exact_mut(S::LANES).enumerate() {
                    let sums = simd.to_floats(simd.load_ints(&sums[vector * S::LANES..]));
                    sums.mul_add(weight, simd.load(results) * fading).store(results);
                }
            }
        }
        totals
    }
}

/// Turns the bits of integer products into scores, and gives the greatest.
#[inline(always)]
fn scale<S: Simd>(simd: S, scores: &mut [f32], step: f32, scales: &[f32], offsets: &[f32]) -> f32 {
    let (step, mut best) = (simd.splat(step), [simd.splat(f32::MIN); 4]);
    for (run, scores) in scores.chunks_exact_mut(4 * S::LANES).enumerate() {
        let keys = run * 4 * S::LANES..(run + 1) * 4 * S::LANES;
        let (scales, offsets) = (&scales[keys.clone()], &offsets[keys]);
        for (part, best) in best.iter_mut().enumerate() {
            let at = part * S::LANES;
            let product = simd.to_floats(simd.load_ints(&scores[at..])) * simd.load(&scales[at..]);
            let score = product.mul_add(step, simd.load(&offsets[at..]));
            score.store(&mut scores[at..]);
            *best = score.max(*best);
        }
    }
    best[0].max(best[1]).max(best[2].max(best[3])).fold(|a, b| if a > b { a } else { b })
}

/// Writes the code of `exp(score - peak)` for each score, and gives their sum.
#[inline(always)]
fn share_out<S: Simd>(simd: S, job: &Job<'_>, scores: &[f32], peak: f32, shares: &mut [i32]) -> f32 {
    /// 2ˣ from −½ to ½, within one part in ten thousand.
    const SERIES: [f32; 4] = [0.055_171_6, 0.242_611_2, 0.693_261, 0.999_928_1];
    let [a, b, c, d] = SERIES;
    let [a, b, c, d] = [
        simd.splat(a * job.most[2]),
        simd.splat(b * job.most[2]),
        simd.splat(c * job.most[2]),
        simd.splat(d * job.most[2]),
    ];
    let (peak, mut total) = (simd.splat(peak), simd.splat_int(0));
    for (run, scores) in scores.chunks_exact(4 * S::LANES).enumerate() {
        let mut codes = [total; 4];
        for (part, codes) in codes.iter_mut().enumerate() {
            let x = (simd.load(&scores[part * S::LANES..]) - peak).max(simd.splat(-12.0));
            let shifted = x.mul_add(simd.splat(LOG2_E), simd.splat(ROUNDER));
            let rest = x.mul_add(simd.splat(LOG2_E), simd.splat(ROUNDER) - shifted);
            let power = a.mul_add(rest, b).mul_add(rest, c).mul_add(rest, d);
            let share = simd.add_ints(simd.bits_of(power), simd.shl_ints(simd.bits_of(shifted), 23));
            *codes = simd.round_to_ints(simd.float_of_bits(share));
            total = simd.add_ints(total, *codes);
        }
        job.kernel.narrow(simd, codes, 0, run, shares);
    }
    simd.to_floats(total).fold(|a, b| a + b)
}
