//! The two ways in which gathers and scatters address single elements or slices.

use super::Gather;
use crate::{OpError, Shape, Tensor, TensorType, contiguous_strides, ensure, for_each_offset};

fn check_integers(indices: &TensorType) -> Result<(), OpError> {
    let is_integer = indices.elem.dtype().is_integer() && !indices.elem.is_quantized();
    ensure!(is_integer, "its indices should be plain integers, but are {}", indices.summary());
    Ok(())
}

/// The shape that is addressed when each index replaces one element's place along `axis`.
pub(super) fn element_shape(data: &TensorType, indices: &TensorType, axis: usize) -> Result<Shape, OpError> {
    check_integers(indices)?;
    data.dim(axis)?;
    let fits = |other: usize| data.shape[other].fixed().zip(indices.shape[other].fixed()).is_none_or(|(a, b)| b <= a);
    let is_valid = data.rank() == indices.rank() && (0..data.rank()).all(|other| other == axis || fits(other));
    ensure!(is_valid, "the indices {} do not fit the data {}", indices.shape_text(), data.shape_text());
    Ok(indices.shape.clone())
}

/// The flat offsets that go with [`element_shape`].
pub(super) fn element_offsets(shape: &[usize], indices: &Tensor, axis: usize) -> Result<Vec<usize>, OpError> {
    let mut strides = contiguous_strides(shape);
    let step = std::mem::take(&mut strides[axis]) as usize;
    let mut offsets = Vec::with_capacity(indices.len());
    for_each_offset(indices.shape(), 0, &strides, |offset| offsets.push(offset));
    let place = |(offset, index)| Ok(offset + Gather::position(index, shape[axis])? * step);
    offsets.into_iter().zip(indices.to_i64()).map(place).collect()
}

/// The shape that is addressed when each row of `indices` is a place in the leading axes after `batch_axes`.
pub(super) fn slice_shape(data: &TensorType, indices: &TensorType, batch_axes: usize) -> Result<Shape, OpError> {
    check_integers(indices)?;
    let misfit = || format!("the indices {} do not fit the data {}", indices.shape_text(), data.shape_text());
    let (depth, rows) = indices.shape.split_last().ok_or_else(|| OpError::Invalid(misfit()))?;
    let depth =
        depth.fixed().filter(|&depth| depth > 0 && batch_axes <= rows.len() && batch_axes + depth <= data.rank());
    let depth = depth.ok_or_else(|| OpError::Invalid(misfit()))?;
    ensure!(rows.iter().zip(&data.shape).take(batch_axes).all(|(a, b)| a.may_equal(b)), "{}", misfit());
    Ok(rows.iter().chain(&data.shape[batch_axes + depth..]).cloned().collect())
}

/// The flat offsets that go with [`slice_shape`].
pub(super) fn slice_offsets(shape: &[usize], indices: &Tensor, batch_axes: usize) -> Result<Vec<usize>, OpError> {
    let depth = indices.shape()[indices.rank() - 1];
    let rows_per_batch: usize = indices.shape()[batch_axes..indices.rank() - 1].iter().product();
    let run: usize = shape[batch_axes + depth..].iter().product();
    let mut offsets = Vec::new();
    for (row, place) in indices.to_i64().chunks(depth).enumerate() {
        let mut start = row / rows_per_batch;
        for (&index, &size) in place.iter().zip(&shape[batch_axes..]) {
            start = start * size + Gather::position(index, size)?;
        }
        offsets.extend(start * run..(start + 1) * run);
    }
    Ok(offsets)
}
