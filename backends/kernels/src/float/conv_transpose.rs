//! Float transposed convolution, which is also the gradient of a convolution's input.
//!
//! With stride `s`, every `s`-th output pixel is reached by the same taps. Each such phase is a plain convolution, so
//! no time is spent on inserted zeros.

use super::Store;
use super::pack::{pack, packed_len};
use super::product::{Nest, Product};
use super::{ConvShape, depthwise};
use crate::Border;
use crate::pool::Pool;
use crate::{Isa, Window};

/// The planned transpose of a convolution: it reads images of that convolution's *output* size and channels, and
/// writes images of its *input* size and channels.
#[derive(Clone, Debug)]
pub struct ConvTranspose {
    shape: ConvShape,
    border: Border,
    phases: Vec<Phase>,
}

#[derive(Clone, Debug)]
struct Phase {
    product: Product,
    /// The first tap along each axis, and the distance to the next.
    taps: [[usize; 2]; 2],
    source: usize,
    target: usize,
}

/// The positions along one axis that have one remainder by the stride.
struct AxisPhase {
    first: usize,
    positions: usize,
    taps: usize,
    first_tap: usize,
    tap_step: usize,
    /// The source position of the *last* tap at the first position, and the distance to the tap before.
    source: isize,
    source_step: usize,
}

fn axis_phases(window: &Window, axis: usize) -> Vec<AxisPhase> {
    let (stride, dilation) = (window.stride[axis], window.dilation[axis]);
    let tap_step = (1..stride).find(|step| (step * dilation).is_multiple_of(stride)).unwrap_or(stride);
    let phase = |first: usize| {
        let distance = |tap: usize| (first + window.pad[axis]) as isize - (tap * dilation) as isize;
        let taps: Vec<_> = (0..window.kernel[axis]).filter(|&tap| distance(tap) % stride as isize == 0).collect();
        AxisPhase {
            first,
            positions: (window.input[axis] - first).div_ceil(stride),
            taps: taps.len(),
            first_tap: taps.first().copied().unwrap_or(0),
            tap_step,
            source: taps.last().map_or(0, |&tap| distance(tap) / stride as isize),
            source_step: tap_step * dilation / stride,
        }
    };
    (0..stride.min(window.input[axis])).map(phase).collect()
}

impl ConvTranspose {
    /// Plans the transpose of a convolution whose sizes are not zero.
    pub fn new(shape: ConvShape) -> Self {
        let (ConvShape { window, inputs, outputs, .. }, [columns, group_outputs]) = (shape, shape.group());
        let axes = [axis_phases(&window, 0), axis_phases(&window, 1)];
        let before = axes.each_ref().map(|phases| phases.iter().map(|phase| -phase.source).fold(0, isize::max));
        let start = |phase: &AxisPhase, axis: usize| (phase.source + before[axis]) as usize;
        let reach = [0, 1].map(|axis| {
            let end = |p: &AxisPhase| start(p, axis) + p.positions + p.taps.saturating_sub(1) * p.source_step;
            axes[axis].iter().map(end).fold(0, usize::max)
        });
        let border = Border::new(window.batch, window.output, outputs, before.map(|x| x as usize), reach);
        let ([image, row, pixel], out_row) = (border.strides(), window.input[1] * inputs);
        let phase = |y: &AxisPhase, x: &AxisPhase| Phase {
            product: Product {
                rows: Nest { counts: [window.batch, y.positions, x.positions], strides: [image, row, pixel] },
                depth: Nest {
                    counts: [y.taps, x.taps, group_outputs],
                    strides: [y.source_step * row, x.source_step * pixel, 1],
                },
                columns,
                out_strides: [window.input[0] * out_row, window.stride[0] * out_row, window.stride[1] * inputs],
            },
            taps: [[y.first_tap, y.tap_step], [x.first_tap, x.tap_step]],
            source: start(y, 0) * row + start(x, 1) * pixel,
            target: y.first * out_row + x.first * inputs,
        };
        let phases = axes[0].iter().flat_map(|y| axes[1].iter().map(move |x| phase(y, x))).collect();
        Self { shape, border, phases }
    }

    /// The floats that [`Self::pack`] writes.
    pub fn packed_len(&self) -> usize {
        if self.shape.is_depthwise() {
            return depthwise::packed_len(&self.shape);
        }
        self.shape.groups * self.phases.iter().map(Phase::packed_len).sum::<usize>()
    }

    /// Rearranges the weights. `strides` are the distances in `weights` between the channels that a group reads, and
    /// between those that it writes; taps lie `tap_stride` apart, and each group's weights lie together.
    pub fn pack(&self, weights: &[f32], [read, written]: [usize; 2], tap_stride: usize, mut packed: &mut [f32]) {
        if self.shape.is_depthwise() {
            return depthwise::pack_transposed(&self.shape, weights, packed);
        }
        for weights in weights.chunks_exact(weights.len() / self.shape.groups) {
            for phase in &self.phases {
                let out = packed.split_off_mut(..phase.packed_len()).expect("room for the packed weights");
                let (Product { depth, columns, .. }, [[y, y_step], [x, x_step]]) = (phase.product, phase.taps);
                let row = self.shape.window.kernel[1] * tap_stride;
                let taps = Nest { counts: depth.counts, strides: [y_step * row, x_step * tap_stride, read] };
                pack(&weights[y * row + x * tap_stride..], taps, columns, written, out);
                if !out.is_empty() {
                    // Later taps read earlier pixels, and the kernel only walks forwards.
                    let (panel_len, tap_len) = (packed_len(depth.len(), 1), packed_len(depth.counts[2], 1));
                    for panel in out.chunks_exact_mut(panel_len) {
                        panel.reverse();
                        panel.chunks_exact_mut(tap_len).for_each(<[f32]>::reverse);
                    }
                }
            }
        }
    }

    /// The floats of working memory that [`Self::run`] needs.
    pub fn workspace_len(&self) -> usize {
        if self.shape.is_depthwise() { 0 } else { self.border.workspace_len() }
    }

    /// Spreads `images` through `packed` weights.
    pub fn run<'a>(
        &self,
        isa: Isa,
        [images, mut packed]: [&[f32]; 2],
        store: impl Into<Store<'a>>,
        out: &mut [f32],
        workspace: &mut [f32],
        pool: &mut Pool,
    ) {
        let store: Store<'_> = store.into();
        if self.shape.is_depthwise() {
            return depthwise::transposed(isa, &self.shape, [images, packed], store, out, pool);
        }
        let (images, [written, read]) = (self.border.apply(images, 0.0, workspace, pool), self.shape.group());
        for group in 0..self.shape.groups {
            for phase in &self.phases {
                let weights = packed.split_off(..phase.packed_len()).expect("weights from `pack`");
                let (source, target) = (phase.source + group * read, phase.target + group * written);
                let store = store.skip(target, group * written);
                phase.product.run(isa, [&images[source..], weights], store, &mut out[target..], Some(pool));
            }
        }
    }
}

impl Phase {
    fn packed_len(&self) -> usize {
        packed_len(self.product.depth.len(), self.product.columns)
    }
}
