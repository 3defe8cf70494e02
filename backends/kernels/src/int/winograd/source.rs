//! Where the pixels of each tile's patch are, so that the transform reads them in place, at the borders too.

use crate::Window;
use crate::int::Codes;
use crate::simd::MAX_LANES;

/// The most bytes by which a vector of channels reads past a pixel.
const OVERSHOOT: usize = 2 * MAX_LANES;

pub(super) struct Source<'a> {
    /// The lines of all images, from `first_line` on.
    bytes: &'a [u8],
    first_line: usize,
    /// The lines and pixels of an image, and the padding before them.
    size: [usize; 2],
    pad: [usize; 2],
    /// The bytes between pixels, and those of a pixel that are used.
    pixel: usize,
    channels: usize,
    /// A pixel of padding, and a copy of the end of `bytes`, each with room for the overshoot.
    padding: &'a [u8],
    tail: &'a [u8],
    tail_start: usize,
    pub is_signed: bool,
}

impl<'a> Source<'a> {
    /// The room that [`Self::images`] needs.
    pub fn room_len(channels: usize) -> usize {
        2 * channels + 3 * OVERSHOOT
    }

    pub fn images(window: &Window, x: &'a [u8], channels: usize, codes: Codes, room: &'a mut [u8]) -> Self {
        let (padding, tail) = room.split_at_mut(channels + OVERSHOOT);
        let tail_start = x.len().saturating_sub(channels + OVERSHOOT);
        padding.fill(codes.zero as u8);
        tail[..x.len() - tail_start].copy_from_slice(&x[tail_start..]);
        let (size, pad, is_signed) = (window.input, window.pad, codes.is_signed());
        Self { bytes: x, first_line: 0, size, pad, pixel: channels, channels, padding, tail, tail_start, is_signed }
    }

    /// The unsigned lines of stacked images from `first_line` on, which hold their own padding and overshoot.
    pub fn stacked(bytes: &'a [u8], first_line: usize, size: [usize; 2], [pixel, channels]: [usize; 2]) -> Self {
        let tail_start = bytes.len();
        Self {
            bytes,
            first_line,
            size,
            pad: [0, 0],
            pixel,
            channels,
            padding: &[],
            tail: &[],
            tail_start,
            is_signed: false,
        }
    }

    /// The pixels under the tile at `[image, top, left]`. Each has its channels, padded to a multiple of `vector`.
    #[inline(always)]
    pub fn patch(&self, [image, top, left]: [usize; 3], vector: usize) -> [[*const u8; 6]; 6] {
        let ([height, width], reach) = (self.size, self.channels.next_multiple_of(vector));
        let (top, left) = (top.wrapping_sub(self.pad[0]), left.wrapping_sub(self.pad[1]));
        let line_len = width * self.pixel;
        let line = |y: usize| (image * height + top.wrapping_add(y) - self.first_line) * line_len;
        let has_room = |line: usize| line + line_len - self.pixel + reach <= self.bytes.len();
        let first = |line: usize| self.bytes.as_ptr().wrapping_add(line.wrapping_add(left.wrapping_mul(self.pixel)));
        let offsets: [usize; 6] = std::array::from_fn(|x| x * self.pixel);
        let is_inside: [bool; 6] = std::array::from_fn(|x| left.wrapping_add(x) < width);
        let mut patch = [[self.padding.as_ptr(); 6]; 6];
        if top < height && top + 6 <= height && is_inside[0] && is_inside[5] && has_room(line(5)) {
            for (y, pixels) in patch.iter_mut().enumerate() {
                *pixels = offsets.map(|offset| first(line(0)).wrapping_add(y * line_len + offset));
            }
            return patch;
        }
        for (y, pixels) in patch.iter_mut().enumerate().filter(|(y, _)| top.wrapping_add(*y) < height) {
            if !has_room(line(y)) {
                self.fill_last_line(line(y), left, reach, pixels);
                continue;
            }
            for x in 0..6 {
                pixels[x] = if is_inside[x] { first(line(y)).wrapping_add(offsets[x]) } else { pixels[x] };
            }
        }
        patch
    }

    /// For a line whose last pixels would read past the end.
    #[cold]
    fn fill_last_line(&self, line: usize, left: usize, reach: usize, pixels: &mut [*const u8; 6]) {
        for (x, pixel) in pixels.iter_mut().enumerate().filter(|(x, _)| left.wrapping_add(*x) < self.size[1]) {
            let at = line + left.wrapping_add(x) * self.pixel;
            *pixel =
                self.bytes.get(at..at + reach).unwrap_or_else(|| &self.tail[at - self.tail_start..][..reach]).as_ptr();
        }
    }
}
