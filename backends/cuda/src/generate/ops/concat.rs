//! `concat`: each part has its own blocks, which compute it straight into its place.

use qcc_ir::ops::Concat;
use qcc_ir::{Graph, NodeId, OpError};

use super::{Anchor, split_at_axis};
use crate::generate::fusion::Access;
use crate::generate::index::{Index, Layout};
use crate::generate::writer::Writer;
use crate::plan::LaunchGrid;

const PARTS_PER_KERNEL: usize = 16;

impl Anchor for Concat {
    fn write(&self, writer: &mut Writer<'_>, node: NodeId) -> Result<(), OpError> {
        let [outer, length, inner] = split_at_axis(&writer.shape(node.value()), self.axis);
        let parts: Vec<_> = writer.graph[node].present_operands().filter(|&part| writer.count(part) > 0).collect();
        let (row, mut start) = (length * inner, 0);
        for parts in parts.chunks(PARTS_PER_KERNEL) {
            let mut grid = LaunchGrid { blocks: 0, threads: 0, shared_bytes: 0 };
            for &part in parts {
                let (count, run) = (writer.count(part), writer.count(part) / outer);
                let lanes = writer.lanes_for(run | start | row);
                let blocks = grid.blocks + Writer::blocks_for(count, lanes);
                writer.open(format!("if (block_index() < {blocks})"));
                grid = LaunchGrid { blocks, ..writer.spread(count, lanes, grid.blocks) };
                let dtype = writer.elem(part).dtype();
                writer.collect_lanes(dtype, lanes, &mut |writer| writer.stored_element(part, &Index::run("first")))?;
                let place = Layout::new(&[outer, run], start as isize, &[row as isize, 1]).offset("first");
                let y = writer.result_memory();
                writer.line(format!("store({y}, {place}, results);"));
                writer.line("return;");
                writer.close("");
                start += run;
            }
            writer.end_kernel(None, grid);
        }
        Ok(())
    }

    fn access(&self, _: &Graph, _: NodeId, _: usize) -> Access {
        Access::Once
    }

    fn has_epilogue(&self) -> bool {
        false
    }
}
