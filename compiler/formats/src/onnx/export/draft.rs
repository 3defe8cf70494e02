//! The ONNX graph being written: nodes, initializers and their names.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;
use qcc_ir::{DType, Dim, OnnxName, Tensor, TensorType};

use crate::onnx::elements;
use crate::onnx::proto::{self, attribute_kind};

/// Converters join the names of all that they fused, and a file repeats each name several times.
const MAX_NAME: usize = 96;
/// Equal constants are written once. So many of their first bytes find the others that may be equal.
const KEY_BYTES: usize = 1 << 10;

pub fn int(name: &str, value: impl TryInto<i64>) -> proto::Attribute {
    proto::Attribute { i: value.try_into().ok(), ..attribute(name, attribute_kind::INT) }
}

pub fn ints(name: &str, values: &[usize]) -> proto::Attribute {
    proto::Attribute { ints: values.iter().map(|&x| x as i64).collect(), ..attribute(name, attribute_kind::INTS) }
}

pub fn float(name: &str, value: f32) -> proto::Attribute {
    proto::Attribute { f: Some(value), ..attribute(name, attribute_kind::FLOAT) }
}

pub fn floats(name: &str, floats: Vec<f32>) -> proto::Attribute {
    proto::Attribute { floats, ..attribute(name, attribute_kind::FLOATS) }
}

pub fn text(name: &str, value: &str) -> proto::Attribute {
    proto::Attribute { s: Some(value.into()), ..attribute(name, attribute_kind::STRING) }
}

pub fn texts(name: &str, values: &[&str]) -> proto::Attribute {
    proto::Attribute { strings: values.iter().map(|&x| x.into()).collect(), ..attribute(name, attribute_kind::STRINGS) }
}

pub fn graph(name: &str, body: proto::Graph) -> proto::Attribute {
    proto::Attribute { g: Some(Box::new(body)), ..attribute(name, attribute_kind::GRAPH) }
}

fn attribute(name: &str, kind: i32) -> proto::Attribute {
    proto::Attribute { name: name.into(), kind, ..Default::default() }
}

pub fn port(name: &str, ty: &TensorType) -> proto::ValueInfo {
    let dim = |dim: &Dim| proto::Dimension {
        dim_value: dim.fixed().map(|size| size as i64),
        dim_param: dim.as_symbol().map(Into::into),
    };
    let shape = Some(proto::Shape { dim: ty.shape.iter().map(dim).collect() });
    let tensor_type = Some(proto::TensorType { elem_type: elements::code(ty.elem.dtype()), shape });
    proto::ValueInfo { name: name.into(), ty: Some(proto::Type { tensor_type }) }
}

/// Gives out each name once.
#[derive(Default)]
struct Names(HashMap<String, usize>);

impl Names {
    fn fresh(&mut self, wanted: &str) -> String {
        let stem = &wanted[..wanted.floor_char_boundary(MAX_NAME)];
        let stem = if stem.is_empty() { "unnamed" } else { stem };
        let mut name = stem.to_owned();
        while self.0.contains_key(&name) {
            let count = self.0.entry(stem.into()).or_default();
            *count += 1;
            name = format!("{stem}_{count}");
        }
        self.0.insert(name.clone(), 0);
        name
    }
}

struct Shared(Tensor);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}

#[derive(PartialEq, Eq, Hash)]
struct ConstantKey {
    data_type: i32,
    shape: Vec<usize>,
    first_bytes: Vec<u8>,
}

#[derive(Default)]
pub struct Draft {
    graph: proto::Graph,
    tensors: Names,
    nodes: Names,
    constants: HashMap<ConstantKey, Vec<(Tensor, String)>>,
    /// What the results of nodes are called in the end.
    renamed: HashMap<String, String>,
    /// The version of each custom domain in use.
    domains: IndexMap<&'static str, u32>,
}

impl Draft {
    /// A graph with these ports, whose names no other tensor gets.
    pub fn new(input: Vec<proto::ValueInfo>, output: Vec<proto::ValueInfo>) -> Self {
        let tensors = Names(input.iter().chain(&output).map(|port| (port.name.clone(), 0)).collect());
        Self { graph: proto::Graph { input, output, ..Default::default() }, tensors, ..Self::default() }
    }

    /// Adds a node with `count` results. An empty input is an absent one.
    pub fn node(
        &mut self,
        op_type: &str,
        inputs: &[&str],
        attribute: Vec<proto::Attribute>,
        count: usize,
    ) -> Vec<String> {
        let given = inputs.iter().rposition(|input| !input.is_empty()).map_or(0, |last| last + 1);
        let input = inputs[..given].iter().map(|&input| input.into()).collect();
        let output: Vec<_> = (0..count).map(|_| self.tensors.fresh(op_type)).collect();
        let node =
            proto::Node { op_type: op_type.into(), input, output: output.clone(), attribute, ..Default::default() };
        self.graph.node.push(node);
        output
    }

    /// Adds a node of a custom domain. Readers cannot infer the `types` of its results, so the file states them.
    pub fn custom_node(
        &mut self,
        name: OnnxName,
        inputs: &[&str],
        attribute: Vec<proto::Attribute>,
        types: &[TensorType],
    ) -> Vec<String> {
        let results = self.node(name.op_type, inputs, attribute, types.len());
        if let Some(node) = self.graph.node.last_mut() {
            node.domain = name.domain.into();
        }
        let version = self.domains.entry(name.domain).or_default();
        *version = name.version.max(*version);
        for (result, ty) in results.iter().zip(types) {
            let real = if ty.elem.is_quantized() { ty.with_elem(DType::F32) } else { ty.clone() };
            self.graph.value_info.push(port(result, &real));
        }
        results
    }

    /// ONNX's own operator set at `version`, and those of the custom nodes.
    pub fn opsets(&self, version: i64) -> Vec<proto::Opset> {
        let mut opsets = vec![proto::Opset { domain: String::new(), version }];
        for (&domain, &version) in self.domains.iter().filter(|(domain, _)| !domain.is_empty()) {
            opsets.push(proto::Opset { domain: domain.into(), version: version.into() });
        }
        opsets
    }

    pub fn node_count(&self) -> usize {
        self.graph.node.len()
    }

    /// Names the nodes from `first` on, apart from conversions and changes of layout.
    pub fn name_nodes(&mut self, first: usize, name: &str) {
        let is_glue =
            |node: &proto::Node| matches!(&*node.op_type, "QuantizeLinear" | "DequantizeLinear" | "Transpose");
        for node in self.graph.node[first..].iter_mut().filter(|node| !is_glue(node)) {
            node.name = self.nodes.fresh(name);
        }
    }

    /// Gives the latest node's result the name `wanted`, or one like it.
    pub fn name_result(&mut self, result: &str, wanted: &str) {
        if self.graph.node.last().is_some_and(|node| node.output.iter().any(|output| output == result)) {
            self.renamed.insert(result.into(), self.tensors.fresh(wanted));
        }
    }

    /// Adds an initializer, two elements to a byte if `in_nibbles`.
    pub fn constant(&mut self, name: &str, tensor: Tensor, in_nibbles: bool) -> String {
        let is_signed = tensor.dtype() == DType::I8;
        let data_type = if in_nibbles { elements::nibble_code(is_signed) } else { elements::code(tensor.dtype()) };
        let first_bytes = tensor.bytes()[..tensor.bytes().len().min(KEY_BYTES)].into();
        let alike =
            self.constants.entry(ConstantKey { data_type, shape: tensor.shape().into(), first_bytes }).or_default();
        if let Some((_, name)) = alike.iter().find(|(other, _)| other.bytes() == tensor.bytes()) {
            return name.clone();
        }
        let (name, dims) = (self.tensors.fresh(name), tensor.shape().iter().map(|&size| size as i64).collect());
        alike.push((tensor.clone(), name.clone()));
        let raw_data = Some(match in_nibbles {
            true => {
                tensor.bytes().chunks(2).map(|pair| pair[0] & 15 | pair.get(1).map_or(0, |high| high << 4)).collect()
            }
            false => prost::bytes::Bytes::from_owner(Shared(tensor)),
        });
        self.graph.initializer.push(proto::Tensor {
            name: name.clone(),
            dims,
            data_type,
            raw_data,
            ..Default::default()
        });
        name
    }

    /// A name that no other tensor has.
    pub fn fresh_name(&mut self, wanted: &str) -> String {
        self.tensors.fresh(wanted)
    }

    /// Takes the nodes from `first` on out as a body, whose outputs are these tensors of these types.
    pub fn take_body<'t>(
        &mut self,
        first: usize,
        name: &str,
        input: Vec<proto::ValueInfo>,
        results: impl Iterator<Item = (&'t String, &'t TensorType)>,
    ) -> proto::Graph {
        // Each output must be made by a node of the body, and be no other output.
        let output = results.map(|(result, ty)| port(&self.node("Identity", &[result], vec![], 1)[0], ty)).collect();
        proto::Graph { name: name.into(), input, output, node: self.graph.node.split_off(first), ..Default::default() }
    }

    /// The graph, where `results` are its outputs, without what they do not need.
    pub fn finish(mut self, results: &[String]) -> proto::Graph {
        let mut free: HashSet<_> = self.graph.node.iter().flat_map(|node| node.output.clone()).collect();
        for (result, port) in results.iter().zip(self.graph.output.clone()) {
            if *result != port.name {
                let own = if free.remove(result) {
                    result.clone()
                } else {
                    self.node("Identity", &[result], vec![], 1).remove(0)
                };
                self.renamed.insert(own, port.name);
            }
        }
        let mut needed = HashSet::new();
        keep_needed(&mut self.graph, &self.renamed, &mut needed);
        self.graph.value_info.retain_mut(|info| {
            self.renamed.get(&info.name).inspect(|&renamed| info.name.clone_from(renamed));
            needed.contains(&info.name) && self.graph.output.iter().all(|port| port.name != info.name)
        });
        self.graph.initializer.retain(|tensor| needed.contains(&tensor.name));
        self.graph
    }
}

/// Gives tensors their last names, drops the nodes that no output needs, and adds to `needed` what the others read.
fn keep_needed(graph: &mut proto::Graph, renamed: &HashMap<String, String>, needed: &mut HashSet<String>) {
    needed.extend(graph.output.iter().map(|port| port.name.clone()));
    graph.node.reverse();
    graph.node.retain_mut(|node| {
        for name in node.input.iter_mut().chain(&mut node.output) {
            renamed.get(name).inspect(|&renamed| name.clone_from(renamed));
        }
        let is_needed = node.output.iter().any(|output| needed.contains(output));
        if is_needed {
            needed.extend(node.input.iter().cloned());
            for body in node.attribute.iter_mut().filter_map(|attribute| attribute.g.as_mut()) {
                keep_needed(body, renamed, needed);
            }
        }
        is_needed
    });
    graph.node.reverse();
}
