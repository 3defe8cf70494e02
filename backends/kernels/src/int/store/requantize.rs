//! The store for grids that are known beforehand.

use super::bytes::ByteRange;
use super::{Run, Runs, Sum};
use crate::simd::{Simd, clamp, dispatch, round_small};
use crate::{Decoder, Encoder, Isa, Scaling, Storage};

/// The results that the plain path makes at a time. The table of multipliers runs on by as many.
const CHUNK: usize = 128;

type Rule = dyn Fn(usize, i64) -> i32 + Send + Sync;

/// Turns the exact sums of a convolution into its results.
pub struct Requantizer {
    columns: usize,
    method: Method,
}

enum Method {
    Scaled(Scaled),
    Custom { element_size: usize, rule: Box<Rule> },
}

/// Rounds `f32(sum) · multiplier`, perhaps after adding a residual or bending it.
pub(super) struct Scaled {
    pub isa: Isa,
    /// Repeats, so that a run can go on past the end of a row.
    pub multipliers: Vec<f32>,
    /// Applies to the scaled sum, or to the total if there is a residual.
    pub result: Encoder,
    pub residual: Option<Residual>,
    /// What a negative scaled sum is multiplied by, as in a leaky relu.
    pub leak: Option<f32>,
    fast: Option<ByteRange>,
}

pub(super) struct Residual {
    /// The bounds of the convolution's own result, less its zero point.
    pub clamp: [f32; 2],
    /// What that result is multiplied by.
    pub multiplier: f32,
    pub other: Decoder,
}

impl Requantizer {
    /// Gives `round_ties_even(clamp(f32(sum) · multipliers[channel])) + zero`, or for floats only the clamped product.
    pub fn new(isa: Isa, multipliers: &[f32], storage: Storage, zero: i32, clamp: [f32; 2]) -> Self {
        let columns = multipliers.len();
        let multipliers = multipliers.iter().copied().cycle().take(columns + CHUNK).collect();
        let result = Encoder { storage, zero, scaling: Scaling::Times(1.0), clamp };
        Self { columns, method: Method::Scaled(Scaled::new(isa, multipliers, result, None, None)) }
    }

    /// Gives the low `element_size` bytes of `rule(channel, sum)`. This is several times slower than [`Self::new`].
    pub fn custom(
        columns: usize,
        element_size: usize,
        rule: impl Fn(usize, i64) -> i32 + Send + Sync + 'static,
    ) -> Self {
        Self { columns, method: Method::Custom { element_size, rule: Box::new(rule) } }
    }

    /// Goes on from the rounded result `q` to `total(f32(q − zero) · multiplier + other(residual))`.
    ///
    /// Gives `None` unless this makes integers by [`Self::new`] and adds nothing yet.
    pub fn then_add(self, multiplier: f32, other: Decoder, total: Encoder) -> Option<Self> {
        let Method::Scaled(Scaled { isa, multipliers, result, residual: None, leak: None, .. }) = self.method else {
            return None;
        };
        let residual =
            (result.storage != Storage::F32).then_some(Residual { clamp: result.clamp, multiplier, other })?;
        Some(Self { method: Method::Scaled(Scaled::new(isa, multipliers, total, Some(residual), None)), ..self })
    }

    /// Goes on from the float result `y` to `codes(if y < 0 { y · slope } else { y })`.
    ///
    /// Gives `None` unless this makes floats by [`Self::new`], with no clamp.
    pub fn then_leak(self, slope: f32, codes: Encoder) -> Option<Self> {
        let Method::Scaled(Scaled { isa, multipliers, result: Encoder::FLOAT, residual: None, leak: None, .. }) =
            self.method
        else {
            return None;
        };
        Some(Self { method: Method::Scaled(Scaled::new(isa, multipliers, codes, None, Some(slope))), ..self })
    }

    /// Checks that this suits a result of `[rows, columns]`, and gives the bytes of an element.
    pub(super) fn check(&self, [rows, columns]: [usize; 2], residual: &[u8]) -> usize {
        assert_eq!(self.columns, columns);
        match &self.method {
            Method::Scaled(scaled) => {
                let residual_size = scaled.residual.as_ref().map_or(0, |residual| residual.other.storage.size());
                assert_eq!(residual.len(), rows * columns * residual_size);
                scaled.result.storage.size()
            }
            Method::Custom { element_size, .. } => *element_size,
        }
    }

    #[inline(always)]
    pub(super) fn write(&self, runs: Runs<'_, i32>, residual: &[u8]) {
        match &self.method {
            Method::Scaled(scaled @ Scaled { fast: Some(range), .. }) => range.write(scaled, runs, residual),
            _ => self.write_plainly(runs, residual),
        }
    }

    pub(super) fn write_plainly<T: Sum>(&self, runs: Runs<'_, T>, residual: &[u8]) {
        match &self.method {
            Method::Scaled(scaled) => {
                dispatch!(narrow scaled.isa, write_scaled(scaled, self.columns, runs.joined(), residual))
            }
            Method::Custom { element_size, rule } => {
                for Run { column, sums, out, .. } in runs {
                    for (channel, (out, &sum)) in (column..).zip(out.chunks_exact_mut(*element_size).zip(sums)) {
                        let code = rule(channel, sum.into());
                        match out {
                            [byte] => *byte = code as u8,
                            [_, _] => out.copy_from_slice(&(code as u16).to_ne_bytes()),
                            _ => out.copy_from_slice(&code.to_ne_bytes()),
                        }
                    }
                }
            }
        }
    }
}

impl std::fmt::Debug for Requantizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Requantizer({} channels)", self.columns)
    }
}

impl Scaled {
    fn new(isa: Isa, multipliers: Vec<f32>, result: Encoder, residual: Option<Residual>, leak: Option<f32>) -> Self {
        Self {
            fast: ByteRange::new(&multipliers, &result, residual.as_ref(), leak),
            isa,
            leak,
            multipliers,
            result,
            residual,
        }
    }
}

#[inline(always)]
fn write_scaled<S: Simd, T: Sum>(simd: S, scaled: &Scaled, columns: usize, runs: Runs<'_, T>, residual: &[u8]) {
    let (mut values, mut others) = ([0.0; CHUNK], [0.0; CHUNK]);
    let advance = if columns > CHUNK { CHUNK } else { usize::from(CHUNK as u8 % columns as u8) };
    for Run { mut column, mut at, sums, out, .. } in runs {
        for (sums, out) in sums.chunks(CHUNK).zip(out.chunks_mut(CHUNK * scaled.result.storage.size())) {
            let values = &mut values[..sums.len()];
            for ((value, sum), multiplier) in values.iter_mut().zip(sums).zip(&scaled.multipliers[column..]) {
                *value = sum.to_f32() * multiplier;
            }
            if let Some(Residual { clamp: [low, high], multiplier, other }) = scaled.residual {
                for (value, other) in values.iter_mut().zip(other.decode(simd, residual, at, &mut others[..sums.len()]))
                {
                    *value = round_small(clamp(*value, low, high)) as f32 * multiplier + other;
                }
            }
            if let Some(slope) = scaled.leak {
                values.iter_mut().for_each(|value| *value = if *value < 0.0 { *value * slope } else { *value });
            }
            scaled.result.encode(simd, values, out);
            (column, at) = (column + advance, at + CHUNK);
            column -= if column >= columns { columns } else { 0 };
        }
    }
}
