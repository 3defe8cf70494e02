//! Integer `attention`: a team takes one query of one head, and keeps its scores in shared memory.
//!
//! The float form is expanded into matmuls and a softmax.

use qcc_ir::arithmetic::Exponential;
use qcc_ir::ops::Attention;
use qcc_ir::{DType, Graph, NodeId, OpError};

use super::Anchor;
use crate::generate::code::lanes_dividing;
use crate::generate::index::{Index, Layout};
use crate::generate::requantize::Sum;
use crate::generate::team::{Fold, THREADS};
use crate::generate::writer::Writer;

/// How many scores a block's shared memory holds.
const MOST_SCORES: usize = 8192;
const SMALLEST_TEAM: usize = 32;
/// The score of a key that is shut out: below any other, with room to subtract it from any.
const ABSENT: &str = "-(1ll << 62)";

/// The score of key `k`, for the query in `row`.
fn write_score(op: &Attention, writer: &mut Writer<'_>, node: NodeId) -> Result<String, OpError> {
    let (query, key) = (writer.operand(node, 0), writer.operand(node, 1));
    let (shape, keys) = (writer.shape(query), writer.shape(key)[1]);
    let [batch, queries, heads, depth] = [0, 1, 2, 3].map(|axis| shape[axis]);
    let grids = [writer.elem(query).per_tensor_grid()?, writer.elem(key).per_tensor_grid()?];
    let fits = (depth as u64) << (grids[0].storage().bits() + grids[1].storage().bits()) < 1 << 31;
    let (ty, lanes) = (if fits { "i32" } else { "i64" }, lanes_dividing(depth, 16));

    writer.line(format!("{ty} product = 0;"));
    writer.open(format!("for (u32 first = 0; first < {depth}; first += {lanes})"));
    writer.open_lanes(lanes);
    let at_query = Index::run(&format!("(row * {depth}u + first)"));
    let at_key = Index::run(&format!("(((image * {keys}u + k) * {heads}u + head) * {depth}u + first)"));
    let (a, b) = (writer.centered(query, &at_query, &at_query)?, writer.centered(key, &at_key, &at_key)?);
    writer.line(format!("product += {ty}({a}) * {b};"));
    writer.close_lanes();
    writer.close("");

    let Some(mask) = writer.graph[node].operand(3) else { return Ok("product".into()) };
    let mut sizes = writer.shape(mask);
    sizes.splice(..0, vec![1; 4 - sizes.len()]);
    let own = qcc_ir::contiguous_strides(&sizes);
    let strides = Attention::SWAP_HEADS.map(|axis| if sizes[axis] == 1 { 0 } else { own[axis] });
    let start = Layout::new(&[batch, queries, heads], 0, &strides[..3]);
    let added = writer
        .element(mask, &Index::free(&format!("({})", start.offset_plus("row", &format!("k * {}u", strides[3])))))?;
    if writer.elem(mask).dtype() == DType::Bool {
        return Ok(format!("{added} ? product : {ABSENT}"));
    }
    let unit = f64::from(op.scale) * f64::from(grids[0].scale()) * f64::from(grids[1].scale());
    let steps = format!("clamp(to_integer<i64>(round({added} / {unit:?})), -(1ll << 60), 1ll << 60)");
    Ok(format!("{added} == -infinity() ? {ABSENT} : product + {steps}"))
}

impl Anchor for Attention {
    fn write(&self, writer: &mut Writer<'_>, node: NodeId) -> Result<(), OpError> {
        let [query, key, value] = [0, 1, 2].map(|slot| writer.operand(node, slot));
        let grid = |value| writer.elem(value).per_tensor_grid();
        let (Exponential { table, multiplier, reach, .. }, store) = self.integer_form(
            [grid(query)?, grid(key)?, grid(value)?],
            writer.elem(node.value()),
            writer.graph.rounding(),
        )?;
        let (shape, keys) = (writer.shape(node.value()), writer.shape(key)[1]);
        let [batch, queries, heads, width] = [0, 1, 2, 3].map(|axis| shape[axis]);
        writer.macs = (batch * queries * heads) as u64 * (keys * (width + writer.shape(key)[3])) as u64;

        let size = (keys * THREADS).div_ceil(MOST_SCORES).next_power_of_two().max(SMALLEST_TEAM);
        let mut teams = writer.form_teams_of(size, batch * queries * heads, keys, true);
        teams.grid.shared_bytes += THREADS / size * keys * size_of::<i64>();
        writer.line(format!("const u32 image = row / {}u, head = row % {heads}u;", queries * heads));
        writer.line("const auto scores = shared_memory<i64>();");
        writer.line(format!("const int own = TEAM_BLOCK + thread_index() / {size} * {keys};"));
        let best = writer.fold_row(
            teams,
            "best",
            Fold { ty: "i64", start: ABSENT, combine: "larger(a, b)" },
            &mut |writer| Ok(format!("scores[own + k] = {}", write_score(self, writer, node)?)),
        )?;
        let (last, table) = (table.len() - 1, writer.table("exponentials", &table));
        let total = writer.fold_row(teams, "total", Fold::sum("i64"), &mut |writer| {
            let distance = format!("smaller<i64>({best} - scores[own + k], {reach})");
            let entry = writer.define("i64", "entry", &format!("({distance} * {multiplier} + (1ll << 39)) >> 40"));
            Ok(format!("scores[own + k] = scores[own + k] == {ABSENT} ? 0 : {table}[smaller<i64>({entry}, {last})]"))
        })?;
        let inverse =
            writer.define("i64", "inverse", &format!("({}ll << 30) / larger<i64>({total}, 1)", Exponential::ONE));
        writer.open_row(teams);
        writer.line(format!("scores[own + k] = (scores[own + k] * {inverse} + (1 << 29)) >> 30;"));
        writer.close("");
        writer.line("__syncthreads();");
        writer.line("if (team.is_spare) return;");

        let ty = if writer.elem(value).dtype().size() == 1 { "i32" } else { "i64" };
        writer.open(format!("for (u32 column = team.member; column < {width}; column += {size})"));
        writer.line(format!("{ty} sum = 0;"));
        writer.open(format!("for (u32 k = 0; k < {keys}; ++k)"));
        let at = Index::free(&format!("(((image * {keys}u + k) * {heads}u + head) * {width}u + column)"));
        let steps = writer.centered(value, &at, &at)?;
        writer.line(format!("sum += {ty}(scores[own + k]) * {steps};"));
        writer.close("");
        let at = Index::free(&format!("(row * {width}u + column)"));
        let result = writer.requantized(&store, &at, Sum::Large("sum"))?;
        let (result, y) = (writer.epilogue(node, &at, &result)?, writer.result_memory());
        writer.line(format!("{y}[{}] = {result};", at.base));
        writer.close("");
        writer.end_kernel(None, teams.grid);
        Ok(())
    }

    fn check(&self, graph: &Graph, node: NodeId) -> Result<(), String> {
        let key = graph[node].operand(1).map(|key| graph.ty(key)).filter(|key| key.elem.is_quantized());
        match key.and_then(|key| key.shape[1].fixed()) {
            None => Err("there is no CUDA kernel for float `attention`, only for its expansion".into()),
            Some(1..=MOST_SCORES) => Ok(()),
            Some(keys) => Err(format!("integer `attention` takes 1 to {MOST_SCORES} keys, not {keys}")),
        }
    }
}
