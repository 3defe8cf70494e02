//! A few rows times a panel of 16 columns: the inner loop of attention and of products with compressed weights.
#![allow(unsafe_code)]

use crate::simd::{Floats, LANES, Simd};

pub(super) const PANEL: usize = 2 * LANES;

/// With two vectors a row, the sums fill 12 of AVX2's 16 registers.
pub(super) const TILE_ROWS: usize = 6;

/// One row of a panel.
pub(super) type Line = [f32; PANEL];

/// Adds `left × panel` to `sums`, which has a line for each row of `left`. Those rows lie `stride` apart.
#[inline(always)]
pub(super) fn accumulate<S: Simd>(simd: S, left: &[f32], stride: usize, panel: &[Line], sums: &mut [Line]) {
    let mut top = 0;
    while top < sums.len() {
        let (left, sums) = (&left[top * stride..], &mut sums[top..]);
        // A tile of under four rows waits on its own sums, so the last rows are shared out evenly.
        top += match sums.len() {
            1 => tile::<S, 1>(simd, left, stride, panel, sums),
            2 => tile::<S, 2>(simd, left, stride, panel, sums),
            3 => tile::<S, 3>(simd, left, stride, panel, sums),
            4 | 7 | 8 => tile::<S, 4>(simd, left, stride, panel, sums),
            5 | 9 | 10 => tile::<S, 5>(simd, left, stride, panel, sums),
            _ => tile::<S, TILE_ROWS>(simd, left, stride, panel, sums),
        };
    }
}

#[inline(always)]
fn tile<S: Simd, const ROWS: usize>(simd: S, left: &[f32], stride: usize, panel: &[Line], out: &mut [Line]) -> usize {
    let mut rows = [left.as_ptr(); ROWS];
    let mut sums = [[simd.splat(0.0); 2]; ROWS];
    for row in 0..ROWS {
        rows[row] = left[row * stride..][..panel.len()].as_ptr();
        sums[row] = halves(simd, &out[row]);
    }
    for (at, line) in panel.iter().enumerate() {
        let [low, high] = halves(simd, line);
        for row in 0..ROWS {
            // SAFETY: each row was cut to the panel's length above.
            let value = simd.splat(unsafe { *rows[row].add(at) });
            sums[row] = [value.mul_add(low, sums[row][0]), value.mul_add(high, sums[row][1])];
        }
    }
    for row in 0..ROWS {
        sums[row][0].store(&mut out[row]);
        sums[row][1].store(&mut out[row][LANES..]);
    }
    ROWS
}

#[inline(always)]
pub(super) fn halves<S: Simd>(simd: S, line: &Line) -> [S::F; 2] {
    [simd.load(line), simd.load(&line[LANES..])]
}
