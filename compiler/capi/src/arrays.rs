//! The caller's arrays, in and out.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use qcc::ir::diagnostic::{listed, quoted};
use qcc::{Port, Tensor};

use crate::pointers::{many, many_mut};
use crate::ports::{Ports, dtype};
use crate::status::{QccStatus, Result};

/// The most axes that an array has.
pub const QCC_MAX_RANK: usize = 12;
const _: () = assert!(QCC_MAX_RANK >= qcc::ir::limits::MAX_RANK);

/// One input of a run. For a port of fixed shape, set `data` and `size`, and leave the rest zero.
#[repr(C)]
pub struct QccInput {
    /// The values, in row-major order.
    pub data: *const c_void,
    /// Their size in bytes, which must be exactly what the type and the shape need.
    pub size: usize,
    /// A `QccType`, or 0 for the port's. Another type is converted, and floats are put on a quantized port's grid.
    pub dtype: u32,
    /// The number of axes in `shape`.
    pub rank: usize,
    /// The size of each axis, or null for the port's shape.
    pub shape: *const i64,
}

/// The place for one output of a run. Set `data` and `capacity`; the run sets the rest.
#[repr(C)]
pub struct QccOutput {
    /// Where the values go, in the port's type and in row-major order.
    pub data: *mut c_void,
    /// How many bytes there is room for.
    pub capacity: usize,
    /// How many the output has.
    pub size: usize,
    /// Its number of axes.
    pub rank: usize,
    /// The size of each.
    pub shape: [i64; QCC_MAX_RANK],
}

fn check_count(ports: &Ports, count: usize, kind: &str) -> Result<()> {
    if count == ports.own.len() {
        return Ok(());
    }
    let names = listed(ports.own.iter().map(|port| &port.name));
    Err(QccStatus::BadData.because(format!("{count} {kind} were given, but the {kind} are {names}")))
}

/// Copies of the inputs. So an output may be written over an input.
pub(crate) unsafe fn read_inputs(ports: &Ports, inputs: *const QccInput, count: usize) -> Result<Vec<Tensor>> {
    check_count(ports, count, "inputs")?;
    // SAFETY: the caller vouches for the array.
    let inputs = unsafe { many(inputs, count, "inputs") }?;
    let mut tensors = Vec::with_capacity(count);
    for (input, port) in inputs.iter().zip(&ports.own) {
        // SAFETY: and for what its entries point to.
        let tensor = unsafe { input.read(port) };
        tensors.push(tensor.map_err(|it| it.status.because(format!("input {}: {}", quoted(&port.name), it.message)))?);
    }
    Ok(tensors)
}

impl QccInput {
    unsafe fn read(&self, port: &Port) -> Result<Tensor> {
        let misfit = |cause: String| QccStatus::BadData.because(cause);
        let dtype = match self.dtype {
            0 => port.ty.elem.dtype(),
            code => dtype(code).ok_or_else(|| misfit(format!("{code} is not a QccType")))?,
        };
        let shape = if self.shape.is_null() {
            port.ty
                .fixed_shape()
                .ok_or_else(|| misfit(format!("it takes {}, so give a shape", port.ty.shape_text())))?
        } else if self.rank != port.ty.rank() {
            return Err(misfit(format!("the rank is {}, but it takes {}", self.rank, port.ty.shape_text())));
        } else {
            // SAFETY: the caller vouches for `rank` sizes.
            let sizes = unsafe { many(self.shape, self.rank, "shape") }?;
            let shape: std::result::Result<_, _> = sizes.iter().map(|&size| usize::try_from(size)).collect();
            shape.map_err(|_| misfit(format!("{sizes:?} is not a shape")))?
        };
        if shape.iter().try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size)) != Some(self.size) {
            return Err(misfit(format!("{} bytes are not an array of {dtype} with the shape {shape:?}", self.size)));
        }
        // SAFETY: the caller vouches for `size` bytes.
        let bytes = unsafe { many(self.data.cast::<u8>(), self.size, "data") }?;
        let elem = if dtype == port.ty.elem.dtype() { port.ty.elem.clone() } else { dtype.into() };
        Tensor::from_bytes(elem, &shape, bytes).map_err(|cause| misfit(cause.to_string()))
    }
}

/// The caller's outputs, checked before a run so that a stream does not move on in vain.
pub(crate) struct Outputs<'a> {
    ports: &'a Ports,
    places: &'a mut [MaybeUninit<QccOutput>],
}

impl<'a> Outputs<'a> {
    /// Each `data` must be null or hold `capacity` bytes, until the result is dropped.
    pub unsafe fn new(ports: &'a Ports, outputs: *mut QccOutput, count: usize) -> Result<Self> {
        check_count(ports, count, "outputs")?;
        // SAFETY: the caller vouches for the array.
        let outputs = Self { ports, places: unsafe { many_mut(outputs.cast(), count, "outputs") }? };
        for (index, port) in ports.own.iter().enumerate() {
            let (data, capacity) = outputs.buffer(index);
            if data.is_null() && capacity > 0 {
                return Err(QccStatus::BadArgument.because(format!("output {}: `data` is null", quoted(&port.name))));
            }
        }
        Ok(outputs)
    }

    fn buffer(&self, index: usize) -> (*mut c_void, usize) {
        let output = self.places[index].as_ptr();
        // SAFETY: the caller sets these two fields, though maybe no others.
        unsafe { ((*output).data, (*output).capacity) }
    }

    pub fn write(self, tensors: &[Tensor]) -> Result<()> {
        let mut too_small = None;
        for (index, tensor) in tensors.iter().enumerate() {
            let (data, capacity) = self.buffer(index);
            let size = tensor.bytes().len();
            let shape = std::array::from_fn(|axis| tensor.shape().get(axis).map_or(0, |&size| size as i64));
            self.places[index].write(QccOutput { data, capacity, size, rank: tensor.rank(), shape });
            if capacity < size {
                let name = quoted(&self.ports.own[index].name);
                too_small.get_or_insert(format!("output {name} has {size} bytes, but its buffer holds {capacity}"));
            }
        }
        if let Some(message) = too_small {
            return Err(QccStatus::TooSmall.because(message));
        }
        for (index, tensor) in tensors.iter().enumerate() {
            // SAFETY: `new` was promised `capacity` bytes there, and these are no more.
            let buffer =
                unsafe { many_mut(self.buffer(index).0.cast::<MaybeUninit<u8>>(), tensor.bytes().len(), "data") }?;
            buffer.write_copy_of_slice(tensor.bytes());
        }
        Ok(())
    }
}
