//! End-to-end tests of qcc, on its public API alone.

/// The manual's examples, as doc tests.
#[cfg(doctest)]
#[doc = include_str!("../../docs/library.md")]
#[doc = include_str!("../../docs/streams.md")]
#[doc = include_str!("../../docs/ir.md")]
#[doc = include_str!("../../docs/passes.md")]
#[doc = include_str!("../../docs/backends.md")]
#[doc = include_str!("../../docs/custom-operators.md")]
struct Manual;
