//! Where a sliding window lies in a channels-last image.

use std::ops::Range;

/// A window that slides over a batch of images. Each pair is `[height, width]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    /// The number of images.
    pub batch: usize,
    /// The size of an image.
    pub input: [usize; 2],
    /// The number of places that the window takes.
    pub output: [usize; 2],
    /// The number of taps.
    pub kernel: [usize; 2],
    /// The distance between places.
    pub stride: [usize; 2],
    /// The distance between taps.
    pub dilation: [usize; 2],
    /// How far before the image the first place starts.
    pub pad: [usize; 2],
}

impl Window {
    /// The pixels of all input images.
    pub fn input_pixels(&self) -> usize {
        self.batch * self.input[0] * self.input[1]
    }

    /// The pixels of all output images.
    pub fn output_pixels(&self) -> usize {
        self.batch * self.output[0] * self.output[1]
    }

    /// The number of taps in all.
    pub fn taps(&self) -> usize {
        self.kernel[0] * self.kernel[1]
    }

    /// The length along `axis` that the window ever covers, padding included.
    pub(crate) fn reach(&self, axis: usize) -> usize {
        self.output[axis].saturating_sub(1) * self.stride[axis] + (self.kernel[axis] - 1) * self.dilation[axis] + 1
    }

    /// The taps along `axis` that fall inside the image at place `at`.
    #[inline(always)]
    pub(crate) fn inside(&self, axis: usize, at: usize) -> Range<usize> {
        let (start, pad, dilation) = (at * self.stride[axis], self.pad[axis], self.dilation[axis]);
        let taps_before = |edge: usize| match dilation {
            1 => edge.saturating_sub(start).min(self.kernel[axis]),
            _ => edge.saturating_sub(start).div_ceil(dilation).min(self.kernel[axis]),
        };
        taps_before(pad)..taps_before(pad + self.input[axis])
    }

    /// The input position along `axis` of a tap that is [`Self::inside`].
    #[inline(always)]
    pub(crate) fn source(&self, axis: usize, at: usize, tap: usize) -> usize {
        at * self.stride[axis] + tap * self.dilation[axis] - self.pad[axis]
    }
}
