//! Running a model: one program for all sizes or, where the back end needs it, one for each input shape.

mod buffer;
mod compile;
mod fallback;
mod files;
mod generate;
mod runner;
#[cfg(feature = "quantize")]
mod samples;
mod stepper;
mod stream;
mod timing;

use std::borrow::Cow;
use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use buffer::Buffer;
use compile::Compiled;
pub(crate) use compile::clean_up;
use fallback::WithFallback;
pub use generate::{GenerateOptions, Generation};
use qcc_backend::{Backend, CompileOptions};
use qcc_cpu::Isa;
use qcc_ir::{Graph, Tensor};
use runner::Active;
pub use runner::Runner;
pub(crate) use stepper::Stepper;
pub use stream::Stream;
pub(crate) use timing::time_in_turns;
pub use timing::{Latency, Step};

use crate::model::SharedSizes;
use crate::parallel::available_threads;
use crate::{Compiler, Machine, Model, Port, Progress};
use qcc_ir::diagnostic::{Result, quoted};

/// How many programs, each for its own input shapes, are kept.
const CACHED_PROGRAMS: usize = 32;

/// Where a [`Session`] runs.
#[derive(Clone, Debug, Default)]
pub struct SessionOptions {
    backend: Option<String>,
    threads: Option<usize>,
    cpu_fallback: bool,
    spares_memory: bool,
}

impl SessionOptions {
    /// The back end's name. The default is `cpu`.
    #[must_use]
    pub fn backend(self, name: impl Into<String>) -> Self {
        Self { backend: Some(name.into()), ..self }
    }

    /// How many threads to use, within one inference or across a data set's samples. The default is one a core.
    #[must_use]
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads.max(1)), ..self }
    }

    /// Whether the CPU runs the nodes that the back end cannot, with a warning for each. By default they are refused.
    #[must_use]
    pub fn cpu_fallback(self, cpu_fallback: bool) -> Self {
        Self { cpu_fallback, ..self }
    }

    #[cfg(feature = "quantize")]
    pub(crate) fn sparing_memory(self, spares_memory: bool) -> Self {
        Self { spares_memory, ..self }
    }

    pub(crate) fn is_on_cpu(&self) -> bool {
        self.backend.as_deref().is_none_or(|name| name.eq_ignore_ascii_case("cpu"))
    }

    pub(crate) fn thread_count(&self) -> usize {
        self.threads.unwrap_or_else(available_threads)
    }
}

/// A model that is ready to run, from any number of threads.
pub struct Session {
    /// Cleaned up once, so that the programs for different shapes share the same weights.
    model: Model,
    /// The graph before that, if two input axes have one name. Cleaning up takes them to be equal, and they may not be.
    source: Option<Graph>,
    inputs: Vec<Port>,
    backend: Arc<dyn Backend>,
    isa: Isa,
    threads: usize,
    spares_memory: bool,
    progress: Progress,
    /// The most recently used first.
    programs: Mutex<VecDeque<Arc<Compiled>>>,
    idle: Mutex<Vec<Active>>,
    /// The model as streams run it, by the one output that they give, if they give only one.
    streamed: Mutex<HashMap<Option<usize>, Arc<stream::Streamed>>>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Session {
    /// A session on the CPU. [`Compiler::session`] takes options.
    pub fn new(model: &Model) -> Result<Self> {
        Compiler::new().session(model, &SessionOptions::default())
    }

    pub(crate) fn with_compiler(compiler: &Compiler, model: &Model, options: &SessionOptions) -> Result<Self> {
        let mut backend = compiler.backend(options.backend.as_deref().unwrap_or(compiler.backend_names()[0]))?.clone();
        if options.cpu_fallback {
            backend = Arc::new(WithFallback { preferred: backend, cpu: compiler.backend("cpu")?.clone() });
        }
        let graph = clean_up(model.graph().clone(), &backend.rules()).map_err(|error| model.blame(error))?;
        Ok(Self {
            model: model.with_graph(graph),
            source: Some(model.graph()).filter(|graph| !SharedSizes::of(graph).is_empty()).cloned(),
            inputs: model.inputs(),
            backend,
            isa: compiler.isa(),
            threads: options.thread_count(),
            spares_memory: options.spares_memory,
            progress: compiler.progress().without_repeats(),
            programs: Mutex::default(),
            idle: Mutex::default(),
            streamed: Mutex::default(),
        })
    }

    /// A session like this one, for another form of its model. The two share packed weights.
    fn sibling(&self, graph: Graph) -> Result<Self> {
        let model = self.model.with_graph(clean_up(graph, &self.backend.rules())?);
        Ok(Self {
            source: None,
            inputs: model.inputs(),
            model,
            backend: self.backend.clone(),
            progress: self.progress.clone(),
            programs: Mutex::default(),
            idle: Mutex::default(),
            streamed: Mutex::default(),
            ..*self
        })
    }

    /// The model's inputs, in order.
    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    /// The model's outputs, in order.
    pub fn outputs(&self) -> Vec<Port> {
        self.model.outputs()
    }

    /// What the session runs on.
    pub fn machine(&self) -> Machine {
        Machine::new(self.backend.name(), self.isa.name(), self.threads)
    }

    /// The outputs for one tensor an input. Tensors of another type are converted, if no value is lost.
    pub fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let mut runner = Runner::new(self, self.threads, locked(&self.idle).pop());
        let outputs = runner.run(inputs);
        locked(&self.idle).extend(runner.into_active());
        outputs
    }

    /// Like [`run`](Self::run), with a buffer of the caller's for each output.
    ///
    /// ```no_run
    /// use qcc::{Buffer, Model, Session, Tensor};
    ///
    /// let session = Session::new(&Model::from_bytes(std::fs::read("model.qcm")?)?)?;
    /// let mut scores = [0f32; 10];
    /// session.run_into(&[Tensor::from_vec(&[1, 3], vec![0.5f32; 3])], &mut [Buffer::new(&mut scores)])?;
    /// # Ok::<(), qcc::Error>(())
    /// ```
    pub fn run_into(&self, inputs: &[Tensor], outputs: &mut [Buffer<'_>]) -> Result<()> {
        self.fill(outputs, &self.run(inputs)?)
    }

    /// Working memory of one's own, for many runs in a row.
    pub fn runner(&self) -> Runner<'_> {
        Runner::new(self, self.threads, None)
    }

    /// Seeded inputs to time the model with. A free dimension is taken as 1.
    pub fn example_inputs(&self) -> Result<Vec<Tensor>> {
        let example = |port @ Port { ty, .. }: &Port| {
            if crate::inputs::has_cache(&self.inputs) && crate::inputs::is_implied(port, true) {
                return crate::inputs::Extent { batch: 1, past: 0, new: 1 }.make(port);
            }
            let shape: Vec<_> = ty.shape.iter().map(|dim| dim.fixed().unwrap_or(1)).collect();
            // A random mask could hide most of the work.
            Ok(match ty.elem.is_float() || ty.elem.is_quantized() {
                true => Tensor::seeded(ty.elem.clone(), &shape, 0)?,
                false => Tensor::from_i64(ty.elem.clone(), &[], &[1])?.broadcast_to(&shape)?,
            })
        };
        self.inputs.iter().map(|input| example(input).map_err(|error| self.model.blame(error))).collect()
    }

    /// The model after cleaning up.
    pub(crate) fn model(&self) -> &Model {
        &self.model
    }

    /// The bytes of the weights, and of the most tensors that are alive at once, for inputs like these.
    pub fn memory_bytes(&self, inputs: &[Tensor]) -> Result<u64> {
        compile::memory_bytes(self.model.graph(), &self.converted(inputs)?).map_err(|error| self.model.blame(error))
    }

    fn converted(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        if inputs.len() != self.inputs.len() {
            let names = qcc_ir::diagnostic::listed(self.inputs.iter().map(|input| &input.name));
            return Err(crate::Error::data(format!("{} arrays were given, but the inputs are {names}", inputs.len())));
        }
        crate::inputs::convert_inputs(inputs, &self.inputs)
    }

    fn compiled(&self, inputs: &[Tensor], threads: usize) -> Result<Arc<Compiled>> {
        // Held while compiling, so that threads that want one program do not each make it.
        let mut programs = locked(&self.programs);
        let known = programs.iter().position(|compiled| compiled.threads == threads && compiled.takes(inputs));
        let compiled = match known.and_then(|place| programs.remove(place)) {
            Some(compiled) => compiled,
            None => Arc::new(self.compile(inputs, threads).map_err(|error| self.model.blame(error))?),
        };
        programs.truncate(CACHED_PROGRAMS - 1);
        programs.push_front(compiled.clone());
        Ok(compiled)
    }

    fn compile(&self, inputs: &[Tensor], threads: usize) -> Result<Compiled> {
        compile::check_shapes(self.model.graph(), inputs)?;
        let graph = self.graph_for(inputs)?;
        match self.backend.takes_open_shapes() {
            true => Compiled::general(&graph, &self.backend, &self.compile_options(threads)),
            false => Compiled::new(&graph, &self.backend, inputs, threads),
        }
    }

    fn compile_options(&self, threads: usize) -> CompileOptions {
        CompileOptions::default().with_threads(threads).sparing_memory(self.spares_memory)
    }

    fn graph_for(&self, inputs: &[Tensor]) -> Result<Cow<'_, Graph>> {
        let shared = SharedSizes::of(self.model.graph());
        let Some((source, name)) = self.source.as_ref().zip(shared.broken_by(inputs)) else {
            return Ok(Cow::Borrowed(self.model.graph()));
        };
        if ["qcc_version", "compiled_by"].iter().any(|&key| source.metadata().contains_key(key)) {
            self.progress.warn(format!(
                "the axes called {} differ in size, but the model was simplified with them equal, so its results may be \
                 wrong; run its source, or quantize that on samples in which they differ",
                quoted(name)
            ));
        }
        Ok(Cow::Owned(clean_up(SharedSizes::parted(source, |_| true)?, &self.backend.rules())?))
    }

    /// For a program that has worked. Remarks on one that cannot run would only hide the reason.
    fn tell_remarks(&self, compiled: &Compiled) {
        compiled.program.remarks().into_iter().for_each(|remark| self.progress.warn(remark));
    }
}
