//! How long work tells its caller what it is doing.

#[cfg(feature = "cli")]
mod terminal;

use std::collections::HashSet;
use std::sync::{Arc, Mutex, PoisonError};

use qcc_ir::diagnostic::{Error, ErrorKind, Result};

/// Receives progress and warnings, from any thread.
pub trait Observer: Send + Sync {
    /// A task of `steps` steps begins.
    fn begin(&self, _task: &str, _steps: usize) {}

    /// One more step is done.
    fn advance(&self) {}

    /// The task has ended, well or not.
    fn end(&self) {}

    /// Something that the user should know, which does not stop the work.
    fn warn(&self, _message: &str) {}

    /// Asked after each step; `true` ends the work with [`ErrorKind::Interrupted`].
    fn should_stop(&self) -> bool {
        false
    }
}

/// Where progress and warnings go. By default, nowhere.
#[derive(Clone, Default)]
pub struct Progress {
    observer: Option<Arc<dyn Observer>>,
    /// The warnings so far, where none is to be given twice.
    told: Option<Arc<Mutex<HashSet<String>>>>,
}

impl Progress {
    /// Sends everything to `observer`.
    pub fn new(observer: impl Observer + 'static) -> Self {
        Self { observer: Some(Arc::new(observer)), told: None }
    }

    /// The same, but it and its clones give each warning once.
    pub(crate) fn without_repeats(&self) -> Self {
        Self { observer: self.observer.clone(), told: Some(self.told.clone().unwrap_or_default()) }
    }

    /// Begins a task, which ends when the result is dropped.
    pub(crate) fn task(&self, name: &str, steps: usize) -> Task<'_> {
        self.observer.iter().for_each(|observer| observer.begin(name, steps));
        Task(self.observer.as_deref())
    }

    pub(crate) fn warn(&self, message: impl AsRef<str>) {
        let message = message.as_ref();
        if self
            .told
            .as_ref()
            .is_none_or(|told| told.lock().unwrap_or_else(PoisonError::into_inner).insert(message.into()))
        {
            self.observer.iter().for_each(|observer| observer.warn(message));
        }
    }
}

pub(crate) struct Task<'a>(Option<&'a dyn Observer>);

impl Task<'_> {
    /// Counts one step, and fails if the observer wants the work to stop.
    pub(crate) fn advance(&self) -> Result<()> {
        let Some(observer) = self.0 else { return Ok(()) };
        observer.advance();
        if observer.should_stop() { Err(Error::new(ErrorKind::Interrupted, "interrupted")) } else { Ok(()) }
    }
}

impl Drop for Task<'_> {
    fn drop(&mut self) {
        self.0.iter().for_each(|observer| observer.end());
    }
}
