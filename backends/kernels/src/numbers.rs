//! Turning stored numbers into floats and back, with the exact steps of quantization arithmetic.

use bytemuck::{cast_slice, cast_slice_mut};

use crate::simd::{Floats, LANES, Simd, clamp, round_small};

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
    pub(crate) fn decode<'a>(&self, bytes: &'a [u8], start: usize, buffer: &'a mut [f32]) -> &'a [f32] {
        if self.storage == Storage::F32 {
            return &cast_slice(bytes)[start..start + buffer.len()];
        }
        self.decode_into(bytes, start, buffer);
        buffer
    }

    /// Writes the values of elements `start..start + out.len()` of `bytes`.
    #[inline(always)]
    pub(crate) fn decode_into(&self, bytes: &[u8], start: usize, out: &mut [f32]) {
        let bytes = &bytes[start * self.storage.size()..][..out.len() * self.storage.size()];
        match self.storage {
            Storage::U8 => self.widen::<u8>(bytes, out),
            Storage::I8 => self.widen::<i8>(cast_slice(bytes), out),
            Storage::U16 => self.widen::<u16>(cast_slice(bytes), out),
            Storage::I16 => self.widen::<i16>(cast_slice(bytes), out),
            Storage::F32 => out.copy_from_slice(cast_slice(bytes)),
        }
    }

    #[inline(always)]
    fn widen<T: Copy + Into<i32>>(self, codes: &[T], out: &mut [f32]) {
        for (out, &code) in out.iter_mut().zip(codes) {
            *out = code.into().wrapping_sub(self.zero) as f32 * self.scale;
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
        match self.scaling {
            Scaling::Times(factor) => self.encode_scaled::<S, false>(simd, values, factor, out),
            Scaling::Over(divisor) => self.encode_scaled::<S, true>(simd, values, divisor, out),
        }
    }

    #[inline(always)]
    fn encode_scaled<S: Simd, const DIVIDE: bool>(self, simd: S, values: &[f32], by: f32, out: &mut [u8]) {
        let [low, high] = self.clamp;
        let scaled = |value: f32| if DIVIDE { value / by } else { value * by };
        let code = |value: f32| {
            let value = scaled(value);
            round_small(clamp(if value.is_nan() { 0.0 } else { value }, low, high)).wrapping_add(self.zero)
        };
        match self.storage {
            Storage::F32 => {
                for (out, &value) in cast_slice_mut::<u8, f32>(out).iter_mut().zip(values) {
                    *out = clamp(scaled(value), low, high);
                }
            }
            Storage::U16 | Storage::I16 => {
                for (out, &value) in cast_slice_mut::<u8, u16>(out).iter_mut().zip(values) {
                    *out = code(value) as u16;
                }
            }
            Storage::U8 | Storage::I8 => {
                let ((blocks, tail), (out, out_tail)) = (values.as_chunks::<{ 4 * LANES }>(), out.as_chunks_mut());
                let (by, low, high) = (simd.splat(by), simd.splat(low), simd.splat(high));
                for (out, block) in out.iter_mut().zip(blocks) {
                    let mut vectors = [by; 4];
                    for (index, vector) in vectors.iter_mut().enumerate() {
                        let value = simd.load(&block[index * LANES..]);
                        *vector = if DIVIDE { value / by } else { value * by }.nan_to_zero().clamp(low, high);
                    }
                    *out = simd.round_to_bytes(vectors, self.zero);
                }
                for (out, &value) in out_tail.iter_mut().zip(tail) {
                    *out = code(value) as u8;
                }
            }
        }
    }
}
