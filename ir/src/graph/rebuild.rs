//! Making a new graph from an old one, node by node, with types inferred afresh.

use std::collections::HashMap;

use super::{Graph, NodeId, Operands, Value, Values};
use crate::ops::Input;
use crate::{Error, OpError, Tensor, TensorType};

/// What [`Graph::specialised`] does with one input.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Binding {
    /// Leaves it as it is.
    Free,
    /// Gives it this shape.
    Shape(Vec<usize>),
    /// Gives it this shape, and makes its readers read this constant. It stays an input, which nothing reads.
    Value(Tensor),
}

impl Graph {
    /// A graph with no nodes, and this one's rounding, metadata and annotations.
    pub fn empty_like(&self) -> Self {
        Self {
            rounding: self.rounding,
            metadata: self.metadata.clone(),
            annotations: self.annotations.clone(),
            ..Self::default()
        }
    }

    /// Copies node `id` of `source` into this graph, on other operands. An input becomes an input.
    pub fn copy_node(&mut self, source: &Graph, id: NodeId, operands: Operands) -> Result<Values, Error> {
        let copy = self.insert(source[id].with_operands(operands))?;
        if source[id].is::<Input>() {
            self.inputs.push(copy.value());
        }
        Ok(self.results(copy))
    }

    /// A new graph made by calling `map(new, node, new_operands)` for each live node in order.
    ///
    /// `map` returns the values that stand for the node's results; [`copy_node`](Self::copy_node) keeps it unchanged.
    pub fn rebuilt<E>(
        &self,
        mut map: impl FnMut(&mut Graph, NodeId, Operands) -> Result<Values, E>,
    ) -> Result<Self, E> {
        let mut new = self.empty_like();
        let mut mapped: HashMap<NodeId, Values> = HashMap::with_capacity(self.node_count());
        for id in self.live_order() {
            let operands = self[id].operands.iter().map(|slot| slot.map(|v| mapped[&v.node()][v.index()])).collect();
            let results = map(&mut new, id, operands)?;
            mapped.insert(id, results);
        }
        for output in &self.outputs {
            new.add_output(&output.name, mapped[&output.value.node()][output.value.index()]);
        }
        Ok(new)
    }

    /// Copies the nodes of `body` into this graph, with `inputs` in place of its own, and returns its outputs.
    pub fn splice(&mut self, body: &Graph, inputs: &[Value]) -> Result<Values, Error> {
        self.splice_with(body, inputs, |new, id, operands| new.copy_node(body, id, operands))
    }

    /// Like [`splice`](Self::splice), where `map` adds each node, as it does for [`rebuilt`](Self::rebuilt).
    pub fn splice_with(
        &mut self,
        body: &Graph,
        inputs: &[Value],
        mut map: impl FnMut(&mut Graph, NodeId, Operands) -> Result<Values, Error>,
    ) -> Result<Values, Error> {
        if inputs.len() != body.inputs.len() {
            return Err(OpError::mismatch("the number of inputs", body.inputs.len(), inputs.len()).at("inputs"));
        }
        let mut mapped: HashMap<Value, Value> = body.inputs.iter().copied().zip(inputs.iter().copied()).collect();
        for id in body.live_order().into_iter().skip(inputs.len()) {
            let operands = body[id].operands.iter().map(|slot| slot.map(|value| mapped[&value])).collect();
            mapped.extend(body.results(id).into_iter().zip(map(self, id, operands)?));
        }
        Ok(body.outputs.iter().map(|output| mapped[&output.value]).collect())
    }

    /// The graph with each input bound as `bindings` says, in order, and every shape inferred again, in bodies too.
    ///
    /// An `if` whose condition is then known becomes the body that it picks.
    pub fn specialised(&self, bindings: &[Binding]) -> Result<Self, Error> {
        let bind = |new: &mut Graph, position: usize| {
            let input = self.inputs[position];
            let (name, declared) = (self.value_name(input), self.ty(input));
            let (ty, value) = match bindings.get(position) {
                Some(Binding::Shape(shape)) => (declared.with_shape(shape), None),
                Some(Binding::Value(tensor)) => (tensor.ty(), Some(tensor)),
                _ => return Ok(None),
            };
            check_input(name, declared, &ty)?;
            let input = new.add_input(name, ty)?;
            Ok(Some(value.map_or(input, |tensor| new.add_constant(name, tensor.clone()))))
        };
        if !self.is_nested() {
            return self.rebound(&bind);
        }
        Ok(self.flattened_with(&bind)?.nested()?.into_owned())
    }

    /// Checks that there is one tensor for each input, of a type that fits it.
    pub fn check_inputs(&self, tensors: &[Tensor]) -> Result<(), Error> {
        if tensors.len() != self.inputs.len() {
            return Err(OpError::mismatch("the number of inputs", self.inputs.len(), tensors.len()).at("inputs"));
        }
        let mut pairs = self.inputs.iter().zip(tensors);
        pairs.try_for_each(|(&input, tensor)| check_input(self.value_name(input), self.ty(input), &tensor.ty()))
    }
}

fn check_input(name: &str, declared: &TensorType, given: &TensorType) -> Result<(), Error> {
    if declared.is_compatible(given) {
        return Ok(());
    }
    Err(OpError::mismatch("the input", declared.summary(), given.summary()).at(name))
}
