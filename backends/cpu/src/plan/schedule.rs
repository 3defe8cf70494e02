//! Which nodes get a step, which are arithmetic on sizes, and which values decide sizes.

use std::collections::{HashMap, HashSet};

use qcc_ir::ops::{Input, Reinterpret, Reshape, ShapeOf, StopGradient};
use qcc_ir::{Dim, NodeId, OperandRole, Role, Value};

use super::choose::choose;
use crate::context::Context;
use crate::sizes::MAX_DECIDING_ELEMENTS;
use crate::step::{Planned, Work};

pub(super) struct Schedule {
    pub steps: HashMap<NodeId, Planned>,
    /// The nodes that do arithmetic on shapes, and so are evaluated only when a shape changes.
    pub measured: HashSet<NodeId>,
    /// The small computed values that sizes may depend on, such as the `k` of a top-k.
    pub deciding: HashSet<Value>,
}

impl Schedule {
    pub fn new(cx: &Context<'_>) -> Self {
        let graph = cx.graph;
        let mut schedule = Self { steps: HashMap::new(), measured: measured(cx), deciding: HashSet::new() };
        let mut wanted: HashSet<_> = graph.outputs().iter().map(|output| output.value.node()).collect();
        for &id in cx.analysis.order.iter().rev() {
            if graph[id].is::<Input>() || cx.is_constant(id.value()) {
                continue;
            }
            if schedule.measured.contains(&id) {
                // Only computing a value may show its shape.
                let is_unknown = |x: &Value| graph.ty(*x).shape.contains(&Dim::UNKNOWN);
                wanted.extend(graph[id].present_operands().filter(is_unknown).map(Value::node));
                continue;
            }
            if wanted.contains(&id) {
                if let Some(source) = viewed(cx, id) {
                    wanted.insert(source.node());
                } else {
                    let planned = choose(cx, id);
                    wanted.extend(planned.reads.iter().map(|value| value.node()));
                    schedule.steps.insert(id, planned);
                }
            }
            if !schedule.steps.get(&id).is_some_and(|planned| matches!(planned.work, Work::OnTensors { .. })) {
                for operand in deciding_operands(cx, id).filter(|x| !schedule.measured.contains(&x.node())) {
                    wanted.insert(operand.node());
                    schedule.deciding.insert(operand);
                }
            }
        }
        schedule
    }

    /// Whether an executor holds the value as a tensor whenever it is needed.
    pub fn knows(&self, value: Value) -> bool {
        self.measured.contains(&value.node()) || self.deciding.contains(&value)
    }

    /// The nodes whose work the step of `id` does, producers first.
    pub fn covered(&self, cx: &Context<'_>, id: NodeId, reads: &[Value]) -> Vec<NodeId> {
        let mut covered = vec![id];
        let mut next = 0;
        while let Some(&node) = covered.get(next) {
            for operand in cx.graph[node].present_operands() {
                let is_given = reads.contains(&operand) || cx.is_constant(operand) || self.knows(operand);
                if !is_given && !covered.contains(&operand.node()) {
                    covered.push(operand.node());
                }
            }
            next += 1;
        }
        covered.sort_by_key(|&node| cx.position(node));
        covered
    }
}

/// The value whose bytes are also the result of `id`.
pub(super) fn viewed(cx: &Context<'_>, id: NodeId) -> Option<Value> {
    let node = &cx.graph[id];
    node.operand(0).filter(|_| node.is::<Reshape>() || node.is::<Reinterpret>() || node.is::<StopGradient>())
}

pub(super) fn is_small(cx: &Context<'_>, value: Value) -> bool {
    cx.fixed_len(value).is_some_and(|len| len <= MAX_DECIDING_ELEMENTS)
}

fn measured(cx: &Context<'_>) -> HashSet<NodeId> {
    let mut measured = HashSet::new();
    for &id in cx.analysis.order.iter().filter(|id| !cx.is_constant(id.value())) {
        let node = &cx.graph[id];
        let is_measured = |x: Value| measured.contains(&x.node());
        let is_arithmetic = node.types().len() == 1
            && node.op().role() != Role::Converts
            && node.op().bodies().is_empty()
            && is_small(cx, id.value())
            && node.present_operands().any(is_measured)
            && node.present_operands().all(|x| is_measured(x) || cx.is_constant(x) && is_small(cx, x));
        if node.is::<ShapeOf>() || is_arithmetic {
            measured.insert(id);
        }
    }
    measured
}

fn deciding_operands<'a>(cx: &'a Context<'_>, id: NodeId) -> impl Iterator<Item = Value> + 'a {
    let node = &cx.graph[id];
    let is_open = node.types().iter().any(|ty| ty.element_count().is_none()) && !node.op().is_elementwise();
    node.operands().iter().enumerate().filter_map(move |(slot, operand)| {
        let operand = operand.filter(|&x| is_open && is_small(cx, x) && !cx.is_constant(x))?;
        let ty = cx.graph.ty(operand);
        (ty.rank() == 0 || node.op().operand_role(slot, ty) == OperandRole::Index).then_some(operand)
    })
}
