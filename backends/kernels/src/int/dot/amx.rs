//! The loop for Intel's AMX, which multiplies matrices in registers of 16 rows by 64 bytes.
//!
//! Stable Rust has no intrinsics for it, and never uses those registers itself, so they last from one `asm!` to the next.
//! The sums are in registers 0 to 3, the activations in 4 and 5, and the weights in 6 and 7.

use std::arch::asm;
use std::ops::Range;

use super::{Form, Job, Kernel, Spread};
use crate::simd::{CACHE_LINE, prefetch};

/// The rows of a register, and its lanes of four bytes.
const SIDE: usize = 16;

/// Its panels are those of VNNI. The rate was measured on Emerald Rapids.
pub(super) const KERNEL: Kernel = Kernel {
    name: "amx bytes",
    form: Form::UnsignedBytes,
    weight_size: 1,
    lanes: SIDE,
    group: 4,
    step: 4,
    rows: 2 * SIDE,
    rate: 1900.0,
    limit: None,
    crossing: None,
    has_matrix_registers: true,
    run,
};

/// `steps` rounded up, so that it is as few equal slices as fit a register. Gives their number and their steps.
pub(super) fn slices(steps: usize) -> [usize; 2] {
    let count = steps.div_ceil(SIDE).max(1);
    [count, if steps.is_multiple_of(SIDE) { SIDE } else { steps.div_ceil(count) }]
}

unsafe fn run(job: &Job<'_>) {
    // SAFETY: the caller vouches for the job.
    unsafe { run_spread(job, &Spread::NONE) }
}

pub(super) unsafe fn run_spread(job: &Job<'_>, spread: &Spread<'_>) {
    // SAFETY: the caller vouches for the job.
    unsafe { if job.full { panel::<true>(job, spread) } else { panel::<false>(job, spread) } }
}

/// The operand of `ldtilecfg`.
#[derive(PartialEq)]
#[repr(C, align(64))]
struct Shapes {
    palette: [u8; 16],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

/// Shapes the registers for `rows` rows and slices of `steps` steps.
///
/// That takes as long as a small product, so it is skipped where it can be. Another library may have changed the shapes,
/// so the processor is asked for them.
#[inline(always)]
unsafe fn shape_registers(rows: usize, steps: usize) {
    let mut wanted = Shapes { palette: [0; 16], row_bytes: [0; 16], rows: [0; 16] };
    let mut present = Shapes { ..wanted };
    wanted.palette[0] = 1;
    wanted.row_bytes[..8].fill(4 * SIDE as u16);
    wanted.row_bytes[4..6].fill(4 * steps as u16);
    wanted.rows[..6].fill(rows as u8);
    wanted.rows[6..8].fill(steps as u8);
    // SAFETY: the caller vouches for the instruction set, and both operands have 64 bytes.
    unsafe {
        asm!("sttilecfg [{}]", in(reg) &raw mut present, options(nostack, preserves_flags));
        if present != wanted {
            asm!("ldtilecfg [{}]", in(reg) &raw const wanted, options(nostack, preserves_flags, readonly));
        }
    }
}

macro_rules! load {
    ($register:literal, $at:expr, $stride:expr) => {
        asm!(
            concat!("tileloadd tmm", $register, ", [{} + {}]"),
            in(reg) $at, in(reg) $stride,
            options(nostack, preserves_flags, readonly),
        )
    };
}

macro_rules! store {
    ($register:literal, $at:expr, $stride:expr) => {
        asm!(
            concat!("tilestored [{} + {}], tmm", $register),
            in(reg) $at, in(reg) $stride,
            options(nostack, preserves_flags),
        )
    };
}

macro_rules! multiply {
    ($sums:literal, $x:literal, $weights:literal) => {
        asm!(concat!("tdpbusd tmm", $sums, ", tmm", $x, ", tmm", $weights), options(nostack, preserves_flags, nomem))
    };
}

/// The weights to ask for meanwhile, and how many bytes of them in each slice.
struct Ahead {
    rest: Range<*const u8>,
    bytes: usize,
}

impl Ahead {
    #[inline(always)]
    fn fetch_some(&mut self) {
        let end = self.rest.start.wrapping_add(self.bytes).min(self.rest.end);
        while self.rest.start < end {
            prefetch(self.rest.start);
            self.rest.start = self.rest.start.wrapping_add(CACHE_LINE);
        }
    }
}

/// Does a panel of two vectors if `FULL`, else of one.
#[inline(always)]
unsafe fn panel<const FULL: bool>(job: &Job<'_>, spread: &Spread<'_>) {
    let ([count, steps], height) = (slices(job.steps), job.rows.min(SIDE));
    assert!(count * steps == job.steps && height > 0, "the depth is padded to equal slices");
    let turns = job.rows.div_ceil(2 * SIDE) * spread.lines * count;
    let bytes = if job.ahead_len == 0 { 0 } else { job.ahead_len.div_ceil(turns) };
    let mut ahead = Ahead { rest: job.ahead..job.ahead.wrapping_add(job.ahead_len), bytes };
    // SAFETY: the caller vouches for the job. No register goes past the last row: it overlaps the one before.
    unsafe {
        shape_registers(height, steps);
        let last = job.rows - height;
        for top in (0..job.rows).step_by(2 * SIDE) {
            if top < last {
                tile::<FULL, true>(job, spread, [top, last.min(top + SIDE)], [count, steps], &mut ahead);
            } else {
                tile::<FULL, false>(job, spread, [last; 2], [count, steps], &mut ahead);
            }
        }
    }
}

/// Does the register of rows that starts at `upper`, and if `TALL` also the one that starts at `lower`.
#[inline(always)]
unsafe fn tile<const FULL: bool, const TALL: bool>(
    job: &Job<'_>,
    spread: &Spread<'_>,
    [upper, lower]: [usize; 2],
    [count, steps]: [usize; 2],
    ahead: &mut Ahead,
) {
    let (step_bytes, start) = (if FULL { 8 * SIDE } else { 4 * SIDE }, job.start.as_ptr());
    let (mut weights, down) = (job.weights, (lower - upper) * job.x_stride);
    // SAFETY: the job covers these rows, and the registers are shaped for them and for the slices.
    unsafe {
        load!(0, start, 0_usize);
        if FULL {
            load!(1, start.add(SIDE), 0_usize);
        }
        if TALL {
            load!(2, start, 0_usize);
        }
        if FULL && TALL {
            load!(3, start.add(SIDE), 0_usize);
        }
        for line in 0..spread.lines {
            let mut x = job.x.add(upper * job.x_stride + line * spread.line_stride);
            for _ in 0..count {
                load!(4, x, job.x_stride);
                load!(6, weights, step_bytes);
                multiply!(0, 4, 6);
                if FULL {
                    load!(7, weights.add(4 * SIDE), step_bytes);
                    multiply!(1, 4, 7);
                }
                if TALL {
                    load!(5, x.add(down), job.x_stride);
                    multiply!(2, 5, 6);
                }
                if FULL && TALL {
                    multiply!(3, 5, 7);
                }
                ahead.fetch_some();
                (x, weights) = (x.add(4 * steps), weights.add(steps * step_bytes));
            }
        }
        let ([upper, lower], stride) =
            ([upper, lower].map(|row| job.sums.add(row * job.sums_stride)), 4 * job.sums_stride);
        store!(0, upper, stride);
        if FULL {
            store!(1, upper.add(SIDE), stride);
        }
        if TALL {
            store!(2, lower, stride);
        }
        if FULL && TALL {
            store!(3, lower.add(SIDE), stride);
        }
    }
}
