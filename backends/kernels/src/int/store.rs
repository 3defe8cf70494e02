//! Turns blocks of exact sums into results.
#![allow(unsafe_code)]

mod fast;
mod requantize;
mod scaled_rows;

use std::marker::PhantomData;
use std::ops::Range;

pub use requantize::Requantizer;
pub use scaled_rows::ScaledRows;

use crate::simd::{Floats, Simd};

/// An exact sum.
trait Sum: Copy + Into<i64> {
    /// Writes `f32(sum) · multiplier` for each of `sums`.
    fn scale<S: Simd>(simd: S, sums: &[Self], multipliers: &[f32], out: &mut [f32]);
}

impl Sum for i32 {
    /// `multipliers` must go on to the end of a vector.
    #[inline(always)]
    fn scale<S: Simd>(simd: S, sums: &[i32], multipliers: &[f32], out: &mut [f32]) {
        let whole = sums.len() / S::LANES * S::LANES;
        let vectors = sums.chunks_exact(S::LANES).zip(multipliers.chunks_exact(S::LANES));
        for (out, (sums, multipliers)) in out.chunks_exact_mut(S::LANES).zip(vectors) {
            (simd.to_floats(simd.load_ints(sums)) * simd.load(multipliers)).store(out);
        }
        if whole < sums.len() {
            let scaled = simd.to_floats(simd.load_ints_part(&sums[whole..])) * simd.load(&multipliers[whole..]);
            simd.store_part(scaled, &mut out[whole..]);
        }
    }
}

impl Sum for i64 {
    #[inline(never)]
    fn scale<S: Simd>(_: S, sums: &[i64], multipliers: &[f32], out: &mut [f32]) {
        for ((out, &sum), multiplier) in out.iter_mut().zip(sums).zip(multipliers) {
            *out = sum as f32 * multiplier;
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Store<'a> {
    /// With the residual's bytes, if there is one.
    Requantized(&'a Requantizer, &'a [u8]),
    ScaledRows(&'a ScaledRows<'a>, crate::Isa),
}

/// The place of some sums in the result, whose rows are pixels and whose columns are channels.
pub(super) struct Block {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    /// The distance between rows of the sums.
    pub stride: usize,
}

/// Neighbouring results: part of a row, or whole rows.
struct Run<'a, T> {
    row: usize,
    column: usize,
    /// The index of the first in the whole result.
    at: usize,
    sums: &'a [T],
    out: &'a mut [u8],
}

/// The runs of a block, with sole access to their results. All are within bounds.
struct Runs<'a, T> {
    count: usize,
    len: usize,
    /// The first run's row, column and index in the whole result.
    row: usize,
    column: usize,
    at: usize,
    /// The columns of the whole result.
    width: usize,
    sums: &'a [T],
    stride: usize,
    /// The first run's results.
    out: *mut u8,
    element_size: usize,
}

impl<T> Runs<'_, T> {
    /// Makes one run of whole rows that have no gaps between them.
    fn joined(self) -> Self {
        let adjoin = self.len == self.width && self.stride == self.width;
        if adjoin { Self { count: 1, len: self.count * self.len, ..self } } else { self }
    }
}

impl<'a, T> Iterator for Runs<'a, T> {
    type Item = Run<'a, T>;

    #[inline(always)]
    fn next(&mut self) -> Option<Run<'a, T>> {
        self.count = self.count.checked_sub(1)?;
        // SAFETY: the run is within bounds, and is given out once.
        let out = unsafe { std::slice::from_raw_parts_mut(self.out, self.len * self.element_size) };
        let run = Run { row: self.row, column: self.column, at: self.at, sums: &self.sums[..self.len], out };
        (self.row, self.at) = (self.row + 1, self.at + self.width);
        self.sums = self.sums.get(self.stride..).unwrap_or_default();
        self.out = self.out.wrapping_add(self.width * self.element_size);
        Some(run)
    }
}

/// A result that several threads write.
pub(super) struct Sink<'a> {
    store: Store<'a>,
    size: [usize; 2],
    element_size: usize,
    out: *mut u8,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: writing is unsafe, and the writer promises to be alone in its block.
unsafe impl Sync for Sink<'_> {}

impl<'a> Sink<'a> {
    pub fn new(store: Store<'a>, size: [usize; 2], out: &'a mut [u8]) -> Self {
        let element_size = match store {
            Store::Requantized(requantizer, residual) => requantizer.check(size, residual),
            Store::ScaledRows(..) => size_of::<f32>(),
        };
        assert_eq!(out.len(), size[0] * size[1] * element_size);
        Self { store, size, element_size, out: out.as_mut_ptr(), borrow: PhantomData }
    }

    /// Stores a block. `sums` is used up.
    ///
    /// # Safety
    /// Nothing else may use the block meanwhile.
    #[inline(never)]
    pub unsafe fn write(&self, mut block: Block, sums: &mut [i32]) {
        let columns = block.columns.len();
        if columns == self.size[1] && block.stride != columns && columns < 16 {
            close_gaps(sums, block.rows.len(), columns, block.stride);
            block.stride = columns;
        }
        // SAFETY: the caller's promise is passed on.
        let runs = unsafe { self.runs(&block, sums) };
        match self.store {
            Store::Requantized(requantizer, residual) => requantizer.write(runs, residual),
            Store::ScaledRows(scales, isa) => scales.write(isa, runs),
        }
        // SAFETY: the caller's promise is passed on.
        unsafe { self.look_up(&block) };
    }

    /// # Safety
    /// Nothing else may use the block meanwhile.
    pub unsafe fn write_wide(&self, block: &Block, sums: &[i64]) {
        // SAFETY: the caller's promise is passed on.
        let runs = unsafe { self.runs(block, sums) };
        match self.store {
            Store::Requantized(requantizer, residual) => requantizer.write_plainly(runs, residual),
            Store::ScaledRows(scales, _) => scales.write_wide(runs),
        }
        // SAFETY: the caller's promise is passed on.
        unsafe { self.look_up(block) };
    }

    /// Applies the requantizer's table, if it has one.
    ///
    /// # Safety
    /// Nothing else may use the block meanwhile.
    #[inline(always)]
    unsafe fn look_up(&self, block: &Block) {
        if let Store::Requantized(requantizer, _) = self.store
            && requantizer.has_table()
        {
            let results =
                Block { rows: block.rows.clone(), columns: block.columns.clone(), stride: block.columns.len() };
            // SAFETY: the caller's promise is passed on.
            requantizer.look_up(unsafe { self.runs(&results, &[(); usize::MAX]) }.joined());
        }
    }

    /// # Safety
    /// Nothing else may use the block while the runs live.
    #[inline(always)]
    unsafe fn runs<'b, T>(&'b self, block: &Block, sums: &'b [T]) -> Runs<'b, T> {
        let (&Block { ref rows, ref columns, stride }, [height, width]) = (block, self.size);
        let (count, len, at) = (rows.len(), columns.len(), rows.start * width + columns.start);
        assert!(count > 0 && len > 0 && rows.end <= height && columns.end <= width);
        assert!((count - 1) * stride + len <= sums.len());
        let (out, element_size) = (self.out.wrapping_add(at * self.element_size), self.element_size);
        Runs { count, len, row: rows.start, column: columns.start, at, width, sums, stride, out, element_size }
    }
}

/// Moves rows of fewer than 16 sums together, so that they can be stored in whole vectors.
#[inline(never)]
fn close_gaps(sums: &mut [i32], rows: usize, columns: usize, stride: usize) {
    fn by<const N: usize>(sums: &mut [i32], rows: usize, columns: usize, stride: usize) {
        for row in 1..rows {
            sums.copy_within(row * stride..row * stride + N, row * columns);
        }
    }
    if columns <= 8 { by::<8>(sums, rows, columns, stride) } else { by::<16>(sums, rows, columns, stride) }
}
