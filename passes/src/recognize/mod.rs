//! Finds compound operators in the spellings that exporters use, so that no range is spent inside them.

mod activation;
mod attention;
mod mask;
mod norm;
mod pattern;

use crate::Rewrite;

/// The pass that recognises layer norm, RMS norm, GELU, SiLU and masked attention.
pub fn recognize() -> Rewrite {
    Rewrite::new("recognize", activation::gated)
        .or(norm::normalized)
        .or(norm::normalized_as_in_keras)
        .or(norm::scaled_or_shifted)
        .or(attention::attention)
        .described("Finds layer norm, RMS norm, GELU, SiLU and masked attention")
}
