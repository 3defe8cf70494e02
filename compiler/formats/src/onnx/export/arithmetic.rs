//! Elementwise functions, conversions and reductions.

use qcc_ir::ops::{
    ArgExtreme, Binary, BinaryKind, Cast, Clip, Cumulative, Range, Reduce, ReduceKind, Reinterpret, Softmax, TopK,
    Unary, UnaryKind, Where,
};
use qcc_ir::{Clamp, DType};

use super::draft::{float, int, ints, text};
use super::site::{Site, lacks};
use super::writer::{Result, Writer, channels_first, natural, place};
use crate::onnx::names::{BINARY, UNARY, name_of};

impl Writer<'_> {
    pub fn reduce(&self, op_type: &str, x: &str, axes: &[usize], keep_dims: bool) -> String {
        match op_type == "ReduceSum" || self.opset >= 18 {
            true => self.op_with(op_type, &[x, &self.list(axes.to_vec())], vec![int("keepdims", keep_dims)]),
            false => self.op_with(op_type, &[x], vec![ints("axes", axes), int("keepdims", keep_dims)]),
        }
    }
}

pub fn unary(s: &Site, op: &Unary) -> Result<()> {
    let order = s.cheapest_order(s.node.ty().rank());
    let x = &*s.input_in(0, &order)?;
    let alpha = float("alpha", op.alpha);
    let y = match op.kind {
        UnaryKind::Elu if op.beta == 1.0 => s.op_with("Elu", &[x], vec![alpha]),
        UnaryKind::Elu => s.op_with("Selu", &[x], vec![alpha, float("gamma", op.beta)]),
        UnaryKind::HardSigmoid => s.op_with("HardSigmoid", &[x], vec![alpha, float("beta", op.beta)]),
        UnaryKind::LeakyRelu => s.op_with("LeakyRelu", &[x], vec![alpha]),
        UnaryKind::Rsqrt => s.op("Reciprocal", &[&s.op("Sqrt", &[x])]),
        UnaryKind::Silu => s.op("Mul", &[x, &s.op("Sigmoid", &[x])]),
        UnaryKind::Square => s.op("Mul", &[x, x]),
        UnaryKind::Gelu if s.opset >= 20 => s.op("Gelu", &[x]),
        UnaryKind::Gelu => {
            let erf = s.op("Erf", &[&s.op("Div", &[x, &s.number(std::f64::consts::SQRT_2)?])]);
            s.op("Mul", &[&s.op("Mul", &[x, &s.op("Add", &[&erf, &s.number(1)?])]), &s.number(0.5)?])
        }
        UnaryKind::GeluTanh => {
            s.require_opset(20);
            s.op_with("Gelu", &[x], vec![text("approximate", "tanh")])
        }
        kind => {
            s.require_opset(if kind == UnaryKind::Mish { 18 } else { 0 });
            s.op(name_of(UNARY, kind).map_or_else(|| lacks(kind.name()), Ok)?, &[x])
        }
    };
    s.result_in(&y, order)
}

pub fn binary(s: &Site, op: &Binary) -> Result<()> {
    let (order, dtype) = (s.cheapest_order(s.node.ty().rank()), s.real_dtype()?);
    let (a, b) = (&*s.input_in(0, &order)?, &*s.input_in(1, &order)?);
    let floored = || s.op("Floor", &[&s.op("Div", &[a, b])]);
    let y = match op.kind {
        BinaryKind::Pow if !dtype.is_float() => {
            s.cast(&s.op("Pow", &[&s.cast(a, DType::I64), &s.cast(b, DType::I64)]), dtype)
        }
        BinaryKind::NotEqual => s.op("Not", &[&s.op("Equal", &[a, b])]),
        BinaryKind::Rem => s.op_with("Mod", &[a, b], vec![int("fmod", 1)]),
        BinaryKind::Mod if dtype.is_float() => s.op("Sub", &[a, &s.op("Mul", &[&floored(), b])]),
        BinaryKind::Mod => s.op("Mod", &[a, b]),
        BinaryKind::FloorDiv if dtype.is_float() => floored(),
        BinaryKind::FloorDiv => s.op("Div", &[&s.op("Sub", &[a, &s.op("Mod", &[a, b])]), b]),
        kind => {
            let name = name_of(BINARY, kind).map_or_else(|| lacks(kind.name()), Ok)?;
            let is_bitwise = dtype.is_integer() && matches!(kind, BinaryKind::And | BinaryKind::Or | BinaryKind::Xor);
            s.require_opset(if is_bitwise { 18 } else { 0 });
            s.op(&format!("{}{name}", if is_bitwise { "Bitwise" } else { "" }), &[a, b])
        }
    };
    s.result_in(&y, order)
}

pub fn select(s: &Site, _: &Where) -> Result<()> {
    let order = s.cheapest_order(s.node.ty().rank());
    s.result_in(&s.op("Where", &[&s.input_in(0, &order)?, &s.input_in(1, &order)?, &s.input_in(2, &order)?]), order)
}

pub fn clip(s: &Site, op: &Clip) -> Result<()> {
    let order = s.cheapest_order(s.node.ty().rank());
    s.define_real(s.id.value(), &s.input_in(0, &order)?, order, op.clamp)
}

/// Writes a `quantize` or a `requantize`.
pub fn to_grid(s: &Site) -> Result<()> {
    let order = s.cheapest_order(s.node.ty().rank());
    let x = s.input_in(0, &order)?;
    let x = if s.real_dtype()? == DType::F32 { x } else { s.cast(&x, DType::F32) };
    s.define_real(s.id.value(), &x, order, Clamp::NONE)
}

pub fn cast(s: &Site, _: &Cast) -> Result<()> {
    let order = s.cheapest_order(s.node.ty().rank());
    s.result_in(&s.cast(&s.input_in(0, &order)?, s.node.ty().elem.dtype()), order)
}

pub fn reinterpret(s: &Site, _: &Reinterpret) -> Result<()> {
    let order = s.cheapest_order(s.node.ty().rank());
    s.define(s.id.value(), s.stored(s.operand(0)?, &order)?, order);
    Ok(())
}

/// `order` without the axes that a reduction leaves out.
fn remaining(order: Vec<usize>, reduced: &[usize], keep_dims: bool) -> Vec<usize> {
    let renumbered = |axis: usize| (0..axis).filter(|earlier| !reduced.contains(earlier)).count();
    if keep_dims { order } else { order.into_iter().filter(|axis| !reduced.contains(axis)).map(renumbered).collect() }
}

pub fn reduce(s: &Site, op: &Reduce) -> Result<()> {
    let rank = s.ty(0)?.rank();
    let order = s.cheapest_order(rank);
    let (x, mut axes) = (s.input_in(0, &order)?, op.axes.iter().map(|&axis| place(&order, axis)).collect::<Vec<_>>());
    axes.sort_unstable();
    let op_type = match op.kind {
        ReduceKind::Sum => "ReduceSum",
        ReduceKind::Mean => "ReduceMean",
        ReduceKind::Max => "ReduceMax",
        ReduceKind::Min => "ReduceMin",
        _ => "ReduceProd",
    };
    s.require_opset(if s.real_dtype()? == DType::Bool { 20 } else { 0 });
    let is_global_pool =
        op.kind == ReduceKind::Mean && order == channels_first(rank) && axes == natural(rank)[2.min(rank)..];
    let y = match is_global_pool {
        _ if axes.is_empty() => x,
        // This one has an integer kernel.
        true if op.keep_dims => s.op("GlobalAveragePool", &[&x]),
        true => {
            let pooled = s.store(&s.op("GlobalAveragePool", &[&x]), s.node.ty())?;
            s.op("Squeeze", &[&s.dequantize(&pooled, s.node.ty())?, &s.list(axes)])
        }
        false => s.reduce(op_type, &x, &axes, op.keep_dims),
    };
    s.result_in(&y, remaining(order, &op.axes, op.keep_dims))
}

pub fn arg_extreme(s: &Site, op: &ArgExtreme) -> Result<()> {
    let (order, dtype) = (s.cheapest_order(s.ty(0)?.rank()), s.node.ty().elem.dtype());
    let attributes =
        vec![int("axis", place(&order, op.axis)), int("keepdims", op.keep_dims), int("select_last_index", op.last)];
    let y = s.op_with(if op.smallest { "ArgMin" } else { "ArgMax" }, &[&s.input_in(0, &order)?], attributes);
    s.result_in(&if dtype == DType::I64 { y } else { s.cast(&y, dtype) }, remaining(order, &[op.axis], op.keep_dims))
}

pub fn softmax(s: &Site, op: &Softmax) -> Result<()> {
    let order = s.cheapest_order(s.node.ty().rank());
    let (op_type, axis) = (if op.log { "LogSoftmax" } else { "Softmax" }, int("axis", place(&order, op.axis)));
    s.result_in(&s.op_with(op_type, &[&s.input_in(0, &order)?], vec![axis]), order)
}

pub fn cumulative(s: &Site, op: &Cumulative) -> Result<()> {
    if op.product {
        return lacks("cumprod");
    }
    let attributes = vec![int("exclusive", op.exclusive), int("reverse", op.reverse)];
    s.result(&s.op_with("CumSum", &[&s.input(0)?, &s.scalar(DType::I64, op.axis as f64)?], attributes))
}

pub fn top_k(s: &Site, op: &TopK) -> Result<()> {
    let x = s.input(0)?;
    let count = match s.node.operand(1) {
        Some(_) => s.op("Reshape", &[&s.indices(1)?, &s.list([1])]),
        None => s.list([op.count]),
    };
    let attributes = vec![int("axis", op.axis), int("largest", !op.smallest)];
    let results = s.draft.borrow_mut().node("TopK", &[&x, &count], attributes, 2);
    s.results(&results)
}

pub fn range(s: &Site, _: &Range) -> Result<()> {
    let scalar = |index| {
        let x = s.input(index)?;
        Result::<String>::Ok(if s.ty(index)?.rank() == 0 { x } else { s.op("Squeeze", &[&x]) })
    };
    s.result(&s.op("Range", &[&scalar(0)?, &scalar(1)?, &scalar(2)?]))
}
