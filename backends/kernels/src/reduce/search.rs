//! The position of the extreme along the middle axis of `[outer, len, inner]`.

use bytemuck::cast_slice;

use super::{Number, for_storage};
use crate::Storage;

/// A search for the greatest or the least value. NaN never wins, unless it comes first.
#[derive(Clone, Copy, Debug)]
pub struct Search {
    /// How the values are stored.
    pub storage: Storage,
    /// The length of the axis that is searched, and of the ones after it.
    pub sizes: [usize; 2],
    /// Whether the least value wins.
    pub smallest: bool,
    /// Whether the last of equal values wins, rather than the first.
    pub last: bool,
}

impl Search {
    /// Calls `found(line, position)` for each line of `values`.
    pub fn run(&self, values: &[u8], found: &mut dyn FnMut(usize, usize)) {
        for_storage!(self.storage, typed(self, values, found));
    }
}

fn typed<T: Number>(search: &Search, values: &[u8], found: &mut dyn FnMut(usize, usize)) {
    let Search { sizes: [len, inner], smallest, last, .. } = *search;
    for (outer, plane) in cast_slice::<u8, T>(values).chunks_exact(len * inner).enumerate() {
        for line in 0..inner {
            let (mut best, mut position) = (plane[line], 0);
            for (index, &value) in plane[line..].iter().step_by(inner).enumerate() {
                if (if smallest { value < best } else { value > best }) || (last && value == best) {
                    (best, position) = (value, index);
                }
            }
            found(outer * inner + line, position);
        }
    }
}
