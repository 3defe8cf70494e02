//! Depthwise convolution, for any window and channel multiplier.
//!
//! Each two lines of the padded input are interleaved once into pairs of words, so that one multiply does two taps.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod sliding;

use std::ops::Range;

use bytemuck::{cast, cast_slice};

use super::lanes::Integers;
use super::split::part;
use super::store::{Block, Sink};
use super::{Codes, Filter};
use crate::pool::{Pool, Scratch};
use crate::simd::dispatch;
use crate::{Isa, Window};

const LANES: usize = 8;
/// The pixels that share a load of the weights.
const TILE: usize = 4;
/// About how many sums are stored at a time.
const BLOCK_SUMS: usize = 2048;

pub(super) struct Depthwise {
    isa: Isa,
    codes: Codes,
    inputs: usize,
    outputs: usize,
    /// For windows that start on an even and on an odd line.
    phases: [Phase; 2],
    starts: Vec<[i32; LANES]>,
    #[cfg(target_arch = "x86_64")]
    sliding: Option<sliding::Sliding>,
}

struct Phase {
    /// The pair of lines and the pixel of each multiply, counted from the window's first.
    taps: Vec<[usize; 2]>,
    /// For each vector of channels, for each tap.
    weights: Vec<[[i16; 2]; LANES]>,
}

impl Phase {
    fn new(filter: &Filter<'_>, window: &Window, first_line: usize) -> Self {
        let line = |y: usize| first_line + y * window.dilation[0];
        let ([height, width], mut taps) = (window.kernel, Vec::new());
        // The index of the first tap that each line of the window is in.
        let mut firsts = Vec::new();
        for y in 0..height {
            if y == 0 || line(y) / 2 != line(y - 1) / 2 {
                taps.extend((0..width).map(|x| [line(y) / 2, x * window.dilation[1]]));
            }
            firsts.push(taps.len() - width);
        }
        let mut weights = vec![[[0; 2]; LANES]; filter.outputs.div_ceil(LANES) * taps.len()];
        for output in 0..filter.outputs {
            for (index, &weight) in filter.column(output).iter().enumerate() {
                let (y, x) = (index / width, index % width);
                weights[output / LANES * taps.len() + firsts[y] + x][output % LANES][line(y) % 2] = weight;
            }
        }
        Self { taps, weights }
    }
}

impl Depthwise {
    /// Every result must fit an `i32`.
    pub fn new(isa: Isa, filter: &Filter<'_>, codes: Codes, window: &Window) -> Self {
        let mut starts = vec![[0; LANES]; filter.outputs.div_ceil(LANES)];
        for output in 0..filter.outputs {
            starts[output / LANES][output % LANES] = filter.start(output, Self::read(codes).1) as i32;
        }
        Self {
            isa,
            codes,
            inputs: filter.inputs,
            outputs: filter.outputs,
            phases: [0, 1].map(|first_line| Phase::new(filter, window, first_line)),
            starts,
            #[cfg(target_arch = "x86_64")]
            sliding: sliding::Sliding::new(isa, filter, codes, window),
        }
    }

    /// The bits to flip in a code so that it fits a word, and the zero point then.
    fn read(codes: Codes) -> (u16, i32) {
        codes.read_as(codes.storage.size() == 2)
    }

    pub fn name(&self) -> String {
        #[cfg(target_arch = "x86_64")]
        if self.sliding.is_some() {
            return "depthwise 3x3, avx2".into();
        }
        format!("depthwise, {}", if self.isa.has_avx2() { "avx2" } else { "portable" })
    }

    pub fn run(&self, window: &Window, x: &[u8], sink: Sink<'_>, pool: &mut Pool) {
        let lines = window.batch * window.output[0];
        let nanos = window.output_pixels() * self.starts.len() * (window.taps() + 9) / 10;
        let tasks = pool.tasks_for(nanos).min(lines);
        pool.run(tasks, &|task, scratch| {
            let lines = part(lines, 1, tasks, task);
            #[cfg(target_arch = "x86_64")]
            if let Some(sliding) = self.sliding.as_ref().filter(|sliding| sliding.takes(window)) {
                // SAFETY: no two tasks share a line.
                return unsafe { sliding.work(window, x, lines, &sink, scratch) };
            }
            // SAFETY: no two tasks share a line.
            unsafe { dispatch!(self.isa, work(self, window, x, lines, &sink, scratch)) }
        });
    }

    /// Interleaves two lines of an image, counted with the padding, into `out`, which has the padding too.
    #[inline(always)]
    fn interleave(&self, window: &Window, image: &[u8], pair: usize, out: &mut [[u16; 2]]) {
        let (flip, zero) = Self::read(self.codes);
        let line_len = window.input[1] * self.inputs * self.codes.storage.size();
        let line = |line: usize| {
            let line = line.checked_sub(window.pad[0]).filter(|&line| line < window.input[0])?;
            Some(&image[line * line_len..][..line_len])
        };
        let lines = [line(2 * pair), line(2 * pair + 1)];
        let (before, rest) = out.split_at_mut((window.pad[1] * self.outputs).min(out.len()));
        let (inside, after) = rest.split_at_mut((window.input[1] * self.outputs).min(rest.len()));
        before.fill([zero as u16; 2]);
        after.fill([zero as u16; 2]);
        if let ([Some(upper), Some(lower)], 1, true) = (lines, self.codes.storage.size(), self.inputs == self.outputs) {
            for (out, (&upper, &lower)) in inside.iter_mut().zip(upper.iter().zip(lower)) {
                *out = [u16::from(upper) ^ flip, u16::from(lower) ^ flip];
            }
            return;
        }
        inside.fill([zero as u16; 2]);
        let copies = self.outputs / self.inputs;
        for (half, line) in lines.into_iter().enumerate() {
            match line {
                Some(line) if self.codes.storage.size() == 1 => spread::<u8>(line, flip, copies, half, inside),
                Some(line) => spread::<u16>(cast_slice(line), flip, copies, half, inside),
                None => {}
            }
        }
    }
}

/// Writes each code to one half of `copies` pairs.
fn spread<T: Copy + Into<u16>>(codes: &[T], flip: u16, copies: usize, half: usize, out: &mut [[u16; 2]]) {
    if copies == 1 {
        return out.iter_mut().zip(codes).for_each(|(pair, &code)| pair[half] = code.into() ^ flip);
    }
    for (pairs, &code) in out.chunks_exact_mut(copies).zip(codes) {
        pairs.iter_mut().for_each(|pair| pair[half] = code.into() ^ flip);
    }
}

/// # Safety
/// Nothing else may use these lines of `sink` meanwhile.
#[inline(always)]
unsafe fn work<S: Integers>(
    s: S,
    conv: &Depthwise,
    window: &Window,
    x: &[u8],
    lines: Range<usize>,
    sink: &Sink<'_>,
    scratch: &mut Scratch,
) {
    let ([height, width], channels) = (window.output, conv.outputs);
    let (line_len, step) = (window.reach(1) * channels, window.stride[1] * channels);
    // A ring holds the pairs of lines under one window. Tiles and vectors may run past the end of each.
    let slots = ((window.kernel[0] - 1) * window.dilation[0]).div_ceil(2) + 1;
    let ring_len = slots * line_len + TILE * step + LANES;
    let most = (BLOCK_SUMS / channels).max(1).next_multiple_of(TILE);
    let (sums_len, taps) = (most * channels + LANES, window.taps());
    let mut carver = scratch.carve(
        Scratch::bytes_for::<[u16; 2]>(ring_len)
            + Scratch::bytes_for::<i32>(sums_len)
            + Scratch::bytes_for::<usize>(taps),
    );
    let (ring, sums, offsets) =
        (carver.take::<[u16; 2]>(ring_len), carver.take::<i32>(sums_len), carver.take::<usize>(taps));

    let (image_len, mut next_pair) = (x.len() / window.batch, 0);
    for line in lines {
        let (image, top) = (&x[line / height * image_len..][..image_len], line % height * window.stride[0]);
        let (phase, first_pair) = (&conv.phases[top % 2], top / 2);
        let end_pair = first_pair + phase.taps.last().map_or(0, |tap| tap[0]) + 1;
        for pair in if top == 0 { 0 } else { first_pair.max(next_pair) }..end_pair {
            conv.interleave(window, image, pair, &mut ring[pair % slots * line_len..][..line_len]);
        }
        next_pair = end_pair;
        let offsets = &mut offsets[..phase.taps.len()];
        for (offset, [pair, pixel]) in offsets.iter_mut().zip(&phase.taps) {
            *offset = (first_pair + pair) % slots * line_len + pixel * channels;
        }
        let furthest = offsets.iter().max().copied().unwrap_or(0);

        for left in (0..width).step_by(most) {
            let pixels = most.min(width - left);
            // Backwards, so that a last vector that is not full spills only where later ones write.
            for (vector, (&start, weights)) in
                conv.starts.iter().zip(phase.weights.chunks_exact(offsets.len())).enumerate().rev()
            {
                for pixel in (0..pixels).step_by(TILE) {
                    let pairs = &ring[(left + pixel) * step + vector * LANES..][..furthest + (TILE - 1) * step + LANES];
                    let mut tile = [cast::<_, S::Sums>(start); TILE];
                    for (&offset, &weights) in offsets.iter().zip(weights) {
                        for (index, sums) in tile.iter_mut().enumerate() {
                            // SAFETY: `pairs` has a vector at the furthest offset of the last pixel.
                            let words = unsafe {
                                pairs.as_ptr().add(offset + index * step).cast::<S::Words>().read_unaligned()
                            };
                            *sums = s.add_pairs(*sums, words, cast(weights));
                        }
                    }
                    for (index, tile) in tile.into_iter().enumerate() {
                        let out = sums[(pixel + index) * channels + vector * LANES..].first_chunk_mut::<LANES>();
                        *out.expect("slack") = cast(tile);
                    }
                }
            }
            let rows = line * width + left..line * width + left + pixels;
            // SAFETY: the caller owns this line.
            unsafe { sink.write(Block { rows, columns: 0..channels, stride: channels }, sums) };
        }
    }
}
