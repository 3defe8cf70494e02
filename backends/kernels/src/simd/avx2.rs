//! Eight lanes in an AVX2 register.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Code, Floats, Simd, pairing, read_part_by_copy};
use crate::Isa;

/// Proof that this CPU has AVX2, FMA and F16C.
#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

/// Only an [`Avx2`] makes one, so it is the same proof.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Register(__m256);

impl Avx2 {
    #[inline(always)]
    pub(crate) fn new(isa: Isa) -> Option<Self> {
        isa.has_avx2().then_some(Self(()))
    }
}

impl Simd for Avx2 {
    type F = Register;
    type I = __m256i;
    type Mask = __m256;

    const LANES: usize = 8;
    const REGISTERS: usize = 16;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn with_avx2<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` proves the features.
        unsafe { with_avx2(kernel) }
    }

    methods! {
        splat(value: f32) -> Register = Register(_mm256_set1_ps(value));
        splat_int(value: i32) -> __m256i = _mm256_set1_epi32(value);
        float_of_bits(bits: __m256i) -> Register = Register(_mm256_castsi256_ps(bits));
        bits_of(values: Register) -> __m256i = _mm256_castps_si256(values.0);
        to_floats(ints: __m256i) -> Register = Register(_mm256_cvtepi32_ps(ints));
        round_to_ints(values: Register) -> __m256i = _mm256_cvtps_epi32(values.0);

        less(a: Register, b: Register) -> __m256 = _mm256_cmp_ps::<_CMP_LT_OQ>(a.0, b.0);
        less_equal(a: Register, b: Register) -> __m256 = _mm256_cmp_ps::<_CMP_LE_OQ>(a.0, b.0);
        equal(a: Register, b: Register) -> __m256 = _mm256_cmp_ps::<_CMP_EQ_OQ>(a.0, b.0);
        select(mask: __m256, chosen: Register, otherwise: Register) -> Register =
            Register(_mm256_blendv_ps(otherwise.0, chosen.0, mask));

        and(a: __m256i, b: __m256i) -> __m256i = _mm256_and_si256(a, b);
        or(a: __m256i, b: __m256i) -> __m256i = _mm256_or_si256(a, b);
        xor(a: __m256i, b: __m256i) -> __m256i = _mm256_xor_si256(a, b);
        add_ints(a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi32(a, b);
        sub_ints(a: __m256i, b: __m256i) -> __m256i = _mm256_sub_epi32(a, b);
        mul_ints(a: __m256i, b: __m256i) -> __m256i = _mm256_mullo_epi32(a, b);
        shl_ints(a: __m256i, bits: i32) -> __m256i = _mm256_sll_epi32(a, _mm_cvtsi32_si128(bits));
        shr_ints(a: __m256i, bits: i32) -> __m256i = _mm256_sra_epi32(a, _mm_cvtsi32_si128(bits));
        add_words(a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi16(a, b);
        sub_words(a: __m256i, b: __m256i) -> __m256i = _mm256_sub_epi16(a, b);
        shl_words(a: __m256i, bits: i32) -> __m256i = _mm256_sll_epi16(a, _mm_cvtsi32_si128(bits));
        add_bytes(a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi8(a, b);
        min_bytes(a: __m256i, b: __m256i) -> __m256i = _mm256_min_epu8(a, b);
        add_pairs(sums: __m256i, a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi32(sums, _mm256_madd_epi16(a, b));

        // Packing works within each half of a register, so a permutation has to restore the order.
        narrow_to_words([a, b]: [__m256i; 2]) -> __m256i = _mm256_permute4x64_epi64::<0xd8>(_mm256_packs_epi32(a, b));
        narrow_to_bytes([a, b, c, d]: [__m256i; 4], offset: i16) -> __m256i = {
            let low = _mm256_adds_epi16(_mm256_packs_epi32(a, b), _mm256_set1_epi16(offset));
            let high = _mm256_adds_epi16(_mm256_packs_epi32(c, d), _mm256_set1_epi16(offset));
            _mm256_permutevar8x32_epi32(_mm256_packus_epi16(low, high), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))
        };

        unzip(a: __m256i, b: __m256i) -> [__m256i; 2] = {
            let even = _mm256_shuffle_ps::<0x88>(cast(a), cast(b));
            let odd = _mm256_shuffle_ps::<0xdd>(cast(a), cast(b));
            [_mm256_permute4x64_epi64::<0xd8>(cast(even)), _mm256_permute4x64_epi64::<0xd8>(cast(odd))]
        };

        look_up_bytes(table: &[u8; 256], keys: __m256i) -> __m256i = look_up_bytes(table, keys);
        repeat_bytes(bytes: [u8; 16]) -> [u16; 16] = {
            let twice: [u64; 4] =
                [0x0303_0202_0101_0000, 0x0707_0606_0505_0404, 0x0b0b_0a0a_0909_0808, 0x0f0f_0e0e_0d0d_0c0c];
            cast(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(bytes)), cast(twice)))
        };
        load_halves(values: &[half::f16]) -> Register =
            Register(_mm256_cvtph_ps(cast::<[half::f16; 8], _>(*values.first_chunk().expect("a whole vector"))));
    }

    #[inline(always)]
    unsafe fn read<T: Code>(self, from: *const T) -> __m256i {
        // SAFETY: `self` proves AVX2, and the caller vouches for eight numbers.
        unsafe {
            match (size_of::<T>(), T::SIGNED) {
                (1, false) => _mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast())),
                (1, true) => _mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast())),
                (2, false) => _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast())),
                (2, true) => _mm256_cvtepi16_epi32(_mm_loadu_si128(from.cast())),
                _ => _mm256_loadu_si256(from.cast()),
            }
        }
    }

    #[inline(always)]
    unsafe fn read_words<const SIGNED: bool>(self, from: *const u8) -> __m256i {
        // SAFETY: `self` proves AVX2, and the caller vouches for 16 bytes.
        unsafe {
            let bytes = _mm_loadu_si128(from.cast());
            if SIGNED { _mm256_cvtepi8_epi16(bytes) } else { _mm256_cvtepu8_epi16(bytes) }
        }
    }

    #[inline(always)]
    unsafe fn read_to_pair(self, from: *const u8) -> __m256i {
        // SAFETY: `self` proves AVX2, and the caller vouches for eight bytes.
        unsafe { _mm256_set1_epi64x(from.cast::<i64>().read_unaligned()) }
    }

    #[inline(always)]
    fn pair_bytes<const HIGH: bool>(self, first: __m256i, second: __m256i) -> __m256i {
        // SAFETY: `self` proves AVX2.
        unsafe { blend_and_shuffle(first, second, cast(const { [pairing(HIGH, 0, 8), pairing(HIGH, 4, 12)] })) }
    }

    #[inline(always)]
    unsafe fn read_part<T: Code>(self, from: *const T, len: usize) -> __m256i {
        // SAFETY: `self` proves AVX2, the caller vouches for `len` numbers, and a masked load touches no others.
        unsafe {
            if size_of::<T>() < 4 {
                return read_part_by_copy(self, from, len);
            }
            let mask = _mm256_cmpgt_epi32(_mm256_set1_epi32(len as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
            _mm256_maskload_epi32(from.cast(), mask)
        }
    }
}

/// The compiler would turn the intrinsics into slower shuffles.
#[inline]
#[target_feature(enable = "avx2")]
fn blend_and_shuffle(first: __m256i, second: __m256i, places: __m256i) -> __m256i {
    let both;
    // SAFETY: an AVX2 instruction on registers alone.
    unsafe {
        std::arch::asm!(
            "vpblendd {}, {}, {}, 0xcc",
            lateout(ymm_reg) both, in(ymm_reg) first, in(ymm_reg) second,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    _mm256_shuffle_epi8(both, places)
}

/// Looks the keys up in each sixteenth of the table, and picks by their high bits.
#[inline]
#[target_feature(enable = "avx2")]
fn look_up_bytes(table: &[u8; 256], keys: __m256i) -> __m256i {
    let table: &[[u8; 16]; 16] = bytemuck::cast_ref(table);
    // A shuffle gives 0 where the top bit is set, so each key finds itself in only one half of the table.
    let halves = [keys, _mm256_xor_si256(keys, _mm256_set1_epi8(i8::MIN))];
    let find = |part: usize| _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(table[part])), halves[part / 8]);
    let bits = [_mm256_slli_epi16::<3>(keys), _mm256_slli_epi16::<2>(keys), _mm256_slli_epi16::<1>(keys)];
    let one = |part: usize| _mm256_or_si256(find(part), find(part + 8));
    let two = |part: usize| _mm256_blendv_epi8(one(part), one(part + 1), bits[0]);
    let four = |part: usize| _mm256_blendv_epi8(two(part), two(part + 2), bits[1]);
    _mm256_blendv_epi8(four(0), four(4), bits[2])
}

impl Floats for Register {
    float_methods! { on_register:
        mul_add(a, factor, addend) = _mm256_fmadd_ps(a, factor, addend);
        min(a, b) = _mm256_min_ps(a, b);
        max(a, b) = _mm256_max_ps(a, b);
        sqrt(a) = _mm256_sqrt_ps(a);
        floor(a) = _mm256_floor_ps(a);
        round_ties_even(a) = _mm256_round_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(a);
    }
}

operators! { Register, on_register:
    Add add(a, b) = _mm256_add_ps(a, b);
    Sub sub(a, b) = _mm256_sub_ps(a, b);
    Mul mul(a, b) = _mm256_mul_ps(a, b);
    Div div(a, b) = _mm256_div_ps(a, b);
}
