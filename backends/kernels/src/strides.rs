//! Walks over a tensor through strides.

/// The most axes that a walk may have once neighbouring ones are merged.
const MAX_RANK: usize = 8;

/// Nested loops that give an offset into each of `N` tensors.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Walk<const N: usize> {
    /// The outermost first. There is at least one.
    pub axes: Vec<Axis<N>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Axis<const N: usize> {
    pub count: usize,
    pub strides: [isize; N],
}

/// A place in a [`Walk`].
pub(crate) struct Place<const N: usize> {
    pub index: [usize; MAX_RANK],
    pub offsets: [isize; N],
}

impl<const N: usize> Walk<N> {
    /// Merges what axes it can; `None` if too many are left.
    pub(crate) fn new(axes: impl IntoIterator<Item = Axis<N>>) -> Option<Self> {
        let mut merged: Vec<Axis<N>> = Vec::new();
        for axis in axes.into_iter().filter(|axis| axis.count != 1) {
            match merged.last_mut() {
                Some(outer) if outer.strides == axis.strides.map(|stride| stride * axis.count as isize) => {
                    *outer = Axis { count: outer.count * axis.count, ..axis };
                }
                _ => merged.push(axis),
            }
        }
        if merged.is_empty() {
            merged.push(Axis { count: 1, strides: [1; N] });
        }
        (merged.len() <= MAX_RANK).then_some(Self { axes: merged })
    }
}

impl<const N: usize> Place<N> {
    /// The place that `axes` reach after `steps` steps.
    #[inline(always)]
    pub(crate) fn after(axes: &[Axis<N>], mut steps: usize) -> Self {
        let mut place = Self { index: [0; MAX_RANK], offsets: [0; N] };
        for (index, axis) in place.index.iter_mut().zip(axes).rev() {
            if steps == 0 {
                break;
            }
            (*index, steps) = (steps % axis.count, steps / axis.count);
            for (offset, stride) in place.offsets.iter_mut().zip(axis.strides) {
                *offset += *index as isize * stride;
            }
        }
        place
    }

    /// Takes one step; after the last comes the first.
    #[inline(always)]
    pub(crate) fn advance(&mut self, axes: &[Axis<N>]) {
        for (index, axis) in self.index.iter_mut().zip(axes).rev() {
            let wraps = *index + 1 == axis.count;
            let steps = if wraps { -(*index as isize) } else { 1 };
            *index = index.wrapping_add_signed(steps);
            for (offset, stride) in self.offsets.iter_mut().zip(axis.strides) {
                *offset += steps * stride;
            }
            if !wraps {
                break;
            }
        }
    }
}

/// The distances between neighbours along each axis of a row-major tensor.
pub fn row_major_strides(shape: &[usize]) -> Vec<isize> {
    let mut strides = vec![1; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis] as isize;
    }
    strides
}

/// The strides with which a row-major tensor of `shape` is read when it is broadcast to `rank` axes.
pub fn broadcast_strides(shape: &[usize], rank: usize) -> Vec<isize> {
    let own = row_major_strides(shape).into_iter().zip(shape).map(|(stride, &len)| if len == 1 { 0 } else { stride });
    std::iter::repeat_n(0, rank - shape.len()).chain(own).collect()
}
