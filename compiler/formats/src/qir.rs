//! `.qir` files: the text form, with its large constants in a safetensors file beside it.
//!
//! That file is named by its hash and written first, so a failed write leaves the older pair whole.

use std::borrow::Cow;
use std::fs::{self, File, TryLockError};
use std::io::{BufRead, BufReader, Read};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, Instant};

use qcc_ir::{DType, Graph, Registry, Tensor, TensorType, text};
use safetensors::tensor::Metadata;
use safetensors::{Dtype, SafeTensors, View};
use sha2::{Digest, Sha256};

use super::constants::{ConstantFile, Origin, bytes_in_version, map, packed_bits};
use crate::files::{Draft, check_writable, companion, extension, folder_of, resolved};
use qcc_ir::diagnostic::{Error, ErrorKind, InFile, Result, quoted};

const SUFFIX: &str = ".safetensors";
const HASH_DIGITS: usize = 16;
/// How often a file is read again, when it was replaced while it was being read.
const MAX_REREADS: usize = 8;
/// Writers hold a folder's lock for a few renames. One that holds it for longer than this is some other program.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

pub(super) fn load(origin: Origin<'_>, registry: &Registry) -> Result<Graph> {
    let path = match origin {
        Origin::File(path) => path,
        Origin::Memory(bytes) => return parse(None, (*bytes).as_ref(), registry),
    };
    let mut bytes = map(path)?;
    for _ in 0..MAX_REREADS {
        let outcome = parse(Some(path), (*bytes).as_ref(), registry);
        if outcome.is_ok() {
            return outcome;
        }
        // A writer removes the constants of the text that it replaces.
        let newer = map(path)?;
        if (*newer).as_ref() == (*bytes).as_ref() {
            return outcome;
        }
        bytes = newer;
    }
    parse(Some(path), (*bytes).as_ref(), registry)
}

fn parse(path: Option<&Path>, bytes: &[u8], registry: &Registry) -> Result<Graph> {
    let source = str::from_utf8(bytes).map_err(|error| {
        Error::new(ErrorKind::Model, format!("this is not a .qir file, which is UTF-8 text: {error}"))
    })?;
    let mut beside: Option<Beside> = None;
    let constant = |name: &str, index: usize, ty: &TensorType| {
        let beside = match &mut beside {
            Some(open) if open.name == name => open,
            Some(_) => return Err("a graph has one `constants` line".into()),
            None => {
                let elsewhere = || format!("its constants are in {}; load it by its path", quoted(name));
                beside.insert(Beside::open(path.ok_or_else(elsewhere)?, name)?)
            }
        };
        beside.tensor(index, ty)
    };
    text::parse_split(source.trim_start_matches('\u{feff}'), registry, constant)
        .map_err(|error| Error::new(ErrorKind::Model, error))
}

pub(super) fn save(graph: &Graph, path: &Path) -> Result<()> {
    check_writable(path)?;
    let split = text::split(graph);
    // The constants belong beside the text itself, not beside a link to it.
    let real = resolved(path);
    let folder = folder_of(&real);
    let mut name = None;
    let mut constants = None;
    if !split.tensors().is_empty() {
        let version = text::version_for(graph);
        let tensors = split.tensors().iter().enumerate();
        let entries = tensors.map(|(index, tensor)| (index.to_string(), Entry::new(tensor, version)));
        let bytes = safetensors::serialize(entries, None).map_err(|error| Error::new(ErrorKind::Model, error))?;
        let file = folder.join(name.insert(format!("{}.{}{SUFFIX}", plain_stem(&real), hash(&bytes))));
        constants = Some((Draft::holding(&file, &bytes)?, file));
    }
    let text = Draft::holding(path, split.text(name.as_deref()).as_bytes())?;

    let _lock = lock(folder);
    let older = constants_named_in(&real);
    let is_new = constants.as_ref().is_some_and(|(_, file)| !file.exists());
    if let Some((draft, file)) = constants {
        draft.publish().in_file(file)?;
    }
    let written = text.publish().in_file(path);
    let unneeded = if written.is_ok() { older } else { name.filter(|_| is_new) };
    if let Some(name) = unneeded.filter(|name| hash_in(name).is_some() && !is_used_in(folder, name)) {
        // A file that stays behind does no harm.
        let _ = fs::remove_file(folder.join(name));
    }
    written
}

/// Makes writers take turns, or one could remove constants that another has just written and is about to name.
///
/// `None` where the system cannot lock a folder, which is no reason to lose the model.
fn lock(folder: &Path) -> Option<File> {
    let folder = File::open(folder).ok()?;
    let start = Instant::now();
    loop {
        match folder.try_lock() {
            Ok(()) => return Some(folder),
            Err(TryLockError::WouldBlock) if start.elapsed() < LOCK_PATIENCE => {
                std::thread::sleep(Duration::from_millis(1));
            }
            Err(_) => return None,
        }
    }
}

/// The file that holds the large constants of the model at `path`.
pub(super) fn constants_path(path: &Path) -> Option<PathBuf> {
    constants_named_in(path).map(|name| companion(path, &name))
}

/// The file's name, in characters that need no escaping in the text.
fn plain_stem(path: &Path) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() || "-_.".contains(c) { c } else { '_' };
    path.file_stem().unwrap_or_default().to_string_lossy().chars().take(100).map(plain).collect()
}

fn hash(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))[..HASH_DIGITS].to_owned()
}

/// The hash in a name that qcc gave.
fn hash_in(name: &str) -> Option<&str> {
    let (_, digits) = name.strip_suffix(SUFFIX)?.rsplit_once('.')?;
    (digits.len() == HASH_DIGITS && digits.chars().all(|c| c.is_ascii_hexdigit())).then_some(digits)
}

fn is_in_same_folder(name: &str) -> bool {
    matches!(Path::new(name).components().collect::<Vec<_>>()[..], [Component::Normal(_)])
}

/// The name on the `constants` line of a file.
fn constants_named_in(path: &Path) -> Option<String> {
    const HEAD: u64 = 1 << 16;
    let file = File::open(Some(path).filter(|path| path.is_file())?).ok()?;
    let mut lines = BufReader::new(file.take(HEAD)).lines().map_while(|line| line.ok());
    let name = lines.find_map(|line| Some(line.trim().strip_prefix("constants ")?.trim().trim_matches('"').to_owned()));
    name.filter(|name| is_in_same_folder(name))
}

/// A copy of a `.qir` file shares the constants of the original.
fn is_used_in(folder: &Path, name: &str) -> bool {
    let Ok(entries) = fs::read_dir(folder) else { return true };
    let mut models = entries.flatten().map(|entry| entry.path()).filter(|path| extension(path) == "qir");
    models.any(|path| constants_named_in(&path).as_deref() == Some(name))
}

/// An open file of constants.
struct Beside {
    name: String,
    file: ConstantFile,
    index: Metadata,
    data_start: usize,
}

impl Beside {
    fn open(model: &Path, name: &str) -> Result<Self, String> {
        if !is_in_same_folder(name) {
            return Err(format!("the `constants` line should name a file in the same folder, not {}", quoted(name)));
        }
        let shared = map(&companion(model, name)).map_err(|error| {
            format!(
                "cannot read the constants in {}: {}; keep that file beside this one",
                quoted(name),
                error.message()
            )
        })?;
        let bytes = (*shared).as_ref();
        let damaged = |cause: String| format!("{} is truncated or damaged: {cause}", quoted(name));
        let (header, index) = SafeTensors::read_metadata(bytes).map_err(|error| damaged(error.to_string()))?;
        if hash_in(name).is_some_and(|expected| expected != hash(bytes)) {
            return Err(damaged("it does not have the hash in its name".into()));
        }
        Ok(Self { name: name.into(), file: ConstantFile::new(shared), index, data_start: size_of::<u64>() + header })
    }

    fn tensor(&mut self, number: usize, ty: &TensorType) -> Result<Tensor, String> {
        let fits = |dtype: Dtype| (1..=text::VERSION).any(|version| dtype == stored_type(ty, version));
        let info = self.index.info(&number.to_string()).filter(|info| fits(info.dtype));
        let missing = || format!("{} has no constant {number} of type {}", quoted(&self.name), ty.summary());
        let (start, end) = info.ok_or_else(missing)?.data_offsets;
        self.file.tensor(ty, self.data_start + start..self.data_start + end)
    }
}

fn stored_type(ty: &TensorType, version: u32) -> Dtype {
    match ty.elem.dtype() {
        _ if packed_bits(&ty.elem, version).is_some() => Dtype::U8,
        DType::Bool => Dtype::BOOL,
        DType::I8 => Dtype::I8,
        DType::U16 => Dtype::U16,
        DType::I16 => Dtype::I16,
        DType::U32 => Dtype::U32,
        DType::I32 => Dtype::I32,
        DType::U64 => Dtype::U64,
        DType::I64 => Dtype::I64,
        DType::F16 => Dtype::F16,
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
        _ => Dtype::U8,
    }
}

struct Entry<'a> {
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Cow<'a, [u8]>,
}

impl<'a> Entry<'a> {
    fn new(tensor: &'a Tensor, version: u32) -> Self {
        let bytes = bytes_in_version(tensor, version);
        let shape = if bytes.len() < tensor.len() { vec![bytes.len()] } else { tensor.shape().to_vec() };
        Self { dtype: stored_type(&tensor.ty(), version), shape, bytes }
    }
}

impl View for Entry<'_> {
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        Cow::Borrowed(&self.bytes)
    }

    fn data_len(&self) -> usize {
        self.bytes.len()
    }
}
