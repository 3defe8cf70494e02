//! What a model holds, in a form that prints and serializes.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use qcc_ir::{Dim, ElemType, Granularity, Graph, Tensor};
use serde::{Deserialize, Serialize, Serializer};

use super::{Model, Port};
use crate::text::{Columns, byte_size};
use qcc_ir::diagnostic::{listed, printable};

/// The key of a graph's metadata that has the hashes of a few calibration samples, which tell a reader nothing.
pub(crate) const MARKS_KEY: &str = "calibration_marks";

/// What a model holds. Its `Display` is the text of `qcc inspect`, and it serializes to that command's JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    /// The file that it was read from.
    pub file: Option<String>,
    /// The size of that file, with any weights that lie beside it.
    pub file_bytes: Option<u64>,
    /// The inputs.
    pub inputs: Vec<PortSummary>,
    /// The outputs.
    pub outputs: Vec<PortSummary>,
    /// How many nodes there are of each operator, inputs and constants aside.
    pub ops: BTreeMap<String, usize>,
    /// The names of the nodes that compute in float.
    pub float_ops: Vec<String>,
    /// Whether there are none.
    pub integer_only: bool,
    /// The number of values in constants.
    pub parameters: u64,
    /// Their size, at the bit width of each.
    pub weight_bytes: u64,
    /// The number of values in constants, by type and granularity.
    pub weights: BTreeMap<String, u64>,
    /// How the model was made.
    pub provenance: BTreeMap<String, String>,
}

/// An input or an output in a [`Summary`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PortSummary {
    /// Its name.
    pub name: String,
    /// How its elements are held, as NumPy spells it.
    #[serde(rename = "type")]
    pub dtype: String,
    /// Its dimensions; a free one serializes as text.
    #[serde(serialize_with = "serialize_shape", deserialize_with = "deserialize_shape")]
    pub shape: Vec<Dim>,
    /// Its scale, if it is quantized per tensor.
    pub scale: Option<f32>,
    /// Its zero point, likewise.
    pub zero_point: Option<i32>,
}

fn serialize_shape<S: Serializer>(shape: &[Dim], serializer: S) -> Result<S::Ok, S::Error> {
    let text = |dim: &Dim| dim.as_symbol().map_or_else(|| dim.to_string(), str::to_owned);
    serializer
        .collect_seq(shape.iter().map(|dim| dim.fixed().map_or_else(|| text(dim).into(), serde_json::Value::from)))
}

fn deserialize_shape<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Vec<Dim>, D::Error> {
    let dim = |size: serde_json::Value| match (size.as_u64(), size.as_str()) {
        (Some(size), _) => Dim::from(size as usize),
        (_, Some(name)) if name != Dim::UNKNOWN.to_string() => Dim::symbol(name),
        _ => Dim::UNKNOWN,
    };
    Ok(Vec::deserialize(deserializer)?.into_iter().map(dim).collect())
}

impl From<Port> for PortSummary {
    fn from(Port { name, ty, .. }: Port) -> Self {
        let grid = ty.elem.per_tensor_grid().ok();
        let dtype = match ty.elem.dtype().name().split_at(1) {
            ("f", bits) => format!("float{bits}"),
            ("i", bits) => format!("int{bits}"),
            ("u", bits) => format!("uint{bits}"),
            _ => "bool".into(),
        };
        let (scale, zero_point) = (grid.map(|grid| grid.scale()), grid.map(|grid| grid.zero_point()));
        Self { name, dtype, shape: ty.shape.to_vec(), scale, zero_point }
    }
}

impl fmt::Display for PortSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dims: Vec<_> = self.shape.iter().map(Dim::to_string).collect();
        write!(f, "{}: {} [{}]", printable(&self.name), self.dtype, dims.join(", "))?;
        self.scale.zip(self.zero_point).map_or(Ok(()), |(scale, zero)| write!(f, ", scale {scale}, zero point {zero}"))
    }
}

impl Summary {
    pub(super) fn of(model: &Model) -> Self {
        let graph = model.graph();
        let mut ops = BTreeMap::new();
        for node in nodes(graph).filter(|node| !node.operands().is_empty()) {
            *ops.entry(node.op().name().to_owned()).or_default() += 1;
        }
        let (mut weights, mut bits) = (BTreeMap::new(), 0);
        for tensor in distinct_constants(graph) {
            *weights.entry(weight_kind(tensor.elem())).or_default() += tensor.len() as u64;
            let width = tensor.elem().grid().map_or(8 * tensor.dtype().size(), |grid| grid.storage().bits().into());
            bits += (tensor.len() * width) as u64;
        }
        let float_ops = model.float_ops();
        Self {
            file: model.path().map(|path| path.display().to_string()),
            file_bytes: model.path().and_then(qcc_formats::stored_bytes).or(model.source_bytes),
            inputs: model.inputs().into_iter().map(Into::into).collect(),
            outputs: model.outputs().into_iter().map(Into::into).collect(),
            ops,
            integer_only: float_ops.is_empty(),
            float_ops,
            parameters: weights.values().sum(),
            weight_bytes: bits.div_ceil(8),
            weights,
            provenance: graph
                .metadata()
                .clone()
                .into_iter()
                .filter(|(key, _)| !qcc_formats::is_onnx_field(key))
                .collect(),
        }
    }

    /// The size on disk or, for a model that has no file, of its weights.
    pub fn size_bytes(&self) -> u64 {
        self.file_bytes.unwrap_or(self.weight_bytes)
    }

    fn float_ops_text(&self) -> String {
        match self.float_ops.len() {
            0 => "yes".into(),
            count if count == self.ops.values().sum::<usize>() || count > 20 => {
                format!("no: {count} nodes compute in float")
            }
            _ => format!("no; in float: {}", listed(&self.float_ops)),
        }
    }
}

/// The nodes of a graph and of its bodies.
fn nodes(graph: &Graph) -> impl Iterator<Item = &qcc_ir::Node> {
    graph.with_all_bodies().into_iter().flat_map(|graph| graph.order().into_iter().map(|id| &graph[id]))
}

/// Constants that share their bytes count once.
fn distinct_constants(graph: &Graph) -> impl Iterator<Item = &Tensor> {
    let mut seen = HashSet::new();
    let constants = nodes(graph).filter_map(|node| node.op_as().map(qcc_ir::ops::Constant::tensor));
    constants.filter(move |tensor| seen.insert(tensor.bytes().as_ptr_range()))
}

pub(crate) fn weight_kind(elem: &ElemType) -> String {
    let Some(grid) = elem.grid() else { return elem.dtype().to_string() };
    let storage = grid.storage().to_string();
    let storage = storage.trim_end_matches('n');
    match grid.granularity() {
        Granularity::Tensor => format!("{storage} per tensor"),
        Granularity::Block { size, .. } => format!("{storage} per block of {size}"),
        _ => format!("{storage} per channel"),
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = Columns::left_aligned();
        let mut section = |title: &str, rows: Vec<String>| {
            let titles = std::iter::once(title).chain(std::iter::repeat(""));
            titles.zip(rows).for_each(|(title, row)| lines.row([title.to_owned(), row]));
        };
        let file = self.file.iter().map(|file| format!("{file} ({})", byte_size(self.size_bytes())));
        section("file", file.collect());
        section("inputs", self.inputs.iter().map(ToString::to_string).collect());
        section("outputs", self.outputs.iter().map(ToString::to_string).collect());
        section("integer-only", vec![self.float_ops_text()]);
        section("operators", self.ops.iter().map(|(name, count)| format!("{count:>4} {name}")).collect());
        let total = format!("{} values, {}", self.parameters, byte_size(self.weight_bytes));
        let kinds = self.weights.iter().map(|(kind, count)| format!("{count} of {kind}"));
        section("weights", std::iter::once(total).chain(kinds).collect());
        let entry = |(key, value): (&String, &String)| match value.lines().count() {
            lines @ 41.. => vec![format!("{key}: {lines} lines, which `--json` shows")],
            2.. => std::iter::once(format!("{key}:")).chain(value.lines().map(|line| format!("  {line}"))).collect(),
            _ => vec![format!("{key}: {}", value.trim_end())],
        };
        let shown = self
            .provenance
            .iter()
            .filter(|(key, _)| ![MARKS_KEY, qcc_formats::TFLITE_SOURCE_KEY].contains(&key.as_str()));
        section("provenance", shown.flat_map(entry).collect());
        lines.fmt(f)
    }
}
