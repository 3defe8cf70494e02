//! Windows of 3×3 and 5×5, which slide along a line with one vector of channels and keep all their sums in registers.

use std::ops::Range;

use bytemuck::Pod;

use crate::simd::opaque;
use crate::{Isa, Window};

/// The side of the largest window that slides.
pub(crate) const MAX_SIDE: usize = 5;

/// Whether the window is one that slides, for any size and padding of its input.
pub(crate) fn suits(isa: Isa, window: &Window) -> bool {
    let is_square = window.kernel == [3, 3] || (window.kernel == [MAX_SIDE; 2] && isa != Isa::PORTABLE);
    is_square && window.dilation[1] == 1 && window.stride[1] <= 2
}

/// Whether such a window reads all padding on the left before its first result.
pub(crate) fn takes(window: &Window) -> bool {
    window.pad[1] + window.stride[1] <= window.kernel[1]
}

/// The arithmetic of a window of `SIDE` × `SIDE`, for one vector of channels.
pub(crate) trait Slider<const SIDE: usize> {
    type Element;
    /// A pixel as it is read.
    type Pixel: Copy;
    /// One pixel of each line, ready to be multiplied.
    type Column: Copy;
    type Sum: Copy;

    /// Needs a vector of channels at `from`.
    unsafe fn read(&self, from: *const Self::Element) -> Self::Pixel;
    fn padding(&self) -> Self::Pixel;
    /// Is called for each column in turn.
    fn column(&mut self, pixels: [Self::Pixel; SIDE]) -> Self::Column;
    /// What a window's sum starts from.
    fn start(&self) -> Self::Sum;
    /// `sum` plus the products of a column with the taps at `x`.
    fn add(&self, sum: Self::Sum, column: Self::Column, x: usize) -> Self::Sum;
    /// Writes a result after the one before, where there must be room.
    unsafe fn write(&mut self, sum: Self::Sum);
}

/// Some neighbouring results of one line.
pub(crate) struct Stretch<'a, T> {
    /// The lines of the window, and then spare ones.
    sources: [&'a [T]; MAX_SIDE],
    channels: usize,
    width: usize,
    stride: usize,
    /// The input pixel at which the first window starts. It wraps if that is in the padding.
    first: usize,
    /// Counted through all lines of all images.
    pub pixels: Range<usize>,
}

/// Cuts the output pixels `pixels` into stretches of at most about `most`. `spare` is room for a line of `padding`.
pub(crate) fn for_each_stretch<T: Pod>(
    window: &Window,
    x: &[T],
    (padding, spare): (T, &mut [T]),
    mut pixels: Range<usize>,
    most: usize,
    work: &mut dyn FnMut(&Stretch<'_, T>),
) {
    assert!(takes(window));
    let ([height, width], [lines, across], line_len) = (window.input, window.output, spare.len());
    let (most, channels) = (across.div_ceil(across.div_ceil(most)), line_len / width);
    let (line, mut left) = (pixels.start / across, pixels.start % across);
    let (mut image, mut top) = (line / lines, line % lines);
    let mut has_padding = false;
    while !pixels.is_empty() {
        let inside = window.inside(0, top);
        if inside.len() < window.kernel[0] && !std::mem::replace(&mut has_padding, true) {
            spare.fill(padding);
        }
        let sources = std::array::from_fn(|tap| match inside.contains(&tap) {
            true => &x[(image * height + window.source(0, top, tap)) * line_len..][..line_len],
            false => &*spare,
        });
        while left < across && !pixels.is_empty() {
            let (len, stride) = (most.min(across - left).min(pixels.len()), window.stride[1]);
            let first = (left * stride).wrapping_sub(window.pad[1]);
            work(&Stretch { sources, channels, width, stride, first, pixels: pixels.start..pixels.start + len });
            (left, pixels.start) = (left + len, pixels.start + len);
        }
        (image, top, left) = if top + 1 == lines { (image + 1, 0, 0) } else { (image, top + 1, 0) };
    }
}

impl<T> Stretch<'_, T> {
    pub fn channels(&self) -> usize {
        self.channels
    }

    /// Gives `slider` the pixels of its channels, from `channel` on.
    ///
    /// # Safety
    /// A pixel must have those channels, `SIDE` must be the window's, and the slider needs room for each result.
    #[inline(always)]
    pub unsafe fn slide<const SIDE: usize>(&self, slider: &mut impl Slider<SIDE, Element = T>, channel: usize) {
        // SAFETY: the caller's promises.
        unsafe {
            if self.stride == 1 {
                self.slide_by::<SIDE, 1, _>(slider, channel)
            } else {
                self.slide_by::<SIDE, 2, _>(slider, channel)
            }
        }
    }

    #[inline(always)]
    unsafe fn slide_by<const SIDE: usize, const STRIDE: usize, L: Slider<SIDE, Element = T>>(
        &self,
        slider: &mut L,
        channel: usize,
    ) {
        let Self { channels, width, first, .. } = *self;
        let mut lines = [std::ptr::null(); SIDE];
        for (line, source) in lines.iter_mut().zip(self.sources) {
            *line = source.as_ptr();
        }
        // The sums of the windows that have taken in one column, two, and so on.
        let mut sums = [slider.start(); SIDE];
        // Takes in the column at `$offset`, or padding, as the column `$x` of some window.
        macro_rules! take {
            ($x:expr, $offset:expr) => {{
                let mut pixels = [slider.padding(); SIDE];
                if let Some(offset) = $offset {
                    for (pixel, line) in pixels.iter_mut().zip(lines) {
                        *pixel = slider.read(line.add(offset));
                    }
                }
                let column = slider.column(pixels);
                for x in (0..SIDE).rev() {
                    if x % STRIDE == $x % STRIDE {
                        sums[x] = slider.add(if x == 0 { slider.start() } else { sums[x - 1] }, column, x);
                    }
                }
            }};
        }
        let offset_of = |pixel: usize| (pixel < width).then(|| pixel * channels + channel);
        // Each result takes in `STRIDE` new pixels. For this many results, none of those is padding.
        let first_new = first.wrapping_add(SIDE - STRIDE);
        let inner = self.pixels.len().min(width.saturating_sub(first_new) / STRIDE);
        // SAFETY: pixels are read only below `width`, and the caller vouches for the rest.
        unsafe {
            // Written out, so that products which no result needs fall away.
            macro_rules! begin {
                ($($x:literal)*) => {$(
                    if $x + STRIDE < SIDE {
                        take!($x, offset_of(first.wrapping_add($x)));
                    }
                )*};
            }
            begin!(0 1 2 3);
            let mut offset = first_new * channels + channel;
            let end = offset + inner * STRIDE * channels;
            while offset != end {
                if STRIDE == 2 {
                    take!(1, Some(offset));
                }
                take!(0, Some(offset + (STRIDE - 1) * channels));
                slider.write(sums[SIDE - 1]);
                offset = opaque(offset + STRIDE * channels);
            }
            let mut result = inner;
            while result < self.pixels.len() {
                if STRIDE == 2 {
                    take!(1, offset_of(first_new + result * STRIDE));
                }
                take!(0, offset_of(first_new + result * STRIDE + STRIDE - 1));
                slider.write(sums[SIDE - 1]);
                result = opaque(result + 1);
            }
        }
    }
}
