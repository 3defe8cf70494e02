//! The model files that qcc reads and writes, told apart by the end of their names.
//!
//! This crate is a part of `qcc`, which re-exports what is meant for other crates. The rest may change.

mod constants;
pub mod files;
mod load_options;
mod onnx;
mod packing;
mod qcm;
mod qir;
mod tflite;

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

pub use load_options::LoadOptions;
pub use onnx::{Deferred, FULL_RANGE_KEY, is_field as is_onnx_field, operator_names as onnx_operator_names};
use qcc_ir::diagnostic::{Error, ErrorKind, Result, quoted};
use qcc_ir::{Graph, Registry};
pub use qcm::bytes as qcm_bytes;
pub use tflite::unread_signatures;
pub use tflite::{
    SOURCE_KEY as TFLITE_SOURCE_KEY, arena_bytes, custom_operator_names as tflite_custom_operator_names,
    operator_names as tflite_operator_names,
};

use crate::files::extension;

/// The key of a graph's metadata that lists, in JSON, each `[output, input]` pair that carries state between runs.
pub const STATE_KEY: &str = "state";

/// Takes a warning about something that a format cannot hold as it is.
pub type Warn<'a> = &'a dyn Fn(String);

/// A kind of model file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Onnx,
    Qir,
    Qcm,
    Tflite,
}

const MAX_FILE_GIB: u64 = 64;

const FORMATS: [(&str, Format); 4] =
    [("onnx", Format::Onnx), ("qir", Format::Qir), ("qcm", Format::Qcm), ("tflite", Format::Tflite)];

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
    refuse_stand_ins(path)?;
    match format {
        Format::Onnx => options.after_inputs().apply(storable(onnx::load(path, options, registry)?, registry)?),
        Format::Qir => options.apply(qir::load(path, registry)?),
        Format::Qcm => options.apply(qcm::load(path, registry)?),
        Format::Tflite => options.apply(storable(tflite::load(path, options)?, registry)?),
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

/// What a failed download or checkout leaves in a model's place.
fn refuse_stand_ins(path: &Path) -> Result<()> {
    let mut start = Vec::new();
    fs::File::open(path)?.take(64).read_to_end(&mut start)?;
    let start = start.to_ascii_lowercase();
    let (cause, help) = if start.is_empty() {
        ("the file is empty", "download or export the model again")
    } else if start.starts_with(b"version https://git-lfs") {
        ("this is a Git LFS pointer, not the model itself", "run `git lfs pull` in its repository")
    } else if [&b"<!doctype html"[..], b"<html"].iter().any(|tag| start.trim_ascii_start().starts_with(tag)) {
        ("this is a web page, not a model", "download the raw file, not the page that shows it")
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::Model, cause).with_help(help))
}

/// The names that [`rules`] knows.
pub const TARGETS: &[&str] = &["onnx", onnx::tensorrt::TARGET, "tflite", tflite::MICRO_TARGET];

/// Those of them whose files are TFLite's.
pub const TFLITE_TARGETS: &[&str] = &["tflite", tflite::MICRO_TARGET];

/// The quantization rules of the runtimes that read the format called `name`.
pub fn rules(name: &str) -> Option<qcc_ir::settings::Rules> {
    match name {
        "onnx" => Some(onnx::rules()),
        onnx::tensorrt::TARGET => Some(onnx::tensorrt::rules()),
        "tflite" | tflite::MICRO_TARGET => Some(tflite::rules()),
        _ => None,
    }
}

/// Writes the format that `path` ends in. After a failure, an older file is as it was.
pub fn save(graph: &Graph, path: &Path, warn: Warn<'_>) -> Result<()> {
    let graph = &*graph.nested()?;
    match Format::of(path)? {
        Format::Onnx => onnx::save(&graph.with_given_names_apart(), path),
        Format::Qir => qir::save(graph, path),
        Format::Qcm => qcm::save(graph, path),
        Format::Tflite => tflite::save(graph, path, warn),
    }
}

/// The files beside a model's own that hold its weights.
pub fn weight_files(path: &Path) -> Vec<PathBuf> {
    match Format::of(path) {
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
