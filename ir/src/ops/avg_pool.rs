//! `avg_pool`.

use super::Window;
use crate::arithmetic::Store;
use crate::{Call, OpError, Operator, Role, Signature, Tensor, TensorType, Tensors, Types, attributes};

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
            let count =
                if self.count_padding { geometry.padded_tap_count(pixel) } else { geometry.taps(pixel).count() };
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
}
