//! `remove-dead`.

use qcc_ir::Graph;

use crate::{Context, Pass, PassError};

pub(super) struct RemoveDead;

impl Pass for RemoveDead {
    fn name(&self) -> &str {
        "remove-dead"
    }

    fn summary(&self) -> &str {
        "Removes the nodes that no output depends on"
    }

    fn run(&self, graph: &mut Graph, context: &mut Context) -> Result<(), PassError> {
        for &node in &graph.order()[graph.live_order().len()..] {
            context.applied(graph[node].name(), "no output depends on it");
        }
        graph.remove_dead();
        Ok(())
    }
}
