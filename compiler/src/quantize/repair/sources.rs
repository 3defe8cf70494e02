//! Where a model's noise comes from.
//!
//! Each measurement runs the model in float, with only some sources of noise switched on. Measuring every source alone
//! would take time that grows with the square of the depth. So they are measured in runs of neighbours, and only the
//! noisiest runs are split, a bounded number of times.

use std::collections::HashMap;
use std::ops::Range;

use qcc_ir::diagnostic::Result;
use qcc_ir::ops::FakeQuant;
use qcc_ir::{Graph, NodeId};
use qcc_passes::{Fact, LayerForm};

use super::aim::Aim;
use super::cost::{Arithmetic, Costs};
use super::switchboard::Switchboard;
use crate::Progress;
use crate::quantize::check::Judge;
use crate::quantize::job::Job;
use crate::quantize::work::Work;

/// How many measurements are made at most. That is enough to measure 40 sources each alone.
const MEASUREMENTS: usize = 80;
/// Only the order of the sources matters, which a few samples settle. A small model can afford more.
const SAMPLES: std::ops::RangeInclusive<usize> = 4..=32;
/// The time that one measurement may take within those counts, in the units of [`Costs`].
const MEASUREMENT_COST: f64 = 4e9;

/// One cause of noise.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Source {
    /// The fake-quant of an activation, or of a constant that is data.
    Activation(NodeId),
    /// The fake-quant of some weights.
    Weights(NodeId),
    /// A layer that has no calibrated ranges.
    Layer(NodeId, LayerForm),
}

impl Source {
    pub fn node(self) -> NodeId {
        match self {
            Self::Activation(id) | Self::Weights(id) | Self::Layer(id, _) => id,
        }
    }
}

pub(super) struct Sources<'a> {
    /// The model with its grids settled, and its weights in float.
    pub graph: Graph,
    work: Work,
    /// Those of each kind together, from the inputs to the outputs.
    pub all: Vec<Source>,
    switchboard: Switchboard<'a>,
    aim: Aim,
    ranker: Judge<'a>,
    progress: Progress,
}

/// Neighbouring sources, and the noise that they cause together.
struct Run {
    sources: Range<usize>,
    noise: f64,
}

impl<'a> Sources<'a> {
    pub fn of(job: &Job<'a>, aim: &Aim) -> Result<Self> {
        let graph = job.settled.clone().expect("the settled graph is kept wherever there is a judge");
        let (Some(samples), Some(judge)) = (&job.calibration, &job.judge) else { unreachable!("a check needs both") };
        let all = find(&graph, job);
        let work = Work::measure(&graph, samples)?;
        let affordable = (MEASUREMENT_COST / Costs { graph: &graph, work: &work }.whole(Arithmetic::Float)) as usize;
        // Only samples that set no range show what a grid clips, so they come first.
        let samples = judge.samples().followed_by(samples);
        let samples = samples.first(affordable.clamp(*SAMPLES.start(), *SAMPLES.end()));
        let switchboard = Switchboard::new(job, &graph, &all, &samples)?;
        let ranker = Judge::new(samples, &switchboard.with_only(&[])?, 0)?;
        Ok(Self { graph, work, all, switchboard, aim: *aim, ranker, progress: job.compiler.progress().clone() })
    }

    pub fn costs(&self) -> Costs<'_> {
        Costs { graph: &self.graph, work: &self.work }
    }

    /// The noise of each source. Those in a run that was not split share its noise equally.
    pub fn noises(&self) -> Result<Vec<f64>> {
        let task = self.progress.task("ranking layers", MEASUREMENTS.min(2 * self.all.len()));
        let mut runs = self.runs_by_kind()?;
        for _ in 0..(MEASUREMENTS - runs.len()) / 2 {
            let splittable = runs.iter().enumerate().filter(|(_, run)| run.sources.len() > 1);
            let Some((noisiest, _)) = splittable.max_by(|a, b| a.1.noise.total_cmp(&b.1.noise)) else { break };
            let run = runs.swap_remove(noisiest);
            for half in self.halves(&run)? {
                runs.push(half);
                task.advance()?;
            }
        }
        let mut noises = vec![0.0; self.all.len()];
        for Run { sources, noise } in runs {
            let each = noise / sources.len() as f64;
            noises[sources].fill(each);
        }
        Ok(noises)
    }

    /// The tensor with the greatest of these `noises`.
    pub fn noisiest(&self, noises: &[f64]) -> Option<String> {
        let (source, _) = self.all.iter().zip(noises).max_by(|a, b| a.1.total_cmp(b.1))?;
        Some(self.tensor_name(*source))
    }

    /// The tensor that following the noisier half leads to, which takes far fewer measurements than ranking them all.
    pub fn find_noisiest(&self) -> Result<Option<String>> {
        let noisier = |a: &Run, b: &Run| a.noise.total_cmp(&b.noise);
        let mut worst = self.runs_by_kind()?.into_iter().max_by(noisier);
        while let Some(run) = worst.take_if(|run| run.sources.len() > 1) {
            worst = self.halves(&run)?.into_iter().max_by(noisier);
        }
        Ok(worst.map(|run| self.tensor_name(self.all[run.sources.start])))
    }

    fn tensor_name(&self, source: Source) -> String {
        let mut value = source.node().value();
        while let Some(inner) =
            self.graph[value.node()].operand(0).filter(|_| self.graph[value.node()].is::<FakeQuant>())
        {
            value = inner;
        }
        self.graph.value_name(value).to_owned()
    }

    fn runs_by_kind(&self) -> Result<Vec<Run>> {
        let mut runs = Vec::new();
        let mut start = 0;
        for kind in self.all.chunk_by(|a, b| std::mem::discriminant(a) == std::mem::discriminant(b)) {
            runs.push(self.measure(start..start + kind.len())?);
            start += kind.len();
        }
        Ok(runs)
    }

    fn halves(&self, run: &Run) -> Result<[Run; 2]> {
        let Range { start, end } = run.sources;
        let middle = start.midpoint(end);
        Ok([self.measure(start..middle)?, self.measure(middle..end)?])
    }

    fn measure(&self, sources: Range<usize>) -> Result<Run> {
        let graph = self.switchboard.with_only(&self.all[sources.clone()])?;
        Ok(Run { sources, noise: self.aim.noise(&self.ranker.check(&graph)?) })
    }
}

fn find(graph: &Graph, job: &Job<'_>) -> Vec<Source> {
    let mut forms = HashMap::new();
    for remark in &job.remarks {
        if let Some(Fact::Compressed(form)) = remark.fact {
            forms.insert(remark.node.as_str(), form);
        }
    }
    let mut activations = Vec::new();
    let mut weights = Vec::new();
    let mut layers = Vec::new();
    for id in graph.live_order() {
        if graph[id].op_as::<FakeQuant>().is_some_and(|op| op.movable) {
            if super::choices::multiplying_readers(graph, id).is_empty() {
                activations.push(Source::Activation(id));
            } else {
                weights.push(Source::Weights(id));
            }
        } else if let Some(&form) = forms.get(graph[id].name()).filter(|_| is_compressed_here(graph, id)) {
            layers.push(Source::Layer(id, form));
        }
    }
    [activations, weights, layers].concat()
}

/// Weights behind a fake-quant are a source of their own.
fn is_compressed_here(graph: &Graph, id: NodeId) -> bool {
    let has_rounded_weights = graph[id].operand(1).is_some_and(|weights| graph[weights.node()].is::<FakeQuant>());
    !graph[id].operands().is_empty() && !has_rounded_weights
}
