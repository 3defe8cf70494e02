//! From the nested form to the flat one.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use super::rebind::Bind;
use super::{BodyStart, CarriedAxes, IfEnd, LoopEnd, enter};
use crate::graph::too_deep;
use crate::limits::MAX_BODY_DEPTH;
use crate::ops::{If, Input, Loop, Require};
use crate::{Error, Graph, NewNode, Node, NodeId, Operands, Operator, TensorType, Value, Values};

fn is_flattened(node: &Node) -> bool {
    node.is::<If>() || node.is::<Loop>()
}

impl Graph {
    /// Whether the graph has an `if` or a `loop` that holds its bodies.
    #[doc(hidden)]
    pub fn is_nested(&self) -> bool {
        self.nodes().any(is_flattened)
    }

    /// This graph in the [flat form](crate::flat), in which no name stands for nodes of two bodies.
    ///
    /// An `if` whose condition is known, or of which only one body suits the operands, becomes that body.
    #[doc(hidden)]
    pub fn flattened(&self) -> Result<Cow<'_, Self>, Error> {
        if !self.is_nested() {
            return Ok(Cow::Borrowed(self));
        }
        self.flattened_with(&|_, _| Ok(None)).map(Cow::Owned)
    }

    /// The flat form of this graph on the inputs that `bind` gives.
    pub(crate) fn flattened_with(&self, bind: Bind<'_>) -> Result<Self, Error> {
        let mut flattener = Flattener::default();
        flattener.claim_names(self);
        let mut position = 0;
        let mut flat = self.rebuilt(|new, id, operands| {
            position += 1;
            if position <= self.inputs().len()
                && let Some(value) = bind(new, position - 1)?
            {
                return Ok(Values::from_elem(value, 1));
            }
            flattener.node(new, self, id, operands, &|name| name.into())
        })?;
        flat.remove_dead();
        Ok(flat)
    }
}

/// Small constants are not worth sharing, and passes expect a layer's bias or bounds to be its own.
const LEAST_SHARED_BYTES: usize = 1 << 10;

/// What a body's names become.
type Rename<'a> = &'a dyn Fn(&str) -> String;

#[derive(Default)]
struct Flattener {
    /// The names in the scopes that have been met.
    taken: HashSet<String>,
    /// The weights by their address, so that those which two bodies share become one constant again.
    weights: HashMap<(usize, TensorType), Value>,
    depth: usize,
    loops: usize,
}

impl Flattener {
    /// Notes the names in `graph`, and returns those that were taken already.
    fn claim_names(&mut self, graph: &Graph) -> HashSet<String> {
        let mut own = HashSet::new();
        for id in graph.live_order().into_iter().filter(|&id| self.depth == 0 || !graph[id].is::<Input>()) {
            own.insert(graph[id].name());
            own.extend(graph.results(id).into_iter().map(|value| graph.value_name(value)));
        }
        own.into_iter().filter(|name| !self.taken.insert((*name).to_owned())).map(str::to_owned).collect()
    }

    fn node(
        &mut self,
        new: &mut Graph,
        source: &Graph,
        id: NodeId,
        operands: Operands,
        rename: Rename<'_>,
    ) -> Result<Values, Error> {
        let node = &source[id];
        let name = rename(node.name());
        let weight = source.constant(id.value()).filter(|tensor| tensor.bytes().len() >= LEAST_SHARED_BYTES);
        let weight = weight.map(|tensor| (tensor.bytes().as_ptr().addr(), tensor.ty()));
        if let Some(&shared) = weight.as_ref().and_then(|weight| self.weights.get(weight)) {
            return Ok(Values::from_elem(shared, 1));
        }

        let (results, made) = if let Some(branch) = node.op_as::<If>() {
            self.branch(new, &name, branch, &operands)?
        } else if let Some(repeat) = node.op_as::<Loop>() {
            self.repeat(new, &name, repeat, &operands)?
        } else {
            let results = new.copy_node(source, id, operands)?;
            let copy = results[0].node();
            new.rename_node(copy, &name);
            (results, Some(copy))
        };
        for (index, &value) in results.iter().enumerate().filter(|(_, value)| Some(value.node()) == made) {
            let name = rename(source.value_name(id.result(index)));
            if name != new.value_name(value) {
                new.rename_value(value, &name);
            }
        }
        self.weights.extend(weight.map(|weight| (weight, results[0])));
        Ok(results)
    }

    /// Copies `body` onto `inputs`, and returns its outputs. Names that are taken get `scope` in front.
    fn body(&mut self, new: &mut Graph, scope: &str, body: &Graph, inputs: &[Value]) -> Result<Values, Error> {
        if self.depth == MAX_BODY_DEPTH {
            return Err(too_deep().at(scope));
        }
        self.depth += 1;
        let clashes = self.claim_names(body);
        let rename = |name: &str| if clashes.contains(name) { format!("{scope}/{name}") } else { name.to_owned() };
        let outputs = new.splice_with(body, inputs, |new, id, operands| self.node(new, body, id, operands, &rename));
        self.depth -= 1;
        outputs
    }

    /// The results, and the end if one was needed.
    fn branch(
        &mut self,
        new: &mut Graph,
        name: &str,
        branch: &If,
        operands: &Operands,
    ) -> Result<(Values, Option<NodeId>), Error> {
        let operands: Vec<_> = operands.iter().flatten().copied().collect();
        let (condition, passed) = (operands[0], &operands[1..]);
        let scopes = [format!("{name}/then"), format!("{name}/else")];
        if let Some(known) = new.known(condition) {
            let taken = If::taken(known).map_err(|cause| cause.at(name))?;
            return Ok((self.body(new, &scopes[taken], &branch.bodies()[taken], passed)?, None));
        }

        let starts = [new.add(&scopes[0], BodyStart, &[])?, new.add(&scopes[1], BodyStart, &[])?];
        let [then, otherwise] = [0, 1].map(|side| {
            let inputs = passed.iter().map(|&value| enter(new, starts[side], value)).collect::<Result<Vec<_>, _>>()?;
            self.body(new, &scopes[side], &branch.bodies()[side], &inputs)
        });
        let (outputs, expected, fault) = match (then, otherwise) {
            (Ok(then), Ok(otherwise)) => {
                let operands = [&[condition], &starts[..], &then, &otherwise].concat();
                let end = new.insert(NewNode::new(name, IfEnd, operands))?;
                return Ok((new.results(end), Some(end)));
            }
            (Err(fault), _) | (_, Err(fault)) if *fault.cause() == too_deep() => return Err(fault),
            (Ok(then), Err(fault)) => (then, true, fault),
            (Err(fault), Ok(otherwise)) => (otherwise, false, fault),
            (Err(fault), Err(_)) => return Err(fault),
        };
        let guard = Require::new(expected, format!("the inputs pick a branch that their shapes do not suit: {fault}"));
        let guarded = outputs.into_iter().map(|value| new.add(name, guard.clone(), &[value, condition]));
        Ok((guarded.collect::<Result<_, _>>()?, None))
    }

    /// The results, and the end if one was needed.
    fn repeat(
        &mut self,
        new: &mut Graph,
        name: &str,
        repeat: &Loop,
        operands: &Operands,
    ) -> Result<(Values, Option<NodeId>), Error> {
        let body = &repeat.bodies()[0];
        let passed: Vec<_> = operands.iter().skip(Loop::FIRST_CARRIED).flatten().copied().collect();
        // A value that is handed on as it came is only read, so a weight among them stays a constant.
        let changes = |&index: &usize| body.outputs()[1 + index].value != body.inputs()[1 + index];
        let changing: Vec<_> = (0..repeat.carried).filter(changes).collect();
        if changing.is_empty() && body.outputs().len() == 1 + repeat.carried {
            return Ok((passed[..repeat.carried].into(), None));
        }

        let scope = format!("{name}/body");
        let mut axes = CarriedAxes::new(changing.len(), self.loops);
        let taken = self.taken.clone();
        let (start, next, outputs) = loop {
            let start = new.add(&scope, BodyStart, &[])?;
            let mut inputs = vec![start];
            for &value in &passed {
                inputs.push(enter(new, start, value)?);
            }
            for (place, &index) in changing.iter().enumerate() {
                let marker = axes.marker(place, new.ty(passed[index]).rank());
                inputs[1 + index] =
                    new.add(body.value_name(body.inputs()[1 + index]), marker, &[passed[index], start])?;
            }
            self.loops += 1;
            let outputs = self.body(new, &scope, body, &inputs);
            self.loops -= 1;
            let outputs = outputs?;
            let carried = |values: &[Value]| changing.iter().map(|index| values[1 + index]).collect::<Vec<_>>();
            let next = carried(&outputs);
            if axes.settle(new, &carried(&inputs), &next) {
                break (start, next, outputs);
            }
            self.taken.clone_from(&taken);
        };

        let first: Vec<_> = changing.iter().map(|&index| passed[index]).collect();
        let values = [&[start], &first[..], &outputs[..1], &next, &outputs[1 + repeat.carried..]].concat();
        let control = [Loop::STEPS, Loop::CONDITION].map(|slot| operands.get(slot).copied().flatten());
        let marker = LoopEnd { carried: changing.len(), watched: repeat.watched };
        let end = new.insert(NewNode::new(name, marker, control.into_iter().chain(values.into_iter().map(Some))))?;

        let mut results = Values::from(&passed[..repeat.carried]);
        for (place, &index) in changing.iter().enumerate() {
            results[index] = end.result(place);
        }
        results.extend(new.results(end).into_iter().skip(changing.len()));
        Ok((results, Some(end)))
    }
}
