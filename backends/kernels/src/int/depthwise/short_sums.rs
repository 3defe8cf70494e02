//! A sliding 3×3 window on unsigned bytes whose whole sum fits 16 bits, so that a multiply does twice the channels.
//!
//! That needs weights whose sizes add up to at most 257, and no pair of which can saturate `vpmaddubsw`. It pays with
//! 256-bit vectors only: wider ones gain as much from VNNI, or lose it in pairing the lines.

use std::arch::x86_64::*;
use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast};

use super::sliding::pairs;
use crate::depthwise::sliding::{Slider, Stretch};
use crate::int::limit::is_safe;
use crate::int::{Codes, Filter};
use crate::simd::{Avx2, Simd};
use crate::{Isa, Storage, Window};

/// The channels of a vector.
const CHANNELS: usize = 16;
const SIDE: usize = 3;

/// The constants of a vector of channels.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(32))]
struct Constants {
    /// For each multiply of [`pairs`].
    weights: [[[i8; 2]; CHANNELS]; 5],
    /// Lifts the least sum to 0.
    offsets: [u16; CHANNELS],
    /// The rest of the sums: of channels 0 to 3 and 8 to 11, then of the others.
    ends: [[i32; CHANNELS / 2]; 2],
}

pub(super) struct ShortSums {
    simd: Avx2,
    zero: u8,
    vectors: Vec<Constants>,
}

impl ShortSums {
    /// For a window that slides.
    pub fn new(isa: Isa, filter: &Filter<'_>, codes: Codes, window: &Window) -> Option<Self> {
        let (channels, pairs) = (filter.outputs, pairs(SIDE));
        let suits = !isa.has_avx512() && codes.storage == Storage::U8 && window.kernel == [SIDE; 2];
        let simd =
            Avx2::new(isa).filter(|_| suits && channels >= CHANNELS && 255 * filter.greatest_norm() < 1 << 16)?;
        let mut vectors = vec![Constants::zeroed(); channels.div_ceil(CHANNELS)];
        for (vector, first) in vectors.iter_mut().zip((0..channels).step_by(CHANNELS)) {
            // The last vector overlaps the one before, so that all are full.
            for (lane, channel) in (first.min(channels - CHANNELS)..).take(CHANNELS).enumerate() {
                let column = filter.column(channel);
                for (weights, taps) in vector.weights.iter_mut().zip(&pairs) {
                    let pair @ [first, second] = taps.map(|tap| tap.map_or(0, |tap| column[tap]));
                    weights[lane] = is_safe(pair).then_some([first.try_into().ok()?, second.try_into().ok()?])?;
                }
                let least: i32 = column.iter().map(|&weight| 255 * i32::from(weight.min(0))).sum();
                vector.offsets[lane] = -least as u16;
                vector.ends[lane / 4 % 2][lane / 8 * 4 + lane % 4] =
                    (filter.start(channel, codes.zero) as i32).wrapping_add(least);
            }
        }
        Some(Self { simd, zero: codes.zero as u8, vectors })
    }

    /// Writes a row of sums for each pixel. `columns` start at a whole vector.
    pub fn slide(&self, stretch: &Stretch<'_, u8>, columns: Range<usize>, sums: &mut [i32]) {
        let stride = columns.len();
        assert!(stretch.pixels.len() * stride <= sums.len() && stride >= CHANNELS && columns.end <= stretch.channels());
        self.simd.enter(
            #[inline(always)]
            || {
                for first in columns.clone().step_by(CHANNELS) {
                    let (channel, constants) = (first.min(columns.end - CHANNELS), &self.vectors[first / CHANNELS]);
                    let (padding, out) = (cast([self.zero; 32]), sums[channel - columns.start..].as_mut_ptr());
                    let mut slider =
                        Words { simd: self.simd, constants: *constants, padding, lowest: padding, out, stride };
                    // SAFETY: the assertion covers the channels and the sums.
                    unsafe { stretch.slide::<SIDE>(&mut slider, channel) };
                }
            },
        );
    }
}

struct Words {
    simd: Avx2,
    constants: Constants,
    padding: __m256i,
    /// The last pixel of the lowest line.
    lowest: __m256i,
    out: *mut i32,
    stride: usize,
}

impl Words {
    #[inline(always)]
    fn add_product(&self, sum: __m256i, x: __m256i, multiply: usize) -> __m256i {
        // SAFETY: `simd` proves AVX2.
        self.simd.add_words(sum, unsafe { _mm256_maddubs_epi16(x, cast(self.constants.weights[multiply])) })
    }
}

/// Two pixels, each in both halves of its register, as a pair of bytes for each channel.
#[inline]
#[target_feature(enable = "avx2")]
fn interleave(first: __m256i, second: __m256i) -> __m256i {
    const IN_TURN: [u8; 16] = [0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15];
    let halves;
    // SAFETY: an AVX2 instruction on registers alone. The compiler would turn the intrinsic into slower shuffles.
    unsafe {
        std::arch::asm!(
            "vshufpd {}, {}, {}, 12",
            lateout(ymm_reg) halves, in(ymm_reg) first, in(ymm_reg) second,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    _mm256_shuffle_epi8(halves, cast([IN_TURN; 2]))
}

impl Slider<SIDE> for Words {
    type Element = u8;
    type Pixel = __m256i;
    /// The upper two lines, paired, and the lowest paired with its neighbour.
    type Column = [__m256i; 2];
    type Sum = __m256i;

    #[inline(always)]
    unsafe fn read(&self, from: *const u8) -> __m256i {
        // SAFETY: `simd` proves AVX2, and the caller vouches for the channels.
        unsafe { _mm256_broadcastsi128_si256(_mm_loadu_si128(from.cast())) }
    }

    #[inline(always)]
    fn padding(&self) -> __m256i {
        self.padding
    }

    #[inline(always)]
    fn column(&mut self, [top, middle, lowest]: [__m256i; SIDE]) -> [__m256i; 2] {
        let before = std::mem::replace(&mut self.lowest, lowest);
        // SAFETY: `simd` proves AVX2.
        unsafe { [interleave(top, middle), interleave(before, lowest)] }
    }

    #[inline(always)]
    fn start(&self) -> __m256i {
        cast(self.constants.offsets)
    }

    #[inline(always)]
    fn add(&self, sum: __m256i, [upper, lower]: [__m256i; 2], x: usize) -> __m256i {
        let sum = self.add_product(sum, upper, x);
        if x == 0 { sum } else { self.add_product(sum, lower, SIDE + x / 2) }
    }

    #[inline(always)]
    unsafe fn write(&mut self, sum: __m256i) {
        let (zero, [first, second], out) = (self.simd.splat_int(0), self.constants.ends, self.out.cast::<__m128i>());
        // SAFETY: `simd` proves AVX2, and the caller vouches for the room.
        unsafe {
            // Storing halves costs less than putting them in order.
            _mm256_storeu2_m128i(out.add(2), out, _mm256_add_epi32(_mm256_unpacklo_epi16(sum, zero), cast(first)));
            _mm256_storeu2_m128i(
                out.add(3),
                out.add(1),
                _mm256_add_epi32(_mm256_unpackhi_epi16(sum, zero), cast(second)),
            );
        }
        self.out = self.out.wrapping_add(self.stride);
    }
}
