//! Float rows times weights that stay compressed in memory, and are unpacked a cache-sized piece at a time.

use half::f16;

use crate::Isa;
use crate::float::Finish;
use crate::float::product::{PANEL, Product};
use crate::pool::{Pool, Tile};
use crate::simd::{Floats, Simd, clamp, dispatch};

/// The lines of a panel that are unpacked at once: 16 KiB.
const PIECE: usize = 256;

/// The rows that share one unpacking.
const BAND: usize = 96;

/// Where a panel is one vector, a product with it alone waits on its loads. So several are unpacked side by side.
const MOST_PANELS: usize = 4;

/// One row of a panel.
type Line = [f32; PANEL];

/// Quantized weights to pack, as `[columns][depth]`.
#[derive(Clone, Copy)]
pub struct BlockCodes<'a> {
    /// The code at `(column, index along the depth)`, from −128 to 127.
    pub code: &'a dyn Fn(usize, usize) -> i8,
    /// How many weights along the depth share a grid.
    pub block: usize,
    /// The scale and zero point at `(column, block)`.
    pub grid: &'a dyn Fn(usize, usize) -> (f32, i32),
}

/// A `depth × columns` matrix of weights, in panels of 16 columns.
#[derive(Clone, Debug)]
pub struct CompressedWeights {
    depth: usize,
    columns: usize,
    lines: Lines,
    block: usize,
    /// For each panel and block, the factor and the offset that turn a code into its weight.
    grids: Vec<[Line; 2]>,
}

#[derive(Clone, Debug)]
enum Lines {
    Halves(Vec<[f16; PANEL]>),
    Bytes(Vec<[i8; PANEL]>),
    /// Each code plus 8. The first eight columns are the low halves of the bytes.
    Nibbles(Vec<[u8; PANEL / 2]>),
}

/// For each panel, `len` lines of `value(column, index)`, with the default past the last column.
fn panels<T: Default>(columns: usize, len: usize, value: impl Fn(usize, usize) -> T) -> Vec<[T; PANEL]> {
    let line = |at: usize| {
        let first = at / len * PANEL;
        std::array::from_fn(|lane| if first + lane < columns { value(first + lane, at % len) } else { T::default() })
    };
    (0..columns.div_ceil(PANEL) * len).map(line).collect()
}

impl CompressedWeights {
    /// Packs half-size floats, given by `(column, index along the depth)`.
    pub fn halves([depth, columns]: [usize; 2], weight: &dyn Fn(usize, usize) -> f16) -> Self {
        let grids = vec![[[1.0; PANEL], [0.0; PANEL]]; columns.div_ceil(PANEL)];
        Self { depth, columns, lines: Lines::Halves(panels(columns, depth, weight)), block: depth.max(1), grids }
    }

    /// Packs integers, two to a byte if all lie from −8 to 7.
    pub fn codes([depth, columns]: [usize; 2], codes: BlockCodes<'_>) -> Self {
        let bytes = panels(columns, depth, codes.code);
        let small = bytes.as_flattened().iter().all(|code| (-8..8).contains(code));
        let (lines, excess) = if small {
            let pair =
                |line: &[i8; PANEL], lane: usize| (line[lane] + 8) as u8 | ((line[lane + PANEL / 2] + 8) as u8) << 4;
            (Lines::Nibbles(bytes.iter().map(|line| std::array::from_fn(|lane| pair(line, lane))).collect()), 8)
        } else {
            (Lines::Bytes(bytes), 0)
        };
        let grids = panels(columns, depth.div_ceil(codes.block), codes.grid);
        let line = |grids: &[(f32, i32); PANEL]| {
            [grids.map(|(scale, _)| scale), grids.map(|(scale, zero)| -scale * (zero + excess) as f32)]
        };
        Self { depth, columns, lines, block: codes.block, grids: grids.iter().map(line).collect() }
    }

    /// Multiplies the rows of `left` by these weights.
    pub fn multiply(&self, isa: Isa, left: &[f32], finish: Finish<'_>, out: &mut [f32], pool: &mut Pool) {
        if out.is_empty() {
            return;
        }
        let rows = out.len() / self.columns;
        let tasks = pool.tasks_for((rows + 3) * self.columns * self.depth / 40);
        let size = [rows.div_ceil(rows.div_ceil(BAND)), self.columns.div_ceil(tasks).next_multiple_of(PANEL)];
        pool.tiles(out, self.columns, size, |tile, scratch| {
            dispatch!(isa, multiply_tile(self, left, finish, tile, scratch.slice(MOST_PANELS * (PIECE + BAND))));
        });
    }

    /// Hands `sink` the lines of a panel from `start` to `end`, as floats.
    #[inline(always)]
    fn unpack<S: Simd>(&self, simd: S, panel: usize, [mut start, end]: [usize; 2], sink: &mut impl Sink<S>) {
        while start < end {
            let block = start / self.block;
            let stop = end.min((block + 1) * self.block);
            let [factors, offsets] = &self.grids[panel * self.depth.div_ceil(self.block) + block];
            let ([low_factor, high_factor], [low_offset, high_offset]) = (halves(simd, factors), halves(simd, offsets));
            let span = panel * self.depth + start..panel * self.depth + stop;
            macro_rules! each_line {
                ($lines:ident, $line:ident => $codes:expr) => {
                    for (at, $line) in (start..).zip(&$lines[span]) {
                        let [low, high]: [S::F; 2] = $codes;
                        sink.take(
                            simd,
                            at,
                            [low.mul_add(low_factor, low_offset), high.mul_add(high_factor, high_offset)],
                        );
                    }
                };
            }
            match &self.lines {
                Lines::Halves(lines) => {
                    each_line!(lines, line => [simd.load_halves(line), simd.load_halves(&line[PANEL - S::LANES..])])
                }
                Lines::Bytes(lines) => each_line!(lines, line => widen(simd, line)),
                Lines::Nibbles(lines) => each_line!(lines, line => {
                    let pairs = u64::from_le_bytes(*line);
                    widen(simd, &bytemuck::cast([pairs, pairs >> 4].map(|half| (half & 0x0f0f_0f0f_0f0f_0f0f).to_le())))
                }),
            }
            start = stop;
        }
    }
}

/// The vectors of a line. Where one holds it all, both are that one.
#[inline(always)]
fn halves<S: Simd>(simd: S, line: &Line) -> [S::F; 2] {
    [simd.load(line), simd.load(&line[PANEL - S::LANES..])]
}

#[inline(always)]
fn widen<S: Simd>(simd: S, codes: &[i8; PANEL]) -> [S::F; 2] {
    [simd.to_floats(simd.load_ints(codes)), simd.to_floats(simd.load_ints(&codes[PANEL - S::LANES..]))]
}

/// Where unpacked lines go.
trait Sink<S: Simd> {
    fn take(&mut self, simd: S, at: usize, line: [S::F; 2]);
}

/// Keeps a piece of a panel for many rows.
struct Piece<'a>(&'a mut [Line]);

impl<S: Simd> Sink<S> for Piece<'_> {
    #[inline(always)]
    fn take(&mut self, _: S, at: usize, [low, high]: [S::F; 2]) {
        low.store(&mut self.0[at % PIECE]);
        high.store(&mut self.0[at % PIECE][PANEL - S::LANES..]);
    }
}

/// Multiplies a single row as the lines come.
struct Dot<'a, F> {
    row: &'a [f32],
    /// Two sets of sums take turns, so that neither waits on its last addition.
    sums: [[F; 2]; 2],
}

impl<S: Simd> Sink<S> for Dot<'_, S::F> {
    #[inline(always)]
    fn take(&mut self, simd: S, at: usize, [low, high]: [S::F; 2]) {
        let (value, [next, waiting]) = (simd.splat(self.row[at]), self.sums);
        self.sums = [waiting, [value.mul_add(low, next[0]), value.mul_add(high, next[1])]];
    }
}

#[inline(always)]
fn multiply_tile<S: Simd>(
    simd: S,
    weights: &CompressedWeights,
    left: &[f32],
    finish: Finish<'_>,
    mut out: Tile<'_, f32>,
    lines: &mut [Line],
) {
    let (depth, rows, columns) = (weights.depth, out.rows(), out.columns());
    let (pieces, sums) = lines.split_at_mut(MOST_PANELS * PIECE);
    let left = &left[rows.start * depth..];
    let most = if S::LANES == PANEL && rows.len() > 1 { MOST_PANELS * PANEL } else { PANEL };
    for column in columns.clone().step_by(most) {
        let (panel, width) = (column / PANEL, most.min(columns.end - column));
        let panels = width.div_ceil(PANEL);
        let sums = &mut sums[..rows.len() * panels];
        let mut bias = [[0.0; PANEL]; MOST_PANELS];
        if let Some(all) = finish.bias {
            bias.as_flattened_mut()[..width].copy_from_slice(&all[column..][..width]);
        }
        if let [sum] = sums {
            let mut dot = Dot { row: left, sums: [halves(simd, &bias[0]), [simd.splat(0.0); 2]] };
            weights.unpack(simd, panel, [0, depth], &mut dot);
            (dot.sums[0][0] + dot.sums[1][0]).store(sum);
            (dot.sums[0][1] + dot.sums[1][1]).store(&mut sum[PANEL - S::LANES..]);
        } else {
            for row in sums.chunks_exact_mut(panels) {
                row.iter_mut().zip(&bias).for_each(|(sum, bias)| *sum = *bias);
            }
            for start in (0..depth).step_by(PIECE) {
                let len = PIECE.min(depth - start);
                for (index, piece) in pieces.chunks_exact_mut(len).take(panels).enumerate() {
                    weights.unpack(simd, panel + index, [start, start + len], &mut Piece(piece));
                }
                let product = Product::of_matrices([rows.len(), len, panels * PANEL], depth, panels * PANEL);
                product.run_here(simd, [&left[start..], pieces.as_flattened()], sums.as_flattened_mut(), true);
            }
        }
        for (row, sums) in rows.clone().zip(sums.as_flattened().chunks_exact(panels * PANEL)) {
            let out = &mut out.row(row)[column - columns.start..][..width];
            for (out, &sum) in out.iter_mut().zip(sums) {
                *out = clamp(sum, finish.clamp[0], finish.clamp[1]);
            }
            if let Some((residual, [low, high])) = finish.residual {
                for (out, &other) in out.iter_mut().zip(&residual[row * weights.columns + column..]) {
                    *out = clamp(*out + other, low, high);
                }
            }
        }
    }
}
