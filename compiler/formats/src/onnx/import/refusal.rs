//! One error for everything in a model that qcc lacks.

use indexmap::{IndexMap, IndexSet};

use qcc_ir::diagnostic::{Error, ErrorKind, printable, quoted};

use super::order;
use crate::onnx::proto;

/// The most tensors that a suggested cut names.
const MAX_CUT: usize = 16;

/// What was refused so far.
#[derive(Default)]
pub struct Refusals {
    /// For each missing thing, the first node that needs it and how many do.
    causes: IndexMap<String, (String, usize)>,
    /// The last computed tensors that could be imported.
    frontier: IndexSet<String>,
}

impl Refusals {
    pub fn add(&mut self, cause: String, node: &str) {
        self.causes.entry(cause).or_insert_with(|| (node.into(), 0)).1 += 1;
    }

    pub fn suggest_cut(&mut self, tensor: &str) {
        self.frontier.insert(tensor.into());
    }

    pub fn into_result(self, body: &proto::Graph) -> Result<(), Error> {
        if self.causes.is_empty() {
            return Ok(());
        }
        let line = |(cause, (node, count)): (&String, &(String, usize))| {
            let more = if *count > 1 { format!(" and {} more", count - 1) } else { String::new() };
            format!("\n  {}: node {}{more}", printable(cause), quoted(node))
        };
        let message = format!("qcc does not support:{}", self.causes.iter().map(line).collect::<String>());
        let names: Vec<_> = self.frontier.iter().map(|name| printable(name)).collect();
        let frontier: Vec<_> = self.frontier.iter().map(String::as_str).collect();
        let keeps_most = 2 * weights_read(body, &order::needed(&body.node, &frontier)?) >= weights_in(body);
        let help = match names.len() {
            _ if !keeps_most => "export the model without these".into(),
            1..=MAX_CUT => format!("keep the model up to there with `--cut-at {}`", names.join(",")),
            _ => "export the model without these, or keep it up to some tensors with `--cut-at NAMES`".into(),
        };
        Err(Error::new(ErrorKind::Unsupported, message).with_help(help))
    }
}

/// How many values the graph stores, in its bodies too.
fn weights_in(graph: &proto::Graph) -> u128 {
    graph.initializer.iter().map(length).chain(graph.node.iter().map(weights_held)).sum()
}

/// How many of them `nodes` hold or read.
fn weights_read(graph: &proto::Graph, nodes: &[&proto::Node]) -> u128 {
    let read: IndexSet<_> = nodes.iter().flat_map(|node| order::reads(node)).collect();
    let stored = graph.initializer.iter().filter(|tensor| read.contains(tensor.name.as_str()));
    stored.map(length).chain(nodes.iter().copied().map(weights_held)).sum()
}

fn weights_held(node: &proto::Node) -> u128 {
    let held = |attribute: &proto::Attribute| {
        attribute.t.as_deref().map_or(0, length) + attribute.g.as_deref().map_or(0, weights_in)
    };
    node.attribute.iter().map(held).sum()
}

fn length(tensor: &proto::Tensor) -> u128 {
    tensor.dims.iter().fold(1u64, |length, size| length.saturating_mul(size.unsigned_abs())).into()
}
