//! The graph builder. Every node is type-checked as it is added.

use std::sync::Arc;

use super::links::Links;
use super::{Graph, NewNode, Node, NodeId, Output, Value};
use crate::limits::MAX_NODES;
use crate::ops::{Constant, Input};
use crate::settings::{Selector, Settings};
use crate::{ElemType, Error, OpError, Operator, Rounding, Tensor, TensorType};

impl Graph {
    /// Adds an input.
    pub fn add_input(&mut self, name: &str, ty: TensorType) -> Result<Value, Error> {
        let value = self.add(name, Input::new(ty), &[])?;
        self.inputs.push(value);
        Ok(value)
    }

    /// Adds a constant.
    pub fn add_constant(&mut self, name: &str, tensor: Tensor) -> Value {
        let (types, fact) = (vec![tensor.ty()], Some(crate::operator::Fact::Exact(tensor.clone())));
        let NewNode { name, op, operands, result_names, .. } = NewNode::new(name, Constant::new(tensor), [None; 0]);
        self.attach(Node { name, op, operands, types, result_names, fact, links: Links::default() }).value()
    }

    /// Adds a node, and returns its first result.
    pub fn add(&mut self, name: &str, op: impl Operator, operands: &[Value]) -> Result<Value, Error> {
        self.insert(NewNode::new(name, op, operands.iter().copied())).map(NodeId::value)
    }

    /// Adds a node whose result's element type must be declared, such as a `quantize` or an integer `conv`.
    pub fn add_as(
        &mut self,
        name: &str,
        op: impl Operator,
        operands: &[Value],
        elem: impl Into<ElemType>,
    ) -> Result<Value, Error> {
        self.insert(NewNode::new(name, op, operands.iter().copied()).declaring([elem.into()])).map(NodeId::value)
    }

    /// Adds a node that may have absent operands or several results.
    pub fn insert(&mut self, node: NewNode) -> Result<NodeId, Error> {
        let NewNode { name, op, operands, declared, result_names } = node;
        if self.node_count() >= MAX_NODES {
            return Err(OpError::Unsupported(format!("a graph of more than {MAX_NODES} nodes")).at(&name));
        }
        let op = with_rounding(op, self.rounding);
        let (types, fact) = self.analyse(&*op, &operands, &declared).map_err(|cause| cause.at(&name))?;
        Ok(self.attach(Node { name, op, operands, types, result_names, fact, links: Links::default() }))
    }

    /// Adds an output.
    pub fn add_output(&mut self, name: &str, value: Value) {
        self.nodes[value.node().0].links.outputs.push(self.outputs.len());
        self.outputs.push(Output { name: name.to_owned(), value });
    }

    /// Sets how integer operators rescale, in bodies too.
    pub fn set_rounding(&mut self, rounding: Rounding) {
        self.rounding = rounding;
        for node in self.nodes.node_weights_mut() {
            node.op = with_rounding(node.op.clone(), rounding);
        }
    }

    /// The notes that travel with the model, for changing.
    pub fn metadata_mut(&mut self) -> &mut indexmap::IndexMap<String, String> {
        &mut self.metadata
    }

    /// Says how to quantize `value` and the node that produces it, as a recipe entry for its name would.
    pub fn annotate(&mut self, value: Value, settings: Settings) {
        self.annotate_name(self.value_name(value).to_owned(), settings);
    }

    pub(crate) fn annotate_name(&mut self, name: String, settings: Settings) {
        self.annotations = std::mem::take(&mut self.annotations).with(Selector::Exact(name), settings);
    }

    /// Forgets the annotations, once they have been obeyed.
    pub fn clear_annotations(&mut self) {
        self.annotations = Default::default();
    }
}

/// `op`, with bodies that rescale as the graph around them does.
fn with_rounding(op: Arc<dyn Operator>, rounding: Rounding) -> Arc<dyn Operator> {
    if op.bodies().iter().all(|body| body.rounding == rounding) {
        return op;
    }
    let mut bodies = op.bodies().to_vec();
    bodies.iter_mut().for_each(|body| body.set_rounding(rounding));
    op.with_bodies(bodies).unwrap_or(op)
}
