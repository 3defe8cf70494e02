//! Float depthwise convolution and its gradients. Vectors run along the channels.

mod sliding;

use std::ops::Range;

use bytemuck::cast_slice;

use sliding::slide;

use super::{ConvShape, Finish, Store};
use crate::depthwise::sliding::{MAX_SIDE, for_each_stretch, suits, takes};
use crate::depthwise::{self, Depthwise, Images, Lane};
use crate::pool::Pool;
use crate::simd::{Floats, MAX_LANES, Simd, clamp, dispatch, map_lanes};
use crate::{Isa, Storage, Window};

/// The pixels whose places in the result are listed at a time.
const STORED_PIXELS: usize = 32;

/// The floats of each input line that a sliding window reads before it goes on to the next channels.
const STRETCH_FLOATS: usize = 2048;

fn nanos(shape: &ConvShape) -> usize {
    shape.window.output_pixels() * shape.window.taps() * shape.outputs / 8
}

pub(super) fn packed_len(shape: &ConvShape) -> usize {
    depthwise::packed_len(shape.outputs, shape.window.taps())
}

pub(super) fn pack(shape: &ConvShape, weights: &[f32], packed: &mut [f32]) {
    let taps = shape.window.taps();
    depthwise::pack(shape.outputs, taps, packed, |channel, tap| weights[channel * taps + tap].to_bits() as i32);
}

/// Turns `[channel][tap]` into `[tap][channel]`.
pub(super) fn pack_transposed(shape: &ConvShape, weights: &[f32], packed: &mut [f32]) {
    for (channel, weights) in weights.chunks_exact(shape.window.taps()).enumerate() {
        weights.iter().enumerate().for_each(|(tap, &weight)| packed[tap * shape.outputs + channel] = weight);
    }
}

pub(super) fn forward(
    isa: Isa,
    shape: &ConvShape,
    [images, weights]: [&[f32]; 2],
    store: Store,
    out: &mut [f32],
    pool: &mut Pool,
) {
    let (isa, channels) = (isa.for_lanes(shape.outputs), shape.outputs);
    let conv = Depthwise {
        isa,
        window: &shape.window,
        images: Images { bytes: cast_slice(images), storage: Storage::F32, channels, zero: 0, flip: 0 },
        outputs: channels,
        lane: Lane::Float,
        weights: cast_slice(weights),
        start: store.finish.bias.map_or(&[], cast_slice),
        ends: &[],
    };
    let share = depthwise::task_pixels(&shape.window, pool, nanos(shape));
    pool.chunks(out, share * channels, |task, out, scratch| {
        let first = task * share;
        let pixels = first..first + out.len() / channels;
        if suits(isa, &shape.window) && takes(&shape.window) {
            let spare = scratch.slice(shape.window.input[1] * channels);
            return slide_over(isa, &shape.window, [images, weights], store, pixels, out, spare);
        }
        conv.run(pixels, scratch, &mut |pixels, columns, sums, _| {
            let store = store.skip(pixels.start * channels + columns.start, columns.start);
            let out = &mut out[(pixels.start - first) * channels + columns.start..];
            dispatch!(isa, write(&store, cast_slice(sums), [pixels.len(), columns.len()], channels, out));
        });
    });
}

/// Writes the output pixels `pixels`, and no others, to `out`. `spare` is as long as a line of the input.
fn slide_over(
    isa: Isa,
    window: &Window,
    [images, weights]: [&[f32]; 2],
    store: Store,
    pixels: Range<usize>,
    out: &mut [f32],
    spare: &mut [f32],
) {
    let (first, channels) = (pixels.start, spare.len() / window.input[1]);
    let most = (STRETCH_FLOATS / (channels * window.stride[1])).max(16);
    for_each_stretch(window, images, (0.0, spare), pixels, most, &mut |stretch| {
        let store = store.skip(stretch.pixels.start * channels, 0);
        let out = &mut out[(stretch.pixels.start - first) * channels..][..stretch.pixels.len() * channels];
        match window.kernel[0] {
            3 => dispatch!(isa, slide::<3>(stretch, weights, &store, out)),
            _ => dispatch!(isa, slide::<MAX_SIDE>(stretch, weights, &store, out)),
        }
    });
}

#[inline(always)]
fn write<S: Simd>(simd: S, store: &Store, sums: &[f32], [rows, width]: [usize; 2], channels: usize, out: &mut [f32]) {
    assert!((rows - 1) * channels + width <= out.len());
    let mut targets = [0; STORED_PIXELS];
    for first in (0..rows).step_by(STORED_PIXELS) {
        let targets = &mut targets[..STORED_PIXELS.min(rows - first)];
        for (target, row) in targets.iter_mut().zip(first..) {
            *target = row * channels;
        }
        let sums = &sums[first * width.next_multiple_of(S::LANES)..];
        // SAFETY: the assertion covers these rows.
        unsafe { store.write(simd, sums, width, targets, out.as_mut_ptr()) };
    }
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
    map_lanes!(simd: S, in place sums, |a, b| a.mul_add(b, sums));
}

pub(super) fn transposed(
    isa: Isa,
    shape: &ConvShape,
    operands: [&[f32]; 2],
    store: Store,
    out: &mut [f32],
    pool: &mut Pool,
) {
    let row_len = shape.window.input[1] * shape.inputs;
    pool.rows(out, row_len, nanos(shape), |first, band, _| {
        for (out, row) in band.chunks_exact_mut(row_len).zip(first..) {
            dispatch!(narrow isa, transposed_row(shape, operands, store.skip(row * row_len, 0), row, out));
        }
    });
}

#[inline(always)]
fn transposed_row<S: Simd>(
    simd: S,
    shape: &ConvShape,
    [images, weights]: [&[f32]; 2],
    store: Store,
    row: usize,
    out: &mut [f32],
) {
    let ConvShape { window, outputs: channels, .. } = *shape;
    match store.finish.bias {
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
    finish_row(store.finish, out);
    if let Some(activation) = store.activation {
        activation.apply_to_pixels(simd, out, channels);
    }
}

pub(super) fn weight_gradient(isa: Isa, shape: &ConvShape, operands: [&[f32]; 2], out: &mut [f32], pool: &mut Pool) {
    let taps = shape.window.taps();
    let band = shape.outputs.div_ceil(pool.tasks_for(nanos(shape))).next_multiple_of(MAX_LANES);
    pool.chunks(out, band * taps, |index, out, scratch| {
        let (sums, width) = (scratch.slice::<f32>(out.len()), out.len() / taps);
        sums.fill(0.0);
        dispatch!(narrow isa, sum_weight_gradient(shape, operands.map(|operand| &operand[index * band..]), width, sums));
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
