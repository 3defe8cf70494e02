//! The operands of a convolution, before packing.

use bytemuck::cast_slice;

use crate::{Storage, Window};

/// The weights and bias of a convolution or matrix product.
#[derive(Clone, Copy, Debug)]
pub struct Filter<'a> {
    /// `[outputs, height, width, inputs / groups]`, with their zero points already taken off.
    pub weights: &'a [i16],
    /// One for each output channel, or empty.
    pub bias: &'a [i64],
    /// The input channels of all groups.
    pub inputs: usize,
    /// The output channels of all groups.
    pub outputs: usize,
    /// The number of groups.
    pub groups: usize,
}

impl<'a> Filter<'a> {
    /// A matrix `[outputs, inputs]` without a bias.
    pub fn matrix(weights: &'a [i16], [outputs, inputs]: [usize; 2]) -> Self {
        Self { weights, bias: &[], inputs, outputs, groups: 1 }
    }

    pub(super) fn check(&self, window: &Window) {
        assert!(self.inputs.is_multiple_of(self.groups) && self.outputs.is_multiple_of(self.groups));
        assert_eq!(self.weights.len(), self.outputs * window.taps() * (self.inputs / self.groups));
        assert!(self.bias.is_empty() || self.bias.len() == self.outputs);
    }

    /// The number of terms in a sum.
    pub(super) fn depth(&self) -> usize {
        self.weights.len() / self.outputs
    }

    /// The weights of one output channel.
    pub(super) fn column(&self, output: usize) -> &'a [i16] {
        &self.weights[output * self.depth()..][..self.depth()]
    }

    /// What to add to `Σ x · w` to get `bias + Σ (x − zero) · w`.
    pub(super) fn start(&self, output: usize, zero: i32) -> i64 {
        let [positive, negative] = signed_sums(self.column(output));
        self.bias.get(output).copied().unwrap_or(0) - i64::from(zero) * (positive + negative)
    }

    /// The least and the greatest weight.
    pub(super) fn extremes(&self) -> [i16; 2] {
        self.weights.iter().fold([0, 0], |[least, greatest], &weight| [least.min(weight), greatest.max(weight)])
    }

    /// The greatest sum of weights' sizes in any output channel.
    pub(super) fn greatest_norm(&self) -> i64 {
        let norms = (0..self.outputs).map(|output| signed_sums(self.column(output)));
        norms.map(|[positive, negative]| positive - negative).max().unwrap_or(0)
    }

    /// Whether every result fits an `i32`, whatever the input. If so, partial sums are free to wrap.
    pub(super) fn sums_fit_i32(&self, codes: Codes) -> bool {
        let [low, high] = codes.range().map(|code| i64::from(code - codes.zero));
        (0..self.outputs).all(|output| {
            let [positive, negative] = signed_sums(self.column(output));
            let bias = self.bias.get(output).copied().unwrap_or(0);
            let extremes = [low * positive + high * negative, high * positive + low * negative];
            extremes.into_iter().all(|sum| i32::try_from(sum.saturating_add(bias)).is_ok())
        })
    }
}

/// [`Filter::weights`] from stored codes and each output channel's zero point, if all fit an `i16`.
///
/// With `outputs_last`, the codes are `[depth, outputs]`.
pub fn centred_weights(bytes: &[u8], storage: Storage, zeros: &[i32], outputs_last: bool) -> Option<Vec<i16>> {
    match storage {
        Storage::U8 => centre::<u8>(bytes, zeros, outputs_last),
        Storage::I8 => centre::<i8>(cast_slice(bytes), zeros, outputs_last),
        Storage::U16 => centre::<u16>(cast_slice(bytes), zeros, outputs_last),
        Storage::I16 => centre::<i16>(cast_slice(bytes), zeros, outputs_last),
        Storage::F32 => None,
    }
}

fn centre<T: Copy + Into<i32>>(codes: &[T], zeros: &[i32], outputs_last: bool) -> Option<Vec<i16>> {
    /// Transposing goes through this many rows at a time, which stay in cache.
    const BAND: usize = 64;
    let (outputs, depth) = (zeros.len(), codes.len().checked_div(zeros.len()).filter(|&depth| depth > 0)?);
    let (mut centred, mut fits) = (vec![0; codes.len()], true);
    let mut put = |weight: &mut i16, code: T, zero: i32| {
        *weight = (code.into() - zero) as i16;
        fits &= i32::from(*weight) == code.into() - zero;
    };
    if outputs_last {
        for (band, rows) in codes.chunks(BAND * outputs).enumerate() {
            for (output, (column, &zero)) in centred.chunks_exact_mut(depth).zip(zeros).enumerate() {
                let pairs = column[band * BAND..].iter_mut().zip(rows.chunks_exact(outputs));
                pairs.for_each(|(weight, row)| put(weight, row[output], zero));
            }
        }
    } else {
        for ((column, codes), &zero) in centred.chunks_exact_mut(depth).zip(codes.chunks_exact(depth)).zip(zeros) {
            column.iter_mut().zip(codes).for_each(|(weight, &code)| put(weight, code, zero));
        }
    }
    fits.then_some(centred)
}

/// The sums of the positive and of the negative weights.
fn signed_sums(weights: &[i16]) -> [i64; 2] {
    // Short runs are added in i32, which vectorizes better.
    weights.chunks(1 << 15).fold([0, 0], |[positive, negative], run| {
        let sum = |keep: fn(i16, i16) -> i16| i64::from(run.iter().map(|&w| i32::from(keep(w, 0))).sum::<i32>());
        [positive + sum(i16::max), negative + sum(i16::min)]
    })
}

/// How the input of a convolution is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Codes {
    /// An integer type of 8 or 16 bits.
    pub storage: Storage,
    /// The code of 0, which padding has too. It must fit the storage.
    pub zero: i32,
}

impl Codes {
    /// The least and the greatest code.
    pub(super) fn range(self) -> [i32; 2] {
        let count = 1 << (8 * self.storage.size());
        let least = if self.is_signed() { -count / 2 } else { 0 };
        [least, least + count - 1]
    }

    pub(super) fn is_signed(self) -> bool {
        matches!(self.storage, Storage::I8 | Storage::I16)
    }

    /// The bits to flip in a code to read it as `signed`, and the zero point when read so.
    pub(super) fn read_as(self, signed: bool) -> (u16, i32) {
        let half = 1 << (8 * self.storage.size() - 1);
        match (self.is_signed(), signed) {
            (true, false) => (half, self.zero + i32::from(half)),
            (false, true) => (half, self.zero - i32::from(half)),
            _ => (0, self.zero),
        }
    }
}
