//! Inserting fake-quant by the three rules.

use indexmap::IndexMap;
use qcc_ir::ops::{Clip, Dequantize, FakeQuant};
use qcc_ir::{DType, ElemType, Error, Granularity, Graph, NodeId, OpError, OperandRole, TensorType, Use, Value};

use super::config::{Config, Io};
use super::flow::{self, fake_quant};
use super::placement::{Placement, is_rounding};
use super::weights::ranges_along;
use crate::{Context, Pass, PassError};

/// Inserts fake-quant on weights that feed arithmetic, on arithmetic results, and on inputs and constants.
///
/// A constant's grid is fixed, from its own values. Any other range is a pair of new graph inputs, `NAME.min` and
/// `NAME.max`, until [`FreezeRanges`](super::FreezeRanges) fixes it. A value that has a fake-quant is left alone.
#[derive(Clone, Debug, Default)]
pub struct InsertFakeQuant(Config);

impl InsertFakeQuant {
    /// The pass, for this configuration.
    pub fn new(config: &Config) -> Self {
        Self(config.clone())
    }
}

impl Pass for InsertFakeQuant {
    fn name(&self) -> &str {
        "insert-fake-quant"
    }

    fn summary(&self) -> &str {
        "Inserts fake-quant on weights, arithmetic results, and model inputs and constants"
    }

    fn run(&self, graph: &mut Graph, context: &mut Context) -> Result<(), PassError> {
        graph.remove_dead();
        let placement = Placement::of(graph, &self.0);
        for (&id, reason) in &placement.declined {
            context.stays_in_float(graph[id].name(), reason);
        }
        let (names, before) = (graph.unique_names(), graph.clone());
        let inserter = Inserter { config: &self.0, placement, before: &before };
        for (&value, name) in &names {
            let (id, is_float) = (value.node(), before.ty(value).elem == ElemType::F32);
            let has_grid = before[id].is::<FakeQuant>() || before[id].is::<Dequantize>() || flow::moves(&before, id);
            let needs_grid = inserter.placement.integer.contains(&id) || inserter.placement.wanted.contains(&value);
            if is_float && needs_grid && !has_grid {
                let insert =
                    if before.constant(value).is_some() { Inserter::on_constant } else { Inserter::on_activation };
                insert(&inserter, graph, value, name).map_err(PassError::failed)?;
            }
        }
        Ok(())
    }
}

struct Inserter<'a> {
    config: &'a Config,
    placement: Placement,
    /// The graph before any insertion. Its ids hold in the new one.
    before: &'a Graph,
}

impl Inserter<'_> {
    /// Whether this reader of a value needs it on a grid.
    fn needs_grid(&self, place: Use, value: Value) -> bool {
        let (graph, placement) = (self.before, &self.placement);
        let Use::Operand(reader, slot) = place else { return self.config.io != Io::Float };
        let role = graph[reader].op().operand_role(slot, graph.ty(value));
        let passes_on =
            flow::moves(graph, reader) && graph.results(reader).iter().any(|result| placement.wanted.contains(result));
        let is_integer = placement.integer.contains(&reader) || passes_on;
        match role {
            OperandRole::Data => is_integer,
            OperandRole::Weight { .. } => is_integer || self.config.rounds_only_weights(graph, reader),
            _ => false,
        }
    }

    /// Rules 1 and 3: each reader gets the grid that suits it, and readers that agree share one.
    fn on_constant(&self, graph: &mut Graph, value: Value, name: &str) -> Result<(), Error> {
        let mut made = IndexMap::new();
        for place in self.before.uses(value).into_iter().filter(|&place| self.needs_grid(place, value)) {
            let reader = if let Use::Operand(reader, _) = place { reader } else { value.node() };
            let blame = |cause: OpError| cause.at(self.before[reader].name());
            let form @ (storage, axis, symmetric) = self.constant_form(reader, place, value).map_err(blame)?;
            if !made.contains_key(&form) {
                let ranges = self.before.constant(value).map(|tensor| ranges_along(tensor, axis)).unwrap_or_default();
                let grid =
                    self.config.cover(storage, axis.map_or(Granularity::Tensor, Granularity::Axis), &ranges, symmetric);
                made.insert(form, graph.add(&format!("{name}.fq"), fake_quant(grid.map_err(blame)?, true), &[value])?);
            }
            graph.set_use(place, made[&form]);
        }
        Ok(())
    }

    /// The integers, the axis of scales, and the symmetry that `reader` wants of a constant.
    fn constant_form(
        &self,
        reader: NodeId,
        place: Use,
        value: Value,
    ) -> Result<(qcc_ir::Storage, Option<usize>, bool), OpError> {
        let (config, graph) = (self.config, self.before);
        let settings = config.settings(graph, reader);
        match flow::weight(graph, reader).filter(|weight| place == Use::Operand(reader, weight.0)) {
            Some((.., axis)) => {
                let (storage, symmetric) = config.weight_storage(&settings)?;
                let per_channel = settings.per_channel.unwrap_or(true) && config.rules.per_channel_weights;
                Ok((storage, axis.filter(|_| per_channel && graph.ty(value).element_count() != Some(0)), symmetric))
            }
            None => {
                let is_wide = self.placement.wide.contains(&reader) && flow::weight(graph, reader).is_none();
                Ok((config.activation_storage(&settings, is_wide)?, None, config.symmetric_activations(&settings)))
            }
        }
    }

    /// Rules 2 and 3.
    fn on_activation(&self, graph: &mut Graph, value: Value, name: &str) -> Result<(), Error> {
        let (before, id) = (self.before, value.node());
        // A float node beside an integer one keeps reading the exact value, where there is one.
        let is_integer = self.placement.integer.contains(&id);
        let mut places = before.uses(value);
        places.retain(|&place| !is_rounding(before, place) && (is_integer || self.needs_grid(place, value)));
        if places.is_empty() {
            return Ok(());
        }
        let op = self.activation_op(value).map_err(|cause| cause.at(before[id].name()))?;
        let mut operands = vec![value];
        for end in ["min", "max"].into_iter().filter(|_| op.grid.is_none()) {
            operands.push(graph.add_input(&format!("{name}.{end}"), TensorType::new(DType::F32, [0usize; 0]))?);
        }
        let rounded = graph.add(&format!("{name}.fq"), op, &operands)?;
        places.into_iter().for_each(|place| graph.set_use(place, rounded));
        Ok(())
    }

    fn activation_op(&self, value: Value) -> Result<FakeQuant, OpError> {
        let (config, graph, id) = (self.config, self.before, value.node());
        let settings = config.settings(graph, id);
        let storage = config.activation_storage(&settings, self.placement.wide.contains(&id))?;
        let symmetric = config.symmetric_activations(&settings);
        let fixed = config
            .rules
            .fixed_grids
            .iter()
            .find(|fixed| fixed.0 == graph[id].op().name() && self.placement.integer.contains(&id));
        // Rounding commutes with moving and clipping, so a trained grid after those serves here too.
        let trained =
            flow::downstream_grid(graph, value, |reader| flow::moves(graph, reader) || graph[reader].is::<Clip>());
        if let Some(grid) = fixed.map(|fixed| &fixed.1).or(trained) {
            return Ok(fake_quant(grid.clone(), false));
        }
        if let Some([min, max]) = settings.range {
            qcc_ir::ensure!(min < max, "its fixed range [{min}, {max}] is empty");
            return Ok(fake_quant(config.cover(storage, Granularity::Tensor, &[(min, max)], symmetric)?, false));
        }
        let mut op = FakeQuant::ranged(storage, None);
        (op.symmetric, op.movable) = (symmetric, true);
        Ok(op)
    }
}
