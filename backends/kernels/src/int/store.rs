//! Turns blocks of exact sums into results.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
pub(super) mod avx2;
mod requantize;
mod scaled_rows;

use std::marker::PhantomData;
use std::ops::Range;

pub use requantize::Requantizer;
pub use scaled_rows::ScaledRows;

/// An exact sum.
trait Sum: Copy + Into<i64> {
    fn to_f32(self) -> f32;

    /// `f32(self - a * b)`, where the difference fits this type.
    fn less_product(self, a: i32, b: i32) -> f32;
}

macro_rules! sums {
    ($($sum:ty),*) => {$(
        impl Sum for $sum {
            #[inline(always)]
            fn to_f32(self) -> f32 {
                self as f32
            }

            #[inline(always)]
            fn less_product(self, a: i32, b: i32) -> f32 {
                self.wrapping_sub(Self::from(a).wrapping_mul(b.into())) as f32
            }
        }
    )*};
}
sums!(i32, i64);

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
    pub unsafe fn write(&self, mut block: Block, sums: &mut [i32]) {
        let columns = block.columns.len();
        if columns == self.size[1] && block.stride != columns && columns < 16 {
            close_gaps(sums, block.rows.len(), columns, block.stride);
            block.stride = columns;
        }
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match self.store {
                Store::Requantized(requantizer, residual) => requantizer.write(self.runs(&block, sums, true), residual),
                Store::ScaledRows(scales, isa) => scales.write(isa, self.runs(&block, sums, false)),
            }
        }
    }

    /// # Safety
    /// Nothing else may use the block meanwhile.
    pub unsafe fn write_wide(&self, block: &Block, sums: &[i64]) {
        // SAFETY: the caller's promise is passed on.
        let runs = unsafe { self.runs(block, sums, false) };
        match self.store {
            Store::Requantized(requantizer, residual) => requantizer.write_plainly(runs, residual),
            Store::ScaledRows(scales, isa) => scales.write(isa, runs),
        }
    }

    /// For a kernel that stores bytes itself: how to make them, if it takes no more than the fast path.
    #[cfg(target_arch = "x86_64")]
    pub fn plain_bytes(&self) -> Option<(&[f32], avx2::ByteRange)> {
        match self.store {
            Store::Requantized(requantizer, _) => requantizer.plain_bytes(),
            Store::ScaledRows(..) => None,
        }
    }

    /// The bytes of `len` results from index `at` on.
    ///
    /// # Safety
    /// Nothing else may use them while the slice lives.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn bytes(&self, at: usize, len: usize) -> &mut [u8] {
        assert!(at + len <= self.size[0] * self.size[1]);
        // SAFETY: the range is within the result, and the caller is alone in it.
        unsafe { std::slice::from_raw_parts_mut(self.out.add(at * self.element_size), len * self.element_size) }
    }

    /// The rows of a block; with `join`, whole rows without gaps come as one run.
    ///
    /// # Safety
    /// Nothing else may use the block while the runs live.
    #[inline(always)]
    unsafe fn runs<'b, T>(&'b self, block: &Block, sums: &'b [T], join: bool) -> impl Iterator<Item = Run<'b, T>> {
        let (width, stride, top, column) = (self.size[1], block.stride, block.rows.start, block.columns.start);
        let joined = join && block.columns.len() == width && stride == width;
        let (count, len) = if joined { (1, block.rows.len() * width) } else { (block.rows.len(), block.columns.len()) };
        (0..count).map(
            #[inline(always)]
            move |index| {
                let at = (top + index) * width + column;
                // SAFETY: the runs do not overlap, and the caller owns the block.
                let out = unsafe { self.bytes(at, len) };
                Run { row: top + index, column, at, sums: &sums[index * stride..][..len], out }
            },
        )
    }
}

/// Moves rows of fewer than 16 sums together, so that they can be stored in whole vectors.
fn close_gaps(sums: &mut [i32], rows: usize, columns: usize, stride: usize) {
    fn by<const N: usize>(sums: &mut [i32], rows: usize, columns: usize, stride: usize) {
        for row in 1..rows {
            sums.copy_within(row * stride..row * stride + N, row * columns);
        }
    }
    if columns <= 8 { by::<8>(sums, rows, columns, stride) } else { by::<16>(sums, rows, columns, stride) }
}
