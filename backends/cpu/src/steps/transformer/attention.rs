//! Attention, in float or in integers.

use bytemuck::{cast_slice, cast_slice_mut};
use qcc_ir::ops::Attention;
use qcc_ir::{Clamp, DType, ElemType, NodeId};
use qcc_kernels::transformer::{self, AttentionShape, Exponential, IntegerAttention, Mask, MaskValues};
use qcc_kernels::{Scaling, broadcast_strides};

use crate::context::Context;
use crate::step::Planned;
use crate::steps::numbers;

/// How to read the mask's bytes.
#[derive(Clone, Copy)]
struct MaskLayout {
    strides: [usize; 4],
    /// Only a boolean mask has one.
    fill: Option<f32>,
}

impl MaskLayout {
    fn over(self, bytes: &[u8]) -> Mask<'_> {
        let values = self.fill.map_or_else(|| MaskValues::Add(cast_slice(bytes)), |fill| MaskValues::Keep(bytes, fill));
        Mask { values, strides: self.strides }
    }
}

pub(super) fn plan(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let (node, op, isa) = (&cx.graph[id], cx.graph[id].op_as::<Attention>()?, cx.isa);
    let [batch, queries, heads, value_depth] = cx.shape(id.value()).try_into().ok()?;
    let [_, keys, _, depth] = cx.shape(node.operand(1)?).try_into().ok()?;
    let shape = AttentionShape { batch, queries, keys, heads, depth, value_depth };
    let layout = |mask| {
        let strides = broadcast_strides(&cx.shape(mask), 4);
        let fill = (cx.graph.ty(mask).elem.dtype() == DType::Bool).then_some(op.fill);
        MaskLayout { strides: std::array::from_fn(|axis| strides[axis] as usize), fill }
    };
    let mask = node.operand(3).map(layout);
    if node.operand(3).is_some_and(|mask| !matches!(cx.graph.ty(mask).elem.dtype(), DType::Bool | DType::F32)) {
        return None;
    }

    let [query, key, value] = [node.operand(0)?, node.operand(1)?, node.operand(2)?].map(|x| &cx.graph.ty(x).elem);
    let planned = if *query == ElemType::F32 {
        let kernel = transformer::Attention { shape, scale: op.scale };
        Planned::from_fn("f32 attention", node.present_operands(), move |io| {
            let (operands, mask) = ([0, 1, 2].map(|at| cast_slice(io.inputs[at])), mask.map(|m| m.over(io.inputs[3])));
            kernel.run(isa, operands, mask, cast_slice_mut(io.outputs[0]), io.pool);
        })
    } else {
        let grids = [query.grid()?, key.grid()?, value.grid()?];
        let (exponential, store) = op.integer_form(grids, &node.ty().elem, cx.graph.rounding()).ok()?;
        let kernel = IntegerAttention {
            shape,
            inputs: [numbers::decoder(query, 1.0)?, numbers::decoder(key, 1.0)?, numbers::decoder(value, 1.0)?],
            exponential: Exponential {
                table: exponential.table,
                multiplier: exponential.multiplier,
                reach: exponential.reach,
            },
            score_unit: op.score_unit(grids[0], grids[1]),
            output: numbers::encoder(&node.ty().elem, Scaling::Times(store.multiplier(0).as_f32()?), Clamp::NONE)?,
        };
        Planned::from_fn("integer attention", node.present_operands(), move |io| {
            let mask = mask.map(|mask| mask.over(io.inputs[3]));
            kernel.run(isa, [0, 1, 2].map(|at| io.inputs[at]), mask, io.outputs[0], io.pool);
        })
    };
    Some(planned.macs(batch * heads * queries * keys * (depth + value_depth)))
}
