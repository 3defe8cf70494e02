//! A graph for Graphviz to draw.

use std::collections::HashMap;

use crate::Graph;
use crate::ops::{Constant, Input};

/// `lines` as a quoted label, in which nothing is an escape or an entity.
fn label(lines: &[&str]) -> String {
    let escaped = |line: &&str| {
        let printable = line.replace(char::is_control, " ");
        printable.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;")
    };
    format!("\"{}\"", lines.iter().map(escaped).collect::<Vec<_>>().join("\\n"))
}

/// The graph in Graphviz's DOT language. Edges show types, and nodes with quantized results are filled.
///
/// The nodes of bodies are drawn with the others, between markers.
pub fn dot(graph: &Graph) -> String {
    let flat = graph.flattened();
    let graph = flat.as_deref().unwrap_or(graph);
    let order = graph.order();
    let numbers: HashMap<_, _> = order.iter().copied().zip(0..).collect();
    let edge = |value: crate::Value, to: &str| {
        format!("  n{} -> {to} [label={}];\n", numbers[&value.node()], label(&[&graph.ty(value).summary()]))
    };
    let mut text = String::from("digraph {\n  node [shape=box];\n");
    for (number, &id) in order.iter().enumerate() {
        let node = &graph[id];
        let shape = match () {
            () if node.is::<Input>() => ", shape=ellipse",
            () if node.is::<Constant>() => ", shape=note",
            () => "",
        };
        let fill = if node.ty().elem.is_quantized() { ", style=filled, fillcolor=lightblue" } else { "" };
        text += &format!("  n{number} [label={}{shape}{fill}];\n", label(&[node.op().name(), node.name()]));
        text.extend(node.present_operands().map(|operand| edge(operand, &format!("n{number}"))));
    }
    for (index, output) in graph.outputs().iter().enumerate() {
        text += &format!("  out{index} [label={}, shape=ellipse];\n", label(&["output", &output.name]));
        text += &edge(output.value, &format!("out{index}"));
    }
    text + "}\n"
}
