//! Reductions along the middle axis of `[outer, len, inner]`.

use bytemuck::{Zeroable, cast_slice};

use super::{Number, add_to, for_storage};
use crate::pool::{Pool, Scratch};
use crate::simd::{Simd, dispatch};
use crate::{Encoder, Isa, Storage};

/// Short rows are laid side by side up to this width, so that every loop is long enough to vectorize.
const WIDTH: usize = 256;

/// Long rows are cut to this width, so that the running results stay in the first-level cache.
const STRIP: usize = 2048;

/// How the values along an axis are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Fold {
    Sum,
    Max,
    Min,
}

struct Reduction<'a> {
    fold: Fold,
    zero: i32,
    len: usize,
    inner: usize,
    encoder: &'a Encoder,
}

/// Encodes the fold of `value - zero` along the middle axis. Sums of codes must fit 32 bits, and `len` is not 0.
pub fn reduce(
    isa: Isa,
    fold: Fold,
    (values, storage, zero): (&[u8], Storage, i32),
    [len, inner]: [usize; 2],
    encoder: &Encoder,
    out: &mut [u8],
    pool: &mut Pool,
) {
    for_storage!(storage, typed(isa, &Reduction { fold, zero, len, inner, encoder }, values, out, pool));
}

fn typed<T: Number>(isa: Isa, plan: &Reduction, values: &[u8], out: &mut [u8], pool: &mut Pool) {
    let (values, size) = (cast_slice::<u8, T>(values), plan.encoder.storage.size());
    // Threads may share a long row, since its columns are summed in the same order however it is cut.
    let unit = if plan.inner > WIDTH { 32 } else { plan.inner };
    pool.rows(out, unit * size, values.len() / 8, |first, out, scratch| {
        dispatch!(narrow isa, band::<T>(plan, values, first * unit, out, scratch));
    });
}

#[inline(always)]
fn band<S: Simd, T: Number>(
    simd: S,
    plan: &Reduction,
    values: &[T],
    mut at: usize,
    mut out: &mut [u8],
    scratch: &mut Scratch,
) {
    let Reduction { fold, zero, len, inner, encoder } = *plan;
    let mut carver = scratch.carve(Scratch::bytes_for::<f32>(2 * STRIP));
    let (partial, results) = (carver.take::<T::Sum>(STRIP), carver.take::<f32>(STRIP));
    let (size, side_by_side) = (encoder.storage.size(), 1 << (WIDTH / inner).clamp(1, len).ilog2());
    let offset = if fold == Fold::Sum { zero * len as i32 } else { zero };
    while !out.is_empty() {
        let width = STRIP.min(inner - at % inner).min(out.len() / size);
        let rows = &values[at / inner * len * inner + at % inner..][..(len - 1) * inner + width];
        let mut live = side_by_side * width;
        partial[..live].fill(match fold {
            Fold::Sum => T::Sum::zeroed(),
            Fold::Max => T::Sum::LEAST,
            Fold::Min => T::Sum::GREATEST,
        });
        for row in rows.chunks(side_by_side * inner) {
            combine(fold, &mut partial[..live], row);
        }
        while live > width {
            live /= 2;
            let (low, high) = partial.split_at_mut(live);
            for (low, &high) in low.iter_mut().zip(&*high) {
                *low = match fold {
                    Fold::Sum => *low + high,
                    Fold::Max => low.greater(high),
                    Fold::Min => low.lesser(high),
                };
            }
        }
        for (result, &sum) in results.iter_mut().zip(&partial[..width]) {
            *result = T::centered(sum, offset);
        }
        encoder.encode(simd, &results[..width], out.split_off_mut(..width * size).expect("within the length"));
        at += width;
    }
}

#[inline(always)]
fn combine<T: Number>(fold: Fold, partial: &mut [T::Sum], row: &[T]) {
    match fold {
        Fold::Sum => add_to(partial, row),
        Fold::Max => partial.iter_mut().zip(row).for_each(|(most, value)| *most = most.greater(value.widen())),
        Fold::Min => partial.iter_mut().zip(row).for_each(|(least, value)| *least = least.lesser(value.widen())),
    }
}
