//! Standard output and standard error. `println!` would panic on a closed pipe.

use std::cell::RefCell;
use std::fmt::Display;
use std::io::{self, BufWriter, Write};

use serde::Serialize;

use qcc_ir::diagnostic::{Error, Result};

thread_local! {
    static CAPTURED: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Calls `command`, and returns its results in place of printing them.
pub(super) fn captured<T>(command: impl FnOnce() -> T) -> (String, T) {
    let outer = CAPTURED.replace(Some(String::new()));
    let outcome = command();
    (CAPTURED.replace(outer).unwrap_or_default(), outcome)
}

/// Prints a result. A reader that has gone away, as `head` does, is no failure.
pub(super) fn result(text: impl Display) -> Result<()> {
    if CAPTURED.with_borrow_mut(|captured| captured.as_mut().map(|captured| *captured += &text.to_string())).is_some() {
        return Ok(());
    }
    let mut out = BufWriter::new(io::stdout().lock());
    match write!(out, "{text}").and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Error::from(error).within("standard output")),
        _ => Ok(()),
    }
}

pub(super) fn json(value: &impl Serialize) -> Result<()> {
    result(serde_json::to_string_pretty(value).map_err(io::Error::from)? + "\n")
}

/// Prints a line on standard error.
pub fn remark(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}
