//! The CPU back end of qcc.
