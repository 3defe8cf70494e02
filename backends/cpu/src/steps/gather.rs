//! Copies that follow a list of places: gathers, and any other movement that strides cannot describe.

use bytemuck::cast_slice;
use qcc_ir::ops::{Gather, GatherElements, GatherNd, Pad, PadMode, Resize, Scatter};
use qcc_ir::{DType, Node, NodeId, OpError, Tensor, evaluate_node};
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
    if let Some(indices) = cx.constant(indices) {
        let starts =
            indices.to_i64().into_iter().map(|index| Some(Gather::position(index, shape[op.axis]).ok()? * run));
        let (starts, period) = (starts.collect::<Option<Vec<_>>>()?, shape[op.axis] * run);
        return Some(Planned::from_fn("gather", [data], move |io| {
            gather(io.inputs[0], period, &starts, run, io.outputs[0], io.pool);
        }));
    }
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

/// If the result only holds copies of some operands' elements, whatever their values: which operands those are.
fn copied_operands(node: &Node) -> Option<&'static [usize]> {
    let picks = node.op_as::<Pad>().is_some_and(|op| op.mode != PadMode::Constant)
        || node.op_as::<Resize>().is_some_and(Resize::picks_pixels)
        || node.is::<GatherElements>()
        || node.is::<GatherNd>();
    let replaces = node.op_as::<Scatter>().is_some_and(|op| op.combine.is_none());
    if replaces { Some(&[0, 2]) } else { picks.then_some(&[0]) }
}

/// Finds where each element comes from by running the reference on tensors of positions.
fn traced(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    /// The distance between the operands' first positions: more than a tensor holds, and exact in an `f64`.
    const APART: u64 = 1 << 44;
    let (node, mut reads, mut operands) = (&cx.graph[id], Vec::new(), Vec::new());
    let copied = copied_operands(node)?;
    for (slot, operand) in node.present_operands().enumerate() {
        if copied.contains(&slot) {
            let positions = (reads.len() as u64 * APART..).take(cx.len(operand)).map(|position| position as f64);
            operands.push(Tensor::from_vec(&cx.shape(operand), positions.collect()));
            reads.push(operand);
        } else {
            operands.push(cx.constant(operand)?);
        }
    }
    let sources =
        evaluate_node(node, &operands.iter().map(Some).collect::<Vec<_>>(), cx.graph.rounding()).ok()?.pop()?;
    let (sources, size) = (sources.as_slice::<f64>().ok()?, node.ty().elem.dtype().size());
    let runs = sources.chunk_by(|a, b| a + 1.0 == *b);
    let place = move |source: f64| ((source as u64 / APART) as usize, (source as u64 % APART) as usize * size);
    if reads.len() > 1 {
        let runs: Vec<_> = runs.map(|run| (place(run[0]), run.len() * size)).collect();
        return Some(Planned::from_fn("scatter", reads, move |io| {
            let mut at = 0;
            for &((operand, start), len) in &runs {
                io.outputs[0][at..at + len].copy_from_slice(&io.inputs[operand][start..start + len]);
                at += len;
            }
        }));
    }
    let run = runs.map(<[f64]>::len).fold(0, greatest_common_divisor);
    let starts: Vec<_> = sources.iter().step_by(run).map(|&source| place(source).1).collect();
    Some(Planned::from_fn("gather", reads, move |io| {
        gather(io.inputs[0], io.inputs[0].len(), &starts, run * size, io.outputs[0], io.pool);
    }))
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
