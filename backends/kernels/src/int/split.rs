//! Sharing a product among threads.

use std::ops::Range;

use crate::pool::Pool;

/// Part `index` of `0..len` cut evenly into `parts`, at multiples of `unit`.
pub(super) fn part(len: usize, unit: usize, parts: usize, index: usize) -> Range<usize> {
    let bound = |index: usize| len.min(len.div_ceil(unit) * index / parts * unit);
    bound(index)..bound(index + 1)
}

/// `range` in even pieces of at most about `most`, at multiples of `unit` from its start.
pub(super) fn pieces(range: Range<usize>, unit: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    let parts = range.len().div_ceil(most.next_multiple_of(unit));
    (0..parts).map(move |index| {
        let piece = part(range.len(), unit, parts, index);
        range.start + piece.start..range.start + piece.end
    })
}

/// A product of `rows` rows and `blocks` blocks of columns, cut into tasks.
pub(super) struct Split {
    rows: usize,
    unit: usize,
    blocks: usize,
    row_parts: usize,
    column_parts: usize,
}

impl Split {
    /// Cuts rows at multiples of `unit`, for a product that takes one thread `nanos` nanoseconds.
    pub fn new(pool: &Pool, nanos: usize, rows: usize, unit: usize, blocks: usize) -> Self {
        /// Each task reads its weights and prepares its rows anew, which costs about this many rows and blocks.
        const OVERHEAD: [f32; 2] = [6.0, 0.15];
        /// Tasks beyond one a thread only even out delays, so they must be long enough to cost nothing.
        const ROWS_OF_A_SPARE_TASK: usize = 192;

        let tasks = pool.tasks_for(nanos);
        let threads = tasks.min(pool.threads());
        let time = |row_parts: usize| {
            let rows = (rows.div_ceil(unit).div_ceil(row_parts) * unit).min(rows);
            (rows as f32 + OVERHEAD[0]) * (blocks.div_ceil(threads / row_parts) as f32 + OVERHEAD[1])
        };
        let choices = (1..=threads).rev().filter(|parts| threads.is_multiple_of(*parts));
        let row_parts = choices.min_by(|&a, &b| time(a).total_cmp(&time(b))).expect("1 divides everything");
        let column_parts = (threads / row_parts).min(blocks);
        let spare = (rows / row_parts / ROWS_OF_A_SPARE_TASK).clamp(1, tasks / threads);
        Self { rows, unit, blocks, row_parts: (row_parts * spare).min(rows.div_ceil(unit)), column_parts }
    }

    pub fn tasks(&self) -> usize {
        self.row_parts * self.column_parts
    }

    /// The rows and the blocks of a task. Neither is empty, and no two tasks share a row's block.
    pub fn task(&self, task: usize) -> (Range<usize>, Range<usize>) {
        let rows = part(self.rows, self.unit, self.row_parts, task / self.column_parts);
        (rows, part(self.blocks, 1, self.column_parts, task % self.column_parts))
    }
}
