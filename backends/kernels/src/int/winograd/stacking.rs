//! A larger window, or one with a stride, as a 3×3 window of stride 1 over more channels.
//!
//! Each pixel of a stacked image holds a few neighbouring pixels of the real one. For 7×7 with a stride of 2, those are
//! the 3×3 at every other place.

use std::ops::Range;

use crate::int::dot::Form;
use crate::int::gather::Gather;
use crate::int::{Codes, Filter};
use crate::{Isa, Window};

pub(super) struct Stacking {
    gather: Gather,
}

/// Along one axis: how many pixels are stacked, and how far apart they are.
fn stack(window: &Window, axis: usize) -> [usize; 2] {
    match (window.kernel[axis], window.stride[axis]) {
        (side, 1) => [side.div_ceil(3), 3],
        (side, stride) => [side.saturating_sub(2 * stride).max(stride), 1],
    }
}

/// Along one axis: which of the three taps, and which of its stacked pixels, the real `tap` becomes.
fn place(window: &Window, axis: usize, tap: usize) -> [usize; 2] {
    match window.stride[axis] {
        1 => [tap % 3, tap / 3],
        stride => [(tap / stride).min(2), tap - (tap / stride).min(2) * stride],
    }
}

impl Stacking {
    /// How many real pixels one stacked pixel holds.
    pub fn pixels(window: &Window) -> usize {
        stack(window, 0)[0] * stack(window, 1)[0]
    }

    pub fn new(isa: Isa, filter: &Filter<'_>, codes: Codes, window: &Window) -> Self {
        Self { gather: Gather::new(isa, codes, Form::UnsignedBytes, filter, Self::pixels(window) * filter.inputs) }
    }

    /// The weights of the 3×3 window.
    pub fn weights(filter: &Filter<'_>, window: &Window) -> Vec<i16> {
        let (pixels, across) = (Self::pixels(window), stack(window, 1)[0]);
        let mut stacked = vec![0; filter.outputs * 9 * pixels * filter.inputs];
        for (index, weights) in filter.weights.chunks_exact(filter.inputs).enumerate() {
            let (output, tap) = (index / window.taps(), index % window.taps());
            let ([y, down], [x, right]) =
                (place(window, 0, tap / window.kernel[1]), place(window, 1, tap % window.kernel[1]));
            let pixel = ((output * 3 + y) * 3 + x) * pixels + down * across + right;
            stacked[pixel * filter.inputs..][..filter.inputs].copy_from_slice(weights);
        }
        stacked
    }

    /// The window whose results are the stacked image, which has every pixel that the tiles of `window` read.
    pub fn window(window: &Window) -> Window {
        let [[height, down], [width, across]] = [0, 1].map(|axis| stack(window, axis));
        let output = window.output.map(|side| side.next_multiple_of(4) + 2);
        Window { output, kernel: [height, width], dilation: [down, across], ..*window }
    }

    /// The bytes between pixels of the stacked image.
    pub fn pixel_bytes(&self, stacking: &Window) -> usize {
        self.gather.stride(stacking)
    }

    pub fn buffer_len(&self, stacking: &Window, lines: usize) -> usize {
        self.gather.buffer_len(stacking, lines * stacking.output[1])
    }

    /// Writes `lines` of the stacked images, as unsigned bytes.
    pub fn fill(&self, stacking: &Window, x: &[u8], lines: Range<usize>, buffer: &mut [u8]) {
        self.gather.rows(stacking, x, lines.start * stacking.output[1]..lines.end * stacking.output[1], 0, buffer);
    }
}
