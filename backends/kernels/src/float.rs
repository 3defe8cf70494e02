//! Float matrix products and convolutions, forwards and backwards.
//!
//! All but the depthwise ones are one kernel, which walks its left operand through strides and so needs no
//! im2col copy. Sums are taken in an order that does not depend on the number of threads.
#![allow(unsafe_code)]

mod activation;
mod conv;
mod conv_transpose;
mod depthwise;
mod few_columns;
mod finish;
mod matmul;
pub(crate) mod pack;
pub(crate) mod product;
mod tile;
mod weight_gradient;

pub use activation::Activation;
pub use conv::Conv;
pub use conv_transpose::ConvTranspose;
pub use finish::{Finish, Store};
pub use matmul::{MatMul, Matrices};
pub use weight_gradient::WeightGradient;

use crate::Window;

/// The sizes of a convolution. Its weights are `[outputs, height, width, inputs / groups]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConvShape {
    /// Where the kernel lies.
    pub window: Window,
    /// The number of input channels.
    pub inputs: usize,
    /// The number of output channels.
    pub outputs: usize,
    /// The number of groups, which divides both.
    pub groups: usize,
}

impl ConvShape {
    /// The input and output channels of one group.
    fn group(&self) -> [usize; 2] {
        [self.inputs / self.groups, self.outputs / self.groups]
    }

    /// Whether each channel is convolved on its own, by a kernel made for that.
    pub fn is_depthwise(&self) -> bool {
        self.group() == [1, 1] && self.groups > 1
    }
}
