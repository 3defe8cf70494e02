//! The one inner loop of float products: a few rows times a few vectors of columns, summed in registers.

use super::product::{Nest, PANEL};
use crate::simd::{Floats, Simd, opaque, prefetch};

/// The most rows and columns of any tile.
pub(super) const MAX_ROWS: usize = 8;
pub(super) const MAX_COLUMNS: usize = 4 * PANEL;

/// Tiles with fewer rows than this would only wait on their own sums.
pub(super) const MIN_ROWS: usize = 4;

/// The rows of a tile lie one after another, each a whole number of vectors long.
#[repr(align(64))]
pub(super) struct Sums(pub [f32; MAX_ROWS * MAX_COLUMNS]);

/// The rows and the vectors of a full tile, whose sums take three quarters of the registers.
pub(super) const fn size<S: Simd>() -> [usize; 2] {
    match S::REGISTERS {
        32.. => [6, 4],
        16.. => [6, 2],
        _ => [MIN_ROWS, 1],
    }
}

/// The rows and the vectors of the next tile, when this many `vectors` are left.
#[inline(always)]
pub(super) fn fitting<S: Simd>(vectors: usize) -> [usize; 2] {
    match (size::<S>(), vectors) {
        // A last tile of one vector would be slow.
        ([_, 4], 5) => [MAX_ROWS, 3],
        ([_, 4], 1..=3) => [MAX_ROWS, vectors],
        ([rows, most], _) => [rows, most.min(vectors)],
    }
}

/// A part of the depth: `runs` runs of `run_len` steps, from the run with the index `first` on.
#[derive(Clone, Copy)]
pub(super) struct Depth {
    pub nest: Nest,
    pub first: [usize; 2],
    pub offset: usize,
    pub runs: usize,
    pub run_len: usize,
}

/// Whoever makes one vouches that the pointers cover the depth.
#[derive(Clone, Copy)]
pub(super) struct Tile<'a> {
    pub left: *const f32,
    /// Where each row starts. There are as many as the largest tile that is asked for has.
    pub sources: &'a [usize],
    /// How many tiles follow one another. All but the last must be full.
    pub count: usize,
    pub depth: &'a Depth,
    pub right: *const f32,
    /// The distance between panels of `right`.
    pub panel_len: usize,
    /// What is prefetched meanwhile, and how many bytes that moves on with every two steps.
    pub ahead: *const u8,
    pub ahead_by: usize,
}

/// Where the sums of a tile go.
#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    pub out: *mut f32,
    /// Where each row starts, for as many as the largest tile that is asked for has.
    pub rows: &'a [usize],
    pub clamp: Option<[f32; 2]>,
}

impl Tile<'_> {
    /// Writes `start[row * start_stride..] + left · right` to `target`, for at least `rows` rows.
    ///
    /// # Safety
    /// `start` and `target` must cover those rows, rounded up to a tile. They may be the same.
    #[inline(always)]
    pub unsafe fn multiply<S: Simd>(
        &self,
        simd: S,
        [rows, vectors]: [usize; 2],
        start: *const f32,
        start_stride: usize,
        target: &Target<'_>,
    ) {
        macro_rules! tile {
            ($rows:expr, $vectors:literal) => {
                simd.enter(
                    #[inline(always)]
                    || {
                        // Copies, which the stores cannot be taken to change.
                        let (depth, tile, target) = (*self.depth, *self, *target);
                        for top in (0..tile.count).map(|index| index * $rows) {
                            // SAFETY: the caller's promises.
                            unsafe {
                                tile.accumulate::<S, { $rows }, $vectors>(
                                    simd,
                                    top,
                                    depth,
                                    (start, start_stride),
                                    target,
                                )
                            }
                        }
                    },
                )
            };
        }
        if const { size::<S>()[1] == 4 } {
            match (rows > MIN_ROWS, vectors) {
                (true, 4) => tile!(6, 4),
                (false, 4) => tile!(MIN_ROWS, 4),
                (true, 3) => tile!(8, 3),
                (true, 2) => tile!(8, 2),
                (true, _) => tile!(8, 1),
                (false, 3) => tile!(MIN_ROWS, 3),
                (false, 2) => tile!(MIN_ROWS, 2),
                (false, _) => tile!(MIN_ROWS, 1),
            }
        } else if const { size::<S>()[1] == 2 } {
            match (rows > MIN_ROWS, vectors) {
                (true, 2) => tile!(6, 2),
                (false, 2) => tile!(MIN_ROWS, 2),
                _ => tile!(6, 1),
            }
        } else {
            tile!(MIN_ROWS, 1)
        }
    }

    /// Every loop here but those over the depth must unroll, or the sums do not stay in registers.
    #[inline(always)]
    unsafe fn accumulate<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        top: usize,
        depth: Depth,
        (start, start_stride): (*const f32, usize),
        target: Target<'_>,
    ) {
        let Depth { nest, first: [mut outer, mut run], mut offset, runs, run_len } = depth;
        let Nest { counts: [_, runs_per_outer, _], strides: [outer_stride, run_stride, stride] } = nest;
        let sources: &[usize; ROWS] = self.sources[top..].first_chunk().expect("a start for each row");
        let (mut rows, mut columns) = ([0; ROWS], [0; VECTORS]);
        for row in 1..ROWS {
            rows[row] = opaque(sources[row].wrapping_sub(sources[0]));
        }
        for (vector, column) in columns.iter_mut().enumerate() {
            *column = vector * S::LANES / PANEL * self.panel_len + vector * S::LANES % PANEL;
        }
        let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
        let (mut right, mut ahead) = (self.right, self.ahead);
        // SAFETY: the caller vouches for every offset.
        unsafe {
            for (row, sums) in sums.iter_mut().enumerate() {
                for (vector, sum) in sums.iter_mut().enumerate() {
                    *sum = simd.float_of_bits(simd.read(start.add(row * start_stride + vector * S::LANES)));
                }
            }
            for _ in 0..runs {
                let mut left = self.left.wrapping_add(sources[0] + offset);
                let end = right.add(run_len * PANEL);
                if run_len % 2 == 1 {
                    step(simd, &mut sums, left, rows, right, columns);
                    (left, right) = (left.wrapping_add(stride), right.add(PANEL));
                }
                while right != end {
                    step(simd, &mut sums, left, rows, right, columns);
                    left = left.wrapping_add(stride).map_addr(opaque);
                    step(simd, &mut sums, left, rows, right.add(PANEL), columns);
                    prefetch(ahead);
                    ahead = ahead.wrapping_add(self.ahead_by);
                    (left, right) = (left.wrapping_add(stride).map_addr(opaque), right.add(2 * PANEL));
                }
                (outer, run) = if run + 1 < runs_per_outer { (outer, run + 1) } else { (outer + 1, 0) };
                offset = outer * outer_stride + run * run_stride;
            }
            if let Some([low, high]) = target.clamp {
                for sum in sums.as_flattened_mut() {
                    *sum = sum.clamp(simd.splat(low), simd.splat(high));
                }
            }
            let (out, places): (_, &[usize; ROWS]) =
                (target.out, target.rows[top..].first_chunk().expect("one for each row"));
            for row in 0..ROWS {
                out.add(places[row]).cast::<[S::F; VECTORS]>().write_unaligned(sums[row]);
            }
        }
    }
}

/// The pointers must be readable at each offset.
#[inline(always)]
unsafe fn step<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    sums: &mut [[S::F; VECTORS]; ROWS],
    left: *const f32,
    rows: [usize; ROWS],
    right: *const f32,
    columns: [usize; VECTORS],
) {
    let mut weights = [simd.splat(0.0); VECTORS];
    // SAFETY: the caller's promise.
    unsafe {
        for vector in 0..VECTORS {
            weights[vector] = simd.float_of_bits(simd.read(right.add(columns[vector])));
        }
        for row in 0..ROWS {
            let value = simd.splat(*left.wrapping_add(rows[row]));
            for vector in 0..VECTORS {
                sums[row][vector] = value.mul_add(weights[vector], sums[row][vector]);
            }
        }
    }
}
