//! `require`.

use super::{check_single, truth};
use crate::ops::{Cast, Extent, Gather, Reshape, ShapeOf};
use crate::{
    Call, DType, Entry, Error, Graph, NodeId, OpError, OperandRole, Operator, Role, Signature, Tensor, TensorType,
    Tensors, Types, Values, attributes,
};

/// Its first operand if its second, a condition, is as expected. Otherwise the run fails.
///
/// It is what is left of an [`If`](super::If) of which only one body can run.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Require {
    /// What the condition must be.
    pub expected: bool,
    /// What the error says.
    pub message: String,
}

attributes!(Require { expected, message });

impl Require {
    /// Fails with `message` unless the condition is `expected`.
    pub fn new(expected: bool, message: impl Into<String>) -> Self {
        Self { expected, message: message.into() }
    }

    /// Fails unless `condition` is as expected.
    pub fn check(&self, condition: &Tensor) -> Result<(), OpError> {
        if truth(condition)? == self.expected {
            return Ok(());
        }
        Err(OpError::Invalid(crate::diagnostic::printable(&self.message)))
    }
}

impl Operator for Require {
    fn name(&self) -> &'static str {
        "require"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [x, condition] = signature.exactly()?;
        check_single(condition, DType::Bool, "its condition")?;
        Ok(vec![x.clone()])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        self.check(call.operand(1)?)?;
        Ok(vec![call.operand(0)?.clone()])
    }

    fn role(&self) -> Role {
        Role::MovesValues
    }

    fn operand_role(&self, index: usize, _: &TensorType) -> OperandRole {
        if index == 0 { OperandRole::Data } else { OperandRole::Index }
    }

    fn sketch(&self, signature: &Signature<'_>) -> Option<Vec<Entry>> {
        // A result that is known would be folded, and the check with it.
        signature.entries(0).ok().filter(|entries| entries.iter().any(|entry| entry.int().is_none()))
    }

    /// Picks the value from a list of one, at an index that is out of range where the check fails.
    fn expand(&self, graph: &mut Graph, node: NodeId) -> Result<Option<Values>, Error> {
        let name = graph[node].name().to_owned();
        let (Some(x), Some(condition)) = (graph[node].operand(0), graph[node].operand(1)) else { return Ok(None) };
        let places = if self.expected { vec![1i64, 0] } else { vec![0, 1] };
        let places = graph.add_constant(&name, Tensor::vector(places));
        let condition = graph.add_as(&name, Cast, &[condition], DType::I64)?;
        let condition = graph.add(&name, Reshape::to(&[]), &[condition])?;
        let place = graph.add(&name, Gather::new(0), &[places, condition])?;
        let shape = graph.add(&name, ShapeOf, &[x])?;
        let list = graph.add(&name, Reshape::new([Extent::Fixed(1), Extent::Rest]), &[x])?;
        let picked = graph.add(&name, Gather::new(0), &[list, place])?;
        Ok(Some(Values::from_elem(graph.add(&name, Reshape::by_operand(false), &[picked, shape])?, 1)))
    }
}
