//! Quantizing a channels-first image straight into channels-last bytes.

use crate::pool::Pool;
use crate::simd::{Simd, dispatch};
use crate::{Encoder, Isa};

/// The pixels quantized at a time; their codes stay in the first-level cache until they are interleaved.
const RUN: usize = 512;

/// Encodes `planes`, of shape `[images, channels, pixels]`, as 8-bit codes of shape `[images, pixels, channels]`.
pub fn quantize_planes(
    isa: Isa,
    encoder: &Encoder,
    [channels, pixels]: [usize; 2],
    planes: &[f32],
    out: &mut [u8],
    pool: &mut Pool,
) {
    assert_eq!(encoder.storage.size(), 1);
    pool.rows(out, channels, planes.len() / 4, |mut pixel, mut out, scratch| {
        let codes = scratch.slice::<[u8; RUN]>(channels);
        while !out.is_empty() {
            let (image, at) = (pixel / pixels, pixel % pixels);
            let len = RUN.min(pixels - at).min(out.len() / channels);
            let out = out.split_off_mut(..len * channels).expect("within the length");
            dispatch!(isa, quantize_run(encoder, &planes[image * channels * pixels + at..], pixels, codes, out));
            pixel += len;
        }
    });
}

#[inline(always)]
fn quantize_run<S: Simd>(
    simd: S,
    encoder: &Encoder,
    planes: &[f32],
    stride: usize,
    codes: &mut [[u8; RUN]],
    out: &mut [u8],
) {
    let len = out.len() / codes.len();
    for (channel, codes) in codes.iter_mut().enumerate() {
        encoder.encode(simd, &planes[channel * stride..][..len], &mut codes[..len]);
    }
    match codes.len() {
        2 => interleave::<2>(codes, out),
        3 => interleave::<3>(codes, out),
        4 => interleave::<4>(codes, out),
        channels => {
            for (pixel, out) in out.chunks_exact_mut(channels).enumerate() {
                out.iter_mut().zip(&*codes).for_each(|(out, codes)| *out = codes[pixel]);
            }
        }
    }
}

#[inline(always)]
fn interleave<const CHANNELS: usize>(codes: &[[u8; RUN]], out: &mut [u8]) {
    let (codes, out) = (&codes[..CHANNELS], out.as_chunks_mut::<CHANNELS>().0);
    for pixel in 0..out.len().min(RUN) {
        for channel in 0..CHANNELS {
            out[pixel][channel] = codes[channel][pixel];
        }
    }
}
