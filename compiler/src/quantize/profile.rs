//! Calibration statistics as a file, which merges exactly with others of the same model.

use std::path::Path;

use qcc_ir::Graph;
use qcc_passes::quantize::{Config, InsertFakeQuant, Io, Profile as Ranges, Statistics, observe};
use qcc_passes::{Context, Remark, RemarkKind};
use serde::{Deserialize, Serialize};

use super::Job;
use crate::data::SampleHash;
use qcc_formats::files::write_atomically;
use qcc_ir::diagnostic::{Error, InFile, Result};

const VERSION: u32 = 1;

/// What [`Compiler::calibrate`](crate::Compiler::calibrate) saw of each activation.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    model: Fingerprint,
    pub(super) ranges: Ranges,
    pub(super) samples: Vec<SampleHash>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    qcc_profile: u32,
    model: u32,
    #[serde(default)]
    source: Option<u32>,
    samples: Vec<u64>,
    tensors: Vec<StoredTensor>,
}

#[derive(Serialize, Deserialize)]
struct StoredTensor {
    name: String,
    /// The bits of the lowest and highest values, which no JSON reader can round.
    range_bits: [u32; 2],
    /// The bins of the values, of each sample's lowest, and of each sample's highest.
    bins: [Vec<(u16, u64)>; 3],
}

/// What tells one model from another of the same shape.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Fingerprint {
    /// The checksum of the weights after clean-up, which a release with other rewrites may not arrive at.
    cleaned: u32,
    /// The checksum of the weights as they were read. The first release's profiles lack it.
    source: Option<u32>,
}

impl Fingerprint {
    fn of(job: &Job<'_>, graph: &Graph) -> Self {
        Self { cleaned: checksum(graph), source: job.source_checksum }
    }

    fn check(self, other: Self) -> Result<()> {
        if self.cleaned == other.cleaned || (self.source.is_some() && self.source == other.source) {
            return Ok(());
        }
        Err(Error::data("a profile was made for a model with other weights")
            .with_help("run `qcc calibrate` on this model"))
    }
}

/// A checksum of the graph's weights, in any order.
pub(super) fn checksum(graph: &Graph) -> u32 {
    let constants = graph.live_order().into_iter().filter_map(|id| graph.constant(id.value()));
    constants
        .filter(|tensor| tensor.rank() > 1 && tensor.elem().is_float())
        .fold(0, |sum, tensor| sum.wrapping_add(crc32fast::hash(tensor.bytes())))
}

impl Profile {
    /// Runs the job's samples through a graph that is ready for fake-quant.
    pub(super) fn measure(job: &Job<'_>, mut graph: Graph) -> Result<Self> {
        let Some(calibration) = &job.calibration else {
            return Err(Error::options("calibrating needs samples").with_help("give --calib DATA"));
        };
        // Every range that any target or recipe could ask for.
        let mut config = Config::default();
        config.require_integer = true;
        config.io = Io::Uint8;
        Context::new().run(&InsertFakeQuant::new(&config), &mut graph)?;
        let ranges = observe(&graph, calibration, job.quantizer(), false)?.profile;
        let mut samples = calibration.every_hash();
        samples.sort_unstable();
        Ok(Self { model: Fingerprint::of(job, &graph), ranges, samples })
    }

    /// The number of samples behind it.
    pub fn sample_count(&self) -> usize {
        self.samples.len()
    }

    /// Adds the samples of another profile of the same model.
    pub fn merge(&mut self, other: &Self) -> Result<()> {
        other.model.check(self.model)?;
        other.merge_into(&mut self.ranges);
        self.samples.extend(&other.samples);
        self.samples.sort_unstable();
        Ok(())
    }

    pub(super) fn add_to(&self, ranges: &mut Ranges, job: &Job<'_>, graph: &Graph) -> Result<()> {
        /// The passes that change weights in ways that the first release's did not.
        const NEWER_PASSES: [&str; 2] = ["widen-weights", "saturate"];
        if let Err(mismatch) = self.model.check(Fingerprint::of(job, graph)) {
            let is_newer =
                |remark: &Remark| remark.kind == RemarkKind::Applied && NEWER_PASSES.contains(&&*remark.pass);
            if self.model.source.is_some() || !job.remarks.iter().any(is_newer) {
                return Err(mismatch);
            }
            job.warn("the profile is from an older qcc, so it cannot be confirmed that it was made for this model");
        }
        self.merge_into(ranges);
        Ok(())
    }

    fn merge_into(&self, ranges: &mut Ranges) {
        self.ranges.iter().for_each(|(name, own)| ranges.entry(name.clone()).or_default().merge(own));
    }

    /// Writes the profile, as JSON.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        write_atomically(path.as_ref(), &self.to_bytes()?)
    }

    /// What [`save`](Self::save) writes.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let tensor = |(name, statistics): (&String, &Statistics)| {
            let ((min, max), bins) = (statistics.range(), statistics.bins());
            StoredTensor { name: name.clone(), range_bits: [min, max].map(f32::to_bits), bins }
        };
        let samples = self.samples.iter().map(|sample| sample.0).collect();
        let stored = Stored {
            qcc_profile: VERSION,
            model: self.model.cleaned,
            source: self.model.source,
            samples,
            tensors: self.ranges.iter().map(tensor).collect(),
        };
        serde_json::to_vec(&stored).map_err(Error::data)
    }

    /// Reads what [`save`](Self::save) wrote.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::from_bytes(&std::fs::read(&path).in_file(&path)?).in_file(path)
    }

    /// Reads the contents of such a file.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            qcc_profile: u32,
        }
        let damaged = |cause: String| {
            Error::data(format!("this is not a whole qcc profile: {cause}")).with_help("make one with `qcc calibrate`")
        };
        let Header { qcc_profile } = serde_json::from_slice(bytes).map_err(|error| damaged(error.to_string()))?;
        if qcc_profile != VERSION {
            return Err(Error::data(format!("this profile has version {qcc_profile}, but this qcc reads {VERSION}"))
                .with_help("upgrade qcc"));
        }
        let stored: Stored = serde_json::from_slice(bytes).map_err(|error| damaged(error.to_string()))?;
        let range = |StoredTensor { name, range_bits, bins }| match Statistics::from_parts(
            range_bits.map(f32::from_bits).into(),
            bins,
        ) {
            Some(statistics) => Ok((name, statistics)),
            None => Err(damaged(format!("the statistics of {} are impossible", qcc_ir::diagnostic::quoted(&name)))),
        };
        let ranges = stored.tensors.into_iter().map(range).collect::<Result<_>>()?;
        Ok(Self {
            model: Fingerprint { cleaned: stored.model, source: stored.source },
            ranges,
            samples: stored.samples.into_iter().map(SampleHash).collect(),
        })
    }
}
