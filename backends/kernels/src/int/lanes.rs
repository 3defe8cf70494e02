//! Wrapping arithmetic on 16 words or 8 sums at a time, for the transforms and the depthwise loop.

use std::array::from_fn;

use bytemuck::Pod;

use crate::simd::{Portable, Simd};

pub(super) trait Integers: Simd {
    /// Laid out as `[i16; 16]`.
    type Words: Pod;
    /// Laid out as `[i32; 8]`.
    type Sums: Pod;

    fn widen<const SIGNED: bool>(self, bytes: [u8; 16]) -> Self::Words;
    /// Each byte, in both halves of a word.
    fn repeat_bytes(self, bytes: [u8; 16]) -> Self::Words;
    /// Each byte of `first` and its like in `second`, as two words whose `flips` are flipped.
    fn pair_bytes(self, first: [u8; 32], second: [u8; 32], flips: Self::Words) -> [Self::Words; 4];
    fn add_words(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn sub_words(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn shl_words<const BITS: i32>(self, a: Self::Words) -> Self::Words;
    fn add_sums(self, a: Self::Sums, b: Self::Sums) -> Self::Sums;
    fn sub_sums(self, a: Self::Sums, b: Self::Sums) -> Self::Sums;
    fn shl_sums<const BITS: i32>(self, a: Self::Sums) -> Self::Sums;

    /// `a · factor >> BITS`, keeping the sign.
    fn mul_shr_sums<const BITS: i32>(self, a: Self::Sums, factor: i32) -> Self::Sums;

    /// Adds to each sum the products of two neighbouring pairs of words.
    fn add_pairs(self, sums: Self::Sums, a: Self::Words, b: Self::Words) -> Self::Sums;
}

/// Implements methods whose body is one expression.
macro_rules! methods {
    ($($name:ident $(<$constant:ident: $kind:ty>)? ($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name $(<const $constant: $kind>)? (self, $($argument: $type),*) -> $result {
            $body
        }
    )*};
}

impl Integers for Portable {
    type Words = [i16; 16];
    type Sums = [i32; 8];

    methods! {
        widen<SIGNED: bool>(bytes: [u8; 16]) -> Self::Words =
            from_fn(|lane| if SIGNED { (bytes[lane] as i8).into() } else { bytes[lane].into() });
        repeat_bytes(bytes: [u8; 16]) -> Self::Words = from_fn(|lane| i16::from_ne_bytes([bytes[lane]; 2]));
        pair_bytes(first: [u8; 32], second: [u8; 32], flips: Self::Words) -> [Self::Words; 4] =
            from_fn(|part| from_fn(|lane| i16::from([first, second][lane % 2][8 * part + lane / 2]) ^ flips[lane]));
        add_words(a: Self::Words, b: Self::Words) -> Self::Words = from_fn(|lane| a[lane].wrapping_add(b[lane]));
        sub_words(a: Self::Words, b: Self::Words) -> Self::Words = from_fn(|lane| a[lane].wrapping_sub(b[lane]));
        shl_words<BITS: i32>(a: Self::Words) -> Self::Words = from_fn(|lane| a[lane] << BITS);
        add_sums(a: Self::Sums, b: Self::Sums) -> Self::Sums = from_fn(|lane| a[lane].wrapping_add(b[lane]));
        sub_sums(a: Self::Sums, b: Self::Sums) -> Self::Sums = from_fn(|lane| a[lane].wrapping_sub(b[lane]));
        shl_sums<BITS: i32>(a: Self::Sums) -> Self::Sums = from_fn(|lane| a[lane] << BITS);
        mul_shr_sums<BITS: i32>(a: Self::Sums, factor: i32) -> Self::Sums =
            from_fn(|lane| a[lane].wrapping_mul(factor) >> BITS);
        add_pairs(sums: Self::Sums, a: Self::Words, b: Self::Words) -> Self::Sums = from_fn(|lane| {
            let product = |word: usize| i32::from(a[word]) * i32::from(b[word]);
            sums[lane].wrapping_add(product(2 * lane)).wrapping_add(product(2 * lane + 1))
        });
    }
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod avx2 {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    use crate::simd::Avx2;

    const EACH_TWICE: [u64; 4] =
        [0x0303_0202_0101_0000, 0x0707_0606_0505_0404, 0x0b0b_0a0a_0909_0808, 0x0f0f_0e0e_0d0d_0c0c];

    macro_rules! proven {
        ($intrinsics:expr) => {
            // SAFETY: the methods take an `Avx2`, which proves it.
            unsafe { $intrinsics }
        };
    }

    impl super::Integers for Avx2 {
        type Words = __m256i;
        type Sums = __m256i;

        methods! {
            widen<SIGNED: bool>(bytes: [u8; 16]) -> __m256i =
                proven!(if SIGNED { _mm256_cvtepi8_epi16(cast(bytes)) } else { _mm256_cvtepu8_epi16(cast(bytes)) });
            repeat_bytes(bytes: [u8; 16]) -> __m256i =
                proven!(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(bytes)), cast(EACH_TWICE)));
            pair_bytes(first: [u8; 32], second: [u8; 32], flips: __m256i) -> [__m256i; 4] = proven!({
                let ([a, b], [c, d]): ([__m128i; 2], [__m128i; 2]) = (cast(first), cast(second));
                [
                    _mm256_xor_si256(_mm256_cvtepu8_epi16(_mm_unpacklo_epi8(a, c)), flips),
                    _mm256_xor_si256(_mm256_cvtepu8_epi16(_mm_unpackhi_epi8(a, c)), flips),
                    _mm256_xor_si256(_mm256_cvtepu8_epi16(_mm_unpacklo_epi8(b, d)), flips),
                    _mm256_xor_si256(_mm256_cvtepu8_epi16(_mm_unpackhi_epi8(b, d)), flips),
                ]
            });
            add_words(a: __m256i, b: __m256i) -> __m256i = proven!(_mm256_add_epi16(a, b));
            sub_words(a: __m256i, b: __m256i) -> __m256i = proven!(_mm256_sub_epi16(a, b));
            shl_words<BITS: i32>(a: __m256i) -> __m256i = proven!(_mm256_slli_epi16::<BITS>(a));
            add_sums(a: __m256i, b: __m256i) -> __m256i = proven!(_mm256_add_epi32(a, b));
            sub_sums(a: __m256i, b: __m256i) -> __m256i = proven!(_mm256_sub_epi32(a, b));
            shl_sums<BITS: i32>(a: __m256i) -> __m256i = proven!(_mm256_slli_epi32::<BITS>(a));
            mul_shr_sums<BITS: i32>(a: __m256i, factor: i32) -> __m256i =
                proven!(_mm256_srai_epi32::<BITS>(_mm256_mullo_epi32(a, _mm256_set1_epi32(factor))));
            add_pairs(sums: __m256i, a: __m256i, b: __m256i) -> __m256i =
                proven!(_mm256_add_epi32(sums, _mm256_madd_epi16(a, b)));
        }
    }
}
