//! The loops of a depthwise convolution, for floats and for codes.
//!
//! Lanes run along the channels. The lines under a window are widened to lanes once, with their padding, into a ring
//! that stays in the first-level cache. After that a tap costs one load and one [`LaneDot`] for any window. The commonest
//! windows have a faster way, which is [`sliding`].
#![allow(unsafe_code)]

mod multiply;
pub(crate) mod sliding;
mod stage;

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice_mut};

use crate::pool::{Pool, Scratch};
use crate::simd::MAX_LANES;
use crate::{Isa, Storage, Window};

/// The pixels that share a load of the weights: enough sums to hide the latency of each.
const TILE: usize = 8;
/// The most channels that go through the ring together: a cache line of bytes.
const STRIP: usize = 64;
/// The lanes of a ring that leaves room in a small first-level cache for the sums and the weights.
const RING_LANES: usize = 4608;
/// About how many sums are stored at a time.
const BLOCK_SUMS: usize = 1536;

/// One value for each of some neighbouring channels.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Line(pub [i32; MAX_LANES]);

/// What a lane holds of a line of the window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lane {
    /// One tap.
    Float,
    /// Two neighbouring taps.
    Words,
    /// Four neighbouring taps.
    Bytes,
}

impl Lane {
    pub fn taps(self) -> usize {
        match self {
            Self::Float => 1,
            Self::Words => 2,
            Self::Bytes => 4,
        }
    }

    /// The multiplies for each result.
    pub fn steps(self, window: &Window) -> usize {
        window.kernel[0] * window.kernel[1].div_ceil(self.taps())
    }
}

/// The input, and how it is read.
pub(crate) struct Images<'a> {
    pub bytes: &'a [u8],
    pub storage: Storage,
    pub channels: usize,
    /// The code of the padding.
    pub zero: i32,
    /// The bits to flip in each code of a lane of words or bytes.
    pub flip: u16,
}

/// A depthwise convolution with its operands.
pub(crate) struct Depthwise<'a> {
    pub isa: Isa,
    pub window: &'a Window,
    pub images: Images<'a>,
    pub outputs: usize,
    pub lane: Lane,
    /// For each [`MAX_LANES`] channels, a line for each step.
    pub weights: &'a [i32],
    /// The bits that each channel's sum starts from, or nothing for zeros.
    pub start: &'a [i32],
    /// What is added to the bits of each channel's sum, as integers, padded to whole lines. It may be empty.
    pub ends: &'a [i32],
}

/// Takes the sums of some output pixels and channels, with the distance between their rows.
pub(crate) type Store<'a> = dyn FnMut(Range<usize>, Range<usize>, &mut [i32], usize) + 'a;

/// How many pixels each task should take, for a job of `nanos` nanoseconds: whole lines if there are enough.
pub(crate) fn task_pixels(window: &Window, pool: &Pool, nanos: usize) -> usize {
    let (tasks, lines) = (pool.tasks_for(nanos), window.batch * window.output[0]);
    if lines >= tasks {
        lines.div_ceil(tasks) * window.output[1]
    } else {
        window.output_pixels().div_ceil(tasks).next_multiple_of(TILE)
    }
}

/// Where things lie in a task's scratch.
struct Room<'a> {
    /// `[slot][vector][pixel][lane]`. The last slot is a line of padding.
    ring: &'a mut [i32],
    slot_len: usize,
    /// The pixels of a line in the ring.
    reach: usize,
    /// Which line of the input each slot holds.
    held: &'a mut [usize],
    /// Where in the ring each step's first pixel is.
    offsets: &'a mut [usize],
    sums: &'a mut [i32],
}

impl Depthwise<'_> {
    /// The input pixels, padding included, that whole tiles over `pixels` results read.
    fn reach(&self, pixels: usize) -> usize {
        let Window { kernel, stride, dilation, .. } = self.window;
        let taps = kernel[1].next_multiple_of(self.lane.taps());
        (pixels.next_multiple_of(TILE / 2) - 1) * stride[1] + (taps - 1) * dilation[1] + 1
    }

    /// The channels and the output pixels of a line that go through the ring together.
    fn block_size(&self, slots: usize) -> [usize; 2] {
        let width = self.window.output[1];
        let widest = self.outputs.next_multiple_of(self.isa.lanes()).min(STRIP);
        let fitting = |strip: usize| {
            let spare = (RING_LANES / (slots * strip)).saturating_sub(self.reach(TILE));
            TILE + spare / self.window.stride[1] / TILE * TILE
        };
        let enough = width.min(2 * TILE / self.window.stride[1]);
        let strip = if widest > STRIP / 2 && fitting(widest) < enough { STRIP / 2 } else { widest };
        let parts = width.div_ceil(fitting(strip).max(enough));
        [strip, width.div_ceil(parts).next_multiple_of(TILE / 2)]
    }

    /// Computes the output pixels `pixels`, which count through all lines of all images.
    pub fn run(&self, mut pixels: Range<usize>, scratch: &mut Scratch, store: &mut Store<'_>) {
        let (window, width) = (self.window, self.window.output[1]);
        let slots = (window.kernel[0] - 1) * window.dilation[0] + 1;
        let [strip, segment] = self.block_size(slots);
        let reach = self.reach(segment);
        let (ring_len, sums_len) = ((slots + 1) * strip * reach, BLOCK_SUMS + (segment + 1) * strip);
        let steps = self.lane.steps(window);
        let mut carver = scratch.carve(
            Scratch::bytes_for::<i32>(ring_len)
                + Scratch::bytes_for::<i32>(sums_len)
                + Scratch::bytes_for::<usize>(slots)
                + Scratch::bytes_for::<usize>(steps),
        );
        let (ring, sums) = (carver.take(ring_len), carver.take(sums_len));
        let (held, offsets) = (carver.take(slots), carver.take(steps));
        let mut room = Room { ring, slot_len: strip * reach, reach, held, offsets, sums };
        room.ring[slots * room.slot_len..].fill(self.padding_lane());

        while !pixels.is_empty() {
            // Whole lines of one image, or a part of one line.
            let (line, left) = (pixels.start / width, pixels.start % width);
            let whole_lines = (pixels.len() / width).min(window.output[0] - line % window.output[0]);
            let (lines, across) = match left == 0 && whole_lines > 0 {
                true => (line..line + whole_lines, 0..width),
                false => (line..line + 1, left..width.min(left + pixels.len())),
            };
            for first in across.clone().step_by(segment) {
                for channel in (0..self.outputs).step_by(strip) {
                    let (across, channels) =
                        (first..across.end.min(first + segment), channel..self.outputs.min(channel + strip));
                    self.go_down(lines.clone(), across, channels, &mut room, store);
                }
            }
            pixels.start += lines.len() * across.len();
        }
    }

    /// Computes the same pixels and channels of some output lines of one image.
    fn go_down(
        &self,
        lines: Range<usize>,
        across: Range<usize>,
        channels: Range<usize>,
        room: &mut Room<'_>,
        store: &mut Store<'_>,
    ) {
        let Window { input, output, kernel, stride, dilation, pad, .. } = *self.window;
        let (lanes, slots) = (self.isa.lanes(), room.held.len());
        let (image, first_top) = (lines.start / output[0], lines.start % output[0] * stride[0]);
        let sums_stride = channels.len().next_multiple_of(lanes);
        let (steps_of_a_line, step) = (kernel[1].div_ceil(self.lane.taps()), self.lane.taps() * dilation[1] * lanes);
        let left = across.start * stride[1];
        let source = stage::Source::new(self, left..left + self.reach(across.len()), channels.clone());
        room.held.fill(usize::MAX);

        let (mut top, mut first_slot, slot_step) = (first_top, 0, stride[0] % slots);
        let mut waiting = 0;
        for line in lines.clone() {
            for tap in 0..kernel[0] {
                let y = (top + tap * dilation[0]).wrapping_sub(pad[0]);
                let mut slot = slots;
                if y < input[0] {
                    slot = wrapped(first_slot + tap * dilation[0], slots);
                    if std::mem::replace(&mut room.held[slot], y) != y {
                        let out = &mut room.ring[slot * room.slot_len..][..room.slot_len];
                        source.stage(image * input[0] + y, out, room.reach);
                    }
                }
                for index in 0..steps_of_a_line {
                    room.offsets[tap * steps_of_a_line + index] = slot * room.slot_len + index * step;
                }
            }
            let vectors = sums_stride / lanes;
            let sums = &mut room.sums[waiting * sums_stride..][..across.len().next_multiple_of(TILE / 2) * sums_stride];
            let job = multiply::Job {
                ring: room.ring.as_ptr(),
                vector_len: room.reach * lanes,
                offsets: room.offsets,
                pixels: across.len(),
                channel: channels.start,
                vectors,
                sums: sums.as_mut_ptr(),
            };
            // SAFETY: each slot has `reach` pixels of these vectors, and `sums` has a row for each pixel of the tiles.
            unsafe { self.multiply(&job) };

            // Whole lines adjoin, so they can be stored together.
            waiting += across.len();
            if across.len() < output[1] || waiting * sums_stride >= BLOCK_SUMS || line + 1 == lines.end {
                let end = line * output[1] + across.end;
                store(end - waiting..end, channels.clone(), room.sums, sums_stride);
                waiting = 0;
            }
            (top, first_slot) = (top + stride[0], wrapped(first_slot + slot_step, slots));
        }
    }
}

/// `index % len`, for an index below `2 * len`.
fn wrapped(index: usize, len: usize) -> usize {
    if index < len { index } else { index - len }
}

/// The lanes of packed weights for `channels` channels.
pub(crate) fn packed_len(channels: usize, steps: usize) -> usize {
    channels.next_multiple_of(MAX_LANES) * steps
}

/// Fills `packed` with `lane(channel, step)`, and with zeros past the last channel.
pub(crate) fn pack<T: Pod>(channels: usize, steps: usize, packed: &mut [T], lane: impl Fn(usize, usize) -> i32) {
    let packed = &mut cast_slice_mut::<T, i32>(packed)[..packed_len(channels, steps)];
    packed.fill(0);
    for channel in 0..channels {
        for step in 0..steps {
            packed[(channel / MAX_LANES * steps + step) * MAX_LANES + channel % MAX_LANES] = lane(channel, step);
        }
    }
}
