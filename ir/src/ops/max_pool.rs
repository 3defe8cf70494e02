//! `max_pool`.

use super::taps::Taps;
use super::{BinaryKind, Geometry, Pad, Window};
use crate::{Backward, Call, Error, Gradients, OpError, Operator, Role, Signature, Tensor, Tensors, Types, attributes};

/// The largest value in each window of a channels-last tensor. Padding never wins.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct MaxPool {
    /// The window's height and width.
    pub kernel: [usize; 2],
    /// How it slides.
    pub window: Window,
}

attributes!(MaxPool { kernel, stride = window.stride, dilation = window.dilation, padding = window.padding, ceil = window.ceil });

impl MaxPool {
    /// A pool over windows of `kernel` taps.
    pub fn new(kernel: [usize; 2], window: Window) -> Self {
        Self { kernel, window }
    }
}

impl Operator for MaxPool {
    fn name(&self) -> &'static str {
        "max_pool"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [x] = signature.exactly()?;
        x.check_movable()?;
        Ok(vec![x.with_shape(self.window.result_shape(x, self.kernel, x.dim(x.rank().max(1) - 1)?.clone())?)])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let x = call.operand(0)?;
        let geometry = self.window.geometry(x.shape(), self.kernel)?;
        let (values, channels) = (x.to_f64(), geometry.channels);
        let mut largest = vec![f64::NEG_INFINITY; geometry.pixel_count() * channels];
        for (pixel, row) in largest.chunks_mut(channels.max(1)).enumerate() {
            for (_, source) in geometry.taps(pixel) {
                row.iter_mut().zip(&values[source * channels..]).for_each(|(best, x)| *best = best.max(*x));
            }
        }
        call.result(&largest)
    }

    // Quantizing preserves order, so the result can keep the input's grid.
    fn role(&self) -> Role {
        Role::MovesValues
    }

    /// The first of a window's equal maxima gets the gradient.
    fn gradient(&self, b: &Backward<'_>) -> Result<Option<Gradients>, Error> {
        let taps = Taps::new(b, b.operand(0)?, &self.window, self.kernel, f32::NEG_INFINITY)?;
        let (Geometry { batch, output: [height, width], channels, .. }, padded) =
            (taps.geometry, b.shape(taps.padded)?);
        let [y, unclaimed] =
            [b.result(), b.gradient()].map(|value| b.reshape(value, &[batch, height, width, channels]));
        let (y, mut unclaimed, mut sum) = (y?, unclaimed?, b.constant(Tensor::scalar(0f32)));
        for slice in taps.slices() {
            let wins = b.binary(BinaryKind::Equal, b.node(slice.clone(), &[taps.padded])?, y)?;
            sum = b.add(sum, slice.scatter(b, b.select(wins, unclaimed, 0.0)?, &padded)?)?;
            unclaimed = b.select(wins, 0.0, unclaimed)?;
        }
        b.summed([b.reshape(b.node(Pad::undoing(&taps.pads), &[sum])?, &b.operand_shape(0)?)?])
    }

    fn keeps_channel_scales(&self, _: usize) -> bool {
        true
    }
}
