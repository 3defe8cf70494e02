//! Changing a graph in place. The verifier checks what these leave unchecked.

use std::collections::HashSet;

use super::{Graph, NodeId, Output, Use, Value};
use crate::ops::Input;
use crate::{Error, OpError};

impl Graph {
    /// Makes every reader of `old` read `new`, except `new`'s own node. The types must be compatible.
    pub fn replace(&mut self, old: Value, new: Value) -> Result<(), Error> {
        if !self.ty(old).is_compatible(self.ty(new)) {
            let cause = OpError::mismatch("its replacement", self.ty(old).summary(), self.ty(new).summary());
            return Err(cause.at(self[old.node()].name()));
        }
        for place in self.uses(old) {
            if !matches!(place, Use::Operand(reader, _) if reader == new.node()) {
                self.set_use(place, new);
            }
        }
        Ok(())
    }

    /// Makes one operand or output read `value`. Its type is not checked, and the reader's is not inferred again.
    pub fn set_use(&mut self, place: Use, value: Value) {
        match place {
            Use::Output(index) => {
                let old = std::mem::replace(&mut self.outputs[index].value, value);
                self.nodes[old.node().0].links.outputs.retain(|&own| own != index);
                self.nodes[value.node().0].links.outputs.push(index);
            }
            Use::Operand(reader, slot) => self.set_operand(reader, slot, value),
        }
    }

    /// Gives a node another name.
    pub fn rename_node(&mut self, id: NodeId, name: &str) {
        self.nodes[id.0].name = name.to_owned();
    }

    /// Gives a value a name apart from its node's.
    pub fn rename_value(&mut self, value: Value, name: &str) {
        let names = &mut self.nodes[value.node().0].result_names;
        names.resize(names.len().max(value.index() + 1), None);
        names[value.index()] = Some(name.to_owned());
    }

    /// Takes all the outputs away, so that others can be added.
    pub fn take_outputs(&mut self) -> Vec<Output> {
        for output in &self.outputs {
            self.nodes[output.value.node().0].links.outputs.clear();
        }
        std::mem::take(&mut self.outputs)
    }

    /// Removes a node that nothing reads, then whatever only it read. Inputs stay.
    pub fn remove_if_unused(&mut self, id: NodeId) {
        let mut pending = vec![id];
        while let Some(id) = pending.pop() {
            if self.contains(id) && !self.is_used(id) && !self[id].is::<Input>() {
                pending.extend(self[id].present_operands().map(Value::node));
                self.detach(id);
            }
        }
        self.sweep();
    }

    /// Removes the nodes that no output depends on, and returns how many. Inputs stay.
    pub fn remove_dead(&mut self) -> usize {
        let live: HashSet<_> = self.live_order().into_iter().collect();
        let dead: Vec<_> = self.ids().filter(|id| !live.contains(id)).collect();
        dead.iter().for_each(|&id| self.detach(id));
        self.sweep();
        dead.len()
    }

    /// Removes the inputs that nothing reads and that `select` picks by name.
    pub fn remove_unused_inputs(&mut self, select: impl Fn(&str) -> bool) {
        let is_removed = |input: &Value| !self.is_used(input.node()) && select(self.value_name(*input));
        let (removed, kept): (Vec<_>, Vec<_>) = self.inputs.iter().copied().partition(is_removed);
        self.inputs = kept;
        for input in removed {
            self.detach(input.node());
        }
    }

    /// States the shape that `value` was seen to have, in a graph that is only for estimates.
    #[doc(hidden)]
    pub fn assume_shape(&mut self, value: Value, shape: &[usize]) {
        let ty = &mut self.nodes[value.node().0].types[value.index()];
        *ty = ty.with_shape(shape);
    }

    /// Makes a node claim no more of its results than `like` does.
    pub(crate) fn restate(&mut self, id: NodeId, like: &super::Node) {
        let node = &mut self.nodes[id.0];
        node.types.clone_from(&like.types);
        node.fact.clone_from(&like.fact);
    }

    /// Sets result types that are compatible with the inferred ones, as the text form states them.
    pub(crate) fn set_types(&mut self, id: NodeId, types: crate::Types) {
        self.nodes[id.0].types = types;
    }
}
