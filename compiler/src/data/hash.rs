//! Recognising samples, so that a model can record what it was calibrated on.

use qcc_ir::{Graph, Tensor};
use sha2::{Digest, Sha256};

use crate::model::MARKS_KEY;

const COUNT_KEY: &str = "calibration_samples";
const HASH_KEY: &str = "calibration_hash";
/// Enough to notice that a quarter of the calibration set is in a test set, 99 times in 100.
const MARKS: usize = 16;

/// Depends on a sample's values alone, not on the type or the file that held them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct SampleHash(pub u64);

impl SampleHash {
    pub fn of(sample: &[Tensor]) -> Self {
        let mut hasher = Sha256::new();
        sample.iter().for_each(|tensor| hasher.update(bytemuck::cast_slice(&tensor.to_f32())));
        Self(hasher.finalize()[..8].iter().fold(0, |bits, &byte| bits << 8 | u64::from(byte)))
    }
}

/// Notes in `graph` the size and hash of its calibration set, whatever the order, and the hashes of a few samples.
pub(crate) fn record_calibration_set(graph: &mut Graph, samples: &[SampleHash]) {
    let mut sorted = samples.to_vec();
    sorted.sort_unstable();
    let whole = sorted.iter().fold(Sha256::new(), |hasher, sample| hasher.chain_update(sample.0.to_be_bytes()));
    sorted.dedup();
    let marks: Vec<_> = sorted.iter().take(MARKS).map(|sample| format!("{:016x}", sample.0)).collect();
    let metadata = graph.metadata_mut();
    metadata.insert(COUNT_KEY.into(), samples.len().to_string());
    metadata.insert(HASH_KEY.into(), format!("{:x}", whole.finalize()));
    metadata.insert(MARKS_KEY.into(), marks.join(" "));
}

/// The few calibration samples that `graph` remembers.
pub(crate) fn recorded_calibration_samples(graph: &Graph) -> Vec<SampleHash> {
    let marks = graph.metadata().get(MARKS_KEY).into_iter().flat_map(|marks| marks.split(' '));
    marks.filter_map(|mark| u64::from_str_radix(mark, 16).ok().map(SampleHash)).collect()
}
