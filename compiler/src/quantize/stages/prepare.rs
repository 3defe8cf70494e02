//! The stages that reshape a float graph so that it survives grids. None changes what it computes.

use qcc_ir::Graph;
use qcc_ir::settings::Selector;
use qcc_passes::quantize::{
    Conform, Equalize, Io, IsolateFillers, KeepInnerSteps, KeepSmallValues, PrepareStatic, Sampler, SpareUnreached,
    StandardizeEdges, has_attention,
};

use super::{Builtin, has_ranges};
use crate::quantize::job::{Goal, Job};
use crate::quantize::{Mode, Repair, recipe, target};

pub(super) const SPARE_UNREACHED: Builtin = Builtin {
    name: "spare-unreached",
    summary: "Gives the layers of a branch or a loop that no sample reaches integer weights only",
    applies: |graph, job| {
        job.plan.has_ranges && graph.is_flat() && (job.samples().is_some() || job.options.profile.is_some())
    },
    run: |graph, job, context| {
        let profile = job.options.profile.as_ref().map(|profile| &profile.ranges);
        Ok(context.run(&SpareUnreached::new(job.config(), job.samples(), profile), graph)?)
    },
};

pub(super) const CONFORM: Builtin = Builtin {
    name: "conform",
    summary: "Checks trained grids and fused activations against the target's rules",
    applies: has_ranges,
    run: |graph, job, context| Ok(context.run(&Conform::new(job.config()), graph)?),
};

pub(super) const FORESEE_REFUSALS: Builtin = Builtin {
    name: "foresee-refusals",
    summary: "Names the nodes that the target's back end will refuse, before any long work",
    applies: |_, job| job.goal == Goal::Integers && job.mode() == Mode::Static && job.options.target.is_some(),
    run: |graph, job, _| {
        if let Some(warning) = target::foreseen_refusals(job, graph) {
            job.warn(warning);
        }
        Ok(())
    },
};

pub(super) const ISOLATE_FILLERS: Builtin = Builtin {
    name: "isolate-fillers",
    summary: "Keeps huge fillers, such as a mask's -1e9, away from every grid",
    applies: may_leave_floats,
    run: |graph, job, context| Ok(context.run(&IsolateFillers::new(job.config(), given_samples(job)), graph)?),
};

pub(super) const KEEP_SMALL_VALUES: Builtin = Builtin {
    name: "keep-small-values",
    summary: "Keeps in float what feeds a logarithm, a division or a root, where a grid would lose its small values",
    applies: may_leave_floats,
    run: |graph, job, context| Ok(context.run(&KeepSmallValues::new(job.config(), given_samples(job)), graph)?),
};

pub(super) const KEEP_INNER_STEPS: Builtin = Builtin {
    name: "keep-inner-steps",
    summary: "Without samples, keeps in float an operator between trained grids that takes several steps",
    applies: |_, job| {
        let has_samples = job.samples().is_some() || job.options.profile.is_some();
        job.plan.has_ranges && job.has_trained_grids && !has_samples
    },
    run: |graph, job, context| Ok(context.run(&KeepInnerSteps::new(job.config()), graph)?),
};

pub(super) const STANDARDIZE_EDGES: Builtin = Builtin {
    name: "standardize-edges",
    summary: "Leaves the units and offsets of inputs and outputs outside the integer part",
    applies: may_leave_floats,
    run: |graph, job, context| Ok(context.run(&StandardizeEdges::new(job.config(), given_samples(job)), graph)?),
};

pub(super) const EQUALIZE: Builtin = Builtin {
    name: "equalize",
    summary: "Scales small channels up in the layers that write them, and down in those that read them",
    applies: |_, job| equalizing_samples(job).is_some(),
    run: |graph, job, context| {
        context.run(&Equalize::new(job.config(), given_samples(job)), graph)?;
        job.repairs.push(Repair::Equalize);
        Ok(())
    },
};

pub(super) const PREPARE_STATIC: Builtin = Builtin {
    name: "prepare-static",
    summary: "In a transformer, moves outliers into the weights and gives 16 bits to the activations that need them",
    applies: |graph, job| {
        let is_open = job.goal != Goal::Profile && !job.has_trained_grids && !job.config.convolutions_only;
        job.plan.has_ranges && is_open && has_attention(graph)
    },
    run: |graph, job, context| Ok(context.run(&PrepareStatic::new(job.config(), equalizing_samples(job)), graph)?),
};

/// A recipe that a repair wrote may name the nodes that the stages above add.
pub(super) const CHECK_NAMES: Builtin = Builtin {
    name: "check-names",
    summary: "Checks the recipe's exact names",
    applies: |_, job| !job.options.recipe.entries().is_empty(),
    run: |graph, job, _| recipe::check(job, graph, |selector| matches!(selector, Selector::Exact(_))),
};

fn given_samples<'a>(job: &'a Job<'_>) -> &'a dyn Sampler {
    job.samples().expect("the stage applies only where there are samples")
}

/// The samples, if tensors may change. A profile's statistics are of the tensors as they were.
fn reshaping_samples<'a>(job: &'a Job<'_>) -> Option<&'a dyn Sampler> {
    job.samples().filter(|_| job.plan.has_ranges && job.goal != Goal::Profile && job.options.profile.is_none())
}

fn equalizing_samples<'a>(job: &'a Job<'_>) -> Option<&'a dyn Sampler> {
    reshaping_samples(job).filter(|_| job.options.repairs(Repair::Equalize))
}

fn may_leave_floats(_: &Graph, job: &Job<'_>) -> bool {
    let config = job.config();
    let wants_integers = config.wants_all_integer() || config.io != Io::Float;
    !wants_integers && !job.has_trained_grids && reshaping_samples(job).is_some()
}
