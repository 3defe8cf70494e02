//! Products whose input is quantized at run time on one grid for the whole tensor.
//!
//! That is ONNX's `DynamicQuantizeLinear` with `MatMulInteger` or `ConvInteger`, which the importer spells out in plain
//! operators.

use bytemuck::{cast_slice, cast_slice_mut};
use qcc_ir::ops::{self, Binary, BinaryKind, Cast, Clip, Expand, MatMul, Reinterpret, Unary, UnaryKind, Where};
use qcc_ir::{Clamp, DType, ElemType, NodeId, Tensor, Value};
use qcc_kernels::elementwise::encode;
use qcc_kernels::int::{Codes, Conv, Filter, ScaledRows, SizeClass, matrix_rows};
use qcc_kernels::pool::Scratch;
use qcc_kernels::{Border, Encoder, Scaling, Storage, Window};

use super::integer::{Packing, centred_weights};
use super::numbers;
use super::product::Residual;
use crate::context::Context;
use crate::step::{Bound, Planned};
use crate::weights::Layout;

const BYTE: Clamp = Clamp { min: 0.0, max: 255.0 };
const NOT_ABOVE_ZERO: Clamp = Clamp { min: f32::NEG_INFINITY, max: 0.0 };

/// The operands, if `value` is this function of two.
fn binary(cx: &Context<'_>, value: Value, op: &Binary) -> Option<[Value; 2]> {
    let node = &cx.graph[value.node()];
    (node.op_as() == Some(op)).then_some([node.operand(0)?, node.operand(1)?])
}

/// The first answer that `find` gives for the two operands, in either order.
fn either_way<T>([a, b]: [Value; 2], find: impl Fn(Value, Value) -> Option<T>) -> Option<T> {
    find(a, b).or_else(|| find(b, a))
}

/// What `value` is a cast of, if that has the type `from`, and `value` the type `to`.
fn cast(cx: &Context<'_>, value: Value, from: DType, to: DType) -> Option<Value> {
    let node = &cx.graph[value.node()];
    let x = node.operand(0).filter(|_| node.is::<Cast>() && node.ty().elem == to.into())?;
    (cx.graph.ty(x).elem == from.into()).then_some(x)
}

/// The one byte that `value` is a cast of.
fn zero_point(cx: &Context<'_>, value: Value, dtype: DType) -> Option<Value> {
    cast(cx, value, DType::U8, dtype).filter(|&byte| cx.fixed_len(byte) == Some(1))
}

/// The operand, if `value` is this function of one.
fn unary(cx: &Context<'_>, value: Value, kind: UnaryKind) -> Option<Value> {
    cx.graph.producer::<Unary>(value).filter(|op| op.kind == kind).and(cx.graph[value.node()].operand(0))
}

/// The operand, if `value` is it held within `clamp`.
fn clipped(cx: &Context<'_>, value: Value, clamp: Clamp) -> Option<Value> {
    let node = &cx.graph[value.node()];
    node.operand(0).filter(|_| node.operands().len() == 1 && node.op_as::<Clip>().is_some_and(|op| op.clamp == clamp))
}

fn is_number(cx: &Context<'_>, value: Value, number: f32) -> bool {
    cx.graph.constant(value).is_some_and(|tensor| tensor.rank() == 0 && tensor.to_f32()[0] == number)
}

fn is_one_float(cx: &Context<'_>, value: Value) -> bool {
    cx.graph.ty(value).elem == ElemType::F32 && cx.graph.ty(value).rank() == 0
}

fn first_float(bytes: &[u8]) -> f32 {
    cast_slice(bytes)[0]
}

/// NaN stays NaN.
fn not_above_zero(x: f32) -> f32 {
    if x > 0.0 { 0.0 } else { x }
}

/// The scale from a tensor's extremes, in one step in place of six.
pub(crate) fn plan_scale(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let node = Some(&cx.graph[id]).filter(|node| node.is::<Where>() && is_one_float(cx, id.value()))?;
    let [is_empty, one, step] = [node.operand(0)?, node.operand(1)?, node.operand(2)?];
    let [tested, zero] = binary(cx, is_empty, &Binary::new(BinaryKind::Equal))?;
    let [span, steps] = binary(cx, step, &Binary::DIV)?;
    let [high, low] = binary(cx, span, &Binary::SUB)?;
    let extremes = [clipped(cx, high, Clamp::RELU)?, clipped(cx, low, NOT_ABOVE_ZERO)?];
    let has_numbers = is_number(cx, zero, 0.0) && is_number(cx, one, 1.0) && is_number(cx, steps, BYTE.max);
    (tested == step && has_numbers).then(|| {
        Planned::from_fn("per-tensor scale", extremes, |io| {
            let [high, low] = [-not_above_zero(-first_float(io.inputs[0])), not_above_zero(first_float(io.inputs[1]))];
            let step = (high - low) / BYTE.max;
            cast_slice_mut(io.outputs[0])[0] = if step == 0.0 { 1.0 } else { step };
        })
    })
}

/// The zero point from the least value and the scale, likewise.
pub(crate) fn plan_zero_point(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let byte = cast(cx, id.value(), DType::F32, DType::U8).filter(|&byte| is_one_float(cx, byte))?;
    let [depth, scale] = binary(cx, unary(cx, clipped(cx, byte, BYTE)?, UnaryKind::Round)?, &Binary::DIV)?;
    let least = clipped(cx, unary(cx, depth, UnaryKind::Neg)?, NOT_ABOVE_ZERO)?;
    Some(Planned::from_fn("per-tensor zero point", [least, scale], |io| {
        let steps = -not_above_zero(first_float(io.inputs[0])) / first_float(io.inputs[1]);
        io.outputs[0][0] = steps.round_ties_even() as u8;
    }))
}

/// `u8(clamp(round(x / scale) + zero_point))` in one pass.
pub(crate) fn plan_quantize(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let shifted = cast(cx, id.value(), DType::F32, DType::U8)?;
    let [rounded, zero] = binary(cx, shifted, &Binary::ADD.with_clamp(BYTE))?;
    let [x, scale] = binary(cx, unary(cx, rounded, UnaryKind::Round)?, &Binary::DIV)?;
    let zero = zero_point(cx, zero, DType::F32).filter(|_| cx.fixed_len(scale) == Some(1))?;
    let isa = cx.isa;
    Some(Planned::from_fn("per-tensor quantize", [x, scale, zero], move |io| {
        let zero = i32::from(io.inputs[2][0]);
        let scaling = Scaling::Over(cast_slice(io.inputs[1])[0]);
        let encoder = Encoder { storage: Storage::U8, zero, scaling, clamp: [-zero as f32, (255 - zero) as f32] };
        encode(isa, &encoder, cast_slice(io.inputs[0]), io.outputs[0], io.pool);
    }))
}

/// `Σ (code − zero_point) · weight` as `i32`.
struct Sums {
    /// A matrix product or a convolution.
    product: NodeId,
    codes: Value,
    zero_point: Value,
    weights: Value,
    /// What the graph multiplies the zero point by, where it takes the zero point out after a matrix product.
    column_sums: Option<Value>,
}

impl Sums {
    fn of(cx: &Context<'_>, value: Value) -> Option<Self> {
        let sums = Self::corrected_after(cx, value).or_else(|| Self::centred_before(cx, value))?;
        let product = &cx.graph[sums.product];
        let is_layer = product.is::<ops::Conv>() || (product.is::<MatMul>() && cx.graph.ty(sums.weights).rank() == 2);
        (is_layer && product.op().fused_clamp()?.is_none() && product.operands().len() == 2).then_some(sums)
    }

    /// `i32(codes × weights)` less the zero point's share, on grids of scale 1.
    fn corrected_after(cx: &Context<'_>, value: Value) -> Option<Self> {
        let [product, share] = binary(cx, value, &Binary::SUB)?;
        let product = cast(cx, product, DType::F32, DType::I32)?.node();
        let (codes, weights) = (cx.graph[product].operand(0)?, cx.graph[product].operand(1)?);
        let [data_grid, weight_grid] = [cx.graph.ty(codes).elem.grid()?, cx.graph.ty(weights).elem.grid()?];
        let are_units = data_grid.scales().iter().chain(weight_grid.scales()).all(|&scale| scale == 1.0);
        if !(are_units && data_grid.storage().dtype() == DType::U8 && data_grid.zero_points() == [0]) {
            return None;
        }
        if cx.graph[product].is::<ops::Conv>() {
            let zero_point = convolved_zero_point(cx, share, product)?;
            return Some(Self { product, codes, zero_point, weights, column_sums: None });
        }
        let [zero, column_sums] = binary(cx, share, &Binary::MUL)?;
        let zero_point = zero_point(cx, zero, DType::I32)?;
        Some(Self { product, codes, zero_point, weights, column_sums: Some(column_sums) })
    }

    /// `(i32(codes) − zero_point) × weights`, the form for sums too large for an `f32`.
    fn centred_before(cx: &Context<'_>, value: Value) -> Option<Self> {
        let product = value.node();
        let [codes, zero] = binary(cx, cx.graph[product].operand(0)?, &Binary::SUB)?;
        let codes = cast(cx, codes, DType::U8, DType::I32)?;
        let zero_point = zero_point(cx, zero, DType::I32)?;
        Some(Self { product, codes, zero_point, weights: cx.graph[product].operand(1)?, column_sums: None })
    }
}

/// The byte that fills an image like the input of `conv`, if `share` is the same convolution of that image.
fn convolved_zero_point(cx: &Context<'_>, share: Value, conv: NodeId) -> Option<Value> {
    let (own, other) = (&cx.graph[conv], &cx.graph[cast(cx, share, DType::F32, DType::I32)?.node()]);
    let image = other.operand(0)?;
    let is_same = other.op_as::<ops::Conv>() == own.op_as()
        && other.operands()[1..] == own.operands()[1..]
        && cx.graph.ty(image) == cx.graph.ty(own.operand(0)?);
    let bytes = cx.graph[image.node()].operand(0).filter(|_| is_same && cx.graph[image.node()].is::<Reinterpret>())?;
    let byte = cx.graph[bytes.node()].operand(0).filter(|_| cx.graph[bytes.node()].is::<Expand>())?;
    (cx.fixed_len(byte) == Some(1)).then_some(byte)
}

/// `f32(sums) · scales + bias`.
struct Product {
    sums: Sums,
    scales: Value,
    bias: Option<Value>,
}

impl Product {
    fn of(cx: &Context<'_>, value: Value) -> Option<Self> {
        let Some(operands) = binary(cx, value, &Binary::ADD) else { return Self::scaled(cx, value) };
        either_way(operands, |scaled, bias| {
            cx.graph.only_use(scaled)?;
            Some(Self { bias: Some(bias), ..Self::scaled(cx, scaled)? })
        })
    }

    fn scaled(cx: &Context<'_>, value: Value) -> Option<Self> {
        either_way(binary(cx, value, &Binary::MUL)?, |floats, scales| {
            let sums = Sums::of(cx, cast(cx, floats, DType::I32, DType::F32)?)?;
            Some(Self { sums, scales, bias: None })
        })
    }
}

struct Weights {
    product: Conv,
    column_sums: Vec<i32>,
}

/// Each column's weights less its zero point, if no sum of their products with bytes can pass 32 bits.
fn columns_of(weights: &Tensor, [depth, columns]: [usize; 2], transpose_b: bool) -> Option<Vec<i16>> {
    let values = match weights.elem() {
        ElemType::Quantized(_) => centred_weights(weights, columns, !transpose_b)?,
        ElemType::Plain(_) => {
            let by_column = if transpose_b { weights.clone() } else { weights.transposed(&[1, 0]).ok()? };
            by_column.as_slice::<i32>().ok()?.iter().map(|&weight| weight.try_into().ok()).collect::<Option<_>>()?
        }
    };
    let fits = |column: &[i16]| 255 * column.iter().map(|&weight| i64::from(weight).abs()).sum::<i64>() < 1 << 31;
    values.chunks(depth).all(fits).then_some(values)
}

pub(crate) fn plan_product(cx: &Context<'_>, id: NodeId, residual: Option<Residual>) -> Option<Planned> {
    let Product { sums, scales, bias } = Product::of(cx, id.value())?;
    let (shape, conv) = (cx.fixed_shape(sums.weights)?, cx.graph[sums.product].op_as::<ops::Conv>().cloned());
    let outputs_last = cx.graph[sums.product].op_as::<MatMul>().is_some_and(|op| !op.transpose_b);
    let columns = shape[usize::from(outputs_last)];
    let depth = cx.fixed_len(sums.weights)?.checked_div(columns)?;
    let groups = conv.as_ref().map_or(1, |conv| conv.groups);
    let inputs = if conv.is_some() { shape[shape.len() - 1] * groups } else { depth };
    let is_per_column = |x: Value| cx.fixed_len(x) == Some(columns) && cx.row_len(x).unwrap_or(1) == columns;
    let fits = cx.has_no_empty_tensor(sums.product)
        && cx.is_constant(sums.weights)
        && cx.are_alike(id.value(), sums.product.value())
        && (cx.fixed_len(scales) == Some(1) || is_per_column(scales))
        && bias.into_iter().chain(sums.column_sums).all(is_per_column)
        && residual.is_none_or(|residual| residual.clamp.is_none());
    if !fits {
        return None;
    }
    let stated_sums = sums.column_sums.map_or(Some(None), |stated| cx.constant(stated).map(Some))?;
    let addend = residual.map(|residual| residual.addend);
    let reads = [sums.codes, sums.zero_point, scales].into_iter().chain(bias).chain(addend);
    let (packing, shown) = (Packing::new(cx, sums.codes), sums.product);
    let planned = cx.planned(id, reads, move |sizes| {
        let rows = sizes.len(id.value()) / columns;
        let window = match &conv {
            Some(conv) => numbers::window(&conv.geometry(&sizes.shape(sums.codes), &shape).ok()?)?,
            None => matrix_rows(rows),
        };
        // The padding has to hold the zero point, which the packed weights do not know.
        let border = Border::around(&window, inputs);
        let window = border.within(window);
        let packed = packing.for_window(window, |typical @ Window { stride, dilation, .. }| {
            let class = SizeClass::of(sizes.isa, &typical, [inputs, columns], groups);
            let codes = Codes { storage: Storage::U8, zero: 0 };
            let layout = Layout::Integer { class, codes, groups, outputs_last, stride, dilation };
            sizes.packed(&[sums.weights], layout, |weights| {
                let values = columns_of(&weights[0], [depth, columns], !outputs_last)?;
                let filter = Filter { weights: &values, bias: &[], inputs, outputs: columns, groups };
                Some(Weights {
                    product: Conv::new(sizes.isa, &filter, codes, &typical)?,
                    column_sums: values
                        .chunks(depth)
                        .map(|column| column.iter().map(|&w| i32::from(w)).sum())
                        .collect(),
                })
            })
        })?;
        let weights = Option::as_ref(&packed)?;
        if let Some(stated) = &stated_sums
            && stated.as_slice::<i32>().ok()? != weights.column_sums
        {
            return None;
        }
        let step = Bound::from_fn(format!("per-tensor {}", weights.product.name()), move |io| {
            let weights = Option::as_ref(&packed).expect("checked while planning");
            let (len, framed_len) = (2 * rows + columns, border.workspace_len());
            let mut carver = io.workspace.carve(Scratch::bytes_for::<i32>(len) + Scratch::bytes_for::<u8>(framed_len));
            let (zero_points, floats) = carver.take::<i32>(len).split_at_mut(rows);
            let codes = border.apply(io.inputs[0], io.inputs[1][0], carver.take(framed_len), io.pool);
            let (ones, column_scales) = cast_slice_mut::<i32, f32>(floats).split_at_mut(rows);
            zero_points.fill(io.inputs[1][0].into());
            // The input's scale is already in the columns'.
            ones.fill(1.0);
            match *cast_slice(io.inputs[2]) {
                [scale] => column_scales.fill(scale),
                ref scales => column_scales.copy_from_slice(scales),
            }
            let store = ScaledRows {
                row_scales: ones,
                row_zero_points: zero_points,
                column_scales,
                column_sums: &weights.column_sums,
                bias: bias.map_or(&[], |_| cast_slice(io.inputs[3])),
                residual: addend.map_or(&[], |_| cast_slice(io.inputs[io.inputs.len() - 1])),
            };
            weights.product.run_scaled(&window, codes, &store, cast_slice_mut(io.outputs[0]), io.pool);
        });
        Some(step.macs(rows * columns * depth))
    })?;
    Some(planned.shown_as(shown).without_broadcasting([shown.value()]))
}
