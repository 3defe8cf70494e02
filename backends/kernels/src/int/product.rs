//! Products of matrices that both change from run to run, so that packing has to be cheap.
#![allow(unsafe_code)]

mod wide;

use wide::work_wide;

use super::split::{part, pieces};
use super::store::{Block, Sink, Store};
use super::words::{Centre, Lines, WordMatrix};
use super::{Codes, Requantizer};
use crate::Isa;
use crate::float::Matrices;
use crate::pool::{Pool, Scratch};
use crate::simd::{Simd, dispatch};

/// The rows and columns that are stored together.
const BLOCK: usize = 64;

/// For each pair of matrices of codes, `bias + (a − zero)·(b − zero)`, exactly.
pub struct Product {
    isa: Isa,
    matrix: WordMatrix,
    /// Rows, depth and columns.
    size: [usize; 3],
    operands: [(Matrices, Codes); 2],
    bias: Vec<i64>,
    /// The bias, padded to whole vectors, if both operands are bytes and every sum fits an `i32`.
    starts: Option<Vec<i32>>,
}

impl Product {
    /// `bias` has one value for each column, or none. The first operand cannot be transposed.
    ///
    /// Gives `None` for floats, and for a depth of millions.
    pub fn new(isa: Isa, size: [usize; 3], operands: [(Matrices, Codes); 2], bias: &[i64]) -> Option<Self> {
        let [_, depth, columns] = size;
        let [(a, _), (b, _)] = &operands;
        assert!(!a.transposed && a.order.len() == b.order.len() && (bias.is_empty() || bias.len() == columns));
        let greatest = (depth as u64).saturating_mul(255 * 255);
        let greatest = greatest.saturating_add(bias.iter().map(|bias| bias.unsigned_abs()).max().unwrap_or(0));
        let bytes = operands.iter().all(|(_, codes)| codes.storage.size() == 1);
        if operands.iter().any(|(_, codes)| codes.storage.size() > 2) || size.contains(&0) || depth > wide::MOST_DEPTH {
            return None;
        }
        let matrix = WordMatrix::new(isa, [depth, columns]);
        let mut bias = bias.to_vec();
        bias.resize(matrix.padded_columns(), 0);
        let starts = (bytes && greatest <= i32::MAX as u64).then(|| bias.iter().map(|&bias| bias as i32).collect());
        Some(Self { isa, matrix, size, operands, bias, starts })
    }

    /// The inner loop that was chosen, for profiles.
    pub fn name(&self) -> String {
        format!("{}, packed each run", if self.starts.is_some() { self.matrix.kernel().name } else { "wide" })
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
        let nanos = (count * rows) as f32 * self.matrix.kernel().row_nanos(depth, columns);
        let tasks = pool.tasks_for(nanos as usize).min(pool.threads()).min(count * rows);
        pool.run(tasks, &|task, scratch| {
            let rows = part(count * rows, 1, tasks, task);
            // SAFETY: no two tasks share a row.
            unsafe {
                match &self.starts {
                    Some(starts) => dispatch!(self.isa, work(self, starts, operands, rows, &sink, scratch)),
                    None => dispatch!(narrow self.isa, work_wide(self, operands, rows, &sink, scratch)),
                }
            }
        });
    }
}

impl std::fmt::Debug for Product {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Product({:?})", self.size)
    }
}

/// # Safety
/// Nothing else may use these rows of `sink` meanwhile.
#[inline(always)]
unsafe fn work<S: Simd>(
    simd: S,
    product: &Product,
    starts: &[i32],
    [a, b]: [&[u8]; 2],
    all_rows: std::ops::Range<usize>,
    sink: &Sink<'_>,
    scratch: &mut Scratch,
) {
    let ([rows, depth, columns], matrix) = (product.size, product.matrix);
    let [(a_matrices, a_codes), (b_matrices, b_codes)] = &product.operands;
    let (padded, unit) = (matrix.padded_depth(), matrix.kernel().rows);
    let most = BLOCK.next_multiple_of(unit);
    let lens = [matrix.packed_len(), matrix.spare_len(), padded * most];
    let mut carver = scratch
        .carve(lens.map(Scratch::bytes_for::<i16>).iter().sum::<usize>() + Scratch::bytes_for::<i32>(most * BLOCK));
    let [panels, spare, x] = lens.map(|len| carver.take::<i16>(len));
    let sums = carver.take::<i32>(most * BLOCK);
    let mut packed = None;
    for index in all_rows.start / rows..all_rows.end.div_ceil(rows) {
        let right = b_matrices.order[index];
        if packed.replace(right) != Some(right) {
            let (bytes, are_columns) = (&b[right * depth * columns..], b_matrices.transposed);
            let stride = if are_columns { depth } else { columns };
            matrix.pack(simd, Lines { bytes, stride, centre: Centre::new(*b_codes), are_columns }, panels, spare);
        }
        for block in pieces(all_rows.start.max(index * rows)..all_rows.end.min((index + 1) * rows), unit, most) {
            let a = &a[(a_matrices.order[index] * rows + block.start - index * rows) * depth..][..block.len() * depth];
            let x = &mut x[..block.len() * padded];
            for (row, codes) in x.chunks_exact_mut(padded).zip(a.chunks_exact(depth)) {
                Centre::new(*a_codes).write(simd, codes, row);
            }
            for first in (0..columns).step_by(BLOCK) {
                let (columns, stride) = (first..columns.min(first + BLOCK), BLOCK.min(starts.len() - first));
                matrix.multiply(x, panels, columns.clone(), starts, sums, stride);
                // SAFETY: the caller owns these rows.
                unsafe { sink.write(Block { rows: block.clone(), columns, stride }, sums) };
            }
        }
    }
}
