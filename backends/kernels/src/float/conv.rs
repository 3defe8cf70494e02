//! Float convolution.

use super::Store;
use super::few_columns::multiply as multiply_few;
use super::pack::{pack, packed_len};
use super::product::{Nest, Product};
use super::{ConvShape, depthwise, few_columns};
use crate::Border;
use crate::Isa;
use crate::pool::Pool;
use crate::simd::{MAX_LANES, dispatch};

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

    /// What was planned.
    pub fn shape(&self) -> ConvShape {
        self.shape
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

    fn has_few_columns(&self) -> bool {
        let ConvShape { window, inputs, outputs, groups } = self.shape;
        let is_matrix =
            window.taps() == 1 && window.stride == [1, 1] && window.pad == [0, 0] && window.input == window.output;
        let has_vectors = few_columns::DEPTHS.contains(&inputs) && inputs.is_multiple_of(MAX_LANES);
        is_matrix && groups == 1 && has_vectors && outputs <= few_columns::MOST_COLUMNS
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
        if self.has_few_columns() {
            let ConvShape { inputs, outputs, .. } = self.shape;
            return pool.rows(out, outputs, images.len() * outputs / 16, |first, out, _| {
                let (left, store) = (&images[first * inputs..], store.skip(first * outputs, 0));
                dispatch!(narrow isa, multiply_few([left, packed], [inputs, outputs], store, out))
            });
        }
        let (images, [inputs, outputs]) = (self.border.apply(images, 0.0, workspace, pool), self.shape.group());
        for group in 0..self.shape.groups {
            let (operands, first) = ([&images[group * inputs..], &packed[group * self.group_len()..]], group * outputs);
            self.product.run(isa, operands, store.skip(first, first), &mut out[first..], Some(pool));
        }
    }
}
