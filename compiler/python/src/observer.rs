//! Python's warnings and Ctrl-C, for work that runs without the interpreter's lock.

use std::sync::{Arc, OnceLock};

use pyo3::prelude::*;
use qcc::{Compiler, Observer, Progress};

/// Holds what Python raised meanwhile: a `KeyboardInterrupt`, or a warning that is set to be an error.
#[derive(Clone, Default)]
struct Interpreter(Arc<OnceLock<PyErr>>);

impl Interpreter {
    fn call(&self, call: impl FnOnce(Python<'_>) -> PyResult<()>) {
        if let Err(raised) = Python::attach(call) {
            let _ = self.0.set(raised);
        }
    }
}

impl Observer for Interpreter {
    fn warn(&self, message: &str) {
        self.call(|py| py.import("qcc.errors")?.call_method1("warn", (message,)).map(drop));
    }

    fn should_stop(&self) -> bool {
        self.call(|py| py.check_signals());
        self.0.get().is_some()
    }
}

/// Calls `work` with a compiler that reports to Python.
pub fn observed<T: Send>(py: Python<'_>, work: impl FnOnce(Compiler) -> T + Send) -> PyResult<T> {
    let interpreter = Interpreter::default();
    let progress = Progress::new(interpreter.clone());
    let result = py.detach(|| work(Compiler::new().with_progress(progress)));
    interpreter.0.get().map_or(Ok(result), |raised| Err(raised.clone_ref(py)))
}
