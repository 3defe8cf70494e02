//! GELU and SiLU: `x` times a gate, which is a line in an S-shaped function of a polynomial in `x`.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use qcc_ir::ops::{Binary, Unary, UnaryKind};
use qcc_ir::{Graph, NewNode, NodeId, Value};

use super::pattern::{Cubic, either_way, factors, polynomial, scalar};
use crate::{Patch, Skip};

/// Models write constants with as few as five digits.
const TOLERANCE: f64 = 5e-5;

/// √(2/π).
const SLOPE: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;

/// The inner function, the gate in terms of it, its argument in terms of `x`, and what the whole is.
const SPELLINGS: [(UnaryKind, Cubic, Cubic, UnaryKind); 5] = [
    (UnaryKind::Erf, [0.5, 0.5, 0.0, 0.0], [0.0, FRAC_1_SQRT_2, 0.0, 0.0], UnaryKind::Gelu),
    (UnaryKind::Erf, [0.5, -0.5, 0.0, 0.0], [0.0, -FRAC_1_SQRT_2, 0.0, 0.0], UnaryKind::Gelu),
    (UnaryKind::Tanh, [0.5, 0.5, 0.0, 0.0], [0.0, SLOPE, 0.0, 0.044715 * SLOPE], UnaryKind::GeluTanh),
    (UnaryKind::Sigmoid, [0.0, 1.0, 0.0, 0.0], [0.0, 2.0 * SLOPE, 0.0, 0.08943 * SLOPE], UnaryKind::GeluTanh),
    (UnaryKind::Sigmoid, [0.0, 1.0, 0.0, 0.0], [0.0, 1.0, 0.0, 0.0], UnaryKind::Silu),
];

pub(super) fn gated(graph: &Graph, node: NodeId) -> Result<Patch, Skip> {
    let (number, found) = factors(graph, node.value());
    let pair = found.try_into().map_err(|_| Skip::NoMatch)?;
    let activation = |x: Value, gate: Value| {
        let inner = innermost(graph, gate)?;
        let (function, argument) = (graph.producer::<Unary>(inner)?, graph[inner.node()].operand(0)?);
        let (line, argument) =
            (polynomial(graph, gate, inner)?.map(|term| term * number), polynomial(graph, argument, x)?);
        let near = |a: Cubic, b: Cubic| a.iter().zip(b).all(|(a, b)| (a - b).abs() <= TOLERANCE * b.abs());
        let spelling = SPELLINGS.iter().find(|s| s.0 == function.kind && near(line, s.1) && near(argument, s.2))?;
        graph.ty(x).is_compatible(graph[node].ty()).then_some((x, spelling.3))
    };
    let (x, kind) = either_way(pair, activation).ok_or(Skip::NoMatch)?;
    Ok(Patch::replace(node, NewNode::new(graph[node].name(), Unary::new(kind), [x])))
}

/// What is left of `gate` without the few steps that add or multiply by a number.
fn innermost(graph: &Graph, gate: Value) -> Option<Value> {
    let inside = |&value: &Value| {
        graph.producer::<Binary>(value)?;
        graph[value.node()].present_operands().find(|&operand| scalar(graph, operand).is_none())
    };
    std::iter::successors(Some(gate), inside).take(4).last()
}
