//! Deciding which nodes become integer, and which values must then lie on a grid.

use std::collections::HashSet;

use indexmap::IndexMap;
use qcc_ir::ops::{
    Attention, Dequantize, FakeQuant, Input, LayerNorm, MatMul, Quantize, Recurrent, ShapeOf, Softmax, Unary,
};
use qcc_ir::{ElemType, Graph, NodeId, OperandRole, ResidualAdd, Role, Use, Value};

use super::config::{Config, Io};
use super::flow;

/// Which nodes of a float or simulated graph become integer.
pub(super) struct Placement {
    pub integer: HashSet<NodeId>,
    /// Nodes that have an integer form but stay in float, and why.
    pub declined: IndexMap<NodeId, &'static str>,
    /// Values that an integer node reads, perhaps after they are moved.
    pub wanted: HashSet<Value>,
    /// Integer nodes whose results cost little at 16 bits, such as those after a weighted node and before none.
    pub wide: HashSet<NodeId>,
}

impl Placement {
    pub fn of(graph: &Graph, config: &Config) -> Self {
        let order = graph.live_order();
        let mut placement =
            Self { integer: HashSet::new(), declined: IndexMap::new(), wanted: HashSet::new(), wide: HashSet::new() };
        placement.choose(graph, &order, config);
        if !config.wants_all_integer() {
            placement.trim_before_float(graph, &order);
            placement.trim_after_float(graph, &order);
        }
        let read = placement.integer.iter().flat_map(|&id| flow::gridded_operands(graph, id).map(|operand| operand.1));
        let edges = graph.inputs().iter().chain(graph.outputs().iter().map(|output| &output.value));
        let weight_only = placement.declined.keys().filter(|&&id| config.rounds_only_weights(graph, id));
        let weights = weight_only.filter_map(|&id| Some(flow::weight(graph, id)?.1));
        let read = read.chain(weights.filter(|&weights| graph.constant(weights).is_some()));
        let wanted = read.chain(edges.copied().filter(|_| config.io != Io::Float)).collect();
        placement.wanted = flow::with_sources(graph, &order, wanted);
        placement.find_last(graph, &order, config);
        if config.rules.fuses_residuals {
            placement.find_residuals(graph, &order);
        }
        placement
    }

    fn choose(&mut self, graph: &Graph, order: &[NodeId], config: &Config) {
        // What depends only on constants and shapes is shape arithmetic, even in float.
        let mut carries_data = HashSet::new();
        for &id in order {
            let node = &graph[id];
            if node.is::<Input>()
                || node.is::<qcc_ir::flat::BodyCarried>()
                || (!node.is::<ShapeOf>()
                    && node.present_operands().any(|operand| carries_data.contains(&operand.node())))
            {
                carries_data.insert(id);
            }
            let in_float = || {
                node.ty().elem == ElemType::F32
                    && flow::gridded_operands(graph, id).all(|operand| graph.ty(operand.1).elem == ElemType::F32)
            };
            if flow::only_compares(graph, id) && carries_data.contains(&id) && config.wants_all_integer() {
                self.integer.insert(id);
            }
            if flow::computes(graph, id) && carries_data.contains(&id) && in_float() {
                match objection(graph, id, config) {
                    Some(reason) => drop(self.declined.insert(id, reason)),
                    None => drop(self.integer.insert(id)),
                }
            }
        }
    }

    /// Cheap arithmetic beside a float node gains nothing from integers, and loses accuracy.
    fn may_trim(&self, graph: &Graph, id: NodeId) -> bool {
        self.integer.contains(&id) && flow::weight(graph, id).is_none() && !is_rounded(graph, id.value())
    }

    fn decline(&mut self, id: NodeId, reason: &'static str) {
        self.integer.remove(&id);
        self.declined.insert(id, reason);
    }

    fn trim_before_float(&mut self, graph: &Graph, order: &[NodeId]) {
        let mut useful: HashSet<_> = graph.outputs().iter().map(|output| output.value.node()).collect();
        for &id in order.iter().rev() {
            if self.may_trim(graph, id) && !useful.contains(&id) {
                self.decline(id, "only float nodes read its result");
            }
            if self.integer.contains(&id)
                || graph[id].op().role() == Role::Converts
                || ((flow::moves(graph, id) || flow::changes_float_width(graph, id)) && useful.contains(&id))
            {
                useful.extend(flow::gridded_operands(graph, id).map(|operand| operand.1.node()));
            }
        }
    }

    fn trim_after_float(&mut self, graph: &Graph, order: &[NodeId]) {
        let mut computed_in_float = HashSet::new();
        for &id in order {
            let mut variable =
                flow::gridded_operands(graph, id).filter(|operand| graph.constant(operand.1).is_none()).peekable();
            let follows_float =
                variable.peek().is_some() && variable.all(|operand| computed_in_float.contains(&operand.1.node()));
            if follows_float && self.may_trim(graph, id) {
                self.decline(id, "its operands come from float nodes");
            }
            let is_source = graph[id].operands().is_empty() || graph[id].op().role() == Role::Converts;
            let passes_on = flow::moves(graph, id) || flow::changes_float_width(graph, id);
            if if passes_on { follows_float } else { !is_source && !self.integer.contains(&id) } {
                computed_in_float.insert(id);
            }
        }
    }

    fn find_last(&mut self, graph: &Graph, order: &[NodeId], config: &Config) {
        let is_weighted = |id| self.integer.contains(&id) && flow::weight(graph, id).is_some();
        let passes_on =
            |id| self.integer.contains(&id) || flow::moves(graph, id) || graph[id].op().role() == Role::Converts;
        let states = graph.outputs().iter().filter(|output| config.states.iter().any(|state| state.0 == output.name));
        let mut before_weights: HashSet<_> = states.map(|output| output.value.node()).collect();
        for &id in order.iter().rev() {
            if is_weighted(id) || (passes_on(id) && before_weights.contains(&id)) {
                before_weights.extend(flow::gridded_operands(graph, id).map(|operand| operand.1.node()));
            }
        }
        let mut after_weights = HashSet::new();
        for &id in order {
            // Past a trained grid, more bits would only hold the same few levels.
            let is_trained = flow::own_grid(graph, id.value()).is_some();
            if is_weighted(id)
                || (!is_trained && graph[id].present_operands().any(|operand| after_weights.contains(&operand.node())))
            {
                after_weights.insert(id);
            }
        }
        let last = after_weights.into_iter().filter(|id| self.integer.contains(id) && !before_weights.contains(id));
        self.wide = last.collect();
    }

    /// A layer's result that only a residual add reads never reaches memory, on a target that fuses the two.
    fn find_residuals(&mut self, graph: &Graph, order: &[NodeId]) {
        let is_layer = |id: &NodeId| self.integer.contains(id) && flow::weight(graph, *id).is_some();
        for &id in order.iter().filter(|id| self.integer.contains(id)) {
            let producers = ResidualAdd::after_any_operator(graph, id).map(|found| found.product);
            // Of two layers, only one is fused, and which is the back end's choice.
            if let [layer] = producers.filter(is_layer).collect::<Vec<_>>()[..] {
                self.wide.insert(layer);
            }
        }
    }
}

/// Whether a fake-quant or a quantize already reads `value`.
fn is_rounded(graph: &Graph, value: Value) -> bool {
    graph.uses(value).into_iter().any(|place| is_rounding(graph, place))
}

/// Whether this is the operand that a fake-quant or a quantize rounds.
pub(super) fn is_rounding(graph: &Graph, place: Use) -> bool {
    matches!(place, Use::Operand(reader, 0) if graph[reader].is::<FakeQuant>() || graph[reader].is::<Quantize>())
}

/// Whether a constant low enough to shut values out enters just before this node, with no weights in between.
fn is_masked(graph: &Graph, id: NodeId) -> bool {
    const MAX_VISITED: usize = 16;
    let (mut nodes, mut visited) = (vec![id], 0);
    while let Some(&id) = nodes.get(visited).filter(|_| visited < MAX_VISITED) {
        visited += 1;
        if let Some(tensor) = graph.constant(id.value())
            && tensor.to_f32().iter().any(|&x| x.is_finite() && x <= Attention::SHUTS_OUT)
        {
            return true;
        }
        if flow::weight(graph, id).is_none() {
            nodes.extend(flow::gridded_operands(graph, id).map(|operand| operand.1.node()));
        }
    }
    false
}

fn is_of_a_sequence_model(graph: &Graph, id: NodeId) -> bool {
    let node = &graph[id];
    node.is::<MatMul>()
        || node.is::<Attention>()
        || node.is::<LayerNorm>()
        || node.is::<Softmax>()
        || node.is::<Recurrent>()
}

fn objection(graph: &Graph, id: NodeId, config: &Config) -> Option<&'static str> {
    let is_fixed = |value: Value| {
        let source = &graph[value.node()];
        let inner = source.operand(0).filter(|_| source.is::<Dequantize>() || source.is::<FakeQuant>());
        graph.constant(inner.unwrap_or(value)).is_some()
    };
    let is_not_finite = |value| {
        graph
            .constant(value)
            .is_some_and(|tensor| tensor.to_f32().iter().fold(false, |found, x| found | !x.is_finite()))
    };
    let is_steep = graph[id].op_as::<Unary>().is_some_and(Unary::is_steep_near_zero);
    Some(if let Some(reason) = config.reason_for_no_ranges(graph, id) {
        reason
    } else if config.rules.float_operators.iter().any(|name| name == graph[id].op().name()) {
        "the target has no integer form of it"
    } else if config.convolutions_only && is_of_a_sequence_model(graph, id) {
        "only convolutions get calibrated ranges; --mode static gives them to all"
    } else if flow::operands(graph, id).any(|(_, value, role)| role == OperandRole::Bias && !is_fixed(value)) {
        "its bias is not a constant"
    } else if graph[id].present_operands().any(is_not_finite) {
        "it has a constant that is not finite"
    } else if graph[id].is::<Softmax>() && !is_rounded(graph, id.value()) && is_masked(graph, id) {
        "a mask would set the range of its operand"
    } else if is_steep && !config.wants_all_integer() && !is_rounded(graph, id.value()) {
        "it is too steep near zero for a grid; --require-integer quantizes it anyway"
    } else {
        return None;
    })
}
