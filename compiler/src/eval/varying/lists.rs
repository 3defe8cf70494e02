//! Pairing the entries of two lists, such as the objects that two detectors found.

use qcc_ir::Tensor;
use qcc_ir::diagnostic::{Error, Result};

/// Two entries may be the same one if their values differ by at most this share of their column's size, in every output.
const REACH: f32 = 0.15;
/// Up to this many columns each have a unit of their own, as boxes, scores and classes do.
const FEW_COLUMNS: usize = 16;
/// An entry is looked for among as many of its neighbours as this many operations allow for the whole list.
const BUDGET: usize = 1 << 26;
/// Only this many of the nearest are kept for each entry, since a padded list holds many that are equal.
const CANDIDATES: usize = 8;

/// One output of both models, each with a row for each entry.
pub(super) struct List {
    own: Rows,
    reference: Rows,
    /// What the difference in each column is multiplied by, or nothing for integers, which must be equal.
    weights: Option<Vec<f32>>,
}

struct Rows {
    tensor: Tensor,
    values: Vec<f32>,
    count: usize,
    width: usize,
}

impl Rows {
    /// An axis 0 before `axis` is a batch, whose lists are taken as one.
    fn along(tensor: &Tensor, axis: usize) -> Result<Self> {
        let mut perm: Vec<_> = (0..tensor.rank()).filter(|&other| other != axis).collect();
        perm.insert(axis.min(1), axis);
        let turned = tensor.transposed(&perm).map_err(Error::data)?;
        let (entries, columns) = turned.shape().split_at(axis.min(1) + 1);
        let count = entries.iter().product();
        let width = columns.iter().product();
        Ok(Self { values: turned.to_f32().into_owned(), tensor: turned, count, width })
    }

    fn row(&self, index: usize) -> &[f32] {
        &self.values[index * self.width..][..self.width]
    }

    fn only(&self, rows: impl ExactSizeIterator<Item = usize>) -> Tensor {
        let shape = [rows.len(), self.width];
        let offsets: Vec<_> = rows.flat_map(|row| row * self.width..(row + 1) * self.width).collect();
        match self.tensor.elem().is_float() || self.tensor.elem().is_quantized() {
            true => Tensor::from_vec(&shape, offsets.iter().map(|&offset| self.values[offset]).collect()),
            false => self.tensor.take(&shape, &offsets),
        }
    }

    /// The reciprocal of each column's root mean square.
    fn weights(&self) -> Vec<f32> {
        let mut energies = vec![0.0; self.width];
        for (column, value) in (0..self.width).cycle().zip(&self.values).filter(|(_, value)| value.is_finite()) {
            energies[column] += f64::from(*value).powi(2) / self.count as f64;
        }
        let usual = energies.iter().sum::<f64>() / self.width as f64;
        let weight = |&own: &f64| {
            let energy = if self.width <= FEW_COLUMNS && own > 0.0 { own } else { usual };
            energy.max(f64::from(f32::MIN_POSITIVE)).sqrt().recip() as f32
        };
        energies.iter().map(weight).collect()
    }
}

impl List {
    pub fn new(own: &Tensor, reference: &Tensor, axis: usize) -> Result<Self> {
        let is_real = own.elem().is_float() || own.elem().is_quantized();
        let reference = Rows::along(reference, axis)?;
        Ok(Self { own: Rows::along(own, axis)?, weights: is_real.then(|| reference.weights()), reference })
    }

    /// How many entries the model gave, and how many the reference.
    pub fn counts(&self) -> [usize; 2] {
        [self.own.count, self.reference.count]
    }

    /// The mean square of the differences between two entries.
    fn distance(&self, own: usize, reference: usize) -> f32 {
        let pairs = self.own.row(own).iter().zip(self.reference.row(reference));
        let sum: f32 = match &self.weights {
            Some(weights) => {
                let square =
                    |((a, b), weight): ((&f32, &f32), &f32)| if a == b { 0.0 } else { ((a - b) * weight).powi(2) };
                pairs.zip(weights).map(square).sum()
            }
            None => pairs.filter(|(a, b)| a != b).count() as f32,
        };
        sum / self.own.width.max(1) as f32
    }

    /// The paired rows of the model, and those of the reference.
    pub fn paired(&self, pairs: &[Pair]) -> [Tensor; 2] {
        [self.own.only(pairs.iter().map(|pair| pair.own)), self.reference.only(pairs.iter().map(|pair| pair.reference))]
    }
}

#[derive(Clone, Copy)]
pub(super) struct Pair {
    own: usize,
    reference: usize,
    distance: f32,
}

impl Pair {
    /// The nearest first and, of equals, those that moved least.
    fn order(&self, other: &Self) -> std::cmp::Ordering {
        let moved = |pair: &Self| pair.own.abs_diff(pair.reference);
        self.distance.total_cmp(&other.distance).then(moved(self).cmp(&moved(other)))
    }
}

/// Pairs the entries that `lists` describe together, nearest first. They all have the same [counts](List::counts).
pub(super) fn pair(lists: &[&List]) -> Vec<Pair> {
    let [own_count, reference_count] = lists[0].counts();
    let width: usize = lists.iter().map(|list| list.own.width).sum();
    let window = (BUDGET / (own_count * width).max(1)).max(1);
    let mut candidates = Vec::new();
    for own in 0..own_count {
        let within_reach = |reference| {
            let mut distance = 0.0;
            for list in lists {
                distance += Some(list.distance(own, reference)).filter(|&part| part <= REACH * REACH)?;
            }
            Some(Pair { own, reference, distance })
        };
        let neighbours = own.saturating_sub(window)..reference_count.min(own + window + 1);
        let mut near: Vec<_> = neighbours.filter_map(within_reach).collect();
        near.sort_by(Pair::order);
        candidates.extend(near.into_iter().take(CANDIDATES));
    }
    candidates.sort_by(Pair::order);
    let mut own_is_taken = vec![false; own_count];
    let mut reference_is_taken = vec![false; reference_count];
    candidates.retain(|pair| {
        let is_free = !own_is_taken[pair.own] && !reference_is_taken[pair.reference];
        own_is_taken[pair.own] |= is_free;
        reference_is_taken[pair.reference] |= is_free;
        is_free
    });
    candidates
}
