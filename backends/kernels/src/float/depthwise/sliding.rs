//! Sliding windows on floats.

use crate::depthwise::sliding::{Slider, Stretch};
use crate::float::{Finish, Store};
use crate::simd::{Floats, MAX_LANES, Simd};

/// Writes all channels of the pixels of `stretch` to `out`, at whose start `store` starts too.
#[inline(always)]
pub(super) fn slide<S: Simd, const SIDE: usize>(
    simd: S,
    stretch: &Stretch<'_, f32>,
    weights: &[f32],
    store: &Store<'_>,
    out: &mut [f32],
) {
    if const { SIDE * SIDE > 4 * S::REGISTERS } {
        unreachable!("such a window does not suit this set");
    }
    let (finish, channels) = (&store.finish, stretch.channels());
    assert_eq!(out.len(), stretch.pixels.len() * channels);
    assert!(finish.residual.is_none_or(|(residual, _)| out.len() <= residual.len()));
    let mut channel = 0;
    while channel + S::LANES <= channels {
        // SAFETY: `out` has these channels of each pixel, as the input has.
        unsafe {
            stretch.slide(&mut Sums::<S, SIDE, true>::new(simd, weights, finish, [channel, channels], out), channel)
        };
        channel += S::LANES;
    }
    if channel < channels {
        // SAFETY: as above.
        unsafe {
            stretch.slide(&mut Sums::<S, SIDE, false>::new(simd, weights, finish, [channel, channels], out), channel)
        };
    }
    if let Some(activation) = store.activation {
        activation.apply_to_pixels(simd, out, channels);
    }
}

/// The sums of a vector of channels, or unless `WHOLE` of the `len` channels that are left over.
struct Sums<S: Simd, const SIDE: usize, const WHOLE: bool> {
    simd: S,
    len: usize,
    weights: [[S::F; SIDE]; SIDE],
    bias: S::F,
    clamp: [S::F; 2],
    /// The bounds of the sum with an addend, if there is one.
    residual: Option<[f32; 2]>,
    addends: *const f32,
    out: *mut f32,
    stride: usize,
}

impl<S: Simd, const SIDE: usize, const WHOLE: bool> Sums<S, SIDE, WHOLE> {
    #[inline(always)]
    fn new(simd: S, packed: &[f32], finish: &Finish<'_>, [channel, channels]: [usize; 2], out: &mut [f32]) -> Self {
        let zero = simd.splat(0.0);
        let packed = &packed[channel / MAX_LANES * SIDE * SIDE * MAX_LANES + channel % MAX_LANES..]
            [..(SIDE * SIDE - 1) * MAX_LANES + S::LANES];
        let mut weights = [[zero; SIDE]; SIDE];
        for (y, line) in weights.iter_mut().enumerate() {
            for (x, weights) in line.iter_mut().enumerate() {
                *weights = simd.load(&packed[(y * SIDE + x) * MAX_LANES..]);
            }
        }
        Self {
            simd,
            len: S::LANES.min(channels - channel),
            weights,
            bias: if let Some(bias) = finish.bias { simd.load_part(&bias[channel..]) } else { zero },
            clamp: [simd.splat(finish.clamp[0]), simd.splat(finish.clamp[1])],
            residual: finish.residual.map(|(_, bounds)| bounds),
            addends: finish.residual.map_or(std::ptr::null(), |(addends, _)| addends[channel..].as_ptr()),
            out: out[channel..].as_mut_ptr(),
            stride: channels,
        }
    }
}

impl<S: Simd, const SIDE: usize, const WHOLE: bool> Slider<SIDE> for Sums<S, SIDE, WHOLE> {
    type Element = f32;
    type Pixel = S::F;
    type Column = [S::F; SIDE];
    type Sum = S::F;

    #[inline(always)]
    unsafe fn read(&self, from: *const f32) -> S::F {
        // SAFETY: the caller's promise.
        self.simd
            .float_of_bits(unsafe { if WHOLE { self.simd.read(from) } else { self.simd.read_part(from, self.len) } })
    }

    #[inline(always)]
    fn padding(&self) -> S::F {
        self.simd.splat(0.0)
    }

    #[inline(always)]
    fn column(&mut self, pixels: [S::F; SIDE]) -> Self::Column {
        pixels
    }

    #[inline(always)]
    fn start(&self) -> S::F {
        self.bias
    }

    #[inline(always)]
    fn add(&self, mut sum: S::F, column: Self::Column, x: usize) -> S::F {
        for (pixel, weights) in column.iter().zip(&self.weights) {
            sum = pixel.mul_add(weights[x], sum);
        }
        sum
    }

    #[inline(always)]
    unsafe fn write(&mut self, sum: S::F) {
        let (simd, mut result) = (self.simd, sum.clamp(self.clamp[0], self.clamp[1]));
        // SAFETY: the caller vouches for the room, and the addends have the shape of the results.
        unsafe {
            if let Some([low, high]) = self.residual {
                result = (result + self.read(self.addends)).clamp(simd.splat(low), simd.splat(high));
                self.addends = self.addends.wrapping_add(self.stride);
            }
            if WHOLE {
                self.out.cast::<S::F>().write_unaligned(result);
            } else {
                simd.write_part(self.out.cast(), simd.bits_of(result), 4 * self.len);
            }
        }
        self.out = self.out.wrapping_add(self.stride);
    }
}
