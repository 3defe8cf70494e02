//! The rare samples in which a model finds something, such as the one face among a hundred photos.
//!
//! The ranges need those more than the check does: without them, every later find would be clipped.

use qcc_ir::Tensor;

/// A find lies this many times as far from the usual outputs as the median sample does.
const FIND_REACH: f32 = 3.0;
/// If more than one sample in this many lie so far, they are not rare.
const RARITY: usize = 4;
/// Fewer samples do not show what is usual.
const LEAST_SAMPLES: usize = 6;

/// The positions of the finds, given each sample's outputs.
pub(super) fn rare_finds(samples: &[Vec<Tensor>]) -> Vec<usize> {
    if samples.len() < LEAST_SAMPLES {
        return Vec::new();
    }
    let mut finds = Vec::new();
    for output in 0..samples[0].len() {
        let first = &samples[0][output];
        if first.elem().is_float() && samples.iter().all(|sample| sample[output].shape() == first.shape()) {
            let distances = distances(&samples.iter().map(|sample| sample[output].to_f32()).collect::<Vec<_>>());
            let reach = FIND_REACH * median(&mut distances.clone());
            finds.extend((0..samples.len()).filter(|&position| distances[position] > reach));
        }
    }
    finds.sort_unstable();
    finds.dedup();
    if RARITY * finds.len() <= samples.len() { finds } else { Vec::new() }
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
