//! Layers with weights, pools and resampling.

use qcc_ir::ops::{
    AvgPool, BatchNorm, Conv, ConvTranspose, Dequantize, GridSample, Interpolation, LayerNorm, MatMul, MaxPool,
    PadMode, Padding, Quantize, Resize, Window,
};
use qcc_ir::{Granularity, Graph, Grid, Node, Role, Storage, Tensor, Value};

use super::draft::{float, int, ints, text};
use super::saturation;
use super::site::{Site, lacks};
use super::writer::{Result, Runtime, channels_first};
use crate::onnx::names::{COORDINATES, NEAREST, name_of};
use crate::onnx::proto::Attribute;

impl Site<'_> {
    /// Whether the data is bytes, or floats that a runtime can trace back to bytes.
    fn reads_bytes(&self) -> bool {
        let earlier = |&value: &Value| {
            let node = &self.graph[value.node()];
            node.operand(0).filter(|_| node.is::<Dequantize>() || node.op().role() == Role::MovesValues)
        };
        std::iter::successors(self.node.operand(0), earlier).any(|value| self.graph.ty(value).elem.dtype().size() == 1)
    }

    /// The integers of weights that are a constant, or conversions of one.
    fn integer_weights(&self) -> Option<(&str, Tensor)> {
        let before = |value: Value| self.graph[value.node()].operand(0);
        let weights = self.node.operand(1)?;
        let stored = self.graph.producer::<Dequantize>(weights).and(before(weights)).unwrap_or(weights);
        let source = self.graph.producer::<Quantize>(stored).and(before(stored)).unwrap_or(stored);
        let integers = self.graph.constant(source)?.converted(self.graph.ty(stored).elem.clone()).ok()?;
        Some((self.graph.value_name(source), integers))
    }

    /// The weights in `order`, in a type that ONNX Runtime multiplies exactly. `axis` holds their output channels.
    fn weights(&self, order: &[usize], axis: usize) -> Result {
        let integers = (self.reads_bytes() && self.runtime == Runtime::Any).then(|| self.integer_weights()).flatten();
        match integers.filter(|(_, tensor)| saturation::may_saturate(tensor, axis)) {
            Some((name, tensor)) => self.dequantized_constant(name, saturation::unsigned(&tensor)?.transposed(order)?),
            None => self.input_in(1, order),
        }
    }

    fn bias(&self) -> Result {
        self.bias_at(2)
    }

    /// The real values of the bias at `slot`, which follows the weights. An integer one is in units of the data's
    /// scale times theirs.
    pub fn bias_at(&self, slot: usize) -> Result {
        let grid = |slot| self.ty(slot).ok().and_then(|ty| ty.elem.grid());
        let (Some(data), Some(weights), Some(_)) = (grid(0), grid(slot - 1), self.node.operand(slot)) else {
            return self.input(slot);
        };
        let granularity = if weights.is_per_tensor() { Granularity::Tensor } else { Granularity::Axis(0) };
        let scales = weights.scales().iter().map(|scale| scale * data.scale()).collect();
        let ty = self.ty(slot)?.with_elem(Grid::new(Storage::I32, granularity, scales, vec![0])?);
        self.dequantize(&self.input(slot)?, &ty)
    }

    /// The part of a height and a width that applies: a 1-D operator has no height.
    fn spatial<'p, T>(&self, pair: &'p [T; 2]) -> &'p [T] {
        &pair[4 - self.node.ty().rank()..]
    }

    fn window(&self, window: &Window, kernel: &[usize]) -> Result<Vec<Attribute>> {
        let mut attributes = vec![ints("kernel_shape", kernel), ints("strides", self.spatial(&window.stride))];
        let is_dilated = window.dilation != [1, 1];
        attributes.extend(is_dilated.then(|| ints("dilations", self.spatial(&window.dilation))));

        let pads = |before: [usize; 2], after| ints("pads", &[self.spatial(&before), self.spatial(&after)].concat());
        let mut sizes = self.ty(0)?.clone();
        sizes.shape[0] = 1.into();
        let taps = [if kernel.len() == 2 { kernel[0] } else { 1 }, kernel[kernel.len() - 1]];
        // Older operator sets count a last window that lies wholly on padding, so rounding up is left out if it can be.
        let mut rounded_down = *window;
        rounded_down.ceil = false;
        let differs = |sizes: Vec<usize>| window.geometry(&sizes, taps) != rounded_down.geometry(&sizes, taps);
        attributes.extend((window.ceil && sizes.fixed_shape().is_none_or(differs)).then(|| int("ceil_mode", 1)));
        attributes.push(match (window.padding, sizes.fixed_shape()) {
            (Padding::Explicit([top, left, bottom, right]), _) => pads([top, left], [bottom, right]),
            (_, Some(sizes)) => {
                let placed = window.geometry(&sizes, taps)?;
                pads(placed.pad_before, placed.pad_after)
            }
            _ if is_dilated => return lacks("\"same\" padding with both dilation and a free size"),
            (Padding::Same, _) => text("auto_pad", "SAME_UPPER"),
            _ => text("auto_pad", "SAME_LOWER"),
        });
        Ok(attributes)
    }

    fn weight_shape(&self) -> Result<Vec<usize>> {
        self.ty(1)?.fixed_shape().map_or_else(|| lacks("weights of a free size"), Ok)
    }

    /// Writes a channels-first operator of the first operand and `others`.
    fn on_channels_first(&self, op_type: &str, others: &[&str], attributes: Vec<Attribute>) -> Result<()> {
        let order = channels_first(self.node.ty().rank());
        let x = self.input_in(0, &order)?;
        self.result_in(&self.op_with(op_type, &[&[&*x], others].concat(), attributes), order)
    }
}

pub fn conv(s: &Site, op: &Conv) -> Result<()> {
    if !s.real_dtype()?.is_float() {
        return lacks("a convolution of plain integers");
    }
    let shape = s.weight_shape()?;
    let (rank, order) = (shape.len(), channels_first(shape.len()));
    let mut attributes = s.window(&op.window, &shape[1..rank - 1])?;
    attributes.push(int("group", op.groups));
    // ONNX Runtime's depthwise kernels widen before they multiply.
    let is_depthwise = op.groups > 1 && shape[rank - 1] == 1 && shape[0] == op.groups;
    let weights = if is_depthwise { s.input_in(1, &order)? } else { s.weights(&order, 0)? };
    s.on_channels_first("Conv", &[&weights, &s.bias()?], attributes)
}

/// From `[out, ..kernel, in / groups]` to `[in, out / groups, ..kernel]`.
fn transposed_weights(s: &Site, shape: &[usize], groups: usize) -> Result {
    let rank = shape.len();
    if groups == 1 {
        return s.input_in(1, &[rank - 1].into_iter().chain(0..rank - 1).collect::<Vec<_>>());
    }
    if shape[0] == groups && shape[rank - 1] == 1 {
        return s.input_in(1, &channels_first(rank));
    }
    let split = [&[groups, shape[0] / groups], &shape[1..]].concat();
    let perm: Vec<_> = [0, rank].into_iter().chain(1..rank).collect();
    let moved =
        s.op_with("Transpose", &[&s.op("Reshape", &[&s.input(1)?, &s.list(split.clone())])], vec![ints("perm", &perm)]);
    Ok(s.op("Reshape", &[&moved, &s.list([&[groups * shape[rank - 1]], &split[1..rank]].concat())]))
}

pub fn conv_transpose(s: &Site, op: &ConvTranspose) -> Result<()> {
    let shape = s.weight_shape()?;
    let (kernel, mut window, mut extra) = (&shape[1..shape.len() - 1], op.window, op.output_padding);
    if !matches!(window.padding, Padding::Explicit(_)) {
        // How much "same" padding crops does not depend on the size.
        let mut pads = [0; 4];
        for (axis, &taps) in (2 - kernel.len()..2).zip(kernel) {
            let ([before, kept], whole) =
                (op.place(axis, 1, taps)?, (taps - 1) * window.dilation[axis] + 1 + extra[axis]);
            (pads[axis], pads[axis + 2]) = (before, whole.saturating_sub(before + kept));
            extra[axis] += kept.saturating_sub(whole);
        }
        window.padding = Padding::Explicit(pads);
    }
    let mut attributes = s.window(&window, kernel)?;
    attributes.extend([int("group", op.groups), ints("output_padding", s.spatial(&extra))]);
    s.on_channels_first("ConvTranspose", &[&transposed_weights(s, &shape, op.groups)?, &s.bias()?], attributes)
}

/// Whether a matmul is written as `Gemm`, whose weights are `[columns, depth]`.
pub fn is_gemm(graph: &Graph, matmul: &Node) -> bool {
    matmul.operand(2).is_some() && matmul.present_operands().take(2).all(|matrix| graph.ty(matrix).rank() == 2)
}

pub fn matmul(s: &Site, op: &MatMul) -> Result<()> {
    let (a, rank, bias) = (s.input(0)?, s.ty(1)?.rank(), s.bias()?);
    let [depth_axis, column_axis] = op.b_axes(rank);
    if is_gemm(s.graph, s.node) {
        let b = s.weights(&[column_axis, depth_axis], column_axis)?;
        return s.result(&s.op_with("Gemm", &[&a, &b, &bias], vec![int("transB", 1)]));
    }
    let b = s.weights(&(0..rank - 2).chain([depth_axis, column_axis]).collect::<Vec<_>>(), column_axis)?;
    let y = s.op("MatMul", &[&a, &b]);
    s.result(&if bias.is_empty() { y } else { s.op("Add", &[&y, &bias]) })
}

pub fn max_pool(s: &Site, op: &MaxPool) -> Result<()> {
    s.on_channels_first("MaxPool", &[], s.window(&op.window, s.spatial(&op.kernel))?)
}

pub fn avg_pool(s: &Site, op: &AvgPool) -> Result<()> {
    if op.window.dilation != [1, 1] {
        s.require_opset(19);
    }
    let mut attributes = s.window(&op.window, s.spatial(&op.kernel))?;
    attributes.push(int("count_include_pad", op.count_padding));
    s.on_channels_first("AveragePool", &[], attributes)
}

pub fn batch_norm(s: &Site, op: &BatchNorm) -> Result<()> {
    let [gamma, beta, mean, variance] = [s.input(1)?, s.input(2)?, s.input(3)?, s.input(4)?];
    if s.ty(0)?.rank() == 1 {
        // ONNX takes the only axis of a vector to be its batch.
        let row = s.op("Unsqueeze", &[&s.input(0)?, &s.list([0])]);
        let y = s.op_with(
            "BatchNormalization",
            &[&row, &gamma, &beta, &mean, &variance],
            vec![float("epsilon", op.epsilon)],
        );
        return s.result(&s.op("Squeeze", &[&y, &s.list([0])]));
    }
    s.on_channels_first("BatchNormalization", &[&gamma, &beta, &mean, &variance], vec![float("epsilon", op.epsilon)])
}

pub fn layer_norm(s: &Site, op: &LayerNorm) -> Result<()> {
    let (x, gamma, beta, ty) = (s.input(0)?, s.input(1)?, s.input(2)?, s.ty(0)?);
    if op.rms {
        let mean = s.reduce("ReduceMean", &s.op("Pow", &[&x, &s.number(2)?]), &[ty.rank() - 1], true);
        let y = s.op("Div", &[&x, &s.op("Sqrt", &[&s.op("Add", &[&mean, &s.number(op.epsilon)?])])]);
        let y = if gamma.is_empty() { y } else { s.op("Mul", &[&y, &gamma]) };
        return s.result(&if beta.is_empty() { y } else { s.op("Add", &[&y, &beta]) });
    }
    let ones = || {
        let width = s.op_with("Shape", &[&x], vec![int("start", -1)]);
        Result::<String>::Ok(s.op("Expand", &[&s.number(1)?, &width]))
    };
    let gamma = if gamma.is_empty() { ones()? } else { gamma };
    s.result(&s.op_with("LayerNormalization", &[&x, &gamma, &beta], vec![float("epsilon", op.epsilon)]))
}

pub fn resize(s: &Site, op: &Resize) -> Result<()> {
    let coordinates = name_of(COORDINATES, op.coordinates).unwrap_or_default();
    let mut attributes = vec![text("coordinate_transformation_mode", coordinates)];
    attributes.push(match name_of(NEAREST, op.interpolation) {
        Some(rounding) => text("nearest_mode", rounding),
        None => text("mode", op.interpolation.name()),
    });
    attributes.extend((op.interpolation == Interpolation::Cubic).then(|| float("cubic_coeff_a", op.cubic_a)));
    attributes.extend(op.exclude_outside.then(|| int("exclude_outside", 1)));
    attributes.extend(op.antialias.then(|| int("antialias", 1)));
    if op.antialias || coordinates == "half_pixel_symmetric" {
        s.require_opset(19);
    }
    let (from, to, rank) = (&s.ty(0)?.shape, &s.node.ty().shape, s.node.ty().rank());
    let whole_factor = |axis: usize| Some(to[axis].divided_by(&from[axis]).fixed()? as f32);
    let factors = match op.scale.filter(|_| op.size.is_none()) {
        Some(scale) => Some(s.spatial(&scale).to_vec()),
        None => (1..rank - 1).map(whole_factor).collect(),
    };
    if let Some(factors) = factors {
        let scales = s.constant("scales", Tensor::vector([vec![1.0; 2], factors].concat()));
        return s.on_channels_first("Resize", &["", &scales], attributes);
    }
    if op.scale.is_some() {
        return lacks("a resize that keeps an aspect ratio");
    }
    let plane = op.size.map_or_else(|| s.indices(1), |size| Ok(s.list(s.spatial(&size).to_vec())))?;
    let kept = s.op_with("Shape", &[&s.stored(s.operand(0)?, &channels_first(rank))?], vec![int("end", 2)]);
    s.on_channels_first("Resize", &["", "", &s.op_with("Concat", &[&kept, &plane], vec![int("axis", 0)])], attributes)
}

pub fn grid_sample(s: &Site, op: &GridSample) -> Result<()> {
    s.require_opset(20);
    let border = match op.border {
        PadMode::Constant => "zeros",
        PadMode::Edge => "border",
        _ => "reflection",
    };
    let attributes = vec![
        text("mode", op.interpolation.name()),
        text("padding_mode", border),
        int("align_corners", op.align_corners),
    ];
    s.on_channels_first("GridSample", &[&s.input(1)?], attributes)
}
