//! Reads the windows of a convolution where they lie, in a padded copy of the lines under them.
//!
//! With few output channels, gathering each window into a row would take as long as multiplying it.

use std::ops::Range;

use super::dot::Kernel;
use super::panels::Rows;
use super::{Codes, Filter};
use crate::simd::{Simd, dispatch};
use crate::{Isa, Window};

/// With more output channels than this, gathering costs little beside the product.
const MOST_OUTPUTS: usize = 64;
/// Each line of results is a product of its own, so it must fill some tiles, unless gathering is slower still.
const LEAST_WIDTH: usize = 16;
const FEW_INPUTS: usize = 4;
/// The bytes after each line, for the last window's padding to read.
const SLACK: usize = 64;

pub(super) struct Lines {
    isa: Isa,
    /// The bytes of a pixel in the input, and in the copy. They differ where bytes are widened to words.
    source_pixel: usize,
    pixel: usize,
    /// The weights of a line of the window, padded to whole steps.
    line_len: usize,
    /// The bits to flip, and the padding, for two bytes of the copy.
    flips: u16,
    padding: u16,
}

impl Lines {
    /// Whether a kernel that spreads should read these windows in place.
    pub fn suit(filter: &Filter<'_>, window: &Window) -> bool {
        let pays = filter.outputs <= MOST_OUTPUTS && (window.output[1] >= LEAST_WIDTH || filter.inputs <= FEW_INPUTS);
        pays && filter.groups == 1 && window.dilation[1] == 1 && window.kernel[0] > 1
    }

    /// The terms of a sum, with each line of the window padded to whole steps.
    pub fn depth(kernel: &Kernel, filter: &Filter<'_>, window: &Window) -> usize {
        window.kernel[0] * (window.kernel[1] * filter.inputs).next_multiple_of(kernel.step)
    }

    pub fn new(isa: Isa, kernel: &Kernel, filter: &Filter<'_>, codes: Codes, window: &Window) -> Self {
        let ((flip, zero), size) = (codes.read_as(codes.storage.size() == 2), kernel.form.size());
        let repeated = |code: u16| if size == 1 { u16::from_ne_bytes([code as u8; 2]) } else { code };
        Self {
            isa,
            source_pixel: filter.inputs * codes.storage.size(),
            pixel: filter.inputs * size,
            line_len: Self::depth(kernel, filter, window) / window.kernel[0],
            flips: repeated(flip),
            padding: repeated(zero as u16),
        }
    }

    /// The filter's weights with each of the window's `height` lines padded.
    pub fn padded(&self, filter: &Filter<'_>, height: usize) -> Vec<i16> {
        let mut padded = vec![0; filter.outputs * height * self.line_len];
        for (out, line) in
            padded.chunks_exact_mut(self.line_len).zip(filter.weights.chunks_exact(filter.depth() / height))
        {
            out[..line.len()].copy_from_slice(line);
        }
        padded
    }

    /// The bytes between the lines under `pixels` results.
    fn stride(&self, window: &Window, pixels: usize) -> usize {
        (((pixels - 1) * window.stride[1] + window.kernel[1]) * self.pixel).next_multiple_of(SLACK) + SLACK
    }

    pub fn buffer_len(&self, window: &Window, pixels: usize) -> usize {
        window.kernel[0] * self.stride(window, pixels.min(window.output[1]))
    }

    /// The rows of the first of `pixels`, as far as its line of results goes.
    pub fn rows<'a>(&self, window: &Window, x: &[u8], pixels: Range<usize>, buffer: &'a mut [u8]) -> Rows<'a> {
        let [height, width] = window.output;
        let (line, left) = (pixels.start / width, pixels.start % width);
        let count = pixels.len().min(width - left);
        let stride = self.stride(window, count);
        dispatch!(self.isa, copy(self, window, x, [line / height, line % height, left, count], stride, buffer));
        Rows {
            bytes: buffer,
            stride: window.stride[1] * self.pixel,
            count,
            terms: &[],
            lines: [window.kernel[0], stride],
        }
    }
}

#[inline(always)]
fn copy<S: Simd>(
    simd: S,
    lines: &Lines,
    window: &Window,
    x: &[u8],
    [image, top, left, count]: [usize; 4],
    stride: usize,
    buffer: &mut [u8],
) {
    let (vector, [height, width]) = (size_of::<S::I>(), window.input);
    let [flips, padding] = [lines.flips, lines.padding].map(|word| bytemuck::cast([word; 2]));
    // In pixels, from the start of the padding.
    let reach = left * window.stride[1]..(left + count - 1) * window.stride[1] + window.kernel[1];
    let inside = reach.start.max(window.pad[1])..reach.end.min(window.pad[1] + width);
    let taps = window.inside(0, top);
    for (tap, out) in buffer.chunks_exact_mut(stride).take(window.kernel[0]).enumerate() {
        let has_pixels = taps.contains(&tap) && !inside.is_empty();
        let bytes = |pixel: usize| (pixel - reach.start) * lines.pixel;
        let within = if has_pixels { bytes(inside.start)..bytes(inside.end) } else { 0..0 };
        for range in [0..within.start, within.end / vector * vector..bytes(reach.end)] {
            for at in range.step_by(vector) {
                simd.store_ints_part(simd.splat_int(padding), &mut out[at..at + vector]);
            }
        }
        if has_pixels {
            let first = (image * height + window.source(0, top, tap)) * width + inside.start - window.pad[1];
            let (codes, out) =
                (&x[first * lines.source_pixel..][..inside.len() * lines.source_pixel], &mut out[within]);
            if lines.source_pixel == lines.pixel {
                copy_flipped::<S, false>(simd, codes, flips, out);
            } else {
                copy_flipped::<S, true>(simd, codes, flips, out);
            }
        }
    }
}

/// With `WIDEN`, each byte of `codes` becomes a word.
#[inline(always)]
fn copy_flipped<S: Simd, const WIDEN: bool>(simd: S, codes: &[u8], flips: i32, out: &mut [u8]) {
    let (vector, flips) = (size_of::<S::I>(), simd.splat_int(flips));
    let (mut outs, mut chunks) =
        (out.chunks_exact_mut(vector), codes.chunks_exact(if WIDEN { vector / 2 } else { vector }));
    for (out, codes) in outs.by_ref().zip(chunks.by_ref()) {
        let codes = if WIDEN { simd.load_words(codes) } else { bytemuck::pod_read_unaligned(codes) };
        simd.store_ints_part(simd.xor(codes, flips), out);
    }
    let rest = simd.load_bytes_part(chunks.remainder());
    let rest = if WIDEN { simd.load_words(bytemuck::bytes_of(&rest)) } else { rest };
    simd.store_ints_part(simd.xor(rest, flips), outs.into_remainder());
}
