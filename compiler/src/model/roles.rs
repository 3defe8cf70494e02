//! What the inputs and outputs of a model of text are for, going by what reads them and never by their names.

use std::collections::HashSet;

use qcc_ir::ops::{Binary, BinaryKind, Cast, Clip, Concat, Gather, MatMul, Range, Slice, Unary, UnaryKind};
use qcc_ir::{Graph, Node, NodeId, Role, Use, Value};

use super::state::{StatePair, state_pairs};

/// How many nodes may lie between an input and what shows its role.
const MAX_STEPS: usize = 10;

/// A table of no more rows than this tells the sentences of a pair apart. It is no vocabulary, and holds no positions.
const MAX_SEGMENTS: usize = 4;

/// What an input is for, where that lets qcc make it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum InputRole {
    /// Numbers of tokens, of which the model knows this many. A text may have at most `context` of them.
    Tokens {
        vocabulary: usize,
        context: Option<usize>,
    },
    /// The place of each token in its text.
    Positions,
    /// 1 for each token so far that is not padding.
    Mask,
    /// Which sentence of a pair each token is in.
    Segments,
    State(StateRole),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct StateRole {
    /// The output that returns as this input.
    pub output: String,
    pub is_declared: bool,
    /// The axis along which it grows, if it is a cache.
    pub grows_along: Option<usize>,
    /// Its shape before the first run. `None` stands for the size of the batch.
    pub first_shape: Vec<Option<usize>>,
}

/// A role, or none, for each input.
pub(crate) fn input_roles(graph: &Graph) -> Vec<Option<InputRole>> {
    let mut roles = vec![None; graph.inputs().len()];
    for pair in state_pairs(graph) {
        roles[pair.input] = Some(InputRole::State(state_role(graph, &pair)));
    }
    let tables: Vec<_> = graph.inputs().iter().map(|&input| table_rows(graph, input)).collect();
    let is_scored = |rows: usize| graph.outputs().iter().any(|output| scores(graph, output.value, rows));
    let first_table = |fits: &dyn Fn(usize) -> bool| tables.iter().position(|rows| rows.is_some_and(fits));
    let Some(tokens) = first_table(&is_scored).or_else(|| first_table(&|rows| rows > MAX_SEGMENTS)) else {
        return roles;
    };
    for (position, (role, &input)) in roles.iter_mut().zip(graph.inputs()).enumerate().filter(|(_, (r, _))| r.is_none())
    {
        let ty = graph.ty(input);
        let is_integer = ty.elem.dtype().is_integer() && !ty.elem.is_quantized();
        *role = match (ty.rank(), tables[position]) {
            (1 | 2, Some(vocabulary)) if position == tokens => Some(InputRole::Tokens { vocabulary, context: None }),
            (2, Some(..=MAX_SEGMENTS)) => Some(InputRole::Segments),
            (1 | 2, Some(_)) => Some(InputRole::Positions),
            (1 | 2, None) if is_integer && becomes_angles(graph, input) => Some(InputRole::Positions),
            (1, None) if is_integer && ty.shape.last() == graph.ty(graph.inputs()[tokens]).shape.last() => {
                Some(InputRole::Positions)
            }
            (2, None) if !is_multiplied(graph, input) => Some(InputRole::Mask),
            _ => None,
        };
    }
    let limit = context_limit(graph, &roles);
    if let Some(InputRole::Tokens { context, .. }) = &mut roles[tokens] {
        *context = limit;
    }
    roles
}

/// The position of the output that holds a score for each token of the vocabulary.
pub(crate) fn logits_output(graph: &Graph) -> Option<usize> {
    let vocabulary = input_roles(graph).into_iter().find_map(|role| match role? {
        InputRole::Tokens { vocabulary, .. } => Some(vocabulary),
        _ => None,
    })?;
    graph.outputs().iter().position(|output| scores(graph, output.value, vocabulary))
}

/// One of the table and the scores may be padded to a round number.
fn scores(graph: &Graph, output: Value, vocabulary: usize) -> bool {
    let ty = graph.ty(output);
    let width = ty.shape.last().and_then(|dim| dim.fixed()).unwrap_or(0);
    let is_real = ty.elem.is_float() || ty.elem.is_quantized();
    is_real && matches!(ty.rank(), 2 | 3) && width.abs_diff(vocabulary) <= vocabulary / 50
}

/// The most tokens that a text may have, if the model looks its positions up in a table.
fn context_limit(graph: &Graph, roles: &[Option<InputRole>]) -> Option<usize> {
    let roles = graph.inputs().iter().zip(roles);
    let mut sources: Vec<_> = roles.filter(|(_, role)| **role == Some(InputRole::Positions)).map(|(&x, _)| x).collect();
    let mut limits = Vec::new();
    for id in graph.live_order() {
        let node = &graph[id];
        if node.is::<Range>() {
            sources.push(id.value());
        } else if node.op_as::<Slice>().is_some_and(|op| op.axes == [0]) && node.operands().len() > 1 {
            limits.extend(rows_of_table(graph, node));
        }
    }
    limits.extend(sources.into_iter().filter_map(|source| table_rows(graph, source)));
    limits.into_iter().filter(|&rows| rows > MAX_SEGMENTS).min()
}

fn state_role(graph: &Graph, pair: &StatePair) -> StateRole {
    let output = &graph.outputs()[pair.output];
    let grows_along = pair.cache.as_ref().map(|cache| cache.input_axis());
    let dims = graph.ty(graph.inputs()[pair.input]).shape.iter().zip(&graph.ty(output.value).shape);
    let mut has_batch = false;
    let mut first_shape = Vec::new();
    for (axis, (returning, leaving)) in dims.enumerate() {
        first_shape.push(match returning.fixed().or(leaving.fixed()) {
            Some(size) => Some(size),
            None if grows_along == Some(axis) => Some(0),
            // A second free axis can only be time.
            None => std::mem::replace(&mut has_batch, true).then_some(0),
        });
    }
    StateRole { output: output.name.clone(), is_declared: pair.is_declared, grows_along, first_shape }
}

/// The nodes that read `start`, and in which slot, directly or through the readers that it `passes`.
fn readers(graph: &Graph, start: Value, passes: impl Fn(&Node, usize) -> bool) -> Vec<(NodeId, usize)> {
    let (mut found, mut seen, mut values) = (Vec::new(), HashSet::new(), vec![start]);
    for _ in 0..MAX_STEPS {
        for place in std::mem::take(&mut values).into_iter().flat_map(|value| graph.uses(value)) {
            let Use::Operand(reader, slot) = place else { continue };
            found.push((reader, slot));
            if passes(&graph[reader], slot) && seen.insert(reader) {
                values.push(reader.value());
            }
        }
    }
    found
}

fn moves(node: &Node, slot: usize) -> bool {
    (slot == 0 && node.op().role() == Role::MovesValues) || node.is::<Cast>()
}

fn is_binary(node: &Node, kind: BinaryKind) -> bool {
    node.op_as::<Binary>().is_some_and(|op| op.kind == kind)
}

fn rows_of_table(graph: &Graph, reader: &Node) -> Option<usize> {
    let table = graph.ty(reader.operand(0)?);
    let [rows, _] = table.fixed_shape()?[..] else { return None };
    (table.elem.is_float() || table.elem.is_quantized()).then_some(rows)
}

/// The rows of the largest table that `indices` pick from.
fn table_rows(graph: &Graph, indices: Value) -> Option<usize> {
    let elem = &graph.ty(indices).elem;
    if elem.is_float() || elem.is_quantized() {
        return None;
    }
    let passes = |node: &Node, slot| moves(node, slot) || node.is::<Clip>() || is_binary(node, BinaryKind::Add);
    let picks = readers(graph, indices, passes).into_iter();
    let picks = picks.filter(|&(id, slot)| slot == 1 && graph[id].op_as() == Some(&Gather::new(0)));
    picks.filter_map(|(id, _)| rows_of_table(graph, &graph[id])).max()
}

/// Whether `input` is multiplied by frequencies, for rotary embeddings.
fn becomes_angles(graph: &Graph, input: Value) -> bool {
    let passes = |node: &Node, slot| {
        moves(node, slot) || node.is::<Concat>() || node.is::<MatMul>() || is_binary(node, BinaryKind::Mul)
    };
    let is_wave = |id: NodeId| graph[id].op_as::<Unary>().is_some_and(|op| op.kind == UnaryKind::Cos);
    readers(graph, input, passes).into_iter().any(|(id, _)| is_wave(id))
}

/// Features go into a layer, and a mask does not.
fn is_multiplied(graph: &Graph, input: Value) -> bool {
    graph.ty(input).elem.is_float() && readers(graph, input, moves).into_iter().any(|(id, _)| graph[id].is::<MatMul>())
}
