//! `resize`: a weighted sum of a few pixels, from a table of taps for each axis.

use qcc_ir::ops::Resize;
use qcc_ir::{Element, Graph, NodeId, OpError};

use super::{Anchor, refuse_plain_integers};
use crate::generate::index::Index;
use crate::generate::requantize::Sum;
use crate::generate::writer::Writer;

/// Opens a loop over the taps of the result's `position` along one axis, and names each one's pixel and weight.
fn open_taps<T: Element>(writer: &mut Writer<'_>, taps: &[Vec<(usize, T)>], position: &str) -> (String, String) {
    let most = taps.iter().map(Vec::len).max().unwrap_or(0);
    let padded = taps.iter().flat_map(|own| (0..most).map(|tap| own.get(tap).copied().unwrap_or((0, T::zeroed()))));
    let (pixels, weights): (Vec<_>, Vec<_>) = padded.map(|(pixel, weight)| (pixel as i32, weight)).unzip();
    let (pixels, weights, tap) =
        (writer.table("pixels", &pixels), writer.table("weights", &weights), writer.fresh_name("tap"));
    writer.open(format!("for (u32 {tap} = {position} * {most}; {tap} < ({position} + 1) * {most}; ++{tap})"));
    let weight = writer.define("auto", "weight", &format!("{weights}[{tap}]"));
    writer.line(format!("if ({weight} == 0) continue;"));
    (writer.define("u32", "pixel", &format!("{pixels}[{tap}]")), weight)
}

impl Anchor for Resize {
    fn write(&self, writer: &mut Writer<'_>, node: NodeId) -> Result<(), OpError> {
        let x = writer.operand(node, 0);
        let (shape, grid) = (writer.shape(node.value()), writer.elem(x).grid());
        let plane = |shape: &[usize]| [if shape.len() == 4 { shape[1] } else { 1 }, shape[shape.len() - 2]];
        let (from, to, channels) = (plane(&writer.shape(x)), plane(&shape), shape[shape.len() - 1]);
        let (ty, lanes) = (if grid.is_some() { "i64" } else { "f32" }, writer.lanes_for(channels));
        let launch = writer.spread(writer.count(node.value()), lanes, 0);
        writer.line(format!("const u32 pixel = first / {channels}u;"));
        writer.line(format!(
            "const u32 image = pixel / {}u, y = pixel / {1}u % {2}u, x = pixel % {1}u;",
            to[0] * to[1],
            to[1],
            to[0]
        ));
        writer.line(format!("{ty} sums[{lanes}] = {{}};"));
        let [(y, down), (across_pixel, across)] = [(0, "y"), (1, "x")].map(|(axis, position)| {
            if grid.is_some() {
                return open_taps(writer, &self.integer_taps(axis, from[axis], to[axis]), position);
            }
            let narrowed =
                |taps: Vec<(usize, f64)>| taps.into_iter().map(|(pixel, weight)| (pixel, weight as f32)).collect();
            open_taps(
                writer,
                &self.taps(axis, from[axis], to[axis]).into_iter().map(narrowed).collect::<Vec<_>>(),
                position,
            )
        });
        let pixel = format!("(image * {}u + {y}) * {}u + {across_pixel}", from[0], from[1]);
        let at = Index::run(&writer.define("u32", "at", &format!("({pixel}) * {channels}u + first % {channels}u")));
        writer.open_lanes(lanes);
        let value = writer.centered(x, &at, &at)?;
        writer.line(format!("sums[lane] += {ty}({down}) * {across} * {value};"));
        writer.close_lanes();
        writer.close("");
        writer.close("");
        let store =
            grid.map(|grid| Self::store(grid, writer.elem(node.value()), writer.graph.rounding())).transpose()?;
        writer.store_lanes(launch, lanes, &mut |writer, at| {
            let result = store
                .as_ref()
                .map_or(Ok("sums[lane]".into()), |store| writer.requantized(store, at, Sum::Large("sums[lane]")))?;
            writer.epilogue(node, at, &result)
        })
    }

    fn check(&self, graph: &Graph, node: NodeId) -> Result<(), String> {
        if self.picks_pixels() {
            return Err("there is no CUDA kernel for a `resize` that picks pixels, only for its expansion".into());
        }
        refuse_plain_integers(graph, node)
    }
}
