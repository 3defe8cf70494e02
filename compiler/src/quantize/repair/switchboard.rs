//! A model in float, in which any of its sources of noise can be switched on.

use std::collections::{HashMap, HashSet};

use qcc_ir::diagnostic::Result;
use qcc_ir::ops::{Dequantize, FakeQuant};
use qcc_ir::settings::{LayerMode, Selector, Settings};
use qcc_ir::{ElemType, Graph, NodeId, OperandRole, Tensor, Use};
use qcc_passes::quantize::{Compress, Compression, Config};
use qcc_passes::{Context, LayerForm};

use super::choices::multiplying_readers;
use super::sources::Source;
use crate::quantize::job::Job;
use crate::quantize::sampler::Calibration;
use crate::quantize::{Mode, stages, target};

pub(super) struct Switchboard<'a> {
    settled: Graph,
    fake_quants: Vec<NodeId>,
    /// For the fake-quant of some weights, what [`rounded_freely`] leaves in their place and in the bias's. Compensation and
    /// bias correction remove far more noise from some layers than from others, so plain rounding would mislead.
    rounded: HashMap<NodeId, Vec<(Use, Tensor)>>,
    config: Config,
    /// Where samples choose each layer's smoothing, some that do so here.
    samples: Option<Calibration<'a>>,
}

impl<'a> Switchboard<'a> {
    pub fn new(job: &Job<'_>, settled: &Graph, sources: &[Source], samples: &Calibration<'a>) -> Result<Self> {
        let mut rounded = HashMap::new();
        if sources.iter().any(|source| matches!(source, Source::Weights(_))) {
            let after = &rounded_freely(job, settled)?;
            let names = settled.unique_names();
            let by_name: HashMap<_, _> = after.unique_names().into_iter().map(|(value, name)| (name, value)).collect();
            for source in sources {
                let Source::Weights(site) = *source else { continue };
                for layer in multiplying_readers(settled, site) {
                    let Some(twin) = by_name.get(&names[&layer.value()]) else { continue };
                    let places =
                        parameters(after, twin.node()).map(|(slot, tensor)| (Use::Operand(layer, slot), tensor));
                    rounded.entry(site).or_insert_with(Vec::new).extend(places);
                }
            }
        }
        let nodes = sources.iter().map(|source| source.node());
        let fake_quants = nodes.filter(|&id| settled[id].is::<FakeQuant>()).collect();
        Ok(Self {
            settled: settled.clone(),
            fake_quants,
            rounded,
            config: job.config.clone(),
            samples: (job.mode() == Mode::Auto).then(|| samples.clone()),
        })
    }

    pub fn with_only(&self, active: &[Source]) -> Result<Graph> {
        let kept: HashSet<_> = active.iter().map(|source| source.node()).collect();
        let mut graph = self.settled.clone();
        for &id in self.fake_quants.iter().filter(|id| !kept.contains(id)) {
            if let Some(exact) = graph[id].operand(0) {
                graph.replace(id.value(), exact)?;
            }
        }
        for (place, tensor) in active.iter().filter_map(|source| self.rounded.get(&source.node())).flatten() {
            let constant = graph.add_constant("rounded", tensor.converted(ElemType::F32)?);
            graph.set_use(*place, constant);
        }
        graph.remove_dead();
        self.compress(&mut graph, active)?;
        Ok(graph)
    }

    fn compress(&self, graph: &mut Graph, active: &[Source]) -> Result<()> {
        let mut config = self.config.clone();
        let mut recipe = config.recipe.with(Selector::All, Settings::default().float(true));
        let mut compression = None;
        for source in active {
            let Source::Layer(id, form) = *source else { continue };
            let mut settings = Settings::default().float(false);
            settings.mode = match form {
                LayerForm::WeightOnly => Some(LayerMode::WeightOnly),
                LayerForm::Dynamic => Some(LayerMode::Dynamic),
                _ => None,
            };
            recipe = recipe.with(Selector::Exact(self.settled[id].name().into()), settings);
            match (form, &self.samples) {
                (LayerForm::Fp16, _) => compression = Some(Compression::Fp16),
                (LayerForm::SmoothedDynamic, Some(samples)) => compression = Some(Compression::Measured(samples)),
                _ => compression = compression.or(Some(Compression::AsSet)),
            }
        }
        config.recipe = recipe;
        if let Some(compression) = compression {
            Context::new().run(&Compress::new(compression, &config), graph)?;
        }
        Ok(())
    }
}

/// The weights as they round without the limits that only serve speed. Those lapse when a layer's input is widened, so
/// their noise is no reason to take the layer to float.
fn rounded_freely(job: &Job<'_>, settled: &Graph) -> Result<Graph> {
    let (mut config, mut graph) = (job.config.clone(), settled.clone());
    target::drop_limits_for_speed(&mut config.rules);
    Context::new().run(&stages::weight_rounding(job, &config), &mut graph)?;
    Ok(graph)
}

/// The constant weights and bias of a layer, with their slots.
fn parameters(graph: &Graph, layer: NodeId) -> impl Iterator<Item = (usize, Tensor)> + '_ {
    graph[layer].operands().iter().enumerate().filter_map(move |(slot, operand)| {
        let mut value = (*operand)?;
        let role = graph[layer].op().operand_role(slot, graph.ty(value));
        if graph[value.node()].is::<Dequantize>() {
            value = graph[value.node()].operand(0)?;
        }
        let tensor =
            graph.constant(value).filter(|_| matches!(role, OperandRole::Weight { .. } | OperandRole::Bias))?;
        Some((slot, tensor.clone()))
    })
}
