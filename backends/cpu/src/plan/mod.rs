//! From a graph to a list of actions that serves every size.

mod buffers;
mod choose;
mod schedule;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use buffers::Buffers;
use qcc_backend::{Backend, Error};
use qcc_ir::ops::Concat;
use qcc_ir::{Dim, Graph, NodeId, OperatorKey, Shape, Tensor, Value};
use schedule::{Schedule, is_small, viewed};
use smallvec::SmallVec;

use crate::context::{Analysis, Context};
use crate::sizes::Entry;
use crate::step::Planned;

/// Where a value's bytes are during a run.
#[derive(Clone)]
pub(crate) enum Place {
    Input(usize),
    Constant(Tensor),
    /// In the entry of this number.
    Known(usize),
    Buffer(usize),
}

/// A value, by its [number](Context::number), and its place.
#[derive(Clone)]
pub(crate) struct Placed {
    pub number: usize,
    pub place: Place,
}

/// A node, with the numbers of its operands and of its first result.
#[derive(Clone)]
pub(crate) struct Numbered {
    pub id: NodeId,
    pub operands: SmallVec<[Option<usize>; 4]>,
    pub result: usize,
    /// An earlier node whose results have the same shapes whenever its operands do, as in a model's repeated blocks.
    pub twin: Option<Arc<Numbered>>,
}

/// An operator, and the symbolic shapes of its operands and then its results.
type Likeness = (OperatorKey, Vec<Option<Shape>>);

pub(crate) struct Stage {
    pub node: Numbered,
    pub planned: Planned,
    pub reads: Vec<Placed>,
    /// The buffer of each result.
    pub writes: SmallVec<[usize; 2]>,
    /// The nodes whose work it does, producers first.
    pub covered: Vec<NodeId>,
    /// Their operands. The step is bound again when one of these changes.
    pub watched: Vec<usize>,
    pub is_open: bool,
    /// Whether it depends on sizes alone, as a table of positions does. It then runs only when they change.
    pub is_steady: bool,
    /// The input that an output starts with, if the stage only adds to its end.
    pub lengthens: Option<usize>,
}

pub(crate) enum Action {
    /// Works out the types of a node that has no step of its own, if an operand has changed.
    Infer(Numbered),
    /// Evaluates arithmetic on shapes, if an operand has changed.
    Measure(Numbered),
    /// Copies out a small value that may decide a size.
    Look(Placed),
    /// Runs the stage at this position.
    Run(usize),
}

pub(crate) struct Plan {
    pub analysis: Analysis,
    pub actions: Vec<Action>,
    pub stages: Vec<Stage>,
    /// What is known of each value before any run.
    pub entries: Vec<Entry>,
    /// The inputs' numbers.
    pub inputs: Vec<usize>,
    pub outputs: Vec<Placed>,
    pub buffer_count: usize,
    /// For each buffer that a stage lengthens an input into, that input.
    pub lengthened: HashMap<usize, usize>,
}

impl Context<'_> {
    /// The plan for a graph that a step of this one runs. The two share packed weights and remarks.
    pub fn inner_plan(&self, graph: Graph) -> Result<Arc<Plan>, Error> {
        let Analysis { cpu, remarks, .. } = self.analysis;
        Plan::new(Analysis::new(cpu.prepare(graph)?, cpu.clone(), remarks.clone()))
    }
}

impl Plan {
    pub fn new(analysis: Analysis) -> Result<Arc<Self>, Error> {
        let cx = analysis.context();
        let mut planner = Planner::new(cx);
        for &id in &analysis.order {
            planner.add(id)?;
        }
        let outputs = cx.graph.outputs().iter().map(|output| planner.placed(output.value)).collect::<Result<_, _>>()?;
        let inputs = cx.graph.inputs().iter().map(|&input| cx.number(input)).collect();
        let Planner { actions, stages, entries, buffers, .. } = planner;
        let lengthened = stages.iter().filter_map(|stage| Some((stage.writes[0], stage.lengthens?))).collect();
        Ok(Arc::new(Self {
            analysis,
            actions,
            stages,
            entries,
            inputs,
            outputs,
            buffer_count: buffers.count(),
            lengthened,
        }))
    }
}

struct Planner<'a> {
    cx: Context<'a>,
    schedule: Schedule,
    /// For each reshaped value, the one whose bytes it shares.
    owners: HashMap<Value, Value>,
    /// The last node whose step reads each owner. `None` keeps it to the end.
    last_readers: HashMap<Value, Option<NodeId>>,
    places: HashMap<Value, Place>,
    steady: HashSet<NodeId>,
    first_of_its_kind: HashMap<Likeness, Arc<Numbered>>,
    buffers: Buffers,
    actions: Vec<Action>,
    stages: Vec<Stage>,
    entries: Vec<Entry>,
}

impl<'a> Planner<'a> {
    fn new(cx: Context<'a>) -> Self {
        let schedule = Schedule::new(&cx);
        let mut planner = Self {
            cx,
            steady: schedule.measured.clone(),
            schedule,
            owners: HashMap::new(),
            last_readers: HashMap::new(),
            places: cx.graph.inputs().iter().copied().zip((0..).map(Place::Input)).collect(),
            first_of_its_kind: HashMap::new(),
            buffers: Buffers::default(),
            actions: Vec::new(),
            stages: Vec::new(),
            entries: Vec::new(),
        };
        for &id in &cx.analysis.order {
            planner.note_reads(id);
        }
        for output in cx.graph.outputs() {
            planner.last_readers.insert(planner.owner(output.value), None);
        }
        planner
    }

    fn owner(&self, value: Value) -> Value {
        self.owners.get(&value).copied().unwrap_or(value)
    }

    fn note_reads(&mut self, id: NodeId) {
        let is_held = self.cx.is_constant(id.value()) || self.schedule.measured.contains(&id);
        if let Some(source) = viewed(&self.cx, id).filter(|_| !is_held) {
            self.owners.insert(id.value(), self.owner(source));
        }
        for value in self.touched(id) {
            self.last_readers.insert(value, Some(id));
        }
    }

    /// The owners of the values that must be in memory when `id` has its turn.
    fn touched(&self, id: NodeId) -> Vec<Value> {
        let mut values = self.cx.graph.results(id).to_vec();
        match self.schedule.steps.get(&id) {
            Some(planned) => values.extend(&planned.reads),
            None => values.retain(|value| self.schedule.deciding.contains(value)),
        }
        values.into_iter().map(|value| self.owner(value)).collect()
    }

    fn placed(&self, value: Value) -> Result<Placed, Error> {
        let owner = self.owner(value);
        let place = match self.places.get(&owner) {
            Some(place) => place.clone(),
            None if self.cx.is_constant(owner) => Place::Constant(self.cx.fold(owner)?),
            None => Place::Known(self.cx.number(owner)),
        };
        Ok(Placed { number: self.cx.number(value), place })
    }

    fn is_steady(&self, value: Value) -> bool {
        self.cx.is_constant(value) || self.steady.contains(&value.node())
    }

    fn numbered(&mut self, id: NodeId) -> Numbered {
        let (cx, node) = (self.cx, &self.cx.graph[id]);
        let operands = node.operands().iter().map(|slot| slot.map(|value| cx.number(value))).collect();
        let mut numbered = Numbered { id, operands, result: cx.number(id.value()), twin: None };
        let has_formulas = node.types().iter().all(|ty| !ty.shape.contains(&Dim::UNKNOWN));
        if has_formulas && cx.is_open(id) && !node.operands().is_empty() && !self.schedule.measured.contains(&id) {
            let values = node.operands().iter().copied().chain(cx.graph.results(id).into_iter().map(Some));
            let shapes = values.map(|value| Some(cx.graph.ty(value?).shape.clone())).collect();
            let first = self.first_of_its_kind.entry((OperatorKey(node.shared_op()), shapes));
            numbered.twin =
                Some(first.or_insert_with(|| numbered.clone().into()).clone()).filter(|first| first.id != id);
        }
        numbered
    }

    fn add(&mut self, id: NodeId) -> Result<(), Error> {
        let cx = self.cx;
        let results = cx.graph.results(id);
        for &result in &results {
            let folded = || is_small(&cx, result).then(|| cx.constant(result)).flatten();
            let known = cx.graph.known(result).cloned().or_else(folded);
            self.entries.push(Entry::new(cx.graph.ty(result).clone(), known));
        }
        let node = self.numbered(id);
        if !node.operands.is_empty() && cx.graph[id].present_operands().all(|operand| self.is_steady(operand)) {
            self.steady.insert(id);
        }
        let touched = self.touched(id);
        if let Some(planned) = self.schedule.steps.remove(&id) {
            self.add_stage(node, planned)?;
        } else if self.schedule.measured.contains(&id) {
            self.actions.push(Action::Measure(node));
        } else if !node.operands.is_empty() && !cx.is_constant(id.value()) && cx.is_open(id) {
            self.actions.push(Action::Infer(node));
        }
        for result in results.into_iter().filter(|result| self.schedule.deciding.contains(result)) {
            self.actions.push(Action::Look(self.placed(result)?));
        }
        for value in touched {
            if self.last_readers[&value] == Some(id)
                && !self.is_steady(value)
                && let Some(&Place::Buffer(buffer)) = self.places.get(&value)
            {
                self.buffers.give_back(buffer);
            }
        }
        Ok(())
    }

    fn add_stage(&mut self, node: Numbered, planned: Planned) -> Result<(), Error> {
        let cx = self.cx;
        let is_steady = self.steady.contains(&node.id);
        let covered = self.schedule.covered(&cx, node.id, &planned.reads);
        let operands = covered.iter().flat_map(|&id| cx.graph[id].present_operands());
        let mut watched: Vec<_> = operands.map(|value| cx.number(value)).collect();
        // A steady value can change and keep its type, which a reshape of it would hide.
        watched.extend(planned.reads.iter().map(|&value| cx.number(self.owner(value))));
        watched.sort_unstable();
        watched.dedup();
        let reads = planned.reads.iter().map(|&value| self.placed(value)).collect::<Result<_, _>>()?;
        let mut writes = SmallVec::new();
        let appends = cx.graph[node.id].op_as() == Some(&Concat::new(0)) && planned.reads.len() == 2;
        let appends = appends && cx.graph.is_output(node.id.value());
        let is_first = |&input: &Value| appends && planned.reads[0] == input && self.owner(planned.reads[1]) != input;
        let lengthens = cx.graph.inputs().iter().position(is_first);
        for result in cx.graph.results(node.id) {
            let buffer = if is_steady || lengthens.is_some() {
                self.buffers.take_new()
            } else {
                self.buffers.take(cx.graph.ty(result))
            };
            self.places.insert(result, Place::Buffer(buffer));
            writes.push(buffer);
        }
        let is_open = covered.iter().any(|&id| cx.is_open(id));
        self.actions.push(Action::Run(self.stages.len()));
        self.stages.push(Stage { node, planned, reads, writes, covered, watched, is_open, is_steady, lengthens });
        Ok(())
    }
}
