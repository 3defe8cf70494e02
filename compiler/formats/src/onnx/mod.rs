//! ONNX files.

mod attributes;
mod elements;
mod export;
mod import;
mod metadata;
mod names;
mod proto;

pub use export::FULL_RANGE_KEY;
pub(crate) use export::{bytes, rules, save, tensorrt};
pub use import::{Deferred, operator_names};
pub(crate) use import::{external_files, load};
pub use metadata::is_field;
