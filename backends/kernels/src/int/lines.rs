//! Reads the windows of a convolution where they lie, in a padded copy of the lines under them.
//!
//! With few output channels, gathering each window into a row would take as long as multiplying it.

use std::ops::Range;

use super::dot::{Kernel, matrix_registers_cost};
use super::panels::Rows;
use super::{Codes, Filter};
use crate::simd::{Simd, dispatch};
use crate::{Isa, Window};

/// With more output channels than this, gathering costs little beside the product.
const MOST_OUTPUTS: usize = 64;
/// Each line of results is a product of its own, so it must fill some tiles, unless gathering is slower still.
const LEAST_WIDTH: usize = 8;
const FEW_INPUTS: usize = 4;
/// The bytes after each line, for the last window's padding to read.
const SLACK: usize = 64;

/// How the windows of a layer are read in place.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    /// The neighbouring pixels whose results one row gives, so that few output channels still fill some vectors.
    pub together: usize,
    /// The weights of a line of that row's window, padded to whole steps.
    line_len: usize,
    /// The time for one pixel's sums.
    pub nanos: f32,
}

impl Reading {
    /// The fastest way for a kernel that spreads, unless gathering suits these windows better.
    pub fn new(kernel: &Kernel, filter: &Filter<'_>, window: &Window) -> Option<Self> {
        let pays = filter.outputs <= MOST_OUTPUTS && (window.output[1] >= LEAST_WIDTH || filter.inputs <= FEW_INPUTS);
        if !(pays && filter.groups == 1 && window.dilation[1] == 1 && window.kernel[0] > 1) {
            return None;
        }
        let fits = |&together: &usize| {
            let columns = together * filter.outputs;
            together == 1
                || (columns.is_multiple_of(kernel.lanes) && columns <= MOST_OUTPUTS && 4 * together <= window.output[1])
        };
        let reading = |together: usize| {
            let (taps, columns) = (window.kernel[1] + (together - 1) * window.stride[1], together * filter.outputs);
            let line_len = kernel.padded_depth(taps * filter.inputs);
            // A tile of one vector loads as often as it multiplies, and the widest loads are the slowest.
            let slowness = match (columns <= kernel.lanes, kernel.lanes) {
                _ if kernel.has_matrix_registers => idle_rows(window.output[1].div_ceil(together)),
                (false, _) => 1.0,
                (true, ..=8) => 1.2,
                (true, _) => 1.8,
            };
            let nanos = slowness * kernel.lines_nanos([window.kernel[0], line_len], columns) / together as f32;
            Self { together, line_len, nanos }
        };
        [1, 2, 4, 8, 16].into_iter().filter(fits).map(reading).min_by(|a, b| a.nanos.total_cmp(&b.nanos))
    }

    /// The weights and the bias of such a row.
    pub fn parameters(&self, filter: &Filter<'_>, window: &Window) -> (Vec<i16>, Vec<i64>) {
        let lines = filter.weights.chunks_exact(filter.depth() / window.kernel[0]);
        let mut weights = vec![0; self.together * lines.len() * self.line_len];
        for (pixel, own) in weights.chunks_exact_mut(lines.len() * self.line_len).enumerate() {
            for (out, line) in own.chunks_exact_mut(self.line_len).zip(lines.clone()) {
                out[pixel * window.stride[1] * filter.inputs..][..line.len()].copy_from_slice(line);
            }
        }
        (weights, filter.bias.repeat(self.together))
    }
}

/// How much slower than full ones the matrix registers are on a line of `rows` rows.
fn idle_rows(rows: usize) -> f32 {
    16.0 * matrix_registers_cost(rows.div_ceil(16)) / rows.max(1) as f32
}

pub(super) struct Lines {
    isa: Isa,
    pub together: usize,
    /// The bytes of a pixel in the input, and in the copy. They differ where bytes are widened to words.
    source_pixel: usize,
    pixel: usize,
    /// The bits to flip, and the padding, for two bytes of the copy.
    flips: u16,
    padding: u16,
}

impl Lines {
    pub fn new(isa: Isa, kernel: &Kernel, reading: Reading, inputs: usize, codes: Codes) -> Self {
        let ((flip, zero), size) = (codes.read_as(codes.storage.size() == 2), kernel.form.size());
        let repeated = |code: u16| if size == 1 { u16::from_ne_bytes([code as u8; 2]) } else { code };
        Self {
            isa,
            together: reading.together,
            source_pixel: inputs * codes.storage.size(),
            pixel: inputs * size,
            flips: repeated(flip),
            padding: repeated(zero as u16),
        }
    }

    /// The bytes between the lines under `pixels` results.
    fn stride(&self, window: &Window, pixels: usize) -> usize {
        let reach = (pixels.next_multiple_of(self.together) - 1) * window.stride[1] + window.kernel[1];
        (reach * self.pixel).next_multiple_of(SLACK) + SLACK
    }

    /// The lines under `count` lines of results.
    fn height(window: &Window, count: usize) -> usize {
        (count - 1) * window.stride[0] + window.kernel[0]
    }

    /// For blocks of at most `pixels` results.
    pub fn buffer_len(&self, window: &Window, pixels: usize) -> usize {
        let lines = if window.dilation[0] == 1 { (pixels / window.output[1]).clamp(1, window.output[0]) } else { 1 };
        Self::height(window, lines) * self.stride(window, pixels.min(window.output[1]))
    }

    /// Copies what lies under the first of `pixels`: whole lines of one image, or else a part of one line.
    pub fn block<'a>(&'a self, window: &'a Window, x: &[u8], pixels: Range<usize>, buffer: &'a mut [u8]) -> Copied<'a> {
        let [height, width] = window.output;
        let (line, left) = (pixels.start / width, pixels.start % width);
        let (image, top, across) = (line / height, line % height, pixels.len().min(width - left));
        let down =
            if across == width && window.dilation[0] == 1 { (pixels.len() / width).min(height - top) } else { 1 };
        let stride = self.stride(window, across);
        let buffer = &mut buffer[..Self::height(window, down) * stride];
        dispatch!(self.isa, copy(self, window, x, [image, top, left, across], stride, &mut *buffer));
        Copied { lines: self, window, buffer, stride, size: [down, across] }
    }
}

/// The input under some results.
pub(super) struct Copied<'a> {
    lines: &'a Lines,
    window: &'a Window,
    buffer: &'a [u8],
    stride: usize,
    /// The lines of those results, and the pixels of each.
    pub size: [usize; 2],
}

impl Copied<'_> {
    /// The rows of one line of results. The last row may go past its pixels.
    pub fn rows(&self, line: usize) -> Rows<'_> {
        let Self { lines: &Lines { together, pixel, .. }, window, stride, .. } = *self;
        Rows {
            bytes: &self.buffer[line * window.stride[0] * stride..],
            stride: together * window.stride[1] * pixel,
            count: self.size[1].div_ceil(together),
            terms: &[],
            lines: [window.kernel[0], stride],
            share_ahead: None,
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
    for (index, out) in buffer.chunks_exact_mut(stride).enumerate() {
        let line = (top * window.stride[0] + index * window.dilation[0]).wrapping_sub(window.pad[0]);
        let has_pixels = line < height && !inside.is_empty();
        let bytes = |pixel: usize| (pixel - reach.start) * lines.pixel;
        let within = if has_pixels { bytes(inside.start)..bytes(inside.end) } else { 0..0 };
        for range in [0..within.start, within.end / vector * vector..bytes(reach.end)] {
            for at in range.step_by(vector) {
                simd.store_ints_part(simd.splat_int(padding), &mut out[at..at + vector]);
            }
        }
        if has_pixels {
            let first = (image * height + line) * width + inside.start - window.pad[1];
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
