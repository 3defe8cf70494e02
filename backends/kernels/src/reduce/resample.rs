//! Resizing by a separable filter: down the rows in one long loop, then along the resulting row.

use bytemuck::{Zeroable, cast_slice};

use super::{Number, for_storage};
use crate::pool::{Pool, Scratch};
use crate::simd::{Simd, dispatch};
use crate::{Encoder, Isa, Storage};

/// Encodes `f32(Σ value * row weight * column weight - offset)` for each pixel of a channels-last result.
#[derive(Clone, Debug)]
pub struct Resample {
    /// The height and width of an input image.
    pub input: [usize; 2],
    /// The channels of a pixel.
    pub channels: usize,
    /// For each row of the result, then for each column: which of the input's it reads, and their weights. With codes,
    /// weights are whole numbers, and the sums must fit 32 bits.
    pub taps: [Vec<Vec<(usize, f32)>>; 2],
    /// How the input is stored.
    pub storage: Storage,
    /// What the sum is for an input of zero points.
    pub offset: i32,
    /// How the result is stored.
    pub encoder: Encoder,
}

impl Resample {
    /// Resizes a batch of `images`.
    pub fn run(&self, isa: Isa, images: &[u8], out: &mut [u8], pool: &mut Pool) {
        for_storage!(self.storage, typed(isa, self, images, out, pool));
    }
}

fn typed<T: Number>(isa: Isa, plan: &Resample, images: &[u8], out: &mut [u8], pool: &mut Pool) {
    let row_bytes = plan.taps[1].len() * plan.channels * plan.encoder.storage.size();
    pool.rows(out, row_bytes, out.len() / 2, |first, band, scratch| {
        for (out, row) in band.chunks_exact_mut(row_bytes).zip(first..) {
            dispatch!(narrow isa, resample_row::<T>(plan, cast_slice(images), row, out, scratch));
        }
    });
}

#[inline(always)]
fn resample_row<S: Simd, T: Number>(
    simd: S,
    plan: &Resample,
    images: &[T],
    row: usize,
    out: &mut [u8],
    scratch: &mut Scratch,
) {
    let ([down, across], channels) = (&plan.taps, plan.channels);
    let lens = [plan.input[1] * channels, across.len() * channels, across.len() * channels];
    let mut carver = scratch.carve(lens.map(Scratch::bytes_for::<f32>).iter().sum());
    let (columns, sums) = (carver.take::<T::Sum>(lens[0]), carver.take::<T::Sum>(lens[1]));
    columns.fill(T::Sum::zeroed());
    sums.fill(T::Sum::zeroed());
    for &(y, weight) in &down[row % down.len()] {
        let (source, weight) = (&images[(row / down.len() * plan.input[0] + y) * lens[0]..], T::weight(weight));
        for (sum, value) in columns.iter_mut().zip(source) {
            *sum = *sum + value.widen() * weight;
        }
    }
    for (sums, taps) in sums.chunks_exact_mut(channels).zip(across) {
        for &(x, weight) in taps {
            for (sum, &column) in sums.iter_mut().zip(&columns[x * channels..]) {
                *sum = *sum + column * T::weight(weight);
            }
        }
    }
    let results = carver.take::<f32>(lens[2]);
    for (result, &sum) in results.iter_mut().zip(&*sums) {
        *result = T::centered(sum, plan.offset);
    }
    plan.encoder.encode(simd, results, out);
}
