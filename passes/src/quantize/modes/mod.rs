//! Quantizing that needs no calibrated ranges, and what a transformer needs before ranges are calibrated.

mod attention;
mod blocks;
mod compress;
mod covariance;
mod edits;
mod layers;
mod narrow;
mod noise;
mod prepare_static;
mod rounding;
mod row_sample;
mod smoothing;
mod stored;
mod tied;

pub use compress::{Compress, Compression};
pub use layers::can_be_dynamic;
pub use prepare_static::PrepareStatic;
