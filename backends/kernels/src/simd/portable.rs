//! Sixteen lanes in an array, so that the widest form of each kernel can be tested on any CPU.

use bytemuck::{Pod, cast};

use super::{Code, Floats, Simd, clamp, read_part_by_copy, round_small};

const LANES: usize = 16;

#[derive(Clone, Copy)]
pub(crate) struct Portable;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Array([f32; LANES]);

type Ints = [i32; LANES];

/// Like `array::from_fn`, which takes the compiler much longer to see through.
#[inline(always)]
fn lanes<T: Pod, const N: usize>(lane: impl Fn(usize) -> T) -> [T; N] {
    let mut all = [T::zeroed(); N];
    let mut at = 0;
    while at < N {
        all[at] = lane(at);
        at += 1;
    }
    all
}

/// Applies `apply` to the `N` parts of type `T`.
#[inline(always)]
fn zip<T: Pod, const N: usize>(a: Ints, b: Ints, apply: impl Fn(T, T) -> T) -> Ints {
    let [a, b]: [[T; N]; 2] = cast([a, b]);
    cast(lanes::<T, N>(|at| apply(a[at], b[at])))
}

macro_rules! on_lanes {
    (($($vector:ident),*) $body:expr) => {
        Self(lanes(|lane| {
            $(let $vector = $vector.0[lane];)*
            $body
        }))
    };
}

#[inline(always)]
fn to_word(value: i32) -> i16 {
    value.clamp(i16::MIN.into(), i16::MAX.into()) as i16
}

impl Simd for Portable {
    type F = Array;
    type I = Ints;
    type Mask = Ints;

    const LANES: usize = LANES;
    /// With 16 registers of 128 bits.
    const REGISTERS: usize = 4;

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    methods! {
        splat(value: f32) -> Array = Array([value; LANES]);
        splat_int(value: i32) -> Ints = [value; LANES];
        float_of_bits(bits: Ints) -> Array = Array(cast(bits));
        bits_of(values: Array) -> Ints = cast(values.0);
        to_floats(ints: Ints) -> Array = Array(lanes(|at| ints[at] as f32));
        round_to_ints(values: Array) -> Ints = lanes(|at| round_small(clamp(values.0[at], -2_097_152.0, 2_097_152.0)));

        less(a: Array, b: Array) -> Ints = lanes(|at| -i32::from(a.0[at] < b.0[at]));
        less_equal(a: Array, b: Array) -> Ints = lanes(|at| -i32::from(a.0[at] <= b.0[at]));
        equal(a: Array, b: Array) -> Ints = lanes(|at| -i32::from(a.0[at] == b.0[at]));
        select(mask: Ints, chosen: Array, otherwise: Array) -> Array =
            Array(lanes(|at| if mask[at] != 0 { chosen.0[at] } else { otherwise.0[at] }));

        and(a: Ints, b: Ints) -> Ints = lanes(|at| a[at] & b[at]);
        or(a: Ints, b: Ints) -> Ints = lanes(|at| a[at] | b[at]);
        xor(a: Ints, b: Ints) -> Ints = lanes(|at| a[at] ^ b[at]);
        add_ints(a: Ints, b: Ints) -> Ints = lanes(|at| a[at].wrapping_add(b[at]));
        sub_ints(a: Ints, b: Ints) -> Ints = lanes(|at| a[at].wrapping_sub(b[at]));
        mul_ints(a: Ints, b: Ints) -> Ints = lanes(|at| a[at].wrapping_mul(b[at]));
        shl_ints(a: Ints, bits: i32) -> Ints = lanes(|at| a[at] << bits);
        shr_ints(a: Ints, bits: i32) -> Ints = lanes(|at| a[at] >> bits);
        add_words(a: Ints, b: Ints) -> Ints = zip::<i16, 32>(a, b, i16::wrapping_add);
        sub_words(a: Ints, b: Ints) -> Ints = zip::<i16, 32>(a, b, i16::wrapping_sub);
        shl_words(a: Ints, bits: i32) -> Ints = zip::<i16, 32>(a, a, |word, _| word << bits);
        add_bytes(a: Ints, b: Ints) -> Ints = zip::<u8, 64>(a, b, u8::wrapping_add);
        min_bytes(a: Ints, b: Ints) -> Ints = zip::<u8, 64>(a, b, u8::min);
        add_pairs(sums: Ints, a: Ints, b: Ints) -> Ints = {
            let [a, b]: [[i16; 2 * LANES]; 2] = cast([a, b]);
            let product = |word: usize| i32::from(a[word]) * i32::from(b[word]);
            lanes(|at| sums[at].wrapping_add(product(2 * at)).wrapping_add(product(2 * at + 1)))
        };

        narrow_to_words(ints: [Ints; 2]) -> Ints = cast(lanes::<i16, 32>(|at| to_word(ints.as_flattened()[at])));
        narrow_to_bytes(ints: [Ints; 4], offset: i16) -> Ints =
            cast(lanes::<u8, 64>(|at| to_word(ints.as_flattened()[at]).saturating_add(offset).clamp(0, 255) as u8));

        unzip(a: Ints, b: Ints) -> [Ints; 2] = {
            let both: [i32; 2 * LANES] = cast([a, b]);
            [lanes(|at| both[2 * at]), lanes(|at| both[2 * at + 1])]
        };

        look_up_bytes(table: &[u8; 256], keys: Ints) -> Ints = zip::<u8, 64>(keys, keys, |key, _| table[usize::from(key)]);
        load_halves(values: &[half::f16]) -> Array = Array(lanes(|at| values[at].to_f32()));
    }

    #[inline(always)]
    unsafe fn read<T: Code>(self, from: *const T) -> Ints {
        #[inline(always)]
        unsafe fn widen<T: Copy + Into<i32>>(from: *const T) -> Ints {
            // SAFETY: the caller vouches for the numbers.
            let values = unsafe { from.cast::<[T; LANES]>().read_unaligned() };
            lanes(|at| values[at].into())
        }
        // SAFETY: the caller vouches for the numbers.
        unsafe {
            match (size_of::<T>(), T::SIGNED) {
                (1, false) => widen::<u8>(from.cast()),
                (1, true) => widen::<i8>(from.cast()),
                (2, false) => widen::<u16>(from.cast()),
                (2, true) => widen::<i16>(from.cast()),
                _ => from.cast::<Ints>().read_unaligned(),
            }
        }
    }

    #[inline(always)]
    unsafe fn read_part<T: Code>(self, from: *const T, len: usize) -> Ints {
        #[inline(never)]
        unsafe fn read_short<T: Code>(from: *const T, len: usize) -> Ints {
            // SAFETY: the caller's promise.
            unsafe { read_part_by_copy(Portable, from, len) }
        }
        // SAFETY: the caller's promise.
        unsafe { if len == LANES { self.read(from) } else { read_short(from, len) } }
    }

    #[inline(always)]
    unsafe fn write_part(self, to: *mut u8, value: Ints, len: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            if len == size_of::<Ints>() {
                to.cast::<Ints>().write_unaligned(value);
            } else {
                to.copy_from_nonoverlapping(value.as_ptr().cast(), len);
            }
        }
    }

    #[inline(always)]
    unsafe fn read_words<const SIGNED: bool>(self, from: *const u8) -> Ints {
        // SAFETY: the caller vouches for the bytes.
        let bytes = unsafe { from.cast::<[u8; 2 * LANES]>().read() };
        cast(lanes::<i16, 32>(|at| if SIGNED { (bytes[at] as i8).into() } else { bytes[at].into() }))
    }
}

impl Floats for Array {
    float_methods! { on_lanes:
        // Without the instruction, `f32::mul_add` is a slow library call.
        mul_add(a, factor, addend) = a * factor + addend;
        min(a, b) = if a < b { a } else { b };
        max(a, b) = if a > b { a } else { b };
        sqrt(a) = a.sqrt();
        floor(a) = a.floor();
        round_ties_even(a) = a.round_ties_even();
    }
}

operators! { Array, on_lanes:
    Add add(a, b) = a + b;
    Sub sub(a, b) = a - b;
    Mul mul(a, b) = a * b;
    Div div(a, b) = a / b;
}
