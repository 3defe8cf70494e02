//! The module `qcc._native`, which calls the library. `_native.pyi` has its Python types.

#![cfg(feature = "extension")]

mod arrays;
mod errors;
mod jobs;
mod keywords;
mod model;
mod observer;
mod options;
mod stream;

use std::ffi::OsString;

use pyo3::prelude::*;

/// The `qcc` command.
#[pyfunction]
fn main(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| qcc::cli::run(qcc::Compiler::new(), arguments))
}

#[pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    use super::jobs::{calibrate, evaluate, merge_evaluations, merge_profiles, quantize, report, train, write_file};
    #[pymodule_export]
    use super::main;
    #[pymodule_export]
    use super::model::Loaded;
    #[pymodule_export]
    use super::stream::{Generation, Stream, Tokenizer};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
