//! The inner loop: the lists of some rows times the weights of one strip.

use std::arch::x86_64::*;
use std::ops::RangeInclusive;

use super::list::{BUDGET, END, Lists};
use super::{NONE, Shape};
use crate::simd::{Avx2, Avx512, CACHE_LINE, Simd, opaque, prefetch};

/// The columns of a strip. Fewer would not pay for reading the lists, and more would not fit sixteen registers.
pub(super) const WIDTHS: RangeInclusive<usize> = 96..=160;

trait BytePairs: Simd {
    /// `vpmaddubsw`: for each word, the sum of the products of its unsigned bytes in `x` and its signed ones in `weights`.
    fn multiply_pairs(self, x: Self::I, weights: Self::I) -> Self::I;
}

impl BytePairs for Avx2 {
    #[inline(always)]
    fn multiply_pairs(self, x: __m256i, weights: __m256i) -> __m256i {
        // SAFETY: `self` proves AVX2.
        unsafe { _mm256_maddubs_epi16(x, weights) }
    }
}

impl BytePairs for Avx512 {
    #[inline(always)]
    fn multiply_pairs(self, x: __m512i, weights: __m512i) -> __m512i {
        // SAFETY: `self` proves AVX-512.
        unsafe { _mm512_maddubs_epi16(x, weights) }
    }
}

pub(super) struct Strip<'a> {
    pub shape: &'a Shape,
    /// From this strip's first on.
    pub weights: &'a [u8],
    /// They must have been made for `shape`.
    pub lists: &'a Lists<'a>,
    /// The pixel of each `[tap][row]`.
    pub taps: &'a [u32],
}

impl Strip<'_> {
    /// Adds the products to a row of `sums` for each row.
    pub fn add_to(&self, sums: &mut [i32]) {
        macro_rules! with {
            ($simd:expr, vectors: $($count:literal)*) => {
                match self.shape.vectors {
                    $($count => $simd.enter(#[inline(always)] || self.add_parts::<_, $count>($simd, sums)),)*
                    _ => unreachable!("a strip's width is among {WIDTHS:?}"),
                }
            };
        }
        match (Avx512::new(self.shape.isa), Avx2::new(self.shape.isa)) {
            (Some(simd), _) => with!(simd, vectors: 3 4 5),
            (_, Some(simd)) => with!(simd, vectors: 6 7 8 9 10),
            _ => unreachable!("the set was checked"),
        }
    }

    #[inline(always)]
    fn add_parts<S: BytePairs, const V: usize>(&self, simd: S, sums: &mut [i32]) {
        let (width, mut rest) = (2 * V * S::LANES, self.weights);
        let rows = sums.len() / width;
        for (index, part) in self.shape.parts().enumerate() {
            let (firsts, lines_ahead) = (self.lists.firsts(index), (part.len() * width / CACHE_LINE).div_ceil(rows));
            for pixels in self.taps.chunks_exact(rows) {
                let weights = rest.split_off(..part.len() * width).expect("weights for each tap");
                let mut ahead = rest.as_ptr();
                for (&pixel, sums) in pixels.iter().zip(sums.chunks_exact_mut(width)) {
                    let end = ahead.wrapping_add(lines_ahead * CACHE_LINE);
                    while ahead < end {
                        prefetch(ahead);
                        prefetch(ahead.wrapping_add(CACHE_LINE));
                        ahead = ahead.wrapping_add(2 * CACHE_LINE).map_addr(opaque);
                    }
                    if pixel != NONE {
                        let first = firsts[pixel as usize] as usize;
                        // SAFETY: a list of this part starts there, and the slices have its weights and a row of sums.
                        unsafe { self.add_list::<S, V>(simd, first, weights.as_ptr(), sums.as_mut_ptr().cast()) };
                    }
                }
            }
        }
    }

    /// Needs a list from entry `at` on, `V` vectors at each of its offsets from `weights`, and twice as many of `sums`.
    #[inline(always)]
    unsafe fn add_list<S: BytePairs, const V: usize>(
        &self,
        simd: S,
        mut at: usize,
        weights: *const u8,
        mut sums: *mut S::I,
    ) {
        let (pairs, notes) = (self.lists.pairs.as_ptr().cast::<i32>(), self.lists.notes.as_ptr());
        // SAFETY: the caller's promises; the loops stop at the end of the list, whose load exceeds any budget.
        unsafe {
            let mut load = u32::from((*notes.add(at)).load);
            while load != END.into() {
                let (mut words, mut budget) = ([simd.splat_int(0); V], u32::from(BUDGET) - load);
                loop {
                    let x = simd.splat_int(pairs.add(at).read_unaligned());
                    let own = weights.add((*notes.add(at)).offset.into()).map_addr(opaque).cast::<S::I>();
                    for (vector, words) in words.iter_mut().enumerate() {
                        *words = simd.add_words(*words, simd.multiply_pairs(x, own.add(vector).read_unaligned()));
                    }
                    at += 1;
                    load = (*notes.add(at)).load.into();
                    let Some(left) = budget.checked_sub(load) else { break };
                    budget = left;
                }
                // The compiler would otherwise copy the sums to the stack and back.
                sums = sums.map_addr(opaque);
                for (vector, words) in words.into_iter().enumerate() {
                    let (low, high) = (sums.add(2 * vector), sums.add(2 * vector + 1));
                    low.write_unaligned(simd.add_pairs(low.read_unaligned(), words, simd.splat_int(1)));
                    high.write_unaligned(simd.add_ints(high.read_unaligned(), simd.shr_ints(words, 16)));
                }
            }
        }
    }
}
