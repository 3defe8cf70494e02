//! Resizing by a separable filter: down the rows in one long loop, then along the resulting row.

use std::ops::{Add, Mul};

use bytemuck::{Pod, cast_slice};

use crate::pool::{Pool, Scratch};
use crate::simd::{Simd, dispatch};
use crate::{Encoder, Isa, Storage};

/// The channels taken at a time. The last group of a pixel runs over into the next, which is written afterwards.
const GROUP: usize = 16;

/// Encodes `f32(Σ value * row weight * column weight - offset)` for each pixel of a channels-last result.
#[derive(Clone, Debug)]
pub struct Resample {
    /// The height and width of an input image.
    pub input: [usize; 2],
    /// The channels of a pixel.
    pub channels: usize,
    /// For each row of the result, then for each column: which of the input's it reads, and their weights. With codes,
    /// weights are whole numbers, and the sums must stay below 2⁵³.
    pub taps: [Vec<Vec<(usize, f32)>>; 2],
    /// How the input is stored.
    pub storage: Storage,
    /// What the sum is for an input of zero points.
    pub offset: i64,
    /// How the result is stored.
    pub encoder: Encoder,
}

impl Resample {
    /// Resizes a batch of `images`.
    pub fn run(&self, isa: Isa, images: &[u8], out: &mut [u8], pool: &mut Pool) {
        let gain = |taps: &Vec<Vec<(usize, f32)>>| {
            taps.iter().map(|taps| taps.iter().map(|tap| f64::from(tap.1.abs())).sum()).fold(0.0, f64::max)
        };
        let is_narrow = || 255.0 * gain(&self.taps[0]) * gain(&self.taps[1]) <= i32::MAX.into();
        let typed = match self.storage {
            Storage::F32 => typed::<f32, f32>,
            Storage::U8 if is_narrow() => typed::<u8, i32>,
            Storage::I8 if is_narrow() => typed::<i8, i32>,
            Storage::U8 => typed::<u8, f64>,
            Storage::I8 => typed::<i8, f64>,
            Storage::U16 => typed::<u16, f64>,
            Storage::I16 => typed::<i16, f64>,
        };
        typed(isa, self, images, out, pool);
    }
}

/// What sums are kept in. `f64` holds those of wide codes exactly, and unlike `i64` has vector multiplies everywhere.
trait Sum: Pod + Add<Output = Self> + Mul<Output = Self> {
    fn weight(weight: f32) -> Self;

    fn of_offset(offset: i64) -> Self;

    /// `self - offset` as a float.
    fn centred(self, offset: Self) -> f32;
}

macro_rules! sums {
    ($($sum:ty),*) => {$(
        impl Sum for $sum {
            #[inline(always)]
            fn weight(weight: f32) -> Self {
                weight as Self
            }

            #[inline(always)]
            fn of_offset(offset: i64) -> Self {
                offset as Self
            }

            #[inline(always)]
            fn centred(self, offset: Self) -> f32 {
                (self - offset) as f32
            }
        }
    )*};
}
sums!(f32, i32, f64);

fn typed<T: Pod + Sync, W: Sum + From<T>>(isa: Isa, plan: &Resample, images: &[u8], out: &mut [u8], pool: &mut Pool) {
    let row_bytes = plan.taps[1].len() * plan.channels * plan.encoder.storage.size();
    pool.rows(out, row_bytes, out.len() / 2, |first, band, scratch| {
        for (out, row) in band.chunks_exact_mut(row_bytes).zip(first..) {
            dispatch!(narrow isa, resample_row::<T, W>(plan, cast_slice(images), row, out, scratch));
        }
    });
}

#[inline(always)]
fn resample_row<S: Simd, T: Pod, W: Sum + From<T>>(
    simd: S,
    plan: &Resample,
    images: &[T],
    row: usize,
    out: &mut [u8],
    scratch: &mut Scratch,
) {
    let ([down, across], channels, offset) = (&plan.taps, plan.channels, W::of_offset(plan.offset));
    let (line_len, results_len) = (plan.input[1] * channels, across.len() * channels);
    let mut carver =
        scratch.carve(Scratch::bytes_for::<W>(line_len + GROUP) + Scratch::bytes_for::<f32>(results_len + GROUP));
    let (columns, results) = (carver.take::<W>(line_len + GROUP), carver.take::<f32>(results_len + GROUP));
    columns.fill(W::zeroed());
    for &(y, weight) in &down[row % down.len()] {
        let (source, weight) =
            (&images[(row / down.len() * plan.input[0] + y) * line_len..][..line_len], W::weight(weight));
        for (sum, value) in columns.iter_mut().zip(source) {
            *sum = *sum + W::from(*value) * weight;
        }
    }
    for (pixel, taps) in across.iter().enumerate() {
        let mut channel = 0;
        while channel < channels {
            let mut sums = [W::zeroed(); GROUP];
            for &(x, weight) in taps {
                let (values, weight) = (&columns[x * channels + channel..][..GROUP], W::weight(weight));
                for lane in 0..GROUP {
                    sums[lane] = sums[lane] + values[lane] * weight;
                }
            }
            let results = &mut results[pixel * channels + channel..][..GROUP];
            for lane in 0..GROUP {
                results[lane] = sums[lane].centred(offset);
            }
            channel += GROUP;
        }
    }
    plan.encoder.encode(simd, &results[..results_len], out);
}
