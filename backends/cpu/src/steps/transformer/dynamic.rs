//! Integer products of rows that each have their own grid, with any residual add fused.

use bytemuck::{cast_slice, cast_slice_mut};
use qcc_ir::NodeId;
use qcc_ir::ops::DynamicMatMul;
use qcc_kernels::Storage;
use qcc_kernels::int::{Codes, Conv, Filter, ScaledRows, SizeClass, matrix_rows};

use crate::context::Context;
use crate::step::{Bound, Planned};
use crate::steps::integer::Packing;
use crate::steps::product::Residual;
use crate::weights::Layout;

struct Weights {
    name: String,
    product: Conv,
    scales: Vec<f32>,
    sums: Vec<i32>,
}

pub(crate) fn plan(cx: &Context<'_>, id: NodeId, residual: Option<Residual>) -> Option<Planned> {
    let node = &cx.graph[id];
    if !node.is::<DynamicMatMul>() || residual.is_some_and(|residual| !residual.clamp.is_none()) {
        return None;
    }
    let residual = residual.map(|residual| residual.addend);
    let (stored, bias) = (node.operand(3)?, node.operand(4));
    let ([columns, depth], grid) = (cx.fixed_shape(stored)?.try_into().ok()?, cx.graph.ty(stored).elem.grid()?);
    // The store takes the zero point out in 32 bits.
    if depth >= 1 << 16 || !cx.is_constant(stored) {
        return None;
    }
    let (packing, grid) = (Packing::new(cx, node.operand(0)?), grid.clone());
    let reads = node.present_operands().take(3).chain(bias).chain(residual);
    cx.planned(id, reads, move |sizes| {
        let rows = sizes.len(id.value()) / columns;
        let window = matrix_rows(rows);
        let weights = packing.for_window(window, |typical| {
            let class = SizeClass::of(sizes.isa, &typical, [depth, columns], 1);
            sizes.packed(&[stored], Layout::PerRow { class }, |stored| {
                let codes: Vec<_> =
                    cast_slice::<u8, i8>(stored[0].bytes()).iter().map(|&code| i16::from(code)).collect();
                let bytes = Codes { storage: Storage::U8, zero: 0 };
                let product = Conv::new(sizes.isa, &Filter::matrix(&codes, [columns, depth]), bytes, &typical)?;
                Some(Weights {
                    name: format!("per-row {}", product.name()),
                    product,
                    scales: (0..columns).map(|column| grid.channel(column).0).collect(),
                    sums: codes.chunks(depth).map(|column| column.iter().map(|&code| i32::from(code)).sum()).collect(),
                })
            })
        })?;
        let name = (*weights).as_ref()?.name.clone();
        let step = Bound::from_fn(name, move |io| {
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
        Some(step.macs(rows * columns * depth))
    })
}
