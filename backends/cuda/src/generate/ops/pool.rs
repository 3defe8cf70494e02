//! Pools: a thread walks one window for a few neighbouring channels.

use qcc_ir::arithmetic::{Multiplier, Store};
use qcc_ir::ops::{AvgPool, Geometry, MaxPool};
use qcc_ir::{Graph, NodeId, OpError};

use super::reduce::{extreme, sum_type};
use super::{Anchor, refuse_plain_integers};
use crate::generate::index::Index;
use crate::generate::requantize::Sum;
use crate::generate::team::Fold;
use crate::generate::writer::Writer;

/// Writes a kernel that folds each window, then stores what `finish` makes of `folds[lane]`.
fn write_pool(
    writer: &mut Writer<'_>,
    node: NodeId,
    geometry: &Geometry,
    (Fold { ty, start, combine }, is_centered): (Fold<'_>, bool),
    finish: &dyn Fn(&mut Writer<'_>) -> Result<String, OpError>,
) -> Result<(), OpError> {
    let (x, lanes) = (writer.operand(node, 0), writer.lanes_for(geometry.channels));
    writer.declare_window(geometry);
    let grid = writer.spread(writer.count(node.value()), lanes, 0);
    writer.line(format!("{ty} folds[] = {{{}}};", vec![start; lanes].join(", ")));
    let at = writer.open_taps(geometry, "input_pixel", geometry.channels);
    writer.open_lanes(lanes);
    let term = if is_centered { writer.centered(x, &at, &at)? } else { writer.element(x, &at)? };
    writer.line(format!("const {ty} a = folds[lane], b = {term};"));
    writer.line(format!("folds[lane] = {combine};"));
    writer.close_lanes();
    writer.close("");
    writer.store_lanes(grid, lanes, &mut |writer, at| {
        let result = finish(writer)?;
        writer.epilogue(node, at, &result)
    })
}

impl Anchor for MaxPool {
    fn write(&self, writer: &mut Writer<'_>, node: NodeId) -> Result<(), OpError> {
        let geometry = self.window.geometry(&writer.shape(writer.operand(node, 0)), self.kernel)?;
        let (ty, start, combine) = extreme(writer.elem(node.value()), f32::NEG_INFINITY)?;
        write_pool(writer, node, &geometry, (Fold { ty, start: &start, combine }, false), &|_| Ok("folds[lane]".into()))
    }
}

impl Anchor for AvgPool {
    fn write(&self, writer: &mut Writer<'_>, node: NodeId) -> Result<(), OpError> {
        let x = writer.operand(node, 0);
        let geometry = self.window.geometry(&writer.shape(x), self.kernel)?;
        let pixels = geometry.output[0] * geometry.output[1];
        let count =
            |pixel| if self.count_padding { geometry.padded_tap_count(pixel) } else { geometry.taps(pixel).count() };
        let counts: Vec<_> = (0..pixels).map(|pixel| count(pixel).max(1)).collect();
        let pixel = Index::free(&format!("(first / {}u % {pixels}u)", geometry.channels));

        let (elem, rounding) = (writer.elem(node.value()), writer.graph.rounding());
        let finish = |writer: &mut Writer<'_>| {
            let Some(grid) = writer.elem(x).grid() else {
                let counts: Vec<_> = counts.iter().map(|&count| count as f32).collect();
                return Ok(format!("folds[lane] / {}", writer.float_for("counts", &counts, &pixel)));
            };
            let multiplier = |&count: &usize| Ok(Store::for_mean(grid, count, elem, rounding)?.multiplier(0));
            let mut store = Store::for_mean(grid, counts[0], elem, rounding)?;
            store.multipliers = counts.iter().map(multiplier).collect::<Result<Vec<Multiplier>, OpError>>()?;
            writer.requantized(&store, &pixel, Sum::Large("folds[lane]"))
        };
        let fold = Fold::sum(sum_type(writer.elem(x), self.kernel[0] * self.kernel[1]));
        write_pool(writer, node, &geometry, (fold, true), &finish)
    }

    fn check(&self, graph: &Graph, node: NodeId) -> Result<(), String> {
        refuse_plain_integers(graph, node)
    }
}
