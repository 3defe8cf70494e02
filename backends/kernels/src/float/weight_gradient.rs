//! The gradient of a convolution's weights: a product whose depth runs over the pixels.

use super::Finish;
use super::pack::{pack, packed_len};
use super::product::{Nest, PANEL, Product};
use super::{ConvShape, depthwise};
use crate::Border;
use crate::Isa;
use crate::pool::Pool;

/// The planned gradient of a convolution's weights.
#[derive(Clone, Debug)]
pub struct WeightGradient {
    shape: ConvShape,
    border: Border,
    /// The work of one group, which gives `[height, width, inputs, outputs]`.
    product: Product,
}

impl WeightGradient {
    /// Plans the gradient of a convolution whose sizes are not zero.
    pub fn new(shape: ConvShape) -> Self {
        let (window, [inputs, columns]) = (shape.window, shape.group());
        let border = Border::around(&window, shape.inputs);
        let [image, row, pixel] = border.strides();
        let product = Product {
            rows: Nest {
                counts: [window.kernel[0], window.kernel[1], inputs],
                strides: [row * window.dilation[0], pixel * window.dilation[1], 1],
            },
            depth: Nest {
                counts: [window.batch, window.output[0], window.output[1]],
                strides: [image, row * window.stride[0], pixel * window.stride[1]],
            },
            columns,
            out_strides: [window.kernel[1] * inputs * columns, inputs * columns, columns],
        };
        Self { shape, border, product }
    }

    /// The lengths of the packed gradient, the transposed result and the framed images.
    fn parts(&self) -> [usize; 3] {
        let Product { rows, depth, columns, .. } = self.product;
        [packed_len(depth.len(), columns), rows.len() * columns, self.border.workspace_len()]
    }

    /// The floats of working memory that [`Self::run`] needs.
    pub fn workspace_len(&self) -> usize {
        if self.shape.is_depthwise() { 0 } else { self.parts().iter().sum() }
    }

    /// Writes the gradient of the weights, given the convolution's input and the gradient of its result.
    pub fn run(
        &self,
        isa: Isa,
        [images, gradient]: [&[f32]; 2],
        out: &mut [f32],
        workspace: &mut [f32],
        pool: &mut Pool,
    ) {
        if self.shape.is_depthwise() {
            return depthwise::weight_gradient(isa, &self.shape, [images, gradient], out, pool);
        }
        let (packed, workspace) = workspace.split_at_mut(self.parts()[0]);
        let (transposed, workspace) = workspace.split_at_mut(self.parts()[1]);
        let (images, [inputs, outputs]) = (self.border.apply(images, 0.0, workspace, pool), self.shape.group());
        let (pixels, rows) = (Nest::line(self.product.depth.len(), self.shape.outputs), self.product.rows.len());
        for (group, out) in out.chunks_exact_mut(rows * outputs).enumerate() {
            let right = if self.shape.outputs == PANEL && outputs == PANEL {
                gradient
            } else {
                pool.rows(packed, pixels.len() * PANEL, self.parts()[0] / 4, |first, panels, _| {
                    let columns = (panels.len() / pixels.len()).min(outputs - first * PANEL);
                    pack(&gradient[group * outputs + first * PANEL..], pixels, columns, 1, panels);
                });
                &*packed
            };
            self.product.run(isa, [&images[group * inputs..], right], Finish::NONE.into(), transposed, Some(pool));
            for (channel, out) in out.chunks_exact_mut(rows).enumerate() {
                out.iter_mut().zip(transposed[channel..].iter().step_by(outputs)).for_each(|(out, sum)| *out = *sum);
            }
        }
    }
}
