//! The back-end interface of qcc, with its memory planner and conformance suite.
