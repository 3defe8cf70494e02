//! State: the outputs that return as inputs.

use qcc_formats::STATE_KEY;
use qcc_ir::diagnostic::{Error, Result, listed, quoted};
use qcc_ir::ops::{Cast, Concat, Dequantize, Expand, Gather, Quantize, Requantize, Reshape, Transpose};
use qcc_ir::{Graph, NodeId, Value};

use super::Model;

/// The axis of time in the caches of `GroupQueryAttention`.
const PICKED_AXIS: usize = 2;

/// An output that returns as an input, by their positions.
#[derive(Clone, Debug)]
pub(crate) struct StatePair {
    pub output: usize,
    pub input: usize,
    /// Whether the user or the file named it. Otherwise it is a cache that was found.
    pub is_declared: bool,
    pub cache: Option<Cache>,
}

/// State that each run only lengthens, as the keys and values of attention are.
#[derive(Clone, Debug)]
pub(crate) struct Cache {
    /// The longer state, as the model's layers read it.
    pub joined: Value,
    /// What a run adds.
    pub new: Value,
    /// Its axis of time. It differs from `axis` only by an axis of size 1.
    pub new_axis: usize,
    /// The axis of `joined` that grows.
    pub axis: usize,
    /// For each axis of `joined`, the input's.
    pub input_axes: Vec<usize>,
}

impl Cache {
    /// The axis of the input that grows.
    pub fn input_axis(&self) -> usize {
        self.input_axes[self.axis]
    }
}

impl Model {
    /// The model with these `(output, input)` pairs as state, besides any that it has. A saved file keeps them.
    ///
    /// A key-value cache needs no pair: it is found in the graph.
    pub fn with_state(&self, pairs: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) -> Result<Self> {
        let pairs: Vec<(String, String)> = pairs.into_iter().map(|(out, input)| (out.into(), input.into())).collect();
        let mut model = self.clone();
        if pairs.is_empty() {
            return Ok(model);
        }
        let mut all = declared(&self.graph);
        all.retain(|(_, own)| pairs.iter().all(|(_, input)| input != own));
        for (output, input) in pairs {
            positions(&self.graph, &output, &input).map_err(|error| self.blame(error))?;
            if all.iter().any(|(_, other)| *other == input) {
                return Err(self.blame(Error::options("two outputs return as the same input")));
            }
            all.push((output, input));
        }
        model.graph.metadata_mut().insert(STATE_KEY.into(), serde_json::to_string(&all).map_err(Error::options)?);
        Ok(model)
    }

    /// Each `(output, input)` pair that a [`Stream`](crate::Stream) carries from run to run, in the inputs' order.
    pub fn state(&self) -> Vec<(String, String)> {
        let graph = &self.graph;
        let names = |pair: StatePair| {
            (graph.outputs()[pair.output].name.clone(), graph.value_name(graph.inputs()[pair.input]).to_owned())
        };
        state_pairs(graph).into_iter().map(names).collect()
    }
}

/// The pairs that the graph's metadata names. One whose ends have been cut off is no longer state.
pub(crate) fn declared(graph: &Graph) -> Vec<(String, String)> {
    let note = graph.metadata().get(STATE_KEY);
    let mut pairs: Vec<(String, String)> = note.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    pairs.retain(|(output, input)| positions(graph, output, input).is_ok());
    pairs
}

/// The positions of an output and of the input that it returns as.
pub(crate) fn positions(graph: &Graph, output: &str, input: &str) -> Result<[usize; 2]> {
    let find = |names: Vec<&str>, name: &str, kind: &str| {
        names.iter().position(|own| *own == name).ok_or_else(|| {
            Error::options(format!("the model has no {kind} {}", quoted(name)))
                .with_help(format!("write --state OUTPUT=INPUT; its {kind}s are {}", listed(&names)))
        })
    };
    let output_at = find(graph.outputs().iter().map(|own| &*own.name).collect(), output, "output")?;
    let input_at = find(graph.inputs().iter().map(|&own| graph.value_name(own)).collect(), input, "input")?;
    let leaving = graph.ty(graph.outputs()[output_at].value);
    let returning = graph.ty(graph.inputs()[input_at]);
    if !leaving.is_compatible(returning) {
        let (output, input) = (quoted(output), quoted(input));
        return Err(Error::options(format!(
            "output {output} is {}, so it cannot return as input {input}, which is {}",
            leaving.summary(),
            returning.summary()
        )));
    }
    Ok([output_at, input_at])
}

/// The declared pairs and the caches, in the order of their inputs.
pub(crate) fn state_pairs(graph: &Graph) -> Vec<StatePair> {
    let mut pairs = Vec::<StatePair>::new();
    for [output, input] in declared(graph).iter().filter_map(|(output, input)| positions(graph, output, input).ok()) {
        let cache = cache_of(graph, output).filter(|(own, _)| *own == input).map(|(_, cache)| cache);
        if pairs.iter().all(|pair| pair.input != input) {
            pairs.push(StatePair { output, input, is_declared: true, cache });
        }
    }
    for output in 0..graph.outputs().len() {
        if let Some((input, cache)) = cache_of(graph, output)
            && pairs.iter().all(|pair| pair.input != input && pair.output != output)
            // An output that only joins two inputs is no cache: a cache is read.
            && is_read(graph, graph.outputs()[output].value, cache.joined)
            && graph.ty(cache.joined).rank() >= 3
        {
            pairs.push(StatePair { output, input, is_declared: false, cache: Some(cache) });
        }
    }
    pairs.sort_by_key(|pair| pair.input);
    pairs
}

/// The positions of the outputs that are caches, unless the model has no others.
#[cfg(feature = "quantize")]
pub(crate) fn cache_outputs(graph: &Graph) -> Vec<usize> {
    let caches: Vec<_> = state_pairs(graph).into_iter().filter_map(|pair| pair.cache.and(Some(pair.output))).collect();
    if caches.len() < graph.outputs().len() { caches } else { Vec::new() }
}

/// Whether anything else uses `output`, `joined` or a value on the way between them.
fn is_read(graph: &Graph, output: Value, joined: Value) -> bool {
    let earlier = |&value: &Value| graph[value.node()].operand(0).filter(|_| value != joined);
    std::iter::successors(Some(output), earlier).any(|value| graph.use_count(value) > 1)
}

/// The input that this output is a longer copy of.
fn cache_of(graph: &Graph, output: usize) -> Option<(usize, Cache)> {
    let (joined, output_axes) = before_conversions(graph, graph.outputs()[output].value);
    let concat = joining(graph, joined)?;
    let new_axis = graph[concat].op_as::<Concat>()?.axis;
    let axis = if concat == joined.node() { new_axis } else { PICKED_AXIS };
    let (past, mut input_axes) = before_conversions(graph, graph[concat].operand(0)?);
    input_axes.swap(axis, new_axis);
    let input = graph.inputs().iter().position(|&input| input == past)?;
    let ty = graph.ty(past);
    let is_alike = |a: usize, b: usize| a == b || (ty.shape[a].is(1) && ty.shape[b].is(1));
    let returns_alike = output_axes.iter().enumerate().all(|(outer, &inner)| is_alike(input_axes[inner], outer));
    let grows = ty.shape[input_axes[axis]].fixed().is_none() && (ty.elem.is_float() || ty.elem.is_quantized());
    (returns_alike && grows)
        .then_some((input, Cache { joined, new: graph[concat].operand(1)?, new_axis, axis, input_axes }))
}

/// The concat of the past and the new that `value` is.
fn joining(graph: &Graph, value: Value) -> Option<NodeId> {
    let node = &graph[value.node()];
    if node.is::<Concat>() {
        return (node.operands().len() == 2).then_some(value.node());
    }
    // `GroupQueryAttention` picks rows from the past, the new and a row of zeros. Without padding, it takes the first two.
    let rows = node.operand(0).filter(|_| node.op_as() == Some(&Gather::new(0)) && node.ty().rank() == 4)?;
    let concat = graph[rows.node()].operand(0).filter(|_| graph.producer::<Reshape>(rows).is_some())?;
    let [_, _, Some(zeros)] = *graph[concat.node()].operands() else { return None };
    let filler = graph[zeros.node()].operand(0).filter(|_| graph.producer::<Expand>(zeros).is_some());
    let is_zero = graph.known(filler.unwrap_or(zeros))?.to_f32().iter().all(|&x| x == 0.0);
    // Clean-up may have swapped a single head with time.
    let (axis, shape) = (graph.producer::<Concat>(concat)?.axis, &graph.ty(concat).shape);
    let is_time = shape.len() == 4 && (axis == PICKED_AXIS || (axis == 1 && shape[PICKED_AXIS].is(1)));
    (is_zero && is_time).then_some(concat.node())
}

/// What `value` is a transposed or converted copy of and, for each of its own axes, that one's.
fn before_conversions(graph: &Graph, mut value: Value) -> (Value, Vec<usize>) {
    let mut axes: Vec<_> = (0..graph.ty(value).rank()).collect();
    while let Some(source) = graph[value.node()].operand(0) {
        let node = &graph[value.node()];
        if let Some(transpose) = Transpose::behind(graph, value) {
            axes.iter_mut().for_each(|axis| *axis = transpose.perm[*axis]);
        } else if !(node.is::<Cast>() || node.is::<Quantize>() || node.is::<Dequantize>() || node.is::<Requantize>()) {
            break;
        }
        value = source;
    }
    (value, axes)
}
