//! Which nodes the outputs need, and in what order.

use std::collections::{HashMap, HashSet};

use crate::onnx::proto::{Graph, Node};
use qcc_ir::diagnostic::{Error, ErrorKind, Result, quoted};

/// A node's name for messages. Many files leave nodes unnamed.
pub fn name_of(node: &Node) -> &str {
    [&node.name].into_iter().chain(&node.output).find(|name| !name.is_empty()).unwrap_or(&node.op_type)
}

/// The names that a body defines.
pub fn own_names(body: &Graph) -> impl Iterator<Item = &str> {
    let stored = body.initializer.iter().map(|tensor| &tensor.name);
    let given = body.input.iter().map(|input| &input.name);
    stored.chain(given).chain(body.node.iter().flat_map(|node| &node.output)).map(String::as_str)
}

/// The names that a node reads, with those that its branches read from around them.
pub fn reads(node: &Node) -> Vec<&str> {
    let mut names: Vec<_> = node.input.iter().map(String::as_str).filter(|name| !name.is_empty()).collect();
    for branch in node.attribute.iter().filter_map(|attribute| attribute.g.as_ref()) {
        let own: HashSet<_> = own_names(branch).collect();
        let read = branch.node.iter().flat_map(reads).chain(branch.output.iter().map(|output| &*output.name));
        names.extend(read.filter(|name| !own.contains(name)));
    }
    names
}

/// The nodes that `outputs` depend on, each after those that it reads. The file's own order need not be one.
pub fn needed<'a>(nodes: &'a [Node], outputs: &[&str]) -> Result<Vec<&'a Node>> {
    let mut producers = HashMap::new();
    for (index, node) in nodes.iter().enumerate() {
        for name in node.output.iter().filter(|name| !name.is_empty()) {
            if producers.insert(name.as_str(), index).is_some() {
                let message = format!("the tensor {} is written twice", quoted(name));
                return Err(Error::new(ErrorKind::Model, message).at_node(name_of(node)));
            }
        }
    }
    #[derive(Clone, Copy, PartialEq)]
    enum State {
        Unseen,
        Open,
        Done,
    }
    let (mut states, mut order) = (vec![State::Unseen; nodes.len()], Vec::new());
    let visits = |names: &[&str]| names.iter().rev().filter_map(|name| Some((*producers.get(name)?, false))).collect();
    let mut pending: Vec<_> = visits(outputs);
    while let Some((index, is_leaving)) = pending.pop() {
        match states[index] {
            State::Done => {}
            State::Unseen => {
                states[index] = State::Open;
                pending.push((index, true));
                pending.extend::<Vec<_>>(visits(&reads(&nodes[index])));
            }
            State::Open if is_leaving => {
                states[index] = State::Done;
                order.push(&nodes[index]);
            }
            State::Open => {
                let message = "it depends on its own result, through a cycle";
                return Err(Error::new(ErrorKind::Model, message).at_node(name_of(&nodes[index])));
            }
        }
    }
    Ok(order)
}
