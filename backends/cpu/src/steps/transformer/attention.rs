//! Attention, in float or in integers.

use bytemuck::{cast_slice, cast_slice_mut};
use qcc_ir::ops::Attention;
use qcc_ir::{Clamp, DType, ElemType, NodeId, OpError, Value};
use qcc_kernels::transformer::{
    self, AttentionShape, Exponential, IntegerAttention, KeyLayout, Mask, MaskValues, Visible,
};
use qcc_kernels::{Isa, Scaling, broadcast_strides, row_major_strides};

use crate::context::Context;
use crate::prepare::attention::AttentionInPlace;
use crate::sizes::Sizes;
use crate::step::{Bound, Io, Planned, Step};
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

/// The operator, in the form that says where its keys and values lie.
fn in_place(cx: &Context<'_>, id: NodeId) -> Option<AttentionInPlace> {
    let plain = |attention: &Attention| AttentionInPlace { attention: attention.clone(), axes: [[0, 1, 2]; 2] };
    cx.graph[id].op_as().cloned().or_else(|| cx.graph[id].op_as().map(plain))
}

fn strides_over_scores(sizes: &Sizes<'_>, value: Value) -> [usize; 4] {
    let strides = broadcast_strides(&sizes.shape(value), 4);
    std::array::from_fn(|axis| strides[axis] as usize)
}

fn shape_of(sizes: &Sizes<'_>, id: NodeId, op: &AttentionInPlace) -> Option<(AttentionShape, Option<MaskLayout>)> {
    let node = &sizes.graph[id];
    let [batch, queries, heads, value_depth] = sizes.shape(id.value()).try_into().ok()?;
    let key = sizes.shape(node.operand(1)?);
    let layout = |mask| {
        let fill = (sizes.graph.ty(mask).elem.dtype() == DType::Bool).then_some(op.attention.fill);
        MaskLayout { strides: strides_over_scores(sizes, mask), fill }
    };
    let shape = AttentionShape { batch, queries, keys: key[op.axes[0][1]], heads, depth: key[3], value_depth };
    Some((shape, node.operand(AttentionInPlace::MASK).map(layout)))
}

/// Reads the query, the key and the value, then any mask, then any last keys.
struct Floats {
    isa: Isa,
    kernel: transformer::Attention,
    mask: Option<MaskLayout>,
    last_key_strides: Option<[usize; 4]>,
    fill: f32,
    /// The width of the codes that it multiplies, unless it multiplies floats.
    bits: Option<usize>,
}

impl Floats {
    fn new(sizes: &Sizes<'_>, id: NodeId, op: &AttentionInPlace) -> Option<Self> {
        let node = &sizes.graph[id];
        let (shape, mask) = shape_of(sizes, id, op)?;
        let shapes = [sizes.shape(node.operand(1)?), sizes.shape(node.operand(2)?)];
        let [key, value] = [0, 1].map(|side| {
            let strides = row_major_strides(&shapes[side]);
            op.axes[side].map(|axis| strides[axis] as usize)
        });
        let layout = KeyLayout { group: shape.heads / shapes[0][op.axes[0][2]], key, value };
        let kernel = transformer::Attention { shape, scale: op.attention.scale, layout };
        Some(Self {
            isa: sizes.isa,
            kernel,
            bits: Some(op.attention.bits).filter(|&bits| bits > 0 && kernel.gains_by_rounding(sizes.isa, bits)),
            mask,
            last_key_strides: node.operand(AttentionInPlace::LAST_KEYS).map(|last| strides_over_scores(sizes, last)),
            fill: op.attention.fill,
        })
    }

    /// Whether the mask keeps one of the first `end` keys in every head.
    fn sees_a_key(&self, mask: &[u8], [sequence, query]: [usize; 2], end: usize) -> bool {
        let Some(MaskLayout { strides, .. }) = self.mask else { return end > 0 };
        let heads = if strides[1] == 0 { 1 } else { self.kernel.shape.heads };
        let start = |head: usize| sequence * strides[0] + head * strides[1] + query * strides[2];
        (0..heads).all(|head| (0..end).any(|key| mask[start(head) + key * strides[3]] != 0))
    }

    /// The whole mask, over `[batch, head, query, key]`, with its strides.
    fn built_mask(&self, mask: &[u8], ends: &[usize]) -> (Vec<u8>, [usize; 4]) {
        let AttentionShape { batch, queries, keys, heads, .. } = self.kernel.shape;
        let strides = self.mask.map_or([0; 4], |mask| mask.strides);
        let heads = if strides[1] == 0 { 1 } else { heads };
        let mut built = Vec::with_capacity(batch * heads * queries * keys);
        for row in 0..batch * heads * queries {
            let (sequence, head, query) = (row / queries / heads, row / queries % heads, row % queries);
            let start = sequence * strides[0] + head * strides[1] + query * strides[2];
            let is_kept = |key: usize| self.mask.is_none() || mask[start + key * strides[3]] != 0;
            built.extend((0..keys).map(|key| u8::from(key < ends[sequence * queries + query] && is_kept(key))));
        }
        (built, [heads * queries * keys, if heads == 1 { 0 } else { queries * keys }, keys, 1])
    }
}

impl Step for Floats {
    fn run(&self, io: Io<'_, '_>) -> Result<(), OpError> {
        let AttentionShape { batch, queries, keys, .. } = self.kernel.shape;
        let mask = self.mask.map_or(&[][..], |_| io.inputs[3]);
        let mut visible = Visible { mask: self.mask.map(|layout| layout.over(mask)), ends: &[] };
        let built;
        if let Some(strides) = self.last_key_strides {
            let last_keys = cast_slice::<u8, i64>(io.inputs[io.inputs.len() - 1]);
            let ends = io.workspace.slice::<usize>(batch * queries);
            for (row, end) in ends.iter_mut().enumerate() {
                let last = last_keys[row / queries * strides[0] + row % queries * strides[2]];
                *end = last.saturating_add(1).clamp(0, keys as i64) as usize;
            }
            // A finite fill shuts out nothing for a query, such as padding, that has it on every key.
            let sees = |(row, &end): (usize, &usize)| self.sees_a_key(mask, [row / queries, row % queries], end);
            if self.fill == f32::NEG_INFINITY || ends.iter().enumerate().all(sees) {
                visible.ends = ends;
            } else {
                built = self.built_mask(mask, ends);
                visible.mask = Some(Mask { values: MaskValues::Keep(&built.0, self.fill), strides: built.1 });
            }
        }
        let operands = [0, 1, 2].map(|at| cast_slice(io.inputs[at]));
        let out = cast_slice_mut(io.outputs[0]);
        match self.bits {
            Some(bits) => self.kernel.run_rounded(self.isa, bits, operands, visible, out, io.pool),
            None => self.kernel.run(self.isa, operands, visible, out, io.pool),
        }
        Ok(())
    }
}

fn macs(AttentionShape { batch, queries, keys, heads, depth, value_depth }: AttentionShape) -> usize {
    batch * heads * queries * keys * (depth + value_depth)
}

pub(super) fn plan(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let (node, op, isa) = (&cx.graph[id], in_place(cx, id)?, cx.isa);
    if node.operand(3).is_some_and(|mask| !matches!(cx.graph.ty(mask).elem.dtype(), DType::Bool | DType::F32)) {
        return None;
    }
    let [query, key, value] = [node.operand(0)?, node.operand(1)?, node.operand(2)?].map(|x| &cx.graph.ty(x).elem);
    if *query == ElemType::F32 {
        return cx.planned(id, node.present_operands(), move |sizes| {
            let step = Floats::new(sizes, id, &op)?;
            let macs = macs(step.kernel.shape);
            let name = step.bits.map_or("f32 attention".into(), |bits| format!("{bits}-bit attention"));
            Some(Bound::new(name, step).macs(macs))
        });
    }
    let grids = [query.grid()?, key.grid()?, value.grid()?];
    let (exponential, store) = op.attention.integer_form(grids, &node.ty().elem, cx.graph.rounding()).ok()?;
    let exponential =
        Exponential { table: exponential.table, multiplier: exponential.multiplier, reach: exponential.reach };
    let inputs = [numbers::decoder(query, 1.0)?, numbers::decoder(key, 1.0)?, numbers::decoder(value, 1.0)?];
    let score_unit = op.attention.score_unit(grids[0], grids[1]);
    let output = numbers::encoder(&node.ty().elem, Scaling::Times(store.multiplier(0).as_f32()?), Clamp::NONE)?;
    cx.planned(id, node.present_operands(), move |sizes| {
        let (shape, mask) = shape_of(sizes, id, &op)?;
        let kernel = IntegerAttention { shape, inputs, exponential: exponential.clone(), score_unit, output };
        let bound = Bound::from_fn("integer attention", move |io| {
            let mask = mask.map(|mask| mask.over(io.inputs[3]));
            kernel.run(isa, [0, 1, 2].map(|at| io.inputs[at]), mask, io.outputs[0], io.pool);
        });
        Some(bound.macs(macs(shape)))
    })
}
