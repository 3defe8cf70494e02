//! The right operand of a product when it changes from run to run, so that packing has to be cheap.
#![allow(unsafe_code)]

use std::ops::Range;

use bytemuck::cast_slice;

use super::Codes;
use super::dot::{Job, Kernel};
use crate::Isa;
use crate::simd::Simd;

/// Takes a byte to its distance from the zero point.
#[derive(Clone, Copy)]
pub(crate) struct Centre {
    flip: u8,
    zero: i16,
}

impl Centre {
    pub fn new(codes: Codes) -> Self {
        let (flip, zero) = codes.read_as(false);
        Self { flip: flip as u8, zero: zero as i16 }
    }

    /// Writes the distances of `codes`, and fills the rest of `out` with zeros.
    #[inline(always)]
    pub fn write<S: Simd>(self, simd: S, codes: &[u8], out: &mut [i16]) {
        let (out, padding) = out.split_at_mut(codes.len());
        let [flips, zeros] = [i16::from(self.flip), self.zero].map(|word| bytemuck::cast([word; 2]));
        let whole = codes.len() / (2 * S::LANES) * 2 * S::LANES;
        for (out, codes) in out.chunks_exact_mut(2 * S::LANES).zip(codes.chunks_exact(2 * S::LANES)) {
            let words = simd.load_words(codes);
            simd.store_ints_part(simd.sub_words(simd.xor(words, simd.splat_int(flips)), simd.splat_int(zeros)), out);
        }
        for (out, &code) in out[whole..].iter_mut().zip(&codes[whole..]) {
            *out = i16::from(code ^ self.flip) - self.zero;
        }
        padding.fill(0);
    }
}

/// The sizes of a packed matrix of words, and the kernel that it is packed for.
#[derive(Clone, Copy)]
pub(crate) struct WordMatrix {
    kernel: &'static Kernel,
    depth: usize,
    columns: usize,
}

impl WordMatrix {
    pub fn new(isa: Isa, [depth, columns]: [usize; 2]) -> Self {
        let plain = Kernel::for_words(isa).filter(|kernel| kernel.crossing.is_none());
        let fastest = plain.min_by(|a, b| a.row_nanos(depth, columns).total_cmp(&b.row_nanos(depth, columns)));
        Self { kernel: fastest.expect("one kernel takes words"), depth, columns }
    }

    pub(super) fn kernel(&self) -> &'static Kernel {
        self.kernel
    }

    /// The words that are read of each row of the left operand. Those past the depth must be 0.
    pub fn padded_depth(&self) -> usize {
        self.depth.next_multiple_of(self.kernel.step)
    }

    /// The sums that are written for each row.
    pub fn padded_columns(&self) -> usize {
        self.columns.next_multiple_of(self.kernel.lanes)
    }

    pub fn packed_len(&self) -> usize {
        self.padded_depth() * self.padded_columns()
    }

    /// The words of working memory that packing needs.
    pub fn spare_len(&self) -> usize {
        self.padded_depth().max(2 * self.padded_columns())
    }

    /// Packs `source`.
    ///
    /// What meets the padding of the left operand, or lies past the last column, may be left as it is.
    #[inline(always)]
    pub fn pack<S: Simd>(&self, simd: S, source: Lines<'_>, packed: &mut [i16], spare: &mut [i16]) {
        simd.enter(
            #[inline(always)]
            || match self.kernel.group {
                1 => self.pack_groups::<S, 1>(simd, source, packed.as_chunks_mut().0, spare),
                _ => self.pack_groups::<S, 2>(simd, source, packed.as_chunks_mut().0, spare),
            },
        );
    }

    #[inline(always)]
    fn pack_groups<S: Simd, const GROUP: usize>(
        &self,
        simd: S,
        source: Lines<'_>,
        packed: &mut [[i16; GROUP]],
        spare: &mut [i16],
    ) {
        let Lines { bytes, stride, centre, are_columns } = source;
        let (groups, full, padded) = (self.padded_depth() / GROUP, self.kernel.width(), self.padded_columns());
        if are_columns {
            let words = &mut spare[..self.padded_depth()];
            for first in (0..self.columns).step_by(full) {
                let width = full.min(padded - first);
                let panel = &mut packed[first * groups..][..width * groups];
                for column in 0..width.min(self.columns - first) {
                    centre.write(simd, &bytes[(first + column) * stride..][..self.depth], words);
                    for (index, &group) in words.as_chunks::<GROUP>().0.iter().enumerate() {
                        // SAFETY: there are `groups` groups, and the column is within the width.
                        unsafe { *panel.get_unchecked_mut(index * width + column) = group };
                    }
                }
            }
            return;
        }
        let (even, odd) = spare[..2 * padded].split_at_mut(padded);
        for group in 0..self.depth.div_ceil(GROUP) {
            centre.write(simd, &bytes[group * GROUP * stride..][..self.columns], even);
            if GROUP == 2 && 2 * group + 1 < self.depth {
                centre.write(simd, &bytes[(2 * group + 1) * stride..][..self.columns], odd);
            }
            for first in (0..padded).step_by(full) {
                let width = full.min(padded - first);
                let out = packed[first * groups + group * width..][..width].as_chunks_mut::<8>().0;
                for ((out, even), odd) in
                    out.iter_mut().zip(even[first..].as_chunks::<8>().0).zip(odd[first..].as_chunks::<8>().0)
                {
                    *out = std::array::from_fn(|lane| {
                        std::array::from_fn(|row| if row == 0 { even[lane] } else { odd[lane] })
                    });
                }
            }
        }
    }

    /// Writes `start + x · packed` for `columns`, which start at a multiple of 32, in rows of `sums_stride`.
    ///
    /// `x` has rows of [`Self::padded_depth`] words, and `start` one value for each of the padded columns.
    pub fn multiply(
        &self,
        x: &[i16],
        packed: &[i16],
        columns: Range<usize>,
        start: &[i32],
        sums: &mut [i32],
        sums_stride: usize,
    ) {
        let (kernel, depth) = (self.kernel, self.padded_depth());
        let (rows, end) = (x.len() / depth, columns.end.next_multiple_of(kernel.lanes));
        assert!(
            columns.start.is_multiple_of(kernel.width())
                && end - columns.start <= sums_stride
                && rows * sums_stride <= sums.len()
        );
        for column in columns.clone().step_by(kernel.width()) {
            let start = &start[column..end.min(column + kernel.width())];
            let weights: &[u8] = cast_slice(&packed[column * depth..][..start.len() * depth]);
            let job = Job {
                x: x.as_ptr().cast(),
                x_stride: 2 * depth,
                rows,
                steps: depth >> kernel.step.trailing_zeros(),
                weights: weights.as_ptr(),
                full: start.len() > kernel.lanes,
                start,
                row_terms: &[],
                sums: sums[column - columns.start..].as_mut_ptr(),
                sums_stride,
                ahead: weights.as_ptr_range().end,
                ahead_len: 0,
            };
            // SAFETY: this CPU can run the kernel, and the slices and the assertion cover the job.
            unsafe { (kernel.run)(&job) };
        }
    }
}

/// The lines of a matrix of bytes.
#[derive(Clone, Copy)]
pub(crate) struct Lines<'a> {
    pub bytes: &'a [u8],
    /// The distance between lines.
    pub stride: usize,
    pub centre: Centre,
    /// Whether each line is a column, rather than a row.
    pub are_columns: bool,
}
