//! The loops of a product, written once over the few operations that differ between instruction sets.
#![allow(unsafe_code)]

use super::pack::{BlockWeights, LINE, Layout};
use super::rows::RowBlock;
use super::{Addends, BAND, BLOCK, PANEL};
use crate::pool::Tile;
use crate::simd::CACHE_LINE;

const PAGE: usize = 4096;

/// A block is this many groups of four codes.
pub(super) const GROUPS: usize = BLOCK / 4;

/// Vectors with a lane for each of some columns. Every method needs the instruction set of its implementation, and
/// every pointer must have a whole vector's worth behind it.
pub(super) trait Lanes: Copy {
    /// How many columns, which divides a panel.
    const COLUMNS: usize;
    /// Four unsigned codes of each column.
    type Codes: Copy;
    type Integers: Copy;
    type Floats: Copy;

    unsafe fn codes(bytes: *const u8) -> Self::Codes;

    /// The low halves of the bytes, and the high halves.
    unsafe fn nibbles(codes: Self::Codes) -> [Self::Codes; 2];

    /// From a byte each.
    unsafe fn zero_points(bytes: *const u8) -> Self::Integers;

    unsafe fn scales(bytes: *const u8, are_halves: bool) -> Self::Floats;

    /// The exact sums of `(code − zero point) · row's code`. Unless `WIDE`, the codes are below 16.
    unsafe fn dot<const WIDE: bool>(
        codes: &[Self::Codes; GROUPS],
        zero_points: Self::Integers,
        row: &RowBlock,
    ) -> Self::Integers;

    /// `sums += f32(dots) · (scales · scale)`, with no step fused.
    unsafe fn add_scaled(sums: *mut f32, dots: Self::Integers, scales: Self::Floats, scale: f32);

    /// The address need not be valid.
    unsafe fn prefetch(address: *const u8);
}

/// A band of rows times some whole panels.
pub(super) struct Job<'a> {
    pub weights: &'a BlockWeights,
    /// As [`quantize`](super::rows::quantize) lays them out.
    pub rows: &'a [RowBlock],
    pub addends: Addends<'a>,
    pub out: Tile<'a, f32>,
}

/// The two halves of a product, compiled for one instruction set, which the caller must know the CPU to have.
#[derive(Clone, Copy)]
pub(super) struct Kernel {
    pub quantize: unsafe fn(&[f32], usize, &mut [RowBlock]),
    pub multiply: unsafe fn(Job<'_>),
}

/// The [`Kernel`] of some [`Lanes`], with how many vectors of weights fit the registers, and the features that they need.
macro_rules! kernel {
    ($lanes:ty, $vectors:literal $(, $features:literal)?) => {{
        $(#[target_feature(enable = $features)])?
        unsafe fn quantize(left: &[f32], depth: usize, out: &mut [RowBlock]) {
            super::rows::quantize(left, depth, out);
        }

        $(#[target_feature(enable = $features)])?
        unsafe fn multiply(job: super::lanes::Job<'_>) {
            // SAFETY: the caller vouches for the instruction set.
            unsafe { super::lanes::multiply::<$lanes, $vectors>(job) }
        }

        Kernel { quantize, multiply }
    }};
}
pub(super) use kernel;

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Sums([f32; PANEL]);

#[inline(always)]
pub(super) unsafe fn multiply<L: Lanes, const V: usize>(Job { weights, rows, addends, mut out }: Job<'_>) {
    let columns = out.columns();
    let mut sums = [Sums([0.0; PANEL]); BAND];
    let sums = &mut sums[..out.rows().len()];
    for (column, panel) in columns.clone().step_by(PANEL).zip(weights.panels_from(columns.start)) {
        // SAFETY: the caller vouches for the instruction set, and the panel is one of this layout.
        unsafe {
            match (weights.layout.is_wide, &mut *sums) {
                // With the count known, the compiler leaves out the loop over the rows.
                (true, [only]) => add_panel::<L, V, true>(weights.layout, panel, rows, std::slice::from_mut(only)),
                (false, [only]) => add_panel::<L, V, false>(weights.layout, panel, rows, std::slice::from_mut(only)),
                (true, sums) => add_panel::<L, V, true>(weights.layout, panel, rows, sums),
                (false, sums) => add_panel::<L, V, false>(weights.layout, panel, rows, sums),
            }
        }
        let width = PANEL.min(columns.end - column);
        for (row, sums) in out.rows().zip(&mut *sums) {
            let Sums(sums) = std::mem::replace(sums, Sums([0.0; PANEL]));
            let bias = addends.bias.map(|bias| &bias[column..]);
            let residual = addends.residual.map(|residual| &residual[row * weights.columns + column..]);
            let out = &mut out.row(row)[column - columns.start..];
            match width {
                PANEL => store(PANEL, sums, [bias, residual], out),
                _ => store(width, sums, [bias, residual], out),
            }
        }
    }
}

#[inline(always)]
fn store(width: usize, mut sums: [f32; PANEL], addends: [Option<&[f32]>; 2], out: &mut [f32]) {
    for addend in addends.into_iter().flatten() {
        for (sum, addend) in sums.iter_mut().zip(&addend[..width]) {
            *sum += addend;
        }
    }
    out[..width].copy_from_slice(&sums[..width]);
}

/// `panel` must hold [`Layout::panel_bytes`], and `WIDE` be the layout's.
#[inline(always)]
unsafe fn add_panel<L: Lanes, const V: usize, const WIDE: bool>(
    layout: Layout,
    panel: &[u8],
    rows: &[RowBlock],
    sums: &mut [Sums],
) {
    let block_bytes = LINE * if WIDE { GROUPS } else { GROUPS / 2 };
    let mut next = panel.as_ptr();
    let mut grid = next;
    let mut left_in_record = 0;
    for rows in rows.chunks_exact(sums.len()).take(layout.blocks) {
        // SAFETY: the pointers follow the layout, for no more blocks than the panel has, and the columns of each vector
        // lie within the panel.
        unsafe {
            if left_in_record == 0 {
                prefetch::<L>(next, layout.grid_bytes());
                grid = next;
                next = next.add(layout.grid_bytes());
                left_in_record = layout.blocks_per_record;
            }
            prefetch::<L>(next, block_bytes);
            for first in (0..PANEL).step_by(V * L::COLUMNS) {
                let mut vectors = [unpack::<L, WIDE>(layout, grid, next, first); V];
                for (index, vector) in vectors.iter_mut().enumerate().skip(1) {
                    *vector = unpack::<L, WIDE>(layout, grid, next, first + index * L::COLUMNS);
                }
                for (row, sums) in rows.iter().zip(&mut *sums) {
                    // A copy that no store can change lets the vectors share its loads.
                    let row = *row;
                    for (index, vector) in vectors.iter().enumerate() {
                        let dots = L::dot::<WIDE>(&vector.codes, vector.zero_points, &row);
                        let sums = sums.0.as_mut_ptr().add(first + index * L::COLUMNS);
                        L::add_scaled(sums, dots, vector.scales, row.scale);
                    }
                }
            }
            next = next.add(block_bytes);
            left_in_record -= 1;
        }
    }
}

/// Asks for as many bytes as are read at `from`, further on.
///
/// The processor's own prefetcher follows each page apart, so memory is busier if two pages are walked side by side.
#[inline(always)]
unsafe fn prefetch<L: Lanes>(from: *const u8, bytes: usize) {
    for step in 0..bytes.div_ceil(2 * CACHE_LINE) {
        let half = from.addr() / 2 + PAGE + step * CACHE_LINE;
        let in_first_page = from.with_addr(half + half / PAGE * PAGE);
        // SAFETY: the caller vouches for the instruction set.
        unsafe {
            L::prefetch(in_first_page);
            L::prefetch(in_first_page.wrapping_add(PAGE));
        }
    }
}

/// One block of a vector's columns.
#[derive(Clone, Copy)]
struct Unpacked<L: Lanes> {
    codes: [L::Codes; GROUPS],
    zero_points: L::Integers,
    scales: L::Floats,
}

#[inline(always)]
unsafe fn unpack<L: Lanes, const WIDE: bool>(
    layout: Layout,
    grid: *const u8,
    block: *const u8,
    first: usize,
) -> Unpacked<L> {
    // SAFETY: the caller vouches for a grid and a block of this layout, and for a vector's columns from `first`.
    unsafe {
        let mut codes = [L::codes(block); GROUPS];
        for line in 0..if WIDE { GROUPS } else { GROUPS / 2 } {
            codes[line] = L::codes(block.add(line * LINE + 4 * first));
            if !WIDE {
                [codes[line], codes[line + GROUPS / 2]] = L::nibbles(codes[line]);
            }
        }
        let scales = L::scales(grid.add(PANEL + first * layout.scale_bytes()), layout.has_half_scales);
        Unpacked { codes, zero_points: L::zero_points(grid.add(first)), scales }
    }
}
