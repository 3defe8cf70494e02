//! Bringing a graph into the operators that a back end has.

use qcc_ir::ops::Clip;
use qcc_ir::settings::Rules;
use qcc_ir::{Clamp, Graph, NodeId, Values};

use crate::{Backend, Error};

/// An operator may expand into others that expand, but not for ever.
const MAX_EXPANSIONS: usize = 8;

/// Runs the back end's own passes, expands the nodes that it lacks, and refuses by name those that remain.
///
/// The result is what [`Backend::compile`] takes.
pub fn legalize(backend: &dyn Backend, graph: Graph) -> Result<Graph, Error> {
    let mut graph = prepared(backend, graph)?;
    let lacking = expand_unsupported(backend, &mut graph)?;
    if lacking.is_empty() {
        return Ok(graph);
    }
    let nodes = lacking.into_iter().map(|(id, reason)| (graph[id].name().to_owned(), reason)).collect();
    Err(Error::Unsupported { backend: backend.name().into(), nodes })
}

fn prepared(backend: &dyn Backend, graph: Graph) -> Result<Graph, Error> {
    let graph = backend.prepare(graph)?;
    let blame =
        |fault| Error::Failed(format!("the passes of the `{}` back end broke the graph: {fault}", backend.name()));
    graph.verify().map_err(blame)?;
    Ok(graph)
}

/// Replaces the nodes that `backend` lacks by simpler ones where it can. Returns those that it still lacks, and why.
pub fn expand_unsupported(backend: &dyn Backend, graph: &mut Graph) -> Result<Vec<(NodeId, String)>, Error> {
    let refused = |graph: &Graph| -> Vec<(NodeId, String)> {
        let computed = graph.live_order().into_iter().filter(|&id| !graph[id].operands().is_empty());
        computed.filter_map(|id| Some((id, backend.supports(graph, id).err()?))).collect()
    };
    let (rules, mut lacking) = (backend.rules(), refused(graph));
    for _ in 0..MAX_EXPANSIONS {
        let mut expanded = false;
        for &(id, _) in &lacking {
            let Some(values) = simpler(graph, id, &rules)? else { continue };
            graph.results(id).into_iter().zip(values).try_for_each(|(old, new)| graph.replace(old, new))?;
            expanded = true;
        }
        if !expanded {
            break;
        }
        graph.remove_dead();
        lacking = refused(graph);
    }
    Ok(lacking)
}

/// The node with its activation apart, if the back end does not fuse that, or else its expansion.
fn simpler(graph: &mut Graph, id: NodeId, rules: &Rules) -> Result<Option<Values>, qcc_ir::Error> {
    let node = graph[id].clone();
    let unfused = node.op().fused_clamp().filter(|&clamp| !rules.fuses(clamp));
    let Some((clamp, bare)) = unfused.zip(node.op().with_fused_clamp(Clamp::NONE)) else {
        return node.op().expand(graph, id);
    };
    let bare = graph.insert(node.with_operands(node.operands().iter().copied()).with_shared_op(bare))?.value();
    Ok(Some(Values::from_elem(graph.add_as(node.name(), Clip::new(clamp), &[bare], node.ty().elem.clone())?, 1)))
}
