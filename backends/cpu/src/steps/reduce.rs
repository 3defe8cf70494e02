//! Sums, means and extremes along axes.

use qcc_ir::arithmetic::Store;
use qcc_ir::ops::{ArgExtreme, Reduce, ReduceKind};
use qcc_ir::{Clamp, NodeId};
use qcc_kernels::Scaling;
use qcc_kernels::reduce::{Fold, Search, reduce};

use super::movement;
use super::numbers::{decoder, encoder, factor, storage, sums_fit};
use crate::context::Context;
use crate::sizes::Sizes;
use crate::step::{Bound, Planned};

pub(crate) fn plan(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let x = cx.graph[id].operand(0).filter(|_| cx.graph[id].is::<Reduce>())?;
    cx.planned(id, [x], move |sizes| bind(sizes, id))
}

fn bind(cx: &Sizes<'_>, id: NodeId) -> Option<Bound> {
    let (op, x) = (cx.graph[id].op_as::<Reduce>()?, cx.graph[id].operand(0)?);
    let (shape, elem, result) = (cx.shape(x), &cx.graph.ty(x).elem, &cx.graph[id].ty().elem);
    let len = cx.len(x) / cx.len(id.value());
    let divisor = if op.kind == ReduceKind::Mean { len } else { 1 };
    let (fold, factor) = match (op.kind, elem.grid()) {
        (ReduceKind::Max, _) => (Fold::Max, 1.0),
        (ReduceKind::Min, _) => (Fold::Min, 1.0),
        (ReduceKind::Sum | ReduceKind::Mean, _) if !sums_fit(elem, len) => return None,
        (ReduceKind::Sum | ReduceKind::Mean, None) => (Fold::Sum, 1.0 / divisor as f32),
        (ReduceKind::Sum | ReduceKind::Mean, Some(grid)) => {
            (Fold::Sum, factor(Store::for_mean(grid, divisor, result, cx.graph.rounding()))?)
        }
        _ => return None,
    };
    let (read, encoder, isa) = (decoder(elem, 1.0)?, encoder(result, Scaling::Times(factor), Clamp::NONE)?, cx.isa);

    // The kernel reduces neighbouring axes. Others are first brought together, at the front.
    let (reduced, kept): (Vec<_>, Vec<_>) = (0..shape.len()).partition(|axis| op.axes.contains(axis));
    let mut long = reduced.iter().copied().filter(|&axis| shape[axis] > 1);
    let (first, last) = (long.clone().next().unwrap_or(0), long.next_back());
    let is_split = kept.iter().any(|&axis| shape[axis] > 1 && first < axis && Some(axis) < last);
    let (gathering, inner) = match last {
        Some(last) if !is_split => (None, shape[last + 1..].iter().product()),
        Some(_) => {
            (Some(movement::transposing(&shape, &[reduced, kept].concat(), read.storage.size())?), cx.len(id.value()))
        }
        None => (None, cx.len(x)),
    };
    Some(Bound::from_fn("reduce", move |io| {
        let mut values = io.inputs[0];
        if let Some(copy) = &gathering {
            let gathered = io.workspace.slice(values.len());
            copy.run(values, gathered, io.pool);
            values = gathered;
        }
        reduce(isa, fold, (values, read.storage, read.zero), [len, inner], &encoder, io.outputs[0], io.pool);
    }))
}

pub(crate) fn plan_search(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let &ArgExtreme { axis, smallest, last, .. } = cx.graph[id].op_as()?;
    let x = cx.graph[id].operand(0)?;
    let (storage, size) = (storage(&cx.graph.ty(x).elem)?, cx.graph[id].ty().elem.dtype().size());
    cx.planned(id, [x], move |sizes| {
        let shape = sizes.shape(x);
        let search = Search { storage, sizes: [shape[axis], shape[axis + 1..].iter().product()], smallest, last };
        Some(Bound::from_fn("search", move |io| {
            search.run(io.inputs[0], &mut |line, position| {
                io.outputs[0][line * size..][..size].copy_from_slice(&(position as u64).to_le_bytes()[..size]);
            });
        }))
    })
}
