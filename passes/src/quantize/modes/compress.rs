//! `compress`: the modes in which activations stay in float, or get their ranges at run time.

use std::collections::HashMap;

use qcc_ir::ops::MatMul;
use qcc_ir::settings::{GroupLimit, LayerMode};
use qcc_ir::{Graph, NodeId, OpError, Value};

use super::edits::{Choice, Edits, Weights};
use super::layers::{Layer, keeps_a_cache, layers_by_input};
use super::narrow::{self, Narrow, Outcome};
use super::noise::{Ranges, Trial};
use super::rounding::Format;
use super::row_sample::{RowSamples, sample_rows};
use super::{attention, smoothing, tied};
use crate::quantize::{Config, Sampler};
use crate::{Context, Pass, PassError};

/// A layer takes a limit that makes it faster if its result keeps this many decibels, or loses less than one.
const AMPLE_DECIBELS: f32 = 28.0;

/// Below this, a layer's input stays in float.
const LEAST_DECIBELS: f32 = 22.0;

/// A layer that does this many times less work than the busiest, on fewer rows, costs too little to be worth any noise.
const LITTLE_WORK: usize = 32;
const FEW_ROWS: usize = 8;

/// Finding a row's range and rounding it takes as long as integers save on about this many weights.
const LEAST_WEIGHTS: usize = 2048;

/// What [`Compress`] does with the layers.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Compression<'a> {
    /// Half-size float weights.
    Fp16,
    /// Integer weights, which are widened as they are used.
    WeightOnly,
    /// Integer products, with each row's range taken at run time. Each block of a row gets its own if the weights have
    /// fewer than 8 bits, or the model keeps a key-value cache.
    Dynamic,
    /// Dynamic with outliers smoothed, or weight-only where these samples show that to be better.
    Measured(&'a dyn Sampler),
    /// Only the layers whose settings have a `mode` change.
    AsSet,
}

/// How some layers multiply.
enum Product {
    Dynamic(Choice),
    /// With a range for each block of a row.
    InBlocks,
    /// With the reason, if a dynamic product was considered.
    InFloat(Option<String>),
}

/// The layers that read one value and multiply alike.
struct Group {
    input: Value,
    layers: Vec<Layer>,
    widths: Vec<u8>,
    product: Product,
}

/// What is known of the whole model when a group's product is chosen.
struct Survey {
    samples: RowSamples,
    /// The multiply-adds of the busiest group.
    busiest: usize,
    /// Whether the model mostly runs on one row, where the ranges of blocks cost nothing and spare it any smoothing.
    prefers_blocks: bool,
}

/// Shrinks the weights and embedding tables of a float graph. Each node that it changes gets a remark.
pub struct Compress<'a> {
    compression: Compression<'a>,
    config: &'a Config,
    spares_small_layers: bool,
    /// The samples that weights of fewer than 8 bits are rounded on.
    rounding_samples: Option<&'a dyn Sampler>,
    raises: bool,
}

impl<'a> Compress<'a> {
    /// Of a node's settings, `weight_bits`, `mode` and `float` apply.
    pub fn new(compression: Compression<'a>, config: &'a Config) -> Self {
        Self { compression, config, spares_small_layers: false, rounding_samples: None, raises: false }
    }

    /// Makes a layer weight-only if it is so small that quantizing its rows would slow it down.
    pub fn sparing_small_layers(self) -> Self {
        Self { spares_small_layers: true, ..self }
    }

    /// Rounds the layers' weights of fewer than 8 bits so that their errors cancel on these samples.
    pub fn compensating_on(self, samples: &'a dyn Sampler) -> Self {
        Self { rounding_samples: Some(samples), ..self }
    }

    /// While [compensating](Self::compensating_on), gives 8 bits to the few layers that lose most, unless they have a
    /// width of their own.
    pub fn raising_worst_layers(self) -> Self {
        Self { raises: true, ..self }
    }

    fn is_symmetric(&self, graph: &Graph, id: NodeId) -> bool {
        self.config.rules.symmetric_weights || self.config.settings(graph, id).symmetric_weights == Some(true)
    }

    /// The width of the node's weights, unless it stays in float.
    fn bits(&self, graph: &Graph, id: NodeId) -> Option<u8> {
        let settings = self.config.settings(graph, id);
        let is_float = settings.float == Some(true)
            || (matches!(self.compression, Compression::AsSet) && settings.mode.is_none())
            || self.config.rules.float_operators.iter().any(|op| op == graph[id].op().name());
        (!is_float).then(|| settings.weight_bits.unwrap_or(8))
    }

    fn split_by_mode(&self, graph: &Graph, layers: Vec<Layer>) -> [Vec<Layer>; 3] {
        let mode = |layer: &Layer| self.config.settings(graph, layer.node).mode;
        let (unset, set): (Vec<_>, Vec<_>) = layers.into_iter().partition(|layer| mode(layer).is_none());
        let (dynamic, weight_only) = set.into_iter().partition(|layer| mode(layer) == Some(LayerMode::Dynamic));
        [unset, dynamic, weight_only]
    }

    /// How `layers`, which have one `mode` setting, multiply the rows of `input`.
    fn choose(
        &self,
        graph: &Graph,
        Survey { samples, busiest, prefers_blocks }: &Survey,
        (input, layers): (Value, &[Layer]),
        bits: u8,
    ) -> Result<Product, OpError> {
        let required = self.config.rules.required_limit;
        let depth = layers[0].weights().ncols();
        let is_free =
            |limit: &GroupLimit| depth.is_multiple_of(limit.span) && required.is_none_or(|r| limit.size >= r.size);
        let is_shared = layers.iter().any(|layer| graph.only_use(layer.source).is_none());
        let preferred = self.config.rules.preferred_limits.iter().copied().filter(|limit| is_free(limit) && !is_shared);
        let unmeasured = match bits < 8 || *prefers_blocks {
            true => Product::InBlocks,
            false => Product::Dynamic(Choice { limit: required, factors: None, decibels: None }),
        };
        let measured = match (self.config.settings(graph, layers[0].node).mode, self.compression) {
            (Some(LayerMode::Dynamic), _) => return Ok(unmeasured),
            (Some(_), _) | (_, Compression::Fp16 | Compression::WeightOnly | Compression::AsSet) => {
                return Ok(Product::InFloat(None));
            }
            (_, Compression::Measured(_)) if bits < 8 => None,
            (_, Compression::Measured(_)) => samples.get(&input).and_then(|own| Some((own, own.rows()?))),
            (_, Compression::Dynamic) => None,
        };
        if self.spares_small_layers && weight_count(layers) < LEAST_WEIGHTS {
            return Ok(Product::InFloat(Some("it is too small for integer products to save time".into())));
        }
        let Some((sample, rows)) = measured else { return Ok(unmeasured) };
        let has_few_rows = samples.values().any(|other| other.count >= FEW_ROWS * sample.count);
        if has_few_rows && *busiest >= LITTLE_WORK * sample.count * weight_count(layers) {
            return Ok(Product::InFloat(Some("it sees too few rows for integer products to save time".into())));
        }
        let format = |limit| Format::per_row(bits, limit);
        let trial = Trial::new(layers, rows, &sample.peaks, Ranges::PerRow);
        let energies = smoothing::typical_energies(&trial.rows);
        let (factors, best) = smoothing::choose(graph, layers, energies, &trial, format(required))?;
        if best < LEAST_DECIBELS {
            return Ok(Product::InFloat(Some(format!("8-bit rows would leave {best:.0} dB"))));
        }
        let mut chosen = (required, best);
        for limit in preferred.map(Some) {
            let decibels = trial.decibels(format(limit), factors.as_deref())?;
            if decibels >= AMPLE_DECIBELS.min(best - 1.0) {
                chosen = (limit, decibels);
                break;
            }
        }
        Ok(Product::Dynamic(Choice { limit: chosen.0, factors, decibels: Some(chosen.1) }))
    }

    fn groups(&self, graph: &Graph) -> Result<Vec<Group>, PassError> {
        let prefers_blocks = keeps_a_cache(graph);
        let has_8_bit_layers = graph.live_order().into_iter().any(|id| self.bits(graph, id) >= Some(8));
        let samples = match self.compression {
            Compression::Measured(sampler) if has_8_bit_layers && !prefers_blocks => sample_rows(graph, Some(sampler))?,
            _ => RowSamples::new(),
        };
        let layers = layers_by_input(graph);
        let work = |(input, layers): (&Value, &Vec<Layer>)| Some(samples.get(input)?.count * weight_count(layers));
        let busiest = layers.iter().filter_map(work).max().unwrap_or(0);
        let survey = Survey { samples, busiest, prefers_blocks };
        let mut groups = Vec::new();
        for (input, mut layers) in layers {
            layers.retain(|layer| self.bits(graph, layer.node).is_some());
            for layers in self.split_by_mode(graph, layers) {
                let widths: Vec<_> = layers.iter().filter_map(|layer| self.bits(graph, layer.node)).collect();
                let Some(&least) = widths.iter().min() else { continue };
                let product = self.choose(graph, &survey, (input, &layers), least);
                let product = product.map_err(|cause| cause.at(graph[layers[0].node].name()))?;
                groups.push(Group { input, layers, widths, product });
            }
        }
        Ok(groups)
    }

    /// A model with a cache keeps float attention, so that a stream gives what one whole run does.
    fn attentions(&self, graph: &Graph) -> Result<Vec<attention::Rounded>, PassError> {
        let (Compression::Measured(sampler), false) = (self.compression, keeps_a_cache(graph)) else {
            return Ok(Vec::new());
        };
        let mut nodes = Vec::new();
        for id in graph.live_order() {
            if attention::is_float_attention(graph, id) && self.bits(graph, id).is_some() {
                let is_raised = self.config.settings(graph, id).mode == Some(LayerMode::WeightOnly);
                nodes.push((id, if is_raised { 16 } else { 8 }));
            }
        }
        attention::choose(graph, &nodes, sampler)
    }

    /// How the weights are rounded, for each layer that multiplies in blocks and each matmul that multiplies in float.
    fn weights(&self, graph: &Graph, groups: &[Group]) -> Result<HashMap<NodeId, Weights>, PassError> {
        let mut all = HashMap::new();
        let mut narrow = Vec::new();
        for group in groups {
            for (layer, &bits) in group.layers.iter().zip(&group.widths) {
                let note = match &group.product {
                    Product::InBlocks => String::new(),
                    Product::InFloat(reason) if graph[layer.node].is::<MatMul>() => {
                        reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default()
                    }
                    _ => continue,
                };
                let format = Format::for_width(bits, self.is_symmetric(graph, layer.node));
                all.insert(layer.node, Weights { format, rounded: None, note });
                if format.in_blocks {
                    let recipes = [graph.annotations(), &self.config.recipe];
                    let is_set = recipes.iter().any(|recipe| recipe.settings(graph, layer.node).weight_bits.is_some());
                    narrow.push(Narrow { layer, format, may_rise: self.raises && !is_set });
                }
            }
        }
        let Some(samples) = self.rounding_samples.filter(|samples| samples.count() > 0) else { return Ok(all) };
        let outcomes = narrow::round(graph, &narrow, samples, graph.is_flat() || !self.config.states.is_empty())?;
        for (Narrow { layer, .. }, outcome) in narrow.iter().zip(outcomes) {
            let weights = all.get_mut(&layer.node).expect("a narrow layer is among them");
            match outcome {
                Outcome::Plain => {}
                Outcome::Compensated { weights: rounded, noise } => {
                    weights.rounded = Some(rounded);
                    weights.note.insert_str(0, &format!(", compensated, {:.0} dB", -10.0 * noise.log10()));
                }
                Outcome::Raised(reason) => {
                    weights.format = Format::per_row(8, None);
                    weights.note.insert_str(0, &format!(", since {reason}"));
                }
            }
        }
        Ok(all)
    }
}

fn weight_count(layers: &[Layer]) -> usize {
    layers.iter().map(|layer| layer.weights().len()).sum()
}

impl Pass for Compress<'_> {
    fn name(&self) -> &str {
        "compress"
    }

    fn summary(&self) -> &str {
        "Shrinks weights and embedding tables, and multiplies in integers with ranges taken at run time"
    }

    fn run(&self, graph: &mut Graph, context: &mut Context) -> Result<(), PassError> {
        tied::share_tables(graph)?;
        let order = graph.live_order();
        let is_half = matches!(self.compression, Compression::Fp16);
        let groups = if is_half { Vec::new() } else { self.groups(graph)? };
        let weights = self.weights(graph, &groups)?;
        let attentions = self.attentions(graph)?;
        let mut edits = Edits::default();
        for Group { input, layers, widths, product } in &groups {
            if let Product::Dynamic(choice) = product {
                edits.multiply_dynamically(graph, *input, layers, widths, choice, context)?;
            }
            for layer in layers {
                match (weights.get(&layer.node), product) {
                    (Some(weights), Product::InBlocks) => edits.multiply_in_blocks(graph, layer, weights, context)?,
                    (Some(weights), _) => edits.multiply_in_float(graph, layer, weights, context)?,
                    (None, _) => {}
                }
            }
        }
        for id in order {
            if let Some(bits) = self.bits(graph, id).filter(|_| !edits.replaces(id)) {
                let is_symmetric = self.is_symmetric(graph, id);
                edits.store_small(graph, id, (!is_half).then_some(bits), is_symmetric, context)?;
            }
        }
        attentions.iter().try_for_each(|attention| attention.apply(graph, context))?;
        Ok(edits.finish(graph)?)
    }
}
