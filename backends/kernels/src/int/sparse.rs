//! A convolution that leaves out the zeros of its input, of which a relu makes many.
//!
//! Each input pixel becomes a [`list`] of its pairs of channels that are not zero. A pair meets the weights of a strip
//! of columns in one instruction for each vector, and the products add up in 16 bits for as long as the list proves
//! that they fit. Whether this beats the layer's other method depends on the input, so each run takes a sample.
#![allow(unsafe_code)]

mod list;
mod multiply;

use std::ops::Range;

use list::Lists;
use multiply::{Strip, WIDTHS};

use super::choose::STORE_RATE;
use super::memory::Memory;
use super::split::{Split, pieces};
use super::store::{Block, Sink};
use super::{Codes, Filter};
use crate::pool::{Pool, Scratch};
use crate::{Isa, Window};

/// The weights that all rows go through before the next are read. They stay in a small first-level cache.
const PART_BYTES: usize = 24 << 10;
/// The rows that share those weights.
const BLOCK_ROWS: usize = 64;
/// The lists of a block take memory in proportion to the depth.
const MOST_DEPTH: usize = 1 << 14;
/// How many pairs of the input a run looks at, and the time of the shortest layer for which that is worth it.
const SAMPLE: usize = 384;
const LEAST_NANOS: f32 = 20_000.0;
/// Marks a tap in the padding, and a pixel that has no list.
const NONE: u32 = u32::MAX;

/// What the lists of an input hold, for each of its pairs.
#[derive(Clone, Copy)]
struct Density {
    entries: f32,
    /// How often the 16-bit sums have to be widened.
    runs: f32,
}

impl Density {
    /// A layer that would not gain even from this is not packed twice. The deepest layers have the sparsest inputs.
    fn hoped_for(depth: usize) -> Self {
        if depth >= 2048 { Self { entries: 0.15, runs: 0.005 } } else { Self { entries: 0.5, runs: 0.025 } }
    }
}

/// How a layer is cut up.
#[derive(Clone, Copy)]
struct Shape {
    isa: Isa,
    inputs: usize,
    outputs: usize,
    taps: usize,
    /// The vectors of a strip, each with a pair of weights for twice as many columns as it has lanes.
    vectors: usize,
    /// The input channels of a part.
    part: usize,
}

impl Shape {
    fn new(isa: Isa, filter: &Filter<'_>, window: &Window) -> Self {
        let (all, vector_bytes) = (filter.outputs.div_ceil(2 * isa.lanes()), 4 * isa.lanes());
        let vectors = all.div_ceil((all * 2 * isa.lanes()).div_ceil(*WIDTHS.end()));
        let parts = (filter.inputs / 2 * vectors * vector_bytes).div_ceil(PART_BYTES).max(1);
        let part = filter.inputs.div_ceil(parts).next_multiple_of(list::CHUNK);
        Self { isa, inputs: filter.inputs, outputs: filter.outputs, taps: window.taps(), vectors, part }
    }

    /// The columns of a strip.
    fn width(&self) -> usize {
        self.vectors * 2 * self.isa.lanes()
    }

    fn strips(&self) -> usize {
        self.outputs.div_ceil(self.width())
    }

    fn parts(&self) -> impl ExactSizeIterator<Item = Range<usize>> + use<> {
        let Self { inputs, part, .. } = *self;
        (0..inputs).step_by(part).map(move |first| first..inputs.min(first + part))
    }

    /// The time for one row with no tap in the padding, in nanoseconds as on Ice Lake.
    fn row_nanos(&self, density: Density) -> f32 {
        let vectors = self.vectors as f32 * if self.isa.lanes() == 8 { 1.0 } else { 1.5 };
        let pairs = (self.taps * self.inputs / 2) as f32;
        let runs = pairs * density.runs + (self.taps * self.parts().len()) as f32;
        let strip = pairs * density.entries * (0.25 * vectors + 0.4) + runs * (0.4 * vectors + 5.0);
        self.strips() as f32 * strip + self.inputs as f32 * 0.2 + self.outputs as f32 / STORE_RATE
    }
}

pub(super) struct Sparse {
    shape: Shape,
    /// The bits to flip in a code, so that zero is 0.
    flip: u8,
    /// `[strip][part][tap][pair][vector][lane]`, where a lane has the pair's weights for two columns.
    weights: Memory,
    /// For each input channel, the size of its largest weight, negated so that it fits a byte.
    peaks: Vec<i8>,
    /// The bias, padded to whole strips.
    starts: Vec<i32>,
}

impl Sparse {
    /// `None` unless the method is exact, and could beat one that takes `rival` nanoseconds.
    ///
    /// Every result must fit an `i32`.
    pub fn new(isa: Isa, filter: &Filter<'_>, codes: Codes, window: &Window, rival: f32) -> Option<Self> {
        let ((flip, zero), depth) = (codes.read_as(false), filter.depth());
        let follows_relu = codes.storage.size() == 1 && zero == 0;
        let fits = filter.groups == 1 && filter.outputs >= *WIDTHS.start() && depth <= MOST_DEPTH;
        if !(isa.has_avx2() && follows_relu && fits) {
            return None;
        }
        let (shape, [least, greatest]) = (Shape::new(isa, filter, window), filter.extremes());
        let hoped_for = window.output_pixels() as f32 * shape.row_nanos(Density::hoped_for(depth));
        if least < -128 || greatest > 127 || !filter.inputs.is_multiple_of(list::CHUNK) || hoped_for >= rival {
            return None;
        }
        let mut peaks = vec![0; filter.inputs];
        for weights in filter.weights.chunks_exact(filter.inputs) {
            peaks.iter_mut().zip(weights).for_each(|(peak, weight)| *peak = (-weight.abs() as i8).min(*peak));
        }
        let mut starts: Vec<_> = filter.bias.iter().map(|&bias| bias as i32).collect();
        starts.resize(shape.strips() * shape.width(), 0);
        Some(Self { shape, flip: flip as u8, weights: pack(&shape, filter), peaks, starts })
    }

    /// The time that `x` would take, if that is less than `rival` nanoseconds.
    pub fn nanos_below(&self, window: &Window, x: &[u8], rival: f32) -> Option<f32> {
        if rival < LEAST_NANOS || x.is_empty() || x.len() / self.shape.inputs >= NONE as usize {
            return None;
        }
        let taps_inside = |axis: usize| (0..window.output[axis]).map(|at| window.inside(axis, at).len()).sum::<usize>();
        let rows = window.batch as f32 * taps_inside(0) as f32 * taps_inside(1) as f32 / window.taps() as f32;
        Some(rows * self.shape.row_nanos(self.sample(x))).filter(|&nanos| nanos < rival)
    }

    fn sample(&self, x: &[u8]) -> Density {
        /// Multiples of the golden ratio spread evenly over pixels and channels alike.
        const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
        let (pixels, peaks) = (x.len() / self.shape.inputs, self.peaks.as_chunks::<2>().0);
        let (mut entries, mut load) = (0, 0);
        for index in 0..SAMPLE {
            let pair = ((u128::from(GOLDEN.wrapping_mul(index as u64)) * peaks.len() as u128) >> 64) as usize;
            let codes = &x[index * pixels / SAMPLE * self.shape.inputs + 2 * pair..];
            let own = list::load([codes[0] ^ self.flip, codes[1] ^ self.flip], peaks[pair]);
            (entries, load) = (entries + u32::from(own > 0), load + own);
        }
        // A run seldom fills its budget to the brim.
        let runs = 1.2 * load as f32 / f32::from(list::BUDGET);
        Density { entries: entries as f32 / SAMPLE as f32, runs: runs / SAMPLE as f32 }
    }

    pub fn run(&self, window: &Window, x: &[u8], nanos: f32, sink: Sink<'_>, pool: &mut Pool) {
        let split = Split::new(pool, nanos as usize, window.output_pixels(), 1, self.shape.strips());
        pool.run(split.tasks(), &|task, scratch| {
            let (rows, strips) = split.task(task);
            // SAFETY: no two tasks share a row's strip.
            unsafe { self.work(window, x, rows, strips, &sink, scratch) }
        });
    }

    /// # Safety
    /// Nothing else may use these strips of these rows of `sink` meanwhile.
    unsafe fn work(
        &self,
        window: &Window,
        x: &[u8],
        rows: Range<usize>,
        strips: Range<usize>,
        sink: &Sink<'_>,
        scratch: &mut Scratch,
    ) {
        let (shape, most) = (&self.shape, BLOCK_ROWS.min(rows.len()));
        let (width, most_pixels) = (shape.width(), window.input_pixels().min(shape.taps * most));
        let lens = [window.input_pixels(), most_pixels, shape.taps * most];
        let mut carver = scratch.carve(
            lens.map(Scratch::bytes_for::<u32>).iter().sum::<usize>()
                + Scratch::bytes_for::<i32>(most * width)
                + Lists::bytes_for(shape, most_pixels),
        );
        let [numbers, pixels, taps] = lens.map(|len| carver.take::<u32>(len));
        let (sums, mut lists) = (carver.take::<i32>(most * width), Lists::new(shape, most_pixels, &mut carver));
        numbers.fill(NONE);

        for rows in pieces(rows, 1, most) {
            let (taps, sums) = (&mut taps[..shape.taps * rows.len()], &mut sums[..rows.len() * width]);
            let count = number_pixels(window, rows.clone(), numbers, pixels, taps);
            lists.fill(self, x, &pixels[..count]);
            for strip in strips.clone() {
                let columns = strip * width..shape.outputs.min((strip + 1) * width);
                sums.chunks_exact_mut(width)
                    .for_each(|row| row.copy_from_slice(&self.starts[columns.start..][..width]));
                let weights = &self.weights[columns.start * shape.taps * shape.inputs..];
                Strip { shape, weights, lists: &lists, taps }.add_to(sums);
                // SAFETY: the caller owns this block.
                unsafe { sink.write(Block { rows: rows.clone(), columns, stride: width }, sums) };
            }
        }
    }
}

fn pack(shape: &Shape, filter: &Filter<'_>) -> Memory {
    let (lanes, width) = (shape.isa.lanes(), shape.width());
    let mut memory = Memory::new(shape.strips() * width * filter.depth());
    let mut rest = memory.as_chunks_mut::<2>().0;
    for first in (0..shape.outputs).step_by(width) {
        for (part, tap) in shape.parts().flat_map(|part| (0..shape.taps).map(move |tap| (part.clone(), tap))) {
            let packed = rest.split_off_mut(..part.len() / 2 * width).expect("room for each part");
            for column in 0..width.min(shape.outputs - first) {
                // A vector's low words are its first columns, and its high words the rest.
                let place = column / (2 * lanes) * 2 * lanes + column % lanes * 2 + column / lanes % 2;
                let pairs = filter.column(first + column)[tap * shape.inputs..][part.clone()].as_chunks::<2>().0;
                for (line, pair) in packed.chunks_exact_mut(width).zip(pairs) {
                    line[place] = pair.map(|weight| weight as u8);
                }
            }
        }
    }
    memory
}

/// Lists in `pixels` the input pixels under the windows of `rows`, each once, and gives their count.
///
/// `taps` gets the place in that list for each `[tap][row]`. `numbers` must be all [`NONE`], and is left so.
fn number_pixels(
    window: &Window,
    rows: Range<usize>,
    numbers: &mut [u32],
    pixels: &mut [u32],
    taps: &mut [u32],
) -> usize {
    let ([height, width], mut count) = (window.output, 0);
    taps.fill(NONE);
    for (row, at) in rows.clone().enumerate() {
        let (image, top, left) = (at / width / height, at / width % height, at % width);
        for y in window.inside(0, top) {
            let line = (image * window.input[0] + window.source(0, top, y)) * window.input[1];
            for x in window.inside(1, left) {
                let pixel = line + window.source(1, left, x);
                if numbers[pixel] == NONE {
                    (numbers[pixel], pixels[count]) = (count as u32, pixel as u32);
                    count += 1;
                }
                taps[(y * window.kernel[1] + x) * rows.len() + row] = numbers[pixel];
            }
        }
    }
    pixels[..count].iter().for_each(|&pixel| numbers[pixel as usize] = NONE);
    count
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::Storage;
    use crate::int::store::Store;
    use crate::int::{Conv, Requantizer};

    fn any_window(rng: &mut Rng) -> Window {
        let mut pair = |most: usize| [rng.usize(1..=most), rng.usize(1..=most)];
        let (kernel, stride, dilation, output, pad) = (pair(3), pair(2), pair(2), pair(10), pair(3).map(|pad| pad - 1));
        Window {
            batch: rng.usize(1..=2),
            input: [rng.usize(1..14), rng.usize(1..14)],
            output,
            kernel,
            stride,
            dilation,
            pad,
        }
    }

    /// The method runs whether or not it pays, so that it meets full inputs too.
    #[test]
    fn it_gives_the_sums_of_the_other_methods_on_any_input() {
        let mut pools = [Pool::new(1), Pool::new(3)];
        for mut rng in (0..40).map(Rng::with_seed) {
            let (window, outputs) = (any_window(&mut rng), rng.usize(96..340));
            let inputs = list::CHUNK * rng.usize(1..=if window.taps() > 2 { 3 } else { 24 });
            let weights = rng.choice([-128..=127, -128..=-128, 127..=127, -9..=9]).unwrap();
            let weights: Vec<_> = (0..outputs * window.taps() * inputs).map(|_| rng.i16(weights.clone())).collect();
            let bias: Vec<_> = (0..outputs).map(|_| rng.i64(-9999..9999)).collect();
            let filter = Filter { weights: &weights, bias: &bias, inputs, outputs, groups: 1 };
            let (storage, zero) = rng.choice([(Storage::U8, 0), (Storage::I8, -128)]).unwrap();
            let (share, sizes) = (rng.u8(..=4), rng.choice([0..=255, 255..=255, 127..=129, 0..=20]).unwrap());
            let mut code = || if rng.u8(..4) < share { zero + rng.i32(sizes.clone()) } else { zero };
            let x: Vec<_> = (0..window.input_pixels() * inputs).map(|_| code() as u8).collect();

            let (codes, exact) = (Codes { storage, zero }, Requantizer::custom(outputs, 4, |_, sum| sum as i32));
            let mut expected = vec![0; 4 * window.output_pixels() * outputs];
            Conv::new(Isa::best(), &filter, codes, &window).unwrap().run(
                &window,
                &x,
                &exact,
                &[],
                &mut expected,
                &mut pools[0],
            );
            for isa in Isa::available().filter(|isa| isa.has_avx2()) {
                let sparse = Sparse::new(isa, &filter, codes, &window, f32::INFINITY).unwrap();
                for pool in &mut pools {
                    let mut out = vec![0x55; expected.len()];
                    let sink = Sink::new(Store::Requantized(&exact, &[]), [window.output_pixels(), outputs], &mut out);
                    sparse.run(&window, &x, 1e6, sink, pool);
                    assert!(out == expected, "{inputs} to {outputs} channels on {isa}, {window:?}");
                }
            }
        }
    }

    #[test]
    fn it_is_chosen_only_for_an_input_with_many_zeros() {
        let Some(isa) = Isa::new(crate::InstructionSet::Avx2) else { return };
        let (mut rng, window) = (Rng::with_seed(1), crate::int::matrix_rows(49));
        let weights: Vec<_> = (0..512 * 256).map(|_| rng.i16(-32..=32)).collect();
        let (filter, codes) = (Filter::matrix(&weights, [256, 512]), Codes { storage: Storage::U8, zero: 0 });
        let conv = Conv::skipping_zeros(isa, &filter, codes, &window).unwrap();
        let (sparse, rival) = (conv.sparse.unwrap(), conv.method.nanos(&window).unwrap());
        // Small codes are seldom widened, so with one multiplier they pay even without zeros.
        let large = if isa.has_one_multiplier() { 255 } else { 60 };
        for (percent, most, is_chosen) in [(10, 60, true), (90, large, false)] {
            let x: Vec<_> = (0..49 * 512).map(|_| if rng.u8(..100) < percent { rng.u8(..most) } else { 0 }).collect();
            assert_eq!(sparse.nanos_below(&window, &x, rival).is_some(), is_chosen);
        }
        assert!(Conv::skipping_zeros(isa, &filter, Codes { zero: 7, ..codes }, &window).unwrap().sparse.is_none());
    }
}
