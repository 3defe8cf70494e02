//! Computes only the position that a model goes on to read, such as a classifier's first token.

use std::collections::{HashMap, HashSet};

use qcc_ir::ops::{Binary, Clip, Gather, LayerNorm, MatMul, Slice, Unary};
use qcc_ir::{Error, Graph, NodeId, Use, Value};

use crate::{Match, Patch, Rewrite, Skip};

/// The pass that moves a pick of the first or last position above the layers that treat each position alone.
pub fn narrow_rows() -> Rewrite {
    Rewrite::new("narrow-rows", narrow).described("Computes only the first or last position where only that is read")
}

fn narrow(graph: &Graph, pick: NodeId) -> Result<Patch, Skip> {
    let (source, axis, index) = picked(graph, pick).ok_or(Skip::NoMatch)?;
    let rank = graph.ty(source).rank();
    if axis + 1 >= rank || graph.ty(source).shape[axis].is(1) {
        return Err(Skip::NoMatch);
    }
    // Counted from the last axis, which broadcasting does not disturb.
    let back = rank - axis;
    let region = region(graph, pick, source, back);
    if !region.iter().any(|&node| graph[node].is::<MatMul>()) {
        return Err(Skip::NoMatch);
    }
    let (name, count) = (graph[pick].name().to_owned(), region.len());
    let build = move |graph: &mut Graph| {
        let mut narrowed: HashMap<Value, Value> = HashMap::new();
        for &node in region.iter().rev() {
            let mut operands = graph[node].operands().to_vec();
            for operand in operands.iter_mut().take(row_operands(graph, node, back)).flatten() {
                let row = match narrowed.get(operand) {
                    Some(&row) => row,
                    None => one_row(graph, &name, *operand, back, index)?,
                };
                narrowed.insert(std::mem::replace(operand, row), row);
            }
            narrowed.insert(node.value(), graph.insert(graph[node].with_operands(operands))?.value());
        }
        let operands = [Some(narrowed[&source]), graph[pick].operand(1)];
        Ok(graph.insert(graph[pick].with_operands(operands))?.value())
    };
    Ok(Patch::build(build).noting(format!("the {count} nodes before it now compute only that position")))
}

/// The source, the axis and the index, if the node takes the first or the last position. Only those two are right
/// for an operand that turns out to be broadcast.
fn picked(graph: &Graph, node: NodeId) -> Option<(Value, usize, i64)> {
    if let Ok((gather, [source, index])) = graph.matches::<Gather, 2>(node) {
        let index = graph.known(index).filter(|index| index.len() == 1)?.to_i64()[0];
        return matches!(index, 0 | -1).then_some((source, gather.axis, index));
    }
    let (slice, [source]) = graph.matches::<Slice, 1>(node).ok()?;
    match (&slice.axes[..], &slice.starts[..], &slice.ends[..], &slice.steps[..]) {
        (&[axis], [0], [1], [] | [1]) => Some((source, axis, 0)),
        (&[axis], [-1], &[end], [] | [1]) if end >= i32::MAX.into() => Some((source, axis, -1)),
        _ => None,
    }
}

/// How many of the node's first operands give one row to each row of its result, or 0 if rows mix.
fn row_operands(graph: &Graph, id: NodeId, back: usize) -> usize {
    let node = &graph[id];
    let has_rows = node.ty().rank().checked_sub(back).is_some_and(|axis| !node.ty().shape[axis].is(1));
    let is_layer = node.is::<MatMul>() && node.operand(1).is_some_and(|weights| graph.ty(weights).rank() == 2);
    match has_rows && node.ty().elem.is_float() {
        true if node.is::<Binary>() => 2,
        true => usize::from(is_layer || node.is::<Unary>() || node.is::<Clip>() || node.is::<LayerNorm>()),
        false => 0,
    }
}

/// The row-wise nodes that nothing but the pick needs, each before its operands.
fn region(graph: &Graph, pick: NodeId, source: Value, back: usize) -> Vec<NodeId> {
    let (mut region, mut members, mut pending) = (Vec::new(), HashSet::new(), vec![source]);
    while let Some(value) = pending.pop() {
        let is_inside = |place: Use| match place {
            Use::Operand(reader, slot) => {
                reader == pick || members.contains(&reader) && slot < row_operands(graph, reader, back)
            }
            Use::Output(_) => false,
        };
        let (node, rows) = (value.node(), row_operands(graph, value.node(), back));
        if rows > 0 && graph.uses(value).into_iter().all(is_inside) && members.insert(node) {
            region.push(node);
            pending.extend(graph[node].present_operands().take(rows));
        }
    }
    region
}

fn one_row(graph: &mut Graph, name: &str, value: Value, back: usize, index: i64) -> Result<Value, Error> {
    let ty = graph.ty(value);
    let Some(axis) = ty.rank().checked_sub(back).filter(|&axis| !ty.shape[axis].is(1)) else { return Ok(value) };
    // A gather, unlike a slice, says that one position is left even if the length is a symbol.
    let indices = graph.add_constant(name, qcc_ir::Tensor::vector(vec![index]));
    graph.add(name, Gather::new(axis), &[value, indices])
}
