//! The scores, shares and sums of a band of queries.

use std::f32::consts::LOG2_E;
use std::ops::Add;

use bytemuck::{cast_slice, cast_slice_mut};

use super::head::Head;
use super::{Job, KEY_BLOCK, PADDED_BAND};
use crate::simd::square::fold_each;
use crate::simd::{Floats, ROUNDER, Simd, math};
use crate::transformer::reduce::greatest;

/// Room for a band of queries.
pub(super) struct Band<'a> {
    pub queries: &'a mut [i32],
    pub scores: &'a mut [i32],
    pub shares: &'a mut [i32],
    pub sums: &'a mut [i32],
    pub results: &'a mut [f32],
    pub zeros: &'a [i32],
}

impl Band<'_> {
    /// Leaves each query's weighted sum of the values' codes in `results`, and gives the totals of the weights.
    ///
    /// Calls `fetch` for each row amid the arithmetic, which hides its wait for memory.
    #[inline(always)]
    pub fn mix<S: Simd>(
        &mut self,
        simd: S,
        job: &Job<'_>,
        head: &Head<'_>,
        [sequence, at, top]: [usize; 3],
        steps: &[f32],
        mut fetch: impl FnMut(usize),
    ) -> [f32; PADDED_BAND] {
        let (shape, kernel, height) = (job.attention.shape, job.kernel, steps.len());
        let (depth, columns, shares_len) =
            (self.queries.len() / kernel.band(), self.zeros.len(), KEY_BLOCK / kernel.group());
        let ends = |row: usize| job.visible.end(shape, sequence, top + row);
        let (mut best, mut totals) = ([f32::MIN; PADDED_BAND], [0.0; PADDED_BAND]);
        let (mut highs, mut counts) = ([simd.splat(f32::MIN); PADDED_BAND], [simd.splat(0.0); PADDED_BAND]);
        self.results.fill(0.0);
        for first in (0..(0..height).map(ends).fold(0, usize::max)).step_by(KEY_BLOCK) {
            let block = first..head.key_scales.len().min(first + KEY_BLOCK);
            let (queries, keys) = (&self.queries[..height * depth], &head.keys[first * depth..]);
            // The padding's scores and shares are not worth their products.
            let real = block.len().min(shape.keys - first);
            let starts = &head.key_starts[first..][..real.next_multiple_of(kernel.width())];
            kernel.multiply(
                queries,
                [depth, depth, kernel.lanes_for(shape.depth)],
                keys,
                starts,
                self.scores,
                KEY_BLOCK,
            );

            // Each step goes through all the rows, so that they do not wait for one another.
            for (row, scores) in
                cast_slice_mut::<i32, f32>(self.scores).chunks_exact_mut(KEY_BLOCK).take(height).enumerate()
            {
                let scores = &mut scores[..block.len()];
                highs[row] = scale(simd, scores, steps[row], &head.key_scales[first..], &head.key_offsets[first..]);
                if job.visible.mask.is_some() || ends(row) < shape.keys {
                    let (seen, unseen) = scores.split_at_mut(ends(row).saturating_sub(first).min(block.len()));
                    unseen.fill(f32::NEG_INFINITY);
                    if let Some(mask) = job.visible.mask.as_ref().filter(|_| !seen.is_empty()) {
                        mask.apply([sequence, at, top + row], first, seen);
                    }
                    highs[row] = simd.splat(greatest(simd, seen, f32::MIN));
                }
            }
            let mut peaks = [f32::MIN; PADDED_BAND];
            for row in (0..height).step_by(S::LANES) {
                fold_each(simd, &highs[row..], S::F::max).store(&mut peaks[row..]);
            }
            for row in 0..height {
                let scores = cast_slice(&self.scores[row * KEY_BLOCK..][..block.len()]);
                if first == 0 {
                    fetch(row);
                }
                counts[row] = share_out(simd, job, scores, peaks[row], &mut self.shares[row * shares_len..]);
            }
            let (shares, values) =
                (&self.shares[..height * shares_len], &head.values[first / kernel.group() * columns..]);
            let depths = [shares_len, block.len() / kernel.group(), kernel.lanes_for(real)];
            let zeros = &self.zeros[..shape.value_depth.next_multiple_of(kernel.width())];
            kernel.multiply(shares, depths, values, zeros, self.sums, columns);

            let (mut fadings, mut weights) = ([0.0; PADDED_BAND], [0.0; PADDED_BAND]);
            for row in (0..height).step_by(S::LANES) {
                let (before, peak) = (simd.load(&best[row..]), simd.load(&peaks[row..]));
                let now = before.max(peak);
                let (fading, weight) = (math::exp(simd, before - now), math::exp(simd, peak - now));
                let count = fold_each(simd, &counts[row..], S::F::add);
                simd.load(&totals[row..]).mul_add(fading, count * weight).store(&mut totals[row..]);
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

/// Turns the bits of integer products into scores, and gives the greatest in each lane.
#[inline(always)]
fn scale<S: Simd>(simd: S, scores: &mut [f32], step: f32, scales: &[f32], offsets: &[f32]) -> S::F {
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
    best[0].max(best[1]).max(best[2].max(best[3]))
}

/// Writes the code of `exp(score - peak)` for each score, and gives their sum in each lane.
#[inline(always)]
fn share_out<S: Simd>(simd: S, job: &Job<'_>, scores: &[f32], peak: f32, shares: &mut [i32]) -> S::F {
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
    simd.to_floats(total)
}
