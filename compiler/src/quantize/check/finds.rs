//! The rare samples in which a model finds something, such as the one face among a hundred photos.
//!
//! The ranges need those more than the check does: without them, every later find would be clipped.

use qcc_ir::Tensor;
use qcc_ir::diagnostic::Result;

use super::kept::Kept;

/// A find lies this many times as far from the usual outputs as the median sample does.
const FIND_REACH: f32 = 3.0;
/// If more than one sample in this many lie so far, they are not rare.
const RARITY: usize = 4;
/// Fewer samples do not show what is usual.
const LEAST_SAMPLES: usize = 6;
/// Of a larger output, only the extremes of each short run are compared.
const MOST_VALUES: usize = 1 << 18;

/// What is compared of one output.
struct Outline {
    shape: Vec<usize>,
    /// Empty unless the output is in float.
    values: Vec<f32>,
}

impl Outline {
    fn of(output: &Tensor) -> Self {
        let values = if output.elem().is_float() { output.to_f32() } else { Default::default() };
        if values.len() <= MOST_VALUES {
            return Self { shape: output.shape().into(), values: values.into() };
        }
        let runs = values.chunks(values.len().div_ceil(MOST_VALUES / 2));
        let extremes = |run: &[f32]| [f32::min, f32::max].map(|pick| run.iter().copied().fold(run[0], pick));
        Self { shape: output.shape().into(), values: runs.flat_map(extremes).collect() }
    }
}

/// The positions of the finds, given each sample's outputs.
pub(super) fn rare_finds(outputs: &Kept) -> Result<Vec<usize>> {
    if outputs.len() < LEAST_SAMPLES {
        return Ok(Vec::new());
    }
    let outlines = |position| Ok(outputs.get(position)?.iter().map(Outline::of).collect());
    let samples: Vec<Vec<_>> = (0..outputs.len()).map(outlines).collect::<Result<_>>()?;
    let mut finds = Vec::new();
    for output in 0..samples[0].len() {
        if samples.iter().all(|sample| sample[output].shape == samples[0][output].shape) {
            let distances = distances(&samples.iter().map(|sample| &sample[output].values).collect::<Vec<_>>());
            let reach = FIND_REACH * median(&mut distances.clone());
            finds.extend((0..samples.len()).filter(|&position| distances[position] > reach));
        }
    }
    finds.sort_unstable();
    finds.dedup();
    Ok(if RARITY * finds.len() <= samples.len() { finds } else { Vec::new() })
}

/// For each sample, its largest difference from the median at the same place.
fn distances(samples: &[impl AsRef<[f32]>]) -> Vec<f32> {
    let mut distances = vec![0.0f32; samples.len()];
    let mut column = Vec::new();
    for place in 0..samples[0].as_ref().len() {
        column.clear();
        column.extend(samples.iter().map(|sample| sample.as_ref()[place]));
        let usual = median(&mut column);
        for (distance, sample) in distances.iter_mut().zip(samples) {
            *distance = distance.max((sample.as_ref()[place] - usual).abs());
        }
    }
    distances
}

fn median(values: &mut [f32]) -> f32 {
    *values.select_nth_unstable_by(values.len() / 2, f32::total_cmp).1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_peak_or_dip_among_millions_is_found() {
        let mut outputs = Kept::default();
        for (sample, find) in [0.0, 0.0, -1.0, 0.0, 0.0, 0.0, 0.0, 1.0].into_iter().enumerate() {
            let mut values = vec![0.01 * sample as f32; 1_500_000];
            values[1_234_567] += find;
            outputs.push(vec![Tensor::vector(values), Tensor::vector(vec![sample as i32])]).unwrap();
        }
        assert_eq!(rare_finds(&outputs).unwrap(), [2, 7]);
    }
}
