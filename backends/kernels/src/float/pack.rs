//! The right operand of a product, rearranged in the order in which the kernel reads it.

use super::product::{Nest, PANEL};

/// The floats that [`pack`] writes.
pub(crate) fn packed_len(depth: usize, columns: usize) -> usize {
    depth * columns.next_multiple_of(PANEL)
}

/// Writes `out[panel][k][j] = source[depth[k] + (panel * PANEL + j) * column_stride]`, and zeros past the last column.
pub(crate) fn pack(source: &[f32], depth: Nest, columns: usize, column_stride: usize, out: &mut [f32]) {
    if depth.len() == 0 {
        return;
    }
    let panels = out[..packed_len(depth.len(), columns)].chunks_exact_mut(depth.len() * PANEL);
    for (panel, first) in panels.zip((0..columns).step_by(PANEL)) {
        let (width, source) = (PANEL.min(columns - first), &source[first * column_stride..]);
        let mut cursor = depth.cursor(0);
        for row in panel.as_chunks_mut::<PANEL>().0 {
            let source = &source[cursor.offset..];
            if width == PANEL && column_stride == 1 {
                row.copy_from_slice(&source[..PANEL]);
            } else {
                *row = [0.0; PANEL];
                row[..width].iter_mut().enumerate().for_each(|(j, x)| *x = source[j * column_stride]);
            }
            cursor.advance(&depth);
        }
    }
}
