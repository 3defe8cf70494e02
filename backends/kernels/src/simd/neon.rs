//! Eight lanes in a pair of NEON registers, which one instruction loads and which keep two pipes busy.

use std::arch::aarch64::*;

use bytemuck::cast;

use super::{Code, Floats, Simd};
use crate::Isa;

/// Proof that this CPU has NEON.
#[derive(Clone, Copy)]
pub(crate) struct Neon(());

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Pair([float32x4_t; 2]);

type Ints = [int32x4_t; 2];

impl Neon {
    #[inline(always)]
    pub(crate) fn new(isa: Isa) -> Option<Self> {
        isa.has_neon().then_some(Self(()))
    }
}

/// `$body` for each register of a pair, with each name bound to its register, seen as the type that `$body` needs.
macro_rules! both {
    (($($pair:ident),*) $body:expr) => {
        [both!(@half 0, ($($pair),*) $body), both!(@half 1, ($($pair),*) $body)]
    };
    (@half $half:literal, ($($pair:ident),*) $body:expr) => {{
        $(let $pair = cast($pair[$half]);)*
        cast($body)
    }};
}

macro_rules! on_pair {
    (($($vector:ident),*) $body:expr) => {{
        $(let $vector = $vector.0;)*
        // SAFETY: a vector proves NEON.
        Self(unsafe { both!(($($vector),*) $body) })
    }};
}

impl Simd for Neon {
    type F = Pair;
    type I = Ints;
    type Mask = Ints;

    const LANES: usize = 8;
    const REGISTERS: usize = 16;

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    methods! {
        splat(value: f32) -> Pair = Pair([vdupq_n_f32(value); 2]);
        splat_int(value: i32) -> Ints = [vdupq_n_s32(value); 2];
        float_of_bits(bits: Ints) -> Pair = Pair(cast(bits));
        bits_of(values: Pair) -> Ints = cast(values.0);
        to_floats(ints: Ints) -> Pair = Pair(both!((ints) vcvtq_f32_s32(ints)));
        round_to_ints(values: Pair) -> Ints = [vcvtnq_s32_f32(values.0[0]), vcvtnq_s32_f32(values.0[1])];

        less(a: Pair, b: Pair) -> Ints = cast([vcltq_f32(a.0[0], b.0[0]), vcltq_f32(a.0[1], b.0[1])]);
        less_equal(a: Pair, b: Pair) -> Ints = cast([vcleq_f32(a.0[0], b.0[0]), vcleq_f32(a.0[1], b.0[1])]);
        equal(a: Pair, b: Pair) -> Ints = cast([vceqq_f32(a.0[0], b.0[0]), vceqq_f32(a.0[1], b.0[1])]);
        select(mask: Ints, chosen: Pair, otherwise: Pair) -> Pair = {
            let (Pair(chosen), Pair(otherwise)) = (chosen, otherwise);
            Pair(both!((mask, chosen, otherwise) vbslq_f32(mask, chosen, otherwise)))
        };

        and(a: Ints, b: Ints) -> Ints = both!((a, b) vandq_s32(a, b));
        or(a: Ints, b: Ints) -> Ints = both!((a, b) vorrq_s32(a, b));
        xor(a: Ints, b: Ints) -> Ints = both!((a, b) veorq_s32(a, b));
        add_ints(a: Ints, b: Ints) -> Ints = both!((a, b) vaddq_s32(a, b));
        sub_ints(a: Ints, b: Ints) -> Ints = both!((a, b) vsubq_s32(a, b));
        mul_ints(a: Ints, b: Ints) -> Ints = both!((a, b) vmulq_s32(a, b));
        shl_ints(a: Ints, bits: i32) -> Ints = both!((a) vshlq_s32(a, vdupq_n_s32(bits)));
        shr_ints(a: Ints, bits: i32) -> Ints = both!((a) vshlq_s32(a, vdupq_n_s32(-bits)));
        add_words(a: Ints, b: Ints) -> Ints = both!((a, b) vaddq_s16(a, b));
        sub_words(a: Ints, b: Ints) -> Ints = both!((a, b) vsubq_s16(a, b));
        shl_words(a: Ints, bits: i32) -> Ints = both!((a) vshlq_s16(a, vdupq_n_s16(bits as i16)));
        add_bytes(a: Ints, b: Ints) -> Ints = both!((a, b) vaddq_u8(a, b));
        min_bytes(a: Ints, b: Ints) -> Ints = both!((a, b) vminq_u8(a, b));
        add_pairs(sums: Ints, a: Ints, b: Ints) -> Ints = both!((sums, a, b) {
            vaddq_s32(sums, vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)))
        });

        narrow_to_words([a, b]: [Ints; 2]) -> Ints = cast([words(a), words(b)]);
        narrow_to_bytes([a, b, c, d]: [Ints; 4], offset: i16) -> Ints = {
            let offset = vdupq_n_s16(offset);
            let low = vqmovun_high_s16(vqmovun_s16(vqaddq_s16(words(a), offset)), vqaddq_s16(words(b), offset));
            let high = vqmovun_high_s16(vqmovun_s16(vqaddq_s16(words(c), offset)), vqaddq_s16(words(d), offset));
            cast([low, high])
        };

        unzip(a: Ints, b: Ints) -> [Ints; 2] =
            [[vuzp1q_s32(a[0], a[1]), vuzp1q_s32(b[0], b[1])], [vuzp2q_s32(a[0], a[1]), vuzp2q_s32(b[0], b[1])]];

        // A key beyond a quarter of the table leaves what the earlier quarters found.
        look_up_bytes(table: &[u8; 256], keys: Ints) -> Ints = both!((keys) {
            let mut found = vqtbl4q_u8(vld1q_u8_x4(table.as_ptr()), keys);
            for first in [64, 128, 192] {
                let quarter = vld1q_u8_x4(table[usize::from(first)..].as_ptr());
                found = vqtbx4q_u8(found, quarter, vsubq_u8(keys, vdupq_n_u8(first)));
            }
            found
        });

        // Stable Rust has no intrinsic for `fcvtl`.
        load_halves(values: &[half::f16]) -> Pair = {
            let halves = cast::<[half::f16; 8], uint16x8_t>(*values.first_chunk().expect("a whole vector"));
            let (low, high);
            std::arch::asm!(
                "fcvtl {low:v}.4s, {halves:v}.4h",
                "fcvtl2 {high:v}.4s, {halves:v}.8h",
                low = out(vreg) low, high = lateout(vreg) high, halves = in(vreg) halves,
                options(pure, nomem, nostack, preserves_flags),
            );
            Pair([low, high])
        };
    }

    #[inline(always)]
    unsafe fn read<T: Code>(self, from: *const T) -> Ints {
        // SAFETY: `self` proves NEON, and the caller vouches for eight numbers.
        unsafe {
            let words: int16x8_t = match (size_of::<T>(), T::SIGNED) {
                (1, false) => cast(vmovl_u8(vld1_u8(from.cast()))),
                (1, true) => vmovl_s8(vld1_s8(from.cast())),
                (2, _) => from.cast::<int16x8_t>().read_unaligned(),
                _ => return from.cast::<Ints>().read_unaligned(),
            };
            if T::SIGNED {
                [vmovl_s16(vget_low_s16(words)), vmovl_high_s16(words)]
            } else {
                cast([vmovl_u16(vget_low_u16(cast(words))), vmovl_high_u16(cast(words))])
            }
        }
    }

    #[inline(always)]
    unsafe fn read_words<const SIGNED: bool>(self, from: *const u8) -> Ints {
        // SAFETY: `self` proves NEON, and the caller vouches for 16 bytes.
        unsafe {
            let bytes = vld1q_u8(from);
            if SIGNED {
                cast([vmovl_s8(vget_low_s8(cast(bytes))), vmovl_high_s8(cast(bytes))])
            } else {
                cast([vmovl_u8(vget_low_u8(bytes)), vmovl_high_u8(bytes)])
            }
        }
    }
}

#[inline]
#[target_feature(enable = "neon")]
fn words([low, high]: Ints) -> int16x8_t {
    vqmovn_high_s32(vqmovn_s32(low), high)
}

impl Floats for Pair {
    float_methods! { on_pair:
        mul_add(a, factor, addend) = vfmaq_f32(addend, a, factor);
        // `fmin` and `fmax` would give NaN for either operand.
        min(a, b) = vbslq_f32(vcltq_f32(a, b), a, b);
        max(a, b) = vbslq_f32(vcgtq_f32(a, b), a, b);
        sqrt(a) = vsqrtq_f32(a);
        floor(a) = vrndmq_f32(a);
        round_ties_even(a) = vrndnq_f32(a);
        clamp(a, low, high) = vminq_f32(vmaxq_f32(a, low), high);
    }
}

operators! { Pair, on_pair:
    Add add(a, b) = vaddq_f32(a, b);
    Sub sub(a, b) = vsubq_f32(a, b);
    Mul mul(a, b) = vmulq_f32(a, b);
    Div div(a, b) = vdivq_f32(a, b);
}
