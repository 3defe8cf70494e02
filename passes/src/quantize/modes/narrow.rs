//! Weights of fewer than 8 bits that use the samples: errors that cancel, and 8 bits for the layers that lose most.
//!
//! The model is worked through a few layers at a time. Each round runs it only as far as those layers, with the earlier
//! ones already rounded, so that little is ever held in float.

use std::collections::HashSet;

use ndarray::s;
use qcc_ir::ops::{Conv, MatMul};
use qcc_ir::{Graph, NodeId, OpError, Tensor, Value};
use rayon::prelude::*;

use super::blocks;
use super::covariance::{Covariance, Factor, usable_rows};
use super::edits::product_in_blocks;
use super::layers::Layer;
use super::rounding::Format;
use crate::PassError;
use crate::quantize::calibration::{Sampler, watch};

/// More samples, or more rows among them, would hardly change a covariance.
const MOST_SAMPLES: usize = 256;
const MOST_ROWS: usize = 16384;

/// A round holds float weights and covariances of at most this share of all the weights, or else this many floats.
const ROUND_SHARE: f64 = 0.3;
const SMALL_ROUND: usize = 1 << 23;

/// The last layers get 8 bits, since nothing after them averages their noise, if they hold at most this share of the
/// weights.
const LAST_LAYERS_SHARE: f64 = 1.0 / 3.0;

/// Other layers get 8 bits up to this share of the weights,
const RAISED_SHARE: f64 = 0.03;
/// if their noise for each weight is this many times the model's.
const RAISED_NOISE: f64 = 2.0;

/// About how many of a layer's columns measure the energy of its result.
const MEASURED_COLUMNS: usize = 64;

/// A layer that is asked to have fewer than 8 bits.
pub(super) struct Narrow<'a> {
    pub layer: &'a Layer,
    pub format: Format,
    /// Whether it may get 8 bits.
    pub may_rise: bool,
}

/// What the samples made of a [`Narrow`] layer.
#[derive(Clone)]
pub(super) enum Outcome {
    /// They had no say.
    Plain,
    Compensated {
        weights: Tensor,
        /// The noise in the layer's result, as a share of its energy.
        noise: f64,
    },
    /// It gets 8 bits, for this reason.
    Raised(&'static str),
}

impl Narrow<'_> {
    fn size(&self) -> usize {
        self.layer.weights().len()
    }

    fn depth(&self) -> usize {
        self.layer.weights().ncols()
    }

    fn input(&self, graph: &Graph) -> Value {
        graph[self.layer.node].operand(0).expect("a layer reads rows")
    }
}

/// The outcome for each of `layers`, which are in the graph's order with those that read one value together.
///
/// With `keeps_outputs`, every round runs the whole model, as it must if it has bodies, or outputs that return as inputs.
pub(super) fn round(
    graph: &Graph,
    layers: &[Narrow<'_>],
    sampler: &dyn Sampler,
    keeps_outputs: bool,
) -> Result<Vec<Outcome>, PassError> {
    let mut outcomes = vec![Outcome::Plain; layers.len()];
    let total: usize = layers.iter().map(Narrow::size).sum();
    raise_last_layers(graph, layers, total, &mut outcomes);

    // Errors that cancel for one reader of a matrix would add up for another.
    let is_open =
        |&at: &usize| matches!(outcomes[at], Outcome::Plain) && graph.only_use(layers[at].layer.source).is_some();
    let open: Vec<_> = (0..layers.len()).filter(is_open).collect();
    let mut groups = open.chunk_by(|&a, &b| layers[a].input(graph) == layers[b].input(graph)).peekable();
    let cost = |group: &[usize]| {
        Covariance::size(layers[group[0]].depth()) + group.iter().map(|&at| layers[at].size()).sum::<usize>()
    };
    let mut partly_rounded = graph.clone();
    while let Some(first) = groups.next() {
        let mut round = vec![first];
        let mut room = SMALL_ROUND.max((ROUND_SHARE * total as f64) as usize).saturating_sub(cost(first));
        while let Some(group) = groups.next_if(|group| cost(group) <= room) {
            room -= cost(group);
            round.push(group);
        }
        let readers: Vec<_> = round.iter().map(|group| &layers[group[0]]).collect();
        let covariances = covariances(partly_rounded.clone(), &readers, sampler, keeps_outputs)?;
        let rounded = round.par_iter().zip(covariances).map(|(group, covariance)| {
            let factors = covariance.factors();
            group.iter().map(|&at| (at, compensated(&layers[at], &factors))).collect::<Vec<_>>()
        });
        for (at, outcome) in rounded.flatten_iter().collect::<Vec<_>>() {
            let layer = layers[at].layer;
            outcomes[at] = outcome.map_err(|cause| cause.at(graph[layer.node].name()))?;
            if let Outcome::Compensated { weights, .. } = &outcomes[at] {
                let weights = partly_rounded.add_constant(graph.value_name(layer.source), weights.clone());
                let result = product_in_blocks(&mut partly_rounded, layer, weights)?;
                partly_rounded.replace(layer.node.value(), result)?;
            }
        }
    }
    raise_noisiest_layers(layers, total, &mut outcomes);
    Ok(outcomes)
}

/// The covariance of what each of `readers` reads.
fn covariances(
    mut graph: Graph,
    readers: &[&Narrow<'_>],
    sampler: &dyn Sampler,
    keeps_outputs: bool,
) -> Result<Vec<Covariance>, PassError> {
    let inputs: Vec<_> = readers.iter().map(|reader| reader.input(&graph)).collect();
    if !keeps_outputs {
        // The masks that mark padding are looked for only among what the outputs need.
        graph.take_outputs();
        graph.add_output("qcc.last", inputs[inputs.len() - 1]);
    }
    let count = sampler.count().min(MOST_SAMPLES);
    let mut covariances: Vec<_> = readers.iter().map(|reader| Covariance::new(reader.depth())).collect();
    // The samples arrive on threads that are not the caller's pool's.
    let threads = rayon::ThreadPoolBuilder::new().num_threads(rayon::current_num_threads()).build();
    let threads = threads.map_err(PassError::failed)?;
    let digest = |_, tensors: &[Tensor]| tensors.iter().map(|x| usable_rows(x, MOST_ROWS / count)).collect::<Vec<_>>();
    watch(sampler, "measuring layers", graph, &inputs, count, digest, |rows| {
        threads.install(|| covariances.par_iter_mut().zip(rows).for_each(|(covariance, rows)| covariance.add(&rows)));
    })?;
    Ok(covariances)
}

fn compensated(narrow: &Narrow<'_>, factors: &[Factor]) -> Result<Outcome, OpError> {
    if factors.is_empty() {
        return Ok(Outcome::Plain);
    }
    let weights = narrow.layer.weights();
    let (rounded, noise) = blocks::round(narrow.format, weights, factors)?;
    let measured = weights.slice(s![..;weights.nrows().div_ceil(MEASURED_COLUMNS), ..]);
    let energy: f64 = factors.iter().map(|factor| factor.energy(measured)).sum();
    let noise = noise / (energy * weights.nrows() as f64 / measured.nrows() as f64);
    Ok(Outcome::Compensated { weights: rounded.into_tensor()?, noise: if noise.is_finite() { noise } else { 0.0 } })
}

fn raise_last_layers(graph: &Graph, layers: &[Narrow<'_>], total: usize, outcomes: &mut [Outcome]) {
    let mut feed_a_product = HashSet::<NodeId>::new();
    for id in graph.live_order().into_iter().rev() {
        if graph[id].is::<MatMul>() || graph[id].is::<Conv>() || feed_a_product.contains(&id) {
            feed_a_product.extend(graph[id].present_operands().map(Value::node));
        }
    }
    let is_last = |narrow: &Narrow<'_>| narrow.may_rise && !feed_a_product.contains(&narrow.layer.node);
    let size: usize = layers.iter().filter(|narrow| is_last(narrow)).map(Narrow::size).sum();
    if size as f64 <= LAST_LAYERS_SHARE * total as f64 {
        for (_, outcome) in layers.iter().zip(outcomes).filter(|(narrow, _)| is_last(narrow)) {
            *outcome = Outcome::Raised("no later layer averages its noise");
        }
    }
}

fn raise_noisiest_layers(layers: &[Narrow<'_>], total: usize, outcomes: &mut [Outcome]) {
    let mut noises = Vec::new();
    for (at, outcome) in outcomes.iter().enumerate() {
        if let Outcome::Compensated { noise, .. } = outcome {
            noises.push((at, *noise));
        }
    }
    let usual = noises.iter().map(|(_, noise)| noise).sum::<f64>() / total as f64;
    let for_each_weight = |&(at, noise): &(usize, f64)| noise / layers[at].size() as f64;
    noises.retain(|entry| layers[entry.0].may_rise && for_each_weight(entry) > RAISED_NOISE * usual);
    noises.sort_by(|a, b| for_each_weight(b).total_cmp(&for_each_weight(a)));
    let mut room = (RAISED_SHARE * total as f64) as usize;
    for (at, _) in noises {
        if let Some(left) = room.checked_sub(layers[at].size()) {
            room = left;
            outcomes[at] = Outcome::Raised("it lost most for its size");
        }
    }
}
