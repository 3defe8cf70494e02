//! Widens a stretch of a line of the input to lanes, in the ring.

use std::ops::Range;

use bytemuck::cast_slice;

use super::{Depthwise, Lane};
use crate::Storage;
use crate::simd::{Code, MAX_LANES, Simd, dispatch, prefetch};

/// The same pixels and channels of any line.
pub(super) struct Source<'a> {
    conv: &'a Depthwise<'a>,
    /// The pixels to write, and those of them that are not padding.
    len: usize,
    inside: Range<usize>,
    /// The first of those, in the image.
    first: usize,
    /// Output channels, several of which may read one of the input.
    channels: Range<usize>,
}

impl Depthwise<'_> {
    /// The bits of a lane that holds only padding.
    pub(super) fn padding_lane(&self) -> i32 {
        match self.lane {
            Lane::Float => (self.images.zero as f32).to_bits() as i32,
            _ => self.repeated(self.images.zero ^ i32::from(self.images.flip)),
        }
    }

    /// The code of the padding, read without a sign.
    fn padding_code(&self) -> i32 {
        self.images.zero & ((1 << (8 * self.images.storage.size())) - 1)
    }

    /// `code` in each word or byte of a lane.
    fn repeated(&self, code: i32) -> i32 {
        let code = code & ((1 << (8 * self.images.storage.size())) - 1);
        code.wrapping_mul(if self.lane == Lane::Words { 0x1_0001 } else { 0x101_0101 })
    }
}

impl<'a> Source<'a> {
    /// `pixels` count from the start of the padding.
    pub fn new(conv: &'a Depthwise<'a>, pixels: Range<usize>, channels: Range<usize>) -> Self {
        let (pad, width, len) = (conv.window.pad[1], conv.window.input[1], pixels.len());
        let inside = pad.saturating_sub(pixels.start).min(len)..(pad + width).saturating_sub(pixels.start).min(len);
        Self { conv, len, inside, first: pixels.start.saturating_sub(pad).min(width - 1), channels }
    }

    /// Writes `line`, which counts through all images, to `out`, where each vector has room for `reach` pixels.
    pub fn stage(&self, line: usize, out: &mut [i32], reach: usize) {
        dispatch!(self.conv.isa, stage(self, line, out, reach));
    }
}

#[inline(always)]
fn stage<S: Simd>(simd: S, source: &Source<'_>, line: usize, out: &mut [i32], reach: usize) {
    let conv = source.conv;
    match (conv.lane, conv.images.storage) {
        (_, Storage::F32) => widen::<S, f32, false>(simd, source, line, out, reach),
        (Lane::Float, Storage::U8) => widen::<S, u8, true>(simd, source, line, out, reach),
        (Lane::Float, _) => widen::<S, i8, true>(simd, source, line, out, reach),
        (_, Storage::U8 | Storage::I8) => widen::<S, u8, false>(simd, source, line, out, reach),
        _ => widen::<S, u16, false>(simd, source, line, out, reach),
    }
    if conv.lane != Lane::Float {
        let (flips, dilation) = (simd.splat_int(conv.repeated(conv.images.flip.into())), conv.window.dilation[1]);
        for out in out.chunks_exact_mut(reach * S::LANES).take(source.channels.len().div_ceil(S::LANES)) {
            let out = &mut out[..source.len * S::LANES];
            match conv.lane {
                Lane::Words => join_taps(simd, out, dilation, 16, flips),
                _ => join_taps(simd, out, dilation, 8, flips),
            }
        }
    }
}

/// Writes one number to each lane: as a float if `CONVERT`, and otherwise with its own bits.
#[inline(always)]
fn widen<S: Simd, T: Code, const CONVERT: bool>(
    simd: S,
    source: &Source<'_>,
    line: usize,
    out: &mut [i32],
    reach: usize,
) {
    let Source { conv, len, ref inside, first, ref channels } = *source;
    let (x, inputs, width): (&[T], _, _) = (cast_slice(conv.images.bytes), conv.images.channels, conv.window.input[1]);
    let padding = simd.splat_int(if conv.lane == Lane::Float { conv.padding_lane() } else { conv.padding_code() });
    let x = &x[(line * width + first) * inputs..];
    assert!(len <= reach && channels.len().next_multiple_of(S::LANES) * reach <= out.len());
    macro_rules! lanes {
        ($read:expr) => {
            if CONVERT { simd.bits_of(simd.to_floats($read)) } else { $read }
        };
    }
    for (vector, channel) in channels.clone().step_by(S::LANES).enumerate() {
        let out = out.as_mut_ptr().wrapping_add(vector * reach * S::LANES).cast::<S::I>();
        // SAFETY: the first assertion covers `len` pixels of `out`, and each read is checked against `x`.
        unsafe {
            for pixel in 0..inside.start {
                out.add(pixel).write_unaligned(padding);
            }
            for pixel in inside.end..len {
                out.add(pixel).write_unaligned(padding);
            }
            let out = out.add(inside.start);
            // A vector reads on into the next pixel, except at the end of the input.
            let mut whole = if inputs == conv.outputs { inside.len() } else { 0 };
            while whole > 0 && (whole - 1) * inputs + channel + S::LANES > x.len() {
                whole -= 1;
            }
            let mut from = x.as_ptr().wrapping_add(channel);
            // The lines come with gaps, which the processor does not foresee.
            let ahead = (2 * width * inputs) as isize;
            if (vector * S::LANES * size_of::<T>()).is_multiple_of(64) {
                for pixel in 0..whole {
                    prefetch(from.wrapping_offset(ahead));
                    out.add(pixel).write_unaligned(lanes!(simd.read(from)));
                    from = from.wrapping_add(inputs);
                }
            } else {
                for pixel in 0..whole {
                    out.add(pixel).write_unaligned(lanes!(simd.read(from)));
                    from = from.wrapping_add(inputs);
                }
            }
            if whole < inside.len() {
                let sources = sources(channel..channels.end, conv.outputs / inputs);
                for pixel in whole..inside.len() {
                    let picked = pick(&x[pixel * inputs..], &sources);
                    out.add(pixel).write_unaligned(lanes!(simd.load_ints(&picked)));
                }
            }
        }
    }
}

/// The input channel of each lane, where `copies` output channels read each.
#[inline(never)]
fn sources(channels: Range<usize>, copies: usize) -> [usize; MAX_LANES] {
    std::array::from_fn(|lane| ((channels.start + lane).min(channels.end - 1) as u32 / copies as u32) as usize)
}

#[inline(never)]
fn pick<T: Code>(pixel: &[T], sources: &[usize; MAX_LANES]) -> [T; MAX_LANES] {
    sources.map(|source| pixel[source])
}

/// Puts the codes of the next taps above each lane's own code of `bits` bits, as many as fit.
#[inline(always)]
fn join_taps<S: Simd>(simd: S, pixels: &mut [i32], dilation: usize, bits: i32, flips: S::I) {
    let len = pixels.len() / S::LANES;
    for last in len.saturating_sub(dilation)..len {
        let (mut joined, mut pixel) = (simd.splat_int(0), last);
        while pixel < len {
            // SAFETY: the pixel is within the slice.
            unsafe {
                let lanes = pixels.as_mut_ptr().cast::<S::I>().add(pixel);
                joined = simd.or(lanes.read_unaligned(), simd.shl_ints(joined, bits));
                lanes.write_unaligned(simd.xor(joined, flips));
            }
            pixel = pixel.wrapping_sub(dilation);
        }
    }
}
