//! The activation after a float layer, applied to its results while they are in the first-level cache.

use crate::simd::{Simd, map_lanes, math};

/// A function that a layer can apply as it stores.
#[derive(Clone, Debug)]
pub enum Activation {
    /// The slope of each channel's negative values, as in a leaky relu or a prelu.
    Slopes(Vec<f32>),
    /// `x * clamp(x / 6 + 0.5, 0, 1)`.
    HardSwish,
    /// `x * sigmoid(x)`.
    Silu,
    /// GELU.
    Gelu,
}

impl Activation {
    /// Applies this to the `width` results at each target, the first of which is in `channel`.
    ///
    /// # Safety
    /// Those results must be writable, and by this thread alone.
    #[inline(always)]
    pub(super) unsafe fn apply<S: Simd>(
        &self,
        simd: S,
        out: *mut f32,
        targets: &[usize],
        [channel, width]: [usize; 2],
    ) {
        macro_rules! each_row {
            ($x:ident $(, $operand:ident)* => $body:expr) => {
                for &target in targets {
                    // SAFETY: the caller's promise.
                    let $x = unsafe { std::slice::from_raw_parts_mut(out.add(target), width) };
                    map_lanes!(simd: S, in place $x, |$($operand),*| $body);
                }
            };
        }
        simd.enter(
            #[inline(always)]
            || match self {
                Self::Slopes(slopes) => {
                    let slopes = &slopes[channel..];
                    each_row!(x, slopes => math::leak(simd, x, slopes));
                }
                Self::HardSwish => each_row!(x => math::hard_swish(simd, x)),
                Self::Silu => each_row!(x => x * math::sigmoid(simd, x)),
                Self::Gelu => each_row!(x => math::gelu(simd, x)),
            },
        );
    }

    /// Applies this to whole pixels of `channels` channels.
    #[inline(always)]
    pub(super) fn apply_to_pixels<S: Simd>(&self, simd: S, pixels: &mut [f32], channels: usize) {
        let width = if matches!(self, Self::Slopes(_)) { channels } else { pixels.len() };
        for run in pixels.chunks_mut(width) {
            // SAFETY: the run is borrowed whole.
            unsafe { self.apply(simd, run.as_mut_ptr(), &[0], [0, run.len()]) };
        }
    }
}
