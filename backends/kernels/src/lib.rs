//! SIMD kernels over slices, and the thread pool, for the CPU back end of qcc.

mod isa;

pub use isa::{InstructionSet, Isa, IsaError};

pub mod pool;
