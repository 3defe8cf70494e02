//! Following values through a graph by their operators' roles.

use std::collections::HashSet;

use qcc_ir::ops::{ArgExtreme, Dequantize, FakeQuant, Quantize, TopK};
use qcc_ir::{Error, Graph, Grid, NewNode, NodeId, OperandRole, Role, Use, Value};

/// Whether the node only moves or joins values.
pub(crate) fn moves(graph: &Graph, id: NodeId) -> bool {
    matches!(graph[id].op().role(), Role::MovesValues | Role::JoinsValues)
}

/// Whether the node has an integer form whose result needs a range.
pub fn computes(graph: &Graph, id: NodeId) -> bool {
    matches!(graph[id].op().role(), Role::Arithmetic | Role::Bounded { .. })
}

/// Whether the node only looks at the order of its operand's values, which a grid keeps.
pub(crate) fn only_compares(graph: &Graph, id: NodeId) -> bool {
    graph[id].is::<ArgExtreme>() || graph[id].is::<TopK>()
}

/// Each operand that is there, with its position and role.
pub(crate) fn operands(graph: &Graph, id: NodeId) -> impl Iterator<Item = (usize, Value, OperandRole)> + '_ {
    let role = move |slot, value| graph[id].op().operand_role(slot, graph.ty(value));
    graph[id]
        .operands()
        .iter()
        .enumerate()
        .filter_map(move |(slot, value)| value.map(|value| (slot, value, role(slot, value))))
}

/// The operands that lie on grids in the integer form: data and weights.
pub(crate) fn gridded_operands(graph: &Graph, id: NodeId) -> impl Iterator<Item = (usize, Value)> + '_ {
    let on_grid = |role| matches!(role, OperandRole::Data | OperandRole::Weight { .. });
    operands(graph, id).filter(move |operand| on_grid(operand.2)).map(|(slot, value, _)| (slot, value))
}

/// The weight operand and its axis of output channels.
pub(crate) fn weight(graph: &Graph, id: NodeId) -> Option<(usize, Value, Option<usize>)> {
    operands(graph, id).find_map(|(slot, value, role)| match role {
        OperandRole::Weight { axis } => Some((slot, value, axis)),
        _ => None,
    })
}

/// The position of the bias operand, whether or not the node has one.
pub(crate) fn bias_slot(graph: &Graph, id: NodeId) -> Option<usize> {
    let (slot, weights, _) = weight(graph, id)?;
    Some(slot + 1).filter(|&slot| graph[id].op().operand_role(slot, graph.ty(weights)) == OperandRole::Bias)
}

/// The fixed grid that the node rounds its operand to, if it is a `fake_quant` or a `quantize`.
pub(crate) fn rounds_to(graph: &Graph, id: NodeId) -> Option<&Grid> {
    match graph[id].op_as::<FakeQuant>() {
        Some(fake_quant) => fake_quant.grid.as_ref(),
        None => graph[id].ty().elem.grid().filter(|_| graph[id].is::<Quantize>()),
    }
}

/// The fixed grid that the float `value` lies on, if it comes straight from a `fake_quant` or a `dequantize`.
pub(crate) fn own_grid(graph: &Graph, value: Value) -> Option<&Grid> {
    let node = &graph[value.node()];
    if node.is::<Dequantize>() {
        graph.ty(node.operand(0)?).elem.grid()
    } else {
        node.op_as::<FakeQuant>()?.grid.as_ref()
    }
}

/// Like [`own_grid`], looking back through nodes that move values, and joins whose grids are settled.
pub(crate) fn upstream_grid(graph: &Graph, mut value: Value) -> Option<&Grid> {
    while moves(graph, value.node()) {
        value = gridded_operands(graph, value.node()).next()?.1;
    }
    own_grid(graph, value)
}

/// The per-tensor grid that every reader rounds `value` to, perhaps after single readers that `passes` accepts.
pub(crate) fn downstream_grid(graph: &Graph, mut value: Value, passes: impl Fn(NodeId) -> bool) -> Option<&Grid> {
    while let Some(Use::Operand(reader, slot)) = graph.only_use(value)
        && passes(reader)
        && graph[reader].op().operand_role(slot, graph.ty(value)) == OperandRole::Data
        && graph[reader].types().len() == 1
    {
        value = reader.value();
    }
    let mut grids = graph.uses(value).into_iter().map(|place| match place {
        Use::Operand(reader, 0) => rounds_to(graph, reader),
        _ => None,
    });
    let first = grids.next()??;
    (first.is_per_tensor() && grids.all(|grid| grid == Some(first))).then_some(first)
}

/// The seeds, and every value that is moved or joined into one of them.
pub(crate) fn with_sources(graph: &Graph, order: &[NodeId], mut seeds: HashSet<Value>) -> HashSet<Value> {
    for &id in order.iter().rev() {
        if moves(graph, id) && graph.results(id).iter().any(|value| seeds.contains(value)) {
            seeds.extend(gridded_operands(graph, id).map(|operand| operand.1));
        }
    }
    seeds
}

/// A fake-quant on a fixed grid.
pub(crate) fn fake_quant(grid: Grid, movable: bool) -> FakeQuant {
    let mut op = FakeQuant::fixed(grid);
    op.movable = movable;
    op
}

/// Puts a fake-quant on another fixed grid in place of the fake-quant `id`, and returns it.
pub(crate) fn regrid(graph: &mut Graph, id: NodeId, grid: Grid, movable: bool) -> Result<Value, Error> {
    let new = NewNode::new(graph[id].name(), fake_quant(grid, movable), [graph[id].operand(0)]);
    let new = graph.insert(new)?.value();
    graph.replace(id.value(), new)?;
    Ok(new)
}

/// Adds a constant with the name of `old`, whose place it is to take.
pub(crate) fn add_constant_like(graph: &mut Graph, old: Value, tensor: qcc_ir::Tensor) -> Value {
    let name = graph.value_name(old).to_owned();
    graph.add_constant(&name, tensor)
}

/// Adds `dequantize(constant)`, the form that weights take once their integers are settled.
pub(crate) fn add_dequantized(graph: &mut Graph, name: &str, integers: qcc_ir::Tensor) -> Result<Value, Error> {
    let constant = graph.add_constant(name, integers);
    graph.add(&format!("{name}.real"), Dequantize, &[constant])
}

/// Whether requantizing from one per-tensor grid to the other would leave every level where it is.
pub(crate) fn same_levels(a: &Grid, b: &Grid) -> bool {
    let steps =
        |grid: &Grid| [grid.storage().min(), grid.storage().max()].map(|q| i64::from(q) - i64::from(grid.zero_point()));
    let reach = steps(a).into_iter().map(i64::abs).max().unwrap_or(0) as f32;
    a.is_per_tensor() && b.is_per_tensor() && steps(a) == steps(b) && (a.scale() / b.scale() - 1.0).abs() * reach < 0.25
}

/// Whether the node only turns one float type into another, as at the edges of a half-precision model.
pub(crate) fn changes_float_width(graph: &Graph, id: NodeId) -> bool {
    let node = &graph[id];
    node.is::<qcc_ir::ops::Cast>()
        && node.ty().elem.is_float()
        && node.present_operands().all(|x| graph.ty(x).elem.is_float())
}
