//! Tests of the passes. To add a case, put a `.qir` file in the pass's folder under `tests/cases`.

mod cleanup;
mod differentiate;
mod kept_weights;
mod manager;
mod modes;
mod narrow_weights;
mod quantize;
mod recognize;
mod spare;
