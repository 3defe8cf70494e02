//! NumPy's `.npy` and `.npz` files.

mod element;
mod header;
mod names;
mod read;
mod results;
mod storage;
mod write;

pub(super) use read::{StoredArray, open};
pub(crate) use results::ResultWriter;
pub use write::{NpzWriter, write_npz};
