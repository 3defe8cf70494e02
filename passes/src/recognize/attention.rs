//! Attention: two products with a softmax between them, and scales and masks wherever the exporter put them.

use qcc_ir::ops::{Attention, BinaryKind, Extent, MatMul, Reshape, ShapeOf, Softmax, Transpose, UnaryKind, Where};
use qcc_ir::{Dim, ElemType, Error, Graph, NewNode, NodeId, Use, Value};

use super::mask::Mask;
use super::pattern::{binary, either_way, scalar, scaled, unary};
use crate::{Patch, Skip};

/// How many scales and masks may stand between the first product and the softmax.
const MAX_STEPS: usize = 5;

/// A value, and whether its last two axes must swap to make it `[.., position, width]`.
#[derive(Clone, Copy)]
struct Matrices {
    value: Value,
    swapped: bool,
}

struct Scores {
    query: Matrices,
    key: Matrices,
    scale: f64,
    masks: Vec<Mask>,
}

pub(super) fn attention(graph: &Graph, node: NodeId) -> Result<Patch, Skip> {
    let (shares, value, swapped) = product(graph, node.value()).ok_or(Skip::NoMatch)?;
    let (softmax, rank) = (without_nan_guard(graph, shares).unwrap_or(shares), graph.ty(shares).rank());
    if !(2..=4).contains(&rank) || graph.producer(softmax) != Some(&Softmax::new(rank - 1)) {
        return Err(Skip::NoMatch);
    }
    let found = graph[softmax.node()].operand(0).and_then(|value| scores(graph, value, MAX_STEPS));
    let Scores { query, key, scale, masks } = found.ok_or(Skip::NoMatch)?;
    let operands = [query, key, Matrices { value, swapped }];

    let is_read_elsewhere =
        |place| !matches!(place, Use::Operand(reader, _) if reader == node || graph[reader].is::<ShapeOf>());
    if graph.uses(shares).into_iter().any(is_read_elsewhere) {
        return Err(Skip::because("the attention's probabilities are also used elsewhere"));
    }
    let (ones, positions) = (|dims: &[Dim]| dims.iter().map(|dim| dim.is(1)).collect::<Vec<_>>(), rank - 2);
    let batch = |ty: &qcc_ir::TensorType| (ty.rank() == rank).then(|| ones(&ty.shape[..positions]));
    if operands.iter().any(|operand| batch(graph.ty(operand.value)) != batch(graph.ty(shares))) {
        return Err(Skip::because("the attention's query, key and value are broadcast"));
    }
    if !(scale as f32).is_normal() || scale < 0.0 {
        return Err(Skip::because("the attention's scale is not positive"));
    }

    let name = graph[node].name().to_owned();
    let build = move |graph: &mut Graph| {
        let mut operands = operands.iter().map(|&x| by_position(graph, &name, x)).collect::<Result<Vec<_>, _>>()?;
        let mut op = Attention::new(scale as f32, f32::NEG_INFINITY);
        if let Some((mut mask, fill)) = Mask::join(graph, &name, masks)? {
            if rank == 3 && graph.ty(mask).rank() == 3 {
                mask = graph.add(&name, reshape(&[Some(0), None, Some(1), Some(2)]), &[mask])?;
            }
            op.fill = fill;
            operands.push(mask);
        }
        let result = graph.insert(NewNode::new(&name, op, operands))?.value();
        match rank {
            2 => graph.add(&name, reshape(&[Some(1), Some(3)]), &[result]),
            3 => graph.add(&name, reshape(&[Some(0), Some(1), Some(3)]), &[result]),
            _ => graph.add(&name, Transpose::new(Attention::SWAP_HEADS), &[result]),
        }
    };
    Ok(Patch::build(build).keeping_name_of(node).noting("replaced by an attention"))
}

/// The operands of a bare `f32` product, and whether the second is transposed.
fn product(graph: &Graph, value: Value) -> Option<(Value, Value, bool)> {
    let (op, node) = (graph.producer::<MatMul>(value)?, &graph[value.node()]);
    let (a, b) = (node.operand(0)?, node.operand(1)?);
    let is_bare = op.clamp.is_none() && node.operand(2).is_none() && graph.ty(a).elem == ElemType::F32;
    is_bare.then_some((a, b, op.transpose_b))
}

/// PyTorch writes `where(is_nan(p), 0, p)`, for rows with no key left. Attention gives zeros for those itself.
fn without_nan_guard(graph: &Graph, value: Value) -> Option<Value> {
    let [condition, zero, shares] = choice(graph, value)?;
    (unary(graph, condition, UnaryKind::IsNan)? == shares && scalar(graph, zero)? == 0.0).then_some(shares)
}

fn choice(graph: &Graph, value: Value) -> Option<[Value; 3]> {
    let node = graph.producer::<Where>(value).map(|_| &graph[value.node()])?;
    Some([node.operand(0)?, node.operand(1)?, node.operand(2)?])
}

fn scores(graph: &Graph, value: Value, steps: usize) -> Option<Scores> {
    if let Some((query, key, transposed)) = product(graph, value) {
        let ((query, query_scale), (key, key_scale)) = (unscaled(graph, query), unscaled(graph, key));
        let (key, swapped) = through_flat_transpose(graph, key).map_or((key, !transposed), |key| (key, transposed));
        let (query, key) = (Matrices { value: query, swapped: false }, Matrices { value: key, swapped });
        // A product with a weight is a layer, which has faster forms.
        return graph.constant(key.value).is_none().then(|| Scores {
            query,
            key,
            scale: query_scale * key_scale,
            masks: Vec::new(),
        });
    }
    let inner = |operand: Value| {
        let (own, whole) = (graph.ty(operand), graph.ty(value));
        let keeps_shape =
            own.rank() == whole.rank() && own.shape.iter().zip(&whole.shape).all(|(a, b)| a.is(1) == b.is(1));
        scores(graph, operand, steps.checked_sub(1).filter(|_| keeps_shape)?)
    };
    let masked = |operand: Value, mask: &dyn Fn() -> Option<Mask>| {
        let mut found = inner(operand)?;
        found.masks.push(mask()?);
        Some(found)
    };
    if let Some((operand, factor)) = scaled(graph, value) {
        return inner(operand)
            .filter(|found| found.masks.is_empty())
            .map(|found| Scores { scale: found.scale * factor, ..found });
    }
    if let Some(pair) = binary(graph, value, BinaryKind::Add) {
        return either_way(pair, |operand, mask| masked(operand, &|| Some(Mask::adding(graph, mask))));
    }
    let [condition, first, second] = choice(graph, value)?;
    either_way([first, second], |operand, fill| {
        let fill = scalar(graph, fill).map(|fill| fill as f32).filter(|&fill| fill <= Attention::SHUTS_OUT)?;
        masked(operand, &|| Some(Mask::replacing(condition, operand == first, fill)))
    })
}

fn unscaled(graph: &Graph, value: Value) -> (Value, f64) {
    scaled(graph, value).unwrap_or((value, 1.0))
}

/// PyTorch swaps a key's last two axes by merging the first two, transposing, and splitting them again.
fn through_flat_transpose(graph: &Graph, value: Value) -> Option<Value> {
    let reshaped = |value: Value| graph.producer::<Reshape>(value).and(graph[value.node()].operand(0));
    let transposed = reshaped(value).filter(|&x| graph.producer(x) == Some(&Transpose::new([0, 2, 1])))?;
    let flat = graph[transposed.node()].operand(0)?;
    let key = reshaped(flat)?;
    let ([batch, _, rows, columns], [_, flat_rows, flat_columns], [new_batch, _, new_rows, new_columns]) =
        (graph.ty(key).shape.as_array()?, graph.ty(flat).shape.as_array()?, graph.ty(value).shape.as_array()?);
    let pairs =
        [(rows, flat_rows), (columns, flat_columns), (rows, new_columns), (columns, new_rows), (batch, new_batch)];
    pairs.iter().all(|(a, b)| a.must_equal(b)).then_some(key)
}

/// A reshape to the given axes of its operand, and to 1 for each `None`.
fn reshape(axes: &[Option<usize>]) -> Reshape {
    Reshape::new(axes.iter().map(|axis| axis.map_or(Extent::Fixed(1), Extent::Axis)))
}

/// The operand as `[batch, position, head, width]`, which is usually what the model transposed it from.
fn by_position(graph: &mut Graph, name: &str, Matrices { mut value, swapped }: Matrices) -> Result<Value, Error> {
    let rank = graph.ty(value).rank();
    let mut perm: Vec<_> = (0..rank).collect();
    if swapped {
        perm.swap(rank - 2, rank - 1);
    }
    if rank == 4 {
        perm.swap(1, 2);
    }
    while let Some((inner, source)) = graph.producer::<Transpose>(value).zip(graph[value.node()].operand(0)) {
        (perm, value) = (perm.iter().map(|&axis| inner.perm[axis]).collect(), source);
    }
    if !perm.is_sorted() {
        value = graph.add(name, Transpose::new(perm), &[value])?;
    }
    match rank {
        2 => graph.add(name, reshape(&[None, Some(0), None, Some(1)]), &[value]),
        3 => graph.add(name, reshape(&[Some(0), Some(1), None, Some(2)]), &[value]),
        _ => Ok(value),
    }
}
