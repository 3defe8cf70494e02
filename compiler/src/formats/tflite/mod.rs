//! TFLite files, in and out.

#[allow(dead_code, unused_imports)]
mod file;
mod import;

pub(super) use import::load;
