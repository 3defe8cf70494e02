//! Which nodes keep a graph from being integer-only.

use std::collections::HashSet;

use qcc_ir::ops::{Cast, Dequantize};
use qcc_ir::settings::Rules;
use qcc_ir::{Graph, Node, NodeId, OperandRole, Role, Value};

/// The graph that a session makes of one in the QDQ form, where float nodes between conversions stand for integer ones.
pub(super) fn with_conversions_fused(graph: &Graph) -> Option<Graph> {
    let dequantizes_data = |&id: &NodeId| {
        graph[id].is::<Dequantize>() && graph[id].present_operands().all(|x| graph.constant(x).is_none())
    };
    graph.live_order().iter().find(|id| dequantizes_data(id) || !graph[**id].op().bodies().is_empty())?;
    // A graph that fails here cannot run at all, and should still be open to inspection.
    crate::session::clean_up(graph.clone(), &Rules::default()).ok()
}

/// The nodes that compute on floats, in order, apart from the conversions and moves at the graph's two ends.
pub(crate) fn float_nodes(graph: &Graph) -> Vec<NodeId> {
    let order = graph.live_order();
    let (from_inputs, for_computing) = (moved_from_inputs(graph, &order), read_by_computation(graph, &order));
    let is_float = |id: &NodeId| {
        let node = &graph[*id];
        let reads_floats = float_operands(graph, node).next().is_some();
        let gives_floats = |value: Value| graph.ty(value).elem.is_float() && for_computing.contains(&value);
        let gives_floats = graph.results(*id).into_iter().any(gives_floats);
        if node.operands().is_empty() || from_inputs.contains(id) {
            false
        } else if only_moves(graph, node) {
            gives_floats
        } else if node.op().role() == Role::Converts && node.ty().elem.is_quantized() {
            float_operands(graph, node).any(|operand| !from_inputs.contains(&operand.node()))
        } else {
            reads_floats || gives_floats
        }
    };
    order.into_iter().filter(is_float).collect()
}

fn only_moves(graph: &Graph, node: &Node) -> bool {
    let changes_width = node.is::<Cast>() && node.ty().elem.is_float() && float_operands(graph, node).next().is_some();
    changes_width || qcc_ir::flat::is_marker(node) || matches!(node.op().role(), Role::MovesValues | Role::JoinsValues)
}

/// The operands whose float values the node reads. A shape or a setting is not one.
fn float_operands<'a>(graph: &'a Graph, node: &'a Node) -> impl Iterator<Item = Value> + 'a {
    node.operands().iter().enumerate().filter_map(|(slot, operand)| {
        let ty = graph.ty((*operand)?);
        operand.filter(|_| ty.elem.is_float() && node.op().operand_role(slot, ty) != OperandRole::Index)
    })
}

/// The inputs and constants, and the nodes that only move their floats.
fn moved_from_inputs(graph: &Graph, order: &[NodeId]) -> HashSet<NodeId> {
    let mut moved = HashSet::new();
    for &id in order {
        let node = &graph[id];
        let only_moved = || float_operands(graph, node).all(|operand| moved.contains(&operand.node()));
        if node.operands().is_empty() || (only_moves(graph, node) && only_moved()) {
            moved.insert(id);
        }
    }
    moved
}

/// The floats that are not merely on their way to an output.
fn read_by_computation(graph: &Graph, order: &[NodeId]) -> HashSet<Value> {
    let mut read = HashSet::new();
    for &id in order.iter().rev() {
        if !only_moves(graph, &graph[id]) || graph.results(id).iter().any(|value| read.contains(value)) {
            read.extend(float_operands(graph, &graph[id]));
        }
    }
    read
}
