//! Functions of broadcast values.

use qcc_ir::arithmetic::{Adder, Bounds, Store};
use qcc_ir::ops::BinaryKind::*;
use qcc_ir::ops::{BatchNorm, Binary, BinaryKind, Where};
use qcc_ir::{DType, Grid, NodeId, OpError};

use super::Pointwise;
use crate::generate::code::{self, float, minus};
use crate::generate::index::{Index, Layout};
use crate::generate::requantize::{Sum, clamped};
use crate::generate::writer::Writer;

fn on_any_type(kind: BinaryKind, a: &str, b: &str) -> Option<String> {
    let symbol = match kind {
        Min => return Some(format!("smaller({a}, {b})")),
        Max => return Some(format!("larger({a}, {b})")),
        Equal => "==",
        NotEqual => "!=",
        Less => "<",
        LessEqual => "<=",
        Greater => ">",
        GreaterEqual => ">=",
        And => "&",
        Or => "|",
        Xor => "^",
        _ => return None,
    };
    Some(format!("{a} {symbol} {b}"))
}

fn on_floats(kind: BinaryKind, a: &str, b: &str) -> Option<String> {
    Some(match kind {
        Add | Sub | Mul | Div => format!("__f{}_rn({a}, {b})", kind.name()),
        FloorDiv => format!("f32(floor(f64({a}) / {b}))"),
        Mod => format!("modulo(fmodf({a}, {b}), {b})"),
        Rem => format!("fmodf({a}, {b})"),
        Pow => format!("powf({a}, {b})"),
        Prelu => format!("({a} >= 0 ? {a} : __fmul_rn({a}, {b}))"),
        _ => on_any_type(kind, a, b)?,
    })
}

/// Unsigned arithmetic wraps, as the IR's does.
fn on_integers(kind: BinaryKind, a: &str, b: &str) -> Option<String> {
    Some(match kind {
        Add => format!("u64({a}) + u64({b})"),
        Sub => format!("u64({a}) - u64({b})"),
        Mul => format!("u64({a}) * u64({b})"),
        Div => format!("quotient({a}, {b})"),
        FloorDiv => format!("floor_quotient({a}, {b})"),
        Mod => format!("modulo<i64>(rest({a}, {b}), {b})"),
        Rem => format!("rest({a}, {b})"),
        Pow => format!("power({a}, {b})"),
        Prelu => format!("u64({a}) * u64(i64({a}) >= 0 ? 1 : {b})"),
        _ => on_any_type(kind, a, b)?,
    })
}

fn sum_on_grids(op: &Binary, writer: &mut Writer<'_>, grids: [&Grid; 3], a: &str, b: &str) -> Result<String, OpError> {
    let b = &if op.kind == Sub { format!("-{b}") } else { b.into() };
    let bounds = code::bounds(Bounds::new(grids[2], op.clamp));
    match Adder::new(grids[0], grids[1], grids[2], writer.graph.rounding())? {
        Adder::Float { factors } => {
            let [a, b] = [(a, factors[0]), (b, factors[1])].map(|(x, factor)| {
                writer.define("f32", "steps", &format!("__fmul_rn({}, {})", Sum::Small(x).as_float(), float(factor)))
            });
            Ok(format!("round_and_place(__fadd_rn({a}, {b}), {bounds})"))
        }
        Adder::Integer { headroom, operands, result } => {
            let (only, room) = (Index::free("0"), 1i64 << headroom);
            let a = writer.scaled(&operands[..1], &only, &format!("i64({a}) * {room}"))?;
            let b = writer.scaled(&operands[1..], &only, &format!("i64({b}) * {room}"))?;
            let sum = writer.define("i64", "sum", &format!("{a} + {b}"));
            Ok(format!("place({}, {bounds})", writer.scaled(&[result], &only, &sum)?))
        }
        other => Err(OpError::Unsupported(format!("adding by {other:?}"))),
    }
}

fn on_grids(op: &Binary, writer: &mut Writer<'_>, node: NodeId, a: &str, b: &str) -> Result<String, OpError> {
    let (elem, rounding, only) = (writer.elem(node.value()), writer.graph.rounding(), Index::free("0"));
    let a_grid = writer.elem(writer.operand(node, 0)).per_tensor_grid()?;
    let b_grid = writer.elem(writer.operand(node, 1)).per_tensor_grid()?;
    let (a, b) = (&minus(a, a_grid.zero_point()), &minus(b, b_grid.zero_point()));
    let rescaled = |writer: &mut Writer<'_>, grid: &Grid, x: &str| {
        writer.requantized(&Store::new(&[grid.scale().into()], 1, elem, op.clamp, rounding)?, &only, Sum::Small(x))
    };
    let product = |writer: &mut Writer<'_>| {
        let ty = if a_grid.storage().bits() + b_grid.storage().bits() < 32 { "i32" } else { "i64" };
        let store = Store::for_products(a_grid, b_grid, elem, op.clamp, rounding)?;
        writer.requantized(&store, &only, Sum::Large(&format!("{ty}({a}) * {b}")))
    };
    match op.kind {
        Add | Sub => sum_on_grids(op, writer, [a_grid, b_grid, elem.per_tensor_grid()?], a, b),
        Min | Max => {
            Ok(format!("{}({}, {})", op.kind.name(), rescaled(writer, a_grid, a)?, rescaled(writer, b_grid, b)?))
        }
        Mul => product(writer),
        Prelu => Ok(format!("{a} >= 0 ? {} : {}", rescaled(writer, a_grid, a)?, product(writer)?)),
        other => Err(OpError::Unsupported(format!("an integer `{}`", other.name()))),
    }
}

impl Pointwise for Binary {
    fn element(&self, writer: &mut Writer<'_>, node: NodeId, at: &Index) -> Result<String, OpError> {
        let (a, b) = (writer.broadcast_operand(node, 0, at)?, writer.broadcast_operand(node, 1, at)?);
        let elem = writer.elem(writer.operand(node, 0));
        if elem.is_quantized() {
            return on_grids(self, writer, node, &a, &b);
        }
        let result = if elem.is_float() {
            on_floats(self.kind, &a, &b).map(|x| if self.kind.is_comparison() { x } else { clamped(&x, self.clamp) })
        } else {
            if matches!(self.kind, Div | FloorDiv | Mod | Rem) {
                writer.fail_if(&format!("{b} == 0"), node, "an integer is divided by zero".into());
            }
            on_integers(self.kind, &a, &b).map(|x| if elem.dtype() == DType::Bool { format!("({x}) != 0") } else { x })
        };
        result.ok_or_else(|| OpError::Unsupported(format!("`{}` on {elem}", self.kind.name())))
    }
}

impl Pointwise for Where {
    fn element(&self, writer: &mut Writer<'_>, node: NodeId, at: &Index) -> Result<String, OpError> {
        let mut operand = |slot| writer.broadcast_operand(node, slot, at);
        Ok(format!("{} ? {} : {}", operand(0)?, operand(1)?, operand(2)?))
    }
}

impl Pointwise for BatchNorm {
    fn element(&self, writer: &mut Writer<'_>, node: NodeId, at: &Index) -> Result<String, OpError> {
        let shape = writer.shape(node.value());
        let x = writer.element(writer.operand(node, 0), at)?;
        let channel = writer.index_through(&Layout::coordinate(&shape, shape.len() - 1), at);
        let mut parameter = |slot| writer.element(writer.operand(node, slot), &channel);
        let (gamma, beta, mean, variance) = (parameter(1)?, parameter(2)?, parameter(3)?, parameter(4)?);
        Ok(format!("({x} - {mean}) * ({gamma} / sqrtf({variance} + {})) + {beta}", float(self.epsilon)))
    }
}
