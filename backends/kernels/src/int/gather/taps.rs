//! Where each tap of some windows is. Groups of a few channels share the list, since finding a tap takes longer than
//! copying it.

use std::ops::Range;

use super::SLACK;
use crate::Window;
use crate::pool::{Carver, Scratch};

/// Places count elements in the input's `head`, and go on in `rest`. A pixel and [`SLACK`] more can be read at each.
pub(in crate::int) struct Taps<'a> {
    pub(super) head: &'a [u8],
    /// How many elements of the head may be the first of a pixel.
    pub(super) head_len: usize,
    /// The last pixels of the input, then a pixel of padding.
    pub(super) rest: &'a [u8],
    channels: usize,
    padding: usize,
    places: &'a mut [usize],
    used: usize,
}

impl<'a> Taps<'a> {
    fn rest_len(channels: usize) -> usize {
        2 * (channels + SLACK)
    }

    /// The scratch for `rows` windows on pixels of `channels` codes of up to two bytes.
    pub fn bytes_for(window: &Window, channels: usize, rows: usize) -> usize {
        Scratch::bytes_for::<u16>(Self::rest_len(channels)) + Scratch::bytes_for::<usize>(rows * window.taps())
    }

    /// `zero` has the bytes of the padding's code.
    pub fn new(window: &Window, x: &'a [u8], channels: usize, zero: &[u8], rows: usize, room: &mut Carver<'a>) -> Self {
        let len = x.len() / zero.len();
        let head_len = len.saturating_sub(SLACK.next_multiple_of(channels));
        let rest = room.take::<u8>(Self::rest_len(channels) * zero.len());
        let (last_pixels, padding) = rest.split_at_mut((len - head_len) * zero.len());
        last_pixels.copy_from_slice(&x[head_len * zero.len()..]);
        padding.iter_mut().zip(zero.iter().cycle()).for_each(|(byte, &zero)| *byte = zero);
        Self { head: x, head_len, rest, channels, padding: len, places: room.take(rows * window.taps()), used: 0 }
    }

    /// Lists the taps of the output pixels `pixels`.
    pub fn find(&mut self, window: &Window, pixels: Range<usize>) {
        let [height, width] = window.output;
        self.used = pixels.len() * window.taps();
        let (mut line, mut left) = (pixels.start / width, pixels.start % width);
        let (mut image, mut top) = (line / height, line % height);
        for places in self.places[..self.used].chunks_exact_mut(window.taps()) {
            places.fill(self.padding);
            for y in window.inside(0, top) {
                let first = (image * window.input[0] + window.source(0, top, y)) * window.input[1];
                for x in window.inside(1, left) {
                    places[y * window.kernel[1] + x] = (first + window.source(1, left, x)) * self.channels;
                }
            }
            left += 1;
            if left == width {
                line += 1;
                (image, top, left) = (line / height, line % height, 0);
            }
        }
        assert!(self.places[..self.used].iter().all(|&place| place <= self.padding));
    }

    /// The first element of each tap's pixel, window after window.
    pub(super) fn places(&self) -> &[usize] {
        &self.places[..self.used]
    }
}
