//! The 3×3 depthwise kernel for AVX2, which slides along a line with eight channels and keeps all in registers.
//!
//! Nine taps take five multiplies: three on the upper two lines' pixels, paired, and two on pairs of neighbours in the
//! lowest line.

use std::arch::asm;
use std::arch::x86_64::*;
use std::ops::Range;

use bytemuck::cast;

use super::LANES;
use crate::int::split::pieces;
use crate::int::store::{Block, Sink};
use crate::int::{Codes, Filter};
use crate::pool::Scratch;
use crate::{Isa, Window};

/// About how many sums are stored at a time.
const BLOCK_SUMS: usize = 4096;

/// Packed weights. They also prove that this CPU has AVX2.
pub(super) struct Sliding {
    codes: Codes,
    channels: usize,
    vectors: Vec<Vector>,
    /// Spreads each half's four upper and four lower bytes into pairs of words. Signed codes go to the high byte,
    /// which extends their sign for nothing and multiplies them by 256.
    spread: __m256i,
}

#[derive(Clone, Copy)]
struct Vector {
    weights: [__m256i; 5],
    start: __m256i,
}

/// Some neighbouring results of one line.
struct Stretch<'a> {
    /// The three lines of the input.
    sources: [&'a [u8]; 3],
    width: usize,
    /// The input pixel at which the first window starts. It wraps if that is in the padding.
    first: usize,
    pixels: usize,
    channels: Range<usize>,
}

impl Sliding {
    pub fn new(isa: Isa, filter: &Filter<'_>, codes: Codes, window: &Window) -> Option<Self> {
        let channels = filter.outputs;
        let shape = window.kernel == [3, 3] && window.dilation[1] == 1 && window.stride[1] <= 2;
        let operands = codes.storage.size() == 1 && filter.greatest_norm() < 1 << 16;
        if !(isa.has_avx2() && shape && operands && filter.inputs == channels && channels >= LANES) {
            return None;
        }
        // The last vector overlaps the one before, so that all are full.
        let vector = |first: usize| {
            let lanes: [usize; LANES] = std::array::from_fn(|lane| first.min(channels - LANES) + lane);
            let weight = |channel: usize, tap: Option<usize>| tap.map_or(0, |tap| filter.column(channel)[tap]);
            let taps =
                [[Some(0), Some(3)], [Some(1), Some(4)], [Some(2), Some(5)], [Some(6), Some(7)], [None, Some(8)]];
            let weights = taps.map(|taps| cast(lanes.map(|channel| taps.map(|tap| weight(channel, tap)))));
            Vector { weights, start: cast(lanes.map(|channel| filter.start(channel, codes.zero) as i32)) }
        };
        let spread: [[u8; 2]; 16] = std::array::from_fn(|word| {
            let byte = (word / 2 + word % 2 * 8) as u8;
            if codes.is_signed() { [0x80, byte] } else { [byte, 0x80] }
        });
        Some(Self {
            codes,
            channels,
            vectors: (0..channels).step_by(LANES).map(vector).collect(),
            spread: cast(spread),
        })
    }

    /// Whether the padding on the left is all read before the first result.
    pub fn takes(&self, window: &Window) -> bool {
        window.pad[1] + window.stride[1] <= 3
    }

    /// # Safety
    /// Nothing else may use these lines of `sink` meanwhile.
    pub unsafe fn work(&self, window: &Window, x: &[u8], lines: Range<usize>, sink: &Sink<'_>, scratch: &mut Scratch) {
        assert!(self.takes(window));
        let ([height, width], line_len) = (window.input, window.input[1] * self.channels);
        let most_pixels = (BLOCK_SUMS / self.channels).max(32).min(window.output[1]);
        let most_channels = (BLOCK_SUMS / most_pixels + 32).next_multiple_of(32).min(self.channels);
        let sums_len = most_pixels * most_channels.next_multiple_of(32);
        let mut carver = scratch.carve(Scratch::bytes_for::<i32>(sums_len) + Scratch::bytes_for::<u8>(line_len));
        let (sums, padding) = (carver.take::<i32>(sums_len), carver.take::<u8>(line_len));
        let mut has_padding = false;
        for line in lines {
            let (image, top) = (line / window.output[0], line % window.output[0]);
            let inside = window.inside(0, top);
            if inside.len() < 3 && !std::mem::replace(&mut has_padding, true) {
                padding.fill(self.codes.zero as u8);
            }
            let sources = [0, 1, 2].map(|tap| match inside.contains(&tap) {
                true => &x[(image * height + window.source(0, top, tap)) * line_len..][..line_len],
                false => &*padding,
            });
            for pixels in pieces(0..window.output[1], 1, most_pixels) {
                let first = (pixels.start * window.stride[1]).wrapping_sub(window.pad[1]);
                let rows = line * window.output[1] + pixels.start..line * window.output[1] + pixels.end;
                for channels in pieces(0..self.channels, 32, most_channels) {
                    let columns = channels.start.min(self.channels - LANES)..channels.end;
                    let stretch = Stretch { sources, width, first, pixels: pixels.len(), channels };
                    // SAFETY: `self` proves AVX2, the padding was checked, and the caller owns the line.
                    unsafe {
                        match (window.stride[1], self.codes.is_signed()) {
                            (1, false) => self.slide::<1, false>(&stretch, &columns, sums),
                            (1, true) => self.slide::<1, true>(&stretch, &columns, sums),
                            (_, false) => self.slide::<2, false>(&stretch, &columns, sums),
                            (_, true) => self.slide::<2, true>(&stretch, &columns, sums),
                        }
                        sink.write(Block { rows: rows.clone(), stride: columns.len(), columns }, sums);
                    }
                }
            }
        }
    }

    /// Writes a row of `columns` sums for each pixel.
    ///
    /// # Safety
    /// The sources must be whole lines, the padding one that [`Self::takes`], and the vectors within `columns`.
    #[target_feature(enable = "avx2")]
    unsafe fn slide<const STRIDE: usize, const SIGNED: bool>(
        &self,
        stretch: &Stretch<'_>,
        columns: &Range<usize>,
        sums: &mut [i32],
    ) {
        let (&Stretch { width, first, pixels, .. }, channels, stride) = (stretch, self.channels, columns.len());
        assert!(pixels * stride <= sums.len());
        let padding = [_mm256_set1_epi8(self.codes.zero as i8); 3];
        // Each result takes in `STRIDE` new pixels. For this many results, none of those is padding.
        let first_new = first.wrapping_add(3 - STRIDE);
        let inner = pixels.min(width.saturating_sub(first_new) / STRIDE);
        for channel in stretch.channels.clone().step_by(LANES) {
            let (vector, channel) = (self.vectors[channel / LANES], channel.min(channels - LANES));
            // SAFETY: pixels are read only below `width`, and `pixels` rows are written within the columns.
            unsafe {
                let sources = [0, 1, 2].map(|tap| stretch.sources[tap].as_ptr().add(channel));
                let any = |pixel: usize| if pixel < width { column(sources, pixel * channels) } else { padding };
                let mut slider = Slider::<SIGNED>::new(vector, self.spread);
                for pixel in 0..3 - STRIDE {
                    slider.slide(any(first.wrapping_add(pixel)));
                }
                let (mut at, mut out) = (first_new * channels, sums.as_mut_ptr().add(channel - columns.start));
                for _ in 0..inner {
                    let last = column(sources, at + (STRIDE - 1) * channels);
                    let sum = if STRIDE == 1 { slider.slide(last) } else { slider.leap(column(sources, at), last) };
                    _mm256_storeu_si256(out.cast(), sum);
                    (at, out) = (at + STRIDE * channels, out.wrapping_add(stride));
                }
                for result in inner..pixels {
                    let pixel = first_new + result * STRIDE;
                    let sum =
                        if STRIDE == 1 { slider.slide(any(pixel)) } else { slider.leap(any(pixel), any(pixel + 1)) };
                    _mm256_storeu_si256(out.cast(), sum);
                    out = out.wrapping_add(stride);
                }
            }
        }
    }
}

/// Eight channels of a pixel in each of three lines, each repeated across its register.
type Column = [__m256i; 3];

/// Needs AVX2, and eight bytes at `offset` from each source.
#[inline(always)]
unsafe fn column(sources: [*const u8; 3], offset: usize) -> Column {
    // SAFETY: the caller vouches for all of it.
    unsafe {
        let mut column = [_mm256_setzero_si256(); 3];
        for (bytes, source) in column.iter_mut().zip(sources) {
            *bytes = _mm256_set1_epi64x(source.add(offset).cast::<i64>().read_unaligned());
        }
        column
    }
}

/// The results that are under way.
struct Slider<const SIGNED: bool> {
    vector: Vector,
    spread: __m256i,
    /// The sums of the windows that have taken in one pixel, and two.
    begun: __m256i,
    advanced: __m256i,
    /// The last pixel of the lowest line.
    lowest: __m256i,
}

impl<const SIGNED: bool> Slider<SIGNED> {
    #[inline]
    #[target_feature(enable = "avx2")]
    fn new(vector: Vector, spread: __m256i) -> Self {
        let zero = _mm256_setzero_si256();
        Self { vector, spread, begun: zero, advanced: zero, lowest: zero }
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn pair(&self, first: __m256i, second: __m256i) -> __m256i {
        let both;
        // SAFETY: an AVX2 instruction on registers alone. The compiler would turn the intrinsic into slower shuffles.
        unsafe {
            asm!(
                "vpblendd {}, {}, {}, 0xcc",
                lateout(ymm_reg) both, in(ymm_reg) first, in(ymm_reg) second,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        _mm256_shuffle_epi8(both, self.spread)
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn add(&self, sum: __m256i, pairs: __m256i, weights: usize) -> __m256i {
        _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, self.vector.weights[weights]))
    }

    /// Ends the window whose first two pixels gave `sum`, and begins the next.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn end(&mut self, sum: __m256i, upper: __m256i, lower: __m256i) -> __m256i {
        self.begun = _mm256_madd_epi16(upper, self.vector.weights[0]);
        let sum = self.add(self.add(sum, upper, 2), lower, 4);
        _mm256_add_epi32(if SIGNED { _mm256_srai_epi32::<8>(sum) } else { sum }, self.vector.start)
    }

    /// Takes in one pixel, for stride 1.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn slide(&mut self, [top, middle, lowest]: Column) -> __m256i {
        let (upper, lower, sum) = (self.pair(top, middle), self.pair(self.lowest, lowest), self.advanced);
        self.advanced = self.add(self.add(self.begun, upper, 1), lower, 3);
        self.lowest = lowest;
        self.end(sum, upper, lower)
    }

    /// Takes in two pixels, for stride 2.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn leap(&mut self, first: Column, [top, middle, lowest]: Column) -> __m256i {
        let sum = self.add(self.begun, self.pair(first[0], first[1]), 1);
        let sum = self.add(sum, self.pair(self.lowest, first[2]), 3);
        self.lowest = lowest;
        self.end(sum, self.pair(top, middle), _mm256_shuffle_epi8(lowest, self.spread))
    }
}
