//! Operators that move or pick values.

use qcc_ir::ops::{
    Cast, Concat, Dequantize, Expand, Extent, Gather, GatherElements, GatherNd, Pad, PadMode, Reshape, Scatter,
    ShapeOf, Slice, Transpose,
};
use qcc_ir::{DType, Granularity, Tensor, Value};

use super::draft::{int, text};
use super::site::{Site, lacks};
use super::writer::{Result, Runtime, natural, place};
use crate::constants::is_packed;
use crate::onnx::Deferred;

/// Writes nothing: the same tensor now holds the axes in another order.
pub fn transpose(s: &Site, op: &Transpose) -> Result<()> {
    let order = s.cheapest_order(op.perm.len());
    let tensor = s.stored(s.operand(0)?, &order)?;
    s.define(s.id.value(), tensor, order.into_iter().map(|axis| place(&op.perm, axis)).collect());
    Ok(())
}

pub fn reshape(s: &Site, op: &Reshape) -> Result<()> {
    if s.node.operand(1).is_some() {
        return s.result(&s.op_with(
            "Reshape",
            &[&s.input(0)?, &s.indices(1)?],
            vec![int("allowzero", !op.copy_zeros)],
        ));
    }
    let from = s.ty(0)?;
    // Where axes of size 1 stand makes no difference, so passes turn the transpose of one channel into a reshape.
    let is_as_good = |order: &Vec<usize>| order.iter().filter(|&&axis| !from.shape[axis].is(1)).is_sorted();
    let to_last = Transpose::channels_last(from.rank());
    let is_this_reshape = |op: &Transpose| {
        let to = &s.node.ty().shape;
        is_as_good(&op.perm)
            && to.len() == from.rank()
            && op.perm.iter().zip(to).all(|(&axis, dim)| from.shape[axis].must_equal(dim))
    };
    if let Some(op) = [to_last.inverse(), to_last].into_iter().find(is_this_reshape) {
        return transpose(s, &op);
    }
    let order = Some(s.cheapest_order(from.rank())).filter(is_as_good).unwrap_or_else(|| natural(from.rank()));
    let x = s.input_in(0, &order)?;
    let is_empty = op.shape.contains(&Extent::Fixed(0));
    let number = |(slot, extent): (usize, &Extent)| match *extent {
        Extent::Fixed(size) => Ok(size as i64),
        Extent::Axis(axis) if place(&order, axis) == slot && !is_empty => Ok(0),
        Extent::Axis(axis) => Err(place(&order, axis)),
        _ => Ok(-1),
    };
    let numbers: Vec<_> = op.shape.iter().enumerate().map(number).collect();
    let shape = if numbers.iter().all(|number| number.is_ok()) {
        s.list(numbers.into_iter().flatten())
    } else {
        let stored = s.stored(s.operand(0)?, &order)?;
        let size = |axis: usize| s.op_with("Shape", &[&stored], vec![int("start", axis), int("end", axis + 1)]);
        let parts: Vec<_> =
            numbers.into_iter().map(|number| number.map_or_else(size, |number| s.list([number]))).collect();
        s.op_with("Concat", &parts.iter().map(String::as_str).collect::<Vec<_>>(), vec![int("axis", 0)])
    };
    s.result(&s.op_with("Reshape", &[&x, &shape], is_empty.then(|| int("allowzero", 1)).into_iter().collect()))
}

pub fn shape(s: &Site, _: &ShapeOf) -> Result<()> {
    let order = s.cheapest_order(s.ty(0)?.rank());
    let sizes = s.op("Shape", &[&s.stored(s.operand(0)?, &order)?]);
    let places = (0..order.len()).map(|axis| place(&order, axis));
    s.result(&if order.is_sorted() { sizes } else { s.op("Gather", &[&sizes, &s.list(places)]) })
}

pub fn concat(s: &Site, op: &Concat) -> Result<()> {
    let order = s.cheapest_order(s.node.ty().rank());
    let parts: Vec<_> = (0..s.node.operands().len()).map(|index| s.input_in(index, &order)).collect::<Result<_>>()?;
    let parts: Vec<_> = parts.iter().map(String::as_str).collect();
    s.result_in(&s.op_with("Concat", &parts, vec![int("axis", place(&order, op.axis))]), order)
}

pub fn slice(s: &Site, op: &Slice) -> Result<()> {
    let order = s.cheapest_order(s.node.ty().rank());
    let bounds =
        |index, own: &[i64]| if s.node.operand(index).is_some() { s.indices(index) } else { Ok(s.list(own.to_vec())) };
    let axes = s.list(op.axes.iter().map(|&axis| place(&order, axis)));
    let steps = s.list((0..op.axes.len()).map(|position| op.step(position)));
    let y = s.op("Slice", &[&s.input_in(0, &order)?, &bounds(1, &op.starts)?, &bounds(2, &op.ends)?, &axes, &steps]);
    s.result_in(&y, order)
}

pub fn pad(s: &Site, op: &Pad) -> Result<()> {
    let order = s.cheapest_order(op.pads.len());
    let mut y = s.input_in(0, &order)?;
    // ONNX Runtime reflects only once.
    let outgrows =
        |(pads, dim): (&[i64; 2], &qcc_ir::Dim)| dim.fixed().is_some_and(|size| pads[0].max(pads[1]) >= size as i64);
    let reflects_again = op.mode == PadMode::Reflect && op.pads.iter().zip(&s.ty(0)?.shape).any(outgrows);
    if op.mode != PadMode::Symmetric && !reflects_again {
        s.require_opset(if op.mode == PadMode::Wrap { 19 } else { 0 });
        let pads = s.list([0, 1].into_iter().flat_map(|side| order.iter().map(move |&axis| op.pads[axis][side])));
        let y = s.op_with("Pad", &[&y, &pads, &s.number(op.value)?], vec![text("mode", op.mode.name())]);
        return s.result_in(&y, order);
    }
    for (axis, &[before, after]) in op.pads.iter().enumerate().filter(|(_, pads)| **pads != [0, 0]) {
        let Some(size) = s.ty(0)?.shape[axis].fixed() else { return lacks("this mirrored padding of a free size") };
        let sources = s.list((-before..size as i64 + after).filter_map(|index| op.mode.source(index, size)));
        y = s.op_with("Gather", &[&y, &sources], vec![int("axis", place(&order, axis))]);
    }
    s.result_in(&y, order)
}

pub fn expand(s: &Site, _: &Expand) -> Result<()> {
    s.result(&s.op("Expand", &[&s.input(0)?, &s.indices(1)?]))
}

fn stored_table(s: &Site, table: Value) -> Result {
    match s.graph.constant(table).filter(|tensor| is_packed(tensor.elem())) {
        Some(tensor) => Ok(gatherable(s, s.graph.value_name(table), tensor.clone())),
        None => s.stored(table, &natural(s.graph.ty(table).rank())),
    }
}

/// A table as `Gather` takes it. That has no 4-bit form, but ONNX Runtime casts a constant only once, as it loads.
pub fn gatherable(s: &Site, name: &str, table: Tensor) -> String {
    if !is_packed(table.elem()) {
        return s.constant(name, table);
    }
    s.require_opset(21);
    let dtype = table.dtype();
    let nibbles = s.draft.borrow_mut().constant(name, table, true);
    s.cast(&nibbles, dtype)
}

/// Rows of a compressed table, widened after they are picked: a runtime would widen the whole table on every run.
fn table_rows(s: &Site, indices: &str) -> Result<Option<String>> {
    let widening = &s.graph[s.operand(0)?.node()];
    let table = widening.operand(0).filter(|_| widening.is::<Dequantize>() || widening.is::<Cast>());
    let Some((table, tensor)) = table.and_then(|table| Some((table, s.graph.constant(table)?))) else {
        return Ok(None);
    };
    let picked = || Result::<String>::Ok(s.op("Gather", &[&stored_table(s, table)?, indices]));
    let dtype = widening.ty().elem.dtype();
    Ok(match tensor.elem().grid().map(|grid| (grid, grid.granularity())) {
        None => Some(s.cast(&picked()?, dtype)),
        Some(_) if dtype != DType::F32 => None,
        Some((_, Granularity::Tensor)) => Some(s.dequantize(&picked()?, &tensor.ty())?),
        Some((grid, Granularity::Axis(0))) => {
            let shape = [vec![grid.scales().len()], vec![1; tensor.rank() - 1]].concat();
            let of_rows =
                |name, values| s.op("Gather", &[&s.constant(name, Tensor::from_vec(&shape, values)), indices]);
            let mut steps = s.cast(&picked()?, dtype);
            if grid.zero_points().iter().any(|&point| point != 0) {
                steps = s.op(
                    "Sub",
                    &[&steps, &of_rows("zero_point", grid.zero_points().iter().map(|&z| z as f32).collect())],
                );
            }
            Some(s.op("Mul", &[&steps, &of_rows("scale", grid.scales().to_vec())]))
        }
        _ => None,
    })
}

pub fn gather(s: &Site, op: &Gather) -> Result<()> {
    let (table, indices) = (s.operand(0)?, s.indices(1)?);
    if op.axis == 0 && s.runtime != Runtime::TensorRt && super::compressed::tied_rows(s, &indices)? {
        return Ok(());
    }
    if s.ty(0)?.elem.is_quantized() {
        let rows = s.op_with("Gather", &[&stored_table(s, table)?, &indices], vec![int("axis", op.axis)]);
        s.define(s.id.value(), rows, natural(s.node.ty().rank()));
        return Ok(());
    }
    // TensorRT takes stored integers nowhere but in a `DequantizeLinear`.
    match if op.axis == 0 && s.runtime != Runtime::TensorRt { table_rows(s, &indices)? } else { None } {
        Some(rows) => s.result(&rows),
        None => s.result(&s.op_with("Gather", &[&s.input(0)?, &indices], vec![int("axis", op.axis)])),
    }
}

pub fn gather_elements(s: &Site, op: &GatherElements) -> Result<()> {
    s.result(&s.op_with("GatherElements", &[&s.input(0)?, &s.indices(1)?], vec![int("axis", op.axis)]))
}

pub fn gather_nd(s: &Site, op: &GatherNd) -> Result<()> {
    s.result(&s.op_with("GatherND", &[&s.input(0)?, &s.indices(1)?], vec![int("batch_dims", op.batch_axes)]))
}

pub fn scatter(s: &Site, op: &Scatter) -> Result<()> {
    s.require_opset(if op.combine.is_some() { 18 } else { 0 });
    let reduction = op.combine.map(|kind| text("reduction", kind.name()));
    let attributes = op.axis.map(|axis| int("axis", axis)).into_iter().chain(reduction).collect();
    let op_type = if op.axis.is_some() { "ScatterElements" } else { "ScatterND" };
    s.result(&s.op_with(op_type, &[&s.input(0)?, &s.indices(1)?, &s.input(2)?], attributes))
}

/// The node as it came, since the operators that can wait for their settings have not changed since set 13.
pub fn deferred(s: &Site, op: &Deferred) -> Result<()> {
    if op.op_type == "Upsample"
        || (op.op_type == "Resize" && op.opset < 11)
        || matches!(&*op.op_type, "CumProd" | "DFT")
    {
        return lacks(format!("{} of operator set {} with settings that are not constant", op.op_type, op.opset));
    }
    s.require_opset(op.opset.min(21));
    let inputs: Vec<_> = (0..s.node.operands().len()).map(|index| s.input(index)).collect::<Result<_>>()?;
    let inputs: Vec<_> = inputs.iter().map(String::as_str).collect();
    let results = s.draft.borrow_mut().node(&op.op_type, &inputs, op.attributes.clone(), s.node.types().len());
    s.results(&results)
}
