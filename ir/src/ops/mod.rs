//! The operators. One file holds one operator's attributes, type rule, reference evaluation and quantization role.

mod arg_extreme;
mod attention;
mod avg_pool;
mod batch_norm;
mod binary;
mod cast;
mod clip;
mod concat;
mod constant;
mod conv;
mod conv_transpose;
mod conv_weight_gradient;
mod cumulative;
mod dequantize;
mod dynamic_matmul;
mod expand;
mod fake_quant;
mod gather;
mod gather_elements;
mod gather_nd;
mod grid_sample;
mod indexing;
mod input;
mod layer_norm;
mod matmul;
mod max_pool;
mod pad;
mod pass_within;
mod products;
mod quantize;
mod quantize_rows;
mod range;
mod recurrent;
mod reduce;
mod reinterpret;
mod requantize;
mod reshape;
mod resize;
mod scatter;
mod select;
mod shape;
mod slice;
mod softmax;
mod stop_gradient;
mod taps;
mod top_k;
mod transpose;
mod unary;
mod window;

pub use arg_extreme::ArgExtreme;
pub use attention::Attention;
pub use avg_pool::AvgPool;
pub use batch_norm::BatchNorm;
pub use binary::{Binary, BinaryKind};
pub use cast::Cast;
pub use clip::Clip;
pub use concat::Concat;
pub use constant::Constant;
pub use conv::Conv;
pub use conv_transpose::ConvTranspose;
pub use conv_weight_gradient::ConvWeightGradient;
pub use cumulative::Cumulative;
pub use dequantize::Dequantize;
pub use dynamic_matmul::DynamicMatMul;
pub use expand::Expand;
pub use fake_quant::FakeQuant;
pub use gather::Gather;
pub use gather_elements::GatherElements;
pub use gather_nd::GatherNd;
pub use grid_sample::GridSample;
pub use input::Input;
pub use layer_norm::LayerNorm;
pub use matmul::MatMul;
pub use max_pool::MaxPool;
pub use pad::{Pad, PadMode};
pub use pass_within::PassWithin;
pub use quantize::Quantize;
pub use quantize_rows::QuantizeRows;
pub use range::Range;
pub use recurrent::{Cell, GateFunction, Recurrent};
pub use reduce::{Reduce, ReduceKind};
pub use reinterpret::Reinterpret;
pub use requantize::Requantize;
pub use reshape::{Extent, Reshape};
pub use resize::{Coordinates, Interpolation, Resize};
pub use scatter::Scatter;
pub use select::Where;
pub use shape::ShapeOf;
pub use slice::Slice;
pub use softmax::Softmax;
pub use stop_gradient::StopGradient;
pub use top_k::TopK;
pub use transpose::Transpose;
pub use unary::{Unary, UnaryKind};
pub use window::{Geometry, Padding, Window};

use crate::Registry;

/// Inputs and constants have syntax of their own, so they are not here.
pub(crate) fn register(registry: &mut Registry) {
    registry.register(Attention::default());
    registry.register(AvgPool::default());
    registry.register(ArgExtreme::new(false, 0));
    registry.register(ArgExtreme::new(true, 0));
    registry.register(BatchNorm::default());
    registry.register(Cast);
    registry.register(Clip::RELU);
    registry.register(Clip::default());
    registry.register(Concat::default());
    registry.register(Conv::default());
    registry.register(ConvTranspose::default());
    registry.register(Cumulative::new(false, 0));
    registry.register(Cumulative::new(true, 0));
    registry.register(ConvWeightGradient::default());
    registry.register(Dequantize);
    registry.register(DynamicMatMul);
    registry.register(Expand);
    registry.register(FakeQuant::default());
    registry.register(Gather::default());
    registry.register(GatherElements::default());
    registry.register(GatherNd::default());
    registry.register(GridSample::default());
    registry.register(LayerNorm::default());
    registry.register(MatMul::default());
    registry.register(MaxPool::default());
    registry.register(Pad::default());
    registry.register(PassWithin::default());
    registry.register(Quantize);
    registry.register(Range);
    registry.register(QuantizeRows);
    registry.register(Recurrent::default());
    registry.register(Reduce::default());
    registry.register(Reinterpret);
    registry.register(Requantize);
    registry.register(Reshape::default());
    registry.register(Resize::default());
    registry.register(Scatter::default());
    registry.register(ShapeOf);
    registry.register(Slice::default());
    registry.register(Softmax::default());
    registry.register(TopK::default());
    registry.register(StopGradient);
    registry.register(Transpose::default());
    registry.register(Where);
    for &kind in BinaryKind::ALL {
        registry.register(Binary::new(kind));
    }
    for &kind in UnaryKind::ALL {
        registry.register(Unary::new(kind));
    }
}

/// A shape as the counts before, along and after `axis`.
fn split_at_axis(shape: &[usize], axis: usize) -> [usize; 3] {
    [shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product()]
}
