//! Exact Winograd convolution for 3×3 windows of stride 1: 36 products for 4×4 pixels, where there were 144.
//!
//! [`stacking`] brings larger windows to that form.
#![allow(unsafe_code)]

mod source;
mod stacking;
mod transform;

use std::ops::Range;

use bytemuck::cast_slice;
use source::Source;
use stacking::Stacking;
use transform::{GREATEST_INPUT, POINTS, RESULT_LIMIT};

use super::choose::STORE_RATE;
use super::dot::Kernel;
use super::limit::Limit;
use super::panels::{Panels, Rows};
use super::split::{Split, pieces};
use super::store::{Block, Sink};
use super::{Codes, Filter};
use crate::pool::{Pool, Scratch};
use crate::simd::{Simd, dispatch};
use crate::{Isa, Window};

/// The output channels whose products are transformed together.
const BLOCK_COLUMNS: usize = 32;
/// The most sums that are stored together: whole tiles of a line.
const STORED_SUMS: usize = 2048;

pub(super) struct Winograd {
    isa: Isa,
    codes: Codes,
    inputs: usize,
    outputs: usize,
    /// For each block of columns, for each point, the block's panels.
    panels: Panels,
    /// What each output channel's sum starts from, padded to whole vectors.
    starts: Vec<i32>,
    tile_nanos: f32,
    /// For any other window. `inputs` then counts the stacked channels.
    stacking: Option<Stacking>,
}

fn is_plain(window: &Window) -> bool {
    [window.kernel, window.stride] == [[3, 3], [1, 1]]
}

/// The fastest kernel for words, and the nanoseconds that it and the transforms take for a tile.
fn choose(isa: Isa, inputs: usize, outputs: usize) -> (&'static Kernel, f32) {
    let vectors = inputs.div_ceil(2 * isa.lanes()) * 30 + outputs.div_ceil(isa.lanes()) * 25;
    let slowness = match isa.has_avx2() {
        true if isa.has_one_multiplier() => 1.6,
        true => 1.0,
        false => 3.0,
    };
    let transforms = vectors as f32 * slowness * (isa.lanes() as f32 / 8.0).sqrt();
    let timed =
        Kernel::for_words(isa).map(|kernel| (kernel, POINTS as f32 * kernel.row_nanos(inputs, outputs) + transforms));
    timed.min_by(|a, b| a.1.total_cmp(&b.1)).expect("one kernel takes words")
}

/// The tiles down and across an image.
fn tiles(window: &Window) -> [usize; 2] {
    window.output.map(|side| side.div_ceil(4))
}

impl Winograd {
    /// Whether this method suits the window, and should beat the direct one.
    pub fn pays(isa: Isa, window: &Window, inputs: usize, outputs: usize) -> bool {
        if Kernel::all(isa).iter().any(|kernel| kernel.has_matrix_registers) {
            return false;
        }
        if window.dilation != [1, 1] || !(is_plain(window) || window.kernel.iter().all(|&side| side > 3)) {
            return false;
        }
        let ([down, across], stacked) = (tiles(window), inputs * Stacking::pixels(window));
        let arithmetic = (window.batch * down * across) as f32 * choose(isa, stacked, outputs).1;
        // The weights are eight times as large or more, and large ones come from memory.
        let bytes = (2 * POINTS * stacked * outputs) as f32;
        let memory_rate = if isa.is_zen_4() { 20.0 } else { 9.0 };
        let reading = bytes / if bytes < 1e6 { 40.0 } else { memory_rate };
        // A larger window's weights may meet the limit on fours, as they do in files of the first release.
        let is_rival =
            |kernel: &&Kernel| kernel.limit.is_none() || (!is_plain(window) && kernel.limit == Some(Limit::Fours));
        let rivals = Kernel::all(isa).iter().filter(is_rival);
        let direct =
            rivals.map(|kernel| kernel.row_nanos(window.taps() * inputs, outputs)).fold(f32::INFINITY, f32::min);
        arithmetic.max(reading) < window.output_pixels() as f32 * direct
    }

    /// `None` unless the method is exact for these operands. Every result must fit an `i32`.
    pub fn new(isa: Isa, filter: &Filter<'_>, codes: Codes, window: &Window) -> Option<Self> {
        if codes.storage.size() != 1 || 128 * filter.greatest_norm() >= RESULT_LIMIT {
            return None;
        }
        if is_plain(window) {
            return Self::plain(isa, filter, codes);
        }
        let (weights, inputs) = (&Stacking::weights(filter, window), filter.inputs * Stacking::pixels(window));
        let plain = Self::plain(isa, &Filter { weights, inputs, ..*filter }, codes)?;
        Some(Self { stacking: Some(Stacking::new(isa, filter, codes, window)), ..plain })
    }

    fn plain(isa: Isa, filter: &Filter<'_>, codes: Codes) -> Option<Self> {
        let Filter { inputs, outputs, .. } = *filter;
        let (kernel, tile_nanos) = choose(isa, inputs, outputs);
        let padded = outputs.next_multiple_of(kernel.lanes);
        let mut panels = Panels::new(kernel, inputs, POINTS, padded);
        let mut points = vec![0; POINTS * BLOCK_COLUMNS * inputs];
        for first in (0..outputs).step_by(BLOCK_COLUMNS) {
            let columns = BLOCK_COLUMNS.min(outputs - first);
            for column in 0..columns {
                let out = &mut points[column * inputs..];
                let greatest = transform_weights(filter.column(first + column), out, BLOCK_COLUMNS * inputs);
                // A kernel may add a weight to an input.
                if greatest + GREATEST_INPUT > i16::MAX.into() {
                    return None;
                }
            }
            for point in points.chunks_exact(BLOCK_COLUMNS * inputs) {
                point[..columns * inputs].chunks(kernel.width() * inputs).for_each(|panel| panels.push(panel, |_| 0));
            }
        }
        let mut starts: Vec<_> =
            (0..outputs).map(|output| filter.start(output, codes.read_as(true).1) as i32).collect();
        starts.resize(padded, 0);
        Some(Self { isa, codes, inputs, outputs, panels, starts, tile_nanos, stacking: None })
    }

    pub fn name(&self) -> String {
        format!("winograd, {}{}", self.panels.kernel().name, if self.stacking.is_some() { ", stacked" } else { "" })
    }

    /// About how long one thread takes.
    pub fn nanos(&self, window: &Window) -> f32 {
        let [down, across] = tiles(window);
        let stores = (window.output_pixels() * self.outputs) as f32 / STORE_RATE;
        (window.batch * down * across) as f32 * self.tile_nanos + stores
    }

    pub fn run(&self, window: &Window, x: &[u8], sink: Sink<'_>, pool: &mut Pool) {
        let (kernel, [down, across]) = (self.panels.kernel(), tiles(window));
        let (tiles, nanos) = (window.batch * down * across, self.nanos(window) as usize);
        let split = Split::new(pool, nanos, tiles, kernel.rows, self.outputs.div_ceil(BLOCK_COLUMNS));
        pool.run(split.tasks(), &|task, scratch| {
            let (tiles, blocks) = split.task(task);
            let task = Task { winograd: self, window, x, sink: &sink };
            // SAFETY: no two tasks share a tile's block.
            unsafe { task.work(tiles, blocks, scratch) }
        });
    }

    /// How many tiles to transform at a time: their points should stay in cache, and use each weight many times.
    fn block_tiles(&self) -> usize {
        let tiles: usize = match self.panels.bytes() >> 10 {
            ..=32 => 32,
            33..=320 => 28,
            _ => 52,
        };
        tiles.next_multiple_of(self.panels.kernel().rows)
    }
}

/// Writes the points of one output channel's `[3, 3, inputs]` weights, and gives the greatest size among them.
fn transform_weights(weights: &[i16], out: &mut [i16], point_stride: usize) -> i32 {
    const RUN: usize = 16;
    let (inputs, mut greatest) = (weights.len() / 9, 0);
    let line = |taps: [&[i32; RUN]; 3]| {
        let mut points = [[0; RUN]; 6];
        for lane in 0..RUN {
            for (point, value) in points.iter_mut().zip(transform::weight_line(taps.map(|tap| tap[lane]))) {
                point[lane] = value;
            }
        }
        points
    };
    for first in (0..inputs).step_by(RUN) {
        let (len, mut taps) = (RUN.min(inputs - first), [[0; RUN]; 9]);
        for (tap, weights) in taps.iter_mut().zip(weights.chunks_exact(inputs)) {
            tap.iter_mut().zip(&weights[first..]).for_each(|(tap, &weight)| *tap = weight.into());
        }
        let half = [0, 3, 6].map(|tap| line([&taps[tap], &taps[tap + 1], &taps[tap + 2]]));
        for x in 0..6 {
            for (y, point) in line(half.each_ref().map(|half| &half[x])).iter().enumerate() {
                greatest = point.iter().fold(greatest, |greatest, value| value.abs().max(greatest));
                let out = &mut out[(6 * y + x) * point_stride + first..][..len];
                out.iter_mut().zip(point).for_each(|(out, &value)| *out = value as i16);
            }
        }
    }
    greatest
}

struct Task<'a> {
    winograd: &'a Winograd,
    window: &'a Window,
    x: &'a [u8],
    sink: &'a Sink<'a>,
}

/// A matrix for each point, with a row for each tile.
struct Points<'a, T> {
    values: &'a mut [T],
    row: usize,
    /// A cache line more than a matrix, so that the 36 do not compete for the same cache sets.
    stride: usize,
}

impl Task<'_> {
    /// # Safety
    /// Nothing else may use these blocks of these tiles of the sink meanwhile.
    unsafe fn work(&self, tiles: Range<usize>, blocks: Range<usize>, scratch: &mut Scratch) {
        let Winograd { isa, inputs, ref panels, ref starts, .. } = *self.winograd;
        let kernel = panels.kernel();
        let most = self.winograd.block_tiles().min(tiles.len()).next_multiple_of(kernel.rows);
        let (input_isa, output_isa) = (isa.for_lanes(inputs.div_ceil(2)), isa.for_lanes(kernel.lanes));
        let (room, row) = (most.next_multiple_of(4), inputs.next_multiple_of(2 * input_isa.lanes()));
        let widest = BLOCK_COLUMNS.min(starts.len());
        let (input_stride, product_stride) = (room * row + 32, most * widest + 16);
        let stacking = self.winograd.stacking.as_ref();
        let (stacked, most_lines) =
            (Stacking::window(self.window), 6 * (most.div_ceil(self::tiles(self.window)[1]) + 1));
        let copies_len = stacking.map_or(Source::room_len(inputs), |own| own.buffer_len(&stacked, most_lines));
        let mut carver = scratch.carve(
            Scratch::bytes_for::<i16>(POINTS * input_stride)
                + [POINTS * product_stride, POINTS * room, STORED_SUMS]
                    .map(Scratch::bytes_for::<i32>)
                    .iter()
                    .sum::<usize>()
                + Scratch::bytes_for::<u8>(copies_len),
        );
        let mut points = Points { values: carver.take::<i16>(POINTS * input_stride), row, stride: input_stride };
        let (products, terms) = (carver.take(POINTS * product_stride), carver.take::<i32>(POINTS * room));
        let (sums, copies) = (carver.take(STORED_SUMS), carver.take(copies_len));

        let mut held = 0..0;
        for tiles in pieces(tiles, kernel.rows, most) {
            let source = if let Some(stacking) = stacking {
                let lines = self.stacked_line(tiles.start)..self.stacked_line(tiles.end - 1) + 6;
                if lines.end > held.end {
                    stacking.fill(&stacked, self.x, lines.clone(), copies);
                    held = lines;
                }
                Source::stacked(copies, held.start, stacked.output, [stacking.pixel_bytes(&stacked), inputs])
            } else {
                Source::images(self.window, self.x, inputs, self.winograd.codes, copies)
            };
            dispatch!(input_isa, transform_inputs(self, tiles.clone(), &mut points, &source));
            let mut matrices = points.values.chunks_exact(input_stride).zip(terms.chunks_exact_mut(room));
            let rows: [Rows<'_>; POINTS] = std::array::from_fn(|_| {
                let (words, terms) = matrices.next().expect("one for each point");
                panels.row_terms(cast_slice(words), 2 * row, tiles.len(), terms)
            });
            for block in blocks.clone() {
                let first = block * BLOCK_COLUMNS;
                let width = BLOCK_COLUMNS.min(starts.len() - first);
                let (mut panel, count) = (first / kernel.width() * POINTS, width.div_ceil(kernel.width()));
                for (rows, products) in rows.iter().zip(products.chunks_exact_mut(product_stride)) {
                    panels.multiply(panel..panel + count, rows, products, width);
                    panel += count;
                }
                let products = Points { values: &mut *products, row: width, stride: product_stride };
                // SAFETY: the caller owns this block of these tiles.
                unsafe { dispatch!(output_isa, store_outputs(self, tiles.clone(), first, &products, &mut *sums)) };
            }
        }
    }

    /// The first line under a tile, counted through all the stacked images.
    #[inline(always)]
    fn stacked_line(&self, tile: usize) -> usize {
        let [image, top, _] = self.place(tile);
        image * (4 * tiles(self.window)[0] + 2) + top
    }

    /// The image of a tile, and the output pixel at its top left.
    #[inline(always)]
    fn place(&self, tile: usize) -> [usize; 3] {
        let [down, across] = tiles(self.window);
        [tile / across / down, tile / across % down * 4, tile % across * 4]
    }
}

#[inline(always)]
fn transform_inputs<S: Simd>(
    s: S,
    task: &Task<'_>,
    tiles: Range<usize>,
    points: &mut Points<'_, i16>,
    source: &Source<'_>,
) {
    let (inputs, [down, across]) = (task.winograd.inputs, self::tiles(task.window));
    let [mut image, mut top, mut left] = task.place(tiles.start);
    for row in 0..tiles.len() {
        let (patch, out) = (source.patch([image, top, left], 2 * S::LANES), &mut points.values[row * points.row..]);
        // SAFETY: the source gives pixels that go on to the end of such a vector.
        unsafe {
            match source.is_signed {
                true => transform::input::<S, true>(s, &patch, inputs, out, points.stride),
                false => transform::input::<S, false>(s, &patch, inputs, out, points.stride),
            }
        }
        left += 4;
        if left == 4 * across {
            (image, top, left) = if top + 4 == 4 * down { (image + 1, 0, 0) } else { (image, top + 4, 0) };
        }
    }
}

/// # Safety
/// Nothing else may use the block of columns from `first` on of these tiles meanwhile.
#[inline(always)]
unsafe fn store_outputs<S: Simd>(
    s: S,
    task: &Task<'_>,
    tiles: Range<usize>,
    first: usize,
    products: &Points<'_, i32>,
    sums: &mut [i32],
) {
    let ([height, width], stride) = (task.window.output, products.row);
    let (start, most) = (&task.winograd.starts[first..][..stride], STORED_SUMS / (16 * stride));
    let columns = first..task.winograd.outputs.min(first + stride);
    let mut tile = tiles.start;
    while tile < tiles.end {
        let [image, top, left] = task.place(tile);
        let count = most.min(tiles.end - tile).min((width - left).div_ceil(4));
        let (line, pixels) = (4 * count * stride, (4 * count).min(width - left));
        for index in 0..count {
            let points = &products.values[(tile + index - tiles.start) * stride..];
            transform::output(s, points, products.stride, start, &mut sums[4 * index * stride..], line);
        }
        // Whole lines adjoin, so they can be stored together.
        let (lines, together) = (4.min(height - top), if pixels == width && pixels == 4 * count { 4 } else { 1 });
        for y in (0..lines).step_by(together) {
            let pixel = (image * height + top + y) * width + left;
            let rows = pixel..pixel + pixels * together.min(lines);
            // SAFETY: the caller owns these pixels' columns.
            unsafe { task.sink.write(Block { rows, columns: columns.clone(), stride }, &mut sums[y * line..]) };
        }
        tile += count;
    }
}
