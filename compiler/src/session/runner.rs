//! One thread's working memory for a session.

use std::sync::Arc;

use qcc_backend::{Executor, StepProfile};
use qcc_ir::Tensor;

use super::Session;
use super::compile::Compiled;
use crate::Samples;
use qcc_ir::diagnostic::Result;

/// Runs a [`Session`]'s model, one inference at a time. All the runners of a session share its weights.
pub struct Runner<'a> {
    session: &'a Session,
    threads: usize,
    active: Option<Active>,
    /// The state that the last sample of a data set left.
    carried: Vec<Tensor>,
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

    /// Like [`run`](Self::run), with the state that `samples` carry. Those must be run in order.
    pub(crate) fn run_sample(&mut self, samples: &Samples, index: usize, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        if samples.carried().is_empty() {
            return self.run(inputs);
        }
        let mut inputs = inputs.to_vec();
        if samples.follows_on(index)? {
            for ((input, _), state) in samples.carried().iter().zip(&self.carried) {
                inputs[*input] = state.clone();
            }
        }
        let outputs = self.run(&inputs)?;
        let named = self.session.model.graph().outputs();
        let position = |(_, name): &(usize, String)| named.iter().position(|output| output.name == *name);
        self.carried = samples.carried().iter().filter_map(position).map(|output| outputs[output].clone()).collect();
        Ok(outputs)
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
