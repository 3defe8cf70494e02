//! Whether axis 0 of an input counts samples, or runs along one sample, as time does.

use qcc_ir::ops::{Attention, MatMul, Recurrent};
use qcc_ir::{Dim, Graph, Node, Value};

use super::is_convolution;

/// Whether cutting `input` along axis 0 would change what the model computes.
pub(super) fn starts_with_a_sequence(graph: &Graph, input: Value) -> bool {
    let shape = &graph.ty(input).shape;
    let Some((first, others)) = shape.split_first().filter(|(first, _)| first.fixed().is_none()) else { return false };
    if !is_named_batch(first) && others.iter().any(is_named_batch) {
        return true;
    }
    // Some files give every free axis one name, which then says nothing.
    if first.as_symbol().is_none() || is_named_batch(first) || others.iter().any(|dim| dim.must_equal(first)) {
        return false;
    }
    let mixes = |id| mixed_axes(graph, &graph[id], is_convolution(graph, id)).iter().any(|dim| dim.must_equal(first));
    graph.live_order().into_iter().any(mixes) || (others.is_empty() && !counts_rows_elsewhere(graph, input, first))
}

fn is_named_batch(dim: &Dim) -> bool {
    dim.as_symbol().is_some_and(|name| name.to_ascii_lowercase().contains("batch"))
}

/// The sizes of the axes along which the node combines values.
fn mixed_axes<'a>(graph: &'a Graph, node: &Node, convolves: bool) -> &'a [Dim] {
    let Some(data) = node.operand(0) else { return &[] };
    let shape = &graph.ty(data).shape[..];
    let rank = shape.len();
    if node.is::<Recurrent>() {
        &shape[..1]
    } else if node.is::<MatMul>() {
        &shape[rank - 1..]
    } else if node.is::<Attention>() {
        let keys = node.operand(1).map_or(shape, |keys| &graph.ty(keys).shape[..]);
        keys.get(1..).unwrap_or_default()
    } else if convolves {
        &shape[1..]
    } else {
        &[]
    }
}

/// A vector is a number for each sample if another edge has a row for each. Otherwise it is one signal, such as a sound.
fn counts_rows_elsewhere(graph: &Graph, input: Value, rows: &Dim) -> bool {
    let has_free_rows = |other: &Value| graph.ty(*other).shape.first().is_some_and(|dim| dim.fixed().is_none());
    let has_same_rows = |value: Value| graph.ty(value).shape.first().is_some_and(|dim| dim.must_equal(rows));
    graph.inputs().iter().filter(|&&other| other != input).any(has_free_rows)
        || graph.outputs().iter().any(|output| has_same_rows(output.value))
}
