//! Who reads each node.
//!
//! petgraph removes an edge by walking its producer's list, which is quadratic for a value with many readers. So edges
//! and nodes are only marked as gone, and swept out together once they outnumber the others.

use std::sync::Arc;

use petgraph::Direction;
use petgraph::stable_graph::EdgeIndex;
use petgraph::visit::EdgeRef;
use smallvec::SmallVec;

use super::{Graph, Node, NodeId, Use, Value};
use crate::ops::Cast;

/// How one node is tied to the others.
#[derive(Clone, Debug, Default)]
pub(super) struct Links {
    /// The edge of each operand.
    edges: SmallVec<[Option<EdgeIndex>; 3]>,
    /// How many operands of other nodes read this one.
    readers: usize,
    /// The positions of the graph outputs that this node produces.
    pub outputs: Vec<usize>,
    pub is_removed: bool,
}

/// How much is marked as gone.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Garbage {
    pub nodes: usize,
    edges: usize,
}

impl Graph {
    pub(super) fn attach(&mut self, node: Node) -> NodeId {
        let id = NodeId(self.nodes.add_node(node));
        (0..self[id].operands.len()).for_each(|slot| self.link(id, slot));
        id
    }

    fn link(&mut self, reader: NodeId, slot: usize) {
        let Some(producer) = self[reader].operands[slot].map(|value| value.node().0) else { return };
        let edge = self.nodes.add_edge(producer, reader.0, Some(slot));
        self.nodes[producer].links.readers += 1;
        let edges = &mut self.nodes[reader.0].links.edges;
        edges.resize(edges.len().max(slot + 1), None);
        edges[slot] = Some(edge);
    }

    fn unlink(&mut self, reader: NodeId, slot: usize) {
        let edge = self.nodes[reader.0].links.edges.get_mut(slot).and_then(Option::take);
        let Some((edge, operand)) = edge.zip(self[reader].operand(slot)) else { return };
        self.nodes[edge] = None;
        self.nodes[operand.node().0].links.readers -= 1;
        self.garbage.edges += 1;
    }

    pub(super) fn set_operand(&mut self, reader: NodeId, slot: usize, value: Value) {
        self.unlink(reader, slot);
        let operands = &mut self.nodes[reader.0].operands;
        operands.resize(operands.len().max(slot + 1), None);
        operands[slot] = Some(value);
        self.link(reader, slot);
    }

    /// Removes a node. Its readers must be removed too before the next [`sweep`](Self::sweep).
    pub(super) fn detach(&mut self, id: NodeId) {
        (0..self[id].operands.len()).for_each(|slot| self.unlink(id, slot));
        let node = &mut self.nodes[id.0];
        // A constant's bytes are freed at once.
        (node.op, node.fact, node.links.is_removed) = (Arc::new(Cast), None, true);
        self.garbage.nodes += 1;
    }

    pub(super) fn sweep(&mut self) {
        if 2 * (self.garbage.nodes + self.garbage.edges) <= self.nodes.capacity().0 + self.nodes.edge_count() {
            return;
        }
        self.nodes.clear_edges();
        self.nodes.retain_nodes(|nodes, index| !nodes[index].links.is_removed);
        self.nodes.node_weights_mut().for_each(|node| node.links.readers = 0);
        self.garbage = Garbage::default();
        for id in self.ids().collect::<Vec<_>>() {
            (0..self[id].operands.len()).for_each(|slot| self.link(id, slot));
        }
    }

    /// Every node, in no particular order.
    pub(super) fn ids(&self) -> impl Iterator<Item = NodeId> + '_ {
        self.nodes.node_indices().map(NodeId).filter(|&id| self.contains(id))
    }

    /// Like [`uses`](Self::uses), one at a time.
    pub fn each_use(&self, value: Value) -> impl Iterator<Item = Use> + '_ {
        let links = &self[value.node()].links;
        let edges = self.nodes.edges_directed(value.node().0, Direction::Outgoing);
        let readers = edges.filter_map(|edge| Some((NodeId(edge.target()), (*edge.weight())?))).take(links.readers);
        let operands = readers.filter(move |&(reader, slot)| self[reader].operands[slot] == Some(value));
        let outputs = links.outputs.iter().filter(move |&&index| self.outputs[index].value == value);
        operands.map(|(reader, slot)| Use::Operand(reader, slot)).chain(outputs.map(|&index| Use::Output(index)))
    }

    /// Whether `value` is a graph output.
    pub fn is_output(&self, value: Value) -> bool {
        self[value.node()].links.outputs.iter().any(|&index| self.outputs[index].value == value)
    }

    /// Whether any result of the node is read.
    pub fn is_used(&self, id: NodeId) -> bool {
        self[id].links.readers > 0 || !self[id].links.outputs.is_empty()
    }
}
