//! Inferring the types of a flat graph again, node for node.

use std::collections::HashSet;

use super::{BodyInput, IfEnd, members};
use crate::{Error, Graph, NodeId, Value, Values};

/// Gives a value in place of the input at a position, or `None` to keep that input.
pub(crate) type Bind<'a> = &'a dyn Fn(&mut Graph, usize) -> Result<Option<Value>, Error>;

impl Graph {
    /// This graph on the inputs that `bind` gives, with its nodes in the same order.
    ///
    /// A branch that does not suit them keeps the types that it has, since those inputs cannot pick it.
    pub(crate) fn rebound(&self, bind: Bind<'_>) -> Result<Self, Error> {
        let mut kept = HashSet::new();
        loop {
            let mut position = 0;
            let mut failed = None;
            let outcome = self.rebuilt(|new, id, operands| {
                position += 1;
                if position <= self.inputs().len()
                    && let Some(value) = bind(new, position - 1)?
                {
                    return Ok(Values::from_elem(value, 1));
                }
                let results = new.copy_node(self, id, operands).inspect_err(|_| failed = Some(id))?;
                if self[id].is::<BodyInput>() && self[id].operand(1).is_some_and(|start| kept.contains(&start)) {
                    new.restate(results[0].node(), &self[id]);
                }
                Ok(results)
            });
            match failed.and_then(|id| self.innermost_branch(id, &kept)) {
                Some(start) => drop(kept.insert(start)),
                None => return outcome,
            }
        }
    }

    /// The start of the smallest branch that holds the node, among those not in `except`.
    fn innermost_branch(&self, id: NodeId, except: &HashSet<Value>) -> Option<Value> {
        let ends = self.live_order().into_iter().filter(|&end| self[end].is::<IfEnd>());
        let starts = ends.flat_map(|end| IfEnd::STARTS.map(|slot| self[end].operand(slot))).flatten();
        let bodies = starts.filter(|start| !except.contains(start)).map(|start| (start, members(self, start)));
        let around = bodies.filter(|(_, members)| members.contains(&id));
        around.min_by_key(|(_, members)| members.len()).map(|(start, _)| start)
    }
}
