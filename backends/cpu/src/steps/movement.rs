//! Transposes, slices, broadcasts, joins and constant borders, as strided copies.

use qcc_ir::ops::{Concat, Expand, Pad, PadMode, Slice, Transpose};
use qcc_ir::{NodeId, Tensor, Value};
use qcc_kernels::movement::{Source, StridedCopy, fill};
use qcc_kernels::{broadcast_strides, row_major_strides};

use crate::context::Context;
use crate::sizes::Sizes;
use crate::step::{Bound, Planned};

/// A copy that fills a whole tensor of `shape`.
fn filling(shape: &[usize], size: usize, source: &Source) -> Option<StridedCopy> {
    StridedCopy::new(shape, size, source, shape, &vec![0; shape.len()])
}

pub(crate) fn transposing(shape: &[usize], perm: &[usize], size: usize) -> Option<StridedCopy> {
    let strides = row_major_strides(shape);
    let (shape, strides): (Vec<_>, _) = perm.iter().map(|&axis| (shape[axis], strides[axis])).unzip();
    filling(&shape, size, &Source { start: 0, strides })
}

pub(crate) fn plan(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let (node, x) = (&cx.graph[id], cx.graph[id].operand(0)?);
    let border = match node.op_as::<Pad>() {
        Some(op) if op.mode == PadMode::Constant => {
            Some(Tensor::from_f32(node.ty().elem.clone(), &[1], &[op.value]).ok()?)
        }
        _ if node.is::<Transpose>() || node.is::<Expand>() || node.is::<Slice>() => None,
        _ => return None,
    };
    cx.planned(id, [x], move |sizes| {
        let (copy, border) = (copy_of(sizes, id, x)?, border.clone());
        Some(Bound::from_fn("copy", move |io| {
            if let Some(border) = &border {
                fill(border.bytes(), io.outputs[0]);
            }
            copy.run(io.inputs[0], io.outputs[0], io.pool);
        }))
    })
}

fn copy_of(sizes: &Sizes<'_>, id: NodeId, x: Value) -> Option<StridedCopy> {
    let node = &sizes.graph[id];
    let (shape, result, size) = (sizes.shape(x), sizes.shape(id.value()), node.ty().elem.dtype().size());
    if let Some(op) = node.op_as::<Transpose>() {
        transposing(&shape, &op.perm, size)
    } else if node.is::<Expand>() {
        // Unless the shape is known, nothing has checked that it fits.
        sizes.known(node.operand(1)?)?;
        filling(&result, size, &Source { start: 0, strides: broadcast_strides(&shape, result.len()) })
    } else if let Some(op) = node.op_as::<Slice>() {
        let starts = node.operand(1).map_or(Some(op.starts.clone()), |starts| Some(sizes.known(starts)?.to_i64()))?;
        filling(&result, size, &sliced(op, &starts, &shape, &result))
    } else {
        padding(node.op_as()?, &shape, &result, size)
    }
}

fn sliced(op: &Slice, starts: &[i64], shape: &[usize], result: &[usize]) -> Source {
    let mut source = Source { start: 0, strides: row_major_strides(shape) };
    for (position, &axis) in op.axes.iter().enumerate() {
        let step = op.step(position);
        source.start += Slice::resolve(shape[axis], starts[position], 0, step).0 * source.strides[axis] as usize;
        source.strides[axis] *= if result[axis] > 1 { step as isize } else { 0 };
    }
    source
}

/// The copy of what is not cropped.
fn padding(op: &Pad, shape: &[usize], result: &[usize], size: usize) -> Option<StridedCopy> {
    let (mut source, mut kept, mut corner) = (Source { start: 0, strides: row_major_strides(shape) }, vec![], vec![]);
    for (axis, pads) in op.pads.iter().enumerate() {
        let [before, after] = pads.map(|pad| (-pad).max(0) as usize);
        source.start += before * source.strides[axis] as usize;
        kept.push(shape[axis].checked_sub(before + after)?);
        corner.push(pads[0].max(0) as usize);
    }
    StridedCopy::new(&kept, size, &source, result, &corner)
}

pub(crate) fn plan_concat(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let node = &cx.graph[id];
    let (axis, size) = (node.op_as::<Concat>()?.axis, node.ty().elem.dtype().size());
    let planned = cx.planned(id, node.present_operands(), move |sizes| {
        let whole = sizes.shape(id.value());
        let (mut corner, mut copies) = (vec![0; whole.len()], Vec::new());
        for (slot, shape) in sizes.graph[id].present_operands().map(|part| sizes.shape(part)).enumerate() {
            if !shape.contains(&0) {
                let source = Source { start: 0, strides: row_major_strides(&shape) };
                copies.push((slot, StridedCopy::new(&shape, size, &source, &whole, &corner)?));
            }
            corner[axis] += shape[axis];
        }
        Some(Bound::from_fn("copy", move |io| {
            copies.iter().for_each(|(slot, copy)| copy.run(io.inputs[*slot], io.outputs[0], io.pool));
        }))
    });
    planned.map(Planned::taking_empty_operands)
}
