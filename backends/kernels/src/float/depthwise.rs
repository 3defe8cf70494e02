//! Float depthwise convolution and its gradients. Vectors run along the channels.

use super::ConvShape;
use super::product::Finish;
use crate::Isa;
use crate::pool::Pool;
use crate::simd::{Floats, LANES, Simd, clamp, dispatch};

fn nanos(shape: &ConvShape) -> usize {
    shape.window.output_pixels() * shape.window.taps() * shape.outputs / 8
}

pub(super) fn packed_len(shape: &ConvShape) -> usize {
    shape.window.taps() * shape.outputs
}

/// Turns `[channel][tap]` into `[tap][channel]`.
pub(super) fn pack(shape: &ConvShape, weights: &[f32], packed: &mut [f32]) {
    for (channel, weights) in weights.chunks_exact(shape.window.taps()).enumerate() {
        weights.iter().enumerate().for_each(|(tap, &weight)| packed[tap * shape.outputs + channel] = weight);
    }
}

pub(super) fn forward(
    isa: Isa,
    shape: &ConvShape,
    operands: [&[f32]; 2],
    finish: Finish,
    out: &mut [f32],
    pool: &mut Pool,
) {
    let row_len = shape.window.output[1] * shape.outputs;
    pool.rows(out, row_len, nanos(shape), |first, band, _| {
        for (out, row) in band.chunks_exact_mut(row_len).zip(first..) {
            dispatch!(isa, forward_row(shape, operands, finish.skip(row * row_len, 0), row, out));
        }
    });
}

/// The taps of one output pixel that lie inside the image.
struct Taps<'a> {
    counts: [usize; 2],
    pixels: &'a [f32],
    pixel_strides: [usize; 2],
    weights: &'a [f32],
    weight_strides: [usize; 2],
    bias: Option<&'a [f32]>,
}

impl Taps<'_> {
    #[inline(always)]
    fn sum_vectors<S: Simd, const VECTORS: usize>(&self, simd: S, channel: usize, out: &mut [f32]) {
        let mut sums = [simd.splat(0.0); VECTORS];
        if let Some(bias) = self.bias {
            for (index, sum) in sums.iter_mut().enumerate() {
                *sum = simd.load(&bias[channel + index * LANES..]);
            }
        }
        for y in 0..self.counts[0] {
            for x in 0..self.counts[1] {
                let pixel = channel + y * self.pixel_strides[0] + x * self.pixel_strides[1];
                let weight = channel + y * self.weight_strides[0] + x * self.weight_strides[1];
                let (pixel, weight) =
                    (&self.pixels[pixel..pixel + VECTORS * LANES], &self.weights[weight..weight + VECTORS * LANES]);
                for (index, sum) in sums.iter_mut().enumerate() {
                    *sum = simd.load(&pixel[index * LANES..]).mul_add(simd.load(&weight[index * LANES..]), *sum);
                }
            }
        }
        for (index, sum) in sums.into_iter().enumerate() {
            sum.store(&mut out[channel + index * LANES..]);
        }
    }

    #[inline(always)]
    fn sum(&self, channel: usize) -> f32 {
        let mut sum = self.bias.map_or(0.0, |bias| bias[channel]);
        for y in 0..self.counts[0] {
            for x in 0..self.counts[1] {
                sum += self.pixels[channel + y * self.pixel_strides[0] + x * self.pixel_strides[1]]
                    * self.weights[channel + y * self.weight_strides[0] + x * self.weight_strides[1]];
            }
        }
        sum
    }
}

#[inline(always)]
fn forward_row<S: Simd>(
    simd: S,
    shape: &ConvShape,
    [images, weights]: [&[f32]; 2],
    finish: Finish,
    row: usize,
    out: &mut [f32],
) {
    let ConvShape { window, outputs: channels, .. } = *shape;
    let (image, y) = (row / window.output[0], row % window.output[0]);
    let (rows, row_len) = (window.inside(0, y), window.input[1] * channels);
    for (x, out) in out.chunks_exact_mut(channels).enumerate() {
        let columns = window.inside(1, x);
        let (mut pixel, mut weight) = (0, 0);
        if !rows.is_empty() && !columns.is_empty() {
            let top = image * window.input[0] + window.source(0, y, rows.start);
            pixel = top * row_len + window.source(1, x, columns.start) * channels;
            weight = (rows.start * window.kernel[1] + columns.start) * channels;
        }
        let taps = Taps {
            counts: [rows.len(), columns.len()],
            pixels: &images[pixel..],
            pixel_strides: [window.dilation[0] * row_len, window.dilation[1] * channels],
            weights: &weights[weight..],
            weight_strides: [window.kernel[1] * channels, channels],
            bias: finish.bias,
        };
        let mut done = 0;
        while done < channels {
            if channels - done >= 4 * LANES {
                taps.sum_vectors::<S, 4>(simd, done, out);
                done += 4 * LANES;
            } else if channels - done >= 2 * LANES {
                taps.sum_vectors::<S, 2>(simd, done, out);
                done += 2 * LANES;
            } else if channels >= LANES {
                // A last part of a vector overlaps the one before.
                taps.sum_vectors::<S, 1>(simd, done.min(channels - LANES), out);
                done += LANES;
            } else {
                out[done] = taps.sum(done);
                done += 1;
            }
        }
    }
    finish_row(finish, out);
}

/// Applies all of `finish` but the bias.
#[inline(always)]
fn finish_row(finish: Finish, out: &mut [f32]) {
    let [low, high] = finish.clamp;
    for value in out.iter_mut() {
        *value = clamp(*value, low, high);
    }
    if let Some((residual, [low, high])) = finish.residual {
        for (value, residual) in out.iter_mut().zip(residual) {
            *value = clamp(*value + residual, low, high);
        }
    }
}

#[inline(always)]
fn add_products<S: Simd>(simd: S, a: &[f32], b: &[f32], sums: &mut [f32]) {
    let ((a, a_tail), (b, b_tail)) = (a[..sums.len()].as_chunks(), b[..sums.len()].as_chunks());
    let (sums, tail) = sums.as_chunks_mut();
    for ((sum, a), b) in sums.iter_mut().zip(a).zip(b) {
        *sum = simd.vector(*a).mul_add(simd.vector(*b), simd.vector(*sum)).to_array();
    }
    for ((sum, a), b) in tail.iter_mut().zip(a_tail).zip(b_tail) {
        *sum += a * b;
    }
}

pub(super) fn transposed(
    isa: Isa,
    shape: &ConvShape,
    operands: [&[f32]; 2],
    finish: Finish,
    out: &mut [f32],
    pool: &mut Pool,
) {
    let row_len = shape.window.input[1] * shape.inputs;
    pool.rows(out, row_len, nanos(shape), |first, band, _| {
        for (out, row) in band.chunks_exact_mut(row_len).zip(first..) {
            dispatch!(isa, transposed_row(shape, operands, finish.skip(row * row_len, 0), row, out));
        }
    });
}

#[inline(always)]
fn transposed_row<S: Simd>(
    simd: S,
    shape: &ConvShape,
    [images, weights]: [&[f32]; 2],
    finish: Finish,
    row: usize,
    out: &mut [f32],
) {
    let ConvShape { window, outputs: channels, .. } = *shape;
    match finish.bias {
        Some(bias) => out.chunks_exact_mut(channels).for_each(|pixel| pixel.copy_from_slice(bias)),
        None => out.fill(0.0),
    }
    let (image, target) = (row / window.input[0], row % window.input[0] + window.pad[0]);
    for tap_y in 0..window.kernel[0] {
        let Some(distance) = target.checked_sub(tap_y * window.dilation[0]) else { break };
        let y = distance / window.stride[0];
        if !distance.is_multiple_of(window.stride[0]) || y >= window.output[0] {
            continue;
        }
        for x in 0..window.output[1] {
            let pixel = &images[((image * window.output[0] + y) * window.output[1] + x) * channels..];
            for tap_x in window.inside(1, x) {
                let sums = &mut out[window.source(1, x, tap_x) * channels..][..channels];
                add_products(simd, pixel, &weights[(tap_y * window.kernel[1] + tap_x) * channels..], sums);
            }
        }
    }
    finish_row(finish, out);
}

pub(super) fn weight_gradient(isa: Isa, shape: &ConvShape, operands: [&[f32]; 2], out: &mut [f32], pool: &mut Pool) {
    let taps = shape.window.taps();
    let band = shape.outputs.div_ceil(pool.tasks_for(nanos(shape))).next_multiple_of(2 * LANES);
    pool.chunks(out, band * taps, |index, out, scratch| {
        let (sums, width) = (scratch.slice::<f32>(out.len()), out.len() / taps);
        sums.fill(0.0);
        dispatch!(isa, sum_weight_gradient(shape, operands.map(|operand| &operand[index * band..]), width, sums));
        out.iter_mut().enumerate().for_each(|(at, out)| *out = sums[at % taps * width + at / taps]);
    });
}

/// Adds up `sums[tap][channel]` for the first `width` channels.
#[inline(always)]
fn sum_weight_gradient<S: Simd>(
    simd: S,
    shape: &ConvShape,
    [images, gradient]: [&[f32]; 2],
    width: usize,
    sums: &mut [f32],
) {
    let ConvShape { window, outputs: channels, .. } = *shape;
    for row in 0..window.batch * window.output[0] {
        let (image, y) = (row / window.output[0], row % window.output[0]);
        for x in 0..window.output[1] {
            let gradient = &gradient[(row * window.output[1] + x) * channels..];
            for tap_y in window.inside(0, y) {
                let first = (image * window.input[0] + window.source(0, y, tap_y)) * window.input[1];
                for tap_x in window.inside(1, x) {
                    let sums = &mut sums[(tap_y * window.kernel[1] + tap_x) * width..][..width];
                    add_products(simd, &images[(first + window.source(1, x, tap_x)) * channels..], gradient, sums);
                }
            }
        }
    }
}
