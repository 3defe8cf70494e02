//! From a graph to a TFLite file: first rewritten into what TFLite has, then written operator by operator.

mod arena;
mod batch;
mod emit;
mod kernels;
mod legalize;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::path::Path;

use batch::{Obstacle, PROBES};
use indexmap::IndexSet;
use kernels::Runtime;
use qcc_ir::ops::UnaryKind;
use qcc_ir::{Binding, Clamp, Graph, Grid, OpError, Storage, settings::Rules};

use super::file::fields::activation;
use super::file::{Draft, File, NOTES_KEY, archive};
use super::source::{SOURCE_KEY, Source};
use crate::{MICRO_TARGET, Warn};
use qcc_ir::diagnostic::{Error, ErrorKind, Result, quoted};

/// The keys of a graph's metadata for the target that it was quantized for, and for the memory that TFLite Micro needs.
const TARGET_KEY: &str = "target";
const ARENA_KEY: &str = "arena_bytes";

/// The activations that TFLite fuses, with their codes.
const ACTIVATIONS: [(Clamp, u8); 4] = [
    (Clamp::NONE, activation::NONE),
    (Clamp::RELU, activation::RELU),
    (Clamp::RELU6, activation::RELU6),
    (Clamp { min: -1.0, max: 1.0 }, activation::RELU_N1_TO_1),
];

/// What TFLite's int8 kernels ask of a model.
pub fn rules() -> Rules {
    let names = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect();
    let fixed = |name: &str| Some((name.to_owned(), fixed_grid(name, Storage::I8)?));
    let mut rules = Rules::default();
    rules.activation_bits = vec![8];
    rules.mixed_widths = false;
    rules.signed_activations = Some(true);
    rules.symmetric_weights = true;
    rules.equal_grids = names(&["resize", "min", "max"]);
    rules.fixed_grids = ["softmax", "sigmoid", "tanh"].into_iter().filter_map(fixed).collect();
    rules.fused_activations = Some(ACTIVATIONS[1..].iter().map(|entry| entry.0).collect());
    rules.float_operators = names(&["layer_norm", "attention"]);
    rules
}

/// The only grid of this width that TFLite's kernel for the operator writes, if it has one.
fn fixed_grid(operator: &str, like: Storage) -> Option<Grid> {
    let is_centred = operator == UnaryKind::Tanh.name();
    if !is_centred && operator != "softmax" && operator != UnaryKind::Sigmoid.name() {
        return None;
    }
    let grid = match like.bits() {
        9.. => Grid::per_tensor(Storage::I16, 1.0 / 32768.0, 0),
        _ if is_centred => Grid::per_tensor(Storage::I8, 1.0 / 128.0, 0),
        _ => Grid::per_tensor(Storage::I8, 1.0 / 256.0, -128),
    };
    grid.and_then(|grid| grid.with_sign(like.is_signed())).ok()
}

pub fn bytes(graph: &Graph, warn: Warn<'_>) -> Result<Vec<u8>> {
    let is_for_micro = graph.metadata().get(TARGET_KEY).is_some_and(|target| target == MICRO_TARGET);
    let runtime = if is_for_micro { Runtime::Micro } else { Runtime::LiteRt };
    let source = Source::of(graph)?;
    // The model may be drafted several times, and a node may become several operators.
    let warnings = RefCell::new(IndexSet::new());
    let note = |warning| warnings.borrow_mut().extend([warning]);
    let mut draft = with_freest_batch(graph, runtime, &source, &note)?;
    if let Some(operator) = draft.operators.iter().find(|operator| draft.needs_newer_runtime(operator)) {
        let builtin = operator.builtin.name();
        note(format!("the file's {builtin} of 4-bit weights needs LiteRT; tflite-runtime 2.14 will not load it"));
    }
    source.restore(&mut draft, &note)?;
    warnings.take().into_iter().for_each(warn);

    let mut notes = graph.metadata().clone();
    notes.retain(|key, _| key != SOURCE_KEY && key != ARENA_KEY);
    if is_for_micro {
        notes.insert(ARENA_KEY.into(), arena::bytes_needed(&draft).to_string());
    }
    if !notes.is_empty() {
        draft.metadata.push((NOTES_KEY.into(), serde_json::Value::from_iter(notes).to_string().into_bytes()));
    }
    let mut bytes = draft.to_bytes()?;
    if let Some(files) = source.archive()? {
        bytes = archive::attached(bytes, &files)?;
    }
    Ok(bytes)
}

/// The size of the arena that a file states, if qcc wrote it for TFLite Micro.
pub fn arena_bytes(path: &Path) -> Option<u64> {
    let bytes = crate::constants::map(path).ok()?;
    let file = File::read((*bytes).as_ref()).ok()?;
    super::import::notes(&file).get(ARENA_KEY)?.parse().ok()
}

/// The file with a free batch if the graph has one and that can be kept, and else with a batch of 1.
fn with_freest_batch(graph: &Graph, runtime: Runtime, source: &Source, warn: Warn<'_>) -> Result<Draft> {
    let draft = |batch, warn: Warn<'_>| {
        let legal = legalize::legalized(&with_batch(graph, batch)?, runtime, warn)?;
        emit::draft(&legal, runtime, warn)
    };
    let is_free = graph.inputs().iter().any(|&input| graph.ty(input).fixed_shape().is_none());
    // TFLite Micro cannot resize an input.
    if !is_free || runtime == Runtime::Micro {
        return draft(1, warn);
    }
    with_batch(graph, 1)?;
    let freed = match PROBES.map(|batch| draft(batch, warn)) {
        [Ok(small), Ok(large)] => {
            check_batch_sizes(graph).and_then(|()| batch::freed(small, &large, source.computes_sizes))
        }
        [Err(error), _] | [_, Err(error)] => Err(Obstacle(error.node().unwrap_or_default().into())),
    };
    freed.or_else(|Obstacle(node)| {
        let fixed = draft(1, warn)?;
        let node = quoted(&node);
        warn(format!("the file's batch is fixed at 1, because node {node} needs to know it; --shape gives another"));
        Ok(fixed)
    })
}

/// A slice of the batch, such as its first 20, could look like all of it at both probes.
fn check_batch_sizes(graph: &Graph) -> Result<(), Obstacle> {
    for node in graph.live_order().into_iter().map(|id| &graph[id]) {
        if node.is::<qcc_ir::ops::Slice>() && node.ty().shape.iter().any(|dim| dim.parts().is_none()) {
            return Err(Obstacle(node.name().into()));
        }
    }
    Ok(())
}

/// The graph with this size for each input's first axis that is free. No other may be.
fn with_batch(graph: &Graph, batch: usize) -> Result<Graph> {
    let binding = |&input: &qcc_ir::Value| {
        let (name, ty) = (graph.value_name(input), graph.ty(input));
        let sizes = ty.shape.iter().enumerate().map(|(axis, dim)| dim.fixed().or((axis == 0).then_some(batch)));
        sizes.collect::<Option<_>>().map(Binding::Shape).ok_or_else(|| {
            let (name, shape) = (quoted(name), ty.shape_text());
            let message = format!("a TFLite file has fixed shapes but for its batch, and the input {name} is {shape}");
            Error::new(ErrorKind::Unsupported, message).with_help("give its sizes with --shape NAME=1x3x224x224")
        })
    };
    Ok(graph.specialised(&graph.inputs().iter().map(binding).collect::<Result<Vec<_>>>()?)?)
}

fn lacks(what: impl std::fmt::Display) -> Error {
    lacks_in(Runtime::LiteRt, what)
}

fn lacks_in(runtime: Runtime, what: impl std::fmt::Display) -> Error {
    let other_way = if runtime == Runtime::Micro { "try --target tflite" } else { "write the model as .onnx or .qcm" };
    Error::from(OpError::Unsupported(format!("writing {what} to {runtime}")))
        .with_help(format!("{other_way}, or keep the part before this node with --cut-at"))
}

/// Whether the grid's zero points lie mid-range, so that they are 0 when it is signed.
fn is_symmetric(grid: &Grid) -> bool {
    grid.with_sign(true).is_ok_and(|signed| signed.zero_points().iter().all(|&point| point == 0))
}
