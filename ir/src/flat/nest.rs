//! From the flat form to the nested one.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use indexmap::IndexSet;

use super::{BodyCarried, BodyInput, BodyStart, IfEnd, LoopEnd, end_of, is_end, is_marker, members};
use crate::graph::too_deep;
use crate::limits::MAX_BODY_DEPTH;
use crate::ops::control::empty_watch;
use crate::ops::{If, Loop, Reshape};
use crate::{Dim, Error, Graph, NewNode, NodeId, OpError, Tensor, TensorType, Use, Value, Values};

impl Graph {
    /// Whether the graph has bodies in the [flat form](crate::flat).
    #[doc(hidden)]
    pub fn is_flat(&self) -> bool {
        self.nodes().any(is_marker)
    }

    /// This graph with each flat body inside its `if` or `loop`, which is the form that runs and is stored.
    ///
    /// An output that lies inside a body becomes all the values that it takes, joined along the first axis. It is empty
    /// where the body does not run.
    #[doc(hidden)]
    pub fn nested(&self) -> Result<Cow<'_, Self>, Error> {
        if !self.is_flat() {
            return Ok(Cow::Borrowed(self));
        }
        let mut graph = self.clone();
        graph.remove_dead();
        dissolve_unended(&mut graph)?;
        let order = graph.live_order();
        let mut nester = Nester { from_constants: HashSet::new(), done: HashSet::new(), graph };
        for &id in &order {
            let node = &nester.graph[id];
            let is_derived = !node.operands().is_empty()
                && node.present_operands().all(|operand| nester.from_constants.contains(&operand.node()));
            if is_derived || nester.graph.constant(id.value()).is_some() {
                nester.from_constants.insert(id);
            }
        }
        for id in order {
            nester.nest(id, 0)?;
        }
        let mut graph = nester.graph;
        graph.remove_dead();
        match graph.live_order().into_iter().find(|&id| is_marker(&graph[id])) {
            Some(stray) => Err(misplaced().at(graph[stray].name())),
            None => Ok(Cow::Owned(graph)),
        }
    }
}

fn misplaced() -> OpError {
    OpError::Invalid("it marks the edge of a body, but the nodes around it do not make one".into())
}

/// Makes the nodes of each body that has no end ordinary ones.
fn dissolve_unended(graph: &mut Graph) -> Result<(), Error> {
    for start in graph.live_order().into_iter().map(NodeId::value) {
        if !graph[start.node()].is::<BodyStart>() || end_of(graph, start).is_some() {
            continue;
        }
        for place in graph.uses(start) {
            let Use::Operand(reader, 1) = place else { continue };
            let is_input = graph[reader].is::<BodyInput>() || graph[reader].is::<BodyCarried>();
            if let Some(value) = graph[reader].operand(0).filter(|_| is_input) {
                graph.replace(reader.value(), value)?;
            }
        }
        let name = graph[start.node()].name().to_owned();
        let first_step = graph.add_constant(&name, Tensor::scalar(0i64));
        graph.replace(start, first_step)?;
    }
    graph.remove_dead();
    Ok(())
}

struct Nester {
    /// Nodes are only added while it is nested, so ids hold.
    graph: Graph,
    /// Constants, and what is computed from them alone. A body gets copies of those that it reads.
    from_constants: HashSet<NodeId>,
    /// The ends that have been replaced, or are being.
    done: HashSet<NodeId>,
}

/// A body that is still flat.
struct Region {
    start: Value,
    members: IndexSet<NodeId>,
    /// The positions of the graph's outputs that lie inside it.
    watched: Vec<usize>,
}

/// What is to become a body.
struct Outline {
    start: Value,
    /// Each after its operands.
    nodes: Vec<NodeId>,
    outputs: Vec<Value>,
}

impl Nester {
    fn nest(&mut self, end: NodeId, depth: usize) -> Result<(), Error> {
        if !is_end(&self.graph[end]) || !self.done.insert(end) {
            return Ok(());
        }
        if depth == MAX_BODY_DEPTH {
            return Err(too_deep().at(self.graph[end].name()));
        }
        match self.graph[end].op_as::<LoopEnd>().cloned() {
            Some(marker) => self.nest_loop(end, &marker, depth),
            None => self.nest_branches(end, depth),
        }
    }

    /// The body that begins at an operand of `end`, once the bodies inside it are nested.
    fn region(&mut self, end: NodeId, slot: usize, depth: usize) -> Result<Region, Error> {
        let is_start =
            |start: &Value| self.graph[start.node()].is::<BodyStart>() && end_of(&self.graph, *start) == Some(end);
        let start = self.graph[end].operand(slot).filter(is_start);
        let start = start.ok_or_else(|| misplaced().at(self.graph[end].name()))?;
        for inner in members(&self.graph, start) {
            self.nest(inner, depth + 1)?;
        }
        let members = members(&self.graph, start);
        let outputs = self.graph.outputs();
        let watched = (0..outputs.len()).filter(|&index| members.contains(&outputs[index].value.node())).collect();
        Ok(Region { start, members, watched })
    }

    /// The value itself, behind any markers that only bring it in.
    fn source(&self, mut value: Value) -> Value {
        while let Some(outer) = self.graph.producer::<BodyInput>(value).and(self.graph[value.node()].operand(0)) {
            value = outer;
        }
        value
    }

    /// The nodes that give `outputs`, and then the region's watched values. What they read from around is captured.
    fn outline(&self, region: &Region, mut outputs: Vec<Value>, captured: &mut IndexSet<Value>) -> Outline {
        outputs.extend(region.watched.iter().map(|&index| self.graph.outputs()[index].value));
        outputs.iter_mut().for_each(|output| *output = self.source(*output));
        let mut nodes = Vec::new();
        let mut seen = HashSet::new();
        let mut pending: Vec<_> = outputs.iter().rev().map(|&value| (value, false)).collect();
        while let Some((value, has_operands)) = pending.pop() {
            let id = value.node();
            if has_operands {
                nodes.push(id);
            } else if !region.members.contains(&id) && !self.from_constants.contains(&id) {
                captured.insert(value);
            } else if seen.insert(id) {
                pending.push((value, true));
                if !self.graph[id].is::<BodyCarried>() {
                    let operands = self.graph[id].operands().iter().rev().flatten();
                    pending.extend(operands.map(|&operand| (self.source(operand), false)));
                }
            }
        }
        Outline { start: region.start, nodes, outputs }
    }

    /// The outline's nodes on these inputs, and its outputs, which are not yet the body's.
    ///
    /// A loop's inputs begin with its step and what it carries. `carried` is absent for a branch.
    fn body(
        &self,
        outline: &Outline,
        carried: Option<&[Value]>,
        captured: &IndexSet<Value>,
    ) -> Result<(Graph, Vec<Value>), Error> {
        let graph = &self.graph;
        let mut body = Graph::new();
        body.set_rounding(graph.rounding());
        let mut names = Names::default();
        let mut copies = HashMap::new();
        if let Some(first) = carried {
            copies.insert(outline.start, body.add_input(&names.fresh("step"), graph.ty(outline.start).clone())?);
            let markers = self.carried_markers(outline.start, first.len())?;
            for (marker, &first) in markers.into_iter().zip(first) {
                // Nothing reads a value that has no marker, so it may be of any size.
                let any_size = || graph.ty(first).with_shape(vec![Dim::UNKNOWN; graph.ty(first).rank()]);
                let ty = marker.map_or_else(any_size, |marker| graph.ty(marker).clone());
                let input = body.add_input(&names.fresh(graph.value_name(marker.unwrap_or(first))), ty)?;
                copies.extend(marker.map(|marker| (marker, input)));
            }
        } else {
            copies.insert(outline.start, body.add_constant("step", Tensor::scalar(0i64)));
        }
        let mut entered = HashMap::new();
        for place in graph.each_use(outline.start) {
            if let Use::Operand(reader, 1) = place
                && graph[reader].is::<BodyInput>()
            {
                entered.insert(self.source(reader.value()), reader.value());
            }
        }
        for &value in captured {
            // A branch that does not suit the value's sizes has kept looser ones.
            let ty = graph.ty(entered.get(&value).copied().unwrap_or(value));
            copies.insert(value, body.add_input(&names.fresh(graph.value_name(value)), ty.clone())?);
        }

        for &id in &outline.nodes {
            if copies.contains_key(&id.value()) {
                continue;
            }
            if is_marker(&graph[id]) {
                return Err(misplaced().at(graph[id].name()));
            }
            let operands = graph[id].operands().iter().map(|slot| slot.map(|x| copies[&self.source(x)])).collect();
            let results = body.copy_node(graph, id, operands)?;
            // Inside the body, less is known of the lists of sizes that it captures.
            let types = body[results[0].node()].types().iter().zip(graph[id].types());
            let types = types.map(|(own, flat)| with_fixed_sizes(own, flat)).collect();
            body.set_types(results[0].node(), types);
            copies.extend(graph.results(id).into_iter().zip(results));
        }
        let outputs = outline.outputs.iter().map(|output| copies[output]).collect();
        Ok((body, outputs))
    }

    /// The marker of each of the `count` values that a loop carries, where its body reads that value.
    fn carried_markers(&self, start: Value, count: usize) -> Result<Vec<Option<Value>>, Error> {
        let mut markers = vec![None; count];
        for place in self.graph.each_use(start) {
            let Use::Operand(reader, 1) = place else { continue };
            let Some(marker) = self.graph[reader].op_as::<BodyCarried>() else { continue };
            let slot = markers.get_mut(marker.index).ok_or_else(|| misplaced().at(self.graph[reader].name()))?;
            *slot = Some(reader.value());
        }
        Ok(markers)
    }

    fn nest_branches(&mut self, end: NodeId, depth: usize) -> Result<(), Error> {
        let regions = [self.region(end, IfEnd::STARTS[0], depth)?, self.region(end, IfEnd::STARTS[1], depth)?];
        let operands: Vec<_> = self.graph[end].present_operands().collect();
        let results = self.graph.results(end);
        let kept: Vec<_> = (0..results.len()).filter(|&index| self.graph.use_count(results[index]) > 0).collect();
        let mut captured = IndexSet::new();
        let outlines = [0, 1].map(|side| {
            let outputs = &operands[IfEnd::FIRST_OUTPUT + side * results.len()..];
            self.outline(&regions[side], kept.iter().map(|&index| outputs[index]).collect(), &mut captured)
        });

        let name = self.graph[end].name().to_owned();
        let mut bodies = Vec::new();
        for (side, outline) in outlines.iter().enumerate() {
            let (mut body, mut outputs) = self.body(outline, None, &captured)?;
            let mut own_watched = outputs.split_off(kept.len());
            for value in &mut own_watched {
                if body.ty(*value).rank() == 0 {
                    *value = body.add(&name, Reshape::to(&[1]), &[*value])?;
                }
            }
            let mut absent = Vec::new();
            for &value in &outlines[1 - side].outputs[kept.len()..] {
                let empty = empty_watch(self.graph.ty(value)).map_err(|cause| cause.at(&name))?;
                absent.push(body.add_constant(&name, empty));
            }
            outputs.extend(if side == 0 { [own_watched, absent] } else { [absent, own_watched] }.concat());
            bodies.push(finished(body, &outputs));
        }

        let otherwise = bodies.remove(1);
        let node = NewNode::new(&name, If::new(bodies.remove(0), otherwise), [operands[0]].into_iter().chain(captured));
        let watched = [&regions[0].watched[..], &regions[1].watched].concat();
        self.replace(node, kept.iter().map(|&index| results[index]).collect(), &watched)
    }

    fn nest_loop(&mut self, end: NodeId, marker: &LoopEnd, depth: usize) -> Result<(), Error> {
        let region = self.region(end, LoopEnd::START, depth)?;
        let node = &self.graph[end];
        let values: Vec<_> = node.operands()[LoopEnd::START + 1..].iter().flatten().copied().collect();
        let (first, outputs) = values.split_at(marker.carried);
        let results = self.graph.results(end);
        let is_kept = |&index: &usize| index < marker.carried || self.graph.use_count(results[index]) > 0;
        let kept: Vec<_> = (0..results.len()).filter(is_kept).collect();
        let outputs = [outputs[0]].into_iter().chain(kept.iter().map(|index| outputs[1 + index])).collect();

        let mut captured = IndexSet::new();
        let outline = self.outline(&region, outputs, &mut captured);
        let (body, outputs) = self.body(&outline, Some(first), &captured)?;
        let mut repeat = Loop::new(finished(body, &outputs), marker.carried);
        let was_watched = |&&index: &&usize| index + marker.watched >= results.len();
        repeat.watched = kept.iter().filter(was_watched).count() + region.watched.len();

        let control = [node.operand(Loop::STEPS), node.operand(Loop::CONDITION)];
        let operands = control.into_iter().chain(first.iter().copied().chain(captured).map(Some));
        let node = NewNode::new(node.name(), repeat, operands);
        self.replace(node, kept.iter().map(|&index| results[index]).collect(), &region.watched)
    }

    /// Adds `node`, whose results stand for `old` and then for the graph's outputs at `watched`.
    fn replace(&mut self, node: NewNode, old: Values, watched: &[usize]) -> Result<(), Error> {
        let id = self.graph.insert(node)?;
        for (index, &value) in old.iter().enumerate() {
            let name = self.graph.value_name(value).to_owned();
            self.graph.rename_value(id.result(index), &name);
            self.graph.replace(value, id.result(index))?;
        }
        for (index, &output) in watched.iter().enumerate() {
            self.graph.set_use(Use::Output(output), id.result(old.len() + index));
        }
        Ok(())
    }
}

fn with_fixed_sizes(ty: &TensorType, other: &TensorType) -> TensorType {
    let dims = ty.shape.iter().zip(&other.shape);
    ty.with_shape(dims.map(|(own, other)| if own.fixed().is_none() && other.fixed().is_some() { other } else { own }))
}

fn finished(mut body: Graph, outputs: &[Value]) -> Graph {
    let mut names = Names::default();
    for &value in outputs {
        let name = names.fresh(body.value_name(value));
        body.add_output(&name, value);
    }
    body.remove_dead();
    body
}

/// Gives out each name of a body's inputs, or of its outputs, once.
#[derive(Default)]
struct Names(HashSet<String>);

impl Names {
    fn fresh(&mut self, wanted: &str) -> String {
        let mut name = wanted.to_owned();
        while self.0.contains(&name) {
            name = format!("{name}.{}", self.0.len());
        }
        self.0.insert(name.clone());
        name
    }
}
