//! A model: a graph, and the file that it came from.

mod batch_axis;
mod edge_layout;
mod float_ops;
mod masks;
mod roles;
mod shared_sizes;
mod slow_nodes;
pub(crate) mod state;
mod summary;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use edge_layout::Layout;
pub(crate) use edge_layout::{Turn, turn_between, with_turned_edges};
pub(crate) use float_ops::float_nodes;
use qcc_ir::ops::{Conv, ConvTranspose};
use qcc_ir::{Graph, NodeId, Registry, TensorType};
pub(crate) use roles::{InputRole, StateRole, logits_output};
pub(crate) use shared_sizes::SharedSizes;
pub(crate) use slow_nodes::with_free_sizes;
pub(crate) use state::{Cache, StatePair, state_pairs};
pub(crate) use summary::{MARKS_KEY, weight_kind};
pub use summary::{PortSummary, Summary};

use qcc_formats::{Format, LoadOptions, SharedBytes};
use qcc_ir::diagnostic::{Error, InFile, Result};

/// One input or output of a model.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Port {
    /// The name that arrays are matched by.
    pub name: String,
    /// Its elements and shape, which may have free dimensions.
    pub ty: TensorType,
    /// Whether it is an input that is only added to attention scores, so that its data may hold −∞.
    pub(crate) is_mask: bool,
    /// Whether axis 0 runs along one sample, so that an array of this shape is never cut into several.
    pub(crate) is_whole: bool,
    /// Whether one scalar serves every sample of a file, as it does where they run in order.
    pub(crate) repeats: bool,
    pub(crate) role: Option<InputRole>,
}

/// A network at any stage: float, simulated, integer or a mixture. Cloning shares the weights.
#[derive(Clone, Debug)]
pub struct Model {
    graph: Graph,
    path: Option<PathBuf>,
    /// The length of the bytes that it was read from, if it has no file.
    source_bytes: Option<u64>,
    /// Whether the graph is an ONNX file's, which writes an integer operator as a float one between conversions.
    may_be_qdq: bool,
}

impl From<Graph> for Model {
    fn from(graph: Graph) -> Self {
        Self { graph, path: None, source_bytes: None, may_be_qdq: false }
    }
}

impl Model {
    /// Reads an `.onnx`, `.tflite`, `.qir` or `.qcm` file. [`Compiler::load`](crate::Compiler::load) takes options.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(path.as_ref(), &LoadOptions::default(), &qcc_formats::operators())
    }

    pub(crate) fn load_with(path: &Path, options: &LoadOptions, registry: &Registry) -> Result<Self> {
        let _span = tracing::info_span!("load", name = %path.display()).entered();
        let graph = qcc_formats::load(path, options, registry).in_file(path)?;
        Ok(Self { graph, path: Some(path.into()), source_bytes: None, may_be_qdq: Format::of(path)? == Format::Onnx })
    }

    /// Reads the contents of a file of any of those formats, such as a `Vec<u8>` or what `include_bytes!` gives.
    ///
    /// The model may keep `bytes`, and share its weights with them. One with weights in a second file needs its path.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self> {
        Self::from_bytes_with(Arc::new(bytes), &LoadOptions::default(), &qcc_formats::operators())
    }

    pub(crate) fn from_bytes_with(bytes: SharedBytes, options: &LoadOptions, registry: &Registry) -> Result<Self> {
        let _span = tracing::info_span!("load").entered();
        let format = qcc_formats::format_of((*bytes).as_ref())?;
        let source_bytes = Some((*bytes).as_ref().len() as u64);
        let graph = qcc_formats::load_bytes(bytes, format, options, registry)?;
        Ok(Self { graph, path: None, source_bytes, may_be_qdq: format == Format::Onnx })
    }

    /// The contents of a file in `format`, with all the weights. For `.qir` they are text, which is several times larger.
    pub fn to_bytes(&self, format: Format) -> Result<Vec<u8>> {
        qcc_formats::to_bytes(&self.graph, format, &drop).map_err(|error| self.blame(error))
    }

    /// Writes the format that `path` ends in. After a failure, an older file is as it was.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_with(path, &crate::Progress::default())
    }

    /// Like [`save`](Self::save), and warns `progress` of whatever the format cannot hold as it is.
    pub fn save_with(&self, path: impl AsRef<Path>, progress: &crate::Progress) -> Result<()> {
        let path = path.as_ref();
        let _span = tracing::info_span!("save", name = %path.display()).entered();
        qcc_formats::save(&self.graph, path, &|warning| progress.warn(warning)).in_file(path)
    }

    /// The model with each image among its inputs and outputs in this layout. It is an error if there is none.
    pub fn with_io_layout(&self, layout: Layout) -> Result<Self> {
        let graph = edge_layout::with_layout(&self.graph, layout).map_err(|error| self.blame(error))?;
        Ok(Self { may_be_qdq: self.may_be_qdq, ..self.with_graph(graph) })
    }

    /// The graph.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The graph, for changing.
    pub fn into_graph(self) -> Graph {
        self.graph
    }

    /// The file that it was read from.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// The inputs, in order.
    pub fn inputs(&self) -> Vec<Port> {
        let port = |(&value, role)| Port {
            role,
            repeats: false,
            name: self.graph.value_name(value).into(),
            ty: self.graph.ty(value).clone(),
            is_mask: masks::is_mask(&self.graph, value),
            is_whole: batch_axis::starts_with_a_sequence(&self.graph, value),
        };
        self.graph.inputs().iter().zip(roles::input_roles(&self.graph)).map(port).collect()
    }

    /// The outputs, in order.
    pub fn outputs(&self) -> Vec<Port> {
        let port = |output: &qcc_ir::Output| Port {
            name: output.name.clone(),
            ty: self.graph.ty(output.value).clone(),
            is_mask: false,
            is_whole: false,
            repeats: false,
            role: None,
        };
        self.graph.outputs().iter().map(port).collect()
    }

    /// The names of the nodes that compute in float.
    ///
    /// Quantizing inputs, dequantizing outputs, and moving values before the one or after the other do not count.
    /// Nor does a node of a QDQ ONNX file that a [`Session`](crate::Session) runs in integers.
    pub fn float_ops(&self) -> Vec<String> {
        let fused = self.may_be_qdq.then(|| float_ops::with_conversions_fused(&self.graph)).flatten();
        let graph = fused.as_ref().unwrap_or(&self.graph);
        let flat = graph.flattened();
        let graph = flat.as_deref().unwrap_or(graph);
        float_nodes(graph).into_iter().map(|id| graph[id].name().into()).collect()
    }

    /// Whether there are no [`float_ops`](Self::float_ops).
    pub fn is_integer_only(&self) -> bool {
        self.float_ops().is_empty()
    }

    /// What the model holds, as `qcc inspect` shows it.
    pub fn summary(&self) -> Summary {
        Summary::of(self)
    }

    /// The model with every input and intermediate tensor as an output too, for checking another runtime against it.
    pub fn with_all_outputs(&self) -> Self {
        let mut graph = self.graph.clone();
        graph.remove_dead();
        let mut taken: HashMap<_, _> =
            graph.outputs().iter().map(|output| (output.name.clone(), output.value)).collect();
        for (value, mut name) in graph.unique_names() {
            while taken.get(&name).is_some_and(|&other| other != value) {
                name.push('\'');
            }
            if graph.constant(value).is_none() && taken.insert(name.clone(), value).is_none() {
                graph.add_output(&name, value);
            }
        }
        self.with_graph(graph)
    }

    /// Another graph that messages attribute to this model's file.
    pub(crate) fn with_graph(&self, graph: Graph) -> Self {
        Self { graph, path: self.path.clone(), source_bytes: self.source_bytes, may_be_qdq: false }
    }

    /// Names this model's file in `error`.
    pub(crate) fn blame(&self, error: impl Into<Error>) -> Error {
        match &self.path {
            Some(path) => error.into().in_file(path),
            None => error.into(),
        }
    }
}

pub(crate) fn is_convolution(graph: &Graph, id: NodeId) -> bool {
    graph[id].is::<Conv>() || graph[id].is::<ConvTranspose>()
}
