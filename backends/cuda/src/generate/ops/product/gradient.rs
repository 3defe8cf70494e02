//! The gradient of a convolution's weights: a product whose depth runs over the pixels.

use qcc_ir::ops::ConvWeightGradient;
use qcc_ir::{DType, NodeId, OpError};

use super::FEWEST_TILED_COLUMNS;
use super::plain::{Factor, write_tiled};
use crate::generate::index::Index;
use crate::generate::ops::Anchor;
use crate::generate::team::Fold;
use crate::generate::tiling::Product;
use crate::generate::writer::Writer;

impl Anchor for ConvWeightGradient {
    fn write(&self, writer: &mut Writer<'_>, node: NodeId) -> Result<(), OpError> {
        let (x, gradient) = (writer.operand(node, 0), writer.operand(node, 1));
        let (geometry, outputs) = (self.window.geometry(&writer.shape(x), self.kernel)?, writer.shape(node.value())[0]);
        let (stride, channels) = (geometry.channels, geometry.channels / self.groups);
        let (rows, columns) = (outputs / self.groups, writer.count(node.value()) / outputs);
        let product = Product { groups: self.groups, rows, columns, depth: geometry.pixel_count() };
        writer.macs = product.macs();
        writer.declare_window(&geometry);
        let input = |writer: &mut Writer<'_>, on_padding: &str| {
            writer.line(format!("const int pixel = window.input_pixel(k, column / {channels}u);"));
            writer.line(format!("if (pixel < 0) {on_padding};"));
            writer
                .element(x, &Index::free(&format!("(pixel * {stride}u + group * {channels}u + column % {channels}u)")))
        };

        if rows < FEWEST_TILED_COLUMNS {
            // Neighbouring teams take neighbouring channels, whose values are neighbours in memory.
            let teams = writer.form_teams(outputs * columns, product.depth, false);
            writer.line(format!(
                "const u32 output = row % {outputs}u, group = output / {rows}u, column = row / {outputs}u;"
            ));
            let sum = writer.fold_row(teams, "sum", Fold::sum("f32"), &mut |writer| {
                let input = input(writer, "continue")?;
                Ok(format!(
                    "{input} * {}",
                    writer.element(gradient, &Index::free(&format!("(k * {outputs}u + output)")))?
                ))
            })?;
            return writer.store_row(node, teams, &format!("(output * {columns}u + column)"), &sum);
        }
        let left = |writer: &mut Writer<'_>| {
            writer.element(gradient, &Index::free(&format!("(k * {outputs}u + group * {rows}u + row)")))
        };
        let right = |writer: &mut Writer<'_>| input(writer, "return 0");
        let factors =
            [Factor { element: &left, is_along_depth: false }, Factor { element: &right, is_along_depth: false }];
        let row = if self.groups > 1 { format!("(group * {rows}u + row)") } else { "row".into() };
        let place = format!("{row} * {columns}u + column");
        write_tiled(writer, node, (product, DType::F32), factors, &place, &|_| Ok("sums[lane]".into()))
    }
}
