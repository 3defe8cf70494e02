//! Adding nodes under one source node's name, folding what is already known.

use std::cell::{Ref, RefCell};
use std::collections::HashMap;
use std::sync::Arc;

use qcc_ir::ops::{
    Binary, BinaryKind, Cast, Dequantize, MatMul, Reduce, ReduceKind, Reinterpret, Reshape, Slice, Transpose, Unary,
    UnaryKind, Where,
};
use qcc_ir::{
    Attrs, DType, ElemType, Graph, NewNode, NodeId, OpError, Operator, Rounding, Tensor, TensorType, Value,
    evaluate_node,
};

pub type Result<T = Value, E = OpError> = std::result::Result<T, E>;

/// A graph under construction. Its methods take `&self`, so that calls nest like the formulas that they spell.
#[derive(Default)]
pub struct Builder {
    graph: RefCell<Graph>,
    name: RefCell<String>,
    /// Keeps a weight that several layers share a single constant.
    rearranged: RefCell<HashMap<Value, Vec<Rearranged>>>,
    /// Each sequence, by the placeholder that stands for it.
    sequences: RefCell<HashMap<Value, Sequence>>,
}

/// What is known of a sequence of tensors.
#[derive(Clone)]
pub enum Sequence {
    Listed(Vec<Value>),
    /// One that a loop carries, with the tensor that the present step has put at its end.
    Growing(Option<Value>),
    /// One that a loop has made: the slices of this value along its first axis.
    Stacked(Value),
}

/// A weight after an operator that only moves its values.
struct Rearranged {
    op: &'static str,
    attrs: Attrs,
    result: Value,
}

impl Builder {
    pub fn graph(&self) -> Ref<'_, Graph> {
        self.graph.borrow()
    }

    pub fn finish(self) -> Graph {
        self.graph.into_inner()
    }

    /// Sets the name of the nodes that follow.
    pub fn begin(&self, name: &str) {
        name.clone_into(&mut self.name.borrow_mut());
    }

    /// Gives a value its tensor's name, if it was made since [`begin`](Self::begin).
    pub fn name_value(&self, value: Value, name: &str) {
        let mut graph = self.graph.borrow_mut();
        let is_input = graph[value.node()].is::<qcc_ir::ops::Input>();
        if !name.is_empty() && !is_input && graph.value_name(value) == *self.name.borrow() {
            graph.rename_value(value, name);
        }
    }

    pub fn input(&self, name: &str, ty: TensorType) -> Result {
        let is_half = ty.elem.dtype() == DType::F16;
        let input = self.graph.borrow_mut().add_input(name, ty).map_err(|error| error.cause().clone())?;
        self.begin(&format!("{name}/widen"));
        if is_half { self.cast(input, DType::F32) } else { Ok(input) }
    }

    /// The constant that stands for an input.
    pub fn fixed_input(&self, name: &str, tensor: &Tensor) -> Result {
        let dtype = if tensor.dtype() == DType::F16 { DType::F32 } else { tensor.dtype() };
        Ok(self.named_constant(name, tensor.converted(dtype)?))
    }

    pub fn ty(&self, value: Value) -> TensorType {
        self.graph().ty(value).clone()
    }

    pub fn rank(&self, value: Value) -> usize {
        self.graph().ty(value).rank()
    }

    pub fn dtype(&self, value: Value) -> DType {
        self.graph().ty(value).elem.dtype()
    }

    pub fn known(&self, value: Value) -> Option<Tensor> {
        self.graph().known(value).cloned()
    }

    /// The operand of `value`'s node, if that is a `T`.
    pub fn operand_of<T: Operator>(&self, value: Value) -> Option<Value> {
        let graph = self.graph();
        graph.producer::<T>(value).and(graph[value.node()].operand(0))
    }

    pub fn named_constant(&self, name: &str, tensor: Tensor) -> Value {
        self.graph.borrow_mut().add_constant(name, tensor)
    }

    pub fn constant(&self, tensor: Tensor) -> Value {
        self.named_constant(&self.name.borrow(), tensor)
    }

    /// A placeholder that stands for a sequence. No node may read it.
    pub fn placeholder(&self, sequence: Sequence) -> Value {
        let placeholder = self.constant(Tensor::scalar(0u8));
        self.sequences.borrow_mut().insert(placeholder, sequence);
        placeholder
    }

    pub fn is_sequence(&self, value: Value) -> bool {
        self.sequences.borrow().contains_key(&value)
    }

    pub fn sequence_of(&self, placeholder: Value) -> Option<Sequence> {
        self.sequences.borrow().get(&placeholder).cloned()
    }

    /// A value from around the body that `start` begins, as that body reads it.
    pub fn enter(&self, start: Value, value: Value) -> Result {
        qcc_ir::flat::enter(&mut self.graph.borrow_mut(), start, value).map_err(|error| error.cause().clone())
    }

    /// `x` as ONNX means it, where quantized values are plain integers.
    pub fn plain(&self, x: Value) -> Result {
        if self.ty(x).elem.is_quantized() { self.reinterpret(x, self.dtype(x)) } else { Ok(x) }
    }

    /// A scalar of `like`'s type.
    pub fn scalar(&self, like: Value, value: impl Into<f64>) -> Result {
        Ok(self.constant(Tensor::from_f64(self.dtype(like), &[], &[value.into()])?))
    }

    /// Adds a node as it is, and returns all its results.
    pub fn node(&self, op: impl Operator, operands: &[Option<Value>], declared: &[ElemType]) -> Result<Vec<Value>> {
        let node = NewNode::new(&self.name.borrow(), op, operands.iter().copied());
        let id = self.insert(node.declaring(declared.iter().cloned()))?;
        Ok(self.graph().results(id).into_vec())
    }

    /// Like [`node`](Self::node), for an operator whose type is not known here.
    pub fn shared_node(&self, op: Arc<dyn Operator>, operands: &[Option<Value>]) -> Result<Vec<Value>> {
        let id = self.insert(NewNode::shared(&self.name.borrow(), op, operands.iter().copied()))?;
        Ok(self.graph().results(id).into_vec())
    }

    fn insert(&self, node: NewNode) -> Result<NodeId> {
        self.graph.borrow_mut().insert(node).map_err(|error| error.cause().clone())
    }

    pub fn op(&self, op: impl Operator, operands: &[Value]) -> Result {
        self.folded(NewNode::new(&self.name.borrow(), op, operands.iter().copied()))
    }

    pub fn op_as(&self, op: impl Operator, operands: &[Value], elem: impl Into<ElemType>) -> Result {
        self.folded(NewNode::new(&self.name.borrow(), op, operands.iter().copied()).declaring([elem.into()]))
    }

    fn folded(&self, node: NewNode) -> Result {
        let id = self.insert(node)?;
        if let Some(tensor) = self.known(id.value()) {
            return Ok(self.constant(tensor));
        }
        Ok(self.rearranged_weight(id).unwrap_or(id.value()))
    }

    /// A weight must reach its layer as a constant, or as a dequantized one, to be seen as a weight.
    fn rearranged_weight(&self, id: NodeId) -> Option<Value> {
        let node = self.graph()[id].clone();
        let rearranges = node.is::<Transpose>() || node.is::<Reshape>() || node.is::<Slice>();
        let x = node.operand(0).filter(|_| rearranges && node.operands().len() == 1)?;
        let stored = self.operand_of::<Dequantize>(x).unwrap_or(x);
        let tensor = self.known(stored)?;
        let op = node.op().name();
        let attrs = node.op().attrs();
        let is_same = |earlier: &&Rearranged| earlier.op == op && earlier.attrs == attrs;
        if let Some(earlier) = self.rearranged.borrow().get(&x).and_then(|all| all.iter().find(is_same)) {
            return Some(earlier.result);
        }
        let moved = evaluate_node(&node, &[Some(&tensor)], Rounding::Float).ok()?.pop()?;
        let name = self.graph().value_name(stored).to_owned();
        let mut value = self.named_constant(&name, moved);
        if stored != x {
            let dequantize = self.graph()[x.node()].with_operands([value]);
            value = self.insert(dequantize).ok()?.value();
        }
        self.rearranged.borrow_mut().entry(x).or_default().push(Rearranged { op, attrs, result: value });
        Some(value)
    }

    /// The same stored integers as another type: with another grid, or with none.
    pub fn reinterpret(&self, x: Value, elem: impl Into<ElemType>) -> Result {
        let (elem, x) = (elem.into(), self.operand_of::<Reinterpret>(x).unwrap_or(x));
        match self.known(x) {
            _ if self.ty(x).elem == elem => Ok(x),
            Some(tensor) if tensor.dtype() == elem.dtype() => {
                let name = self.graph().value_name(x).to_owned();
                Ok(self.named_constant(&name, tensor.with_elem(elem)?))
            }
            _ => self.op_as(Reinterpret, &[x], elem),
        }
    }

    pub fn cast(&self, x: Value, dtype: DType) -> Result {
        if self.dtype(x) == dtype { Ok(x) } else { self.op_as(Cast, &[x], dtype) }
    }

    pub fn unary(&self, kind: UnaryKind, x: Value) -> Result {
        self.op(Unary::new(kind), &[x])
    }

    pub fn binary(&self, kind: BinaryKind, a: Value, b: Value) -> Result {
        self.op(Binary::new(kind), &[a, b])
    }

    /// A function of `x` and a number.
    pub fn with_number(&self, kind: BinaryKind, x: Value, number: impl Into<f64>) -> Result {
        self.binary(kind, x, self.scalar(x, number)?)
    }

    pub fn add(&self, a: Value, b: Value) -> Result {
        self.binary(BinaryKind::Add, a, b)
    }

    /// `x` plus a bias, if there is one.
    pub fn biased(&self, x: Value, bias: Option<Value>) -> Result {
        bias.map_or(Ok(x), |bias| self.add(x, bias))
    }

    pub fn sub(&self, a: Value, b: Value) -> Result {
        self.binary(BinaryKind::Sub, a, b)
    }

    pub fn mul(&self, a: Value, b: Value) -> Result {
        self.binary(BinaryKind::Mul, a, b)
    }

    pub fn div(&self, a: Value, b: Value) -> Result {
        self.binary(BinaryKind::Div, a, b)
    }

    pub fn scaled(&self, x: Value, factor: impl Into<f64>) -> Result {
        let factor = factor.into();
        if factor == 1.0 { Ok(x) } else { self.with_number(BinaryKind::Mul, x, factor) }
    }

    pub fn select(&self, condition: Value, a: Value, b: Value) -> Result {
        self.op(Where, &[condition, a, b])
    }

    pub fn reduce(&self, kind: ReduceKind, x: Value, axes: impl IntoIterator<Item = usize>, keep: bool) -> Result {
        let axes: Vec<_> = axes.into_iter().collect();
        if axes.is_empty() { Ok(x) } else { self.op(Reduce::new(kind, axes, keep), &[x]) }
    }

    pub fn matmul(&self, a: Value, b: Value, transpose_b: bool) -> Result {
        self.op(MatMul::new(transpose_b), &[a, b])
    }
}
