//! The three transforms of F(4×4, 3×3), scaled so that all are in integers.
//!
//! The rows of G are multiplied by 24, except the last by 6, and the last entry of Aᵀ is 4 to match. The output
//! transform then gives 576 times the result, modulo 2³².
#![allow(unsafe_code)]

use bytemuck::Zeroable;

use crate::simd::Simd;

/// The products for one tile.
pub(super) const POINTS: usize = 36;

/// The greatest size of a transformed input: codes are centred, and the sizes in a row of Bᵀ add up to at most 10.
pub(super) const GREATEST_INPUT: i32 = 128 * 10 * 10;

/// Results must be smaller than this, since only 26 bits of them survive the factor 64.
pub(super) const RESULT_LIMIT: i64 = 1 << 25;

/// The inverse of 9 modulo 2³².
const NINTH: i32 = 0x38e3_8e39;

/// `G·g` for three weights.
#[inline(always)]
pub(super) fn weight_line([a, b, c]: [i32; 3]) -> [i32; 6] {
    [6 * a, -4 * (a + b + c), -4 * (a - b + c), a + 2 * b + 4 * c, a - 2 * b + 4 * c, 6 * c]
}

/// `Bᵀ·d`.
#[inline(always)]
fn input_line<S: Simd>(s: S, d: [S::I; 6]) -> [S::I; 6] {
    let (even, odd) = (s.sub_words(d[4], d[2]), s.shl_words(s.sub_words(d[3], d[1]), 1));
    let far_even = s.sub_words(d[4], s.shl_words(d[2], 2));
    let far_odd = s.sub_words(d[3], s.shl_words(d[1], 2));
    [
        s.add_words(s.shl_words(s.sub_words(d[0], d[2]), 2), even),
        s.add_words(far_even, far_odd),
        s.sub_words(far_even, far_odd),
        s.add_words(even, odd),
        s.sub_words(even, odd),
        s.sub_words(s.sub_words(d[5], d[3]), s.shl_words(odd, 1)),
    ]
}

/// `Aᵀ·m`.
#[inline(always)]
fn output_line<S: Simd>(s: S, m: [S::I; 6]) -> [S::I; 4] {
    let (near_sum, near_difference) = (s.add_ints(m[1], m[2]), s.sub_ints(m[1], m[2]));
    let (far_sum, far_difference) = (s.add_ints(m[3], m[4]), s.shl_ints(s.sub_ints(m[3], m[4]), 1));
    [
        s.add_ints(s.add_ints(m[0], near_sum), far_sum),
        s.add_ints(near_difference, far_difference),
        s.add_ints(near_sum, s.shl_ints(far_sum, 2)),
        s.add_ints(near_difference, s.shl_ints(s.add_ints(far_difference, m[5]), 2)),
    ]
}

#[inline(always)]
fn column<T: Copy, const N: usize>(lines: &[[T; N]; 6], x: usize) -> [T; 6] {
    [lines[0][x], lines[1][x], lines[2][x], lines[3][x], lines[4][x], lines[5][x]]
}

/// Transforms a 6×6 patch of pixels, a vector of channels at a time.
///
/// Unsigned codes are centred by taking off 128. Point `p` goes to `out[p * point_stride..]`.
///
/// # Safety
/// Each pixel must have `channels`, padded to whole vectors of words.
#[inline(always)]
pub(super) unsafe fn input<S: Simd, const SIGNED: bool>(
    s: S,
    patch: &[[*const u8; 6]; 6],
    channels: usize,
    out: &mut [i16],
    point_stride: usize,
) {
    let padded = channels.next_multiple_of(2 * S::LANES);
    assert!((POINTS - 1) * point_stride + padded <= out.len());
    for channel in (0..padded).step_by(2 * S::LANES) {
        let mut half = [[S::I::zeroed(); 6]; 6];
        for (y, half) in half.iter_mut().enumerate() {
            for (x, words) in half.iter_mut().enumerate() {
                // SAFETY: the caller vouches for a vector of channels of each pixel.
                *words = unsafe { s.read_words::<SIGNED>(patch[y][x].add(channel)) };
            }
            *half = input_line(s, *half);
        }
        for x in 0..6 {
            let mut points = input_line(s, column(&half, x));
            // Only the second row of Bᵀ does not cancel a constant, and it multiplies it by -6.
            if !SIGNED && x == 1 {
                points[1] = s.sub_words(points[1], s.splat_int(36 * 128 * 0x1_0001));
            }
            for (y, point) in points.into_iter().enumerate() {
                // SAFETY: the assertion covers a vector of channels of each point.
                unsafe {
                    out.as_mut_ptr().add((6 * y + x) * point_stride + channel).cast::<S::I>().write_unaligned(point)
                };
            }
        }
    }
}

/// Turns the products of one tile into 4×4 pixels of sums, with `start` added.
///
/// Point `p` is at `products[p * point_stride..]`. The lines of `out` are `line` apart, and its pixels `start.len()`.
#[inline(always)]
pub(super) fn output<S: Simd>(
    s: S,
    products: &[i32],
    point_stride: usize,
    start: &[i32],
    out: &mut [i32],
    line: usize,
) {
    let width = start.len();
    assert!((POINTS - 1) * point_stride + width <= products.len() && 3 * line + 4 * width <= out.len());
    for (vector, start) in start.chunks_exact(S::LANES).enumerate() {
        let start = s.load_ints(start);
        let mut half = [[S::I::zeroed(); 4]; 6];
        for (y, half) in half.iter_mut().enumerate() {
            let mut points = [S::I::zeroed(); 6];
            for (x, point) in points.iter_mut().enumerate() {
                // SAFETY: the assertion covers `width` channels of each point.
                *point = unsafe {
                    products
                        .as_ptr()
                        .add((6 * y + x) * point_stride + S::LANES * vector)
                        .cast::<S::I>()
                        .read_unaligned()
                };
            }
            *half = output_line(s, points);
        }
        for x in 0..4 {
            let pixels = output_line(s, column(&half, x));
            for (y, scaled) in pixels.into_iter().enumerate() {
                let sums = s.add_ints(s.shr_ints(s.mul_ints(scaled, s.splat_int(NINTH)), 6), start);
                // SAFETY: the assertion covers `width` channels of each pixel.
                unsafe {
                    out.as_mut_ptr().add(y * line + x * width + S::LANES * vector).cast::<S::I>().write_unaligned(sums)
                };
            }
        }
    }
}
