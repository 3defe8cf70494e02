//! What an ONNX file says about itself. It travels in the graph's metadata, so that a quantized file says the same.
//!
//! qcc's own keys are plain words in a graph, and start with `qcc.` in a file. Where the source uses one of those words
//! too, its entry starts with `source.` in the graph.

use indexmap::IndexMap;
use qcc_ir::Graph;
use serde_json::{Map, Value};

use super::proto::{self, Entry};

/// The keys that qcc gives a graph.
const OWN_KEYS: &[&str] = &[
    "activation_bits",
    "arena_bytes",
    "calibration_hash",
    "calibration_marks",
    "calibration_samples",
    "closeness",
    "compiled_by",
    crate::load_options::FIXED_KEY,
    "float_reasons",
    super::FULL_RANGE_KEY,
    "granularity",
    "layers",
    "method",
    "mode",
    VERSION_KEY,
    "quality",
    "raised",
    "recipe",
    "remarks",
    "repairs",
    crate::STATE_KEY,
    "target",
    crate::TFLITE_SOURCE_KEY,
    "training",
    "weight_bits",
];
/// A file that has this key with no prefix is from a release that wrote none.
const VERSION_KEY: &str = "qcc_version";
const OWN_PREFIX: &str = "qcc.";
const SOURCE_PREFIX: &str = "source.";

// The keys that hold the other fields of a file.
const DOC_STRING: &str = "onnx.doc_string";
const DOMAIN: &str = "onnx.domain";
const MODEL_VERSION: &str = "onnx.model_version";
const GRAPH_NAME: &str = "onnx.graph_name";
const GRAPH_DOC_STRING: &str = "onnx.graph_doc_string";
/// JSON: for each output with a named axis, a list that has a size, a name or null for each axis.
const OUTPUT_DIMS: &str = "onnx.output_dims";
const FIELDS: [&str; 6] = [DOC_STRING, DOMAIN, MODEL_VERSION, GRAPH_NAME, GRAPH_DOC_STRING, OUTPUT_DIMS];

/// ONNX wants a name for every graph.
const DEFAULT_GRAPH_NAME: &str = "qcc";

/// Whether the graph's entry under `key` holds one of an ONNX file's fields, and not a note about the model.
pub fn is_field(key: &str) -> bool {
    FIELDS.contains(&key)
}

/// Whether a source's entry under `key` could be taken for another in a graph.
fn is_taken(key: &str) -> bool {
    let key = key.trim_start_matches(SOURCE_PREFIX);
    OWN_KEYS.contains(&key) || is_field(key)
}

/// What qcc has noted in `model` under `key`.
pub fn own_entry<'a>(model: &'a proto::Model, key: &str) -> Option<&'a str> {
    let entry = model.metadata_props.iter().find(|entry| entry.key.strip_prefix(OWN_PREFIX) == Some(key));
    entry.map(|entry| entry.value.as_str())
}

/// Notes in `graph` what `model`, whose graph is `body`, says about itself.
pub fn read(model: &proto::Model, body: &proto::Graph, graph: &mut Graph) {
    let has_no_prefixes = model.metadata_props.iter().any(|entry| entry.key == VERSION_KEY);
    let mut entries = IndexMap::new();
    for Entry { key, value } in &model.metadata_props {
        let key = match key.strip_prefix(OWN_PREFIX) {
            Some(own) if OWN_KEYS.contains(&own) => own.to_owned(),
            _ if has_no_prefixes && OWN_KEYS.contains(&key.as_str()) => key.clone(),
            _ if is_taken(key) => format!("{SOURCE_PREFIX}{key}"),
            _ => key.clone(),
        };
        entries.insert(key, value.clone());
    }
    let version = Some(model.model_version).filter(|&version| version != 0);
    let fields = [
        (DOC_STRING, model.doc_string.clone()),
        (DOMAIN, model.domain.clone()),
        (MODEL_VERSION, version.map(|version| version.to_string()).unwrap_or_default()),
        (GRAPH_NAME, if body.name == DEFAULT_GRAPH_NAME { String::new() } else { body.name.clone() }),
        (GRAPH_DOC_STRING, body.doc_string.clone()),
        (OUTPUT_DIMS, output_dims(body, graph).unwrap_or_default()),
    ];
    entries.extend(fields.into_iter().filter(|(_, text)| !text.is_empty()).map(|(key, text)| (key.into(), text)));
    graph.metadata_mut().extend(entries);
}

/// The names that the file gives free axes of its outputs, unless the graph's types have them all.
fn output_dims(body: &proto::Graph, graph: &Graph) -> Option<String> {
    let stated: IndexMap<_, _> = body.output.iter().filter_map(|port| Some((&port.name, port.dims()?))).collect();
    let mut outputs = Map::new();
    for output in graph.outputs() {
        let shape = &graph.ty(output.value).shape;
        let Some(stated) = stated.get(&output.name).filter(|stated| stated.len() == shape.len()) else { continue };
        let mut axes = Vec::new();
        let mut is_news = false;
        for (dim, stated) in shape.iter().zip(*stated) {
            let name = stated.dim_param.as_deref().filter(|name| !name.is_empty());
            is_news |= dim.fixed().is_none() && name.is_some() && name != dim.as_symbol();
            axes.push(dim.fixed().map_or(name.into(), Value::from));
        }
        if is_news {
            outputs.insert(output.name.clone(), axes.into());
        }
    }
    (!outputs.is_empty()).then(|| Value::from(outputs).to_string())
}

/// Makes `model` say what `graph` has noted.
pub fn write(graph: &Graph, model: &mut proto::Model) {
    let notes = graph.metadata();
    for (key, value) in notes.iter().filter(|(key, _)| !is_field(key)) {
        let key = match key.strip_prefix(SOURCE_PREFIX) {
            Some(original) if is_taken(original) => original.to_owned(),
            _ if OWN_KEYS.contains(&key.as_str()) => format!("{OWN_PREFIX}{key}"),
            _ => key.clone(),
        };
        model.metadata_props.push(Entry { key, value: value.clone() });
    }
    let field = |key: &str| notes.get(key).cloned().unwrap_or_default();
    model.doc_string = field(DOC_STRING);
    model.domain = field(DOMAIN);
    model.model_version = field(MODEL_VERSION).parse().unwrap_or_default();
    let Some(body) = &mut model.graph else { return };
    body.name = notes.get(GRAPH_NAME).map_or(DEFAULT_GRAPH_NAME, String::as_str).into();
    body.doc_string = field(GRAPH_DOC_STRING);
    let outputs: Value = field(OUTPUT_DIMS).parse().unwrap_or_default();
    for port in &mut body.output {
        if let Some((axes, dims)) = outputs[&port.name].as_array().zip(port.dims_mut()) {
            name_free_axes(dims, axes);
        }
    }
}

fn name_free_axes(dims: &mut [proto::Dimension], axes: &[Value]) {
    // A fixed size that has become free shows that the axes were moved since.
    let has_moved = dims.iter().zip(axes).any(|(dim, axis)| axis.is_number() && dim.dim_value.is_none());
    if has_moved || dims.len() != axes.len() {
        return;
    }
    for (dim, axis) in dims.iter_mut().zip(axes).filter(|(dim, _)| dim.dim_value.is_none()) {
        if let Some(name) = axis.as_str() {
            dim.dim_param = Some(name.into());
        }
    }
}
