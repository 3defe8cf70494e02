//! What an operator's gradient rule is given.

use std::ops::Deref;

use crate::ops::PassWithin;
use crate::{Builder, Clamp, Error, Graph, Node, NodeId, OpError, Tensor, Value};

/// The gradient of each operand, in its shape. `None`, or a list that ends early, means zero.
pub type Gradients = Vec<Option<Value>>;

/// A node with one `f32` result and fixed shapes, the gradient of that result, and a [`Builder`] for new nodes.
#[derive(Debug)]
pub struct Backward<'a> {
    builder: Builder<'a>,
    node: Node,
    result: Value,
    gradient: Value,
}

impl<'a> Backward<'a> {
    /// The end of the name of every node that computes a gradient. The rest is the name of the node that it is for.
    pub const SUFFIX: &'static str = "/gradient";

    /// Adds the nodes that carry `gradient`, that of the result of `node`, back to its operands.
    ///
    /// Returns `None` if the operator has no rule. Nodes for gradients that the caller has no use for stay unread.
    pub fn through(graph: &'a mut Graph, node: NodeId, gradient: Value) -> Result<Option<Gradients>, Error> {
        let (result, node) = (node.value(), graph[node].clone());
        let builder = Builder::new(graph, format!("{}{}", node.name(), Self::SUFFIX));
        let mut backward = Self { builder, node, result, gradient };
        if let Some(clamp) = backward.node.op().fused_clamp() {
            backward.gradient = backward.unclamped(gradient, result, clamp)?;
        }
        backward.node.op().gradient(&backward)
    }

    /// The gradient of the result, already taken back through any [fused clamp](crate::Operator::fused_clamp).
    pub fn gradient(&self) -> Value {
        self.gradient
    }

    /// The node's result.
    pub fn result(&self) -> Value {
        self.result
    }

    /// A required operand.
    pub fn operand(&self, index: usize) -> Result<Value, Error> {
        self.optional(index).ok_or_else(|| self.error(OpError::MissingOperand { index }))
    }

    /// An operand that may be absent.
    pub fn optional(&self, index: usize) -> Option<Value> {
        self.node.operand(index)
    }

    /// The shape of a required operand.
    pub fn operand_shape(&self, index: usize) -> Result<Vec<usize>, Error> {
        self.shape(self.operand(index)?)
    }

    /// The value of an operand, if it is [known](Graph::known) while compiling.
    pub fn known(&self, index: usize) -> Option<Tensor> {
        self.graph().known(self.optional(index)?).cloned()
    }

    /// The gradients of operands that were broadcast, from their gradients in the result's shape.
    pub fn summed(
        &self,
        gradients: impl IntoIterator<Item = impl Into<Option<Value>>>,
    ) -> Result<Option<Gradients>, Error> {
        let sum = |(index, gradient): (usize, Option<Value>)| {
            gradient.zip(self.optional(index)).map(|(gradient, operand)| self.sum_to(gradient, &self.shape(operand)?))
        };
        gradients
            .into_iter()
            .map(Into::into)
            .enumerate()
            .map(sum)
            .map(Option::transpose)
            .collect::<Result<_, _>>()
            .map(Some)
    }

    /// `gradient` where `x` lies strictly within `clamp`, else 0.
    pub(crate) fn unclamped(&self, gradient: Value, x: Value, clamp: Clamp) -> Result<Value, Error> {
        if clamp.is_none() {
            return Ok(gradient);
        }
        let [low, high] = [clamp.min, clamp.max].map(|bound| self.constant(Tensor::scalar(bound)));
        self.node(PassWithin::OPEN, &[gradient, x, low, high])
    }
}

impl<'a> Deref for Backward<'a> {
    type Target = Builder<'a>;

    fn deref(&self) -> &Builder<'a> {
        &self.builder
    }
}
