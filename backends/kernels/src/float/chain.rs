//! Neighbouring convolutions of a mobile network, such as widening, convolving each channel, and narrowing again.
//!
//! They run on a band of lines at a time, so that the large tensors between them never leave the cache.

use std::ops::Range;

use super::{Conv, ConvShape, Store, depthwise};
use crate::pool::{Pool, Scratch};
use crate::{Isa, Window};

/// The floats between the layers of a band, which fill a quarter of a small second-level cache.
const BAND_FLOATS: usize = 32 * 1024;

/// An image with fewer floats than this stays in that cache anyway.
const LEAST_FLOATS: usize = 128 * 1024;

/// Bands, and the shares of threads, are whole lines.
const LEAST_LINES: usize = 16;

/// With more inputs, a whole window's products take so long that memory keeps up.
const FEW_INPUTS: usize = 4;

/// Planned convolutions, each of which reads the result of the one before.
#[derive(Clone, Debug)]
pub struct Chain {
    isa: Isa,
    layers: Vec<ConvShape>,
    /// The most lines that one band takes of each layer's result.
    lines: Vec<usize>,
    nanos: usize,
}

/// The lines of a layer's result that a thread has at hand.
#[derive(Default)]
struct Held<'a> {
    lines: Range<usize>,
    values: &'a mut [f32],
}

impl Chain {
    /// Threads compute the lines at their borders twice, and each further layer adds to those.
    pub const MOST_LAYERS: usize = 4;

    /// Whether `layer` can be part of a chain.
    pub fn takes(isa: Isa, layer: &ConvShape) -> bool {
        let window = layer.window;
        let every_line_sees_data = [0, window.output[0] - 1].iter().all(|&line| !window.inside(0, line).is_empty());
        let is_light = match layer.is_depthwise() {
            true => depthwise::slides(isa, &window),
            false => layer.groups == 1 && (window.taps() == 1 || layer.inputs <= FEW_INPUTS),
        };
        is_light && every_line_sees_data && window.dilation[0] == 1
    }

    /// Whether the result of `layer` is so large that it should only ever exist in bands.
    pub fn pays_after(layer: &ConvShape) -> bool {
        let lines = layer.window.output[0];
        lines >= LEAST_LINES && lines * line_len(layer) >= LEAST_FLOATS
    }

    /// A chain of layers that it [takes](Self::takes).
    pub fn new(isa: Isa, layers: Vec<ConvShape>) -> Self {
        assert!((2..=Self::MOST_LAYERS).contains(&layers.len()) && layers.iter().all(|layer| Self::takes(isa, layer)));
        let between = |floats: usize, pair: &[ConvShape]| (floats + line_len(&pair[0])) * pair[1].window.stride[0];
        let mut band = (BAND_FLOATS / layers.windows(2).fold(0, between)).max(1);
        let mut lines = vec![0; layers.len()];
        for (lines, ConvShape { window, .. }) in lines.iter_mut().zip(&layers).rev() {
            *lines = band.min(window.output[0]);
            band = (*lines - 1) * window.stride[0] + window.kernel[0];
        }
        let nanos = layers.iter().map(|&layer| Conv::new(layer).nanos()).sum();
        Self { isa, layers, lines, nanos }
    }

    /// Each layer has its weights, packed as by [`Conv::pack`], and its store. Only the last may have a residual.
    pub fn run(&self, images: &[f32], parameters: &[(&[f32], Store<'_>)], out: &mut [f32], pool: &mut Pool) {
        let (first, last) = (self.layers[0], self.layers.len() - 1);
        let (height, out_line) = (self.layers[last].window.output[0], line_len(&self.layers[last]));
        let image_len = first.window.input[0] * first.window.input[1] * first.inputs;
        let sizes = || self.layers.iter().zip(&self.lines);
        let spare_len = sizes().map(|(layer, &lines)| spare_len(layer, lines)).fold(0, usize::max);
        let held_lens = || sizes().take(last).map(|(layer, lines)| lines * line_len(layer));
        let bytes = held_lens().chain([spare_len]).map(Scratch::bytes_for::<f32>).sum();
        pool.rows(out, out_line, self.nanos, |mut line, mut out, scratch| {
            let mut carver = scratch.carve(bytes);
            let mut held: [Held<'_>; Self::MOST_LAYERS - 1] = Default::default();
            held.iter_mut().zip(held_lens()).for_each(|(held, len)| held.values = carver.take(len));
            let spare = carver.take(spare_len);
            while !out.is_empty() {
                let (image, top) = (line / height, line % height);
                if top == 0 {
                    held.iter_mut().for_each(|held| held.lines = 0..0);
                }
                let count = self.lines[last].min(height - top).min(out.len() / out_line);
                let results = out.split_off_mut(..count * out_line).expect("within the length");
                let band = Band { chain: self, image: &images[image * image_len..][..image_len], parameters };
                band.compute(&mut held[..last], top..top + count, line * out_line, results, spare);
                line += count;
            }
        });
    }
}

struct Band<'a> {
    chain: &'a Chain,
    image: &'a [f32],
    parameters: &'a [(&'a [f32], Store<'a>)],
}

impl Band<'_> {
    /// Writes `lines` of the layer that follows those in `earlier`. Their residual starts at `residual_at`.
    fn compute(
        &self,
        earlier: &mut [Held<'_>],
        lines: Range<usize>,
        residual_at: usize,
        out: &mut [f32],
        spare: &mut [f32],
    ) {
        let (layer, (weights, store)) = (self.chain.layers[earlier.len()], self.parameters[earlier.len()]);
        let (window, read) = part_of(&layer.window, lines);
        let in_line = window.input[1] * layer.inputs;
        let input = match earlier.split_last_mut() {
            None => &self.image[read.start * in_line..read.end * in_line],
            Some((held, earlier)) => {
                let kept = if held.lines.contains(&read.start) { held.lines.end - read.start } else { 0 };
                held.values.copy_within((held.lines.len() - kept) * in_line..held.lines.len() * in_line, 0);
                let values = &mut held.values[..read.len() * in_line];
                if kept < read.len() {
                    self.compute(earlier, read.start + kept..read.end, 0, &mut values[kept * in_line..], spare);
                }
                held.lines = read;
                values
            }
        };
        let (isa, store) = (self.chain.isa, store.skip(residual_at, 0));
        if layer.is_depthwise() {
            let (isa, pixels) = (isa.for_lanes(layer.outputs), 0..window.output_pixels());
            depthwise::slide_over(isa, &window, [input, weights], store, pixels, out, &mut spare[..in_line]);
        } else {
            Conv::new(ConvShape { window, ..layer }).run_here(isa, [input, weights], store, out, spare);
        }
    }
}

fn line_len(layer: &ConvShape) -> usize {
    layer.window.output[1] * layer.outputs
}

/// The working memory for `lines` of a layer's result: a line of padding, or the input in its frame.
fn spare_len(layer: &ConvShape, lines: usize) -> usize {
    let window = Window { output: [lines, layer.window.output[1]], ..layer.window };
    layer.inputs * if layer.is_depthwise() { window.input[1] } else { window.reach(0) * window.reach(1) }
}

/// The window that gives only some `lines` of one image's result, and the lines of the input that it takes as its own.
fn part_of(window: &Window, lines: Range<usize>) -> (Window, Range<usize>) {
    let (top, pad) = (lines.start * window.stride[0], window.pad[0]);
    let bottom = (lines.end - 1) * window.stride[0] + window.kernel[0];
    let read = top.saturating_sub(pad)..(bottom - pad).min(window.input[0]);
    let (input, output) = ([read.len(), window.input[1]], [lines.len(), window.output[1]]);
    (Window { batch: 1, input, output, pad: [pad.saturating_sub(top), window.pad[1]], ..*window }, read)
}
