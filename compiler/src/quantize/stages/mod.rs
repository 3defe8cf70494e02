//! The stages of quantizing: one list for every mode, for training, and for each trial of a repair.

mod convert;
mod prepare;
mod read;
mod verify;

pub(super) use convert::weight_rounding;
use std::sync::Arc;

pub(crate) use convert::{INSERT_FAKE_QUANT, LOWER, ROUND_WEIGHTS};
use qcc_ir::diagnostic::{Error, Result, quoted};
use qcc_ir::{Graph, nearest_names};
use qcc_passes::Context;
pub(super) use verify::CHECK;

use super::Job;

/// qcc's own stages, in order. Each says for itself when it applies.
const BUILTIN: &[Builtin] = &[
    // Bring any source to one float form, and decide what to do with it.
    read::WIDEN_EDGES,
    read::CLEANUP,
    read::RAISE,
    read::CLEANUP_RAISED,
    read::FLOAT_PASSES,
    read::INTEGER_FORMS,
    read::SNAPPED_WEIGHTS,
    read::READ_SAMPLES,
    read::CHOOSE_MODE,
    read::SET_ASIDE,
    // Reshape the float graph so that it survives grids.
    prepare::SPARE_UNREACHED,
    prepare::CONFORM,
    prepare::FORESEE_REFUSALS,
    prepare::ISOLATE_FILLERS,
    prepare::KEEP_SMALL_VALUES,
    prepare::KEEP_INNER_STEPS,
    prepare::STANDARDIZE_EDGES,
    prepare::EQUALIZE,
    prepare::PREPARE_STATIC,
    prepare::CHECK_NAMES,
    // Convert it. A repair runs these again for each recipe that it tries.
    convert::INSERT_FAKE_QUANT,
    convert::CALIBRATE,
    convert::FREEZE_RANGES,
    convert::DEDUPE,
    convert::ROUND_WEIGHTS,
    convert::LOWER,
    convert::LOWER_RECURRENT,
    convert::COMPRESS,
    convert::CLEANUP_LOWERED,
    // Measure the result, and mend it or say what is wrong.
    verify::CHECK,
    verify::RAISE_PRECISION,
    verify::CHECK_TARGET,
];

/// One step of quantizing. Add yours with [`Compiler::with_stage_after`](crate::Compiler::with_stage_after).
///
/// A stage between `insert-fake-quant` and `check` runs again each time that a repair tries other settings.
pub trait Stage: Send + Sync {
    /// The name on the command line and in remarks, in kebab case.
    fn name(&self) -> &str;

    /// One line on what the stage does.
    fn summary(&self) -> &str {
        ""
    }

    /// Whether this job needs the stage.
    fn applies(&self, _graph: &Graph, _job: &Job<'_>) -> bool {
        true
    }

    /// Changes the graph, which is verified afterwards. `context` runs passes and takes remarks.
    fn run(&self, graph: &mut Graph, job: &mut Job<'_>, context: &mut Context) -> Result<()>;
}

/// A stage that is two functions.
#[derive(Clone, Copy)]
pub(crate) struct Builtin {
    pub name: &'static str,
    summary: &'static str,
    applies: fn(&Graph, &Job<'_>) -> bool,
    run: fn(&mut Graph, &mut Job<'_>, &mut Context) -> Result<()>,
}

impl Stage for Builtin {
    fn name(&self) -> &str {
        self.name
    }

    fn summary(&self) -> &str {
        self.summary
    }

    fn applies(&self, graph: &Graph, job: &Job<'_>) -> bool {
        (self.applies)(graph, job)
    }

    fn run(&self, graph: &mut Graph, job: &mut Job<'_>, context: &mut Context) -> Result<()> {
        (self.run)(graph, job, context)
    }
}

fn always(_: &Graph, _: &Job<'_>) -> bool {
    true
}

fn has_ranges(_: &Graph, job: &Job<'_>) -> bool {
    job.plan.has_ranges
}

/// Stages in the order in which they run. No two have one name.
#[derive(Clone)]
pub(crate) struct Stages(Vec<Arc<dyn Stage>>);

impl Default for Stages {
    fn default() -> Self {
        Self(BUILTIN.iter().map(|&stage| Arc::new(stage) as Arc<dyn Stage>).collect())
    }
}

impl Stages {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn get(&self, position: usize) -> &dyn Stage {
        &*self.0[position]
    }

    pub fn iter(&self) -> impl Iterator<Item = &dyn Stage> {
        self.0.iter().map(|stage| &**stage)
    }

    pub fn position(&self, name: &str) -> Result<usize> {
        self.iter().position(|stage| stage.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let nearest = nearest_names(name, self.iter().map(Stage::name));
            Error::options(format!("there is no stage {}", quoted(name)))
                .with_help(format!("the nearest names are {nearest}; `qcc quantize --list-passes` shows them all"))
        })
    }

    pub fn insert(&mut self, position: usize, stage: impl Stage + 'static) -> Result<()> {
        if self.position(stage.name()).is_ok() {
            let message = format!("there is a stage {} already", quoted(stage.name()));
            return Err(Error::options(message).with_help("give yours another name"));
        }
        self.0.insert(position, Arc::new(stage));
        Ok(())
    }
}
