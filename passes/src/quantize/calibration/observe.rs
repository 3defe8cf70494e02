//! One run over the samples, which gathers all that calibration and weight rounding need.

use indexmap::IndexMap;
use qcc_ir::ops::FakeQuant;
use qcc_ir::{Graph, Tensor, Value};

use super::{Quantizer, Sampler, Statistics, range_name, watch};
use crate::PassError;
use crate::quantize::weights::{Layer, Moments};

/// Weight rounding learns nothing more from more samples than this.
const MAX_MOMENT_SAMPLES: usize = 512;

/// Each range's statistics, by the name of its tensor.
pub type Profile = IndexMap<String, Statistics>;

/// What was seen while a graph ran on samples.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Observations {
    /// What [`FreezeRanges`](super::FreezeRanges) needs.
    pub profile: Profile,
    /// What each layer's weights multiply, by the name of the layer's result.
    pub(crate) moments: IndexMap<String, Moments>,
}

/// Runs a graph fresh from [`InsertFakeQuant`](crate::quantize::InsertFakeQuant), in float, on every sample.
///
/// With `for_weights`, it also gathers what [`RoundWeights`](crate::quantize::RoundWeights) needs.
pub fn observe(
    graph: &Graph,
    sampler: &dyn Sampler,
    quantizer: &dyn Quantizer,
    for_weights: bool,
) -> Result<Observations, PassError> {
    let order = graph.live_order();
    let sites: Vec<_> = order.iter().filter_map(|&id| range_name(graph, id).zip(graph[id].operand(0))).collect();
    let layers = if for_weights { Layer::all(graph) } else { Vec::new() };
    let samples = sampler.count().min(MAX_MOMENT_SAMPLES);
    let layers: Vec<_> =
        layers.into_iter().filter_map(|layer| Some((layer.unfolding(graph, samples)?, layer))).collect();

    let is_movable = |value: Value| graph.producer::<FakeQuant>(value).is_some_and(|op| op.movable);
    let exact = |value: Value| graph[value.node()].operand(0).filter(|_| is_movable(value)).unwrap_or(value);
    let mut float = graph.clone();
    for id in order.into_iter().filter(|id| is_movable(id.value())) {
        float.replace(id.value(), exact(id.value()))?;
    }
    float.remove_dead();
    let variables: std::collections::HashSet<_> =
        sites.iter().flat_map(|site| ["min", "max"].map(|end| format!("{}.{end}", site.0))).collect();
    float.remove_unused_inputs(|name| variables.contains(name));

    let watched: Vec<_> =
        sites.iter().map(|site| site.1).chain(layers.iter().map(|layer| layer.1.data)).map(exact).collect();
    let mut profile: Profile = sites.iter().map(|site| (site.0.to_owned(), Statistics::default())).collect();
    let mut moments: Vec<_> = layers.iter().map(|layer| layer.0.empty_moments()).collect();
    let digest = |index: usize, tensors: &[Tensor]| {
        let (ranged, multiplied) = tensors.split_at(sites.len());
        let statistics: Vec<_> =
            sites.iter().zip(ranged).map(|(site, tensor)| quantizer.observe(site.0, tensor)).collect();
        let rows = layers
            .iter()
            .zip(multiplied)
            .filter(|_| index < samples)
            .map(|(layer, tensor)| layer.0.rows(tensor, index as u64));
        (statistics, rows.collect::<Vec<_>>())
    };
    if !watched.is_empty() {
        watch(sampler, "calibrating", float, &watched, sampler.count(), digest, |(statistics, rows)| {
            profile.values_mut().zip(&statistics).for_each(|(all, own)| all.merge(own));
            moments.iter_mut().zip(&rows).for_each(|(all, own)| all.add(own));
        })?;
    }
    moments.iter_mut().for_each(Moments::flush);
    Ok(Observations { profile, moments: layers.into_iter().map(|layer| layer.1.key).zip(moments).collect() })
}
