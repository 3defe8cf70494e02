//! Which nodes run by their reference evaluation. With open shapes, some are found only in a run.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use indexmap::IndexSet;
use qcc_ir::Node;

/// The nodes' names, for each operator.
#[derive(Default)]
pub(crate) struct Remarks(Mutex<BTreeMap<&'static str, IndexSet<String>>>);

impl Remarks {
    pub fn note_reference(&self, node: &Node) {
        let mut by_operator = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        by_operator.entry(node.op().name()).or_default().insert(node.name().to_owned());
    }

    pub fn texts(&self) -> Vec<String> {
        let text = |(op, nodes): (&&str, &IndexSet<String>)| {
            let first = nodes[0].escape_debug();
            let others = if nodes.len() > 1 { format!(" and {} more", nodes.len() - 1) } else { String::new() };
            format!("no CPU kernel fits `{op}` in node `{first}`{others}; its slower reference evaluation runs")
        };
        self.0.lock().unwrap_or_else(PoisonError::into_inner).iter().map(text).collect()
    }
}
