//! Memory of the caller's that outputs are written into.

use qcc_ir::diagnostic::{Error, Result, listed, quoted};
use qcc_ir::{DType, Element, Tensor};

use super::Session;

/// The place for one output of [`Session::run_into`]. It may be longer than the output, whose values go at its start.
pub struct Buffer<'a> {
    bytes: &'a mut [u8],
    dtype: Option<DType>,
    shape: Vec<usize>,
}

impl<'a> Buffer<'a> {
    /// For an output whose elements are held as `T`.
    pub fn new<T: Element>(values: &'a mut [T]) -> Self {
        Self { bytes: bytemuck::cast_slice_mut(values), dtype: Some(T::DTYPE), shape: Vec::new() }
    }

    /// For an output of any type, as bytes. A boolean is one byte.
    pub fn untyped(bytes: &'a mut [u8]) -> Self {
        Self { bytes, dtype: None, shape: Vec::new() }
    }

    /// The shape of the last run's output, even if the buffer was too short for it.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn misfit(&self, output: &Tensor) -> Option<String> {
        let size = output.dtype().size();
        match self.dtype {
            Some(dtype) if dtype != output.dtype() => Some(format!("is {}, but its buffer is {dtype}", output.dtype())),
            _ if self.bytes.len() < output.bytes().len() => {
                Some(format!("has {} values, but its buffer holds {}", output.len(), self.bytes.len() / size))
            }
            _ => None,
        }
    }
}

impl Session {
    /// Writes to no buffer unless all of them fit.
    pub(super) fn fill(&self, buffers: &mut [Buffer<'_>], outputs: &[Tensor]) -> Result<()> {
        let names = self.model.graph().outputs().iter().map(|output| &output.name);
        if buffers.len() != outputs.len() {
            let cause = format!("{} buffers were given, but the outputs are {}", buffers.len(), listed(names));
            return Err(self.model.blame(Error::data(cause)));
        }
        for (buffer, output) in buffers.iter_mut().zip(outputs) {
            output.shape().clone_into(&mut buffer.shape);
        }
        for ((buffer, output), name) in buffers.iter().zip(outputs).zip(names) {
            if let Some(misfit) = buffer.misfit(output) {
                return Err(self.model.blame(Error::data(format!("output {} {misfit}", quoted(name)))));
            }
        }
        for (buffer, output) in buffers.iter_mut().zip(outputs) {
            buffer.bytes[..output.bytes().len()].copy_from_slice(output.bytes());
        }
        Ok(())
    }
}
