//! The kernels against plain loops.

mod pool;
