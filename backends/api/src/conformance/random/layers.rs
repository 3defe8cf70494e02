//! Steps that compute.

use qcc_ir::ops::{
    AvgPool, BatchNorm, Binary, BinaryKind, Clip, Conv, ConvTranspose, Coordinates, Dequantize, FakeQuant, Input,
    Interpolation, LayerNorm, MatMul, MaxPool, Padding, Quantize, Reduce, ReduceKind, Requantize, Resize, Softmax,
    Unary, UnaryKind, Window,
};
use qcc_ir::{Clamp, ElemType, Tensor, Value};

use super::builder::Builder;

/// A kernel and a window for an image of `shape`. No window lies wholly on padding.
fn window(builder: &mut Builder<'_>, shape: &[usize], dilates: bool) -> Option<([usize; 2], Window)> {
    let has_height = matches!(shape.len(), 3 | 4).then_some(shape.len() == 4)?;
    let is_square = !builder.chance(3);
    let mut pair = |choices: &[usize]| {
        let width = builder.one_of(choices);
        let height = if is_square { width } else { builder.one_of(choices) };
        [if has_height { height } else { 1 }, width]
    };
    let (kernel, stride) = (pair(&[1, 1, 2, 3, 3, 3, 5]), pair(&[1, 1, 1, 2, 2, 3]));
    let dilation = pair(if dilates { &[1, 1, 1, 2] } else { &[1] });
    let padding = match builder.rng.u8(..3) {
        0 => Padding::Same,
        1 => Padding::Explicit([0, 1, 0, 1].map(|axis| kernel[axis] / 2)),
        _ => Padding::Explicit([0, 1, 0, 1].map(|axis| builder.rng.usize(..kernel[axis]))),
    };
    let mut window = Window::new(stride, padding);
    window.dilation = dilation;
    Some((kernel, window))
}

/// The window, groups and operands of a convolution.
fn filter(builder: &mut Builder<'_>, x: Value, is_depthwise: bool) -> Option<(Window, usize, Vec<Value>)> {
    let shape = builder.shape(x);
    let ((kernel, window), channels) = (window(builder, &shape, true)?, *shape.last()?);
    let (groups, per_group) = match builder.one_of(&[1, 1, 1, 2, 3]) {
        _ if is_depthwise => (channels, builder.one_of(&[1, 1, 1, 2])),
        groups if groups > 1 && channels.is_multiple_of(groups) => (groups, builder.rng.usize(1..=9)),
        _ if builder.chance(3) => (1, channels),
        _ => (1, builder.channels()),
    };
    let weights = [&[groups * per_group], &kernel[4 - shape.len()..], &[channels / groups]].concat();
    Some((window, groups, builder.parameters(x, &weights, 0)?))
}

pub fn conv(builder: &mut Builder<'_>, x: Value) -> Option<Value> {
    let ((window, groups, operands), clamp) = (filter(builder, x, false)?, builder.fused_clamp());
    builder.add(Conv::new(window, groups).with_clamp(clamp), &operands)
}

pub fn depthwise(builder: &mut Builder<'_>, x: Value) -> Option<Value> {
    let ((window, groups, operands), clamp) = (filter(builder, x, true)?, builder.fused_clamp());
    builder.add(Conv::new(window, groups).with_clamp(clamp), &operands)
}

pub fn conv_transpose(builder: &mut Builder<'_>, x: Value) -> Option<Value> {
    let ((window, groups, operands), clamp) = (filter(builder, x, false)?, builder.fused_clamp());
    builder.add(ConvTranspose::new(window, [0, 0], groups).with_clamp(clamp), &operands)
}

pub fn max_pool(builder: &mut Builder<'_>, x: Value) -> Option<Value> {
    let (kernel, mut window) = window(builder, &builder.shape(x), false)?;
    window.ceil = builder.chance(4);
    builder.add(MaxPool::new(kernel, window), &[x])
}

pub fn avg_pool(builder: &mut Builder<'_>, x: Value) -> Option<Value> {
    let (kernel, window) = window(builder, &builder.shape(x), false)?;
    let mut pool = AvgPool::new(kernel, window);
    (pool.count_padding, pool.window.ceil) = (builder.chance(2), builder.chance(4));
    builder.add(pool, &[x])
}

pub fn resize(builder: &mut Builder<'_>, x: Value) -> Option<Value> {
    let [_, height, width, _] = builder.shape(x)[..] else { return None };
    let size = if builder.chance(2) { [2 * height, 2 * width] } else { [(); 2].map(|()| builder.rng.usize(1..=11)) };
    let interpolation = builder.one_of(&[Interpolation::Nearest, Interpolation::Floor, Interpolation::Linear]);
    let coordinates = builder.one_of(&[Coordinates::HalfPixel, Coordinates::Asymmetric, Coordinates::AlignCorners]);
    builder.add(Resize::new(Some(size), interpolation, coordinates), &[x])
}

pub fn matmul(builder: &mut Builder<'_>, x: Value) -> Option<Value> {
    let (shape, columns) = (builder.shape(x), builder.channels());
    let (depth, op) = (*shape.last()?, MatMul::new(builder.chance(2)).with_clamp(builder.fused_clamp()));
    let matrix = if op.transpose_b { [columns, depth] } else { [depth, columns] };
    let operands = if shape.len() > 2 && builder.chance(4) {
        vec![x, builder.partner(x, &[&shape[..shape.len() - 2], &matrix].concat(), false)?]
    } else {
        builder.parameters(x, &matrix, op.b_axes(2)[1])?
    };
    builder.add(op, &operands)
}

fn combine(builder: &mut Builder<'_>, x: Value, op: Binary, broadcasts: bool) -> Option<Value> {
    let mut shape = builder.shape(x);
    match builder.rng.u8(..3) {
        _ if !broadcasts => {}
        0 => shape.clear(),
        1 => drop(shape.drain(..shape.len().saturating_sub(1))),
        _ => shape.iter_mut().filter(|_| builder.chance(2)).for_each(|size| *size = 1),
    }
    let other = builder.partner(x, &shape, builder.wants_equal_grids(&op))?;
    let operands = if builder.chance(3) { [other, x] } else { [x, other] };
    builder.add(op, &operands)
}

pub fn add(builder: &mut Builder<'_>, x: Value) -> Option<Value> {
    let (op, broadcasts) = (Binary::ADD.with_clamp(builder.fused_clamp()), builder.chance(3));
    combine(builder, x, op, broadcasts)
}

pub fn binary(builder: &mut Builder<'_>, x: Value) -> Option<Value> {
    use BinaryKind::*;
    let (kind, broadcasts) = (builder.one_of(&[Sub, Mul, Mul, Min, Max, Prelu]), builder.chance(2));
    let clamp = if matches!(kind, Sub | Mul) { builder.fused_clamp() } else { Clamp::NONE };
    combine(builder, x, Binary::new(kind).with_clamp(clamp), broadcasts)
}

pub fn clip(builder: &mut Builder<'_>, x: Value) -> Option<Value> {
    let op = Clip::new(builder.one_of(&[Clamp::RELU, Clamp::RELU6, Clamp { min: -0.4, max: 0.3 }]));
    if builder.chance(2) && builder.rules.fixed_grids.is_empty() {
        return builder.add_as(op, x, builder.elem(x));
    }
    builder.add(op, &[x])
}

pub fn unary(builder: &mut Builder<'_>, x: Value) -> Option<Value> {
    use UnaryKind::*;
    let op = match builder.one_of(&[Sigmoid, Tanh, Gelu, Silu, HardSwish, HardSigmoid, LeakyRelu, Elu, Erf, Abs, Neg]) {
        HardSigmoid => Unary::with_parameters(HardSigmoid, 0.2, 0.5),
        LeakyRelu => Unary::with_parameters(LeakyRelu, 0.1, 1.0),
        kind => Unary::new(kind),
    };
    builder.add(op, &[x])
}

pub fn reduce(builder: &mut Builder<'_>, x: Value) -> Option<Value> {
    use ReduceKind::*;
    let rank = builder.shape(x).len();
    let is_global_pool = rank > 2 && builder.chance(2);
    let axes: Vec<_> = (0..rank)
        .filter(|&axis| if is_global_pool { axis > 0 && axis < rank - 1 } else { builder.chance(2) })
        .collect();
    // A single sum can cancel to almost nothing, where a float's error is no longer small beside it.
    let kept = builder.shape(x).into_iter().enumerate().filter(|(axis, _)| !axes.contains(axis));
    if axes.is_empty() || !builder.integer && kept.map(|(_, size)| size).product::<usize>() < 3 {
        return None;
    }
    let op = Reduce::new(builder.one_of(&[Mean, Mean, Sum, Max, Min]), axes, builder.chance(2));
    builder.add(op, &[x])
}

pub fn softmax(builder: &mut Builder<'_>, x: Value) -> Option<Value> {
    let last = builder.shape(x).len().checked_sub(1)?;
    let axis = if builder.chance(3) { builder.rng.usize(..=last) } else { last };
    builder.add(Softmax::new(axis), &[x])
}

fn float_vector(builder: &mut Builder<'_>, length: usize, offset: f32) -> Value {
    let values = (0..length).map(|_| 2.0 * builder.rng.f32() - 1.0 + offset).collect();
    builder.constant(Tensor::vector::<f32>(values))
}

pub fn batch_norm(builder: &mut Builder<'_>, x: Value) -> Option<Value> {
    let channels = builder.shape(x).pop().filter(|_| !builder.integer)?;
    let [gamma, beta, mean, variance] = [0.0, 0.0, 0.0, 1.5].map(|offset| float_vector(builder, channels, offset));
    builder.add(BatchNorm::default(), &[x, gamma, beta, mean, variance])
}

pub fn layer_norm(builder: &mut Builder<'_>, x: Value) -> Option<Value> {
    let width = builder.shape(x).pop().filter(|&width| width >= 4)?;
    let [gamma, beta] = [0.5, 0.0].map(|offset| float_vector(builder, width, offset));
    let op = LayerNorm::new(1e-2, builder.chance(4));
    builder.add(op, &[x, gamma, beta])
}

/// A change of grid, in integers or through floats.
pub fn convert(builder: &mut Builder<'_>, x: Value) -> Option<Value> {
    let Some(grid) = builder.elem(x).grid().cloned() else {
        // After inexact arithmetic, rounding could fall either way.
        let grid = builder.activation_grid(-0.8, 0.9, None).filter(|_| builder.graph[x.node()].is::<Input>())?;
        return builder.add_as(FakeQuant::fixed(grid), x, ElemType::F32);
    };
    let ((min, max), stretch) = (grid.range(), 0.5 + builder.rng.f32());
    let new = if builder.chance(3) { grid } else { builder.activation_grid(min * stretch, max * stretch, Some(x))? };
    if builder.rules.integer_only || builder.chance(2) {
        return builder.add_as(Requantize, x, new.into());
    }
    let mut real = builder.add_as(Dequantize, x, ElemType::F32)?;
    if builder.chance(2) {
        real = super::movers::transpose(builder, real)?;
    }
    builder.add_as(Quantize, real, new.into())
}
