//! The verifier. A well-formed graph has:
//!
//! - no cycle, and no operand that refers to a missing result;
//! - on every node, result types that its operator's type rule gives for its operands;
//! - inputs with different names, outputs with different names, and no input node outside the list of inputs;
//! - bodies that are well formed themselves, and nest no deeper than the limit.

use std::collections::HashSet;

use super::{Graph, NodeId};
use crate::limits::MAX_BODY_DEPTH;
use crate::ops::Input;
use crate::{Error, OpError, Signature, ensure};

impl Graph {
    /// Checks that the graph is well formed, and returns the first fault if it is not.
    pub fn verify(&self) -> Result<(), Error> {
        self.faults().into_iter().next().map_or(Ok(()), Err)
    }

    /// Every way in which the graph is not well formed.
    pub fn faults(&self) -> Vec<Error> {
        self.faults_at(0)
    }

    /// The faults of a graph that lies inside `depth` others.
    fn faults_at(&self, depth: usize) -> Vec<Error> {
        let mut faults = Vec::new();
        let mut defined = HashSet::with_capacity(self.node_count());
        for id in self.order() {
            let listed_too_late = defined.len() >= self.inputs.len() && self[id].is::<Input>();
            let result = if listed_too_late {
                Err(OpError::Invalid("it is an input node, but not one of the graph's inputs".into()))
            } else {
                self.verify_node(id, &defined)
            };
            faults.extend(result.err().map(|cause| cause.at(self[id].name())));
            for body in self[id].op().bodies() {
                if depth == MAX_BODY_DEPTH {
                    faults.push(too_deep().at(self[id].name()));
                } else {
                    faults.extend(body.faults_at(depth + 1));
                }
            }
            defined.insert(id);
        }
        let input_names: Vec<_> = self.inputs.iter().map(|&input| self.value_name(input)).collect();
        let output_names = self.outputs.iter().map(|output| &*output.name).collect();
        for (kind, names) in [("inputs", input_names), ("outputs", output_names)] {
            let mut seen = HashSet::new();
            let repeated = names.into_iter().filter(|name| !seen.insert(*name));
            faults.extend(repeated.map(|name| OpError::Invalid(format!("two {kind} have this name")).at(name)));
        }
        faults
    }

    fn verify_node(&self, id: NodeId, defined: &HashSet<NodeId>) -> Result<(), OpError> {
        let node = &self[id];
        for operand in node.present_operands() {
            ensure!(defined.contains(&operand.node()), "it depends on its own result, through a cycle");
            ensure!(operand.index() < self[operand.node()].types.len(), "an operand is a result that does not exist");
        }
        let signature = Signature { operands: &self.typed_operands(&node.operands), declared: &node.result_elems() };
        let inferred = signature.infer(node.op())?;
        check_stated_types(&node.types, &inferred)
    }
}

/// Checks that the types which a node states agree with those that its type rule gives.
pub(crate) fn check_stated_types(stated: &[crate::TensorType], inferred: &[crate::TensorType]) -> Result<(), OpError> {
    if stated.len() != inferred.len() {
        return Err(OpError::mismatch("the number of results", inferred.len(), stated.len()));
    }
    for (stated, inferred) in stated.iter().zip(inferred) {
        stated.check()?;
        if !stated.is_compatible(inferred) {
            return Err(OpError::mismatch("the result type", inferred.summary(), stated.summary()));
        }
    }
    Ok(())
}

pub(crate) fn too_deep() -> OpError {
    OpError::Invalid(format!("its bodies nest deeper than the limit of {MAX_BODY_DEPTH}"))
}
