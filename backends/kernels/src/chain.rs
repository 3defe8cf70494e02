//! Neighbouring layers on large images, such as widening, convolving each channel, and narrowing again.
//!
//! They run on a band of lines at a time, so that the large tensors between them never leave the cache.

use std::ops::Range;

use crate::Window;
use crate::pool::{Carver, Pool, Scratch};

/// The bytes between the layers of a band, which fill half of a small second-level cache.
const BAND_BYTES: usize = 256 << 10;

/// An image with fewer bytes than this stays in that cache anyway.
const LEAST_BYTES: usize = 512 << 10;

/// Threads may do this many times the first layer's work, since each computes the lines at its borders again.
const MOST_WORK: f32 = 1.3;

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

/// Some lines of one layer's result.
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
    /// The threads to use.
    pub pool: &'a mut Pool,
    /// Working memory beside theirs.
    pub workspace: &'a mut Scratch,
}

/// Layers, each of which reads the result of the one before.
#[derive(Clone, Debug)]
pub struct Chain {
    links: Vec<Link>,
    /// The lines of the last result that one band gives.
    band: usize,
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
        let band = (BAND_BYTES / links.windows(2).fold(0, between)).max(1);
        Self { links, band }
    }

    /// The most lines of each layer's result that `band` lines of the last one take.
    fn lines_for(&self, mut band: usize) -> [usize; Self::MOST_LINKS] {
        let mut lines = [0; Self::MOST_LINKS];
        for (lines, Link { window, .. }) in lines.iter_mut().zip(&self.links).rev() {
            *lines = band.min(window.output[0]);
            band = (*lines - 1) * window.stride[0] + window.kernel[0];
        }
        lines
    }

    /// The bytes that are held of each result but the last, for bands of `band` lines.
    fn held_lens(&self, band: usize) -> impl Iterator<Item = usize> {
        let earlier = &self.links[..self.links.len() - 1];
        earlier.iter().zip(self.lines_for(band)).map(|(link, lines)| lines * link.out_line())
    }

    /// How many lines of the last result each task takes, unless there are too few to go round the threads.
    fn share(&self, images: usize, threads: usize) -> Option<usize> {
        let [first, last] = [self.links[0], self.links[self.links.len() - 1]].map(|link| link.window.output[0]);
        if threads == 1 {
            return Some(images * last);
        }
        // Two tasks a thread even out delays.
        [2 * threads, threads].into_iter().find_map(|tasks| {
            let share = (images * last).div_ceil(tasks);
            let work = share / last * first + if share % last > 0 { self.lines_for(share % last)[0] } else { 0 };
            ((tasks * work) as f32 <= MOST_WORK * (images * first) as f32).then_some(share)
        })
    }

    /// Takes `images` through all the layers. `compute` does the work of each.
    pub fn run(
        &self,
        images: &[u8],
        out: &mut [u8],
        workspace: &mut Scratch,
        pool: &mut Pool,
        compute: &(dyn Fn(Band<'_>) + Sync),
    ) {
        let last = self.links[self.links.len() - 1];
        let (height, out_line) = (last.window.output[0], last.out_line());
        let bytes = |band: usize| self.held_lens(band).map(Scratch::bytes_for::<u8>).sum();
        let Some(share) = self.share(out.len() / out_line / height, pool.threads()) else {
            // The threads share each layer instead, and their caches the tensors.
            let (room, worker) = workspace.carve_beside_worker(bytes(height));
            return Task { chain: self, images, compute, pool, workspace: &mut worker.workspace }
                .run(height, 0, out, room);
        };
        pool.chunks(out, share * out_line, |task, out, scratch| {
            let (room, worker) = scratch.carve_beside_worker(bytes(self.band));
            let (pool, workspace) = (&mut worker.pool, &mut worker.workspace);
            Task { chain: self, images, compute, pool, workspace }.run(self.band, task * share, out, room);
        });
    }
}

struct Task<'a> {
    chain: &'a Chain,
    images: &'a [u8],
    compute: &'a dyn Fn(Band<'_>),
    pool: &'a mut Pool,
    workspace: &'a mut Scratch,
}

impl Task<'_> {
    /// Fills `out` with the last result from `line` on, which counts through all images, `band` lines at a time.
    fn run(mut self, band: usize, mut line: usize, mut out: &mut [u8], mut room: Carver<'_>) {
        let last = self.chain.links.len() - 1;
        let (height, out_line) = (self.chain.links[last].window.output[0], self.chain.links[last].out_line());
        let mut held: [Held<'_>; Chain::MOST_LINKS - 1] = Default::default();
        held.iter_mut().zip(self.chain.held_lens(band)).for_each(|(held, len)| held.bytes = room.take(len));
        while !out.is_empty() {
            let (image, top) = (line / height, line % height);
            if top == 0 {
                held.iter_mut().for_each(|held| held.lines = 0..0);
            }
            let count = band.min(height - top).min(out.len() / out_line);
            let results = out.split_off_mut(..count * out_line).expect("within the length");
            self.compute(&mut held[..last], image, top..top + count, results);
            line += count;
        }
    }

    /// Writes `lines` of one image, for the layer that follows those in `earlier`.
    fn compute(&mut self, earlier: &mut [Held<'_>], image: usize, lines: Range<usize>, out: &mut [u8]) {
        let (index, link) = (earlier.len(), self.chain.links[earlier.len()]);
        let first_pixel = (image * link.window.output[0] + lines.start) * link.window.output[1];
        let ((window, read), in_line) = (link.part(lines), link.in_line());
        let input = match earlier.split_last_mut() {
            None => &self.images[(image * link.window.input[0] + read.start) * in_line..][..read.len() * in_line],
            Some((held, earlier)) => {
                let kept = if held.lines.contains(&read.start) { held.lines.end - read.start } else { 0 };
                held.bytes.copy_within((held.lines.len() - kept) * in_line..held.lines.len() * in_line, 0);
                let bytes = &mut held.bytes[..read.len() * in_line];
                if kept < read.len() {
                    self.compute(earlier, image, read.start + kept..read.end, &mut bytes[kept * in_line..]);
                }
                held.lines = read;
                bytes
            }
        };
        (self.compute)(Band {
            link: index,
            window,
            first_pixel,
            input,
            out,
            pool: self.pool,
            workspace: self.workspace,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_take_bands_only_while_their_borders_cost_little() {
        let link = |height: usize, pad: usize| {
            let (input, output) = ([112, 112], [112 + 2 * pad + 1 - height, 112]);
            let window = Window {
                batch: 1,
                input,
                output,
                kernel: [height, 1],
                stride: [1, 1],
                dilation: [1, 1],
                pad: [pad, 0],
            };
            Link { window, pixel_bytes: [96, 96] }
        };
        let mobile = Chain::new(vec![link(1, 0), link(3, 1)]);
        assert_eq!([1, 2, 16, 64].map(|threads| mobile.share(1, threads)), [Some(112), Some(28), Some(7), None]);
        let pooled = Chain::new(vec![link(1, 0), link(112, 0)]);
        assert_eq!([1, 4].map(|images| pooled.share(images, 2)), [None, Some(1)]);
    }
}
