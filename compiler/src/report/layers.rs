//! Each layer's error against the float model, and the spread of its values.

use std::collections::HashMap;

use qcc_ir::ops::FakeQuant;
use qcc_ir::{Graph, Grid, NodeId, Role, Tensor, Value};

use super::channels::{Channels, Comparison};
use crate::parallel::in_order;
use crate::{Compiler, Dataset, Model, Runner, Samples, Session, SessionOptions};
use qcc_ir::diagnostic::Result;

/// Every tensor of both models is looked at, so this is done on only a few samples.
const SAMPLES: usize = 32;
pub(super) const BINS: usize = 64;

/// What was seen of one node's result.
pub(super) struct Layer {
    /// Absent where the float model has nothing to compare it with.
    pub sqnr_db: Option<f64>,
    pub is_scaled: bool,
    /// The two ends of the histogram.
    pub span: (f32, f32),
    pub counts: [u64; BINS],
    /// How many values lie outside the grid.
    pub clipped: u64,
}

/// Which model holds the values that a node's should be, and where.
#[derive(Clone, Copy)]
enum Exact {
    Float(Value),
    Own(Value),
}

/// The grid that a node's result lies on.
pub(super) fn grid_of(graph: &Graph, id: NodeId) -> Option<&Grid> {
    graph[id].ty().elem.grid().or_else(|| graph[id].op_as::<FakeQuant>()?.grid.as_ref())
}

/// A session that gives chosen values, with its samples.
struct Probe {
    session: Session,
    samples: Samples,
    places: HashMap<Value, usize>,
}

impl Probe {
    fn new(
        compiler: &Compiler,
        model: &Model,
        values: Vec<Value>,
        data: &Dataset,
        options: &SessionOptions,
    ) -> Result<Self> {
        let (mut graph, mut places) = (model.graph().clone(), HashMap::new());
        for value in values {
            places.entry(value).or_insert_with(|| {
                let place = graph.outputs().len();
                graph.add_output(&format!("probe {place}"), value);
                place
            });
        }
        let count = data.samples(&model.inputs())?.len().min(SAMPLES);
        let samples = data.clone().limit(count).samples(&model.inputs())?;
        Ok(Self { session: compiler.session(&model.with_graph(graph), options)?, samples, places })
    }
}

/// Measures those of `nodes` that give real values, and says on how many samples. Both models are cleaned up.
pub(super) fn measure(
    compiler: &Compiler,
    [model, float]: [&Model; 2],
    nodes: &[NodeId],
    data: &Dataset,
    options: &SessionOptions,
) -> Result<(HashMap<NodeId, Layer>, usize)> {
    let graph = model.graph();
    let is_real = |id: &NodeId| graph[*id].ty().elem.is_float() || graph[*id].ty().elem.is_quantized();
    let names = Names::of(float.graph());
    let watched: Vec<_> = nodes.iter().copied().filter(is_real).map(|id| (id, names.exact_for(graph, id))).collect();
    let (mut own_values, mut float_values) = (Vec::new(), Vec::new());
    for &(id, exact) in &watched {
        own_values.push(id.value());
        match exact {
            Some(Exact::Float(value)) => float_values.push(value),
            Some(Exact::Own(value)) => own_values.push(value),
            None => {}
        }
    }
    let own = Probe::new(compiler, model, own_values, data, options)?;
    let survey = Survey { compiler, float: Probe::new(compiler, float, float_values, data, options)?, own, watched };

    let mut sums: Vec<Channels> = survey.watched.iter().map(|_| Channels::default()).collect();
    survey.run(
        "comparing layers",
        // Where a size depends on values, the two models may disagree on it.
        |_, values, exact| (values.len() == exact.len()).then(|| Channels::of(values, exact)),
        |layer, part| part.into_iter().for_each(|part| sums[layer].add(part)),
    )?;
    let compare = |(sums, (id, _)): (&Channels, &(NodeId, _))| sums.compare(!graph.is_output(id.value()));
    let comparisons: Vec<_> = sums.iter().zip(&survey.watched).map(compare).collect();
    let grids: Vec<_> =
        survey.watched.iter().map(|&(id, _)| grid_of(graph, id).filter(|grid| grid.is_per_tensor())).collect();
    let is_compared = |layer: usize| survey.watched[layer].1.is_some() && !sums[layer].is_empty();
    let empty = |layer: usize| Layer::empty(&comparisons[layer], grids[layer], is_compared(layer));
    let mut layers: Vec<_> = (0..comparisons.len()).map(empty).collect();
    let count = |layer: usize, _: &Tensor, exact: &Tensor| {
        empty(layer).counting(exact, &comparisons[layer].gains, grids[layer])
    };
    survey.run("drawing histograms", count, |layer, part| layers[layer].add(&part))?;
    Ok((survey.watched.iter().map(|&(id, _)| id).zip(layers).collect(), survey.own.samples.len()))
}

struct Survey<'a> {
    compiler: &'a Compiler,
    own: Probe,
    float: Probe,
    watched: Vec<(NodeId, Option<Exact>)>,
}

impl Survey<'_> {
    /// Calls `digest(layer, values, exact values)` for each layer of each sample, and gives the results to `gather`.
    fn run<T>(
        &self,
        task: &str,
        digest: impl Fn(usize, &Tensor, &Tensor) -> T + Sync,
        mut gather: impl FnMut(usize, T) + Send,
    ) -> Result<()> {
        let count = self.own.samples.len();
        let task = self.compiler.progress().task(task, count);
        let runners = self.own.session.runners_for(&self.own.samples).into_iter();
        let mut workers: Vec<_> = runners.map(|own| (own, self.float.session.sample_runner())).collect();
        let work = |(own, float): &mut (Runner, Runner), index| {
            let own = own.run_sample(&self.own.samples, index, &self.own.samples.get(index)?)?;
            let float = float.run_sample(&self.float.samples, index, &self.float.samples.get(index)?)?;
            let digest = |(layer, &(id, exact)): (usize, &(NodeId, Option<Exact>))| {
                let exact = match exact.unwrap_or(Exact::Own(id.value())) {
                    Exact::Float(value) => &float[self.float.places[&value]],
                    Exact::Own(value) => &own[self.own.places[&value]],
                };
                digest(layer, &own[self.own.places[&id.value()]], exact)
            };
            Ok(self.watched.iter().enumerate().map(digest).collect::<Vec<_>>())
        };
        in_order(&mut workers, count, work, |_, parts| {
            parts.into_iter().enumerate().for_each(|(layer, part)| gather(layer, part));
            task.advance()
        })
    }
}

/// The float model's values, by what a quantized model keeps of their names.
struct Names<'a> {
    graph: &'a Graph,
    /// A name that two nodes share finds neither.
    by_node: HashMap<(&'a str, &'a str), Option<Value>>,
    by_value: HashMap<(&'a str, &'a str), Option<Value>>,
}

impl<'a> Names<'a> {
    fn of(graph: &'a Graph) -> Self {
        let (mut by_node, mut by_value) = (HashMap::new(), HashMap::new());
        for id in graph.live_order() {
            for (names, name) in [(&mut by_node, graph[id].name()), (&mut by_value, graph.value_name(id.value()))] {
                names
                    .entry((name, graph[id].op().name()))
                    .and_modify(|value| *value = None)
                    .or_insert(Some(id.value()));
            }
        }
        Self { graph, by_node, by_value }
    }

    fn counterpart(&self, own: &Graph, value: Value) -> Option<Value> {
        let (node, float) = (&own[value.node()], self.graph);
        let as_output = || {
            let name = &own.outputs().iter().find(|output| output.value == value)?.name;
            float.outputs().iter().find(|output| output.name == *name).map(|output| output.value)
        };
        let op = node.op().name();
        let found = [self.by_node.get(&(node.name(), op)), self.by_value.get(&(own.value_name(value), op))];
        let mut found =
            found.into_iter().flatten().flatten().copied().filter(|_| value.index() == 0).chain(as_output());
        found.find(|&other| own.ty(value).with_elem(float.ty(other).elem.clone()).is_compatible(float.ty(other)))
    }

    fn exact_for(&self, own: &Graph, id: NodeId) -> Option<Exact> {
        let converted = own[id]
            .operand(0)
            .filter(|&x| own[id].op().role() == Role::Converts && own.ty(x).shape == own[id].ty().shape);
        let float = self.counterpart(own, id.value()).or_else(|| self.counterpart(own, converted?));
        float.map(Exact::Float).or(converted.filter(|&x| own.ty(x).elem.is_float()).map(Exact::Own))
    }
}

impl Layer {
    fn empty(comparison: &Comparison, grid: Option<&Grid>, is_compared: bool) -> Self {
        let ((min, max), (low, high)) = (comparison.extremes, grid.map_or((0.0, 0.0), Grid::range));
        let (sqnr_db, is_scaled) = (is_compared.then_some(comparison.sqnr_db), !comparison.gains.is_empty());
        Self { sqnr_db, is_scaled, span: (min.min(low), max.max(high)), counts: [0; BINS], clipped: 0 }
    }

    fn counting(mut self, exact: &Tensor, gains: &[f32], grid: Option<&Grid>) -> Self {
        let bins_per_unit = BINS as f32 / (self.span.1 - self.span.0);
        let bounds = |grid: &Grid| (grid.range().0 - grid.scale() / 2.0, grid.range().1 + grid.scale() / 2.0);
        let (low, high) = grid.map_or((f32::NEG_INFINITY, f32::INFINITY), bounds);
        let gains = if gains.is_empty() { &[1.0] } else { gains };
        for (value, gain) in exact.to_f32().iter().zip(gains.iter().cycle()) {
            let value = value * gain;
            self.counts[(((value - self.span.0) * bins_per_unit) as usize).min(BINS - 1)] += 1;
            self.clipped += u64::from(value < low || value > high);
        }
        self
    }

    fn add(&mut self, other: &Self) {
        self.counts.iter_mut().zip(other.counts).for_each(|(count, more)| *count += more);
        self.clipped += other.clipped;
    }
}
