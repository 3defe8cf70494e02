//! The passes that tidy a graph without changing what it computes.

mod bodies;
mod constants;
mod dead;
mod duplicates;
mod fold_batch_norm;
mod fold_constants;
mod fold_pads;
mod fuse_activations;
mod no_ops;
mod saturate;
mod transposes;

use qcc_ir::settings::Rules;
use qcc_ir::{Graph, NewNode, NodeId, Value};

pub use saturate::{Equality, Matched, Saturate};

use crate::Pipeline;

impl Pipeline {
    /// The passes that run before a model is quantized or compiled.
    pub fn cleanup() -> Self {
        Self::cleanup_for(&Rules::default())
    }

    /// Like [`cleanup`](Self::cleanup), fusing only the activations that `rules` allow.
    pub fn cleanup_for(rules: &Rules) -> Self {
        Self::new()
            .with(dead::RemoveDead)
            .with(fold_constants::FoldConstants)
            .with(no_ops::pass())
            .with(crate::recognize())
            .with(transposes::pass())
            .with(duplicates::MergeDuplicates)
            .with(Saturate::new())
            .with(fold_pads::pass())
            .with(fold_batch_norm::pass())
            .with(fuse_activations::pass(rules))
            .with(crate::narrow_rows())
    }
}

/// A node like `node`, with `first` as its first operand.
fn with_first_operand(graph: &Graph, node: NodeId, first: Value) -> NewNode {
    graph[node].with_operands([Some(first)].into_iter().chain(graph[node].operands().iter().skip(1).copied()))
}

/// Adds copies of the nodes in `chain`, last first, each reading the one before, and the first reading `start`.
fn copy_chain(graph: &mut Graph, chain: &[NodeId], start: Value) -> Result<Value, qcc_ir::Error> {
    chain.iter().rev().try_fold(start, |value, &node| Ok(graph.insert(with_first_operand(graph, node, value))?.value()))
}
