//! `reduce`: a team for each result, in two rounds where results are few and rows are long.

use qcc_ir::arithmetic::Store;
use qcc_ir::ops::{Reduce, ReduceKind};
use qcc_ir::{DType, ElemType, Graph, NodeId, OpError, Tensor, contiguous_strides};

use super::Anchor;
use super::conversions::from_float;
use crate::generate::code;
use crate::generate::fusion::Access;
use crate::generate::index::{Index, Layout};
use crate::generate::requantize::Sum;
use crate::generate::team::Fold;
use crate::generate::writer::Writer;

/// A row is cut into parts of about this length, until there are this many parts in all.
const PART_LENGTH: usize = 2048;
const ENOUGH_PARTS: usize = 4096;

/// The type in which `count` elements are summed: exactly, unless they are floats.
pub(super) fn sum_type(elem: &ElemType, count: usize) -> &'static str {
    match elem.grid() {
        Some(grid) if (count as u64) << grid.storage().bits() < 1 << 31 => "i32",
        _ if elem.is_float() => "f32",
        _ => "i64",
    }
}

/// The type, start and combination that find the largest element (from −∞) or the smallest (from +∞).
pub(super) fn extreme(elem: &ElemType, from: f32) -> Result<(&'static str, String, &'static str), OpError> {
    let start = match elem.dtype() {
        DType::Bool => u8::from(from > 0.0).to_string(),
        _ => code::literal(&Tensor::from_f32(elem.clone(), &[], &[from])?),
    };
    let [on_floats, on_integers] =
        if from < 0.0 { ["fmaxf(a, b)", "larger(a, b)"] } else { ["fminf(a, b)", "smaller(a, b)"] };
    Ok(match elem {
        _ if elem.is_float() => ("f32", start, on_floats),
        ElemType::Quantized(_) => ("i32", start, on_integers),
        ElemType::Plain(_) => ("i64", start, on_integers),
    })
}

/// The result, from the fold of a whole row of `length`.
fn finish(op: &Reduce, writer: &mut Writer<'_>, node: NodeId, total: &str, length: usize) -> Result<String, OpError> {
    let (x, elem) = (writer.elem(writer.operand(node, 0)), writer.elem(node.value()));
    let divisor = if op.kind == ReduceKind::Mean { length } else { 1 };
    match x.grid() {
        _ if matches!(op.kind, ReduceKind::Max | ReduceKind::Min) => Ok(total.into()),
        Some(grid) => {
            let store = Store::for_mean(grid, divisor, elem, writer.graph.rounding())?;
            writer.requantized(&store, &Index::free("0"), Sum::Large(total))
        }
        None if x.is_float() => Ok(format!("{total} / {divisor}")),
        None => Ok(from_float(&format!("f64({total}) / {divisor}"), elem)),
    }
}

impl Anchor for Reduce {
    fn write(&self, writer: &mut Writer<'_>, node: NodeId) -> Result<(), OpError> {
        let x = writer.operand(node, 0);
        let (shape, elem, rows) = (writer.shape(x), writer.elem(x), writer.count(node.value()));
        let length = writer.count(x) / rows;
        let layout = |is_reduced: bool| {
            let size = |axis| if self.axes.contains(&axis) == is_reduced { shape[axis] } else { 1 };
            Layout::new(&(0..shape.len()).map(size).collect::<Vec<_>>(), 0, &contiguous_strides(&shape))
        };
        let is_adjacent = shape.iter().rposition(|&size| size > 1).is_some_and(|axis| self.axes.contains(&axis));
        let (ty, start, combine) = match self.kind {
            ReduceKind::Sum | ReduceKind::Mean => (sum_type(elem, length), "0".into(), "a + b"),
            ReduceKind::Prod => (if elem.is_float() { "f32" } else { "f64" }, "1".into(), "a * b"),
            ReduceKind::Max => extreme(elem, f32::NEG_INFINITY)?,
            ReduceKind::Min => extreme(elem, f32::INFINITY)?,
            other => return Err(OpError::Unsupported(format!("reducing by `{}`", other.name()))),
        };
        let fold = Fold { ty, start: &start, combine };
        let term = |writer: &mut Writer<'_>, row: &str, k: &str| {
            let at = format!("{} + {}", layout(false).offset(row), layout(true).offset(k));
            let at = Index::free(&writer.define("u32", "at", &at));
            let is_sum = matches!(self.kind, ReduceKind::Sum | ReduceKind::Mean);
            if is_sum { writer.centered(x, &at, &at) } else { writer.element(x, &at) }
        };

        let part_length = length.div_ceil((length / PART_LENGTH).min(ENOUGH_PARTS / rows).max(1));
        let parts = length.div_ceil(part_length);
        let (teams, total) = if parts == 1 {
            let teams = writer.form_teams(rows, length, is_adjacent);
            (teams, writer.fold_row(teams, "total", fold, &mut |writer| term(writer, "row", "k"))?)
        } else {
            let dtype = DType::from_name(ty).unwrap_or_default();
            let scratch = writer.resources.scratch(parts * rows * dtype.size());
            let teams = writer.form_teams(parts * rows, part_length, is_adjacent);
            let part = writer.fold_row(teams, "part", fold, &mut |writer| {
                let k = writer.define("u32", "k", &format!("row / {rows}u * {part_length}u + k"));
                writer.line(format!("if ({k} >= {length}) break;"));
                term(writer, &format!("(row % {rows}u)"), &k)
            })?;
            let memory = writer.output(scratch, dtype, "parts");
            writer.line(format!("if (team.member == 0 && !team.is_spare) {memory}[row] = {part};"));
            writer.end_kernel(Some("parts"), teams.grid);

            let (teams, memory) = (writer.form_teams(rows, parts, rows == 1), writer.input(scratch, dtype, "parts"));
            (teams, writer.fold_row(teams, "total", fold, &mut |_| Ok(format!("{memory}[k * {rows}u + row]")))?)
        };
        let result = finish(self, writer, node, &total, length)?;
        writer.store_row(node, teams, "row", &result)
    }

    fn access(&self, _: &Graph, _: NodeId, _: usize) -> Access {
        Access::Once
    }
}
