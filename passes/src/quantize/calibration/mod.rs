//! Calibration: watching a graph run on samples, and choosing ranges from what was seen.

mod freeze;
mod methods;
mod observe;
mod padding;
mod readers;
mod sampler;
mod statistics;

pub use freeze::{FreezeRanges, MissingRanges, Quantizer, Site};
pub use observe::{Observations, Profile, observe};
pub use padding::has_attention;
pub(crate) use padding::masked_softmax;
pub(crate) use sampler::watch;
pub use sampler::{Digest, Sampler};
pub use statistics::Statistics;
pub(crate) use statistics::extremes;

use qcc_ir::Graph;
use qcc_ir::ops::{FakeQuant, Input};

/// A sample that reaches this many times as far as the median one says nothing about the others.
pub const STRAY_REACH: f32 = 8.0;

/// The name of the range variables that the node reads, if it is a fake-quant that still waits for its range.
fn range_name(graph: &Graph, id: qcc_ir::NodeId) -> Option<&str> {
    graph[id].op_as::<FakeQuant>().filter(|op| op.movable)?;
    let min = graph[id].operand(1).filter(|min| graph[min.node()].is::<Input>())?;
    graph.value_name(min).strip_suffix(".min")
}
