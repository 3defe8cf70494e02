//! The flat form of control flow, in which the nodes of every body stand in the one graph, between markers.
//!
//! Importers build this form and passes work on it, so none of them has to know about bodies. A node belongs to a body
//! if it depends on that body's [`BodyStart`], other than through its end:
//!
//! ```text
//! %then = body_start() : i64[]
//! %inside = body_input(%x, %then) : f32[4]
//! %a = relu(%inside) : f32[4]
//! %else = body_start() : i64[]
//! %y = if_end(%condition, %then, %else, %a, %x) : f32[4]
//! ```
//!
//! Only the nested form runs. [`Graph::nested`] turns an output that lies inside a body into the values that it took,
//! joined along the first axis, which is how calibration looks inside.

mod carried;
mod flatten;
mod markers;
mod nest;
mod rebind;

pub use carried::CarriedAxes;
pub use markers::{BodyCarried, BodyInput, BodyStart, IfEnd, LoopEnd};

use crate::ops::Cast;
use crate::{Error, Graph, Node, NodeId, Role, Use, Value};

/// Whether the node only marks an edge of a body.
pub fn is_marker(node: &Node) -> bool {
    node.is::<BodyStart>() || node.is::<BodyInput>() || node.is::<BodyCarried>() || is_end(node)
}

fn is_end(node: &Node) -> bool {
    node.is::<IfEnd>() || node.is::<LoopEnd>()
}

/// The node that ends the body which `start` begins. A body without one always runs, once.
pub fn end_of(graph: &Graph, start: Value) -> Option<NodeId> {
    graph.each_use(start).find_map(|place| match place {
        Use::Operand(reader, slot) if graph[reader].is::<IfEnd>() && IfEnd::STARTS.contains(&slot) => Some(reader),
        Use::Operand(reader, LoopEnd::START) if graph[reader].is::<LoopEnd>() => Some(reader),
        _ => None,
    })
}

/// The nodes of the body which `start` begins, with those of the bodies inside it.
pub fn members(graph: &Graph, start: Value) -> indexmap::IndexSet<NodeId> {
    let end = end_of(graph, start);
    let mut members = indexmap::IndexSet::from([start.node()]);
    let mut visited = 0;
    while let Some(&id) = members.get_index(visited) {
        visited += 1;
        for place in graph.results(id).into_iter().flat_map(|value| graph.each_use(value)) {
            match place {
                Use::Operand(reader, _) if Some(reader) != end => drop(members.insert(reader)),
                _ => {}
            }
        }
    }
    members
}

/// Whether `value` is a constant, bare or behind a conversion. A body reads it directly, so that it stays a weight.
pub fn is_stored(graph: &Graph, value: Value) -> bool {
    let node = &graph[value.node()];
    let converts = node.op().role() == Role::Converts || node.is::<Cast>();
    graph.constant(value).is_some() || (converts && node.present_operands().all(|x| graph.constant(x).is_some()))
}

/// `value`, from around the body which `start` begins, as that body reads it.
pub fn enter(graph: &mut Graph, start: Value, value: Value) -> Result<Value, Error> {
    if is_stored(graph, value) {
        return Ok(value);
    }
    let name = graph.value_name(value).to_owned();
    match graph.known(value).cloned() {
        Some(tensor) => Ok(graph.add_constant(&name, tensor)),
        None => graph.add(&format!("{name}.in"), BodyInput, &[value, start]),
    }
}
