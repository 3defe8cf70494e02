//! Quantizing a model that has branches or loops.
//!
//! The stages see such a model in the flat form, where the nodes of its bodies are like any others.

use qcc_ir::Graph;
use qcc_ir::diagnostic::{Error, ErrorKind, Result};

use super::job::Goal;

/// The graph that the stages start from.
pub(super) fn for_stages(graph: Graph, goal: Goal) -> Result<Graph> {
    if !graph.is_nested() {
        return Ok(graph);
    }
    if goal == Goal::Training { unrolled(graph.specialised(&[])?) } else { Ok(graph.flattened()?.into_owned()) }
}

/// The graph as it is delivered.
pub(super) fn finished(graph: Graph) -> Result<Graph> {
    Ok(if graph.is_flat() { graph.nested()?.into_owned() } else { graph })
}

/// Gradients pass through no body, so each must be written out.
fn unrolled(mut graph: Graph) -> Result<Graph> {
    while let Some(id) = graph.live_order().into_iter().find(|&id| !graph[id].op().bodies().is_empty()) {
        let Some(values) = graph[id].shared_op().expand(&mut graph, id)? else {
            let message = "qcc cannot train through a branch or a loop that is decided while the model runs";
            return Err(Error::new(ErrorKind::Unsupported, message)
                .at_node(graph[id].name())
                .with_help("decide it with --fix or --shape, or use `qcc quantize`"));
        };
        for (old, new) in graph.results(id).into_iter().zip(values) {
            graph.replace(old, new)?;
        }
        graph.remove_dead();
    }
    Ok(graph)
}
