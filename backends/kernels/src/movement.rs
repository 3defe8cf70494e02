//! Copies that move elements without reading their values: transposes, slices, joins, broadcasts and gathers.
#![allow(unsafe_code)]

use std::slice::{from_raw_parts, from_raw_parts_mut};

use crate::pool::Pool;
use crate::row_major_strides;
use crate::strides::{Axis, Place, Walk};

/// The side of the squares in which a transpose works, so that it uses each cache line it touches.
const SQUARE: usize = 64;

/// The side of the blocks in which bytes are transposed.
const WORD: usize = size_of::<u64>();

/// Evaluates `$body` with `$len` a constant where that is short, since a call to `memcpy` would take longer than it.
macro_rules! with_short_lengths {
    ($len:ident, $body:expr) => {
        with_short_lengths!($len, $body, 1 2 3 4 8 16 32)
    };
    ($len:ident, $body:expr, $($short:literal)*) => {
        match $len {
            $($short => {
                let $len: usize = $short;
                $body
            })*
            _ => $body,
        }
    };
}

/// Copies a run of up to 64 bytes as two fixed halves, which may overlap.
#[inline(always)]
fn copy_run(from: &[u8], to: &mut [u8]) {
    let len = from.len();
    for half in [32, 16, 8] {
        if half < len && len <= 2 * half {
            to[..half].copy_from_slice(&from[..half]);
            return to[len - half..len].copy_from_slice(&from[len - half..]);
        }
    }
    to.copy_from_slice(from);
}

/// Where a copy reads: element `index` of the box is at `start + Σ index[axis] * strides[axis]`.
#[derive(Clone, Debug)]
pub struct Source {
    /// The first element.
    pub start: usize,
    /// The distance between neighbours along each axis, in elements.
    pub strides: Vec<isize>,
}

/// A planned copy of a strided view into a box within a row-major tensor.
#[derive(Debug)]
pub struct StridedCopy {
    /// The strides are in bytes, the source's first.
    outer: Vec<Axis<2>>,
    inner: [Axis<2>; 2],
    /// The bytes that lie together at both ends.
    run: usize,
    starts: [usize; 2],
    /// The least lengths of the source and the target.
    lens: [usize; 2],
}

struct Target(*mut u8);

// SAFETY: it is a `&mut [u8]`, of which threads write disjoint parts.
unsafe impl Sync for Target {}

impl StridedCopy {
    /// Plans to copy a box of `shape`, whose elements have `size` bytes, to `corner` in a tensor of shape `whole`.
    /// `None` if the box is empty, or has too many axes.
    pub fn new(shape: &[usize], size: usize, source: &Source, whole: &[usize], corner: &[usize]) -> Option<Self> {
        assert!([source.strides.len(), whole.len(), corner.len()] == [shape.len(); 3]);
        assert!((0..shape.len()).all(|axis| corner[axis] + shape[axis] <= whole[axis]));
        if shape.contains(&0) {
            return None;
        }
        let targets = row_major_strides(whole);
        let axis = |axis: usize| Axis {
            count: shape[axis],
            strides: [source.strides[axis], targets[axis]].map(|stride| stride * size as isize),
        };
        let mut axes = Walk::new((0..shape.len()).map(axis).chain([Axis { count: size, strides: [1, 1] }]))?.axes;
        let run = axes.pop_if(|axis| axis.strides == [1, 1]).map_or(1, |axis| axis.count);
        let starts =
            [source.start * size, corner.iter().zip(&targets).map(|(at, &by)| at * by as usize).sum::<usize>() * size];
        let lens = [0, 1].map(|end| {
            let reaches = axes.iter().map(|axis| (axis.count as isize - 1) * axis.strides[end]);
            assert!(starts[end] as isize + reaches.clone().filter(|&reach| reach < 0).sum::<isize>() >= 0);
            starts[end] + reaches.filter(|&reach| reach > 0).sum::<isize>() as usize + run
        });

        // The two innermost loops are the axes along which the target and the source are nearest to contiguous.
        let single = Axis { count: 1, strides: [0, 0] };
        let written = axes.pop().unwrap_or(single);
        let nearest = (0..axes.len()).min_by_key(|&axis| axes[axis].strides[0].unsigned_abs());
        let read = nearest.map_or(single, |axis| axes.remove(axis));
        let inner = if written.count < 16 && read.count > written.count { [written, read] } else { [read, written] };
        Some(Self { outer: axes, inner, run, starts, lens })
    }

    /// Copies from `source` into the box in `out`, and leaves the rest of `out` alone.
    pub fn run(&self, source: &[u8], out: &mut [u8], pool: &mut Pool) {
        assert!(self.lens[0] <= source.len() && self.lens[1] <= out.len());
        let ([rows, columns], target) = (self.inner, &Target(out.as_mut_ptr()));
        let planes: usize = self.outer.iter().map(|axis| axis.count).product();
        let (down, across) = (rows.count.div_ceil(SQUARE), columns.count.div_ceil(SQUARE));
        let squares = planes * down * across;
        let tasks = pool.tasks_for(planes * rows.count * columns.count * (self.run + 8) / 24).min(squares);
        pool.run(tasks, &|task, _| {
            let (first, end) = (squares * task / tasks, squares * (task + 1) / tasks);
            let mut place = Place::after(&self.outer, first / (down * across));
            let (mut y, mut x) = (first / across % down, first % across);
            for _ in first..end {
                let [from, to] = [0, 1].map(|end| {
                    let within = y as isize * rows.strides[end] + x as isize * columns.strides[end];
                    self.starts[end] as isize + place.offsets[end] + within * SQUARE as isize
                });
                let side = |axis: Axis<2>, at: usize| Axis { count: SQUARE.min(axis.count - at * SQUARE), ..axis };
                let (square, run) = ([side(rows, y), side(columns, x)], self.run);
                // SAFETY: `lens` bounds every offset of the walk. The target is a box in a row-major tensor, so no two
                // places share a byte, and each square belongs to one task.
                unsafe {
                    with_short_lengths!(
                        run,
                        copy_square(square, run, source.as_ptr().offset(from), target.0.offset(to))
                    )
                }
                (y, x) = if x + 1 < across { (y, x + 1) } else { (y + 1, 0) };
                if y == down {
                    y = 0;
                    place.advance(&self.outer);
                }
            }
        });
    }
}

/// # Safety
/// Every run that the axes reach from `from` must be readable, and from `to` writable by this thread alone.
#[inline(always)]
unsafe fn copy_square([rows, columns]: [Axis<2>; 2], run: usize, from: *const u8, to: *mut u8) {
    if run == 1 && rows.count.min(columns.count) >= WORD {
        for (along, across) in [(rows, columns), (columns, rows)] {
            if along.strides[0] == 1 && across.strides[1] == 1 {
                // SAFETY: the caller's promise.
                return unsafe { transpose_bytes(along, across, from, to) };
            }
        }
    }
    if run == 4 && rows.strides[1] == 4 && columns.strides == [4, 4 * rows.count as isize] {
        let (plane, len) = (rows.strides[0], columns.count);
        // SAFETY: the caller's promise.
        unsafe {
            match rows.count {
                2 => return interleave::<2>(from, plane, len, to),
                3 => return interleave::<3>(from, plane, len, to),
                4 => return interleave::<4>(from, plane, len, to),
                _ => {}
            }
        }
    }
    for row in 0..rows.count as isize {
        for column in 0..columns.count as isize {
            let [read, written] = [0, 1].map(|end| row * rows.strides[end] + column * columns.strides[end]);
            // SAFETY: the caller's promise.
            unsafe { copy_run(from_raw_parts(from.offset(read), run), from_raw_parts_mut(to.offset(written), run)) }
        }
    }
}

/// Makes `len` pixels from a few planes of 32-bit values, as when an image comes in.
///
/// # Safety
/// As for [`copy_square`].
#[inline(always)]
unsafe fn interleave<const PLANES: usize>(from: *const u8, plane: isize, len: usize, to: *mut u8) {
    for pixel in 0..len {
        // SAFETY: the caller's promise.
        unsafe {
            let value = |index: usize| from.offset(index as isize * plane).cast::<u32>().add(pixel).read_unaligned();
            to.cast::<[u32; PLANES]>().add(pixel).write_unaligned(std::array::from_fn(value));
        }
    }
}

/// Transposes eight words of eight bytes at a time. Blocks at the edges overlap the ones before them.
///
/// # Safety
/// As for [`copy_square`]. The source is contiguous `along`, the target `across`, and each has at least a word.
unsafe fn transpose_bytes(along: Axis<2>, across: Axis<2>, from: *const u8, to: *mut u8) {
    let starts = |count: usize| (0..count).step_by(WORD).map(move |start| start.min(count - WORD) as isize);
    for i in starts(along.count) {
        for j in starts(across.count) {
            let mut words = [0; WORD];
            for (word, j) in words.iter_mut().zip(j..) {
                // SAFETY: these are the runs `i..i + WORD` of line `j`.
                *word =
                    u64::from_le_bytes(unsafe { from.offset(j * across.strides[0] + i).cast::<[u8; WORD]>().read() });
            }
            // Swapping the off-diagonal quarters of blocks of 8, then 4, then 2.
            for (half, mask) in [(4, 0x0000_0000_ffff_ffff), (2, 0x0000_ffff_0000_ffff), (1, 0x00ff_00ff_00ff_00ff)] {
                for pair in 0..WORD / 2 {
                    let upper = pair / half * 2 * half + pair % half;
                    let difference = (words[upper] >> (8 * half) ^ words[upper + half]) & mask;
                    words[upper] ^= difference << (8 * half);
                    words[upper + half] ^= difference;
                }
            }
            for (word, i) in words.into_iter().zip(i..) {
                // SAFETY: these are the runs `j..j + WORD` of line `i`.
                unsafe { to.offset(i * along.strides[1] + j).cast::<[u8; WORD]>().write(word.to_le_bytes()) }
            }
        }
    }
}

/// Fills `out` with runs of `run` bytes: for each `period` bytes of `source`, the runs that start at `starts`.
pub fn gather(source: &[u8], period: usize, starts: &[usize], run: usize, out: &mut [u8], pool: &mut Pool) {
    let nanos = (out.len() + 8 * out.len() / run.max(1)) / 16;
    pool.rows(out, run, nanos, |first, mut out, _| {
        let (mut source, mut skipped) = (&source[first / starts.len() * period..], first % starts.len());
        while !out.is_empty() {
            let part = out.split_off_mut(..out.len().min((starts.len() - skipped) * run)).expect("within the length");
            with_short_lengths!(run, {
                for (out, &start) in part.chunks_exact_mut(run).zip(&starts[skipped..]) {
                    copy_run(&source[start..start + run], out);
                }
            });
            (source, skipped) = (&source[period..], 0);
        }
    });
}

/// Fills `out` with copies of `element`.
pub fn fill(element: &[u8], out: &mut [u8]) {
    if element.iter().all(|&byte| byte == element[0]) {
        return out.fill(element[0]);
    }
    let len = element.len();
    with_short_lengths!(len, out.chunks_exact_mut(len).for_each(|out| out.copy_from_slice(element)));
}
