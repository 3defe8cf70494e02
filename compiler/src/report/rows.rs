//! A row of the page for each node.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;

use qcc_ir::{Graph, Grid, NodeId, OperandRole, Role};
use serde::Serialize;

use super::lanes::{self, Lanes};
use super::layers::{BINS, Layer, grid_of};
use crate::Step;
use crate::eval::decibels;
use crate::model::{float_nodes, weight_kind};
use crate::text::significant;

/// The top of the chart. A layer that is closer to float than this has no error to speak of.
pub(super) const TOP_DB: f64 = 60.0;
const HISTOGRAM_HEIGHT: f64 = 30.0;

#[derive(Serialize)]
pub(super) struct Row {
    number: usize,
    name: String,
    op: &'static str,
    /// `integer`, `float`, or `edge` for what only converts or moves the model's inputs and outputs.
    kind: &'static str,
    shape: String,
    grid: String,
    weights: Option<String>,
    lanes: Lanes,
    error: Option<LayerError>,
    histogram: Option<Histogram>,
    time: Option<Time>,
}

#[derive(Serialize)]
struct LayerError {
    /// Within the chart's range.
    db: f64,
    text: String,
    /// How far below its noisiest operand it is.
    fall: f64,
    is_scaled: bool,
}

#[derive(Serialize)]
struct Histogram {
    /// An SVG path, one unit to a bin.
    bars: String,
    /// Where the grid's range starts and how wide it is, in bins.
    range: Option<[String; 2]>,
    ends: [String; 2],
    clipped: Option<String>,
}

#[derive(Serialize)]
struct Time {
    ms: f64,
    text: String,
    /// Of the slowest node's time.
    percent: f64,
    kernel: String,
}

/// The rows of `nodes`, and the width of their lanes.
pub(super) fn rows(
    graph: &Graph,
    nodes: &[NodeId],
    layers: &HashMap<NodeId, Layer>,
    steps: &[Step],
) -> (Vec<Row>, usize) {
    let in_float: HashSet<_> = float_nodes(graph).into_iter().collect();
    let mut times = times(steps);
    let charted = |id: NodeId| layers.get(&id)?.sqnr_db.map(|db| if db.is_nan() { 0.0 } else { db.clamp(0.0, TOP_DB) });
    let (lanes, width) = lanes::draw(graph, nodes);
    let row = |(number, (&id, lanes)): (usize, (&NodeId, Lanes))| {
        let (node, layer, grid) = (&graph[id], layers.get(&id), grid_of(graph, id));
        let is_edge = node.operands().is_empty() || node.ty().elem.is_float() || node.op().role() == Role::Converts;
        let before = node.present_operands().filter_map(|operand| charted(operand.node())).reduce(f64::min);
        let error = layer.and_then(|layer| {
            let (db, text) = (charted(id)?, decibels(layer.sqnr_db?));
            let fall = before.filter(|&before| before < TOP_DB).map_or(0.0, |before| before - db);
            Some(LayerError { db: db.round(), text, fall: (10.0 * fall).round() / 10.0, is_scaled: layer.is_scaled })
        });
        Row {
            number,
            name: node.name().into(),
            op: node.op().name(),
            kind: if in_float.contains(&id) {
                "float"
            } else if is_edge {
                "edge"
            } else {
                "integer"
            },
            shape: node.ty().shape_text(),
            grid: grid.map_or_else(|| node.ty().elem.summary(), grid_text),
            weights: weights_text(graph, id),
            lanes,
            error,
            histogram: layer.and_then(|layer| histogram(layer, grid)),
            time: times.remove(&(node.name(), node.op().name())),
        }
    };
    (nodes.iter().zip(lanes).enumerate().map(row).collect(), width)
}

fn times(steps: &[Step]) -> HashMap<(&str, &str), Time> {
    let mut sums: HashMap<_, (f64, &str)> = HashMap::new();
    steps.iter().for_each(|step| sums.entry((&*step.node, &*step.op)).or_insert((0.0, &step.kernel)).0 += step.ms);
    let slowest = sums.values().fold(f64::MIN_POSITIVE, |slowest, (ms, _)| slowest.max(*ms));
    let time = |(ms, kernel): (f64, &str)| Time {
        ms,
        text: significant(ms),
        percent: (100.0 * ms / slowest).round(),
        kernel: kernel.into(),
    };
    sums.into_iter().map(|(node, sum)| (node, time(sum))).collect()
}

fn grid_text(grid: &Grid) -> String {
    if !grid.is_per_tensor() {
        return format!("{}, {} scales", grid.storage(), grid.scales().len());
    }
    format!("{}, scale {}, zero {}", grid.storage(), significant(grid.scale().into()), grid.zero_point())
}

fn weights_text(graph: &Graph, id: NodeId) -> Option<String> {
    let mut operands = graph[id].operands().iter().enumerate().filter_map(|(slot, operand)| Some((slot, (*operand)?)));
    let is_weight = |&(slot, value): &(usize, _)| {
        matches!(graph[id].op().operand_role(slot, graph.ty(value)), OperandRole::Weight { .. })
    };
    graph.constant(operands.find(is_weight)?.1).map(|weights| weight_kind(weights.elem()))
}

fn histogram(layer: &Layer, grid: Option<&Grid>) -> Option<Histogram> {
    let (min, max) = layer.span;
    let (total, tallest) = (layer.counts.iter().sum::<u64>(), *layer.counts.iter().max()?);
    if total == 0 || min >= max {
        return None;
    }
    // The tails are what matters to a range, so heights are logarithmic.
    let height = |count: u64| (HISTOGRAM_HEIGHT * (count as f64).ln_1p() / (tallest as f64).ln_1p()).ceil();
    let mut bars = format!("M0 {HISTOGRAM_HEIGHT}");
    for &count in &layer.counts {
        let _ = write!(bars, "V{}h1", HISTOGRAM_HEIGHT - height(count));
    }
    let _ = write!(bars, "V{HISTOGRAM_HEIGHT}z");
    let in_bins = |length: f32| format!("{:.1}", BINS as f32 * length / (max - min));
    let range = grid.filter(|grid| grid.is_per_tensor()).map(Grid::range);
    Some(Histogram {
        bars,
        range: range.map(|(low, high)| [in_bins(low - min), in_bins(high - low)]),
        ends: [min, max].map(|end| significant(end.into())),
        clipped: (layer.clipped > 0)
            .then(|| 100.0 * layer.clipped as f64 / total as f64)
            .filter(|&share| share >= 0.01)
            .map(|share| format!("{share:.2}%")),
    })
}
