//! Rewriting a graph into the operators that have an ONNX form.

use qcc_ir::ops::{Dequantize, FakeQuant, Quantize, Recurrent};
use qcc_ir::{Error, Graph, NewNode, NodeId, OperandRole, Values};

/// An operator may expand into others that expand, but not for ever.
const MAX_ROUNDS: usize = 8;

pub fn prepared(graph: &Graph) -> Result<Graph, Error> {
    let mut graph = graph.clone();
    for _ in 0..MAX_ROUNDS {
        let mut changed = false;
        for id in graph.live_order() {
            if qcc_ir::flat::is_marker(&graph[id]) {
                continue;
            }
            let clips_cell = graph[id].op_as::<Recurrent>().is_some_and(|layer| layer.cell_clip.is_some());
            let values = match super::emitter(&graph[id]).is_some() && !clips_cell {
                true => super::small_integers::widened(&mut graph, id)?,
                false => simpler(&mut graph, id)?,
            };
            let Some(values) = values else { continue };
            graph.results(id).into_iter().zip(values).try_for_each(|(old, new)| graph.replace(old, new))?;
            changed = true;
        }
        if !changed {
            break;
        }
        graph.remove_dead();
    }
    Ok(graph)
}

fn simpler(graph: &mut Graph, id: NodeId) -> Result<Option<Values>, Error> {
    if graph[id].is::<FakeQuant>() {
        return as_conversions(graph, id);
    }
    match graph[id].shared_op().expand(graph, id)? {
        Some(values) => Ok(Some(values)),
        None => in_float(graph, id),
    }
}

fn as_conversions(graph: &mut Graph, id: NodeId) -> Result<Option<Values>, Error> {
    let node = graph[id].clone();
    let (Some(op), Some(x)) = (node.op_as::<FakeQuant>(), node.operand(0)) else { return Ok(None) };
    let known = |slot| graph.known(node.operand(slot)?);
    let grid = match (&op.grid, known(1).zip(known(2))) {
        (Some(grid), _) => grid.clone(),
        (None, Some((min, max))) => op.grid_for(&min.to_f32(), &max.to_f32()).map_err(|cause| cause.at(node.name()))?,
        (None, None) => return Ok(None),
    };
    // `QuantizeLinear` writes no more than 16 bits, so a bias is rounded here.
    let integers =
        match graph.constant(x).filter(|_| grid.storage().bits() > 16).map(|bias| bias.converted(grid.clone())) {
            Some(bias) => graph.add_constant(node.name(), bias.map_err(|cause| cause.at(node.name()))?),
            None => graph.add_as(node.name(), Quantize, &[x], grid)?,
        };
    Ok(Some(Values::from_elem(graph.add_as(node.name(), Dequantize, &[integers], node.ty().elem.clone())?, 1)))
}

/// The float form of an integer node, between conversions.
fn in_float(graph: &mut Graph, id: NodeId) -> Result<Option<Values>, Error> {
    let node = graph[id].clone();
    let is_quantized = |graph: &Graph, x| graph.ty(x).elem.is_quantized();
    let has_bias = |(slot, x): (usize, _)| node.op().operand_role(slot, graph.ty(x)) == OperandRole::Bias;
    if !node.present_operands().any(|x| is_quantized(graph, x)) || node.present_operands().enumerate().any(has_bias) {
        return Ok(None);
    }
    let mut operands = node.operands().to_vec();
    for x in operands.iter_mut().flatten() {
        if is_quantized(graph, *x) {
            *x = graph.add(node.name(), Dequantize, &[*x])?;
        }
    }
    let float = graph.insert(NewNode::shared(node.name(), node.shared_op(), operands))?;
    let stored = |(y, ty): (_, &qcc_ir::TensorType)| match ty.elem.is_quantized() {
        true => graph.add_as(node.name(), Quantize, &[y], ty.elem.clone()),
        false => Ok(y),
    };
    (0..node.types().len())
        .map(|index| float.result(index))
        .zip(node.types())
        .map(stored)
        .collect::<Result<_, _>>()
        .map(Some)
}
