//! Quantizing each row on a grid of its own, straight after the operator that produces it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU32};

use super::Norm;
use crate::pool::Pool;
use crate::simd::{Floats, MAX_LANES, Simd, dispatch, map_lanes, math, prefetch};
use crate::{Encoder, Isa, Scaling, Storage};

/// What is done to a row first. Its result never leaves the first-level cache.
#[derive(Clone, Copy, Debug)]
pub enum Producer<'a> {
    /// Nothing.
    Identity,
    /// Layer norm or RMS norm.
    Norm(Norm<'a>),
    /// GELU.
    Gelu,
    /// The approximation of GELU by `tanh`.
    GeluTanh,
    /// `x * sigmoid(x)`.
    Silu,
}

/// Turns each row into bytes, on the finest grid that holds the row and zero.
#[derive(Clone, Copy, Debug)]
pub struct QuantizeRows<'a> {
    /// The length of a row.
    pub len: usize,
    /// The first step.
    pub producer: Producer<'a>,
    /// What the producer's result is multiplied by: one for each element of a row.
    pub factors: Option<&'a [f32]>,
}

/// Where [`QuantizeRows`] writes.
#[derive(Debug)]
pub struct QuantizedRows<'a> {
    /// One for each element.
    pub codes: &'a mut [u8],
    /// One for each row.
    pub scales: &'a mut [f32],
    /// One for each row.
    pub zero_points: &'a mut [i32],
}

/// The grids of a band of rows. Threads share the slices, and each writes its own part.
type Grids<'a> = (&'a [AtomicU32], &'a [AtomicI32]);

impl QuantizeRows<'_> {
    /// Quantizes every row of `input`.
    pub fn run(&self, isa: Isa, input: &[f32], out: QuantizedRows<'_>, pool: &mut Pool) {
        let (scales, zero_points) = share(out.scales, out.zero_points);
        pool.rows(out.codes, self.len, input.len() / 2, |first, band, scratch| {
            let (input, grids) = (&input[first * self.len..], (&scales[first..], &zero_points[first..]));
            dispatch!(isa, rows(self, input, band, grids, scratch.slice(self.len)));
        });
    }
}

#[allow(unsafe_code)]
fn share<'a>(scales: &'a mut [f32], zero_points: &'a mut [i32]) -> Grids<'a> {
    // SAFETY: the borrows are exclusive, and these atomics have the size and alignment of any 32-bit number.
    unsafe { (&*(&raw mut *scales as *const [AtomicU32]), &*(&raw mut *zero_points as *const [AtomicI32])) }
}

#[inline(always)]
fn rows<S: Simd>(simd: S, job: &QuantizeRows<'_>, input: &[f32], codes: &mut [u8], grids: Grids<'_>, row: &mut [f32]) {
    for (index, (input, codes)) in input.chunks_exact(job.len).zip(codes.chunks_exact_mut(job.len)).enumerate() {
        let x = input;
        match &job.producer {
            Producer::Identity => row.copy_from_slice(x),
            Producer::Norm(norm) => norm.row(simd, x, row),
            Producer::Gelu => map_lanes!(simd: S, row, |x| math::gelu(simd, x)),
            Producer::GeluTanh => map_lanes!(simd: S, row, |x| math::gelu_tanh(simd, x)),
            Producer::Silu => map_lanes!(simd: S, row, |x| x * math::sigmoid(simd, x)),
        }
        let (low, high) = match job.factors {
            Some(factors) => extremes::<S, true>(simd, row, factors, input.as_ptr_range().end),
            None => extremes::<S, false>(simd, row, &[], input.as_ptr_range().end),
        };
        let scale = ((high - low) / 255.0).max(f32::MIN_POSITIVE);
        let factor = 1.0 / scale;
        let zero = (-low * factor).round_ties_even() as i32;
        let clamp = [-zero as f32, (255 - zero) as f32];
        Encoder { storage: Storage::U8, zero, scaling: Scaling::Times(factor), clamp }.encode(simd, row, codes);
        grids.0[index].store(scale.to_bits(), Relaxed);
        grids.1[index].store(zero, Relaxed);
    }
}

/// The least and the greatest of zero and the row, which is first multiplied by `factors` if `SCALES`.
///
/// The row at `next` is fetched meanwhile.
#[inline(always)]
fn extremes<S: Simd, const SCALES: bool>(simd: S, row: &mut [f32], factors: &[f32], next: *const f32) -> (f32, f32) {
    let (mut lows, mut highs) = ([simd.splat(0.0); 2], [simd.splat(0.0); 2]);
    let whole = row.len() / (2 * S::LANES) * 2 * S::LANES;
    for first in (0..whole).step_by(2 * S::LANES) {
        let pair = &mut row[first..first + 2 * S::LANES];
        let factors = if SCALES { &factors[first..first + 2 * S::LANES] } else { factors };
        for part in 0..2 {
            let mut x = simd.load(&pair[part * S::LANES..]);
            if SCALES {
                x = x * simd.load(&factors[part * S::LANES..]);
                x.store(&mut pair[part * S::LANES..]);
            }
            (lows[part], highs[part]) = (x.min(lows[part]), x.max(highs[part]));
            if (part * S::LANES).is_multiple_of(MAX_LANES) {
                prefetch(next.wrapping_add(first + part * S::LANES));
            }
        }
    }
    for first in (whole..row.len()).step_by(S::LANES) {
        let mut x = simd.load_part(&row[first..]);
        if SCALES {
            x = x * simd.load_part(&factors[first..]);
            simd.store_part(x, &mut row[first..]);
        }
        (lows[0], highs[0]) = (x.min(lows[0]), x.max(highs[0]));
    }
    let low = lows[0].min(lows[1]).fold(|a, b| if a < b { a } else { b });
    (low, highs[0].max(highs[1]).fold(|a, b| if a > b { a } else { b }))
}
