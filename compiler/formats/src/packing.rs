//! Integers of fewer than 8 bits, stored one after another from the low end of each byte.
//!
//! Eight of them fill a whole number of bytes, so they are moved eight at a time, in one 64-bit word.

/// The lowest bit of every byte.
const ONES: u64 = 0x0101_0101_0101_0101;

/// The bytes that `count` integers take.
pub(super) fn packed_len(count: usize, bits: usize) -> usize {
    (count * bits).div_ceil(8)
}

/// The masks of the low `bits` of each byte, twice as many of each pair of bytes, and four times as many of each half.
fn masks(bits: usize) -> [u64; 3] {
    let low = |count: usize| (1u64 << count) - 1;
    [low(bits) * ONES, low(2 * bits) * 0x0001_0001_0001_0001, low(4 * bits) * 0x0000_0001_0000_0001]
}

/// Up to the first eight of `bytes`.
fn word(bytes: &[u8]) -> u64 {
    match bytes.first_chunk() {
        Some(&whole) => u64::from_le_bytes(whole),
        None => bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)),
    }
}

/// The low `bits` of each of `values`.
pub(super) fn pack(values: &[u8], bits: usize) -> Vec<u8> {
    let [ones, twos, fours] = masks(bits);
    let mut packed = Vec::with_capacity(packed_len(values.len(), bits) + bits);
    for eight in values.chunks(8) {
        let mut word = word(eight) & ones;
        word = (word & 0x00ff_00ff_00ff_00ff | (word & 0xff00_ff00_ff00_ff00) >> (8 - bits)) & twos;
        word = (word & 0x0000_ffff_0000_ffff | (word & 0xffff_0000_ffff_0000) >> (16 - 2 * bits)) & fours;
        word = word & 0xffff_ffff | (word >> 32) << (4 * bits);
        packed.extend_from_slice(&word.to_le_bytes()[..bits]);
    }
    packed.truncate(packed_len(values.len(), bits));
    packed
}

/// The first `count` integers, a byte each. `packed` must hold them.
pub(super) fn unpack(packed: &[u8], bits: usize, is_signed: bool, count: usize) -> Vec<u8> {
    let [ones, twos, fours] = masks(bits);
    let sign_extension = if is_signed { 0xff >> bits << bits } else { 0 };
    let widened = |index: usize| {
        let mut word = word(&packed[index * bits..]);
        word = (word & 0xffff_ffff | word >> (4 * bits) << 32) & fours;
        word = word & twos & 0x0000_ffff_0000_ffff | (word >> (2 * bits) & twos & 0x0000_ffff_0000_ffff) << 16;
        word = word & ones & 0x00ff_00ff_00ff_00ff | (word >> bits & ones & 0x00ff_00ff_00ff_00ff) << 8;
        (word | ((word >> (bits - 1) & ONES) * sign_extension)).to_le_bytes()
    };
    let mut values = (0..count.div_ceil(8)).map(widened).collect::<Vec<_>>().into_flattened();
    values.truncate(count);
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_width_is_a_plain_stream_of_bits_and_comes_back() {
        for (bits, count) in (2..8).flat_map(|bits| [0, 1, 8, 13, 300].map(|count| (bits, count))) {
            let values: Vec<_> = (0..count).map(|at| ((at * 37 + 101) % (1 << bits)) as u8).collect();
            let packed = pack(&values, bits);
            let bit = |bytes: &[u8], at: usize, width: usize| bytes[at / width] >> (at % width) & 1;
            assert!((0..count * bits).all(|at| bit(&packed, at, 8) == bit(&values, at, bits)), "{bits} bits");
            assert_eq!(unpack(&packed, bits, false, count), values);
            let signed: Vec<_> = values.iter().map(|value| ((value << (8 - bits)) as i8 >> (8 - bits)) as u8).collect();
            assert_eq!(unpack(&pack(&signed, bits), bits, true, count), signed);
        }
    }
}
