//! Reading `.npy` and `.npz` files a few rows at a time.

use std::io::{self, BufReader};
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use qcc_ir::Tensor;
use zip::{CompressionMethod, ZipArchive};

use super::element::Element;
use super::header::Header;
use super::names;
use super::storage::Storage;
use qcc_ir::diagnostic::{Error, InFile, Result, quoted};

/// The most that is read into memory at once: one sample, or one inference's input.
const MAX_READ_BYTES: usize = 1 << 32;
/// Deflate cannot shrink anything further than this, so a larger claim is damage.
const MAX_COMPRESSION_RATIO: u64 = 1040;

/// An array in a file. Only its header is read until rows are asked for.
pub(crate) struct StoredArray {
    /// Empty for the one array of an `.npy` file.
    name: String,
    place: Place,
    /// An array that cannot be read does no harm until it is wanted.
    header: Result<Header>,
    rows: OnceLock<Result<(Storage, u64)>>,
}

enum Place {
    Alone(Storage),
    Zipped { archive: ZipArchive<Storage>, file: Storage, index: usize },
}

/// The arrays of an `.npy` or `.npz` file.
pub(crate) fn open(path: &Path) -> Result<Vec<StoredArray>> {
    list(Storage::open(path).in_file(path)?).in_file(path)
}

fn list(file: Storage) -> Result<Vec<StoredArray>> {
    let mut start = [0; 6];
    file.read_at(0, &mut start).map_err(|_| Error::data("the file is empty or cut short"))?;
    match &start {
        b"\x93NUMPY" => {
            let header = checked_header(&mut file.clone(), file.len())?;
            Ok(vec![StoredArray::new(String::new(), Place::Alone(file), Ok(header))])
        }
        [b'P', b'K', ..] => list_zipped(file),
        b"versio" => Err(Error::data("this is a Git LFS pointer, not the data").with_help("run `git lfs pull`")),
        _ => Err(Error::data("this is not an .npy or .npz file")
            .with_help("write it with `np.savez`, or give a folder of images, or give `--tokenizer` for text")),
    }
}

fn list_zipped(file: Storage) -> Result<Vec<StoredArray>> {
    let mut archive = ZipArchive::new(file.clone()).map_err(damaged)?;
    let mut arrays = Vec::new();
    for index in 0..archive.len() {
        let Some(name) = archive.name_for_index(index).and_then(names::array_in) else { continue };
        let header = {
            let mut entry = archive.by_index(index).map_err(damaged)?;
            let size = entry.size().min(file.len().saturating_mul(MAX_COMPRESSION_RATIO));
            checked_header(&mut entry, size)
        };
        arrays.push(StoredArray::new(
            name,
            Place::Zipped { archive: archive.clone(), file: file.clone(), index },
            header,
        ));
    }
    Ok(arrays)
}

fn checked_header(source: &mut dyn io::Read, size: u64) -> Result<Header> {
    let header = Header::read(source)?;
    let (needed, present) = (header.data_bytes, size.saturating_sub(header.header_bytes));
    if present < needed {
        return Err(damaged(format_args!("shape {:?} needs {needed} bytes, but there are {present}", header.shape)));
    }
    Ok(header)
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::data(format!("the file is damaged or cut short ({cause})")).with_help("write or copy it again")
}

impl StoredArray {
    fn new(name: String, place: Place, header: Result<Header>) -> Self {
        Self { name, place, header, rows: OnceLock::new() }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn shape(&self) -> Result<&[usize]> {
        Ok(&self.header()?.shape)
    }

    fn header(&self) -> Result<&Header> {
        self.header.as_ref().map_err(|error| self.named(error.clone()))
    }

    fn named(&self, error: Error) -> Error {
        if self.name.is_empty() { error } else { error.within(format_args!("array {}", quoted(&self.name))) }
    }

    pub fn is_text(&self) -> bool {
        self.header.as_ref().is_ok_and(|header| !matches!(header.element, Element::Number(_)))
    }

    /// A range along axis 0, or the whole array, as a tensor of `shape`.
    pub fn read(&self, rows: Option<Range<usize>>, shape: &[usize]) -> Result<Tensor> {
        let Element::Number(dtype) = self.header()?.element else {
            return Err(self.named(Error::data("it holds text, where numbers are needed")));
        };
        let bytes = self.read_bytes(rows)?;
        let all = 0..bytes.len();
        Tensor::from_shared(dtype, shape, Arc::new(bytes), all).map_err(|cause| self.named(Error::data(cause)))
    }

    /// Like [`read`](Self::read), for an array of text.
    pub fn read_texts(&self, rows: Option<Range<usize>>) -> Result<Vec<String>> {
        let element = self.header()?.element;
        Ok(self.read_bytes(rows)?.chunks(element.size()).map(|bytes| element.text(bytes)).collect())
    }

    /// Little-endian and row-major, however they were stored.
    fn read_bytes(&self, rows: Option<Range<usize>>) -> Result<Vec<u8>> {
        let header = self.header()?;
        let rows = rows.unwrap_or(0..header.shape.first().copied().unwrap_or(1));
        let (element, inner) = (header.element, header.shape.get(1..).unwrap_or_default());
        let row_bytes = inner.iter().product::<usize>() * element.size();
        if rows.len() * row_bytes > MAX_READ_BYTES {
            return Err(self.named(Error::data("one input is past the limit of 4 GiB")));
        }
        let located = self.rows.get_or_init(|| self.locate_rows(header));
        let (storage, offset) = located.as_ref().map_err(|error| self.named(error.clone()))?;
        let copies = if header.fortran_order { 2 } else { 1 };
        qcc_ir::check_memory(copies * rows.len() * row_bytes).map_err(|cause| self.named(cause.into()))?;
        let mut bytes = vec![0; rows.len() * row_bytes];
        storage.read_at(offset + (rows.start * row_bytes) as u64, &mut bytes).map_err(damaged)?;
        if header.fortran_order && row_bytes > 0 {
            bytes = bytes.chunks(row_bytes).flat_map(|row| to_row_major(row, inner, element)).collect();
        }
        if header.big_endian {
            bytes.chunks_mut(element.word_size()).for_each(<[u8]>::reverse);
        }
        Ok(bytes)
    }

    /// Where the rows lie one after another: in the file itself, or in a copy that is inflated or transposed.
    fn locate_rows(&self, header: &Header) -> Result<(Storage, u64)> {
        let (storage, start) = match &self.place {
            Place::Alone(file) => (file.clone(), 0),
            Place::Zipped { archive, file, index } => unzip(archive.clone(), file, *index)?,
        };
        let offset = start + header.header_bytes;
        if !header.fortran_order {
            return Ok((storage, offset));
        }
        let matrix = [header.shape[0], header.shape[1..].iter().product()];
        Ok((storage.transposed(offset, matrix, header.element.size()).map_err(unpacking_failed)?, 0))
    }
}

fn unzip(mut archive: ZipArchive<Storage>, file: &Storage, index: usize) -> Result<(Storage, u64)> {
    let entry = archive.by_index(index).map_err(damaged)?;
    let (stored, start) = (entry.compression() == CompressionMethod::Stored, entry.data_start());
    // Reading an entry to its end checks its checksum.
    let mut entry = BufReader::with_capacity(entry.size().clamp(64, 1 << 18) as usize, entry);
    if stored {
        io::copy(&mut entry, &mut io::sink()).map_err(damaged)?;
        return Ok((file.clone(), start));
    }
    Ok((Storage::scratch(|scratch| io::copy(&mut entry, scratch).map(drop)).map_err(unpacking_failed)?, 0))
}

fn unpacking_failed(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput | io::ErrorKind::UnexpectedEof => damaged(error),
        _ => Error::from(error)
            .within("cannot unpack it into a temporary file")
            .with_help("set TMPDIR to a folder with room"),
    }
}

fn to_row_major(column_major: &[u8], shape: &[usize], element: Element) -> Vec<u8> {
    let size = element.size();
    let mut offsets = vec![0];
    let mut stride = size;
    for &length in shape {
        offsets = offsets.iter().flat_map(|base| (0..length).map(move |index| base + index * stride)).collect();
        stride *= length;
    }
    offsets.iter().flat_map(|&offset| &column_major[offset..offset + size]).copied().collect()
}
