//! Sliding windows on bytes and signed words.
//!
//! Each multiply does two taps: of two lines in one column or, in the lowest line, of two neighbours. So 3×3 takes five
//! multiplies, and 5×5 thirteen.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{Zeroable, cast, cast_slice, cast_slice_mut};

#[cfg(target_arch = "x86_64")]
use super::short_sums::ShortSums;
use crate::depthwise::Line;
use crate::depthwise::sliding::{self, MAX_SIDE, Slider, Stretch};
use crate::int::store::{Block, Sink};
use crate::int::{Codes, Filter};
use crate::pool::Scratch;
use crate::simd::lane_dot::{Bits, LaneDot, TwoWords};
use crate::simd::{Code, MAX_LANES, Simd, dispatch};
use crate::{Isa, Storage, Window};

/// About how many sums are stored at a time.
const BLOCK_SUMS: usize = 3072;
/// The channels that the store takes together.
const UNIT: usize = 64;

/// The most vectors that a vector of channels has: weights for each multiply, and then its constants.
const MAX_PARTS: usize = parts(MAX_SIDE);

#[inline(always)]
const fn parts(side: usize) -> usize {
    (side * side).div_ceil(2) + 1
}

/// The taps of each multiply: for each two lines those of each column, and then those of the lowest line.
pub(super) fn pairs(side: usize) -> Vec<[Option<usize>; 2]> {
    let lowest = (side - 1) * side;
    let upper = (0..lowest).filter(|tap| (tap / side).is_multiple_of(2)).map(|tap| [Some(tap), Some(tap + side)]);
    let neighbours = (lowest..lowest + side - 1).step_by(2).map(|tap| [Some(tap), Some(tap + 1)]);
    upper.chain(neighbours).chain([[None, Some(side * side - 1)]]).collect()
}

pub(super) struct Sliding {
    isa: Isa,
    codes: Codes,
    channels: usize,
    packed: Vec<Line>,
    /// Takes the place of those weights, where they allow it.
    #[cfg(target_arch = "x86_64")]
    short_sums: Option<ShortSums>,
}

impl Sliding {
    pub fn new(isa: Isa, filter: &Filter<'_>, codes: Codes, window: &Window) -> Option<Self> {
        let channels = filter.outputs;
        let isa = if channels < isa.lanes() { isa.narrowed() } else { isa };
        let operands = match codes.storage {
            Storage::I16 => isa != Isa::PORTABLE,
            storage => storage.size() == 1 && filter.greatest_norm() < 1 << 16,
        };
        // NEON has no one instruction that multiplies pairs.
        if isa.has_neon()
            || !(sliding::suits(isa, window) && operands && filter.inputs == channels && channels >= isa.lanes())
        {
            return None;
        }
        let (lanes, pairs, parts) = (isa.lanes(), pairs(window.kernel[0]), parts(window.kernel[0]));
        let mut packed = vec![Line::zeroed(); (channels.next_multiple_of(lanes) * parts).div_ceil(MAX_LANES)];
        for (vector, first) in
            cast_slice_mut::<_, i32>(&mut packed).chunks_exact_mut(parts * lanes).zip((0..channels).step_by(lanes))
        {
            // The last vector overlaps the one before, so that all are full.
            for (lane, channel) in (first.min(channels - lanes)..).take(lanes).enumerate() {
                for (part, taps) in pairs.iter().enumerate() {
                    vector[part * lanes + lane] =
                        cast(taps.map(|tap| tap.map_or(0, |tap| filter.column(channel)[tap])));
                }
                vector[pairs.len() * lanes + lane] = filter.start(channel, codes.zero) as i32;
            }
        }
        Some(Self {
            isa,
            codes,
            channels,
            packed,
            #[cfg(target_arch = "x86_64")]
            short_sums: ShortSums::new(isa, filter, codes, window),
        })
    }

    pub fn has_short_sums(&self) -> bool {
        #[cfg(target_arch = "x86_64")]
        return self.short_sums.is_some();
        #[cfg(not(target_arch = "x86_64"))]
        false
    }

    /// # Safety
    /// Nothing else may use these pixels of `sink` meanwhile.
    pub unsafe fn work(&self, window: &Window, x: &[u8], pixels: Range<usize>, sink: &Sink<'_>, scratch: &mut Scratch) {
        #[cfg(target_arch = "x86_64")]
        if let Some(short_sums) = &self.short_sums {
            let slide = |stretch: &Stretch<'_, u8>, columns, sums: &mut [i32]| short_sums.slide(stretch, columns, sums);
            // SAFETY: the caller's promise is passed on.
            return unsafe { self.work_with(slide, window, x, pixels, sink, scratch) };
        }
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match self.codes.storage {
                Storage::U8 => self.work_on::<u8>(window, x, pixels, sink, scratch),
                Storage::I8 => self.work_on::<i8>(window, cast_slice(x), pixels, sink, scratch),
                _ => self.work_on::<i16>(window, cast_slice(x), pixels, sink, scratch),
            }
        }
    }

    fn zero<T: Code>(&self) -> T {
        bytemuck::pod_read_unaligned(&self.codes.zero.to_le_bytes()[..size_of::<T>()])
    }

    fn slide<T: Code, const SIDE: usize>(&self, stretch: &Stretch<'_, T>, columns: Range<usize>, sums: &mut [i32]) {
        #[cfg(target_arch = "x86_64")]
        if let Some(dot) = crate::simd::lane_dot::FourBytes::<crate::simd::Avx512>::new(self.isa) {
            let dot = crate::simd::lane_dot::FusedWords(dot);
            return dot.enter(
                #[inline(always)]
                || slide::<_, _, T, SIDE>(dot, self, stretch, columns, sums),
            );
        }
        dispatch!(self.isa, slide_in_pairs::<T, SIDE>(self, stretch, columns, sums));
    }

    unsafe fn work_on<T: Code>(
        &self,
        window: &Window,
        x: &[T],
        pixels: Range<usize>,
        sink: &Sink<'_>,
        scratch: &mut Scratch,
    ) {
        let slide = |stretch: &Stretch<'_, T>, columns, sums: &mut [i32]| match window.kernel[0] {
            3 => self.slide::<T, 3>(stretch, columns, sums),
            _ => self.slide::<T, MAX_SIDE>(stretch, columns, sums),
        };
        // SAFETY: the caller's promise is passed on.
        unsafe { self.work_with(slide, window, x, pixels, sink, scratch) }
    }

    /// `slide` writes a row of sums of some channels for each pixel of a stretch.
    unsafe fn work_with<T: Code>(
        &self,
        slide: impl Fn(&Stretch<'_, T>, Range<usize>, &mut [i32]),
        window: &Window,
        x: &[T],
        pixels: Range<usize>,
        sink: &Sink<'_>,
        scratch: &mut Scratch,
    ) {
        let line_len = window.input[1] * self.channels;
        let most_pixels = (BLOCK_SUMS / self.channels).max(32).min(window.output[1]);
        let most_channels = (BLOCK_SUMS / most_pixels).next_multiple_of(UNIT);
        let sums_len = most_pixels * (most_channels + UNIT).min(self.channels);
        let mut carver = scratch.carve(Scratch::bytes_for::<i32>(sums_len) + Scratch::bytes_for::<T>(line_len));
        let (sums, spare) = (carver.take::<i32>(sums_len), carver.take::<T>(line_len));
        sliding::for_each_stretch(window, x, (self.zero(), spare), pixels, most_pixels, &mut |stretch| {
            let mut first = 0;
            while first < self.channels {
                // A few channels that are left over join the last block.
                let end = if first + most_channels + MAX_LANES <= self.channels {
                    first + most_channels
                } else {
                    self.channels
                };
                slide(stretch, first..end, sums);
                // SAFETY: the caller owns these pixels.
                unsafe {
                    sink.write(Block { rows: stretch.pixels.clone(), columns: first..end, stride: end - first }, sums)
                };
                first = end;
            }
        });
    }
}

#[inline(always)]
fn slide_in_pairs<S: Simd, T: Code, const SIDE: usize>(
    simd: S,
    conv: &Sliding,
    stretch: &Stretch<'_, T>,
    columns: Range<usize>,
    sums: &mut [i32],
) {
    slide::<_, _, T, SIDE>(TwoWords(simd), conv, stretch, columns, sums);
}

/// Reads a vector of channels into the places that they are paired from.
#[inline(always)]
unsafe fn read<S: Simd, T: Code>(simd: S, from: *const T) -> S::I {
    // SAFETY: the caller vouches for a vector of codes.
    unsafe { if size_of::<T>() == 1 { simd.read_to_pair(from.cast()) } else { simd.read(from.cast::<u16>()) } }
}

/// Writes a row of sums for each pixel.
#[inline(always)]
fn slide<D: LaneDot<S = S>, S: Simd, T: Code, const SIDE: usize>(
    dot: D,
    conv: &Sliding,
    stretch: &Stretch<'_, T>,
    columns: Range<usize>,
    sums: &mut [i32],
) {
    let simd = dot.simd();
    if const { SIDE * SIDE > 4 * S::REGISTERS || (size_of::<T>() == 2 && S::REGISTERS < 16) } {
        unreachable!("such a window does not suit this set");
    }
    assert!(
        stretch.pixels.len() * columns.len() <= sums.len() && columns.len() >= S::LANES && columns.end <= conv.channels
    );
    // SAFETY: no vector has more lanes.
    let padding = unsafe { read(simd, [conv.zero::<T>(); MAX_LANES].as_ptr()) };
    let mut packed = &cast_slice::<_, i32>(&conv.packed)[columns.start * parts(SIDE)..];
    let mut first = columns.start;
    while first < columns.end {
        let (channel, zero) = (first.min(columns.end - S::LANES), simd.splat_int(0));
        let vector = packed.split_off(..parts(SIDE) * S::LANES).expect("weights for each vector");
        let mut own = [zero; MAX_PARTS];
        for (index, part) in own.iter_mut().enumerate().take(parts(SIDE)) {
            *part = simd.load_ints(&vector[index * S::LANES..]);
        }
        let out = sums[channel - columns.start..].as_mut_ptr();
        let mut slider =
            Sums::<D, T> { dot, codes: PhantomData, parts: own, padding, lowest: zero, out, stride: columns.len() };
        // SAFETY: the assertion covers the channels and the sums.
        unsafe { stretch.slide::<SIDE>(&mut slider, channel) };
        first += S::LANES;
    }
}

struct Sums<D: LaneDot, T> {
    dot: D,
    codes: PhantomData<T>,
    parts: [Bits<D>; MAX_PARTS],
    padding: Bits<D>,
    /// The last pixel of the lowest line.
    lowest: Bits<D>,
    out: *mut i32,
    stride: usize,
}

impl<D: LaneDot, T: Code> Sums<D, T> {
    /// Signed bytes go to the high byte of a word, which extends their sign for nothing and multiplies them by 256.
    const IS_RAISED: bool = T::SIGNED && size_of::<T>() == 1;

    #[inline(always)]
    fn pair(&self, first: Bits<D>, second: Bits<D>) -> Bits<D> {
        match Self::IS_RAISED {
            true => self.dot.simd().pair_bytes::<true>(first, second),
            false if size_of::<T>() == 1 => self.dot.simd().pair_bytes::<false>(first, second),
            false => self.dot.simd().or(first, self.dot.simd().shl_ints(second, 16)),
        }
    }
}

impl<D: LaneDot<S = S>, S: Simd, T: Code, const SIDE: usize> Slider<SIDE> for Sums<D, T> {
    type Element = T;
    type Pixel = S::I;
    /// Each two lines, paired, and the lowest paired with its neighbour.
    type Column = ([S::I; MAX_SIDE / 2], S::I);
    type Sum = S::I;

    #[inline(always)]
    unsafe fn read(&self, from: *const T) -> S::I {
        // SAFETY: the caller's promise.
        unsafe { read(self.dot.simd(), from) }
    }

    #[inline(always)]
    fn padding(&self) -> S::I {
        self.padding
    }

    #[inline(always)]
    fn column(&mut self, pixels: [S::I; SIDE]) -> Self::Column {
        let mut upper = [self.padding; MAX_SIDE / 2];
        for pair in 0..SIDE / 2 {
            upper[pair] = self.pair(pixels[2 * pair], pixels[2 * pair + 1]);
        }
        let before = std::mem::replace(&mut self.lowest, pixels[SIDE - 1]);
        (upper, self.pair(before, self.lowest))
    }

    /// Sums of raised codes are too large to start from the constants.
    #[inline(always)]
    fn start(&self) -> S::I {
        if Self::IS_RAISED { self.dot.simd().splat_int(0) } else { self.parts[parts(SIDE) - 1] }
    }

    #[inline(always)]
    fn add(&self, mut sum: S::I, (upper, lower): Self::Column, x: usize) -> S::I {
        for (pair, &words) in upper.iter().enumerate().take(SIDE / 2) {
            sum = self.dot.add(sum, words, self.parts[pair * SIDE + x]);
        }
        if x % 2 == 1 || x == SIDE - 1 {
            sum = self.dot.add(sum, lower, self.parts[SIDE / 2 * SIDE + x / 2]);
        }
        sum
    }

    #[inline(always)]
    unsafe fn write(&mut self, sum: S::I) {
        let sum = if Self::IS_RAISED {
            self.dot.simd().add_ints(self.dot.simd().shr_ints(sum, 8), self.parts[parts(SIDE) - 1])
        } else {
            sum
        };
        // SAFETY: the caller vouches for the room.
        unsafe { self.out.cast::<S::I>().write_unaligned(sum) };
        self.out = self.out.wrapping_add(self.stride);
    }
}
