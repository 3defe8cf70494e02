//! How close an output is to its reference, by a measure that offsets, units and fillers cannot fool.
//!
//! Plain SQNR counts an offset as signal, and lets the largest values of a tensor drown the rest. So each column or
//! channel is also judged against its own spread, and the worst of them speaks for the output.

mod parts;
mod sums;

use qcc_ir::ops::{Binary, BinaryKind};
use qcc_ir::{Graph, Role, Value};
use serde::{Deserialize, Serialize};
use sums::Cell;

/// An output counts as close to float from this many decibels: its noise is then a tenth of its signal or less.
pub(crate) const CLOSE_DB: f64 = 20.0;
/// Below this, its noise is a third of its signal or more, and it counts as broken.
pub(crate) const BROKEN_DB: f64 = 10.0;

/// Of a list, such as a detector's, this percentage of the entries must be found by both models. Those that score near
/// the threshold or near a neighbour come and go with any noise.
pub(crate) const LEAST_MATCHED: f64 = 70.0;

/// An inner axis longer than this runs over places or time, not over kinds of value.
const MAX_INNER_PARTS: usize = 16;
/// The same for the first or last axis of a matrix or an image, where the channels are.
const MAX_OUTER_PARTS: usize = 512;
/// The same for the only axis of a vector.
const MAX_COLUMNS: usize = 4096;

/// The part of an output that is furthest from its reference.
#[derive(Clone, Debug)]
pub(crate) struct WorstPart {
    pub db: f64,
    /// Such as `column 3`.
    pub name: String,
}

/// Sums for each column or channel of one output, over some samples.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Closeness {
    whole: Cell,
    /// For each axis, a cell for each index. It is empty for an axis that is not judged.
    axes: Vec<Vec<Cell>>,
    samples: usize,
}

impl Closeness {
    /// The sums of one sample. With `has_rows`, axis 0 counts samples and is not judged.
    pub fn of(shape: &[usize], has_rows: bool, values: &[f32], reference: &[f32]) -> Self {
        let long: Vec<_> = (usize::from(has_rows)..shape.len()).filter(|&axis| shape[axis] > 1).collect();
        let mut axes = vec![Vec::new(); shape.len()];
        for &axis in &long {
            let most = match long[..] {
                [_] => MAX_COLUMNS,
                [first, .., last] if axis == first || axis == last => MAX_OUTER_PARTS,
                _ => MAX_INNER_PARTS,
            };
            if shape[axis] <= most {
                axes[axis] = cells_along(shape[axis], shape[axis + 1..].iter().product(), values, reference);
            }
        }
        let mut whole = Cell::default();
        match axes.iter().find(|cells| !cells.is_empty()) {
            Some(cells) => cells.iter().for_each(|cell| whole.merge(cell)),
            None => whole.add(values, reference),
        }
        Self { whole, axes, samples: 1 }
    }

    /// The same sums, to show the spreads but not the noise.
    pub fn only_for_spreads(mut self) -> Self {
        self.whole.forget_comparison();
        self.axes.iter_mut().flatten().for_each(Cell::forget_comparison);
        self
    }

    pub fn merge(&mut self, other: Self) {
        if self.samples == 0 {
            *self = other;
            return;
        }
        if other.samples == 0 {
            return;
        }
        self.samples += other.samples;
        self.whole.merge(&other.whole);
        if self.axes.len() != other.axes.len() {
            self.axes.clear();
        }
        for (own, other) in self.axes.iter_mut().zip(&other.axes) {
            // An axis whose length varies has no fixed columns.
            if own.len() != other.len() {
                own.clear();
            }
            own.iter_mut().zip(other).for_each(|(own, other)| own.merge(other));
        }
    }

    /// The worst part, if the samples are enough to judge any.
    pub fn worst_part(&self, may_hold_probabilities: bool) -> Option<WorstPart> {
        let columns = self.axes.iter().map(Vec::len).max().unwrap_or(0);
        let mut judged = parts::judge_whole(&self.whole, columns, may_hold_probabilities);
        for (axis, cells) in self.axes.iter().enumerate() {
            let name = |indices: &[usize]| part_name(indices, axis, axis + 1 == self.axes.len());
            judged.extend(parts::judge_axis(cells, may_hold_probabilities, name));
        }
        judged.into_iter().min_by(|a, b| a.db.total_cmp(&b.db))
    }

    /// Whether the columns differ far more from each other than from sample to sample, as no classes' scores do.
    pub fn has_columns_in_fixed_order(&self) -> bool {
        self.axes.iter().any(|cells| parts::are_in_fixed_order(cells))
    }
}

fn cells_along(len: usize, inner: usize, values: &[f32], reference: &[f32]) -> Vec<Cell> {
    let mut cells = vec![Cell::default(); len];
    let runs = values.chunks(inner.max(1)).zip(reference.chunks(inner.max(1)));
    for (index, (values, reference)) in (0..len).cycle().zip(runs) {
        cells[index].add(values, reference);
    }
    cells
}

fn part_name(indices: &[usize], axis: usize, is_last: bool) -> String {
    const SHOWN: usize = 4;
    let shown: Vec<_> = indices.iter().take(SHOWN).map(usize::to_string).collect();
    let mut list = shown.join(", ");
    if indices.len() > SHOWN {
        list += &format!(" and {} more", indices.len() - SHOWN);
    }
    let plural = if indices.len() > 1 { "s" } else { "" };
    if is_last { format!("column{plural} {list}") } else { format!("channel{plural} {list} of axis {axis}") }
}

/// Whether some of the values come from a sigmoid, a softmax or a division, and are only moved after that.
pub(crate) fn may_hold_probabilities(graph: &Graph, output: Value) -> bool {
    let mut seen = std::collections::HashSet::new();
    let mut waiting = vec![output];
    while let Some(value) = waiting.pop() {
        let node = &graph[value.node()];
        let divides = node.op_as::<Binary>().is_some_and(|op| op.kind == BinaryKind::Div)
            && node.operand(1).is_some_and(|divisor| graph.constant(divisor).is_none());
        match node.op().role() {
            Role::Bounded { min: 0.0, max: 1.0 } => return true,
            _ if divides => return true,
            role if node.is::<qcc_ir::ops::Cast>()
                || qcc_ir::flat::is_marker(node)
                || matches!(role, Role::MovesValues | Role::JoinsValues | Role::Converts) =>
            {
                waiting.extend(node.present_operands().filter(|&operand| seen.insert(operand)));
            }
            _ => {}
        }
    }
    false
}

#[cfg(test)]
mod tests;
