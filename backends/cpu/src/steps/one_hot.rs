//! A matrix product with one-hot rows, which is how some exporters write an embedding: a lookup of rows.

use std::collections::HashMap;

use bytemuck::cast_slice;
use qcc_ir::ops::{Binary, BinaryKind, MatMul};
use qcc_ir::{DType, ElemType, NodeId, Tensor, Value};

use super::product::Residual;
use super::table;
use crate::context::Context;
use crate::step::Planned;

/// The most nodes between the comparison and the product, such as a cast and a quantize.
const MAX_BETWEEN: usize = 4;

/// The most multiply-adds that the reference evaluation does to fill the table, which takes a fraction of a second.
const MAX_WORK: usize = 1 << 26;

/// A product whose rows are each 1 in one place at most.
pub(super) struct OneHot {
    /// From the product back to the comparison.
    nodes: Vec<NodeId>,
    indices: Value,
    /// The classes count up from this one.
    first: i64,
    count: usize,
}

impl OneHot {
    pub(super) fn of(cx: &Context<'_>, id: NodeId) -> Option<Self> {
        let node = &cx.graph[id];
        let weights = node.operand(1).filter(|&weights| node.is::<MatMul>() && cx.graph.ty(weights).rank() == 2)?;
        if !node.present_operands().skip(1).all(|operand| cx.is_constant(operand)) {
            return None;
        }
        let (mut nodes, mut rows) = (vec![id], node.operand(0)?);
        let (indices, classes) = loop {
            nodes.push(rows.node());
            if let Some(found) = comparison(cx, rows) {
                break found;
            }
            let operands = table::varying_operands(cx, rows.node()).filter(|_| nodes.len() <= MAX_BETWEEN + 1)?;
            [rows] = operands.try_into().ok()?;
        };
        let (first, count) = (*classes.first()?, classes.len());
        let count_up = classes.iter().copied().eq(first..first.checked_add(count as i64)?);
        (count_up && count * cx.fixed_len(weights)? <= MAX_WORK).then_some(Self { nodes, indices, first, count })
    }
}

pub(crate) fn plan(cx: &Context<'_>, id: NodeId, residual: Option<Residual>) -> Option<Planned> {
    let OneHot { nodes, indices, first, count } = OneHot::of(cx, id).filter(|_| residual.is_none())?;
    // The last row is for an index of no class.
    let dtype = cx.graph.ty(indices).elem.dtype();
    let keys: Vec<_> = (first..=first + count as i64).collect();
    let keys = Tensor::from_i64(dtype, &[count + 1, 1], &keys).ok()?;
    let table = table::evaluate(cx, &nodes, HashMap::from([(indices, keys)]))?;
    let row_bytes = table.bytes().len() / (count + 1);
    Some(Planned::from_fn("one-hot rows", [indices], move |io| {
        for (row, out) in io.outputs[0].chunks_exact_mut(row_bytes).enumerate() {
            let index: i64 = match dtype {
                DType::I32 => cast_slice::<u8, i32>(io.inputs[0])[row].into(),
                _ => cast_slice(io.inputs[0])[row],
            };
            let class = (index.wrapping_sub(first) as u64).min(count as u64) as usize;
            out.copy_from_slice(&table.bytes()[class * row_bytes..][..row_bytes]);
        }
    }))
}

/// The one index of each row and the constant row of classes, if `value` says where they are equal.
fn comparison(cx: &Context<'_>, value: Value) -> Option<(Value, Vec<i64>)> {
    let node = &cx.graph[value.node()];
    node.op_as::<Binary>().filter(|op| op.kind == BinaryKind::Equal)?;
    (0..2).find_map(|side| {
        let (indices, classes) = (node.operand(side)?, node.operand(1 - side)?);
        let fits = matches!(cx.graph.ty(indices).elem, ElemType::Plain(DType::I32 | DType::I64))
            && cx.row_len(indices) == Some(1)
            && cx.fixed_len(classes)? == cx.row_len(value)?;
        Some((indices, cx.constant(fits.then_some(classes)?)?.to_i64()))
    })
}
