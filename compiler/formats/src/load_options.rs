//! Changing a model's ends as it is read.

use std::collections::HashMap;
use std::panic::{RefUnwindSafe, UnwindSafe};

use indexmap::{IndexMap, IndexSet};
use qcc_ir::diagnostic::{Error, Result, listed, printable, quoted};
use qcc_ir::ops::Input;
use qcc_ir::{Dim, Graph, Rounding, Shape, Tensor, TensorType, Value, Values, nearest_names};

/// The key of a graph's metadata that has a line for each input that was made a constant, with its value.
pub(crate) const FIXED_KEY: &str = "fixed_inputs";

/// How to read a model.
#[derive(Clone, Debug, Default)]
pub struct LoadOptions {
    /// An importer that honours these itself need not refuse what lies past the cut.
    pub(crate) cut_at: Vec<String>,
    pub(crate) shapes: Vec<(String, Shape)>,
    values: Vec<(String, Tensor)>,
    rounding: Option<Rounding>,
}

// Programs may rely on these. A tensor never changes, though its storage's type cannot show that.
impl UnwindSafe for LoadOptions {}
impl RefUnwindSafe for LoadOptions {}

/// What the options make of one of a model's inputs.
pub(crate) enum Given {
    Input(TensorType),
    Constant(Tensor),
}

impl LoadOptions {
    /// Makes the tensor called `name` an output, in place of the model's own. What follows it is left out.
    #[must_use]
    pub fn cut_at(mut self, name: impl Into<String>) -> Self {
        self.cut_at.push(name.into());
        self
    }

    /// Fixes the shape of the input called `name`; [`Dim::UNKNOWN`] leaves a dimension as it is.
    ///
    /// With one size, `name` may instead be that of a free dimension, such as `batch`.
    #[must_use]
    pub fn shape(mut self, name: impl Into<String>, dims: impl IntoIterator<Item = impl Into<Dim>>) -> Self {
        self.shapes.push((name.into(), dims.into_iter().map(Into::into).collect()));
        self
    }

    /// Makes the input called `name` a constant, such as a sample rate.
    ///
    /// `value` is converted to the input's type. It holds one number for all the input's elements, or one for each.
    /// The model remembers this, so the same options also read a file that was made from it.
    #[must_use]
    pub fn fix(mut self, name: impl Into<String>, value: Tensor) -> Self {
        self.values.push((name.into(), value));
        self
    }

    /// Makes the integer operators rescale this way, in place of the file's.
    #[must_use]
    pub fn rounding(self, rounding: Rounding) -> Self {
        Self { rounding: Some(rounding), ..self }
    }

    /// What is left to [`apply`](Self::apply) after an importer has obeyed [`inputs`](Self::inputs).
    pub(crate) fn after_inputs(&self) -> Self {
        Self { shapes: Vec::new(), values: Vec::new(), ..self.clone() }
    }

    pub(crate) fn changes_inputs(&self) -> bool {
        !self.shapes.is_empty() || !self.values.is_empty()
    }

    pub(crate) fn apply(&self, mut graph: Graph) -> Result<Graph> {
        graph.set_rounding(self.rounding.unwrap_or(graph.rounding()));
        if !self.cut_at.is_empty() && !graph.outputs().iter().map(|output| &output.name).eq(&self.cut_at) {
            self.cut(&mut graph)?;
        }
        if self.changes_inputs() { self.change_inputs(&graph) } else { Ok(graph) }
    }

    fn cut(&self, graph: &mut Graph) -> Result<()> {
        let values = graph.live_order().into_iter().flat_map(|id| graph.results(id));
        let mut named: HashMap<String, Value> = values.map(|value| (graph.value_name(value).into(), value)).collect();
        named.extend(graph.take_outputs().into_iter().map(|output| (output.name, output.value)));
        for name in &self.cut_at {
            let value = named.get(name).ok_or_else(|| {
                let nearest = nearest_names(name, named.keys().map(String::as_str));
                Error::options(format!("there is no tensor {} to cut at", quoted(name)))
                    .with_help(format!("the nearest names are {nearest}"))
            })?;
            graph.add_output(name, *value);
        }
        graph.remove_dead();
        graph.remove_unused_inputs(|_| true);
        Ok(())
    }

    fn change_inputs(&self, graph: &Graph) -> Result<Graph> {
        let own = graph.inputs().iter().map(|&input| (graph.value_name(input), graph.ty(input).clone()));
        let inputs = self.inputs(own.collect(), graph.metadata().get(FIXED_KEY).map_or("", String::as_str))?;
        let mut changed = graph.rebuilt(|new, id, operands| {
            let name = graph.value_name(id.value());
            match inputs.get(name).filter(|_| graph[id].is::<Input>()) {
                Some(Given::Input(ty)) => Ok(Values::from_elem(new.add_input(name, ty.clone())?, 1)),
                Some(Given::Constant(tensor)) => Ok(Values::from_elem(new.add_constant(name, tensor.clone()), 1)),
                None => new.copy_node(graph, id, operands),
            }
        })?;
        if changed.has_bodies() {
            changed = changed.specialised(&[])?;
        }
        self.note_values(&mut changed);
        Ok(changed)
    }

    /// Records in `graph` the values that its inputs were given.
    pub(crate) fn note_values(&self, graph: &mut Graph) {
        if self.values.is_empty() {
            return;
        }
        let note = graph.metadata_mut().entry(FIXED_KEY.into()).or_default();
        let mut lines: IndexSet<_> = note.lines().map(String::from).collect();
        lines.extend(self.values.iter().map(|(name, value)| noted(name, value)));
        *note = Vec::from_iter(lines).join("\n");
    }

    /// What becomes of inputs of these names and types, in a model whose note under [`FIXED_KEY`] is `fixed`.
    pub(crate) fn inputs<'a>(
        &self,
        mut inputs: IndexMap<&'a str, TensorType>,
        fixed: &str,
    ) -> Result<IndexMap<&'a str, Given>> {
        let mut symbols: HashMap<String, Dim> = HashMap::new();
        for (name, dims) in &self.shapes {
            let is_symbol = inputs.values().flat_map(|ty| &ty.shape).any(|dim| dim.as_symbol() == Some(name));
            match (inputs.get_mut(name.as_str()), &dims[..]) {
                (Some(ty), _) => fix_shape(name, ty, dims, &mut symbols)?,
                (None, [size]) if is_symbol => drop(symbols.insert(name.clone(), size.clone())),
                _ => {
                    return Err(Error::options(format!("there is no input {} to give a shape", quoted(name)))
                        .with_help(format!("the inputs are {}", listed(inputs.keys()))));
                }
            }
        }
        let bound = |dim: &Dim| dim.as_symbol().and_then(|symbol| symbols.get(symbol)).unwrap_or(dim).clone();
        for (name, value) in self.values.iter().filter(|(name, _)| !inputs.contains_key(name.as_str())) {
            if !fixed.lines().any(|line| line == noted(name, value)) {
                let earlier = fixed.lines().map(|line| format!("; the model was made with {}", printable(line)));
                return Err(Error::options(format!("there is no input {} to give a value", quoted(name)))
                    .with_help(format!("the inputs are {}{}", listed(inputs.keys()), String::from_iter(earlier))));
            }
        }
        let given = |(name, ty): (&'a str, TensorType)| {
            let ty = ty.with_shape(ty.shape.iter().map(bound));
            let Some((_, value)) = self.values.iter().rfind(|(other, _)| other == name) else {
                return Ok((name, Given::Input(ty)));
            };
            let constant = filled(&ty, value).map_err(|error| error.within(format_args!("input {}", quoted(name))))?;
            Ok((name, Given::Constant(constant)))
        };
        inputs.into_iter().map(given).collect()
    }
}

fn noted(name: &str, value: &Tensor) -> String {
    let numbers: Vec<_> = value.to_f64().iter().map(f64::to_string).collect();
    format!("{}={}", printable(name), numbers.join(","))
}

/// `value` as a tensor of type `ty`. A single number takes each free size as 1.
fn filled(ty: &TensorType, value: &Tensor) -> Result<Tensor> {
    let converted = value.converted(ty.elem.clone())?;
    if !ty.elem.is_float() && !ty.elem.is_quantized() && converted.to_f64() != value.to_f64() {
        return Err(Error::options(format!("it holds {}, which the value does not fit", ty.elem.summary())));
    }
    let mut shape: Vec<_> = ty.shape.iter().map(|dim| dim.fixed().unwrap_or(1)).collect();
    ty.with_shape(&shape).check()?;
    if value.len() == 1 {
        return Ok(converted.reshaped(&[])?.broadcast_to(&shape)?);
    }
    if converted.ty().is_compatible(ty) {
        return Ok(converted);
    }
    if let [free] = (0..ty.rank()).filter(|&axis| ty.shape[axis].fixed().is_none()).collect::<Vec<_>>()[..] {
        shape[free] = value.len() / shape.iter().product::<usize>().max(1);
    }
    converted.reshaped(&shape).map_err(|_| {
        Error::options(format!("it is {}, which {} numbers do not fill", ty.shape_text(), value.len()))
            .with_help("give one number, or one for each element")
    })
}

fn fix_shape(name: &str, ty: &mut TensorType, dims: &[Dim], symbols: &mut HashMap<String, Dim>) -> Result<()> {
    let given = ty.with_shape(dims);
    if !ty.is_compatible(&given) {
        let (name, own, given) = (quoted(name), ty.shape_text(), given.shape_text());
        return Err(Error::options(format!("input {name} is {own}, so it cannot be given the shape {given}")));
    }
    for (own, given) in ty.shape.iter_mut().zip(dims).filter(|(_, given)| **given != Dim::UNKNOWN) {
        symbols.extend(own.as_symbol().map(|symbol| (symbol.to_owned(), given.clone())));
        *own = given.clone();
    }
    Ok(())
}
