//! Dot products within each lane: of one float, two words or four bytes.

use super::{Floats, Portable, Simd};

/// Proof that the CPU has one such product.
pub(crate) trait LaneDot: Copy {
    type S: Simd;

    fn simd(self) -> Self::S;

    /// Adds to each lane of `sums` the dot product of what `x` and `weights` hold there.
    fn add(self, sums: Bits<Self>, x: Bits<Self>, weights: Bits<Self>) -> Bits<Self>;

    /// [`Simd::enter`], with this product's instructions too.
    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        self.simd().enter(kernel)
    }
}

pub(crate) type Bits<D> = <<D as LaneDot>::S as Simd>::I;

/// The sums are floats too.
#[derive(Clone, Copy)]
pub(crate) struct OneFloat<S>(pub S);

#[derive(Clone, Copy)]
pub(crate) struct TwoWords<S>(pub S);

/// The weights are signed. So is `x` on Arm, and nowhere else.
#[derive(Clone, Copy)]
pub(crate) struct FourBytes<S>(S);

impl<S: Simd> LaneDot for OneFloat<S> {
    type S = S;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn add(self, sums: S::I, x: S::I, weights: S::I) -> S::I {
        let simd = self.0;
        simd.bits_of(simd.float_of_bits(x).mul_add(simd.float_of_bits(weights), simd.float_of_bits(sums)))
    }
}

impl<S: Simd> LaneDot for TwoWords<S> {
    type S = S;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn add(self, sums: S::I, x: S::I, weights: S::I) -> S::I {
        self.0.add_pairs(sums, x, weights)
    }
}

impl FourBytes<Portable> {
    pub const PORTABLE: Self = Self(Portable);
}

impl LaneDot for FourBytes<Portable> {
    type S = Portable;

    #[inline(always)]
    fn simd(self) -> Portable {
        self.0
    }

    #[inline]
    fn add(self, mut sums: Bits<Self>, x: Bits<Self>, weights: Bits<Self>) -> Bits<Self> {
        for ((sum, x), weights) in sums.iter_mut().zip(x).zip(weights) {
            for shift in [0, 8, 16, 24] {
                *sum = sum.wrapping_add((x >> shift & 0xff) * i32::from((weights >> shift) as i8));
            }
        }
        sums
    }
}

/// Implements [`FourBytes`] for a kind of vector, on the instruction sets that have `$features`.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! four_bytes {
    ($simd:ident, $sets:pat, $features:literal, |$sums:ident, $x:ident, $weights:ident| $body:expr) => {
        impl FourBytes<super::$simd> {
            pub fn new(isa: crate::Isa) -> Option<Self> {
                use crate::InstructionSet::*;
                super::$simd::new(isa).filter(|_| matches!(isa.set(), $sets)).map(Self)
            }
        }

        impl LaneDot for FourBytes<super::$simd> {
            type S = super::$simd;

            #[inline(always)]
            fn simd(self) -> Self::S {
                self.0
            }

            #[inline(always)]
            fn add(self, $sums: Bits<Self>, $x: Bits<Self>, $weights: Bits<Self>) -> Bits<Self> {
                // SAFETY: `self` proves the features.
                unsafe { $body }
            }

            #[inline(always)]
            fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
                #[target_feature(enable = $features)]
                fn with_byte_dot<R>(kernel: impl FnOnce() -> R) -> R {
                    kernel()
                }
                // SAFETY: `self` proves the features.
                unsafe { with_byte_dot(kernel) }
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
four_bytes!(Avx2, AvxVnni, "avx2,fma,f16c,avxvnni", |sums, x, weights| {
    std::arch::x86_64::_mm256_dpbusd_avx_epi32(sums, x, weights)
});

#[cfg(target_arch = "x86_64")]
four_bytes!(Avx512, Avx512Vnni | Amx, "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni", |sums, x, weights| {
    std::arch::x86_64::_mm512_dpbusd_epi32(sums, x, weights)
});

/// [`TwoWords`] in VNNI's one instruction.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
pub(crate) struct FusedWords(pub FourBytes<super::Avx512>);

#[cfg(target_arch = "x86_64")]
impl LaneDot for FusedWords {
    type S = super::Avx512;

    #[inline(always)]
    fn simd(self) -> Self::S {
        self.0.simd()
    }

    #[inline(always)]
    fn add(self, sums: Bits<Self>, x: Bits<Self>, weights: Bits<Self>) -> Bits<Self> {
        // SAFETY: `self` proves the features.
        unsafe { vpdpwssd(sums, x, weights) }
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        self.0.enter(kernel)
    }
}

/// The compiler would split the intrinsic into a multiply and an addition.
#[cfg(target_arch = "x86_64")]
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn vpdpwssd(mut sums: Bits<FusedWords>, x: Bits<FusedWords>, weights: Bits<FusedWords>) -> Bits<FusedWords> {
    // SAFETY: an enabled instruction on registers alone.
    unsafe {
        std::arch::asm!(
            "vpdpwssd {}, {}, {}",
            inout(zmm_reg) sums, in(zmm_reg) x, in(zmm_reg) weights,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

#[cfg(target_arch = "aarch64")]
four_bytes!(Neon, NeonDot | NeonI8mm, "neon,dotprod", |sums, x, weights| {
    [sdot(sums[0], x[0], weights[0]), sdot(sums[1], x[1], weights[1])]
});

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::int32x4_t;

/// Stable Rust has no intrinsic for it.
#[cfg(target_arch = "aarch64")]
#[inline]
#[target_feature(enable = "neon,dotprod")]
pub(crate) fn sdot(mut sums: int32x4_t, x: int32x4_t, weights: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction is enabled, and works on registers alone.
    unsafe {
        std::arch::asm!(
            "sdot {sums:v}.4s, {x:v}.16b, {weights:v}.16b",
            sums = inout(vreg) sums, x = in(vreg) x, weights = in(vreg) weights,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}
