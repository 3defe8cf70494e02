//! Fake-quant with one grid for the tensor or for each index of an axis, fixed or made from range operands.

use bytemuck::cast_slice;
use qcc_ir::ops::FakeQuant;
use qcc_ir::{ElemType, Granularity, NodeId, OpError};
use qcc_kernels::elementwise::{Elementwise, Function};
use qcc_kernels::{Decoder, Encoder, Isa};

use crate::context::Context;
use crate::step::{Bound, Io, Planned, Step};

struct Simulate {
    isa: Isa,
    op: FakeQuant,
    kernel: Elementwise,
}

pub(crate) fn plan(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let (node, op) = (&cx.graph[id], cx.graph[id].op_as::<FakeQuant>()?.clone());
    let (storage, axis) = match op.grid.as_ref().map(|grid| (grid.storage(), grid.granularity())) {
        None => (op.storage, op.axis),
        Some((storage, Granularity::Tensor)) => (storage, None),
        Some((storage, Granularity::Axis(axis))) => (storage, Some(axis)),
        Some(_) => return None,
    };
    if storage.bits() > 16 || node.present_operands().any(|operand| cx.graph.ty(operand).elem != ElemType::F32) {
        return None;
    }
    cx.planned(id, node.present_operands(), move |sizes| {
        let shape = sizes.shape(id.value());
        let per_grid: Vec<_> =
            (0..shape.len()).map(|index| if axis == Some(index) { shape[index] } else { 1 }).collect();
        let operands = [&shape, &per_grid, &per_grid, &per_grid].map(|shape| (&shape[..], Decoder::FLOAT));
        let function = if op.tensorflow { Function::NudgedFakeQuant } else { Function::FakeQuant };
        let kernel = Elementwise::new(function, &operands, &shape, Encoder::FLOAT)?;
        Some(Bound::new("fake quant", Simulate { isa: sizes.isa, op: op.clone(), kernel }))
    })
}

impl Step for Simulate {
    fn run(&self, io: Io<'_, '_>) -> Result<(), OpError> {
        let grid = match &self.op.grid {
            Some(grid) => grid.clone(),
            None => self.op.grid_for(cast_slice(io.inputs[1]), cast_slice(io.inputs[2]))?,
        };
        let (lows, highs) = io.workspace.slice::<f32>(2 * grid.scales().len()).split_at_mut(grid.scales().len());
        for (index, zero_point) in grid.zero_points().iter().enumerate() {
            [lows[index], highs[index]] =
                [grid.storage().min(), grid.storage().max()].map(|end| (end - zero_point) as f32);
        }
        let operands = [io.inputs[0], cast_slice(grid.scales()), cast_slice(lows), cast_slice(highs)];
        self.kernel.run(self.isa, &operands, io.outputs[0], io.pool);
        Ok(())
    }
}
