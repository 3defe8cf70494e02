//! A loaded model and its session.

use std::borrow::Cow;
use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyDict, PyString, PyTuple};
use qcc::{Compiler, Error, Format, GenerateOptions, LoadOptions, Model, Session};

use crate::arrays::{by_name, names, tensors};
use crate::errors::exception;
use crate::keywords::{Keywords, one_of};
use crate::observer::observed;
use crate::options::set;
use crate::stream::{Generation, Stream};

/// Where a model comes from.
#[derive(FromPyObject)]
pub enum Source {
    Loaded(Py<Loaded>),
    Bytes(PyBackedBytes),
    File(PathBuf),
}

impl Source {
    pub fn load(&self, compiler: &Compiler, options: Option<&LoadOptions>) -> qcc::Result<Model> {
        let plain = LoadOptions::default();
        match (self, options) {
            (Self::Loaded(loaded), None) => Ok(loaded.get().model.clone()),
            (Self::Loaded(loaded), Some(options)) => {
                compiler.load_bytes(loaded.get().model.to_bytes(Format::Qcm)?, options)
            }
            (Self::Bytes(bytes), _) => compiler.load_bytes(bytes.to_vec(), options.unwrap_or(&plain)),
            (Self::File(path), _) => compiler.load(path, options.unwrap_or(&plain)),
        }
    }
}

#[pyclass(frozen, module = "qcc._native")]
pub struct Loaded {
    model: Model,
    session: Session,
    output_names: Vec<Py<PyString>>,
}

#[pymethods]
impl Loaded {
    #[new]
    fn new(py: Python<'_>, source: Source, mut keywords: Keywords) -> PyResult<Self> {
        let (model, session) = observed(py, keywords.switch("quiet").map_err(exception)?, |progress| {
            let (compiler, options) = keywords.running(Compiler::new().with_progress(progress))?;
            let (loading, state) = (keywords.loading()?, keywords.state()?);
            keywords.finish("run")?;
            let model = source.load(&compiler, loading.as_ref())?.with_state(state)?;
            compiler.session(&model, &options).map(|session| (model, session))
        })?;
        Ok(Self { output_names: names(py, &session.outputs()), model, session })
    }

    fn summary(&self) -> String {
        serde_json::json!(self.model.summary()).to_string()
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        observed(py, false, |progress| self.model.save_with(path, &progress))
    }

    fn to_bytes(&self, py: Python<'_>, format: &str) -> PyResult<Cow<'static, [u8]>> {
        let unknown = |help| Error::options(format!("there is no format `{format}`")).with_help(help);
        let format = one_of(Format::ALL, Format::name)(format.trim_start_matches('.')).map_err(unknown);
        py.detach(|| self.model.to_bytes(format?)).map(Cow::Owned).map_err(exception)
    }

    fn run<'py>(&self, inputs: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyDict>> {
        let (py, inputs) = (inputs.py(), tensors(inputs)?);
        by_name(py, &self.output_names, &py.detach(|| self.session.run(&inputs)).map_err(exception)?)
    }

    fn stream(&self, py: Python<'_>) -> PyResult<Stream> {
        Ok(Stream::new(py, py.detach(|| self.session.stream()).map_err(exception)?))
    }

    fn generate(
        &self,
        py: Python<'_>,
        prompt: Vec<u32>,
        end_tokens: Vec<u32>,
        mut keywords: Keywords,
    ) -> PyResult<Generation> {
        let start = || {
            let mut options = GenerateOptions::default().end_tokens(end_tokens);
            set!(options.max_tokens(keywords.get("max_tokens")?));
            set!(options.temperature(keywords.get("temperature")?));
            set!(options.seed(keywords.get("seed")?));
            self.session.generate(&prompt, &options)
        };
        py.detach(start).map(Generation::new).map_err(exception)
    }
}
