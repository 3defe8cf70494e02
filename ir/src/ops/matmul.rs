//! `matmul`.

use std::sync::Arc;

use super::products;
use crate::{
    Backward, Call, Clamp, Error, Gradients, OpError, OperandRole, Operator, Role, Signature, Tensor, TensorType,
    Tensors, Types, attributes, broadcast_shapes, ensure,
};

/// The matrix product of `a, b, bias?`. Leading axes broadcast. `b` has at least two axes; `a` may be a vector.
///
/// The integer form is [`Conv`](super::Conv)'s.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct MatMul {
    /// Whether `b` is `[.., columns, depth]` rather than `[.., depth, columns]`.
    pub transpose_b: bool,
    /// The fused activation.
    pub clamp: Clamp,
}

attributes!(MatMul { transpose_b, clamp });

impl MatMul {
    /// A product with no fused activation.
    pub fn new(transpose_b: bool) -> Self {
        Self { transpose_b, clamp: Clamp::NONE }
    }

    /// The same with another fused activation.
    pub fn with_clamp(&self, clamp: Clamp) -> Self {
        Self { clamp, ..self.clone() }
    }

    /// The axes of a `b` of `rank` axes that hold the depth and the columns.
    pub fn b_axes(&self, rank: usize) -> [usize; 2] {
        let [first, second] = [2, 1].map(|back| rank.saturating_sub(back));
        if self.transpose_b { [second, first] } else { [first, second] }
    }
}

impl Operator for MatMul {
    fn name(&self) -> &'static str {
        "matmul"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let (a, b) = (signature.ty(0)?, signature.ty(1)?);
        ensure!(
            a.rank() >= 1 && b.rank() >= 2,
            "{} and {} have too few axes to multiply",
            a.shape_text(),
            b.shape_text()
        );
        let [depth_axis, column_axis] = self.b_axes(b.rank());
        b.shape[depth_axis].unify(&a.shape[a.rank() - 1], "the first operand's last axis")?;
        let (a_batch, rows) = a.shape[..a.rank() - 1].split_at(a.rank().saturating_sub(2));
        let mut shape = broadcast_shapes(a_batch, &b.shape[..b.rank() - 2])?;
        shape.extend(rows.iter().chain([&b.shape[column_axis]]).cloned());
        Ok(vec![TensorType::new(products::result_elem(signature, Some(column_axis), &b.shape[column_axis])?, shape)])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let (a, b, shape) = (call.operand(0)?, call.operand(1)?, call.shape());
        let [depth_axis, column_axis] = self.b_axes(b.rank());
        let (depth, columns) = (b.shape()[depth_axis], b.shape()[column_axis]);
        let rows = a.rank().checked_sub(2).map_or(1, |axis| a.shape()[axis]);
        let batch = &shape[..shape.len() - a.rank().min(2)];
        let matrix_indices = |x: &Tensor| {
            let own = &x.shape()[..x.rank().saturating_sub(2)];
            let indices = Tensor::from_vec(own, (0..own.iter().product::<usize>() as i64).collect());
            indices.broadcast_to(batch).map(|indices| indices.to_i64())
        };
        let perm: Vec<_> = (0..b.rank() - 2).chain([column_axis, depth_axis]).collect();
        let (a_values, b_values) = (a.centered(), b.transposed(&perm)?.centered());
        let mut sums = Vec::with_capacity(shape.iter().product());
        for (i, j) in matrix_indices(a)?.into_iter().zip(matrix_indices(b)?) {
            for row in i as usize * rows..(i as usize + 1) * rows {
                let row = &a_values[row * depth..][..depth];
                let columns = j as usize * columns..(j as usize + 1) * columns;
                sums.extend(columns.map(|column| products::dot(row, &b_values[column * depth..][..depth])));
            }
        }
        products::finish(call, sums, self.clamp)
    }

    fn fused_clamp(&self) -> Option<Clamp> {
        Some(self.clamp)
    }

    fn with_fused_clamp(&self, clamp: Clamp) -> Option<Arc<dyn Operator>> {
        Some(Arc::new(self.with_clamp(clamp)))
    }

    fn role(&self) -> Role {
        Role::Arithmetic
    }

    fn operand_role(&self, index: usize, ty: &TensorType) -> OperandRole {
        products::operand_role(index, Some(self.b_axes(ty.rank())[1]))
    }

    fn gradient(&self, b: &Backward<'_>) -> Result<Option<Gradients>, Error> {
        let (left, right, mut dy) = (b.operand(0)?, b.operand(1)?, b.gradient());
        let (shape, right_shape) = (b.shape(left)?, b.shape(right)?);
        let [depth, columns] = self.b_axes(right_shape.len()).map(|axis| right_shape[axis]);
        let mut rows = left;
        // One matrix on the right makes one product of the whole batch, and a vector on the left is one row.
        if right_shape.len() == 2 || shape.len() == 1 {
            let (count, batch) = (shape[..shape.len() - 1].iter().product(), &right_shape[..right_shape.len() - 2]);
            rows = b.reshape(left, &[count, depth])?;
            dy = b.reshape(dy, &[batch, &[count, columns]].concat())?;
        }
        let d_rows = b.sum_to(b.node(Self::new(!self.transpose_b), &[dy, right])?, &b.shape(rows)?)?;
        let (first, second) = if self.transpose_b { (dy, rows) } else { (rows, dy) };
        let last = b.shape(first)?.len() - 1;
        let d_right = b.node(Self::new(false), &[b.swap_axes(first, last - 1, last)?, second])?;
        b.summed([b.reshape(d_rows, &shape)?, d_right, dy])
    }
}
