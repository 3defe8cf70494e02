//! Operators whose results' sizes depend on values, and what detectors use beside them.

use qcc_ir::ops::{Gather, NonMaxSuppression, NonZero, RoiAlign, Slice, Unique};
use qcc_ir::{DType, Tensor, Value};

use super::Handler::{Many, One};
use super::{Node, Result, Table};
use crate::onnx::import::node::{axis_of, count_of};

pub const TABLE: Table = &[
    ("NonZero", One(|n| n.op(NonZero, &[n.input(0)?]))),
    ("Compress", One(compress)),
    ("Unique", Many(unique)),
    ("NonMaxSuppression", One(suppress)),
    ("RoiAlign", One(roi_align)),
];

/// The first input and the attribute `axis`. Without an axis, the input is one list.
fn input_and_axis(n: &Node) -> Result<(Value, usize)> {
    let x = n.input(0)?;
    match n.optional_int("axis") {
        Some(axis) => Ok((x, axis_of(axis, n.rank(x))?)),
        None => Ok((n.reshape(x, &[n.list(&[-1])])?, 0)),
    }
}

fn compress(n: &Node) -> Result {
    let (x, axis) = input_and_axis(n)?;
    // ONNX Runtime passes over conditions beyond the end of the axis.
    let cut = Slice::new(vec![0], vec![], vec![]);
    let conditions = n.slice_between(n.input(1)?, cut, n.list(&[0]), n.size(x, axis)?)?;
    n.op(Gather::new(axis), &[x, n.squeeze(n.op(NonZero, &[conditions])?, &[0])?])
}

fn unique(n: &Node) -> Result<Vec<Value>> {
    let (x, axis) = input_and_axis(n)?;
    n.node(Unique::new(axis, n.flag("sorted", true)), &[Some(x)], &[])
}

fn suppress(n: &Node) -> Result {
    let most = n.optional(2).unwrap_or_else(|| n.constant(Tensor::scalar(0i64)));
    let operands = [Some(n.input(0)?), Some(n.input(1)?), Some(most), n.optional(3), n.optional(4)];
    Ok(n.node(NonMaxSuppression::new(n.flag("center_point_box", false)), &operands, &[])?[0])
}

fn roi_align(n: &Node) -> Result {
    let mut op = RoiAlign::default();
    op.size =
        [count_of(n.int("output_height", 1), "output_height")?, count_of(n.int("output_width", 1), "output_width")?];
    op.scale = n.float("spatial_scale", 1.0);
    op.samples = count_of(n.int("sampling_ratio", 0).max(0), "sampling_ratio")?;
    op.largest = n.choice("mode", &[("avg", false), ("max", true)])?;
    let mut modes = [("half_pixel", true), ("output_half_pixel", false)];
    if n.opset < 16 {
        modes.reverse();
    }
    op.half_pixel = n.choice("coordinate_transformation_mode", &modes)?;
    let operands = [n.channels_last(n.input(0)?)?, n.input(1)?, n.cast(n.input(2)?, DType::I64)?];
    n.channels_first(n.op(op, &operands)?)
}
