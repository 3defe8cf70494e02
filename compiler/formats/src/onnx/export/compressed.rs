//! Products whose rows are quantized as the model runs, and lookups in a table that is also a product's weights.

use qcc_ir::ops::{BlockMatMul, Cast, Dequantize, DynamicMatMul, MatMul};
use qcc_ir::{DType, Granularity, Node, OnnxName, OpError, Tensor, Value};

use super::draft::{int, ints};
use super::movement::gatherable;
use super::saturation;
use super::site::{Site, lacks};
use super::writer::{Result, Runtime, natural};

const MAT_MUL_N_BITS: OnnxName = OnnxName::new("com.microsoft", "MatMulNBits");

/// The `accuracy_level` of `MatMulNBits` that quantizes each block of a row to 8 bits.
pub const ROWS_IN_BYTES: i64 = 4;

/// The longest block that ONNX Runtime has a kernel for.
const LONGEST_BLOCK: usize = 256;

/// A smaller table is not worth the nodes that sharing it takes.
const LEAST_SHARED_WEIGHTS: usize = 1 << 14;

fn constant_weights<'a>(s: &Site<'a>, weights: Value) -> Result<&'a Tensor> {
    s.graph.constant(weights).map_or_else(|| lacks("weights that are not constant"), Ok)
}

/// The weights of a dynamic product as `[depth, columns]`, and what was added to each to make it unsigned.
fn dynamic_weights(s: &Site, value: Value) -> Result<(String, u8)> {
    let weights = constant_weights(s, value)?;
    let (stored, offset) = match s.runtime == Runtime::Any && saturation::may_saturate(weights, 0) {
        true => (saturation::unsigned(weights)?, 128),
        false => (weights.clone(), 0),
    };
    Ok((s.constant(s.graph.value_name(value), stored.transposed(&[1, 0])?), offset))
}

/// `MatMulInteger` takes one zero point for all rows, so each row's is taken out of its sums afterwards.
pub fn dynamic_matmul(s: &Site, _: &DynamicMatMul) -> Result<()> {
    let weights = constant_weights(s, s.operand(3)?)?;
    let (grid, depth) = (weights.elem().grid().ok_or(OpError::MissingOperand { index: 3 })?, weights.shape()[1].max(1));
    let column_sums = weights.as_slice::<i8>()?.chunks(depth).map(|column| column.iter().map(|&w| i32::from(w)).sum());
    let column_sums = s.constant("column_sums", Tensor::vector::<i32>(column_sums.collect()));
    let (stored, offset) = dynamic_weights(s, s.operand(3)?)?;
    let zero_point = if offset == 0 { String::new() } else { s.scalar(DType::U8, offset)? };
    let sums = s.op("MatMulInteger", &[&s.input(0)?, &stored, "", &zero_point]);
    let centered = s.cast(&s.op("Sub", &[&sums, &s.op("Mul", &[&s.input(2)?, &column_sums])]), DType::F32);
    let scales = s.constant("scale", Tensor::vector(grid.scales().to_vec()));
    let y = s.op("Mul", &[&s.op("Mul", &[&centered, &s.input(1)?]), &scales]);
    s.result(&if s.node.operand(4).is_some() { s.op("Add", &[&y, &s.input(4)?]) } else { y })
}

/// Weights as `MatMulNBits` holds them: unsigned, in 4 or 8 bits, and with each column padded to whole blocks.
struct Blocks<'a> {
    name: &'a str,
    weights: &'a Tensor,
    bits: usize,
    /// What is added to a code to make it unsigned.
    offset: u8,
    /// How many weights share a grid, and how many make a block of the file.
    span: usize,
    block: usize,
}

impl<'a> Blocks<'a> {
    fn new(s: &Site<'a>, value: Value) -> Result<Self> {
        let weights = constant_weights(s, value)?;
        let (Some(grid), Some(span)) = (weights.elem().grid(), BlockMatMul::span(&weights.ty())) else {
            return Err(OpError::MissingOperand { index: 1 });
        };
        let bits = if grid.storage().bits() <= 4 { 4 } else { 8 };
        let keeps_span = matches!(grid.granularity(), Granularity::Block { .. })
            && span.is_power_of_two()
            && (BlockMatMul::BLOCK..=LONGEST_BLOCK).contains(&span);
        let block = if keeps_span { span } else { BlockMatMul::BLOCK };
        let offset = u8::from(grid.storage().is_signed()) << (bits - 1);
        Ok(Self { name: s.graph.value_name(value), weights, bits, offset, span, block })
    }

    fn columns(&self) -> usize {
        self.weights.shape()[0]
    }

    fn depth(&self) -> usize {
        self.weights.shape()[1]
    }

    fn count(&self) -> usize {
        self.depth().div_ceil(self.block)
    }

    /// Each run of `len` codes made unsigned, packed, and padded to `bytes`.
    fn packed(&self, codes: &[u8], len: usize, bytes: usize) -> Vec<u8> {
        let mut packed = vec![0; self.columns() * bytes];
        let each = 8 / self.bits;
        for (codes, packed) in codes.chunks(len).zip(packed.chunks_mut(bytes)) {
            for (at, code) in codes.iter().enumerate() {
                packed[at / each] |= code.wrapping_add(self.offset) << (at % each * self.bits);
            }
        }
        packed
    }

    fn codes(&self, s: &Site) -> String {
        let shape = [self.columns(), self.count(), self.block * self.bits / 8];
        let packed = self.packed(self.weights.bytes(), self.depth(), shape[1] * shape[2]);
        s.constant(self.name, Tensor::from_vec(&shape, packed))
    }

    /// The scales, and the zero points unless all are mid-range.
    fn grids(&self, s: &Site) -> Result<[String; 2]> {
        let grid = self.weights.elem().grid().ok_or(OpError::MissingOperand { index: 1 })?;
        let (count, spans) = (self.count(), self.depth().div_ceil(self.span));
        let of_block = |at: usize| grid.channel(at / count * spans + at % count * self.block / self.span);
        let (scales, points): (Vec<_>, Vec<_>) = (0..self.columns() * count).map(of_block).unzip();
        let scales = s.constant("scale", Tensor::from_vec(&[self.columns(), count], scales));
        if points.iter().all(|point| point + i32::from(self.offset) == 1 << (self.bits - 1)) {
            return Ok([scales, String::new()]);
        }
        let shape = [self.columns(), (count * self.bits).div_ceil(8)];
        let points: Vec<_> = points.into_iter().map(|point| point as u8).collect();
        Ok([scales, s.constant("zero_point", Tensor::from_vec(&shape, self.packed(&points, count, shape[1])))])
    }
}

pub fn block_matmul(s: &Site, _: &BlockMatMul) -> Result<()> {
    let blocks = Blocks::new(s, s.operand(1)?)?;
    let [scales, zero_points] = blocks.grids(s)?;
    let inputs = [s.input(0)?, blocks.codes(s), scales, zero_points];
    let attributes = vec![
        int("K", blocks.depth()),
        int("N", blocks.columns()),
        int("bits", blocks.bits),
        int("block_size", blocks.block),
        int("accuracy_level", ROWS_IN_BYTES),
    ];
    let inputs = inputs.each_ref().map(String::as_str);
    let y = s.draft.borrow_mut().custom_node(MAT_MUL_N_BITS, &inputs, attributes, s.node.types()).remove(0);
    s.result(&if s.node.operand(2).is_some() { s.op("Add", &[&y, &s.input(2)?]) } else { y })
}

/// The constant that a product reads as `[columns, depth]` weights, if it is stored small.
fn small_weights(s: &Site, product: &Node) -> Option<Value> {
    if product.is::<DynamicMatMul>() {
        return product.operand(3);
    }
    if product.is::<BlockMatMul>() {
        return product.operand(1);
    }
    product.op_as::<MatMul>().filter(|op| op.transpose_b)?;
    let widening = &s.graph[product.operand(1)?.node()];
    widening.operand(0).filter(|_| widening.is::<Dequantize>() || widening.is::<Cast>())
}

/// Whether a table's numbers, less its zero point, are those that the weights store.
fn is_twin(table: &Tensor, weights: &Tensor) -> bool {
    if weights.rank() != 2 || weights.len() != table.len() || weights.shape()[0] != table.shape()[0] {
        return false;
    }
    let Some(grid) = table.elem().grid() else { return table == weights };
    let zero_point = grid.zero_point() as u8;
    weights.dtype() == DType::I8
        && table.dtype().size() == 1
        && table.bytes().iter().zip(weights.bytes()).all(|(code, &weight)| code.wrapping_sub(zero_point) == weight)
}

/// Writes a gather of rows from the initializer of a product, if that has the table's numbers. Returns whether it did.
pub fn tied_rows(s: &Site, indices: &str) -> Result<bool> {
    let is_large = |table: &&Tensor| table.rank() >= 2 && table.len() >= LEAST_SHARED_WEIGHTS;
    let Some(table) = s.graph.constant(s.operand(0)?).filter(is_large) else { return Ok(false) };
    let twin = s.graph.live_order().into_iter().find_map(|id| {
        let weights = small_weights(s, &s.graph[id])?;
        is_twin(table, s.graph.constant(weights)?).then_some((&s.graph[id], weights))
    });
    let Some((product, weights)) = twin else { return Ok(false) };
    let rank = s.ty(1)?.rank();
    let pick_columns = |stored: &str| {
        let columns = s.op_with("Gather", &[stored, indices], vec![int("axis", 1)]);
        s.op_with("Transpose", &[&columns], vec![ints("perm", &(1..=rank).chain([0]).collect::<Vec<_>>())])
    };

    let (mut rows, offset) = if product.is::<DynamicMatMul>() {
        let (stored, offset) = dynamic_weights(s, weights)?;
        (pick_columns(&stored), offset)
    } else if product.is::<BlockMatMul>() {
        let blocks = Blocks::new(s, weights)?;
        (unpacked(s, &blocks, &s.op("Gather", &[&blocks.codes(s), indices]), rank)?, blocks.offset)
    } else {
        let (name, weights) = (s.graph.value_name(weights), constant_weights(s, weights)?);
        match super::layers::is_gemm(s.graph, product) {
            true => (s.op("Gather", &[&gatherable(s, name, weights.clone()), indices]), 0),
            false => (pick_columns(&gatherable(s, name, weights.transposed(&[1, 0])?)), 0),
        }
    };
    if let Some(grid) = table.elem().grid() {
        let shift = s.scalar(DType::I32, grid.zero_point() - i32::from(offset))?;
        rows = s.cast(&s.op("Add", &[&s.cast(&rows, DType::I32), &shift]), table.dtype());
    }
    let rows = with_row_shape(s, &rows, rank, &table.shape()[1..]);
    s.define(s.id.value(), rows, natural(s.node.ty().rank()));
    Ok(true)
}

/// `rows` with its first `rank` axes as they are, and then `shape`.
fn with_row_shape(s: &Site, rows: &str, rank: usize, shape: &[usize]) -> String {
    s.op("Reshape", &[rows, &s.list([&vec![0; rank], shape].concat())])
}

/// The unsigned codes in `picked`, whose columns of `blocks` follow `rank` other axes.
fn unpacked(s: &Site, blocks: &Blocks<'_>, picked: &str, rank: usize) -> Result {
    let mut codes = s.cast(picked, DType::I32);
    if blocks.bits == 4 {
        let pairs = s.op("Unsqueeze", &[&codes, &s.list([-1])]);
        let shifted = s.op("Div", &[&pairs, &s.constant("places", Tensor::vector(vec![1i32, 16]))]);
        codes = s.op("Mod", &[&shifted, &s.scalar(DType::I32, 16)?]);
    }
    let padded = with_row_shape(s, &codes, rank, &[blocks.count() * blocks.block]);
    Ok(s.op("Slice", &[&padded, &s.list([0]), &s.list([blocks.depth()]), &s.list([rank])]))
}
