//! `roi_align`.

use crate::{Call, OpError, OperandRole, Operator, Signature, Tensor, TensorType, Tensors, Types, attributes, ensure};

/// The most samples along one side of a cell. A region may be far larger than its image, but not without limit.
const MAX_SAMPLES: usize = 1 << 12;

/// Resamples regions of channels-last images to one size.
///
/// The operands are the images, the regions `[count, 4]` as left, top, right and bottom, and the image of each.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct RoiAlign {
    /// The height and width of each result.
    pub size: [usize; 2],
    /// What takes a region's numbers to pixels.
    pub scale: f32,
    /// How many samples are taken along each side of a cell. With 0, one for each pixel.
    pub samples: usize,
    /// Whether pixels' centres lie at halves. If not, a region also spans at least one pixel.
    pub half_pixel: bool,
    /// Whether a cell is the largest weighted pixel of its samples, as ONNX defines it, rather than their mean.
    pub largest: bool,
}

attributes!(RoiAlign { size, scale, samples, half_pixel, largest });

impl Default for RoiAlign {
    fn default() -> Self {
        Self { size: [1, 1], scale: 1.0, samples: 0, half_pixel: true, largest: false }
    }
}

/// A pixel along one axis, and its weight in a sample. Outside the image, that is 0.
type Tap = (usize, f32);

impl RoiAlign {
    /// For each of `cells` cells between two ends along an axis of `size` pixels, the two taps of each sample.
    fn taps(&self, ends: [f32; 2], cells: usize, size: usize) -> Result<Vec<Vec<Tap>>, OpError> {
        let [start, end] = ends.map(|end| end * self.scale - if self.half_pixel { 0.5 } else { 0.0 });
        let cell = if self.half_pixel { end - start } else { (end - start).max(1.0) } / cells as f32;
        let samples = if self.samples > 0 { self.samples } else { cell.ceil() as usize };
        ensure!(samples <= MAX_SAMPLES, "a cell of {samples} samples a side is past the limit of {MAX_SAMPLES}");
        let sample = |index: usize, step: usize| {
            let at = start + index as f32 * cell + (step as f32 + 0.5) * cell / samples as f32;
            if !(-1.0..=size as f32).contains(&at) {
                return [(0, 0.0); 2];
            }
            let at = at.clamp(0.0, (size - 1) as f32);
            let first = (at as usize).min(size - 1);
            [(first, 1.0 - at.fract()), ((first + 1).min(size - 1), at.fract())]
        };
        Ok((0..cells).map(|index| (0..samples).flat_map(|step| sample(index, step)).collect()).collect())
    }

    /// Fills the channels of one cell from an image that is `width` pixels wide.
    fn fill(&self, cell: &mut [f32], image: &[f32], width: usize, down: &[Tap], across: &[Tap]) {
        let samples = down.len() * across.len() / 4;
        if samples == 0 {
            return;
        }
        if self.largest {
            cell.fill(f32::NEG_INFINITY);
        }
        for &(y, y_weight) in down {
            for &(x, x_weight) in across {
                let weight = y_weight * x_weight;
                let pixel = &image[(y * width + x) * cell.len()..][..cell.len()];
                if self.largest {
                    cell.iter_mut().zip(pixel).for_each(|(best, value)| *best = best.max(weight * value));
                } else {
                    cell.iter_mut().zip(pixel).for_each(|(sum, value)| *sum += weight * value);
                }
            }
        }
        if !self.largest {
            cell.iter_mut().for_each(|sum| *sum /= samples as f32);
        }
    }
}

impl Operator for RoiAlign {
    fn name(&self) -> &'static str {
        "roi_align"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        signature.at_most(3)?;
        let (x, regions, images) = (signature.float(0)?, signature.float(1)?, signature.ty(2)?);
        ensure!(x.rank() == 4, "its images should have 4 axes, but are {}", x.shape_text());
        ensure!(!x.shape[1].is(0) && !x.shape[2].is(0), "its images have no pixels");
        ensure!(regions.rank() == 2 && images.rank() == 1, "it needs a row and an image for each region");
        ensure!(images.elem.dtype().is_integer(), "its images' numbers should be integers, not {}", images.summary());
        regions.shape[1].unify(&4.into(), "the last axis of the regions")?;
        let count = regions.shape[0].unify(&images.shape[0], "the count of the regions' images")?;
        Ok(vec![x.with_shape([count, self.size[0].into(), self.size[1].into(), x.shape[3].clone()])])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let (x, regions, shape) = (call.operand(0)?, call.operand(1)?.to_f32(), call.shape());
        let &[batch, height, width, channels] = x.shape() else { unreachable!("the type rule wants 4 axes") };
        let pixels = x.to_f32();
        let mut values = vec![0.0; shape.iter().product()];
        let results = values.chunks_mut((self.size[0] * self.size[1] * channels).max(1));
        for ((result, region), image) in results.zip(regions.as_chunks().0).zip(call.operand(2)?.to_i64()) {
            let &[left, top, right, bottom] = region;
            let image = &pixels[super::Gather::position(image, batch)? * height * width * channels..];
            let down = self.taps([top, bottom], self.size[0], height)?;
            let across = self.taps([left, right], self.size[1], width)?;
            for (index, cell) in result.chunks_mut(channels).enumerate() {
                self.fill(cell, image, width, &down[index / self.size[1]], &across[index % self.size[1]]);
            }
        }
        Ok(vec![Tensor::from_vec(&shape, values).converted(x.elem().clone())?])
    }

    fn operand_role(&self, index: usize, _: &TensorType) -> OperandRole {
        if index == 0 { OperandRole::Data } else { OperandRole::Index }
    }
}
