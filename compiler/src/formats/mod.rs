//! Model files, told apart by the end of their names.

use std::fs;
use std::path::Path;

use qcc_ir::{Graph, Registry};

use crate::LoadOptions;
use crate::error::{Error, ErrorKind, Result};
use crate::files::{extension, write_atomically};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Qir,
}

const FORMATS: [(&str, Format); 1] = [("qir", Format::Qir)];

impl Format {
    pub fn of(path: &Path) -> Result<Self> {
        let known = FORMATS.iter().find(|(ending, _)| *ending == extension(path));
        known.map(|&(_, format)| format).ok_or_else(|| {
            let endings: Vec<_> = FORMATS.iter().map(|(ending, _)| format!(".{ending}")).collect();
            Error::new(ErrorKind::Unsupported, "the name does not end in that of a model format")
                .with_help(format!("qcc reads and writes {}", endings.join(", ")))
                .in_file(path)
        })
    }
}

pub(crate) fn load(path: &Path, _options: &LoadOptions, registry: &Registry) -> Result<Graph> {
    if !fs::metadata(path)?.is_file() {
        return Err(Error::new(ErrorKind::Io, "this is not a file"));
    }
    match Format::of(path)? {
        Format::Qir => qcc_ir::text::parse(&fs::read_to_string(path)?, registry)
            .map_err(|error| Error::new(ErrorKind::Model, error)),
    }
}

pub(crate) fn save(graph: &Graph, path: &Path) -> Result<()> {
    match Format::of(path)? {
        Format::Qir => write_atomically(path, graph.to_string().as_bytes()),
    }
}

/// The size of a model's file, with any weights that lie beside it.
pub(crate) fn stored_bytes(path: &Path) -> Option<u64> {
    Some(fs::metadata(path).ok()?.len())
}
