//! Quantizing each row on a grid of its own, straight after the operator that produces it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU32};

use super::Norm;
use super::reduce::{greatest, least};
use crate::pool::Pool;
use crate::simd::{Simd, dispatch, map_lanes, math};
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
        if let Some(factors) = job.factors {
            map_lanes!(simd: S, in place row, |factors| row * factors);
        }
        let (low, high) = (least(simd, row, 0.0), greatest(simd, row, 0.0));
        let scale = ((high - low) / 255.0).max(f32::MIN_POSITIVE);
        let factor = 1.0 / scale;
        let zero = (-low * factor).round_ties_even() as i32;
        let clamp = [-zero as f32, (255 - zero) as f32];
        Encoder { storage: Storage::U8, zero, scaling: Scaling::Times(factor), clamp }.encode(simd, row, codes);
        grids.0[index].store(scale.to_bits(), Relaxed);
        grids.1[index].store(zero, Relaxed);
    }
}
