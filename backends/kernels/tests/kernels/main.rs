//! The kernels against plain loops.

mod float;
mod int;
mod pool;
mod transformer;
