//! One thread's working memory for a session.

use std::sync::Arc;

use qcc_backend::{Executor, StepProfile};
use qcc_ir::Tensor;

use super::compile::Compiled;
use super::{Buffer, Session};
use qcc_ir::diagnostic::Result;

/// Runs a [`Session`]'s model, one inference at a time. All the runners of a session share its weights.
pub struct Runner<'a> {
    pub(super) session: &'a Session,
    threads: usize,
    active: Option<Active>,
    /// The state that the last sample of a data set left.
    pub(super) carried: Vec<Tensor>,
}

/// The program that ran last.
pub(super) struct Active {
    compiled: Arc<Compiled>,
    executor: Box<dyn Executor>,
    has_run: bool,
}

impl<'a> Runner<'a> {
    pub(super) fn new(session: &'a Session, threads: usize, active: Option<Active>) -> Self {
        Self { session, threads, active, carried: Vec::new() }
    }

    pub(super) fn into_active(self) -> Option<Active> {
        self.active
    }

    /// The outputs for one tensor an input. Tensors of another type are converted, if no value is lost.
    pub fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.execute(inputs, |executor, inputs| executor.run(inputs))
    }

    /// Like [`run`](Self::run), with a buffer of the caller's for each output.
    pub fn run_into(&mut self, inputs: &[Tensor], outputs: &mut [Buffer<'_>]) -> Result<()> {
        self.session.fill(outputs, &self.run(inputs)?)
    }

    pub(super) fn profile(&mut self, inputs: &[Tensor]) -> Result<Vec<StepProfile>> {
        self.execute(inputs, |executor, inputs| executor.profile(inputs))
    }

    fn execute<T>(
        &mut self,
        inputs: &[Tensor],
        call: fn(&mut dyn Executor, &[Tensor]) -> Result<T, qcc_backend::Error>,
    ) -> Result<T> {
        let blame = |error| self.session.model.blame(error);
        if let Some(active) = self.active.as_mut().filter(|active| active.has_run && active.compiled.takes(inputs)) {
            return call(&mut *active.executor, inputs).map_err(blame);
        }
        let inputs = self.session.converted(inputs)?;
        let active = match self.active.take().filter(|active| active.compiled.takes(&inputs)) {
            Some(active) => active,
            None => {
                let compiled = self.session.compiled(&inputs, self.threads)?;
                Active { executor: compiled.program.clone().executor().map_err(blame)?, compiled, has_run: false }
            }
        };
        let active = self.active.insert(active);
        let result = call(&mut *active.executor, &inputs).map_err(blame)?;
        if !std::mem::replace(&mut active.has_run, true) {
            self.session.tell_remarks(&active.compiled);
        }
        Ok(result)
    }
}
