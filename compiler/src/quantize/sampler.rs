//! Running graphs on the calibration samples, in an order that depends only on their values.

use std::collections::HashSet;
use std::sync::Arc;

use qcc_ir::diagnostic::{Error, Result};
use qcc_ir::{Binding, Dim, Graph, Tensor};
use qcc_passes::PassError;
use qcc_passes::quantize::{Digest, STRAY_REACH, Sampler};

use super::QuantizeOptions;
use crate::data::{SampleHash, take_rows};
use crate::eval::Sample;
use crate::parallel::in_order;
use crate::{Compiler, Dataset, Model, Port, Progress, Runner, Samples, Session};

/// A stray sample would speak for the whole check, so it is not in it. More than one in this many are part of the data.
const OUTLIER_RARITY: usize = 20;

/// With more weights than this, memory matters more than time: one sample runs at a time, on weights that are not copied.
const LARGE_MODEL_BYTES: usize = 400_000_000;

/// An output that returns as an input, by their positions, and its present value.
#[derive(Clone)]
struct State {
    output: usize,
    input: usize,
    value: Tensor,
}

#[derive(Clone, Copy)]
struct Entry {
    hash: SampleHash,
    /// Its index in the data.
    index: usize,
    /// The greatest size among its floats.
    peak: f32,
}

#[derive(Clone)]
pub(super) struct Calibration<'a> {
    compiler: &'a Compiler,
    options: &'a QuantizeOptions,
    samples: Arc<Samples>,
    /// How many samples make one inference. A model with a fixed batch gets its rows as samples of their own, so that
    /// the batch size changes nothing.
    batch: usize,
    order: Vec<Entry>,
    /// Those that were taken out of the order for the check.
    set_aside: Vec<SampleHash>,
    /// In the order of their inputs.
    states: Vec<State>,
    gives_remarks: bool,
    is_for_a_large_model: bool,
}

impl<'a> Calibration<'a> {
    /// Reads every sample once, which also finds a bad one before any long work.
    pub fn new(compiler: &'a Compiler, options: &'a QuantizeOptions, data: &Dataset, graph: &Graph) -> Result<Self> {
        let model = Model::from(graph.clone());
        let states = options.states.iter().map(|(output, input)| state(&model, output, input));
        let mut states: Vec<_> = states.collect::<Result<_>>()?;
        states.sort_by_key(|state| state.input);
        if states.windows(2).any(|pair| pair[0].input == pair[1].input) {
            return Err(Error::options("two outputs return as the same input"));
        }
        let mut ports = model.inputs();
        for state in states.iter().rev() {
            ports.remove(state.input);
        }
        ports.iter_mut().for_each(|port| port.repeats = !states.is_empty());
        let samples = data.samples(&ports)?;
        samples.warnings().iter().for_each(|warning| compiler.progress().warn(warning));
        let (_, batch) = samples.rows(0)?;
        let order = Vec::new();
        let mut calibration = Self {
            compiler,
            options,
            samples: samples.into(),
            batch: 1,
            order,
            set_aside: Vec::new(),
            states,
            gives_remarks: false,
            is_for_a_large_model: weight_bytes(graph) > LARGE_MODEL_BYTES,
        };
        // The rows of a model with state are streams side by side, which must stay in their places.
        if batch > 1
            && calibration.states.is_empty()
            && let Some(ports) = ports.iter().map(|port| one_row(port, batch)).collect::<Option<Vec<_>>>()
        {
            let rows = data.clone().limit(calibration.samples.len() * batch).samples(&ports)?;
            let by_rows = Self { samples: rows.into(), batch, ..calibration.clone() };
            if by_rows.has_independent_rows(graph)? {
                calibration = by_rows;
            }
        }
        calibration.put_in_order()?;
        Ok(calibration)
    }

    /// Whether a row gives the same outputs last among others as first among copies of itself.
    ///
    /// If not, axis 0 is time or channels, and no batch.
    fn has_independent_rows(&self, graph: &Graph) -> Result<bool> {
        /// Kernels may add in another order at another place.
        const TOLERANCE: f32 = 1e-4;
        let session = self.session(graph)?;
        let rows: Vec<_> = (0..self.batch.min(self.samples.len())).collect();
        let last = rows.len() - 1;
        let among_others = session.run(&self.inputs(&rows, &[])?)?;
        let among_copies = session.run(&self.inputs(&[last], &[])?)?;
        let are_alike = |(a, b): (&Tensor, &Tensor)| {
            let allowed = TOLERANCE * peak(std::slice::from_ref(a));
            a.shape() == b.shape()
                && a.to_f32().iter().zip(&*b.to_f32()).all(|(a, b)| a == b || (a - b).abs() <= allowed)
        };
        Ok(self.row_of(&among_others, last)?.iter().zip(&self.row_of(&among_copies, 0)?).all(are_alike))
    }

    /// The CPU's remarks on a graph that is only probed would mislead, so they are left out.
    fn session(&self, graph: &Graph) -> Result<Session> {
        let model = Model::from(graph.clone());
        let options = self.options.session.clone().sparing_memory(self.is_for_a_large_model);
        match options.is_on_cpu() && !self.gives_remarks {
            true => self.compiler.clone().with_progress(Progress::default()).session(&model, &options),
            false => self.compiler.session(&model, &options),
        }
    }

    fn put_in_order(&mut self) -> Result<()> {
        let samples = &self.samples;
        let task = self.compiler.progress().task("reading samples", samples.len());
        let read = |(): &mut (), index| {
            let inputs = samples.get(index)?;
            Ok(Entry { hash: SampleHash::of(&inputs), index, peak: peak(&inputs) })
        };
        in_order(&mut vec![(); self.options.session.thread_count()], samples.len(), read, |_, entry| {
            self.order.push(entry);
            task.advance()
        })?;
        // A stream's order is part of its data.
        if self.states.is_empty() {
            self.order.sort_unstable_by_key(|entry| (entry.hash, entry.index));
        }
        Ok(())
    }

    /// Whether any of these samples is among `hashes`.
    pub fn overlaps(&self, hashes: &[SampleHash]) -> bool {
        self.order.iter().any(|entry| hashes.contains(&entry.hash))
    }

    pub fn len(&self) -> usize {
        self.order.len()
    }

    /// The hashes of these samples, and of those that were set aside.
    pub fn every_hash(&self) -> Vec<SampleHash> {
        self.order.iter().map(|entry| entry.hash).chain(self.set_aside.iter().copied()).collect()
    }

    /// The first `count` samples, or all if there are fewer.
    pub fn first(&self, count: usize) -> Self {
        Self { order: self.order.iter().take(count).copied().collect(), ..self.clone() }
    }

    /// These samples, and then those of `others` that are not among them.
    pub fn followed_by(&self, others: &Self) -> Self {
        let own: HashSet<_> = self.order.iter().map(|entry| entry.index).collect();
        let new = others.order.iter().filter(|entry| !own.contains(&entry.index));
        Self { order: self.order.iter().chain(new).copied().collect(), ..self.clone() }
    }

    /// Takes away the last `count` samples that are not outliers. `count` is at most half of them all.
    pub fn set_aside(&mut self, count: usize) -> Self {
        let mut peaks: Vec<_> = self.order.iter().map(|entry| entry.peak).collect();
        peaks.sort_by(f32::total_cmp);
        let usual = peaks[peaks.len() / 2];
        let outliers = peaks.iter().filter(|&&peak| peak > STRAY_REACH * usual).count();
        let are_strays = self.states.is_empty() && outliers <= peaks.len().div_ceil(OUTLIER_RARITY);
        let reach = if are_strays { STRAY_REACH * usual } else { f32::INFINITY };
        let mut taken = Vec::new();
        let mut kept = Vec::new();
        for &entry in self.order.iter().rev() {
            let side = if taken.len() < count && entry.peak <= reach { &mut taken } else { &mut kept };
            side.push(entry);
        }
        taken.reverse();
        kept.reverse();
        self.order = kept;
        self.set_aside.extend(taken.iter().map(|entry| entry.hash));
        Self { order: taken, ..self.clone() }
    }

    /// Takes back the samples at `positions` of those that were set aside, and returns these with others in their place.
    pub fn exchange(&mut self, aside: &Self, positions: &[usize]) -> Self {
        let mut new = self.set_aside(positions.len());
        for (position, entry) in aside.order.iter().enumerate() {
            if !positions.contains(&position) {
                new.order.push(*entry);
            } else if let Some(place) = self.set_aside.iter().position(|&hash| hash == entry.hash) {
                self.set_aside.remove(place);
                self.order.push(*entry);
            }
        }
        new
    }

    /// `graph` with the shapes of the first sample.
    pub fn with_first_shapes(&self, graph: &Graph) -> Result<Graph> {
        let inputs = self.inputs(&[self.order[0].index], &self.states)?;
        let shapes: Vec<_> = inputs.iter().map(|input| Binding::Shape(input.shape().to_vec())).collect();
        Ok(graph.specialised(&shapes)?)
    }

    /// The outputs of `graph` for the first sample.
    pub fn run_first(&self, graph: &Graph) -> Result<Vec<Tensor>> {
        let index = self.order[0].index;
        let outputs = self.session(graph)?.run(&self.inputs(&[index], &self.states)?);
        outputs.map_err(|error| self.samples.blame(index, error))
    }

    /// The same samples, for a graph that the user is to hear the back end's remarks on.
    pub fn with_remarks(&self) -> Self {
        Self { gives_remarks: true, ..self.clone() }
    }

    pub fn is_for_a_large_model(&self) -> bool {
        self.is_for_a_large_model
    }

    pub fn has_labels(&self) -> bool {
        self.samples.has_labels()
    }

    /// The labels of the sample at `position` in this order.
    pub fn labels(&self, position: usize) -> Result<Tensor> {
        self.samples.labels(self.order[position].index)
    }

    /// Names the sample at `position` in `error`.
    pub fn blame(&self, position: usize, error: Error) -> Error {
        self.samples.blame(self.order[position].index, error)
    }

    /// The sample at `position`, with these outputs, as the scorer takes it.
    pub fn as_sample<'b>(
        &self,
        position: usize,
        outputs: &'b [Tensor],
        reference: &'b [Tensor],
        labels: Option<&'b Tensor>,
    ) -> Result<Sample<'b>> {
        let (rows, batch) = self.samples.rows(self.order[position].index)?;
        Ok(Sample { outputs, reference, labels, groups: Vec::new(), rows, batch })
    }

    /// Runs `graph` on the first `count` samples, and gives `consume` what `digest` keeps of each, in order.
    pub fn map<T>(
        &self,
        task: &str,
        graph: &Graph,
        count: usize,
        digest: impl Fn(usize, &[Tensor]) -> T + Sync,
        mut consume: impl FnMut(T) -> Result<()> + Send,
    ) -> Result<()> {
        let _span = tracing::info_span!("samples", name = %task).entered();
        let session = self.session(graph)?;
        let inferences: Vec<_> = self.order[..count.min(self.order.len())].chunks(self.batch).collect();
        let task = self.compiler.progress().task(task, inferences.len());
        let runners = session.sample_runners(if self.states.is_empty() { inferences.len() } else { 1 });
        let mut workers: Vec<_> = runners.into_iter().map(|runner| (runner, self.states.clone())).collect();
        let work = |(runner, states): &mut (Runner, Vec<State>), number: usize| {
            let indices: Vec<_> = inferences[number].iter().map(|entry| entry.index).collect();
            let outputs = runner.run(&self.inputs(&indices, states)?);
            let outputs = outputs.map_err(|error| self.samples.blame(indices[0], error))?;
            for state in states {
                state.value = outputs[state.output].clone();
            }
            let digest_row = |row: usize| Ok(digest(number * self.batch + row, &self.row_of(&outputs, row)?));
            (0..indices.len()).map(digest_row).collect::<Result<Vec<T>>>()
        };
        in_order(&mut workers, inferences.len(), work, |_, digests| {
            digests.into_iter().try_for_each(&mut consume)?;
            task.advance()
        })
    }

    /// The inputs of one inference. A short batch is filled up with its last row.
    fn inputs(&self, indices: &[usize], states: &[State]) -> Result<Vec<Tensor>> {
        let mut rows: Vec<_> = indices.iter().map(|&index| self.samples.get(index)).collect::<Result<_>>()?;
        let mut inputs = rows.last().cloned().unwrap_or_default();
        if self.batch > 1 {
            rows.resize(self.batch, inputs.clone());
            for (position, input) in inputs.iter_mut().enumerate() {
                *input = Tensor::concat(&rows.iter().map(|row| &row[position]).collect::<Vec<_>>(), 0)?;
            }
        }
        for state in states {
            inputs.insert(state.input, state.value.clone());
        }
        Ok(inputs)
    }

    /// One sample's share of each tensor. A tensor that has no batch axis is every sample's.
    fn row_of(&self, tensors: &[Tensor], row: usize) -> Result<Vec<Tensor>> {
        let share = |tensor: &Tensor| match *tensor.shape() {
            _ if self.batch == 1 => Ok(tensor.clone()),
            [len] if len == self.batch => take_rows(tensor, row..row + 1),
            [len, _, ..] if len.is_multiple_of(self.batch) => {
                let each = len / self.batch;
                take_rows(tensor, row * each..(row + 1) * each)
            }
            _ => Ok(tensor.clone()),
        };
        tensors.iter().map(share).collect()
    }
}

/// The input with a batch of one, if it is a fixed batch of `rows` arrays of one fixed shape.
fn one_row(port: &Port, rows: usize) -> Option<Port> {
    let shape = port.ty.fixed_shape().filter(|shape| shape.len() > 1 && shape[0] == rows)?;
    let shape = [1].iter().chain(&shape[1..]).map(|&size| Dim::from(size));
    Some(Port { ty: port.ty.with_shape(shape), ..port.clone() })
}

fn weight_bytes(graph: &Graph) -> usize {
    let constants = graph.live_order().into_iter().filter_map(|id| graph.constant(id.value()));
    constants.map(|tensor| tensor.bytes().len()).sum()
}

fn peak(inputs: &[Tensor]) -> f32 {
    let floats = inputs.iter().filter(|input| input.elem().is_float());
    floats.map(|input| input.to_f32().iter().fold(0.0f32, |peak, x| peak.max(x.abs()))).fold(0.0, f32::max)
}

fn state(model: &Model, output: &str, input: &str) -> Result<State> {
    let [output_at, input_at] = crate::model::state::positions(model.graph(), output, input)?;
    let graph = model.graph();
    let (leaving, returning) = (graph.ty(graph.outputs()[output_at].value), graph.ty(graph.inputs()[input_at]));
    let shape: Vec<_> =
        returning.shape.iter().zip(&leaving.shape).map(|(a, b)| a.fixed().or(b.fixed()).unwrap_or(1)).collect();
    let value = Tensor::zeros(returning.elem.clone(), &shape).map_err(|cause| cause.at(input))?;
    Ok(State { output: output_at, input: input_at, value })
}

impl Sampler for Calibration<'_> {
    fn count(&self) -> usize {
        self.len()
    }

    fn run(
        &self,
        task: &str,
        graph: &Graph,
        count: usize,
        digest: &(dyn Fn(usize, &[Tensor]) -> Digest + Sync),
        consume: &mut (dyn FnMut(Digest) + Send),
    ) -> Result<(), PassError> {
        let consume = |digest| {
            consume(digest);
            Ok(())
        };
        self.map(task, graph, count, digest, consume).map_err(PassError::failed)
    }
}
