//! Running a data set, with threads across its samples.

use qcc_ir::Tensor;
use qcc_ir::diagnostic::Result;

use super::{Runner, Session};
use crate::Samples;
use crate::parallel::in_order;

impl Session {
    /// A runner that keeps to the thread that calls it.
    pub(crate) fn sample_runner(&self) -> Runner<'_> {
        Runner::new(self, 1, None)
    }

    /// A runner for each thread that `count` samples can keep busy or, to spare memory, one with all the threads.
    pub(crate) fn sample_runners(&self, count: usize) -> Vec<Runner<'_>> {
        if self.spares_memory {
            return vec![self.runner()];
        }
        (0..self.threads.min(count).max(1)).map(|_| self.sample_runner()).collect()
    }

    /// Runners for all of `samples`. Where one sample needs the state that the last left, there is only one.
    pub(crate) fn runners_for(&self, samples: &Samples) -> Vec<Runner<'_>> {
        self.sample_runners(if samples.carried().is_empty() { samples.len() } else { 1 })
    }

    /// Runs every sample, with threads across samples, and gives `consume` each one's index and outputs, in order.
    ///
    /// Declared [state](crate::Model::with_state) that the data has no arrays for is carried from sample to sample.
    pub fn run_all(
        &self,
        samples: &Samples,
        consume: impl FnMut(usize, Vec<Tensor>) -> Result<()> + Send,
    ) -> Result<()> {
        self.map_samples(samples, "running", |_, _, outputs| Ok(outputs), consume)
    }

    /// Runs every sample and calls `map(index, inputs, outputs)` on the same thread. `consume` gets the results in order.
    pub(crate) fn map_samples<T>(
        &self,
        samples: &Samples,
        task: &str,
        map: impl Fn(usize, Vec<Tensor>, Vec<Tensor>) -> Result<T> + Sync,
        mut consume: impl FnMut(usize, T) -> Result<()> + Send,
    ) -> Result<()> {
        let _span = tracing::info_span!("samples", name = %task).entered();
        let task = self.progress.task(task, samples.len());
        let work = |runner: &mut Runner, index| {
            let inputs = samples.get(index)?;
            let outputs = runner.run_sample(samples, index, &inputs).map_err(|error| samples.blame(index, error))?;
            map(index, inputs, outputs)
        };
        let consume = |index, result| consume(index, result).and_then(|()| task.advance());
        in_order(&mut self.runners_for(samples), samples.len(), work, consume)
    }
}

impl Runner<'_> {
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
}
