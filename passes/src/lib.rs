//! The pass manager and the rewrite passes of qcc.

mod manager;
#[cfg(feature = "testing")]
pub mod testing;

pub use manager::{Context, Match, Pass, PassError, Patch, Pipeline, Remark, RemarkKind, Rewrite, Skip};
