//! The graph as lanes beside a list of nodes, as a history of commits is drawn. It needs no layout and fits any size.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Write;

use qcc_ir::{Graph, NodeId};
use serde::Serialize;

/// Edges past this many share the last lane.
const MAX_LANES: usize = 12;
const PITCH: usize = 12;
const ROW_HEIGHT: usize = 40;

/// One row's part of the drawing.
#[derive(Serialize)]
pub(super) struct Lanes {
    /// An SVG path of the edges that cross the row or end in it.
    edges: String,
    /// Where the node's dot is.
    x: usize,
}

fn x_of(lane: usize) -> usize {
    PITCH * (lane.min(MAX_LANES - 1) + 1)
}

/// A row for each of `nodes`, which are in order, and the width of the widest.
pub(super) fn draw(graph: &Graph, nodes: &[NodeId]) -> (Vec<Lanes>, usize) {
    let producers = |id: NodeId| graph[id].present_operands().map(|operand| operand.node());
    let last_reader: HashMap<_, _> =
        nodes.iter().flat_map(|&id| producers(id).map(move |producer| (producer, id))).collect();
    let mut lane_of: HashMap<NodeId, usize> = HashMap::new();
    let (mut free, mut lanes, mut rows) = (BTreeSet::new(), 0, Vec::new());
    let middle = ROW_HEIGHT / 2;
    for &id in nodes {
        let sources: BTreeSet<_> = producers(id).filter_map(|producer| lane_of.get(&producer).copied()).collect();
        let ended = producers(id).filter(|producer| last_reader[producer] == id);
        free.extend(ended.filter_map(|producer| lane_of.remove(&producer)));
        let mut edges = String::new();
        for crossing in (0..lanes.min(MAX_LANES)).filter(|lane| !free.contains(lane)) {
            let _ = write!(edges, "M{} 0V{ROW_HEIGHT}", x_of(crossing));
        }
        let lane = sources.iter().copied().find(|lane| free.contains(lane)).or(free.first().copied()).unwrap_or(lanes);
        lanes = lanes.max(lane + 1);
        let x = x_of(lane);
        for from in sources.into_iter().map(x_of) {
            let _ = write!(edges, "M{from} 0Q{from} {middle} {x} {middle}");
        }
        if last_reader.contains_key(&id) {
            let _ = write!(edges, "M{x} {middle}V{ROW_HEIGHT}");
            free.remove(&lane);
            lane_of.insert(id, lane);
        } else {
            free.insert(lane);
        }
        rows.push(Lanes { edges, x });
    }
    (rows, x_of(lanes.saturating_sub(1)) + PITCH)
}
