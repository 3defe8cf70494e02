//! Operators along one axis, such as softmax: a team folds each row, then goes through it again.

use qcc_ir::arithmetic::Normalizer;
use qcc_ir::ops::{ArgExtreme, LayerNorm, QuantizeRows, Softmax};
use qcc_ir::{DType, Graph, Grid, NodeId, OpError};

use super::reduce::extreme;
use super::{Anchor, split_at_axis};
use crate::generate::code::{float, minus};
use crate::generate::index::{Index, Layout};
use crate::generate::memory::Buffer;
use crate::generate::requantize::Sum;
use crate::generate::team::{Fold, Teams};
use crate::generate::writer::Writer;

/// The rows of a node's first operand along one axis.
struct Rows {
    node: NodeId,
    teams: Teams,
    length: usize,
    /// The positions of the first element of `row`, and of element `k`.
    start: Index,
    at: Index,
}

impl Rows {
    fn new(writer: &mut Writer<'_>, node: NodeId, axis: usize) -> Self {
        let [outer, length, inner] = split_at_axis(&writer.shape(writer.operand(node, 0)), axis);
        let teams = writer.form_teams(outer * inner, length, inner == 1);
        let start = Layout::new(&[outer, inner], 0, &[(length * inner) as isize, 1]).offset("row");
        let start = writer.define("u32", "start", &start);
        let step = Layout::new(&[length], 0, &[inner as isize]).offset("k");
        Self { node, teams, length, at: Index::free(&format!("({start} + {step})")), start: Index::free(&start) }
    }

    fn fold(
        &self,
        writer: &mut Writer<'_>,
        hint: &str,
        fold: Fold<'_>,
        term: &dyn Fn(&str) -> String,
    ) -> Result<String, OpError> {
        let x = writer.operand(self.node, 0);
        writer.fold_row(self.teams, hint, fold, &mut |writer| Ok(term(&writer.element(x, &self.at)?)))
    }

    /// The largest element of the row if `from` is −∞, or the smallest if it is +∞.
    fn extreme(&self, writer: &mut Writer<'_>, hint: &str, from: f32) -> Result<String, OpError> {
        let (ty, start, combine) = extreme(writer.elem(writer.operand(self.node, 0)), from)?;
        self.fold(writer, hint, Fold { ty, start: &start, combine }, &|x| x.into())
    }

    /// Ends the kernel by storing what `result` makes of each element.
    fn store(
        &self,
        writer: &mut Writer<'_>,
        result: &dyn Fn(&mut Writer<'_>, &str) -> Result<String, OpError>,
    ) -> Result<(), OpError> {
        writer.line("if (team.is_spare) return;");
        writer.open_row(self.teams);
        let x = writer.element(writer.operand(self.node, 0), &self.at)?;
        let result = result(writer, &x)?;
        let (result, y) = (writer.epilogue(self.node, &self.at, &result)?, writer.result_memory());
        writer.line(format!("{y}[{}] = {result};", self.at.base));
        writer.close("");
        writer.end_kernel(None, self.teams.grid);
        Ok(())
    }
}

impl Anchor for Softmax {
    fn write(&self, writer: &mut Writer<'_>, node: NodeId) -> Result<(), OpError> {
        let (elem, rows) = (writer.elem(writer.operand(node, 0)), Rows::new(writer, node, self.axis));
        let largest = rows.extreme(writer, "largest", f32::NEG_INFINITY)?;
        let Some(grid) = elem.grid() else {
            let sum = rows.fold(writer, "sum", Fold::sum("f32"), &|x| format!("expf({x} - {largest})"))?;
            return rows.store(writer, &|_, x| match self.log {
                true => Ok(format!("{x} - {largest} - logf({sum})")),
                false => Ok(format!("expf({x} - {largest}) / {sum}")),
            });
        };
        let table = writer.table("exponentials", &Softmax::exp_table(grid));
        let sum = rows.fold(writer, "sum", Fold::sum("i64"), &|x| format!("{table}[{largest} - {x}]"))?;
        let reciprocal = writer.define("i64", "reciprocal", &format!("(1ll << 50) / {sum}"));
        let store = Softmax::store(writer.elem(node.value()), writer.graph.rounding())?;
        rows.store(writer, &|writer, x| {
            let share = format!("i32({table}[{largest} - {x}] * {reciprocal} >> 26)");
            writer.requantized(&store, &rows.at, Sum::Large(&share))
        })
    }
}

/// The integer form's constants, if its sums fit 64 bits.
fn normalizer(norm: &LayerNorm, graph: &Graph, node: NodeId, input: &Grid) -> Result<Normalizer, OpError> {
    let unsupported = |what: &str| OpError::Unsupported(format!("an integer norm {what}"));
    let parameter = |slot| {
        let known = graph[node]
            .operand(slot)
            .map(|value| graph.known(value).ok_or_else(|| unsupported("with computed parameters")));
        known.transpose()
    };
    let ty = graph[node].ty();
    let width = ty.shape.last().and_then(|dim| dim.fixed()).unwrap_or(0);
    let normalizer = Normalizer::new(norm, input, width, [parameter(1)?, parameter(2)?], &ty.elem, graph.rounding())?;
    let fits = (width as u64) << input.storage().bits() <= 1 << 31 && normalizer.epsilon < 1 << 62;
    fits.then_some(normalizer).ok_or_else(|| unsupported("whose variance can pass 63 bits"))
}

fn write_integer_norm(norm: &LayerNorm, writer: &mut Writer<'_>, rows: &Rows, input: &Grid) -> Result<(), OpError> {
    let Normalizer { scale, shift, epsilon, store, .. } = normalizer(norm, writer.graph, rows.node, input)?;
    let (length, steps) = (rows.length, |x: &str| format!("i64({})", minus(x, input.zero_point())));
    let sum = if norm.rms { "0".into() } else { rows.fold(writer, "sum", Fold::sum("i64"), &steps)? };
    let squares = rows.fold(writer, "squares", Fold::sum("i64"), &|x| format!("{0} * {0}", steps(x)))?;
    let inverse = format!("inverse_deviation({length} * {squares} - {sum} * {sum} + {epsilon})");
    let inverse = writer.define("i64", "inverse", &inverse);
    let (scale, shift) = (writer.table("gamma", &scale), writer.table("beta", &shift));
    rows.store(writer, &|writer, x| {
        let normal = writer.define(
            "i64",
            "normal",
            &format!("(({length} * {} - {sum}) * {inverse} + (1ll << 35)) >> 36", steps(x)),
        );
        writer.requantized(&store, &rows.at, Sum::Large(&format!("{normal} * {scale}[k] + {shift}[k]")))
    })
}

impl Anchor for LayerNorm {
    fn check(&self, graph: &Graph, node: NodeId) -> Result<(), String> {
        let Some(input) = graph[node].operand(0).and_then(|x| graph.ty(x).elem.grid()) else { return Ok(()) };
        normalizer(self, graph, node, input).map(drop).map_err(|cause| cause.to_string())
    }

    fn write(&self, writer: &mut Writer<'_>, node: NodeId) -> Result<(), OpError> {
        let rows = Rows::new(writer, node, writer.shape(node.value()).len() - 1);
        if let Some(input) = writer.elem(writer.operand(node, 0)).grid() {
            return write_integer_norm(self, writer, &rows, input);
        }
        let mean = match self.rms {
            true => "0.0f".into(),
            false => {
                let sum = rows.fold(writer, "sum", Fold::sum("f32"), &|x| x.into())?;
                writer.define("f32", "mean", &format!("{sum} / {}", rows.length))
            }
        };
        let squares =
            rows.fold(writer, "squares", Fold::sum("f32"), &|x| format!("({x} - {mean}) * ({x} - {mean})"))?;
        let variance = format!("{squares} / {} + {}", rows.length, float(self.epsilon));
        let factor = writer.define("f32", "factor", &format!("1.0f / sqrtf({variance})"));
        rows.store(writer, &|writer, x| {
            let mut result = format!("({x} - {mean}) * {factor}");
            for (slot, symbol) in [(1, '*'), (2, '+')] {
                if let Some(parameter) = writer.graph[node].operand(slot) {
                    result += &format!(" {symbol} {}", writer.element(parameter, &Index::free("k"))?);
                }
            }
            Ok(result)
        })
    }
}

impl Anchor for QuantizeRows {
    fn write(&self, writer: &mut Writer<'_>, node: NodeId) -> Result<(), OpError> {
        let rows = Rows::new(writer, node, writer.shape(node.value()).len() - 1);
        let low = rows.fold(writer, "low", Fold { ty: "f32", start: "0", combine: "fminf(a, b)" }, &|x| x.into())?;
        let high = rows.fold(writer, "high", Fold { ty: "f32", start: "0", combine: "fmaxf(a, b)" }, &|x| x.into())?;
        let scale = format!("fmaxf(__fdiv_rn({high} - {low}, 255.0f), {})", float(f32::MIN_POSITIVE));
        let scale = writer.define("f32", "scale", &scale);
        let factor = writer.define("f32", "factor", &format!("__fdiv_rn(1.0f, {scale})"));
        let steps = |x: &str| format!("to_integer<i32>(rintf(__fmul_rn({x}, {factor})))");
        let zero = writer.define("i32", "zero", &steps(&format!("-{low}")));
        let scales = writer.output(Buffer::Value(node.result(1)), DType::F32, "scales");
        let zeros = writer.output(Buffer::Value(node.result(2)), DType::I32, "zero_points");
        writer.line(format!("if (team.member == 0 && !team.is_spare) {scales}[row] = {scale}, {zeros}[row] = {zero};"));
        rows.store(writer, &|_, x| Ok(format!("place({}, {{{zero}, 0, 255}})", steps(x))))
    }

    fn has_epilogue(&self) -> bool {
        false
    }
}

impl Anchor for ArgExtreme {
    fn write(&self, writer: &mut Writer<'_>, node: NodeId) -> Result<(), OpError> {
        let rows = Rows::new(writer, node, self.axis);
        let best = rows.extreme(writer, "best", if self.smallest { f32::INFINITY } else { f32::NEG_INFINITY })?;
        let (start, combine) = if self.last { ("0", "max(a, b)") } else { ("1 << 30", "min(a, b)") };
        let candidate = |x: &str| format!("{x} == {best} ? int(k) : {start}");
        let index = rows.fold(writer, "index", Fold { ty: "int", start, combine }, &candidate)?;
        // Nothing beats a NaN that comes first.
        let first = writer.element(writer.operand(node, 0), &rows.start)?;
        writer.store_row(node, rows.teams, "row", &format!("{first} == {first} ? {index} : 0"))
    }
}
