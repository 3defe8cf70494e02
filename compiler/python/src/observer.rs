//! Python's warnings and Ctrl-C, for work that runs without the interpreter's lock.

use std::sync::{Arc, OnceLock};

use pyo3::prelude::*;
use qcc::{Observer, Progress};

use crate::errors::exception;

#[derive(Clone)]
struct Interpreter {
    /// What Python raised meanwhile: a `KeyboardInterrupt`, or a warning that is set to be an error.
    raised: Arc<OnceLock<PyErr>>,
    is_quiet: bool,
}

impl Interpreter {
    fn call(&self, call: impl FnOnce(Python<'_>) -> PyResult<()>) {
        if let Err(raised) = Python::attach(call) {
            let _ = self.raised.set(raised);
        }
    }
}

impl Observer for Interpreter {
    fn warn(&self, message: &str) {
        if !self.is_quiet {
            self.call(|py| py.import("qcc.errors")?.call_method1("warn", (message,)).map(drop));
        }
    }

    fn should_stop(&self) -> bool {
        self.call(|py| py.check_signals());
        self.raised.get().is_some()
    }
}

/// Calls `work` with progress that goes to Python.
pub fn observed<T: Send>(
    py: Python<'_>,
    is_quiet: bool,
    work: impl FnOnce(Progress) -> qcc::Result<T> + Send,
) -> PyResult<T> {
    let interpreter = Interpreter { raised: Arc::default(), is_quiet };
    let progress = Progress::new(interpreter.clone());
    let result = py.detach(|| work(progress));
    match interpreter.raised.get() {
        Some(raised) => Err(raised.clone_ref(py)),
        None => result.map_err(exception),
    }
}
