//! Integer products of rows that each have their own grid, with any residual add fused.

use bytemuck::{cast_slice, cast_slice_mut};
use qcc_ir::ops::{Binary, DynamicMatMul};
use qcc_ir::{NodeId, Value};
use qcc_kernels::Storage;
use qcc_kernels::int::{Codes, Conv, Filter, ScaledRows, SizeClass, matrix_rows};

use crate::context::Context;
use crate::step::Planned;

struct Weights {
    product: Conv,
    scales: Vec<f32>,
    sums: Vec<i32>,
}

pub(super) fn plan(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    if cx.graph[id].op_as() != Some(&Binary::ADD) {
        return product(cx, id, None);
    }
    (0..2).find_map(|side| {
        let (result, addend) = (cx.graph[id].operand(side)?, cx.graph[id].operand(1 - side)?);
        let fuses = cx.graph.only_reader(result) == Some(id) && cx.shape(result) == cx.shape(addend);
        product(cx, result.node(), Some(fuses.then_some(addend)?))
    })
}

fn product(cx: &Context<'_>, id: NodeId, residual: Option<Value>) -> Option<Planned> {
    let node = Some(&cx.graph[id]).filter(|node| node.is::<DynamicMatMul>() && cx.has_no_empty_tensor(id))?;
    let (stored, bias) = (node.operand(3)?, node.operand(4));
    let ([columns, depth], grid) = (cx.shape(stored).try_into().ok()?, cx.graph.ty(stored).elem.grid()?);
    // The store takes the zero point out in 32 bits.
    let rows = (depth < 1 << 16).then_some(cx.len(id.value()) / columns)?;
    let window = matrix_rows(rows);
    let weights = cx.packed(&[stored], SizeClass::of(cx.isa, &window, [depth, columns], 1), |stored| {
        let codes: Vec<_> = cast_slice::<u8, i8>(stored[0].bytes()).iter().map(|&code| i16::from(code)).collect();
        let bytes = Codes { storage: Storage::U8, zero: 0 };
        Some(Weights {
            product: Conv::new(cx.isa, &Filter::matrix(&codes, [columns, depth]), bytes, &window)?,
            scales: (0..columns).map(|column| grid.channel(column).0).collect(),
            sums: codes.chunks(depth).map(|column| column.iter().map(|&code| i32::from(code)).sum()).collect(),
        })
    })?;
    let name =
        format!("per-row {}{}", (*weights).as_ref()?.product.name(), if residual.is_some() { " + add" } else { "" });
    let reads = node.present_operands().take(3).chain(bias).chain(residual);
    let step = Planned::from_fn(name, reads, move |io| {
        let weights = (*weights).as_ref().expect("checked while planning");
        let scales = ScaledRows {
            row_scales: cast_slice(io.inputs[1]),
            row_zero_points: cast_slice(io.inputs[2]),
            column_scales: &weights.scales,
            column_sums: &weights.sums,
            bias: bias.map_or(&[], |_| cast_slice(io.inputs[3])),
            residual: residual.map_or(&[], |_| cast_slice(io.inputs[io.inputs.len() - 1])),
        };
        weights.product.run_scaled(&window, io.inputs[0], &scales, cast_slice_mut(io.outputs[0]), io.pool);
    });
    Some(step.macs(rows * columns * depth).shown_as(id))
}
