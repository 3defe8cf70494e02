//! The passes that `qcc opt` finds by name.

use crate::Pipeline;

impl Pipeline {
    /// Every pass of qcc that needs no samples, once each, to [`select`](Self::select) from.
    pub fn builtin() -> Self {
        Self::cleanup().with(crate::Differentiate)
    }
}
