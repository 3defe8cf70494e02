//! Functions of one value. On a grid, each is a table.

use qcc_ir::ops::{Unary, UnaryKind};
use qcc_ir::{DType, ElemType, Graph, Grid, NodeId, OpError, Storage, Tensor};

use super::Pointwise;
use crate::generate::code::{float, minus};
use crate::generate::index::Index;
use crate::generate::memory::Buffer;
use crate::generate::writer::Writer;

fn on_float(op: &Unary, x: &str) -> Option<String> {
    use UnaryKind::*;
    let (alpha, beta, name) = (float(op.alpha), float(op.beta), op.kind.name());
    Some(match op.kind {
        Acos | Acosh | Asin | Asinh | Atan | Atanh | Ceil | Cos | Cosh | Erf | Exp | Floor | Log | Sin | Sinh | Tan
        | Tanh => format!("{name}f({x})"),
        Gelu | GeluTanh | HardSwish | Sigmoid | Sign | Softplus => format!("{name}({x})"),
        Abs => format!("fabsf({x})"),
        Elu => format!("{beta} * ({x} > 0 ? {x} : {alpha} * expm1f({x}))"),
        HardSigmoid => format!("clamp({alpha} * {x} + {beta}, 0.0f, 1.0f)"),
        IsInf => format!("fabsf({x}) == infinity()"),
        IsNan => format!("{x} != {x}"),
        LeakyRelu => format!("{x} > 0 ? {x} : __fmul_rn({x}, {alpha})"),
        Mish => format!("{x} * tanhf(softplus({x}))"),
        Neg => format!("-{x}"),
        Not => format!("{x} == 0"),
        Reciprocal => format!("__fdiv_rn(1.0f, {x})"),
        Round => format!("rintf({x})"),
        Rsqrt => format!("1.0f / sqrtf({x})"),
        Silu => format!("{x} * sigmoid({x})"),
        Softsign => format!("{x} / (1.0f + fabsf({x}))"),
        Sqrt => format!("__fsqrt_rn({x})"),
        Square => format!("__fmul_rn({x}, {x})"),
        _ => return None,
    })
}

fn on_plain(op: &Unary, elem: &ElemType, x: &str) -> Option<String> {
    Some(match op.kind {
        _ if elem.is_float() => on_float(op, x)?,
        UnaryKind::Not => format!("{x} == 0"),
        _ if elem.dtype() == DType::Bool => return None,
        UnaryKind::Abs => format!("i64({x}) < 0 ? -u64({x}) : u64({x})"),
        UnaryKind::Neg => format!("-u64({x})"),
        UnaryKind::Sign => format!("sign(i64({x}))"),
        _ => return None,
    })
}

/// The result for each stored input, from `lowest` on.
fn table(op: &Unary, input: &Grid, lowest: i32, result: &ElemType) -> Result<Tensor, OpError> {
    let values: Vec<_> = (lowest..=Storage::of(input.storage().dtype()).unwrap_or(input.storage()).max())
        .map(|stored| op.apply(input.dequantize(stored).into()))
        .collect();
    Tensor::from_f64(result.clone(), &[values.len()], &values)
}

impl Pointwise for Unary {
    fn element(&self, writer: &mut Writer<'_>, node: NodeId, at: &Index) -> Result<String, OpError> {
        let (operand, result) = (writer.operand(node, 0), writer.elem(node.value()));
        let x = writer.element(operand, at)?;
        let Some(grid) = writer.elem(operand).grid() else {
            return on_plain(self, writer.elem(operand), &x)
                .ok_or_else(|| OpError::Unsupported(self.kind.name().into()));
        };
        let lowest = Storage::of(grid.storage().dtype()).unwrap_or(grid.storage()).min();
        let region = writer.resources.constant(table(self, grid, lowest, result)?.bytes());
        let table = writer.input(Buffer::Constant(region), result.dtype(), "table");
        Ok(format!("{table}[{}]", minus(&x, lowest)))
    }

    fn check(&self, graph: &Graph, node: NodeId) -> Result<(), String> {
        let elem = graph[node].operand(0).map_or(&ElemType::F32, |x| &graph.ty(x).elem);
        let is_written = match elem.grid() {
            Some(grid) => grid.is_per_tensor() && grid.storage().bits() <= 16,
            None => on_plain(self, elem, "x").is_some(),
        };
        is_written
            .then_some(())
            .ok_or_else(|| format!("there is no CUDA kernel for `{}` on {}", self.kind.name(), elem.summary()))
    }
}
