//! Finding the grid of weights that an exporter rounded and then stored as floats.

use qcc_ir::{ElemType, Granularity, Graph, Grid, NodeId, Storage, Tensor, Use};

use super::calibration::extremes;
use super::config::Config;
use super::flow;
use super::weights::least_scales;
use crate::{Context, Pass, PassError};

/// How far from a grid's point, in steps, the float arithmetic of an exporter may leave a weight.
const TOLERANCE: f32 = 1e-3;

/// Turns float weights that lie on a grid of at most 8 bits into `dequantize(constant)`, so that they are kept.
///
/// It looks only at layers whose data is on a trained grid, and only for grids that the target allows.
#[derive(Clone, Debug, Default)]
pub struct SnappedWeights(Config);

impl SnappedWeights {
    /// The pass, for this configuration.
    pub fn new(config: &Config) -> Self {
        Self(config.clone())
    }

    fn snapped(&self, graph: &Graph, id: NodeId) -> Option<(usize, Tensor)> {
        let (slot, value, axis) = flow::weight(graph, id).filter(|_| flow::computes(graph, id))?;
        let weights = graph.constant(value).filter(|weights| *weights.elem() == ElemType::F32 && weights.len() > 1)?;
        flow::upstream_grid(graph, graph[id].operand(0)?)?;
        let (rules, settings, values) = (&self.0.rules, self.0.settings(graph, id), weights.to_f32());
        if rules.power_of_two_scales
            || settings.weight_bits.is_some_and(|bits| bits != 8)
            || !rules.weight_bits.contains(&8)
        {
            return None;
        }
        let per_tensor = || Grid::per_tensor(Storage::I8, symmetric_scale(&values)?, 0).ok();
        let per_channel = || per_channel_grid(weights, axis.filter(|_| rules.per_channel_weights)?);
        let with_zero_point = || offset_grid(&values).filter(|_| !rules.symmetric_weights);
        let grid = per_tensor().or_else(per_channel).or_else(with_zero_point)?;
        // A nearly dead channel needs a wider scale, or its bias would not fit.
        let least = least_scales(graph, &[id], grid.scales().len());
        let fits = grid.scales().iter().zip(least).all(|(&scale, least)| scale >= least);
        Some((slot, weights.converted(grid).ok().filter(|_| fits)?))
    }
}

impl Pass for SnappedWeights {
    fn name(&self) -> &str {
        "snapped-weights"
    }

    fn summary(&self) -> &str {
        "Keeps the grid of float weights that already lie on one"
    }

    fn run(&self, graph: &mut Graph, context: &mut Context) -> Result<(), PassError> {
        for id in graph.live_order() {
            let Some((slot, integers)) = self.snapped(graph, id).filter(|_| context.may_rewrite()) else { continue };
            let name = graph[id].operand(slot).map_or("", |weights| graph.value_name(weights)).to_owned();
            let real = flow::add_dequantized(graph, &name, integers)?;
            graph.set_use(Use::Operand(id, slot), real);
            context.applied(graph[id].name(), "its float weights lie on a grid, which is kept");
        }
        graph.remove_dead();
        Ok(())
    }
}

fn lie_on(values: &[f32], scale: f32) -> bool {
    scale.is_normal() && values.iter().all(|x| (x / scale - (x / scale).round()).abs() <= TOLERANCE)
}

/// Training usually leaves the largest weight at the grid's end. Failing that, the coarsest grid that fits is taken.
fn symmetric_scale(values: &[f32]) -> Option<f32> {
    let (min, max) = extremes(values);
    if min == max {
        return values.iter().all(|&x| x == 0.0).then_some(1.0 / 127.0);
    }
    let mut scales = [127].into_iter().chain(1..=128).map(|steps| max.max(-min) / steps as f32);
    scales.find(|&scale| max / scale < 127.5 && lie_on(values, scale))
}

fn per_channel_grid(weights: &Tensor, axis: usize) -> Option<Grid> {
    let perm: Vec<_> = [axis].into_iter().chain((0..weights.rank()).filter(|&other| other != axis)).collect();
    let by_channel = weights.transposed(&perm).ok()?;
    let values = by_channel.to_f32();
    let scales = values.chunks(weights.len() / weights.shape()[axis]).map(symmetric_scale);
    Grid::new(Storage::I8, Granularity::Axis(axis), scales.collect::<Option<_>>()?, vec![0]).ok()
}

fn offset_grid(values: &[f32]) -> Option<Grid> {
    let (min, max) = extremes(values);
    let scale = (128..=255).rev().map(|steps| (max - min) / steps as f32).find(|&scale| lie_on(values, scale))?;
    Grid::per_tensor(Storage::U8, scale, (-min / scale).round() as i32).ok()
}
