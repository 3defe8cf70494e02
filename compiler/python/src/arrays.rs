//! NumPy arrays as tensors, and back.

use std::sync::Arc;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyByteArray, PyDict, PyString, PyTuple, PyType};
use qcc::ir::DType;
use qcc::{Port, Tensor};

use crate::errors::exception;

/// Each type as NumPy's `dtype.str` spells it.
const TYPES: [(DType, &str); 12] = [
    (DType::F32, "<f4"),
    (DType::I64, "<i8"),
    (DType::U8, "|u1"),
    (DType::I8, "|i1"),
    (DType::I32, "<i4"),
    (DType::F64, "<f8"),
    (DType::F16, "<f2"),
    (DType::Bool, "|b1"),
    (DType::I16, "<i2"),
    (DType::U16, "<u2"),
    (DType::U32, "<u4"),
    (DType::U64, "<u8"),
];

/// An array's `dtype.str`, its shape and its bytes.
pub type Encoded = (PyBackedStr, Vec<usize>, PyBackedBytes);

fn ndarray(py: Python<'_>) -> PyResult<&Bound<'_, PyType>> {
    static NDARRAY: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    NDARRAY.import(py, "numpy", "ndarray")
}

fn known_type(name: &str) -> Option<DType> {
    TYPES.iter().find(|(_, own)| *own == name).map(|&(dtype, _)| dtype)
}

pub fn decoded((name, shape, bytes): Encoded) -> qcc::Result<Tensor> {
    let unknown = || qcc::Error::data(format!("an array of the type `{name}` cannot be a model's input"));
    let all = 0..bytes.len();
    Tensor::from_shared(known_type(&name).ok_or_else(unknown)?, &shape, Arc::new(bytes), all).map_err(qcc::Error::data)
}

/// A copy of anything that NumPy or PyTorch takes for an array.
pub fn tensor(values: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    let py = values.py();
    if values.get_type().is(ndarray(py)?) {
        let name: PyBackedStr = values.getattr(intern!(py, "dtype"))?.getattr(intern!(py, "str"))?.extract()?;
        if known_type(&name).is_some() {
            let shape = values.getattr(intern!(py, "shape"))?.extract()?;
            return decoded((name, shape, values.call_method0(intern!(py, "tobytes"))?.extract()?)).map_err(exception);
        }
    }
    decoded(py.import("qcc.arrays")?.call_method1("encode", (values,))?.extract()?).map_err(exception)
}

pub fn tensors(arrays: &Bound<'_, PyTuple>) -> PyResult<Vec<Tensor>> {
    arrays.iter().map(|array| tensor(&array)).collect()
}

pub fn array<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
    static DTYPES: PyOnceLock<Vec<Py<PyAny>>> = PyOnceLock::new();
    let dtypes = DTYPES.get_or_try_init(py, || {
        let numpy = py.import("numpy")?;
        TYPES.iter().map(|(_, name)| numpy.call_method1("dtype", (name,)).map(Bound::unbind)).collect()
    })?;
    let position = TYPES.iter().position(|(dtype, _)| *dtype == tensor.dtype());
    let position = position.ok_or_else(|| exception(qcc::Error::data(format!("NumPy has no {}", tensor.dtype()))))?;
    ndarray(py)?.call1((PyTuple::new(py, tensor.shape())?, &dtypes[position], PyByteArray::new(py, tensor.bytes())))
}

pub fn names(py: Python<'_>, ports: &[Port]) -> Vec<Py<PyString>> {
    ports.iter().map(|port| PyString::intern(py, &port.name).unbind()).collect()
}

pub fn by_name<'py>(py: Python<'py>, names: &[Py<PyString>], tensors: &[Tensor]) -> PyResult<Bound<'py, PyDict>> {
    let arrays = PyDict::new(py);
    for (name, tensor) in names.iter().zip(tensors) {
        arrays.set_item(name, array(py, tensor)?)?;
    }
    Ok(arrays)
}
