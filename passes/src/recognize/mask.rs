//! Attention masks. Exporters turn a mask of ones and zeros into floats to add; here it is turned back.

use qcc_ir::ops::{Attention, Cast, Expand, Reshape, Slice, Transpose, Unary, UnaryKind, Where};
use qcc_ir::{DType, ElemType, Error, Graph, NodeId, Rounding, Tensor, Value, evaluate_node};

const MAX_DEPTH: usize = 10;

/// One thing that is added to the scores.
pub(super) enum Mask {
    /// Floats of any size.
    Added(Value),
    /// 0 for the keys that are kept, and this for the others.
    Switched(Switch, f32),
}

/// Says which keys are kept.
#[derive(Clone, PartialEq)]
pub(super) struct Switch {
    /// Booleans or integers, or constant floats, which count as true unless they are 0.
    source: Value,
    /// The reshapes and the like that it goes through.
    moves: Vec<NodeId>,
    /// Whether true keeps a key.
    keeps: bool,
}

impl Mask {
    /// The mask that adds `value`.
    pub(super) fn adding(graph: &Graph, value: Value) -> Self {
        let value = unexpanded(graph, value);
        let switched = || {
            if let Some(tensor) = graph.constant(value) {
                let values = tensor.to_f32();
                let fill = values.iter().copied().find(|&x| x != 0.0).unwrap_or(f32::MIN);
                let switch = Switch { source: value, moves: Vec::new(), keeps: false };
                return values.iter().all(|&x| x == 0.0 || x == fill).then_some((switch, fill));
            }
            let (switch, outcomes) = trace(graph, value, MAX_DEPTH)?;
            match outcomes.to_f32()[..] {
                [fill, 0.0] => Some((switch, fill)),
                [0.0, fill] => Some((Switch { keeps: false, ..switch }, fill)),
                _ => None,
            }
        };
        match switched() {
            Some((switch, fill)) if fill <= Attention::SHUTS_OUT => Self::Switched(switch, fill),
            _ => Self::Added(value),
        }
    }

    /// The mask that puts `fill` in the place of each score where `condition` is not `keeps`.
    pub(super) fn replacing(condition: Value, keeps: bool, fill: f32) -> Self {
        // The lowest float swallows the score that it is added to, so a row with no key left comes out the same too.
        Self::Switched(Switch { source: condition, moves: Vec::new(), keeps }, fill.min(f32::MIN))
    }

    /// Adds the operand that stands for all of `masks`, and returns it with the fill.
    pub(super) fn join(graph: &mut Graph, name: &str, masks: Vec<Self>) -> Result<Option<(Value, f32)>, Error> {
        let mut parts = Vec::new();
        for mask in masks {
            match mask {
                Self::Added(value) => parts.push((value, f32::NEG_INFINITY)),
                Self::Switched(switch, fill) => parts.extend(switch.build(graph, name)?.map(|keep| (keep, fill))),
            }
        }
        if parts.len() <= 1 {
            return Ok(parts.pop());
        }
        let mut sum = None;
        for (mut part, fill) in parts {
            if graph.ty(part).elem != ElemType::F32 {
                let [zero, fill] = [0.0, fill].map(|number| graph.add_constant(name, Tensor::scalar(number)));
                part = graph.add(name, Where, &[part, zero, fill])?;
            }
            sum = Some(sum.map_or(Ok(part), |sum| graph.add(name, qcc_ir::ops::Binary::ADD, &[sum, part]))?);
        }
        Ok(sum.map(|sum| (sum, f32::NEG_INFINITY)))
    }
}

impl Switch {
    /// Adds booleans that are true for the keys that are kept, unless all are.
    fn build(mut self, graph: &mut Graph, name: &str) -> Result<Option<Value>, Error> {
        while self.moves.last().is_some_and(|&last| graph[last].is::<Expand>()) {
            self.moves.pop();
        }
        let mut keep = if self.moves.is_empty() { unexpanded(graph, self.source) } else { self.source };
        if let Some(tensor) = graph.constant(keep) {
            let kept: Vec<u8> = tensor.to_f32().iter().map(|&x| u8::from((x != 0.0) == self.keeps)).collect();
            if !kept.contains(&0) {
                return Ok(None);
            }
            let kept = Tensor::from_bytes(DType::Bool, tensor.shape(), &kept).map_err(|cause| cause.at(name))?;
            (keep, self.keeps) = (graph.add_constant(name, kept), true);
        }
        if graph.ty(keep).elem != DType::Bool.into() {
            keep = graph.add_as(name, Cast, &[keep], DType::Bool)?;
        }
        if !self.keeps {
            keep = graph.add(name, Unary::new(UnaryKind::Not), &[keep])?;
        }
        for node in self.moves {
            let operands = [Some(keep)].into_iter().chain(graph[node].operands()[1..].iter().copied());
            keep = graph.insert(graph[node].with_operands(operands))?.value();
        }
        Ok(Some(keep))
    }
}

/// Attention broadcasts its mask itself.
fn unexpanded(graph: &Graph, mask: Value) -> Value {
    let inside = |&value: &Value| {
        let (node, operand) = (&graph[value.node()], graph[value.node()].operand(0)?);
        (node.is::<Expand>() || node.is::<Cast>() && graph.ty(operand).elem == node.ty().elem).then_some(operand)
    };
    std::iter::successors(Some(mask), inside).take(MAX_DEPTH).last().unwrap_or(mask)
}

/// The one tensor of booleans or integers that `value` is a function of, and its two outcomes: for 0 and for 1.
fn trace(graph: &Graph, value: Value, depth: usize) -> Option<(Switch, Tensor)> {
    let (node, elem) = (&graph[value.node()], &graph.ty(value).elem);
    let through_floats = || {
        let depth = depth.checked_sub(1)?;
        node.present_operands().chain([value]).find(|&value| graph.ty(value).elem.is_float())?;
        if node.is::<Expand>() || node.is::<Reshape>() || node.is::<Transpose>() || node.is::<Slice>() {
            let (mut switch, outcomes) = trace(graph, node.operand(0)?, depth)?;
            switch.moves.push(value.node());
            return Some((switch, outcomes));
        }
        let (mut shared, mut operands) = (None, Vec::new());
        for operand in node.present_operands().filter(|_| node.op().is_elementwise()) {
            if let Some(number) = graph.known(operand).filter(|tensor| tensor.len() == 1) {
                operands.push(number.reshaped(&[]).ok()?);
                continue;
            }
            let (switch, outcomes) = trace(graph, operand, depth)?;
            if graph.ty(operand).rank() != node.ty().rank() || *shared.get_or_insert_with(|| switch.clone()) != switch {
                return None;
            }
            operands.push(outcomes);
        }
        let (switch, operands) = (shared?, operands.iter().map(Some).collect::<Vec<_>>());
        Some((switch, evaluate_node(node, &operands, Rounding::Float).ok()?.pop()?))
    };
    let as_source = || {
        let outcomes = Tensor::from_i64(elem.clone(), &[2], &[0, 1]).ok()?;
        let switch = Switch { source: value, moves: Vec::new(), keeps: true };
        (!elem.is_float() && !elem.is_quantized()).then_some((switch, outcomes))
    };
    through_floats().or_else(as_source)
}
