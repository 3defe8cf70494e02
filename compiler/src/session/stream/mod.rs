//! Streams: runs that keep a model's state, so that the caller passes only what is new.

mod graph;

use std::sync::{Arc, Mutex};

use graph::{Holding, rearranged};
use qcc_ir::diagnostic::{Error, Result, listed, quoted};
use qcc_ir::{Dim, Graph, Tensor};

use super::{Session, Stepper, clean_up, locked};
use crate::Port;
use crate::inputs::{Extent, convert_inputs, has_cache, is_implied, state_of};
use crate::model::{InputRole, SharedSizes, state_pairs};

/// The most tokens in one stream, for a model whose graph sets no limit of its own.
const MAX_CONTEXT: usize = 1 << 17;

/// What all the streams of a model share.
pub(super) struct Streamed {
    session: Session,
    /// The model's inputs that are state, and how each is held.
    state: Vec<(Port, Holding)>,
    /// Its other inputs.
    fed: Vec<Port>,
    /// Those of them that the caller gives.
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    has_cache: bool,
    context: usize,
}

/// One run after another of a model with state, such as the frames of a sound or the tokens of a text.
///
/// The state starts as zeros, and a key-value cache as empty. A model with a cache also gets its mask and its positions
/// from the stream. All the streams of a [`Session`] share its weights, and each may go to a thread of its own.
pub struct Stream {
    model: Arc<Streamed>,
    /// Empty before the first run, which decides the size of the batch.
    stepper: Mutex<Option<Stepper>>,
    /// The tokens so far.
    position: usize,
    /// The batch of the runs so far.
    batch: Option<usize>,
}

impl Session {
    /// A new stream. It carries the [state](crate::Model::state) of the model, if that has any.
    pub fn stream(&self) -> Result<Stream> {
        self.stream_of(None)
    }

    /// With `only_last`, the stream gives only that output, and only for the last position.
    pub(super) fn stream_of(&self, only_last: Option<usize>) -> Result<Stream> {
        let mut streamed = locked(&self.streamed);
        let model = match streamed.get(&only_last) {
            Some(model) => model.clone(),
            None => Arc::new(Streamed::new(self, only_last).map_err(|error| self.model.blame(error))?),
        };
        streamed.insert(only_last, model.clone());
        Ok(Stream { model, stepper: Mutex::new(None), position: 0, batch: None })
    }
}

impl Streamed {
    fn new(session: &Session, only_last: Option<usize>) -> Result<Self> {
        let graph = graph_to_stream(session)?;
        let pairs = state_pairs(&graph);
        let ports = session.model.with_graph(graph.clone()).inputs();
        let has_cache = has_cache(&ports);
        let fed: Vec<_> = ports.iter().filter(|port| state_of(port).is_none()).cloned().collect();
        let context = ports.iter().find_map(|port| match port.role {
            Some(InputRole::Tokens { context, .. }) => context,
            _ => None,
        });
        let streaming = session.sibling(rearranged(&graph, &pairs, only_last)?)?;
        let mut outputs = streaming.outputs();
        outputs.truncate(outputs.len() - pairs.len());
        Ok(Self {
            session: streaming,
            state: pairs.iter().map(|pair| (ports[pair.input].clone(), Holding::of(&graph, pair))).collect(),
            inputs: fed.iter().filter(|port| !is_implied(port, has_cache)).cloned().collect(),
            fed,
            outputs,
            has_cache,
            context: context.unwrap_or(MAX_CONTEXT),
        })
    }
}

/// Some files give the new tokens, the cache and the mask one name for their lengths, which only a first run bears out.
fn graph_to_stream(session: &Session) -> Result<Graph> {
    let length = |port: &Port| match &port.role {
        Some(InputRole::Tokens { .. } | InputRole::Mask) => port.ty.shape.last().cloned(),
        _ => Some(port.ty.shape[state_of(port)?.grows_along?].clone()),
    };
    let kind = |port: &Port| port.role.as_ref().map(std::mem::discriminant);
    let is_misnamed = |name: &str| {
        let mut named = session.inputs.iter().filter(|port| length(port) == Some(Dim::symbol(name))).map(kind);
        named.next().is_some_and(|first| named.any(|other| other != first))
    };
    let has_misnamed = session.inputs.iter().filter_map(length).any(|dim| dim.as_symbol().is_some_and(is_misnamed));
    match &session.source {
        Some(source) if has_misnamed && has_cache(&session.inputs) => {
            clean_up(SharedSizes::parted(source, is_misnamed)?, &session.backend.rules())
        }
        _ => Ok(session.model.graph().clone()),
    }
}

pub(super) fn check_tokens(tokens: &[i64], vocabulary: usize) -> Result<()> {
    if tokens.is_empty() {
        return Err(Error::data("the prompt is empty").with_help("give at least one token"));
    }
    match tokens.iter().find(|token| !(0..vocabulary as i64).contains(token)) {
        Some(token) => Err(Error::data(format!("the prompt has the token {token}, but the model has {vocabulary}"))
            .with_help("use the tokenizer that comes with the model")),
        None => Ok(()),
    }
}

impl Stream {
    /// The inputs that [`run`](Self::run) takes, in order.
    pub fn inputs(&self) -> &[Port] {
        &self.model.inputs
    }

    /// The outputs that it gives: the model's, without the state.
    pub fn outputs(&self) -> &[Port] {
        &self.model.outputs
    }

    /// The outputs for one tensor an input. A run that fails leaves the stream as it was.
    pub fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let model = &*self.model;
        if inputs.len() != model.inputs.len() {
            let names = listed(model.inputs.iter().map(|input| &input.name));
            return Err(Error::data(format!("{} arrays were given, but the stream takes {names}", inputs.len())));
        }
        let inputs = convert_inputs(inputs, &model.inputs)?;
        let extent = Extent { past: self.position, ..Extent::of(model.inputs.iter().zip(&inputs)) };
        self.check(&inputs, extent).map_err(|error| model.session.model.blame(error))?;
        let mut given = inputs.into_iter();
        let mut fed = Vec::with_capacity(model.fed.len());
        for port in &model.fed {
            fed.extend(if is_implied(port, model.has_cache) { Some(extent.make(port)?) } else { given.next() });
        }
        let mut stepper = locked(&self.stepper);
        let outputs = match &mut *stepper {
            Some(stepper) => stepper.step(&model.session, &fed)?,
            None => {
                let state = model.state.iter().map(|(port, holding)| holding.held(&extent.make(port)?));
                let mut first = Stepper::new(state.collect::<Result<_>>()?);
                let outputs = first.step(&model.session, &fed)?;
                *stepper = Some(first);
                outputs
            }
        };
        self.position += extent.new;
        self.batch = Some(extent.batch);
        Ok(outputs)
    }

    fn check(&self, inputs: &[Tensor], extent: Extent) -> Result<()> {
        let has_batched_state = || {
            self.model
                .state
                .iter()
                .filter_map(|(port, _)| state_of(port))
                .any(|state| state.first_shape.contains(&None))
        };
        if let Some(batch) = self.batch.filter(|&batch| batch != extent.batch && has_batched_state()) {
            return Err(Error::data(format!("the stream has a batch of {batch}, but this run has {}", extent.batch))
                .with_help("reset the stream, or make another"));
        }
        for (port, tensor) in self.model.inputs.iter().zip(inputs).filter(|_| self.model.has_cache) {
            if let Some(InputRole::Tokens { vocabulary, .. }) = port.role {
                check_tokens(&tensor.to_i64(), vocabulary)?;
                self.check_room(extent.new)?;
            }
        }
        Ok(())
    }

    /// The most tokens that the stream can hold.
    pub(super) fn context(&self) -> usize {
        self.model.context
    }

    /// Refuses `count` more tokens if the context cannot hold them.
    pub(super) fn check_room(&self, count: usize) -> Result<()> {
        let (needed, context) = (self.position.saturating_add(count), self.model.context);
        if needed <= context {
            return Ok(());
        }
        let error = Error::data(format!("the context would be {needed} tokens long, and the most is {context}"));
        Err(self.model.session.model.blame(error.with_help("give a shorter text, or ask for fewer tokens")))
    }

    /// Forgets all earlier runs.
    pub fn reset(&mut self) {
        *locked(&self.stepper) = None;
        (self.position, self.batch) = (0, None);
    }

    /// A stream that goes on from where this one is, with a copy of its state.
    pub fn try_clone(&self) -> Result<Self> {
        let state = locked(&self.stepper).as_mut().map(|stepper| stepper.state(&self.model.session)).transpose()?;
        Ok(Self { model: self.model.clone(), stepper: Mutex::new(state.map(Stepper::new)), ..*self })
    }

    /// What the next run will start from, under the names of the model's inputs. Before the first run there is nothing.
    pub fn state(&self) -> Result<Vec<(String, Tensor)>> {
        let held = locked(&self.stepper).as_mut().map(|stepper| stepper.state(&self.model.session)).transpose()?;
        let named =
            |((port, holding), held): (&(Port, Holding), Tensor)| Ok((port.name.clone(), holding.as_input(&held)?));
        self.model.state.iter().zip(held.unwrap_or_default()).map(named).collect()
    }

    /// Goes on from `state`, which has a tensor for each input that is state. Other names are passed over.
    pub fn set_state(&mut self, state: &[(String, Tensor)]) -> Result<()> {
        let mut held = Vec::new();
        let mut position = None;
        for (port, holding) in &self.model.state {
            let name = quoted(&port.name);
            let given = state.iter().find(|(own, _)| *own == port.name).map(|(_, tensor)| tensor);
            let given = given.ok_or_else(|| Error::data(format!("there is no tensor for the state {name}")))?;
            let given = convert_inputs(std::slice::from_ref(given), std::slice::from_ref(port))?.remove(0);
            if !given.ty().is_compatible(&port.ty) {
                let (given, wanted) = (given.ty().shape_text(), port.ty.shape_text());
                return Err(Error::data(format!("an array has the shape {given}, but input {name} takes {wanted}")));
            }
            if let Some(length) = state_of(port).and_then(|state| state.grows_along).map(|axis| given.shape()[axis]) {
                let others = *position.get_or_insert(length);
                if others != length {
                    return Err(Error::data(format!(
                        "the cache {name} holds {length} tokens, but another holds {others}"
                    )));
                }
            }
            held.push(holding.held(&given)?);
        }
        *locked(&self.stepper) = Some(Stepper::new(held));
        (self.position, self.batch) = (position.unwrap_or(0), None);
        Ok(())
    }
}
