//! Bodies that no sample reaches, whose activations can therefore get no ranges.

use std::collections::HashSet;

use qcc_ir::flat::{BodyStart, members};
use qcc_ir::settings::{LayerMode, Settings};
use qcc_ir::{Graph, NodeId, Tensor, Value};

use super::calibration::{Profile, Sampler, watch};
use super::{Config, flow};
use crate::{Context, Pass, PassError};

/// Marks the layers of each body that never ran as weight-only, and its other nodes as float.
pub struct SpareUnreached<'a> {
    config: &'a Config,
    sampler: Option<&'a dyn Sampler>,
    profile: Option<&'a Profile>,
}

impl<'a> SpareUnreached<'a> {
    /// The pass, for a flat graph. A body has run if one of these samples runs it, or the profile has a range in it.
    pub fn new(config: &'a Config, sampler: Option<&'a dyn Sampler>, profile: Option<&'a Profile>) -> Self {
        Self { config, sampler, profile }
    }

    fn run_by_samples(&self, graph: &Graph, starts: &[Value]) -> Result<HashSet<Value>, PassError> {
        let mut reached = HashSet::new();
        let Some(sampler) = self.sampler else { return Ok(reached) };
        let digest = |_, steps: &[Tensor]| steps.iter().map(|steps| !steps.is_empty()).collect::<Vec<_>>();
        watch(sampler, "following branches", graph.clone(), starts, sampler.count(), digest, |have_run| {
            reached.extend(starts.iter().zip(have_run).filter(|(_, has_run)| *has_run).map(|(&start, _)| start));
        })?;
        Ok(reached)
    }

    /// Returns whether the node would have had a calibrated range.
    fn spare(&self, graph: &mut Graph, id: NodeId) -> bool {
        let is_trained = flow::downstream_grid(graph, id.value(), |reader| flow::moves(graph, reader)).is_some();
        let computes = flow::computes(graph, id) && graph[id].ty().elem.is_float();
        if !computes || is_trained || self.config.reason_for_no_ranges(graph, id).is_some() {
            return false;
        }
        let mut settings = Settings::default();
        match flow::weight(graph, id) {
            Some(_) => settings.mode = Some(LayerMode::WeightOnly),
            None => settings.float = Some(true),
        }
        graph.annotate(id.value(), settings);
        true
    }
}

impl Pass for SpareUnreached<'_> {
    fn name(&self) -> &str {
        "spare-unreached"
    }

    fn run(&self, graph: &mut Graph, context: &mut Context) -> Result<(), PassError> {
        let starts = graph.live_order().into_iter().filter(|&id| graph[id].is::<BodyStart>());
        let starts: Vec<_> = starts.map(NodeId::value).collect();
        let reached = self.run_by_samples(graph, &starts)?;
        let names = graph.unique_names();
        let has_range = |id: &NodeId| {
            let statistics = self.profile.and_then(|profile| profile.get(names.get(&id.value())?));
            statistics.is_some_and(|statistics| statistics.sample_count() > 0)
        };

        for start in starts.into_iter().filter(|start| !reached.contains(start)) {
            let body = members(graph, start);
            if body.iter().any(has_range) {
                continue;
            }
            let spared: Vec<_> = body.into_iter().filter(|&id| self.spare(graph, id)).collect();
            for &id in &spared {
                context.stays_in_float(graph[id].name(), "no sample reaches its body");
            }
            if spared.iter().any(|&id| flow::weight(graph, id).is_some()) {
                context.warn(
                    graph[start.node()].name(),
                    "no sample reaches this body, so its layers get integer weights only; add samples that do",
                );
            }
        }
        Ok(())
    }
}
