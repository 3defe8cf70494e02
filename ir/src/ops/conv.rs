//! `conv`.

use std::sync::Arc;

use super::{ConvWeightGradient, Geometry, Window, products, taps};
use crate::{
    Backward, Call, Clamp, Dim, Error, Gradients, OpError, OperandRole, Operator, Role, Signature, TensorType, Tensors,
    Types, attributes, ensure,
};

/// A 1-D or 2-D convolution of `x, weights, bias?`, grouped and depthwise ones included.
///
/// `x` is `[batch, height, width, channels]` and the weights are `[out, kernel height, kernel width, channels / groups]`;
/// 1-D leaves out both heights. The integer form sums `(x − zx)·(w − zw)` and the bias exactly, then applies
/// [`Store::for_products`](crate::arithmetic::Store::for_products).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Conv {
    /// How the kernel slides.
    pub window: Window,
    /// How many groups the channels are split into.
    pub groups: usize,
    /// The fused activation.
    pub clamp: Clamp,
}

attributes!(Conv { stride = window.stride, dilation = window.dilation, padding = window.padding, groups, clamp });

impl Default for Conv {
    fn default() -> Self {
        Self::new(Window::default(), 1)
    }
}

impl Conv {
    /// A convolution with no fused activation.
    pub fn new(window: Window, groups: usize) -> Self {
        Self { window, groups, clamp: Clamp::NONE }
    }

    /// The same with another fused activation.
    pub fn with_clamp(&self, clamp: Clamp) -> Self {
        Self { clamp, ..self.clone() }
    }

    /// The window placed on operands of these shapes.
    pub fn geometry(&self, x: &[usize], weights: &[usize]) -> Result<Geometry, OpError> {
        self.window.geometry(x, kernel_size(weights)?)
    }
}

fn kernel_size(weights: &[usize]) -> Result<[usize; 2], OpError> {
    match *weights {
        [_, width, _] => Ok([1, width]),
        [_, height, width, _] => Ok([height, width]),
        _ => Err(OpError::Unsupported(format!("a convolution with weights of {} axes", weights.len()))),
    }
}

impl Operator for Conv {
    fn name(&self) -> &'static str {
        "conv"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let (x, weights) = (signature.ty(0)?, signature.ty(1)?);
        let sizes = weights.fixed_shape().filter(|sizes| sizes.len() == x.rank());
        let sizes = sizes
            .ok_or_else(|| OpError::mismatch("the weights", format!("{} fixed axes", x.rank()), weights.summary()))?;
        let (kernel, groups) = (kernel_size(&sizes)?, self.groups);
        ensure!(
            groups > 0 && sizes[0].is_multiple_of(groups),
            "{} output channels do not split into {groups} groups",
            sizes[0]
        );
        ensure!(!self.window.ceil, "only pools round their size up");
        Dim::from(sizes[x.rank() - 1].saturating_mul(groups))
            .unify(&x.shape[x.rank() - 1], "the input's number of channels")?;
        let shape = self.window.result_shape(x, kernel, sizes[0].into())?;
        Ok(vec![TensorType::new(products::result_elem(signature, Some(0), &weights.shape[0])?, shape)])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let (x, weights) = (call.operand(0)?, call.operand(1)?);
        let geometry = self.geometry(x.shape(), weights.shape())?;
        let (outputs, depth) = (weights.shape()[0], geometry.channels / self.groups);
        let (tap_count, per_group) = (geometry.kernel[0] * geometry.kernel[1], outputs / self.groups);
        let (x, weights) = (x.centered(), weights.centered());
        let mut sums = Vec::with_capacity(geometry.pixel_count() * outputs);
        let mut patch = vec![0.0; tap_count * depth];
        for pixel in 0..geometry.pixel_count() {
            let taps: Vec<_> = geometry.taps(pixel).collect();
            patch.fill(0.0);
            for group in 0..self.groups.min(outputs) {
                for &(tap, source) in &taps {
                    patch[tap * depth..][..depth]
                        .copy_from_slice(&x[source * geometry.channels + group * depth..][..depth]);
                }
                let channels = group * per_group..(group + 1) * per_group;
                sums.extend(
                    channels.map(|channel| products::dot(&patch, &weights[channel * patch.len()..][..patch.len()])),
                );
            }
        }
        products::finish(call, sums, self.clamp)
    }

    fn fused_clamp(&self) -> Option<Clamp> {
        Some(self.clamp)
    }

    fn with_fused_clamp(&self, clamp: Clamp) -> Option<Arc<dyn Operator>> {
        Some(Arc::new(self.with_clamp(clamp)))
    }

    fn role(&self) -> Role {
        Role::Arithmetic
    }

    fn operand_role(&self, index: usize, _: &TensorType) -> OperandRole {
        products::operand_role(index, Some(0))
    }

    fn gradient(&self, b: &Backward<'_>) -> Result<Option<Gradients>, Error> {
        let (x, weights, dy, groups) = (b.operand(0)?, b.operand(1)?, b.gradient(), self.groups);
        let geometry = self.geometry(&b.shape(x)?, &b.shape(weights)?).map_err(|cause| b.error(cause))?;
        let dx = b.node(taps::transpose_of(&geometry, groups), &[dy, taps::swap_channels(b, weights, groups)?])?;
        let dw = b.node(ConvWeightGradient { kernel: geometry.kernel, window: self.window, groups }, &[x, dy])?;
        b.summed([dx, dw, dy])
    }
}
