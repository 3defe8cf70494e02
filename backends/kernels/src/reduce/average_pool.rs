//! Average pooling.

use bytemuck::{Zeroable, cast_slice};

use super::{Number, add_to, for_storage};
use crate::pool::{Pool, Scratch};
use crate::simd::{Simd, dispatch};
use crate::{Encoder, Isa, Storage, Window};

struct Average<'a> {
    window: &'a Window,
    channels: usize,
    zero: i32,
    factors: &'a [f32],
    encoder: &'a Encoder,
}

/// Encodes `f32(Σ (value - zero)) * factors[place]` for each window, where `factors` has one entry for each place in an
/// image. Sums of codes must fit 32 bits.
pub fn average_pool(
    isa: Isa,
    window: &Window,
    (images, storage, zero): (&[u8], Storage, i32),
    factors: &[f32],
    encoder: &Encoder,
    out: &mut [u8],
    pool: &mut Pool,
) {
    let channels = images.len() / storage.size() / window.input_pixels();
    for_storage!(storage, typed(isa, &Average { window, channels, zero, factors, encoder }, images, out, pool));
}

fn typed<T: Number>(isa: Isa, plan: &Average, images: &[u8], out: &mut [u8], pool: &mut Pool) {
    let row_bytes = plan.window.output[1] * plan.channels * plan.encoder.storage.size();
    let nanos = plan.window.output_pixels() * plan.channels * plan.window.taps() / 12;
    pool.rows(out, row_bytes, nanos, |first, band, scratch| {
        for (out, row) in band.chunks_exact_mut(row_bytes).zip(first..) {
            dispatch!(narrow isa, pool_row::<T>(plan, cast_slice(images), row, out, scratch));
        }
    });
}

#[inline(always)]
fn pool_row<S: Simd, T: Number>(
    simd: S,
    plan: &Average,
    images: &[T],
    row: usize,
    out: &mut [u8],
    scratch: &mut Scratch,
) {
    let Average { window, channels, zero, factors, encoder } = *plan;
    let (image, y) = (row / window.output[0], row % window.output[0]);
    let lens = [window.input[1] * channels, channels, window.output[1] * channels];
    let mut carver = scratch.carve(lens.map(Scratch::bytes_for::<f32>).iter().sum());
    let (columns, sums) = (carver.take::<T::Sum>(lens[0]), carver.take::<T::Sum>(lens[1]));
    let results = carver.take::<f32>(lens[2]);
    columns.fill(T::Sum::zeroed());
    let rows = window.inside(0, y);
    for tap in rows.clone() {
        add_to(columns, &images[(image * window.input[0] + window.source(0, y, tap)) * lens[0]..]);
    }
    for (x, results) in results.chunks_exact_mut(channels).enumerate() {
        sums.fill(T::Sum::zeroed());
        let taps = window.inside(1, x);
        for tap in taps.clone() {
            for (sum, &column) in sums.iter_mut().zip(&columns[window.source(1, x, tap) * channels..]) {
                *sum = *sum + column;
            }
        }
        let (offset, factor) = (zero * (rows.len() * taps.len()) as i32, factors[y * window.output[1] + x]);
        for (result, &sum) in results.iter_mut().zip(&*sums) {
            *result = T::centered(sum, offset) * factor;
        }
    }
    encoder.encode(simd, results, out);
}
