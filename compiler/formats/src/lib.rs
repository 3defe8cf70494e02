//! The model files that qcc reads and writes, told apart by the end of their names.
//!
//! This crate is a part of `qcc`, which re-exports what is meant for other crates. The rest may change.

// What the formats share is partly unused when some are left out.
#![cfg_attr(not(all(feature = "qir", feature = "tflite")), allow(dead_code))]

mod constants;
pub mod files;
mod format;
mod load_options;
mod onnx;
mod packing;
mod qcm;
#[cfg(feature = "qir")]
mod qir;
#[cfg(feature = "tflite")]
mod tflite;

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use constants::Origin;
pub use constants::SharedBytes;
pub use format::{Format, format_of};
pub use load_options::LoadOptions;
pub use onnx::{Deferred, FULL_RANGE_KEY, is_field as is_onnx_field, operator_names as onnx_operator_names};
use qcc_ir::diagnostic::{Error, ErrorKind, Result, quoted};
use qcc_ir::{Graph, Registry};
pub use qcm::bytes as qcm_bytes;
#[cfg(feature = "tflite")]
pub use tflite::{
    arena_bytes, custom_operator_names as tflite_custom_operator_names, operator_names as tflite_operator_names,
    unread_signatures,
};

/// The key of the graph's metadata that holds a TFLite file's signatures, metadata and packed files, as JSON.
pub const TFLITE_SOURCE_KEY: &str = "tflite_source";

/// The target whose files hold only what TFLite Micro has.
const MICRO_TARGET: &str = "tflite-micro";

/// The key of a graph's metadata that lists, in JSON, each `[output, input]` pair that carries state between runs.
pub const STATE_KEY: &str = "state";

/// Takes a warning about something that a format cannot hold as it is.
pub type Warn<'a> = &'a dyn Fn(String);

const MAX_FILE_GIB: u64 = 64;

/// The IR's operators, and those that only importers make.
pub fn operators() -> Registry {
    let mut registry = Registry::default();
    registry.register(onnx::Deferred::default());
    registry
}

/// Reads a model, and changes its ends as `options` ask.
pub fn load(path: &Path, options: &LoadOptions, registry: &Registry) -> Result<Graph> {
    if !fs::metadata(path)?.is_file() {
        return Err(Error::new(ErrorKind::Io, "this is not a file"));
    }
    let format = Format::of(path)?;
    if fs::metadata(path)?.len() > MAX_FILE_GIB << 30 {
        return Err(Error::new(ErrorKind::Model, format!("the file is past the limit of {MAX_FILE_GIB} GiB")));
    }
    let mut start = Vec::new();
    fs::File::open(path)?.take(64).read_to_end(&mut start)?;
    format::refuse_stand_ins(&start)?;
    read(Origin::File(path), format, options, registry)
}

/// Like [`load`], for the contents of a file in `format`. The graph may share them.
pub fn load_bytes(bytes: SharedBytes, format: Format, options: &LoadOptions, registry: &Registry) -> Result<Graph> {
    read(Origin::Memory(bytes), format, options, registry)
}

fn read(origin: Origin<'_>, format: Format, options: &LoadOptions, registry: &Registry) -> Result<Graph> {
    match format {
        Format::Onnx => options.after_inputs().apply(storable(onnx::load(origin, options, registry)?, registry)?),
        #[cfg(feature = "qir")]
        Format::Qir => options.apply(qir::load(origin, registry)?),
        Format::Qcm => options.apply(qcm::load(origin.bytes()?, registry)?),
        #[cfg(feature = "tflite")]
        Format::Tflite => options.apply(storable(tflite::load(origin.bytes()?, options)?, registry)?),
        #[allow(unreachable_patterns)]
        _ => Err(format.left_out()),
    }
}

/// An imported graph with its bodies nested.
///
/// Refuses one with an attribute that a `.qir` or `.qcm` file could not give back, such as a vast size.
fn storable(graph: Graph, registry: &Registry) -> Result<Graph> {
    for node in graph.order().into_iter().map(|id| &graph[id]) {
        let Some(mut op) = registry.create(node.op().name()) else { continue };
        for (name, value) in node.op().attrs() {
            op.set_attr(name, &value).map_err(|cause| {
                let message = format!("node {}: its `{name}` is past the limit: {cause}", quoted(node.name()));
                Error::new(ErrorKind::Model, message).with_help("download or export the model again")
            })?;
        }
    }
    Ok(if graph.is_flat() { graph.nested()?.into_owned() } else { graph })
}

/// The names that [`rules`] knows.
pub const TARGETS: &[&str] = &["onnx", onnx::tensorrt::TARGET, "tflite", MICRO_TARGET];

/// Those of them whose files are TFLite's.
pub const TFLITE_TARGETS: &[&str] = &["tflite", MICRO_TARGET];

/// The quantization rules of the runtimes that read the format called `name`.
pub fn rules(name: &str) -> Option<qcc_ir::settings::Rules> {
    match name {
        "onnx" => Some(onnx::rules()),
        onnx::tensorrt::TARGET => Some(onnx::tensorrt::rules()),
        #[cfg(feature = "tflite")]
        "tflite" | MICRO_TARGET => Some(tflite::rules()),
        _ => None,
    }
}

/// Writes the format that `path` ends in. After a failure, an older file is as it was.
pub fn save(graph: &Graph, path: &Path, warn: Warn<'_>) -> Result<()> {
    match Format::of(path)? {
        Format::Onnx => onnx::save(&graph.nested()?.with_given_names_apart(), path),
        #[cfg(feature = "qir")]
        Format::Qir => qir::save(&*graph.nested()?, path),
        Format::Qcm => qcm::save(&*graph.nested()?, path),
        format => files::write_atomically(path, &to_bytes(graph, format, warn)?),
    }
}

/// The contents of a file in `format` that needs no other beside it.
#[cfg_attr(not(feature = "tflite"), allow(unused_variables))]
pub fn to_bytes(graph: &Graph, format: Format, warn: Warn<'_>) -> Result<Vec<u8>> {
    let graph = &*graph.nested()?;
    match format {
        Format::Onnx => onnx::bytes(&graph.with_given_names_apart()),
        #[cfg(feature = "qir")]
        Format::Qir => Ok(graph.to_string().into_bytes()),
        Format::Qcm => Ok(qcm::bytes(graph)),
        #[cfg(feature = "tflite")]
        Format::Tflite => tflite::bytes(graph, warn),
        #[allow(unreachable_patterns)]
        _ => Err(format.left_out()),
    }
}

/// The files beside a model's own that hold its weights.
pub fn weight_files(path: &Path) -> Vec<PathBuf> {
    match Format::of(path) {
        #[cfg(feature = "qir")]
        Ok(Format::Qir) => qir::constants_path(path).into_iter().collect(),
        Ok(Format::Onnx) if path.is_file() => onnx::external_files(path),
        _ => Vec::new(),
    }
}

/// The size of a model's file, with any weights that lie beside it.
pub fn stored_bytes(path: &Path) -> Option<u64> {
    Format::of(path).ok()?;
    // Weights that nothing reads need not be there.
    let beside: u64 = weight_files(path).iter().filter_map(|file| Some(fs::metadata(file).ok()?.len())).sum();
    Some(fs::metadata(path).ok()?.len() + beside)
}
