//! `conv_weight_gradient`.

use super::taps::Taps;
use super::{Concat, MatMul, Transpose, Window};
use crate::{
    Builder, Call, Dim, Error, Graph, NodeId, OpError, Operator, Signature, Tensors, Types, Values, attributes, ensure,
};

/// The gradient of a float [`Conv`](super::Conv)'s weights, from its input and the gradient of its result.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ConvWeightGradient {
    /// The kernel's height and width.
    pub kernel: [usize; 2],
    /// How the kernel slides.
    pub window: Window,
    /// How many groups the channels are split into.
    pub groups: usize,
}

attributes!(ConvWeightGradient { kernel, stride = window.stride, dilation = window.dilation, padding = window.padding, groups });

impl Default for ConvWeightGradient {
    fn default() -> Self {
        Self { kernel: [1, 1], window: Window::default(), groups: 1 }
    }
}

impl Operator for ConvWeightGradient {
    fn name(&self) -> &'static str {
        "conv_weight_gradient"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        signature.at_most(2)?;
        let (x, gradient, groups) = (signature.float(0)?, signature.ty(1)?, self.groups);
        let last = x.rank().max(1) - 1;
        let expected = x.with_shape(self.window.result_shape(x, self.kernel, gradient.dim(last)?.clone())?);
        if !gradient.is_compatible(&expected) {
            return Err(OpError::mismatch("the gradient", expected.summary(), gradient.summary()));
        }
        let splits = |channels: &Dim| channels.fixed().is_some_and(|count| count > 0 && count.is_multiple_of(groups));
        ensure!(
            splits(&x.shape[last]) && splits(&expected.shape[last]),
            "its channels do not split into {groups} groups"
        );
        let (kernel, depth) = (self.kernel[3 - last..].iter().map(Dim::from), x.shape[last].divided_by(&groups.into()));
        Ok(vec![x.with_shape([expected.shape[last].clone()].into_iter().chain(kernel).chain([depth]))])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let (geometry, shape) = (self.window.geometry(call.operand(0)?.shape(), self.kernel)?, call.shape());
        let (x, gradient) = (call.operand(0)?.to_f64(), call.operand(1)?.to_f64());
        let (outputs, depth, taps) = (shape[0], geometry.channels / self.groups, self.kernel[0] * self.kernel[1]);
        let mut sums = vec![0.0; outputs * taps * depth];
        for (pixel, gradient) in gradient.chunks(outputs).enumerate() {
            for (tap, source) in geometry.taps(pixel) {
                for (channel, gradient) in gradient.iter().enumerate() {
                    let x = &x[source * geometry.channels + channel / (outputs / self.groups) * depth..];
                    let sums = &mut sums[(channel * taps + tap) * depth..][..depth];
                    sums.iter_mut().zip(x).for_each(|(sum, x)| *sum += x * gradient);
                }
            }
        }
        call.result(&sums)
    }

    /// One product over the pixels for each tap.
    fn expand(&self, graph: &mut Graph, node: NodeId) -> Result<Option<Values>, Error> {
        let source = graph[node].clone();
        let Some((x, gradient)) = source.operand(0).zip(source.operand(1)) else { return Ok(None) };
        let b = Builder::new(graph, source.name());
        let (taps, shape) = (Taps::new(&b, x, &self.window, self.kernel, 0.0)?, b.shape(node.value())?);
        let by_group = |images, channels: usize| {
            let pixels = b.reshape(images, &[taps.geometry.pixel_count(), self.groups, channels])?;
            b.node(Transpose::new([1, 2, 0]), &[pixels])
        };
        let (gradient, depth) = (by_group(gradient, shape[0] / self.groups)?, shape[shape.len() - 1]);
        let product = |tap| b.node(MatMul::new(true), &[gradient, by_group(b.node(tap, &[taps.padded])?, depth)?]);
        let products = taps.slices().map(product).collect::<Result<Vec<_>, _>>()?;
        Ok(Some(Values::from_elem(b.reshape(b.node(Concat::new(2), &products)?, &shape)?, 1)))
    }
}
