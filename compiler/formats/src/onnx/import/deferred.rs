//! ONNX nodes whose axes, pads or scales are not known until the model runs.

use qcc_ir::{
    Attr, AttrValue, Call, Dim, Error, Graph, NodeId, OpError, OperandRole, Operator, Signature, Tensor, TensorType,
    Tensors, Types, Value, Values, attributes, ensure, interpret, limits::MAX_RANK,
};

use super::builder::{Builder, Result};
use super::node::Node;
use super::ops;
use super::source::Source;
use crate::onnx::proto::{self, attribute_kind};

/// Written `[name, value]`.
impl AttrValue for proto::Attribute {
    fn to_attr(&self) -> Attr {
        let text = self.s.as_ref().map(|bytes| Attr::Word(String::from_utf8_lossy(bytes).into()));
        let value = text.or(self.f.map(Attr::Float)).or(self.i.map(Attr::Int));
        Attr::List(vec![Attr::Word(self.name.clone()), value.unwrap_or_else(|| self.ints.to_attr())])
    }

    fn from_attr(attr: &Attr) -> Result<Self> {
        let Attr::List(pair) = attr else { return Err(attr.is_not("a name and a value")) };
        let [Attr::Word(name), value] = &pair[..] else { return Err(attr.is_not("a name and a value")) };
        let named = |kind| Self { name: name.clone(), kind, ..Self::default() };
        Ok(match value {
            Attr::Int(x) => Self { i: Some(*x), ..named(attribute_kind::INT) },
            Attr::Float(x) => Self { f: Some(*x), ..named(attribute_kind::FLOAT) },
            Attr::Word(x) => Self { s: Some(x.clone().into()), ..named(attribute_kind::STRING) },
            _ => Self { ints: AttrValue::from_attr(value)?, ..named(attribute_kind::INTS) },
        })
    }
}

/// An ONNX node that is imported once the operands after its first are known, as specialising makes them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Deferred {
    pub op_type: String,
    pub opset: i64,
    pub attributes: Vec<proto::Attribute>,
    /// The rank of each result.
    ranks: Vec<usize>,
}

attributes!(Deferred { op_type, opset, attributes, ranks });

impl Node<'_> {
    /// Leaves this node for later. Its result has its first input's elements, and `rank` axes.
    pub fn defer(&self, rank: usize) -> Result {
        let attributes = self.source.attribute.iter().filter_map(|own| self.attribute(&own.name)).cloned().collect();
        let deferred = Deferred { op_type: self.op_type().into(), opset: self.opset, attributes, ranks: vec![rank] };
        let operands: Vec<_> = (0..self.inputs.len()).map(|index| self.input(index).ok()).collect();
        Ok(self.node(deferred, &operands, &[self.dtype(self.input(0)?).into()])?[0])
    }
}

impl Deferred {
    /// The node as a graph with one input, or `None` while an operand that it needs is unknown.
    fn resolve(&self, data: &TensorType, settings: &[(Option<&TensorType>, Option<&Tensor>)]) -> Result<Option<Graph>> {
        let builder = Builder::default();
        let mut inputs = vec![Some(builder.input("data", data.clone())?)];
        for setting in settings {
            inputs.push(match setting {
                (_, Some(tensor)) => Some(builder.constant((*tensor).clone())),
                (Some(ty), None) if ty.element_count() != Some(0) => return Ok(None),
                _ => None,
            });
        }
        let (op_type, attribute) = (self.op_type.clone(), self.attributes.clone());
        let source = proto::Node { op_type, attribute, input: vec![String::new(); inputs.len()], ..Default::default() };
        let handler =
            ops::find(&source).ok_or_else(|| OpError::Unsupported(self.op_type.escape_debug().to_string()))?;
        let wanted = vec![true; self.ranks.len()];
        let results =
            Node::new(&builder, &Source::default(), &source, self.opset, inputs, wanted).import(|n| handler.call(n))?;
        let mut graph = builder.finish();
        for (index, &value) in results.iter().enumerate().take(self.ranks.len()) {
            graph.add_output(&index.to_string(), value);
        }
        Ok(Some(graph))
    }
}

impl Operator for Deferred {
    fn name(&self) -> &'static str {
        "onnx_node"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types> {
        let settings: Vec<_> =
            (1..signature.operand_count()).map(|i| (signature.optional(i), signature.known(i))).collect();
        if let Some(graph) = self.resolve(signature.ty(0)?, &settings)? {
            return Ok(graph.outputs().iter().map(|output| graph.ty(output.value).clone()).collect());
        }
        let unknown = |(index, &rank): (usize, &usize)| {
            ensure!(rank <= MAX_RANK, "{rank} axes are past the limit of {MAX_RANK}");
            let elem = signature.declared(index).ok_or_else(|| OpError::Invalid("it needs declared results".into()))?;
            Ok(TensorType::new(elem.clone(), vec![Dim::UNKNOWN; rank]))
        };
        self.ranks.iter().enumerate().map(unknown).collect()
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors> {
        let (data, settings) = (call.operand(0)?, (1..call.operand_count()).map(|index| (None, call.optional(index))));
        let graph = self.resolve(&data.ty(), &settings.collect::<Vec<_>>())?.unwrap_or_default();
        interpret(&graph, std::slice::from_ref(data)).map_err(|error| error.cause().clone())
    }

    fn operand_role(&self, index: usize, _: &TensorType) -> OperandRole {
        if index == 0 { OperandRole::Data } else { OperandRole::Index }
    }

    fn is_deferred(&self) -> bool {
        true
    }

    fn expand(&self, graph: &mut Graph, node: NodeId) -> Result<Option<Values>, Error> {
        let (name, Some(data)) = (graph[node].name().to_owned(), graph[node].operand(0)) else { return Ok(None) };
        let setting = |slot: &Option<Value>| (slot.map(|x| graph.ty(x)), slot.and_then(|x| graph.known(x)));
        let settings: Vec<_> = graph[node].operands()[1..].iter().map(setting).collect();
        let Some(body) = self.resolve(graph.ty(data), &settings).map_err(|cause| cause.at(&name))? else {
            return Ok(None);
        };
        let copy = |new: &mut Graph, id, operands| {
            let results = new.copy_node(&body, id, operands)?;
            new.rename_node(results[0].node(), &name);
            Ok(results)
        };
        graph.splice_with(&body, &[data], copy).map(Some)
    }
}
