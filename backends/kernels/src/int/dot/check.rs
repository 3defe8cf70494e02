//! A kernel's check of itself against plain arithmetic, for instructions that few test machines have.

use super::{Form, Kernel};
use crate::int::panels::Panels;

const DEPTH: usize = 48;

/// Whether `kernel`, which this CPU must be able to run, gives exact sums in every size of tile.
pub(super) fn is_exact(kernel: &'static Kernel) -> bool {
    let rows = 2 * kernel.rows - 1;
    // A third of the values are extreme, so that a step that saturates is found.
    let byte = |index: usize, extreme: u8| if index / 8 % 3 == 1 { extreme } else { (index * 167 + index / 7) as u8 };
    let x: Vec<u8> = (0..rows.next_multiple_of(4) * DEPTH).map(|index| byte(index, 255)).collect();
    let words: Vec<i16> = x.iter().map(|&code| code.into()).collect();
    let bytes = if kernel.form == Form::Words { bytemuck::cast_slice(&words) } else { &x[..] };
    [kernel.lanes, kernel.width()].into_iter().all(|columns| {
        let weight = |index: usize| i16::from(byte(index, 127 + (index / DEPTH % 2) as u8) as i8);
        let weights: Vec<i16> = (0..columns * DEPTH).map(weight).collect();
        let mut panels = Panels::new(kernel, DEPTH, 1, columns);
        panels.push(&weights, |column| column as i32);
        let (mut sums, mut terms) = (vec![0; rows * columns], vec![0; rows.next_multiple_of(4)]);
        let x_rows = panels.row_terms(bytes, DEPTH * kernel.form.size(), rows, &mut terms);
        panels.multiply(0..1, &x_rows, &mut sums, columns);
        sums.iter().enumerate().all(|(index, &sum)| {
            let (row, column) = (index / columns, index % columns);
            let terms = x[row * DEPTH..][..DEPTH].iter().zip(&weights[column * DEPTH..]);
            sum == terms.fold(column as i32, |sum, (&x, &weight)| sum + i32::from(x) * i32::from(weight))
        })
    })
}
