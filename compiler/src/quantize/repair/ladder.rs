//! The raises in precision that a model allows, from the best value to the worst.

use qcc_ir::diagnostic::{Result, quoted};
use qcc_ir::settings::{Recipe, Selector};
use qcc_ir::{Graph, NodeId};

use super::aim::Aim;
use super::choices::{Choice, Chooser, Raise};
use super::regions::{Raises, Regions};
use super::sources::Sources;
use crate::quantize::check::Check;
use crate::quantize::job::{Goal, Job};

/// Every step counts as at least this share of the model's time, so that none is taken for next to no gain.
const STEP_OVERHEAD: f64 = 0.001;
/// Steps are cheap if they add at most this share of the model's time,
const CHEAP_SHARE: f64 = 0.3;
/// or at most this much, which is about a fifth of a millisecond.
const CHEAP_TIME: f64 = 2e7;

struct Step {
    raises: Vec<(NodeId, Raise)>,
    removed_noise: f64,
    /// Noise for time. No step is worth more than the one before it for the same source.
    worth: f64,
}

pub(super) struct Ladder {
    steps: Vec<Step>,
    noise: f64,
    graph: Graph,
    regions: Regions,
    /// The tensor that causes the most noise.
    pub noisiest: Option<String>,
}

impl Ladder {
    /// The ladder for a model that one of `checks` shows to miss `aim`, and nothing for one that meets it.
    pub fn towards<'a>(job: &Job<'_>, aim: &Aim, mut checks: impl Iterator<Item = &'a Check>) -> Result<Option<Self>> {
        if job.goal != Goal::Integers || checks.all(|check| aim.is_met_with_margin(check)) {
            return Ok(None);
        }
        let sources = Sources::of(job, aim)?;
        Ok(Some(Self::new(job, &sources, &sources.noises()?)))
    }

    fn new(job: &Job<'_>, sources: &Sources<'_>, noises: &[f64]) -> Self {
        let chooser = Chooser::new(job, sources.costs());
        let mut steps = Vec::new();
        for (&source, &noise) in sources.all.iter().zip(noises) {
            let mut left = noise;
            let mut worth = f64::INFINITY;
            for Choice { raises, time, share_left } in chooser.choices(source) {
                let removed_noise = left * (1.0 - share_left);
                let added_time = time / chooser.whole_time + STEP_OVERHEAD;
                left -= removed_noise;
                worth = worth.min(removed_noise / added_time);
                steps.push(Step { raises, removed_noise, worth });
            }
        }
        steps.sort_by(|a, b| b.worth.total_cmp(&a.worth));
        Self {
            steps,
            noise: noises.iter().sum(),
            graph: sources.graph.clone(),
            regions: Regions::new(sources.costs(), &chooser),
            noisiest: sources.noisiest(noises),
        }
    }

    pub fn len(&self) -> usize {
        self.steps.len()
    }

    /// How many steps should lower the noise by `decibels`, if the measured noises add up.
    pub fn steps_to_remove(&self, decibels: f64) -> usize {
        let allowed = self.noise / 10f64.powf(decibels / 10.0);
        let mut left = self.noise;
        for (index, step) in self.steps.iter().enumerate() {
            left -= step.removed_noise;
            if left <= allowed {
                return index + 1;
            }
        }
        self.len()
    }

    /// The time that the model takes with the first `steps`.
    pub fn time(&self, steps: usize) -> f64 {
        self.regions.time(&self.raises(steps))
    }

    /// Whether the first `steps` leave the model about as fast as it was.
    pub fn is_cheap(&self, steps: usize) -> bool {
        let plain = self.time(0);
        self.time(steps) - plain <= CHEAP_TIME.max(CHEAP_SHARE * plain)
    }

    /// `base`, and then the first `steps`.
    pub fn recipe(&self, base: &Recipe, steps: usize) -> Recipe {
        let mut recipe = base.clone();
        for (id, raise) in self.raises(steps) {
            recipe = recipe.with(Selector::Exact(self.name(id).into()), raise.settings());
        }
        recipe
    }

    pub fn describe(&self, steps: usize) -> Vec<String> {
        let line = |(id, raise): (NodeId, Raise)| format!("{}: {}", quoted(self.name(id)), raise.describe());
        self.raises(steps).into_iter().map(line).collect()
    }

    fn name(&self, id: NodeId) -> &str {
        self.graph.value_name(id.value())
    }

    fn raises(&self, steps: usize) -> Raises {
        let mut merged = Raises::new();
        for &(id, raise) in self.steps[..steps].iter().flat_map(|step| &step.raises) {
            merged.entry(id).or_default().include(raise);
        }
        if merged.is_empty() { merged } else { self.regions.completed(merged) }
    }
}
