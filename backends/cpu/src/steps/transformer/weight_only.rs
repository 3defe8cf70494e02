//! Float products whose weights are stored in 16 bits or fewer, and stay so.

use bytemuck::{cast_slice, cast_slice_mut};
use qcc_ir::ops::{Cast, Dequantize, MatMul};
use qcc_ir::{DType, ElemType, Granularity, NodeId, Tensor};
use qcc_kernels::float::Finish;
use qcc_kernels::transformer::{BlockCodes, CompressedWeights};

use crate::context::Context;
use crate::step::{Bound, Planned};
use crate::steps::product::Residual;
use crate::weights::Layout;

/// Fewer weights than this are widened when the model is loaded: they stay in cache, so unpacking would only cost time.
const LEAST_WEIGHTS: usize = 2048;

pub(crate) fn plan(cx: &Context<'_>, id: NodeId, residual: Option<Residual>) -> Option<Planned> {
    let (node, op, isa) = (&cx.graph[id], cx.graph[id].op_as::<MatMul>()?, cx.isa);
    let (x, widened, bias) = (node.operand(0)?, node.operand(1)?, node.operand(2));
    let widening = Some(&cx.graph[widened.node()]).filter(|node| node.is::<Dequantize>() || node.is::<Cast>())?;
    let (stored, [depth_axis, column_axis]) = (widening.operand(0)?, op.b_axes(2));
    let (shape, elem) = (cx.fixed_shape(stored)?, &cx.graph.ty(stored).elem);
    if shape.len() != 2 || cx.fixed_len(stored)? < LEAST_WEIGHTS || cx.graph.ty(x).elem != ElemType::F32 {
        return None;
    }
    let (depth, columns) = (shape[depth_axis], shape[column_axis]);
    let block = match (elem.grid().map(|grid| grid.granularity()), elem.dtype()) {
        (None, DType::F16) | (Some(Granularity::Tensor), DType::I8 | DType::U8) => depth,
        (Some(Granularity::Axis(axis)), DType::I8 | DType::U8) if axis == column_axis => depth,
        (Some(Granularity::Block { axis, size }), DType::I8 | DType::U8) if axis == depth_axis => size,
        _ => return None,
    };
    let layout = Layout::Compressed { transpose_b: op.transpose_b };
    let weights = cx.packed(&[stored], layout, |stored| pack(&stored[0], op.transpose_b, [depth, columns], block))?;

    let storage = elem.grid().map_or("f16".to_owned(), |grid| format!("{}-bit", grid.storage().bits()));
    let name = format!("f32 matmul, {storage} weights");
    let reads = [Some(x), bias, residual.map(|residual| residual.addend)];
    let clamp = op.clamp;
    cx.planned(id, reads.into_iter().flatten(), move |sizes| {
        let weights = weights.clone();
        let step = Bound::from_fn(name.clone(), move |io| {
            let finish = Finish {
                bias: bias.map(|_| cast_slice(io.inputs[1])),
                clamp: [clamp.min, clamp.max],
                residual: residual
                    .map(|Residual { clamp, .. }| (cast_slice(io.inputs[io.inputs.len() - 1]), [clamp.min, clamp.max])),
            };
            weights.multiply(isa, cast_slice(io.inputs[0]), finish, cast_slice_mut(io.outputs[0]), io.pool);
        });
        Some(step.macs(sizes.len(id.value()) * depth))
    })
}

fn pack(stored: &Tensor, by_column: bool, [depth, columns]: [usize; 2], block: usize) -> CompressedWeights {
    let place =
        |column: usize, at: usize, len: usize| if by_column { column * len + at } else { at * columns + column };
    let Some(grid) = stored.elem().grid() else {
        let halves = cast_slice(stored.bytes());
        return CompressedWeights::halves([depth, columns], &|column, at| halves[place(column, at, depth)]);
    };
    // Unsigned codes move down by half their range, as do their zero points.
    let offset = if grid.storage().is_signed() { 0 } else { 1u8 << (grid.storage().bits() - 1) };
    let (bytes, blocks) = (stored.bytes(), depth.div_ceil(block));
    let codes = BlockCodes {
        code: &|column, at| bytes[place(column, at, depth)].wrapping_sub(offset) as i8,
        block,
        grid: &|column, at| {
            let (scale, zero_point) = grid.channel(place(column, at, blocks));
            (scale, zero_point - i32::from(offset))
        },
    };
    CompressedWeights::codes([depth, columns], codes)
}
