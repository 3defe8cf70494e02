//! `stop_gradient`.

use crate::{
    Attributes, Backward, Call, Error, Gradients, Graph, NodeId, OpError, Operator, Role, Signature, Tensors, Types,
    Values,
};

/// Its operand, treated as a constant by differentiation. `x + stop_gradient(f(x) − x)` has the value of `f(x)` and
/// passes gradients straight through.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StopGradient;

impl Attributes for StopGradient {}

impl Operator for StopGradient {
    fn name(&self) -> &'static str {
        "stop_gradient"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let [x] = signature.exactly()?;
        Ok(vec![x.clone()])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        Ok(vec![call.operand(0)?.clone()])
    }

    fn role(&self) -> Role {
        Role::MovesValues
    }

    fn is_elementwise(&self) -> bool {
        true
    }

    fn expand(&self, graph: &mut Graph, node: NodeId) -> Result<Option<Values>, Error> {
        Ok(Some(graph[node].present_operands().collect()))
    }

    fn gradient(&self, _: &Backward<'_>) -> Result<Option<Gradients>, Error> {
        Ok(Some(Gradients::new()))
    }
}
