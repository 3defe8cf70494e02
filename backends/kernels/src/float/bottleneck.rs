//! The block of a mobile network: widen by a 1×1 convolution, convolve each channel, and narrow by another 1×1.
//!
//! The three run on a band of lines at a time, so that the wide tensors between them never leave the cache.

use std::ops::Range;

use super::product::Product;
use super::{ConvShape, Store, depthwise};
use crate::pool::{Pool, Scratch};
use crate::{Isa, Window};

/// The wide floats of a band, which fill a quarter of a small second-level cache.
const BAND_FLOATS: usize = 32 * 1024;

/// An image with fewer wide floats than this stays in that cache anyway.
const LEAST_FLOATS: usize = 128 * 1024;

/// Three planned convolutions.
#[derive(Clone, Copy, Debug)]
pub struct Bottleneck {
    isa: Isa,
    inputs: usize,
    wide: ConvShape,
    outputs: usize,
}

impl Bottleneck {
    /// `None` unless the layers are such a block, on images large enough for bands to pay.
    pub fn new(isa: Isa, [widen, wide, narrow]: [ConvShape; 3]) -> Option<Self> {
        let is_pointwise = |ConvShape { window, groups, .. }: ConvShape| {
            groups == 1
                && window.taps() == 1
                && window.stride == [1, 1]
                && window.pad == [0, 0]
                && window.input == window.output
        };
        let window = wide.window;
        let every_line_sees_data = [0, window.output[0] - 1].iter().all(|&line| !window.inside(0, line).is_empty());
        let fits = is_pointwise(widen)
            && is_pointwise(narrow)
            && wide.is_depthwise()
            && depthwise::slides(isa, &window)
            && window.dilation[0] == 1
            && every_line_sees_data
            && window.input[0] * window.input[1] * wide.inputs >= LEAST_FLOATS;
        fits.then_some(Self { isa, inputs: widen.inputs, wide, outputs: narrow.outputs })
    }

    /// Each layer's weights are packed as by [`super::Conv::pack`]. Only the last store may have a residual.
    pub fn run(&self, images: &[f32], packed: [&[f32]; 3], stores: [Store<'_>; 3], out: &mut [f32], pool: &mut Pool) {
        let (Self { isa, inputs, outputs, .. }, ConvShape { window, outputs: channels, .. }) = (*self, self.wide);
        let (wide_line, filtered_line) = (window.input[1] * channels, window.output[1] * channels);
        let (in_line, out_line) = (window.input[1] * inputs, window.output[1] * outputs);
        let band = (BAND_FLOATS / (window.stride[0] * wide_line + filtered_line)).max(1);
        let lens = [((band - 1) * window.stride[0] + window.kernel[0]) * wide_line, band * filtered_line, wide_line];
        let widen = |pixels: usize| Product::of_matrices([pixels, inputs, channels], inputs, channels);
        let narrow = |pixels: usize| Product::of_matrices([pixels, channels, outputs], channels, outputs);
        let nanos = widen(window.input_pixels()).nanos()
            + depthwise::nanos(&self.wide)
            + narrow(window.output_pixels()).nanos();
        pool.rows(out, out_line, nanos, |mut line, mut out, scratch| {
            let mut carver = scratch.carve(lens.map(Scratch::bytes_for::<f32>).iter().sum());
            let [wide, filtered, spare] = lens.map(|len| carver.take::<f32>(len));
            // The lines that `wide` holds, counted through all images.
            let mut held = 0..0;
            while !out.is_empty() {
                let (image, top) = (line / window.output[0], line % window.output[0]);
                let count = band.min(window.output[0] - top).min(out.len() / out_line);
                let (part, read) = part_of(&window, top..top + count);
                let read = image * window.input[0] + read.start..image * window.input[0] + read.end;

                let kept = if held.contains(&read.start) { held.end - read.start } else { 0 };
                wide.copy_within((held.len() - kept) * wide_line..held.len() * wide_line, 0);
                let operands = [&images[(read.start + kept) * in_line..], packed[0]];
                widen((read.len() - kept) * window.input[1]).run(
                    isa,
                    operands,
                    stores[0],
                    &mut wide[kept * wide_line..],
                    None,
                );
                held = read;

                let pixels = part.output_pixels();
                depthwise::slide_over(
                    isa.for_lanes(channels),
                    &part,
                    [wide, packed[1]],
                    stores[1],
                    0..pixels,
                    filtered,
                    spare,
                );
                let results = out.split_off_mut(..count * out_line).expect("within the length");
                narrow(pixels).run(isa, [filtered, packed[2]], stores[2].skip(line * out_line, 0), results, None);
                line += count;
            }
        });
    }
}

/// The window that gives only some `lines` of one image's result, and the lines of the input that it takes as its own.
fn part_of(window: &Window, lines: Range<usize>) -> (Window, Range<usize>) {
    let (top, pad) = (lines.start * window.stride[0], window.pad[0]);
    let bottom = (lines.end - 1) * window.stride[0] + window.kernel[0];
    let read = top.saturating_sub(pad)..(bottom - pad).min(window.input[0]);
    let (input, output) = ([read.len(), window.input[1]], [lines.len(), window.output[1]]);
    (Window { batch: 1, input, output, pad: [pad.saturating_sub(top), window.pad[1]], ..*window }, read)
}
