//! End-to-end tests of qcc, on its public API alone.
