//! Disjoint rectangles of one matrix, for threads to write at the same time.

use std::marker::PhantomData;
use std::ops::Range;

/// Sole access to a rectangle of a row-major matrix.
#[derive(Debug)]
pub struct Tile<'a, T> {
    corner: *mut T,
    stride: usize,
    rows: Range<usize>,
    columns: Range<usize>,
    matrix: PhantomData<&'a mut [T]>,
}

impl<'a, T> Tile<'a, T> {
    /// All of `matrix`, whose rows have `row_len` elements.
    pub fn whole(matrix: &'a mut [T], row_len: usize) -> Self {
        let rows = 0..matrix.len().checked_div(row_len).unwrap_or(0);
        Self { corner: matrix.as_mut_ptr(), stride: row_len, rows, columns: 0..row_len, matrix: PhantomData }
    }

    /// The rows of the matrix that the tile covers.
    pub fn rows(&self) -> Range<usize> {
        self.rows.clone()
    }

    /// The columns of the matrix that the tile covers.
    pub fn columns(&self) -> Range<usize> {
        self.columns.clone()
    }

    /// The distance between the starts of two rows, in elements.
    pub fn stride(&self) -> usize {
        self.stride
    }

    /// The tile's part of one row. `row` counts from the top of the *matrix*, and must lie in [`Self::rows`].
    #[inline]
    pub fn row(&mut self, row: usize) -> &mut [T] {
        assert!(self.rows.contains(&row));
        // SAFETY: the row lies within the rectangle, which nothing else refers to.
        unsafe {
            std::slice::from_raw_parts_mut(self.corner.add((row - self.rows.start) * self.stride), self.columns.len())
        }
    }

    /// The tile's top left element. The pointer may be used only within the rectangle.
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.corner
    }
}

/// A matrix that is cut into numbered tiles.
pub(super) struct Grid<'a, T> {
    whole: Tile<'a, T>,
    size: [usize; 2],
    across: usize,
}

// SAFETY: sharing a grid only lets threads take disjoint tiles, which is like sending each a `&mut [T]`.
unsafe impl<T: Send> Sync for Grid<'_, T> {}

impl<'a, T> Grid<'a, T> {
    pub(super) fn new(matrix: &'a mut [T], row_len: usize, size: [usize; 2]) -> Self {
        assert!(matrix.len().is_multiple_of(row_len), "a matrix has whole rows");
        let size = size.map(|side| side.max(1));
        Self { whole: Tile::whole(matrix, row_len), size, across: row_len.div_ceil(size[1]) }
    }

    pub(super) fn len(&self) -> usize {
        self.whole.rows.len().div_ceil(self.size[0]) * self.across
    }

    /// # Safety
    /// `index` must be below `len()`, and each index may be taken only once.
    pub(super) unsafe fn tile(&self, index: usize) -> Tile<'_, T> {
        let Tile { corner, stride, ref rows, .. } = self.whole;
        let (top, left) = (index / self.across * self.size[0], index % self.across * self.size[1]);
        Tile {
            // SAFETY: the index is in range, so this corner is within the matrix.
            corner: unsafe { corner.add(top * stride + left) },
            stride,
            rows: top..rows.end.min(top.saturating_add(self.size[0])),
            columns: left..stride.min(left.saturating_add(self.size[1])),
            matrix: PhantomData,
        }
    }
}
