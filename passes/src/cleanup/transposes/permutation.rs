//! Arithmetic on permutations and shapes. As in `Transpose`, the result's axis `i` is the operand's axis `perm[i]`.

use qcc_ir::ops::{Extent, Reshape, Transpose};
use qcc_ir::{Dim, Shape, TensorType};

/// The permutation that does `first` and then `second`.
pub(crate) fn compose(first: &[usize], second: &[usize]) -> Vec<usize> {
    second.iter().map(|&axis| first[axis]).collect()
}

pub(crate) fn inverse(perm: &[usize]) -> Vec<usize> {
    Transpose::new(perm).inverse().perm
}

/// Whether the two types are certainly one.
pub(crate) fn is_same_type(a: &TensorType, b: &TensorType) -> bool {
    a.is_compatible(b) && a.shape.iter().zip(&b.shape).all(|(a, b)| a.must_equal(b))
}

/// The reshape from one type to another, if it needs no shape operand and takes the grid along.
pub(crate) fn reshape_to(from: &TensorType, to: &TensorType) -> Option<Reshape> {
    let keeps_grid = from.reshaped(to.shape.clone()).is_ok_and(|reshaped| reshaped.elem == to.elem);
    Reshape::between(&from.shape, &to.shape).filter(|_| keeps_grid)
}

/// The reshape that a transpose of `ty` is, if it moves only axes of size 1.
pub(crate) fn as_reshape(ty: &TensorType, perm: &[usize]) -> Option<Reshape> {
    let moves_nothing = perm.iter().filter(|&&axis| !ty.shape[axis].is(1)).is_sorted();
    let extent = |&axis: &usize| ty.shape[axis].fixed().map_or(Extent::Axis(axis), Extent::Fixed);
    (moves_nothing && ty.check_movable().is_ok()).then(|| Reshape::new(perm.iter().map(extent)))
}

/// The shape and permutation with which `reshape(transpose(x, perm), to)` is `transpose(reshape(x, shape), permutation)`.
///
/// There are such if the reshape only splits and merges axes that the transpose keeps side by side.
pub(crate) fn reshape_first(x: &[Dim], perm: &[usize], to: &[Dim]) -> Option<(Shape, Vec<usize>)> {
    // Each run of axes that stay side by side: where it starts in `x`, and its size.
    let (mut runs, mut previous): (Vec<(usize, Dim)>, Option<usize>) = (Vec::new(), None);
    for &axis in perm.iter().filter(|&&axis| !x[axis].is(1)) {
        let follows = previous.is_some_and(|previous| previous < axis && x[previous + 1..axis].iter().all(|d| d.is(1)));
        match runs.last_mut() {
            Some((_, size)) if follows => *size = size.times(&x[axis]),
            _ => runs.push((axis, x[axis].clone())),
        }
        previous = Some(axis);
    }
    // For each axis of `to`, the start of its run. Leading axes of size 1 stay in front.
    let (mut runs, mut starts) = (runs.into_iter(), Vec::new());
    let (mut start, mut left) = (None, Dim::from(1));
    for dim in to {
        if left.is(1) && !dim.is(1) {
            (start, left) = runs.next().map(|(start, size)| (Some(start), size))?;
        }
        left = left.divided_by(dim);
        starts.push(start);
    }
    if !left.is(1) || runs.next().is_some() {
        return None;
    }
    let mut order: Vec<_> = (0..to.len()).collect();
    order.sort_by_key(|&axis| starts[axis]);
    Some((order.iter().map(|&axis| to[axis].clone()).collect(), inverse(&order)))
}

/// The permutation with which `transpose(reshape(x, _), perm)`, of shape `to`, is `reshape(transpose(x, permutation), to)`,
/// and the shape between those two.
pub(crate) fn transpose_first(x: &[Dim], perm: &[usize], to: &[Dim]) -> Option<(Vec<usize>, Shape)> {
    // Read backwards, from `to` to `x`, it is the other case.
    reshape_first(to, &inverse(perm), x).map(|(shape, back)| (inverse(&back), shape))
}
