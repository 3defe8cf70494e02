//! Decides which nodes share a kernel.
//!
//! A kernel stores one node's result, its root. It computes a cheap producer on the way instead of loading it,
//! if nothing else reads that producer. At most one member, the anchor, decides the shape of the kernel.

use std::collections::{BTreeMap, HashMap};

use indexmap::IndexSet;
use qcc_ir::ops::{Cast, Dequantize};
use qcc_ir::{Graph, NodeId, Use, Value};

use super::ops::{Anchor, Form, form};

/// Bounds a kernel's code, its parameters, and the recursion that writes it.
const MOST_MEMBERS: usize = 32;

/// How a kernel goes through an operand, from the most freedom to fuse to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Access {
    /// Each element once, at the position of the root's element that is being computed.
    Aligned,
    /// Each element about once, in any order.
    Once,
    /// Each element several times.
    Repeated,
    /// Straight from memory.
    Stored,
}

pub(super) struct Group<'a> {
    pub root: NodeId,
    pub anchor: Option<(NodeId, &'a dyn Anchor)>,
    /// The root first, and each member before its operands.
    pub members: IndexSet<NodeId>,
}

impl<'a> Group<'a> {
    /// `positions` gives each live node's place in the schedule.
    pub fn ending_at(graph: &'a Graph, root: NodeId, positions: &HashMap<NodeId, usize>) -> Self {
        let mut group = Self { root, anchor: None, members: IndexSet::new() };
        // The last node first, so that all its readers have been decided. Each entry lists their accesses.
        let mut candidates = BTreeMap::from([((positions[&root], root), vec![Access::Aligned])]);
        while let Some(((_, node), accesses)) = candidates.pop_last() {
            let access = accesses.iter().copied().max().unwrap_or(Access::Stored);
            let Some(form) = form(graph, node) else { continue };
            let is_live = |place: &Use| !matches!(place, Use::Operand(reader, _) if !positions.contains_key(reader));
            let is_private = || graph.uses(node.value()).into_iter().filter(is_live).count() == accesses.len();
            let joins = node == root
                || match form {
                    _ if access == Access::Stored || group.members.len() == MOST_MEMBERS => false,
                    Form::Known => false,
                    _ if widens_a_constant(graph, node) => true,
                    Form::Anchor(anchor) => {
                        access == Access::Aligned && group.anchor.is_none() && anchor.has_epilogue() && is_private()
                    }
                    _ => (access == Access::Aligned || accesses == [Access::Once]) && is_private(),
                };
            if !joins {
                continue;
            }
            group.members.insert(node);
            if let Form::Anchor(anchor) = form {
                group.anchor = Some((node, anchor));
            }
            for (slot, operand) in graph[node].operands().iter().enumerate() {
                let Some(operand) = *operand else { continue };
                let accesses = candidates.entry((positions[&operand.node()], operand.node())).or_default();
                accesses.push(operand_access(graph, node, form, slot, operand).max(access));
            }
        }
        group
    }
}

/// Such weights stay narrow in memory, and each reader converts what it needs.
fn widens_a_constant(graph: &Graph, node: NodeId) -> bool {
    let converts = graph[node].is::<Dequantize>() || graph[node].is::<Cast>();
    converts && graph[node].present_operands().all(|operand| graph.constant(operand).is_some())
}

fn operand_access(graph: &Graph, node: NodeId, form: Form<'_>, slot: usize, operand: Value) -> Access {
    let (given, made) = (graph.ty(operand).element_count(), graph[node].ty().element_count());
    match form {
        Form::Known => Access::Stored,
        Form::Anchor(anchor) => anchor.access(graph, node, slot),
        Form::Elementwise(_) if given == made => Access::Aligned,
        Form::Movement(_) if given >= made => Access::Once,
        Form::Elementwise(_) | Form::Movement(_) => Access::Repeated,
    }
}
