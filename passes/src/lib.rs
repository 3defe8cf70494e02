//! The pass manager and the rewrite passes of qcc.
