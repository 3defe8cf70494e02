//! Sixteen lanes in an AVX-512 register.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Code, Floats, Simd, pairing};
use crate::Isa;

/// Proof that this CPU has AVX-512 F, BW, DQ and VL, and all that [`super::Avx2`] proves.
#[derive(Clone, Copy)]
pub(crate) struct Avx512(());

/// Only an [`Avx512`] makes one, so it is the same proof.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Register(__m512);

impl Avx512 {
    #[inline(always)]
    pub(crate) fn new(isa: Isa) -> Option<Self> {
        isa.has_avx512().then_some(Self(()))
    }
}

impl Simd for Avx512 {
    type F = Register;
    type I = __m512i;
    type Mask = __mmask16;

    const LANES: usize = 16;
    const REGISTERS: usize = 32;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")]
        fn with_avx512<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` proves the features.
        unsafe { with_avx512(kernel) }
    }

    methods! {
        splat(value: f32) -> Register = Register(_mm512_set1_ps(value));
        splat_int(value: i32) -> __m512i = _mm512_set1_epi32(value);
        float_of_bits(bits: __m512i) -> Register = Register(_mm512_castsi512_ps(bits));
        bits_of(values: Register) -> __m512i = _mm512_castps_si512(values.0);
        to_floats(ints: __m512i) -> Register = Register(_mm512_cvtepi32_ps(ints));
        round_to_ints(values: Register) -> __m512i = _mm512_cvtps_epi32(values.0);

        less(a: Register, b: Register) -> __mmask16 = _mm512_cmp_ps_mask::<_CMP_LT_OQ>(a.0, b.0);
        less_equal(a: Register, b: Register) -> __mmask16 = _mm512_cmp_ps_mask::<_CMP_LE_OQ>(a.0, b.0);
        equal(a: Register, b: Register) -> __mmask16 = _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(a.0, b.0);
        select(mask: __mmask16, chosen: Register, otherwise: Register) -> Register =
            Register(_mm512_mask_blend_ps(mask, otherwise.0, chosen.0));

        and(a: __m512i, b: __m512i) -> __m512i = _mm512_and_si512(a, b);
        or(a: __m512i, b: __m512i) -> __m512i = _mm512_or_si512(a, b);
        xor(a: __m512i, b: __m512i) -> __m512i = _mm512_xor_si512(a, b);
        add_ints(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi32(a, b);
        sub_ints(a: __m512i, b: __m512i) -> __m512i = _mm512_sub_epi32(a, b);
        mul_ints(a: __m512i, b: __m512i) -> __m512i = _mm512_mullo_epi32(a, b);
        shl_ints(a: __m512i, bits: i32) -> __m512i = _mm512_sll_epi32(a, _mm_cvtsi32_si128(bits));
        shr_ints(a: __m512i, bits: i32) -> __m512i = _mm512_sra_epi32(a, _mm_cvtsi32_si128(bits));
        add_words(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi16(a, b);
        sub_words(a: __m512i, b: __m512i) -> __m512i = _mm512_sub_epi16(a, b);
        shl_words(a: __m512i, bits: i32) -> __m512i = _mm512_sll_epi16(a, _mm_cvtsi32_si128(bits));
        add_bytes(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi8(a, b);
        min_bytes(a: __m512i, b: __m512i) -> __m512i = _mm512_min_epu8(a, b);
        add_pairs(sums: __m512i, a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi32(sums, _mm512_madd_epi16(a, b));

        // Packing works within each quarter of a register, so a permutation has to restore the order.
        narrow_to_words([a, b]: [__m512i; 2]) -> __m512i =
            _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), _mm512_packs_epi32(a, b));
        narrow_to_bytes([a, b, c, d]: [__m512i; 4], offset: i16) -> __m512i = {
            let low = _mm512_adds_epi16(_mm512_packs_epi32(a, b), _mm512_set1_epi16(offset));
            let high = _mm512_adds_epi16(_mm512_packs_epi32(c, d), _mm512_set1_epi16(offset));
            let order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
            _mm512_permutexvar_epi32(order, _mm512_packus_epi16(low, high))
        };

        unzip(a: __m512i, b: __m512i) -> [__m512i; 2] = {
            let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            let odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
            [_mm512_permutex2var_epi32(a, even, b), _mm512_permutex2var_epi32(a, odd, b)]
        };

        look_up_bytes(table: &[u8; 256], keys: __m512i) -> __m512i = look_up_bytes(table, keys);
        load_bytes_part(bytes: &[u8]) -> __m512i = _mm512_maskz_loadu_epi8(first_bytes(bytes.len().min(64)), bytes.as_ptr().cast());
        load_halves(values: &[half::f16]) -> Register =
            Register(_mm512_cvtph_ps(cast::<[half::f16; 16], _>(*values.first_chunk().expect("a whole vector"))));
    }

    #[inline(always)]
    unsafe fn read<T: Code>(self, from: *const T) -> __m512i {
        // SAFETY: `self` proves AVX-512, and the caller vouches for 16 numbers.
        unsafe {
            match (size_of::<T>(), T::SIGNED) {
                (1, false) => _mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast())),
                (1, true) => _mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())),
                (2, false) => _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast())),
                (2, true) => _mm512_cvtepi16_epi32(_mm256_loadu_si256(from.cast())),
                _ => _mm512_loadu_si512(from.cast()),
            }
        }
    }

    #[inline(always)]
    unsafe fn read_words<const SIGNED: bool>(self, from: *const u8) -> __m512i {
        // SAFETY: `self` proves AVX-512, and the caller vouches for 32 bytes.
        unsafe {
            let bytes = _mm256_loadu_si256(from.cast());
            if SIGNED { _mm512_cvtepi8_epi16(bytes) } else { _mm512_cvtepu8_epi16(bytes) }
        }
    }

    #[inline(always)]
    unsafe fn read_to_pair(self, from: *const u8) -> __m512i {
        // SAFETY: `self` proves AVX-512, and the caller vouches for 16 bytes.
        unsafe { _mm512_zextsi128_si512(_mm_loadu_si128(from.cast())) }
    }

    #[inline(always)]
    fn pair_bytes<const HIGH: bool>(self, first: __m512i, second: __m512i) -> __m512i {
        // SAFETY: `self` proves AVX-512.
        unsafe { permute_and_shuffle(first, second, cast(const { [pairing(HIGH, 0, 4); 4] })) }
    }

    #[inline(always)]
    unsafe fn read_part<T: Code>(self, from: *const T, len: usize) -> __m512i {
        let mask = ((1_u32 << len) - 1) as __mmask16;
        // SAFETY: `self` proves AVX-512, the caller vouches for `len` numbers, and a masked load touches no others.
        unsafe {
            match (size_of::<T>(), T::SIGNED) {
                (1, false) => _mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(mask, from.cast())),
                (1, true) => _mm512_cvtepi8_epi32(_mm_maskz_loadu_epi8(mask, from.cast())),
                (2, false) => _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(mask, from.cast())),
                (2, true) => _mm512_cvtepi16_epi32(_mm256_maskz_loadu_epi16(mask, from.cast())),
                _ => _mm512_maskz_loadu_epi32(mask, from.cast()),
            }
        }
    }

    #[inline(always)]
    unsafe fn write_part(self, to: *mut u8, value: __m512i, len: usize) {
        // SAFETY: `self` proves AVX-512, the caller vouches for `len` bytes, and a masked store touches no others.
        unsafe { _mm512_mask_storeu_epi8(to.cast(), first_bytes(len), value) }
    }
}

#[inline(always)]
fn first_bytes(len: usize) -> __mmask64 {
    u64::MAX.unbounded_shr(64 - len as u32)
}

/// Gives each quarter of a register its four bytes of `first` and of `second`, then shuffles them. The compiler would
/// turn the intrinsics into more instructions.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn permute_and_shuffle(mut first: __m512i, second: __m512i, places: __m512i) -> __m512i {
    let fours = _mm512_setr_epi32(0, 16, 0, 0, 1, 17, 0, 0, 2, 18, 0, 0, 3, 19, 0, 0);
    // SAFETY: an AVX-512 instruction on registers alone.
    unsafe {
        std::arch::asm!(
            "vpermt2d {}, {}, {}",
            inout(zmm_reg) first, in(zmm_reg) fours, in(zmm_reg) second,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    _mm512_shuffle_epi8(first, places)
}

/// Reads the table as 128 words, and takes from each key's word the byte that its lowest bit names.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn look_up_bytes(table: &[u8; 256], keys: __m512i) -> __m512i {
    let [a, b, c, d]: [__m512i; 4] = cast(*table);
    // For keys in the low byte of each word. The result is there too.
    let find = |keys: __m512i| {
        let places = _mm512_srli_epi16::<1>(keys);
        let is_high = _mm512_test_epi16_mask(keys, _mm512_set1_epi16(128));
        let low = _mm512_permutex2var_epi16(a, places, b);
        let words = _mm512_mask_blend_epi16(is_high, low, _mm512_permutex2var_epi16(c, places, d));
        _mm512_srlv_epi16(words, _mm512_and_si512(_mm512_slli_epi16::<3>(keys), _mm512_set1_epi16(8)))
    };
    let odd = _mm512_slli_epi16::<8>(find(_mm512_srli_epi16::<8>(keys)));
    _mm512_or_si512(_mm512_and_si512(find(keys), _mm512_set1_epi16(0xff)), odd)
}

impl Floats for Register {
    float_methods! { on_register:
        mul_add(a, factor, addend) = _mm512_fmadd_ps(a, factor, addend);
        min(a, b) = _mm512_min_ps(a, b);
        max(a, b) = _mm512_max_ps(a, b);
        sqrt(a) = _mm512_sqrt_ps(a);
        floor(a) = _mm512_roundscale_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(a);
        round_ties_even(a) = _mm512_roundscale_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(a);
    }
}

operators! { Register, on_register:
    Add add(a, b) = _mm512_add_ps(a, b);
    Sub sub(a, b) = _mm512_sub_ps(a, b);
    Mul mul(a, b) = _mm512_mul_ps(a, b);
    Div div(a, b) = _mm512_div_ps(a, b);
}
