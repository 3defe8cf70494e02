//! Meeting new sizes: each node's types, and each stage's step.

use std::collections::HashMap;

use qcc_backend::Error;
use qcc_ir::ops::ShapeOf;
use qcc_ir::{Graph, NodeId, OpError, Operands, Tensor, Value, evaluate_node, infer_node};
use smallvec::SmallVec;

use super::Frame;
use super::memory::Memory;
use crate::context::Context;
use crate::plan::{Numbered, Stage};
use crate::sizes::Sizes;
use crate::step::{Bound, TensorStep, Work};
use crate::steps::reference;

/// What runs for a stage at the present sizes.
pub(super) enum Running {
    Step(Bound),
    OnTensors { kernel: &'static str, step: Box<dyn TensorStep> },
    Nothing,
}

impl Running {
    pub fn at_first(stage: &Stage) -> Self {
        match &stage.planned.work {
            Work::Bound(bound) => Self::Step(bound.clone()),
            Work::Open(_) => Self::Nothing,
            Work::OnTensors { kernel, start } => Self::OnTensors { kernel, step: start() },
        }
    }

    pub fn kernel(&self) -> &str {
        match self {
            Self::Step(bound) => &bound.kernel,
            Self::OnTensors { kernel, .. } => kernel,
            Self::Nothing => "nothing",
        }
    }

    pub fn macs(&self) -> u64 {
        if let Self::Step(bound) = self { bound.macs } else { 0 }
    }
}

/// Works out the types of the node's results, and tells whether that has settled all their sizes.
pub(super) fn infer(cx: &Context<'_>, node: &Numbered, memory: &mut Memory) -> Result<bool, Error> {
    if node.twin.as_ref().is_some_and(|twin| follow(twin, node, cx.graph[node.id].types().len(), memory)) {
        return Ok(true);
    }
    let types = {
        let operand = |number: usize| (&memory.entries[number].ty, memory.entries[number].known.as_ref());
        let operands: SmallVec<[_; 5]> = node.operands.iter().map(|slot| slot.map(operand)).collect();
        infer_node(&cx.graph[node.id], &operands)?
    };
    let is_settled = types.iter().all(|ty| ty.element_count().is_some());
    for (ty, number) in types.into_iter().zip(node.result..) {
        memory.set_type(number, ty);
    }
    Ok(is_settled)
}

/// Gives the node's results the shapes of its twin's, unless their operands differ in this run.
fn follow(twin: &Numbered, node: &Numbered, result_count: usize, memory: &mut Memory) -> bool {
    let entries = &memory.entries;
    let mut operands = twin.operands.iter().flatten().zip(node.operands.iter().flatten());
    let is_alike = operands.all(|(&a, &b)| a == b || entries[a].gives_the_same_sizes(&entries[b]))
        && entries[twin.result..][..result_count].iter().all(|entry| entry.bytes > 0);
    if is_alike {
        (0..result_count).for_each(|index| memory.copy_shape(twin.result + index, node.result + index));
    }
    is_alike
}

pub(super) fn measure(cx: &Context<'_>, numbered: &Numbered, memory: &Memory) -> Result<Tensor, Error> {
    let node = &cx.graph[numbered.id];
    if let ([Some(operand)], true) = (&numbered.operands[..], node.is::<ShapeOf>()) {
        let ty = &memory.entries[*operand].ty;
        let unknown = || OpError::Unsupported(format!("measuring the shape {}", ty.shape_text())).at(node.name());
        return Ok(Tensor::vector(ty.fixed_shape().ok_or_else(unknown)?.iter().map(|&size| size as i64).collect()));
    }
    let known = |slot: &Option<usize>| memory.entries[(*slot)?].known.as_ref();
    let operands: SmallVec<[_; 4]> = numbered.operands.iter().map(known).collect();
    Ok(evaluate_node(node, &operands, cx.graph.rounding())?.swap_remove(0))
}

pub(super) fn bind(cx: &Context<'_>, stage: &Stage, memory: &mut Memory, running: &mut Running) -> Result<(), Error> {
    let Stage { node, planned, .. } = stage;
    if matches!(planned.work, Work::OnTensors { .. }) {
        return Ok(());
    }
    if !infer(cx, node, memory)? {
        *running = by_reference(cx, stage, memory)?;
        return Ok(());
    }
    let is_empty = |number: usize| memory.entries[number].bytes == 0;
    if (node.result..).take(stage.writes.len()).all(is_empty) {
        *running = Running::Nothing;
        return Ok(());
    }
    let sizes = Sizes::new(*cx, &memory.entries);
    let mut touched = stage.watched.iter().copied().chain((node.result..).take(stage.writes.len()));
    let fits = (planned.takes_empty_operands || !touched.any(is_empty))
        && planned.unbroadcast.iter().all(|&value| sizes.len(value) == sizes.len(node.id.value()));
    let bound = match &planned.work {
        Work::Bound(bound) if fits => Some(bound.clone()),
        Work::Open(bind) if fits => bind(&sizes),
        _ => None,
    };
    *running = match bound {
        Some(bound) => Running::Step(bound),
        None => {
            let plan = cx.inner_plan(Piece::of(&sizes, stage)?)?;
            Running::OnTensors { kernel: "view", step: Box::new(Frame::new(plan)) }
        }
    };
    Ok(())
}

/// For a node whose results' sizes show only when it runs.
fn by_reference(cx: &Context<'_>, stage: &Stage, memory: &Memory) -> Result<Running, Error> {
    let graph = Piece::of(&Sizes::new(*cx, &memory.entries), stage)?;
    cx.analysis.remarks.note_reference(&cx.graph[stage.node.id]);
    Ok(Running::OnTensors { kernel: reference::NAME, step: Box::new(reference::Interpret(graph)) })
}

/// A stage's nodes as a graph of fixed shapes, whose inputs are what the stage reads.
struct Piece<'a> {
    sizes: &'a Sizes<'a>,
    graph: Graph,
    copies: HashMap<Value, Value>,
}

impl<'a> Piece<'a> {
    fn of(sizes: &'a Sizes<'a>, stage: &Stage) -> Result<Graph, qcc_ir::Error> {
        let mut piece = Self { sizes, graph: Graph::new(), copies: HashMap::new() };
        piece.graph.set_rounding(sizes.graph.rounding());
        for &read in &stage.planned.reads {
            let input = piece.graph.add_input(sizes.graph.value_name(read), sizes.ty(read).clone())?;
            if sizes.known(read).is_none() && !sizes.is_constant(read) {
                piece.copies.insert(read, input);
            }
        }
        for &id in &stage.covered {
            piece.copy_node(id)?;
        }
        for result in sizes.graph.results(stage.node.id) {
            piece.graph.add_output(&result.index().to_string(), piece.copies[&result]);
        }
        Ok(piece.graph)
    }

    fn copy_node(&mut self, id: NodeId) -> Result<(), qcc_ir::Error> {
        let source = self.sizes.graph;
        let mut operands = Operands::new();
        for slot in source[id].operands() {
            operands.push(slot.map(|value| self.copy_of(value)).transpose()?);
        }
        let results = self.graph.copy_node(source, id, operands)?;
        self.copies.extend(source.results(id).into_iter().zip(results));
        Ok(())
    }

    /// What is not read or computed here is known, or is a short chain of nodes on constants.
    fn copy_of(&mut self, value: Value) -> Result<Value, qcc_ir::Error> {
        if !self.copies.contains_key(&value) {
            match self.sizes.known(value) {
                Some(tensor) => {
                    let constant = self.graph.add_constant(self.sizes.graph.value_name(value), tensor.clone());
                    self.copies.insert(value, constant);
                }
                None => self.copy_node(value.node())?,
            }
        }
        Ok(self.copies[&value])
    }
}
