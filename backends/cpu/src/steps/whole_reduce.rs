//! Sums, products and extremes of plain integers and booleans, such as counts of what a mask keeps.

use qcc_ir::ops::{Reduce, ReduceKind};
use qcc_ir::{DType, NodeId, OpError, Tensor, contiguous_strides, for_each_offset};

use crate::context::Context;
use crate::sizes::Sizes;
use crate::step::{Bound, Io, Planned, Step};

struct Totals {
    kind: ReduceKind,
    dtype: DType,
    shape: Vec<usize>,
    /// How far each axis of the operand moves in the result.
    strides: Vec<isize>,
}

pub(crate) fn plan(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let op = cx.graph[id].op_as::<Reduce>()?.clone();
    let x = cx.graph[id].operand(0)?;
    let elem = &cx.graph.ty(x).elem;
    if elem.is_float() || elem.is_quantized() {
        return None;
    }
    let dtype = elem.dtype();
    let bind = move |sizes: &Sizes<'_>| {
        let shape = sizes.shape(x);
        let kept: Vec<_> = (0..shape.len()).map(|axis| if op.axes.contains(&axis) { 1 } else { shape[axis] }).collect();
        let mut strides = contiguous_strides(&kept);
        op.axes.iter().for_each(|&axis| strides[axis] = 0);
        Some(Bound::new("whole numbers", Totals { kind: op.kind, dtype, shape, strides }))
    };
    Some(cx.planned(id, [x], bind)?.taking_empty_operands())
}

impl Step for Totals {
    /// One pass over the operand. Totals are `f64`, as the reference's are, so that both saturate alike.
    fn run(&self, io: Io<'_, '_>) -> Result<(), OpError> {
        let values = Tensor::from_bytes(self.dtype, &self.shape, io.inputs[0])?.to_f64();
        let (first, combine): (f64, fn(f64, f64) -> f64) = match self.kind {
            ReduceKind::Max if self.dtype == DType::Bool => (0.0, f64::max),
            ReduceKind::Max => (f64::NEG_INFINITY, f64::max),
            ReduceKind::Min => (f64::INFINITY, f64::min),
            ReduceKind::Prod => (1.0, |a, b| a * b),
            _ => (0.0, |a, b| a + b),
        };
        let mut totals = vec![first; io.outputs[0].len() / self.dtype.size()];
        let mut next = 0;
        for_each_offset(&self.shape, 0, &self.strides, |at| {
            totals[at] = combine(totals[at], values[next]);
            next += 1;
        });
        if self.kind == ReduceKind::Mean {
            let count = (values.len() / totals.len()) as f64;
            totals.iter_mut().for_each(|total| *total /= count);
        }
        io.outputs[0].copy_from_slice(Tensor::from_f64(self.dtype, &[totals.len()], &totals)?.bytes());
        Ok(())
    }
}
