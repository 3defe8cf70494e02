//! Operators that read their operand at another position.

use qcc_ir::ops::{Expand, Pad, PadMode, Reshape, Slice, Transpose};
use qcc_ir::{Graph, NodeId, OpError, Tensor, contiguous_strides};

use super::Pointwise;
use crate::generate::code::{self, minus};
use crate::generate::index::{Index, Layout};
use crate::generate::writer::Writer;

impl Pointwise for Reshape {
    fn element(&self, writer: &mut Writer<'_>, node: NodeId, at: &Index) -> Result<String, OpError> {
        writer.element(writer.operand(node, 0), at)
    }
}

impl Pointwise for Expand {
    fn element(&self, writer: &mut Writer<'_>, node: NodeId, at: &Index) -> Result<String, OpError> {
        writer.broadcast_operand(node, 0, at)
    }
}

impl Pointwise for Transpose {
    fn element(&self, writer: &mut Writer<'_>, node: NodeId, at: &Index) -> Result<String, OpError> {
        let x = writer.operand(node, 0);
        let strides = contiguous_strides(&writer.shape(x));
        let strides: Vec<_> = self.perm.iter().map(|&axis| strides[axis]).collect();
        writer.element_through(x, &Layout::new(&writer.shape(node.value()), 0, &strides), at)
    }
}

fn starts(slice: &Slice, graph: &Graph, node: NodeId) -> Option<Vec<i64>> {
    graph[node].operand(1).map_or_else(|| Some(slice.starts.clone()), |starts| graph.known(starts).map(Tensor::to_i64))
}

impl Pointwise for Slice {
    fn element(&self, writer: &mut Writer<'_>, node: NodeId, at: &Index) -> Result<String, OpError> {
        let x = writer.operand(node, 0);
        let (whole, shape) = (writer.shape(x), writer.shape(node.value()));
        let (mut strides, mut first) = (contiguous_strides(&whole), 0);
        let starts = starts(self, writer.graph, node).unwrap_or_default();
        for (position, (&axis, start)) in self.axes.iter().zip(starts).enumerate() {
            first += Slice::resolve(whole[axis], start, 0, self.step(position)).0 as isize * strides[axis];
            strides[axis] *= if shape[axis] > 1 { self.step(position) as isize } else { 0 };
        }
        writer.element_through(x, &Layout::new(&shape, first, &strides), at)
    }

    fn check(&self, graph: &Graph, node: NodeId) -> Result<(), String> {
        starts(self, graph, node).map(drop).ok_or_else(|| "where it starts is found only when the model runs".into())
    }
}

impl Pointwise for Pad {
    fn element(&self, writer: &mut Writer<'_>, node: NodeId, at: &Index) -> Result<String, OpError> {
        let x = writer.operand(node, 0);
        let (sizes, shape, position) = (writer.shape(x), writer.shape(node.value()), writer.position(at));
        let mut strides = contiguous_strides(&sizes);
        let (mut terms, mut conditions) = (String::new(), Vec::new());
        for (axis, &[before, _]) in self.pads.iter().enumerate().filter(|(_, pads)| **pads != [0, 0]) {
            let (size, coordinate) = (sizes[axis], Layout::coordinate(&shape, axis).offset(&position));
            let index = writer.define("int", "index", &minus(&format!("int({coordinate})"), before as i32));
            let source = match self.mode {
                PadMode::Constant | PadMode::Edge => format!("clamp({index}, 0, {})", size - 1),
                PadMode::Reflect => format!("mirror({index}, {}, 0)", (2 * size - 2).max(1)),
                PadMode::Symmetric => format!("mirror({index}, {}, 1)", 2 * size),
                PadMode::Wrap => format!("wrap({index}, {size})"),
                other => return Err(OpError::Unsupported(format!("the border `{}`", other.name()))),
            };
            terms += &format!(" + {source} * {}", std::mem::take(&mut strides[axis]));
            conditions.push(format!("u32({index}) < {size}"));
        }
        let place = writer.define("u32", "at", &(Layout::new(&shape, 0, &strides).offset(&position) + &terms));
        let inside = writer.element(x, &Index::free(&place))?;
        if self.mode != PadMode::Constant || conditions.is_empty() {
            return Ok(inside);
        }
        let border = code::literal(&Tensor::from_f32(writer.elem(x).clone(), &[], &[self.value])?);
        Ok(format!("{} ? {inside} : {border}", conditions.join(" && ")))
    }
}
