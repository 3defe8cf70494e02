//! Products whose input is quantized at run time on one grid for the whole tensor.
//!
//! That is ONNX's `DynamicQuantizeLinear` and `MatMulInteger`, which the importer spells out in plain operators.

use bytemuck::{cast_slice, cast_slice_mut};
use qcc_ir::ops::{Binary, Cast, MatMul, Unary, UnaryKind};
use qcc_ir::{Clamp, DType, ElemType, NodeId, Tensor, Value};
use qcc_kernels::elementwise::encode;
use qcc_kernels::int::{Codes, Conv, Filter, ScaledRows, SizeClass, matrix_rows};
use qcc_kernels::{Encoder, Scaling, Storage};

use super::integer::{PackingSize, centred_weights};
use super::product::Residual;
use crate::context::Context;
use crate::step::{Bound, Planned};
use crate::weights::Layout;

const BYTE: Clamp = Clamp { min: 0.0, max: 255.0 };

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

/// `u8(clamp(round(x / scale) + zero_point))` in one pass.
pub(crate) fn plan_quantize(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let shifted = cast(cx, id.value(), DType::F32, DType::U8)?;
    let [rounded, zero] = binary(cx, shifted, &Binary::ADD.with_clamp(BYTE))?;
    cx.graph.producer::<Unary>(rounded).filter(|op| op.kind == UnaryKind::Round)?;
    let [x, scale] = binary(cx, cx.graph[rounded.node()].operand(0)?, &Binary::DIV)?;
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
    matmul: NodeId,
    codes: Value,
    zero_point: Value,
    weights: Value,
    /// What the graph multiplies the zero point by, where it takes the zero point out after the product.
    column_sums: Option<Value>,
}

impl Sums {
    fn of(cx: &Context<'_>, value: Value) -> Option<Self> {
        let sums = Self::corrected_after(cx, value).or_else(|| Self::centred_before(cx, value))?;
        let matmul = &cx.graph[sums.matmul];
        let is_bare = matmul.op_as::<MatMul>()?.clamp.is_none() && matmul.operands().len() == 2;
        (is_bare && cx.graph.ty(sums.weights).rank() == 2).then_some(sums)
    }

    /// `i32(codes × weights) − zero_point · column_sums`, on grids of scale 1.
    fn corrected_after(cx: &Context<'_>, value: Value) -> Option<Self> {
        let [product, share] = binary(cx, value, &Binary::SUB)?;
        let matmul = cast(cx, product, DType::F32, DType::I32)?.node();
        let [zero, column_sums] = binary(cx, share, &Binary::MUL)?;
        let codes = cx.graph[matmul].operand(0)?;
        let weights = cx.graph[matmul].operand(1)?;
        let [data_grid, weight_grid] = [cx.graph.ty(codes).elem.grid()?, cx.graph.ty(weights).elem.grid()?];
        let are_units = data_grid.scales().iter().chain(weight_grid.scales()).all(|&scale| scale == 1.0);
        let are_bytes = data_grid.storage().dtype() == DType::U8 && data_grid.zero_points() == [0];
        let zero_point = zero_point(cx, zero, DType::I32).filter(|_| are_units && are_bytes)?;
        Some(Self { matmul, codes, zero_point, weights, column_sums: Some(column_sums) })
    }

    /// `(i32(codes) − zero_point) × weights`, the form for sums too large for an `f32`.
    fn centred_before(cx: &Context<'_>, value: Value) -> Option<Self> {
        let matmul = value.node();
        cx.graph[matmul].op_as::<MatMul>()?;
        let [codes, zero] = binary(cx, cx.graph[matmul].operand(0)?, &Binary::SUB)?;
        let codes = cast(cx, codes, DType::U8, DType::I32)?;
        let zero_point = zero_point(cx, zero, DType::I32)?;
        Some(Self { matmul, codes, zero_point, weights: cx.graph[matmul].operand(1)?, column_sums: None })
    }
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
    let op = cx.graph[sums.matmul].op_as::<MatMul>()?;
    let (shape, transpose_b) = (cx.fixed_shape(sums.weights)?, op.transpose_b);
    let [depth, columns] = op.b_axes(2).map(|axis| shape[axis]);
    let is_per_column = |x: Value| cx.fixed_len(x) == Some(columns) && cx.row_len(x).unwrap_or(1) == columns;
    let fits = cx.has_no_empty_tensor(sums.matmul)
        && cx.is_constant(sums.weights)
        && cx.are_alike(id.value(), sums.matmul.value())
        && (cx.fixed_len(scales) == Some(1) || is_per_column(scales))
        && bias.into_iter().chain(sums.column_sums).all(is_per_column)
        && residual.is_none_or(|residual| residual.clamp.is_none());
    if !fits {
        return None;
    }
    let stated_sums = sums.column_sums.map_or(Some(None), |stated| cx.constant(stated).map(Some))?;
    let addend = residual.map(|residual| residual.addend);
    let reads = [sums.codes, sums.zero_point, scales].into_iter().chain(bias).chain(addend);
    let (packing, shown) = (PackingSize::new(cx, sums.codes), sums.matmul);
    let planned = cx.planned(id, reads, move |sizes| {
        let rows = sizes.len(id.value()) / columns;
        let window = matrix_rows(rows);
        let typical = packing.for_window(window);
        let class = SizeClass::of(sizes.isa, &typical, [depth, columns], 1);
        let packed = sizes.packed(&[sums.weights], Layout::PerTensor { class, transpose_b }, |weights| {
            let values = columns_of(&weights[0], [depth, columns], transpose_b)?;
            let bytes = Codes { storage: Storage::U8, zero: 0 };
            Some(Weights {
                product: Conv::new(sizes.isa, &Filter::matrix(&values, [columns, depth]), bytes, &typical)?,
                column_sums: values.chunks(depth).map(|column| column.iter().map(|&w| i32::from(w)).sum()).collect(),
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
            let (zero_points, floats) = io.workspace.slice::<i32>(2 * rows + columns).split_at_mut(rows);
            let (ones, column_scales) = cast_slice_mut::<i32, f32>(floats).split_at_mut(rows);
            zero_points.fill(io.inputs[1][0].into());
            // The input's scale is already in the columns'.
            ones.fill(1.0);
            for (scale, &given) in column_scales.iter_mut().zip(cast_slice(io.inputs[2]).iter().cycle()) {
                *scale = given;
            }
            let store = ScaledRows {
                row_scales: ones,
                row_zero_points: zero_points,
                column_scales,
                column_sums: &weights.column_sums,
                bias: bias.map_or(&[], |_| cast_slice(io.inputs[3])),
                residual: addend.map_or(&[], |_| cast_slice(io.inputs[io.inputs.len() - 1])),
            };
            weights.product.run_scaled(&window, io.inputs[0], &store, cast_slice_mut(io.outputs[0]), io.pool);
        });
        Some(step.macs(rows * columns * depth))
    })?;
    Some(planned.shown_as(shown).without_broadcasting([shown.value()]))
}
