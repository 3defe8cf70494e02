//! Writing `.npz` files.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use qcc_ir::{DType, Tensor};
use tempfile::SpooledTempFile;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use super::{header, names};
use qcc_formats::files::{check_writable, extension, folder_of, write_atomically_with};
use qcc_ir::diagnostic::{Error, InFile, Result, quoted};

/// Writes `arrays` to an `.npz` file, or the only one to an `.npy` file. Quantized tensors are written as stored.
pub fn write_npz(path: impl AsRef<Path>, arrays: impl IntoIterator<Item = (impl AsRef<str>, Tensor)>) -> Result<()> {
    let mut writer = NpzWriter::create(path)?;
    for (name, tensor) in arrays {
        writer.insert(name.as_ref(), &tensor)?;
    }
    writer.finish()
}

/// Gathers arrays piece by piece, on disk, and writes them to an `.npz` file at the end.
pub struct NpzWriter {
    path: PathBuf,
    pieces: SpooledTempFile,
    written: u64,
    arrays: IndexMap<String, Gathered>,
}

pub(super) struct Gathered {
    dtype: DType,
    shape: Vec<usize>,
    /// The start and length of each run of its bytes.
    pieces: Vec<(u64, u64)>,
}

impl NpzWriter {
    /// Checks that `path` can be written. Nothing is there until [`finish`](Self::finish).
    pub fn create(path: impl AsRef<Path>) -> Result<Self> {
        const IN_MEMORY_BYTES: usize = 1 << 20;
        let path = path.as_ref();
        check_writable(path)?;
        let is_device = path.exists() && !path.is_file();
        let folder = if is_device { std::env::temp_dir() } else { folder_of(path).into() };
        let pieces = tempfile::spooled_tempfile_in(IN_MEMORY_BYTES, folder);
        Ok(Self { path: path.into(), pieces, written: 0, arrays: IndexMap::new() })
    }

    /// Sets the array called `name`.
    pub fn insert(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        let array = self.spool(tensor)?;
        self.arrays.insert(name.into(), array);
        Ok(())
    }

    /// Joins `tensor` to the array called `name`, along axis 0. A scalar counts as one row.
    pub fn append(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        let part = self.spool(tensor)?;
        self.join(name, part)
    }

    pub(super) fn join(&mut self, name: &str, part: Gathered) -> Result<()> {
        let (rows, inner) = part.shape.split_first().unwrap_or((&1, &[]));
        let empty = || Gathered { dtype: part.dtype, shape: [&[0], inner].concat(), pieces: Vec::new() };
        let array = self.arrays.entry(name.into()).or_insert_with(empty);
        if array.shape.is_empty() || !array.can_join(&part) {
            let (name, shape) = (quoted(name), &part.shape);
            return Err(Error::data(format!("cannot join {shape:?} to {:?} along axis 0 of {name}", array.shape))
                .with_help("pad the arrays to one size, or write each to a file of its own"));
        }
        array.shape[0] += rows;
        for (start, length) in part.pieces {
            match array.pieces.last_mut() {
                Some(last) if last.0 + last.1 == start => last.1 += length,
                _ => array.pieces.push((start, length)),
            }
        }
        Ok(())
    }

    /// Keeps the tensor's bytes, and returns where they are.
    pub(super) fn spool(&mut self, tensor: &Tensor) -> Result<Gathered> {
        self.pieces.write_all(tensor.bytes()).in_file(&self.path)?;
        let (start, length) = (self.written, tensor.bytes().len() as u64);
        self.written += length;
        Ok(Gathered { dtype: tensor.dtype(), shape: tensor.shape().into(), pieces: vec![(start, length)] })
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn pieces(&mut self) -> &mut SpooledTempFile {
        &mut self.pieces
    }

    /// Writes the file.
    pub fn finish(mut self) -> Result<()> {
        write_atomically_with(&self.path, |out| match (extension(&self.path).as_str(), self.arrays.first()) {
            ("npy", Some((_, only))) if self.arrays.len() == 1 => Ok(only.write(&mut self.pieces, out)?),
            ("npy", _) => Err(Error::options(format!("an .npy file holds one array, not {}", self.arrays.len()))
                .with_help("end the name in .npz")),
            _ => write_archive(&self.arrays, &mut self.pieces, out),
        })
    }
}

pub(super) fn write_archive(
    arrays: &IndexMap<String, Gathered>,
    pieces: &mut SpooledTempFile,
    out: &mut BufWriter<File>,
) -> Result<()> {
    let entries: Vec<_> = arrays.keys().map(|name| names::entry_of(name)).collect::<Result<_>>()?;
    // A writer that is dropped after a failure tries to finish the archive, and prints a complaint if it cannot.
    let mut archive = std::mem::ManuallyDrop::new(ZipWriter::new(out));
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    for (entry, array) in entries.into_iter().zip(arrays.values()) {
        archive.start_file(entry, options).map_err(io::Error::from)?;
        array.write(pieces, &mut *archive)?;
    }
    std::mem::ManuallyDrop::into_inner(archive).finish().map_err(io::Error::from)?;
    Ok(())
}

impl Gathered {
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Whether the two are alike beyond axis 0.
    pub fn can_join(&self, other: &Self) -> bool {
        self.dtype == other.dtype && self.shape.iter().skip(1).eq(other.shape.iter().skip(1))
    }

    fn write(&self, pieces: &mut SpooledTempFile, out: &mut dyn Write) -> io::Result<()> {
        header::write(out, self.dtype, &self.shape)?;
        for &(start, length) in &self.pieces {
            pieces.seek(SeekFrom::Start(start))?;
            io::copy(&mut Read::by_ref(pieces).take(length), out)?;
        }
        Ok(())
    }
}
