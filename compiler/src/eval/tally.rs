//! Sums over rows of one output, from which every measure of quality follows.

use std::ops::AddAssign;

use qcc_ir::diagnostic::{Error, Result};
use serde::{Deserialize, Serialize};

/// Signal and noise between a model's values and a reference's.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Difference {
    pub values: usize,
    pub equal: usize,
    pub signal: f64,
    pub noise: f64,
    pub largest: f64,
}

impl Difference {
    pub fn between(values: &[f32], reference: &[f32]) -> Self {
        let mut sums = Self { values: values.len(), ..Self::default() };
        for (&value, &exact) in values.iter().zip(reference) {
            let agree = value == exact || (value.is_nan() && exact.is_nan());
            let error = if agree { 0.0 } else { (f64::from(value) - f64::from(exact)).abs() };
            let error = if error.is_nan() { f64::INFINITY } else { error };
            sums.equal += usize::from(agree);
            sums.signal += if exact.is_finite() { f64::from(exact).powi(2) } else { 0.0 };
            sums.noise += error * error;
            sums.largest = sums.largest.max(error);
        }
        sums
    }

    /// Infinite where the two are identical.
    pub fn sqnr_db(&self) -> f64 {
        if self.noise == 0.0 { f64::INFINITY } else { 10.0 * (self.signal / self.noise).log10() }
    }

    pub fn root_mean_square(&self) -> f64 {
        (self.noise / self.values as f64).sqrt()
    }
}

impl AddAssign for Difference {
    fn add_assign(&mut self, other: Self) {
        self.values += other.values;
        self.equal += other.equal;
        self.signal += other.signal;
        self.noise += other.noise;
        self.largest = self.largest.max(other.largest);
    }
}

/// How one model did against the labels.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Score {
    pub top1: usize,
    pub top5: usize,
    pub error: Difference,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Tally {
    pub rows: usize,
    /// The most classes that any row had.
    pub classes: usize,
    /// Places with a class label. A row has several where each pixel or token is classified.
    pub labelled: usize,
    /// Rows whose labels are values to match, and not a class.
    pub valued_rows: usize,
    /// The model, then the reference.
    pub scores: [Score; 2],
    /// Places that only the model got right.
    pub gained: usize,
    /// Places where both models chose a class, and where they chose the same.
    pub compared: usize,
    pub agreed: usize,
    pub difference: Difference,
    /// Whether the values are plain integers, such as classes or tokens, which are either equal or not.
    pub holds_indices: bool,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.rows += other.rows;
        self.classes = self.classes.max(other.classes);
        self.labelled += other.labelled;
        self.valued_rows += other.valued_rows;
        for (score, other) in self.scores.iter_mut().zip(other.scores) {
            score.top1 += other.top1;
            score.top5 += other.top5;
            score.error += other.error;
        }
        self.gained += other.gained;
        self.compared += other.compared;
        self.agreed += other.agreed;
        self.difference += other.difference;
        self.holds_indices |= other.holds_indices;
    }
}

/// One row of an array, without its axes of size 1.
pub(super) struct Row<'a> {
    pub shape: &'a [usize],
    pub values: &'a [f32],
}

/// The scores of a row: for each place, one for each class.
#[derive(Clone, Copy)]
struct ClassAxis {
    classes: usize,
    is_last: bool,
}

impl ClassAxis {
    fn scores(self, values: &[f32], place: usize) -> impl Iterator<Item = f32> + Clone {
        let (start, step) = if self.is_last { (place * self.classes, 1) } else { (place, values.len() / self.classes) };
        let scores = values[start..].iter().step_by(step).take(self.classes);
        scores.map(|&score| if score.is_nan() { f32::NEG_INFINITY } else { score })
    }

    /// How many classes come before `class`. A tie goes to the lower number, as in NumPy's `argmax`.
    fn rank(self, values: &[f32], place: usize, class: usize) -> usize {
        let scores = self.scores(values, place);
        let own = scores.clone().nth(class).unwrap_or(f32::NEG_INFINITY);
        scores.enumerate().filter(|&(other, score)| score > own || (score == own && other < class)).count()
    }

    fn best(self, values: &[f32], place: usize) -> usize {
        let better = |best: (usize, f32), next: (usize, f32)| if next.1 > best.1 { next } else { best };
        self.scores(values, place).enumerate().reduce(better).map_or(0, |(class, _)| class)
    }
}

impl Tally {
    /// The tally of one row, and its class if it has exactly one. Labels that do not fit the row are ignored.
    pub fn of_row(
        output: &Row,
        reference: Option<&[f32]>,
        labels: Option<&Row>,
        offset: i64,
    ) -> Result<(Self, Option<usize>)> {
        let mut tally = Self { rows: 1, ..Self::default() };
        let models = [Some(output.values), reference];
        let mut axis = if let &[classes] = output.shape { Some(ClassAxis { classes, is_last: true }) } else { None };
        let mut classes = Vec::new();
        match labels {
            Some(labels) if labels.shape == output.shape => {
                for (score, values) in tally.scores.iter_mut().zip(models) {
                    score.error = values.map(|values| Difference::between(values, labels.values)).unwrap_or_default();
                }
                classes.extend(one_hot_class(labels).map(Some));
                tally.valued_rows = usize::from(classes.is_empty());
            }
            Some(labels) => {
                if let Some(found) = class_axis(output.shape, labels.shape) {
                    axis = Some(found);
                    classes = labels
                        .values
                        .iter()
                        .map(|&label| class_of(label, offset, found.classes))
                        .collect::<Result<_>>()?;
                }
            }
            None => {}
        }
        if let Some(axis) = axis.filter(|axis| axis.classes > 0) {
            tally.classify(axis, models, &classes);
        }
        tally.difference = reference.map(|reference| Difference::between(output.values, reference)).unwrap_or_default();
        Ok((tally, if let [class] = classes[..] { class } else { None }))
    }

    fn classify(&mut self, axis: ClassAxis, models: [Option<&[f32]>; 2], classes: &[Option<usize>]) {
        self.classes = axis.classes;
        for (place, class) in classes.iter().enumerate() {
            let Some(class) = *class else { continue };
            let ranks = models.map(|values| values.map_or(usize::MAX, |values| axis.rank(values, place, class)));
            for (score, rank) in self.scores.iter_mut().zip(ranks) {
                score.top1 += usize::from(rank == 0);
                score.top5 += usize::from(rank < 5);
            }
            self.labelled += 1;
            self.gained += usize::from(ranks[0] == 0 && ranks[1] != 0);
        }
        if let [Some(values), Some(reference)] = models {
            self.compared = values.len() / axis.classes;
            let agrees = |&place: &usize| axis.best(values, place) == axis.best(reference, place);
            self.agreed = (0..self.compared).filter(agrees).count();
        }
    }

    pub fn forget_labels(&mut self) {
        *self = Self { labelled: 0, valued_rows: 0, scores: Default::default(), gained: 0, ..*self };
    }

    /// For an output that is not the scores of classes.
    pub fn forget_agreement(&mut self) {
        self.compared = 0;
        self.agreed = 0;
    }

    /// How many places the better of the two models got right.
    pub fn most_right(&self) -> usize {
        self.scores[0].top1.max(self.scores[1].top1)
    }

    pub fn is_classified(&self) -> bool {
        self.labelled > 0 && self.valued_rows == 0
    }

    pub fn fits_labels(&self) -> bool {
        self.labelled + self.valued_rows > 0
    }

    /// Places that only the reference got right.
    pub fn lost(&self) -> usize {
        self.gained + self.scores[1].top1 - self.scores[0].top1
    }
}

fn class_axis(output: &[usize], labels: &[usize]) -> Option<ClassAxis> {
    match (output.split_last()?, output.split_first()?) {
        ((&classes, places), _) if places == labels => Some(ClassAxis { classes, is_last: true }),
        (_, (&classes, places)) if places == labels => Some(ClassAxis { classes, is_last: false }),
        _ => None,
    }
}

fn one_hot_class(labels: &Row) -> Option<usize> {
    let is_one_hot = labels.shape.len() == 1 && labels.values.iter().filter(|&&value| value != 0.0).count() == 1;
    labels.values.iter().position(|&value| value == 1.0).filter(|_| is_one_hot)
}

/// A negative label marks a place that does not count.
fn class_of(label: f32, offset: i64, classes: usize) -> Result<Option<usize>> {
    let class = f64::from(label) + offset as f64;
    match label {
        ..0.0 => Ok(None),
        _ if label.fract() == 0.0 && (0.0..classes as f64).contains(&class) => Ok(Some(class as usize)),
        _ => Err(Error::data(format!("the label {class} is not one of the model's {classes} classes"))
            .with_help("number the classes from 0, or shift them with `--label-offset`")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tally(shape: &[usize], values: &[f32], label_shape: &[usize], labels: &[f32]) -> Tally {
        let labels = Row { shape: label_shape, values: labels };
        Tally::of_row(&Row { shape, values }, None, Some(&labels), 0).unwrap().0
    }

    #[test]
    fn a_tie_goes_to_the_lower_class_and_nan_never_wins() {
        assert_eq!(tally(&[3], &[1.0, 1.0, 0.0], &[], &[0.0]).scores[0].top1, 1);
        assert_eq!(tally(&[3], &[1.0, 1.0, 0.0], &[], &[1.0]).scores[0].top1, 0);
        assert_eq!(tally(&[2], &[f32::NAN, -5.0], &[], &[0.0]).scores[0].top1, 0);
    }

    #[test]
    fn labels_may_be_one_hot_dense_or_values() {
        assert_eq!(tally(&[3], &[0.0, 2.0, 1.0], &[3], &[0.0, 1.0, 0.0]).scores[0].top1, 1);
        let dense = tally(&[2, 3], &[1.0, 0.0, 0.0, 0.0, 1.0, 1.0], &[3], &[0.0, 0.0, -100.0]);
        assert_eq!((dense.labelled, dense.scores[0].top1), (2, 1));
        let valued = tally(&[2], &[1.0, 2.0], &[2], &[4.0, 5.0]);
        assert!(!valued.is_classified());
        assert_eq!(valued.scores[0].error.root_mean_square(), 3.0);
    }

    #[test]
    fn sqnr_is_signal_over_noise() {
        assert!((Difference::between(&[11.0, 0.0], &[10.0, 0.0]).sqnr_db() - 20.0).abs() < 1e-9);
        assert_eq!(Difference::between(&[f32::NAN], &[1.0]).sqnr_db(), f64::NEG_INFINITY);
    }
}
