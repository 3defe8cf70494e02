//! ONNX files.

mod elements;
mod import;
mod names;
mod proto;

pub(crate) use import::{Deferred, load};
