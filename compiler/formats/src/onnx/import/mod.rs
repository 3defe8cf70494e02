//! Reading an ONNX model into a graph.

mod builder;
mod control;
mod custom;
mod deferred;
mod functions;
mod node;
mod ops;
mod order;
mod ports;
mod prefixes;
mod refusal;
mod scales;
mod shaping;
mod source;

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use builder::Builder;
use custom::CustomOperators;
pub use deferred::Deferred;
use functions::Opsets;
use indexmap::IndexMap;
use node::Node;
pub use ops::operator_names;
use order::name_of;
use qcc_ir::ops::{Cast, Input};
use qcc_ir::{DType, Graph, OpError, Registry, Value, nearest_names};
use refusal::Refusals;
use source::Source;
pub(crate) use source::external_files;

use super::{elements, metadata, proto};
use crate::constants::Origin;
use crate::load_options::{FIXED_KEY, Given, LoadOptions};
use qcc_ir::diagnostic::{Error, ErrorKind, Result, quoted};

/// Reads a model, up to the tensors that `options` cut it at.
pub(crate) fn load(origin: Origin<'_>, options: &LoadOptions, registry: &Registry) -> Result<Graph> {
    let (source, mut model) = Source::open(origin)?;
    let Some(mut body) = model.graph.take().filter(|body| !body.output.is_empty()) else {
        return Err(Error::new(ErrorKind::Model, "this file has no graph with outputs: it is truncated, or not ONNX"));
    };
    if model.opset_import.is_empty() {
        return Err(Error::new(ErrorKind::Model, "this file names no operator set, so it is truncated or damaged"));
    }
    if !body.sparse_initializer.is_empty() {
        return Err(Error::new(ErrorKind::Unsupported, "sparse weights are not supported"));
    }
    let custom = CustomOperators::new(registry);
    let opsets = functions::inline(&mut body, &model, &custom)?;
    let mut importer = Importer {
        builder: Builder::default(),
        source: &source,
        custom,
        opsets,
        weights: HashMap::new(),
        values: HashMap::new(),
        stated_ranks: HashMap::new(),
        scopes: Vec::new(),
        has_given_inputs: options.changes_inputs(),
        has_misfit: false,
        refusals: Refusals::default(),
    };
    let outputs = output_names(&body, &options.cut_at)?;
    importer.add_inputs(&body, options, metadata::own_entry(&model, FIXED_KEY).unwrap_or_default())?;
    let values = importer.add_graph(&body, &outputs)?;
    let stated: HashMap<_, _> = body.output.iter().filter_map(|port| Some((&*port.name, port.elem_type()?))).collect();
    for (name, value) in outputs.iter().zip(&values) {
        if stated.get(name) == Some(&elements::BFLOAT16) {
            importer.refusals.add("an output of the element type bfloat16".into(), name);
        } else if value.is_some_and(|value| importer.builder.is_sequence(value)) {
            importer.refusals.add("an output that is a sequence".into(), name);
        }
    }
    importer.refusals.into_result(&body)?;

    let mut graph = importer.builder.finish();
    for (name, value) in outputs.into_iter().zip(values.into_iter().flatten()) {
        let is_half = stated.get(name) == Some(&elements::code(DType::F16));
        let value = if is_half { graph.add_as(name, Cast, &[value], DType::F16)? } else { value };
        graph.add_output(name, value);
    }
    graph.remove_dead();
    graph.remove_unused_inputs(|_| !options.cut_at.is_empty());
    let mut graph = ports::with_quantized_inputs(graph)?;
    metadata::read(&model, &body, &mut graph);
    options.note_values(&mut graph);
    graph.verify()?;
    Ok(graph)
}

fn output_names<'a>(body: &'a proto::Graph, cut_at: &'a [String]) -> Result<Vec<&'a str>> {
    let tensors = || body.node.iter().flat_map(|node| &node.output).chain(body.input.iter().map(|input| &input.name));
    if let Some(name) = cut_at.iter().find(|&name| !tensors().any(|tensor| tensor == name)) {
        return Err(Error::options(format!("there is no tensor {} to cut at", quoted(name)))
            .with_help(format!("the nearest names are {}", nearest_names(name, tensors().map(String::as_str)))));
    }
    let own = body.output.iter().map(|output| &output.name).filter(|_| cut_at.is_empty());
    Ok(own.chain(cut_at).map(String::as_str).collect::<indexmap::IndexSet<_>>().into_iter().collect())
}

struct Importer<'a> {
    builder: Builder,
    source: &'a Source,
    custom: CustomOperators<'a>,
    opsets: Opsets,
    /// Decoded when first read.
    weights: HashMap<&'a str, &'a proto::Tensor>,
    values: HashMap<&'a str, Defined>,
    stated_ranks: HashMap<&'a str, usize>,
    /// The bodies around the present node, the outermost first.
    scopes: Vec<control::Scope>,
    /// Whether the user gave shapes or values for inputs.
    has_given_inputs: bool,
    /// Whether an operator has refused its operands, as against the file being damaged.
    has_misfit: bool,
    refusals: Refusals,
}

/// What a tensor's name stands for.
#[derive(Clone, Copy, Default)]
struct Defined {
    /// `None` for a tensor that depends on something refused.
    value: Option<Value>,
    /// How many bodies lie around its node.
    depth: usize,
}

impl<'a> Importer<'a> {
    /// Adds the inputs as `options` change them, so that a size or a value that they give can decide what follows.
    fn add_inputs(&mut self, body: &'a proto::Graph, options: &LoadOptions, fixed: &str) -> Result<()> {
        let weights: HashSet<_> = body.initializer.iter().map(|tensor| &tensor.name).collect();
        let mut types = IndexMap::new();
        for input in body.input.iter().filter(|input| !weights.contains(&input.name)) {
            let given = options.shapes.iter().find(|(name, _)| *name == input.name).map(|(_, shape)| &shape[..]);
            if self.values.insert(&input.name, Defined::default()).is_some() {
                return Err(Error::new(ErrorKind::Model, format!("two inputs are called {}", quoted(&input.name))));
            }
            if let Some(ty) = self.unless_refused(ports::input_type(input, given), &input.name, "")? {
                types.insert(input.name.as_str(), ty);
            }
        }
        ports::part_vague_names(&mut types, |name| options.shapes.iter().any(|(given, _)| given == name));
        for (name, given) in options.inputs(types, fixed)? {
            let value = match given {
                Given::Input(ty) => self.builder.input(name, ty),
                Given::Constant(tensor) => self.builder.fixed_input(name, &tensor),
            };
            let value = self.unless_refused(value, name, "")?;
            self.values.insert(name, Defined { value, depth: 0 });
        }
        Ok(())
    }

    /// Notes what is not supported and goes on, so that one error can list it all. Any other fault ends the import.
    fn unless_refused<T>(&mut self, result: Result<T, OpError>, name: &str, op_type: &str) -> Result<Option<T>> {
        match result {
            Ok(value) => Ok(Some(value)),
            Err(OpError::Unsupported(what)) => {
                self.refusals.add(if op_type.is_empty() { what } else { format!("{op_type} with {what}") }, name);
                Ok(None)
            }
            Err(cause) if op_type.is_empty() => Err(Error::new(ErrorKind::Model, cause).at_node(name)),
            Err(cause) => {
                self.has_misfit = op_type != "Constant";
                Err(Error::new(ErrorKind::Model, format!("{op_type}: {cause}")).at_node(name))
            }
        }
    }

    fn add_graph(&mut self, body: &'a proto::Graph, outputs: &[&'a str]) -> Result<Vec<Option<Value>>> {
        self.weights.extend(body.initializer.iter().map(|tensor| (tensor.name.as_str(), tensor)));
        let stated = body.value_info.iter().chain(&body.output);
        self.stated_ranks.extend(stated.filter_map(|info| Some((info.name.as_str(), info.dims()?.len()))));
        let nodes = order::needed(&body.node, outputs)?;
        let read: HashSet<_> =
            nodes.iter().flat_map(|node| order::reads(node)).chain(outputs.iter().copied()).collect();
        for node in nodes {
            let results = self.add_node(node, &read)?.unwrap_or_default();
            for (index, name) in node.output.iter().enumerate() {
                self.values.insert(name, Defined { value: results.get(index).copied(), depth: self.scopes.len() });
            }
        }
        outputs.iter().map(|name| self.value(name, name)).collect()
    }

    fn value(&mut self, name: &'a str, reader: &str) -> Result<Option<Value>> {
        if let Some(&Defined { value, depth }) = self.values.get(name) {
            let Some(mut value) = value else { return Ok(None) };
            for scope in &mut self.scopes[depth..] {
                value = match scope.entered.entry(value) {
                    Entry::Occupied(entered) => *entered.get(),
                    Entry::Vacant(slot) => *slot.insert(self.builder.enter(scope.start, value)?),
                };
            }
            return Ok(Some(value));
        }
        let Some(stored) = self.weights.get(name) else {
            let message = format!("it reads the tensor {}, which nothing defines", quoted(name));
            return Err(Error::new(ErrorKind::Model, message).at_node(reader));
        };
        let value = self.source.tensor(stored).map(|tensor| self.builder.named_constant(name, tensor));
        let value = self.unless_refused(value, reader, "")?;
        self.values.insert(name, Defined { value, depth: 0 });
        Ok(value)
    }

    /// The node's results, unless it is refused or depends on something that was.
    fn add_node(&mut self, source: &'a proto::Node, read: &HashSet<&str>) -> Result<Option<Vec<Value>>> {
        let (name, op_type) = (name_of(source), ops::full_name(source));
        let (mut inputs, mut is_reachable) = (Vec::new(), true);
        for input in &source.input {
            let value = if input.is_empty() { None } else { self.value(input, name)? };
            is_reachable &= input.is_empty() || value.is_some();
            inputs.push(value);
        }
        let wanted = source.output.iter().map(|output| read.contains(output.as_str())).collect();
        let mut node = Node::new(&self.builder, self.source, source, self.opsets.of(source), inputs.clone(), wanted);
        node.step = self.step();
        let is_control = control::OPERATORS.contains(&op_type.as_str());
        let results = match (self.custom.find(source), ops::find(source)) {
            (None, None) if !is_control => self.unless_refused(Err(OpError::Unsupported(op_type)), name, "")?,
            _ if !is_reachable => return Ok(None),
            (None, None) => self.add_control(source, &inputs)?,
            (Some(op), _) => self.unless_refused(node.import(|n| custom::import(n, op)), name, &op_type)?,
            (None, Some(handler)) => self.unless_refused(node.import(|n| handler.call(n)), name, &op_type)?,
        };
        // Only the main graph's tensors can be cut at.
        let is_frontier = results.is_none() && is_reachable && self.scopes.is_empty();
        for (input, value) in source.input.iter().zip(inputs).filter(|_| is_frontier) {
            let graph = self.builder.graph();
            if value.is_some_and(|value| graph.constant(value).is_none() && !graph[value.node()].is::<Input>()) {
                self.refusals.suggest_cut(input);
            }
        }
        Ok(results)
    }
}
