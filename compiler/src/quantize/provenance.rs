//! Recording in a model how it was quantized.

use std::collections::{BTreeSet, HashMap};
use std::fmt;

use qcc_ir::diagnostic::quoted;
use qcc_ir::settings::{Method, Recipe};
use qcc_ir::{Graph, OperandRole, Role};
use qcc_passes::{Fact, LayerForm, Remark, RemarkKind};

use super::job::{Goal, Job};
use super::{Check, Mode, Repair, recipe, target};
use crate::data::{SampleHash, record_calibration_set};
use crate::model::float_nodes;
use crate::model::is_convolution;

/// The note in which a quantized model keeps the passes' remarks, one to a line.
pub(crate) const REMARKS_KEY: &str = "remarks";
/// Metadata travels in small files too, so long lists are cut.
const MAX_LINES: usize = 200;

/// How a model was made. Its file holds each field as text.
pub(super) struct Provenance {
    mode: Mode,
    target: String,
    /// Absent where no activation has a calibrated range.
    grids: Option<Grids>,
    /// Absent in the static mode.
    pub layers: Option<LayerCounts>,
    has_full_range_weights: bool,
    recipe: Recipe,
    remarks: Vec<Remark>,
    float_reasons: Vec<String>,
    samples: Vec<SampleHash>,
    check: Option<Check>,
}

#[derive(Default)]
struct Grids {
    weight_bits: BTreeSet<u8>,
    activation_bits: BTreeSet<u8>,
    granularities: BTreeSet<&'static str>,
    are_trained: bool,
    /// Absent where no sample set a range.
    method: Option<Method>,
    repairs: Vec<Repair>,
}

/// How many layers took each form.
#[derive(Clone, Debug, Default)]
pub(crate) struct LayerCounts {
    with_ranges: usize,
    dynamic: usize,
    smoothed: usize,
    weight_only: usize,
    fp16: usize,
}

impl Provenance {
    pub fn of(job: &Job<'_>, graph: &Graph) -> Self {
        let mut samples = Vec::new();
        if let Some(calibration) = job.calibration.as_ref().filter(|_| job.plan.uses_samples()) {
            samples.extend(calibration.every_hash());
        }
        if let Some(profile) = &job.options.profile {
            samples.extend(&profile.samples);
        }
        let is_static = job.plan.mode == Mode::Static;
        let is_lowered = job.goal != Goal::Simulation && job.options.stop_after.is_none();
        let is_notable =
            |remark: &&Remark| remark.kind == RemarkKind::Warning || remark.fact == Some(Fact::GridsConflict);
        Self {
            mode: job.plan.mode,
            target: target::name(job.options),
            grids: job.plan.has_ranges.then(|| Grids::of(job, graph, !samples.is_empty())),
            layers: (!is_static).then(|| LayerCounts::of(graph, &job.remarks)),
            has_full_range_weights: job.options.full_range_weights,
            recipe: job.config.recipe.clone(),
            remarks: job.remarks.iter().filter(is_notable).cloned().collect(),
            float_reasons: if is_static && is_lowered { float_reasons(graph, &job.remarks) } else { Vec::new() },
            samples,
            check: job.check.clone(),
        }
    }

    pub fn write_to(&self, graph: &mut Graph) {
        // These tell of a model's history, so an earlier quantization's stay where this one has nothing to say.
        let mut history = vec![
            ("qcc_version", env!("CARGO_PKG_VERSION").to_owned()),
            ("mode", self.mode.name().to_owned()),
            ("target", self.target.clone()),
        ];
        history.extend(self.grids.iter().flat_map(Grids::entries));
        if self.has_full_range_weights {
            history.push((qcc_formats::FULL_RANGE_KEY, true.to_string()));
        }
        if !self.recipe.entries().is_empty() {
            history.push(("recipe", recipe::to_toml(&self.recipe)));
        }
        history.push((REMARKS_KEY, lines(&self.remarks)));
        for (key, value) in history.into_iter().filter(|(_, value)| !value.is_empty()) {
            graph.metadata_mut().insert(key.into(), value);
        }
        if !self.samples.is_empty() {
            record_calibration_set(graph, &self.samples);
        }

        // These describe the graph as it now is.
        let present = [
            ("layers", joined(&self.layers)),
            ("float_reasons", lines(&self.float_reasons)),
            ("closeness", lines(self.check.iter().flat_map(Check::figures))),
            ("raised", lines(self.check.iter().flat_map(|check| &check.raised))),
            ("quality", joined(self.check.as_ref().and_then(|check| check.quality.as_ref()))),
        ];
        for (key, value) in present {
            graph.metadata_mut().shift_remove(key);
            if !value.is_empty() {
                graph.metadata_mut().insert(key.into(), value);
            }
        }
    }
}

impl Grids {
    fn of(job: &Job<'_>, graph: &Graph, is_calibrated: bool) -> Self {
        let mut grids = Self { are_trained: job.has_trained_grids, ..Self::default() };
        if is_calibrated {
            grids.method = Some(job.config.defaults.method.unwrap_or_default());
            grids.repairs = job.repairs.clone();
        }
        for id in graph.live_order() {
            for (slot, operand) in graph[id].operands().iter().enumerate() {
                let Some(operand) = *operand else { continue };
                let ty = graph.ty(operand);
                let Some(grid) = ty.elem.grid() else { continue };
                if graph.constant(operand).is_none() {
                    grids.activation_bits.insert(grid.storage().bits());
                } else if matches!(graph[id].op().operand_role(slot, ty), OperandRole::Weight { .. }) {
                    grids.weight_bits.insert(grid.storage().bits());
                    grids.granularities.insert(if grid.is_per_tensor() { "per tensor" } else { "per channel" });
                }
            }
        }
        grids
    }

    fn entries(&self) -> [(&'static str, String); 5] {
        let sources = [self.are_trained.then_some("the model's own grids"), self.method.map(Method::name)];
        [
            ("weight_bits", joined(&self.weight_bits)),
            ("activation_bits", joined(&self.activation_bits)),
            ("granularity", joined(&self.granularities)),
            ("method", joined(sources.into_iter().flatten())),
            ("repairs", joined(self.repairs.iter().map(|repair| repair.name()))),
        ]
    }
}

impl LayerCounts {
    pub(super) fn of(graph: &Graph, remarks: &[Remark]) -> Self {
        let is_static = |&id: &_| is_convolution(graph, id) && graph[id].ty().elem.is_quantized();
        let mut counts =
            Self { with_ranges: graph.live_order().into_iter().filter(is_static).count(), ..Self::default() };
        for remark in remarks {
            let Some(Fact::Compressed(form)) = remark.fact else { continue };
            match form {
                LayerForm::Dynamic => counts.dynamic += 1,
                LayerForm::SmoothedDynamic => {
                    counts.dynamic += 1;
                    counts.smoothed += 1;
                }
                LayerForm::Fp16 => counts.fp16 += 1,
                _ => counts.weight_only += 1,
            }
        }
        counts
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.with_ranges + self.dynamic + self.weight_only + self.fp16 == 0
    }
}

/// Such as `34 dynamic (30 smoothed), 6 weight-only`.
impl fmt::Display for LayerCounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let smoothed = if self.smoothed > 0 { format!(" ({} smoothed)", self.smoothed) } else { String::new() };
        let forms = [
            (self.with_ranges, "static".to_owned()),
            (self.dynamic, format!("dynamic{smoothed}")),
            (self.weight_only, "weight-only".to_owned()),
            (self.fp16, "fp16".to_owned()),
        ];
        let taken = forms.into_iter().filter(|(count, _)| *count > 0);
        f.write_str(&joined(taken.map(|(count, form)| format!("{count} {form}"))))
    }
}

/// For each node that computes in float, a line with its name and the reason.
pub(super) fn float_reasons(graph: &Graph, remarks: &[Remark]) -> Vec<String> {
    let mut told = HashMap::new();
    for remark in remarks {
        if let Some(Fact::StaysInFloat(reason)) = &remark.fact {
            // The first pass to say so knows the cause. Later ones only obey it.
            told.entry(remark.node.as_str()).or_insert(reason.as_str());
        }
    }
    let line = |id| {
        let node: &qcc_ir::Node = &graph[id];
        let reason = match (told.get(node.name()), node.op().role()) {
            (Some(reason), _) => reason,
            (_, Role::Plain) => "it has no integer form",
            (_, Role::Converts) => "it converts values for a float node",
            (_, Role::MovesValues | Role::JoinsValues) => "it moves values for a float node",
            _ => "its operands are not on grids",
        };
        format!("{} ({}): {reason}", quoted(node.name()), node.op().name())
    };
    // Conversions and moves only follow from the others, so they come last.
    let mut floats = float_nodes(graph);
    floats.sort_by_key(|&id| matches!(graph[id].op().role(), Role::Converts | Role::MovesValues | Role::JoinsValues));
    floats.into_iter().map(line).collect()
}

fn lines(items: impl IntoIterator<Item = impl ToString>) -> String {
    let mut items = items.into_iter();
    let mut lines: Vec<_> = items.by_ref().take(MAX_LINES).map(|item| item.to_string()).collect();
    if let more @ 1.. = items.count() {
        lines.push(format!("and {more} more"));
    }
    lines.join("\n")
}

fn joined(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
