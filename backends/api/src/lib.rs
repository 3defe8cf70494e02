//! The back-end interface of qcc, with its memory planner and conformance suite.

mod backend;
mod error;
mod reference;

pub use backend::{Backend, CompileOptions, EmittedFile, Executor, Program, StepProfile};
pub use error::Error;
pub use reference::Reference;
