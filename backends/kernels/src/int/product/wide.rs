//! The product for codes of 16 bits, whose sums pass 32. It is taken in `f64`, which holds each of them exactly.

use std::ops::Range;

use bytemuck::cast_slice;

use super::Product;
use crate::Storage;
use crate::int::Codes;
use crate::int::store::{Block, Sink};
use crate::pool::Scratch;
use crate::simd::Simd;

/// The rows and the columns of a tile.
const ROWS: usize = 4;
const COLUMNS: usize = 8;

/// Up to this depth, no sum of products below 2³² reaches 2⁵³.
pub(super) const MOST_DEPTH: usize = 1 << 21;

/// Writes the distance from the zero point of each code in `range`.
#[inline(never)]
fn centre(bytes: &[u8], codes: Codes, range: Range<usize>, out: &mut [f64]) {
    fn typed<T: Copy + Into<i32>>(values: &[T], zero: i32, out: &mut [f64]) {
        out.iter_mut().zip(values).for_each(|(out, &value)| *out = f64::from(value.into() - zero));
    }
    match codes.storage {
        Storage::U8 => typed(&bytes[range], codes.zero, out),
        Storage::I8 => typed(&cast_slice::<_, i8>(bytes)[range], codes.zero, out),
        Storage::U16 => typed(&cast_slice::<_, u16>(bytes)[range], codes.zero, out),
        _ => typed(&cast_slice::<_, i16>(bytes)[range], codes.zero, out),
    }
}

/// # Safety
/// Nothing else may use these rows of `sink` meanwhile.
#[inline(always)]
pub(super) unsafe fn work_wide<S: Simd>(
    _: S,
    product: &Product,
    [a, b]: [&[u8]; 2],
    all_rows: Range<usize>,
    sink: &Sink<'_>,
    scratch: &mut Scratch,
) {
    let ([rows, depth, columns], [(a_matrices, a_codes), (b_matrices, b_codes)]) = (product.size, &product.operands);
    let padded = columns.next_multiple_of(COLUMNS);
    let lens = [depth * columns, depth * padded, ROWS * depth, ROWS * padded];
    let mut carver = scratch.carve(lens.map(Scratch::bytes_for::<f64>).iter().sum());
    let [matrix, panels, x] = [0, 1, 2].map(|index| carver.take::<f64>(lens[index]));
    let (panels, sums) = (panels.as_chunks_mut::<COLUMNS>().0, carver.take::<i64>(lens[3]));
    let [along, across] = if b_matrices.transposed { [1, depth] } else { [columns, 1] };
    panels.fill([0.0; COLUMNS]);
    x.fill(0.0);
    let mut packed = None;
    for index in all_rows.start / rows..all_rows.end.div_ceil(rows) {
        let right = b_matrices.order[index];
        if packed.replace(right) != Some(right) {
            centre(b, *b_codes, right * matrix.len()..(right + 1) * matrix.len(), matrix);
            for column in 0..columns {
                for (step, line) in panels[column / COLUMNS * depth..][..depth].iter_mut().enumerate() {
                    line[column % COLUMNS] = matrix[step * along + column * across];
                }
            }
        }
        let own = all_rows.start.max(index * rows)..all_rows.end.min((index + 1) * rows);
        for top in own.clone().step_by(ROWS) {
            let (first, height) = (a_matrices.order[index] * rows + top - index * rows, ROWS.min(own.end - top));
            centre(a, *a_codes, first * depth..(first + height) * depth, x);
            for (panel, left) in panels.chunks_exact(depth).zip((0..).step_by(COLUMNS)) {
                for (row, tile) in tile(x, panel).iter().enumerate() {
                    let sums = sums[row * padded + left..].iter_mut().zip(&product.bias[left..columns]);
                    sums.zip(tile).for_each(|((sum, bias), &own)| *sum = bias.wrapping_add(own as i64));
                }
            }
            // SAFETY: the caller owns these rows.
            unsafe { sink.write_wide(&Block { rows: top..top + height, columns: 0..columns, stride: padded }, sums) };
        }
    }
}

#[inline(always)]
fn tile(x: &[f64], panel: &[[f64; COLUMNS]]) -> [[f64; COLUMNS]; ROWS] {
    let mut sums = [[0.0; COLUMNS]; ROWS];
    for (step, line) in panel.iter().enumerate() {
        for (row, sums) in sums.iter_mut().enumerate() {
            let value = x[row * panel.len() + step];
            for column in 0..COLUMNS {
                sums[column] += value * line[column];
            }
        }
    }
    sums
}
