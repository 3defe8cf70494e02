//! `If`, `Loop` and `Scan`. Their bodies are imported in the IR's flat form, into the one graph.

use std::collections::{HashMap, HashSet};

use qcc_ir::diagnostic::{Error, ErrorKind, Result};
use qcc_ir::flat::{BodyStart, CarriedAxes, IfEnd, LoopEnd};
use qcc_ir::limits::MAX_BODY_DEPTH;
use qcc_ir::ops::{Gather, Require, Slice};
use qcc_ir::{DType, Tensor, Value, ensure};

use super::builder::{self, Builder, Sequence};
use super::node::{Node, axis_of, count_of, unsupported};
use super::order::{name_of, own_names};
use super::{Defined, Importer};
use crate::onnx::proto;

pub const OPERATORS: [&str; 3] = ["If", "Loop", "Scan"];

/// The results of a node or a body, unless something that they need is refused.
type Imported = Result<Option<Vec<Value>>>;

/// A body that is being imported, and that may not run or may run again.
pub struct Scope {
    pub start: Value,
    is_loop: bool,
    /// The values from around it, as it reads them.
    pub entered: HashMap<Value, Value>,
}

fn damaged(source: &proto::Node, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Model, format!("{}: {cause}", source.op_type)).at_node(name_of(source))
}

fn body_of<'a>(source: &'a proto::Node, name: &str) -> Result<&'a proto::Graph> {
    let attribute = source.attribute.iter().find(|attribute| attribute.name == name);
    attribute.and_then(|attribute| attribute.g.as_deref()).ok_or_else(|| damaged(source, format!("it has no `{name}`")))
}

fn truth(builder: &Builder, holds: bool) -> builder::Result {
    Ok(builder.constant(Tensor::from_i64(DType::Bool, &[], &[holds.into()])?))
}

impl<'a> Importer<'a> {
    pub(super) fn add_control(&mut self, source: &'a proto::Node, inputs: &[Option<Value>]) -> Imported {
        match &*source.op_type {
            "If" => self.add_if(source, inputs),
            "Loop" => self.add_loop(source, inputs),
            _ => self.add_scan(source, inputs),
        }
    }

    /// The step of the innermost loop around the present node.
    pub(super) fn step(&self) -> Option<Value> {
        self.scopes.iter().rfind(|scope| scope.is_loop).map(|scope| scope.start)
    }

    /// Adds nodes under the name of `source`.
    fn building<T>(
        &mut self,
        source: &proto::Node,
        add: impl FnOnce(&Builder) -> builder::Result<T>,
    ) -> Result<Option<T>> {
        self.builder.begin(name_of(source));
        let result = add(&self.builder);
        self.unless_refused(result, name_of(source), &source.op_type)
    }

    /// Adds the nodes that end a body, and gives their results the names of those of `source`.
    fn ending(&mut self, source: &proto::Node, add: impl FnOnce(&Builder) -> builder::Result<Vec<Value>>) -> Imported {
        let results = self.building(source, add)?;
        for (&value, name) in results.iter().flatten().zip(&source.output) {
            self.builder.name_value(value, name);
        }
        Ok(results)
    }

    fn start(&mut self, source: &proto::Node, body: &str) -> Result<Value> {
        if self.scopes.len() == MAX_BODY_DEPTH {
            return Err(damaged(source, format!("its bodies nest deeper than the limit of {MAX_BODY_DEPTH}")));
        }
        self.builder.begin(&format!("{}/{body}", name_of(source)));
        Ok(self.builder.node(BodyStart, &[], &[])?[0])
    }

    /// The outputs of `body` for these inputs. Its own names hide those around it, and mean nothing after it.
    fn add_body(&mut self, body: &'a proto::Graph, inputs: &[Value]) -> Imported {
        let own: HashSet<_> = own_names(body).collect();
        let hidden_values: Vec<_> = own.iter().filter_map(|name| self.values.remove_entry(name)).collect();
        let hidden_weights: Vec<_> = own.iter().filter_map(|name| self.weights.remove_entry(name)).collect();
        for (port, &value) in body.input.iter().zip(inputs) {
            self.values.insert(&port.name, Defined { value: Some(value), depth: self.scopes.len() });
        }
        let outputs: Vec<_> = body.output.iter().map(|output| output.name.as_str()).collect();
        let results = self.add_graph(body, &outputs);
        for name in own {
            self.values.remove(name);
            self.weights.remove(name);
        }
        self.values.extend(hidden_values);
        self.weights.extend(hidden_weights);
        Ok(results?.into_iter().collect())
    }

    fn add_scoped(&mut self, start: Value, is_loop: bool, body: &'a proto::Graph, inputs: &[Value]) -> Imported {
        self.scopes.push(Scope { start, is_loop, entered: HashMap::new() });
        let results = self.add_body(body, inputs);
        self.scopes.pop();
        results
    }

    fn add_if(&mut self, source: &'a proto::Node, inputs: &[Option<Value>]) -> Imported {
        let branches = [body_of(source, "then_branch")?, body_of(source, "else_branch")?];
        let &[Some(condition)] = inputs else { return Err(damaged(source, "it should have one input")) };
        if branches.iter().any(|branch| branch.output.len() != source.output.len()) {
            return Err(damaged(source, "its branches should each have an output for each of its own"));
        }
        // Exporters leave an `If` wherever Python tested a shape. With its condition known, it is just one branch.
        if let Some(known) = self.builder.known(condition) {
            return self.add_body(branches[usize::from(known.to_i64().contains(&0))], &[]);
        }

        let starts = [self.start(source, "then")?, self.start(source, "else")?];
        let mut outputs = Vec::new();
        let mut misfit = None;
        for (side, branch) in branches.into_iter().enumerate() {
            self.has_misfit = false;
            match self.add_scoped(starts[side], false, branch, &[]) {
                Ok(own) => outputs.push(own),
                // The shapes that the user gave need only suit the branch that the inputs will pick.
                Err(fault) if self.has_misfit && self.has_given_inputs && misfit.is_none() => {
                    misfit = Some((side, fault))
                }
                Err(fault) => return Err(fault),
            }
        }
        let Some(outputs) = outputs.into_iter().collect::<Option<Vec<_>>>() else { return Ok(None) };
        let guard = match misfit {
            Some((side, fault)) => {
                let message = format!("the inputs pick a branch that their shapes do not suit: {fault}");
                Some((&outputs[0], Require::new(side == 1, message)))
            }
            None => self.side_by_rank(source, &outputs).map(|side| {
                let message =
                    "the inputs pick a branch whose results have another rank; `--shape` or `--fix` settles it";
                (&outputs[side], Require::new(side == 0, message))
            }),
        };
        self.ending(source, |b| {
            if outputs.iter().flatten().any(|&value| b.is_sequence(value)) {
                return unsupported("a sequence as a result, and a condition that is not known until the model runs");
            }
            if let Some((kept, guard)) = guard {
                return kept.iter().map(|&value| b.op(guard.clone(), &[value, condition])).collect();
            }
            let mut operands = vec![Some(condition), Some(starts[0]), Some(starts[1])];
            for &value in outputs.iter().flatten() {
                operands.push(Some(b.plain(value)?));
            }
            b.node(IfEnd, &operands, &[])
        })
    }

    /// The one branch to keep, if they give different ranks, as PyTorch's `squeeze` of a free axis does.
    ///
    /// That is the branch with the ranks that the file states. Failing those, it is the first, which squeezes.
    fn side_by_rank(&self, source: &proto::Node, outputs: &[Vec<Value>]) -> Option<usize> {
        let ranks = |index: usize| [0, 1].map(|side| self.builder.rank(outputs[side][index]));
        let differing = (0..source.output.len()).find(|&index| ranks(index)[0] != ranks(index)[1])?;
        Some(usize::from(self.stated_ranks.get(&*source.output[differing]) == Some(&ranks(differing)[1])))
    }

    fn add_loop(&mut self, source: &'a proto::Node, inputs: &[Option<Value>]) -> Imported {
        let body = body_of(source, "body")?;
        let first: Option<Vec<_>> = inputs.iter().skip(2).copied().collect();
        let fits = |first: &Vec<Value>| body.input.len() == 2 + first.len() && body.output.len() > first.len();
        let first = first.filter(fits).ok_or_else(|| damaged(source, "its body does not fit what it carries"))?;
        let control = [0, 1].map(|slot| inputs.get(slot).copied().flatten());
        let inputs = |b: &Builder, start: Value, carried: &[Value]| Ok([&[start, truth(b, true)?], carried].concat());
        let Some(steps) = self.add_steps(source, body, &first, inputs, 1)? else { return Ok(None) };
        self.ending(source, |b| steps.end(b, control, steps.outputs[0]))
    }

    /// A `Scan` is a loop that picks a slice of each scanned input at each step.
    fn add_scan(&mut self, source: &'a proto::Node, inputs: &[Option<Value>]) -> Imported {
        let body = body_of(source, "body")?;
        let n = Node::new(&self.builder, self.source, source, self.opsets.of(source), inputs.to_vec(), Vec::new());
        n.begin(name_of(source));
        let scan = Scan::read(&n, body);
        let Some(scan) = self.unless_refused(scan, name_of(source), &source.op_type)? else { return Ok(None) };
        let inputs = |b: &Builder, start: Value, carried: &[Value]| {
            let mut inputs = carried.to_vec();
            for &scanned in &scan.scanned {
                inputs.push(b.op(Gather::new(0), &[b.enter(start, scanned)?, start])?);
            }
            Ok(inputs)
        };
        let Some(steps) = self.add_steps(source, body, &scan.first, inputs, 0)? else { return Ok(None) };
        self.ending(source, |b| {
            let mut results =
                steps.end(b, [Some(b.squeeze(b.size(scan.scanned[0], 0)?, &[0])?), None], truth(b, true)?)?;
            for (index, result) in results.iter_mut().skip(scan.first.len()).enumerate() {
                let axis = axis_of(scan.output_axes.get(index).copied().unwrap_or(0), b.rank(*result))?;
                *result = b.move_axis(in_direction(b, *result, scan.output_directions.get(index))?, 0, axis)?;
            }
            Ok(results)
        })
    }

    /// Imports the body of a loop, as often as it takes to learn which carried sizes change.
    ///
    /// `inputs` makes the body's inputs from its start and the carried values. Its next values begin at `first_next`.
    fn add_steps(
        &mut self,
        source: &'a proto::Node,
        body: &'a proto::Graph,
        first: &[Value],
        inputs: impl Fn(&Builder, Value, &[Value]) -> builder::Result<Vec<Value>>,
        first_next: usize,
    ) -> Result<Option<Steps>> {
        let tensors: Vec<_> = (0..first.len()).filter(|&index| !self.builder.is_sequence(first[index])).collect();
        let mut axes = CarriedAxes::new(tensors.len(), self.scopes.iter().filter(|scope| scope.is_loop).count());
        loop {
            let start = self.start(source, "body")?;
            let begun = self.building(source, |b| {
                let mut carried = first.to_vec();
                for value in carried.iter_mut().filter(|value| b.is_sequence(**value)) {
                    if !matches!(b.sequence_of(*value), Some(Sequence::Listed(items)) if items.is_empty()) {
                        return unsupported("a carried sequence that does not start empty");
                    }
                    *value = b.placeholder(Sequence::Growing(None));
                }
                for (place, &index) in tensors.iter().enumerate() {
                    let marker = axes.marker(place, b.rank(first[index]));
                    b.begin(&body.input[2 * first_next + index].name);
                    carried[index] = b.node(marker, &[Some(b.plain(first[index])?), Some(start)], &[])?[0];
                }
                b.begin(name_of(source));
                Ok((inputs(b, start, &carried)?, carried))
            })?;
            let Some((inputs, carried)) = begun else { return Ok(None) };
            let Some(outputs) = self.add_scoped(start, true, body, &inputs)? else { return Ok(None) };
            let of_tensors = |values: &[Value]| tensors.iter().map(|&index| values[index]).collect::<Vec<_>>();
            if axes.settle(&self.builder.graph(), &of_tensors(&carried), &of_tensors(&outputs[first_next..])) {
                return Ok(Some(Steps { start, first: first.to_vec(), outputs, first_next }));
            }
        }
    }
}

/// The body of a loop, which still lacks its end.
struct Steps {
    start: Value,
    first: Vec<Value>,
    outputs: Vec<Value>,
    first_next: usize,
}

impl Steps {
    /// The loop's results. A sequence that gains one tensor at each step is collected like any other output.
    fn end(&self, b: &Builder, [count, condition]: [Option<Value>; 2], goes_on: Value) -> builder::Result<Vec<Value>> {
        let (next, collected) = self.outputs[self.first_next..].split_at(self.first.len());
        let mut first_tensors = Vec::new();
        let mut next_tensors = Vec::new();
        let mut appended = Vec::new();
        for (&first, &next) in self.first.iter().zip(next) {
            match b.sequence_of(next) {
                None if !b.is_sequence(first) => {
                    first_tensors.push(first);
                    next_tensors.push(next);
                }
                Some(Sequence::Growing(Some(item))) if b.is_sequence(first) => appended.push(item),
                _ => return unsupported("a carried sequence that does not gain one tensor at each step"),
            }
        }
        if collected.iter().any(|&value| b.is_sequence(value)) {
            return unsupported("a sequence as a collected output");
        }

        let mut operands = vec![count, condition];
        for value in [&[self.start], &first_tensors[..], &[goes_on], &next_tensors, collected, &appended].concat() {
            operands.push(Some(b.plain(value)?));
        }
        let mut results = b.node(LoopEnd::new(first_tensors.len()), &operands, &[])?;
        let mut stacks = results.split_off(results.len() - appended.len()).into_iter();
        for index in (0..self.first.len()).filter(|&index| b.is_sequence(self.first[index])) {
            results.splice(index..index, stacks.next().map(|stack| b.placeholder(Sequence::Stacked(stack))));
        }
        Ok(results)
    }
}

struct Scan {
    first: Vec<Value>,
    /// Each with its steps along the first axis, in the order in which they are taken. There is at least one.
    scanned: Vec<Value>,
    output_axes: Vec<i64>,
    output_directions: Vec<i64>,
}

impl Scan {
    fn read(n: &Node<'_>, body: &proto::Graph) -> builder::Result<Self> {
        if n.opset < 9 {
            return unsupported("the batches of operator set 8");
        }
        let mut first = n.all_inputs()?;
        if first.iter().any(|&value| n.is_sequence(value)) {
            return unsupported("a sequence as an input");
        }
        let count = count_of(n.int("num_scan_inputs", 0), "num_scan_inputs")?;
        let fits = (1..=first.len()).contains(&count) && body.input.len() == first.len();
        ensure!(fits && body.output.len() + count >= first.len(), "its body does not fit its inputs");
        let list = |name| n.ints(name).unwrap_or_default();
        let mut scanned = first.split_off(first.len() - count);
        for (index, x) in scanned.iter_mut().enumerate() {
            let axis = axis_of(list("scan_input_axes").get(index).copied().unwrap_or(0), n.rank(*x))?;
            *x = in_direction(n, n.move_axis(*x, axis, 0)?, list("scan_input_directions").get(index))?;
        }
        for &x in &scanned[1..] {
            n.ty(scanned[0]).shape[0].unify(&n.ty(x).shape[0], "the length of each scanned input")?;
        }
        let [output_axes, output_directions] =
            ["scan_output_axes", "scan_output_directions"].map(|name| list(name).into());
        Ok(Self { first, scanned, output_axes, output_directions })
    }
}

/// `x`, with its first axis reversed if `direction` is 1.
fn in_direction(b: &Builder, x: Value, direction: Option<&i64>) -> builder::Result {
    if direction != Some(&1) {
        return Ok(x);
    }
    let mut backwards = Slice::new(vec![0], vec![-1], vec![i64::MIN]);
    backwards.steps = vec![-1];
    b.op(backwards, &[x])
}
