//! `conv_transpose`.

use std::sync::Arc;

use super::{
    Conv, ConvWeightGradient, Extent, Pad, PadMode, Padding, Reshape, Slice, Transpose, Window, products, taps,
};
use crate::{
    Backward, Call, Clamp, Dim, ElemType, Error, Gradients, Granularity, Graph, Grid, NewNode, NodeId, OpError,
    OperandRole, Operator, Role, Signature, Tensor, TensorType, Tensors, Types, Value, Values, attributes, ensure,
};

/// A 1-D or 2-D transposed convolution of `x, weights, bias?`, with the layouts and the integer form of [`Conv`].
///
/// Tap `k` of input pixel `i` adds to pixel `i·stride + k·dilation − before`, so the window's padding crops the result.
/// "Same" padding gives `size·stride` pixels.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ConvTranspose {
    /// The window of the convolution that this is the transpose of.
    pub window: Window,
    /// Extra pixels at the bottom and right.
    pub output_padding: [usize; 2],
    /// How many groups the channels are split into.
    pub groups: usize,
    /// The fused activation.
    pub clamp: Clamp,
}

attributes!(ConvTranspose {
    stride = window.stride, dilation = window.dilation, padding = window.padding, output_padding, groups, clamp
});

impl Default for ConvTranspose {
    fn default() -> Self {
        Self::new(Window::default(), [0, 0], 1)
    }
}

/// Stands for a size that is not fixed. What is padded and cropped does not depend on the size.
const PROBE: usize = 1 << 24;

/// The height and width in a shape of 3 or 4 axes.
fn plane(shape: &[usize]) -> [usize; 2] {
    [if shape.len() == 4 { shape[1] } else { 1 }, shape[shape.len() - 2]]
}

impl ConvTranspose {
    /// A transposed convolution with no fused activation.
    pub fn new(window: Window, output_padding: [usize; 2], groups: usize) -> Self {
        Self { window, output_padding, groups, clamp: Clamp::NONE }
    }

    /// The same with another fused activation.
    pub fn with_clamp(&self, clamp: Clamp) -> Self {
        Self { clamp, ..self.clone() }
    }

    /// Along `axis` (0 is height), for an input of `size` and a `kernel`: the pixels cropped at the start, and those kept.
    pub fn place(&self, axis: usize, size: usize, kernel: usize) -> Result<[usize; 2], OpError> {
        let (stride, dilation, extra) =
            (self.window.stride[axis], self.window.dilation[axis], self.output_padding[axis]);
        let is_sane =
            [size, stride, dilation, kernel, extra.saturating_add(1)].iter().all(|n| (1..1 << 31).contains(n));
        ensure!(is_sane, "the size {size}, stride {stride}, dilation {dilation} and kernel {kernel} must be positive");
        let whole = (size - 1) * stride + (kernel - 1) * dilation + 1 + extra;
        let surplus = whole.saturating_sub(size * stride);
        Ok(match self.window.padding {
            Padding::Explicit(pads) => {
                let cropped = pads[axis].saturating_add(pads[axis + 2]);
                ensure!(cropped < whole, "its padding of {cropped} crops all of {whole} pixels");
                [pads[axis], whole - cropped]
            }
            Padding::Same => [surplus / 2, size * stride],
            Padding::SameLower => [surplus - surplus / 2, size * stride],
        })
    }

    /// Moves the phases in the channels of `y` to their pixels. A reshape can leave only one size open, so it takes two.
    fn spread_open(&self, graph: &mut Graph, name: &str, y: Value, channels: usize) -> Result<Value, Error> {
        use Extent::{Axis, Fixed, Rest};
        let [down, across] = self.window.stride.map(Fixed);
        let (groups, each) = (Fixed(self.groups), Fixed(channels / self.groups));
        if graph.ty(y).rank() == 3 {
            let split = graph.add(name, Reshape::new([Axis(0), Axis(1), groups, across, each]), &[y])?;
            let moved = graph.add(name, Transpose::new([0, 1, 3, 2, 4]), &[split])?;
            return graph.add(name, Reshape::new([Axis(0), Rest, Fixed(channels)]), &[moved]);
        }
        let split = graph.add(name, Reshape::new([Axis(0), Axis(1), Axis(2), groups, down, across, each]), &[y])?;
        let moved = graph.add(name, Transpose::new([0, 1, 4, 2, 5, 3, 6]), &[split])?;
        let rows = graph.add(name, Reshape::new([Axis(0), Rest, Axis(3), across, Fixed(channels)]), &[moved])?;
        graph.add(name, Reshape::new([Axis(0), Axis(1), Rest, Fixed(channels)]), &[rows])
    }

    /// The weights and bias of a plain convolution whose channels are `[group, phase down, phase across, channel]`.
    fn phase_parameters(&self, weights: &Tensor, bias: Option<&Tensor>) -> Result<(Tensor, Option<Tensor>), OpError> {
        let (shape, stride) = (weights.shape(), self.window.stride);
        let (kernel, depth, per_group) = (plane(shape), shape[shape.len() - 1], shape[0] / self.groups);
        // With a stride of 1 the convolution keeps the dilation. Otherwise zeros fill its gaps.
        let spacing = [0, 1].map(|axis| if stride[axis] == 1 { 1 } else { self.window.dilation[axis] });
        let taps = [0, 1].map(|axis| ((kernel[axis] - 1) * spacing[axis] + 1).div_ceil(stride[axis]));
        let source_tap = |axis: usize, phase: usize, tap: usize| {
            let reach = phase + (taps[axis] - 1 - tap) * stride[axis];
            Some(reach / spacing[axis]).filter(|&source| reach.is_multiple_of(spacing[axis]) && source < kernel[axis])
        };
        let phases = stride[0] * stride[1];
        let mut new_shape = vec![shape[0].saturating_mul(phases), taps[0], taps[1], depth];
        TensorType::new(weights.dtype(), &new_shape).check()?;
        let source_channel = |channel: usize| channel / (phases * per_group) * per_group + channel % per_group;
        let sources: Vec<_> = (0..new_shape[0]).map(source_channel).collect();
        let elem: ElemType = match weights.elem().grid().filter(|grid| !grid.is_per_tensor()) {
            Some(grid) => {
                let (scales, zero_points) = sources.iter().map(|&source| grid.channel(source)).unzip();
                Grid::new(grid.storage(), Granularity::Axis(0), scales, zero_points)?.into()
            }
            None => weights.elem().clone(),
        };
        let run = depth * weights.dtype().size();
        let mut bytes = Tensor::zeros(elem.clone(), &new_shape)?.bytes().to_vec();
        for (index, target) in bytes.chunks_mut(run.max(1)).enumerate() {
            let channel = index / (taps[0] * taps[1]);
            let phase = channel / per_group % phases;
            let down = source_tap(0, phase / stride[1], index / taps[1] % taps[0]);
            if let Some((y, x)) = down.zip(source_tap(1, phase % stride[1], index % taps[1])) {
                let source = (sources[channel] * kernel[0] + y) * kernel[1] + x;
                target.copy_from_slice(&weights.bytes()[source * run..][..run]);
            }
        }
        new_shape.drain(1..5 - shape.len());
        Ok((Tensor::from_bytes(elem, &new_shape, &bytes)?, bias.map(|bias| bias.take(&[sources.len()], &sources))))
    }
}

impl Operator for ConvTranspose {
    fn name(&self) -> &'static str {
        "conv_transpose"
    }

    fn infer(&self, signature: &Signature<'_>) -> Result<Types, OpError> {
        let (x, weights, groups) = (signature.ty(0)?, signature.ty(1)?, self.groups);
        let rank = x.rank();
        ensure!(matches!(rank, 3 | 4), "its input should have 3 or 4 axes, channels last, but is {}", x.summary());
        let sizes = weights.fixed_shape().filter(|sizes| sizes.len() == rank && !sizes.contains(&0));
        let sizes =
            sizes.ok_or_else(|| OpError::mismatch("the weights", format!("{rank} fixed axes"), weights.summary()))?;
        ensure!(sizes[0].checked_rem(groups) == Some(0), "{} channels do not split into {groups} groups", sizes[0]);
        Dim::from(sizes[rank - 1] * groups).unify(&x.shape[rank - 1], "the input's number of channels")?;
        let is_flat = || self.window.stride[0] == 1 && self.place(0, 1, 1) == Ok([0, 1]);
        ensure!(rank == 4 || is_flat(), "a 1-D window has no height");
        let mut shape = x.shape.clone();
        shape[rank - 1] = sizes[0].into();
        for (dim, axis) in shape[1..rank - 1].iter_mut().zip(4 - rank..) {
            let (stride, kernel) = (self.window.stride[axis], plane(&sizes)[axis]);
            *dim = match dim.fixed() {
                Some(size) => self.place(axis, size, kernel)?[1].into(),
                None => {
                    let extra = self.place(axis, PROBE, kernel)?[1] as i64 - (PROBE * stride) as i64;
                    dim.times(&stride.into()).offset_by(extra)
                }
            };
        }
        Ok(vec![TensorType::new(products::result_elem(signature, Some(0), &weights.shape[0])?, shape)])
    }

    fn eval(&self, call: &Call<'_>) -> Result<Tensors, OpError> {
        let (x, weights, shape) = (call.operand(0)?, call.operand(1)?, call.shape());
        let (input, kernel, output) = (plane(x.shape()), plane(weights.shape()), plane(&shape));
        let before = [self.place(0, input[0], kernel[0])?[0], self.place(1, input[1], kernel[1])?[0]];
        let (channels, depth) = (weights.shape()[0], weights.shape()[weights.rank() - 1]);
        let target = |axis: usize, at: usize, tap: usize| {
            let whole = at * self.window.stride[axis] + tap * self.window.dilation[axis];
            whole.checked_sub(before[axis]).filter(|&target| target < output[axis])
        };
        let (weights, taps) = (weights.centered(), kernel[0] * kernel[1]);
        let mut sums = vec![0.0; shape.iter().product()];
        for (pixel, values) in x.centered().chunks(depth * self.groups).enumerate() {
            let (image, y, x) = (pixel / (input[0] * input[1]), pixel / input[1] % input[0], pixel % input[1]);
            for tap in 0..taps {
                let Some((y, x)) = target(0, y, tap / kernel[1]).zip(target(1, x, tap % kernel[1])) else { continue };
                let row = &mut sums[((image * output[0] + y) * output[1] + x) * channels..][..channels];
                for (channel, sum) in row.iter_mut().enumerate() {
                    let values = &values[channel / (channels / self.groups) * depth..][..depth];
                    *sum += products::dot(values, &weights[(channel * taps + tap) * depth..][..depth]);
                }
            }
        }
        products::finish(call, sums, self.clamp)
    }

    fn fused_clamp(&self) -> Option<Clamp> {
        Some(self.clamp)
    }

    fn with_fused_clamp(&self, clamp: Clamp) -> Option<Arc<dyn Operator>> {
        Some(Arc::new(self.with_clamp(clamp)))
    }

    fn role(&self) -> Role {
        Role::Arithmetic
    }

    fn operand_role(&self, index: usize, _: &TensorType) -> OperandRole {
        products::operand_role(index, Some(0))
    }

    /// A plain convolution computes each phase of the stride as channels, which then move to their pixels.
    /// The integers are the same. It needs constant parameters.
    fn expand(&self, graph: &mut Graph, node: NodeId) -> Result<Option<Values>, Error> {
        let (source, name) = (graph[node].clone(), graph[node].name().to_owned());
        let constant = |index| source.operand(index).map(|value| graph.constant(value).cloned());
        let (Some(x), Some(Some(weights)), bias @ (None | Some(Some(_)))) =
            (source.operand(0), constant(1), constant(2))
        else {
            return Ok(None);
        };
        let sizes: Vec<_> = graph.ty(x).shape.iter().map(|dim| dim.fixed().unwrap_or(PROBE)).collect();
        let is_open = graph.ty(x).shape[1..sizes.len() - 1].iter().any(|dim| dim.fixed().is_none());
        let (input, kernel, stride) = (plane(&sizes), plane(weights.shape()), self.window.stride);

        let (mut pads, mut window) = ([0; 4], Window::default());
        let (mut steps, mut starts, mut ends) = ([0; 2], [0; 2], [0; 2]);
        for axis in 0..2 {
            let [before, kept] = self.place(axis, input[axis], kernel[axis]).map_err(|cause| cause.at(&name))?;
            let overlap = (kernel[axis] - 1) * self.window.dilation[axis] / stride[axis];
            let first = (before / stride[axis]).min(overlap);
            let last = (before + kept).div_ceil(stride[axis]).max(input[axis]);
            (pads[axis], pads[axis + 2], steps[axis]) = (overlap - first, last - input[axis], last - first);
            starts[axis] = (before - first * stride[axis]) as i64;
            ends[axis] = starts[axis] + kept as i64;
            window.dilation[axis] = if stride[axis] == 1 { self.window.dilation[axis] } else { 1 };
        }
        window.padding = Padding::Explicit(pads);

        let (channels, rank) = (weights.shape()[0], weights.rank());
        let (weights, bias) =
            self.phase_parameters(&weights, bias.flatten().as_ref()).map_err(|cause| cause.at(&name))?;
        let operands = [Some(x), Some(graph.add_constant(&name, weights)), bias.map(|b| graph.add_constant(&name, b))];
        let conv = NewNode::new(&name, Conv::new(window, self.groups).with_clamp(self.clamp), operands);
        let mut y = graph.insert(conv.declaring([source.ty().elem.clone()]))?.value();
        let batched = |sizes: &[usize]| {
            Reshape::new([Extent::Axis(0)].into_iter().chain(sizes.iter().copied().map(Extent::Fixed)))
        };
        let whole = [steps[0] * stride[0], steps[1] * stride[1], channels];
        if stride != [1, 1] && is_open {
            y = self.spread_open(graph, &name, y, channels)?;
        } else if stride != [1, 1] {
            let split = [steps[0], steps[1], self.groups, stride[0], stride[1], channels / self.groups];
            y = graph.add(&name, batched(&split), &[y])?;
            y = graph.add(&name, Transpose::new([0, 1, 4, 2, 5, 3, 6]), &[y])?;
            y = graph.add(&name, batched(&whole[4 - rank..]), &[y])?;
        }
        if starts != [0, 0] || ends != [whole[0] as i64, whole[1] as i64] {
            if is_open {
                let from_end = |axis: usize| ends[axis] - whole[axis] as i64;
                ends = [0, 1].map(from_end).map(|end| if end == 0 { i64::MAX } else { end });
            }
            let crop = Slice::new((1..rank - 1).collect(), starts[4 - rank..].into(), ends[4 - rank..].into());
            y = graph.add(&name, crop, &[y])?;
        }
        Ok(Some(Values::from_elem(y, 1)))
    }

    fn gradient(&self, b: &Backward<'_>) -> Result<Option<Gradients>, Error> {
        let (x, weights, dy, groups) = (b.operand(0)?, b.operand(1)?, b.gradient(), self.groups);
        let (shape, kernel) = (b.shape(x)?, plane(&b.shape(weights)?));
        // Undoing the crop leaves a plain convolution with no padding.
        let mut pads = vec![[0, 0]; shape.len()];
        for (pad, axis) in pads[1..].iter_mut().zip(4 - shape.len()..2) {
            let size = plane(&shape)[axis];
            let [before, kept] = self.place(axis, size, kernel[axis]).map_err(|cause| b.error(cause))?;
            let whole = (size - 1) * self.window.stride[axis] + (kernel[axis] - 1) * self.window.dilation[axis] + 1;
            *pad = [before as i64, whole as i64 - (before + kept) as i64];
        }
        let whole = b.node(Pad::new(pads, PadMode::Constant), &[dy])?;
        let window = Window { padding: Padding::Explicit([0; 4]), ..self.window };
        let dx = b.node(Conv::new(window, groups), &[whole, taps::swap_channels(b, weights, groups)?])?;
        let dw = b.node(ConvWeightGradient { kernel, window, groups }, &[whole, x])?;
        b.summed([dx, taps::swap_channels(b, dw, groups)?, dy])
    }
}
