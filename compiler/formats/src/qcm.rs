//! `.qcm` files: a graph and its plain constants in one aligned, checksummed file, which is mapped to load it.
//!
//! A [`Header`] is followed by a [`Span`] for each constant, the graph's text form, and the constants. Numbers are
//! little-endian.

use std::io::Write;
use std::path::Path;

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice, pod_read_unaligned};
use qcc_ir::{Graph, Registry, TensorType, text};

use super::constants::{ConstantFile, SharedBytes, bytes_in_version};
use crate::files::write_atomically_with;
use qcc_ir::diagnostic::{Error, ErrorKind, Result};

/// The first byte is not text, and the line ends show a transfer that changed them.
const MAGIC: [u8; 8] = *b"\x89QCM\r\n\x1a\n";
/// A file has the version of its text, so only one with bodies or blocks needs a release that reads version 2.
const VERSION: u32 = text::VERSION;
const ALIGNMENT: usize = 64;
/// The checksum covers everything after itself.
const CHECKED_FROM: usize = std::mem::offset_of!(Header, file_size);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: u32,
    crc32: u32,
    file_size: u64,
    constant_count: u64,
    text: Span,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Span {
    start: u64,
    size: u64,
}

impl Span {
    fn new(start: usize, size: usize) -> Self {
        Self { start: start as u64, size: size as u64 }
    }

    fn range(self) -> Option<std::ops::Range<usize>> {
        Some(self.start.try_into().ok()?..self.start.checked_add(self.size)?.try_into().ok()?)
    }
}

pub(super) fn save(graph: &Graph, path: &Path) -> Result<()> {
    write_atomically_with(path, |out| Ok(write(graph, out)?))
}

/// The contents of a `.qcm` file.
pub fn bytes(graph: &Graph) -> Vec<u8> {
    let mut bytes = Vec::new();
    write(graph, &mut bytes).expect("writing to memory cannot fail");
    bytes
}

fn write(graph: &Graph, out: &mut impl Write) -> std::io::Result<()> {
    let split = text::split(graph);
    let version = text::version_for(graph);
    let source = split.text(None);
    let constants: Vec<_> = split.tensors().iter().map(|tensor| bytes_in_version(tensor, version)).collect();
    let text = Span::new(size_of::<Header>() + constants.len() * size_of::<Span>(), source.len());
    let mut end = text.start as usize + source.len();
    let (mut spans, mut body) = (Vec::new(), vec![source.as_bytes()]);
    for bytes in &constants {
        let start = end.next_multiple_of(ALIGNMENT);
        body.extend([&[0; ALIGNMENT][..start - end], bytes]);
        spans.push(Span::new(start, bytes.len()));
        end = start + bytes.len();
    }
    body.insert(0, cast_slice(&spans));

    let (file_size, constant_count) = (end as u64, spans.len() as u64);
    let mut header = Header { magic: MAGIC, version, crc32: 0, file_size, constant_count, text };
    let mut checksum = crc32fast::Hasher::new();
    checksum.update(&bytes_of(&header)[CHECKED_FROM..]);
    body.iter().for_each(|part| checksum.update(part));
    header.crc32 = checksum.finalize();
    out.write_all(bytes_of(&header))?;
    body.iter().try_for_each(|part| out.write_all(part))
}

pub(super) fn load(shared: SharedBytes, registry: &Registry) -> Result<Graph> {
    let bytes = (*shared).as_ref();
    let header = checked_header(bytes)?;
    let source = header.text.range().and_then(|range| str::from_utf8(bytes.get(range)?).ok());
    let source = source.ok_or_else(|| damaged("its graph is not text"))?;
    let spans = bytes[size_of::<Header>()..].chunks_exact(size_of::<Span>()).take(header.constant_count as usize);
    let mut file = ConstantFile::new(shared.clone());
    let constant = |_: &str, index: usize, ty: &TensorType| {
        let range = spans.clone().nth(index).and_then(|span| pod_read_unaligned::<Span>(span).range());
        file.tensor(ty, range.ok_or_else(|| format!("there is no constant {index}"))?)
    };
    text::parse_split(source, registry, constant)
        .map_err(|error| Error::new(ErrorKind::Model, error).within("its graph"))
}

fn checked_header(bytes: &[u8]) -> Result<Header> {
    if !MAGIC.starts_with(&bytes[..bytes.len().min(MAGIC.len())]) {
        let error = Error::new(ErrorKind::Model, "this is not a .qcm file: it does not start as one");
        return Err(error.with_help("check the file and the end of its name"));
    }
    let header = bytes.get(..size_of::<Header>()).ok_or_else(|| damaged("it ends within its header"))?;
    let header: Header = pod_read_unaligned(header);
    if !(1..=VERSION).contains(&header.version) {
        let message = format!("this is .qcm version {}, and this qcc reads up to {VERSION}", header.version);
        return Err(Error::new(ErrorKind::Unsupported, message).with_help("upgrade qcc, or compile the model again"));
    }
    if header.file_size != bytes.len() as u64 {
        return Err(damaged(&format!("it has {} of its {} bytes", bytes.len(), header.file_size)));
    }
    if header.crc32 != crc32fast::hash(&bytes[CHECKED_FROM..]) {
        return Err(damaged("its checksum does not match"));
    }
    Ok(header)
}

fn damaged(cause: &str) -> Error {
    Error::new(ErrorKind::Model, format!("the .qcm file is truncated or damaged: {cause}"))
        .with_help("copy it again, or compile the model again")
}
