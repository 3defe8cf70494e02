//! Operators that take values onto a grid, off it, or to another type.

use qcc_ir::arithmetic::Store;
use qcc_ir::ops::{Cast, Clip, Dequantize, FakeQuant, Quantize, Reinterpret, Requantize};
use qcc_ir::{Clamp, DType, ElemType, Grid, NodeId, OpError};

use super::Pointwise;
use crate::generate::code::{float, working_type};
use crate::generate::index::{Index, Layout};
use crate::generate::requantize::{Sum, clamped};
use crate::generate::writer::Writer;

fn grid_of(elem: &ElemType) -> Result<&Grid, OpError> {
    elem.grid().ok_or_else(|| OpError::mismatch("the element type", "quantized", elem))
}

/// The scale and the bounds of the element at `at`, as arguments.
fn grid_arguments(writer: &mut Writer<'_>, grid: &Grid, node: NodeId, at: &Index) -> Result<String, OpError> {
    let (scale, zero) = writer.grid_at(grid, &writer.shape(node.value()), at)?;
    Ok(format!("{scale}, {{{zero}, {}, {}}}", grid.storage().min(), grid.storage().max()))
}

impl Pointwise for Quantize {
    fn element(&self, writer: &mut Writer<'_>, node: NodeId, at: &Index) -> Result<String, OpError> {
        let x = writer.element(writer.operand(node, 0), at)?;
        Ok(format!("quantize({x}, {})", grid_arguments(writer, grid_of(writer.elem(node.value()))?, node, at)?))
    }
}

impl Pointwise for Dequantize {
    fn element(&self, writer: &mut Writer<'_>, node: NodeId, at: &Index) -> Result<String, OpError> {
        let x = writer.operand(node, 0);
        let (grid, stored) = (grid_of(writer.elem(x))?, writer.element(x, at)?);
        let (scale, zero) = writer.grid_at(grid, &writer.shape(x), at)?;
        let steps = if zero == "0" { stored } else { format!("{stored} - ({zero})") };
        let steps = if grid.storage().bits() <= 16 { Sum::Small(&steps) } else { Sum::Large(&steps) };
        Ok(format!("__fmul_rn({scale}, {})", steps.as_float()))
    }
}

fn requantized(writer: &mut Writer<'_>, node: NodeId, at: &Index, clamp: Clamp) -> Result<String, OpError> {
    let x = writer.operand(node, 0);
    let grid = writer.elem(x).per_tensor_grid()?;
    let store = Store::new(&[grid.scale().into()], 1, writer.elem(node.value()), clamp, writer.graph.rounding())?;
    let steps = writer.centered(x, at, at)?;
    writer.requantized(&store, at, if grid.storage().bits() <= 16 { Sum::Small(&steps) } else { Sum::Large(&steps) })
}

impl Pointwise for Requantize {
    fn element(&self, writer: &mut Writer<'_>, node: NodeId, at: &Index) -> Result<String, OpError> {
        requantized(writer, node, at, Clamp::NONE)
    }
}

impl Pointwise for Clip {
    fn element(&self, writer: &mut Writer<'_>, node: NodeId, at: &Index) -> Result<String, OpError> {
        let elem = writer.elem(writer.operand(node, 0));
        if elem.is_quantized() {
            return requantized(writer, node, at, self.clamp);
        }
        let x = writer.element(writer.operand(node, 0), at)?;
        if elem.is_float() {
            return Ok(clamped(&x, self.clamp));
        }
        Ok(from_float(&format!("clamp<f64>({x}, {}, {})", float(self.clamp.min), float(self.clamp.max)), elem))
    }
}

/// A float expression as a plain `elem`.
pub(super) fn from_float(x: &str, elem: &ElemType) -> String {
    match elem.dtype() {
        DType::Bool => format!("({x}) != 0"),
        dtype if dtype.is_float() => x.into(),
        _ => format!("to_integer<{}>({x})", working_type(elem)),
    }
}

impl Pointwise for Cast {
    fn element(&self, writer: &mut Writer<'_>, node: NodeId, at: &Index) -> Result<String, OpError> {
        let (operand, to) = (writer.operand(node, 0), writer.elem(node.value()));
        let x = writer.element(operand, at)?;
        let is_wrapped = !writer.elem(operand).is_float() && to.dtype() != DType::Bool;
        Ok(if is_wrapped { format!("{}({x})", working_type(to)) } else { from_float(&x, to) })
    }
}

impl Pointwise for Reinterpret {
    fn element(&self, writer: &mut Writer<'_>, node: NodeId, at: &Index) -> Result<String, OpError> {
        let x = writer.element(writer.operand(node, 0), at)?;
        let elem = writer.elem(node.value());
        if let Some(storage) =
            elem.grid().map(Grid::storage).filter(|&own| Some(own) != qcc_ir::Storage::of(own.dtype()))
        {
            let outside = format!("{x} < {} || {x} > {}", storage.min(), storage.max());
            writer.fail_if(&outside, node, format!("a stored value is outside the range of {storage}"));
        }
        Ok(x)
    }
}

/// A variable that holds the `Grid` of the element at `at`. Any range is in the operands from `range_slot` on.
pub(super) fn simulated_grid(
    op: &FakeQuant,
    writer: &mut Writer<'_>,
    node: NodeId,
    range_slot: usize,
    at: &Index,
) -> Result<String, OpError> {
    if let Some(grid) = &op.grid {
        let arguments = grid_arguments(writer, grid, node, at)?;
        return Ok(writer.define("Grid", "grid", &format!("{{{arguments}}}")));
    }
    let shape = writer.shape(node.value());
    let layout = op.axis.map_or_else(|| Layout::broadcast(&[], &shape), |axis| Layout::coordinate(&shape, axis));
    let at = writer.index_through(&layout, at);
    let min = writer.element(writer.operand(node, range_slot), &at)?;
    let max = writer.element(writer.operand(node, range_slot + 1), &at)?;
    let (function, flag) = match op.tensorflow {
        true => ("nudged_grid", op.storage.is_narrow()),
        false => ("covering_grid", op.symmetric || op.storage.bits() > 16),
    };
    let (low, high) = (op.storage.min(), op.storage.max());
    let grid = writer.define("Grid", "grid", &format!("{function}({min}, {max}, {low}, {high}, {flag})"));
    let is_bad = format!("!(is_finite({min}) && is_finite({max}) && {grid}.scale > 0)");
    writer.fail_if(&is_bad, node, "its range is empty or not finite".into());
    Ok(grid)
}

impl Pointwise for FakeQuant {
    fn element(&self, writer: &mut Writer<'_>, node: NodeId, at: &Index) -> Result<String, OpError> {
        let x = writer.element(writer.operand(node, 0), at)?;
        let grid = simulated_grid(self, writer, node, 1, at)?;
        Ok(format!("{}fake_quant({x}, {grid})", if self.tensorflow { "tensorflow_" } else { "" }))
    }
}
