//! The reference interpreter, which defines what every graph computes.

use std::collections::HashMap;

use smallvec::SmallVec;

use crate::operator::{Fact, Operand};
use crate::{
    Call, ElemType, Error, Graph, Node, NodeId, OpError, Operator, Rounding, Signature, Tensor, TensorType, Tensors,
    Types,
};

/// Runs `graph` on one tensor for each input, and returns its outputs.
pub fn interpret(graph: &Graph, inputs: &[Tensor]) -> Result<Vec<Tensor>, Error> {
    interpret_with(&*graph.nested()?, inputs, |_, _| {})
}

/// Like [`interpret`], and shows each node's results to `observe` as they are computed.
pub fn interpret_with(
    graph: &Graph,
    inputs: &[Tensor],
    mut observe: impl FnMut(NodeId, &[Tensor]),
) -> Result<Vec<Tensor>, Error> {
    graph.check_inputs(inputs)?;
    let order = graph.live_order();
    let mut last_reader = HashMap::new();
    for &id in &order {
        last_reader.extend(graph[id].present_operands().map(|operand| (operand.node(), Some(id))));
    }
    last_reader.extend(graph.outputs().iter().map(|output| (output.value.node(), None)));

    let mut values: HashMap<NodeId, Tensors> =
        graph.inputs().iter().zip(inputs).map(|(input, tensor)| (input.node(), vec![tensor.clone()])).collect();
    for id in order {
        let node = &graph[id];
        if !values.contains_key(&id) {
            let operands: Vec<_> =
                node.operands().iter().map(|slot| slot.map(|v| &values[&v.node()][v.index()])).collect();
            let results = evaluate_node(node, &operands, graph.rounding())?;
            values.insert(id, results);
        }
        observe(id, &values[&id]);
        for operand in node.present_operands().filter(|operand| last_reader[&operand.node()] == Some(id)) {
            values.remove(&operand.node());
        }
    }
    Ok(graph.outputs().iter().map(|output| values[&output.value.node()][output.value.index()].clone()).collect())
}

/// The results of one node for these operand values.
pub fn evaluate_node(node: &Node, operands: &[Option<&Tensor>], rounding: Rounding) -> Result<Tensors, Error> {
    evaluate(node.op(), operands, &node.result_elems(), rounding).map_err(|cause| cause.at(node.name()))
}

/// An operand's type in one run, and its value if that is at hand.
pub type SizedOperand<'a> = (&'a TensorType, Option<&'a Tensor>);

/// The types of one node's results for these operands. A size that depends on a value that is not given stays unknown.
pub fn infer_node(node: &Node, operands: &[Option<SizedOperand<'_>>]) -> Result<Types, Error> {
    let fact = |slot: &Option<SizedOperand<'_>>| Some(Fact::Exact(slot.as_ref()?.1?.clone()));
    let facts: SmallVec<[_; 4]> = operands.iter().map(fact).collect();
    let mut typed = SmallVec::<[_; 4]>::new();
    typed.extend(
        operands.iter().zip(&facts).map(|(slot, fact)| slot.map(|(ty, _)| Operand { ty, fact: fact.as_ref() })),
    );
    let declared: SmallVec<[_; 2]> = node.types().iter().map(|ty| ty.elem.clone()).collect();
    Signature { operands: &typed, declared: &declared }.infer(node.op()).map_err(|cause| cause.at(node.name()))
}

pub(crate) fn evaluate(
    op: &dyn Operator,
    operands: &[Option<&Tensor>],
    declared: &[ElemType],
    rounding: Rounding,
) -> Result<Tensors, OpError> {
    // Inferring again, with every value known, settles the free dimensions and checks what only the values can show.
    let known: Vec<_> = operands.iter().map(|slot| slot.map(|x| (x.ty(), Fact::Exact(x.clone())))).collect();
    let typed: Vec<_> =
        known.iter().map(|slot| slot.as_ref().map(|(ty, fact)| Operand { ty, fact: Some(fact) })).collect();
    let types = Signature { operands: &typed, declared }.infer(op)?;
    let call = Call { operands, results: &types, rounding };
    crate::check_memory(call.working_bytes(op))?;
    let results = crate::fixed_point::evaluate(op, &call)?.map_or_else(|| op.eval(&call), Ok)?;
    if results.len() != types.len() {
        return Err(OpError::mismatch("the number of evaluated results", types.len(), results.len()));
    }
    match results.iter().zip(&types).find(|(result, ty)| !result.ty().is_compatible(ty)) {
        Some((result, ty)) => Err(OpError::mismatch("an evaluated result", ty.summary(), result.ty().summary())),
        None => Ok(results),
    }
}
