//! Steps that only move values.

use qcc_ir::ops::{Concat, Gather, Pad, PadMode, Reshape, Slice, Transpose};
use qcc_ir::{Tensor, Value};

use super::builder::Builder;

fn any_axis(builder: &mut Builder<'_>, shape: &[usize]) -> Option<usize> {
    builder.rng.choice(0..shape.len())
}

/// Merges two neighbouring axes, or splits one.
pub fn reshape(builder: &mut Builder<'_>, x: Value) -> Option<Value> {
    let mut shape = builder.shape(x);
    let axis = any_axis(builder, &shape).unwrap_or(0);
    if shape.len() > 2 && builder.chance(4) {
        shape = vec![shape[0], shape[1..].iter().product()];
    } else if axis + 1 < shape.len() && (shape.len() > 4 || builder.chance(2)) {
        let merged = shape.remove(axis + 1);
        shape[axis] *= merged;
    } else if shape.len() < 5 {
        let size = shape.get(axis).copied().unwrap_or(1);
        let factors: Vec<_> = (1..=size).filter(|&factor| size.is_multiple_of(factor)).collect();
        let factor = builder.one_of(&factors);
        shape.splice(axis..shape.len().min(axis + 1), [factor, size / factor]);
    }
    builder.add(Reshape::to(&shape), &[x])
}

pub fn transpose(builder: &mut Builder<'_>, x: Value) -> Option<Value> {
    let mut op = Transpose::channels_last(Some(builder.shape(x).len()).filter(|&rank| rank > 1)?);
    match builder.rng.u8(..3) {
        0 => op = op.inverse(),
        1 => builder.rng.shuffle(&mut op.perm),
        _ => {}
    }
    builder.add(op, &[x])
}

pub fn slice(builder: &mut Builder<'_>, x: Value) -> Option<Value> {
    let shape = builder.shape(x);
    let axis = any_axis(builder, &shape)?;
    let (size, step) = (shape[axis] as i64, builder.one_of(&[1, 1, 2, -1]));
    let (low, high) = (builder.rng.i64(0..=size / 3), builder.rng.i64(2 * size / 3..size));
    let (start, end) = if step > 0 { (low, high + 1) } else { (high, low - 1 - size) };
    let mut op = Slice::new(vec![axis], vec![start], vec![end]);
    op.steps = vec![step];
    builder.add(op, &[x])
}

pub fn pad(builder: &mut Builder<'_>, x: Value) -> Option<Value> {
    let (rank, pads_channels) = (builder.shape(x).len(), builder.chance(3));
    let is_padded = |axis: usize| axis > 0 && axis + 1 < rank || pads_channels && axis + 1 == rank;
    let pads = (0..rank).map(|axis| [(); 2].map(|()| builder.rng.i64(0..=2) * i64::from(is_padded(axis)))).collect();
    let mut op =
        Pad::new(pads, builder.one_of(&[PadMode::Constant, PadMode::Constant, PadMode::Reflect, PadMode::Edge]));
    op.value = if op.mode == PadMode::Constant && builder.chance(4) { 0.5 } else { 0.0 };
    builder.add(op, &[x])
}

pub fn concat(builder: &mut Builder<'_>, x: Value) -> Option<Value> {
    let mut shape = builder.shape(x);
    let (axis, mut parts) = (any_axis(builder, &shape)?, vec![x]);
    for _ in 0..builder.rng.usize(1..=2) {
        shape[axis] = if builder.chance(2) { builder.rng.usize(1..=5) } else { shape[axis] };
        parts.push(builder.partner(x, &shape, true)?);
    }
    builder.rng.shuffle(&mut parts);
    builder.add(Concat::new(axis), &parts)
}

pub fn gather(builder: &mut Builder<'_>, x: Value) -> Option<Value> {
    let shape = builder.shape(x);
    let axis = any_axis(builder, &shape)?;
    let (size, count) = (shape[axis] as i64, builder.rng.usize(1..=4));
    let indices: Vec<_> = (0..count).map(|_| builder.rng.i64(-size..size)).collect();
    let indices = if count == 1 && shape.len() > 1 { Tensor::scalar(indices[0]) } else { Tensor::vector(indices) };
    let indices = builder.constant(indices);
    builder.add(Gather::new(axis), &[x, indices])
}
