//! The order in which nodes are printed and run. It depends only on the graph's structure.

use petgraph::visit::NodeIndexable;

use super::{Graph, NodeId};

impl Graph {
    /// The inputs, then each node that an output depends on, after its operands.
    pub fn live_order(&self) -> Vec<NodeId> {
        self.after_operands(self.roots())
    }

    /// Like [`live_order`](Self::live_order), followed by the nodes that no output depends on.
    pub fn order(&self) -> Vec<NodeId> {
        let mut unread: Vec<_> = self.ids().filter(|&id| !self.is_used(id)).collect();
        unread.sort_by_key(|&id| self.value_name(id.value()));
        self.after_operands(self.roots().chain(unread))
    }

    fn roots(&self) -> impl Iterator<Item = NodeId> + '_ {
        self.inputs.iter().chain(self.outputs.iter().map(|output| &output.value)).map(|value| value.node())
    }

    /// A depth-first walk with its own stack, since a graph can be far deeper than the call stack.
    fn after_operands(&self, roots: impl Iterator<Item = NodeId>) -> Vec<NodeId> {
        let mut seen = vec![false; self.nodes.node_bound()];
        let mut is_new = |id: NodeId| !std::mem::replace(&mut seen[id.0.index()], true);
        let (mut order, mut stack) = (Vec::with_capacity(self.node_count()), Vec::new());
        for root in roots {
            stack.extend(is_new(root).then_some((root, 0)));
            while let Some((id, slot)) = stack.pop() {
                let Some(operand) = self[id].operands.get(slot) else {
                    order.push(id);
                    continue;
                };
                stack.push((id, slot + 1));
                stack.extend(operand.map(|value| value.node()).filter(|&node| is_new(node)).map(|node| (node, 0)));
            }
        }
        order
    }
}
