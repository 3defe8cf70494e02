//! Layer norm and RMS norm, spelled out in means, powers and roots.

use qcc_ir::ops::{BinaryKind, Clip, LayerNorm, Reduce, ReduceKind, UnaryKind};
use qcc_ir::{Graph, NewNode, NodeId, Tensor, Value};

use super::pattern::{binary, either_way, factors, power, scalar, scaled, unary};
use crate::{Match, Patch, Skip};

/// A norm of `x`, before its gamma and beta.
struct Found {
    x: Value,
    norm: LayerNorm,
}

/// `d / deviation`, or the product of `d`, the deviation's inverse, and perhaps gamma.
pub(super) fn normalized(graph: &Graph, node: NodeId) -> Result<Patch, Skip> {
    let quotient = || {
        let [centered, deviation] = binary(graph, node.value(), BinaryKind::Div)?;
        Some((norm_of(graph, centered, root(graph, deviation)?)?, None))
    };
    let product = || {
        let pair = binary(graph, node.value(), BinaryKind::Mul)?;
        either_way(pair, |centered, inverse| {
            let (variance, gamma) = scaled_inverse_root(graph, inverse)?;
            Some((norm_of(graph, centered, variance)?, gamma))
        })
    };
    let (found, gamma) = quotient().or_else(product).ok_or(Skip::NoMatch)?;
    patch(graph, node, found, [gamma, None])
}

/// `x · k + (beta − mean · k)`, where `k` is gamma over the deviation.
pub(super) fn normalized_as_in_keras(graph: &Graph, node: NodeId) -> Result<Patch, Skip> {
    let find = |product: Value, offset: Value| {
        let [beta, subtracted] = binary(graph, offset, BinaryKind::Sub)?;
        either_way(binary(graph, product, BinaryKind::Mul)?, |x, inverse| {
            let is_mean = |a: Value, b: Value| (b == inverse && mean(graph, a)? == x).then_some(());
            either_way(binary(graph, subtracted, BinaryKind::Mul)?, is_mean)?;
            let (padded, gamma) = scaled_inverse_root(graph, inverse)?;
            let (variance, epsilon) = with_epsilon(graph, padded)?;
            let found = Found { x, norm: LayerNorm::new(epsilon, false) };
            is_variance(graph, variance, x).then_some((found, [gamma, Some(beta)]))
        })
    };
    let pair = binary(graph, node.value(), BinaryKind::Add);
    let (found, parameters) = pair.and_then(|pair| either_way(pair, find)).ok_or(Skip::NoMatch)?;
    patch(graph, node, found, parameters)
}

/// A norm times a constant row, or plus one.
pub(super) fn scaled_or_shifted(graph: &Graph, node: NodeId) -> Result<Patch, Skip> {
    let operands = |(slot, kind)| {
        either_way(binary(graph, node.value(), kind)?, |normed, row| {
            let inner = &graph[normed.node()];
            let is_free = inner.is::<LayerNorm>() && inner.operands().len() <= slot;
            (is_free && is_row(graph, row, normed)).then_some((slot, normed, row))
        })
    };
    let (slot, normed, row) =
        [(1, BinaryKind::Mul), (2, BinaryKind::Add)].into_iter().find_map(operands).ok_or(Skip::NoMatch)?;
    graph.require_one_use(normed)?;
    let (norm, [x]) = graph.matches::<LayerNorm, 1>(normed.node())?;
    let parameters = if slot == 1 { [Some(row), None] } else { [graph[normed.node()].operand(1), Some(row)] };
    patch(graph, node, Found { x, norm: norm.clone() }, parameters)
}

/// Whether `row` is a constant that varies only along the last axis of `x`, whose length is fixed.
fn is_row(graph: &Graph, row: Value, x: Value) -> bool {
    let width = graph.ty(x).shape.last().and_then(|width| width.fixed());
    graph.constant(row).zip(width).is_some_and(|(row, width)| {
        row.rank() <= graph.ty(x).rank() && (row.len() == 1 || row.len() == width && row.shape().last() == Some(&width))
    })
}

fn patch(graph: &Graph, node: NodeId, Found { x, norm }: Found, parameters: [Option<Value>; 2]) -> Result<Patch, Skip> {
    let width = graph.ty(x).shape.last().and_then(|width| width.fixed()).unwrap_or(0);
    let is_vector = |value: Value| graph.ty(value).fixed_shape() == Some(vec![width]);
    let mut rows: [Option<Tensor>; 2] = [None, None];
    for (row, value) in rows.iter_mut().zip(parameters) {
        if let Some(value) = value.filter(|&value| !is_vector(value)) {
            let tensor = graph.constant(value).filter(|_| is_row(graph, value, x)).ok_or(Skip::NoMatch)?;
            *row = Some(tensor.reshaped(&[tensor.len()])?.broadcast_to(&[width])?);
        }
    }
    if !graph.ty(x).is_compatible(graph[node].ty()) {
        return Err(Skip::NoMatch);
    }
    let name = graph[node].name().to_owned();
    let build = move |graph: &mut Graph| {
        let operand = |(row, value): (Option<Tensor>, _)| row.map(|row| graph.add_constant(&name, row)).or(value);
        let operands: Vec<_> = [Some(x)].into_iter().chain(rows.into_iter().zip(parameters).map(operand)).collect();
        Ok(graph.insert(NewNode::new(&name, norm, operands))?.value())
    };
    Ok(Patch::build(build).keeping_name_of(node))
}

/// The norm that divides `centered` by the root of `padded`.
fn norm_of(graph: &Graph, centered: Value, padded: Value) -> Option<Found> {
    let (variance, epsilon) = with_epsilon(graph, padded)?;
    if let Some(x) = less_its_mean(graph, centered).filter(|&x| is_variance(graph, variance, x)) {
        return Some(Found { x, norm: LayerNorm::new(epsilon, false) });
    }
    (mean_square(graph, variance)? == centered).then(|| Found { x: centered, norm: LayerNorm::new(epsilon, true) })
}

fn with_epsilon(graph: &Graph, padded: Value) -> Option<(Value, f32)> {
    let epsilon =
        |variance, epsilon| Some((variance, scalar(graph, epsilon).filter(|&epsilon| epsilon >= 0.0)? as f32));
    either_way(binary(graph, padded, BinaryKind::Add)?, epsilon)
}

/// The mean square distance from the mean, or the mean square less the squared mean, perhaps kept above zero.
fn is_variance(graph: &Graph, variance: Value, x: Value) -> bool {
    let floored = |variance, floor| (scalar(graph, floor)? == 0.0).then_some(variance);
    let by_max = binary(graph, variance, BinaryKind::Max).and_then(|pair| either_way(pair, floored));
    let by_relu = graph[variance.node()].operand(0).filter(|_| graph.producer(variance) == Some(&Clip::RELU));
    let variance = by_max.or(by_relu).unwrap_or(variance);
    let in_one_pass = |[a, b]: [Value; 2]| {
        mean_square(graph, a) == Some(x) && square(graph, b).and_then(|b| mean(graph, b)) == Some(x)
    };
    mean_square(graph, variance).and_then(|centered| less_its_mean(graph, centered)) == Some(x)
        || binary(graph, variance, BinaryKind::Sub).is_some_and(in_one_pass)
}

fn less_its_mean(graph: &Graph, value: Value) -> Option<Value> {
    binary(graph, value, BinaryKind::Sub).and_then(|[x, average]| mean(graph, average).filter(|&of| of == x))
}

fn mean_square(graph: &Graph, value: Value) -> Option<Value> {
    square(graph, mean(graph, value)?)
}

fn square(graph: &Graph, value: Value) -> Option<Value> {
    let by_itself = || binary(graph, value, BinaryKind::Mul).filter(|[a, b]| a == b).map(|[a, _]| a);
    unary(graph, value, UnaryKind::Square).or_else(|| power(graph, value, 2.0)).or_else(by_itself)
}

/// What `value` is the mean of, along the last axis.
fn mean(graph: &Graph, value: Value) -> Option<Value> {
    let (reduced, factor) = scaled(graph, value).unwrap_or((value, 1.0));
    let (reduce, x) = (graph.producer::<Reduce>(reduced)?, graph[reduced.node()].operand(0)?);
    let ty = graph.ty(x);
    let count = match reduce.kind {
        ReduceKind::Mean => 1,
        ReduceKind::Sum => ty.shape.last()?.fixed()?,
        _ => return None,
    };
    let is_last = reduce.keep_dims && reduce.axes == [ty.rank().checked_sub(1)?];
    (is_last && ty.elem.is_float() && (factor * count as f64 - 1.0).abs() < 1e-6).then_some(x)
}

fn root(graph: &Graph, value: Value) -> Option<Value> {
    unary(graph, value, UnaryKind::Sqrt).or_else(|| power(graph, value, 0.5))
}

fn inverse_root(graph: &Graph, value: Value) -> Option<Value> {
    let one_over = binary(graph, value, BinaryKind::Div).filter(|pair| scalar(graph, pair[0]) == Some(1.0));
    let inverted = one_over.map(|pair| pair[1]).or_else(|| unary(graph, value, UnaryKind::Reciprocal));
    let direct = unary(graph, value, UnaryKind::Rsqrt).or_else(|| power(graph, value, -0.5));
    direct.or_else(|| root(graph, inverted?))
}

/// What `value` is the inverse root of, and the gamma that multiplies it, if any.
fn scaled_inverse_root(graph: &Graph, value: Value) -> Option<(Value, Option<Value>)> {
    match factors(graph, value) {
        (1.0, found) if found.len() == 2 => {
            either_way([found[0], found[1]], |inverse, gamma| Some((inverse_root(graph, inverse)?, Some(gamma))))
        }
        _ => Some((inverse_root(graph, value)?, None)),
    }
}
