//! Which nodes should follow their raised neighbours into float.
//!
//! Each raise is chosen alone. Many of them leave islands of integers, whose conversions and 16-bit operands can cost
//! more than float would. The fastest way to divide the nodes between the two is a minimum cut. Float everywhere is one
//! such division, so by these estimates no repair is slower than the float model.

use std::collections::HashMap;

use indexmap::IndexMap;
use petgraph::Direction;
use petgraph::algo::ford_fulkerson;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::EdgeRef;
use qcc_ir::ops::{FakeQuant, ShapeOf};
use qcc_ir::{Graph, NodeId, Role, Use, Value};
use qcc_passes::quantize::computes;

use super::choices::{Chooser, Form, Raise};
use super::cost::{Arithmetic, Costs};

/// Integers give the same bits everywhere, so they are given up only to save this share of the time,
const WORTHWHILE_SHARE: f64 = 0.03;
/// and at least this much, which is about 20 microseconds.
const WORTHWHILE_TIME: f64 = 1e6;

pub(super) type Raises = IndexMap<NodeId, Raise>;

/// A node that computes, or that gives or takes floats.
struct Site {
    id: NodeId,
    is_integer: bool,
    /// What it becomes if it follows its neighbours, or nothing if it may not.
    in_float: Option<Raise>,
    has_wide_result: bool,
    times: Times,
    /// The sites whose results it reads.
    sources: Vec<usize>,
    readers: Vec<usize>,
    /// The time to convert its result.
    conversion: f64,
    is_output: bool,
}

struct Times {
    bytes: f64,
    words: f64,
    dynamic: f64,
    float: f64,
}

pub(super) struct Regions {
    sites: Vec<Site>,
}

impl Regions {
    pub fn new(costs: Costs<'_>, chooser: &Chooser<'_>) -> Self {
        let graph = costs.graph;
        let mut sites: Vec<Site> = Vec::new();
        // For each node, the sites whose values it gives.
        let mut origins = HashMap::<NodeId, Vec<usize>>::new();
        for id in graph.live_order().into_iter().filter(|&id| graph.constant(id.value()).is_none()) {
            let floats = graph[id].present_operands().filter(|&operand| graph.ty(operand).elem.is_float());
            let mut sources: Vec<_> = floats.filter_map(|x| origins.get(&x.node())).flatten().copied().collect();
            sources.sort_unstable();
            sources.dedup();
            if matches!(graph[id].op().role(), Role::MovesValues | Role::JoinsValues | Role::Converts) {
                origins.insert(id, sources);
            } else if !graph[id].is::<ShapeOf>() {
                let index = sites.len();
                sources.iter().for_each(|&source| sites[source].readers.push(index));
                origins.insert(id, vec![index]);
                sites.push(Site::new(costs, chooser, id, sources));
            }
        }
        for output in graph.outputs() {
            origins.get(&output.value.node()).into_iter().flatten().for_each(|&site| sites[site].is_output = true);
        }
        Self { sites }
    }

    /// `raises`, and float for the nodes that are then faster in it.
    pub fn completed(&self, mut raises: Raises) -> Raises {
        let as_raised = self.in_float(&raises);
        let fastest = self.fastest_division(&raises, &as_raised);
        let before = self.time_of(&raises, &as_raised);
        let saved = before - self.time_of(&raises, &fastest);
        let is_worthwhile = saved >= WORTHWHILE_TIME.max(WORTHWHILE_SHARE * before);
        let in_float = if is_worthwhile { &fastest } else { &as_raised };
        for (index, site) in self.sites.iter().enumerate().filter(|(index, _)| in_float[*index]) {
            if let Some(raise) = site.in_float.filter(|_| !as_raised[index]) {
                raises.entry(site.id).or_default().include(raise);
            }
            let has_integer_readers = site.readers.iter().any(|&reader| !in_float[reader]);
            if let Some(raise) = raises.get_mut(&site.id).filter(|raise| raise.form != Form::Integer) {
                raise.has_wide_result &= has_integer_readers;
            }
        }
        raises
    }

    /// How long the model takes with these raises.
    pub fn time(&self, raises: &Raises) -> f64 {
        self.time_of(raises, &self.in_float(raises))
    }

    /// Whether each site reads and writes floats.
    fn in_float(&self, raises: &Raises) -> Vec<bool> {
        let is_raised = |site: &Site| raises.get(&site.id).is_some_and(|raise| raise.form != Form::Integer);
        self.sites.iter().map(|site| !site.is_integer || is_raised(site)).collect()
    }

    fn time_of(&self, raises: &Raises, in_float: &[bool]) -> f64 {
        let mut time = 0.0;
        for (site, &is_float) in self.sites.iter().zip(in_float) {
            time += if is_float { site.time_in_float(raises) } else { self.time_in_integers(site, raises) };
            let crossings = site.readers.iter().filter(|&&reader| in_float[reader] != is_float).count();
            time += crossings as f64 * site.conversion_for_a_reader();
        }
        time
    }

    fn time_in_integers(&self, site: &Site, raises: &Raises) -> f64 {
        let is_widened = |&source: &usize| {
            let source = &self.sites[source];
            source.has_wide_result || raises.get(&source.id).is_some_and(|raise| raise.has_wide_result)
        };
        let time = if site.sources.iter().any(is_widened) { site.times.words } else { site.times.bytes };
        if site.is_output { time + site.conversion } else { time }
    }

    /// The sites that the source still reaches, once no more can flow to the sink, are those in float.
    fn fastest_division(&self, raises: &Raises, as_raised: &[bool]) -> Vec<bool> {
        /// More than any model takes, and little enough to be summed.
        const FORBIDDEN: u64 = 1 << 44;
        let mut network = DiGraph::<(), u64>::new();
        let nodes: Vec<_> = self.sites.iter().map(|_| network.add_node(())).collect();
        let float = network.add_node(());
        let integer = network.add_node(());
        for ((site, &node), &is_float) in self.sites.iter().zip(&nodes).zip(as_raised) {
            let gain = self.time_in_integers(site, raises) - site.time_in_float(raises);
            match site.in_float {
                _ if is_float => network.add_edge(float, node, FORBIDDEN),
                None => network.add_edge(node, integer, FORBIDDEN),
                Some(_) if gain > 0.0 => network.add_edge(float, node, gain as u64),
                Some(_) => network.add_edge(node, integer, -gain as u64),
            };
            for &reader in &site.readers {
                network.add_edge(node, nodes[reader], site.conversion_for_a_reader() as u64);
                network.add_edge(nodes[reader], node, site.conversion_for_a_reader() as u64);
            }
        }
        let (_, flows) = ford_fulkerson(&network, float, integer);
        let mut is_reached = vec![false; network.node_count()];
        let mut waiting: Vec<NodeIndex> = vec![float];
        while let Some(node) = waiting.pop() {
            if !std::mem::replace(&mut is_reached[node.index()], true) {
                let with_room = network.edges(node).filter(|edge| flows[edge.id().index()] < *edge.weight());
                let in_use =
                    network.edges_directed(node, Direction::Incoming).filter(|edge| flows[edge.id().index()] > 0);
                waiting.extend(with_room.map(|edge| edge.target()).chain(in_use.map(|edge| edge.source())));
            }
        }
        is_reached.truncate(self.sites.len());
        is_reached
    }
}

impl Site {
    fn new(costs: Costs<'_>, chooser: &Chooser<'_>, id: NodeId, sources: Vec<usize>) -> Self {
        let graph = costs.graph;
        let bits = result_bits(graph, id.value());
        let reads_grids = graph[id].present_operands().any(|operand| is_on_a_grid(graph, operand));
        let is_integer = computes(graph, id) && bits.is_some() && reads_grids;
        let time = |arithmetic| if graph[id].operands().is_empty() { 0.0 } else { costs.of(id, arithmetic) };
        Self {
            id,
            is_integer,
            in_float: chooser.in_float(id).filter(|_| is_integer),
            has_wide_result: bits > Some(8),
            times: Times {
                bytes: time(Arithmetic::Bytes),
                words: time(Arithmetic::Words),
                dynamic: time(Arithmetic::Dynamic),
                float: time(Arithmetic::Float),
            },
            sources,
            readers: Vec::new(),
            conversion: costs.conversion(id.value()),
            is_output: false,
        }
    }

    fn time_in_float(&self, raises: &Raises) -> f64 {
        let is_dynamic = raises.get(&self.id).is_some_and(|raise| raise.form == Form::Dynamic);
        if is_dynamic { self.times.dynamic } else { self.times.float }
    }

    /// Readers share one conversion.
    fn conversion_for_a_reader(&self) -> f64 {
        self.conversion / self.readers.len().max(1) as f64
    }
}

/// The width of the grid that `value` is rounded to, if it is.
fn result_bits(graph: &Graph, value: Value) -> Option<u8> {
    graph.uses(value).into_iter().find_map(|place| match place {
        Use::Operand(reader, 0) => Some(graph[reader].op_as::<FakeQuant>()?.storage.bits()),
        _ => None,
    })
}

fn is_on_a_grid(graph: &Graph, mut value: Value) -> bool {
    while let Role::MovesValues | Role::JoinsValues = graph[value.node()].op().role()
        && let Some(inner) = graph[value.node()].operand(0)
    {
        value = inner;
    }
    graph[value.node()].is::<FakeQuant>()
}
