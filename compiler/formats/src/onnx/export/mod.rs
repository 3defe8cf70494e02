//! Writing a graph as an ONNX model. Integer operators become their float ones between `DequantizeLinear` and
//! `QuantizeLinear`, the form that runtimes fuse.

mod arithmetic;
pub(super) mod compressed;
mod control;
mod custom;
mod draft;
mod gates;
mod layers;
mod movement;
mod pools;
mod prepare;
mod recurrent;
mod saturation;
mod selection;
mod signs;
mod site;
mod small_integers;
pub(crate) mod tensorrt;
mod writer;

use std::cell::RefCell;
use std::io::Write;
use std::path::Path;

use draft::{Draft, port};
use prost::Message;
use qcc_ir::ops::{Constant, Dequantize, Input, Quantize, Requantize};
use qcc_ir::settings::Rules;
use qcc_ir::{Graph, Node, OpError, Operator};
use site::Site;
use writer::{Runtime, Writer, natural};

use super::{metadata, proto};
use crate::files::{resolved, write_atomically, write_atomically_with};
use qcc_ir::diagnostic::{Error, ErrorKind, Result, quoted};

/// The operator set and file version that are written, and those for a model that needs something newer.
const VERSIONS: [(i64, i64); 2] = [(17, 8), (21, 10)];
/// Protobuf readers refuse a larger message.
const MAX_FILE_BYTES: usize = i32::MAX as usize;
/// The metadata key which says that the user gave up the target's limit on weights.
pub const FULL_RANGE_KEY: &str = "full_range_weights";

/// What ONNX Runtime asks of a model, to run it exactly and in integers.
pub(crate) fn rules() -> Rules {
    let mut rules = Rules::default();
    rules.required_limit = Some(saturation::LIMIT);
    // It has no 16-bit kernels, so widening the last layers would run them in float.
    rules.mixed_widths = false;
    rules
}

type Emit<'a> = Box<dyn Fn(&Site) -> writer::Result<()> + 'a>;

fn by<T: Operator>(node: &Node, emit: fn(&Site, &T) -> writer::Result<()>) -> Option<Emit<'_>> {
    let op = node.op_as::<T>()?;
    Some(Box::new(move |site| emit(site, op)))
}

/// What writes a node, if ONNX has its operator.
fn emitter(node: &Node) -> Option<Emit<'_>> {
    macro_rules! first_of {
        ($($emit:expr),+ $(,)?) => { None$(.or_else(|| by(node, $emit)))+ };
    }
    if let Some(name) = node.op().onnx_name() {
        return Some(Box::new(move |site| custom::node(site, name)));
    }
    first_of!(
        |_, _: &Input| Ok(()),
        |_, _: &Constant| Ok(()),
        |_, _: &Dequantize| Ok(()),
        |site, _: &Quantize| arithmetic::to_grid(site),
        |site, _: &Requantize| arithmetic::to_grid(site),
        arithmetic::arg_extreme,
        arithmetic::binary,
        arithmetic::cast,
        arithmetic::clip,
        arithmetic::cumulative,
        arithmetic::range,
        arithmetic::reduce,
        arithmetic::reinterpret,
        arithmetic::select,
        arithmetic::softmax,
        arithmetic::top_k,
        arithmetic::unary,
        compressed::block_matmul,
        compressed::dynamic_matmul,
        control::branch,
        control::repeat,
        layers::avg_pool,
        layers::batch_norm,
        layers::conv,
        layers::conv_transpose,
        layers::grid_sample,
        layers::layer_norm,
        layers::matmul,
        layers::max_pool,
        layers::resize,
        movement::concat,
        movement::deferred,
        movement::expand,
        movement::gather,
        movement::gather_elements,
        movement::gather_nd,
        movement::pad,
        movement::reshape,
        movement::scatter,
        movement::shape,
        movement::slice,
        movement::transpose,
        recurrent::recurrent,
        selection::non_zero,
        selection::random,
        selection::roi_align,
        selection::suppress,
        selection::unique,
    )
}

pub(crate) fn save(graph: &Graph, path: &Path) -> Result<()> {
    let mut model = message(graph)?;
    if model.encoded_len() > MAX_FILE_BYTES {
        move_weights_out(&mut model, path)?;
    }
    write_atomically(path, &model.encode_to_vec())
}

pub(crate) fn bytes(graph: &Graph) -> Result<Vec<u8>> {
    let model = message(graph)?;
    if model.encoded_len() > MAX_FILE_BYTES {
        return Err(Error::new(ErrorKind::Unsupported, "one ONNX file holds at most 2 GB, and this model is larger")
            .with_help("save it to a path, so that the weights can lie beside it, or choose .qcm"));
    }
    Ok(model.encode_to_vec())
}

fn message(graph: &Graph) -> Result<proto::Model> {
    let graph = legalized_with_bodies(graph).map_err(refusal)?;
    let mut model = match write(&graph, VERSIONS[0])? {
        Some(model) => model,
        None => write(&graph, VERSIONS[1])?.expect("nothing needs a later operator set"),
    };
    metadata::write(&graph, &mut model);
    Ok(model)
}

fn runtime_of(graph: &Graph) -> Runtime {
    if graph.metadata().get("target").is_some_and(|target| target == tensorrt::TARGET) {
        Runtime::TensorRt
    } else if graph.metadata().contains_key(FULL_RANGE_KEY) {
        Runtime::FullRange
    } else {
        Runtime::Any
    }
}

fn legalized_with_bodies(graph: &Graph) -> Result<Graph, qcc_ir::Error> {
    let legal = legalized(&*graph.flattened()?)?;
    Ok(if legal.is_flat() { legal.nested()?.into_owned() } else { legal })
}

/// The graph in the operators and types that its runtime runs well.
fn legalized(graph: &Graph) -> Result<Graph, qcc_ir::Error> {
    let graph = match runtime_of(graph) {
        Runtime::TensorRt => prepare::prepared(&tensorrt::without_dynamic_layers(graph)?)?,
        _ => prepare::prepared(graph)?,
    };
    let graph = match runtime_of(&graph) {
        Runtime::TensorRt => return tensorrt::with_pairs_placed(&graph),
        // Runtimes that want zero points of 0 have their own activations, and a gate's grid would not be symmetric.
        Runtime::FullRange if signs::is_symmetric(&graph) => {
            return pools::with_portable_pools(&signs::with_activations(&graph, true)?);
        }
        Runtime::FullRange => graph,
        // On x86, ONNX Runtime has integer kernels only for `uint8` activations, and runs most `int8` ones in float.
        Runtime::Any => signs::with_activations(&graph, false)?,
    };
    gates::with_integer_gates(&pools::with_portable_pools(&graph)?)
}

/// The model, unless it needs a later operator set.
fn write(graph: &Graph, (opset, ir_version): (i64, i64)) -> Result<Option<proto::Model>> {
    let inputs = graph.inputs().iter().map(|&input| port(graph.value_name(input), graph.ty(input)));
    let outputs = graph.outputs().iter().map(|output| port(&output.name, graph.ty(output.value)));
    let draft = RefCell::new(Draft::new(inputs.collect(), outputs.collect()));
    let writer = Writer::new(graph, &draft, opset, runtime_of(graph));
    for &input in graph.inputs() {
        let name = graph.value_name(input);
        if graph.outputs().iter().any(|output| output.name == name && output.value != input) {
            let message = format!("an input and an output are both called {}, which ONNX forbids", quoted(name));
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        writer.define(input, name.into(), natural(graph.ty(input).rank()));
    }
    let results = write_nodes(&writer).map_err(refusal)?;
    let needed_opset = writer.needed_opset.get();
    let draft = draft.into_inner();
    Ok((needed_opset <= opset).then(|| proto::Model {
        ir_version,
        producer_name: "qcc".into(),
        producer_version: env!("CARGO_PKG_VERSION").into(),
        opset_import: draft.opsets(opset),
        graph: Some(draft.finish(&results)),
        ..proto::Model::default()
    }))
}

/// Writes a graph whose inputs are defined, and returns the tensors of its outputs.
fn write_nodes(writer: &Writer<'_>) -> Result<Vec<String>, qcc_ir::Error> {
    let graph = writer.graph;
    for id in graph.live_order().into_iter().filter(|id| !writer.waits_for_reader(id.value())) {
        let (node, first) = (&graph[id], writer.draft.borrow().node_count());
        let emit = emitter(node).ok_or_else(|| OpError::Unsupported(format!("`{}`", node.op().name())));
        emit.and_then(|emit| emit(&Site::new(writer, id))).map_err(|cause| cause.at(node.name()))?;
        writer.draft.borrow_mut().name_nodes(first, node.name());
    }
    let result = |output: &qcc_ir::Output| {
        writer.stored(output.value, &natural(graph.ty(output.value).rank())).map_err(|cause| cause.at(&output.name))
    };
    graph.outputs().iter().map(result).collect()
}

fn refusal(fault: qcc_ir::Error) -> Error {
    match fault.cause() {
        OpError::Unsupported(what) => Error::new(ErrorKind::Unsupported, format!("{what} cannot be written to ONNX"))
            .at_node(fault.node())
            .with_help("write the model as .qcm, or keep the part before this node with --cut-at"),
        _ => fault.into(),
    }
}

/// Writes the large weights to a file beside `path`. It is named by its checksum, so an older model keeps its own.
fn move_weights_out(model: &mut proto::Model, path: &Path) -> Result<()> {
    const ALIGNMENT: usize = 4096;
    let tensors = model.graph.iter_mut().flat_map(|graph| &mut graph.initializer);
    let large: Vec<_> = tensors
        .filter_map(|tensor| Some((tensor.raw_data.take_if(|bytes| bytes.len() >= ALIGNMENT)?, tensor)))
        .collect();
    let mut checksum = crc32fast::Hasher::new();
    large.iter().for_each(|(bytes, _)| checksum.update(bytes));
    let beside = resolved(path).with_extension(format!("{:08x}.data", checksum.finalize()));
    let location = beside.file_name().unwrap_or_default().to_string_lossy();
    write_atomically_with(&beside, |out| {
        let mut offset = 0;
        for (bytes, tensor) in large {
            let entries = [
                ("location", location.to_string()),
                ("offset", offset.to_string()),
                ("length", bytes.len().to_string()),
            ];
            tensor.external_data = entries.map(|(key, value)| proto::Entry { key: key.into(), value }).into();
            tensor.data_location = 1;
            out.write_all(&bytes)?;
            out.write_all(&[0; ALIGNMENT][..bytes.len().next_multiple_of(ALIGNMENT) - bytes.len()])?;
            offset += bytes.len().next_multiple_of(ALIGNMENT);
        }
        Ok(())
    })
}
