//! Float convolutions and matrix products, with any residual add fused.

use std::fmt::Debug;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use qcc_backend::ResidualAdd;
use qcc_ir::ops::{Binary, Conv, MatMul};
use qcc_ir::{Clamp, ElemType, NodeId, OpError, Value, for_each_offset};
use qcc_kernels::float::{self, ConvShape, Finish, Matrices};
use qcc_kernels::pool::{Pool, Scratch};
use qcc_kernels::{Isa, broadcast_strides};

use super::numbers;
use crate::context::Context;
use crate::step::{Io, Planned, Step};

enum Kernel {
    Conv(float::Conv),
    MatMul(float::MatMul),
}

/// A kernel, and how it is shown.
struct Choice {
    kernel: Kernel,
    name: &'static str,
    /// What the packed weights depend on, apart from the weights.
    layout: Box<dyn Debug>,
    clamp: Clamp,
    macs: usize,
}

/// Reads the data, then the weights unless they are packed, then any bias, then any residual.
struct Layer {
    isa: Isa,
    kernel: Kernel,
    packed: Option<Arc<Scratch>>,
    has_bias: bool,
    clamp: Clamp,
    residual_clamp: Option<Clamp>,
}

pub(crate) fn plan(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    match cx.graph[id].op_as::<Binary>() {
        Some(add) => ResidualAdd::candidates(cx.graph, id)
            .find_map(|fused| layer(cx, fused.product, Some((fused.addend, add.clamp)))),
        None => layer(cx, id, None),
    }
}

fn layer(cx: &Context<'_>, id: NodeId, residual: Option<(Value, Clamp)>) -> Option<Planned> {
    let node = &cx.graph[id];
    let (data, weights, bias) = (node.operand(0)?, node.operand(1)?, node.operand(2));
    if cx.graph.ty(data).elem != ElemType::F32 || !cx.has_no_empty_tensor(id) {
        return None;
    }
    let Choice { kernel, name, layout, clamp, macs } = conv(cx, id).or_else(|| matmul(cx, id))?;
    let packed = cx.packed(&[weights], (name, layout), |weights| {
        let mut packed = Scratch::default();
        kernel.pack(&weights[0].to_f32(), packed.slice(kernel.packed_len()), &mut Pool::new(1));
        packed
    });
    let reads = [Some(data), packed.is_none().then_some(weights), bias, residual.map(|(addend, _)| addend)];
    let name = format!("{name}{}", if residual.is_some() { " + add" } else { "" });
    let residual_clamp = residual.map(|(_, clamp)| clamp);
    let step = Layer { isa: cx.isa, kernel, packed, has_bias: bias.is_some(), clamp, residual_clamp };
    Some(Planned::new(name, step, reads.into_iter().flatten()).macs(macs).shown_as(id))
}

fn conv(cx: &Context<'_>, id: NodeId) -> Option<Choice> {
    let (node, op) = (&cx.graph[id], cx.graph[id].op_as::<Conv>()?);
    let weights = cx.shape(node.operand(1)?);
    let geometry = op.geometry(&cx.shape(node.operand(0)?), &weights).ok()?;
    let window = numbers::window(&geometry)?;
    let shape = ConvShape { window, inputs: geometry.channels, outputs: weights[0], groups: op.groups };
    Some(Choice {
        kernel: Kernel::Conv(float::Conv::new(shape)),
        name: if shape.is_depthwise() { "f32 depthwise" } else { "f32 conv" },
        layout: Box::new(op.groups),
        clamp: op.clamp,
        macs: window.output_pixels() * cx.len(node.operand(1)?),
    })
}

/// The rows, depth and columns of a matmul, and which matrices of its operands meet.
pub(super) fn matrices(cx: &Context<'_>, id: NodeId, op: &MatMul) -> Option<([usize; 3], [Matrices; 2])> {
    let node = &cx.graph[id];
    let (a, b, result) = (cx.shape(node.operand(0)?), cx.shape(node.operand(1)?), cx.shape(id.value()));
    let [depth, columns] = op.b_axes(b.len()).map(|axis| b[axis]);
    let (rows, batch) = (a.len().checked_sub(2).map_or(1, |axis| a[axis]), &result[..result.len() - a.len().min(2)]);
    let matrices = |shape: &[usize], transposed| {
        let (own, mut order) = (&shape[..shape.len().saturating_sub(2)], Vec::new());
        for_each_offset(batch, 0, &broadcast_strides(own, batch.len()), |matrix| order.push(matrix));
        Matrices { order, transposed }
    };
    Some(([rows, depth, columns], [matrices(&a, false), matrices(&b, op.transpose_b)]))
}

fn matmul(cx: &Context<'_>, id: NodeId) -> Option<Choice> {
    let op = cx.graph[id].op_as::<MatMul>()?;
    let (size @ [_, depth, _], [a, b]) = matrices(cx, id, op)?;
    let kernel = float::MatMul::new(size, a, b);
    Some(Choice {
        kernel: Kernel::MatMul(kernel),
        name: "f32 matmul",
        layout: Box::new(op.transpose_b),
        clamp: op.clamp,
        macs: cx.len(id.value()) * depth,
    })
}

impl Kernel {
    fn packed_len(&self) -> usize {
        match self {
            Self::Conv(conv) => conv.packed_len(),
            Self::MatMul(matmul) => matmul.packed_len(),
        }
    }

    fn workspace_len(&self) -> usize {
        match self {
            Self::Conv(conv) => conv.workspace_len(),
            Self::MatMul(_) => 0,
        }
    }

    fn pack(&self, weights: &[f32], packed: &mut [f32], pool: &mut Pool) {
        match self {
            Self::Conv(conv) => conv.pack(weights, packed),
            Self::MatMul(matmul) => matmul.pack(weights, packed, pool),
        }
    }
}

impl Step for Layer {
    fn run(&self, Io { inputs, outputs, workspace, pool }: Io<'_, '_>) -> Result<(), OpError> {
        let mut inputs = inputs.iter().map(|bytes| cast_slice::<u8, f32>(bytes));
        let mut next = || inputs.next().expect("the step reads what it planned to");
        let (data, packed_len) = (next(), self.kernel.packed_len());
        let unpacked_len = if self.packed.is_some() { 0 } else { packed_len };
        let workspace = workspace.slice::<f32>(unpacked_len + self.kernel.workspace_len());
        let (room, workspace) = workspace.split_at_mut(unpacked_len);
        let packed = match &self.packed {
            Some(packed) => packed.view(packed_len),
            None => {
                self.kernel.pack(next(), room, pool);
                room
            }
        };
        let finish = Finish {
            bias: self.has_bias.then(&mut next),
            clamp: [self.clamp.min, self.clamp.max],
            residual: self.residual_clamp.map(|clamp| (next(), [clamp.min, clamp.max])),
        };
        let out = cast_slice_mut(outputs[0]);
        match &self.kernel {
            Kernel::Conv(conv) => conv.run(self.isa, [data, packed], finish, out, workspace, pool),
            Kernel::MatMul(matmul) => matmul.run(self.isa, [data, packed], finish, out, pool),
        }
        Ok(())
    }
}
