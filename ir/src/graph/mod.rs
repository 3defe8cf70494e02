//! The graph: nodes in SSA form, without cycles, and ways to look at them.

mod build;
mod edit;
mod facts;
mod links;
mod names;
mod node;
mod order;
mod rebuild;
mod verify;

use std::collections::{HashMap, HashSet};
use std::ops::Index;

use indexmap::IndexMap;
pub use node::{NewNode, Node, NodeId, Operands, Value, Values};
use petgraph::stable_graph::StableDiGraph;
pub use rebuild::Binding;
pub(crate) use verify::{check_stated_types, too_deep};

use crate::operator::Fact;
use crate::ops::Constant;
use crate::settings::Recipe;
use crate::{Operator, Rounding, Tensor, TensorType};

/// A named result of the whole graph.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Output {
    /// The name that callers know it by.
    pub name: String,
    /// Where it comes from.
    pub value: Value,
}

/// One place where a value is read.
///
/// This type is frozen: no release will add a variant, so a `match` needs no catch-all arm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// By a node, as the operand at this position.
    Operand(NodeId, usize),
    /// By the caller, as the output at this position.
    Output(usize),
}

/// A pure computation from named inputs to named outputs. It prints as, and parses from, the text form.
///
/// Index it by a [`NodeId`] for the node. Methods panic on an id from another graph or of a removed node.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    /// An edge runs from a producer to a reader, and holds the operand's position until it is removed.
    nodes: StableDiGraph<Node, Option<usize>>,
    garbage: links::Garbage,
    inputs: Vec<Value>,
    outputs: Vec<Output>,
    rounding: Rounding,
    metadata: IndexMap<String, String>,
    annotations: Recipe,
}

impl Index<NodeId> for Graph {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        let node = &self.nodes[id.0];
        assert!(!node.links.is_removed, "node `{}` was removed", node.name);
        node
    }
}

impl Graph {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of nodes, with inputs and constants.
    pub fn node_count(&self) -> usize {
        self.nodes.node_count() - self.garbage.nodes
    }

    /// Every node, in no particular order.
    pub(crate) fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.ids().map(|id| &self[id])
    }

    /// Whether some node has [bodies](Operator::bodies).
    pub fn has_bodies(&self) -> bool {
        self.nodes().any(|node| !node.op().bodies().is_empty())
    }

    /// This graph, and then the bodies of its live nodes, with theirs.
    pub fn with_all_bodies(&self) -> Vec<&Graph> {
        let mut graphs = vec![self];
        let mut visited = 0;
        while let Some(&graph) = graphs.get(visited) {
            visited += 1;
            graphs.extend(graph.live_order().into_iter().flat_map(|id| graph[id].op().bodies()));
        }
        graphs
    }

    /// Whether `id` is a node. The id of a removed node may be given out again.
    pub fn contains(&self, id: NodeId) -> bool {
        self.nodes.node_weight(id.0).is_some_and(|node| !node.links.is_removed)
    }

    /// The inputs, in order. [`value_name`](Self::value_name) gives the names that callers know them by.
    pub fn inputs(&self) -> &[Value] {
        &self.inputs
    }

    /// The outputs, in order.
    pub fn outputs(&self) -> &[Output] {
        &self.outputs
    }

    /// How integer operators rescale.
    pub fn rounding(&self) -> Rounding {
        self.rounding
    }

    /// Notes that travel with the model, such as how it was quantized.
    pub fn metadata(&self) -> &IndexMap<String, String> {
        &self.metadata
    }

    /// The quantization settings given by [`annotate`](Self::annotate).
    pub fn annotations(&self) -> &Recipe {
        &self.annotations
    }

    /// The type of a value.
    pub fn ty(&self, value: Value) -> &TensorType {
        &self[value.node()].types()[value.index()]
    }

    /// The name of a value: its tensor's in the source model, or else its node's. Names need not be unique.
    pub fn value_name(&self, value: Value) -> &str {
        let node = &self[value.node()];
        node.result_names.get(value.index()).and_then(Option::as_deref).unwrap_or(node.name())
    }

    /// A different name for every value: its own, with a number added where that is taken. Inputs keep theirs.
    pub fn unique_names(&self) -> IndexMap<Value, String> {
        let values: Vec<_> = self.order().into_iter().flat_map(|id| self.results(id)).collect();
        let mut taken: HashSet<String> = values.iter().map(|&value| self.value_name(value).to_owned()).collect();
        let mut last_suffix: HashMap<&str, usize> = HashMap::new();
        let mut unique = |value| {
            let name = self.value_name(value);
            let Some(suffix) = last_suffix.get_mut(name) else {
                last_suffix.insert(name, 0);
                return name.to_owned();
            };
            loop {
                *suffix += 1;
                let candidate = format!("{name}.{suffix}");
                if taken.insert(candidate.clone()) {
                    return candidate;
                }
            }
        };
        values.into_iter().map(|value| (value, unique(value))).collect()
    }

    /// The values that a node produces.
    pub fn results(&self, id: NodeId) -> Values {
        (0..self[id].types().len()).map(|index| id.result(index)).collect()
    }

    /// The operator that produces `value`, if it is a `T`.
    pub fn producer<T: Operator>(&self, value: Value) -> Option<&T> {
        self[value.node()].op().downcast()
    }

    /// The tensor, if `value` is a constant node's.
    pub fn constant(&self, value: Value) -> Option<&Tensor> {
        self.producer::<Constant>(value).map(Constant::tensor)
    }

    /// The tensor, if `value` is a constant, or small arithmetic on constants and fixed shapes.
    pub fn known(&self, value: Value) -> Option<&Tensor> {
        match self.fact(value)? {
            Fact::Exact(tensor) => Some(tensor),
            Fact::Partial(_) => None,
        }
    }

    /// Everywhere that `value` is read, graph outputs included. The order depends on how the graph was edited.
    pub fn uses(&self, value: Value) -> Vec<Use> {
        self.each_use(value).collect()
    }

    /// How many times `value` is read, graph outputs included.
    pub fn use_count(&self, value: Value) -> usize {
        self.each_use(value).count()
    }

    /// The one place where `value` is read, if there is exactly one.
    pub fn only_use(&self, value: Value) -> Option<Use> {
        let mut uses = self.each_use(value);
        uses.next().filter(|_| uses.next().is_none())
    }

    /// The node that reads `value`, if nothing else does and it reads it once.
    pub fn only_reader(&self, value: Value) -> Option<NodeId> {
        if let Use::Operand(reader, _) = self.only_use(value)? { Some(reader) } else { None }
    }
}
