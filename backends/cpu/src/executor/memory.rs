//! The values of one executor: their sizes, and their bytes.

use qcc_ir::{OpError, Tensor, TensorType, check_memory};
use qcc_kernels::pool::Scratch;

use crate::plan::{Place, Placed, Plan};
use crate::sizes::Entry;

/// Room for one result at a time. It only grows.
#[derive(Default)]
pub(super) struct Buffer {
    scratch: Scratch,
    capacity: usize,
}

impl Buffer {
    /// The first `len` bytes. Growing loses what the buffer held.
    pub fn room(&mut self, len: usize) -> Result<&mut [u8], OpError> {
        if len > self.capacity {
            // Sizes that creep up, as a text's does, would otherwise need fresh pages in every run.
            let capacity = len.max(self.capacity + self.capacity / 2);
            *self = Self::default();
            check_memory(capacity)?;
            let scratch = Scratch::try_new(capacity).ok_or(OpError::OutOfMemory { bytes: capacity })?;
            *self = Self { scratch, capacity };
        }
        Ok(self.scratch.slice(len))
    }

    /// Puts `tail` after the first `len` bytes, which stay.
    pub fn append(&mut self, len: usize, tail: &[u8]) -> Result<(), OpError> {
        let total = len + tail.len();
        if total > self.capacity {
            let mut larger = Self::default();
            larger.room(total.max(2 * self.capacity))?[..len].copy_from_slice(self.scratch.view(len));
            *self = larger;
        }
        self.scratch.slice(total)[len..].copy_from_slice(tail);
        Ok(())
    }

    pub fn bytes(&self, len: usize) -> &[u8] {
        self.scratch.view(len)
    }
}

/// An input that lies at the start of a buffer, where the last run left it.
#[derive(Clone)]
pub(super) struct Kept {
    pub buffer: usize,
    pub entry: Entry,
}

pub(super) struct Memory {
    pub entries: Vec<Entry>,
    /// Whether each entry differs from the last run's.
    changed: Vec<bool>,
    has_changes: bool,
    pub buffers: Vec<Buffer>,
    /// For each input.
    pub kept: Vec<Option<Kept>>,
}

impl Memory {
    /// Memory in which every value counts as changed.
    pub fn new(plan: &Plan) -> Self {
        let buffers = (0..plan.buffer_count).map(|_| Buffer::default()).collect();
        Self {
            entries: plan.entries.clone(),
            changed: vec![true; plan.entries.len()],
            has_changes: true,
            buffers,
            kept: vec![None; plan.inputs.len()],
        }
    }

    pub fn any_changed(&self, numbers: impl IntoIterator<Item = usize>) -> bool {
        self.has_changes && numbers.into_iter().any(|number| self.changed[number])
    }

    pub fn mark_changed(&mut self, number: usize) {
        self.changed[number] = true;
        self.has_changes = true;
    }

    /// For the end of a run. One that fails leaves its changes for the next to act on.
    pub fn forget_changes(&mut self) {
        if std::mem::take(&mut self.has_changes) {
            self.changed.fill(false);
        }
    }

    pub fn set_type(&mut self, number: usize, ty: TensorType) {
        if self.entries[number].ty.shape != ty.shape {
            self.entries[number] = Entry::new(ty, None);
            self.mark_changed(number);
        }
    }

    /// `from` must have a fixed shape, of the same rank.
    pub fn copy_shape(&mut self, from: usize, to: usize) {
        let [source, entry] = self.entries.get_disjoint_mut([from, to]).expect("they are two values");
        if entry.ty.shape != source.ty.shape {
            entry.ty.shape.clone_from_slice(&source.ty.shape);
            entry.bytes = source.bytes / source.ty.elem.dtype().size() * entry.ty.elem.dtype().size();
            entry.known = None;
            self.mark_changed(to);
        }
    }

    pub fn set_shape(&mut self, number: usize, shape: &[usize]) {
        let ty = &self.entries[number].ty;
        if !has_shape(ty, shape) {
            self.set_type(number, ty.with_shape(shape));
        }
    }

    pub fn set_known(&mut self, number: usize, tensor: Tensor) {
        if self.entries[number].known.as_ref() != Some(&tensor) {
            self.entries[number].known = Some(tensor);
            self.mark_changed(number);
        }
    }

    fn held<'a>(&'a self, place: &'a Place, inputs: &'a [Tensor]) -> Option<&'a Tensor> {
        match place {
            Place::Input(index) => Some(&inputs[*index]).filter(|_| self.kept[*index].is_none()),
            Place::Constant(tensor) => Some(tensor),
            Place::Known(number) => self.entries[*number].known.as_ref(),
            Place::Buffer(_) => None,
        }
    }

    pub fn bytes<'a>(&'a self, value: &'a Placed, inputs: &'a [Tensor]) -> &'a [u8] {
        let buffer = match value.place {
            Place::Buffer(buffer) => Some(buffer),
            Place::Input(index) => self.kept[index].as_ref().map(|kept| kept.buffer),
            _ => None,
        };
        match buffer {
            Some(buffer) => self.buffers[buffer].bytes(self.entries[value.number].bytes),
            None => self.held(&value.place, inputs).map_or(&[], Tensor::bytes),
        }
    }

    pub fn tensor(&self, value: &Placed, inputs: &[Tensor]) -> Result<Tensor, OpError> {
        let ty = &self.entries[value.number].ty;
        let held = self.held(&value.place, inputs);
        if let Some(tensor) = held.filter(|tensor| has_shape(ty, tensor.shape()) && *tensor.elem() == ty.elem) {
            return Ok(tensor.clone());
        }
        let unknown = || OpError::Unsupported(format!("a tensor whose shape stays {}", ty.shape_text()));
        Tensor::from_bytes(ty.elem.clone(), &ty.fixed_shape().ok_or_else(unknown)?, self.bytes(value, inputs))
    }
}

fn has_shape(ty: &TensorType, shape: &[usize]) -> bool {
    ty.rank() == shape.len() && ty.shape.iter().zip(shape).all(|(dim, &size)| dim.is(size))
}
