//! The kernels against plain loops.

mod float;
mod pool;
mod transformer;
