//! One operator of the file while it is imported, and the steps that importers share.

use qcc_ir::limits::MAX_RANK;
use qcc_ir::ops::{Cast, Clip, Dequantize, Quantize, Requantize, Reshape, Slice, Transpose};
use qcc_ir::{
    Clamp, Dim, ElemType, Graph, Grid, NewNode, NodeId, OpError, Operator, Role, Storage, Tensor, TensorType, Value,
};

use super::tensors::node_name;
use super::{Importer, described, table};
use crate::tflite::file::fields::activation;
use crate::tflite::file::{Field, OperatorEntry, Table};
use qcc_ir::diagnostic::{Error, ErrorKind, Result};

pub(super) struct Site<'a, 'f> {
    pub importer: &'a mut Importer<'f>,
    pub entry: &'a OperatorEntry<'f>,
    pub options: Table<'f>,
    pub name: String,
    newest: Option<NodeId>,
}

pub(super) fn unsupported(what: impl ToString) -> Error {
    OpError::Unsupported(what.to_string()).into()
}

pub(super) fn invalid(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Model, cause)
}

/// A count or a size, which files store with a sign.
pub(super) fn size(value: impl Into<i64>) -> Result<usize> {
    let value = value.into();
    u32::try_from(value).map(|size| size as usize).map_err(|_| invalid(format!("{value} is not a size")))
}

/// An axis, which counts from the end if it is negative.
pub(super) fn axis(value: impl Into<i64>, rank: usize) -> Result<usize> {
    let value = value.into();
    let axis = usize::try_from(if value < 0 { value + rank as i64 } else { value }).ok().filter(|&axis| axis < rank);
    axis.ok_or_else(|| invalid(format!("there is no axis {value} among {rank}")))
}

/// What the fused activation with this code does.
pub(super) fn clamp(code: u8) -> Result<Clamp> {
    match code {
        activation::NONE => Ok(Clamp::NONE),
        activation::RELU => Ok(Clamp::RELU),
        activation::RELU_N1_TO_1 => Ok(Clamp { min: -1.0, max: 1.0 }),
        activation::RELU6 => Ok(Clamp::RELU6),
        other => Err(unsupported(format!("the fused activation with code {other}"))),
    }
}

pub(super) fn needs_sizes(what: &str) -> Error {
    unsupported(format!("{what} that is not known until the model runs"))
        .with_help("if the input has free dimensions, fix them with --shape NAME=1x224x224x3")
}

impl<'a, 'f> Site<'a, 'f> {
    pub fn import(importer: &'a mut Importer<'f>, entry: &'a OperatorEntry<'f>) -> Result<()> {
        let first = entry.outputs.first();
        let name = first.map_or_else(|| described(&entry.code), |&index| node_name(importer.file, index));
        let import = table::importer(&entry.code).ok_or_else(|| unsupported(described(&entry.code)))?;
        let mut site = Self { importer, entry, options: entry.options, name, newest: None };
        import(&mut site).map_err(|error| error.within(described(&entry.code)).at_node(site.name))
    }

    pub fn graph(&self) -> &Graph {
        &self.importer.graph
    }

    pub fn ty(&self, value: Value) -> TensorType {
        self.graph().ty(value).clone()
    }

    pub fn input_count(&self) -> usize {
        self.entry.inputs.len()
    }

    pub fn output_count(&self) -> usize {
        self.entry.outputs.len()
    }

    pub fn tensor_index(&self, position: usize) -> Result<usize> {
        Ok(self.entry.inputs.get(position).copied().flatten().ok_or(OpError::MissingOperand { index: position })?)
    }

    pub fn has_input(&self, position: usize) -> bool {
        self.entry.inputs.get(position).is_some_and(Option::is_some)
    }

    pub fn input(&mut self, position: usize) -> Result<Value> {
        self.importer.value(self.tensor_index(position)?)
    }

    /// The weights of an operator that computes on elements of type `data`.
    ///
    /// TensorFlow 1 stored the signed weights of a float operator as `UINT8`, and LiteRT reads them as signed.
    pub fn weights(&mut self, position: usize, data: &ElemType) -> Result<Value> {
        let weights = self.input(position)?;
        let Some(tensor) = self.graph().constant(weights).filter(|_| data.is_float()) else { return Ok(weights) };
        let Some(grid) = tensor.elem().grid().filter(|grid| grid.storage() == Storage::U8) else { return Ok(weights) };
        let signed = Grid::new(Storage::I8, grid.granularity(), grid.scales().to_vec(), vec![0])?;
        let tensor = Tensor::from_bytes(signed, tensor.shape(), tensor.bytes())?;
        let name = self.graph().value_name(weights).to_owned();
        Ok(self.importer.graph.add_constant(&name, tensor))
    }

    pub fn optional(&mut self, position: usize) -> Result<Option<Value>> {
        self.has_input(position).then(|| self.input(position)).transpose()
    }

    pub fn is_variable(&self, position: usize) -> Result<bool> {
        Ok(self.importer.file.tensors[self.tensor_index(position)?].is_variable)
    }

    pub fn input_elem(&self, position: usize) -> Result<ElemType> {
        self.importer.elem(self.tensor_index(position)?)
    }

    pub fn result_elem(&self) -> Result<ElemType> {
        self.importer.elem(self.entry.outputs[0])
    }

    /// The size that the file gives to an axis of the result. It may be stale.
    pub fn stated_result_size(&self, axis: usize) -> Option<usize> {
        usize::try_from(*self.importer.file.tensors[self.entry.outputs[0]].shape.get(axis)?).ok()
    }

    pub fn custom_options(&self) -> &[u8] {
        self.entry.custom_options
    }

    /// An input that must be a constant, or arithmetic on fixed shapes.
    pub fn known(&mut self, position: usize, what: &str) -> Result<Tensor> {
        let value = self.input(position)?;
        self.graph().known(value).cloned().ok_or_else(|| needs_sizes(what))
    }

    pub fn ints(&mut self, position: usize, what: &str) -> Result<Vec<i64>> {
        const MOST: usize = 1 << 16;
        let tensor = self.known(position, what)?;
        if tensor.len() > MOST {
            return Err(invalid(format!("{what} has {} values", tensor.len())));
        }
        Ok(tensor.to_i64())
    }

    pub fn int(&mut self, position: usize, what: &str) -> Result<i64> {
        match self.ints(position, what)?[..] {
            [value] => Ok(value),
            _ => Err(invalid(format!("{what} should be one number"))),
        }
    }

    pub fn fixed_shape(&self, value: Value) -> Result<Vec<usize>> {
        self.ty(value).fixed_shape().ok_or_else(|| needs_sizes("a shape"))
    }

    pub fn size_of(&self, value: Value, axis: usize) -> Result<usize> {
        self.ty(value).dim(axis)?.fixed().ok_or_else(|| needs_sizes("a size"))
    }

    pub fn size_option(&self, field: Field<i32>) -> Result<usize> {
        size(self.options.get(field)?)
    }

    /// A list with at most one number for each axis.
    pub fn int_list_option(&self, field: Field<()>) -> Result<Vec<i64>> {
        let list = self.options.vector::<i32>(field)?;
        if list.len() > MAX_RANK {
            return Err(invalid(format!("a list of {} axes is past the limit of {MAX_RANK}", list.len())));
        }
        Ok(list.to_vec().into_iter().map(i64::from).collect())
    }

    pub fn clamp(&self, field: Field<u8>) -> Result<Clamp> {
        clamp(self.options.get(field)?)
    }

    pub fn constant(&mut self, tensor: Tensor) -> Value {
        self.importer.graph.add_constant(&format!("{}/const", self.name), tensor)
    }

    pub fn insert(&mut self, op: impl Operator, operands: &[Option<Value>], elems: Vec<ElemType>) -> Result<Value> {
        let name = format!("{}/{}", self.name, op.name());
        self.insert_node(NewNode::new(&name, op, operands.iter().copied()).declaring(elems))
    }

    fn insert_node(&mut self, node: NewNode) -> Result<Value> {
        let id = self.importer.graph.insert(node).map_err(|error| error.cause().clone())?;
        self.newest = Some(id);
        Ok(id.value())
    }

    pub fn add(&mut self, op: impl Operator, operands: &[Value]) -> Result<Value> {
        self.insert(op, &operands.iter().copied().map(Some).collect::<Vec<_>>(), Vec::new())
    }

    pub fn add_as(&mut self, op: impl Operator, operands: &[Value], elem: ElemType) -> Result<Value> {
        self.insert(op, &operands.iter().copied().map(Some).collect::<Vec<_>>(), vec![elem])
    }

    /// `op`, with the element type of the file's result. One that has no integer form runs on real values.
    pub fn compute(&mut self, op: impl Operator, operands: &[Value]) -> Result<Value> {
        let operands = match op.role() {
            Role::Plain => operands.iter().map(|&value| self.real(value)).collect::<Result<_>>()?,
            _ => operands.to_vec(),
        };
        self.add_as(op, &operands, self.result_elem()?)
    }

    pub fn real(&mut self, value: Value) -> Result<Value> {
        if self.ty(value).elem.is_quantized() { self.add(Dequantize, &[value]) } else { Ok(value) }
    }

    /// The same real values in another element type.
    pub fn convert(&mut self, value: Value, to: ElemType) -> Result<Value> {
        let from = self.ty(value).elem;
        match (from.is_quantized(), to.is_quantized()) {
            _ if from == to => Ok(value),
            (true, true) => self.add_as(Requantize, &[value], to),
            (true, false) if to.is_float() => self.add_as(Dequantize, &[value], to),
            (false, true) => self.add_as(Quantize, &[value], to),
            _ => self.add_as(Cast, &[value], to),
        }
    }

    pub fn clamped(&mut self, value: Value, clamp: Clamp) -> Result<Value> {
        if clamp.is_none() { Ok(value) } else { self.add_as(Clip::new(clamp), &[value], self.ty(value).elem) }
    }

    pub fn reshaped(&mut self, value: Value, shape: &[Dim]) -> Result<Value> {
        let from = self.ty(value).shape;
        if *from == *shape {
            return Ok(value);
        }
        self.add(Reshape::between(&from, shape).ok_or_else(|| needs_sizes("a shape"))?, &[value])
    }

    pub fn transposed(&mut self, value: Value, perm: &[usize]) -> Result<Value> {
        self.add(Transpose::new(perm), &[value])
    }

    /// Transposes the constant behind any conversions, so that passes find weights as they would in any other layer.
    pub fn transposed_weights(&mut self, weights: Value, perm: &[usize]) -> Result<Value> {
        const MOST_CONVERSIONS: usize = 4;
        let (mut source, mut conversions) = (weights, Vec::new());
        while conversions.len() < MOST_CONVERSIONS {
            let node = &self.graph()[source.node()];
            let [Some(operand)] = *node.operands() else { break };
            if node.op().role() != Role::Converts && !node.is::<Cast>() {
                break;
            }
            conversions.push(node.clone());
            source = operand;
        }
        let Some(tensor) = self.graph().constant(source) else { return self.transposed(weights, perm) };
        let (name, tensor) = (self.graph().value_name(source).to_owned(), tensor.transposed(perm)?);
        let mut value = self.importer.graph.add_constant(&name, tensor);
        for node in conversions.iter().rev() {
            value = self.insert_node(node.with_operands([value]).declaring([node.ty().transposed(perm)?.elem]))?;
        }
        Ok(value)
    }

    pub fn sliced(&mut self, value: Value, axis: usize, start: usize, length: usize) -> Result<Value> {
        self.add(Slice::new(vec![axis], vec![start as i64], vec![(start + length) as i64]), &[value])
    }

    /// Makes `value` the operator's only result.
    pub fn finish(&mut self, value: Value) -> Result<()> {
        if self.output_count() != 1 {
            return Err(invalid(format!("it should have one result, but has {}", self.output_count())));
        }
        self.define(0, value)
    }

    pub fn define(&mut self, position: usize, value: Value) -> Result<()> {
        let index = self.entry.outputs[position];
        let value = self.convert(value, self.importer.elem(index)?)?;
        if self.newest == Some(value.node()) && qcc_ir::flat::is_marker(&self.graph()[value.node()]) {
            self.importer.graph.rename_node(value.node(), &self.name);
            self.importer.graph.rename_value(value, &node_name(self.importer.file, index));
        } else if self.newest == Some(value.node()) {
            self.importer.graph.rename_node(value.node(), &node_name(self.importer.file, index));
        }
        match self.importer.values.insert(index, value) {
            Some(_) => Err(invalid("its result is written twice, or is also an input: the graph has a cycle")),
            None => Ok(()),
        }
    }
}
