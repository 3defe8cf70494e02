//! The pairs of channels that are not zero, for each part of each pixel.
//!
//! An entry's load is the greatest size that its product can have in any column. While the loads of some entries add up
//! to no more than [`BUDGET`], so do their products, which therefore fit 16 bits.

use std::arch::x86_64::*;

use bytemuck::{Pod, Zeroable, cast};

use super::{Shape, Sparse};
use crate::pool::{Carver, Scratch};

/// The channels that are listed at a time.
pub(super) const CHUNK: usize = 16;
pub(super) const BUDGET: u16 = i16::MAX as u16;
/// The load of the entry that ends a list.
pub(super) const END: u16 = u16::MAX;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Note {
    pub load: u16,
    /// Where the pair's weights are among those of its part, in bytes.
    pub offset: u16,
}

/// An entry is at one index in both `pairs` and `notes`.
pub(super) struct Lists<'a> {
    /// The two codes, twice over.
    pub pairs: &'a mut [[u8; 4]],
    pub notes: &'a mut [Note],
    /// The first entry of each `[part][pixel]`.
    firsts: &'a mut [u32],
    pixels: usize,
}

pub(super) fn load(codes: [u8; 2], peaks: [i8; 2]) -> u32 {
    (0..2).map(|index| u32::from(codes[index]) * u32::from(peaks[index].unsigned_abs())).sum()
}

/// For each choice among eight lanes, the chosen ones in order.
static CHOSEN: [[u8; 8]; 256] = {
    let (mut table, mut mask) = ([[0; 8]; 256], 0);
    while mask < 256 {
        let (mut left, mut count) = (mask as u8, 0);
        while left != 0 {
            table[mask][count] = left.trailing_zeros() as u8;
            (left, count) = (left & (left - 1), count + 1);
        }
        mask += 1;
    }
    table
};

impl<'a> Lists<'a> {
    /// At worst each channel is an entry. Whole vectors are written past the last.
    fn most_entries(shape: &Shape, pixels: usize) -> usize {
        pixels * (shape.inputs + shape.parts().len()) + CHUNK
    }

    pub fn bytes_for(shape: &Shape, pixels: usize) -> usize {
        2 * Scratch::bytes_for::<Note>(Self::most_entries(shape, pixels))
            + Scratch::bytes_for::<u32>(pixels * shape.parts().len())
    }

    pub fn new(shape: &Shape, pixels: usize, room: &mut Carver<'a>) -> Self {
        let (entries, lists) = (Self::most_entries(shape, pixels), pixels * shape.parts().len());
        Self { pairs: room.take(entries), notes: room.take(entries), firsts: room.take(lists), pixels: 0 }
    }

    /// Where the list of each pixel starts, for one part.
    pub fn firsts(&self, part: usize) -> &[u32] {
        &self.firsts[part * self.pixels..][..self.pixels]
    }

    /// Replaces the lists by those of these `pixels` of `x`.
    pub fn fill(&mut self, layer: &Sparse, x: &[u8], pixels: &[u32]) {
        assert!(layer.shape.isa.has_avx2() && layer.shape.part * layer.shape.width() <= usize::from(u16::MAX));
        self.pixels = pixels.len();
        // SAFETY: every processor with AVX2 has both.
        unsafe { self.fill_with_avx2(layer, x, pixels) }
    }

    #[target_feature(enable = "avx2,popcnt")]
    fn fill_with_avx2(&mut self, layer: &Sparse, x: &[u8], pixels: &[u32]) {
        let (shape, pair_bytes) = (&layer.shape, 2 * layer.shape.width() as i32);
        let first_offsets = _mm256_mullo_epi32(cast([0, 1, 2, 3, 4, 5, 6, 7]), _mm256_set1_epi32(pair_bytes << 16));
        let twice = cast(std::array::from_fn::<_, 32, _>(|byte| (byte / 4 * 2 + byte % 2) as u8));
        let (flips, zero) = (_mm256_set1_epi8(layer.flip as i8), _mm256_setzero_si256());
        let (pairs, notes, mut used) = (&mut *self.pairs, &mut *self.notes, 0);
        let mut firsts = self.firsts.iter_mut();
        for part in shape.parts() {
            let peaks = layer.peaks[part.clone()].as_chunks::<CHUNK>().0;
            for (&pixel, first) in pixels.iter().zip(&mut firsts) {
                let chunks = x[pixel as usize * shape.inputs..][part.clone()].as_chunks::<CHUNK>().0;
                let mut offsets = first_offsets;
                *first = used as u32;
                for (&codes, &peaks) in chunks.iter().zip(peaks) {
                    let codes = _mm256_xor_si256(_mm256_broadcastsi128_si256(cast(codes)), flips);
                    let own = _mm256_shuffle_epi8(codes, twice);
                    let negated = _mm256_maddubs_epi16(own, _mm256_cvtepu16_epi32(cast(peaks)));
                    let loads = _mm256_sub_epi16(zero, negated);
                    let own_notes = _mm256_or_si256(loads, offsets);
                    // Only a load that saturated has its top bit set.
                    if _mm256_testz_si256(loads, _mm256_set1_epi16(i16::MIN)) == 0 {
                        used += split_heavy(cast(own), cast(own_notes), peaks, &mut pairs[used..], &mut notes[used..]);
                    } else {
                        let mask = _mm256_movemask_ps(_mm256_castsi256_ps(_mm256_cmpgt_epi32(loads, zero))) as u8;
                        let chosen = _mm256_cvtepu8_epi32(_mm_set_epi64x(0, cast(CHOSEN[usize::from(mask)])));
                        pairs[used..used + 8]
                            .copy_from_slice(&cast::<_, [_; 8]>(_mm256_permutevar8x32_epi32(own, chosen)));
                        notes[used..used + 8]
                            .copy_from_slice(&cast::<_, [_; 8]>(_mm256_permutevar8x32_epi32(own_notes, chosen)));
                        used += mask.count_ones() as usize;
                    }
                    offsets = _mm256_add_epi32(offsets, _mm256_set1_epi32(pair_bytes << 19));
                }
                notes[used] = Note { load: END, offset: 0 };
                used += 1;
            }
        }
    }
}

/// Writes the entries of a chunk, with two for each pair that is over the budget by itself. Gives their count.
#[cold]
fn split_heavy(
    own: [[u8; 4]; 8],
    own_notes: [Note; 8],
    peaks: [i8; CHUNK],
    pairs: &mut [[u8; 4]],
    notes: &mut [Note],
) -> usize {
    let mut count = 0;
    for (([first, second, ..], note), &peaks) in own.into_iter().zip(own_notes).zip(peaks.as_chunks::<2>().0) {
        let entries = if note.load > BUDGET { [[first, 0], [0, second]] } else { [[first, second], [0, 0]] };
        for codes in entries.into_iter().filter(|&codes| load(codes, peaks) > 0) {
            (pairs[count], notes[count]) = (cast([codes; 2]), Note { load: load(codes, peaks) as u16, ..note });
            count += 1;
        }
    }
    count
}
