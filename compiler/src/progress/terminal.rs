//! Bars and warnings on standard error.

use std::io::Write;
use std::sync::{Mutex, PoisonError};

use indicatif::{ProgressBar, ProgressStyle};

use super::{Observer, Progress};

impl Progress {
    /// Prints warnings on standard error, and draws bars there if it is a terminal.
    pub fn terminal() -> Self {
        Self::new(Terminal::default())
    }
}

/// One bar for each task that has begun and not ended; the innermost advances.
#[derive(Default)]
struct Terminal(Mutex<Vec<ProgressBar>>);

impl Terminal {
    fn bars(&self) -> std::sync::MutexGuard<'_, Vec<ProgressBar>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Observer for Terminal {
    fn begin(&self, task: &str, steps: usize) {
        let style = ProgressStyle::with_template("{msg} [{bar:30}] {pos}/{len}, {eta} left");
        let style = style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ");
        self.bars().push(ProgressBar::new(steps as u64).with_style(style).with_message(task.to_owned()));
    }

    fn advance(&self) {
        self.bars().last().inspect(|bar| bar.inc(1));
    }

    fn end(&self) {
        self.bars().pop().inspect(|bar| bar.finish_and_clear());
    }

    fn warn(&self, message: &str) {
        // `eprintln!` would panic on a closed pipe.
        let print = || drop(writeln!(std::io::stderr(), "warning: {message}"));
        match self.bars().last() {
            Some(bar) => bar.suspend(print),
            None => print(),
        }
    }
}
