//! The model's file and the files beside it, and the tensors that they hold.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;
use prost::Message;
use prost::bytes::Bytes;
use qcc_ir::{DType, ElemType, OpError, Tensor, TensorType, ensure};

use crate::constants::{Origin, SharedBytes};
use crate::files::{companion, folder_of, resolved};
use crate::onnx::{elements, proto};
use qcc_ir::diagnostic::{Error, ErrorKind, Result, quoted};

#[derive(Clone)]
struct Mapping(Arc<Mmap>);

impl AsRef<[u8]> for Mapping {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

#[allow(unsafe_code)]
impl Mapping {
    fn open(path: &Path) -> std::io::Result<Self> {
        // SAFETY: qcc replaces files by renaming, so only another program could change the bytes under the mapping.
        Ok(Self(Arc::new(unsafe { Mmap::map(&File::open(path)?) }?)))
    }

    /// Gives back the memory of a part that has been copied, so that a model's weights are never held twice.
    #[cfg_attr(not(unix), allow(unused_variables))]
    fn release(&self, part: &[u8]) {
        #[cfg(unix)]
        if part.len() >= 1 << 16 && self.0.as_ptr_range().contains(&part.as_ptr()) {
            let offset = part.as_ptr().addr() - self.0.as_ptr().addr();
            // SAFETY: the mapping is a read-only view of a file, whose dropped pages come back unchanged when read.
            let _ = unsafe { self.0.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, offset, part.len()) };
        }
    }
}

struct InMemory(SharedBytes);

impl AsRef<[u8]> for InMemory {
    fn as_ref(&self) -> &[u8] {
        (*self.0).as_ref()
    }
}

/// Where a model's tensors come from.
#[derive(Default)]
pub struct Source {
    /// Absent for a model in memory.
    path: Option<PathBuf>,
    model: Option<Mapping>,
    external: RefCell<HashMap<String, Mapping>>,
}

impl Source {
    pub fn open(origin: Origin<'_>) -> Result<(Self, proto::Model)> {
        let (source, bytes) = match origin {
            Origin::File(path) => {
                let mapping = Mapping::open(path)?;
                let source = Self { path: Some(path.into()), model: Some(mapping.clone()), ..Self::default() };
                (source, Bytes::from_owner(mapping))
            }
            Origin::Memory(bytes) => (Self::default(), Bytes::from_owner(InMemory(bytes))),
        };
        let model = proto::Model::decode(bytes).map_err(|cause| {
            Error::new(ErrorKind::Model, format!("this is not an ONNX model, or it is truncated or damaged ({cause})"))
                .with_help("copy or export the file again")
        })?;
        Ok((source, model))
    }

    /// The tensor, in the type that it is [computed](elements::computed) in.
    pub fn tensor(&self, stored: &proto::Tensor) -> Result<Tensor, OpError> {
        self.decode(stored).map_err(|cause| match cause {
            OpError::Unsupported(_) => cause,
            _ => OpError::Invalid(format!("the tensor {}: {cause}", quoted(&stored.name))),
        })
    }

    fn decode(&self, stored: &proto::Tensor) -> Result<Tensor, OpError> {
        let shape: Option<Vec<usize>> = stored.dims.iter().map(|&size| size.try_into().ok()).collect();
        let shape = shape.ok_or_else(|| OpError::Invalid(format!("{:?} is not a shape", stored.dims)))?;
        let elem = elements::computed(stored.data_type)?;
        TensorType::new(elem.clone(), &shape).check()?;
        if let Some(bits) = elem.grid().map(|grid| grid.storage().bits()) {
            let count: usize = shape.iter().product();
            let packed = self.values(stored, DType::U8, &[count.div_ceil(usize::from(8 / bits))])?;
            return unpack(packed.bytes(), bits, elem, &shape);
        }
        if stored.data_type == elements::BFLOAT16 {
            let halves = self.values(stored, DType::U16, &shape)?;
            let widened = halves.as_slice::<u16>()?.iter().map(|&bits| half::bf16::from_bits(bits).to_f32());
            return Ok(Tensor::from_vec(&shape, widened.collect()));
        }
        self.values(stored, elements::dtype(stored.data_type)?, &shape)?.converted(elem)
    }

    fn values(&self, stored: &proto::Tensor, dtype: DType, shape: &[usize]) -> Result<Tensor, OpError> {
        if stored.data_location == 1 {
            return self.external_values(stored, dtype, shape);
        }
        if let Some(raw) = stored.raw_data.as_ref().filter(|raw| !raw.is_empty()) {
            let tensor = Tensor::from_bytes(dtype, shape, raw);
            self.model.iter().for_each(|mapping| mapping.release(raw));
            return tensor;
        }
        let small = || stored.int32_data.iter().map(|&x| x.into()).collect::<Vec<i64>>();
        match dtype {
            DType::F32 => Tensor::from_f32(dtype, shape, &stored.float_data),
            DType::F64 => Tensor::from_f64(dtype, shape, &stored.double_data),
            DType::I64 => Tensor::from_i64(dtype, shape, &stored.int64_data),
            DType::U32 | DType::U64 => Tensor::from_i64(dtype, shape, bytemuck::cast_slice(&stored.uint64_data)),
            DType::F16 => Tensor::from_i64(DType::U16, shape, &small())?.with_elem(dtype),
            _ => Tensor::from_i64(dtype, shape, &small()),
        }
    }

    fn external_values(&self, stored: &proto::Tensor, dtype: DType, shape: &[usize]) -> Result<Tensor, OpError> {
        let entry = |key: &str| stored.external_data.iter().find(|entry| entry.key == key).map(|entry| &*entry.value);
        let number = |key: &str, default: usize| {
            entry(key).map_or(Ok(default), |text| {
                text.parse().map_err(|_| OpError::mismatch(format!("its {key}"), "a number", quoted(text)))
            })
        };
        let location = entry("location").unwrap_or_default();
        let mapping = self.external_file(location)?;
        let (start, length) = (number("offset", 0)?, number("length", shape.iter().product::<usize>() * dtype.size())?);
        let (end, size) = (start.saturating_add(length), mapping.0.len());
        ensure!(end <= size, "it ends at byte {end} of {}, which is truncated to {size}", quoted(location));
        let tensor = Tensor::from_shared(dtype, shape, Arc::new(mapping.clone()), start..end)?;
        // Values that were not aligned have been copied.
        mapping.release(&mapping.0[start..end]);
        Ok(tensor)
    }

    fn external_file(&self, location: &str) -> Result<Mapping, OpError> {
        if let Some(mapping) = self.external.borrow().get(location) {
            return Ok(mapping.clone());
        }
        let shown = quoted(location);
        ensure!(
            stays_inside(location),
            "its values are in {shown}, which is outside the model's folder; move them beside it"
        );
        let Some(model) = &self.path else {
            return Err(OpError::Invalid(format!("its values are in {shown}; load the model by its path")));
        };
        let path = companion(model, location);
        ensure!(path.is_file(), "its values are in {shown}, which is not there; copy that file beside the model");
        ensure!(!links_outside(model, &path), "its values are in {shown}, which links outside the model's folder");
        let mapping =
            Mapping::open(&path).map_err(|cause| OpError::Invalid(format!("cannot read {shown}: {cause}")))?;
        self.external.borrow_mut().insert(location.into(), mapping.clone());
        Ok(mapping)
    }
}

/// Download caches link a model and its data to one folder elsewhere, so the model's real folder counts too.
fn links_outside(model: &Path, path: &Path) -> bool {
    let folders = [resolved(folder_of(model)), folder_of(&resolved(model)).into()];
    !path.canonicalize().is_ok_and(|real| folders.iter().any(|folder| real.starts_with(folder)))
}

fn stays_inside(location: &str) -> bool {
    Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

/// The files that the model at `path` keeps tensors in. A model that does not open has none.
pub fn external_files(path: &Path) -> Vec<PathBuf> {
    let Ok((_, model)) = Source::open(Origin::File(path)) else { return Vec::new() };
    let mut tensors: Vec<_> = model.graph.iter().flat_map(|graph| &graph.initializer).collect();
    let mut nodes: Vec<_> = model.graph.iter().flat_map(|graph| &graph.node).collect();
    nodes.extend(model.functions.iter().flat_map(|function| &function.node));
    while let Some(node) = nodes.pop() {
        for attribute in &node.attribute {
            tensors.extend(attribute.t.as_deref());
            if let Some(branch) = &attribute.g {
                tensors.extend(&branch.initializer);
                nodes.extend(&branch.node);
            }
        }
    }
    let entries =
        tensors.into_iter().filter(|tensor| tensor.data_location == 1).flat_map(|tensor| &tensor.external_data);
    let locations: BTreeSet<_> = entries.filter(|entry| entry.key == "location").map(|entry| &*entry.value).collect();
    locations.into_iter().filter(|location| stays_inside(location)).map(|location| companion(path, location)).collect()
}

/// Spreads integers of `bits` bits, lowest first, to a byte each.
pub fn unpack(packed: &[u8], bits: u8, elem: ElemType, shape: &[usize]) -> Result<Tensor, OpError> {
    let is_signed = elem.dtype() == DType::I8;
    let fields = packed.iter().flat_map(|byte| (1..=8 / bits).map(move |field| byte << (8 - field * bits)));
    let values = fields.map(|top| if is_signed { (top as i8 >> (8 - bits)) as u8 } else { top >> (8 - bits) });
    Tensor::from_bytes(elem, shape, &values.take(shape.iter().product()).collect::<Vec<_>>())
}
