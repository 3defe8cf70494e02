//! The lanes in plain Rust.
#![allow(unsafe_code)]

use half::f16;

use super::lanes::{GROUPS, Kernel, Lanes, kernel};
use super::rows::RowBlock;

pub(super) const PORTABLE: Kernel = kernel!(Portable, 1);

const COLUMNS: usize = 4;

#[derive(Clone, Copy)]
struct Portable;

impl Lanes for Portable {
    const COLUMNS: usize = COLUMNS;
    type Codes = [u8; 4 * COLUMNS];
    type Integers = [i32; COLUMNS];
    type Floats = [f32; COLUMNS];

    #[inline(always)]
    unsafe fn codes(bytes: *const u8) -> Self::Codes {
        // SAFETY: the caller vouches for the pointer.
        unsafe { bytes.cast::<Self::Codes>().read() }
    }

    #[inline(always)]
    unsafe fn nibbles(codes: Self::Codes) -> [Self::Codes; 2] {
        [codes.map(|pair| pair & 15), codes.map(|pair| pair >> 4)]
    }

    #[inline(always)]
    unsafe fn zero_points(bytes: *const u8) -> Self::Integers {
        // SAFETY: the caller vouches for the pointer.
        unsafe { bytes.cast::<[u8; COLUMNS]>().read() }.map(i32::from)
    }

    #[inline(always)]
    unsafe fn scales(bytes: *const u8, are_halves: bool) -> Self::Floats {
        // SAFETY: the caller vouches for the pointer.
        unsafe {
            match are_halves {
                true => bytes.cast::<[f16; COLUMNS]>().read_unaligned().map(f16::to_f32_const),
                false => bytes.cast::<Self::Floats>().read_unaligned(),
            }
        }
    }

    #[inline(always)]
    unsafe fn dot<const WIDE: bool>(
        codes: &[Self::Codes; GROUPS],
        zero_points: Self::Integers,
        row: &RowBlock,
    ) -> Self::Integers {
        let mut products = [0i32; 4 * COLUMNS];
        for (codes, four) in codes.iter().zip(row.codes.as_chunks::<4>().0) {
            for (at, product) in products.iter_mut().enumerate() {
                *product += i32::from(i16::from(codes[at]) * i16::from(four[at % 4]));
            }
        }
        std::array::from_fn(|lane| {
            let correction = zero_points[lane].wrapping_mul(row.negated_sum);
            correction.wrapping_add(products[4 * lane..][..4].iter().sum())
        })
    }

    #[inline(always)]
    unsafe fn add_scaled(sums: *mut f32, dots: Self::Integers, scales: Self::Floats, scale: f32) {
        // SAFETY: the caller vouches for the pointer.
        let sums = unsafe { &mut *sums.cast::<Self::Floats>() };
        for lane in 0..COLUMNS {
            sums[lane] += dots[lane] as f32 * (scales[lane] * scale);
        }
    }

    #[inline(always)]
    unsafe fn prefetch(_: *const u8) {}
}
