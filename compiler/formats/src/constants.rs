//! Constants as `.qir` and `.qcm` files store them, and mapping the files that hold them.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use qcc_ir::{ElemType, OpError, Storage, Tensor, TensorType};

use crate::packing::{pack, packed_len, unpack};
use qcc_ir::diagnostic::{InFile, Result};

/// The bytes of a whole file, which tensors can share.
pub type SharedBytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// Where a model is read from.
pub(crate) enum Origin<'a> {
    File(&'a Path),
    Memory(SharedBytes),
}

impl Origin<'_> {
    pub fn bytes(self) -> Result<SharedBytes> {
        match self {
            Self::File(path) => map(path),
            Self::Memory(bytes) => Ok(bytes),
        }
    }
}

/// Parts of a file may be referred to many times, so a small one could describe a vast model. One that describes more
/// than this many times its own size is refused.
pub(super) const MAX_EXPANSION: usize = 64;

#[allow(unsafe_code)]
pub(super) fn map(path: &Path) -> Result<SharedBytes> {
    let file = File::open(path).in_file(path)?;
    // SAFETY: the mapping is only read, and qcc replaces a file by renaming, which leaves a mapping as it was.
    // Another program must not cut the file short while the model is in use, as with any mapped file.
    Ok(Arc::new(unsafe { memmap2::Mmap::map(&file) }.in_file(path)?))
}

/// Whether elements of this type are stored two to a byte, the first in the low half.
pub(super) fn is_packed(elem: &ElemType) -> bool {
    elem.grid().is_some_and(|grid| grid.storage().bits() <= 4)
}

/// The version of `.qir` and `.qcm` from which integers of fewer than 8 bits take just their width.
const DENSE_VERSION: u32 = 2;

/// How many bits an element takes in a `.qir` or `.qcm` file of `version`, if that is fewer than 8.
pub(super) fn packed_bits(elem: &ElemType, version: u32) -> Option<usize> {
    match version >= DENSE_VERSION {
        true => Some(usize::from(elem.grid()?.storage().bits())).filter(|&bits| bits < 8),
        false => is_packed(elem).then_some(4),
    }
}

/// A tensor's bytes in a `.qir` or `.qcm` file of `version`.
pub(super) fn bytes_in_version(tensor: &Tensor, version: u32) -> Cow<'_, [u8]> {
    packed_bits(tensor.elem(), version).map_or(tensor.bytes().into(), |bits| pack(tensor.bytes(), bits).into())
}

/// A tensor's bytes in a file that packs only halves of bytes.
pub(super) fn stored_bytes(tensor: &Tensor) -> Cow<'_, [u8]> {
    bytes_in_version(tensor, 1)
}

/// The tensor of type `ty` whose [`stored_bytes`] lie at `range` of `file`. Unless they are packed, it shares them.
pub(super) fn restore(ty: &TensorType, file: &SharedBytes, range: Range<usize>) -> Result<Tensor, OpError> {
    restore_packed(ty, packed_bits(&ty.elem, 1), file, range)
}

fn restore_packed(
    ty: &TensorType,
    bits: Option<usize>,
    file: &SharedBytes,
    range: Range<usize>,
) -> Result<Tensor, OpError> {
    ty.check()?;
    let shape = ty.fixed_shape().ok_or_else(|| OpError::mismatch("a constant's shape", "fixed", ty.shape_text()))?;
    let Some((grid, bits)) = ty.elem.grid().zip(bits) else {
        return Tensor::from_shared(ty.elem.clone(), &shape, file.clone(), range);
    };
    let (packed, count) = ((**file).as_ref().get(range).unwrap_or_default(), shape.iter().product::<usize>());
    if packed.len() != packed_len(count, bits) {
        let what = format!("the size in bytes of {}", ty.summary());
        return Err(OpError::mismatch(what, packed_len(count, bits), packed.len()));
    }
    let values = unpack(packed, bits, grid.storage().is_signed(), count);
    Tensor::from_shared(ty.elem.clone(), &shape, Arc::new(values), 0..count)
}

/// A file of constants that a graph's text refers to.
pub(super) struct ConstantFile {
    bytes: SharedBytes,
    allowance: usize,
    /// What was unpacked from each place, which a later constant may share.
    unpacked: HashMap<(Range<usize>, Storage), Tensor>,
}

impl ConstantFile {
    pub fn new(bytes: SharedBytes) -> Self {
        let allowance = (*bytes).as_ref().len().saturating_mul(MAX_EXPANSION);
        Self { bytes, allowance, unpacked: HashMap::new() }
    }

    pub fn tensor(&mut self, ty: &TensorType, range: Range<usize>) -> Result<Tensor, String> {
        let left = self.allowance.checked_sub(range.len());
        self.allowance = left.ok_or_else(|| format!("the constants are used over {MAX_EXPANSION} times each"))?;
        self.restore(ty, range).map_err(|error| error.to_string())
    }

    /// The size shows how a constant is packed, so a text whose first line was edited still reads its constants.
    fn restore(&mut self, ty: &TensorType, range: Range<usize>) -> Result<Tensor, OpError> {
        ty.check()?;
        let count = ty.element_count().unwrap_or(0);
        let dense = packed_bits(&ty.elem, DENSE_VERSION).filter(|&bits| packed_len(count, bits) == range.len());
        let bits = dense.or(packed_bits(&ty.elem, 1));
        let Some((grid, shape)) = ty.elem.grid().zip(ty.fixed_shape()).filter(|_| bits.is_some()) else {
            return restore_packed(ty, None, &self.bytes, range);
        };
        let place = (range.clone(), grid.storage());
        if let Some(twin) = self.unpacked.get(&place).filter(|twin| twin.len() == count) {
            return twin.with_elem(twin.dtype())?.reshaped(&shape)?.with_elem(grid.clone());
        }
        let tensor = restore_packed(ty, bits, &self.bytes, range)?;
        self.unpacked.insert(place, tensor.clone());
        Ok(tensor)
    }
}
