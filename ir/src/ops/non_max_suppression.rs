//! `non_max_suppression`.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

use crate::{
    Call, DType, Dim, OpError, OperandRole, Operator, Signature, Tensor, TensorType, Tensors, Types, attributes, ensure,
};

/// Picks the best boxes of each image and class, passing over those that overlap a better one.
///
/// The operands are the boxes, `[batch, boxes, 4]`, and their scores, `[batch, classes, boxes]`. Single numbers follow:
/// the most boxes for a class, and optionally the overlap (intersection over union) above which a box is dropped, the
/// score that a box must exceed, and a sigma. With a positive sigma, each lesser overlap `o` multiplies the score by
/// `exp(-o² / (2·sigma))`.
///
/// The results are an `i64` row of image, class and box for each pick, best first within a class, and the picks' scores.
/// Earlier boxes win ties.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct NonMaxSuppression {
    /// Whether a box is its centre and its sizes, rather than two opposite corners.
    pub centres: bool,
}

attributes!(NonMaxSuppression { centres });

#[derive(Clone, Copy)]
struct Rectangle {
    low: [f32; 2],
    high: [f32; 2],
    area: f32,
}

impl Rectangle {
    fn new(&[a, b, c, d]: &[f32; 4], is_centre: bool) -> Self {
        let (low, high) = if is_centre {
            ([a - c / 2.0, b - d / 2.0], [a + c / 2.0, b + d / 2.0])
        } else {
            ([a.min(c), b.min(d)], [a.max(c), b.max(d)])
        };
        Self { low, high, area: (high[0] - low[0]) * (high[1] - low[1]) }
    }

    fn overlap(&self, other: &Self) -> f32 {
        let side = |axis: usize| (self.high[axis].min(other.high[axis]) - self.low[axis].max(other.low[axis])).max(0.0);
        let shared = side(0) * side(1);
        if shared > 0.0 { shared / (self.area + other.area - shared) } else { 0.0 }
    }
}

#[derive(PartialEq)]
struct Candidate {
    score: f32,
    index: usize,
    /// How many of the picks its score has allowed for.
    compared: usize,
}

impl Eq for Candidate {}

impl Ord for Candidate {
    fn cmp(&self, other: &Self) -> Ordering {
        self.score.total_cmp(&other.score).then(other.index.cmp(&self.index))
    }
}

impl PartialOrd for Candidate {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

struct Limits {
    most: usize,
    overlap: f32,
    score: f32,
    sigma: f32,
}

impl Limits {
    /// The picks among one class's scores.
    fn pick(&self, boxes: &[Rectangle], scores: &[f32]) -> Vec<Candidate> {
        let passing = scores.iter().enumerate().filter(|(_, score)| **score > self.score);
        // Adding 0 makes the two zeros equal.
        let mut queue: BinaryHeap<_> =
            passing.map(|(index, score)| Candidate { score: score + 0.0, index, compared: 0 }).collect();
        let mut picks = Vec::new();
        let mut picked_boxes: Vec<Rectangle> = Vec::new();
        'candidates: while picks.len() < self.most
            && let Some(candidate) = queue.pop()
        {
            let own = boxes[candidate.index];
            let mut score = candidate.score;
            for better in picked_boxes[candidate.compared..].iter().rev() {
                let overlap = own.overlap(better);
                if overlap > self.overlap {
                    continue 'candidates;
                }
                if self.sigma > 0.0 {
                    score *= libm::expf(-0.5 / self.sigma * overlap * overlap);
                }
            }
            if score == candidate.score {
                picked_boxes.push(own);
                picks.push(candidate);
            } else if score > self.score {
                queue.push(Candidate { score, index: candidate.index, compared: picks.len() });
            }
        }
        picks
    }
}

impl NonMaxSuppression {
    /// The position of the most boxes for a class among the operands.
    pub const MOST: usize = 2;
    /// The position of the overlap above which a box is dropped.
    pub const OVERLAP: usize = 3;
    /// The position of the score that a box must exceed.
    pub const SCORE: usize = 4;
    /// The position of the sigma.
    pub const SIGMA: usize = 5;

    /// A suppression of boxes that are two corners or, with `centres`, a centre and sizes.
    pub fn new(centres: bool) -> Self {
        Self { centres }
    }
}

impl Operator for NonMaxSuppression {
    fn name(&self) -> &'static str {
        "non_max_suppression"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        signature.at_most(Self::SIGMA + 1)?;
        let (boxes, scores) = (signature.float(0)?, signature.float(1)?);
        ensure!(boxes.rank() == 3 && scores.rank() == 3, "its boxes and its scores should each have 3 axes");
        boxes.shape[2].unify(&4.into(), "the last axis of the boxes")?;
        boxes.shape[0].unify(&scores.shape[0], "the scores' batch")?;
        boxes.shape[1].unify(&scores.shape[2], "the number of scores for a class")?;
        signature.ty(Self::MOST)?;
        for ty in (Self::MOST..=Self::SIGMA).filter_map(|index| signature.optional(index)) {
            let is_single = ty.shape.iter().all(|dim| dim.may_equal(&1.into()));
            ensure!(is_single, "its limits should be single numbers, but one is {}", ty.summary());
        }
        Ok(vec![TensorType::new(DType::I64, [Dim::UNKNOWN, 3.into()]), scores.with_shape([Dim::UNKNOWN])])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let (boxes, scores) = (call.operand(0)?.to_f32(), call.operand(1)?);
        let number = |index, default| call.optional(index).map_or(default, |single| single.to_f32()[0]);
        let limits = Limits {
            most: usize::try_from(call.operand(Self::MOST)?.to_i64()[0]).unwrap_or(0),
            overlap: number(Self::OVERLAP, 0.0),
            score: number(Self::SCORE, f32::NEG_INFINITY),
            sigma: number(Self::SIGMA, 0.0),
        };
        let boxes: Vec<_> = boxes.as_chunks().0.iter().map(|sides| Rectangle::new(sides, self.centres)).collect();
        let (classes, count) = (scores.shape()[1], scores.shape()[2]);

        let mut rows = Vec::new();
        let mut picked_scores = Vec::new();
        for (line, own) in scores.to_f32().chunks(count.max(1)).enumerate() {
            let image = line / classes;
            for pick in limits.pick(&boxes[image * count..][..count], own) {
                rows.extend([image, line % classes, pick.index].map(|number| number as i64));
                picked_scores.push(pick.score);
            }
        }
        let picks = picked_scores.len();
        Ok(vec![
            Tensor::from_vec(&[picks, 3], rows),
            Tensor::from_f32(scores.elem().clone(), &[picks], &picked_scores)?,
        ])
    }

    fn operand_role(&self, index: usize, _: &TensorType) -> OperandRole {
        if index < Self::MOST { OperandRole::Data } else { OperandRole::Index }
    }
}
