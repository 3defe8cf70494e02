//! The CPU's own rewrites, which change no result and are never stored.

pub(crate) mod attention;

use qcc_ir::ops::ConvTranspose;
use qcc_ir::{Error, Graph, NodeId};

pub(crate) fn prepare(mut graph: Graph) -> Result<Graph, Error> {
    for id in graph.live_order() {
        expand(&mut graph, id)?;
        attention::read_in_place(&mut graph, id)?;
    }
    graph.remove_dead();
    Ok(graph)
}

/// An integer transposed convolution runs as a plain one, whose channels are then spread over the pixels.
fn expand(graph: &mut Graph, id: NodeId) -> Result<(), Error> {
    let is_integer = graph[id].operand(0).is_some_and(|x| graph.ty(x).elem.is_quantized());
    if (graph[id].is::<ConvTranspose>() && is_integer || graph[id].op().is_deferred())
        && let Some(values) = graph[id].shared_op().expand(graph, id)?
    {
        graph.results(id).into_iter().zip(values).try_for_each(|(old, new)| graph.replace(old, new))?;
    }
    Ok(())
}
