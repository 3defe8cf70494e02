//! `prepare-static`: what a transformer needs to survive one fixed grid for each tensor.

use std::collections::HashSet;

use ndarray::{Array1, ArrayView1};
use qcc_ir::ops::Attention;
use qcc_ir::settings::Settings;
use qcc_ir::{Error, Graph, Role, Tensor, Use, Value};

use super::layers::{Layer, layers_by_input};
use super::noise::{Ranges, Trial};
use super::rounding::Format;
use super::row_sample::{RowSamples, sample_rows};
use super::smoothing;
use crate::quantize::calibration::masked_softmax;
use crate::quantize::{Config, Sampler};
use crate::{Context, Pass, PassError};

/// A layer whose result would keep fewer decibels with 8-bit input gets 16.
const LEAST_DECIBELS: f32 = 26.0;

/// Folds outlier smoothing into norms, and annotates the graph: 16 bits for the activations that need them, and float
/// for a masked softmax that is not part of an [`Attention`].
pub struct PrepareStatic<'a> {
    config: &'a Config,
    sampler: Option<&'a dyn Sampler>,
}

impl<'a> PrepareStatic<'a> {
    /// What `config` sets for a node is left as it is. Without samples, nothing is smoothed.
    pub fn new(config: &'a Config, sampler: Option<&'a dyn Sampler>) -> Self {
        Self { config, sampler }
    }

    /// Smooths what it can, and returns the layers' inputs for which 8 bits are then enough.
    fn smooth(&self, graph: &mut Graph, samples: &RowSamples, context: &mut Context) -> Result<Vec<Value>, Error> {
        let mut narrow = Vec::new();
        for (mut input, layers) in layers_by_input(graph) {
            let Some((sample, rows)) = samples.get(&input).and_then(|sample| Some((sample, sample.rows()?))) else {
                narrow.push(input);
                continue;
            };
            let (name, format) = (graph.value_name(input).to_owned(), Format::per_row(8, None));
            let trial = Trial::new(&layers, rows, &sample.peaks, Ranges::PerTensor);
            let is_free = smoothing::folds(graph, input) && self.config.settings(graph, input.node()).range.is_none();
            let measured = match is_free {
                true => smoothing::choose(graph, &layers, Array1::from(sample.peaks.clone()).pow2(), &trial, format),
                false => trial.decibels(format, None).map(|decibels| (None, decibels)),
            };
            let (factors, decibels) = measured.map_err(|cause| cause.at(graph[layers[0].node].name()))?;
            if let Some(factors) = factors {
                input = smoothing::divided(graph, input, &factors)?;
                layers.iter().for_each(|layer| read_smoothed(graph, layer, input, &factors));
                context.applied(&name, "its outliers were moved into the weights after it");
            }
            if decibels >= LEAST_DECIBELS {
                narrow.push(input);
            } else {
                context.declined(&name, format!("8 bits would leave {decibels:.0} dB in the layer after it"));
            }
        }
        Ok(narrow)
    }

    /// Products cost time, so their operands have 8 bits if they can. Everything else is cheap, and gets 16.
    fn widen(&self, graph: &mut Graph, mut narrow: Vec<Value>) {
        let order = graph.live_order();
        let attentions = order.iter().map(|&id| &graph[id]).filter(|node| node.is::<Attention>());
        narrow.extend(attentions.flat_map(|node| node.present_operands().take(3)));
        let origin = |value: Value| {
            let before = |value: &Value| {
                graph[value.node()].operand(0).filter(|_| graph[value.node()].op().role() == Role::MovesValues)
            };
            std::iter::successors(Some(value), before).last().unwrap_or(value)
        };
        // A value that a layer shares with a sum, such as the residual stream, needs its precision.
        let only_feeds_products = |&value: &Value| {
            let is_product = |place| matches!(place, Use::Operand(reader, _) if !graph[reader].op().is_elementwise());
            graph.uses(value).into_iter().all(is_product)
        };
        let narrow: HashSet<_> = narrow.into_iter().map(origin).filter(only_feeds_products).collect();
        for id in order {
            let computes = matches!(graph[id].op().role(), Role::Arithmetic | Role::Bounded { .. });
            let is_open = self.config.settings(graph, id).activation_bits.is_none();
            if computes && is_open && graph[id].ty().elem.is_float() && !narrow.contains(&id.value()) {
                graph.annotate(id.value(), Settings::default().activation_bits(16));
            }
        }
    }
}

fn read_smoothed(graph: &mut Graph, layer: &Layer, input: Value, factors: &[f32]) {
    let weights = &layer.weights() * &ArrayView1::from(factors);
    let values = if layer.by_column { weights.view() } else { weights.t() }.iter().copied().collect();
    let shape = graph.ty(layer.source).fixed_shape().unwrap_or_default();
    let name = graph.value_name(layer.source).to_owned();
    let weights = graph.add_constant(&name, Tensor::from_vec::<f32>(&shape, values));
    graph.set_use(Use::Operand(layer.node, 0), input);
    graph.set_use(Use::Operand(layer.node, 1), weights);
}

impl Pass for PrepareStatic<'_> {
    fn name(&self) -> &str {
        "prepare-static"
    }

    fn summary(&self) -> &str {
        "Moves outliers into the weights, and gives 16 bits to the activations that need them"
    }

    fn run(&self, graph: &mut Graph, context: &mut Context) -> Result<(), PassError> {
        let samples = sample_rows(graph, self.sampler)?;
        let narrow = self.smooth(graph, &samples, context)?;
        graph.remove_dead();
        if self.config.rules.mixed_widths && self.config.rules.activation_bits.contains(&16) {
            self.widen(graph, narrow);
        }
        for id in graph.live_order() {
            if let Some(found) = masked_softmax(graph, id) {
                found.nodes.iter().for_each(|node| graph.annotate(node.value(), Settings::default().float(true)));
                context.warn(graph[id].name(), "it stays in float with its scores, so that the mask sets no range");
            }
        }
        Ok(())
    }
}
