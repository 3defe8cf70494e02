//! `avg_pool`.

use super::{Geometry, Window, taps};
use crate::arithmetic::Store;
use crate::{
    Backward, Call, Error, Gradients, OpError, Operator, Role, Signature, Tensor, TensorType, Tensors, Types,
    attributes,
};

/// The mean of each window of a channels-last tensor.
///
/// The integer form sums `x − zx` exactly, then applies [`Store::for_mean`] with that window's count.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct AvgPool {
    /// The window's height and width.
    pub kernel: [usize; 2],
    /// How it slides.
    pub window: Window,
    /// Whether padding counts in the divisor.
    pub count_padding: bool,
}

attributes!(AvgPool { kernel, stride = window.stride, dilation = window.dilation, padding = window.padding, ceil = window.ceil, count_padding });

impl AvgPool {
    /// A pool over windows of `kernel` taps, whose padding does not count.
    pub fn new(kernel: [usize; 2], window: Window) -> Self {
        Self { kernel, window, count_padding: false }
    }

    /// What the sum of a result pixel is divided by.
    pub fn count(&self, geometry: &Geometry, pixel: usize) -> usize {
        if self.count_padding { geometry.padded_tap_count(pixel) } else { geometry.taps(pixel).count() }
    }
}

impl Operator for AvgPool {
    fn name(&self) -> &'static str {
        "avg_pool"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [x] = signature.exactly()?;
        let shape = self.window.result_shape(x, self.kernel, x.dim(x.rank().max(1) - 1)?.clone())?;
        Ok(vec![TensorType::new(signature.computed_elem(&[0])?, shape)])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let x = call.operand(0)?;
        let geometry = self.window.geometry(x.shape(), self.kernel)?;
        let (values, channels) = (x.centered(), geometry.channels);
        let mut means = vec![0.0; geometry.pixel_count() * channels];
        for (pixel, row) in means.chunks_mut(channels.max(1)).enumerate() {
            for (_, source) in geometry.taps(pixel) {
                row.iter_mut().zip(&values[source * channels..]).for_each(|(sum, x)| *sum += x);
            }
            let count = self.count(&geometry, pixel);
            let store =
                x.elem().grid().map(|grid| Store::for_mean(grid, count, call.elem(), call.rounding())).transpose()?;
            for sum in row {
                *sum = store.as_ref().map_or(*sum / count.max(1) as f64, |store| store.apply(*sum as i64, 0));
            }
        }
        let stored = Tensor::from_f64(call.elem().dtype(), &call.shape(), &means)?;
        Ok(vec![stored.with_elem(call.elem().clone())?])
    }

    fn role(&self) -> Role {
        Role::Arithmetic
    }

    fn gradient(&self, b: &Backward<'_>) -> Result<Option<Gradients>, Error> {
        let (shape, result) = (b.operand_shape(0)?, b.shape(b.result())?);
        let geometry = self.window.geometry(&shape, self.kernel).map_err(|cause| b.error(cause))?;
        let (last, pixels) = (shape.len() - 1, 0..geometry.output[0] * geometry.output[1]);
        let counts = pixels.map(|pixel| self.count(&geometry, pixel).max(1) as f32).collect();
        let counts = b.constant(Tensor::from_vec(&[&result[1..last], &[1]].concat(), counts));
        let ones = [&[geometry.channels], &self.kernel[3 - last..], &[1]].concat();
        let ones = b.constant(Tensor::from_vec(&ones, vec![1f32; ones.iter().product()]));
        b.summed([b.node(taps::transpose_of(&geometry, geometry.channels), &[b.div(b.gradient(), counts)?, ones])?])
    }

    fn keeps_channel_scales(&self, _: usize) -> bool {
        true
    }
}
