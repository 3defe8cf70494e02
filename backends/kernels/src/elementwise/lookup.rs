//! Functions of a code, or of two 8-bit codes, read from a table.
#![allow(unsafe_code)]

use bytemuck::{cast_slice, cast_slice_mut};

use crate::Isa;
use crate::pool::Pool;

/// The results for every 8-bit or 16-bit key.
#[derive(Debug)]
pub struct Lookup {
    table: Vec<u8>,
    key_size: usize,
    value_size: usize,
}

impl Lookup {
    /// `table` holds a value of 1, 2 or 4 bytes for each key of `key_size` bytes, 1 or 2, read as an unsigned number.
    pub fn new(table: Vec<u8>, key_size: usize) -> Self {
        let value_size = table.len() >> (8 * key_size);
        assert!(matches!((key_size, value_size), (1 | 2, 1 | 2 | 4)) && table.len().is_power_of_two());
        Self { table, key_size, value_size }
    }

    /// Looks up each of `keys`.
    pub fn run(&self, isa: Isa, keys: &[u8], out: &mut [u8], pool: &mut Pool) {
        pool.rows(out, 64 * self.value_size, keys.len() / 4, |first, out, _| {
            let keys = &keys[first * 64 * self.key_size..];
            match (self.key_size, self.value_size) {
                (1, 1) => self.bytes(isa, keys, out),
                (1, _) => self.each(keys.iter().map(|&key| key.into()), out),
                _ => self.each(cast_slice::<u8, u16>(keys).iter().map(|&key| key.into()), out),
            }
        });
    }

    /// Looks up the 16-bit keys `256 * high + low`.
    pub fn run_pairs(&self, [high, low]: [&[u8]; 2], out: &mut [u8], pool: &mut Pool) {
        pool.rows(out, 64 * self.value_size, high.len() / 2, |first, out, _| {
            let pairs = high[first * 64..].iter().zip(&low[first * 64..]);
            self.each(pairs.map(|(&high, &low)| usize::from(high) << 8 | usize::from(low)), out);
        });
    }

    #[inline(always)]
    fn each(&self, keys: impl Iterator<Item = usize>, out: &mut [u8]) {
        fn copy<const N: usize>(table: &[[u8; N]], keys: impl Iterator<Item = usize>, out: &mut [[u8; N]]) {
            out.iter_mut().zip(keys).for_each(|(out, key)| *out = table[key]);
        }
        match self.value_size {
            1 => copy::<1>(cast_slice(&self.table), keys, cast_slice_mut(out)),
            2 => copy::<2>(cast_slice(&self.table), keys, cast_slice_mut(out)),
            _ => copy::<4>(cast_slice(&self.table), keys, cast_slice_mut(out)),
        }
    }

    fn bytes(&self, isa: Isa, keys: &[u8], out: &mut [u8]) {
        let done = match isa.has_avx2() {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: `isa` proves AVX2.
            true => unsafe { shuffle_bytes(self.table.as_chunks().0, keys, out) },
            _ => 0,
        };
        self.each(keys[done..].iter().map(|&key| key.into()), &mut out[done..]);
    }
}

/// Looks up whole vectors in each sixteenth of the table, picks by the keys' high bits, and returns how many bytes that made.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn shuffle_bytes(table: &[[u8; 16]], keys: &[u8], out: &mut [u8]) -> usize {
    use std::arch::x86_64::*;

    let (table, out) = (&table[..16], out.as_chunks_mut::<32>().0);
    for (out, keys) in out.iter_mut().zip(keys.as_chunks::<32>().0) {
        let keys: __m256i = bytemuck::cast(*keys);
        // A shuffle gives 0 where the top bit is set, so each key finds itself in only one half of the table.
        let halves = [keys, _mm256_xor_si256(keys, _mm256_set1_epi8(i8::MIN))];
        let find = |part: usize| {
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bytemuck::cast(table[part])), halves[part / 8])
        };
        let bits = [_mm256_slli_epi16::<3>(keys), _mm256_slli_epi16::<2>(keys), _mm256_slli_epi16::<1>(keys)];
        let one = |part: usize| _mm256_or_si256(find(part), find(part + 8));
        let two = |part: usize| _mm256_blendv_epi8(one(part), one(part + 1), bits[0]);
        let four = |part: usize| _mm256_blendv_epi8(two(part), two(part + 2), bits[1]);
        *out = bytemuck::cast(_mm256_blendv_epi8(four(0), four(4), bits[2]));
    }
    out.len() * 32
}
