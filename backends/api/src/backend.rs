//! The traits that a back end implements.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use qcc_ir::settings::Rules;
use qcc_ir::{Graph, NodeId, Tensor};

use crate::Error;
use crate::stateful::{OnHost, StatefulExecutor};

/// Something that turns a graph into a program.
pub trait Backend: Send + Sync {
    /// The name that `--backend` and `--target` select it by.
    fn name(&self) -> &str;

    /// The rules that a model quantized for this back end obeys.
    fn rules(&self) -> Rules {
        Rules::default()
    }

    /// Whether one program serves inputs of every size, so that a graph is prepared and compiled with its symbolic shapes.
    ///
    /// By default a session fixes the input shapes first, and compiles again for each that it meets.
    fn takes_open_shapes(&self) -> bool {
        false
    }

    /// Runs the back end's own passes. The graph's inputs and outputs must stay as they are.
    ///
    /// The input shapes are fixed, unless the back end [takes open ones](Self::takes_open_shapes).
    fn prepare(&self, graph: Graph) -> Result<Graph, Error> {
        Ok(graph)
    }

    /// Whether it can run a node and, if not, why. It is not asked about inputs and constants.
    fn supports(&self, _graph: &Graph, _node: NodeId) -> Result<(), String> {
        Ok(())
    }

    /// Compiles a prepared graph whose nodes are all supported.
    fn compile(&self, graph: &Graph, options: &CompileOptions) -> Result<Arc<dyn Program>, Error>;
}

/// How to compile. Start from the default.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CompileOptions {
    /// How many CPU threads one run may use. Results do not depend on it.
    pub threads: usize,
    /// Whether to keep no rearranged copy of float weights, though each run is then slower. It is only a hint.
    pub spares_memory: bool,
}

impl Default for CompileOptions {
    fn default() -> Self {
        Self { threads: 1, spares_memory: false }
    }
}

impl CompileOptions {
    /// Sets how many CPU threads one run may use.
    pub fn with_threads(mut self, threads: usize) -> Self {
        self.threads = threads.max(1);
        self
    }

    /// Sets [`Self::spares_memory`].
    pub fn sparing_memory(mut self, spares_memory: bool) -> Self {
        self.spares_memory = spares_memory;
        self
    }
}

/// A compiled graph: immutable, and shared by its executors. It may run, give files, or both.
pub trait Program: Send + Sync {
    /// A new executor, with working memory of its own.
    fn executor(self: Arc<Self>) -> Result<Box<dyn Executor>, Error> {
        Err(Error::Failed("this back end only writes files; use `qcc compile --emit DIR`".into()))
    }

    /// A new executor for a graph whose last outputs return as its first inputs, which start as `state`.
    ///
    /// The default passes the state through [`Executor::run`]. A back end with memory of its own can keep it there.
    fn stateful_executor(self: Arc<Self>, state: Vec<Tensor>) -> Result<Box<dyn StatefulExecutor>, Error> {
        Ok(Box::new(OnHost { executor: self.executor()?, state }))
    }

    /// The source files that the back end generated.
    fn files(&self) -> Vec<EmittedFile> {
        Vec::new()
    }

    /// What a user should know about how it was compiled, such as a node that runs by its reference evaluation.
    fn remarks(&self) -> Vec<String> {
        Vec::new()
    }
}

/// Runs a program, one inference at a time.
pub trait Executor: Send {
    /// The graph's outputs for one tensor an input.
    fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>, Error>;

    /// Runs once and reports each step, in order. The default reports none.
    fn profile(&mut self, inputs: &[Tensor]) -> Result<Vec<StepProfile>, Error> {
        self.run(inputs).map(|_| Vec::new())
    }
}

/// One generated file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EmittedFile {
    /// The file's name, with no folder.
    pub name: String,
    /// What it holds.
    pub contents: Vec<u8>,
}

impl EmittedFile {
    /// A file called `name`.
    pub fn new(name: impl Into<String>, contents: impl Into<Vec<u8>>) -> Self {
        Self { name: name.into(), contents: contents.into() }
    }
}

/// What one step of a run did.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct StepProfile {
    /// The name of the node, or of the first of several fused ones.
    pub node: String,
    /// Its operator's name.
    pub op: String,
    /// The kernel that ran it.
    pub kernel: String,
    /// How many multiply-adds the node stands for, or 0.
    pub macs: u64,
    /// How long it took.
    pub time: Duration,
    /// The back end that ran it, if that is not the one that was asked for.
    pub fallback: Option<String>,
}

impl StepProfile {
    /// A step with no multiply-adds.
    pub fn new(node: impl Into<String>, op: impl Into<String>, kernel: impl Into<String>, time: Duration) -> Self {
        Self { node: node.into(), op: op.into(), kernel: kernel.into(), macs: 0, time, fallback: None }
    }

    /// One step for each node and kernel among `steps`, as for a body that has run several times.
    pub fn summed(steps: Vec<Self>) -> Vec<Self> {
        let mut places = HashMap::new();
        let mut totals: Vec<Self> = Vec::new();
        for step in steps {
            let place = *places.entry((step.node.clone(), step.kernel.clone())).or_insert(totals.len());
            match totals.get_mut(place) {
                Some(total) => {
                    total.time += step.time;
                    total.macs += step.macs;
                }
                None => totals.push(step),
            }
        }
        totals
    }
}
