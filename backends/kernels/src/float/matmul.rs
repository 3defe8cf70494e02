//! Float matrix products, batched and broadcast, with either operand transposed.

use super::Finish;
use super::pack::{pack, packed_len};
use super::product::{Nest, PANEL, Product};
use crate::Isa;
use crate::pool::Pool;

/// A batch of matrices that lie one after another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Matrices {
    /// Which matrix each product of the batch takes.
    pub order: Vec<usize>,
    /// Whether the matrices are stored column by column.
    pub transposed: bool,
}

/// A planned batch of products of `rows × depth` and `depth × columns` matrices.
#[derive(Clone, Debug)]
pub struct MatMul {
    product: Product,
    left: Matrices,
    right: Matrices,
}

impl MatMul {
    /// Plans products whose sizes are not zero.
    pub fn new([mut rows, depth, columns]: [usize; 3], mut left: Matrices, mut right: Matrices) -> Self {
        assert_eq!(left.order.len(), right.order.len());
        let in_order = left.order.iter().enumerate().all(|(index, &matrix)| index == matrix);
        if in_order && !left.transposed && right.order.iter().all(|&matrix| matrix == 0) {
            rows *= left.order.len();
            (left.order, right.order) = (vec![0], vec![0]);
        }
        let [row_stride, depth_stride] = if left.transposed { [1, rows] } else { [depth, 1] };
        let (rows, depth) = (Nest::line(rows, row_stride), Nest::line(depth, depth_stride));
        Self { product: Product { rows, depth, columns, out_strides: [0, 0, columns] }, left, right }
    }

    fn matrix_len(&self) -> usize {
        packed_len(self.product.depth.len(), self.product.columns)
    }

    /// The floats that [`Self::pack`] writes.
    pub fn packed_len(&self) -> usize {
        self.right.order.iter().max().map_or(0, |last| last + 1) * self.matrix_len()
    }

    /// Rearranges the right operand. The result does not depend on the left one.
    pub fn pack(&self, right: &[f32], packed: &mut [f32], pool: &mut Pool) {
        let (depth, columns) = (self.product.depth.len(), self.product.columns);
        let [depth_stride, column_stride] = if self.right.transposed { [1, depth] } else { [columns, 1] };
        let panels = columns.div_ceil(PANEL);
        pool.rows(&mut packed[..self.packed_len()], depth * PANEL, right.len() / 2, |first, band, _| {
            for (out, index) in band.chunks_exact_mut(depth * PANEL).zip(first..) {
                let (matrix, column) = (index / panels, index % panels * PANEL);
                let source = &right[matrix * depth * columns + column * column_stride..];
                pack(source, Nest::line(depth, depth_stride), PANEL.min(columns - column), column_stride, out);
            }
        });
    }

    /// Multiplies `left` by a `packed` right operand.
    pub fn run(&self, isa: Isa, [left, packed]: [&[f32]; 2], finish: Finish<'_>, out: &mut [f32], pool: &mut Pool) {
        let Product { rows, depth, columns, .. } = self.product;
        let (batch, out_len) = (self.left.order.len(), rows.len() * columns);
        let multiply = |index: usize, out: &mut [f32], pool: Option<&mut Pool>| {
            let left = &left[self.left.order[index] * rows.len() * depth.len()..];
            let right = &packed[self.right.order[index] * self.matrix_len()..];
            self.product.run(isa, [left, right], finish.then(None).skip(index * out_len, 0), out, pool);
        };
        if batch < 2 * pool.threads() {
            out.chunks_exact_mut(out_len).enumerate().for_each(|(index, out)| multiply(index, out, Some(pool)));
        } else {
            pool.rows(out, out_len, batch * self.product.nanos(), |first, band, _| {
                band.chunks_exact_mut(out_len).zip(first..).for_each(|(out, index)| multiply(index, out, None));
            });
        }
    }
}
