//! The ONNX operators that qcc reads. Each file lists its own, with the functions that import them.

mod attention;
mod elementwise;
mod fused_attention;
mod indexing;
mod integer;
mod losses;
mod movement;
mod norms;
mod products;
mod quantized;
mod random;
mod recurrent;
mod reductions;
mod resize;
mod selection;
pub mod sequences;
mod signal;
mod spatial;
mod volumes;

use std::collections::HashMap;
use std::sync::LazyLock;

use qcc_ir::Value;

use super::builder::Result;
use super::node::Node;
use crate::onnx::proto;

/// Adds the nodes that compute one source node, and returns its results.
#[derive(Clone, Copy)]
pub enum Handler {
    One(fn(&Node<'_>) -> Result),
    Many(fn(&Node<'_>) -> Result<Vec<Value>>),
}

impl Handler {
    pub fn call(self, node: &Node<'_>) -> Result<Vec<Value>> {
        match self {
            Self::One(import) => Ok(vec![import(node)?]),
            Self::Many(import) => import(node),
        }
    }
}

/// Operators' names, separated by spaces, and what imports them. `ms.` stands for the domain `com.microsoft`.
type Table = &'static [(&'static str, Handler)];

/// The operators by kind.
const TABLES: &[(&str, Table)] = &[
    ("Convolution and pooling", spatial::TABLE),
    ("Resampling", resize::TABLE),
    ("Products", products::TABLE),
    ("Elementwise", elementwise::TABLE),
    ("Normalization", norms::TABLE),
    ("Reduction and ranking", reductions::TABLE),
    ("Shapes and movement", movement::TABLE),
    ("Indexing", indexing::TABLE),
    ("Selection and detection", selection::TABLE),
    ("Sequences", sequences::TABLE),
    ("Random numbers", random::TABLE),
    ("Recurrent", recurrent::TABLE),
    ("Attention", attention::TABLE),
    ("Attention and embeddings, as ONNX Runtime fuses them", fused_attention::TABLE),
    ("Signals", signal::TABLE),
    ("Losses", losses::TABLE),
    ("Quantizing", quantized::TABLE),
    ("On quantized operands", integer::TABLE),
];

fn spelled_out(name: &str) -> String {
    name.replace("ms.", "com.microsoft.")
}

/// The operator's name, after its domain unless that is ONNX's own.
pub fn full_name(node: &proto::Node) -> String {
    if matches!(&*node.domain, "" | "ai.onnx") {
        node.op_type.clone()
    } else {
        format!("{}.{}", node.domain, node.op_type)
    }
}

pub fn find(node: &proto::Node) -> Option<Handler> {
    static HANDLERS: LazyLock<HashMap<String, Handler>> = LazyLock::new(|| {
        let rows = TABLES.iter().flat_map(|(_, table)| *table);
        rows.flat_map(|&(names, handler)| names.split_whitespace().map(move |name| (spelled_out(name), handler)))
            .collect()
    });
    HANDLERS.get(&full_name(node)).copied()
}

/// The names of the operators of each kind.
pub fn operator_names() -> impl Iterator<Item = (&'static str, Vec<String>)> {
    let names = |table: Table| table.iter().flat_map(|row| row.0.split_whitespace()).map(spelled_out).collect();
    let control = ("Control flow", super::control::OPERATORS.map(String::from).into());
    TABLES.iter().map(move |&(kind, table)| (kind, names(table))).chain([control])
}
