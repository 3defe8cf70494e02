//! Sequences as exporters write them: for `split`, `unbind`, lists of tensors, and lists that a loop appends to.
//!
//! The graph never holds one. A placeholder value stands for it, and the builder knows the tensors behind that.

use qcc_ir::ops::Gather;
use qcc_ir::{OpError, Tensor, Value, ensure};

use super::Handler::One;
use super::{Node, Result, Table};
use crate::onnx::import::builder::Sequence;
use crate::onnx::import::node::{axis_of, count_of, unsupported};

pub const TABLE: Table = &[
    ("SequenceEmpty", One(empty)),
    ("SequenceConstruct", One(|n| sequence(n, n.all_inputs()?))),
    ("SplitToSequence", One(split)),
    ("SequenceInsert", One(insert)),
    ("SequenceErase", One(erase)),
    ("SequenceAt", One(at)),
    ("SequenceLength", One(length)),
    ("ConcatFromSequence", One(concat)),
];

/// Each change copies the list, and each item takes nodes of its own.
const MAX_LENGTH: usize = 4096;

/// Whether the operator's first input may be a sequence. No other input of any operator may.
pub fn reads_one(op_type: &str) -> bool {
    matches!(
        op_type,
        "Identity" | "SequenceInsert" | "SequenceErase" | "SequenceAt" | "SequenceLength" | "ConcatFromSequence"
    )
}

fn check_length(length: usize) -> Result<()> {
    if length > MAX_LENGTH { unsupported(format!("more than {MAX_LENGTH} tensors")) } else { Ok(()) }
}

fn sequence(n: &Node, items: Vec<Value>) -> Result {
    check_length(items.len())?;
    Ok(n.placeholder(Sequence::Listed(items)))
}

fn items(n: &Node) -> Result<Vec<Value>> {
    match n.sequence_of(n.stored(0)?) {
        Some(Sequence::Listed(items)) => Ok(items),
        Some(_) => unsupported("a sequence whose length is not known until the model runs"),
        None => Err(OpError::Invalid("its first input should be a sequence".into())),
    }
}

/// The tensor whose slices are the items of the first input, if a loop made that.
fn stack(n: &Node) -> Result<Option<Value>> {
    Ok(if let Some(Sequence::Stacked(stack)) = n.sequence_of(n.stored(0)?) { Some(stack) } else { None })
}

fn length(n: &Node) -> Result {
    match stack(n)? {
        Some(stack) => n.squeeze(n.size(stack, 0)?, &[0]),
        None => Ok(n.constant(Tensor::scalar(items(n)?.len() as i64))),
    }
}

/// The place that the input `index` gives among `length` items, if there is that input. `length` itself is the end.
fn position(n: &Node, index: usize, length: usize) -> Result<Option<usize>> {
    if n.optional(index).is_none() {
        return Ok(None);
    }
    match n.number(index) {
        Some(position) if position == length as f64 => Ok(Some(length)),
        Some(position) => axis_of(position as i64, length).map(Some).map_err(|_| no_item(position, length)),
        None => unsupported("a position that is not known until the model runs"),
    }
}

fn no_item(position: impl std::fmt::Display, length: usize) -> OpError {
    OpError::Invalid(format!("there is no position {position} among {length} tensors"))
}

fn empty(n: &Node) -> Result {
    n.ignore(&["dtype"]);
    sequence(n, Vec::new())
}

fn split(n: &Node) -> Result {
    let x = n.moved(0)?;
    let axis = n.axis(x, 0)?;
    let keeps_axis = n.flag("keepdims", true) || n.optional(1).is_some();
    if !n.knows_from(1) {
        return unsupported("sizes that are not known until the model runs");
    }
    let sizes = match n.setting(1) {
        Some(sizes) if sizes.rank() > 0 => sizes.to_i64(),
        each => {
            let each = count_of(each.map_or(1, |each| each.to_i64()[0]), "split")?;
            ensure!(each > 0, "its split cannot be 0");
            let count = n.fixed_size(x, axis)?.div_ceil(each);
            check_length(count)?;
            vec![each as i64; count]
        }
    };
    check_length(sizes.len())?;
    let mut start = 0;
    let mut parts = Vec::new();
    for size in sizes {
        let end = start + count_of(size, "split")? as i64;
        parts.push(if keeps_axis { n.slice(x, axis, start..end)? } else { n.pick(x, axis, start)? });
        start = end;
    }
    sequence(n, parts)
}

fn insert(n: &Node) -> Result {
    if matches!(n.sequence_of(n.stored(0)?), Some(Sequence::Growing(None))) && n.optional(2).is_none() {
        return Ok(n.placeholder(Sequence::Growing(Some(n.input(1)?))));
    }
    let mut items = items(n)?;
    items.insert(position(n, 2, items.len())?.unwrap_or(items.len()), n.input(1)?);
    sequence(n, items)
}

fn erase(n: &Node) -> Result {
    let mut items = items(n)?;
    let place = position(n, 1, items.len())?.unwrap_or(items.len().saturating_sub(1));
    if place >= items.len() {
        return Err(no_item(place, items.len()));
    }
    items.remove(place);
    sequence(n, items)
}

fn at(n: &Node) -> Result {
    if let Some(stack) = stack(n)? {
        return n.op(Gather::new(0), &[stack, n.reshape(n.input(1)?, &[n.list(&[])])?]);
    }
    let items = items(n)?;
    let place = position(n, 1, items.len())?.ok_or(OpError::MissingOperand { index: 1 })?;
    items.get(place).copied().ok_or_else(|| no_item(place, items.len()))
}

fn concat(n: &Node) -> Result {
    let adds_axis = n.flag("new_axis", false);
    if let Some(stack) = stack(n)? {
        let axis = axis_of(n.int("axis", 0), n.rank(stack) - usize::from(!adds_axis))?;
        let moved = n.move_axis(stack, 0, axis)?;
        return if adds_axis { Ok(moved) } else { n.merge(moved, axis..axis + 2) };
    }
    let mut items = items(n)?;
    let first = *items.first().ok_or_else(|| no_item(0, 0))?;
    let axis = axis_of(n.int("axis", 0), n.rank(first) + usize::from(adds_axis))?;
    if adds_axis {
        items = items.into_iter().map(|item| n.unsqueeze(item, &[axis])).collect::<Result<_>>()?;
    }
    n.concat(&items, axis)
}
