//! Runs that hand state from one to the next, as the steps of training do.

use qcc_ir::{OpError, Tensor};

use crate::{Error, Executor};

/// Runs a program again and again, and holds its state between runs.
///
/// The state is the graph's first inputs. As many of its last outputs are the next state.
pub trait StatefulExecutor: Send {
    /// The outputs before the state, for the inputs after it. A run that fails leaves the state as it was.
    fn step(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>, Error>;

    /// The state that the next run will start from.
    fn state(&mut self) -> Result<Vec<Tensor>, Error>;
}

pub(crate) struct OnHost {
    pub executor: Box<dyn Executor>,
    pub state: Vec<Tensor>,
}

impl StatefulExecutor for OnHost {
    fn step(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>, Error> {
        let mut outputs = self.executor.run(&[&self.state, inputs].concat())?;
        let too_few = || OpError::mismatch("the number of outputs", self.state.len(), outputs.len()).at("state");
        self.state = outputs.split_off(outputs.len().checked_sub(self.state.len()).ok_or_else(too_few)?);
        Ok(outputs)
    }

    fn state(&mut self) -> Result<Vec<Tensor>, Error> {
        Ok(self.state.clone())
    }
}
