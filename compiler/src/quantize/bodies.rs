//! Quantizing a model that has branches, loops, or sizes that depend on values.
//!
//! The stages see such a model in the flat form, where the nodes of its bodies are like any others.

use qcc_ir::diagnostic::{Error, ErrorKind, Result};
use qcc_ir::ops::{MatMul, ShapeOf};
use qcc_ir::{Graph, NodeId, Tensor, Value};

use super::job::Goal;
use super::mode::is_convolution;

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

/// Fills in the sizes that only running shows, if a layer has such, so that its work can be estimated.
///
/// `run` gives the outputs of a graph for one sample. The result is not for running.
pub(super) fn with_measured_sizes(mut graph: Graph, run: impl FnOnce(Graph) -> Result<Vec<Tensor>>) -> Result<Graph> {
    let order = graph.live_order();
    let is_open = |value: &Value| graph.ty(*value).element_count().is_none();
    let is_layer = |id: NodeId| is_convolution(&graph, id) || graph[id].is::<MatMul>();
    if !order.iter().any(|&id| is_layer(id) && is_open(&id.value())) {
        return Ok(graph);
    }
    let open: Vec<_> = order.iter().flat_map(|&id| graph.results(id)).filter(is_open).collect();
    let mut probe = graph.clone();
    for (index, &value) in open.iter().enumerate() {
        let shape = probe.add("qcc.sizes", ShapeOf, &[value])?;
        probe.add_output(&format!("qcc.sizes.{index}"), shape);
    }
    for (value, sizes) in open.into_iter().zip(&run(probe)?[graph.outputs().len()..]) {
        // A body gives its sizes once for each time that it runs.
        if let Some(first) = sizes.to_i64().get(..graph.ty(value).rank()) {
            graph.assume_shape(value, &first.iter().map(|&size| size as usize).collect::<Vec<_>>());
        }
    }
    Ok(graph)
}
