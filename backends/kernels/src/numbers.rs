//! Turning stored numbers into floats and back, with the exact steps of quantization arithmetic.

use bytemuck::{cast_slice, cast_slice_mut};

use crate::simd::{Code, Floats, Simd, map_lanes};

/// How numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Storage {
    U8,
    I8,
    U16,
    I16,
    F32,
}

impl Storage {
    /// The bytes of one number.
    pub fn size(self) -> usize {
        match self {
            Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 => 2,
            Self::F32 => 4,
        }
    }
}

/// Reads a code as `f32(code - zero) * scale`, and a float as it is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Decoder {
    /// What is read.
    pub storage: Storage,
    /// The code of 0.
    pub zero: i32,
    /// The size of a step.
    pub scale: f32,
}

/// One operation on a value before it is rounded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scaling {
    /// `value * factor`.
    Times(f32),
    /// `value / divisor`.
    Over(f32),
}

/// Writes a code as `round_ties_even(clamp(scaled value)) + zero`, with NaN as 0, and a float as `clamp(scaled value)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Encoder {
    /// What is written.
    pub storage: Storage,
    /// The code of 0.
    pub zero: i32,
    /// What is done to the value first.
    pub scaling: Scaling,
    /// The bounds of the scaled value: for codes, the least and the greatest minus `zero`.
    pub clamp: [f32; 2],
}

impl Decoder {
    /// Reads floats.
    pub const FLOAT: Self = Self { storage: Storage::F32, zero: 0, scale: 1.0 };

    /// The values of elements `start..start + buffer.len()` of `bytes`. Floats are not copied.
    #[inline(always)]
    pub(crate) fn decode<'a, S: Simd>(
        &self,
        simd: S,
        bytes: &'a [u8],
        start: usize,
        buffer: &'a mut [f32],
    ) -> &'a [f32] {
        if self.storage == Storage::F32 {
            return &cast_slice(bytes)[start..start + buffer.len()];
        }
        self.decode_into(simd, bytes, start, buffer);
        buffer
    }

    /// Writes the values of elements `start..start + out.len()` of `bytes`.
    #[inline(always)]
    pub(crate) fn decode_into<S: Simd>(&self, simd: S, bytes: &[u8], start: usize, out: &mut [f32]) {
        let bytes = &bytes[start * self.storage.size()..][..out.len() * self.storage.size()];
        simd.enter(
            #[inline(always)]
            || match self.storage {
                Storage::U8 => self.widen::<S, u8>(simd, bytes, out),
                Storage::I8 => self.widen::<S, i8>(simd, cast_slice(bytes), out),
                Storage::U16 => self.widen::<S, u16>(simd, cast_slice(bytes), out),
                Storage::I16 => self.widen::<S, i16>(simd, cast_slice(bytes), out),
                Storage::F32 => out.copy_from_slice(cast_slice(bytes)),
            },
        );
    }

    #[inline(always)]
    fn widen<S: Simd, T: Code>(self, simd: S, codes: &[T], out: &mut [f32]) {
        let (zero, scale) = (simd.splat_int(self.zero), simd.splat(self.scale));
        let mut vectors = out.chunks_exact_mut(S::LANES);
        for (out, codes) in vectors.by_ref().zip(codes.chunks_exact(S::LANES)) {
            (simd.to_floats(simd.sub_ints(simd.load_ints(codes), zero)) * scale).store(out);
        }
        let rest = vectors.into_remainder();
        if !rest.is_empty() {
            let codes = simd.load_ints_part(&codes[codes.len() - rest.len()..]);
            simd.store_part(simd.to_floats(simd.sub_ints(codes, zero)) * scale, rest);
        }
    }
}

impl Encoder {
    /// Writes floats as they are.
    pub const FLOAT: Self = Self {
        storage: Storage::F32,
        zero: 0,
        scaling: Scaling::Times(1.0),
        clamp: [f32::NEG_INFINITY, f32::INFINITY],
    };

    /// Writes `values` to `out`, which has room for just that many.
    #[inline(always)]
    pub(crate) fn encode<S: Simd>(&self, simd: S, values: &[f32], out: &mut [u8]) {
        simd.enter(
            #[inline(always)]
            || match self.scaling {
                Scaling::Times(factor) => self.encode_scaled::<S, false>(simd, values, factor, out),
                Scaling::Over(divisor) => self.encode_scaled::<S, true>(simd, values, divisor, out),
            },
        );
    }

    #[inline(always)]
    fn encode_scaled<S: Simd, const DIVIDE: bool>(self, simd: S, values: &[f32], by: f32, out: &mut [u8]) {
        let scaler = Scaler::<S, DIVIDE> {
            simd,
            by: simd.splat(by),
            low: simd.splat(self.clamp[0]),
            high: simd.splat(self.clamp[1]),
        };
        // Narrowing saturates to signed words and to unsigned bytes, so the other two types are moved there and back.
        match self.storage {
            Storage::F32 => {
                let out = cast_slice_mut::<u8, f32>(out);
                map_lanes!(simd: S, out, |values| scaler.scaled(values).clamp(scaler.low, scaler.high));
            }
            Storage::U16 | Storage::I16 => {
                let shift = if self.storage == Storage::U16 { 0x8000 } else { 0 };
                let (zero, flips) = (simd.splat_int(self.zero - shift), simd.splat_int(shift << 16 | shift));
                for (out, values) in out.chunks_mut(4 * S::LANES).zip(values.chunks(2 * S::LANES)) {
                    let [a, b] = scaler.rounded(values);
                    let words = simd.narrow_to_words([simd.add_ints(a, zero), simd.add_ints(b, zero)]);
                    simd.store_ints_part(simd.xor(words, flips), out);
                }
            }
            Storage::U8 | Storage::I8 => {
                let shift = if self.storage == Storage::I8 { 0x80 } else { 0 };
                let flips = simd.splat_int(i32::from_ne_bytes([shift; 4]));
                let zero = (self.zero + i32::from(shift)) as i16;
                for (out, values) in out.chunks_mut(4 * S::LANES).zip(values.chunks(4 * S::LANES)) {
                    simd.store_ints_part(simd.xor(simd.narrow_to_bytes(scaler.rounded(values), zero), flips), out);
                }
            }
        }
    }
}

/// An [`Encoder`]'s constants, in vectors.
struct Scaler<S: Simd, const DIVIDE: bool> {
    simd: S,
    by: S::F,
    low: S::F,
    high: S::F,
}

impl<S: Simd, const DIVIDE: bool> Scaler<S, DIVIDE> {
    #[inline(always)]
    fn scaled(&self, values: S::F) -> S::F {
        if DIVIDE { values / self.by } else { values * self.by }
    }

    /// The codes, less the zero point, of up to `N` vectors of values.
    #[inline(always)]
    fn rounded<const N: usize>(&self, values: &[f32]) -> [S::I; N] {
        let simd = self.simd;
        let mut vectors = [self.by; N];
        if values.len() == N * S::LANES {
            for (index, vector) in vectors.iter_mut().enumerate() {
                *vector = simd.load(&values[index * S::LANES..]);
            }
        } else {
            for (index, vector) in vectors.iter_mut().enumerate() {
                *vector = simd.load_part(&values[values.len().min(index * S::LANES)..]);
            }
        }
        let mut codes = [simd.splat_int(0); N];
        for index in 0..N {
            codes[index] = simd.round_to_ints(simd.nan_to_zero(self.scaled(vectors[index])).clamp(self.low, self.high));
        }
        codes
    }
}
