//! Copies that follow a list of places: gathers, and any other movement that strides cannot describe.

use bytemuck::cast_slice;
use qcc_ir::ops::{Gather, Pad, PadMode};
use qcc_ir::{DType, NodeId, OpError, Tensor, evaluate_node};
use qcc_kernels::movement::gather;

use crate::context::Context;
use crate::step::{Io, Planned, Step};

struct Pick {
    indices: DType,
    axis_len: usize,
    /// The bytes that one index picks.
    run: usize,
}

pub(crate) fn plan(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let node = &cx.graph[id];
    let Some(op) = node.op_as::<Gather>() else { return traced(cx, id) };
    let (data, indices) = (node.operand(0)?, node.operand(1)?);
    let (shape, dtype) = (cx.shape(data), cx.graph.ty(indices).elem.dtype());
    let run = shape[op.axis + 1..].iter().product::<usize>() * node.ty().elem.dtype().size();
    let step = Pick { indices: dtype, axis_len: shape[op.axis], run };
    matches!(dtype, DType::I32 | DType::I64).then(|| Planned::new("gather", step, [data, indices]))
}

impl Step for Pick {
    fn run(&self, io: Io<'_, '_>) -> Result<(), OpError> {
        let starts = io.workspace.slice::<usize>(io.inputs[1].len() / self.indices.size());
        for (at, start) in starts.iter_mut().enumerate() {
            let index = match self.indices {
                DType::I32 => cast_slice::<u8, i32>(io.inputs[1])[at].into(),
                _ => cast_slice::<u8, i64>(io.inputs[1])[at],
            };
            *start = Gather::position(index, self.axis_len)? * self.run;
        }
        gather(io.inputs[0], self.axis_len * self.run, starts, self.run, io.outputs[0], io.pool);
        Ok(())
    }
}

/// Whether each element of the result is a copy of one of the first operand's, whatever their values.
fn only_copies(cx: &Context<'_>, id: NodeId) -> bool {
    cx.graph[id].op_as::<Pad>().is_some_and(|op| op.mode != PadMode::Constant)
}

/// Finds where each element comes from by running the reference on a tensor of positions.
fn traced(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let (node, x) = (&cx.graph[id], cx.graph[id].operand(0).filter(|_| only_copies(cx, id))?);
    let positions = Tensor::from_vec(&cx.shape(x), (0..cx.len(x)).map(|position| position as f64).collect());
    let mut operands = vec![Some(positions)];
    for slot in &node.operands()[1..] {
        operands.push(slot.map_or(Some(None), |value| cx.graph.known(value).cloned().map(Some))?);
    }
    let operands: Vec<_> = operands.iter().map(Option::as_ref).collect();
    let sources = evaluate_node(node, &operands, cx.graph.rounding()).ok()?.pop()?;
    let sources = sources.as_slice::<f64>().ok()?;
    let run = sources.chunk_by(|a, b| a + 1.0 == *b).map(<[f64]>::len).fold(0, greatest_common_divisor);
    let size = node.ty().elem.dtype().size();
    let starts: Vec<_> = sources.iter().step_by(run).map(|&source| source as usize * size).collect();
    Some(Planned::from_fn("gather", [x], move |io| {
        gather(io.inputs[0], io.inputs[0].len(), &starts, run * size, io.outputs[0], io.pool);
    }))
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
