//! The three transforms of F(4×4, 3×3), scaled so that all are in integers.
//!
//! The rows of G are multiplied by 24, except the last by 6, and the last entry of Aᵀ is 4 to match. The output
//! transform then gives 576 times the result, modulo 2³².
#![allow(unsafe_code)]

use bytemuck::{Zeroable, cast};

use crate::int::lanes::Integers;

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
fn input_line<S: Integers>(s: S, d: [S::Words; 6]) -> [S::Words; 6] {
    let (even, odd) = (s.sub_words(d[4], d[2]), s.shl_words::<1>(s.sub_words(d[3], d[1])));
    let far_even = s.sub_words(d[4], s.shl_words::<2>(d[2]));
    let far_odd = s.sub_words(d[3], s.shl_words::<2>(d[1]));
    [
        s.add_words(s.shl_words::<2>(s.sub_words(d[0], d[2])), even),
        s.add_words(far_even, far_odd),
        s.sub_words(far_even, far_odd),
        s.add_words(even, odd),
        s.sub_words(even, odd),
        s.sub_words(s.sub_words(d[5], d[3]), s.shl_words::<1>(odd)),
    ]
}

/// `Aᵀ·m`.
#[inline(always)]
fn output_line<S: Integers>(s: S, m: [S::Sums; 6]) -> [S::Sums; 4] {
    let (near_sum, near_difference) = (s.add_sums(m[1], m[2]), s.sub_sums(m[1], m[2]));
    let (far_sum, far_difference) = (s.add_sums(m[3], m[4]), s.shl_sums::<1>(s.sub_sums(m[3], m[4])));
    [
        s.add_sums(s.add_sums(m[0], near_sum), far_sum),
        s.add_sums(near_difference, far_difference),
        s.add_sums(near_sum, s.shl_sums::<2>(far_sum)),
        s.add_sums(near_difference, s.shl_sums::<2>(s.add_sums(far_difference, m[5]))),
    ]
}

#[inline(always)]
fn column<T: Copy, const N: usize>(lines: &[[T; N]; 6], x: usize) -> [T; 6] {
    [lines[0][x], lines[1][x], lines[2][x], lines[3][x], lines[4][x], lines[5][x]]
}

/// Transforms a 6×6 patch of pixels, whose lines are `line` bytes apart, 16 channels at a time.
///
/// Unsigned codes are centred by taking off 128. Point `p` goes to `out[p * point_stride..]`.
#[inline(always)]
pub(super) fn input<S: Integers, const SIGNED: bool>(
    s: S,
    patch: &[u8],
    line: usize,
    channels: usize,
    out: &mut [i16],
    point_stride: usize,
) {
    let padded = channels.next_multiple_of(16);
    assert!(5 * line + 5 * channels + padded <= patch.len() && (POINTS - 1) * point_stride + padded <= out.len());
    for channel in (0..padded).step_by(16) {
        let mut half = [[S::Words::zeroed(); 6]; 6];
        for (y, half) in half.iter_mut().enumerate() {
            for (x, words) in half.iter_mut().enumerate() {
                // SAFETY: the assertion covers 16 channels of each pixel.
                *words = s.widen::<SIGNED>(unsafe {
                    patch.as_ptr().add(y * line + x * channels + channel).cast::<[u8; 16]>().read()
                });
            }
            *half = input_line(s, *half);
        }
        for x in 0..6 {
            let mut points = input_line(s, column(&half, x));
            // Only the second row of Bᵀ does not cancel a constant, and it multiplies it by -6.
            if !SIGNED && x == 1 {
                points[1] = s.sub_words(points[1], cast([36 * 128_i16; 16]));
            }
            for (y, point) in points.into_iter().enumerate() {
                // SAFETY: the assertion covers 16 channels of each point.
                unsafe {
                    out.as_mut_ptr().add((6 * y + x) * point_stride + channel).cast::<S::Words>().write_unaligned(point)
                };
            }
        }
    }
}

/// Turns the products of one tile into 4×4 pixels of sums, with `start` added.
///
/// Point `p` is at `products[p * point_stride..]`. The lines of `out` are `line` apart, and its pixels `start.len()`.
#[inline(always)]
pub(super) fn output<S: Integers>(
    s: S,
    products: &[i32],
    point_stride: usize,
    start: &[i32],
    out: &mut [i32],
    line: usize,
) {
    let width = start.len();
    assert!((POINTS - 1) * point_stride + width <= products.len() && 3 * line + 4 * width <= out.len());
    for (vector, &start) in start.as_chunks::<8>().0.iter().enumerate() {
        let mut half = [[S::Sums::zeroed(); 4]; 6];
        for (y, half) in half.iter_mut().enumerate() {
            let mut points = [S::Sums::zeroed(); 6];
            for (x, point) in points.iter_mut().enumerate() {
                // SAFETY: the assertion covers `width` channels of each point.
                *point = unsafe {
                    products.as_ptr().add((6 * y + x) * point_stride + 8 * vector).cast::<S::Sums>().read_unaligned()
                };
            }
            *half = output_line(s, points);
        }
        for x in 0..4 {
            let pixels = output_line(s, column(&half, x));
            for (y, scaled) in pixels.into_iter().enumerate() {
                let sums = s.add_sums(s.mul_shr_sums::<6>(scaled, NINTH), cast(start));
                // SAFETY: the assertion covers `width` channels of each pixel.
                unsafe {
                    out.as_mut_ptr().add(y * line + x * width + 8 * vector).cast::<S::Sums>().write_unaligned(sums)
                };
            }
        }
    }
}
