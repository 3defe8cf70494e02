//! Equalizing channels across layers, so that a per-tensor grid does not lose the small ones.

use std::collections::HashMap;

use indexmap::IndexMap;
use petgraph::unionfind::UnionFind;
use qcc_ir::ops::{Binary, BinaryKind};
use qcc_ir::{Clamp, Graph, NodeId, Role, Tensor, Use, Value};

use super::calibration::{STRAY_REACH, Sampler, watch};
use super::channel_weights::ChannelWeights;
use super::placement::Placement;
use super::{Config, flow};
use crate::{Context, Pass, PassError};

/// Only each channel's rough size is needed, so a large model measures it on few samples.
const SAMPLES: std::ops::RangeInclusive<usize> = 16..=128;
/// The multiply-adds that measuring may take, within those counts.
const MEASURING_BUDGET: usize = 1 << 35;
/// How much of the weights' rounding noise is left once errors are compensated.
const WEIGHT_NOISE_LEFT: f64 = 0.5;
/// A channel scaled up under an upper bound keeps this much room below it.
const HEADROOM: f32 = 1.15;

/// With fewer samples than the least above, a channel's peak may be well short of what it can reach. It is then taken
/// as larger by this times the difference of the two counts' reciprocals: twice as large with ten samples.
const DOUBT_OF_FEW_SAMPLES: f32 = 27.0;

/// One sample may have a single row, so only this share of its squared mean is taken off. The rest stands in for what
/// differs between samples.
const SHARE_OF_THE_MEAN: f32 = 0.75;
/// A channel counts as at least this share of the size that its weights suggest.
const LEAST_OF_EXPECTED: f32 = 0.4;
/// A result channel counts as having at least this share of the usual signal, so that a dead one does not decide.
const LEAST_SIGNAL: f64 = 0.01;
/// A smaller gain, in dB, is within the error of its estimate.
const LEAST_GAIN: f64 = 0.2;

/// Scales each small channel up in the layers that write it, and down in those that read it.
///
/// The float results do not change. The factors balance the activations' rounding noise against the weights'.
pub struct Equalize<'a> {
    config: &'a Config,
    sampler: &'a dyn Sampler,
}

impl<'a> Equalize<'a> {
    /// The pass, which measures the channels on a few of the samples.
    pub fn new(config: &'a Config, sampler: &'a dyn Sampler) -> Self {
        Self { config, sampler }
    }
}

impl Pass for Equalize<'_> {
    fn name(&self) -> &str {
        "equalize"
    }

    fn run(&self, graph: &mut Graph, context: &mut Context) -> Result<(), PassError> {
        graph.remove_dead();
        let streams = streams(graph, self.config);
        if streams.is_empty() {
            return Ok(());
        }
        let watched: Vec<_> = streams.iter().flat_map(|stream| stream.values.iter().copied()).collect();
        let mut seen: HashMap<_, Vec<Sizes>> = HashMap::new();
        let digest = |_, tensors: &[Tensor]| tensors.iter().map(Sizes::of).collect::<Vec<_>>();
        watch(
            self.sampler,
            "equalizing",
            graph.clone(),
            &watched,
            affordable_samples(graph).min(self.sampler.count()),
            digest,
            |sizes| {
                watched.iter().zip(sizes).for_each(|(&value, sizes)| seen.entry(value).or_default().push(sizes));
            },
        )?;
        let mut sizes: HashMap<_, _> =
            seen.into_iter().map(|(value, samples)| (value, Sizes::merged(samples))).collect();
        for writer in streams.iter().flat_map(|stream| &stream.writers) {
            sizes.entry(writer.value()).and_modify(|sizes| sizes.raise_rare(&ChannelWeights::of(graph, *writer)));
        }
        sizes.values_mut().for_each(|sizes| sizes.allow_for_few_samples(self.sampler.count()));
        for stream in &streams {
            let Some((factors, gain)) = stream.factors(graph, &sizes, self.config) else { continue };
            let largest = factors.iter().copied().fold(1.0, f32::max);
            context.applied(
                graph[stream.writers[0]].name(),
                format!("its channels are scaled by up to {largest:.1}, for about {gain:.1} dB"),
            );
            stream.apply(graph, &factors);
        }
        Ok(())
    }
}

fn affordable_samples(graph: &Graph) -> usize {
    let cost = |id: NodeId| {
        let (weights, pixels) = (graph.ty(graph[id].operand(1)?), graph[id].ty().shape.split_last()?.1);
        Some(weights.element_count()?.saturating_mul(qcc_ir::Dim::product(pixels.iter().skip(1)).fixed()?))
    };
    let layers = graph.live_order().into_iter().filter(|&id| ChannelWeights::is_layer(graph, id));
    let total = layers.map(|id| cost(id).unwrap_or(MEASURING_BUDGET)).fold(1, usize::saturating_add);
    (MEASURING_BUDGET / total).clamp(*SAMPLES.start(), *SAMPLES.end())
}

/// Each channel's largest size and variance.
#[derive(Clone)]
struct Sizes {
    peaks: Vec<f32>,
    variances: Vec<f32>,
}

fn largest(values: &[f32]) -> f32 {
    values.iter().copied().fold(0.0, f32::max)
}

fn median(mut values: Vec<f32>) -> f32 {
    values.sort_by(f32::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(0.0)
}

impl Sizes {
    fn of(tensor: &Tensor) -> Self {
        let values = tensor.to_f32();
        let channels = tensor.shape().last().map_or(1, |&channels| channels.max(1));
        let mut peaks = vec![0.0f32; channels];
        let mut sums = vec![0.0f32; channels];
        let mut squares = vec![0.0f32; channels];
        for row in values.chunks(channels) {
            for (((peak, sum), square), &x) in peaks.iter_mut().zip(&mut sums).zip(&mut squares).zip(row) {
                *peak = if x.abs() > *peak { x.abs() } else { *peak };
                *sum += x;
                *square += x * x;
            }
        }
        let count = (values.len() / channels).max(1) as f32;
        let variance = |(sum, square): (f32, f32)| square / count - SHARE_OF_THE_MEAN * (sum / count).powi(2);
        let variances = sums.into_iter().zip(squares).map(variance).collect();
        Self { peaks, variances }
    }

    /// The sizes over all the samples that are not outliers.
    fn merged(mut samples: Vec<Self>) -> Self {
        // A sample that does not reach a body gives its tensors no values.
        if samples.iter().any(|sample| largest(&sample.peaks) > 0.0) {
            samples.retain(|sample| largest(&sample.peaks) > 0.0);
        }
        let usual = median(samples.iter().map(|sample| largest(&sample.peaks)).collect());
        samples.retain(|sample| largest(&sample.peaks) <= STRAY_REACH * usual || largest(&sample.peaks) == usual);
        let channels = 0..samples.first().map_or(0, |sample| sample.peaks.len());
        let peaks =
            channels.clone().map(|c| samples.iter().map(|sample| sample.peaks[c]).fold(0.0, f32::max)).collect();
        let variances = channels
            .map(|c| samples.iter().map(|sample| sample.variances[c]).sum::<f32>() / samples.len() as f32)
            .collect();
        Self { peaks, variances }
    }

    fn allow_for_few_samples(&mut self, count: usize) {
        let lack = (1.0 / count.max(1) as f32 - 1.0 / *SAMPLES.start() as f32).max(0.0);
        let top = largest(&self.peaks);
        for peak in &mut self.peaks {
            *peak = top.min(*peak * (1.0 + DOUBT_OF_FEW_SAMPLES * lack));
        }
    }

    /// A channel that seldom fires looks smaller than it can be, so none counts as much smaller than its weights suggest.
    fn raise_rare(&mut self, writer: &ChannelWeights) {
        let norms = writer.row_norms();
        let usual = median(
            self.peaks.iter().zip(&norms).filter(|pair| *pair.1 > 0.0).map(|(peak, norm)| peak / norm).collect(),
        );
        // A depthwise layer's channels differ as its input's do, which its weights do not show.
        let share = if writer.depth == 1 { 0.0 } else { LEAST_OF_EXPECTED };
        let top = largest(&self.peaks);
        for (peak, norm) in self.peaks.iter_mut().zip(norms) {
            *peak = if *peak > 0.0 { peak.max(share * usual * norm).min(top) } else { top };
        }
    }
}

impl ChannelWeights {
    /// The noise in the results, relative to their size, once the data's channels are scaled by `factors`.
    fn relative_noise(&self, data: &Sizes, factors: &[f32], weight_levels: f64) -> f64 {
        let step =
            f64::from(data.peaks.iter().zip(factors).map(|(peak, factor)| peak * factor).fold(0.0, f32::max)) / 255.0;
        let mut rows = vec![[0.0f32; 4]; self.rows];
        self.for_each_of_rows(if self.groups == 1 { self.rows.div_ceil(32) } else { 1 }, |row, channel, w| {
            let [signal, energy, peak, spread] = &mut rows[row];
            let scaled = w / factors[channel];
            *signal += w * w * data.variances[channel];
            *energy += scaled * scaled;
            *peak = peak.max(scaled.abs());
            *spread += data.variances[channel] * factors[channel] * factors[channel];
        });
        rows.retain(|row| row[0] > 0.0);
        let floor = LEAST_SIGNAL * f64::from(median(rows.iter().map(|row| row[0]).collect()));
        let relative = |row: &[f32; 4]| {
            let [signal, energy, peak, spread] = row.map(f64::from);
            (step * step * energy + WEIGHT_NOISE_LEFT * (peak / weight_levels).powi(2) * spread) / (signal + floor)
        };
        rows.iter().map(relative).sum::<f64>() / rows.len().max(1) as f64
    }
}

/// Values whose channels must be scaled together, such as all those along a chain of residual adds.
#[derive(Default)]
struct Stream {
    values: Vec<Value>,
    writers: Vec<NodeId>,
    readers: Vec<NodeId>,
}

/// The one operand that the result scales with, if the node is a PReLU with constant slopes or a product with a gate.
fn carrier(graph: &Graph, id: NodeId) -> Option<usize> {
    let kind = graph[id].op_as::<Binary>()?.kind;
    let operands = [graph[id].operand(0)?, graph[id].operand(1)?];
    match (kind, operands.map(|operand| is_gate(graph, operand))) {
        (BinaryKind::Prelu, _) if graph.constant(operands[1]).is_some() => Some(0),
        (BinaryKind::Mul, [false, true]) => Some(0),
        (BinaryKind::Mul, [true, false]) => Some(1),
        _ => None,
    }
}

/// Whether `value` only says how much of another passes: a constant, a mask, or the sigmoid of a squeeze and excitation.
fn is_gate(graph: &Graph, mut value: Value) -> bool {
    let is_for_all_channels = graph.ty(value).shape.last().is_none_or(|channels| channels.is(1));
    while graph[value.node()].op().role() == Role::MovesValues
        && let Some(inner) = graph[value.node()].operand(0)
    {
        value = inner;
    }
    let is_bounded = matches!(graph[value.node()].op().role(), Role::Bounded { .. });
    is_for_all_channels || is_bounded || graph.constant(value).is_some()
}

/// The operands whose channels are scaled along with the node's result, with their slots.
fn scaled_operands(graph: &Graph, id: NodeId) -> impl Iterator<Item = (usize, Value)> + '_ {
    let carrier = carrier(graph, id);
    flow::gridded_operands(graph, id).filter(move |(slot, _)| carrier.is_none_or(|carrier| carrier == *slot))
}

/// The streams that only layers write and read.
fn streams(graph: &Graph, config: &Config) -> Vec<Stream> {
    let order = graph.live_order();
    let placement = Placement::of(graph, config);
    let index: HashMap<_, _> = order.iter().enumerate().map(|(index, &id)| (id, index)).collect();
    let channels = |value: Value| graph.ty(value).shape.last().and_then(qcc_ir::Dim::fixed);
    let scales_freely = |id: NodeId| {
        let clamp = graph[id].op().fused_clamp().unwrap_or(Clamp::NONE);
        [0.0, f32::NEG_INFINITY].contains(&clamp.min) && clamp.max > 0.0 && config.settings(graph, id).range.is_none()
    };
    let passes_on = |id: NodeId| {
        let mut operands = scaled_operands(graph, id);
        let rank = graph[id].operand(0).map_or(0, |x| graph.ty(x).rank());
        (graph[id].op().keeps_channel_scales(rank) || carrier(graph, id).is_some())
            && scales_freely(id)
            && operands.all(|(_, x)| channels(x).is_some() && channels(x) == channels(id.value()))
    };
    let is_layer = |id: NodeId| ChannelWeights::is_layer(graph, id) && placement.integer.contains(&id);
    let is_scaled = |reader: NodeId, slot: usize| scaled_operands(graph, reader).any(|operand| operand.0 == slot);
    let mut sets = UnionFind::new(order.len());
    for &id in order.iter().filter(|&&id| passes_on(id)) {
        for (_, operand) in scaled_operands(graph, id) {
            sets.union(index[&id], index[&operand.node()]);
        }
    }
    let mut streams: IndexMap<usize, Option<Stream>> = IndexMap::new();
    for &id in &order {
        let entry = streams.entry(sets.find(index[&id])).or_insert_with(|| Some(Stream::default()));
        let Some(stream) = entry else { continue };
        let per_channel = config.rules.per_channel_weights && config.settings(graph, id).per_channel != Some(false);
        let writes = is_layer(id) && scales_freely(id) && per_channel;
        let mut is_closed = writes || passes_on(id);
        stream.values.push(id.value());
        stream.writers.extend(writes.then_some(id));
        for place in graph.uses(id.value()) {
            match place {
                Use::Operand(reader, 0) if is_layer(reader) => stream.readers.push(reader),
                Use::Operand(reader, slot) if passes_on(reader) && is_scaled(reader, slot) => {}
                Use::Operand(reader, _) if graph[reader].is::<qcc_ir::ops::ShapeOf>() => {}
                _ => is_closed = false,
            }
        }
        entry.take_if(|_| !is_closed);
    }
    let mut streams: Vec<_> = streams
        .into_values()
        .flatten()
        .filter(|stream| !stream.writers.is_empty() && !stream.readers.is_empty())
        .collect();
    streams.iter_mut().for_each(|stream| stream.readers.sort_by_key(|reader| index[reader]));
    streams
}

impl Stream {
    /// The factor for each channel, none below 1, and the gain in dB; or nothing if the gain is slight.
    fn factors(&self, graph: &Graph, sizes: &HashMap<Value, Sizes>, config: &Config) -> Option<(Vec<f32>, f64)> {
        let channels = sizes.get(&self.values[0])?.peaks.len();
        // How full each channel is in the tensor that it fills most, and how far it may grow under upper bounds.
        let mut fill = vec![0.0f32; channels];
        let mut room = vec![f32::INFINITY; channels];
        for value in &self.values {
            let peaks = &sizes[value].peaks;
            let bound = graph[value.node()].op().fused_clamp().unwrap_or(Clamp::NONE).max;
            let top = largest(peaks).max(f32::MIN_POSITIVE);
            for ((fill, room), peak) in fill.iter_mut().zip(&mut room).zip(peaks) {
                *fill = fill.max(peak / top);
                *room = room.min(bound / (HEADROOM * peak));
            }
        }
        let readers: Vec<_> = self
            .readers
            .iter()
            .filter_map(|&id| {
                let bits = config.weight_storage(&config.settings(graph, id)).ok()?.0.bits();
                Some((ChannelWeights::of(graph, id), sizes.get(&graph[id].operand(0)?)?, f64::from(1u32 << (bits - 1))))
            })
            .collect();
        let candidate = |power: f32| {
            let factors: Vec<_> =
                fill.iter().zip(&room).map(|(fill, room)| fill.max(1e-4).powf(-power).min(*room).max(1.0)).collect();
            let noise: f64 =
                readers.iter().map(|(weights, data, levels)| weights.relative_noise(data, &factors, *levels)).sum();
            (factors, noise)
        };
        let (factors, noise) = [0.25, 0.5, 0.7, 0.85].map(candidate).into_iter().min_by(|a, b| a.1.total_cmp(&b.1))?;
        let gain = 10.0 * (candidate(0.0).1 / noise).log10();
        (gain > LEAST_GAIN && gain.is_finite()).then_some((factors, gain))
    }

    fn apply(&self, graph: &mut Graph, factors: &[f32]) {
        for &writer in &self.writers {
            ChannelWeights::rescale(graph, writer, |row, _| factors[row]);
            ChannelWeights::map_bias(graph, writer, |row, bias| bias * factors[row]);
        }
        let inverses: Vec<_> = factors.iter().map(|factor| 1.0 / factor).collect();
        self.readers.iter().for_each(|&reader| ChannelWeights::rescale(graph, reader, |_, channel| inverses[channel]));
    }
}
