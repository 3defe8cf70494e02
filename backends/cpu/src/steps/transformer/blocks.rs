//! Integer products of packed weights with rows that are quantized in blocks, with any residual add fused.

use bytemuck::{cast_slice, cast_slice_mut};
use qcc_ir::ops::BlockMatMul;
use qcc_ir::{NodeId, Tensor};
use qcc_kernels::transformer::{Addends, BlockWeights, PlainBlocks};

use crate::context::Context;
use crate::step::{Bound, Planned};
use crate::steps::product::Residual;
use crate::weights::Layout;

pub(crate) fn plan(cx: &Context<'_>, id: NodeId, residual: Option<Residual>) -> Option<Planned> {
    let (node, isa) = (&cx.graph[id], cx.isa);
    if !node.is::<BlockMatMul>() || residual.is_some_and(|residual| !residual.clamp.is_none()) {
        return None;
    }
    let (stored, bias) = (node.operand(1)?, node.operand(2));
    let depth = cx.fixed_shape(stored)?[1];
    let name = format!("matmul in blocks, {}-bit weights", cx.graph.ty(stored).elem.grid()?.storage().bits());
    let weights = cx.packed(&[stored], Layout::Blocks, |stored| pack(&stored[0])).filter(|packed| packed.is_some())?;
    let reads = [node.operand(0), bias, residual.map(|residual| residual.addend)];
    cx.planned(id, reads.into_iter().flatten(), move |sizes| {
        let weights = weights.clone();
        let step = Bound::from_fn(name.clone(), move |io| {
            let weights = (*weights).as_ref().expect("checked while planning");
            let addends = Addends {
                bias: bias.map(|_| cast_slice(io.inputs[1])),
                residual: residual.map(|_| cast_slice(io.inputs[io.inputs.len() - 1])),
            };
            let out = cast_slice_mut(io.outputs[0]);
            weights.multiply(isa, cast_slice(io.inputs[0]), addends, out, io.workspace, io.pool);
        });
        Some(step.macs(sizes.len(id.value()) * depth))
    })
}

fn pack(stored: &Tensor) -> Option<BlockWeights> {
    let grid = stored.elem().grid()?;
    BlockWeights::new(PlainBlocks {
        codes: stored.bytes(),
        depth: stored.shape()[1],
        bits: grid.storage().bits(),
        is_signed: grid.storage().is_signed(),
        span: BlockMatMul::span(&stored.ty())?,
        scales: grid.scales(),
        zero_points: grid.zero_points(),
    })
}
