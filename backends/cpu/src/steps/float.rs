//! Float convolutions and matrix products, with any residual add and activation fused.

use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use qcc_ir::ops::{Conv, ConvTranspose, ConvWeightGradient, MatMul, Transpose};
use qcc_ir::{Clamp, ElemType, NodeId, Tensor, Value, for_each_offset};
use qcc_kernels::float::{self, Activation, ConvShape, Finish, Matrices};
use qcc_kernels::pool::{Pool, Scratch};
use qcc_kernels::{Isa, Window, broadcast_strides};

use super::numbers;
use super::product::Residual;
use crate::context::Context;
use crate::sizes::Sizes;
use crate::step::{Bound, Io, Planned};
use crate::weights::Layout;

enum Kernel {
    Conv(float::Conv),
    /// With the weights' number of taps and their depth.
    ConvTranspose(float::ConvTranspose, [usize; 2]),
    MatMul(float::MatMul),
}

/// A kernel, and how it is shown.
struct Choice {
    kernel: Kernel,
    name: &'static str,
    layout: Layout,
    macs: usize,
}

/// Reads the data, then the weights unless they are packed, then any bias, then any residual.
struct Layer {
    isa: Isa,
    packed: Option<Arc<Scratch>>,
    has_bias: bool,
    clamp: Clamp,
    residual_clamp: Option<Clamp>,
    activation: Option<Arc<Activation>>,
}

pub(crate) fn plan(cx: &Context<'_>, id: NodeId, residual: Option<Residual>) -> Option<Planned> {
    plan_activated(cx, id, residual, None)
}

/// Only convolutions take an `activation`.
pub(super) fn plan_activated(
    cx: &Context<'_>,
    id: NodeId,
    residual: Option<Residual>,
    activation: Option<Activation>,
) -> Option<Planned> {
    let activation = activation.map(Arc::new);
    let node = &cx.graph[id];
    let is_product = node.is::<Conv>() || node.is::<ConvTranspose>() || node.is::<MatMul>();
    let (data, weights, bias) = (node.operand(0)?, node.operand(1)?, node.operand(2));
    if !is_product || cx.graph.ty(data).elem != ElemType::F32 {
        return None;
    }
    let packs_in_each_run = cx.analysis.cpu.spares_memory && cx.graph.constant(weights).is_some();
    let (clamp, is_packed) = (node.op().fused_clamp()?, cx.is_constant(weights) && !packs_in_each_run);
    let data = untransposed(cx, id).unwrap_or(data);
    let reads = [Some(data), (!is_packed).then_some(weights), bias, residual.map(|residual| residual.addend)];
    let residual_clamp = residual.map(|residual| residual.clamp);
    let planned = cx.planned(id, reads.into_iter().flatten(), move |sizes| {
        let Choice { kernel, name, layout, macs } =
            conv(sizes, id).or_else(|| conv_transpose(sizes, id)).or_else(|| matmul(sizes, id))?;
        let packed = if is_packed { Some(kernel.packed(sizes, weights, layout)?) } else { None };
        let layer = Layer {
            isa: sizes.isa,
            packed,
            has_bias: bias.is_some(),
            clamp,
            residual_clamp,
            activation: activation.clone(),
        };
        let bound = match kernel {
            Kernel::Conv(conv) => {
                let ConvShape { window, outputs, .. } = conv.shape();
                Bound::windowed(name, window, move |&window, first_pixel, io| {
                    let kernel = Kernel::Conv(float::Conv::new(ConvShape { window, ..conv.shape() }));
                    layer.run(&kernel, first_pixel * outputs, io);
                })
            }
            kernel => Bound::from_fn(name, move |io| layer.run(&kernel, 0, io)),
        };
        Some(bound.macs(macs))
    })?;
    Some(if is_packed { planned.taking_bands() } else { planned })
}

/// What the left operand of a matmul is the transpose of.
fn untransposed(cx: &Context<'_>, id: NodeId) -> Option<Value> {
    let left = cx.graph[id].operand(0).filter(|_| cx.graph[id].is::<MatMul>())?;
    let rank = cx.graph.ty(left).rank();
    let mut swap: Vec<_> = (0..rank).collect();
    swap.swap(rank.saturating_sub(2), rank - 1);
    cx.graph[left.node()].operand(0).filter(|_| cx.graph.producer(left) == Some(&Transpose::new(swap)))
}

/// The sizes of a convolution over images of the shape `data`.
fn conv_shape(op: &Conv, data: &[usize], weights: &[usize]) -> Option<ConvShape> {
    let geometry = op.geometry(data, weights).ok()?;
    Some(ConvShape {
        window: numbers::window(&geometry)?,
        inputs: geometry.channels,
        outputs: weights[0],
        groups: op.groups,
    })
}

fn conv(cx: &Sizes<'_>, id: NodeId) -> Option<Choice> {
    let node = &cx.graph[id];
    Some(Choice::conv(conv_shape(node.op_as()?, &cx.shape(node.operand(0)?), &cx.shape(node.operand(1)?))?))
}

impl Choice {
    fn conv(shape: ConvShape) -> Self {
        let ConvShape { window, inputs, outputs, groups } = shape;
        Self {
            kernel: Kernel::Conv(float::Conv::new(shape)),
            name: if shape.is_depthwise() { "f32 depthwise" } else { "f32 conv" },
            layout: Layout::FloatConv { groups, is_depthwise: shape.is_depthwise() },
            macs: window.output_pixels() * window.taps() * (inputs / groups) * outputs,
        }
    }
}

/// The rows, depth and columns of a matmul, and which matrices of its operands meet.
pub(super) fn matrices(cx: &Sizes<'_>, id: NodeId, op: &MatMul) -> Option<([usize; 3], [Matrices; 2])> {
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

fn conv_transpose(cx: &Sizes<'_>, id: NodeId) -> Option<Choice> {
    let (node, op) = (&cx.graph[id], cx.graph[id].op_as::<ConvTranspose>()?);
    let (x, weights, y) = (cx.shape(node.operand(0)?), cx.shape(node.operand(1)?), cx.shape(id.value()));
    let (output, kernel, last) = (numbers::plane(&x), numbers::plane(&weights), x.len() - 1);
    let [top, left] = [0, 1].map(|axis| op.place(axis, output[axis], kernel[axis]).ok().map(|[before, _]| before));
    let (stride, dilation) = (op.window.stride, op.window.dilation);
    let window =
        Window { batch: x[0], input: numbers::plane(&y), output, kernel, stride, dilation, pad: [top?, left?] };
    let shape = ConvShape { window: numbers::modest(window)?, inputs: y[last], outputs: x[last], groups: op.groups };
    // The packing takes nothing from the sizes but how many phases of the stride there are.
    let phases = [0, 1].map(|axis| window.input[axis].min(stride[axis]));
    Some(Choice {
        kernel: Kernel::ConvTranspose(float::ConvTranspose::new(shape), [window.taps(), weights[last]]),
        name: "f32 transposed conv",
        layout: Layout::FloatConvTranspose {
            groups: op.groups,
            window: Window { batch: 1, input: phases, output: [1, 1], ..window },
        },
        macs: window.output_pixels() * cx.len(node.operand(1)?),
    })
}

pub(crate) fn plan_weight_gradient(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let node = &cx.graph[id];
    let op = node.op_as::<ConvWeightGradient>().filter(|_| node.ty().elem == ElemType::F32)?.clone();
    let x = node.operand(0)?;
    cx.planned(id, node.present_operands(), move |sizes| {
        let geometry = op.window.geometry(&sizes.shape(x), op.kernel).ok()?;
        let (window, outputs, isa) = (numbers::window(&geometry)?, sizes.shape(id.value())[0], sizes.isa);
        let kernel =
            float::WeightGradient::new(ConvShape { window, inputs: geometry.channels, outputs, groups: op.groups });
        let bound = Bound::from_fn("f32 weight gradient", move |io| {
            let (operands, out) = ([0, 1].map(|index| cast_slice(io.inputs[index])), cast_slice_mut(io.outputs[0]));
            kernel.run(isa, operands, out, io.workspace.slice(kernel.workspace_len()), io.pool);
        });
        Some(bound.macs(window.output_pixels() * sizes.len(id.value())))
    })
}

fn matmul(cx: &Sizes<'_>, id: NodeId) -> Option<Choice> {
    let op = cx.graph[id].op_as::<MatMul>()?;
    let (size @ [_, depth, _], [a, b]) = matrices(cx, id, op)?;
    let left = Matrices { transposed: untransposed(cx, id).is_some(), ..a };
    Some(Choice {
        kernel: Kernel::MatMul(float::MatMul::new(size, left, b)),
        name: "f32 matmul",
        layout: Layout::FloatMatMul { transpose_b: op.transpose_b },
        macs: cx.len(id.value()) * depth,
    })
}

impl Kernel {
    /// The constant `weights`, packed.
    fn packed(&self, cx: &Context<'_>, weights: Value, layout: Layout) -> Option<Arc<Scratch>> {
        cx.packed(&[weights], layout, |weights: &[Tensor]| {
            let mut packed = Scratch::default();
            self.pack(&weights[0].to_f32(), packed.slice(self.packed_len()), &mut Pool::new(1));
            packed
        })
    }

    fn packed_len(&self) -> usize {
        match self {
            Self::Conv(conv) => conv.packed_len(),
            Self::ConvTranspose(conv, _) => conv.packed_len(),
            Self::MatMul(matmul) => matmul.packed_len(),
        }
    }

    fn workspace_len(&self) -> usize {
        match self {
            Self::Conv(conv) => conv.workspace_len(),
            Self::ConvTranspose(conv, _) => conv.workspace_len(),
            Self::MatMul(_) => 0,
        }
    }

    fn pack(&self, weights: &[f32], packed: &mut [f32], pool: &mut Pool) {
        match self {
            Self::Conv(conv) => conv.pack(weights, packed),
            Self::ConvTranspose(conv, [taps, depth]) => conv.pack(weights, [1, taps * depth], *depth, packed),
            Self::MatMul(matmul) => matmul.pack(weights, packed, pool),
        }
    }
}

impl Layer {
    /// The results start at element `first` of the residual.
    fn run(&self, kernel: &Kernel, first: usize, Io { inputs, outputs, workspace, pool }: Io<'_, '_>) {
        let mut inputs = inputs.iter().map(|bytes| cast_slice::<u8, f32>(bytes));
        let mut next = || inputs.next().expect("the step reads what it planned to");
        let (data, packed_len) = (next(), kernel.packed_len());
        let unpacked_len = if self.packed.is_some() { 0 } else { packed_len };
        let workspace = workspace.slice::<f32>(unpacked_len + kernel.workspace_len());
        let (room, workspace) = workspace.split_at_mut(unpacked_len);
        let packed = match &self.packed {
            Some(packed) => packed.view(packed_len),
            None => {
                kernel.pack(next(), room, pool);
                room
            }
        };
        let finish = Finish {
            bias: self.has_bias.then(&mut next),
            clamp: [self.clamp.min, self.clamp.max],
            residual: self.residual_clamp.map(|clamp| (&next()[first..], [clamp.min, clamp.max])),
        };
        let (store, out) = (finish.then(self.activation.as_deref()), cast_slice_mut(outputs[0]));
        match kernel {
            Kernel::Conv(conv) => conv.run(self.isa, [data, packed], store, out, workspace, pool),
            Kernel::ConvTranspose(conv, _) => conv.run(self.isa, [data, packed], store, out, workspace, pool),
            Kernel::MatMul(matmul) => matmul.run(self.isa, [data, packed], finish, out, pool),
        }
    }
}
