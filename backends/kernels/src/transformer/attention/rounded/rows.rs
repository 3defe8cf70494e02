//! Measuring and rounding the rows of one head.

use std::ops::{Add, Range};

use super::Job;
use crate::simd::square::fold_each;
use crate::simd::{Floats, MAX_LANES, Simd, prefetch_floats};

/// One head's queries, keys or values.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a> {
    pub values: &'a [f32],
    pub count: usize,
    pub stride: usize,
    pub width: usize,
}

impl Rows<'_> {
    /// Four vectors of a row from column `first` on, with zeros past its end.
    #[inline(always)]
    fn run<S: Simd>(self, simd: S, index: usize, first: usize) -> [S::F; 4] {
        let (row, mut run) = (&self.values[index * self.stride..][first..self.width], [simd.splat(0.0); 4]);
        for (part, x) in run.iter_mut().enumerate() {
            let at = part * S::LANES;
            *x = match row.len() >= 4 * S::LANES {
                true => simd.load(&row[at..]),
                false => simd.load_part(&row[at.min(row.len())..]),
            };
        }
        run
    }

    /// Asks for some columns of a row, which need not exist. No processor foresees such strides.
    #[inline(always)]
    pub fn fetch(self, index: usize, columns: Range<usize>) {
        prefetch_floats(self.values.as_ptr().wrapping_add(index * self.stride + columns.start), columns.len());
    }

    /// Writes each column's mean, and its greatest distance from that.
    #[inline(always)]
    pub fn measure<S: Simd>(self, simd: S, means: &mut [f32], reaches: &mut [f32]) {
        means.fill(0.0);
        reaches.fill(0.0);
        for first in (0..self.width).step_by(4 * S::LANES) {
            let [mut totals, mut lows, mut highs] =
                [[simd.splat(0.0); 4], [simd.splat(f32::MAX); 4], [simd.splat(f32::MIN); 4]];
            for index in 0..self.count {
                for (part, &x) in self.run(simd, index, first).iter().enumerate() {
                    (totals[part], lows[part], highs[part]) = (totals[part] + x, lows[part].min(x), highs[part].max(x));
                }
            }
            for part in 0..4 {
                let (at, mean) = (first + part * S::LANES, totals[part] / simd.splat(self.count as f32));
                mean.store(&mut means[at..]);
                (highs[part] - mean).max(mean - lows[part]).store(&mut reaches[at..]);
            }
        }
    }

    /// At most `count` rows, from `first` on.
    #[inline(always)]
    pub fn part(self, first: usize, count: usize) -> Self {
        Self { values: &self.values[first * self.stride..], count: count.min(self.count - first), ..self }
    }

    /// A [run](Self::run) less its columns' means, and times their factors.
    #[inline(always)]
    pub fn centred<S: Simd>(self, simd: S, index: usize, first: usize, [means, factors]: [&[f32]; 2]) -> [S::F; 4] {
        let mut run = self.run(simd, index, first);
        let (means, factors) = (&means[first..][..4 * S::LANES], &factors[first..][..4 * S::LANES]);
        for (part, x) in run.iter_mut().enumerate() {
            let at = part * S::LANES;
            *x = (*x - simd.load(&means[at..])) * simd.load(&factors[at..]);
        }
        run
    }

    /// Rounds up to `LANES` [centred](Self::centred) rows into `lanes`. Gives each one's step, and the sum of its codes.
    #[inline(always)]
    pub fn round<S: Simd>(self, simd: S, job: &Job<'_>, columns: [&[f32]; 2], lanes: &mut [i32]) -> [S::F; 2] {
        let (depth, least) = (columns[0].len(), simd.splat(f32::MIN_POSITIVE * job.most[0]));
        let (runs, mut reaches) = (depth / (4 * S::LANES), [least; MAX_LANES]);
        for (index, reach) in reaches[..self.count].iter_mut().enumerate() {
            for run in 0..runs {
                let [a, b, c, d] = self.centred(simd, index, run * 4 * S::LANES, columns);
                *reach = reach.max(simd.abs(a).max(simd.abs(b)).max(simd.abs(c).max(simd.abs(d))));
            }
        }
        let steps = fold_each(simd, &reaches, S::F::max) / simd.splat(job.most[0]);
        let (mut factors, mut totals) = ([0.0; MAX_LANES], [simd.splat(0.0); MAX_LANES]);
        (simd.splat(1.0) / steps).store(&mut factors);
        let row_lanes = depth / job.kernel.group();
        for index in 0..self.count {
            let mut total = simd.splat_int(0);
            for run in 0..runs {
                let (values, mut codes) = (self.centred(simd, index, run * 4 * S::LANES, columns), [total; 4]);
                for part in 0..4 {
                    codes[part] = simd.round_to_ints(values[part] * simd.splat(factors[index]));
                    total = simd.add_ints(total, codes[part]);
                }
                job.kernel.narrow(simd, codes, 128, run, &mut lanes[index * row_lanes..]);
            }
            totals[index] = simd.to_floats(total);
        }
        [steps, fold_each(simd, &totals, S::F::add)]
    }
}
