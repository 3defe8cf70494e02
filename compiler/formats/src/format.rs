//! The kinds of model file, and telling them apart.

use std::path::Path;

use qcc_ir::diagnostic::{Error, ErrorKind, Result};

use crate::files::extension;

/// A kind of model file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// ONNX.
    Onnx,
    /// qcc's text form.
    Qir,
    /// qcc's one self-contained file, which loads fastest.
    Qcm,
    /// TensorFlow Lite, or LiteRT.
    Tflite,
}

qcc_ir::word_attribute!(Format { Onnx = "onnx", Qir = "qir", Qcm = "qcm", Tflite = "tflite" });

impl Format {
    /// The format that `path` ends in.
    pub fn of(path: &Path) -> Result<Self> {
        Self::ALL.iter().copied().find(|format| format.name() == extension(path)).ok_or_else(|| {
            let endings: Vec<_> = Self::ALL.iter().map(|format| format!(".{}", format.name())).collect();
            Error::new(ErrorKind::Unsupported, "the name does not end in that of a model format")
                .with_help(format!("qcc reads and writes {}", endings.join(", ")))
                .in_file(path)
        })
    }

    pub(crate) fn left_out(self) -> Error {
        let name = self.name();
        Error::new(ErrorKind::Unsupported, format!("this build of qcc has no support for .{name} files"))
            .with_help(format!("turn on its Cargo feature `{name}`, or convert the model with `qcc compile`"))
    }
}

/// The format that a file's contents are in.
pub fn format_of(bytes: &[u8]) -> Result<Format> {
    /// The numbers of the fields of ONNX's model message are below this, and it has no mark of its own.
    const ONNX_FIELDS: u8 = 16;
    refuse_stand_ins(bytes)?;
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let mut lines = text.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
    let first_line = lines.find(|line| !line.is_empty() && !line.starts_with(b";"));
    match bytes {
        [0x89, b'Q', b'C', b'M', ..] => Ok(Format::Qcm),
        [_, _, _, _, b'T', b'F', b'L', b'3', ..] => Ok(Format::Tflite),
        _ if first_line.is_some_and(|line| line.starts_with(b"qir")) => Ok(Format::Qir),
        [tag, ..] if (1..ONNX_FIELDS).contains(&(tag >> 3)) && [0, 2].contains(&(tag & 7)) => Ok(Format::Onnx),
        _ => Err(Error::new(ErrorKind::Model, "these bytes do not start as a model does")
            .with_help("give the whole contents of an .onnx, .tflite, .qir or .qcm file")),
    }
}

/// What a failed download or checkout leaves in a model's place.
pub(crate) fn refuse_stand_ins(bytes: &[u8]) -> Result<()> {
    let start = bytes[..bytes.len().min(64)].to_ascii_lowercase();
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
