//! The 3×3 depthwise kernel for AVX2, which slides along a line with eight channels and keeps all in registers.
//!
//! Nine taps take five multiplies: three on the upper two lines' pixels, paired, and two on pairs of neighbours in the
//! lowest line.

use std::arch::x86_64::*;
use std::ops::Range;

use bytemuck::cast;

use super::LANES;
use crate::int::store::avx2::{ByteRange, Packer};
use crate::int::{Codes, Filter};
use crate::pool::Scratch;
use crate::{Isa, Window};

/// Packed weights. They also prove that this CPU has AVX2.
pub(super) struct Sliding {
    codes: Codes,
    channels: usize,
    vectors: Vec<Vector>,
    /// Spreads each half's four upper and four lower bytes into pairs of words. Signed codes go to the high byte,
    /// which extends their sign for nothing and multiplies them by 256.
    spread: __m256i,
}

struct Vector {
    weights: [__m256i; 5],
    start: __m256i,
    /// The last vector overlaps the one before, so that all are full.
    first_channel: usize,
}

impl Sliding {
    pub fn new(isa: Isa, filter: &Filter<'_>, codes: Codes, window: &Window) -> Option<Self> {
        let channels = filter.outputs;
        let shape = window.kernel == [3, 3] && window.dilation[1] == 1 && window.stride[1] <= 2;
        let operands = codes.storage.size() == 1 && filter.greatest_norm() < 1 << 16;
        if !(isa.has_avx2() && shape && operands && filter.inputs == channels && channels >= LANES) {
            return None;
        }
        let vector = |first_channel: usize| {
            let pairs = |taps: [Option<usize>; 2]| {
                let pair = |lane| taps.map(|tap| tap.map_or(0, |tap| filter.column(first_channel + lane)[tap]));
                cast(std::array::from_fn::<_, LANES, _>(pair))
            };
            let taps =
                [[Some(0), Some(3)], [Some(1), Some(4)], [Some(2), Some(5)], [Some(6), Some(7)], [None, Some(8)]];
            let start: [i32; LANES] = std::array::from_fn(|lane| filter.start(first_channel + lane, codes.zero) as i32);
            Vector { weights: taps.map(pairs), start: cast(start), first_channel }
        };
        let vectors = (0..channels).step_by(LANES).map(|first| vector(first.min(channels - LANES))).collect();
        let spread: [[u8; 2]; 16] = std::array::from_fn(|word| {
            let byte = (word / 2 + word % 2 * 8) as u8;
            if codes.is_signed() { [0x80, byte] } else { [byte, 0x80] }
        });
        Some(Self { codes, channels, vectors, spread: cast(spread) })
    }

    /// Whether the padding on the left is all read before the first result.
    pub fn takes(&self, window: &Window) -> bool {
        window.pad[1] + window.stride[1] <= 3
    }

    /// Computes `lines` of the output into `out`, with a multiplier for each channel.
    pub fn run(
        &self,
        window: &Window,
        x: &[u8],
        lines: Range<usize>,
        store: (&[f32], ByteRange),
        out: &mut [u8],
        scratch: &mut Scratch,
    ) {
        assert!(self.takes(window));
        let ([height, width], line_len) = (window.input, window.input[1] * self.channels);
        let padding = scratch.slice::<u8>(line_len);
        let mut has_padding = false;
        for (line, out) in lines.zip(out.chunks_exact_mut(window.output[1] * self.channels)) {
            let (image, top) = (line / window.output[0], line % window.output[0]);
            let inside = window.inside(0, top);
            if inside.len() < 3 && !std::mem::replace(&mut has_padding, true) {
                padding.fill(self.codes.zero as u8);
            }
            let sources = [0, 1, 2].map(|tap| match inside.contains(&tap) {
                true => &x[(image * height + window.source(0, top, tap)) * line_len..][..line_len],
                false => &*padding,
            });
            let line = Line { sources, width, pad: window.pad[1], outputs: window.output[1] };
            // SAFETY: `self` proves AVX2, the padding was checked, and the slices are whole lines.
            unsafe {
                match (window.stride[1], self.codes.is_signed()) {
                    (1, false) => self.line::<1, false>(&line, store, out),
                    (1, true) => self.line::<1, true>(&line, store, out),
                    (_, false) => self.line::<2, false>(&line, store, out),
                    (_, true) => self.line::<2, true>(&line, store, out),
                }
            }
        }
    }

    /// # Safety
    /// The sources and `out` must be whole lines, and the padding one that [`Self::takes`].
    #[target_feature(enable = "avx2")]
    unsafe fn line<const STRIDE: usize, const SIGNED: bool>(
        &self,
        line: &Line<'_>,
        store: (&[f32], ByteRange),
        out: &mut [u8],
    ) {
        let (channels, packer, Line { width, pad, outputs, .. }) = (self.channels, store.1.packer(), *line);
        let padding = [_mm256_set1_epi8(self.codes.zero as i8); 3];
        // Each result takes in `STRIDE` new pixels. In a run of four, only the very last may be padding.
        let first_new = 3 - STRIDE - pad;
        let fours = (outputs / 4).min((width + 1).saturating_sub(first_new) / (4 * STRIDE));
        for vector in &self.vectors {
            let multipliers: [f32; LANES] =
                *store.0[vector.first_channel..].first_chunk().expect("one for each channel");
            // SAFETY: pixels are read only below `width`, results written only below `outputs`, and a vector's
            // channels all exist.
            unsafe {
                let sources = [0, 1, 2].map(|tap| line.sources[tap].as_ptr().add(vector.first_channel));
                let inside = |pixel: usize| column(sources, pixel * channels);
                let any = |pixel: usize| if pixel < width { inside(pixel) } else { padding };
                let mut slider = Slider::<SIGNED>::new(vector, self.spread, cast(multipliers));
                for pixel in 0..3 - STRIDE {
                    slider.slide(any(pixel.wrapping_sub(pad)));
                }
                let (mut pixel, mut out) = (first_new, out.as_mut_ptr().add(vector.first_channel));
                for _ in 0..fours {
                    let mut values = [_mm256_setzero_ps(); 4];
                    for (index, value) in values.iter_mut().enumerate() {
                        let last = if index == 3 { any(pixel + STRIDE - 1) } else { inside(pixel + STRIDE - 1) };
                        *value = if STRIDE == 1 { slider.slide(last) } else { slider.leap(inside(pixel), last) };
                        pixel += STRIDE;
                    }
                    store_four(packer, values, out, channels);
                    out = out.wrapping_add(4 * channels);
                }
                for _ in 4 * fours..outputs {
                    let value =
                        if STRIDE == 1 { slider.slide(any(pixel)) } else { slider.leap(any(pixel), any(pixel + 1)) };
                    let words = packer.words(value, value);
                    _mm_storel_epi64(out.cast(), pixels_in_order(packer.bytes(words, words))[0]);
                    (pixel, out) = (pixel + STRIDE, out.wrapping_add(channels));
                }
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Line<'a> {
    sources: [&'a [u8]; 3],
    width: usize,
    pad: usize,
    outputs: usize,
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

/// Two pixels in each register, from [`Packer::bytes`].
#[inline]
#[target_feature(enable = "avx2")]
fn pixels_in_order(bytes: __m256i) -> [__m128i; 2] {
    let (low, high) = (_mm256_castsi256_si128(bytes), _mm256_extracti128_si256::<1>(bytes));
    [_mm_unpacklo_epi32(low, high), _mm_unpackhi_epi32(low, high)]
}

/// Needs AVX2, and eight bytes at each of four places that are `stride` apart.
#[inline(always)]
unsafe fn store_four(packer: Packer, [a, b, c, d]: [__m256; 4], out: *mut u8, stride: usize) {
    // SAFETY: the caller vouches for all of it.
    unsafe {
        for (index, pair) in
            pixels_in_order(packer.bytes(packer.words(a, b), packer.words(c, d))).into_iter().enumerate()
        {
            let [first, second]: [f64; 2] = cast(pair);
            out.add(2 * index * stride).cast::<f64>().write_unaligned(first);
            out.add((2 * index + 1) * stride).cast::<f64>().write_unaligned(second);
        }
    }
}

/// The results that are under way. Every method needs AVX2.
struct Slider<'a, const SIGNED: bool> {
    vector: &'a Vector,
    spread: __m256i,
    multipliers: __m256,
    /// The sums of the windows that have taken in one pixel, and two.
    begun: __m256i,
    advanced: __m256i,
    /// The last pixel of the lowest line.
    lowest: __m256i,
}

impl<'a, const SIGNED: bool> Slider<'a, SIGNED> {
    #[inline(always)]
    fn new(vector: &'a Vector, spread: __m256i, multipliers: __m256) -> Self {
        let zero = cast([0_i32; LANES]);
        Self { vector, spread, multipliers, begun: zero, advanced: zero, lowest: zero }
    }

    #[inline(always)]
    unsafe fn pair(&self, first: __m256i, second: __m256i) -> __m256i {
        // SAFETY: the caller vouches for AVX2.
        unsafe { _mm256_shuffle_epi8(_mm256_blend_epi32::<0b1100_1100>(first, second), self.spread) }
    }

    #[inline(always)]
    unsafe fn add(&self, sum: __m256i, pairs: __m256i, weights: usize) -> __m256i {
        // SAFETY: the caller vouches for AVX2.
        unsafe { _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, self.vector.weights[weights])) }
    }

    /// Ends the window whose first two pixels gave `sum`, begins the next, and gives the scaled result.
    #[inline(always)]
    unsafe fn end(&mut self, sum: __m256i, upper: __m256i, lower: __m256i) -> __m256 {
        // SAFETY: the caller vouches for AVX2.
        unsafe {
            self.begun = _mm256_madd_epi16(upper, self.vector.weights[0]);
            let sum = self.add(self.add(sum, upper, 2), lower, 4);
            let sum = _mm256_add_epi32(if SIGNED { _mm256_srai_epi32::<8>(sum) } else { sum }, self.vector.start);
            _mm256_mul_ps(_mm256_cvtepi32_ps(sum), self.multipliers)
        }
    }

    /// Takes in one pixel, for stride 1.
    #[inline(always)]
    unsafe fn slide(&mut self, [top, middle, lowest]: Column) -> __m256 {
        // SAFETY: the caller vouches for AVX2.
        unsafe {
            let (upper, lower, sum) = (self.pair(top, middle), self.pair(self.lowest, lowest), self.advanced);
            self.advanced = self.add(self.add(self.begun, upper, 1), lower, 3);
            self.lowest = lowest;
            self.end(sum, upper, lower)
        }
    }

    /// Takes in two pixels, for stride 2.
    #[inline(always)]
    unsafe fn leap(&mut self, first: Column, [top, middle, lowest]: Column) -> __m256 {
        // SAFETY: the caller vouches for AVX2.
        unsafe {
            let sum = self.add(self.begun, self.pair(first[0], first[1]), 1);
            let sum = self.add(sum, self.pair(self.lowest, first[2]), 3);
            self.lowest = lowest;
            self.end(sum, self.pair(top, middle), _mm256_shuffle_epi8(lowest, self.spread))
        }
    }
}
