//! `IF` and `WHILE`. Their subgraphs are imported in the IR's flat form, into the one graph.

use qcc_ir::Value;
use qcc_ir::diagnostic::Result;
use qcc_ir::flat::{BodyStart, CarriedAxes, IfEnd, LoopEnd, enter};
use qcc_ir::limits::MAX_BODY_DEPTH;

use super::Importer;
use super::site::{Site, invalid};
use super::variables::Handle;
use crate::tflite::file::fields::{if_options, while_options};
use crate::tflite::file::{Field, Subgraph};

/// What one of a subgraph's inputs or outputs holds.
#[derive(Clone, PartialEq)]
pub(super) enum Passed {
    Tensor(Value),
    Variable(Handle),
}

fn tensors(passed: &[Passed]) -> Vec<Value> {
    passed.iter().filter_map(|passed| if let Passed::Tensor(value) = passed { Some(*value) } else { None }).collect()
}

impl<'a> Importer<'a> {
    fn passed(&mut self, index: usize) -> Result<Passed> {
        match self.variables.handles.get(&index) {
            Some(handle) => Ok(Passed::Variable(handle.clone())),
            None => self.value(index).map(Passed::Tensor),
        }
    }

    fn subgraph(&self, number: i32) -> Result<&'a Subgraph<'a>> {
        self.file.subgraphs.get(&number).ok_or_else(|| invalid(format!("there is no subgraph {number}")))
    }

    /// Imports the subgraph `number` on `inputs`, and returns its outputs.
    pub(super) fn call(&mut self, number: i32, inputs: &[Passed]) -> Result<Vec<Passed>> {
        let subgraph = self.subgraph(number)?;
        if self.callers.contains(&number) || self.callers.len() == MAX_BODY_DEPTH {
            return Err(invalid(format!(
                "its bodies nest deeper than the limit of {MAX_BODY_DEPTH}, or call themselves"
            )));
        }
        if subgraph.inputs.len() != inputs.len() {
            return Err(invalid(format!(
                "subgraph {number} takes {} inputs, not {}",
                subgraph.inputs.len(),
                inputs.len()
            )));
        }
        for &index in subgraph.inputs.iter().chain(subgraph.operators.iter().flat_map(|entry| &entry.outputs)) {
            self.values.remove(&index);
            self.variables.handles.remove(&index);
        }
        for (&index, passed) in subgraph.inputs.iter().zip(inputs) {
            match passed {
                Passed::Tensor(value) => drop(self.values.insert(index, *value)),
                Passed::Variable(handle) => drop(self.variables.handles.insert(index, handle.clone())),
            }
        }
        self.callers.push(number);
        self.add_operators(&subgraph.operators, &subgraph.outputs)?;
        self.callers.pop();
        subgraph.outputs.iter().map(|&index| self.passed(index)).collect()
    }

    /// `passed`, from around the body that `start` begins, as that body reads it.
    fn entered(&mut self, start: Value, passed: &[Passed]) -> Result<Vec<Passed>> {
        let mut inside = passed.to_vec();
        for passed in &mut inside {
            if let Passed::Tensor(value) = passed {
                *value = enter(&mut self.graph, start, *value)?;
            }
        }
        Ok(inside)
    }

    /// Like [`call`](Self::call), where the variables that change are passed after the inputs, and after the outputs.
    fn call_with_state(&mut self, number: i32, passed: &[Passed]) -> Result<Vec<Passed>> {
        let (inputs, state) = passed.split_at(passed.len() - self.variables.state().len());
        self.variables.set_state(&tensors(state));
        let mut outputs = self.call(number, inputs)?;
        outputs.extend(self.variables.state().into_iter().map(Passed::Tensor));
        Ok(outputs)
    }
}

impl Site<'_, '_> {
    /// The operator's inputs from `first` on, and then the variables that change.
    fn passed_in(&mut self, first: usize) -> Result<Vec<Passed>> {
        let mut passed = Vec::new();
        for position in first..self.input_count() {
            passed.push(self.importer.passed(self.tensor_index(position)?)?);
        }
        passed.extend(self.importer.variables.state().into_iter().map(Passed::Tensor));
        Ok(passed)
    }

    /// Defines the operator's outputs, and then the variables that change.
    fn pass_out(&mut self, passed: Vec<Passed>) -> Result<()> {
        let count = self.output_count();
        if passed.len() != count + self.importer.variables.state().len() {
            return Err(invalid("it has another number of results than its subgraph"));
        }
        self.importer.variables.set_state(&tensors(&passed[count..]));
        for (position, passed) in passed.into_iter().take(count).enumerate() {
            match passed {
                Passed::Tensor(value) => self.define(position, value)?,
                Passed::Variable(handle) => self.define_handle(position, handle),
            }
        }
        Ok(())
    }

    fn start(&mut self, body: &str) -> Result<Value> {
        let name = format!("{}/{body}", self.name);
        Ok(self.importer.graph.add(&name, BodyStart, &[])?)
    }

    fn subgraph_numbers(&self, fields: [Field<i32>; 2]) -> Result<[i32; 2]> {
        Ok([self.options.get(fields[0])?, self.options.get(fields[1])?])
    }
}

pub(super) fn branch(site: &mut Site<'_, '_>) -> Result<()> {
    let condition = site.input(0)?;
    let numbers = site.subgraph_numbers([if_options::THEN, if_options::ELSE])?;
    let passed = site.passed_in(1)?;
    if let Some(known) = site.graph().known(condition) {
        let taken = numbers[usize::from(known.to_i64().contains(&0))];
        let outputs = site.importer.call_with_state(taken, &passed)?;
        return site.pass_out(outputs);
    }

    let starts = [site.start("then")?, site.start("else")?];
    let mut call = |side: usize| {
        let inputs = site.importer.entered(starts[side], &passed)?;
        site.importer.call_with_state(numbers[side], &inputs)
    };
    let (mut then, otherwise) = (call(0)?, call(1)?);
    let are_alike = |(a, b): (&Passed, &Passed)| a == b || matches!((a, b), (Passed::Tensor(_), Passed::Tensor(_)));
    if then.len() != otherwise.len() || !then.iter().zip(&otherwise).all(are_alike) {
        return Err(invalid("its two subgraphs have different outputs"));
    }
    if !tensors(&then).is_empty() {
        let end = site.add(IfEnd, &[&[condition], &starts[..], &tensors(&then), &tensors(&otherwise)].concat())?;
        let results = then.iter_mut().filter(|passed| matches!(passed, Passed::Tensor(_)));
        results.enumerate().for_each(|(index, result)| *result = Passed::Tensor(end.node().result(index)));
    }
    site.pass_out(then)
}

/// The loop's condition is imported twice: before the first step, and at the end of each.
pub(super) fn repeat(site: &mut Site<'_, '_>) -> Result<()> {
    let [condition, body] = site.subgraph_numbers([while_options::CONDITION, while_options::BODY])?;
    let count = site.input_count();
    // The variables that the condition assigns take their new values in `passed`.
    let goes_on = |importer: &mut Importer<'_>, passed: &mut Vec<Passed>| {
        let outputs = importer.call_with_state(condition, passed)?;
        match outputs.split_first() {
            Some((Passed::Tensor(truth), state)) if state.len() == passed.len() - count => {
                passed[count..].clone_from_slice(state);
                Ok(*truth)
            }
            _ => Err(invalid("its condition should have one output")),
        }
    };
    let mut passed = site.passed_in(0)?;
    let starts = goes_on(site.importer, &mut passed)?;

    // Converters pass a body's weights round the loop unchanged. They must stay constants.
    let Subgraph { inputs, outputs, .. } = site.importer.subgraph(body)?;
    if inputs.len() != count || outputs.len() != count {
        return Err(invalid("its body should have an input and an output for each of its own"));
    }
    let changes = |&index: &usize| {
        matches!(passed[index], Passed::Tensor(_)) && (index >= count || inputs[index] != outputs[index])
    };
    let carried: Vec<_> = (0..passed.len()).filter(changes).collect();
    let of_carried =
        |passed: &[Passed]| tensors(&carried.iter().map(|&index| passed[index].clone()).collect::<Vec<_>>());
    let first = of_carried(&passed);

    let mut axes = CarriedAxes::new(carried.len(), site.importer.callers.len());
    let operands = loop {
        let start = site.start("body")?;
        let mut inside = site.importer.entered(start, &passed)?;
        for (place, (&index, &value)) in carried.iter().zip(&first).enumerate() {
            inside[index] = Passed::Tensor(site.add(axes.marker(place, site.ty(value).rank()), &[value, start])?);
        }
        let mut next = site.importer.call_with_state(body, &inside)?;
        let goes_on = goes_on(site.importer, &mut next)?;
        if axes.settle(site.graph(), &of_carried(&inside), &of_carried(&next)) {
            break [&[starts, start], &first[..], &[goes_on], &of_carried(&next)].concat();
        }
    };
    if !carried.is_empty() {
        let operands: Vec<_> = [None].into_iter().chain(operands.into_iter().map(Some)).collect();
        let end = site.insert(LoopEnd::new(carried.len()), &operands, Vec::new())?.node();
        carried.iter().enumerate().for_each(|(place, &index)| passed[index] = Passed::Tensor(end.result(place)));
    }
    site.pass_out(passed)
}
