//! Each pass on small graphs.

mod recognize;
