//! Streams, generation and tokenizers.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};

use crate::arrays::{array, by_name, names, tensor, tensors};
use crate::errors::exception;

/// Call it without the interpreter's lock, which the holder of this one may want.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[pyclass(frozen, module = "qcc._native")]
pub struct Stream {
    stream: Mutex<qcc::Stream>,
    #[pyo3(get)]
    input_names: Vec<Py<PyString>>,
    #[pyo3(get)]
    output_names: Vec<Py<PyString>>,
}

impl Stream {
    pub fn new(py: Python<'_>, stream: qcc::Stream) -> Self {
        Self {
            input_names: names(py, stream.inputs()),
            output_names: names(py, stream.outputs()),
            stream: stream.into(),
        }
    }
}

#[pymethods]
impl Stream {
    fn run<'py>(&self, inputs: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyDict>> {
        let (py, inputs) = (inputs.py(), tensors(inputs)?);
        by_name(py, &self.output_names, &py.detach(|| locked(&self.stream).run(&inputs)).map_err(exception)?)
    }

    fn reset(&self, py: Python<'_>) {
        py.detach(|| locked(&self.stream).reset());
    }

    fn copy(&self, py: Python<'_>) -> PyResult<Self> {
        Ok(Self::new(py, py.detach(|| locked(&self.stream).try_clone()).map_err(exception)?))
    }

    fn state<'py>(&self, py: Python<'py>) -> PyResult<Vec<(String, Bound<'py, PyAny>)>> {
        let state = py.detach(|| locked(&self.stream).state()).map_err(exception)?;
        state.into_iter().map(|(name, tensor)| Ok((name, array(py, &tensor)?))).collect()
    }

    fn set_state(&self, py: Python<'_>, state: Vec<(String, Bound<'_, PyAny>)>) -> PyResult<()> {
        let state: Vec<_> =
            state.into_iter().map(|(name, array)| Ok((name, tensor(&array)?))).collect::<PyResult<_>>()?;
        py.detach(|| locked(&self.stream).set_state(&state)).map_err(exception)
    }
}

#[pyclass(frozen, module = "qcc._native")]
pub struct Generation(Mutex<qcc::Generation>);

impl Generation {
    pub fn new(generation: qcc::Generation) -> Self {
        Self(generation.into())
    }
}

#[pymethods]
impl Generation {
    fn __iter__(this: PyRef<'_, Self>) -> PyRef<'_, Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<u32>> {
        py.check_signals()?;
        py.detach(|| locked(&self.0).next()).transpose().map_err(exception)
    }
}

/// Text to tokens and back, as a `tokenizer.json` describes.
#[pyclass(frozen, module = "qcc._native")]
pub struct Tokenizer(qcc::Tokenizer);

#[pymethods]
impl Tokenizer {
    #[new]
    fn new(path: PathBuf) -> PyResult<Self> {
        qcc::Tokenizer::open(path).map(Self).map_err(exception)
    }

    fn encode(&self, text: &str) -> PyResult<Vec<u32>> {
        self.0.encode(text).map_err(exception)
    }

    fn decode(&self, tokens: Vec<u32>) -> PyResult<String> {
        self.0.decode(&tokens).map_err(exception)
    }

    /// The special tokens that end a text or a turn.
    #[getter]
    fn end_tokens(&self) -> Vec<u32> {
        self.0.end_tokens()
    }
}
