//! `pass_within`.

use super::BinaryKind;
use crate::{
    Backward, Builder, Call, Error, Gradients, Graph, NodeId, OpError, Operator, Signature, Tensors, Types, Values,
    attributes, broadcast_shapes, ensure,
};

/// `value` where `x` lies between `low` and `high`, and 0 elsewhere: the gradient of a clamp or a fake-quant.
///
/// Its operands, `value, x, low, high`, are floats and broadcast.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct PassWithin {
    /// Whether the bounds themselves are within.
    pub closed: bool,
}

attributes!(PassWithin { closed });

impl PassWithin {
    /// For `low < x < high`.
    pub const OPEN: Self = Self { closed: false };
    /// For `low <= x <= high`.
    pub const CLOSED: Self = Self { closed: true };
}

impl Operator for PassWithin {
    fn name(&self) -> &'static str {
        "pass_within"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        signature.at_most(4)?;
        let mut ty = signature.float(0)?.clone();
        for index in 1..4 {
            let other = signature.ty(index)?;
            ensure!(other.elem == ty.elem, "it cannot mix {} and {}", ty.summary(), other.summary());
            ty.shape = broadcast_shapes(&ty.shape, &other.shape)?;
        }
        Ok(vec![ty])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let operand = |index| Ok::<_, OpError>(call.operand(index)?.broadcast_to(&call.shape())?.to_f64());
        let (values, x, low, high) = (operand(0)?, operand(1)?, operand(2)?, operand(3)?);
        let below = |a: f64, b: f64| a < b || self.closed && a == b;
        let pass = |at: usize| if below(low[at], x[at]) && below(x[at], high[at]) { values[at] } else { 0.0 };
        call.result(&(0..values.len()).map(pass).collect::<Vec<_>>())
    }

    fn is_elementwise(&self) -> bool {
        true
    }

    fn expand(&self, graph: &mut Graph, node: NodeId) -> Result<Option<Values>, Error> {
        let (name, operands) = (graph[node].name().to_owned(), graph[node].present_operands().collect::<Vec<_>>());
        let &[value, x, low, high] = &operands[..] else { return Ok(None) };
        let (b, below) =
            (Builder::new(graph, name), if self.closed { BinaryKind::LessEqual } else { BinaryKind::Less });
        let within = b.binary(BinaryKind::And, b.binary(below, low, x)?, b.binary(below, x, high)?)?;
        Ok(Some(Values::from_elem(b.select(within, value, 0.0)?, 1)))
    }

    fn gradient(&self, b: &Backward<'_>) -> Result<Option<Gradients>, Error> {
        b.summed([b.node(*self, &[b.gradient(), b.operand(1)?, b.operand(2)?, b.operand(3)?])?])
    }
}
