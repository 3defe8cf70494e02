//! Max pooling: down the window's rows in one long loop, then along the resulting row.

use bytemuck::{cast_slice, cast_slice_mut};

use super::{Number, for_storage};
use crate::pool::Pool;
use crate::simd::{Simd, dispatch};
use crate::{Isa, Storage, Window};

/// The channels taken at a time. The last group of a pixel runs over into the next, which is written afterwards.
const GROUP: usize = 32;

/// The greatest value in each window. Padding never wins.
pub fn max_pool(
    isa: Isa,
    window: &Window,
    channels: usize,
    storage: Storage,
    images: &[u8],
    out: &mut [u8],
    pool: &mut Pool,
) {
    for_storage!(storage, typed(isa, window, channels, images, out, pool));
}

fn typed<T: Number>(isa: Isa, window: &Window, channels: usize, images: &[u8], out: &mut [u8], pool: &mut Pool) {
    let (row_len, nanos) = (window.output[1] * channels, out.len() * window.taps() / 48);
    let padded_len = window.reach(1).max(window.pad[1] + window.input[1]) * channels + GROUP;
    pool.rows(cast_slice_mut::<u8, T>(out), row_len, nanos, |first, band, scratch| {
        let padded = scratch.slice::<T>(padded_len);
        padded.fill(T::LEAST);
        for (out, row) in band.chunks_exact_mut(row_len).zip(first..) {
            dispatch!(narrow isa, pool_row::<T>(window, channels, cast_slice(images), row, padded, out));
        }
    });
}

#[inline(always)]
fn pool_row<S: Simd, T: Number>(
    _: S,
    window: &Window,
    channels: usize,
    images: &[T],
    row: usize,
    padded: &mut [T],
    out: &mut [T],
) {
    let (image, y, row_len) = (row / window.output[0], row % window.output[0], window.input[1] * channels);
    let maxima = &mut padded[window.pad[1] * channels..][..row_len];
    let taps = window.inside(0, y);
    let source = |tap: usize| &images[(image * window.input[0] + window.source(0, y, tap)) * row_len..][..row_len];
    if taps.is_empty() {
        maxima.fill(T::LEAST);
    } else {
        // Two lines at once are two streams from memory.
        for (most, (&first, &last)) in maxima.iter_mut().zip(source(taps.start).iter().zip(source(taps.end - 1))) {
            *most = T::LEAST.greater(first).greater(last);
        }
        for tap in taps.start + 1..taps.end - 1 {
            for (most, &value) in maxima.iter_mut().zip(source(tap)) {
                *most = most.greater(value);
            }
        }
    }
    let (stride, dilation) = (window.stride[1] * channels, window.dilation[1] * channels);
    for x in 0..window.output[1] {
        for channel in (0..channels).step_by(GROUP) {
            let mut most = [T::LEAST; GROUP];
            for tap in 0..window.kernel[1] {
                let values = &padded[x * stride + tap * dilation + channel..][..GROUP];
                for lane in 0..GROUP {
                    most[lane] = most[lane].greater(values[lane]);
                }
            }
            let out = &mut out[x * channels + channel..];
            match out.first_chunk_mut() {
                Some(group) => *group = most,
                None => out.copy_from_slice(&{ most }[..out.len()]),
            }
        }
    }
}
