//! Depthwise convolution, for any window and channel multiplier.
//!
//! Each two lines of the padded input are interleaved once into pairs of words, so that one multiply does two taps.
//! Channels go a strip at a time, so that the lines under a window stay in the first-level cache.
#![allow(unsafe_code)]

mod pointwise;
#[cfg(target_arch = "x86_64")]
mod sliding;

use std::ops::Range;

use bytemuck::{cast, cast_slice};

use pointwise::{Pointwise, work as work_pointwise};

use super::lanes::Integers;
use super::split::part;
use super::store::{Block, Sink};
use super::{Codes, Filter};
use crate::pool::{Pool, Scratch};
use crate::simd::dispatch;
use crate::{Isa, Window};

const LANES: usize = 8;
/// The pixels that share a load of the weights.
const TILE: usize = 7;
/// The channels of a strip.
const STRIP: usize = 32;
/// About how many pixels of a strip are stored at a time.
const BLOCK_PIXELS: usize = 8 * TILE;

/// One pixel of a strip, in two lines.
type Pairs = [[u16; 2]; STRIP];

pub(super) struct Depthwise {
    isa: Isa,
    codes: Codes,
    inputs: usize,
    outputs: usize,
    /// For windows that start on an even and on an odd line.
    phases: [Phase; 2],
    starts: Vec<[i32; LANES]>,
    pointwise: Option<Pointwise>,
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
            pointwise: Pointwise::new(filter, codes, window),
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
        let shape = if self.pointwise.is_some() { " 1x1" } else { "" };
        format!("depthwise{shape}, {}", if self.isa.has_avx2() { "avx2" } else { "portable" })
    }

    pub fn run(&self, window: &Window, x: &[u8], sink: Sink<'_>, pool: &mut Pool) {
        let lines = window.batch * window.output[0];
        let nanos = window.output_pixels() * self.starts.len() * (window.taps() + 9) / 10;
        let tasks = pool.tasks_for(nanos).min(lines);
        pool.run(tasks, &|task, scratch| {
            let lines = part(lines, 1, tasks, task);
            if let Some(pointwise) = self.pointwise.as_ref().filter(|_| Pointwise::takes(window)) {
                let pixels = lines.start * window.output[1]..lines.end * window.output[1];
                // SAFETY: no two tasks share a line.
                return unsafe { dispatch!(self.isa, work_pointwise(pointwise, x, pixels, &sink, scratch)) };
            }
            #[cfg(target_arch = "x86_64")]
            if let Some(sliding) = self.sliding.as_ref().filter(|sliding| sliding.takes(window)) {
                // SAFETY: no two tasks share a line.
                return unsafe { sliding.work(window, x, lines, &sink, scratch) };
            }
            // SAFETY: no two tasks share a line.
            unsafe { dispatch!(self.isa, work(self, window, x, lines, &sink, scratch)) }
        });
    }

    /// Interleaves `channels` of two lines of an image, counted with the padding, into `out`, which has the padding too.
    #[inline(always)]
    fn interleave<S: Integers>(
        &self,
        s: S,
        window: &Window,
        image: &[u8],
        pair: usize,
        channels: Range<usize>,
        out: &mut [Pairs],
    ) {
        let (flip, zero) = Self::read(self.codes);
        let padding = [[zero as u16; 2]; STRIP];
        let line_len = window.input[1] * self.inputs * self.codes.storage.size();
        let lines = [2 * pair, 2 * pair + 1].map(|line| {
            let line = line.checked_sub(window.pad[0]).filter(|&line| line < window.input[0])?;
            Some(&image[line * line_len..])
        });
        let (before, rest) = out.split_at_mut(window.pad[1].min(out.len()));
        let (inside, after) = rest.split_at_mut(window.input[1].min(rest.len()));
        before.fill(padding);
        after.fill(padding);

        if self.codes.storage.size() == 1 && self.inputs == self.outputs {
            let (flips, zeros) = (cast([flip; 16]), [(zero as u16 ^ flip) as u8; STRIP]);
            let mut last = [zeros; 2];
            for (pixel, out) in inside.iter_mut().enumerate() {
                let mut codes = [&zeros; 2];
                for ((codes, line), last) in codes.iter_mut().zip(lines).zip(&mut last) {
                    let Some(line) = line else { continue };
                    let line = &line[pixel * self.inputs + channels.start..];
                    // A narrow strip reads on into the next pixel, except at the end of the image.
                    *codes = line.first_chunk().unwrap_or_else(|| {
                        last[..line.len()].copy_from_slice(line);
                        last
                    });
                }
                *out = cast(s.pair_bytes(*codes[0], *codes[1], flips));
            }
            return;
        }
        inside.fill(padding);
        let copies = self.outputs / self.inputs;
        let sources: [usize; STRIP] =
            std::array::from_fn(|index| (channels.start + index).min(channels.end - 1) / copies);
        for (half, line) in lines.into_iter().enumerate() {
            match line {
                Some(line) if self.codes.storage.size() == 1 => {
                    spread::<u8>(line, self.inputs, &sources[..channels.len()], flip, half, inside)
                }
                Some(line) => {
                    spread::<u16>(cast_slice(line), self.inputs, &sources[..channels.len()], flip, half, inside)
                }
                None => {}
            }
        }
    }
}

/// Writes the codes at `sources`, in each pixel of `channels`, to one half of the pairs.
#[inline(always)]
fn spread<T: Copy + Into<u16>>(
    line: &[T],
    channels: usize,
    sources: &[usize],
    flip: u16,
    half: usize,
    out: &mut [Pairs],
) {
    let (first, is_a_run) = (sources[0], sources[sources.len() - 1] - sources[0] == sources.len() - 1);
    for (pairs, codes) in out.iter_mut().zip(line.chunks_exact(channels)) {
        if is_a_run {
            // Writing whole pairs lets the loop vectorize.
            for (pair, &code) in pairs.iter_mut().zip(&codes[first..][..sources.len()]) {
                *pair = if half == 0 { [code.into() ^ flip, pair[1]] } else { [pair[0], code.into() ^ flip] };
            }
        } else {
            pairs.iter_mut().zip(sources).for_each(|(pair, &source)| pair[half] = codes[source].into() ^ flip);
        }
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
    let ([height, width], line_len, step) = (window.output, window.reach(1), window.stride[1]);
    // A ring holds the pairs of lines under one window. Tiles may run past the end of each.
    let slots = ((window.kernel[0] - 1) * window.dilation[0]).div_ceil(2) + 1;
    let (ring_len, sums_len) = (slots * line_len + TILE * step, (BLOCK_PIXELS + TILE) * STRIP);
    let mut carver = scratch.carve(
        Scratch::bytes_for::<Pairs>(ring_len)
            + Scratch::bytes_for::<i32>(sums_len)
            + Scratch::bytes_for::<usize>(window.taps()),
    );
    let (ring, sums) = (carver.take::<Pairs>(ring_len), carver.take::<i32>(sums_len));
    let (offsets, image_len) = (carver.take::<usize>(window.taps()), x.len() / window.batch);

    for channels in (0..conv.outputs).step_by(STRIP).map(|first| first..conv.outputs.min(first + STRIP)) {
        // The pixels whose sums wait to be stored.
        let (mut rows, mut next_pair) = (lines.start * width..lines.start * width, 0);
        let (mut image, mut down) = (lines.start / height, lines.start % height);
        for _ in lines.clone() {
            let top = down * window.stride[0];
            let (phase, first_pair) = (&conv.phases[top % 2], top / 2);
            let end_pair = first_pair + phase.taps.last().map_or(0, |tap| tap[0]) + 1;
            for pair in if top == 0 { 0 } else { first_pair.max(next_pair) }..end_pair {
                let out = &mut ring[pair % slots * line_len..][..line_len];
                conv.interleave(s, window, &x[image * image_len..][..image_len], pair, channels.clone(), out);
            }
            next_pair = end_pair;
            let (offsets, first_slot, mut furthest) = (&mut offsets[..phase.taps.len()], first_pair % slots, 0);
            for (offset, [pair, pixel]) in offsets.iter_mut().zip(&phase.taps) {
                let slot = first_slot + pair;
                *offset = if slot < slots { slot } else { slot - slots } * line_len + pixel;
                furthest = furthest.max(*offset);
            }

            let vectors = channels.start / LANES..channels.end.div_ceil(LANES);
            let weights = &phase.weights[vectors.start * offsets.len()..vectors.end * offsets.len()];
            for left in (0..width).step_by(TILE) {
                let pairs = &ring[left * step..][..furthest + (TILE - 1) * step + 1];
                let out = sums[rows.len() * STRIP..].first_chunk_mut().expect("room for a tile");
                // SAFETY: `pairs` reaches the furthest offset of the last pixel.
                unsafe {
                    match step {
                        1 => tile(s, pairs, 1, offsets, &conv.starts[vectors.clone()], weights, out),
                        _ => tile(s, pairs, step, offsets, &conv.starts[vectors.clone()], weights, out),
                    }
                }
                rows.end += TILE.min(width - left);
                if rows.len() >= BLOCK_PIXELS || rows.end == lines.end * width {
                    // SAFETY: the caller owns these lines.
                    unsafe { sink.write(Block { rows: rows.clone(), columns: channels.clone(), stride: STRIP }, sums) };
                    rows.start = rows.end;
                }
            }
            (image, down) = if down + 1 == height { (image + 1, 0) } else { (image, down + 1) };
        }
    }
}

/// The sums of neighbouring pixels that are `step` apart, for each vector in `starts`.
///
/// # Safety
/// `pairs` must have each offset for each pixel.
#[inline(always)]
unsafe fn tile<S: Integers>(
    s: S,
    pairs: &[Pairs],
    step: usize,
    offsets: &[usize],
    starts: &[[i32; LANES]],
    weights: &[[[i16; 2]; LANES]],
    out: &mut [i32; TILE * STRIP],
) {
    for (vector, &start) in starts.iter().enumerate().take(STRIP / LANES) {
        let mut tile = [cast::<_, S::Sums>(start); TILE];
        for (&offset, &weights) in offsets.iter().zip(&weights[vector * offsets.len()..]) {
            for (pixel, sums) in tile.iter_mut().enumerate() {
                // SAFETY: the caller vouches for the pixel, and a strip has this vector.
                let words = unsafe {
                    pairs.as_ptr().add(offset + pixel * step).cast::<S::Words>().add(vector).read_unaligned()
                };
                *sums = s.add_pairs(*sums, words, cast(weights));
            }
        }
        for (out, sums) in out.as_chunks_mut::<STRIP>().0.iter_mut().zip(tile) {
            out.as_chunks_mut::<LANES>().0[vector] = cast(sums);
        }
    }
}
