//! Constants, shapes, and operators that move values without picking them by index.

use std::collections::HashSet;

use qcc_ir::ops::{BinaryKind, Expand, Pad, PadMode, Range, Reshape, ShapeOf, Slice};
use qcc_ir::{DType, Dim, Graph, OpError, Tensor, Value, ensure};

use super::Handler::{Many, One};
use super::{Node, Result, Table};
use crate::onnx::elements;
use crate::onnx::import::node::{axes_of, axis_of, unsupported};

pub const TABLE: Table = &[
    ("Constant", One(constant)),
    ("ConstantOfShape", One(constant_of_shape)),
    ("Range", One(|n| n.op(Range, &n.all_inputs()?))),
    ("EyeLike", One(eye_like)),
    ("Shape", One(|n| n.slice(n.op(ShapeOf, &[n.stored(0)?])?, 0, n.int("start", 0)..n.int("end", i64::MAX)))),
    ("Size", One(|n| n.squeeze(n.count(n.stored(0)?, 0..n.rank(n.stored(0)?))?, &[0]))),
    ("Reshape", One(reshape)),
    ("Flatten", One(flatten)),
    ("Squeeze", One(squeeze)),
    ("Unsqueeze", One(unsqueeze)),
    ("Transpose", One(transpose)),
    ("Concat", One(concat)),
    ("Split", Many(split)),
    ("Slice", One(slice)),
    ("Pad", One(pad)),
    ("CenterCropPad", One(center_crop_pad)),
    ("Expand", One(|n| n.op(Expand, &[n.moved(0)?, n.input(1)?]))),
    ("Tile", One(tile)),
    ("DepthToSpace", One(depth_to_space)),
    ("SpaceToDepth", One(space_to_depth)),
];

fn constant(n: &Node) -> Result {
    let tensor = (n.tensor("value")?)
        .or_else(|| n.optional_float("value_float").map(Tensor::scalar))
        .or_else(|| n.optional_int("value_int").map(Tensor::scalar))
        .or_else(|| n.ints("value_ints").map(|values| Tensor::vector(values.to_vec())))
        .or_else(|| n.attribute("value_floats").map(|values| Tensor::vector(values.floats.clone())));
    tensor.map_or_else(|| unsupported("a sparse or string value"), |tensor| Ok(n.constant(tensor)))
}

fn constant_of_shape(n: &Node) -> Result {
    let value = n.tensor("value")?.unwrap_or_else(|| Tensor::scalar(0.0f32));
    n.op(Expand, &[n.constant(value.reshaped(&[])?), n.input(0)?])
}

/// How far each place in the last two axes of `x` lies to the right of the diagonal.
pub fn diagonal_offsets(n: &Node, x: Value) -> Result {
    let rows = axis_of(-2, n.rank(x))?;
    n.sub(n.positions(n.size(x, rows + 1)?, 1, 2)?, n.positions(n.size(x, rows)?, 0, 2)?)
}

fn eye_like(n: &Node) -> Result {
    let x = n.input(0)?;
    let elem = n.optional_int("dtype").map(|code| elements::computed(code as i32)).transpose()?;
    let is_diagonal = n.with_number(BinaryKind::Equal, diagonal_offsets(n, x)?, n.int("k", 0) as f64)?;
    n.cast(is_diagonal, elem.map_or(n.dtype(x), |elem| elem.dtype()))
}

fn reshape(n: &Node) -> Result {
    // An attribute, until operator set 5.
    let shape = n.ints("shape").map_or_else(|| n.input(1), |shape| Ok(n.list(shape)))?;
    let (x, copy_zeros) = (n.moved(0)?, !n.flag("allowzero", false));
    // Until the inputs are seen, two axes of one name may differ. Cleaning up simplifies what is left here.
    if n.known(shape).is_none() && inputs_share_a_name(&n.graph()) {
        return n.op(Reshape::by_operand(copy_zeros), &[x, shape]);
    }
    n.reshape_by(x, shape, copy_zeros)
}

fn inputs_share_a_name(graph: &Graph) -> bool {
    let mut seen = HashSet::new();
    graph.inputs().iter().flat_map(|&input| &graph.ty(input).shape).filter_map(Dim::as_symbol).any(|x| !seen.insert(x))
}

fn flatten(n: &Node) -> Result {
    let (x, axis) = (n.moved(0)?, n.int("axis", 1));
    let rank = n.rank(x);
    let axis = if axis == rank as i64 { rank } else { axis_of(axis, rank)? };
    n.reshape(x, &[n.count(x, 0..axis)?, n.count(x, axis..rank)?])
}

/// The length of an input that lists axes.
pub fn listed_axes(n: &Node, index: usize) -> Result<usize> {
    let count = n.ty(n.input(index)?).element_count();
    count.map_or_else(|| unsupported("a free number of axes"), Ok)
}

fn squeeze(n: &Node) -> Result {
    let x = n.moved(0)?;
    if !n.knows_from(1) {
        return n.defer(n.rank(x).saturating_sub(listed_axes(n, 1)?));
    }
    match n.ints_or_input("axes", 1).filter(|axes| !axes.is_empty()) {
        Some(axes) => n.squeeze(x, &axes_of(&axes, n.rank(x))?),
        None => n.squeeze(x, &(0..n.rank(x)).filter(|&axis| n.ty(x).shape[axis].is(1)).collect::<Vec<_>>()),
    }
}

fn unsqueeze(n: &Node) -> Result {
    let x = n.moved(0)?;
    if !n.knows_from(1) {
        return n.defer(n.rank(x) + listed_axes(n, 1)?);
    }
    let axes = n.ints_or_input("axes", 1).unwrap_or_default();
    n.unsqueeze(x, &axes_of(&axes, n.rank(x) + axes.len())?)
}

fn transpose(n: &Node) -> Result {
    let x = n.stored(0)?;
    n.transpose(x, n.ints("perm").map_or(Ok((0..n.rank(x)).rev().collect()), |perm| axes_of(perm, n.rank(x)))?)
}

fn concat(n: &Node) -> Result {
    let first = n.moved(0)?;
    let mut parts: Vec<_> = (0..n.inputs.len()).map(|index| n.moved(index)).collect::<Result<_>>()?;
    if parts.iter().any(|&part| n.ty(part).elem != n.ty(first).elem) {
        parts = n.all_inputs()?;
    }
    n.concat(&parts, n.axis(first, 1)?)
}

fn split(n: &Node) -> Result<Vec<Value>> {
    let (x, parts) = (n.moved(0)?, n.source.output.len());
    let axis = n.axis(x, 0)?;
    ensure!(parts > 0 && n.int("num_outputs", parts as i64) == parts as i64, "`num_outputs` differs from its outputs");
    let sizes = n.ints("split").map(|sizes| n.list(sizes)).or(n.optional(1));
    let rounded_up = n.with_number(BinaryKind::Add, n.size(x, axis)?, parts as f64 - 1.0)?;
    let even = n.with_number(BinaryKind::Div, rounded_up, parts as f64)?;
    let mut start = n.list(&[0]);
    let part = |index: i64| {
        let end = n.add(start, sizes.map_or(Ok(even), |sizes| n.slice(sizes, 0, index..index + 1))?)?;
        n.slice_between(x, Slice::new(vec![axis], vec![], vec![]), std::mem::replace(&mut start, end), end)
    };
    (0..parts as i64).map(part).collect()
}

fn slice(n: &Node) -> Result {
    let x = n.moved(0)?;
    if !n.knows_from(3) {
        return n.defer(n.rank(x));
    }
    let bounds = |name, index| n.ints(name).map_or_else(|| n.input(index), |bounds| Ok(n.list(bounds)));
    let (starts, ends) = (bounds("starts", 1)?, bounds("ends", 2)?);
    let axes = match n.ints_or_input("axes", 3) {
        Some(axes) => axes_of(&axes, n.rank(x))?,
        None => (0..n.fixed_size(starts, 0)?.min(n.rank(x) + 1)).collect(),
    };
    let mut slice = Slice::new(axes, vec![], vec![]);
    slice.steps = n.ints_or_input("steps", 4).filter(|steps| steps.iter().any(|&step| step != 1)).unwrap_or_default();
    n.slice_between(x, slice, starts, ends)
}

fn pad(n: &Node) -> Result {
    let x = n.input(0)?;
    let rank = n.rank(x);
    if !n.knows_from(1) {
        return n.defer(rank);
    }
    let modes = [
        ("constant", PadMode::Constant),
        ("reflect", PadMode::Reflect),
        ("edge", PadMode::Edge),
        ("wrap", PadMode::Wrap),
    ];
    let amounts = n.ints_or_input("pads", 1).unwrap_or_default();
    let axes = n.setting(3).map_or(Ok((0..rank).collect()), |axes| axes_of(&axes.to_i64(), rank))?;
    ensure!(amounts.len() == 2 * axes.len(), "it has {} pads for {} axes", amounts.len(), axes.len());
    let mut pad = Pad::new(vec![[0, 0]; rank], n.choice("mode", &modes)?);
    for (index, &axis) in axes.iter().enumerate() {
        pad.pads[axis] = [amounts[index], amounts[index + axes.len()]];
    }
    let value = n.number(2).unwrap_or(n.float("value", 0.0).into());
    pad.value = value as f32;
    if !n.dtype(x).is_float() && f64::from(pad.value) != value {
        return unsupported("an integer value of more than 24 bits");
    }
    n.op(pad, &[x])
}

fn center_crop_pad(n: &Node) -> Result {
    let x = n.input(0)?;
    let Some(sizes) = n.setting(1).filter(|_| n.ty(x).fixed_shape().is_some()) else {
        return if n.knows_from(1) { unsupported("free sizes") } else { n.defer(n.rank(x)) };
    };
    let axes = n.ints("axes").map_or(Ok((0..n.rank(x)).collect()), |axes| axes_of(axes, n.rank(x)))?;
    let mut pads = vec![[0, 0]; n.rank(x)];
    for (axis, size) in axes.into_iter().zip(sizes.to_i64()) {
        let growth = size.saturating_sub(n.fixed_size(x, axis)? as i64);
        pads[axis] = [growth / 2, growth - growth / 2];
    }
    n.op(Pad::new(pads, PadMode::Constant), &[x])
}

fn tile(n: &Node) -> Result {
    let (x, repeats) = (n.moved(0)?, n.cast(n.input(1)?, DType::I64)?);
    n.ty(repeats).dim(0)?.unify(&n.rank(x).into(), "the number of repeats")?;
    (0..n.rank(x)).try_fold(x, |x, axis| n.repeat(x, axis, n.slice(repeats, 0, axis as i64..axis as i64 + 1)?, false))
}

fn image_and_block(n: &Node) -> Result<(Value, i64)> {
    let x = n.moved(0)?;
    if n.rank(x) != 4 {
        return Err(OpError::mismatch("its input's rank", 4, n.rank(x)));
    }
    Ok((n.channels_last(x)?, n.positive("blocksize")? as i64))
}

// Both work channels last, like the convolutions around them.
fn depth_to_space(n: &Node) -> Result {
    let (x, block) = image_and_block(n)?;
    let moved = match n.choice("mode", &[("DCR", true), ("CRD", false)])? {
        true => n.transpose(n.split_axis(x, 3, &[block, block, -1])?, [0, 1, 3, 2, 4, 5])?,
        false => n.transpose(n.split_axis(x, 3, &[-1, block, block])?, [0, 1, 4, 2, 5, 3])?,
    };
    n.channels_first(
        n.reshape(moved, &[n.size(x, 0)?, n.count(moved, 1..3)?, n.count(moved, 3..5)?, n.size(moved, 5)?])?,
    )
}

fn space_to_depth(n: &Node) -> Result {
    let (x, block) = image_and_block(n)?;
    let blocks = n.split_axis(n.split_axis(x, 2, &[-1, block])?, 1, &[-1, block])?;
    n.channels_first(n.merge(n.transpose(blocks, [0, 1, 3, 2, 4, 5])?, 3..6)?)
}
