//! Reverse-mode differentiation. The backward graph is written in the same IR, so any back end can run it.

use std::collections::{HashMap, HashSet};

use qcc_ir::ops::ReduceKind;
use qcc_ir::{Backward, Builder, ElemType, Error, Graph, NodeId, OpError, Value};

use crate::{Context, Pass, PassError};

/// An operator may expand into others that expand, but not for ever.
const MAX_EXPANSIONS: usize = 8;

/// Adds nodes that compute the gradient of the sum of `loss` with respect to each of `parameters`.
///
/// A parameter that `loss` does not depend on gets `None`. Shapes must be fixed, and only `f32` values carry gradients.
/// Existing values stay valid; call [`Graph::remove_dead`] once the wanted gradients are read.
pub fn gradients(graph: &mut Graph, loss: Value, parameters: &[Value]) -> Result<Vec<Option<Value>>, Error> {
    let name = format!("{}{}", graph[loss.node()].name(), Backward::SUFFIX);
    let builder = Builder::new(graph, name);
    let seed = builder.broadcast(1.0, &builder.shape(loss)?)?;
    let mut sweep = Sweep { graph, varying: parameters.iter().copied().collect(), sums: HashMap::from([(loss, seed)]) };
    sweep.back_from(&[loss], &[], 0)?;
    Ok(parameters.iter().map(|parameter| sweep.sums.get(parameter).copied()).collect())
}

struct Sweep<'a> {
    graph: &'a mut Graph,
    /// The values that depend on a parameter.
    varying: HashSet<Value>,
    /// The gradient of each value, as far as its readers have been visited.
    sums: HashMap<Value, Value>,
}

impl Sweep<'_> {
    /// Carries the gradients of `ends` back as far as `starts`.
    fn back_from(&mut self, ends: &[Value], starts: &[Value], depth: usize) -> Result<(), Error> {
        let mut order = ancestors(self.graph, ends, starts);
        order.retain(|&id| {
            let varies = self.graph[id].present_operands().any(|operand| self.varying.contains(&operand));
            let floats = self.graph.results(id).into_iter().filter(|&result| self.graph.ty(result).elem.is_float());
            self.varying.extend(floats.filter(|_| varies));
            varies
        });
        order.into_iter().rev().try_for_each(|id| self.back_through(id, depth))
    }

    fn back_through(&mut self, id: NodeId, depth: usize) -> Result<(), Error> {
        let (node, results) = (self.graph[id].clone(), self.graph.results(id));
        let incoming: Vec<_> = results.iter().map(|result| self.sums.get(result).copied()).collect();
        if incoming.iter().all(Option::is_none) {
            return Ok(());
        }
        if let [Some(gradient)] = incoming[..]
            && node.ty().elem == ElemType::F32
            && let Some(gradients) = Backward::through(self.graph, id, gradient)?
        {
            let mut pairs =
                node.operands().iter().zip(gradients).filter_map(|(operand, gradient)| operand.zip(gradient));
            return pairs.try_for_each(|(operand, gradient)| self.accumulate(operand, gradient, node.name()));
        }

        let expansion = if depth < MAX_EXPANSIONS { node.op().expand(self.graph, id)? } else { None };
        let lacking =
            || OpError::Unsupported(format!("the gradient of `{}` on {}", node.op().name(), node.ty().elem.summary()));
        let expansion = expansion.ok_or_else(|| lacking().at(node.name()))?;
        let operands: Vec<_> = node.present_operands().collect();
        for ((&old, &new), gradient) in results.iter().zip(&expansion).zip(incoming) {
            // The forward pass then runs once, through the nodes whose values the backward pass needs.
            self.graph.replace(old, new)?;
            if let Some(gradient) = gradient {
                self.add(new, gradient, node.name())?;
            }
        }
        self.back_from(&expansion, &operands, depth + 1)
    }

    fn accumulate(&mut self, operand: Value, gradient: Value, reader: &str) -> Result<(), Error> {
        let (expected, found) = (self.graph.ty(operand), self.graph.ty(gradient));
        if !self.varying.contains(&operand) {
            Ok(())
        } else if expected.is_compatible(found) {
            self.add(operand, gradient, reader)
        } else {
            Err(OpError::mismatch("an operand's gradient", expected.summary(), found.summary()).at(reader))
        }
    }

    fn add(&mut self, value: Value, mut gradient: Value, reader: &str) -> Result<(), Error> {
        if let Some(&earlier) = self.sums.get(&value) {
            gradient = Builder::new(self.graph, format!("{reader}{}", Backward::SUFFIX)).add(earlier, gradient)?;
        }
        self.sums.insert(value, gradient);
        Ok(())
    }
}

/// The nodes that `ends` depend on, producers first, without going past `starts`.
fn ancestors(graph: &Graph, ends: &[Value], starts: &[Value]) -> Vec<NodeId> {
    let mut seen: HashSet<_> = starts.iter().map(|value| value.node()).collect();
    let (mut order, mut pending) = (Vec::new(), ends.iter().map(|value| (value.node(), false)).collect::<Vec<_>>());
    while let Some((id, is_ready)) = pending.pop() {
        if is_ready {
            order.push(id);
        } else if seen.insert(id) {
            pending.push((id, true));
            pending.extend(graph[id].present_operands().map(|operand| (operand.node(), false)));
        }
    }
    order
}

/// Adds an output `NAME/gradient` for each `f32` input: the gradient of the sum of the first output.
#[derive(Clone, Copy, Debug, Default)]
pub struct Differentiate;

impl Pass for Differentiate {
    fn name(&self) -> &str {
        "differentiate"
    }

    fn summary(&self) -> &str {
        "Adds the gradient of the first output's sum with respect to each float input"
    }

    fn run(&self, graph: &mut Graph, _: &mut Context) -> Result<(), PassError> {
        let Some(first) = graph.outputs().first().cloned() else { return Ok(()) };
        let loss =
            Builder::new(graph, first.name).reduce_all(ReduceKind::Sum, first.value).map_err(PassError::failed)?;
        let inputs: Vec<_> = graph.inputs().iter().copied().filter(|&x| graph.ty(x).elem == ElemType::F32).collect();
        for (gradient, &input) in gradients(graph, loss, &inputs).map_err(PassError::failed)?.into_iter().zip(&inputs) {
            let name = format!("{}{}", graph.value_name(input), Backward::SUFFIX);
            let builder = Builder::new(graph, &name);
            let gradient = gradient.map_or_else(|| builder.broadcast(0.0, &builder.shape(input)?), Ok);
            graph.add_output(&name, gradient.map_err(PassError::failed)?);
        }
        graph.remove_dead();
        Ok(())
    }
}
