//! Nodes, and the handles that refer to them and their results.

use std::sync::Arc;

use petgraph::stable_graph::NodeIndex;
use smallvec::SmallVec;

use super::links::Links;
use crate::operator::Fact;
use crate::{ElemType, Operator, TensorType, Types};

/// A node of one graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NodeId(pub(super) NodeIndex);

impl NodeId {
    /// The node's result at `index`.
    pub fn result(self, index: usize) -> Value {
        Value { node: self, index: index as u32 }
    }

    /// The node's first result, which for most operators is the only one.
    pub fn value(self) -> Value {
        self.result(0)
    }
}

/// One result of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value {
    node: NodeId,
    index: u32,
}

impl Value {
    /// The node that produces it.
    pub fn node(self) -> NodeId {
        self.node
    }

    /// Which of that node's results it is.
    pub fn index(self) -> usize {
        self.index as usize
    }
}

/// A node's operands in order. An optional one may be absent.
pub type Operands = SmallVec<[Option<Value>; 3]>;
/// A short list of values.
pub type Values = SmallVec<[Value; 2]>;

/// An operator applied to operands.
#[derive(Clone, Debug)]
pub struct Node {
    pub(super) name: String,
    pub(super) op: Arc<dyn Operator>,
    pub(super) operands: Operands,
    pub(super) types: Types,
    pub(super) result_names: Vec<Option<String>>,
    /// What is known of the first result.
    pub(super) fact: Option<Fact>,
    pub(super) links: Links,
}

impl Node {
    /// The name from the source model, for messages, recipes and reports. Names need not be unique.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The operator.
    pub fn op(&self) -> &dyn Operator {
        &*self.op
    }

    /// The operator, for use in another node.
    pub fn shared_op(&self) -> Arc<dyn Operator> {
        self.op.clone()
    }

    /// The operator, if it is a `T`.
    pub fn op_as<T: Operator>(&self) -> Option<&T> {
        self.op().downcast()
    }

    /// Whether the operator is a `T`.
    pub fn is<T: Operator>(&self) -> bool {
        self.op_as::<T>().is_some()
    }

    /// The operands in order. The last is never absent.
    pub fn operands(&self) -> &[Option<Value>] {
        &self.operands
    }

    /// The operand at `index`, if it is there.
    pub fn operand(&self, index: usize) -> Option<Value> {
        *self.operands.get(index)?
    }

    /// The operands that are there.
    pub fn present_operands(&self) -> impl Iterator<Item = Value> + '_ {
        self.operands.iter().flatten().copied()
    }

    /// The types of the results. There is at least one.
    pub fn types(&self) -> &[TensorType] {
        &self.types
    }

    /// The type of the first result.
    pub fn ty(&self) -> &TensorType {
        &self.types[0]
    }

    pub(crate) fn result_elems(&self) -> Vec<ElemType> {
        self.types.iter().map(|ty| ty.elem.clone()).collect()
    }

    /// A node like this one, with its names and declared result elements, on other operands.
    pub fn with_operands(&self, operands: impl IntoIterator<Item = impl Into<Option<Value>>>) -> NewNode {
        NewNode {
            result_names: self.result_names.clone(),
            ..NewNode::shared(&self.name, self.shared_op(), operands).declaring(self.result_elems())
        }
    }
}

/// A node that is not yet in a graph. [`Graph::insert`](crate::Graph::insert) infers its types.
#[derive(Clone, Debug)]
pub struct NewNode {
    pub(super) name: String,
    pub(super) op: Arc<dyn Operator>,
    pub(super) operands: Operands,
    pub(super) declared: Vec<ElemType>,
    pub(super) result_names: Vec<Option<String>>,
}

impl NewNode {
    /// `op` applied to `operands`, which are values or optional values.
    pub fn new(name: &str, op: impl Operator, operands: impl IntoIterator<Item = impl Into<Option<Value>>>) -> Self {
        Self::shared(name, Arc::new(op), operands)
    }

    /// Like [`new`](Self::new), for an operator that is already shared.
    pub fn shared(
        name: &str,
        op: Arc<dyn Operator>,
        operands: impl IntoIterator<Item = impl Into<Option<Value>>>,
    ) -> Self {
        let mut operands: Operands = operands.into_iter().map(Into::into).collect();
        while operands.last() == Some(&None) {
            operands.pop();
        }
        Self { name: name.to_owned(), op, operands, declared: Vec::new(), result_names: Vec::new() }
    }

    /// Declares the results' element types. Only operators that cannot infer them, such as integer ones, look at this.
    pub fn declaring(self, elems: impl IntoIterator<Item = ElemType>) -> Self {
        Self { declared: elems.into_iter().collect(), ..self }
    }

    /// Swaps the operator, keeping the rest.
    pub fn with_op(self, op: impl Operator) -> Self {
        self.with_shared_op(Arc::new(op))
    }

    /// Like [`with_op`](Self::with_op), for an operator that is already shared.
    pub fn with_shared_op(self, op: Arc<dyn Operator>) -> Self {
        Self { op, ..self }
    }
}
