//! Float attention whose two products are integer ones.
//!
//! Queries, keys and values lose their means first, which are put back exactly. Then each query and each key has a
//! scale, as has each column of the values, and each query's shares of one block of keys.

mod band;
mod head;
mod rows;

use self::band::Band;
use self::head::Head;
use self::rows::Rows;
use super::{Attention, AttentionShape, Visible};
use crate::Isa;
use crate::int::lanes::LaneKernel;
use crate::pool::{Scratch, Tile};
use crate::simd::{Floats, Simd, map_lanes, prefetch_floats};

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

#[inline(always)]
fn attend<S: Simd>(simd: S, job: &Job<'_>, at: [usize; 2], mut out: Tile<'_, f32>, scratch: &mut Scratch) {
    let AttentionShape { keys, depth, value_depth, .. } = job.attention.shape;
    let ([keys, depth, columns], group) =
        ([keys, depth, value_depth].map(|len| len.next_multiple_of(4 * S::LANES)), job.kernel.group());
    let band_rows = job.kernel.band();
    let float_lens =
        [keys, keys, depth, depth, columns, columns, columns.max((2 + S::LANES) * depth), band_rows * columns];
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
    head.take_values(simd, job, values, spare);
    for top in out.rows().step_by(band_rows) {
        let height = band_rows.min(out.rows().end - top);
        let mut steps = [0.0; PADDED_BAND];
        for first in (0..height).step_by(S::LANES) {
            let own = queries.part(top + first, S::LANES.min(height - first));
            let lanes = &mut band.queries[first * depth / group..];
            own.round(simd, job, [head.query_means, head.query_factors], lanes)[0].store(&mut steps[first..]);
        }
        let totals = band.mix(
            simd,
            job,
            &head,
            [at[0], at[1], top],
            &steps[..height],
            #[inline(always)]
            |index| {
                // Heads mostly follow one another.
                for rows in [queries, keys, values] {
                    rows.fetch(top + index, rows.width..2 * rows.width);
                }
                queries.fetch(top + band_rows + index, 0..queries.width);
                prefetch_floats(out.row(top + index).as_ptr(), value_depth);
            },
        );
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
