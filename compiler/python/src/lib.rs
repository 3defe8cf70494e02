//! The module `qcc._native`. Arrays cross as bytes, and long jobs as command lines, so that every option of the
//! command line is one of Python's too.

#![cfg(feature = "extension")]

mod errors;
mod model;
mod observer;

use std::ffi::OsString;

use pyo3::prelude::*;
use qcc::Compiler;

/// Runs a command, and returns what it printed with the exception, if any, to raise after reading that.
#[pyfunction]
fn capture(py: Python<'_>, arguments: Vec<OsString>) -> PyResult<(String, Option<PyErr>)> {
    let (printed, outcome) = observer::observed(py, |compiler| qcc::cli::capture(compiler, arguments))?;
    Ok((printed, outcome.err().map(errors::exception)))
}

/// The `qcc` command.
#[pyfunction]
fn main(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| qcc::cli::run(Compiler::new(), arguments))
}

#[pymodule]
#[pyo3(name = "_native")]
fn native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<model::Loaded>()?;
    module.add_function(wrap_pyfunction!(capture, module)?)?;
    module.add_function(wrap_pyfunction!(main, module)?)
}
