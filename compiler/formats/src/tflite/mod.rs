//! TFLite files, in and out.

mod export;
mod file;
mod import;
mod nearest;
mod source;

pub use export::arena_bytes;
pub(super) use export::{bytes, rules};
pub(super) use import::load;
pub use import::{custom_operator_names, operator_names};
pub use source::unread_signatures;
