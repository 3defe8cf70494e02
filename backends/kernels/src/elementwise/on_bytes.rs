//! Sums, products and rescalings of bytes in one pass, such as a squeeze and excitation's gate or a pyramid's add.
//!
//! The operations are those of the general loop, so the bits are the same.

use super::{Function, Operand};
use crate::narrowing::{Bytes, Narrowing};
use crate::simd::{Simd, dispatch};
use crate::{Decoder, Encoder, Isa, Scaling, Storage};

#[derive(Clone, Copy)]
enum Kind {
    Rescale,
    Add,
    Mul,
}

#[derive(Clone, Copy)]
pub(super) struct OnBytes {
    kind: Kind,
    /// Which operand is read first. It has a byte for each result.
    pub dense: usize,
    readers: [Reader; 2],
    factor: f32,
    narrowing: Bytes<false>,
}

/// The other operand: as many bytes again, or their values.
#[derive(Clone, Copy)]
pub(super) enum Other<'a> {
    Codes(&'a [u8]),
    Values(&'a [f32]),
}

#[derive(Clone, Copy)]
struct Reader {
    /// Turns a code into the float 2²³ + code, with the sign bit flipped if it is signed.
    bits: i32,
    zero: f32,
    scale: f32,
}

impl Reader {
    fn new(Decoder { storage, zero, scale }: Decoder) -> Self {
        const BASE: f32 = 8_388_608.0;
        let flip = if storage == Storage::I8 { 1 << 7 } else { 0 };
        Self { bits: BASE.to_bits() as i32 | flip, zero: BASE + (zero + flip) as f32, scale }
    }

    /// The codes less their zero point.
    #[inline(always)]
    fn steps<S: Simd>(self, simd: S, codes: &[u8]) -> S::F {
        simd.float_of_bits(simd.xor(simd.load_ints(codes), simd.splat_int(self.bits))) - simd.splat(self.zero)
    }
}

impl OnBytes {
    /// `None` unless all are bytes, and no float that is converted can overflow an `i32`.
    pub fn new(function: &Function, operands: &[Operand], encoder: &Encoder) -> Option<Self> {
        let Scaling::Times(factor) = encoder.scaling else { return None };
        let scales = || operands.iter().map(|operand| operand.decoder.scale);
        let are_bytes =
            operands.iter().all(|operand| operand.decoder.storage.size() == 1) && encoder.storage.size() == 1;
        let kind = match function {
            Function::Identity if scales().all(|scale| scale == 1.0) => Kind::Rescale,
            Function::Mul if scales().all(|scale| scale == 1.0) => Kind::Mul,
            Function::Add if factor == 1.0 => Kind::Add,
            _ => return None,
        };
        let is_moderate = scales().chain([factor]).all(|factor| factor.abs() < 1024.0);
        let dense = operands.iter().position(Operand::is_dense).filter(|_| are_bytes && is_moderate)?;
        let readers = [dense, operands.len() - 1 - dense].map(|index| Reader::new(operands[index].decoder));
        Some(Self { kind, dense, readers, factor, narrowing: Bytes::new(encoder)? })
    }

    /// Fills as much of `out` as whole runs of vectors do, and gives how much that is.
    pub fn apply(self, isa: Isa, codes: &[u8], other: Other<'_>, out: &mut [u8]) -> usize {
        dispatch!(isa, apply(self, codes, other, out))
    }
}

#[inline(always)]
fn apply<S: Simd>(simd: S, plan: OnBytes, codes: &[u8], other: Other<'_>, out: &mut [u8]) -> usize {
    let ([first, second], factor, run) = (plan.readers, simd.splat(plan.factor), 4 * S::LANES);
    let scales = [simd.splat(first.scale), simd.splat(second.scale)];
    macro_rules! each_vector {
        ($others:expr, |$x:ident, $y:ident| $result:expr) => {
            for ((out, codes), others) in
                out.chunks_exact_mut(run).zip(codes.chunks_exact(run)).zip($others.chunks_exact(run))
            {
                let mut rounded = [simd.splat_int(0); 4];
                for (vector, rounded) in rounded.iter_mut().enumerate() {
                    let ($x, $y) = (first.steps(simd, &codes[vector * S::LANES..]), &others[vector * S::LANES..]);
                    *rounded = plan.narrowing.round(simd, $result);
                }
                simd.store_ints_part(plan.narrowing.narrow(simd, rounded)[0], out);
            }
        };
    }
    match (plan.kind, other) {
        (Kind::Rescale, _) => each_vector!(codes, |x, _y| x * factor),
        (Kind::Add, Other::Codes(others)) => {
            each_vector!(others, |x, y| x * scales[0] + second.steps(simd, y) * scales[1])
        }
        (Kind::Add, Other::Values(others)) => each_vector!(others, |x, y| x * scales[0] + simd.load(y)),
        (Kind::Mul, Other::Codes(others)) => each_vector!(others, |x, y| x * second.steps(simd, y) * factor),
        (Kind::Mul, Other::Values(others)) => each_vector!(others, |x, y| x * simd.load(y) * factor),
    }
    out.len() / run * run
}
