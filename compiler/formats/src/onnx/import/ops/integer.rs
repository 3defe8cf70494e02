//! Operators on quantized operands. Each becomes its float operator between conversions, which lowering fuses.

use qcc_ir::ops::{BlockMatMul, Dequantize, Expand, Gather, MatMul, ReduceKind, UnaryKind};
use qcc_ir::{DType, Granularity, Grid, Storage, Tensor, Value, ensure};

use super::Handler::One;
use super::quantized::{Parameters, dynamic_quantize};
use super::{Node, Result, Table, elementwise, products, reductions, spatial};
use crate::onnx::export::compressed::ROWS_IN_BYTES;
use crate::onnx::import::node::{axis_of, count_of, unsupported};
use crate::onnx::import::scales::on_grid;
use crate::onnx::import::source::unpack;

pub const TABLE: Table = &[
    ("QLinearConv", One(conv)),
    ("QLinearMatMul", One(|n| stored(n, products::matmul(n, real(n, 0, -2)?, real(n, 3, -1)?)?, 6))),
    ("ms.QGemm", One(gemm)),
    ("ms.QLinearAdd", One(|n| stored(n, n.add(real(n, 0, 0)?, real(n, 3, 0)?)?, 6))),
    ("ms.QLinearMul", One(|n| stored(n, n.mul(real(n, 0, 0)?, real(n, 3, 0)?)?, 6))),
    ("ms.QLinearSigmoid", One(|n| stored(n, n.unary(UnaryKind::Sigmoid, real(n, 0, 0)?)?, 3))),
    ("ms.QLinearLeakyRelu", One(|n| stored(n, elementwise::leaky_relu(n, real(n, 0, 0)?)?, 3))),
    ("ms.QLinearSoftmax", One(|n| stored(n, reductions::softmax(n, real(n, 0, 0)?, n.int("opset", 13))?, 3))),
    ("ms.QLinearWhere", One(|n| stored(n, n.select(n.input(0)?, real(n, 1, 0)?, real(n, 4, 0)?)?, 7))),
    ("ms.QLinearAveragePool ms.QLinearGlobalAveragePool", One(pool)),
    ("ms.QLinearConcat", One(concat)),
    ("ConvInteger", One(conv_integer)),
    ("MatMulInteger", One(|n| matmul_integer(n, [n.input(0)?, n.input(1)?], [n.optional(2), n.optional(3)]))),
    ("ms.MatMulIntegerToFloat", One(matmul_integer_to_float)),
    ("ms.DynamicQuantizeMatMul", One(dynamic_quantize_matmul)),
    ("ms.MatMulNBits", One(matmul_n_bits)),
    ("ms.GatherBlockQuantized", One(gather_blocks)),
];

/// The real values of the input at `index`, whose scale and zero point follow it.
fn real(n: &Node, index: usize, axis: i64) -> Result {
    Parameters::at(n, index + 1, axis)?.dequantize(n, n.stored(index)?)
}

/// `y` on the grid whose scale is the input at `index`.
fn stored(n: &Node, y: Value, index: usize) -> Result {
    let tensor = n.source.output.first().map_or("", String::as_str);
    Parameters { tensor, ..Parameters::at(n, index, 1)? }.quantize(n, y, n.dtype(n.input(0)?).into())
}

/// The real values of a bias in units of the data's scale times the weights', which are inputs 1 and 4.
fn real_bias(n: &Node, index: usize) -> Result<Option<Value>> {
    let Some(bias) = n.optional(index) else { return Ok(None) };
    let (data, weights) = (n.input(1)?, n.input(4)?);
    let scale = match n.known(data).filter(|data| data.len() == 1).zip(n.known(weights)) {
        Some((data, weights)) => {
            n.constant(Tensor::vector(weights.to_f32().iter().map(|scale| scale * data.to_f32()[0]).collect()))
        }
        None => n.mul(data, weights)?,
    };
    let tensor = &n.source.input[index];
    Parameters { scale, zero_point: None, axis: -1, block: 0, tensor }.dequantize(n, bias).map(Some)
}

fn conv(n: &Node) -> Result {
    n.channels_first(stored(n, spatial::conv(n, real(n, 0, 1)?, real(n, 3, 0)?, real_bias(n, 8)?)?, 6)?)
}

fn gemm(n: &Node) -> Result {
    let weights = real(n, 3, i64::from(!n.flag("transB", false)))?;
    let bias = real_bias(n, 6)?.map(|bias| n.scaled(bias, n.float("alpha", 1.0))).transpose()?;
    let y = products::gemm(n, real(n, 0, 0)?, weights, bias)?;
    if n.optional(7).is_some() { stored(n, y, 7) } else { Ok(y) }
}

fn pool(n: &Node) -> Result {
    let (x, is_last) = (real(n, 0, 0)?, n.flag("channels_last", false));
    let x = if is_last { x } else { n.channels_last(x)? };
    let is_global = n.op_type() == "QLinearGlobalAveragePool";
    let y =
        stored(n, if is_global { spatial::global(n, ReduceKind::Mean, x) } else { spatial::average_pool(n, x) }?, 3)?;
    if is_last { Ok(y) } else { n.channels_first(y) }
}

fn concat(n: &Node) -> Result {
    let parts: Vec<_> = (2..n.inputs.len().max(3)).step_by(3).map(|index| real(n, index, 0)).collect::<Result<_>>()?;
    stored(n, n.concat(&parts, n.axis(parts[0], 0)?)?, 0)
}

/// `x` less its zero point, as `i32`. Several zero points lie along `axis`.
fn centered(n: &Node, x: Value, zero_point: Option<Value>, axis: usize) -> Result {
    let x = n.cast(x, DType::I32)?;
    let Some(zero_point) = zero_point else { return Ok(x) };
    let is_list = n.rank(zero_point) == 1;
    let zero_point = if is_list { n.along(zero_point, axis, n.rank(x))? } else { zero_point };
    n.sub(x, n.cast(zero_point, DType::I32)?)
}

/// Constant weights on a grid of scale 1, if no sum of their products with bytes can pass 2²⁴. Integer kernels then
/// give the exact sums as floats. Each index along `axis` is an output channel.
fn unit_weights(n: &Node, weights: Value, zero_point: Option<Value>, axis: usize) -> Option<Value> {
    let zero_points = zero_point.map_or(Some(Tensor::scalar(0)), |zero_point| n.known(zero_point))?.to_i64();
    let (tensor, channels) = (n.known(weights)?, n.fixed_size(weights, axis).ok()?);
    let granularity = if zero_points.len() == 1 { Granularity::Tensor } else { Granularity::Axis(axis) };
    let (scales, zero_points) = zero_points.into_iter().map(|zero_point| (1.0, zero_point as i32)).unzip();
    let grid = Grid::new(Storage::of(tensor.dtype())?, granularity, scales, zero_points).ok()?;
    let run: usize = tensor.shape()[axis + 1..].iter().product();
    let mut sizes = vec![0.0; channels];
    for (index, weight) in tensor.with_elem(grid.clone()).ok()?.centered().into_iter().enumerate() {
        sizes[index / run % channels] += weight.abs();
    }
    sizes.iter().all(|size| size * 255.0 < f64::from(1 << 24)).then(|| n.reinterpret(weights, grid).ok())?
}

/// Bytes as themselves, on a grid of scale 1.
fn unit_data(n: &Node, x: Value) -> Result {
    let storage = Storage::of(n.dtype(x)).filter(|storage| storage.bits() == 8);
    let Some(storage) = storage else { return unsupported(format!("data of type {}", n.dtype(x))) };
    n.reinterpret(x, Grid::per_tensor(storage, 1.0, 0)?)
}

fn conv_integer(n: &Node) -> Result {
    let (x, weights) = (n.channels_last(n.input(0)?)?, n.channels_last(n.input(1)?)?);
    if n.rank(x) == 5 {
        return unsupported("3 spatial axes");
    }
    let (conv, zero_point) = (spatial::conv_op(n, x)?, n.optional(2));
    let Some(unit) = unit_weights(n, weights, n.optional(3), 0) else {
        let operands = [centered(n, x, zero_point, n.rank(x))?, centered(n, weights, n.optional(3), 0)?];
        return n.channels_first(n.op(conv, &operands)?);
    };
    let sums = |x| n.cast(n.op_as(conv.clone(), &[unit_data(n, x)?, unit], DType::F32)?, DType::I32);
    // Padding adds nothing, so the zero point's share differs along the borders.
    let share = |zero_point| sums(n.op(Expand, &[zero_point, n.sizes(x, 0..n.rank(x))?])?);
    n.channels_first(zero_point.map_or(sums(x), |zero_point| n.sub(sums(x)?, share(zero_point)?))?)
}

fn matmul_integer(n: &Node, [a, b]: [Value; 2], [a_zero, b_zero]: [Option<Value>; 2]) -> Result {
    let (row_axis, column_axis) = (n.rank(a).saturating_sub(2), n.rank(b).saturating_sub(1));
    let Some(unit) = (n.rank(b) == 2).then(|| unit_weights(n, b, b_zero, 1)).flatten() else {
        return products::matmul(n, centered(n, a, a_zero, row_axis)?, centered(n, b, b_zero, column_axis)?);
    };
    let sums = |a| n.cast(n.op_as(MatMul::new(false), &[unit_data(n, a)?, unit], DType::F32)?, DType::I32);
    let Some(zero_point) = a_zero else { return sums(a) };
    let ones = Tensor::from_f32(n.dtype(a), &[n.fixed_size(b, 0)?], &vec![1.0; n.fixed_size(b, 0)?])?;
    let zero_point = centered(n, zero_point, None, 0)?;
    let zero_point = if n.rank(zero_point) == 1 { n.along(zero_point, row_axis, n.rank(a))? } else { zero_point };
    n.sub(sums(a)?, n.mul(zero_point, sums(n.constant(ones))?)?)
}

fn rescaled(n: &Node, sums: Value, scales: [Value; 2], bias: Option<Value>) -> Result {
    n.biased(n.mul(n.cast(sums, DType::F32)?, n.mul(scales[0], scales[1])?)?, bias)
}

fn matmul_integer_to_float(n: &Node) -> Result {
    let sums = matmul_integer(n, [n.input(0)?, n.input(1)?], [n.optional(4), n.optional(5)])?;
    rescaled(n, sums, [n.input(2)?, n.input(3)?], n.optional(6))
}

fn dynamic_quantize_matmul(n: &Node) -> Result {
    let [a, scale, zero_point] = dynamic_quantize(n, n.input(0)?)?;
    let sums = matmul_integer(n, [a, n.input(1)?], [Some(zero_point), n.optional(3)])?;
    rescaled(n, sums, [scale, n.input(2)?], n.optional(4))
}

/// The first `kept` integers of `bits` bits in each of `rows` runs of whole bytes.
fn unpacked_rows(packed: &Tensor, bits: u8, [rows, kept]: [usize; 2]) -> Result<Tensor> {
    let width = packed.len() / rows.max(1) * usize::from(8 / bits);
    ensure!(width >= kept, "its packed values do not fill {rows} runs of {kept}");
    let all = unpack(packed.bytes(), bits, DType::U8.into(), &[rows, width])?;
    Ok(all.strided(&[rows, kept], 0, &[width as isize, 1]))
}

/// Rows of a table with a scale for each block. Its integers have a 4-bit type, or are packed into bytes.
fn gather_blocks(n: &Node) -> Result {
    let data = n.stored(0)?;
    let (Some(mut table), Some(scales), true) = (n.known(data), n.setting(2), n.knows_from(3)) else {
        return unsupported("a table that is not constant");
    };
    let axis = axis_of(n.int("quantize_axis", 1), table.rank())?;
    let size = count_of(n.int("block_size", 128), "block_size")?;
    let bits = n.int("bits", 4);
    let mut zero_points = n.setting(3);
    let (storage, default_zero_point) = match table.elem().grid() {
        Some(grid) => (grid.storage(), 0),
        None if table.dtype() == DType::U8 && matches!(bits, 2 | 4 | 8) && axis + 1 == table.rank() => {
            let mut shape = table.shape().to_vec();
            shape[axis] *= 8 / bits as usize;
            table = unpack(table.bytes(), bits as u8, DType::U8.into(), &shape)?;
            let blocks = [shape[..axis].iter().product(), shape[axis].div_ceil(size.max(1))];
            zero_points = zero_points.map(|packed| unpacked_rows(&packed, bits as u8, blocks)).transpose()?;
            (Storage::new(bits as u8, false, false)?, 1 << (bits - 1))
        }
        None => return unsupported(format!("{bits} bits along axis {axis} of a table of {}", table.dtype())),
    };
    let zero_points = zero_points.map_or(vec![default_zero_point], |x| x.to_i64().iter().map(|&z| z as i32).collect());
    let table = on_grid(&table, storage, Granularity::Block { axis, size }, &scales.to_f32(), zero_points)?;
    let gather = Gather::new(axis_of(n.int("gather_axis", 0), table.rank())?);
    n.op(gather, &[n.op(Dequantize, &[n.named_constant(&n.source.input[0], table)])?, n.input(1)?])
}

/// Weights of a few bits, packed column by column, with a scale for each block of a column.
fn matmul_n_bits(n: &Node) -> Result {
    let (depth, columns, block, bits) =
        (n.positive("K")?, n.positive("N")?, n.positive("block_size")?, n.int("bits", 4));
    let quantizes_rows = n.int("accuracy_level", 0) == ROWS_IN_BYTES;
    let is_packed = |index| n.optional(index).is_none_or(|x| n.dtype(x) == DType::U8 && n.known(x).is_some());
    let (Some(weights), Some(scales), 2 | 4 | 8, true, None) =
        (n.setting(1), n.setting(2), bits, is_packed(1) && is_packed(3), n.optional(4))
    else {
        return unsupported("weights that are reordered, not constant, or have float zero points");
    };
    let (storage, blocks) = (Storage::new(bits as u8, false, false)?, depth.div_ceil(block));
    let unpacked = |packed: &Tensor, kept: usize| unpacked_rows(packed, bits as u8, [columns, kept]);
    let zero_points =
        n.setting(3).map_or(Ok(vec![1 << (bits - 1)]), |packed| unpacked(&packed, blocks).map(|x| x.to_i64()))?;
    let zero_points = zero_points.into_iter().map(|zero_point| zero_point as i32).collect();
    ensure!(scales.len() == columns * blocks, "it needs a scale for each of {} blocks", columns * blocks);
    let granularity = Granularity::Block { axis: 1, size: block };
    let weights = on_grid(&unpacked(&weights, depth)?, storage, granularity, &scales.to_f32(), zero_points)?;
    let x = n.input(0)?;
    let is_in_blocks = quantizes_rows && n.dtype(x) == DType::F32 && BlockMatMul::span(&weights.ty()).is_some();
    let weights = n.named_constant(&n.source.input[1], weights);
    if is_in_blocks {
        return n.op(BlockMatMul::new(), &[x, weights].into_iter().chain(n.optional(5)).collect::<Vec<_>>());
    }
    n.biased(n.matmul(x, n.op(Dequantize, &[weights])?, true)?, n.optional(5))
}
