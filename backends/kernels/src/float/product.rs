//! The matrix product behind every float layer: `out[m][n] = Σ left[rows[m] + depth[k]] · right[k][n]`.
#![allow(unsafe_code)]

use std::ops::Range;

use super::pack::packed_len;
use crate::Isa;
use crate::pool::Pool;
use crate::simd::{Floats, LANES, Simd, dispatch};

/// The columns of a tile.
pub(super) const PANEL: usize = 2 * LANES;

/// The rows of a tile: with two vectors each, the sums fill 12 of AVX2's 16 registers, or 24 of NEON's 32.
const TILE_ROWS: usize = 6;

/// The floats of the left operand that one band of rows reads; they stay in the second-level cache for all panels.
const BAND_FLOATS: usize = 48 * 1024;

/// The depth beyond which a panel would not stay in the second-level cache.
const BLOCK_DEPTH: usize = 2048;

const MACS_PER_NANO: usize = 40;

/// What happens to a sum before it is stored: `clamp(sum + bias)`, then `clamp(that + residual)` if there is one.
#[derive(Clone, Copy, Debug)]
pub struct Finish<'a> {
    /// One for each output channel.
    pub bias: Option<&'a [f32]>,
    /// The least and the greatest result.
    pub clamp: [f32; 2],
    /// A tensor of the result's shape, and the bounds of the sum with it.
    pub residual: Option<(&'a [f32], [f32; 2])>,
}

impl<'a> Finish<'a> {
    /// Stores the sum as it is.
    pub const NONE: Self = Self { bias: None, clamp: [f32::NEG_INFINITY, f32::INFINITY], residual: None };

    /// The same, for a result that starts at `element`, in channel `channel`.
    pub(super) fn skip(self, element: usize, channel: usize) -> Self {
        let residual = self.residual.map(|(residual, clamp)| (&residual[element..], clamp));
        Self { bias: self.bias.map(|bias| &bias[channel..]), residual, ..self }
    }
}

/// Three nested loops, the outermost first, which give a sequence of offsets.
#[derive(Clone, Copy, Debug)]
pub(super) struct Nest {
    pub counts: [usize; 3],
    pub strides: [usize; 3],
}

pub(super) struct Cursor {
    index: [usize; 3],
    pub offset: usize,
}

impl Nest {
    pub(super) fn line(count: usize, stride: usize) -> Self {
        Self { counts: [1, 1, count], strides: [0, 0, stride] }
    }

    /// The same offsets, with the innermost loop as long as it can be.
    pub(super) fn merged(mut self) -> Self {
        for _ in 0..2 {
            let Self { counts: [a, b, c], strides: [sa, sb, sc] } = self;
            if c == 1 {
                self = Self { counts: [1, a, b], strides: [0, sa, sb] };
            } else if b == 1 || sb == c * sc {
                self = Self { counts: [1, a, b * c], strides: [0, sa, sc] };
            }
        }
        self
    }

    pub(super) fn len(&self) -> usize {
        self.counts.iter().product()
    }

    fn last(&self) -> usize {
        let reach = |(count, stride): (&usize, usize)| count.saturating_sub(1).saturating_mul(stride);
        self.counts.iter().zip(self.strides).map(reach).fold(0, usize::saturating_add)
    }

    /// Whether runs of `width` elements at these offsets lie apart.
    fn keeps_apart(&self, mut width: usize) -> bool {
        (0..3).rev().filter(|&axis| self.counts[axis] > 1).all(|axis| {
            let apart = self.strides[axis] >= width;
            width += (self.counts[axis] - 1) * self.strides[axis];
            apart
        })
    }

    #[inline(always)]
    fn offset(&self, [a, b, c]: [usize; 3]) -> usize {
        a * self.strides[0] + b * self.strides[1] + c * self.strides[2]
    }

    #[inline(always)]
    pub(super) fn cursor(&self, at: usize) -> Cursor {
        let [_, middle, inner] = self.counts;
        let index = if at == 0 { [0; 3] } else { [at / inner / middle, at / inner % middle, at % inner] };
        Cursor { index, offset: self.offset(index) }
    }
}

impl Cursor {
    #[inline(always)]
    pub(super) fn advance(&mut self, nest: &Nest) {
        let [a, b, c] = self.index;
        if c + 1 < nest.counts[2] {
            self.index[2] += 1;
            self.offset += nest.strides[2];
        } else {
            self.index = if b + 1 < nest.counts[1] { [a, b + 1, 0] } else { [a + 1, 0, 0] };
            self.offset = nest.offset(self.index);
        }
    }
}

/// Where a product finds its operands and puts its result.
#[derive(Clone, Copy, Debug)]
pub(super) struct Product {
    pub rows: Nest,
    pub depth: Nest,
    pub columns: usize,
    /// Where each row of the result starts: the strides of a nest with the counts of `rows`.
    pub out_strides: [usize; 3],
}

/// A product whose offsets have been checked against its buffers.
struct Checked<'a> {
    product: Product,
    left: &'a [f32],
    right: &'a [f32],
    finish: Finish<'a>,
    out: *mut f32,
}

// SAFETY: `out` is a `&mut [f32]`, of which threads write disjoint blocks.
unsafe impl Sync for Checked<'_> {}

impl Product {
    fn out_rows(&self) -> Nest {
        Nest { counts: self.rows.counts, strides: self.out_strides }
    }

    pub(super) fn nanos(&self) -> usize {
        self.rows.len() * self.columns.next_multiple_of(LANES) * (self.depth.len() + 8) / MACS_PER_NANO
    }

    /// `right` is packed. Without a pool, runs on this thread.
    pub(super) fn run(
        &self,
        isa: Isa,
        [left, right]: [&[f32]; 2],
        finish: Finish<'_>,
        out: &mut [f32],
        pool: Option<&mut Pool>,
    ) {
        let (rows, panels) = (self.rows.len(), self.columns.div_ceil(PANEL));
        if rows == 0 || panels == 0 {
            return;
        }
        let out_len = self.out_rows().last().saturating_add(self.columns);
        assert!(self.depth.len() == 0 || self.rows.last().saturating_add(self.depth.last()) < left.len());
        assert!(packed_len(self.depth.len(), self.columns) <= right.len());
        assert!(out_len <= out.len() && self.out_rows().keeps_apart(self.columns));
        let product = Self { depth: self.depth.merged(), ..*self };
        let checked = Checked { product, left, right, finish, out: out.as_mut_ptr() };

        // Cutting the larger operand spares each thread from reading all of it.
        let (tasks, tiles) = (pool.as_ref().map_or(1, |pool| pool.tasks_for(self.nanos())), rows.div_ceil(TILE_ROWS));
        let across = if self.columns > rows { tasks.min(panels) } else { (tasks / tiles).clamp(1, panels) };
        let down = (tasks / across).clamp(1, tiles);
        let task = |task: usize| {
            let (y, x) = (task / across, task % across);
            let rows = tiles * y / down * TILE_ROWS..rows.min(tiles * (y + 1) / down * TILE_ROWS);
            dispatch!(isa, block(&checked, rows, panels * x / across..panels * (x + 1) / across))
        };
        match pool {
            Some(pool) => pool.run(down * across, &|index, _| task(index)),
            None => task(0),
        }
    }
}

/// Computes a block of the result, which no other thread touches.
#[inline(always)]
fn block<S: Simd>(simd: S, job: &Checked<'_>, rows: Range<usize>, panels: Range<usize>) {
    let Product { depth, columns, .. } = job.product;
    let (runs, run_len) = (depth.counts[0] * depth.counts[1], depth.counts[2]);
    // The depth is cut between runs, or within the only one.
    let (units, unit_len) = if runs == 1 { (run_len, 1) } else { (runs, run_len) };
    let passes = if rows.len() <= TILE_ROWS { 1 } else { depth.len().div_ceil(BLOCK_DEPTH).clamp(1, units.max(1)) };
    let band = (BAND_FLOATS * passes / depth.len().max(1)).clamp(64, 512);
    let bands = rows.len().div_ceil(band);
    let out_rows = job.product.out_rows();
    for pass in 0..passes {
        let part = units * pass / passes..units * (pass + 1) / passes;
        let start = depth.cursor(part.start * unit_len);
        let (runs, run_len) = if runs == 1 { (1, part.len()) } else { (part.len(), run_len) };
        for band in 0..bands {
            let (top, end) = (rows.start + rows.len() * band / bands, rows.start + rows.len() * (band + 1) / bands);
            for panel in panels.clone() {
                let right = &job.right[(panel * depth.len() + part.start * unit_len) * PANEL..];
                let width = PANEL.min(columns - panel * PANEL);
                let mut strip = Strip {
                    job,
                    start: &start,
                    runs,
                    run_len,
                    right,
                    column: panel * PANEL,
                    width,
                    first: pass == 0,
                    last: pass + 1 == passes,
                    bias: [0.0; PANEL],
                    source: job.product.rows.cursor(top),
                    target: out_rows.cursor(top),
                };
                if let Some(bias) = job.finish.bias {
                    strip.bias[..width].copy_from_slice(&bias[panel * PANEL..][..width]);
                }
                strip.run(simd, end - top);
            }
        }
    }
}

/// One panel of one band, over a part of the depth.
struct Strip<'a> {
    job: &'a Checked<'a>,
    start: &'a Cursor,
    runs: usize,
    run_len: usize,
    right: &'a [f32],
    column: usize,
    width: usize,
    first: bool,
    last: bool,
    bias: [f32; PANEL],
    source: Cursor,
    target: Cursor,
}

type Sums = [[f32; PANEL]; TILE_ROWS];

impl Strip<'_> {
    #[inline(always)]
    fn run<S: Simd>(&mut self, simd: S, mut rows: usize) {
        let out_rows = self.job.product.out_rows();
        while rows > 0 {
            // A tile of under four rows waits on its own sums, so the last rows are shared out evenly.
            let height = match rows {
                7 | 8 | 13 => 4,
                9 | 10 | 14 => 5,
                _ => rows.min(TILE_ROWS),
            };
            let (mut sources, mut targets, mut sums) = ([0; TILE_ROWS], [0; TILE_ROWS], [self.bias; TILE_ROWS]);
            for row in 0..height {
                (sources[row], targets[row]) = (self.source.offset, self.target.offset + self.column);
                self.source.advance(&self.job.product.rows);
                self.target.advance(&out_rows);
                if !self.first {
                    copy(self.out(targets[row]), &mut sums[row]);
                }
            }
            // A tile's spare rows repeat the first row of the operand.
            match (height, self.width > LANES) {
                (1, _) => self.accumulate::<S, 1, 2>(simd, sources, &mut sums),
                (2, _) => self.accumulate::<S, 2, 2>(simd, sources, &mut sums),
                (_, false) => self.accumulate::<S, TILE_ROWS, 1>(simd, sources, &mut sums),
                (3 | 4, _) => self.accumulate::<S, 4, 2>(simd, sources, &mut sums),
                (5, _) => self.accumulate::<S, 5, 2>(simd, sources, &mut sums),
                _ => self.accumulate::<S, TILE_ROWS, 2>(simd, sources, &mut sums),
            }
            for row in 0..height {
                if self.last {
                    self.finish(simd, targets[row], &mut sums[row]);
                }
                copy(&sums[row][..self.width], self.out(targets[row]));
            }
            rows -= height;
        }
    }

    /// Every loop here but those over the depth must unroll, or the sums do not stay in registers.
    #[inline(always)]
    fn accumulate<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        sources: [usize; TILE_ROWS],
        tile: &mut Sums,
    ) {
        let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                sums[row][vector] = simd.load(&tile[row][vector * LANES..]);
            }
        }
        let Nest { counts: [_, runs_per_outer, _], strides: [outer_stride, run_stride, stride] } =
            self.job.product.depth;
        let ([mut outer, mut run, _], mut start) = (self.start.index, self.start.offset);
        let mut right = self.right.as_ptr();
        for _ in 0..self.runs {
            let mut left = self.job.left.as_ptr().wrapping_add(start);
            for _ in 0..self.run_len {
                // SAFETY: `Product::run` checked the packed length, and the last row's offset plus the last depth's.
                unsafe {
                    let mut weights = [simd.splat(0.0); VECTORS];
                    for (vector, weight) in weights.iter_mut().enumerate() {
                        *weight = simd.vector(*right.add(vector * LANES).cast());
                    }
                    for row in 0..ROWS {
                        let value = simd.splat(*left.add(sources[row]));
                        for vector in 0..VECTORS {
                            sums[row][vector] = value.mul_add(weights[vector], sums[row][vector]);
                        }
                    }
                    right = right.add(PANEL);
                }
                left = left.wrapping_add(stride);
            }
            (outer, run) = if run + 1 < runs_per_outer { (outer, run + 1) } else { (outer + 1, 0) };
            start = outer * outer_stride + run * run_stride;
        }
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                sums[row][vector].store(&mut tile[row][vector * LANES..]);
            }
        }
    }

    #[inline(always)]
    fn finish<S: Simd>(&self, simd: S, target: usize, sums: &mut [f32; PANEL]) {
        let [low, high] = self.job.finish.clamp;
        for sums in sums.as_chunks_mut().0 {
            *sums = simd.vector(*sums).clamp(simd.splat(low), simd.splat(high)).to_array();
        }
        if let Some((residual, [low, high])) = self.job.finish.residual {
            let mut addends = [0.0; PANEL];
            copy(&residual[target..][..self.width], &mut addends);
            for (sums, addends) in sums.as_chunks_mut().0.iter_mut().zip(addends.as_chunks().0) {
                *sums =
                    (simd.vector(*sums) + simd.vector(*addends)).clamp(simd.splat(low), simd.splat(high)).to_array();
            }
        }
    }

    /// This strip's part of the row of the result that starts at `offset`.
    #[inline(always)]
    fn out(&mut self, offset: usize) -> &mut [f32] {
        // SAFETY: `Product::run` checked that rows lie apart and within the result, and gave this block to one thread.
        unsafe { std::slice::from_raw_parts_mut(self.job.out.add(offset), self.width) }
    }
}

/// Copies up to a panel's width to the start of `to`, without a call to `memcpy`.
#[inline(always)]
fn copy(from: &[f32], to: &mut [f32]) {
    if from.len() == PANEL {
        return to[..PANEL].copy_from_slice(from);
    }
    let mut at = 0;
    for len in [8, 4, 2, 1] {
        if from.len() & len != 0 {
            to[at..][..len].copy_from_slice(&from[at..][..len]);
            at += len;
        }
    }
}
