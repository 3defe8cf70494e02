//! Attention, in float or in integers.

use bytemuck::{cast_slice, cast_slice_mut};
use qcc_ir::ops::Attention;
use qcc_ir::{Clamp, DType, ElemType, NodeId};
use qcc_kernels::transformer::{self, AttentionShape, Exponential, IntegerAttention, Mask, MaskValues};
use qcc_kernels::{Scaling, broadcast_strides};

use crate::context::Context;
use crate::sizes::Sizes;
use crate::step::{Bound, Planned};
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

fn shape_of(sizes: &Sizes<'_>, id: NodeId) -> Option<(AttentionShape, Option<MaskLayout>)> {
    let (node, op) = (&sizes.graph[id], sizes.graph[id].op_as::<Attention>()?);
    let [batch, queries, heads, value_depth] = sizes.shape(id.value()).try_into().ok()?;
    let [_, keys, _, depth] = sizes.shape(node.operand(1)?).try_into().ok()?;
    let layout = |mask| {
        let strides = broadcast_strides(&sizes.shape(mask), 4);
        let fill = (sizes.graph.ty(mask).elem.dtype() == DType::Bool).then_some(op.fill);
        MaskLayout { strides: std::array::from_fn(|axis| strides[axis] as usize), fill }
    };
    Some((AttentionShape { batch, queries, keys, heads, depth, value_depth }, node.operand(3).map(layout)))
}

fn macs(AttentionShape { batch, queries, keys, heads, depth, value_depth }: AttentionShape) -> usize {
    batch * heads * queries * keys * (depth + value_depth)
}

pub(super) fn plan(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let (node, op, isa) = (&cx.graph[id], cx.graph[id].op_as::<Attention>()?, cx.isa);
    if node.operand(3).is_some_and(|mask| !matches!(cx.graph.ty(mask).elem.dtype(), DType::Bool | DType::F32)) {
        return None;
    }
    let [query, key, value] = [node.operand(0)?, node.operand(1)?, node.operand(2)?].map(|x| &cx.graph.ty(x).elem);
    if *query == ElemType::F32 {
        let scale = op.scale;
        return cx.planned(id, node.present_operands(), move |sizes| {
            let (shape, mask) = shape_of(sizes, id)?;
            let kernel = transformer::Attention { shape, scale };
            let bound = Bound::from_fn("f32 attention", move |io| {
                let (operands, mask) =
                    ([0, 1, 2].map(|at| cast_slice(io.inputs[at])), mask.map(|m| m.over(io.inputs[3])));
                kernel.run(isa, operands, mask, cast_slice_mut(io.outputs[0]), io.pool);
            });
            Some(bound.macs(macs(shape)))
        });
    }
    let grids = [query.grid()?, key.grid()?, value.grid()?];
    let (exponential, store) = op.integer_form(grids, &node.ty().elem, cx.graph.rounding()).ok()?;
    let exponential =
        Exponential { table: exponential.table, multiplier: exponential.multiplier, reach: exponential.reach };
    let inputs = [numbers::decoder(query, 1.0)?, numbers::decoder(key, 1.0)?, numbers::decoder(value, 1.0)?];
    let score_unit = op.score_unit(grids[0], grids[1]);
    let output = numbers::encoder(&node.ty().elem, Scaling::Times(store.multiplier(0).as_f32()?), Clamp::NONE)?;
    cx.planned(id, node.present_operands(), move |sizes| {
        let (shape, mask) = shape_of(sizes, id)?;
        let kernel = IntegerAttention { shape, inputs, exponential: exponential.clone(), score_unit, output };
        let bound = Bound::from_fn("integer attention", move |io| {
            let mask = mask.map(|mask| mask.over(io.inputs[3]));
            kernel.run(isa, [0, 1, 2].map(|at| io.inputs[at]), mask, io.outputs[0], io.pool);
        });
        Some(bound.macs(macs(shape)))
    })
}
