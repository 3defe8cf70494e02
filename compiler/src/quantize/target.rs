//! What the model is quantized for: the target's rules, and the nodes that it will refuse.

use qcc_backend::legalize;
use qcc_formats::Format;
use qcc_ir::diagnostic::{Error, Result, listed, printable, quoted};
use qcc_ir::settings::Rules;
use qcc_ir::{Graph, Rounding};
use qcc_passes::Pipeline;
use qcc_passes::quantize::{Dedupe, InsertFakeQuant, Lower, LowerRecurrent};

use super::{Job, QuantizeOptions};
use crate::model::with_free_sizes;
use crate::session::clean_up;
use crate::{Compiler, Model};

/// How many refused nodes a warning names.
const SHOWN: usize = 20;

pub(super) fn name(options: &QuantizeOptions) -> String {
    options.target.as_deref().unwrap_or("cpu").to_ascii_lowercase()
}

/// The target's rules, as the options change them. `stored` is the rounding that the model's file asks for.
pub(super) fn rules(compiler: &Compiler, options: &QuantizeOptions, stored: Rounding) -> Result<Rules> {
    let mut rules = own_rules(compiler, &name(options))?;
    if let Some(rounding) = options.rounding {
        rules.rounding = rounding;
    } else if stored != Rounding::default() {
        rules.rounding = stored;
    }
    rules.power_of_two_scales |= rules.rounding == Rounding::Shift;
    if options.full_range_weights {
        drop_limits_for_speed(&mut rules);
        rules.required_limit = None;
    }
    Ok(rules)
}

/// Whether grids that break the target's rules move unasked. Other tools' ONNX files nearly all break TFLite's.
pub(super) fn moves_grids_of(model: &Model, options: &QuantizeOptions) -> bool {
    let is_onnx = model.path().is_some_and(|path| matches!(Format::of(path), Ok(Format::Onnx)));
    is_onnx && qcc_formats::TFLITE_TARGETS.contains(&name(options).as_str())
}

fn own_rules(compiler: &Compiler, target: &str) -> Result<Rules> {
    if let Some(rules) = qcc_formats::rules(target) {
        return Ok(rules);
    }
    if let Ok(backend) = compiler.backend(target) {
        return Ok(backend.rules());
    }
    let targets = listed(compiler.backend_names().iter().chain(qcc_formats::TARGETS));
    Err(Error::options(format!("there is no target {}", quoted(target))).with_help(format!("choose from {targets}")))
}

/// A warning that names the nodes which the target's back end cannot run, if there are any.
pub(super) fn refusals(job: &Job<'_>, graph: &Graph) -> Option<String> {
    let backend = job.compiler.backend(job.options.target.as_ref()?).ok()?;
    // A model that takes no size of 1 cannot be asked about without samples. Compiling it will tell.
    let fixed = match job.calibration.as_ref() {
        Some(samples) => samples.with_first_shapes(graph).ok()?,
        None => with_free_sizes(graph, 1)?,
    };
    let refusal = legalize(&**backend, clean_up(fixed, &backend.rules()).ok()?).err()?;
    let qcc_backend::Error::Unsupported { backend, nodes } = refusal else { return None };
    let mut warning = format!("the {} back end will refuse {} of the model's nodes:", quoted(&backend), nodes.len());
    for (node, reason) in nodes.iter().take(SHOWN) {
        warning += &format!("\n  node {}: {}", quoted(node), printable(reason));
    }
    if nodes.len() > SHOWN {
        warning += &format!("\n  and {} more", nodes.len() - SHOWN);
    }
    Some(warning + "\n  help: with `--cpu-fallback` the CPU runs them, and `--cut-at` leaves out the end of a model")
}

/// The same for a float graph. Ranges hardly matter to a back end, so it is lowered with made-up ones.
pub(super) fn foreseen_refusals(job: &Job<'_>, float: &Graph) -> Option<String> {
    job.compiler.backend(job.options.target.as_ref()?).ok()?;
    let mut config = job.config.clone();
    config.defaults.range = Some([-1.0, 1.0]);
    let passes = Pipeline::new()
        .with(InsertFakeQuant::new(&config))
        .with(Dedupe::new(&config))
        .with(Lower::new(&config))
        .with(LowerRecurrent::new(&config));
    // A failure here may be the made-up ranges'. The real conversion will tell.
    refusals(job, &passes.apply(float.clone()).ok()?)
}

/// Takes away the limits on weights that the target prefers, but can do without.
pub(super) fn drop_limits_for_speed(rules: &mut Rules) {
    rules.preferred_limits.clear();
    rules.short_depthwise_sums = false;
}
