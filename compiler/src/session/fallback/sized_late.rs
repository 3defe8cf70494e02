//! Layers whose sizes depend on computed values, such as those after the tokens that a mask keeps.
//!
//! Back ends take fixed shapes. So the graph is cut where its shapes first become open, and the second half is compiled
//! when the first has run, once for each shape that it gives.

use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, Mutex};

use qcc_backend::{Backend, CompileOptions, EmittedFile, Error, Executor, Program, StepProfile};
use qcc_ir::diagnostic::quoted;
use qcc_ir::ops::Attention;
use qcc_ir::{Graph, NodeId, OperandRole, Tensor};

use super::{Cut, Piece, Pieces, WithFallback};
use crate::session::compile::Compiled;
use crate::session::{CACHED_PROGRAMS, locked};

fn reads_open_shape(graph: &Graph, id: NodeId) -> bool {
    graph[id].present_operands().any(|operand| graph.ty(operand).element_count().is_none())
}

/// Whether a node does enough work to be worth a program for each size.
pub(super) fn is_heavy(graph: &Graph, id: NodeId) -> bool {
    let node = &graph[id];
    let is_weight = |slot| {
        let role = node.operand(slot).map(|operand| node.op().operand_role(slot, graph.ty(operand)));
        matches!(role, Some(OperandRole::Weight { .. }))
    };
    node.is::<Attention>() || (0..node.operands().len()).any(is_weight)
}

/// The program of two halves, if a heavy node reads an open shape.
pub(super) fn compile_in_halves(
    backend: &WithFallback,
    graph: &Graph,
    options: &CompileOptions,
) -> Result<Option<Arc<dyn Program>>, Error> {
    let order = graph.live_order();
    let Some(&heavy) = order.iter().find(|&&id| reads_open_shape(graph, id) && is_heavy(graph, id)) else {
        return Ok(None);
    };
    let cut = Cut::new(graph, HashSet::new());
    let computed: HashSet<_> = cut.pieces.iter().flat_map(|(_, nodes)| nodes).collect();
    let mut waiting = HashSet::new();
    for &id in &order {
        if reads_open_shape(graph, id) || graph[id].present_operands().any(|x| waiting.contains(&x.node())) {
            waiting.insert(id);
        }
    }
    let (late, early): (Vec<_>, Vec<_>) =
        order.iter().filter(|id| computed.contains(id)).partition(|id| waiting.contains(id));
    if early.is_empty() {
        return Ok(None);
    }

    let piece = |program, part| Piece { on_cpu: false, backend: backend.name().to_owned(), program, part };
    let part = cut.extract(&early)?;
    let first = piece(backend.compile_now(&part.graph, options)?, part);
    let part = cut.extract(&late)?;
    let program =
        SizedLate { binds_values: true, ..SizedLate::by_shapes(part.graph.clone(), backend, options.threads) };
    let second = piece(Arc::new(program), part);
    let name = quoted(graph[heavy].name());
    let remark =
        format!("node {name} has sizes that depend on computed values, and is compiled for each that it meets");
    let pieces = Arc::new(Pieces { graph: graph.clone(), pieces: vec![first, second], remarks: vec![remark] });
    Ok(Some(Arc::new(Halves { backend: backend.clone(), pieces })))
}

struct Halves {
    backend: WithFallback,
    pieces: Arc<Pieces>,
}

impl Program for Halves {
    fn executor(self: Arc<Self>) -> Result<Box<dyn Executor>, Error> {
        self.pieces.clone().executor()
    }

    /// Emitted code cannot wait for its sizes, so there the CPU gets those layers.
    fn files(&self) -> Vec<EmittedFile> {
        let whole = self.backend.compile_now(&self.pieces.graph, &CompileOptions::default());
        whole.map(|program| program.files()).unwrap_or_default()
    }

    fn remarks(&self) -> Vec<String> {
        self.pieces.remarks()
    }
}

/// A graph that is compiled when it runs, for the shapes that it meets.
pub(super) struct SizedLate {
    graph: Graph,
    /// Whether it is also compiled for each value of a small input that decides a shape.
    binds_values: bool,
    backend: Arc<dyn Backend>,
    threads: usize,
    /// The most recently used first.
    programs: Mutex<VecDeque<Arc<Compiled>>>,
}

impl SizedLate {
    /// A loop's step often decides a shape, and a program for each step would be far too many.
    pub fn by_shapes(graph: Graph, backend: &WithFallback, threads: usize) -> Self {
        Self { graph, binds_values: false, backend: Arc::new(backend.clone()), threads, programs: Mutex::default() }
    }

    fn compiled(&self, inputs: &[Tensor]) -> Result<Arc<Compiled>, Error> {
        let mut programs = locked(&self.programs);
        let known = programs.iter().position(|compiled| compiled.takes(inputs));
        let compiled = match known.and_then(|place| programs.remove(place)) {
            Some(compiled) => compiled,
            None => {
                let compile = if self.binds_values { Compiled::new } else { Compiled::for_shapes };
                Arc::new(compile(&self.graph, &self.backend, inputs, self.threads).map_err(Error::failed)?)
            }
        };
        programs.truncate(CACHED_PROGRAMS - 1);
        programs.push_front(compiled.clone());
        Ok(compiled)
    }
}

impl Program for SizedLate {
    fn executor(self: Arc<Self>) -> Result<Box<dyn Executor>, Error> {
        Ok(Box::new(Resizing { program: self, last: None }))
    }

    fn remarks(&self) -> Vec<String> {
        locked(&self.programs).front().map(|compiled| compiled.program.remarks()).unwrap_or_default()
    }
}

struct Resizing {
    program: Arc<SizedLate>,
    last: Option<ForOneShape>,
}

struct ForOneShape {
    compiled: Arc<Compiled>,
    executor: Box<dyn Executor>,
}

impl Resizing {
    fn executor_for(&mut self, inputs: &[Tensor]) -> Result<&mut dyn Executor, Error> {
        let sized = match self.last.take().filter(|last| last.compiled.takes(inputs)) {
            Some(last) => last,
            None => {
                let compiled = self.program.compiled(inputs)?;
                ForOneShape { executor: compiled.program.clone().executor()?, compiled }
            }
        };
        Ok(&mut *self.last.insert(sized).executor)
    }
}

impl Executor for Resizing {
    fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>, Error> {
        self.executor_for(inputs)?.run(inputs)
    }

    fn profile(&mut self, inputs: &[Tensor]) -> Result<Vec<StepProfile>, Error> {
        self.executor_for(inputs)?.profile(inputs)
    }
}
