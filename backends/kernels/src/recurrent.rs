//! The products inside a recurrent layer: one short vector at a time, times a matrix that stays in the cache.

use crate::simd::{Floats, Portable, Simd, dispatch};
use crate::{Decoder, Encoder, Isa};

/// The rows that are summed at once: several vectors, to hide the latency of each sum.
const BAND: usize = 32;

/// Bands of rows, each stored column after column, so that no sum runs across a vector's lanes.
fn banded<T: Copy + Default, const RUN: usize>(rows: &[T], depth: usize) -> Vec<[[T; RUN]; BAND]> {
    let at = |row: usize, column: usize| rows.get(row * depth + column).filter(|_| column < depth).copied();
    let (bands, runs) = ((rows.len() / depth).div_ceil(BAND), depth.div_ceil(RUN));
    let entry = |index: usize| {
        let (first_row, first_column) = (index / runs * BAND, index % runs * RUN);
        std::array::from_fn(|row| {
            std::array::from_fn(|next| at(first_row + row, first_column + next).unwrap_or_default())
        })
    };
    (0..bands * runs).map(entry).collect()
}

/// Float weights.
pub struct FloatRows(Vec<[[f32; 1]; BAND]>);

impl FloatRows {
    /// Packs row-major `rows` of `depth` weights each.
    pub fn new(rows: &[f32], depth: usize) -> Self {
        Self(banded(rows, depth))
    }

    /// Writes each row's product with `vector`.
    pub fn times(&self, isa: Isa, vector: &[f32], out: &mut [f32]) {
        dispatch!(narrow isa, float_products(&self.0, vector, out));
    }
}

#[inline(always)]
fn float_products<S: Simd>(simd: S, weights: &[[[f32; 1]; BAND]], vector: &[f32], out: &mut [f32]) {
    for (band, out) in weights.chunks_exact(vector.len()).zip(out.chunks_mut(BAND)) {
        let mut sums = [simd.splat(0.0); BAND / 8];
        let sums = &mut sums[..BAND / S::LANES];
        for (column, &x) in band.iter().zip(vector) {
            for (block, sum) in sums.iter_mut().enumerate() {
                *sum = simd.load(&column.as_flattened()[block * S::LANES..]).mul_add(simd.splat(x), *sum);
            }
        }
        let mut totals = [0.0; BAND];
        for (block, sum) in sums.iter().enumerate() {
            sum.store(&mut totals[block * S::LANES..]);
        }
        out.copy_from_slice(&totals[..out.len()]);
    }
}

/// Integer weights, less their zero points, with a scale for each row.
pub struct IntegerRows {
    pairs: Vec<[[i16; 2]; BAND]>,
    scales: Vec<f32>,
}

impl IntegerRows {
    /// Packs row-major `rows`, one for each of `scales`.
    pub fn new(rows: &[i16], scales: Vec<f32>) -> Self {
        Self { pairs: banded(rows, rows.len() / scales.len()), scales }
    }

    /// Writes `f32(sum) * (scale * row_scale)` for each row. `codes` has an even length, and the sums fit an `i32`.
    pub fn times(&self, isa: Isa, codes: &[i16], scale: f32, out: &mut [f32]) {
        dispatch!(narrow isa, integer_products(self, codes.as_chunks().0, scale, out));
    }
}

#[inline(always)]
fn integer_products<S: Simd>(_: S, rows: &IntegerRows, codes: &[[i16; 2]], scale: f32, out: &mut [f32]) {
    let bands = rows.pairs.chunks_exact(codes.len()).zip(rows.scales.chunks(BAND));
    for ((band, scales), out) in bands.zip(out.chunks_mut(BAND)) {
        let mut sums = [0i32; BAND];
        for (column, &[first, second]) in band.iter().zip(codes) {
            for (sum, &[a, b]) in sums.iter_mut().zip(column) {
                *sum =
                    sum.wrapping_add((i32::from(a) * i32::from(first)).wrapping_add(i32::from(b) * i32::from(second)));
            }
        }
        for ((out, sum), row_scale) in out.iter_mut().zip(sums).zip(scales) {
            *out = sum as f32 * (scale * row_scale);
        }
    }
}

/// Reads the elements of `bytes` from `start` on into `out`.
pub fn read_row(decoder: &Decoder, bytes: &[u8], start: usize, out: &mut [f32]) {
    decoder.decode_into(Portable, bytes, start, out);
}

/// Writes `values` to the elements of `bytes` from `start` on.
pub fn write_row(isa: Isa, encoder: &Encoder, values: &[f32], bytes: &mut [u8], start: usize) {
    let size = encoder.storage.size();
    dispatch!(isa, encode(encoder, values, &mut bytes[start * size..][..values.len() * size]));
}

#[inline(always)]
fn encode<S: Simd>(simd: S, encoder: &Encoder, values: &[f32], out: &mut [u8]) {
    encoder.encode(simd, values, out);
}
