//! Sparing the values that no grid can hold. These passes mark a few nodes to stay in float, before grids are placed.

mod edges;
mod fillers;
mod inner_steps;
mod small_values;

use std::collections::HashMap;

pub use edges::StandardizeEdges;
pub use fillers::{FILLER_GAP, IsolateFillers, is_filler};
pub use inner_steps::KeepInnerSteps;
use qcc_ir::settings::Settings;
use qcc_ir::{Graph, NodeId, Tensor, Value};
pub use small_values::KeepSmallValues;

use super::calibration::{Sampler, watch};
use super::{Config, flow};
use crate::{Context, PassError};

/// Only orders of magnitude are asked for, which this many samples show.
const SAMPLES: usize = 32;

/// What is kept of one value over the samples.
trait Summary: Send + Sized + 'static {
    fn of(tensor: &Tensor) -> Self;
    fn merge(&mut self, other: Self);
}

/// Runs as much of the graph as `values` need on a few samples.
fn probe<T: Summary>(
    config: &Config,
    sampler: &dyn Sampler,
    graph: &Graph,
    values: &[Value],
) -> Result<HashMap<Value, T>, PassError> {
    let mut totals = HashMap::new();
    if values.is_empty() {
        return Ok(totals);
    }
    let mut needed = graph.clone();
    // A body is only known as one while its end is needed.
    if config.states.is_empty() && !graph.is_flat() {
        needed.take_outputs();
    }
    let digest = |_, tensors: &[Tensor]| tensors.iter().map(T::of).collect::<Vec<_>>();
    watch(sampler, "probing", needed, values, SAMPLES.min(sampler.count()), digest, |summaries| {
        for (value, summary) in values.iter().zip(summaries) {
            match totals.get_mut(value) {
                Some(total) => T::merge(total, summary),
                None => drop(totals.insert(*value, summary)),
            }
        }
    })?;
    Ok(totals)
}

/// Marks the node to stay in float, unless it would anyway or the user has decided.
fn keep_in_float(graph: &mut Graph, config: &Config, id: NodeId, reason: &str, context: &mut Context) {
    if flow::computes(graph, id) && config.settings(graph, id).float.is_none() {
        graph.annotate(id.value(), Settings::default().float(true));
        context.stays_in_float(graph[id].name(), reason);
    }
}

/// The node's data operands that are not constants.
fn variable_operands(graph: &Graph, id: NodeId) -> Vec<Value> {
    let operands = flow::gridded_operands(graph, id).map(|(_, operand)| operand);
    operands.filter(|&operand| graph.constant(operand).is_none() && graph.ty(operand).elem.is_float()).collect()
}
