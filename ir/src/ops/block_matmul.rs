//! `block_matmul`.

use super::{Binary, BinaryKind, Dequantize, Extent, MatMul, Pad, PadMode, Reduce, ReduceKind, Reshape, Slice};
use super::{Unary, UnaryKind};
use crate::{
    Attributes, Call, DType, ElemType, Error, Granularity, Graph, NewNode, NodeId, OpError, OperandRole, Operator,
    Signature, Tensor, TensorType, Tensors, Types, Value, Values, ensure,
};

/// The largest code of a row.
const STEPS: f32 = 127.0;

/// Float rows, quantized in blocks of 32 as the model runs, times quantized weights: `x, weights, bias?`.
///
/// The weights are `[columns, depth]`, of up to 8 bits, with one grid, one for each column, or one for each run of whole
/// blocks. A block of a row has `scale = max(largest size / 127, 2⁻¹²⁶)` and `code = round(x · (1 / scale))`, ties to
/// even. Its sum of `code · (weight − zero point)` is exact. The result adds `f32(sum) · (weights' scale · scale)` for
/// each block in order, and then the bias. A row that is not finite gives NaN.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct BlockMatMul;

impl Attributes for BlockMatMul {}

impl BlockMatMul {
    /// How many values of a row share a scale. The last block may be shorter.
    pub const BLOCK: usize = 32;

    /// The operator.
    pub fn new() -> Self {
        Self
    }

    /// How many weights of a column share a grid, if this operator takes weights of that type.
    pub fn span(weights: &TensorType) -> Option<usize> {
        let grid = weights.elem.grid().filter(|grid| grid.storage().bits() <= 8)?;
        let [_, depth @ (1..)] = weights.fixed_shape()?[..] else { return None };
        match grid.granularity() {
            Granularity::Tensor | Granularity::Axis(0) => Some(depth),
            Granularity::Block { axis: 1, size } if size >= depth || size.is_multiple_of(Self::BLOCK) => {
                Some(size.min(depth))
            }
            _ => None,
        }
    }
}

/// A block's scale and codes.
fn quantize(block: &[f32]) -> (f32, Vec<i32>) {
    if !block.iter().all(|x| x.is_finite()) {
        return (f32::NAN, Vec::new());
    }
    let peak = block.iter().fold(0.0f32, |peak, x| peak.max(x.abs()));
    let scale = (peak / STEPS).max(f32::MIN_POSITIVE);
    (scale, block.iter().map(|x| (x * (1.0 / scale)).round_ties_even() as i32).collect())
}

impl Operator for BlockMatMul {
    fn name(&self) -> &'static str {
        "block_matmul"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        signature.at_most(3)?;
        let x = signature.ty(0)?;
        let weights = signature.ty(1)?;
        ensure!(x.elem == ElemType::F32 && x.rank() > 0, "its operand should be rows of f32, but is {}", x.summary());
        ensure!(
            Self::span(weights).is_some(),
            "its weights should be a matrix of up to 8 bits, with a grid for each row or each multiple of {} values of \
             a row, but are {}",
            Self::BLOCK,
            weights.summary()
        );
        let last = x.rank() - 1;
        weights.shape[1].unify(&x.shape[last], "the first operand's last axis")?;
        let bias = TensorType::new(DType::F32, [&weights.shape[0]]);
        if signature.operand_count() > 2 && !signature.ty(2)?.is_compatible(&bias) {
            return Err(OpError::mismatch("the bias", bias.summary(), signature.ty(2)?.summary()));
        }
        Ok(vec![x.with_shape(x.shape[..last].iter().chain([&weights.shape[0]]))])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let weights = call.operand(1)?;
        let (Some(grid), Some(span)) = (weights.elem().grid(), Self::span(&weights.ty())) else {
            return Err(OpError::MissingOperand { index: 1 });
        };
        let depth = weights.shape()[1];
        let is_signed = grid.storage().is_signed();
        let stored = |byte: u8| if is_signed { i32::from(byte as i8) } else { i32::from(byte) };
        let bias = call.optional(2).map(Tensor::to_f32);
        let mut results = Vec::with_capacity(call.shape().iter().product());
        for row in call.operand(0)?.to_f32().chunks(depth) {
            let blocks: Vec<_> = row.chunks(Self::BLOCK).map(quantize).collect();
            for (column, bytes) in weights.bytes().chunks(depth).enumerate() {
                let mut result = 0.0;
                for (index, ((scale, codes), bytes)) in blocks.iter().zip(bytes.chunks(Self::BLOCK)).enumerate() {
                    let (step, zero_point) = grid.channel(column * depth.div_ceil(span) + index * Self::BLOCK / span);
                    let sum: i32 =
                        codes.iter().zip(bytes).map(|(code, &byte)| code * (stored(byte) - zero_point)).sum();
                    result += sum as f32 * (step * scale);
                }
                results.push(bias.as_ref().map_or(result, |bias| result + bias[column]));
            }
        }
        Ok(vec![Tensor::from_vec(&call.shape(), results)])
    }

    fn operand_role(&self, index: usize, _: &TensorType) -> OperandRole {
        if index == 1 { OperandRole::Weight { axis: Some(0) } } else { OperandRole::Data }
    }

    fn expand(&self, graph: &mut Graph, node: NodeId) -> Result<Option<Values>, Error> {
        let node = graph[node].clone();
        let (Some(x), Some(weights)) = (node.operand(0), node.operand(1)) else { return Ok(None) };
        let Some(depth) = graph.ty(weights).shape[1].fixed() else { return Ok(None) };
        let rows = rounded(graph, node.name(), x, depth)?;
        let weights = graph.add(node.name(), Dequantize, &[weights])?;
        let product = NewNode::new(node.name(), MatMul::new(true), [Some(rows), Some(weights), node.operand(2)]);
        Ok(Some(Values::from_elem(graph.insert(product)?.value(), 1)))
    }
}

/// Adds the real values that the codes of `x` stand for.
fn rounded(graph: &mut Graph, name: &str, mut x: Value, depth: usize) -> Result<Value, Error> {
    let last = graph.ty(x).rank() - 1;
    let padded = depth.next_multiple_of(BlockMatMul::BLOCK);
    if padded > depth {
        let mut pads = vec![[0, 0]; last];
        pads.push([0, (padded - depth) as i64]);
        x = graph.add(name, Pad::new(pads, PadMode::Constant), &[x])?;
    }
    let ending_in = |sizes: &[usize]| {
        Reshape::new((0..last).map(Extent::Axis).chain(sizes.iter().map(|&size| Extent::Fixed(size))))
    };
    let [one, steps, least] = [1.0, STEPS, f32::MIN_POSITIVE].map(|x| graph.add_constant(name, Tensor::scalar(x)));
    let blocks = graph.add(name, ending_in(&[padded / BlockMatMul::BLOCK, BlockMatMul::BLOCK]), &[x])?;
    let sizes = graph.add(name, Unary::new(UnaryKind::Abs), &[blocks])?;
    let peaks = graph.add(name, Reduce::new(ReduceKind::Max, vec![last + 1], true), &[sizes])?;
    let scales = graph.add(name, Binary::DIV, &[peaks, steps])?;
    let scales = graph.add(name, Binary::new(BinaryKind::Max), &[scales, least])?;
    let factors = graph.add(name, Binary::DIV, &[one, scales])?;
    let scaled = graph.add(name, Binary::MUL, &[blocks, factors])?;
    let codes = graph.add(name, Unary::new(UnaryKind::Round), &[scaled])?;
    let values = graph.add(name, Binary::MUL, &[codes, scales])?;
    let rows = graph.add(name, ending_in(&[padded]), &[values])?;
    if padded == depth {
        return Ok(rows);
    }
    graph.add(name, Slice::new(vec![last], vec![0], vec![depth as i64]), &[rows])
}
