//! Float convolution.

use super::Store;
use super::pack::{pack, packed_len};
use super::product::{Nest, Product};
use super::{ConvShape, depthwise};
use crate::Border;
use crate::Isa;
use crate::pool::Pool;

/// A planned convolution of channels-last images.
#[derive(Clone, Debug)]
pub struct Conv {
    shape: ConvShape,
    border: Border,
    /// The work of one group.
    product: Product,
}

impl Conv {
    /// Plans a convolution whose sizes are not zero.
    pub fn new(shape: ConvShape) -> Self {
        let (ConvShape { window, inputs, outputs, .. }, [group_inputs, columns]) = (shape, shape.group());
        let border = Border::around(&window, inputs);
        let ([image, row, pixel], [height, width]) = (border.strides(), window.output);
        let product = Product {
            rows: Nest {
                counts: [window.batch, height, width],
                strides: [image, row * window.stride[0], pixel * window.stride[1]],
            },
            depth: Nest {
                counts: [window.kernel[0], window.kernel[1], group_inputs],
                strides: [row * window.dilation[0], pixel * window.dilation[1], 1],
            },
            columns,
            out_strides: [height * width * outputs, width * outputs, outputs],
        };
        Self { shape, border, product }
    }

    fn group_len(&self) -> usize {
        packed_len(self.product.depth.len(), self.product.columns)
    }

    /// The floats that [`Self::pack`] writes.
    pub fn packed_len(&self) -> usize {
        if self.shape.is_depthwise() {
            depthwise::packed_len(&self.shape)
        } else {
            self.shape.groups * self.group_len()
        }
    }

    /// Rearranges the weights. The result depends on their shape and the groups, not on the images' size.
    pub fn pack(&self, weights: &[f32], packed: &mut [f32]) {
        if self.shape.is_depthwise() {
            return depthwise::pack(&self.shape, weights, packed);
        }
        let (depth, columns) = (self.product.depth.len(), self.product.columns);
        for (weights, packed) in weights.chunks_exact(depth * columns).zip(packed.chunks_exact_mut(self.group_len())) {
            pack(weights, Nest::line(depth, 1), columns, depth, packed);
        }
    }

    /// The floats of working memory that [`Self::run`] needs.
    pub fn workspace_len(&self) -> usize {
        if self.shape.is_depthwise() { 0 } else { self.border.workspace_len() }
    }

    pub(super) fn nanos(&self) -> usize {
        if self.shape.is_depthwise() { depthwise::nanos(&self.shape) } else { self.shape.groups * self.product.nanos() }
    }

    /// [`Self::run`] on this thread, for a convolution of one group.
    pub(super) fn run_here(
        &self,
        isa: Isa,
        [images, packed]: [&[f32]; 2],
        store: Store<'_>,
        out: &mut [f32],
        workspace: &mut [f32],
    ) {
        let framed = &mut workspace[..self.border.workspace_len()];
        self.border.write_rows(images, 0.0, 0, framed);
        self.product.run(isa, [if framed.is_empty() { images } else { framed }, packed], store, out, None);
    }

    /// Convolves `images` with `packed` weights.
    pub fn run<'a>(
        &self,
        isa: Isa,
        [images, packed]: [&[f32]; 2],
        store: impl Into<Store<'a>>,
        out: &mut [f32],
        workspace: &mut [f32],
        pool: &mut Pool,
    ) {
        let store: Store<'_> = store.into();
        if self.shape.is_depthwise() {
            return depthwise::forward(isa, &self.shape, [images, packed], store, out, pool);
        }
        let (images, [inputs, outputs]) = (self.border.apply(images, 0.0, workspace, pool), self.shape.group());
        for group in 0..self.shape.groups {
            let (operands, first) = ([&images[group * inputs..], &packed[group * self.group_len()..]], group * outputs);
            self.product.run(isa, operands, store.skip(first, first), &mut out[first..], Some(pool));
        }
    }
}
