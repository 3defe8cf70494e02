//! A quantizing compiler for neural networks.

mod error;
mod files;
mod progress;

pub use error::{Error, ErrorKind, Result};
pub use files::write_atomically;
pub use progress::{Observer, Progress};
