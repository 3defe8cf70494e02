//! Operators that work along the last axis: norms, softmax, and quantizing each row.

use bytemuck::{cast_slice, cast_slice_mut};
use qcc_ir::arithmetic::Normalizer;
use qcc_ir::ops::{Binary, LayerNorm, QuantizeRows, Softmax, Unary, UnaryKind};
use qcc_ir::{Clamp, ElemType, NodeId, Tensor, Value};
use qcc_kernels::Scaling;
use qcc_kernels::transformer::{self, IntegerNorm, IntegerSoftmax, Norm, Producer, QuantizedRows};

use crate::context::Context;
use crate::step::{Bound, Planned};
use crate::steps::numbers;

/// A float norm whose gamma and beta are constants.
struct FixedNorm {
    op: LayerNorm,
    parameters: [Vec<f32>; 2],
}

impl FixedNorm {
    fn of(cx: &Context<'_>, id: NodeId) -> Option<Self> {
        let (op, len) = (cx.graph[id].op_as::<LayerNorm>()?.clone(), cx.row_len(id.value())?);
        let [gamma, beta] = parameters(cx, id).filter(|_| cx.graph.ty(input(cx, id)).elem == ElemType::F32)?;
        let row = |tensor: Option<Tensor>, absent| tensor.map_or(vec![absent; len], |tensor| tensor.to_f32().into());
        Some(Self { op, parameters: [row(gamma, 1.0), row(beta, 0.0)] })
    }

    fn kernel(&self) -> Norm<'_> {
        Norm { scale: &self.parameters[0], shift: &self.parameters[1], epsilon: self.op.epsilon, rms: self.op.rms }
    }
}

fn input(cx: &Context<'_>, id: NodeId) -> Value {
    cx.graph[id].operand(0).unwrap_or(id.value())
}

/// A norm's gamma and beta, unless one is computed at run time.
fn parameters(cx: &Context<'_>, id: NodeId) -> Option<[Option<Tensor>; 2]> {
    let constant = |slot| cx.graph[id].operand(slot).map_or(Some(None), |value| cx.constant(value).map(Some));
    Some([constant(1)?, constant(2)?])
}

pub(super) fn norm(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let (op, x, isa) = (cx.graph[id].op_as::<LayerNorm>()?, input(cx, id), cx.isa);
    if let Some(norm) = FixedNorm::of(cx, id) {
        return Some(Planned::from_fn("f32 norm", [x], move |io| {
            norm.kernel().run(isa, cast_slice(io.inputs[0]), cast_slice_mut(io.outputs[0]), io.pool);
        }));
    }
    let (elem, result, [gamma, beta]) = (&cx.graph.ty(x).elem, &cx.graph[id].ty().elem, parameters(cx, id)?);
    let parameters = [gamma.as_ref(), beta.as_ref()];
    let Normalizer { scale, shift, epsilon, rms, store, .. } =
        Normalizer::new(op, elem.grid()?, cx.row_len(x)?, parameters, result, cx.graph.rounding()).ok()?;
    let output = numbers::encoder(result, Scaling::Times(store.multiplier(0).as_f32()?), Clamp::NONE)?;
    let kernel = IntegerNorm { input: numbers::decoder(elem, 1.0)?, scale, shift, epsilon, rms, output };
    Some(Planned::from_fn("integer norm", [x], move |io| kernel.run(isa, io.inputs[0], io.outputs[0], io.pool)))
}

pub(super) fn softmax(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let (op, x, isa) = (cx.graph[id].op_as::<Softmax>()?, input(cx, id), cx.isa);
    let (axis, elem, result) = (op.axis, &cx.graph.ty(x).elem, &cx.graph[id].ty().elem);
    let row_len = move |shape: Vec<usize>| shape[axis + 1..].iter().all(|&size| size == 1).then_some(shape[axis]);
    if *elem == ElemType::F32 {
        let log = op.log;
        return cx.planned(id, [x], move |sizes| {
            let kernel = transformer::Softmax { len: row_len(sizes.shape(x))?, log };
            Some(Bound::from_fn("f32 softmax", move |io| {
                kernel.run(isa, cast_slice(io.inputs[0]), cast_slice_mut(io.outputs[0]), io.pool);
            }))
        });
    }
    let (table, factor) =
        (Softmax::exp_table(elem.grid()?), numbers::factor(Softmax::store(result, cx.graph.rounding()))?);
    let (input, output) =
        (numbers::decoder(elem, 1.0)?, numbers::encoder(result, Scaling::Times(factor), Clamp::NONE)?);
    cx.planned(id, [x], move |sizes| {
        let kernel = IntegerSoftmax { len: row_len(sizes.shape(x))?, input, table: table.clone(), output };
        Some(Bound::from_fn("integer softmax", move |io| kernel.run(isa, io.inputs[0], io.outputs[0], io.pool)))
    })
}

/// Takes in the multiplication by a constant row, and the norm or activation before that, where nothing else reads them.
pub(super) fn quantize(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let (graph, isa) = (cx.graph, cx.isa);
    let x = graph[id].is::<QuantizeRows>().then(|| input(cx, id))?;
    let len = cx.row_len(x)?;
    let (mut x, factors) = factors(cx, x).map_or((x, None), |(x, factors)| (x, Some(factors)));
    let is_private = graph.only_use(x).is_some() && graph.ty(input(cx, x.node())).elem == ElemType::F32;
    let norm = FixedNorm::of(cx, x.node()).filter(|_| is_private);
    let activation = match graph.producer::<Unary>(x).filter(|_| is_private).map(|unary| unary.kind) {
        Some(UnaryKind::Gelu) => Some(Producer::Gelu),
        Some(UnaryKind::GeluTanh) => Some(Producer::GeluTanh),
        Some(UnaryKind::Silu) => Some(Producer::Silu),
        _ => None,
    };
    let mut name = "quantize rows".to_owned();
    if norm.is_some() || activation.is_some() {
        (name, x) = (format!("{} + {name}", graph[x.node()].op().name()), input(cx, x.node()));
    }
    Some(Planned::from_fn(name, [x], move |io| {
        let producer = norm.as_ref().map(|norm| Producer::Norm(norm.kernel())).or(activation);
        let kernel = transformer::QuantizeRows {
            len,
            producer: producer.unwrap_or(Producer::Identity),
            factors: factors.as_deref(),
        };
        let [codes, scales, zero_points] = io.outputs else { unreachable!("the operator has three results") };
        let out = QuantizedRows { codes, scales: cast_slice_mut(scales), zero_points: cast_slice_mut(zero_points) };
        kernel.run(isa, cast_slice(io.inputs[0]), out, io.pool);
    }))
}

/// The other operand and the constant row, if `value` is their product and is read once.
fn factors(cx: &Context<'_>, value: Value) -> Option<(Value, Vec<f32>)> {
    let (node, len) = (&cx.graph[value.node()], cx.row_len(value)?);
    cx.graph.only_use(value).filter(|_| node.op_as() == Some(&Binary::MUL))?;
    (0..2).find_map(|side| {
        let (x, row) = (node.operand(side)?, node.operand(1 - side)?);
        let fits = cx.fixed_len(row) == Some(len) && cx.row_len(row) == Some(len) && cx.row_len(x) == Some(len);
        Some((x, cx.constant(fits.then_some(row)?)?.to_f32().into()))
    })
}
