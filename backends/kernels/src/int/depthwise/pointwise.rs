//! A 1×1 depthwise convolution, which is what a batch norm becomes when there is no layer to fold it into.

use std::ops::Range;

use crate::Window;
use crate::int::store::{Block, Sink};
use crate::int::{Codes, Filter};
use crate::pool::Scratch;

/// About how many sums are stored at a time.
const BLOCK_SUMS: usize = 2048;

pub(super) struct Pointwise {
    flip: u8,
    weights: Vec<i32>,
    starts: Vec<i32>,
}

impl Pointwise {
    pub fn new(filter: &Filter<'_>, codes: Codes, window: &Window) -> Option<Self> {
        let (flip, zero) = codes.read_as(false);
        let shape = window.taps() == 1 && window.stride == [1, 1] && filter.inputs == filter.outputs;
        (shape && codes.storage.size() == 1 && filter.outputs >= 16).then(|| Self {
            flip: flip as u8,
            weights: filter.weights.iter().map(|&weight| weight.into()).collect(),
            starts: (0..filter.outputs).map(|output| filter.start(output, zero) as i32).collect(),
        })
    }

    /// Whether there is no padding.
    pub fn takes(window: &Window) -> bool {
        window.pad == [0, 0] && window.input == window.output
    }
}

/// # Safety
/// Nothing else may use these pixels of `sink` meanwhile.
#[inline(always)]
pub(super) unsafe fn work<S>(
    _: S,
    conv: &Pointwise,
    x: &[u8],
    pixels: Range<usize>,
    sink: &Sink<'_>,
    scratch: &mut Scratch,
) {
    let channels = conv.weights.len();
    let most = (BLOCK_SUMS / channels).max(1);
    let sums = scratch.slice::<i32>(most * channels);
    for rows in pixels.clone().step_by(most).map(|first| first..pixels.end.min(first + most)) {
        let codes = x[rows.start * channels..rows.end * channels].chunks_exact(channels);
        for (sums, codes) in sums.chunks_exact_mut(channels).zip(codes) {
            for ((sum, &code), (&weight, &start)) in
                sums.iter_mut().zip(codes).zip(conv.weights.iter().zip(&conv.starts))
            {
                *sum = start.wrapping_add(i32::from(code ^ conv.flip).wrapping_mul(weight));
            }
        }
        // SAFETY: the caller owns these pixels.
        unsafe { sink.write(Block { rows, columns: 0..channels, stride: channels }, sums) };
    }
}
