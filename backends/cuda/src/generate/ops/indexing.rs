//! Operators that take their positions from a tensor. An index out of range fails the run.

use qcc_ir::ops::{BinaryKind, Gather, GatherElements, GatherNd, Scatter};
use qcc_ir::{Graph, NodeId, OpError, contiguous_strides};

use super::{Anchor, Pointwise, split_at_axis};
use crate::generate::code::working_type;
use crate::generate::index::{Index, Layout};
use crate::generate::writer::Writer;

/// Each result of a scatter looks through every row of indices, so that updates keep their order.
const MOST_SCATTER_COMPARISONS: u64 = 1 << 36;

/// The place in an axis of `size` that the index at `at` of the node's second operand means.
fn pick(writer: &mut Writer<'_>, node: NodeId, at: &Index, size: usize) -> Result<String, OpError> {
    let index = writer.element(writer.operand(node, 1), at)?;
    let pick = writer.define("u64", "pick", &format!("i64({index}) + (i64({index}) < 0 ? {size} : 0)"));
    writer.fail_if(&format!("{pick} >= {size}"), node, format!("an index is outside an axis of {size}"));
    Ok(format!("({pick} < {size} ? u32({pick}) : 0)"))
}

/// The number of the slice that one `row` of indices means, in axes of `sizes`, counting on from `start`.
fn pick_slice(
    writer: &mut Writer<'_>,
    node: NodeId,
    row: &str,
    start: &str,
    sizes: &[usize],
) -> Result<String, OpError> {
    sizes.iter().enumerate().try_fold(start.to_owned(), |slice, (axis, &size)| {
        let pick = pick(writer, node, &Index::free(&format!("({row} * {}u + {axis})", sizes.len())), size)?;
        Ok(writer.define("u32", "slice", &format!("{slice} * {size}u + {pick}")))
    })
}

impl Pointwise for Gather {
    fn element(&self, writer: &mut Writer<'_>, node: NodeId, at: &Index) -> Result<String, OpError> {
        let data = writer.operand(node, 0);
        let [outer, length, inner] = split_at_axis(&writer.shape(data), self.axis);
        let shape = [outer, writer.count(writer.operand(node, 1)), inner];
        let which = writer.index_through(&Layout::coordinate(&shape, 1), at);
        let along = format!("{} * {inner}u", pick(writer, node, &which, length)?);
        let place =
            Layout::new(&shape, 0, &[(length * inner) as isize, 0, 1]).offset_plus(&writer.position(at), &along);
        let place = writer.define("u32", "at", &place);
        writer.element(data, &Index::free(&place))
    }
}

impl Pointwise for GatherElements {
    fn element(&self, writer: &mut Writer<'_>, node: NodeId, at: &Index) -> Result<String, OpError> {
        let data = writer.operand(node, 0);
        let mut strides = contiguous_strides(&writer.shape(data));
        let along = pick(writer, node, at, writer.shape(data)[self.axis])?;
        let along = format!("{along} * {}u", std::mem::take(&mut strides[self.axis]));
        let place = Layout::new(&writer.shape(node.value()), 0, &strides).offset_plus(&writer.position(at), &along);
        let place = writer.define("u32", "at", &place);
        writer.element(data, &Index::free(&place))
    }
}

impl Pointwise for GatherNd {
    fn element(&self, writer: &mut Writer<'_>, node: NodeId, at: &Index) -> Result<String, OpError> {
        let data = writer.operand(node, 0);
        let (shape, mut rows) = (writer.shape(data), writer.shape(writer.operand(node, 1)));
        let (sizes, rest) = shape[self.batch_axes..].split_at(rows.pop().unwrap_or(0));
        let (run, rows_per_batch) = (rest.iter().product::<usize>(), rows[self.batch_axes..].iter().product::<usize>());
        let position = writer.position(at);
        let row = writer.define("u32", "row", &format!("{position} / {run}u"));
        let slice = pick_slice(writer, node, &row, &format!("{row} / {rows_per_batch}u"), sizes)?;
        writer.element(data, &Index::free(&format!("({slice} * {run}u + {position} % {run}u)")))
    }
}

impl Anchor for Scatter {
    fn write(&self, writer: &mut Writer<'_>, node: NodeId) -> Result<(), OpError> {
        let [data, indices, updates] = [0, 1, 2].map(|slot| writer.operand(node, slot));
        let (shape, mut rows) = (writer.shape(data), writer.shape(indices));
        let (sizes, rest) = shape.split_at(rows.pop().unwrap_or(0));
        let (run, ty) = (rest.iter().product::<usize>(), working_type(writer.elem(data)));
        let lanes = writer.lanes_for(run);
        let grid = writer.spread(writer.count(data), lanes, 0);
        writer.line(format!("{ty} values[{lanes}];"));
        writer.open_lanes(lanes);
        let old = writer.element(data, &Index::run("first"))?;
        writer.line(format!("values[lane] = {old};"));
        writer.close_lanes();

        writer.open(format!("for (int row = 0; row < {}; ++row)", rows.iter().product::<usize>()));
        let slice = pick_slice(writer, node, "row", "0", sizes)?;
        writer.line(format!("if ({slice} != first / {run}u) continue;"));
        writer.open_lanes(lanes);
        let update = writer.element(updates, &Index::run(&format!("(row * {run}u + first % {run}u)")))?;
        let combined = match self.combine {
            None => update,
            Some(BinaryKind::Add) => format!("values[lane] + {update}"),
            Some(BinaryKind::Mul) => format!("values[lane] * {update}"),
            Some(BinaryKind::Min) => format!("smaller(values[lane], {update})"),
            Some(BinaryKind::Max) => format!("larger(values[lane], {update})"),
            Some(other) => return Err(OpError::Unsupported(format!("combining by `{}`", other.name()))),
        };
        writer.line(format!("values[lane] = {combined};"));
        writer.close_lanes();
        writer.close("");
        writer.store_lanes(grid, lanes, &mut |writer, at| writer.epilogue(node, at, "values[lane]"))
    }

    fn check(&self, graph: &Graph, node: NodeId) -> Result<(), String> {
        let count =
            |slot| graph[node].operand(slot).and_then(|value| graph.ty(value).element_count()).unwrap_or(0) as u64;
        if self.axis.is_some() {
            return Err("there is no CUDA kernel for a `scatter` along an axis".into());
        }
        if count(0) * count(1) > MOST_SCATTER_COMPARISONS {
            return Err(format!("a `scatter` of {} indices into {} elements is too large", count(1), count(0)));
        }
        if self.combine.is_some() { super::refuse_plain_integers(graph, node) } else { Ok(()) }
    }
}
