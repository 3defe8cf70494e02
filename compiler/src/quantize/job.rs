//! One quantization: what its stages share, and the loop that runs them.

use std::ops::Range;

use qcc_ir::Graph;
use qcc_ir::diagnostic::{Error, ErrorKind, Result, quoted};
use qcc_ir::settings::{Recipe, Selector, Settings};
use qcc_passes::quantize::{Config, Observations, Quantizer, Sampler};
use qcc_passes::{Context, Remark, RemarkKind};

use super::check::{Check, Judge};
use super::mode::Plan;
use super::provenance::Provenance;
use super::sampler::Calibration;
use super::stages::{self, Builtin};
use super::{Mode, QuantizeOptions, Quantized, Repair, bodies, profile, target};
use crate::model::{SharedSizes, state};
use crate::{Compiler, Model};

/// What a job is run for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Goal {
    Integers,
    Simulation,
    Training,
    Profile,
}

/// One quantization in progress, as a [`Stage`](super::Stage) sees it.
pub struct Job<'a> {
    pub(crate) compiler: &'a Compiler,
    pub(crate) config: Config,
    pub(super) options: &'a QuantizeOptions,
    pub(super) goal: Goal,
    pub(super) plan: Plan,
    pub(super) has_trained_grids: bool,
    /// Of the weights as they were read, if a profile is made or used.
    pub(super) source_checksum: Option<u32>,
    /// For each entry of the user's recipe, whether it selects a node of the model as it was read.
    pub(super) is_in_source: Vec<bool>,
    /// Whether a stage has left patterns that clean-up could not see before.
    pub(super) needs_cleanup: bool,
    /// The samples that set ranges.
    pub(super) calibration: Option<Calibration<'a>>,
    pub(super) observations: Option<Observations>,
    /// The repairs that were really made.
    pub(super) repairs: Vec<Repair>,
    /// The samples that set none, with the source's outputs for them.
    pub(super) judge: Option<Judge<'a>>,
    pub(super) check: Option<Check>,
    /// The float graph that every conversion starts from. It is kept only if there is a judge.
    pub(super) prepared: Option<Conversion>,
    /// The graph with its grids settled and its weights still in float, likewise.
    pub(super) settled: Option<Graph>,
    pub(super) remarks: Vec<Remark>,
    /// The position of the next stage to run.
    next: usize,
}

/// A graph, with all that the stages have said on the way to it.
#[derive(Clone)]
pub(super) struct Conversion {
    pub graph: Graph,
    pub remarks: Vec<Remark>,
}

impl<'a> Job<'a> {
    /// The target's rules and the user's settings, as passes take them.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The samples that may set ranges. They are there after the stage `read-samples`, if the user gave any.
    pub fn samples(&self) -> Option<&dyn Sampler> {
        Some(self.calibration.as_ref()?)
    }

    /// The mode that the model gets, once the stage `choose-mode` has run.
    pub fn mode(&self) -> Mode {
        self.plan.mode
    }

    /// Calls `work` with a job for `model`, on as many threads as the options allow. Errors name the model's file.
    pub(super) fn run<T: Send>(
        compiler: &Compiler,
        model: Model,
        options: &QuantizeOptions,
        goal: Goal,
        work: impl FnOnce(&mut Job<'_>, Graph) -> Result<T> + Send,
    ) -> Result<T> {
        // A job runs many variants of one model, which mostly draw the same warnings.
        let compiler = &compiler.clone().with_progress(compiler.progress().without_repeats());
        let origin = model.with_graph(Graph::new());
        let model = with_sizes_as_sampled(model.with_state(options.states.clone())?, options)?;
        let options = &QuantizeOptions { states: state::declared(model.graph()), ..options.clone() };
        let threads = rayon::ThreadPoolBuilder::new().num_threads(options.session.thread_count()).build();
        let threads = threads.map_err(|error| Error::new(ErrorKind::Run, error))?;
        let outcome = threads.install(|| {
            let moves_grids = target::moves_grids_of(&model, options);
            let graph = bodies::for_stages(model.into_graph(), goal)?;
            let mut job = Job::new(compiler, options, goal, &graph)?;
            job.config.move_trained_grids |= moves_grids;
            work(&mut job, graph)
        });
        outcome.map_err(|error| origin.blame(error))
    }

    fn new(compiler: &'a Compiler, options: &'a QuantizeOptions, goal: Goal, source: &Graph) -> Result<Self> {
        let mut config = Config::default();
        config.rules = target::rules(compiler, options, source.rounding())?;
        config.recipe = options.recipe.clone();
        config.defaults = options.defaults.clone();
        config.states = options.states.clone();
        config.io = options.io;
        config.require_integer = options.require_integer;
        config.move_trained_grids = options.move_trained_grids;
        let nodes = source.live_order();
        let is_in_source = |(selector, _): &(Selector, Settings)| nodes.iter().any(|&id| selector.matches(source, id));
        Ok(Self {
            compiler,
            config,
            options,
            goal,
            plan: Plan::undecided(options.mode),
            has_trained_grids: false,
            source_checksum: (goal == Goal::Profile || options.profile.is_some()).then(|| profile::checksum(source)),
            needs_cleanup: false,
            calibration: None,
            observations: None,
            repairs: Vec::new(),
            judge: None,
            check: None,
            prepared: None,
            settled: None,
            is_in_source: options.recipe.entries().iter().map(is_in_source).collect(),
            remarks: Vec::new(),
            next: 0,
        })
    }

    pub(super) fn quantizer(&self) -> &'a dyn Quantizer {
        self.options.quantizer.as_deref().unwrap_or(&())
    }

    pub(super) fn warn(&self, message: impl AsRef<str>) {
        self.compiler.progress().warn(message);
    }

    /// Runs the stages that come before `stage`, from where the job stands.
    pub(crate) fn advance_to(&mut self, stage: &Builtin, graph: &mut Graph) -> Result<()> {
        self.advance(self.position(stage)?, graph)
    }

    /// Runs the stages that are left, or as many as the user asked for, and records how the model was made.
    pub(crate) fn finish(&mut self, mut graph: Graph) -> Result<Quantized> {
        let stages = self.compiler.stage_list();
        let end = match &self.options.stop_after {
            Some(name) => stages.position(name)? + 1,
            None => stages.len(),
        };
        self.advance(end, &mut graph)?;
        let provenance = Provenance::of(self, &graph);
        // A graph from before any grid was placed is still the source.
        if end > self.position(&stages::INSERT_FAKE_QUANT)? {
            provenance.write_to(&mut graph);
        }
        let remarks = std::mem::take(&mut self.remarks);
        for remark in remarks.iter().filter(|remark| remark.kind == RemarkKind::Warning) {
            self.warn(format!("{}: {}", quoted(&remark.node), remark.message));
        }
        Ok(Quantized {
            model: bodies::finished(graph)?.into(),
            remarks,
            recipe: self.config.recipe.clone(),
            mode: self.plan.mode,
            check: self.check.take(),
            layers: provenance.layers,
            stopped_after: self.options.stop_after.clone(),
        })
    }

    /// Converts the prepared graph anew under `recipe`, through the same stages, with nobody watching.
    pub(super) fn convert_again(&mut self, prepared: &Conversion, recipe: Recipe) -> Result<Conversion> {
        let Conversion { mut graph, remarks } = prepared.clone();
        let kept_recipe = std::mem::replace(&mut self.config.recipe, recipe);
        let kept_remarks = std::mem::replace(&mut self.remarks, remarks);
        for position in self.converting_stages()? {
            self.run_stage(position, &mut graph)?;
        }
        self.config.recipe = kept_recipe;
        Ok(Conversion { graph, remarks: std::mem::replace(&mut self.remarks, kept_remarks) })
    }

    fn converting_stages(&self) -> Result<Range<usize>> {
        Ok(self.position(&stages::INSERT_FAKE_QUANT)?..self.position(&stages::CHECK)?)
    }

    fn position(&self, stage: &Builtin) -> Result<usize> {
        self.compiler.stage_list().position(stage.name)
    }

    fn advance(&mut self, end: usize, graph: &mut Graph) -> Result<()> {
        while self.next < end {
            let position = self.next;
            self.next += 1;
            if self.judge.is_some() {
                self.keep_for_repair(position, graph)?;
            }
            let has_run = self.run_stage(position, graph)?;
            if has_run && let Some(watcher) = &self.options.watcher {
                watcher(self.compiler.stage_list().get(position).name(), graph);
            }
        }
        Ok(())
    }

    fn keep_for_repair(&mut self, position: usize, graph: &Graph) -> Result<()> {
        if position == self.position(&stages::INSERT_FAKE_QUANT)? {
            self.prepared = Some(Conversion { graph: graph.clone(), remarks: self.remarks.clone() });
        } else if position == self.position(&stages::ROUND_WEIGHTS)? {
            self.settled = Some(graph.clone());
        }
        Ok(())
    }

    /// Returns whether the stage applied.
    fn run_stage(&mut self, position: usize, graph: &mut Graph) -> Result<bool> {
        let stage = self.compiler.stage_list().get(position);
        if !stage.applies(graph, self) {
            return Ok(false);
        }
        let mut context = Context::new();
        context.run_as(stage.name(), graph, |graph, context| {
            stage.run(graph, self, context).map_err(qcc_passes::PassError::failed)
        })?;
        self.remarks.extend(context.take_remarks());
        Ok(true)
    }
}

/// Gives axes that share a name their own, where the samples show that they differ. Bad samples are refused later.
fn with_sizes_as_sampled(model: Model, options: &QuantizeOptions) -> Result<Model> {
    let shared = SharedSizes::of(model.graph());
    let data = options.data.as_ref().filter(|_| !shared.is_empty());
    let Some(samples) = data.and_then(|data| data.samples(&model.inputs()).ok()) else { return Ok(model) };
    let mut broken = std::collections::HashSet::new();
    for inputs in (0..samples.len()).filter_map(|index| samples.as_stored(index).ok()) {
        broken.extend(shared.all_broken_by(&inputs));
    }
    if broken.is_empty() {
        return Ok(model);
    }
    let parted = SharedSizes::parted(model.graph(), |name| broken.contains(name));
    Ok(model.with_graph(parted.map_err(|error| model.blame(error))?))
}
