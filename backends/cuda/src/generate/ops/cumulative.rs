//! Running sums and products: a thread walks one row.

use qcc_ir::ops::Cumulative;
use qcc_ir::{Graph, NodeId, OpError};

use super::conversions::from_float;
use super::{Anchor, split_at_axis};
use crate::generate::fusion::Access;
use crate::generate::index::Index;
use crate::generate::writer::Writer;

impl Anchor for Cumulative {
    fn write(&self, writer: &mut Writer<'_>, node: NodeId) -> Result<(), OpError> {
        let [outer, length, inner] = split_at_axis(&writer.shape(node.value()), self.axis);
        let grid = writer.spread(outer * inner, 1, 0);
        let (start, symbol) = if self.product { (1, '*') } else { (0, '+') };
        let step = if self.reverse { format!("({} - k)", length - 1) } else { "k".into() };
        writer.line(format!("f64 total = {start};"));
        writer.open(format!("for (u32 k = 0; k < {length}; ++k)"));
        let at = format!("(first / {inner}u * {length}u + {step}) * {inner}u + first % {inner}u");
        let at = Index::free(&writer.define("u32", "at", &at));
        let x = writer.element(writer.operand(node, 0), &at)?;
        writer.line(format!("const f64 next = total {symbol} {x};"));
        let result = from_float(if self.exclusive { "total" } else { "next" }, writer.elem(node.value()));
        let (result, y) = (writer.epilogue(node, &at, &result)?, writer.result_memory());
        writer.line(format!("{y}[{}] = {result};", at.base));
        writer.line("total = next;");
        writer.close("");
        writer.end_kernel(None, grid);
        Ok(())
    }

    fn access(&self, _: &Graph, _: NodeId, _: usize) -> Access {
        Access::Once
    }
}
