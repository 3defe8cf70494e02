//! Which ONNX tensor holds each value, and with its axes in what order.
//!
//! ONNX's spatial operators are channels first. Rather than wrap each in transposes, a value stays in whatever order
//! it was made in, until a reader needs another. A quantized value is an integer tensor, which each reader dequantizes.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use qcc_ir::ops::{Cast, Dequantize, Quantize};
use qcc_ir::{Clamp, DType, ElemType, Granularity, Graph, Grid, OpError, Storage, Tensor, TensorType, Value};

use super::draft::{Draft, int, ints};
use crate::onnx::{elements, proto};

pub type Result<T = String> = std::result::Result<T, OpError>;

/// The ONNX tensor's axis `i` is the value's axis `order[i]`.
pub type Order = Vec<usize>;

pub fn natural(rank: usize) -> Order {
    (0..rank).collect()
}

pub fn channels_first(rank: usize) -> Order {
    qcc_ir::ops::Transpose::channels_last(rank).inverse().perm
}

/// The ONNX axis that holds the value's `axis`.
pub fn place(order: &[usize], axis: usize) -> usize {
    order.iter().position(|&own| own == axis).unwrap_or(axis)
}

/// Whether storing values as `ty` already keeps them within `clamp`.
pub fn implies(ty: &TensorType, clamp: Clamp) -> bool {
    let saturates =
        |grid: &Grid| [clamp.min, clamp.max].map(|x| grid.quantize(x)) == [grid.storage().min(), grid.storage().max()];
    clamp.is_none() || ty.elem.per_tensor_grid().is_ok_and(saturates)
}

/// What a file is written for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Runtime {
    /// ONNX Runtime on any processor, which suits most other runtimes too.
    Any,
    /// One that does not saturate on `int8` weights, and runs `int8` activations well.
    FullRange,
    TensorRt,
}

pub struct Writer<'a> {
    pub graph: &'a Graph,
    /// The writers of a graph and of its bodies share one.
    pub draft: &'a RefCell<Draft>,
    pub opset: i64,
    pub runtime: Runtime,
    /// The oldest operator set that has all that was written.
    pub needed_opset: Cell<i64>,
    made: RefCell<HashMap<Value, (String, Order)>>,
    /// By value, order, and whether it is dequantized.
    views: RefCell<HashMap<(Value, Order, bool), String>>,
}

impl<'a> Writer<'a> {
    pub fn new(graph: &'a Graph, draft: &'a RefCell<Draft>, opset: i64, runtime: Runtime) -> Self {
        let (made, views) = Default::default();
        Self { graph, draft, opset, runtime, needed_opset: opset.into(), made, views }
    }

    pub fn require_opset(&self, opset: i64) {
        self.needed_opset.set(self.needed_opset.get().max(opset));
    }

    pub fn op(&self, op_type: &str, inputs: &[&str]) -> String {
        self.op_with(op_type, inputs, Vec::new())
    }

    pub fn op_with(&self, op_type: &str, inputs: &[&str], attributes: Vec<proto::Attribute>) -> String {
        self.draft.borrow_mut().node(op_type, inputs, attributes, 1).remove(0)
    }

    pub fn cast(&self, x: &str, dtype: DType) -> String {
        self.op_with("Cast", &[x], vec![int("to", elements::code(dtype))])
    }

    pub fn constant(&self, name: &str, tensor: Tensor) -> String {
        self.draft.borrow_mut().constant(name, tensor, false)
    }

    pub fn list(&self, values: impl IntoIterator<Item = impl TryInto<i64>>) -> String {
        self.constant("list", Tensor::vector(values.into_iter().filter_map(|x| x.try_into().ok()).collect()))
    }

    pub fn scalar(&self, dtype: DType, value: impl Into<f64>) -> Result {
        Ok(self.constant("number", Tensor::from_f64(dtype, &[], &[value.into()])?))
    }

    pub fn define(&self, value: Value, tensor: String, order: Order) {
        self.made.borrow_mut().insert(value, (tensor, order));
    }

    /// The tensor that holds `value` as it was made, unless that waits for a reader, as a weight does.
    pub fn made(&self, value: Value) -> Option<(String, Order)> {
        self.made.borrow().get(&value).cloned()
    }

    /// The order that `value` can be had in for nothing, unless any will do.
    pub fn own_order(&self, value: Value) -> Option<Order> {
        let source = self.graph[value.node()].operand(0).filter(|_| self.graph[value.node()].is::<Dequantize>());
        self.made(value).or_else(|| self.made(source?)).map(|(_, order)| order)
    }

    /// The type of `value` in `order`, which may have more axes than it, as broadcasting would add.
    fn type_in(&self, value: Value, order: &[usize]) -> Result<TensorType> {
        let ty = self.graph.ty(value);
        let shape = std::iter::repeat_n(1.into(), order.len() - ty.rank()).chain(ty.shape.iter().cloned());
        ty.reshaped(shape.collect())?.transposed(order)
    }

    /// A constant's tensor in `order`.
    pub fn tensor_in(&self, value: Value, order: &[usize]) -> Result<Option<Tensor>> {
        let Some(tensor) = self.graph.constant(value) else { return Ok(None) };
        tensor.reshaped(&[&vec![1; order.len() - tensor.rank()], tensor.shape()].concat())?.transposed(order).map(Some)
    }

    fn view(&self, value: Value, order: &[usize], is_real: bool, write: impl FnOnce() -> Result) -> Result {
        let key = (value, order.to_vec(), is_real);
        if let Some(tensor) = self.views.borrow().get(&key) {
            return Ok(tensor.clone());
        }
        let tensor = write()?;
        self.views.borrow_mut().insert(key, tensor.clone());
        Ok(tensor)
    }

    /// The tensor that holds `value` as it is stored, in `order`.
    pub fn stored(&self, value: Value, order: &[usize]) -> Result {
        self.view(value, order, false, || {
            let (node, ty) = (&self.graph[value.node()], self.graph.ty(value));
            if let Some((mut tensor, own)) = self.made(value) {
                let added = order.len() - own.len();
                if added > 0 {
                    tensor = self.op("Unsqueeze", &[&tensor, &self.list(0..added)]);
                }
                let own: Vec<_> = (0..added).chain(own.iter().map(|axis| axis + added)).collect();
                let perm: Vec<_> = order.iter().map(|&axis| place(&own, axis)).collect();
                return Ok(if own == order {
                    tensor
                } else {
                    self.op_with("Transpose", &[&tensor], vec![ints("perm", &perm)])
                });
            }
            if let Some(tensor) = self.tensor_in(value, order)? {
                return Ok(self.constant(self.graph.value_name(value), tensor));
            }
            let x = self.real(node.operand(0).ok_or(OpError::MissingOperand { index: 0 })?, order)?;
            match self.type_in(value, order)?.elem {
                ElemType::Quantized(grid) => self.quantize(&x, &self.type_in(value, order)?, &grid),
                elem if node.is::<Dequantize>() && elem == ElemType::F32 => Ok(x),
                _ => Ok(self.cast(&x, ty.elem.dtype())),
            }
        })
    }

    /// Whether a node is written only when it is read, in the reader's order: a weight, or a dequantization.
    pub fn waits_for_reader(&self, value: Value) -> bool {
        let node = &self.graph[value.node()];
        let converts_constant = node.operand(0).is_some_and(|x| self.graph.constant(x).is_some());
        self.graph.constant(value).is_some()
            || node.is::<Dequantize>()
            || (converts_constant && (node.is::<Quantize>() || node.is::<Cast>()))
    }

    /// The tensor that holds the real values of `value`, in `order`.
    pub fn real(&self, value: Value, order: &[usize]) -> Result {
        if !self.graph.ty(value).elem.is_quantized() {
            return self.stored(value, order);
        }
        self.view(value, order, true, || match self.tensor_in(value, order)? {
            Some(tensor) => self.dequantized_constant(self.graph.value_name(value), tensor),
            None => self.dequantize(&self.stored(value, order)?, &self.type_in(value, order)?),
        })
    }

    pub fn dequantized_constant(&self, name: &str, tensor: Tensor) -> Result {
        let ty = tensor.ty();
        // TensorRT's 4-bit weights are for float layers, in blocks.
        let may_pack =
            |grid: &Grid| self.runtime != Runtime::TensorRt || matches!(grid.granularity(), Granularity::Block { .. });
        let in_nibbles = ty.elem.grid().is_some_and(|grid| grid.storage().bits() <= 4 && may_pack(grid));
        let stored = self.draft.borrow_mut().constant(name, tensor, in_nibbles);
        self.convert("DequantizeLinear", &stored, &ty, in_nibbles)
    }

    /// The real values of the tensor `x`, whose type is `ty`.
    pub fn dequantize(&self, x: &str, ty: &TensorType) -> Result {
        self.convert("DequantizeLinear", x, ty, false)
    }

    fn convert(&self, op_type: &str, x: &str, ty: &TensorType, in_nibbles: bool) -> Result {
        let Some(grid) = ty.elem.grid() else { return Ok(x.into()) };
        let dtype = ty.elem.dtype();
        let (shape, attributes) = match grid.granularity() {
            Granularity::Axis(axis) => (vec![grid.scales().len()], vec![int("axis", axis)]),
            Granularity::Block { axis, size } => {
                let mut shape = ty.fixed_shape().unwrap_or_default();
                shape[axis] = shape[axis].div_ceil(size);
                (shape, vec![int("axis", axis), int("block_size", size)])
            }
            _ => (Vec::new(), Vec::new()),
        };
        if in_nibbles || dtype.size() == 2 || attributes.len() == 2 {
            self.require_opset(21);
        }
        let scale = self.constant("scale", Tensor::from_vec(&shape, grid.scales().to_vec()));
        let is_implied = dtype == DType::I32 || (in_nibbles && grid.zero_points().iter().all(|&point| point == 0));
        let zero_point = if is_implied {
            String::new()
        } else {
            let zero_points = Tensor::from_vec(&shape, grid.zero_points().to_vec()).converted(dtype)?;
            self.draft.borrow_mut().constant("zero_point", zero_points, in_nibbles)
        };
        Ok(self.op_with(op_type, &[x, &scale, &zero_point], attributes))
    }

    /// The floats `x` on the grid of `ty`. A grid with fewer bits than its type takes a `Clip` as well.
    fn quantize(&self, x: &str, ty: &TensorType, grid: &Grid) -> Result {
        let (storage, dtype) = (grid.storage(), ty.elem.dtype());
        if dtype == DType::I32 {
            return Err(OpError::Unsupported("values quantized to more than 16 bits".into()));
        }
        if Storage::of(dtype) == Some(storage) {
            return self.convert("QuantizeLinear", x, ty, false);
        }
        // ONNX Runtime cannot clip 16-bit integers, and TensorRT cannot clip any.
        if (dtype.size() > 1 || self.runtime == Runtime::TensorRt) && grid.is_per_tensor() {
            let (min, max) = grid.range();
            return self.convert("QuantizeLinear", &self.clamp(x, DType::F32, Clamp { min, max })?, ty, false);
        }
        let bounds = [self.scalar(dtype, storage.min())?, self.scalar(dtype, storage.max())?];
        Ok(self.op("Clip", &[&self.convert("QuantizeLinear", x, ty, false)?, &bounds[0], &bounds[1]]))
    }

    pub fn clamp(&self, x: &str, dtype: DType, clamp: Clamp) -> Result {
        let bound = |bound: f32| if bound.is_finite() { self.scalar(dtype, bound) } else { Ok(String::new()) };
        Ok(match clamp {
            Clamp::NONE => x.into(),
            Clamp::RELU => self.op("Relu", &[x]),
            _ => self.op("Clip", &[x, &bound(clamp.min)?, &bound(clamp.max)?]),
        })
    }

    /// The real values `x` as the type `ty` stores them.
    pub fn store(&self, x: &str, ty: &TensorType) -> Result {
        ty.elem.grid().map_or(Ok(x.into()), |grid| self.quantize(x, ty, grid))
    }

    /// Defines `value` from its real values `x`, which are in `order` and not yet clamped.
    pub fn define_real(&self, value: Value, x: &str, order: Order, clamp: Clamp) -> Result<()> {
        let ty = self.type_in(value, &order)?;
        let dtype = if ty.elem.is_quantized() { DType::F32 } else { ty.elem.dtype() };
        let x = self.clamp(x, dtype, if implies(&ty, clamp) { Clamp::NONE } else { clamp })?;
        let stored = self.store(&x, &ty)?;
        self.draft.borrow_mut().name_result(&stored, self.graph.value_name(value));
        self.define(value, stored, order);
        Ok(())
    }
}
