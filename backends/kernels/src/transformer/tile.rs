//! The float product, for kernels that make one panel of 16 columns at a time.

pub(super) use crate::float::product::PANEL;
use crate::float::product::Product;
use crate::simd::Simd;

/// One row of a panel.
pub(super) type Line = [f32; PANEL];

/// Adds `left × panel` to `sums`, which has a line for each row of `left`. Those rows lie `stride` apart.
#[inline(always)]
pub(super) fn accumulate<S: Simd>(simd: S, left: &[f32], stride: usize, panel: &[Line], sums: &mut [Line]) {
    let product = Product::of_matrices([sums.len(), panel.len(), PANEL], stride, PANEL);
    product.run_here(simd, [left, panel.as_flattened()], sums.as_flattened_mut(), true);
}

/// The vectors of a line. Where one holds it all, both are that one.
#[inline(always)]
pub(super) fn halves<S: Simd>(simd: S, line: &Line) -> [S::F; 2] {
    [simd.load(line), simd.load(&line[PANEL - S::LANES..])]
}
