//! The inner loops: some rows of activations times one panel of weights.
//!
//! The tiling is written once, over [`Dot`]; each instruction set supplies the step.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod amx;
#[cfg(any(target_arch = "x86_64", test))]
mod check;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
mod spread;
#[cfg(any(target_arch = "x86_64", test))]
mod vnni;
#[cfg(target_arch = "x86_64")]
mod x86;

#[cfg(target_arch = "x86_64")]
pub(super) use x86::add_remainder;

pub(super) use spread::Spread;

use super::limit::Limit;
use super::shuffled;
use crate::Isa;
use crate::simd::{opaque, prefetch};

/// How a kernel wants its activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Form {
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    UnsignedBytes,
    #[cfg_attr(not(target_arch = "aarch64"), allow(dead_code))]
    SignedBytes,
    /// `i16`.
    Words,
    /// Each unsigned byte `x`, then `255 − x`. The weights are packed by [`shuffled::pack`].
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    Mirrored,
}

impl Form {
    pub(super) fn size(self) -> usize {
        if matches!(self, Self::Words | Self::Mirrored) { 2 } else { 1 }
    }
}

/// Winograd's inner product, `x₀w₀ + x₂w₂ = (x₀ + w₂)(x₂ + w₀) − x₀x₂ − w₀w₂`, which trades multiplies for additions.
///
/// Each sum of a weight and an activation must fit an `i16`. A term for each row and one for each column are taken off.
#[derive(Clone, Copy)]
pub(super) struct Crossing {
    /// How many runs of four words are crossed at the start of each step. The rest are multiplied plainly.
    pub runs: usize,
    /// Writes the term of each row.
    pub row_terms: unsafe fn(x: &[i16], stride: usize, depth: usize, terms: &mut [i32]),
}

impl Crossing {
    /// `Σ w₀w₂ + w₁w₃` over the crossed runs.
    pub fn column_term(self, column: &[i16], step: usize) -> i32 {
        let runs = column.chunks_exact(step).flat_map(|step| &step.as_chunks::<4>().0[..self.runs]);
        runs.fold(0_i32, |sum, run| {
            let [a, b, c, d] = run.map(i32::from);
            sum.wrapping_add(a * c).wrapping_add(b * d)
        })
    }
}

pub(super) type RunSpread = unsafe fn(&Job<'_>, &Spread<'_>);

/// An inner loop, and what it asks of its operands.
///
/// A panel is one or two vectors of `lanes` columns wide. It holds `group` successive weights of its first column,
/// then those of the second, and so on.
pub(super) struct Kernel {
    pub name: &'static str,
    pub form: Form,
    /// The bytes of a packed weight: 1 or 2.
    pub weight_size: usize,
    pub lanes: usize,
    pub group: usize,
    /// The depth is padded to a multiple of this.
    pub step: usize,
    /// The rows of a full tile.
    pub rows: usize,
    /// Multiply-adds in a nanosecond, roughly, on a core of 3 GHz.
    pub rate: f32,
    /// What weights must meet for the loop not to saturate.
    pub limit: Option<Limit>,
    /// Present if the loop adds weights to activations before it multiplies.
    pub crossing: Option<Crossing>,
    /// Whether a register holds many rows, of up to 16 steps each. Such a loop waits on memory more than on multiplies.
    pub has_matrix_registers: bool,
    pub run: unsafe fn(&Job<'_>),
}

impl Kernel {
    /// The kernels for `isa`. At least one takes words on both sides and has no conditions.
    pub fn all(isa: Isa) -> &'static [Kernel] {
        match isa.set() {
            #[cfg(target_arch = "x86_64")]
            _ if isa.has_avx2() => vnni::x86::checked(isa).unwrap_or_else(|| x86::kernels(isa)),
            #[cfg(target_arch = "aarch64")]
            crate::InstructionSet::Neon => &neon::KERNELS[2..],
            #[cfg(target_arch = "aarch64")]
            crate::InstructionSet::NeonDot => &neon::KERNELS[1..],
            #[cfg(target_arch = "aarch64")]
            crate::InstructionSet::NeonI8mm => &neon::KERNELS,
            _ => &portable::KERNELS,
        }
    }

    /// The form of this kernel that takes a [`Spread`], if it has one, and whether that takes a twin.
    pub fn spread(&'static self) -> Option<(RunSpread, bool)> {
        #[cfg(target_arch = "x86_64")]
        return vnni::x86::spread(self).or_else(|| x86::spread(self));
        #[cfg(not(target_arch = "x86_64"))]
        None
    }

    /// Those that take words on both sides.
    pub fn for_words(isa: Isa) -> impl Iterator<Item = &'static Kernel> {
        Self::all(isa).iter().filter(|kernel| kernel.form == Form::Words && kernel.weight_size == 2)
    }

    /// The columns of a full panel.
    pub fn width(&self) -> usize {
        2 * self.lanes
    }

    /// The least and the greatest weight that can be packed.
    pub fn weight_range(&self) -> [i16; 2] {
        match self.form {
            Form::Mirrored => [-shuffled::GREATEST_WEIGHT, shuffled::GREATEST_WEIGHT],
            _ if self.weight_size == 1 => [i8::MIN.into(), i8::MAX.into()],
            _ => [i16::MIN, i16::MAX],
        }
    }

    /// The bytes that each step takes in a panel of `width` columns.
    pub fn step_bytes(&self, width: usize) -> usize {
        if self.form == Form::Mirrored {
            shuffled::step_bytes(self.lanes, width)
        } else {
            self.step * width * self.weight_size
        }
    }

    /// The elements that are read of a row of `terms`.
    pub fn padded_depth(&self, terms: usize) -> usize {
        #[cfg(target_arch = "x86_64")]
        if self.has_matrix_registers {
            return amx::slices(terms.div_ceil(self.step)).iter().product::<usize>() * self.step;
        }
        terms.next_multiple_of(self.step)
    }

    /// The time for one row of activations, in nanoseconds.
    pub fn row_nanos(&self, depth: usize, columns: usize) -> f32 {
        self.lines_nanos([1, depth], columns)
    }

    /// [`Self::row_nanos`] for a row that is `lines` pieces of `len` elements.
    pub fn lines_nanos(&self, [lines, len]: [usize; 2], columns: usize) -> f32 {
        if self.has_matrix_registers {
            // A short slice takes as long as a full one, and loading and storing the sums as long as another.
            let (slices, vectors) = (lines * len.div_ceil(64) + 1, columns.div_ceil(self.lanes));
            return (64 * slices * self.lanes) as f32 * matrix_registers_cost(vectors) / self.rate;
        }
        let depth = lines * len;
        let (depth, columns) = (depth.next_multiple_of(self.step) as f32, columns.next_multiple_of(self.lanes) as f32);
        let terms = if self.crossing.is_some() { 0.7 + (depth + columns) / 80.0 } else { 0.0 };
        depth * columns / self.rate + terms
    }
}

/// The time for `count` matrix registers along one side of a product. They go in pairs, so an odd one costs more.
pub(super) fn matrix_registers_cost(count: usize) -> f32 {
    count as f32 + 0.4 * (count % 2) as f32
}

/// One call of a kernel. Whoever makes it vouches that the pointers cover what the counts say.
pub(super) struct Job<'a> {
    pub x: *const u8,
    /// The bytes between rows of `x`.
    pub x_stride: usize,
    pub rows: usize,
    /// The depth, in the kernel's steps.
    pub steps: usize,
    /// For a kernel with a limit, they start on a cache line.
    pub weights: *const u8,
    /// Whether the panel is two vectors wide, not one.
    pub full: bool,
    /// What each column's sum starts from.
    pub start: &'a [i32],
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    pub row_terms: &'a [i32],
    pub sums: *mut i32,
    pub sums_stride: usize,
    /// The next panel, which is only prefetched and need not exist.
    pub ahead: *const u8,
    /// How many bytes to prefetch, for a kernel with matrix registers. The others take a panel's.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    pub ahead_len: usize,
}

/// One step along the depth, for a tile of `R` rows and `V` vectors.
///
/// Every method needs the instruction set of its implementation, and pointers from a valid [`Job`].
trait Dot {
    /// `LANES` sums, laid out as an array of `i32`.
    type Sums: Copy;
    const LANES: usize;
    /// The bytes of a row that one step takes.
    const X_BYTES: usize;
    /// The bytes of weights that one step takes for each vector.
    const WEIGHT_BYTES: usize;
    /// The bytes of a panel that one step takes beside those.
    const SHARED_BYTES: usize = 0;
    /// How many cache lines of the next panel a long step asks for. With 0, the steps are short and go in twos.
    const PREFETCHES: usize = 0;

    unsafe fn step<const R: usize, const V: usize>(sums: &mut [[Self::Sums; V]; R], x: [*const u8; R], w: *const u8);

    /// Rearranges the sums before the first step, if the step keeps them in an order of its own.
    #[inline(always)]
    unsafe fn begin<const R: usize, const V: usize>(_sums: &mut [[Self::Sums; V]; R]) {}

    /// Corrects the sums of the rows from `row` on, after the last step.
    #[inline(always)]
    unsafe fn finish<const R: usize, const V: usize>(_sums: &mut [[Self::Sums; V]; R], _job: &Job<'_>, _row: usize) {}
}

/// Does `job` in tiles of `R` rows.
#[inline(always)]
unsafe fn panel<D: Dot, const R: usize>(job: &Job<'_>) {
    // SAFETY: the caller's promises are passed on.
    unsafe { if job.full { tiles::<D, R, 2>(job) } else { tiles::<D, R, 1>(job) } }
}

#[inline(always)]
unsafe fn tiles<D: Dot, const R: usize, const V: usize>(job: &Job<'_>) {
    let mut at = Cursor { row: 0, x: job.x, sums: job.sums, ahead: Ahead::of::<D, R, V>(job) };
    // SAFETY: the caller vouches for the job.
    unsafe {
        tiles_of::<D, R, V>(job, &mut at);
        if R > 4 {
            tiles_of::<D, 2, V>(job, &mut at);
        }
        tiles_of::<D, 1, V>(job, &mut at);
    }
}

/// The first row that is not done yet.
struct Cursor {
    row: usize,
    x: *const u8,
    sums: *mut i32,
    ahead: Ahead,
}

/// Does as many tiles of `R` rows as are left.
#[inline(always)]
unsafe fn tiles_of<D: Dot, const R: usize, const V: usize>(job: &Job<'_>, at: &mut Cursor) {
    let (step_bytes, mut offsets) = (D::SHARED_BYTES + V * D::WEIGHT_BYTES, [0; R]);
    for (row, offset) in offsets.iter_mut().enumerate().skip(1) {
        *offset = opaque(row * job.x_stride);
    }
    // SAFETY: the job covers `steps` steps of these rows, and `V` vectors of starts and sums.
    unsafe {
        let end = job.weights.add(job.steps * step_bytes);
        while at.row + R <= job.rows {
            let mut sums = [[job.start.as_ptr().cast::<D::Sums>().read_unaligned(); V]; R];
            for sums in &mut sums {
                for (vector, sum) in sums.iter_mut().enumerate() {
                    *sum = job.start.as_ptr().cast::<D::Sums>().add(vector).read_unaligned();
                }
            }
            D::begin(&mut sums);
            let (mut first, mut weights) = (at.x, job.weights);
            if D::PREFETCHES > 0 {
                while weights != end {
                    D::step(&mut sums, rows(first, offsets), weights);
                    (0..D::PREFETCHES).for_each(|_| at.ahead.prefetch(1));
                    (first, weights) = (first.add(D::X_BYTES).map_addr(opaque), weights.add(step_bytes));
                }
            } else {
                if job.steps % 2 == 1 {
                    D::step(&mut sums, rows(first, offsets), weights);
                    at.ahead.prefetch(1);
                    (first, weights) = (first.add(D::X_BYTES), weights.add(step_bytes));
                }
                while weights != end {
                    D::step(&mut sums, rows(first, offsets), weights);
                    D::step(&mut sums, rows(first.add(D::X_BYTES), offsets), weights.add(step_bytes));
                    if R == 1 {
                        at.ahead.prefetch(1);
                    }
                    at.ahead.prefetch(if R == 1 { 1 } else { 2 });
                    (first, weights) = (first.add(2 * D::X_BYTES).map_addr(opaque), weights.add(2 * step_bytes));
                }
            }
            D::finish(&mut sums, job, at.row);
            for sums in &sums {
                for (vector, &sums) in sums.iter().enumerate() {
                    at.sums.add(vector * D::LANES).cast::<D::Sums>().write_unaligned(sums);
                }
                at.sums = at.sums.wrapping_add(job.sums_stride);
            }
            (at.row, at.x) = (at.row + R, at.x.wrapping_add(R * job.x_stride));
        }
    }
}

#[inline(always)]
fn rows<const R: usize>(first: *const u8, offsets: [usize; R]) -> [*const u8; R] {
    let mut rows = [first; R];
    for (row, offset) in rows.iter_mut().zip(offsets) {
        *row = first.wrapping_add(offset);
    }
    rows
}

struct Ahead {
    at: *const u8,
    by: usize,
}

impl Ahead {
    /// The next panel arrives while this one is used. Going somewhat past its end is cheaper than a division.
    #[inline(always)]
    fn of<D: Dot, const R: usize, const V: usize>(job: &Job<'_>) -> Self {
        let bytes = (D::SHARED_BYTES + V * D::WEIGHT_BYTES) / D::PREFETCHES.max(1);
        Self { at: job.ahead, by: (bytes >> (job.rows / R).max(1).ilog2()).max(1) }
    }

    #[inline(always)]
    fn prefetch(&mut self, steps: usize) {
        prefetch(self.at);
        self.at = self.at.wrapping_add(steps * self.by);
    }
}
