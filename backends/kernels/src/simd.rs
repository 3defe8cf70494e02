//! Vectors as wide as the instruction set has them, so that a kernel is written once for every CPU.
//!
//! Write `#[inline(always)] fn kernel<S: Simd>(simd: S, ..)` and call it with `dispatch!(isa, kernel(..))`. Everything
//! that it calls must be `#[inline(always)]` too, closures included, or go through [`Simd::enter`] again. Plain loops in
//! it are vectorized for the same instruction set.
#![allow(unsafe_code)]

/// Implements methods of [`Simd`] whose body is one expression.
macro_rules! methods {
    ($($name:ident($($argument:tt: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` proves the instruction set, and the bodies read only within their slices.
            unsafe { $body }
        }
    )*};
}

/// Implements methods of [`Floats`]. The macro `$each` applies a body to the parts that its vectors are made of.
macro_rules! float_methods {
    ($each:ident: $($name:ident($this:ident $(, $other:ident)*) = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self $(, $other: Self)*) -> Self {
            let $this = self;
            $each!(($this $(, $other)*) $body)
        }
    )*};
}

/// The same for the arithmetic operators.
macro_rules! operators {
    ($vector:ty, $each:ident: $($operator:ident $name:ident($a:ident, $b:ident) = $body:expr;)*) => {$(
        impl std::ops::$operator for $vector {
            type Output = Self;

            float_methods!($each: $name($a, $b) = $body;);
        }
    )*};
}

/// An `$each` for vectors that are one register.
#[cfg(target_arch = "x86_64")]
macro_rules! on_register {
    (($($vector:ident),*) $body:expr) => {{
        $(let $vector = $vector.0;)*
        // SAFETY: a vector proves its instruction set.
        Self(unsafe { $body })
    }};
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub(crate) mod lane_dot;
pub(crate) mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
pub(crate) mod square;

use std::ops::{Add, Div, Mul, Sub};

use bytemuck::{Pod, Zeroable, bytes_of};

#[cfg(target_arch = "x86_64")]
pub(crate) use {avx2::Avx2, avx512::Avx512};

#[cfg(target_arch = "aarch64")]
pub(crate) use neon::Neon;
pub(crate) use portable::Portable;

/// The lanes of the widest vector, which every other's divide. Data that is packed for any set comes in such lines.
pub(crate) const MAX_LANES: usize = 16;

/// A number that can be read into a lane: a code of 8 or 16 bits, or any 32 bits.
pub(crate) trait Code: Pod {
    const SIGNED: bool;
}

macro_rules! codes {
    ($($code:ty: $signed:literal),*) => {$(
        impl Code for $code {
            const SIGNED: bool = $signed;
        }
    )*};
}
codes!(u8: false, i8: true, u16: false, i16: true, i32: true, f32: true);

/// Proof that the CPU can run a kind of vector, and the only way to make one.
///
/// Integer arithmetic wraps. Methods call the parts of 32, 16 and 8 bits `ints`, `words` and `bytes`.
pub(crate) trait Simd: Copy {
    /// Laid out as `[f32; LANES]`.
    type F: Floats;
    /// Laid out as `[i32; LANES]`.
    type I: Pod;
    /// A choice for each lane.
    type Mask: Copy;

    const LANES: usize;
    /// How many vectors the registers hold, which sets the size of a tile.
    const REGISTERS: usize;

    /// Calls `kernel`, which must be `#[inline(always)]`, in a function of its own that may use these instructions.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::F;
    fn splat_int(self, value: i32) -> Self::I;
    fn float_of_bits(self, bits: Self::I) -> Self::F;
    fn bits_of(self, values: Self::F) -> Self::I;
    fn to_floats(self, ints: Self::I) -> Self::F;
    /// Rounds ties to even. A value from 2²¹ to 2³¹ in size gives some integer in that range, of its sign.
    fn round_to_ints(self, values: Self::F) -> Self::I;

    fn less(self, a: Self::F, b: Self::F) -> Self::Mask;
    fn less_equal(self, a: Self::F, b: Self::F) -> Self::Mask;
    fn equal(self, a: Self::F, b: Self::F) -> Self::Mask;
    fn select(self, mask: Self::Mask, chosen: Self::F, otherwise: Self::F) -> Self::F;

    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn or(self, a: Self::I, b: Self::I) -> Self::I;
    fn xor(self, a: Self::I, b: Self::I) -> Self::I;
    fn add_ints(self, a: Self::I, b: Self::I) -> Self::I;
    fn sub_ints(self, a: Self::I, b: Self::I) -> Self::I;
    fn mul_ints(self, a: Self::I, b: Self::I) -> Self::I;
    fn shl_ints(self, a: Self::I, bits: i32) -> Self::I;
    /// Keeps the sign.
    fn shr_ints(self, a: Self::I, bits: i32) -> Self::I;
    fn add_words(self, a: Self::I, b: Self::I) -> Self::I;
    fn sub_words(self, a: Self::I, b: Self::I) -> Self::I;
    fn shl_words(self, a: Self::I, bits: i32) -> Self::I;
    fn add_bytes(self, a: Self::I, b: Self::I) -> Self::I;
    /// Of unsigned bytes.
    fn min_bytes(self, a: Self::I, b: Self::I) -> Self::I;

    /// Adds to each lane the two products of its signed words in `a` and `b`.
    fn add_pairs(self, sums: Self::I, a: Self::I, b: Self::I) -> Self::I;

    /// The ints in order, each saturated to a signed word.
    fn narrow_to_words(self, ints: [Self::I; 2]) -> Self::I;
    /// The ints in order, each saturated to a word, moved by `offset` with saturation, and saturated to 0..=255.
    fn narrow_to_bytes(self, ints: [Self::I; 4], offset: i16) -> Self::I;

    /// The even lanes of `a` and then of `b`, and likewise the odd lanes.
    fn unzip(self, a: Self::I, b: Self::I) -> [Self::I; 2];

    /// The table's entry for each byte.
    fn look_up_bytes(self, table: &[u8; 256], keys: Self::I) -> Self::I;

    /// Widens `LANES` numbers to a lane each.
    ///
    /// # Safety
    /// They must be readable. No method here needs any alignment.
    unsafe fn read<T: Code>(self, from: *const T) -> Self::I;

    /// Widens `2 * LANES` bytes to words.
    ///
    /// # Safety
    /// They must be readable.
    unsafe fn read_words<const SIGNED: bool>(self, from: *const u8) -> Self::I;

    /// Reads `LANES` bytes into whichever places [`Self::pair_bytes`] takes them from.
    ///
    /// # Safety
    /// They must be readable.
    #[inline(always)]
    unsafe fn read_to_pair(self, from: *const u8) -> Self::I {
        // SAFETY: the caller's promise.
        unsafe { self.read(from) }
    }

    /// Makes each lane's two words from its byte in `first` and in `second`: their high bytes if `HIGH`, else their low.
    #[inline(always)]
    fn pair_bytes<const HIGH: bool>(self, first: Self::I, second: Self::I) -> Self::I {
        let words = self.or(first, self.shl_ints(second, 16));
        if HIGH { self.shl_words(words, 8) } else { words }
    }

    /// Each of 16 bytes, in both halves of a word.
    #[inline(always)]
    fn repeat_bytes(self, bytes: [u8; 16]) -> [u16; 16] {
        bytes.map(|byte| u16::from_ne_bytes([byte; 2]))
    }

    /// Widens the first `LANES` of `values`.
    fn load_halves(self, values: &[half::f16]) -> Self::F;

    /// Like [`Self::read`] for `len` numbers, up to `LANES`. The other lanes are 0.
    ///
    /// # Safety
    /// `len` numbers must be readable.
    #[inline(always)]
    unsafe fn read_part<T: Code>(self, from: *const T, len: usize) -> Self::I {
        // SAFETY: the caller's promise.
        unsafe { read_part_by_copy(self, from, len) }
    }

    /// Writes the first `len` bytes of `value`, up to `4 * LANES`.
    ///
    /// # Safety
    /// They must be writable.
    #[inline(always)]
    unsafe fn write_part(self, to: *mut u8, value: Self::I, len: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            if len == size_of::<Self::I>() {
                to.cast::<Self::I>().write_unaligned(value);
            } else {
                copy_short(bytes_of(&value).as_ptr(), to, len);
            }
        }
    }

    /// Widens the first `LANES` of `values`.
    #[inline(always)]
    fn load_ints<T: Code>(self, values: &[T]) -> Self::I {
        // SAFETY: the slice has them.
        unsafe { self.read(values[..Self::LANES].as_ptr()) }
    }

    /// Widens the first `2 * LANES` of `bytes` to words, without a sign.
    #[inline(always)]
    fn load_words(self, bytes: &[u8]) -> Self::I {
        // SAFETY: the slice has them.
        unsafe { self.read_words::<false>(bytes[..2 * Self::LANES].as_ptr()) }
    }

    /// Widens as many of `values` as there are, up to `LANES`. The other lanes are 0.
    #[inline(always)]
    fn load_ints_part<T: Code>(self, values: &[T]) -> Self::I {
        // SAFETY: the slice has them.
        unsafe { self.read_part(values.as_ptr(), values.len().min(Self::LANES)) }
    }

    /// As many of `bytes` as there are, up to `4 * LANES`, side by side. The others are 0.
    #[inline(always)]
    fn load_bytes_part(self, bytes: &[u8]) -> Self::I {
        if let Some(whole) = bytes.get(..size_of::<Self::I>()) {
            return bytemuck::pod_read_unaligned(whole);
        }
        let mut vector = Self::I::zeroed();
        // SAFETY: there are fewer bytes than a vector has.
        unsafe { copy_short(bytes.as_ptr(), (&raw mut vector).cast(), bytes.len()) };
        vector
    }

    /// Fills as much of `out` as a vector does.
    #[inline(always)]
    fn store_ints_part<T: Pod>(self, value: Self::I, out: &mut [T]) {
        // SAFETY: the slice has these bytes.
        unsafe { self.write_part(out.as_mut_ptr().cast(), value, size_of_val(out).min(size_of::<Self::I>())) }
    }

    /// The first `LANES` of `values`.
    #[inline(always)]
    fn load(self, values: &[f32]) -> Self::F {
        self.float_of_bits(self.load_ints(values))
    }

    /// As many of `values` as there are, up to `LANES`. The other lanes are 0.
    #[inline(always)]
    fn load_part(self, values: &[f32]) -> Self::F {
        self.float_of_bits(self.load_ints_part(values))
    }

    /// Fills as much of `out` as a vector does.
    #[inline(always)]
    fn store_part(self, values: Self::F, out: &mut [f32]) {
        self.store_ints_part(self.bits_of(values), out);
    }

    /// Chooses the first `len` lanes.
    #[inline(always)]
    fn first_lanes(self, len: usize) -> Self::Mask {
        const PLACES: [f32; MAX_LANES] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
        self.less(self.load(&PLACES), self.splat(len.min(MAX_LANES) as u8 as f32))
    }

    #[inline(always)]
    fn abs(self, values: Self::F) -> Self::F {
        self.float_of_bits(self.and(self.bits_of(values), self.splat_int(i32::MAX)))
    }

    /// Flips the sign of `values` where that of `signs` is set.
    #[inline(always)]
    fn times_sign(self, values: Self::F, signs: Self::F) -> Self::F {
        self.float_of_bits(self.xor(self.bits_of(values), self.and(self.bits_of(signs), self.splat_int(i32::MIN))))
    }

    #[inline(always)]
    fn nan_to_zero(self, values: Self::F) -> Self::F {
        self.select(self.equal(values, values), values, self.splat(0.0))
    }

    /// Rounds values below 2²² in size to whole numbers, ties to even. None becomes −0.
    #[inline(always)]
    fn round_small(self, values: Self::F) -> Self::F {
        values + self.splat(ROUNDER) - self.splat(ROUNDER)
    }
}

/// A vector of floats.
pub(crate) trait Floats:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    /// `self * factor + addend`, fused where that is fast. Not for integer operators, whose bits are fixed.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// `self` where it is less, else `other`, even if that is NaN.
    fn min(self, other: Self) -> Self;
    /// `self` where it is greater, else `other`, even if that is NaN.
    fn max(self, other: Self) -> Self;
    fn sqrt(self) -> Self;
    fn floor(self) -> Self;
    fn round_ties_even(self) -> Self;

    /// Holds each lane between the bounds. NaN stays NaN.
    #[inline(always)]
    fn clamp(self, low: Self, high: Self) -> Self {
        high.min(low.max(self))
    }

    /// Writes the first `LANES` of `out`.
    #[inline(always)]
    fn store(self, out: &mut [f32]) {
        // SAFETY: the slice has room, and a vector is laid out as floats.
        unsafe { out[..size_of::<Self>() / 4].as_mut_ptr().cast::<Self>().write_unaligned(self) }
    }

    /// Merges all lanes into one, half against half.
    #[inline(always)]
    fn fold(self, merge: impl Fn(f32, f32) -> f32) -> f32 {
        let mut lanes = [0.0; MAX_LANES];
        self.store(&mut lanes);
        for half in [8, 4, 2, 1] {
            if half < size_of::<Self>() / 4 {
                for lane in 0..half {
                    lanes[lane] = merge(lanes[lane], lanes[lane + half]);
                }
            }
        }
        lanes[0]
    }
}

/// The byte shuffle of [`Simd::pair_bytes`] for 128 bits that have four bytes at `first` and four at `second`.
#[cfg(target_arch = "x86_64")]
const fn pairing(high: bool, first: u8, second: u8) -> [[u8; 2]; 8] {
    const ZERO: u8 = 0x80;
    let (mut words, mut word) = ([[ZERO; 2]; 8], 0);
    while word < 8 {
        words[word][high as usize] = word as u8 / 2 + if word % 2 == 0 { first } else { second };
        word += 1;
    }
    words
}

/// [`Simd::read_part`] where there is no masked load.
#[inline(always)]
unsafe fn read_part_by_copy<S: Simd, T: Code>(simd: S, from: *const T, len: usize) -> S::I {
    // SAFETY: the caller vouches for `len` numbers, and the copy has a whole vector.
    unsafe {
        if len == S::LANES {
            return simd.read(from);
        }
        let mut copy = <[T; MAX_LANES]>::zeroed();
        copy_short(from.cast(), copy.as_mut_ptr().cast(), len * size_of::<T>());
        simd.read(copy.as_ptr())
    }
}

/// Copies up to 64 bytes as two pieces that may overlap, without a call to `memcpy`.
#[inline(always)]
unsafe fn copy_short(from: *const u8, to: *mut u8, len: usize) {
    macro_rules! by_pieces_of {
        ($($piece:literal),*) => {$(
            if len >= $piece {
                // SAFETY: both pieces lie within `len`, which the caller vouches for.
                unsafe {
                    to.copy_from_nonoverlapping(from, $piece);
                    return to.add(len - $piece).copy_from_nonoverlapping(from.add(len - $piece), $piece);
                }
            }
        )*};
    }
    by_pieces_of!(32, 16, 8, 4, 2, 1);
}

/// Calls `kernel(simd, arguments..)`, compiled for the widest vectors that `isa` allows.
///
/// `dispatch!(narrow isa, ..)` leaves out AVX-512, for loops that are too short or too bound by memory to gain from it.
macro_rules! dispatch {
    (narrow $isa:expr, $($call:tt)*) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            isa if isa.has_avx2() => $crate::simd::dispatch!(@on $crate::simd::Avx2::new(isa), $($call)*),
            #[cfg(target_arch = "aarch64")]
            isa if isa.has_neon() => $crate::simd::dispatch!(@on $crate::simd::Neon::new(isa), $($call)*),
            _ => $crate::simd::dispatch!(@on Some($crate::simd::Portable), $($call)*),
        }
    };
    (@on $proof:expr, $kernel:ident $(::<$($generic:tt),*>)? ($($argument:expr),* $(,)?)) => {{
        let simd = $proof.expect("the set was checked");
        $crate::simd::Simd::enter(simd, #[inline(always)] || $kernel $(::<_, $($generic),*>)? (simd, $($argument),*))
    }};
    ($isa:expr, $($call:tt)*) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            isa if isa.has_avx512() => $crate::simd::dispatch!(@on $crate::simd::Avx512::new(isa), $($call)*),
            isa => $crate::simd::dispatch!(narrow isa, $($call)*),
        }
    };
}
pub(crate) use dispatch;

/// Fills the floats `$out` with `$body`, in which each name stands for a vector of the slice of that name.
///
/// With `in place`, the name of `$out` stands for what it held.
macro_rules! map_lanes {
    ($simd:ident: $S:ty, in place $out:ident, |$($name:ident),*| $body:expr) => {
        $crate::simd::map_lanes!(@loop $simd: $S, $out, [$out] [$($name)*] $body)
    };
    ($simd:ident: $S:ty, $out:ident, |$($name:ident),*| $body:expr) => {
        $crate::simd::map_lanes!(@loop $simd: $S, $out, [] [$($name)*] $body)
    };
    (@loop $simd:ident: $S:ty, $out:ident, [$($own:ident)?] [$($name:ident)*] $body:expr) => {{
        let len = $out.len();
        $(let $name = &$name[..len];)*
        let mut at = 0;
        // Portable code is so long that it has only the second loop.
        let is_split = <$S>::REGISTERS >= 16;
        while is_split && len - at >= <$S>::LANES {
            let result = {
                $(let $own = $simd.load(&$own[at..]);)?
                $(let $name = $simd.load(&$name[at..]);)*
                $body
            };
            $crate::simd::Floats::store(result, &mut $out[at..]);
            at += <$S>::LANES;
        }
        while at < len {
            let result = {
                $(let $own = $simd.load_part(&$own[at..]);)?
                $(let $name = $simd.load_part(&$name[at..]);)*
                $body
            };
            $simd.store_part(result, &mut $out[at..]);
            at = if is_split { len } else { at + <$S>::LANES };
        }
    }};
}
pub(crate) use map_lanes;

pub(crate) const CACHE_LINE: usize = 64;

/// Asks for a cache line to be brought to the second-level cache. The address need not be valid.
#[inline(always)]
pub(crate) fn prefetch<T>(at: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(at.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) at, options(nostack, readonly, preserves_flags));
    }
    let _ = at;
}

/// [`prefetch`] for the lines of `len` floats.
#[inline(always)]
pub(crate) fn prefetch_floats(first: *const f32, len: usize) {
    for at in (0..len).step_by(CACHE_LINE / size_of::<f32>()) {
        prefetch(first.wrapping_add(at));
    }
}

/// Hides where `value` came from. The compiler then addresses rows from one pointer, not with an addition for each.
#[inline(always)]
pub(crate) fn opaque(value: usize) -> usize {
    #[cfg(target_arch = "x86_64")]
    let value = {
        let mut value = value;
        // SAFETY: there is no instruction.
        unsafe { std::arch::asm!("/* {} */", inout(reg) value, options(pure, nomem, nostack, preserves_flags)) };
        value
    };
    value
}

/// Adding this to a float below 2²² in size leaves its nearest integer, ties to even, in the low bits.
pub(crate) const ROUNDER: f32 = 12_582_912.0;

/// `value.round_ties_even() as i32` for values below 2²² in size, in a form that vectorizes on every CPU.
#[inline(always)]
pub(crate) fn round_small(value: f32) -> i32 {
    (value + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32
}

/// Holds `value` between the bounds in two instructions. NaN stays NaN.
#[inline(always)]
pub(crate) fn clamp(value: f32, low: f32, high: f32) -> f32 {
    let value = if low > value { low } else { value };
    if high < value { high } else { value }
}
