//! Functions of a code, or of two 8-bit codes, read from a table.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::Isa;
use crate::pool::Pool;
use crate::simd::{Simd, dispatch};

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
                (1, 1) => dispatch!(isa, bytes(self.table.first_chunk().expect("an entry for each byte"), keys, out)),
                (1, _) => self.each::<{ 1 << 8 }>(keys.iter().map(|&key| key.into()), out),
                _ => self.each::<{ 1 << 16 }>(cast_slice::<u8, u16>(keys).iter().map(|&key| key.into()), out),
            }
        });
    }

    /// Looks up the 16-bit keys `256 * high + low`.
    pub fn run_pairs(&self, [high, low]: [&[u8]; 2], out: &mut [u8], pool: &mut Pool) {
        pool.rows(out, 64 * self.value_size, high.len() / 2, |first, out, _| {
            let pairs = high[first * 64..].iter().zip(&low[first * 64..]);
            self.each::<{ 1 << 16 }>(pairs.map(|(&high, &low)| usize::from(high) << 8 | usize::from(low)), out);
        });
    }

    /// A table whose size is known needs no check of each key, and the loop is then unrolled.
    #[inline(always)]
    fn each<const KEYS: usize>(&self, keys: impl Iterator<Item = usize>, out: &mut [u8]) {
        #[inline(always)]
        fn copy<T: Pod, const KEYS: usize>(table: &[u8], keys: impl Iterator<Item = usize>, out: &mut [u8]) {
            let (table, out) = (&cast_slice::<u8, T>(table)[..KEYS], cast_slice_mut::<u8, T>(out));
            out.iter_mut().zip(keys).for_each(|(out, key)| *out = table[key]);
        }
        match self.value_size {
            1 => copy::<[u8; 1], KEYS>(&self.table, keys, out),
            2 => copy::<[u8; 2], KEYS>(&self.table, keys, out),
            _ => copy::<[u8; 4], KEYS>(&self.table, keys, out),
        }
    }
}

#[inline(always)]
fn bytes<S: Simd>(simd: S, table: &[u8; 256], keys: &[u8], out: &mut [u8]) {
    for (out, keys) in out.chunks_mut(4 * S::LANES).zip(keys.chunks(4 * S::LANES)) {
        simd.store_ints_part(simd.look_up_bytes(table, simd.load_bytes_part(keys)), out);
    }
}
