//! The lanes for 64-bit Arm: `sdot` where the core has it, and widening multiplies everywhere.
#![allow(unsafe_code)]

use std::arch::aarch64::*;
use std::arch::asm;

use super::lanes::{GROUPS, Kernel, Lanes, kernel};
use super::rows::RowBlock;

pub(super) const WIDENING: Kernel = kernel!(Neon<false>, 2, "neon");
pub(super) const DOT: Kernel = kernel!(Neon<true>, 2, "neon,dotprod");

#[derive(Clone, Copy)]
struct Neon<const DOT: bool>;

/// Adds to each lane the products of its four `codes` with the four bytes in lane `LANE` of `row`.
#[inline]
#[target_feature(enable = "neon,dotprod")]
unsafe fn sdot<const LANE: i32>(mut sums: int32x4_t, codes: int8x16_t, row: int8x16_t) -> int32x4_t {
    // SAFETY: it only computes on registers. The intrinsic is not yet stable.
    unsafe {
        asm!(
            "sdot {sums:v}.4s, {codes:v}.16b, {row:v}.4b[{lane}]",
            sums = inout(vreg) sums, codes = in(vreg) codes, row = in(vreg) row, lane = const LANE,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl<const DOT: bool> Lanes for Neon<DOT> {
    const COLUMNS: usize = 4;
    type Codes = uint8x16_t;
    type Integers = int32x4_t;
    type Floats = float32x4_t;

    #[inline(always)]
    unsafe fn codes(bytes: *const u8) -> uint8x16_t {
        // SAFETY: the caller vouches for the pointer.
        unsafe { vld1q_u8(bytes) }
    }

    #[inline(always)]
    unsafe fn nibbles(codes: uint8x16_t) -> [uint8x16_t; 2] {
        // SAFETY: the caller vouches for the instruction set.
        unsafe { [vandq_u8(codes, vdupq_n_u8(15)), vshrq_n_u8::<4>(codes)] }
    }

    #[inline(always)]
    unsafe fn zero_points(bytes: *const u8) -> int32x4_t {
        // SAFETY: the caller vouches for the pointer.
        unsafe {
            let bytes = vcreate_u8(bytes.cast::<u32>().read_unaligned().into());
            vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(vmovl_u8(bytes))))
        }
    }

    #[inline(always)]
    unsafe fn scales(bytes: *const u8, are_halves: bool) -> float32x4_t {
        // SAFETY: the caller vouches for the pointer, and `fcvtl` only computes on registers.
        unsafe {
            if !are_halves {
                return vreinterpretq_f32_u8(vld1q_u8(bytes));
            }
            let scales;
            asm!(
                "fcvtl {scales:v}.4s, {halves:v}.4h",
                scales = lateout(vreg) scales, halves = in(vreg) vld1_u8(bytes),
                options(pure, nomem, nostack, preserves_flags),
            );
            scales
        }
    }

    #[inline(always)]
    unsafe fn dot<const WIDE: bool>(codes: &[uint8x16_t; GROUPS], zero_points: int32x4_t, row: &RowBlock) -> int32x4_t {
        // SAFETY: the caller vouches for the instruction set, and a row has four codes for each group.
        unsafe {
            // Both operands are signed here, so whole bytes and their zero points move down by half their range.
            let offset = if WIDE { 128 } else { 0 };
            let mut signed = [vdupq_n_s8(0); GROUPS];
            for (signed, &codes) in signed.iter_mut().zip(codes) {
                *signed = vreinterpretq_s8_u8(veorq_u8(codes, vdupq_n_u8(offset)));
            }
            let mut sums = vmulq_n_s32(vsubq_s32(zero_points, vdupq_n_s32(offset.into())), row.negated_sum);
            if DOT {
                for half in 0..2 {
                    let values = vld1q_s8(row.codes.as_ptr().add(16 * half));
                    sums = sdot::<0>(sums, signed[4 * half], values);
                    sums = sdot::<1>(sums, signed[4 * half + 1], values);
                    sums = sdot::<2>(sums, signed[4 * half + 2], values);
                    sums = sdot::<3>(sums, signed[4 * half + 3], values);
                }
                return sums;
            }
            let mut low_pairs = vdupq_n_s32(0);
            let mut high_pairs = vdupq_n_s32(0);
            for (group, &codes) in signed.iter().enumerate() {
                let four = row.codes.as_ptr().cast::<i32>().add(group).read_unaligned();
                let four = vreinterpretq_s8_s32(vdupq_n_s32(four));
                low_pairs = vpadalq_s16(low_pairs, vmull_s8(vget_low_s8(codes), vget_low_s8(four)));
                high_pairs = vpadalq_s16(high_pairs, vmull_high_s8(codes, four));
            }
            vaddq_s32(sums, vpaddq_s32(low_pairs, high_pairs))
        }
    }

    #[inline(always)]
    unsafe fn add_scaled(sums: *mut f32, dots: int32x4_t, scales: float32x4_t, scale: f32) {
        // SAFETY: the caller vouches for the pointer.
        unsafe {
            let term = vmulq_f32(vcvtq_f32_s32(dots), vmulq_n_f32(scales, scale));
            vst1q_f32(sums, vaddq_f32(vld1q_f32(sums), term));
        }
    }

    #[inline(always)]
    unsafe fn prefetch(address: *const u8) {
        // SAFETY: a prefetch never faults, and changes nothing that a program can see.
        unsafe { asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)) }
    }
}
