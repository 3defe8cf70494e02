//! Cutting a graph into small connected regions of cheap operators.

use std::collections::HashMap;

use egg::Id;
use indexmap::IndexMap;
use petgraph::unionfind::UnionFind;
use qcc_ir::ops::{Concat, Dequantize, FakeQuant, Pad, Quantize, Reshape, Slice, Transpose};
use qcc_ir::{Graph, NodeId, Use, Value};

use super::extract::bytes;
use super::terms::{Atom, Build, Facts, Operation, Term, Terms};
use crate::cleanup::constants::stored_constant;
use crate::cleanup::transposes::permutation::reshape_to;

const MAX_NODES: usize = 32;
const MAX_OPERANDS: usize = 16;

fn is_cheap(graph: &Graph, id: NodeId) -> bool {
    let node = &graph[id];
    let Some(x) = node.operand(0).filter(|_| node.types().len() == 1) else { return false };
    let is_unary = node.is::<Transpose>()
        || node.is::<Reshape>() && reshape_to(graph.ty(x), node.ty()).is_some()
        || node.is::<FakeQuant>()
        || node.is::<Pad>()
        || node.is::<Slice>();
    let takes_any = (node.op().is_elementwise() || node.is::<Concat>()) && !node.operands().contains(&None);
    (is_unary && node.operands().len() == 1 || takes_any && node.operands().len() <= MAX_OPERANDS)
        && stored_constant(graph, id.value()).is_none()
}

/// The regions, each with its nodes after their operands. Cheap nodes join if one reads the other or both read one value.
pub(super) fn find(graph: &Graph) -> Vec<Vec<NodeId>> {
    let cheap: Vec<_> = graph.live_order().into_iter().filter(|&id| is_cheap(graph, id)).collect();
    let (mut sets, mut sizes) = (UnionFind::<usize>::new(cheap.len()), vec![1; cheap.len()]);
    let mut last_at: HashMap<Value, usize> = HashMap::new();
    for (index, &id) in cheap.iter().enumerate() {
        last_at.insert(id.value(), index);
        for operand in graph[id].present_operands().filter(|&operand| stored_constant(graph, operand).is_none()) {
            let Some(other) = last_at.insert(operand, index) else { continue };
            let (ours, theirs) = (sets.find_mut(index), sets.find_mut(other));
            let size = sizes[ours] + sizes[theirs];
            if size <= MAX_NODES && sets.union(ours, theirs) {
                sizes[sets.find_mut(index)] = size;
            }
        }
    }
    let mut regions = IndexMap::<_, Vec<_>>::new();
    cheap.into_iter().enumerate().for_each(|(index, id)| regions.entry(sets.find_mut(index)).or_default().push(id));
    regions.into_values().collect()
}

/// Whether anything in the region could cancel, or move to a smaller tensor. In most regions nothing could.
pub(super) fn may_improve(graph: &Graph, nodes: &[NodeId]) -> bool {
    let nodes = || nodes.iter().map(|&id| &graph[id]);
    let is_varying = |&value: &Value| stored_constant(graph, value).is_none();
    let operands = nodes().flat_map(|node| node.present_operands()).filter(is_varying).map(|value| graph.ty(value));
    let smallest = operands.chain(nodes().map(|node| node.ty())).map(bytes).min();
    let mut dequantized = Vec::new();
    nodes().filter(|node| node.is::<Transpose>() || node.is::<Reshape>()).count() > 1
        || nodes().any(|node| node.is::<Transpose>() && Some(bytes(node.ty())) > smallest)
        || nodes().any(|node| {
            dequantized.extend(node.operand(0).filter(|_| node.is::<Dequantize>()).map(|x| &graph.ty(x).elem));
            node.is::<Quantize>() && dequantized.contains(&&node.ty().elem)
        })
}

/// A region as an e-graph.
pub(super) struct Region {
    pub terms: Terms,
    /// Each node, and the term that it became.
    pub nodes: Vec<(NodeId, Term)>,
    /// The values that are read outside the region.
    pub roots: Vec<(Value, Id)>,
}

impl Region {
    pub fn new(graph: &Graph, nodes: &[NodeId]) -> Self {
        let mut region = Self { terms: Terms::default(), nodes: Vec::new(), roots: Vec::new() };
        let mut classes = HashMap::new();
        for &id in nodes {
            let (node, terms) = (&graph[id], &mut region.terms);
            let class_of = |value: Value| {
                let facts =
                    || Facts { ty: graph.ty(value).clone(), is_constant: stored_constant(graph, value).is_some() };
                *classes.entry(value).or_insert_with(|| terms.add_atom(Atom::Leaf(value, facts())))
            };
            let operands: Vec<_> = node.present_operands().map(class_of).collect();
            let term = match node.op_as::<Transpose>() {
                Some(op) => Term::Transpose([terms.add_atom(Atom::Permutation(op.perm.clone())), operands[0]]),
                None if node.is::<Reshape>() => {
                    Term::Reshape([terms.add_atom(Atom::Target(node.ty().clone())), operands[0]])
                }
                None => {
                    let operation = Operation { origin: id, op: node.shared_op(), ty: node.ty().clone() };
                    Term::Apply([
                        terms.add_atom(Atom::Operation(operation)),
                        terms.add(Term::Operands(operands.into())),
                    ])
                }
            };
            let class = terms.add(term.clone());
            classes.insert(id.value(), class);
            region.nodes.push((id, term));
            let is_inside = |place: &Use| matches!(place, Use::Operand(reader, _) if nodes.contains(reader));
            if !graph.uses(id.value()).iter().all(is_inside) {
                region.roots.push((id.value(), class));
            }
        }
        region
    }
}
