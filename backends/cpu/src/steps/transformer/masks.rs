//! The small steps that turn a model's mask input into booleans.

use qcc_ir::ops::{Binary, BinaryKind, Cast};
use qcc_ir::{DType, NodeId, Value, for_each_offset};
use qcc_kernels::broadcast_strides;

use crate::context::Context;
use crate::step::Planned;

pub(super) fn plan(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let (node, x) = (&cx.graph[id], cx.graph[id].operand(0)?);
    let dtype = cx.graph.ty(x).elem.dtype();
    if node.ty().elem.dtype() != DType::Bool {
        return None;
    }
    if node.is::<Cast>() && dtype.is_integer() {
        return Some(Planned::from_fn("mask", [x], move |io| {
            for (out, bytes) in io.outputs[0].iter_mut().zip(io.inputs[0].chunks_exact(dtype.size())) {
                *out = u8::from(bytes.iter().any(|&byte| byte != 0));
            }
        }));
    }
    // How many of the two operands must be true.
    let needed: u8 = match node.op_as::<Binary>()?.kind {
        BinaryKind::And => 2,
        BinaryKind::Or => 1,
        _ => return None,
    };
    let (y, shape) = (node.operand(1)?, cx.shape(id.value()));
    let (&len, outer) = shape.split_last()?;
    let rows = |operand: Value| {
        let (strides, mut starts) = (broadcast_strides(&cx.shape(operand), shape.len()), Vec::new());
        for_each_offset(outer, 0, &strides[..outer.len()], |start| starts.push(start));
        (starts, strides[outer.len()] as usize)
    };
    let ((left, left_step), (right, right_step)) = (rows(x), rows(y));
    Some(Planned::from_fn("mask", [x, y], move |io| {
        for (row, out) in io.outputs[0].chunks_exact_mut(len).enumerate() {
            let (a, b) = (&io.inputs[0][left[row]..], &io.inputs[1][right[row]..]);
            for (at, out) in out.iter_mut().enumerate() {
                *out = u8::from(u8::from(a[at * left_step] != 0) + u8::from(b[at * right_step] != 0) >= needed);
            }
        }
    }))
}
