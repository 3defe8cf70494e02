//! Packing one head's keys and values.

use std::ops::Add;

use bytemuck::cast_slice_mut;

use super::rows::Rows;
use super::{Job, KEY_BLOCK};
use crate::simd::square::{fold_each, transpose};
use crate::simd::{Floats, MAX_LANES, Simd};

/// One head's keys and values, ready for its queries. What runs along a row is padded to whole runs of four vectors.
pub(super) struct Head<'a> {
    pub keys: &'a mut [i32],
    pub key_starts: &'a mut [i32],
    pub key_scales: &'a mut [f32],
    /// Each key's score for the mean query.
    pub key_offsets: &'a mut [f32],
    pub query_means: &'a mut [f32],
    pub query_factors: &'a mut [f32],
    pub values: &'a mut [i32],
    pub value_means: &'a mut [f32],
    pub value_scales: &'a mut [f32],
}

impl Head<'_> {
    /// `spare` has `2 + LANES` rows. Tells whether all the values are finite.
    #[inline(always)]
    pub fn take_keys<S: Simd>(
        &mut self,
        simd: S,
        job: &Job<'_>,
        [queries, keys]: [Rows<'_>; 2],
        spare: &mut [f32],
    ) -> bool {
        let (depth, width) = (self.query_means.len(), job.kernel.width());
        let (means, rest) = spare.split_at_mut(depth);
        let (factors, lanes) = rest.split_at_mut(depth);
        queries.measure(simd, self.query_means, self.query_factors);
        keys.measure(simd, means, factors);
        // A column that is large on one side shares that with the other.
        for (query, key) in self.query_factors.iter_mut().zip(factors.iter_mut()) {
            let balance = if *query > 0.0 && *key > 0.0 { (*key / *query).sqrt().clamp(1e-3, 1e3) } else { 1.0 };
            (*query, *key) = (balance, 1.0 / balance);
        }
        let (lanes, row_lanes) = (cast_slice_mut::<f32, i32>(lanes), depth / job.kernel.group());
        let (scale, left_offset) = (simd.splat(job.attention.scale), job.kernel.left_offset());
        let to_signed = simd.splat_int(if left_offset == 0 { 0 } else { i32::from_ne_bytes([128; 4]) });
        for first in (0..keys.count).step_by(S::LANES) {
            let (own, mut offsets) = (keys.part(first, S::LANES), [simd.splat(0.0); MAX_LANES]);
            for (index, offset) in offsets[..own.count].iter_mut().enumerate() {
                for column in (0..depth).step_by(4 * S::LANES) {
                    let [a, b, c, d] = own.centred(simd, index, column, [means, self.query_means]);
                    *offset = *offset + ((a + b) + (c + d));
                }
            }
            (scale * fold_each(simd, &offsets, S::F::add)).store(&mut self.key_offsets[first..]);
            let [steps, totals] = own.round(simd, job, [means, factors], lanes);
            (scale * steps).store(&mut self.key_scales[first..]);
            let starts = simd.mul_ints(simd.round_to_ints(totals), simd.splat_int(-left_offset));
            simd.store_ints_part(starts, &mut self.key_starts[first..]);

            let panel = &mut self.keys[first / width * width * row_lanes + first % width..];
            for top in (0..row_lanes).step_by(S::LANES) {
                let mut square = [to_signed; MAX_LANES];
                for (index, key) in square[..S::LANES].iter_mut().enumerate() {
                    *key = simd.xor(simd.load_ints(&lanes[index * row_lanes + top..]), to_signed);
                }
                for (line, &keys) in transpose(simd, square)[..S::LANES].iter().enumerate() {
                    simd.store_ints_part(keys, &mut panel[(top + line) * width..][..S::LANES]);
                }
            }
        }
        self.key_scales[keys.count..].fill(0.0);
        self.key_offsets[keys.count..].fill(f32::NEG_INFINITY);
        means.iter().chain(&*self.query_means).all(|mean| mean.is_finite())
    }

    #[inline(always)]
    pub fn take_values<S: Simd>(&mut self, simd: S, job: &Job<'_>, values: Rows<'_>, factors: &mut [f32]) {
        values.measure(simd, self.value_means, self.value_scales);
        for (scale, factor) in self.value_scales.iter_mut().zip(&mut *factors) {
            *scale = (*scale / job.most[1]).max(f32::MIN_POSITIVE);
            *factor = 1.0 / *scale;
        }
        let (group, width, columns) = (job.kernel.group(), job.kernel.width(), self.value_means.len());
        let bits = 32 / group as i32;
        let low_bits = simd.splat_int((1 << bits) - 1);
        for (first, block) in
            (0..values.count).step_by(KEY_BLOCK).zip(self.values.chunks_mut(KEY_BLOCK / group * columns))
        {
            let depth = block.len() / columns;
            // Past the last key, the shares are 0.
            let lines = (values.count - first).div_ceil(group).min(depth);
            for column in (0..values.width).step_by(4 * S::LANES) {
                let places =
                    [0, 1, 2, 3].map(|part| column + part * S::LANES).map(|at| at / width * width * depth + at % width);
                for line in 0..lines {
                    let mut lanes = [simd.splat_int(0); 4];
                    for place in (0..group).rev() {
                        let index = (first + line * group + place).min(values.count - 1);
                        let scaled = values.centred(simd, index, column, [self.value_means, factors]);
                        for part in 0..4 {
                            let codes = simd.and(simd.round_to_ints(scaled[part]), low_bits);
                            lanes[part] = simd.or(simd.shl_ints(lanes[part], bits), codes);
                        }
                    }
                    for part in 0..4 {
                        simd.store_ints_part(lanes[part], &mut block[places[part] + line * width..][..S::LANES]);
                    }
                }
            }
        }
    }
}
