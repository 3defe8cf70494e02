//! Operators that combine or rank the values along axes.

use qcc_ir::ops::{ArgExtreme, BinaryKind, Cumulative, ReduceKind, Softmax, TopK, UnaryKind};
use qcc_ir::{OpError, Value};

use super::Handler::{Many, One};
use super::movement::listed_axes;
use super::{Node, Result, Table};
use crate::onnx::import::node::{axes_of, axis_of, count_of};

pub const TABLE: Table = &[
    (
        "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum \
         ReduceSumSquare",
        One(reduce),
    ),
    ("ArgMax ArgMin", One(arg_extreme)),
    ("CumSum CumProd", One(cumulative)),
    ("TopK", Many(top_k)),
    ("Hardmax LogSoftmax Softmax", One(|n| softmax(n, n.input(0)?, n.opset))),
];

fn reduce(n: &Node) -> Result {
    let (x, keep) = (n.input(0)?, n.flag("keepdims", true));
    let rank = n.rank(x);
    if !n.knows_from(1) {
        return n.defer(if keep { rank } else { rank.saturating_sub(listed_axes(n, 1)?) });
    }
    let mut axes = axes_of(&n.ints_or_input("axes", 1).unwrap_or_default(), rank)?;
    if !n.flag("noop_with_empty_axes", false) && axes.is_empty() {
        axes.extend(0..rank);
    }
    axes.sort_unstable();
    axes.dedup();
    let combined = |kind, x| n.reduce(kind, x, axes.iter().copied(), keep);
    let sum = |x| combined(ReduceKind::Sum, x);
    match n.op_type() {
        "ReduceMax" => combined(ReduceKind::Max, x),
        "ReduceMean" => combined(ReduceKind::Mean, x),
        "ReduceMin" => combined(ReduceKind::Min, x),
        "ReduceProd" => combined(ReduceKind::Prod, x),
        "ReduceL1" => sum(n.unary(UnaryKind::Abs, x)?),
        "ReduceL2" => n.unary(UnaryKind::Sqrt, sum(n.mul(x, x)?)?),
        "ReduceSumSquare" => sum(n.mul(x, x)?),
        "ReduceLogSum" => n.unary(UnaryKind::Log, sum(x)?),
        "ReduceLogSumExp" => {
            // The largest value is taken out first, so that no exponential overflows.
            let largest = n.reduce(ReduceKind::Max, x, axes.iter().copied(), true)?;
            let shift = n.select(n.unary(UnaryKind::IsInf, largest)?, n.scalar(x, 0)?, largest)?;
            let total = sum(n.unary(UnaryKind::Exp, n.sub(x, shift)?)?)?;
            n.add(n.unary(UnaryKind::Log, total)?, n.squeeze(shift, if keep { &[] } else { &axes })?)
        }
        _ => sum(x),
    }
}

fn arg_extreme(n: &Node) -> Result {
    let x = n.moved(0)?;
    let mut search = ArgExtreme::new(n.op_type() == "ArgMin", n.axis(x, 0)?);
    (search.keep_dims, search.last) = (n.flag("keepdims", true), n.flag("select_last_index", false));
    n.op(search, &[x])
}

fn cumulative(n: &Node) -> Result {
    let x = n.input(0)?;
    if !n.knows_from(1) {
        return n.defer(n.rank(x));
    }
    let axis = n.number(1).ok_or(OpError::MissingOperand { index: 1 })?;
    let mut running = Cumulative::new(n.op_type() == "CumProd", axis_of(axis as i64, n.rank(x))?);
    (running.exclusive, running.reverse) = (n.flag("exclusive", false), n.flag("reverse", false));
    n.op(running, &[x])
}

fn top_k(n: &Node) -> Result<Vec<Value>> {
    let x = n.input(0)?;
    let computed = n.optional(1).filter(|_| !n.knows_from(1));
    let stated = n.number(1).map_or_else(|| n.int("k", -1), |count| count as i64);
    let count = if computed.is_some() { 0 } else { count_of(stated, "k")? };
    n.node(TopK::new(n.axis(x, -1)?, count, !n.flag("largest", true)), &[Some(x), computed], &[])
}

/// Before operator set 13, the axis stands for itself and all those after it.
pub fn softmax(n: &Node, x: Value, opset: i64) -> Result {
    let (axis, rank) = (n.axis(x, if opset < 13 { 1.min(n.rank(x) as i64 - 1) } else { -1 })?, n.rank(x));
    let spans_axes = opset < 13 && n.ty(x).shape[axis + 1..].iter().any(|dim| !dim.is(1));
    let rows = if spans_axes { n.merge(x, axis..rank)? } else { x };
    let y = if n.op_type() == "Hardmax" {
        let best = n.unsqueeze(n.op(ArgExtreme::new(false, axis), &[rows])?, &[axis])?;
        let places = n.positions(n.size(rows, axis)?, axis, n.rank(rows))?;
        n.cast(n.binary(BinaryKind::Equal, best, places)?, n.dtype(x))?
    } else {
        let mut softmax = Softmax::new(axis);
        softmax.log = n.op_type() == "LogSoftmax";
        n.op(softmax, &[rows])?
    };
    if spans_axes { n.reshape_like(y, x) } else { Ok(y) }
}
