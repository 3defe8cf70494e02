//! What can be done about each source of noise, and what it costs.

use std::collections::HashSet;

use qcc_ir::ops::{FakeQuant, Input};
use qcc_ir::settings::{LayerMode, Settings};
use qcc_ir::{Graph, NodeId, Role, Use};
use qcc_passes::LayerForm;
use qcc_passes::quantize::{Config, Io, can_be_dynamic, computes};

use super::cost::{self, Arithmetic, Costs, is_weight};
use super::sources::Source;
use crate::quantize::job::Job;

/// The share of an 8-bit grid's noise that is left with 16 bits over twice the range.
const LEFT_BY_16_BITS: f64 = 1e-4;
/// The share that is taken to be left when each row gets a range of its own, and again when the rows stay in float.
const LEFT_BY_A_BETTER_MODE: f64 = 0.25;
/// A layer that computes in float keeps float weights if it has at most this many, since they add little to the file.
const FEW_WEIGHTS: usize = 4096;

/// How far a node is from the plain integer form.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Form {
    #[default]
    Integer,
    Dynamic,
    WeightOnly,
    Float,
}

/// What is changed at one node.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Raise {
    pub form: Form,
    pub has_wide_result: bool,
    has_8_bit_weights: bool,
}

impl Raise {
    fn to(form: Form) -> Self {
        Self { form, ..Self::default() }
    }

    pub fn include(&mut self, other: Self) {
        self.form = self.form.max(other.form);
        self.has_wide_result |= other.has_wide_result;
        self.has_8_bit_weights |= other.has_8_bit_weights;
    }

    pub fn settings(self) -> Settings {
        let mut settings = Settings::default();
        settings.activation_bits = self.has_wide_result.then_some(16);
        settings.weight_bits = (self.has_8_bit_weights && self.form != Form::Float).then_some(8);
        match self.form {
            Form::Integer => settings,
            Form::Dynamic => settings.mode(LayerMode::Dynamic),
            Form::WeightOnly => settings.mode(LayerMode::WeightOnly),
            Form::Float => settings.float(true),
        }
    }

    pub fn describe(self) -> String {
        let settings = self.settings();
        let changes = [
            settings.float.map(|_| "float"),
            settings.mode.map(LayerMode::name),
            settings.weight_bits.map(|_| "8-bit weights"),
            settings.activation_bits.map(|_| "16-bit result"),
        ];
        changes.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }
}

/// One thing that can be done about a source of noise.
pub(super) struct Choice {
    pub raises: Vec<(NodeId, Raise)>,
    pub time: f64,
    /// The share of the source's remaining noise that it leaves.
    pub share_left: f64,
}

pub(super) struct Chooser<'a> {
    graph: &'a Graph,
    costs: Costs<'a>,
    config: &'a Config,
    /// Whether the user asked for a quality, which then counts for more than the widths that they gave.
    may_override: bool,
    pub whole_time: f64,
}

impl<'a> Chooser<'a> {
    pub fn new(job: &'a Job<'_>, costs: Costs<'a>) -> Self {
        Self {
            graph: costs.graph,
            costs,
            config: &job.config,
            may_override: job.options.has_quality_target(),
            whole_time: costs.whole(Arithmetic::Bytes),
        }
    }

    /// What makes the node compute in float, if it may.
    pub fn in_float(&self, id: NodeId) -> Option<Raise> {
        let form = if self.costs.weight_count(id) > FEW_WEIGHTS { Form::WeightOnly } else { Form::Float };
        self.may_leave_integers(id).then_some(Raise::to(form))
    }

    /// The steps for one source, each of which goes further than the one before.
    pub fn choices(&self, source: Source) -> Vec<Choice> {
        match source {
            Source::Activation(site) => self.for_activation(site),
            Source::Weights(site) => {
                self.for_weights(&multiplying_readers(self.graph, site), self.bits(site), Arithmetic::Bytes)
            }
            Source::Layer(layer, form) => self.for_layer(layer, form),
        }
    }

    fn for_activation(&self, site: NodeId) -> Vec<Choice> {
        let Some(value) = self.graph[site].operand(0) else { return Vec::new() };
        let readers = computing_readers(self.graph, site);
        let writer = value.node();
        let is_constant = self.graph.constant(value).is_some();
        // A constant takes the width of its reader's result. A requantization for a join has no setting of its own.
        let owners = if is_constant { readers.clone() } else { vec![writer] };
        let is_open = |&id: &NodeId| {
            let settings = self.own_settings(id);
            settings.range.is_none() && (self.may_override || settings.activation_bits.is_none())
        };
        if !owners.iter().all(is_open) {
            return Vec::new();
        }
        let rules = &self.config.rules;
        let is_narrow = self.bits(site) < 16;
        let is_an_edge = self.config.io != Io::Float && self.graph[writer].is::<Input>();
        let can_widen = is_narrow && rules.mixed_widths && rules.activation_bits.contains(&16) && !is_an_edge;

        let mut choices = Vec::new();
        let mut touching = readers.clone();
        if computes(self.graph, writer) {
            touching.push(writer);
        }
        if can_widen && !self.graph[writer].is::<FakeQuant>() {
            let raise = Raise { has_wide_result: true, ..Raise::default() };
            let time = self.added_time(&readers, Arithmetic::Bytes, Arithmetic::Words);
            let raises = owners.iter().map(|&owner| (owner, raise)).collect();
            choices.push(Choice { raises, time, share_left: LEFT_BY_16_BITS });
        } else if is_narrow && touching.iter().any(|&id| can_be_dynamic(self.graph, id)) {
            choices.extend(self.without_ranges(&touching, Form::Dynamic, LEFT_BY_A_BETTER_MODE));
        }
        choices.extend(self.without_ranges(&touching, Form::WeightOnly, 0.0));
        choices
    }

    /// Takes the calibrated ranges off `nodes`: layers get `form` or the next that they can, and the rest float.
    fn without_ranges(&self, nodes: &[NodeId], form: Form, share_left: f64) -> Option<Choice> {
        if nodes.is_empty() || !nodes.iter().all(|&id| self.may_leave_integers(id)) {
            return None;
        }
        let mut choice = Choice { raises: Vec::new(), time: 0.0, share_left };
        for &id in nodes {
            let form = match form {
                Form::Dynamic if can_be_dynamic(self.graph, id) => Form::Dynamic,
                _ => self.in_float(id)?.form,
            };
            let arithmetic = if form == Form::Dynamic { Arithmetic::Dynamic } else { Arithmetic::Float };
            choice.time += self.added_time(&[id], Arithmetic::Bytes, arithmetic) + self.costs.conversion(id.value());
            choice.raises.push((id, Raise::to(form)));
        }
        Some(choice)
    }

    fn for_weights(&self, layers: &[NodeId], bits: u8, arithmetic: Arithmetic) -> Vec<Choice> {
        if !self.may_override && layers.iter().any(|&id| self.own_settings(id).weight_bits.is_some()) {
            return Vec::new();
        }
        let weights = layers.iter().map(|&id| self.costs.weight_count(id)).sum::<usize>() as f64;
        let for_each = |raise: Raise| layers.iter().map(|&id| (id, raise)).collect();
        let mut choices = Vec::new();
        if bits < 8 && self.config.rules.weight_bits.contains(&8) {
            choices.push(Choice {
                raises: for_each(Raise { has_8_bit_weights: true, ..Raise::default() }),
                time: cost::BYTE * weights * f64::from(8 - bits) / 8.0,
                // Each bit more leaves a quarter of the noise.
                share_left: 0.25f64.powi((8 - bits).into()),
            });
        }
        if layers.iter().all(|&id| self.may_leave_integers(id)) {
            let conversions: f64 = layers.iter().map(|&id| self.costs.conversion(id.value())).sum();
            let time =
                self.added_time(layers, arithmetic, Arithmetic::Float) + conversions + 3.0 * cost::BYTE * weights;
            choices.push(Choice { raises: for_each(Raise::to(Form::Float)), time, share_left: 0.0 });
        }
        choices
    }

    fn for_layer(&self, layer: NodeId, form: LayerForm) -> Vec<Choice> {
        let mut choices = Vec::new();
        let is_dynamic = matches!(form, LayerForm::Dynamic | LayerForm::SmoothedDynamic);
        if is_dynamic && self.may_leave_integers(layer) {
            choices.push(Choice {
                raises: vec![(layer, Raise::to(Form::WeightOnly))],
                time: self.added_time(&[layer], Arithmetic::Dynamic, Arithmetic::Float),
                share_left: LEFT_BY_A_BETTER_MODE,
            });
        }
        let bits = self.config.settings(self.graph, layer).weight_bits.unwrap_or(8);
        choices.extend(self.for_weights(&[layer], bits, Arithmetic::Float));
        choices
    }

    /// The width of a fake-quant's grid.
    fn bits(&self, site: NodeId) -> u8 {
        let grid = self.graph[site].op_as::<FakeQuant>().and_then(|op| op.grid.as_ref());
        grid.map_or(8, |grid| grid.storage().bits())
    }

    /// What the user's recipe says of the node.
    fn own_settings(&self, id: NodeId) -> Settings {
        self.config.recipe.settings(self.graph, id)
    }

    fn may_leave_integers(&self, id: NodeId) -> bool {
        let settings = self.own_settings(id);
        // Another form would drop what the recipe says of its weights or its range.
        let is_pinned = settings != Settings::default();
        !self.config.wants_all_integer() && (self.may_override || !is_pinned)
    }

    fn added_time(&self, nodes: &[NodeId], from: Arithmetic, to: Arithmetic) -> f64 {
        nodes.iter().map(|&id| self.costs.of(id, to) - self.costs.of(id, from)).sum()
    }
}

/// The layers whose constant weights the fake-quant rounds.
pub(super) fn multiplying_readers(graph: &Graph, site: NodeId) -> Vec<NodeId> {
    if graph[site].operand(0).is_none_or(|source| graph.constant(source).is_none()) {
        return Vec::new();
    }
    let layer = |place| match place {
        Use::Operand(reader, slot) if is_weight(graph, reader, slot, site.value()) => Some(reader),
        _ => None,
    };
    graph.uses(site.value()).into_iter().filter_map(layer).collect()
}

/// The nodes that compute on the fake-quant's values, perhaps after they are moved or joined.
fn computing_readers(graph: &Graph, site: NodeId) -> Vec<NodeId> {
    let mut readers = Vec::new();
    let mut seen = HashSet::new();
    let mut waiting = vec![site.value()];
    while let Some(value) = waiting.pop() {
        for place in graph.uses(value) {
            let Use::Operand(reader, _) = place else { continue };
            if !seen.insert(reader) {
                continue;
            }
            if computes(graph, reader) {
                readers.push(reader);
            } else if matches!(graph[reader].op().role(), Role::MovesValues | Role::JoinsValues | Role::Converts) {
                waiting.extend(graph.results(reader));
            }
        }
    }
    readers
}
