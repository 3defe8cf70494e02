//! Neighbouring layers on large images, such as widening, convolving each channel, and narrowing again.
//!
//! They run on a band of lines at a time, so that the large tensors between them never leave the cache.

use std::ops::Range;

use crate::Window;
use crate::pool::{Pool, Scratch, Worker};

/// The bytes between the layers of a band, which fill half of a small second-level cache.
const BAND_BYTES: usize = 256 << 10;

/// An image with fewer bytes than this stays in that cache anyway.
const LEAST_BYTES: usize = 512 << 10;

/// Bands, and the shares of threads, are whole lines.
const LEAST_LINES: usize = 16;

/// A layer that slides a window over images.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    /// For one image.
    pub window: Window,
    /// The bytes of a pixel of the input, and of the result.
    pub pixel_bytes: [usize; 2],
}

impl Link {
    /// Whether the layer can be part of a chain.
    pub fn takes_bands(&self) -> bool {
        let window = self.window;
        let every_line_sees_data = [0, window.output[0] - 1].iter().all(|&line| !window.inside(0, line).is_empty());
        every_line_sees_data && window.dilation[0] == 1
    }

    /// Whether the input is so large that it should only ever exist in bands.
    pub fn has_large_input(&self) -> bool {
        let lines = self.window.input[0];
        lines >= LEAST_LINES && lines * self.in_line() >= LEAST_BYTES
    }

    fn in_line(&self) -> usize {
        self.window.input[1] * self.pixel_bytes[0]
    }

    fn out_line(&self) -> usize {
        self.window.output[1] * self.pixel_bytes[1]
    }

    /// The window that gives only some `lines` of the result, and the lines of the input that it takes as its own.
    fn part(&self, lines: Range<usize>) -> (Window, Range<usize>) {
        let window = self.window;
        let (top, pad) = (lines.start * window.stride[0], window.pad[0]);
        let bottom = (lines.end - 1) * window.stride[0] + window.kernel[0];
        let read = top.saturating_sub(pad)..(bottom - pad).min(window.input[0]);
        let (input, output) = ([read.len(), window.input[1]], [lines.len(), window.output[1]]);
        (Window { input, output, pad: [pad.saturating_sub(top), window.pad[1]], ..window }, read)
    }
}

/// Some lines of one layer's result, for one thread to compute.
#[derive(Debug)]
pub struct Band<'a> {
    /// The layer's place in the chain.
    pub link: usize,
    /// Takes `input` as a whole image, and gives `out`.
    pub window: Window,
    /// The first pixel of `out`, counted through all the layer's results.
    pub first_pixel: usize,
    /// Lines of the layer's input.
    pub input: &'a [u8],
    /// Room for the lines of its result.
    pub out: &'a mut [u8],
    /// The thread.
    pub worker: &'a mut Worker,
}

/// Layers, each of which reads the result of the one before.
#[derive(Clone, Debug)]
pub struct Chain {
    links: Vec<Link>,
    /// The most lines that one band takes of each layer's result.
    lines: Vec<usize>,
}

/// The lines of a layer's result that a thread has at hand.
#[derive(Default)]
struct Held<'a> {
    lines: Range<usize>,
    bytes: &'a mut [u8],
}

impl Chain {
    /// Threads compute the lines at their borders twice, and each further layer adds to those.
    pub const MOST_LINKS: usize = 8;

    /// A chain of layers that [take bands](Link::takes_bands).
    pub fn new(links: Vec<Link>) -> Self {
        assert!((2..=Self::MOST_LINKS).contains(&links.len()) && links.iter().all(Link::takes_bands));
        let between = |bytes: usize, pair: &[Link]| (bytes + pair[0].out_line()) * pair[1].window.stride[0];
        let mut band = (BAND_BYTES / links.windows(2).fold(0, between)).max(1);
        let mut lines = vec![0; links.len()];
        for (lines, Link { window, .. }) in lines.iter_mut().zip(&links).rev() {
            *lines = band.min(window.output[0]);
            band = (*lines - 1) * window.stride[0] + window.kernel[0];
        }
        Self { links, lines }
    }

    /// Takes `images` through all the layers. `compute` does the work of each.
    pub fn run(&self, images: &[u8], out: &mut [u8], pool: &mut Pool, compute: &(dyn Fn(Band<'_>) + Sync)) {
        let (first, last) = (self.links[0], self.links.len() - 1);
        let (height, out_line) = (self.links[last].window.output[0], self.links[last].out_line());
        let image_len = first.window.input[0] * first.in_line();
        let held_lens = || self.links[..last].iter().zip(&self.lines).map(|(link, lines)| lines * link.out_line());
        let bytes = held_lens().map(Scratch::bytes_for::<u8>).sum();
        // Each task computes the lines at its borders again, so there are only enough to even out delays.
        let tasks = if pool.threads() == 1 { 1 } else { 2 * pool.threads() };
        let share = (out.len() / out_line).div_ceil(tasks);
        pool.chunks(out, share * out_line, |task, mut out, scratch| {
            let (mut carver, worker) = scratch.carve_beside_worker(bytes);
            let mut held: [Held<'_>; Self::MOST_LINKS - 1] = Default::default();
            held.iter_mut().zip(held_lens()).for_each(|(held, len)| held.bytes = carver.take(len));
            let mut line = task * share;
            while !out.is_empty() {
                let (number, top) = (line / height, line % height);
                if top == 0 {
                    held.iter_mut().for_each(|held| held.lines = 0..0);
                }
                let count = self.lines[last].min(height - top).min(out.len() / out_line);
                let results = out.split_off_mut(..count * out_line).expect("within the length");
                let image = Image { chain: self, number, bytes: &images[number * image_len..][..image_len], compute };
                image.compute(&mut held[..last], top..top + count, results, worker);
                line += count;
            }
        });
    }
}

struct Image<'a> {
    chain: &'a Chain,
    number: usize,
    bytes: &'a [u8],
    compute: &'a dyn Fn(Band<'_>),
}

impl Image<'_> {
    /// Writes `lines` of the layer that follows those in `earlier`.
    fn compute(&self, earlier: &mut [Held<'_>], lines: Range<usize>, out: &mut [u8], worker: &mut Worker) {
        let (index, link) = (earlier.len(), self.chain.links[earlier.len()]);
        let first_pixel = (self.number * link.window.output[0] + lines.start) * link.window.output[1];
        let ((window, read), in_line) = (link.part(lines), link.in_line());
        let input = match earlier.split_last_mut() {
            None => &self.bytes[read.start * in_line..read.end * in_line],
            Some((held, earlier)) => {
                let kept = if held.lines.contains(&read.start) { held.lines.end - read.start } else { 0 };
                held.bytes.copy_within((held.lines.len() - kept) * in_line..held.lines.len() * in_line, 0);
                let bytes = &mut held.bytes[..read.len() * in_line];
                if kept < read.len() {
                    self.compute(earlier, read.start + kept..read.end, &mut bytes[kept * in_line..], worker);
                }
                held.lines = read;
                bytes
            }
        };
        (self.compute)(Band { link: index, window, first_pixel, input, out, worker });
    }
}
