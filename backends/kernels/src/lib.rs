//! SIMD kernels over slices, and the thread pool, for the CPU back end of qcc.

mod border;
pub mod chain;
mod depthwise;
pub mod elementwise;
pub mod float;
pub mod int;
mod isa;
pub mod movement;
mod narrowing;
mod numbers;
pub mod pool;
pub mod recurrent;
pub mod reduce;
mod simd;
mod strides;
pub mod transformer;
mod window;

pub use border::Border;
pub use isa::{InstructionSet, Isa, IsaError};
pub use numbers::{Decoder, Encoder, Scaling, Storage};
pub use strides::{broadcast_strides, row_major_strides};
pub use window::Window;
