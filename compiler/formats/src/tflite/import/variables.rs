//! Resource variables. Graphs are pure, so one that changes becomes an input and an output, and any other a constant.
//!
//! Which of them change is only seen on the way, so a file is imported again until no more are found.

use std::collections::HashMap;

use indexmap::IndexMap;
use qcc_ir::diagnostic::{Result, quoted};
use qcc_ir::ops::{Reshape, Where};
use qcc_ir::{DType, Graph, Tensor, TensorType, Value};

use super::Importer;
use super::site::{Site, invalid, unsupported};
use crate::tflite::file::fields::{call_once, var_handle};

/// The state that tells the first run from the others, for variables that do not start at zero.
const HAS_RUN: &str = "has_run";

/// A variable's name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Handle(String);

/// The variables that change, with their types.
pub(super) type Changing = IndexMap<Handle, TensorType>;

#[derive(Default)]
pub(super) struct Variables {
    /// By the index of the tensor that holds each.
    pub handles: HashMap<usize, Handle>,
    /// Those that are known to change. Each has an input.
    changing: Changing,
    /// Those that this import has found to change as well.
    pub found: Changing,
    values: HashMap<Handle, Value>,
    /// Whether assignments are giving variables their first values.
    is_starting: bool,
    /// The input called [`HAS_RUN`], if one was needed.
    has_run: Option<Value>,
}

impl Variables {
    /// The present values of the variables that change.
    pub fn state(&self) -> Vec<Value> {
        self.changing.keys().map(|handle| self.values[handle]).collect()
    }

    pub fn set_state(&mut self, state: &[Value]) {
        self.values.extend(self.changing.keys().cloned().zip(state.iter().copied()));
    }

    pub fn add_inputs(&mut self, graph: &mut Graph, changing: &Changing) -> Result<()> {
        for (handle, ty) in changing {
            self.values.insert(handle.clone(), graph.add_input(&handle.0, ty.clone())?);
        }
        self.changing.clone_from(changing);
        Ok(())
    }

    /// Adds an output for each input, and notes the pairs in the graph.
    pub fn add_outputs(&self, graph: &mut Graph) -> Result<()> {
        let mut state: Vec<_> = self.changing.keys().map(|handle| (&*handle.0, self.values[handle])).collect();
        if self.has_run.is_some() {
            state.push((HAS_RUN, graph.add_constant(HAS_RUN, Tensor::from_i64(DType::Bool, &[1], &[1])?)));
        }
        let mut pairs = Vec::new();
        for (input, value) in state {
            let output = format!("{input}.next");
            graph.add_output(&output, value);
            pairs.push(vec![output, input.to_owned()]);
        }
        if !pairs.is_empty() {
            graph.metadata_mut().insert(crate::STATE_KEY.into(), serde_json::Value::from(pairs).to_string());
        }
        Ok(())
    }
}

impl Importer<'_> {
    /// Makes `first` the value of a variable in the first run. State starts as zeros.
    fn start_variable(&mut self, handle: Handle, first: Value) -> Result<()> {
        let mut value = first;
        if self.variables.changing.contains_key(&handle) {
            value = self.variables.values[&handle];
            if !self.graph.known(first).is_some_and(|first| first.to_f64().iter().all(|&x| x == 0.0)) {
                let has_run = match self.variables.has_run {
                    Some(has_run) => has_run,
                    None => self.graph.add_input(HAS_RUN, TensorType::new(DType::Bool, [1usize]))?,
                };
                self.variables.has_run = Some(has_run);
                let has_run = self.graph.add(HAS_RUN, Reshape::to(&[]), &[has_run])?;
                value = self.graph.add(&format!("{}.first", handle.0), Where, &[has_run, value, first])?;
            }
        }
        self.variables.values.insert(handle, value);
        Ok(())
    }
}

impl Site<'_, '_> {
    fn handle(&self) -> Result<Handle> {
        let handle = self.importer.variables.handles.get(&self.tensor_index(0)?);
        handle.cloned().ok_or_else(|| invalid("its first input should be a variable"))
    }

    pub(super) fn define_handle(&mut self, position: usize, handle: Handle) {
        self.importer.variables.handles.insert(self.entry.outputs[position], handle);
    }
}

pub(super) fn handle(site: &mut Site<'_, '_>) -> Result<()> {
    let text =
        |field| Ok::<_, qcc_ir::diagnostic::Error>(String::from_utf8_lossy(site.options.vector::<u8>(field)?.bytes));
    let (container, name) = (text(var_handle::CONTAINER)?, text(var_handle::NAME)?);
    let name = if container.is_empty() { name.into_owned() } else { format!("{container}/{name}") };
    if site.output_count() != 1 {
        return Err(invalid("it should have one result"));
    }
    site.define_handle(0, Handle(if name.is_empty() { "variable".into() } else { name }));
    Ok(())
}

pub(super) fn read(site: &mut Site<'_, '_>) -> Result<()> {
    let handle = site.handle()?;
    let value = match site.importer.variables.values.get(&handle) {
        Some(&value) => value,
        None => {
            let ty = site.importer.stored_type(site.entry.outputs[0])?;
            site.constant(Tensor::zeros(ty.elem.clone(), &ty.fixed_shape().unwrap_or_default())?)
        }
    };
    site.finish(value)
}

pub(super) fn assign(site: &mut Site<'_, '_>) -> Result<()> {
    let (handle, value) = (site.handle()?, site.input(1)?);
    if site.importer.variables.is_starting {
        return site.importer.start_variable(handle, value);
    }
    let variables = &site.importer.variables;
    let Some(ty) = variables.changing.get(&handle).cloned() else {
        let before = variables.values.get(&handle).map(|&before| site.ty(before).shape);
        let ty = site.ty(value);
        let ty = ty.with_shape(before.unwrap_or_else(|| ty.shape.clone()));
        site.importer.variables.found.entry(handle).or_insert(ty);
        return Ok(());
    };
    let value = site.convert(value, ty.elem.clone())?;
    if !site.ty(value).is_compatible(&ty) {
        return Err(unsupported(format!("a change in the shape of the variable {}", quoted(&handle.0))));
    }
    site.importer.variables.values.insert(handle, value);
    Ok(())
}

/// Runs the subgraph that gives variables their first values.
pub(super) fn start(site: &mut Site<'_, '_>) -> Result<()> {
    if !site.importer.callers.is_empty() {
        return Err(unsupported("starting variables inside a subgraph"));
    }
    site.importer.variables.is_starting = true;
    site.importer.call(site.options.get(call_once::SUBGRAPH)?, &[])?;
    site.importer.variables.is_starting = false;
    Ok(())
}
