//! What happens to float sums as they are stored.

use super::Activation;
use crate::simd::{Floats, Simd};

/// What happens to a sum before it is stored: `clamp(sum + bias)`, then `clamp(that + residual)` if there is one.
#[derive(Clone, Copy, Debug)]
pub struct Finish<'a> {
    /// One for each output channel.
    pub bias: Option<&'a [f32]>,
    /// The least and the greatest result.
    pub clamp: [f32; 2],
    /// A tensor of the result's shape, and the bounds of the sum with it.
    pub residual: Option<(&'a [f32], [f32; 2])>,
}

/// A [`Finish`], and then perhaps an activation.
#[derive(Clone, Copy, Debug)]
pub struct Store<'a> {
    pub(super) finish: Finish<'a>,
    pub(super) activation: Option<&'a Activation>,
    /// The channel of the first result.
    channel: usize,
}

impl<'a> From<Finish<'a>> for Store<'a> {
    fn from(finish: Finish<'a>) -> Self {
        finish.then(None)
    }
}

impl<'a> Finish<'a> {
    /// Stores the sum as it is.
    pub const NONE: Self = Self { bias: None, clamp: [f32::NEG_INFINITY, f32::INFINITY], residual: None };

    /// Goes on to apply `activation`.
    pub fn then(self, activation: Option<&'a Activation>) -> Store<'a> {
        Store { finish: self, activation, channel: 0 }
    }
}

impl Store<'_> {
    /// The same, for a result that starts at `element`, in channel `channel`.
    pub(super) fn skip(self, element: usize, channel: usize) -> Self {
        let Finish { bias, clamp, residual } = self.finish;
        let residual = residual.map(|(residual, clamp)| (&residual[element..], clamp));
        let finish = Finish { bias: bias.map(|bias| &bias[channel..]), clamp, residual };
        Self { finish, channel: self.channel + channel, ..self }
    }

    /// Does all but add the bias to rows of `width` sums, which are padded to whole vectors, and writes each at its
    /// target in `out`.
    ///
    /// # Safety
    /// Those results must be writable, and by this thread alone.
    #[inline(always)]
    pub(super) unsafe fn write<S: Simd>(&self, simd: S, sums: &[f32], width: usize, targets: &[usize], out: *mut f32) {
        let stride = width.next_multiple_of(S::LANES);
        let (whole, rest) = (width / S::LANES * S::LANES, width % S::LANES);
        let (low, high) = (simd.splat(self.finish.clamp[0]), simd.splat(self.finish.clamp[1]));
        assert!(targets.len() * stride <= sums.len());
        macro_rules! each_vector {
            (|$sum:ident, $at:ident, $len:ident| $result:expr) => {
                for (row, &target) in targets.iter().enumerate() {
                    // SAFETY: the assertion covers the sums, and the caller vouches for the results.
                    unsafe {
                        let (sums, mut column) = (sums.as_ptr().add(row * stride), 0);
                        while column < whole {
                            let ($sum, $at, $len) =
                                (simd.float_of_bits(simd.read(sums.add(column))), target + column, S::LANES);
                            out.add($at).cast::<S::F>().write_unaligned($result);
                            column = crate::simd::opaque(column + S::LANES);
                        }
                        if rest > 0 {
                            let ($sum, $at, $len) =
                                (simd.float_of_bits(simd.read(sums.add(whole))), target + whole, rest);
                            simd.write_part(out.add($at).cast(), simd.bits_of($result), 4 * rest);
                        }
                    }
                }
            };
        }
        if let Some((residual, [least, greatest])) = self.finish.residual {
            let (least, greatest) = (simd.splat(least), simd.splat(greatest));
            each_vector!(|sum, at, len| {
                let addend = &residual[at..at + len];
                let addend = if len == S::LANES { simd.load(addend) } else { simd.load_part(addend) };
                (sum.clamp(low, high) + addend).clamp(least, greatest)
            });
        } else {
            each_vector!(|sum, at, _len| sum.clamp(low, high));
        }
        // SAFETY: the caller's promise.
        unsafe { self.activate(simd, width, targets, out) };
    }

    /// The last part of [`Self::write`], on results that are in their places.
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    pub(super) unsafe fn activate<S: Simd>(&self, simd: S, width: usize, targets: &[usize], out: *mut f32) {
        if let Some(activation) = self.activation {
            // SAFETY: the caller's promise.
            unsafe { activation.apply(simd, out, targets, [self.channel, width]) };
        }
    }
}
