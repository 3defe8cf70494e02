//! A sliding window written as one strided slice for each tap, and run backwards.

use super::{ConvTranspose, Geometry, Pad, PadMode, Padding, Slice, Window};
use crate::{Builder, Error, Value};

pub(super) struct Taps {
    pub geometry: Geometry,
    /// The input with four axes, padded and cropped to just what the window covers.
    pub padded: Value,
    pub pads: Vec<[i64; 2]>,
}

/// The length along `axis` that the window ever covers, padding included.
fn reach(geometry: &Geometry, axis: usize) -> usize {
    (geometry.output[axis] - 1) * geometry.stride[axis] + (geometry.kernel[axis] - 1) * geometry.dilation[axis] + 1
}

impl Taps {
    pub fn new(b: &Builder<'_>, x: Value, window: &Window, kernel: [usize; 2], fill: f32) -> Result<Self, Error> {
        let geometry = window.geometry(&b.shape(x)?, kernel).map_err(|cause| b.error(cause))?;
        let Geometry { batch, input, channels, pad_before, .. } = geometry;
        let along = |axis: usize| {
            [pad_before[axis] as i64, reach(&geometry, axis) as i64 - (pad_before[axis] + input[axis]) as i64]
        };
        let pad = Pad { value: fill, ..Pad::new(vec![[0, 0], along(0), along(1), [0, 0]], PadMode::Constant) };
        let padded = b.node(pad.clone(), &[b.reshape(x, &[batch, input[0], input[1], channels])?])?;
        Ok(Self { geometry, padded, pads: pad.pads })
    }

    /// For each tap, the slice of [`Self::padded`] that lies under it.
    pub fn slices(&self) -> impl Iterator<Item = Slice> {
        let Geometry { kernel, stride, dilation, output, .. } = self.geometry;
        (0..kernel[0] * kernel[1]).map(move |tap| {
            let starts = [tap / kernel[1] * dilation[0], tap % kernel[1] * dilation[1]];
            let ends = [0, 1].map(|axis| starts[axis] + (output[axis] - 1) * stride[axis] + 1);
            let [starts, ends, steps] = [starts, ends, stride].map(|pair| pair.map(|n| n as i64).to_vec());
            Slice { axes: vec![1, 2], starts, ends, steps }
        })
    }
}

/// The transposed convolution that takes a window's results back to the size of its input.
pub(super) fn transpose_of(geometry: &Geometry, groups: usize) -> ConvTranspose {
    let ([top, left], end) = (geometry.pad_before, |axis: usize| geometry.pad_before[axis] + geometry.input[axis]);
    let [bottom, right] = [0, 1].map(|axis| reach(geometry, axis).saturating_sub(end(axis)));
    let window = Window {
        dilation: geometry.dilation,
        ..Window::new(geometry.stride, Padding::Explicit([top, left, bottom, right]))
    };
    ConvTranspose::new(window, [0, 1].map(|axis| end(axis).saturating_sub(reach(geometry, axis))), groups)
}

/// Convolution weights with the input and output channels of each group swapped.
pub(super) fn swap_channels(b: &Builder<'_>, weights: Value, groups: usize) -> Result<Value, Error> {
    let mut shape = b.shape(weights)?;
    let last = shape.len() - 1;
    let (outputs, inputs) = (shape[0] / groups, shape[last]);
    let grouped = b.reshape(weights, &[groups, outputs, shape[1..last].iter().product(), inputs])?;
    (shape[0], shape[last]) = (groups * inputs, outputs);
    b.reshape(b.swap_axes(grouped, 1, 3)?, &shape)
}
