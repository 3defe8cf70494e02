//! The back ends, passes, stages and operators that are known by name.

use std::path::Path;
use std::sync::Arc;

use qcc_backend::{Backend, Reference};
use qcc_cpu::{Cpu, Isa};
use qcc_ir::{Operator, Registry};
use qcc_passes::{Pass, Pipeline};

#[cfg(feature = "quantize")]
use crate::quantize::{Stage, stages::Stages};
use crate::{LoadOptions, Model, Progress, Session, SessionOptions};
use qcc_ir::diagnostic::{Error, Result, listed, quoted};

/// Where every job starts. It knows qcc's own back ends, passes and operators, and any that are added to it.
///
/// Give one to [`cli::main`](crate::cli::main) to get the whole command line with your additions.
#[derive(Clone)]
pub struct Compiler {
    isa: Isa,
    /// The first is the default.
    backends: Vec<Arc<dyn Backend>>,
    passes: Pipeline,
    #[cfg(feature = "quantize")]
    stages: Stages,
    operators: Registry,
    progress: Progress,
}

fn own_backends(isa: Isa) -> Vec<Arc<dyn Backend>> {
    vec![
        Arc::new(Cpu::new(isa)),
        Arc::new(Reference),
        #[cfg(feature = "cuda")]
        Arc::new(qcc_cuda::Cuda::gpu()),
        #[cfg(feature = "cuda")]
        Arc::new(qcc_cuda::Cuda::emulated()),
    ]
}

impl Default for Compiler {
    fn default() -> Self {
        let isa = Isa::best();
        Self {
            isa,
            backends: own_backends(isa),
            passes: Pipeline::builtin(),
            #[cfg(feature = "quantize")]
            stages: Stages::default(),
            operators: qcc_formats::operators(),
            progress: Progress::default(),
        }
    }
}

impl Compiler {
    /// A compiler with only qcc's own parts, which reports no progress.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a back end for `--backend` and `--target`. It replaces one of the same name.
    #[must_use]
    pub fn with_backend(mut self, backend: impl Backend + 'static) -> Self {
        self.register(Arc::new(backend));
        self
    }

    /// Adds a pass for `qcc opt --passes`.
    #[must_use]
    pub fn with_pass(self, pass: impl Pass + Send + Sync + 'static) -> Self {
        Self { passes: self.passes.with(pass), ..self }
    }

    /// Adds an operator that `.qir` and `.qcm` files may hold. `prototype` has the default of each attribute.
    #[must_use]
    pub fn with_operator(mut self, prototype: impl Operator + Clone) -> Self {
        self.operators.register(prototype);
        self
    }

    /// Makes the `cpu` back end use this instruction set, in place of the best that the processor has.
    #[must_use]
    pub fn with_isa(mut self, isa: Isa) -> Self {
        own_backends(isa).into_iter().filter(|own| own.name() == "cpu").for_each(|cpu| self.register(cpu));
        Self { isa, ..self }
    }

    /// Says where progress and warnings go.
    #[must_use]
    pub fn with_progress(self, progress: Progress) -> Self {
        Self { progress, ..self }
    }

    fn register(&mut self, backend: Arc<dyn Backend>) {
        match self.backends.iter_mut().find(|known| known.name() == backend.name()) {
            Some(known) => *known = backend,
            None => self.backends.push(backend),
        }
    }

    /// The back end called `name`.
    pub fn backend(&self, name: &str) -> Result<&Arc<dyn Backend>> {
        self.backends.iter().find(|backend| backend.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            Error::options(format!("there is no back end {}", quoted(name)))
                .with_help(format!("choose from {}", listed(self.backend_names())))
        })
    }

    /// The names of the back ends. The first is the default.
    pub fn backend_names(&self) -> Vec<&str> {
        self.backends.iter().map(|backend| backend.name()).collect()
    }

    /// Every pass that is known by name.
    pub fn passes(&self) -> &Pipeline {
        &self.passes
    }

    /// Every operator that is known by name.
    pub fn operators(&self) -> &Registry {
        &self.operators
    }

    pub(crate) fn isa(&self) -> Isa {
        self.isa
    }

    pub(crate) fn progress(&self) -> &Progress {
        &self.progress
    }

    /// Reads an `.onnx`, `.tflite`, `.qir` or `.qcm` file.
    pub fn load(&self, path: impl AsRef<Path>, options: &LoadOptions) -> Result<Model> {
        Model::load_with(path.as_ref(), options, &self.operators)
    }

    /// Reads the contents of such a file, as [`Model::from_bytes`] does.
    pub fn load_bytes(&self, bytes: impl AsRef<[u8]> + Send + Sync + 'static, options: &LoadOptions) -> Result<Model> {
        Model::from_bytes_with(Arc::new(bytes), options, &self.operators)
    }

    /// Makes `model` ready to run.
    pub fn session(&self, model: &Model, options: &SessionOptions) -> Result<Session> {
        Session::with_compiler(self, model, options)
    }
}

#[cfg(feature = "quantize")]
impl Compiler {
    /// Adds a stage of quantizing just before the one called `name`.
    pub fn with_stage_before(mut self, name: &str, stage: impl Stage + 'static) -> Result<Self> {
        self.stages.insert(self.stages.position(name)?, stage)?;
        Ok(self)
    }

    /// Adds a stage of quantizing just after the one called `name`.
    pub fn with_stage_after(mut self, name: &str, stage: impl Stage + 'static) -> Result<Self> {
        self.stages.insert(self.stages.position(name)? + 1, stage)?;
        Ok(self)
    }

    /// The stages of quantizing, in order.
    pub fn stages(&self) -> impl Iterator<Item = &dyn Stage> {
        self.stages.iter()
    }

    pub(crate) fn stage_list(&self) -> &Stages {
        &self.stages
    }
}
