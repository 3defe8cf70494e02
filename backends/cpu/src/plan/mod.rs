//! From a graph to a list of steps.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use qcc_backend::{Backend, CompileOptions, Error, Executor, MemoryPlan, Place, Program, Reference, StepProfile};
use qcc_backend::{byte_size, schedule};
use qcc_ir::fixed_point::has_own_formula;
use qcc_ir::{NodeId, Tensor, TensorType, Value};

use crate::context::Context;
use crate::executor::CpuExecutor;
use crate::step::{Planned, Step};
use crate::steps;

/// Offers a step for a node, or declines. No operand or result of the node is empty.
type Chooser = fn(&Context<'_>, NodeId) -> Option<Planned>;

/// The first offer is taken, so those that fuse several nodes come first.
const CHOOSERS: &[Chooser] = &[
    steps::transformer::plan,
    steps::product::plan,
    steps::integer::plan_leaky,
    steps::per_tensor::plan_quantize,
    steps::planar::plan,
    steps::table::plan_chain,
    steps::elementwise::plan,
    steps::half::plan,
    steps::table::plan,
    steps::plain::plan,
    steps::fake_quant::plan,
    steps::float::plan_weight_gradient,
    steps::resize::plan,
    steps::pool::plan,
    steps::reduce::plan,
    steps::reduce::plan_search,
    steps::recurrent::plan,
    steps::movement::plan,
    steps::gather::plan,
];

/// Where a value's bytes are during a run.
pub(crate) enum Slot {
    Input(usize),
    Constant(Tensor),
    Arena(Range<usize>),
}

pub(crate) struct PlacedStep {
    pub step: Box<dyn Step>,
    pub reads: Vec<Slot>,
    /// Each result's position and its bytes in the arena, in the order of their addresses.
    pub writes: Vec<(usize, Range<usize>)>,
    pub label: StepProfile,
}

pub(crate) struct Plan {
    pub steps: Vec<PlacedStep>,
    pub inputs: Vec<(String, TensorType)>,
    pub outputs: Vec<(Slot, TensorType, Vec<usize>)>,
    pub arena_size: usize,
    pub threads: usize,
}

pub(crate) fn compile(cx: &Context<'_>, threads: usize) -> Result<Arc<dyn Program>, Error> {
    let graph = cx.graph;
    let is_open = |&id: &NodeId| graph[id].types().iter().any(|ty| ty.element_count().is_none());
    if let Some(open) = graph.live_order().into_iter().find(is_open) {
        let program = Reference.compile(graph, &CompileOptions::default())?;
        return Ok(Arc::new(Unplanned { program, node: graph[open].name().to_owned() }));
    }

    let mut stages = schedule(graph, |id| {
        let planned = (!cx.is_constant(id.value())).then(|| choose(cx, id));
        let reads = planned.iter().flat_map(|planned| &planned.reads).copied();
        let reads = reads.filter(|&value| !cx.is_constant(value)).collect();
        Ok::<_, Error>((planned, reads))
    })?;
    stages.retain(|(planned, _)| planned.is_some());
    let memory = MemoryPlan::new(graph, stages.iter().map(|(_, stage)| stage))?;
    let slot = |value: Value| -> Result<Slot, Error> {
        let value = if cx.is_constant(value) { value } else { memory.owner(value) };
        Ok(match (!cx.is_constant(value)).then(|| memory.place(value)) {
            Some(Place::Input(index)) => Slot::Input(index),
            Some(Place::Arena(start)) => Slot::Arena(start..start + byte_size(graph, value)?),
            Some(Place::Constant(_)) | None => Slot::Constant(cx.fold(value)?),
        })
    };

    let mut steps = Vec::with_capacity(stages.len());
    for (planned, id) in stages.into_iter().filter_map(|(planned, stage)| Some((planned?, stage.node))) {
        let mut writes = Vec::new();
        for result in graph.results(id) {
            let Slot::Arena(range) = slot(result)? else { unreachable!("a stage's results are in the arena") };
            writes.push((result.index(), range));
        }
        writes.sort_by_key(|(_, range)| range.start);
        let shown = &graph[planned.shown_as.unwrap_or(id)];
        let mut label = StepProfile::new(shown.name(), shown.op().name(), planned.kernel, Default::default());
        label.macs = planned.macs;
        let reads = planned.reads.into_iter().map(slot).collect::<Result<_, _>>()?;
        steps.push(PlacedStep { step: planned.step, reads, writes, label });
    }
    let input = |&value: &Value| (graph.value_name(value).to_owned(), graph.ty(value).clone());
    let output = |value: Value| Ok::<_, Error>((slot(value)?, graph.ty(value).clone(), cx.shape(value)));
    Ok(Arc::new(Plan {
        steps,
        inputs: graph.inputs().iter().map(input).collect(),
        outputs: graph.outputs().iter().map(|named| output(named.value)).collect::<Result<_, _>>()?,
        arena_size: memory.size(),
        threads,
    }))
}

fn choose(cx: &Context<'_>, id: NodeId) -> Planned {
    // A table is filled by the reference evaluation, so it serves any formula.
    let choosers = if has_own_formula(cx.graph, id) { &[steps::table::plan as Chooser] } else { CHOOSERS };
    let offer = cx.has_no_empty_tensor(id).then(|| choosers.iter().find_map(|chooser| chooser(cx, id))).flatten();
    let offer = offer.filter(|planned| planned.reads.iter().all(|&value| cx.len(value) > 0));
    offer.unwrap_or_else(|| steps::reference::plan(cx, id))
}

impl Program for Plan {
    fn executor(self: Arc<Self>) -> Result<Box<dyn Executor>, Error> {
        Ok(Box::new(CpuExecutor::new(self)?))
    }

    fn remarks(&self) -> Vec<String> {
        let mut by_operator = BTreeMap::<_, Vec<_>>::new();
        for PlacedStep { label, .. } in self.steps.iter().filter(|step| step.label.kernel == steps::reference::NAME) {
            by_operator.entry(&label.op).or_default().push(label.node.escape_debug());
        }
        let remark = |(op, nodes): (_, Vec<_>)| {
            let others = if nodes.len() > 1 { format!(" and {} more", nodes.len() - 1) } else { String::new() };
            format!("no CPU kernel fits `{op}` in node `{}`{others}; its slower reference evaluation runs", nodes[0])
        };
        by_operator.into_iter().map(remark).collect()
    }
}

/// A graph whose memory cannot be planned, because a shape depends on the data.
struct Unplanned {
    program: Arc<dyn Program>,
    node: String,
}

impl Program for Unplanned {
    fn executor(self: Arc<Self>) -> Result<Box<dyn Executor>, Error> {
        self.program.clone().executor()
    }

    fn remarks(&self) -> Vec<String> {
        let node = self.node.escape_debug();
        vec![format!(
            "the shape of node `{node}` is not fixed, so the whole model runs by its slow reference evaluation"
        )]
    }
}
