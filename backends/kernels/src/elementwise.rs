//! Element-by-element operators on floats and codes, with broadcasting.
//!
//! They are all one loop over blocks that fit the first-level cache: decode each operand to floats, apply a function,
//! encode the result. Each stage is a single IEEE operation, so integer results are the same on every CPU.

mod function;
mod lookup;
mod on_bytes;
mod planar;

pub use function::Function;
pub use lookup::Lookup;
pub use planar::quantize_planes;

use on_bytes::{OnBytes, Other};

use crate::pool::{Pool, Scratch};
use crate::simd::{Simd, dispatch};
use crate::strides::{Axis, Place, Walk};
use crate::{Decoder, Encoder, Isa, broadcast_strides};

const BLOCK: usize = 1024;

/// The most operands that a [`Function`] takes.
pub const MAX_OPERANDS: usize = 4;

/// A planned `encode(function(decode(a), decode(b), ..))`.
pub struct Elementwise {
    operands: Vec<Operand>,
    function: Function,
    encoder: Encoder,
    block: usize,
    on_bytes: Option<OnBytes>,
}

struct Operand {
    decoder: Decoder,
    walk: Walk<1>,
}

impl Operand {
    fn is_dense(&self) -> bool {
        matches!(self.walk.axes[..], [Axis { strides: [1], .. }])
    }

    /// After how many elements of the result its values repeat.
    fn period(&self) -> usize {
        self.walk.axes.iter().skip_while(|axis| axis.strides == [0]).map(|axis| axis.count).product()
    }

    /// Writes the values that go with elements `start..` of the result.
    #[inline(always)]
    fn expand<S: Simd>(&self, simd: S, bytes: &[u8], start: usize, mut out: &mut [f32]) {
        let (inner, outer) = self.walk.axes.split_last().expect("a walk has an axis");
        let (mut place, mut skipped) = (Place::after(outer, start / inner.count), start % inner.count);
        while !out.is_empty() {
            let run = out.split_off_mut(..out.len().min(inner.count - skipped)).expect("within the length");
            if inner.strides == [0] {
                let value = self.decoder.decode(simd, bytes, place.offsets[0] as usize, &mut [0.0])[0];
                run.fill(value);
            } else {
                self.decoder.decode_into(simd, bytes, place.offsets[0] as usize + skipped, run);
            }
            place.advance(outer);
            skipped = 0;
        }
    }
}

impl Elementwise {
    /// Plans a result of `shape` from operands whose shapes broadcast to it; `None` if they do so in too many axes.
    pub fn new(
        function: Function,
        operands: &[(&[usize], Decoder)],
        shape: &[usize],
        encoder: Encoder,
    ) -> Option<Self> {
        assert_eq!(operands.len(), function.operands());
        let operand = |&(own, decoder): &(&[usize], Decoder)| {
            let strides = broadcast_strides(own, shape.len());
            let walk = Walk::new(shape.iter().zip(strides).map(|(&count, stride)| Axis { count, strides: [stride] }))?;
            Some(Operand { decoder, walk })
        };
        let operands: Vec<_> = operands.iter().map(operand).collect::<Option<_>>()?;
        // With a whole number of periods in a block, a value for each channel is expanded only once.
        let periods = operands.iter().filter(|operand| !operand.is_dense()).map(Operand::period);
        let period = periods.filter(|&period| period <= BLOCK).fold(1, usize::max);
        let unit = (1..=BLOCK / period).map(|n| n * period).find(|len| len.is_multiple_of(64)).unwrap_or(period);
        let on_bytes = OnBytes::new(&function, &operands, &encoder);
        Some(Self { operands, function, encoder, block: BLOCK / unit * unit, on_bytes })
    }

    /// Computes `out`. Each slice must be aligned for its numbers.
    pub fn run(&self, isa: Isa, operands: &[&[u8]], out: &mut [u8], pool: &mut Pool) {
        let size = self.encoder.storage.size();
        let nanos = out.len() / size * self.function.cost() / 8;
        pool.rows(out, self.block * size, nanos, |first, band, scratch| {
            dispatch!(isa, run_band(isa, self, operands, first * self.block, band, scratch));
        });
    }
}

/// Encodes floats with an encoder that may differ from run to run.
pub fn encode(isa: Isa, encoder: &Encoder, values: &[f32], out: &mut [u8], pool: &mut Pool) {
    pool.rows(out, BLOCK * encoder.storage.size(), values.len() / 4, |first, band, _| {
        let values = &values[first * BLOCK..][..band.len() / encoder.storage.size()];
        dispatch!(isa, encode_band(encoder, values, band));
    });
}

#[inline(always)]
fn encode_band<S: Simd>(simd: S, encoder: &Encoder, values: &[f32], out: &mut [u8]) {
    encoder.encode(simd, values, out);
}

#[inline(always)]
fn run_band<S: Simd>(
    simd: S,
    isa: Isa,
    plan: &Elementwise,
    operands: &[&[u8]],
    start: usize,
    out: &mut [u8],
    scratch: &mut Scratch,
) {
    let (results, buffers) = scratch.slice::<f32>((1 + operands.len()) * BLOCK).split_at_mut(BLOCK);
    let (size, is_plain) = (plan.encoder.storage.size(), plan.encoder == Encoder::FLOAT);
    let mut repeats = [false; MAX_OPERANDS];
    for (mut out, block) in out.chunks_mut(plan.block * size).zip(0..) {
        let (start, len) = (start + block * plan.block, out.len() / size);
        for (index, (operand, buffer)) in plan.operands.iter().zip(buffers.chunks_exact_mut(BLOCK)).enumerate() {
            if !operand.is_dense() && !repeats[index] {
                operand.expand(simd, operands[index], start, &mut buffer[..len]);
                repeats[index] = plan.block.is_multiple_of(operand.period());
            }
        }
        let mut done = 0;
        if let Some(on_bytes) = plan.on_bytes {
            let second = operands.len() - 1 - on_bytes.dense;
            let other = match plan.operands[second].is_dense() {
                true => Other::Codes(&operands[second][start..]),
                false => Other::Values(&buffers[second * BLOCK..]),
            };
            done = on_bytes.apply(isa, &operands[on_bytes.dense][start..], other, out);
            if done == len {
                continue;
            }
            out = &mut out[done..];
        }
        let mut values = [&[][..]; MAX_OPERANDS];
        for (index, (operand, buffer)) in plan.operands.iter().zip(buffers.chunks_exact_mut(BLOCK)).enumerate() {
            let buffer = &mut buffer[done..len];
            values[index] = if operand.is_dense() {
                operand.decoder.decode(simd, operands[index], start + done, buffer)
            } else {
                buffer
            };
        }
        let len = len - done;
        if !matches!(plan.function, Function::Identity) {
            let target = if is_plain { bytemuck::cast_slice_mut(&mut *out) } else { &mut results[..len] };
            plan.function.apply(simd, values, target);
            if is_plain {
                continue;
            }
            values[0] = &results[..len];
        }
        plan.encoder.encode(simd, values[0], out);
    }
}
