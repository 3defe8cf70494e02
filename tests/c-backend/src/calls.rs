//! The call in `kernels.c` that computes each node. Shifts and bounds come from the IR's own arithmetic.

use qcc::ir::arithmetic::{Adder, Bounds, Multiplier, Store};
use qcc::ir::ops::{Binary, BinaryKind, Clip, Conv, Geometry, MatMul, MaxPool, Reduce, ReduceKind, Requantize};
use qcc::ir::ops::{Reshape, Transpose, Unary, Window};
use qcc::ir::{Clamp, DType, Graph, Grid, NodeId, Rounding, Tensor, Value, contiguous_strides};

/// Why the chip cannot run a node.
type Refusal = Box<dyn std::error::Error>;

/// The chip's memory holds no larger tensor. It also keeps every sum far inside 64 bits.
const MAX_ELEMENTS: usize = 1 << 20;

pub enum Argument {
    Read(Value),
    /// A constant array of this C type.
    Table(&'static str, Vec<i64>),
    Text(String),
}

/// A kernel and its arguments, of which the last, the result, is left out.
pub struct Call(pub &'static str, pub Vec<Argument>);

use Argument::{Read, Table, Text};

fn grid(graph: &Graph, value: Value) -> Result<&Grid, Refusal> {
    let ty = graph.ty(value);
    let is_symmetric = |grid: &&Grid| grid.zero_points().iter().all(|&point| point == 0);
    let grid = ty.elem.grid().filter(|grid| grid.storage().dtype() == DType::I8).filter(is_symmetric);
    Ok(grid.ok_or_else(|| format!("{} is not symmetric int8; quantize with `--target c --io int8`", ty.summary()))?)
}

fn shape(graph: &Graph, value: Value) -> Result<Vec<usize>, Refusal> {
    let shape = graph.ty(value).fixed_shape().filter(|shape| (1..=MAX_ELEMENTS).contains(&shape.iter().product()));
    Ok(shape.ok_or_else(|| format!("a tensor must have 1 to {MAX_ELEMENTS} elements"))?)
}

/// The shift, brought within the range outside which a byte would be 0 or saturate anyway.
fn shift(multiplier: Multiplier) -> Result<i64, Refusal> {
    match multiplier {
        Multiplier::Shift { shift, divisor } => Ok(shift.clamp(-40, 9 + divisor.ilog2() as i32).into()),
        _ => Err("it rescales with a multiplier; quantize with `--target c`".into()),
    }
}

fn bounds(grid: &Grid, clamp: Clamp) -> Argument {
    let Bounds { low, high, .. } = Bounds::new(grid, clamp);
    Text(format!("(struct bounds){{{low}, {high}}}"))
}

fn window(geometry: &Geometry) -> Argument {
    let Geometry { batch, channels, input, output, kernel, stride, dilation, pad_before, .. } = geometry;
    let pairs =
        [input, output, kernel, stride, dilation, pad_before].map(|[down, across]| format!("{{{down}, {across}}}"));
    Text(format!("&(struct window){{{batch}, {channels}, {}}}", pairs.join(", ")))
}

fn numbers<const N: usize>(values: [i64; N]) -> Argument {
    Text(values.map(|value| value.to_string()).join(", "))
}

/// A node with its first operand, which is per tensor like its result.
struct Site<'a> {
    graph: &'a Graph,
    node: NodeId,
    x: Value,
    shape: Vec<usize>,
    data: &'a Grid,
    result: &'a Grid,
}

/// The call for `node`, or `None` for a reshape, which needs none.
pub fn call(graph: &Graph, node: NodeId) -> Result<Option<Call>, Refusal> {
    let x = graph[node].operand(0).ok_or("it has no operand")?;
    let (data, result) = (grid(graph, x)?, grid(graph, node.value())?);
    shape(graph, node.value())?;
    graph.ty(x).check_movable()?;
    let (site, op) = (Site { graph, node, x, shape: shape(graph, x)?, data, result }, graph[node].op());
    let count = numbers([site.shape.iter().product::<usize>() as i64]);
    Ok(Some(if graph[node].is::<Reshape>() {
        return Ok(None);
    } else if let Some(conv) = op.downcast::<Conv>() {
        let weights = site.constant(1)?;
        site.products(&conv.geometry(&site.shape, weights.shape())?, conv.groups, weights, conv.clamp)?
    } else if let Some(matmul) = op.downcast::<MatMul>() {
        // One row of weights for each column makes it a convolution of one tap.
        let weights = site.constant(1)?.transposed(if matmul.transpose_b { &[0, 1] } else { &[1, 0] })?;
        let rows = site.shape[..site.shape.len() - 1].iter().product();
        site.products(&Window::default().geometry(&[1, rows, weights.shape()[1]], [1, 1])?, 1, &weights, matmul.clamp)?
    } else if let Some(add) = op.downcast::<Binary>().filter(|op| op.kind == BinaryKind::Add) {
        site.add(count, add.clamp)?
    } else if let Some(pool) = op.downcast::<MaxPool>() {
        Call("max_pool", vec![window(&pool.window.geometry(&site.shape, pool.kernel)?), Read(x)])
    } else if let Some(reduce) = op.downcast::<Reduce>() {
        site.sum(reduce)?
    } else if let Some(transpose) = op.downcast::<Transpose>() {
        let strides = contiguous_strides(&site.shape);
        let axes = transpose.perm.iter().flat_map(|&axis| [site.shape[axis] as i64, strides[axis] as i64]);
        Call(
            "transpose",
            vec![count, numbers([strides.len() as i64]), Table("int32_t", axes.chain([0]).collect()), Read(x)],
        )
    } else {
        Call("look_up", vec![count, Table("int8_t", site.table()?), Read(x)])
    }))
}

impl Site<'_> {
    fn rounding(&self) -> Rounding {
        self.graph.rounding()
    }

    fn constant(&self, index: usize) -> Result<&Tensor, Refusal> {
        let constant = self.graph[self.node].operand(index).and_then(|value| self.graph.constant(value));
        Ok(constant.ok_or("its weights and bias must be constants")?)
    }

    fn products(&self, geometry: &Geometry, groups: usize, weights: &Tensor, clamp: Clamp) -> Result<Call, Refusal> {
        let node = &self.graph[self.node];
        let stored = node.operand(1).ok_or("it has no weights")?;
        shape(self.graph, stored)?;
        let store = Store::for_products(self.data, grid(self.graph, stored)?, &node.ty().elem, clamp, self.rounding())?;
        let outputs = weights.shape()[0];
        let shifts = (0..outputs).map(|channel| shift(store.multiplier(channel))).collect::<Result<_, _>>()?;
        let bias = if node.operand(2).is_some() { self.constant(2)?.to_i64() } else { vec![0; outputs] };
        let arguments = vec![
            window(geometry),
            numbers([groups as i64, outputs as i64]),
            Table("int8_t", weights.to_i64()),
            Table("int32_t", bias),
            Table("int8_t", shifts),
            bounds(self.result, clamp),
            Read(self.x),
        ];
        Ok(Call("conv", arguments))
    }

    fn add(&self, count: Argument, clamp: Clamp) -> Result<Call, Refusal> {
        let other =
            self.graph[self.node].operand(1).filter(|&other| self.graph.ty(other).shape == self.graph.ty(self.x).shape);
        let other = other.ok_or("the chip's add does not broadcast")?;
        let adder = Adder::new(self.data, grid(self.graph, other)?, self.result, self.rounding())?;
        let Adder::Integer { headroom, operands, result } = adder else {
            return Err("it rescales in floating point; quantize with `--target c`".into());
        };
        let shifts = numbers([headroom.into(), shift(operands[0])?, shift(operands[1])?, shift(result)?]);
        Ok(Call("add", vec![count, shifts, bounds(self.result, clamp), Read(self.x), Read(other)]))
    }

    fn sum(&self, reduce: &Reduce) -> Result<Call, Refusal> {
        let (first, last) = reduce.axes.iter().min().zip(reduce.axes.iter().max()).ok_or("it reduces no axis")?;
        if !(*first..*last).all(|axis| reduce.axes.contains(&axis)) {
            return Err("the axes that it reduces must be side by side".into());
        }
        let parts = [&self.shape[..*first], &self.shape[*first..=*last], &self.shape[last + 1..]];
        let [outer, length, inner] = parts.map(|sizes| sizes.iter().product::<usize>());
        let divisor = match reduce.kind {
            ReduceKind::Mean => length,
            ReduceKind::Sum => 1,
            _ => return Err("the chip reduces only by sum and mean".into()),
        };
        let store = Store::for_mean(self.data, divisor, &self.result.clone().into(), self.rounding())?;
        let sizes = numbers([outer as i64, length as i64, inner as i64, shift(store.multiplier(0))?, divisor as i64]);
        Ok(Call("sum", vec![sizes, bounds(self.result, Clamp::NONE), Read(self.x)]))
    }

    /// The result for each byte, if the node is a function of one value.
    fn table(&self) -> Result<Vec<i64>, Refusal> {
        let node = &self.graph[self.node];
        if let Some(unary) = node.op_as::<Unary>() {
            return Ok(unary.table(self.data, self.result).into_iter().map(i64::from).collect());
        }
        let clamp = node.op_as::<Clip>().map(|clip| clip.clamp).or(node.is::<Requantize>().then_some(Clamp::NONE));
        let clamp = clamp.ok_or_else(|| format!("the chip has no `{}`", node.op().name()))?;
        let store = Store::new(&[self.data.scale().into()], 1, &node.ty().elem, clamp, self.rounding())?;
        Ok((-128..128).map(|byte| store.apply(byte, 0) as i64).collect())
    }
}
