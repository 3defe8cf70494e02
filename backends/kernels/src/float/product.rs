//! The matrix product behind every float layer: `out[m][n] = Σ left[rows[m] + depth[k]] · right[k][n]`.

use std::ops::Range;

use super::pack::packed_len;
use super::tile::{self, Depth, MAX_COLUMNS, MAX_ROWS, MIN_ROWS, Sums, Target, Tile};
use super::{Finish, Store};
use crate::Isa;
use crate::pool::Pool;
use crate::simd::{Floats, MAX_LANES, Simd, dispatch};

/// The columns of the right operand that are packed together, for any instruction set.
pub(crate) const PANEL: usize = MAX_LANES;

/// Every tile's rows divide this.
const ROW_UNIT: usize = 24;

/// The floats of the left operand that one band of rows reads; they stay in the second-level cache for all panels.
const BAND_FLOATS: usize = 48 * 1024;
const MAX_BAND: usize = 8 * ROW_UNIT;

/// A right operand of up to this many floats is cheap to read again, so short bands keep the rest in the first level.
const SMALL_RIGHT: usize = 16 * 1024;

/// The depth beyond which the panels of a tile would not stay in the second-level cache.
const BLOCK_DEPTH: usize = 1536;

const MACS_PER_NANO: usize = 40;

/// Three nested loops, the outermost first, which give a sequence of offsets.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Nest {
    pub counts: [usize; 3],
    pub strides: [usize; 3],
}

pub(super) struct Cursor {
    index: [usize; 3],
    pub offset: usize,
}

impl Nest {
    pub(crate) fn line(count: usize, stride: usize) -> Self {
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

    /// Fills `out` with the offsets from number `first` on.
    #[inline(always)]
    fn list(&self, first: usize, mut out: &mut [usize]) {
        let mut cursor = self.cursor(first);
        while !out.is_empty() {
            let run = out.split_off_mut(..out.len().min(self.counts[2] - cursor.index[2])).expect("within the length");
            for offset in run {
                *offset = cursor.offset;
                cursor.offset += self.strides[2];
            }
            cursor.index[2] = self.counts[2];
            cursor.advance(self);
        }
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
pub(crate) struct Product {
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
    store: Store<'a>,
    out: *mut f32,
    /// Whether the sums start from what `out` holds.
    adds: bool,
}

// SAFETY: `out` is a `&mut [f32]`, of which threads write disjoint blocks.
unsafe impl Sync for Checked<'_> {}

impl Product {
    fn out_rows(&self) -> Nest {
        Nest { counts: self.rows.counts, strides: self.out_strides }
    }

    pub(super) fn nanos(&self) -> usize {
        self.rows.len() * self.columns.next_multiple_of(PANEL / 2) * (self.depth.len() + 8) / MACS_PER_NANO
    }

    /// The product of `rows` rows, which lie `left_stride` and `out_stride` apart, with a packed matrix.
    pub(crate) fn of_matrices([rows, depth, columns]: [usize; 3], left_stride: usize, out_stride: usize) -> Self {
        Self {
            rows: Nest::line(rows, left_stride),
            depth: Nest::line(depth, 1),
            columns,
            out_strides: [0, 0, out_stride],
        }
    }

    fn checked<'a>(&self, [left, right]: [&'a [f32]; 2], store: Store<'a>, out: &'a mut [f32]) -> Checked<'a> {
        let out_len = self.out_rows().last().saturating_add(self.columns);
        assert!(self.depth.len() == 0 || self.rows.last().saturating_add(self.depth.last()) < left.len());
        assert!(packed_len(self.depth.len(), self.columns) <= right.len());
        assert!(out_len <= out.len() && self.out_rows().keeps_apart(self.columns));
        let product = Self { depth: self.depth.merged(), ..*self };
        Checked { product, left, right, store, out: out.as_mut_ptr(), adds: false }
    }

    /// Writes the product to `out`, or adds it if `adds`, from within another kernel. `right` is packed.
    #[inline(always)]
    pub(crate) fn run_here<S: Simd>(&self, simd: S, operands: [&[f32]; 2], out: &mut [f32], adds: bool) {
        let checked = Checked { adds, ..self.checked(operands, Finish::NONE.into(), out) };
        block(simd, &checked, 0..self.rows.len(), 0..self.columns);
    }

    /// `right` is packed. Without a pool, runs on this thread.
    pub(super) fn run(
        &self,
        isa: Isa,
        operands: [&[f32]; 2],
        store: Store<'_>,
        out: &mut [f32],
        pool: Option<&mut Pool>,
    ) {
        let (rows, panels) = (self.rows.len(), self.columns.div_ceil(PANEL));
        if rows == 0 || panels == 0 {
            return;
        }
        let (isa, checked) = (isa.for_lanes(self.columns), self.checked(operands, store, out));

        // Cutting the larger operand spares each thread from reading all of it.
        let unit = if isa.has_avx512() && self.columns < 4 * PANEL { MAX_ROWS } else { 6 };
        let (tasks, tiles) = (pool.as_ref().map_or(1, |pool| pool.tasks_for(self.nanos())), rows.div_ceil(unit));
        let across = if self.columns > rows { tasks.min(panels) } else { (tasks / tiles).clamp(1, panels) };
        let down = (tasks / across).clamp(1, tiles);
        let task = |task: usize| {
            let (y, x) = (task / across, task % across);
            let rows = tiles * y / down * unit..rows.min(tiles * (y + 1) / down * unit);
            let columns = panels * x / across * PANEL..self.columns.min(panels * (x + 1) / across * PANEL);
            dispatch!(isa, block(&checked, rows, columns))
        };
        match pool {
            Some(pool) => pool.run(down * across, &|index, _| task(index)),
            None => task(0),
        }
    }
}

/// Computes a block of the result, which no other thread touches. Its columns start with a panel.
#[inline(always)]
fn block<S: Simd>(simd: S, job: &Checked<'_>, rows: Range<usize>, columns: Range<usize>) {
    simd.enter(
        #[inline(always)]
        || {
            let (nest, len) = (job.product.depth, job.product.depth.len());
            let (runs, run_len) = (nest.counts[0] * nest.counts[1], nest.counts[2]);
            // The depth is cut between runs, or within the only one.
            let (units, unit_len) = if runs == 1 { (run_len, 1) } else { (runs, run_len) };
            let passes = if rows.len() <= MAX_ROWS { 1 } else { len.div_ceil(BLOCK_DEPTH).clamp(1, units.max(1)) };
            let most = match len * columns.len() <= SMALL_RIGHT {
                true if columns.len() <= tile::size::<S>()[1] * S::LANES => MAX_BAND,
                true => 2 * ROW_UNIT,
                false => (BAND_FLOATS * passes / len).next_multiple_of(ROW_UNIT).clamp(3 * ROW_UNIT, MAX_BAND),
            };
            let most = rows.len().div_ceil(rows.len().div_ceil(most)).next_multiple_of(ROW_UNIT);
            let mut band = Band { job, len: 0, sources: [0; MAX_BAND + MAX_ROWS], targets: [0; MAX_BAND + MAX_ROWS] };
            for pass in 0..passes {
                let part = units * pass / passes..units * (pass + 1) / passes;
                let Cursor { index: [outer, run, _], offset } = nest.cursor(part.start * unit_len);
                let (runs, run_len) = if runs == 1 { (1, part.len()) } else { (part.len(), run_len) };
                let depth = Depth { nest, first: [outer, run], offset, runs, run_len };
                let pass = Pass {
                    depth,
                    skipped: part.start * unit_len,
                    resumes: pass > 0 || job.adds,
                    is_last: pass + 1 == passes,
                };
                for top in rows.clone().step_by(most) {
                    band.find(top..rows.end.min(top + most));
                    band.multiply(simd, &pass, columns.clone());
                }
            }
        },
    );
}

/// A part of the depth.
struct Pass {
    depth: Depth,
    /// The steps before it.
    skipped: usize,
    /// Whether the sums start from the result so far, rather than the bias.
    resumes: bool,
    is_last: bool,
}

/// Rows that meet every panel before the next rows do.
struct Band<'a> {
    job: &'a Checked<'a>,
    len: usize,
    /// Where each row starts. A tile's spare rows repeat the last.
    sources: [usize; MAX_BAND + MAX_ROWS],
    targets: [usize; MAX_BAND + MAX_ROWS],
}

impl Band<'_> {
    #[inline(never)]
    fn find(&mut self, rows: Range<usize>) {
        let (nest, out_nest) = (self.job.product.rows, self.job.product.out_rows());
        self.len = rows.len();
        nest.list(rows.start, &mut self.sources[..rows.len()]);
        out_nest.list(rows.start, &mut self.targets[..rows.len()]);
        for places in [&mut self.sources, &mut self.targets] {
            let last = places[self.len - 1];
            places[self.len..][..MAX_ROWS].fill(last);
        }
    }

    #[inline(always)]
    fn multiply<S: Simd>(&self, simd: S, pass: &Pass, mut columns: Range<usize>) {
        let (job, [full_height, full_width]) = (self.job, tile::size::<S>());
        let panel_len = job.product.depth.len() * PANEL;
        let mut sums = Sums([0.0; MAX_ROWS * MAX_COLUMNS]);
        let mut bias = [0.0; MAX_COLUMNS];
        // The tiles share the fetching of the next panels among them.
        let tiles_per_panel = (self.len.div_ceil(full_height) / (full_width * S::LANES / PANEL)).max(1).ilog2();
        let ahead_by = (2 * PANEL * size_of::<f32>()) >> tiles_per_panel;
        let share = pass.depth.runs * pass.depth.run_len * ahead_by / 2;
        while !columns.is_empty() {
            let [full_height, vectors] = tile::fitting::<S>(columns.len().div_ceil(S::LANES));
            let (stride, width) = (vectors * S::LANES, columns.len().min(vectors * S::LANES));
            let right = job.right[columns.start / PANEL * panel_len + pass.skipped * PANEL..].as_ptr();
            let next = right.wrapping_add(stride.div_ceil(PANEL) * panel_len);
            if let Some(all) = job.store.finish.bias {
                for (vector, values) in all[columns.start..][..width].chunks(S::LANES).enumerate() {
                    simd.load_part(values).store(&mut bias[vector * S::LANES..]);
                }
            }
            let store = if pass.is_last { job.store.skip(columns.start, columns.start) } else { Finish::NONE.into() };
            let (out, mut top, mut index) = (job.out.wrapping_add(columns.start), 0, 0);
            // Where only a clamp is left to do, the tile stores its own results.
            let is_direct = !pass.resumes && width == stride && store.finish.residual.is_none();
            let clamp = Some(store.finish.clamp).filter(|&clamp| is_direct && clamp != Finish::NONE.clamp);
            let in_sums: [usize; MAX_ROWS] = std::array::from_fn(|row| row * stride);
            while top < self.len {
                // Two short tiles beat a full one and a short one.
                let left = self.len - top;
                let height = if left > full_height && left <= 2 * MIN_ROWS { MIN_ROWS } else { left.min(full_height) };
                // A shallow tile takes hardly longer than calling it, and needs nothing fetched.
                let is_shallow = is_direct && job.product.depth.len() * job.product.columns <= SMALL_RIGHT;
                let count = if is_shallow && height == full_height { left / height } else { 1 };
                let targets = &self.targets[top..top + count * height];
                let panel = next.wrapping_add((index >> tiles_per_panel) * panel_len).cast::<u8>();
                let tile = Tile {
                    left: job.left.as_ptr(),
                    sources: &self.sources[top..],
                    count,
                    depth: &pass.depth,
                    right,
                    panel_len,
                    ahead: panel.wrapping_add((index & ((1 << tiles_per_panel) - 1)) * share),
                    ahead_by,
                };
                // SAFETY: `Product::checked` checked every offset, and that rows lie apart. This block is one thread's.
                unsafe {
                    if pass.resumes {
                        for (row, &target) in targets.iter().enumerate() {
                            let so_far = std::slice::from_raw_parts(out.add(target), width);
                            for (vector, values) in so_far.chunks(S::LANES).enumerate() {
                                simd.load_part(values).store(&mut sums.0[row * stride + vector * S::LANES..]);
                            }
                        }
                    }
                    let tile_sums = sums.0.as_mut_ptr();
                    let (start, start_stride) =
                        if pass.resumes { (tile_sums.cast_const(), stride) } else { (bias.as_ptr(), 0) };
                    let target = match is_direct {
                        true => Target { out, rows: &self.targets[top..], clamp },
                        false => Target { out: tile_sums, rows: &in_sums, clamp },
                    };
                    tile.multiply(simd, [height, vectors], start, start_stride, &target);
                    if is_direct {
                        store.activate(simd, width, targets, out);
                    } else {
                        store.write(simd, &sums.0, width, targets, out);
                    }
                }
                (top, index) = (top + targets.len(), index + 1);
            }
            columns.start += width;
        }
    }
}
