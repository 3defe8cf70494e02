//! `if`.

use std::sync::Arc;

use super::{body_results, check_single, either, tensors_from, truth, types_from};
use crate::{
    Attributes, Call, DType, Error, Graph, NodeId, OpError, OperandRole, Operator, RunBody, Signature, Tensor,
    TensorType, Tensors, Types, Values, ensure,
};

/// Runs its first body if its first operand is true, and else its second.
///
/// Both bodies take the other operands as their inputs. Their outputs, which are the results, may differ in size, but
/// not in element type or rank.
#[derive(Clone, Debug, Default)]
pub struct If {
    bodies: Vec<Graph>,
}

impl Attributes for If {}

impl If {
    /// A choice between these two bodies.
    pub fn new(then: Graph, otherwise: Graph) -> Self {
        Self { bodies: vec![then, otherwise] }
    }

    /// The position of the body that `condition` picks.
    pub(crate) fn taken(condition: &Tensor) -> Result<usize, OpError> {
        Ok(usize::from(!truth(condition)?))
    }
}

/// The results of an `if` whose bodies give these types.
pub(crate) fn joined_types(then: &[TensorType], otherwise: &[TensorType]) -> Result<Types, OpError> {
    ensure!(then.len() == otherwise.len(), "its bodies have {} and {} outputs", then.len(), otherwise.len());
    let pairs = then.iter().zip(otherwise).enumerate();
    pairs.map(|(index, (a, b))| either(a, b, || format!("result {index}"))).collect()
}

impl Operator for If {
    fn name(&self) -> &'static str {
        "if"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [then, otherwise] = &self.bodies[..] else {
            return Err(OpError::mismatch("the number of bodies", 2, self.bodies.len()));
        };
        check_single(signature.ty(0)?, DType::Bool, "its condition")?;
        let given = types_from(signature, 1)?;
        if let Some(condition) = signature.known(0) {
            // The other body need not suit these operands.
            return body_results(&self.bodies[Self::taken(condition)?], &given);
        }
        joined_types(&body_results(then, &given)?, &body_results(otherwise, &given)?)
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        call.interpret_bodies(self)
    }

    fn operand_role(&self, index: usize, _: &TensorType) -> OperandRole {
        if index == 0 { OperandRole::Index } else { OperandRole::Data }
    }

    fn bodies(&self) -> &[Graph] {
        &self.bodies
    }

    fn with_bodies(&self, bodies: Vec<Graph>) -> Option<Arc<dyn Operator>> {
        Some(Arc::new(Self { bodies }))
    }

    fn drive(&self, operands: &[Option<&Tensor>], run: &mut RunBody<'_>) -> Result<Tensors, OpError> {
        let condition = operands.first().copied().flatten().ok_or(OpError::MissingOperand { index: 0 })?;
        run(Self::taken(condition)?, &tensors_from(operands, 1)?)
    }

    fn expand(&self, graph: &mut Graph, node: NodeId) -> Result<Option<Values>, Error> {
        let operands: Vec<_> = graph[node].present_operands().collect();
        let Some(condition) = graph.known(operands[0]) else { return Ok(None) };
        let taken = Self::taken(condition).map_err(|cause| cause.at(graph[node].name()))?;
        graph.splice(&self.bodies[taken], &operands[1..]).map(Some)
    }
}
