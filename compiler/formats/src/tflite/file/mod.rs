//! The container: a TFLite file's tables, read and written without looking at what they mean.

pub mod archive;
mod builtin;
mod draft;
pub mod fields;
mod flatbuffer;
mod read;
mod sparse;
mod version;
mod write;

pub use builtin::Builtin;
pub use draft::{Draft, DraftOperator, DraftTensor, Options};
pub use flatbuffer::{Field, Table};
pub use read::{Code, File, OperatorEntry, Subgraph, TensorEntry};

use indexmap::IndexMap;
use qcc_ir::DType;

const IDENTIFIER: &str = "TFL3";
const SCHEMA_VERSION: u32 = 3;

/// The metadata entry that holds a graph's notes, as a JSON object.
pub const NOTES_KEY: &str = "qcc";

/// A way to call a subgraph, with a name for each of its input and output tensors.
pub struct Signature {
    pub key: String,
    pub subgraph: u32,
    pub inputs: IndexMap<String, usize>,
    pub outputs: IndexMap<String, usize>,
}

/// The element types that qcc holds as they are stored, with their codes.
const TYPE_CODES: [(DType, u8); 12] = [
    (DType::F32, 0),
    (DType::F16, 1),
    (DType::I32, 2),
    (DType::U8, 3),
    (DType::I64, 4),
    (DType::Bool, 6),
    (DType::I16, 7),
    (DType::I8, 9),
    (DType::F64, 10),
    (DType::U64, 12),
    (DType::U32, 15),
    (DType::U16, 16),
];

/// The code of signed 4-bit integers, stored two to a byte with the first in the low half.
pub const INT4: u8 = 17;

pub fn dtype_of(code: u8) -> Option<DType> {
    let entry = TYPE_CODES.iter().find(|entry| entry.1 == code);
    entry.map(|entry| entry.0)
}

pub fn code_of(dtype: DType) -> Option<u8> {
    let entry = TYPE_CODES.iter().find(|entry| entry.0 == dtype);
    entry.map(|entry| entry.1)
}
