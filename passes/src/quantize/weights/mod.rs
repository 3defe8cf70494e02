//! Choosing the integers of weights: searched scales, error-compensating rounding, and bias correction.

mod layer;
mod moments;
mod rounding;
mod scales;
mod short_sums;

use indexmap::IndexMap;
pub(crate) use layer::Layer;
pub(crate) use moments::Moments;
use qcc_ir::settings::GroupLimit;
use qcc_ir::{Error, Graph, Grid, NodeId, OpError, Tensor, Use};
pub(crate) use rounding::{Problem, Rounded};

use super::calibration::{Observations, extremes};
use super::{Config, flow};
use crate::{Context, Fact, LayerForm, Pass, PassError};

/// A preferred limit is met where it adds at most this share of the noise that the layer's input already brings.
const CHEAP_SHARE: f64 = 0.5;
/// It is also met where it raises the weights' own noise by at most this factor.
const CHEAP_GROWTH: f64 = 1.3;

/// The lowest and highest of zero and the values, for each index along `axis` or for the whole tensor.
pub(crate) fn ranges_along(tensor: &Tensor, axis: Option<usize>) -> Vec<(f32, f32)> {
    let values = tensor.to_f32();
    let Some(axis) = axis else { return vec![extremes(&values)] };
    let mut ranges = vec![(0.0f32, 0.0f32); tensor.shape()[axis]];
    let (inner, count) = (tensor.shape()[axis + 1..].iter().product::<usize>().max(1), ranges.len());
    for (index, run) in values.chunks(inner).enumerate() {
        let (own, range) = (if let [x] = *run { (x, x) } else { extremes(run) }, &mut ranges[index % count]);
        *range = (range.0.min(own.0), range.1.max(own.1));
    }
    ranges
}

/// Settles the integers of each weight whose grid qcc chose, and leaves them as `dequantize(constant)`.
///
/// It widens a scale where the bias would not fit 32 bits, and meets the target's limits on neighbouring weights.
/// Given [`Observations`], it rounds so that errors cancel in the layer's result, and corrects the bias for the rest.
pub struct RoundWeights<'a> {
    config: &'a Config,
    moments: Option<&'a IndexMap<String, Moments>>,
    searches: bool,
}

impl<'a> RoundWeights<'a> {
    /// The pass that searches each channel's scale, and needs no data.
    pub fn new(config: &'a Config) -> Self {
        Self { config, moments: None, searches: true }
    }

    /// Compensates errors and corrects biases with what was observed.
    pub fn with_observations(self, observations: &'a Observations) -> Self {
        Self { moments: Some(&observations.moments), ..self }
    }

    /// Keeps each channel's whole range rather than searching, and meets only a required limit.
    pub fn plain(self) -> Self {
        Self { searches: false, ..self }
    }

    /// Rounds under the best limit that loses little.
    fn round(&self, graph: &Graph, layer: &Layer, problem: &Problem<'_>, context: &mut Context) -> Rounded {
        let required = self.config.rules.required_limit.filter(|_| !layer.is_depthwise(graph));
        let is_integer = !self.config.rounds_only_weights(graph, layer.readers[0]);
        let data = flow::upstream_grid(graph, layer.data).filter(|data| is_integer && data.storage().bits() <= 8);
        let input_noise = data.map_or(0.0, |data| f64::from(data.scale()).powi(2) / 12.0 * problem.energy());
        let may_limit = self.searches && data.is_some() && required.is_none();
        let preferred = self.config.rules.preferred_limits.iter().filter(|_| may_limit);
        let name = graph[layer.readers[0]].name();
        for &limit in
            preferred.filter(|&&limit| problem.can_break(limit) && layer.gains_from(graph, limit, &self.config.rules))
        {
            let (rounded, growth) = (problem.round(Some(limit)), problem.estimated_growth(limit));
            let GroupLimit { size, .. } = limit;
            let is_cheap =
                problem.moments.is_some() && rounded.noise * (1.0 - 1.0 / growth) <= CHEAP_SHARE * input_noise;
            if is_cheap || growth <= CHEAP_GROWTH {
                context.applied(name, format!("its weights meet the target's limit on groups of {size}"));
                return rounded;
            }
            context.declined(
                name,
                format!("a limit on groups of {size} would multiply its weights' noise by {growth:.1}"),
            );
        }
        let rounded = problem.round(required);
        if may_limit
            && problem.moments.is_some()
            && layer.gains_from_short_sums(graph, &self.config.rules)
            && let Some(short) = problem.round_for_short_sums()
        {
            if short.noise - rounded.noise <= CHEAP_SHARE * input_noise {
                context.applied(name, "its weights keep its sums within 16 bits");
                return short;
            }
            let growth = short.noise / rounded.noise;
            context.declined(name, format!("sums of 16 bits would multiply its weights' noise by {growth:.1}"));
        }
        rounded
    }

    fn settle(&self, graph: &mut Graph, layer: &Layer, context: &mut Context) -> Result<(), Error> {
        let name = graph[layer.readers[0]].name().to_owned();
        let blame = |cause: OpError| cause.at(&name);
        let moments = self.moments.and_then(|moments| moments.get(&layer.key)).filter(|moments| moments.is_usable());
        let matrix = layer.matrix().map_err(blame)?;
        let values = matrix.to_f32();
        let problem = Problem {
            values: &values,
            rows: matrix.shape()[0],
            grid: &layer.grid,
            least_scales: least_scales(graph, &layer.readers, matrix.shape()[0]),
            searches: self.searches,
            power_of_two: self.config.rules.power_of_two_scales,
            moments,
        };
        let rounded = self.round(graph, layer, &problem, context);
        if problem.least_scales.iter().enumerate().any(|(row, &least)| least > layer.grid.channel(row).0) {
            context.applied(&name, "a weight scale was widened so that the bias fits 32 bits");
        }
        if let (Some(moments), &[reader]) = (moments, &layer.readers[..]) {
            correct_bias(graph, reader, &problem.mean_errors(&rounded, moments));
        }
        for &reader in layer.readers.iter().filter(|&&reader| self.config.rounds_only_weights(graph, reader)) {
            let fact = Fact::Compressed(LayerForm::WeightOnly);
            context.applied_with(fact, graph[reader].name(), "weight-only, 8-bit weights");
        }
        let scales = if layer.grid.is_per_tensor() { rounded.scales[..1].to_vec() } else { rounded.scales };
        let grid = Grid::new(layer.grid.storage(), layer.grid.granularity(), scales, layer.grid.zero_points().to_vec());
        let integers = grid
            .and_then(|grid| layer.restore(Tensor::from_vec(matrix.shape(), rounded.integers), grid))
            .map_err(blame)?;
        let real = flow::add_dequantized(graph, &layer.weights_name, integers)?;
        graph.replace(layer.fake_quant.value(), real)
    }
}

impl Pass for RoundWeights<'_> {
    fn name(&self) -> &str {
        "round-weights"
    }

    fn run(&self, graph: &mut Graph, context: &mut Context) -> Result<(), PassError> {
        for layer in Layer::all(graph) {
            self.settle(graph, &layer, context)?;
            graph.remove_if_unused(layer.fake_quant);
        }
        graph.remove_dead();
        Ok(())
    }
}

fn bias(graph: &Graph, reader: NodeId) -> Option<Tensor> {
    let mut bias = graph[reader].operand(flow::bias_slot(graph, reader)?)?;
    if flow::own_grid(graph, bias).is_some() {
        bias = graph[bias.node()].operand(0)?;
    }
    graph.constant(bias).cloned()
}

/// For each output channel, the least weight scale at which every reader's bias leaves half of 32 bits to the sums.
pub(super) fn least_scales(graph: &Graph, readers: &[NodeId], rows: usize) -> Vec<f32> {
    let mut least = vec![0.0f32; rows];
    for &reader in readers {
        let data = graph[reader].operand(0).and_then(|data| flow::upstream_grid(graph, data));
        let Some((data, bias)) = data.zip(bias(graph, reader)) else { continue };
        for (row, bias) in bias.to_f32().iter().enumerate() {
            least[row % rows] = least[row % rows].max(bias.abs() / data.scale() / (1 << 30) as f32);
        }
    }
    least
}

fn correct_bias(graph: &mut Graph, reader: NodeId, errors: &[f32]) {
    let Some(slot) = flow::bias_slot(graph, reader) else { return };
    let name = graph[reader]
        .operand(slot)
        .map_or_else(|| format!("{}.bias", graph[reader].name()), |bias| graph.value_name(bias).to_owned());
    let old = bias(graph, reader).map_or(vec![0.0; errors.len()], |bias| bias.to_f32().into_owned());
    let corrected =
        graph.add_constant(&name, Tensor::vector(old.iter().zip(errors).map(|(bias, error)| bias + error).collect()));
    graph.set_use(Use::Operand(reader, slot), corrected);
}
