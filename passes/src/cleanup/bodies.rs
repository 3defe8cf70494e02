//! Rules of `fold-constants` for the bodies of branches and loops, which it sees in the flat form.

use qcc_ir::flat::{BodyInput, IfEnd, end_of, is_stored};
use qcc_ir::ops::Require;
use qcc_ir::{Graph, NodeId};

use crate::{Match, Patch, Skip};

/// A branch whose condition is known is the body that this picks.
pub(super) fn pick_branch(graph: &Graph, node: NodeId) -> Result<Patch, Skip> {
    let (_, [condition]) = graph.matches::<IfEnd, 1>(node)?;
    let is_first = graph.known(condition).ok_or(Skip::NoMatch)?.bytes() == [1];
    let count = graph[node].types().len();
    let skipped = IfEnd::FIRST_OUTPUT + if is_first { 0 } else { count };
    let outputs = graph[node].present_operands().skip(skipped).take(count).collect();
    Ok(Patch::build_all(|_| Ok(outputs)).noting("its condition is known, so only one body is left"))
}

/// A body reads a constant directly. So it does any value, if it always runs.
pub(super) fn read_directly(graph: &Graph, node: NodeId) -> Result<Patch, Skip> {
    let (_, [value, start]) = graph.matches::<BodyInput, 2>(node)?;
    if !is_stored(graph, value) && end_of(graph, start).is_some() {
        return Err(Skip::NoMatch);
    }
    Ok(Patch::forward(value).noting("the body reads the value itself"))
}

pub(super) fn drop_met_requirement(graph: &Graph, node: NodeId) -> Result<Patch, Skip> {
    let (require, [value, condition]) = graph.matches::<Require, 2>(node)?;
    require.check(graph.known(condition).ok_or(Skip::NoMatch)?)?;
    Ok(Patch::forward(value).noting("its condition is known to hold"))
}
