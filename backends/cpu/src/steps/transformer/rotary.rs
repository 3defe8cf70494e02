//! Rotary embeddings, `x · cos + concat(−second half, first half) · sin`, in one pass.

use bytemuck::{cast_slice, cast_slice_mut};
use qcc_ir::ops::{Binary, Concat, Slice, Unary, UnaryKind};
use qcc_ir::{ElemType, NodeId, Value, for_each_offset};
use qcc_kernels::broadcast_strides;

use crate::context::Context;
use crate::step::{Bound, Planned};

pub(super) fn plan(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let node = &cx.graph[id];
    let width = cx.row_len(id.value()).filter(|width| width % 2 == 0 && node.ty().elem == ElemType::F32)?;
    let terms = operands(cx, id.value(), &Binary::ADD)?;
    let reads @ [x, cos, sin] = in_either_order(terms).find_map(|[straight, turned]| {
        let [straight, turned] = [straight, turned].map(|term| operands(cx, term, &Binary::MUL));
        let (x, sin) = in_either_order(turned?).find_map(|[x, sin]| Some((half_turned(cx, x, width)?, sin)))?;
        let [_, cos] = in_either_order(straight?).find(|&[same, _]| same == x)?;
        Some([x, cos, sin])
    })?;
    if reads.iter().any(|&read| cx.row_len(read) != Some(width) || cx.graph.ty(read).elem != ElemType::F32) {
        return None;
    }
    let planned = cx.planned(id, reads, move |sizes| {
        let shape = sizes.shape(id.value());
        let [cosines, sines] = [cos, sin].map(|waves| {
            let (strides, mut starts) = (broadcast_strides(&sizes.shape(waves), shape.len()), Vec::new());
            for_each_offset(&shape[..shape.len() - 1], 0, &strides[..shape.len() - 1], |start| starts.push(start));
            starts
        });
        Some(Bound::from_fn("rotary", move |io| {
            let [x, cos, sin] = [0, 1, 2].map(|read| cast_slice::<u8, f32>(io.inputs[read]));
            let out = cast_slice_mut::<u8, f32>(io.outputs[0]);
            io.pool.rows(out, width, x.len() / 2, |first, out, _| {
                for (out, row) in out.chunks_exact_mut(width).zip(first..) {
                    rotate(&x[row * width..][..width], &cos[cosines[row]..][..width], &sin[sines[row]..][..width], out);
                }
            });
        }))
    })?;
    Some(planned.without_broadcasting([x]))
}

fn rotate(x: &[f32], cos: &[f32], sin: &[f32], out: &mut [f32]) {
    let half = x.len() / 2;
    let (first, second) = x.split_at(half);
    let (first_out, second_out) = out.split_at_mut(half);
    let (cosines, sines) = (cos.split_at(half), sin.split_at(half));
    for at in 0..half {
        first_out[at] = first[at] * cosines.0[at] - second[at] * sines.0[at];
        second_out[at] = second[at] * cosines.1[at] + first[at] * sines.1[at];
    }
}

fn in_either_order([a, b]: [Value; 2]) -> impl Iterator<Item = [Value; 2]> {
    [[a, b], [b, a]].into_iter()
}

fn operands(cx: &Context<'_>, value: Value, op: &Binary) -> Option<[Value; 2]> {
    let node = &cx.graph[value.node()];
    (node.op_as() == Some(op)).then_some([node.operand(0)?, node.operand(1)?])
}

/// The `x` of which `value` is the second half, negated, and then the first.
fn half_turned(cx: &Context<'_>, value: Value, width: usize) -> Option<Value> {
    let (graph, axis) = (cx.graph, cx.graph.ty(value).rank().checked_sub(1)?);
    let [Some(negated), Some(first)] = *graph[value.node()].operands() else { return None };
    graph.producer::<Concat>(value).filter(|concat| concat.axis == axis)?;
    graph.producer::<Unary>(negated).filter(|unary| unary.kind == UnaryKind::Neg)?;
    let half = |part: Value, start: usize| {
        let slice = graph.producer::<Slice>(part).filter(|slice| slice.axes == [axis] && slice.step(0) == 1)?;
        let taken = Slice::resolve(width, *slice.starts.first()?, *slice.ends.first()?, 1);
        graph[part.node()].operand(0).filter(|_| taken == (start, width / 2))
    };
    let second = graph[negated.node()].operand(0)?;
    half(first, 0).filter(|&x| half(second, width / 2) == Some(x))
}
