//! Convolutions, matrix products, pools and reductions.

use qcc_ir::ops::{
    ArgExtreme, AvgPool, Binary, Clip, Conv, ConvTranspose, Coordinates, Cumulative, Extent, Gather, Interpolation,
    MatMul, MaxPool, Padding, Reduce, ReduceKind, Reinterpret, Reshape, Resize, Softmax, TopK, Unary, UnaryKind,
    Window,
};
use qcc_ir::{Clamp, DType, Grid, Operator, Role, Tensor, Value};

use super::site::{Site, axis, invalid, needs_sizes, size, unsupported};
use crate::tflite::file::Field;
use crate::tflite::file::fields::{
    batch_matmul, conv, cumsum, depthwise, fully_connected, padding, pool, reducer, resize_bilinear, resize_nearest,
    softmax, transpose_conv,
};
use crate::tflite::nearest;
use qcc_ir::diagnostic::Result;

fn pair(site: &Site<'_, '_>, [height, width]: [Field<i32>; 2]) -> Result<[usize; 2]> {
    Ok([site.size_option(height)?, site.size_option(width)?])
}

fn window(site: &Site<'_, '_>, padding: Field<u8>, stride: [Field<i32>; 2]) -> Result<Window> {
    let padding = match site.options.get(padding)? {
        padding::SAME => Padding::Same,
        padding::VALID => Padding::Explicit([0; 4]),
        other => return Err(invalid(format!("there is no padding with code {other}"))),
    };
    Ok(Window::new(pair(site, stride)?, padding))
}

/// Sums of products. Integer weights under float data are a way to store floats, so they are dequantized.
fn products(
    site: &mut Site<'_, '_>,
    op: impl Operator,
    x: Value,
    weights: Value,
    bias: Option<Value>,
) -> Result<Value> {
    let mut bias = bias.filter(|&bias| site.ty(bias).element_count() != Some(0));
    if let Some(bias) = &mut bias {
        *bias = site.reshaped(*bias, &[qcc_ir::Dim::product(&site.ty(*bias).shape)])?;
    }
    let mut operands = vec![x, weights];
    if !site.ty(x).elem.is_quantized() {
        operands[1] = site.real(weights)?;
    }
    // Models with 16-bit activations store 64-bit biases.
    let wide = bias.and_then(|bias| site.graph().known(bias)).filter(|bias| bias.dtype() == DType::I64);
    if let Some(wide) = wide.map(Tensor::to_i64) {
        match wide.iter().map(|&steps| i32::try_from(steps)).collect() {
            Ok(narrow) => bias = Some(site.constant(Tensor::vector::<i32>(narrow))),
            Err(_) => return products_in_float(site, op, [x, weights], &wide),
        }
    }
    operands.extend(bias);
    site.compute(op, &operands)
}

/// An integer layer whose bias is too large for the IR's 32 bits.
fn products_in_float(
    site: &mut Site<'_, '_>,
    op: impl Operator,
    [x, weights]: [Value; 2],
    bias: &[i64],
) -> Result<Value> {
    let data_scale = site.ty(x).elem.per_tensor_grid()?.scale();
    let weight_elem = site.ty(weights).elem;
    let scales = weight_elem.grid().ok_or_else(|| invalid("its data is quantized, but its weights are not"))?.scales();
    let real = bias.iter().zip(scales.iter().cycle()).map(|(&steps, scale)| steps as f32 * data_scale * scale);
    let operands = [site.real(x)?, site.real(weights)?, site.constant(Tensor::vector::<f32>(real.collect()))];
    site.add(op, &operands)
}

/// The data, the weights and the bias, at these positions.
fn product_operands(
    site: &mut Site<'_, '_>,
    [data, weights, bias]: [usize; 3],
) -> Result<(Value, Value, Option<Value>)> {
    let x = site.input(data)?;
    Ok((x, site.weights(weights, &site.ty(x).elem)?, site.optional(bias)?))
}

fn groups(site: &Site<'_, '_>, x: Value, weights: Value) -> Result<usize> {
    Ok(site.size_of(x, 3)? / site.size_of(weights, 3)?.max(1))
}

pub(super) fn conv(site: &mut Site<'_, '_>) -> Result<()> {
    let (x, weights, bias) = product_operands(site, [0, 1, 2])?;
    let mut window = window(site, conv::PADDING, [conv::STRIDE_H, conv::STRIDE_W])?;
    window.dilation = pair(site, [conv::DILATION_H, conv::DILATION_W])?;
    let op = Conv::new(window, groups(site, x, weights)?).with_clamp(site.clamp(conv::ACTIVATION)?);
    let y = products(site, op, x, weights, bias)?;
    site.finish(y)
}

pub(super) fn depthwise(site: &mut Site<'_, '_>) -> Result<()> {
    let (x, weights, bias) = product_operands(site, [0, 1, 2])?;
    let weights = site.transposed_weights(weights, &[3, 1, 2, 0])?;
    let mut window = window(site, depthwise::PADDING, [depthwise::STRIDE_H, depthwise::STRIDE_W])?;
    window.dilation = pair(site, [depthwise::DILATION_H, depthwise::DILATION_W])?;
    let op = Conv::new(window, groups(site, x, weights)?).with_clamp(site.clamp(depthwise::ACTIVATION)?);
    let y = products(site, op, x, weights, bias)?;
    site.finish(y)
}

pub(super) fn transpose_conv(site: &mut Site<'_, '_>) -> Result<()> {
    let (x, weights, bias) = product_operands(site, [2, 1, 3])?;
    // The batch, which comes before these two sizes, may be free.
    let shape = site.input(0)?;
    let plane = site.sliced(shape, 0, 1, 2)?;
    let plane = site.graph().known(plane).ok_or_else(|| needs_sizes("a shape"))?.to_i64();
    let [height, width] = plane[..] else { return Err(invalid("its result should have four axes")) };
    let window = window(site, transpose_conv::PADDING, [transpose_conv::STRIDE_H, transpose_conv::STRIDE_W])?;
    let clamp = site.clamp(transpose_conv::ACTIVATION)?;
    let y = transposed_products(site, window, [size(height)?, size(width)?], clamp, [x, weights], bias)?;
    site.finish(y)
}

/// A transposed convolution whose result has this height and width.
pub(super) fn transposed_products(
    site: &mut Site<'_, '_>,
    mut window: Window,
    result: [usize; 2],
    clamp: Clamp,
    [x, weights]: [Value; 2],
    bias: Option<Value>,
) -> Result<Value> {
    let kernel = [site.size_of(weights, 1)?, site.size_of(weights, 2)?];
    // The crop at the start is the padding of a convolution over the result. The end follows from the result's size.
    let before = window.geometry(&[1, result[0], result[1], 1], kernel)?.pad_before;
    let (mut after, mut extra) = ([0; 2], [0; 2]);
    for axis in 0..2 {
        let whole = site.size_of(x, axis + 1)?.saturating_sub(1) * window.stride[axis] + kernel[axis];
        after[axis] = whole.saturating_sub(before[axis] + result[axis]);
        extra[axis] = (before[axis] + result[axis]).saturating_sub(whole);
    }
    window.padding = Padding::Explicit([before[0], before[1], after[0], after[1]]);
    products(site, ConvTranspose::new(window, extra, 1).with_clamp(clamp), x, weights, bias)
}

fn resize(site: &mut Site<'_, '_>, interpolation: Interpolation, coordinates: Coordinates) -> Result<()> {
    let (x, sizes) = (site.input(0)?, site.input(1)?);
    let y = match site.graph().known(sizes).filter(|sizes| sizes.len() == 2).map(Tensor::to_i64).as_deref() {
        Some(&[height, width]) => {
            let op = Resize::new(Some([size(height)?, size(width)?]), interpolation, coordinates);
            let resized = site.compute(op.clone(), &[x])?;
            picked_as_litert_does(site, &op, x)?.unwrap_or(resized)
        }
        _ => site.compute(Resize::new(None, interpolation, coordinates), &[x, sizes])?,
    };
    site.finish(y)
}

/// A gather along each axis, if LiteRT's rounding makes it pick other pixels than `op` does.
fn picked_as_litert_does(site: &mut Site<'_, '_>, op: &Resize, mut x: Value) -> Result<Option<Value>> {
    /// Comparing the two takes memory for each pixel of a side.
    const LONGEST_SIDE: usize = 1 << 16;
    let (Ok(height), Ok(width), Some(to)) = (site.size_of(x, 1), site.size_of(x, 2), op.size) else { return Ok(None) };
    if !op.picks_pixels() || to.iter().any(|&side| side > LONGEST_SIDE) {
        return Ok(None);
    }
    let from = [height, width];
    let picks = [0, 1].map(|axis| nearest::picks(op.coordinates, from[axis], to[axis]));
    if (0..2).all(|axis| nearest::exact_picks(op, axis, from[axis], to[axis]) == picks[axis]) {
        return Ok(None);
    }
    for (picks, axis) in picks.into_iter().zip(1..) {
        let indices = site.constant(Tensor::vector(picks.into_iter().map(|pixel| pixel as i32).collect()));
        x = site.add(Gather::new(axis), &[x, indices])?;
    }
    Ok(Some(x))
}

fn coordinates(site: &Site<'_, '_>, align_corners: Field<u8>, half_pixel: Field<u8>) -> Result<Coordinates> {
    match (site.options.flag(align_corners)?, site.options.flag(half_pixel)?) {
        (false, false) => Ok(Coordinates::Asymmetric),
        (true, false) => Ok(Coordinates::AlignCorners),
        (false, true) => Ok(Coordinates::HalfPixel),
        (true, true) => Err(unsupported("aligning both the corners and the pixels' centres")),
    }
}

pub(super) fn resize_bilinear(site: &mut Site<'_, '_>) -> Result<()> {
    resize(site, Interpolation::Linear, coordinates(site, resize_bilinear::ALIGN_CORNERS, resize_bilinear::HALF_PIXEL)?)
}

pub(super) fn resize_nearest(site: &mut Site<'_, '_>) -> Result<()> {
    match coordinates(site, resize_nearest::ALIGN_CORNERS, resize_nearest::HALF_PIXEL)? {
        Coordinates::Asymmetric => resize(site, Interpolation::Floor, Coordinates::Asymmetric),
        coordinates => resize(site, Interpolation::Nearest, coordinates),
    }
}

pub(super) fn fully_connected(site: &mut Site<'_, '_>) -> Result<()> {
    if site.options.get(fully_connected::WEIGHTS_FORMAT)? != 0 {
        return Err(unsupported("a shuffled order of weights"));
    }
    let (mut x, weights, bias) = product_operands(site, [0, 1, 2])?;
    let (depth, ty) = (site.size_of(weights, 1)?, site.ty(x));
    let is_matrix = ty.rank() == 2 && ty.shape[1].is(depth);
    if !is_matrix && !site.options.flag(fully_connected::KEEP_DIMS)? {
        x = site.add(Reshape::new([Extent::Rest, Extent::Fixed(depth)]), &[x])?;
    }
    let op = MatMul::new(true).with_clamp(site.clamp(fully_connected::ACTIVATION)?);
    let y = products(site, op, x, weights, bias)?;
    site.finish(y)
}

pub(super) fn batch_matmul(site: &mut Site<'_, '_>) -> Result<()> {
    let (mut a, b) = (site.input(0)?, site.input(1)?);
    let rank = site.ty(a).rank();
    if site.options.flag(batch_matmul::TRANSPOSE_LEFT)? && rank >= 2 {
        a = site.transposed(a, &(0..rank - 2).chain([rank - 1, rank - 2]).collect::<Vec<_>>())?;
    }
    let op = MatMul::new(site.options.flag(batch_matmul::TRANSPOSE_RIGHT)?);
    let y = products(site, op, a, b, None)?;
    site.finish(y)
}

fn pool<T: Operator>(site: &mut Site<'_, '_>, new: fn([usize; 2], Window) -> T) -> Result<()> {
    let (x, window) = (site.input(0)?, window(site, pool::PADDING, [pool::STRIDE_H, pool::STRIDE_W])?);
    let pooled = site.compute(new(pair(site, [pool::HEIGHT, pool::WIDTH])?, window), &[x])?;
    let y = site.clamped(pooled, site.clamp(pool::ACTIVATION)?)?;
    site.finish(y)
}

pub(super) fn average_pool(site: &mut Site<'_, '_>) -> Result<()> {
    pool(site, AvgPool::new)
}

pub(super) fn max_pool(site: &mut Site<'_, '_>) -> Result<()> {
    pool(site, MaxPool::new)
}

pub(super) fn reduce(site: &mut Site<'_, '_>, kind: ReduceKind) -> Result<()> {
    let x = site.input(0)?;
    let rank = site.ty(x).rank();
    let axes = site.ints(1, "a list of axes")?.into_iter().map(|value| axis(value, rank));
    let axes: std::collections::BTreeSet<_> = axes.collect::<Result<_>>()?;
    let op = Reduce::new(kind, axes.into_iter().collect(), site.options.flag(reducer::KEEP_DIMS)?);
    let y = if op.role() == Role::MovesValues { site.add(op, &[x])? } else { site.compute(op, &[x])? };
    site.finish(y)
}

pub(super) fn arg_extreme(site: &mut Site<'_, '_>, smallest: bool) -> Result<()> {
    let x = site.input(0)?;
    let op = ArgExtreme::new(smallest, axis(site.int(1, "an axis")?, site.ty(x).rank())?);
    let y = site.add_as(op, &[x], site.result_elem()?)?;
    site.finish(y)
}

pub(super) fn top_k(site: &mut Site<'_, '_>) -> Result<()> {
    let x = site.real_input(0)?;
    let last = axis(-1, site.ty(x).rank())?;
    let count = site.input(1)?;
    let found = match site.known_int(count) {
        Some(count) => site.add(TopK::new(last, size(count)?, false), &[x])?.node(),
        None => site.add(TopK::new(last, 0, false), &[x, count])?.node(),
    };
    (0..site.output_count().min(2)).try_for_each(|position| site.define(position, found.result(position)))
}

pub(super) fn cumulative_sum(site: &mut Site<'_, '_>) -> Result<()> {
    let x = site.input(0)?;
    let mut op = Cumulative::new(false, axis(site.int(1, "an axis")?, site.ty(x).rank())?);
    (op.exclusive, op.reverse) = (site.options.flag(cumsum::EXCLUSIVE)?, site.options.flag(cumsum::REVERSE)?);
    let y = site.compute(op, &[x])?;
    site.finish(y)
}

pub(super) fn softmax(site: &mut Site<'_, '_>) -> Result<()> {
    let (mut x, beta) = (site.input(0)?, site.options.get(softmax::BETA)?);
    let ty = site.ty(x);
    if beta != 1.0 {
        x = match ty.elem.grid() {
            Some(grid) => {
                let scaled = Grid::per_tensor(grid.storage(), grid.scale() * beta, grid.zero_point())?;
                site.add_as(Reinterpret, &[x], scaled.into())?
            }
            None => {
                let beta = site.constant(Tensor::from_f32(ty.elem.clone(), &[], &[beta])?);
                site.add(Binary::MUL, &[x, beta])?
            }
        };
    }
    let y = site.compute(Softmax::new(axis(-1, ty.rank())?), &[x])?;
    site.finish(y)
}

pub(super) fn log_softmax(site: &mut Site<'_, '_>) -> Result<()> {
    let x = site.input(0)?;
    let mut op = Softmax::new(axis(-1, site.ty(x).rank())?);
    op.log = true;
    let y = site.compute(op, &[x])?;
    site.finish(y)
}

pub(super) fn l2_normalization(site: &mut Site<'_, '_>) -> Result<()> {
    const LEAST_NORM: f32 = 1e-6;
    let x = site.input(0)?;
    let x = site.real(x)?;
    let squares = site.add(Unary::new(UnaryKind::Square), &[x])?;
    let sum = site.add(Reduce::new(ReduceKind::Sum, vec![axis(-1, site.ty(x).rank())?], true), &[squares])?;
    let norm = site.add(Unary::new(UnaryKind::Sqrt), &[sum])?;
    let norm = site.add(Clip::new(Clamp { min: LEAST_NORM, max: f32::INFINITY }), &[norm])?;
    let y = site.add(Binary::DIV, &[x, norm])?;
    site.finish(y)
}
