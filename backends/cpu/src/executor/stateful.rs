//! Runs that hand state from one to the next. A cache stays in its buffer, and each run adds to its end.

use qcc_backend::{Error, StatefulExecutor};
use qcc_ir::{OpError, Tensor};

use super::Frame;
use crate::step::Resources;

pub(super) struct WithState {
    pub frame: Frame,
    pub resources: Resources,
    /// A piece that the frame keeps is here as it was before the first run.
    pub state: Vec<Tensor>,
}

impl StatefulExecutor for WithState {
    fn step(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>, Error> {
        let (count, total) = (self.state.len(), self.frame.output_count());
        let first = total
            .checked_sub(count)
            .ok_or_else(|| OpError::mismatch("the number of outputs", count, total).at("state"))?;
        self.state.extend_from_slice(inputs);
        let ran = self.run(first, count);
        self.state.truncate(count);
        let (outputs, next) = ran?;
        for (input, next) in next.into_iter().enumerate() {
            match next {
                Some(next) => self.state[input] = next,
                None => self.frame.keep(input, first + input),
            }
        }
        Ok(outputs)
    }

    fn state(&mut self) -> Result<Vec<Tensor>, Error> {
        let piece = |(input, tensor): (usize, &Tensor)| self.frame.kept(input).unwrap_or_else(|| Ok(tensor.clone()));
        self.state.iter().enumerate().map(piece).collect()
    }
}

/// The outputs before the state, and each piece of state that does not stay in the frame.
type Ran = (Vec<Tensor>, Vec<Option<Tensor>>);

impl WithState {
    /// `self.state` holds all the inputs meanwhile.
    fn run(&mut self, first: usize, count: usize) -> Result<Ran, Error> {
        let (frame, inputs) = (&mut self.frame, &self.state[..]);
        frame.compute(inputs, &mut self.resources)?;
        let outputs = (0..first).map(|output| frame.output(output, inputs)).collect::<Result<_, _>>()?;
        let copied = |input| (!frame.can_keep(input, first + input)).then(|| frame.output(first + input, inputs));
        Ok((outputs, (0..count).map(|input| copied(input).transpose()).collect::<Result<_, _>>()?))
    }
}
