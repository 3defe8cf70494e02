//! What transformers need besides plain products: norms, softmax, attention, quantizing at run time, and products
//! with weights that stay compressed.

mod attention;
mod block_product;
mod integer_attention;
mod integer_norm;
mod integer_softmax;
mod norm;
mod quantize_rows;
mod reduce;
mod softmax;
mod weight_only;

pub use attention::{Attention, AttentionShape, KeyLayout, Mask, MaskValues, Visible};
pub use block_product::{Addends, BlockWeights, PlainBlocks};
pub use integer_attention::{Exponential, IntegerAttention};
pub use integer_norm::IntegerNorm;
pub use integer_softmax::IntegerSoftmax;
pub use norm::Norm;
pub use quantize_rows::{Producer, QuantizeRows, QuantizedRows};
pub use softmax::Softmax;
pub use weight_only::{BlockCodes, CompressedWeights};
