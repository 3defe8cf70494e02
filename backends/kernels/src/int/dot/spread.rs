//! Tiles whose operands are spread out: two panels at once, and rows that are the lines of a window.

use std::array::from_mut;

use super::{Ahead, Dot, Job, rows};
use crate::simd::{CACHE_LINE, opaque};

/// What a [`Job`] has beyond one panel and whole rows.
pub(in crate::int) struct Spread<'a> {
    /// A row is this many pieces of the job's steps each, `line_stride` bytes apart. Their weights follow one another.
    pub lines: usize,
    pub line_stride: usize,
    /// The weights and the starts of a second full panel, whose sums go after the first's.
    pub twin: Option<(*const u8, &'a [i32])>,
}

impl Spread<'_> {
    /// One panel and whole rows.
    #[cfg(target_arch = "x86_64")]
    pub const NONE: Self = Self { lines: 1, line_stride: 0, twin: None };
}

/// Does `job` in tiles of `R` rows, or with a twin in tiles of 6, for which it takes 32 registers.
#[inline(always)]
pub(super) unsafe fn panels<D: Dot, const R: usize, const TWINS: bool>(job: &Job<'_>, spread: &Spread<'_>) {
    // SAFETY: the caller's promises are passed on.
    unsafe {
        match spread.twin {
            Some(_) if TWINS => tiles::<D, 6, 2, 2>(job, spread),
            _ if job.full => tiles::<D, R, 2, 1>(job, spread),
            _ => tiles::<D, R, 1, 1>(job, spread),
        }
    }
}

#[inline(always)]
unsafe fn tiles<D: Dot, const R: usize, const V: usize, const P: usize>(job: &Job<'_>, spread: &Spread<'_>) {
    // Over all the tiles, each cache line of the next panels is asked for once.
    let passes = job.rows.div_ceil(R).max(1).ilog2();
    let lines = ((P * V * D::WEIGHT_BYTES / CACHE_LINE) >> passes).max(1);
    let by = ((P * V * D::WEIGHT_BYTES / lines) >> passes).max(1);
    let (mut row, mut ahead) = (0, (Ahead { at: job.ahead, by }, lines));
    // SAFETY: the caller vouches for the job.
    unsafe {
        tiles_of::<D, R, V, P>(job, spread, &mut row, &mut ahead);
        tiles_of::<D, 4, V, P>(job, spread, &mut row, &mut ahead);
        if P > 1 || R == 6 {
            tiles_of::<D, 2, V, P>(job, spread, &mut row, &mut ahead);
        }
        tiles_of::<D, 1, V, P>(job, spread, &mut row, &mut ahead);
    }
}

/// Does as many tiles of `R` rows and `P` panels as are left.
#[inline(always)]
unsafe fn tiles_of<D: Dot, const R: usize, const V: usize, const P: usize>(
    job: &Job<'_>,
    spread: &Spread<'_>,
    row: &mut usize,
    (ahead, lines): &mut (Ahead, usize),
) {
    let (step_bytes, mut offsets) = (V * D::WEIGHT_BYTES, [0; R]);
    for (row, offset) in offsets.iter_mut().enumerate().skip(1) {
        *offset = opaque(row * job.x_stride);
    }
    let (twin, twin_start) = spread.twin.unwrap_or((job.weights, job.start));
    let (apart, starts) = (twin.addr().wrapping_sub(job.weights.addr()), [job.start, twin_start]);
    // SAFETY: the job covers the steps of each line of these rows, and `V` vectors of starts and sums for each panel.
    unsafe {
        while *row + R <= job.rows {
            let mut sums = [[job.start.as_ptr().cast::<[D::Sums; V]>().read_unaligned(); R]; P];
            for panel in 1..P {
                sums[panel] = [starts[panel].as_ptr().cast::<[D::Sums; V]>().read_unaligned(); R];
            }
            let (mut line, mut weights) = (job.x.add(*row * job.x_stride), job.weights);
            for _ in 0..spread.lines {
                let (mut x, end) = (line, weights.add(job.steps * step_bytes));
                while weights != end {
                    // First, since a branch between a step's loads and its products makes the sums spill.
                    if P > 1 {
                        ahead.prefetch(1);
                        if *lines > 1 {
                            ahead.prefetch(1);
                            if *lines > 2 {
                                ahead.prefetch(1);
                                ahead.prefetch(1);
                            }
                        }
                    }
                    if P == 1 {
                        D::step(&mut sums[0], rows(x, offsets), weights);
                    } else {
                        // A row at a time, which holds only one register of `x`.
                        for (row, x) in rows(x, offsets).into_iter().enumerate() {
                            for (panel, sums) in sums.iter_mut().enumerate() {
                                D::step(from_mut(&mut sums[row]), [x], weights.wrapping_add(panel * apart));
                            }
                        }
                    }
                    (x, weights) = (x.add(D::X_BYTES).map_addr(opaque), weights.add(step_bytes));
                }
                line = line.wrapping_add(spread.line_stride);
            }
            let (mut out, stride) = (job.sums.add(*row * job.sums_stride), job.sums_stride);
            for index in 0..R {
                for (panel, sums) in sums.iter().enumerate() {
                    out.cast::<[D::Sums; V]>().add(panel).write_unaligned(sums[index]);
                }
                out = out.wrapping_add(stride);
            }
            *row += R;
        }
    }
}
