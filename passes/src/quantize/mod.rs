//! The passes that take a float, simulated or integer graph to an integer one.
//!
//! `qcc quantize --list-passes` shows the order in which they run.

mod calibration;
mod channel_weights;
mod config;
mod conform;
mod dedupe;
mod edges;
mod equalize;
mod flow;
mod insert;
mod integer_forms;
mod lower;
mod modes;
mod placement;
mod raise;
mod recurrent;
mod snapped_weights;
mod source;
mod spare;
mod unreached;
mod weights;

pub use calibration::{
    Digest, FreezeRanges, MissingRanges, Observations, Profile, Quantizer, Sampler, Site, Statistics, observe,
};
#[doc(hidden)]
pub use calibration::{STRAY_REACH, has_attention};
pub use config::{Config, Io};
pub use conform::Conform;
pub use dedupe::Dedupe;
pub use equalize::Equalize;
#[doc(hidden)]
pub use flow::computes;
pub use insert::InsertFakeQuant;
pub use integer_forms::integer_forms;
pub use lower::Lower;
#[doc(hidden)]
pub use modes::can_be_dynamic;
pub use modes::{Compress, Compression, PrepareStatic};
pub use raise::Raise;
pub use recurrent::LowerRecurrent;
pub use snapped_weights::SnappedWeights;
pub use source::widen_weights;
#[doc(hidden)]
pub use source::{has_only_weights_quantized, is_quantized_dynamically};
#[doc(hidden)]
pub use spare::{FILLER_GAP, is_filler};
pub use spare::{IsolateFillers, KeepInnerSteps, KeepSmallValues, StandardizeEdges};
#[doc(hidden)]
pub use unreached::SpareUnreached;
pub use weights::RoundWeights;
