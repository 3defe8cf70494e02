//! Products of matrices that both change from run to run, so that packing has to be cheap.
#![allow(unsafe_code)]

use bytemuck::cast_slice;

use super::dot::{Job, Kernel};
use super::split::{part, pieces};
use super::store::{Block, Sink, Store};
use super::{Codes, Requantizer};
use crate::Isa;
use crate::float::Matrices;
use crate::pool::{Pool, Scratch};
use crate::simd::{Simd, dispatch};

/// The rows and columns that are stored together.
const BLOCK: usize = 64;

/// For each pair of matrices of bytes, `bias + (a − zero)·(b − zero)`, exactly.
pub struct Product {
    isa: Isa,
    kernel: &'static Kernel,
    /// Rows, depth and columns.
    size: [usize; 3],
    operands: [(Matrices, Codes); 2],
    /// Padded to whole vectors.
    bias: Vec<i32>,
}

impl Product {
    /// `bias` has one value for each column, or none. The first operand cannot be transposed.
    ///
    /// Gives `None` unless both operands are bytes and every sum fits an `i32`.
    pub fn new(isa: Isa, size: [usize; 3], operands: [(Matrices, Codes); 2], bias: &[i64]) -> Option<Self> {
        let [_, depth, columns] = size;
        let [(a, _), (b, _)] = &operands;
        assert!(!a.transposed && a.order.len() == b.order.len() && (bias.is_empty() || bias.len() == columns));
        let greatest = (depth as u64).saturating_mul(255 * 255);
        let greatest = greatest.saturating_add(bias.iter().map(|bias| bias.unsigned_abs()).max().unwrap_or(0));
        let bytes = operands.iter().all(|(_, codes)| codes.storage.size() == 1);
        if !bytes || size.contains(&0) || greatest > i32::MAX as u64 {
            return None;
        }
        let kernel = Kernel::for_words(isa).find(|kernel| kernel.row_terms.is_none())?;
        let mut bias: Vec<_> = bias.iter().map(|&bias| bias as i32).collect();
        bias.resize(columns.next_multiple_of(kernel.lanes), 0);
        Some(Self { isa, kernel, size, operands, bias })
    }

    /// The inner loop that was chosen, for profiles.
    pub fn name(&self) -> String {
        format!("{}, packed each run", self.kernel.name)
    }

    /// Multiplies into `out`. `residual` is what [`Requantizer::then_add`] adds, and is otherwise empty.
    pub fn run(
        &self,
        operands: [&[u8]; 2],
        requantizer: &Requantizer,
        residual: &[u8],
        out: &mut [u8],
        pool: &mut Pool,
    ) {
        let ([rows, depth, columns], count) = (self.size, self.operands[0].0.order.len());
        let sink = Sink::new(Store::Requantized(requantizer, residual), [count * rows, columns], out);
        let nanos = (count * rows) as f32 * self.kernel.row_nanos(depth, columns);
        let tasks = pool.tasks_for(nanos as usize).min(pool.threads()).min(count * rows);
        pool.run(tasks, &|task, scratch| {
            // SAFETY: no two tasks share a row.
            unsafe { dispatch!(self.isa, work(self, operands, part(count * rows, 1, tasks, task), &sink, scratch)) }
        });
    }
}

impl std::fmt::Debug for Product {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Product({:?})", self.size)
    }
}

/// Takes a code to its distance from the zero point.
#[derive(Clone, Copy)]
struct Centre {
    flip: u8,
    zero: i16,
}

impl Centre {
    fn new(codes: Codes) -> Self {
        let (flip, zero) = codes.read_as(false);
        Self { flip: flip as u8, zero: zero as i16 }
    }

    #[inline(always)]
    fn of(self, code: u8) -> i16 {
        i16::from(code ^ self.flip) - self.zero
    }
}

/// Packs `b` into panels of `padded` weights a column. What lies past the last column is left as it is.
#[inline(always)]
fn pack<const GROUP: usize>(product: &Product, b: &[u8], padded: usize, panels: &mut [i16]) {
    let ([_, depth, columns], kernel, (matrices, codes)) = (product.size, product.kernel, &product.operands[1]);
    let centre = Centre::new(*codes);
    for (panel, first) in panels.chunks_mut(padded * kernel.width()).zip((0..columns).step_by(kernel.width())) {
        let (width, len) = (panel.len() / padded, kernel.width().min(columns - first));
        for (groups, at) in panel.as_chunks_mut::<GROUP>().0.chunks_exact_mut(width).zip((0..).step_by(GROUP)) {
            // The padding of the rows is zero, so any weight will do there.
            let depths: [usize; GROUP] = std::array::from_fn(|index| (at + index).min(depth - 1));
            if matrices.transposed {
                for (group, column) in groups.iter_mut().zip(b[first * depth..].chunks_exact(depth)) {
                    *group = depths.map(|at| centre.of(column[at]));
                }
            } else {
                let lines = depths.map(|at| &b[at * columns + first..][..len]);
                for (column, group) in groups[..len].iter_mut().enumerate() {
                    *group = lines.map(|line| centre.of(line[column]));
                }
            }
        }
    }
}

/// # Safety
/// Nothing else may use these rows of `sink` meanwhile.
#[inline(always)]
unsafe fn work<S: Simd>(
    _: S,
    product: &Product,
    [a, b]: [&[u8]; 2],
    all_rows: std::ops::Range<usize>,
    sink: &Sink<'_>,
    scratch: &mut Scratch,
) {
    let ([rows, depth, columns], kernel, [(a_matrices, a_codes), (b_matrices, _)]) =
        (product.size, product.kernel, &product.operands);
    let (padded, centre, most) =
        (depth.next_multiple_of(kernel.step), Centre::new(*a_codes), BLOCK.next_multiple_of(kernel.rows));
    let (panels_len, x_len) = (padded * product.bias.len(), padded * most);
    let mut carver = scratch.carve(
        Scratch::bytes_for::<i16>(panels_len)
            + Scratch::bytes_for::<i16>(x_len)
            + Scratch::bytes_for::<i32>(most * BLOCK),
    );
    let (panels, x, sums) =
        (carver.take::<i16>(panels_len), carver.take::<i16>(x_len), carver.take::<i32>(most * BLOCK));
    let mut packed = None;
    for index in all_rows.start / rows..all_rows.end.div_ceil(rows) {
        let matrix = b_matrices.order[index];
        if packed.replace(matrix) != Some(matrix) {
            let b = &b[matrix * depth * columns..][..depth * columns];
            if kernel.group == 1 {
                pack::<1>(product, b, padded, panels)
            } else {
                pack::<2>(product, b, padded, panels)
            }
        }
        for block in pieces(all_rows.start.max(index * rows)..all_rows.end.min((index + 1) * rows), kernel.rows, most) {
            let a = &a[(a_matrices.order[index] * rows + block.start - index * rows) * depth..][..block.len() * depth];
            for (row, codes) in x.chunks_exact_mut(padded).zip(a.chunks_exact(depth)) {
                row.iter_mut().zip(codes).for_each(|(word, &code)| *word = centre.of(code));
                row[depth..].fill(0);
            }
            for first in (0..columns).step_by(BLOCK) {
                let stride = BLOCK.min(product.bias.len() - first);
                for column in (0..stride).step_by(kernel.width()) {
                    let start = &product.bias[first + column..][..kernel.width().min(stride - column)];
                    let weights: &[u8] = cast_slice(&panels[(first + column) * padded..][..start.len() * padded]);
                    let job = Job {
                        x: x.as_ptr().cast(),
                        x_stride: 2 * padded,
                        rows: block.len(),
                        steps: padded / kernel.step,
                        weights: weights.as_ptr(),
                        full: start.len() > kernel.lanes,
                        start,
                        row_terms: &[],
                        extras: [&[], &[]],
                        sums: sums[column..].as_mut_ptr(),
                        sums_stride: stride,
                        ahead: weights.as_ptr_range().end,
                    };
                    // SAFETY: this CPU can run the kernel, and `x` and `sums` have room for `most` rows.
                    unsafe { (kernel.run)(&job) };
                }
                // SAFETY: the caller owns these rows.
                unsafe {
                    sink.write(Block { rows: block.clone(), columns: first..columns.min(first + BLOCK), stride }, sums)
                };
            }
        }
    }
}
