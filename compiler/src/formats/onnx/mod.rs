//! ONNX files.

mod elements;
mod export;
mod import;
mod names;
mod proto;

pub(crate) use export::{FULL_RANGE_KEY, rules, save};
pub(crate) use import::{Deferred, load, operator_names};
