//! A loaded model and its session.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyByteArray;
use qcc::ir::DType;
use qcc::{ErrorKind, LoadOptions, Model, Session, SessionOptions, Tensor};

use crate::errors::exception;
use crate::observer::observed;

/// The name of the element type, such as `f32`, the shape and the bytes.
type Array<Bytes> = (String, Vec<usize>, Bytes);

#[pyclass(frozen, module = "qcc._native")]
pub struct Loaded {
    model: Model,
    session: Session,
}

#[pymethods]
impl Loaded {
    #[new]
    fn new(py: Python<'_>, path: PathBuf, backend: Option<String>, threads: Option<usize>) -> PyResult<Self> {
        let options = backend.into_iter().fold(SessionOptions::default(), SessionOptions::backend);
        let options = threads.into_iter().fold(options, SessionOptions::threads);
        let load = |compiler: qcc::Compiler| {
            let model = compiler.load(path, &LoadOptions::default())?;
            Ok(Self { session: compiler.session(&model, &options)?, model })
        };
        observed(py, load)?.map_err(exception)
    }

    fn summary(&self) -> String {
        serde_json::json!(self.model.summary()).to_string()
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.model.save(path)).map_err(exception)
    }

    fn run<'py>(
        &self,
        py: Python<'py>,
        inputs: Vec<Array<PyBackedBytes>>,
    ) -> PyResult<Vec<Array<Bound<'py, PyByteArray>>>> {
        let outputs = py.detach(|| self.session.run(&inputs.iter().map(tensor).collect::<qcc::Result<Vec<_>>>()?));
        let array = |output: &Tensor| {
            (output.dtype().name().into(), output.shape().into(), PyByteArray::new(py, output.bytes()))
        };
        Ok(outputs.map_err(exception)?.iter().map(array).collect())
    }
}

fn tensor((dtype, shape, bytes): &Array<PyBackedBytes>) -> qcc::Result<Tensor> {
    let unknown = || qcc::Error::new(ErrorKind::Data, format!("an array of {dtype} cannot be a model's input"));
    Ok(Tensor::from_bytes(DType::from_name(dtype).ok_or_else(unknown)?, shape, bytes)?)
}
