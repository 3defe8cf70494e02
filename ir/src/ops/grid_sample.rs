//! `grid_sample`.

use super::{Interpolation, PadMode, Resize};
use crate::{Call, OpError, OperandRole, Operator, Signature, TensorType, Tensors, Types, attributes, ensure};

/// Reads a channels-last image `x` at `positions`, `[batch, height, width, 2]`: across, then down, from −1 to 1.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct GridSample {
    /// `linear`, `cubic`, or `nearest`, whose ties go to the even pixel.
    pub interpolation: Interpolation,
    /// What lies outside the image: `constant` for zeros, `edge` or `reflect`.
    pub border: PadMode,
    /// Whether −1 and 1 are the centres of the outer pixels, rather than their edges.
    pub align_corners: bool,
}

attributes!(GridSample { interpolation, border, align_corners });

impl GridSample {
    /// A sampler with these settings.
    pub fn new(interpolation: Interpolation, border: PadMode, align_corners: bool) -> Self {
        Self { interpolation, border, align_corners }
    }

    /// The pixels of an axis of `size` that `position` reads, and their weights.
    fn taps(&self, position: f64, size: usize) -> Vec<(usize, f64)> {
        let span = size as f64 - f64::from(self.align_corners);
        let at = (position + 1.0) / 2.0 * span - if self.align_corners { 0.0 } else { 0.5 };
        let at = at.clamp(-1e15, 1e15);
        let (first, count) = match self.interpolation {
            Interpolation::Linear => (at.floor(), 2),
            Interpolation::Cubic => (at.floor() - 1.0, 4),
            _ => (at.round_ties_even(), 1),
        };
        let border =
            if self.border == PadMode::Reflect && !self.align_corners { PadMode::Symmetric } else { self.border };
        let filter = Resize { interpolation: self.interpolation, ..Resize::default() };
        let tap = |pixel: i64| {
            Some((border.source(pixel, size)?, if count == 1 { 1.0 } else { filter.filter(pixel as f64 - at) }))
        };
        (first as i64..first as i64 + count).filter_map(tap).collect()
    }
}

impl Operator for GridSample {
    fn name(&self) -> &'static str {
        "grid_sample"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        signature.at_most(2)?;
        let (x, positions) = (signature.float(0)?, signature.float(1)?);
        ensure!(x.rank() == 4 && positions.rank() == 4, "its image and its positions should each have 4 axes");
        positions.shape[3].unify(&2.into(), "the last axis of the positions")?;
        let batch = x.shape[0].unify(&positions.shape[0], "the positions' batch")?;
        Ok(vec![x.with_shape([&batch, &positions.shape[1], &positions.shape[2], &x.shape[3]])])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let (x, positions, shape) = (call.operand(0)?, call.operand(1)?.to_f64(), call.shape());
        let (values, height, width, channels) = (x.to_f64(), x.shape()[1], x.shape()[2], shape[3]);
        let mut sums = vec![0.0; shape.iter().product()];
        for (pixel, row) in sums.chunks_mut(channels.max(1)).enumerate() {
            let (image, across) = (pixel / (shape[1] * shape[2]), self.taps(positions[2 * pixel], width));
            for (y, y_weight) in self.taps(positions[2 * pixel + 1], height) {
                for &(x, x_weight) in &across {
                    let source = &values[((image * height + y) * width + x) * channels..];
                    row.iter_mut().zip(source).for_each(|(sum, value)| *sum += value * y_weight * x_weight);
                }
            }
        }
        call.result(&sums)
    }

    fn operand_role(&self, index: usize, _: &TensorType) -> OperandRole {
        if index == 0 { OperandRole::Data } else { OperandRole::Index }
    }
}
