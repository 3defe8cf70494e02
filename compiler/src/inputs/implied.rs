//! The inputs that a caller need not give: state before the first run, and a text's mask and positions.

use qcc_ir::diagnostic::{Error, Result, quoted};
use qcc_ir::{Dim, Tensor};

use crate::Port;
use crate::model::{InputRole, StateRole};

pub(crate) fn state_of(port: &Port) -> Option<&StateRole> {
    if let Some(InputRole::State(state)) = &port.role { Some(state) } else { None }
}

pub(crate) fn has_cache(ports: &[Port]) -> bool {
    ports.iter().filter_map(state_of).any(|state| state.grows_along.is_some())
}

/// Whether `port` can be made. With a mask of ones, padding would be read as text, so only `of_text` has one made.
pub(crate) fn is_implied(port: &Port, of_text: bool) -> bool {
    match port.role {
        Some(InputRole::State(_)) => true,
        Some(InputRole::Positions | InputRole::Mask | InputRole::Segments) => of_text,
        Some(InputRole::Tokens { .. }) | None => false,
    }
}

/// What implied inputs take from the given ones.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub batch: usize,
    /// The tokens of earlier runs.
    pub past: usize,
    /// The tokens of this one.
    pub new: usize,
}

impl Extent {
    pub fn of<'a>(given: impl IntoIterator<Item = (&'a Port, &'a Tensor)>) -> Self {
        let mut extent = Self { batch: 1, past: 0, new: 0 };
        let mut has_batch = false;
        for (port, tensor) in given.into_iter().filter(|(port, tensor)| port.ty.rank() == tensor.rank()) {
            let shape = tensor.shape();
            if let Some(state) = state_of(port) {
                extent.past = state.grows_along.map_or(extent.past, |axis| shape[axis]);
                continue;
            }
            if let Some(InputRole::Tokens { .. }) = port.role {
                extent.new = shape[shape.len() - 1];
            }
            if shape.len() > 1 && !has_batch {
                has_batch = true;
                let is_batch = |dim: &Dim| dim.as_symbol().is_some_and(|name| name.to_lowercase().contains("batch"));
                let free_first = (!port.is_whole && port.ty.shape[0].fixed().is_none()).then_some(0);
                let is_text = matches!(port.role, Some(InputRole::Tokens { .. }));
                let axis = port.ty.shape.iter().position(is_batch).or(free_first).or(is_text.then_some(0));
                extent.batch = axis.map_or(1, |axis| shape[axis]);
            }
        }
        extent
    }

    /// The tensor for a port that [is implied](is_implied).
    pub fn make(self, port: &Port) -> Result<Tensor> {
        let Self { batch, past, new } = self;
        let elem = port.ty.elem.clone();
        let rows = |row: Vec<i64>| {
            let shape = [batch, row.len()];
            Tensor::from_i64(elem.clone(), &shape[1..], &row)?.broadcast_to(&shape[2 - port.ty.rank().min(2)..])
        };
        let made = match &port.role {
            Some(InputRole::State(state)) => {
                let shape: Vec<_> = state.first_shape.iter().map(|size| size.unwrap_or(batch)).collect();
                Tensor::zeros(elem.clone(), &shape)
            }
            Some(InputRole::Positions) => rows((past as i64..).take(new).collect()),
            Some(InputRole::Mask) => rows(vec![1; past + new]),
            _ => rows(vec![0; new]),
        };
        made.map_err(|cause| Error::data(cause).within(format_args!("input {}", quoted(&port.name))))
    }
}

/// Which of a model's inputs some data gives.
pub(crate) struct Given {
    is_given: Vec<bool>,
}

impl Given {
    /// Every input but those that are implied and that the data does not `have`.
    pub fn new(inputs: &[Port], is_text: bool, have: impl Fn(&Port) -> bool) -> Self {
        let of_text = is_text || has_cache(inputs);
        Self { is_given: inputs.iter().map(|port| !is_implied(port, of_text) || have(port)).collect() }
    }

    pub fn contains(&self, input: usize) -> bool {
        self.is_given[input]
    }

    pub fn among<T: Clone>(&self, all: &[T]) -> Vec<T> {
        all.iter().zip(&self.is_given).filter(|(_, is_given)| **is_given).map(|(item, _)| item.clone()).collect()
    }

    /// A tensor for each of `inputs`, from one for each that is given.
    pub fn completed(&self, inputs: &[Port], given: Vec<Tensor>) -> Result<Vec<Tensor>> {
        if given.len() == inputs.len() {
            return Ok(given);
        }
        let extent = Extent::of(self.among(inputs).iter().zip(&given));
        let mut given = given.into_iter();
        let tensor =
            |(port, &is_given)| given.by_ref().take(usize::from(is_given)).next().map_or_else(|| extent.make(port), Ok);
        inputs.iter().zip(&self.is_given).map(tensor).collect()
    }
}
