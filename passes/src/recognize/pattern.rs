//! Small questions about float arithmetic, from which the patterns are built.

use qcc_ir::ops::{Binary, BinaryKind, Unary, UnaryKind};
use qcc_ir::{Graph, Value};

/// No spelling nests deeper, and a limit keeps the work at each node constant.
const MAX_DEPTH: usize = 6;

/// The number, if `value` is one known float.
pub(super) fn scalar(graph: &Graph, value: Value) -> Option<f64> {
    graph.known(value).filter(|tensor| tensor.len() == 1 && tensor.elem().is_float()).map(|tensor| tensor.to_f64()[0])
}

/// The operands, if `value` is this function of floats, with no fused activation.
pub(super) fn binary(graph: &Graph, value: Value, kind: BinaryKind) -> Option<[Value; 2]> {
    let node = &graph[value.node()];
    let matches = node.op_as() == Some(&Binary::new(kind)) && node.ty().elem.is_float();
    Some([node.operand(0).filter(|_| matches)?, node.operand(1)?])
}

/// The operand, if `value` is this function of it, in float.
pub(super) fn unary(graph: &Graph, value: Value, kind: UnaryKind) -> Option<Value> {
    graph.producer::<Unary>(value).filter(|unary| unary.kind == kind)?;
    graph[value.node()].operand(0).filter(|&x| graph.ty(x).elem.is_float() && !graph.ty(value).elem.is_quantized())
}

/// The base, if `value` is it to the constant power `exponent`.
pub(super) fn power(graph: &Graph, value: Value, exponent: f64) -> Option<Value> {
    binary(graph, value, BinaryKind::Pow).filter(|pair| scalar(graph, pair[1]) == Some(exponent)).map(|pair| pair[0])
}

/// The first answer that `find` gives for the two operands, in either order.
pub(super) fn either_way<T>([a, b]: [Value; 2], find: impl Fn(Value, Value) -> Option<T>) -> Option<T> {
    find(a, b).or_else(|| find(b, a))
}

/// The operand and the factor, if `value` is that operand multiplied or divided by a known number.
pub(super) fn scaled(graph: &Graph, value: Value) -> Option<(Value, f64)> {
    let product = || either_way(binary(graph, value, BinaryKind::Mul)?, |x, by| Some((x, scalar(graph, by)?)));
    let quotient = || binary(graph, value, BinaryKind::Div).and_then(|[x, by]| Some((x, 1.0 / scalar(graph, by)?)));
    product().or_else(quotient).filter(|&(x, _)| graph.ty(x).rank() == graph.ty(value).rank())
}

/// `value` as a known number times other values, however the products are bracketed. A shared value is one factor.
pub(super) fn factors(graph: &Graph, value: Value) -> (f64, Vec<Value>) {
    let (mut number, mut found, mut pending) = (1.0, Vec::new(), vec![(value, 0)]);
    while let Some((value, depth)) = pending.pop() {
        let opens = depth == 0 || depth < MAX_DEPTH && graph.only_use(value).is_some();
        if let Some((x, factor)) = scaled(graph, value).filter(|_| opens) {
            number *= factor;
            pending.push((x, depth + 1));
        } else if let Some(pair) = binary(graph, value, BinaryKind::Mul).filter(|_| opens) {
            pending.extend(pair.map(|x| (x, depth + 1)));
        } else {
            found.push(value);
        }
    }
    (number, found)
}

/// A polynomial's coefficients, from the constant to the cube.
pub(super) type Cubic = [f64; 4];

/// `value` as a polynomial in `x`, if it is one.
pub(super) fn polynomial(graph: &Graph, value: Value, x: Value) -> Option<Cubic> {
    nested_polynomial(graph, value, x, MAX_DEPTH)
}

fn nested_polynomial(graph: &Graph, value: Value, x: Value, depth: usize) -> Option<Cubic> {
    if value == x {
        return Some([0.0, 1.0, 0.0, 0.0]);
    }
    if let Some(number) = scalar(graph, value) {
        return Some([number, 0.0, 0.0, 0.0]);
    }
    let inner = |value| nested_polynomial(graph, value, x, depth.checked_sub(1)?);
    if let Some((operand, factor)) = scaled(graph, value) {
        return inner(operand).map(|cubic| cubic.map(|term| term * factor));
    }
    for (kind, sign) in [(BinaryKind::Add, 1.0), (BinaryKind::Sub, -1.0)] {
        if let Some([a, b]) = binary(graph, value, kind) {
            let (a, b) = (inner(a)?, inner(b)?);
            return Some(std::array::from_fn(|degree| a[degree] + sign * b[degree]));
        }
    }
    if let Some([a, b]) = binary(graph, value, BinaryKind::Mul) {
        return times(inner(a)?, inner(b)?);
    }
    if let Some(base) = power(graph, value, 3.0) {
        return inner(base).and_then(|base| times(times(base, base)?, base));
    }
    if let Some(base) = power(graph, value, 2.0).or_else(|| unary(graph, value, UnaryKind::Square)) {
        return inner(base).and_then(|base| times(base, base));
    }
    inner(unary(graph, value, UnaryKind::Neg)?).map(|cubic| cubic.map(|term| -term))
}

fn times(a: Cubic, b: Cubic) -> Option<Cubic> {
    let mut product = [0.0; 7];
    (0..16).for_each(|pair| product[pair / 4 + pair % 4] += a[pair / 4] * b[pair % 4]);
    product[4..].iter().all(|&term| term == 0.0).then(|| std::array::from_fn(|degree| product[degree]))
}
