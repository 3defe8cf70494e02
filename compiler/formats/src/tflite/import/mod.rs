//! From a TFLite file to a graph. Integer operators stay integer, and no weight changes value.

mod control;
mod custom;
mod detection;
mod elementwise;
mod extras;
mod layers;
mod lstm;
mod movement;
mod scattering;
mod selection;
mod site;
mod slicing;
mod table;
mod tensors;
mod variables;
mod windows;

use std::collections::{BTreeSet, HashMap, HashSet};

pub(super) use extras::notes;
use indexmap::{IndexMap, IndexSet};
use qcc_ir::limits::MAX_NODES;
use qcc_ir::{Dim, Graph, Value, nearest_names};
use site::Site;
use variables::{Changing, Variables};

use super::file::{Builtin, Code, File, OperatorEntry};
use crate::LoadOptions;
use crate::constants::SharedBytes;
use qcc_ir::diagnostic::{Error, ErrorKind, Result, quoted};

pub fn load(bytes: SharedBytes, options: &LoadOptions) -> Result<Graph> {
    let file = File::read((*bytes).as_ref())?;
    let outputs = chosen_outputs(&file, &options.cut_at)?;
    let wanted: Vec<_> = outputs.values().copied().collect();
    refuse_unsupported(&file, &wanted)?;
    let import = |free_batch| {
        let mut changing = Changing::new();
        let mut imported = 0;
        loop {
            let mut importer = Importer::new(&file, &bytes, imported);
            importer.add_inputs(options, free_batch)?;
            importer.variables.add_inputs(&mut importer.graph, &changing)?;
            let outcome = importer.add_operators(&file.operators, &wanted);
            if importer.variables.found.is_empty() {
                return outcome.and_then(|()| importer.finish(&outputs));
            }
            changing.extend(importer.variables.found);
            imported = importer.imported;
        }
    };
    // Some operators need every size, and then the batch keeps the size that the file stores.
    let has_free_batch = file.inputs.iter().any(|&index| file.tensors[index].free_shape.first() == Some(&-1));
    let mut source = extras::source(&file, (*bytes).as_ref())?;
    let mut graph = match import(true) {
        Err(_) if has_free_batch => {
            source.has_lost_batch = true;
            import(false)?
        }
        imported => imported?,
    };
    graph.metadata_mut().extend(notes(&file));
    source.store_in(&mut graph);
    graph.remove_unused_inputs(|_| !options.cut_at.is_empty());
    Ok(graph)
}

/// The name and the tensor of each output. A cut may give a tensor's whole name, or its node's.
fn chosen_outputs(file: &File<'_>, cut_at: &[String]) -> Result<IndexMap<String, usize>> {
    if cut_at.is_empty() {
        let outputs: IndexSet<_> = file.outputs.iter().copied().collect();
        let named: IndexMap<_, _> = outputs.iter().map(|&index| (tensors::name(file, index), index)).collect();
        return (named.len() == outputs.len())
            .then_some(named)
            .ok_or_else(|| site::invalid("two outputs have one name"));
    }
    let computed = file.operators.iter().flat_map(|entry| &entry.outputs);
    let mut known: IndexMap<_, _> = computed.map(|&index| (tensors::node_name(file, index), index)).collect();
    // A name in the first subgraph wins over the same in another.
    known.extend((0..file.tensors.len()).rev().map(|index| (tensors::name(file, index), index)));
    let find = |wanted: &String| match known.get(wanted) {
        Some(&index) => Ok((wanted.clone(), index)),
        None => Err(Error::options(format!("there is no tensor {} to cut at", quoted(wanted)))
            .with_help(format!("the nearest names are {}", nearest_names(wanted, known.keys().map(String::as_str))))),
    };
    cut_at.iter().map(find).collect()
}

/// A file lists its operators in the order in which they run.
fn operators_needed_for<'a>(
    operators: &'a [OperatorEntry<'a>],
    outputs: &[usize],
    has_variables: bool,
) -> Vec<&'a OperatorEntry<'a>> {
    use Builtin::{ASSIGN_VARIABLE, CALL_ONCE, IF, WHILE};
    let mut read: HashSet<_> = outputs.iter().copied().collect();
    let mut needed = Vec::new();
    for entry in operators.iter().rev() {
        let may_assign = matches!(entry.code, Code::Builtin(ASSIGN_VARIABLE | CALL_ONCE))
            || (has_variables && matches!(entry.code, Code::Builtin(IF | WHILE)));
        if may_assign || entry.outputs.iter().any(|index| read.contains(index)) {
            read.extend(entry.inputs.iter().flatten());
            needed.push(entry);
        }
    }
    needed.reverse();
    needed
}

/// An operator as messages name it.
fn described(code: &Code) -> String {
    match code {
        Code::Builtin(builtin) => builtin.name().into(),
        Code::Custom(name) => format!("the custom operator {}", quoted(name)),
        Code::Unknown(code) => format!("the operator with code {code}"),
    }
}

/// The operators of every subgraph.
fn all_operators<'a>(file: &'a File<'a>) -> impl Iterator<Item = &'a OperatorEntry<'a>> {
    file.operators.iter().chain(file.subgraphs.values().flat_map(|subgraph| &subgraph.operators))
}

fn has_variables(file: &File<'_>) -> bool {
    all_operators(file).any(|entry| matches!(entry.code, Code::Builtin(Builtin::VAR_HANDLE)))
}

/// Lists what the first subgraph lacks. What another lacks is refused when an operator calls it.
fn refuse_unsupported(file: &File<'_>, outputs: &[usize]) -> Result<()> {
    const MOST_SHOWN: usize = 12;
    let operators = operators_needed_for(&file.operators, outputs, has_variables(file));
    let lacking = |entry: &OperatorEntry<'_>| table::importer(&entry.code).is_none().then(|| described(&entry.code));
    let Some(first) = operators.iter().find(|entry| lacking(entry).is_some()) else { return Ok(()) };
    let kinds: BTreeSet<_> = operators.iter().filter_map(|entry| lacking(entry)).collect();
    let kinds = kinds.into_iter().take(MOST_SHOWN).collect::<Vec<_>>().join(", ");
    let error = Error::new(ErrorKind::Unsupported, format!("qcc cannot import {kinds} from TFLite"));
    let error = error.at_node(tensors::node_name(file, first.outputs[0]));
    let computed = first.inputs.iter().flatten().filter(|&&index| file.tensors[index].data.is_empty());
    let cut: IndexMap<_, _> =
        computed.take(MOST_SHOWN).map(|&index| (tensors::node_name(file, index), index)).collect();
    let weight_bytes = |operators: &[&OperatorEntry<'_>]| -> usize {
        let read: HashSet<_> = operators.iter().flat_map(|entry| entry.inputs.iter().flatten()).collect();
        read.into_iter().map(|&index| file.tensors[index].data.len()).sum()
    };
    let kept = operators_needed_for(&file.operators, &Vec::from_iter(cut.values().copied()), false);
    if 2 * weight_bytes(&kept) < weight_bytes(&operators) {
        return Err(error.with_help("convert the model without these"));
    }
    let names: Vec<_> = cut.into_keys().collect();
    if names.is_empty() {
        return Err(error.with_help("--cut-at NAMES keeps the model up to the tensors that you name"));
    }
    Err(error.with_help(format!("keep the model up to this operator with --cut-at {}", quoted(&names.join(",")))))
}

struct Importer<'a> {
    file: &'a File<'a>,
    bytes: &'a SharedBytes,
    graph: Graph,
    /// By the tensor's index in the file.
    values: HashMap<usize, Value>,
    /// The tensors that `QUANTIZE` reads or writes. Among 32-bit ones, only these have a scale that means a grid.
    requantized: HashSet<usize>,
    has_variables: bool,
    variables: Variables,
    /// The numbers of the subgraphs that are being imported, the outermost first.
    callers: Vec<i32>,
    /// How many operators have been imported. Subgraphs that call each other can stand for vastly many.
    imported: usize,
}

impl<'a> Importer<'a> {
    fn new(file: &'a File<'a>, bytes: &'a SharedBytes, imported: usize) -> Self {
        let conversions = all_operators(file).filter(|entry| matches!(entry.code, Code::Builtin(Builtin::QUANTIZE)));
        let requantized = conversions.flat_map(|entry| entry.inputs.iter().flatten().chain(&entry.outputs));
        Self {
            file,
            bytes,
            graph: Graph::new(),
            values: HashMap::new(),
            requantized: requantized.copied().collect(),
            has_variables: has_variables(file),
            variables: Variables::default(),
            callers: Vec::new(),
            imported,
        }
    }

    /// Imports those of a subgraph's operators that the tensors `outputs` need.
    fn add_operators(&mut self, operators: &'a [OperatorEntry<'a>], outputs: &[usize]) -> Result<()> {
        self.imported += operators.len().max(1);
        if self.imported > MAX_NODES {
            return Err(site::invalid(format!("with its subgraphs, the model is past the limit of {MAX_NODES} nodes")));
        }
        let needed = operators_needed_for(operators, outputs, self.has_variables);
        needed.into_iter().try_for_each(|entry| Site::import(self, entry))
    }

    fn add_inputs(&mut self, options: &LoadOptions, free_batch: bool) -> Result<()> {
        for (position, &index) in self.file.inputs.iter().enumerate() {
            let (entry, name) = (&self.file.tensors[index], tensors::name(self.file, index));
            let mut ty = self.stored_type(index)?;
            let given = options.shapes.iter().find(|(input, shape)| *input == name && shape.len() == ty.rank());
            for (axis, (dim, _)) in
                ty.shape.iter_mut().zip(&entry.free_shape).enumerate().filter(|(_, pair)| *pair.1 < 0)
            {
                match given.and_then(|(_, shape)| shape[axis].fixed()) {
                    Some(size) => *dim = size.into(),
                    None if axis > 0 => *dim = Dim::symbol(&format!("input{position}_axis{axis}")),
                    None if free_batch => *dim = Dim::symbol("batch"),
                    None => {}
                }
            }
            let value = self.graph.add_input(&name, ty)?;
            self.values.insert(index, value);
        }
        Ok(())
    }

    fn finish(mut self, outputs: &IndexMap<String, usize>) -> Result<Graph> {
        if outputs.is_empty() {
            return Err(Error::new(ErrorKind::Model, "the model has no outputs"));
        }
        for (name, &index) in outputs {
            let value = self.value(index)?;
            self.graph.add_output(name, value);
        }
        self.variables.add_outputs(&mut self.graph)?;
        self.graph.remove_dead();
        self.graph.verify()?;
        Ok(self.graph)
    }
}

/// The names of the built-in operators that are read.
pub fn operator_names() -> Vec<String> {
    let read = Builtin::ALL.iter().filter(|&&builtin| table::importer(&Code::Builtin(builtin)).is_some());
    read.map(|builtin| builtin.name().into()).collect()
}

/// The names of the custom operators that are read.
pub fn custom_operator_names() -> Vec<String> {
    custom::OPERATORS.iter().map(|&(name, _)| name.into()).collect()
}
