//! Letting the CPU run the nodes that a back end refuses.

mod cut;
mod driven;
mod manifest;
mod sized_late;

use std::collections::HashMap;
use std::sync::Arc;

use cut::{Cut, Part};
use driven::{Driven, has_heavy_bodies};
use manifest::Manifest;
use qcc_backend::{
    Backend, CompileOptions, EmittedFile, Error, Executor, Program, StatefulExecutor, StepProfile, expand_unsupported,
};
use qcc_ir::diagnostic::quoted;
use qcc_ir::settings::Rules;
use qcc_ir::{Graph, NodeId, Tensor, Value};

/// A back end that takes every node, and gives `cpu` those that `preferred` refuses.
#[derive(Clone)]
pub(super) struct WithFallback {
    pub preferred: Arc<dyn Backend>,
    pub cpu: Arc<dyn Backend>,
}

impl Backend for WithFallback {
    fn name(&self) -> &str {
        self.preferred.name()
    }

    fn rules(&self) -> Rules {
        self.preferred.rules()
    }

    fn prepare(&self, graph: Graph) -> Result<Graph, Error> {
        self.preferred.prepare(graph)
    }

    fn compile(&self, graph: &Graph, options: &CompileOptions) -> Result<Arc<dyn Program>, Error> {
        match sized_late::compile_in_halves(self, graph, options)? {
            Some(halves) => Ok(halves),
            None => self.compile_now(graph, options),
        }
    }
}

impl WithFallback {
    /// Leaves every node that reads an open shape to the CPU.
    fn compile_now(&self, graph: &Graph, options: &CompileOptions) -> Result<Arc<dyn Program>, Error> {
        let mut graph = graph.clone();
        let refused = expand_unsupported(&*self.preferred, &mut graph)?;
        if refused.is_empty() {
            let program = self.preferred.compile(&graph, options)?;
            return Ok(Arc::new(Uncut { graph, backend: self.name().to_owned(), program }));
        }
        let name = quoted(self.name());
        let remark = |(id, reason): &(NodeId, String)| match quoted(graph[*id].name()) {
            node if has_heavy_bodies(&graph, *id) => {
                format!("node {node} is decided on the CPU, and its bodies go to {name}")
            }
            node => format!("node {node} runs on the CPU: {reason}"),
        };
        let mut remarks: Vec<_> = refused.iter().map(remark).collect();
        let cut = Cut::new(&graph, refused.into_iter().map(|(id, _)| id).collect());
        let mut pieces = Vec::new();
        for (on_cpu, nodes) in &cut.pieces {
            let is_driven = |&id: &NodeId| *on_cpu && has_heavy_bodies(&graph, id);
            let backend = if *on_cpu { &self.cpu } else { &self.preferred };
            for nodes in nodes.chunk_by(|a, b| !is_driven(a) && !is_driven(b)) {
                let part = cut.extract(nodes)?;
                let program = match is_driven(&nodes[0]) {
                    true => Arc::new(Driven::new(&part.graph, self, options.threads)),
                    false => backend.compile(&part.graph, options)?,
                };
                let on_cpu = *on_cpu && !is_driven(&nodes[0]);
                pieces.push(Piece { on_cpu, backend: backend.name().to_owned(), program, part });
            }
        }
        let on_cpu = pieces.iter().filter(|piece| piece.on_cpu).count();
        let own = pieces.len() - on_cpu;
        remarks.push(format!("the model was cut into pieces: {own} for {name} and {on_cpu} for the CPU"));
        Ok(Arc::new(Pieces { graph, pieces, remarks }))
    }
}

/// A program that needed no fallback. Its files gain a manifest, so that one build script serves every model.
struct Uncut {
    graph: Graph,
    backend: String,
    program: Arc<dyn Program>,
}

impl Program for Uncut {
    fn executor(self: Arc<Self>) -> Result<Box<dyn Executor>, Error> {
        self.program.clone().executor()
    }

    fn stateful_executor(self: Arc<Self>, state: Vec<Tensor>) -> Result<Box<dyn StatefulExecutor>, Error> {
        self.program.clone().stateful_executor(state)
    }

    fn files(&self) -> Vec<EmittedFile> {
        let mut files = self.program.files();
        if !files.is_empty() {
            let outputs: Vec<_> = self.graph.outputs().iter().map(|output| output.value).collect();
            let mut manifest = Manifest::new(&self.graph);
            manifest.add_piece(&self.backend, &files, self.graph.inputs(), &outputs);
            files.push(manifest.into_file());
        }
        files
    }

    fn remarks(&self) -> Vec<String> {
        self.program.remarks()
    }
}

struct Piece {
    on_cpu: bool,
    backend: String,
    program: Arc<dyn Program>,
    part: Part,
}

impl Piece {
    fn files(&self, number: usize) -> Vec<EmittedFile> {
        let mut files = match self.on_cpu {
            true => vec![EmittedFile::new("model.qcm", qcc_formats::qcm_bytes(&self.part.graph))],
            false => self.program.files(),
        };
        // Several files may include each other by name, so they get a folder.
        let separator = if files.len() > 1 { '/' } else { '_' };
        for file in &mut files {
            file.name = format!("piece{number}{separator}{}", file.name);
        }
        files
    }
}

struct Pieces {
    graph: Graph,
    pieces: Vec<Piece>,
    remarks: Vec<String>,
}

impl Program for Pieces {
    fn executor(self: Arc<Self>) -> Result<Box<dyn Executor>, Error> {
        let executors = self.pieces.iter().map(|piece| piece.program.clone().executor()).collect::<Result<_, _>>()?;
        Ok(Box::new(InTurns { program: self, executors }))
    }

    fn files(&self) -> Vec<EmittedFile> {
        let mut manifest = Manifest::new(&self.graph);
        let mut all = Vec::new();
        for (index, piece) in self.pieces.iter().enumerate() {
            let files = piece.files(index + 1);
            // The CPU's pieces alone would not be the model.
            if files.is_empty() {
                return Vec::new();
            }
            manifest.add_piece(&piece.backend, &files, &piece.part.reads, &piece.part.writes);
            all.extend(files);
        }
        all.push(manifest.into_file());
        all
    }

    fn remarks(&self) -> Vec<String> {
        // A body is compiled when it first runs, and only then has its remarks.
        self.pieces.iter().flat_map(|piece| piece.program.remarks()).chain(self.remarks.iter().cloned()).collect()
    }
}

struct InTurns {
    program: Arc<Pieces>,
    executors: Vec<Box<dyn Executor>>,
}

impl InTurns {
    fn run_with(
        &mut self,
        inputs: &[Tensor],
        mut before_run: impl FnMut(&Piece, &mut dyn Executor, &[Tensor]) -> Result<(), Error>,
    ) -> Result<Vec<Tensor>, Error> {
        let graph = &self.program.graph;
        graph.check_inputs(inputs)?;
        let mut values: HashMap<_, _> = graph.inputs().iter().copied().zip(inputs.iter().cloned()).collect();
        for (piece, executor) in self.program.pieces.iter().zip(&mut self.executors) {
            let inputs: Vec<_> = piece.part.reads.iter().map(|value| values[value].clone()).collect();
            before_run(piece, &mut **executor, &inputs)?;
            values.extend(piece.part.writes.iter().copied().zip(executor.run(&inputs)?));
        }
        let output = |value: Value| graph.constant(value).unwrap_or_else(|| &values[&value]).clone();
        Ok(graph.outputs().iter().map(|named| output(named.value)).collect())
    }
}

impl Executor for InTurns {
    fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>, Error> {
        self.run_with(inputs, |_, _, _| Ok(()))
    }

    fn profile(&mut self, inputs: &[Tensor]) -> Result<Vec<StepProfile>, Error> {
        let mut steps = Vec::new();
        self.run_with(inputs, |piece, executor, inputs| {
            for mut step in executor.profile(inputs)? {
                step.fallback = step.fallback.or(piece.on_cpu.then(|| "cpu".into()));
                steps.push(step);
            }
            Ok(())
        })?;
        Ok(steps)
    }
}
