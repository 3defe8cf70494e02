//! Runs that hand state from one to the next, leaving it wherever the back end keeps it.

use std::sync::Arc;

use qcc_backend::StatefulExecutor;
use qcc_ir::Tensor;

use super::Session;
use super::compile::Compiled;
use qcc_ir::diagnostic::Result;

/// The state of a model whose last outputs return as its first inputs. Every call must be given the same session.
pub(crate) enum Stepper {
    OnHost(Vec<Tensor>),
    Held { compiled: Arc<Compiled>, executor: Box<dyn StatefulExecutor> },
}

impl Stepper {
    pub fn new(state: Vec<Tensor>) -> Self {
        Self::OnHost(state)
    }

    /// The outputs before the state, for the inputs after it. A run that fails leaves the state as it was.
    pub fn step(&mut self, session: &Session, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let blame = |error| session.model.blame(error);
        if let Self::Held { compiled, executor } = self
            && compiled.takes_last(inputs)
        {
            return executor.step(inputs).map_err(blame);
        }
        let state = self.state(session)?;
        let compiled = session.compiled(&[&state, inputs].concat(), session.threads)?;
        let stays = session.backend.takes_open_shapes() || keeps_shapes(session, state.len());
        let mut executor = compiled.program.clone().stateful_executor(state).map_err(blame)?;
        let outputs = executor.step(inputs).map_err(blame)?;
        session.tell_remarks(&compiled);
        *self = match stays && compiled.first_bound_value().is_none() {
            true => Self::Held { compiled, executor },
            // The next state may need another program.
            false => Self::OnHost(executor.state().map_err(blame)?),
        };
        Ok(outputs)
    }

    pub fn state(&mut self, session: &Session) -> Result<Vec<Tensor>> {
        match self {
            Self::OnHost(state) => Ok(state.clone()),
            Self::Held { executor, .. } => executor.state().map_err(|error| session.model.blame(error)),
        }
    }
}

/// Whether no run can lengthen the state. A size that only has another name is taken to be the batch.
fn keeps_shapes(session: &Session, count: usize) -> bool {
    let graph = session.model.graph();
    let mut leaving = graph.outputs().iter().rev().take(count).flat_map(|output| &graph.ty(output.value).shape);
    leaving.all(|dim| dim.fixed().is_some() || dim.as_symbol().is_some())
}
