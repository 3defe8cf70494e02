//! The store for grids that are known beforehand.

use super::fast::{Fast, rounded, sloped};
use super::{Run, Runs, Sum};
use crate::simd::{Simd, dispatch, map_lanes, math};
use crate::{Decoder, Encoder, Isa, Scaling, Storage};

/// The results that the plain path makes at a time. The table of multipliers runs on by as many.
const CHUNK: usize = 256;

type Rule = dyn Fn(usize, i64) -> i32 + Send + Sync;

/// Turns the exact sums of a convolution into its results.
pub struct Requantizer {
    columns: usize,
    method: Method,
    /// What each resulting byte is replaced by.
    table: Option<(Isa, Box<[u8; 256]>)>,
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
    /// Applies to what `then` gives.
    pub result: Encoder,
    pub then: Then,
    fast: Option<Fast>,
}

/// What happens to a scaled sum before it is encoded.
pub(super) enum Then {
    Nothing,
    Add(Residual),
    /// What a negative one is multiplied by, as in a leaky relu, after any trip through codes.
    Leak(f32, Option<ThroughCodes>),
    Prelu(Prelu),
}

/// Rounds to the convolution's own grid, and gives the real value of that code.
#[derive(Clone, Copy)]
pub(super) struct ThroughCodes {
    /// The bounds of the codes, less their zero point.
    pub clamp: [f32; 2],
    pub scale: f32,
}

impl ThroughCodes {
    #[inline(always)]
    pub fn real<S: Simd>(self, simd: S, scaled: S::F) -> S::F {
        rounded(simd, scaled, self.clamp) * simd.splat(self.scale)
    }
}

pub(super) struct Prelu {
    /// The bounds of the convolution's own result, less its zero point.
    pub clamp: [f32; 2],
    /// What that result is multiplied by from 0 up, and below 0 after its slope.
    pub factors: [f32; 2],
    /// They repeat as the multipliers do.
    pub slopes: Vec<f32>,
}

/// `values`, going round again for [`CHUNK`] more.
fn repeated(values: &[f32]) -> Vec<f32> {
    values.iter().copied().cycle().take(values.len() + CHUNK).collect()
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
        let result = Encoder { storage, zero, scaling: Scaling::Times(1.0), clamp };
        Self {
            columns,
            method: Method::Scaled(Scaled::new(isa, repeated(multipliers), result, Then::Nothing)),
            table: None,
        }
    }

    /// Gives the low `element_size` bytes of `rule(channel, sum)`. This is several times slower than [`Self::new`].
    pub fn custom(
        columns: usize,
        element_size: usize,
        rule: impl Fn(usize, i64) -> i32 + Send + Sync + 'static,
    ) -> Self {
        Self { columns, method: Method::Custom { element_size, rule: Box::new(rule) }, table: None }
    }

    /// Goes on from the rounded result `q` to `total(f32(q − zero) · multiplier + other(residual))`.
    ///
    /// Gives `None` unless this makes integers by [`Self::new`] and adds nothing yet.
    pub fn then_add(self, multiplier: f32, other: Decoder, total: Encoder) -> Option<Self> {
        self.followed_by(total, |own| {
            (own.storage != Storage::F32).then_some(Then::Add(Residual { clamp: own.clamp, multiplier, other }))
        })
    }

    /// Goes on from the rounded result, `x = f32(q − zero)`, to `codes(x · factors[0])` from 0 up, and else to
    /// `codes(x · slopes[channel] · factors[1])`.
    ///
    /// Gives `None` unless this makes integers by [`Self::new`] and does nothing else yet.
    pub fn then_prelu(self, slopes: &[f32], factors: [f32; 2], codes: Encoder) -> Option<Self> {
        assert_eq!(slopes.len(), self.columns);
        self.followed_by(codes, |own| {
            (own.storage != Storage::F32)
                .then(|| Then::Prelu(Prelu { clamp: own.clamp, factors, slopes: repeated(slopes) }))
        })
    }

    /// Goes on to `codes(if y < 0 { y · slope } else { y })`, where `y` is the float result, or with a `scale` is
    /// `f32(q − zero) · scale`.
    ///
    /// Gives `None` unless [`Self::new`] made this, for integers if there is a `scale`, and else for unclamped floats.
    pub fn then_leak(self, scale: Option<f32>, slope: f32, codes: Encoder) -> Option<Self> {
        self.followed_by(codes, |own| {
            let fits = if scale.is_some() { own.storage != Storage::F32 } else { own == Encoder::FLOAT };
            fits.then_some(Then::Leak(slope, scale.map(|scale| ThroughCodes { clamp: own.clamp, scale })))
        })
    }

    /// Goes on from each resulting byte to its entry in `table`. Gives `None` unless this makes bytes and has no table.
    pub fn then_look_up(self, isa: Isa, table: [u8; 256]) -> Option<Self> {
        (self.element_size() == 1 && self.table.is_none()).then(|| Self { table: Some((isa, Box::new(table))), ..self })
    }

    fn followed_by(self, result: Encoder, then: impl FnOnce(Encoder) -> Option<Then>) -> Option<Self> {
        let (Method::Scaled(own @ Scaled { then: Then::Nothing, .. }), None) = (self.method, &self.table) else {
            return None;
        };
        Some(Self { method: Method::Scaled(Scaled::new(own.isa, own.multipliers, result, then(own.result)?)), ..self })
    }

    fn element_size(&self) -> usize {
        match &self.method {
            Method::Scaled(scaled) => scaled.result.storage.size(),
            Method::Custom { element_size, .. } => *element_size,
        }
    }

    /// Checks that this suits a result of `[rows, columns]`, and gives the bytes of an element.
    pub(super) fn check(&self, [rows, columns]: [usize; 2], residual: &[u8]) -> usize {
        assert_eq!(self.columns, columns);
        if let Method::Scaled(Scaled { then: Then::Add(Residual { other, .. }), .. }) = &self.method {
            assert_eq!(residual.len(), rows * columns * other.storage.size());
        }
        self.element_size()
    }

    pub(super) fn has_table(&self) -> bool {
        self.table.is_some()
    }

    /// Looks up results that have just been written.
    #[inline(never)]
    pub(super) fn look_up(&self, runs: Runs<'_, ()>) {
        if let Some((isa, table)) = &self.table {
            dispatch!(isa.for_lanes(runs.len.div_ceil(4)), look_up(table, runs));
        }
    }

    #[inline(always)]
    pub(super) fn write(&self, runs: Runs<'_, i32>, residual: &[u8]) {
        match &self.method {
            Method::Scaled(scaled @ Scaled { fast: Some(fast), .. }) => fast.write(scaled, runs, residual),
            _ => self.write_plainly(runs, residual),
        }
    }

    #[inline(never)]
    pub(super) fn write_plainly<T: Sum>(&self, runs: Runs<'_, T>, residual: &[u8]) {
        match &self.method {
            Method::Scaled(scaled) => {
                dispatch!(scaled.isa, write_scaled(scaled, self.columns, runs.joined(), residual))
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
    fn new(isa: Isa, multipliers: Vec<f32>, result: Encoder, then: Then) -> Self {
        Self { fast: Fast::new(&multipliers, &result, &then), isa, multipliers, result, then }
    }
}

#[inline(always)]
fn look_up<S: Simd>(simd: S, table: &[u8; 256], runs: Runs<'_, ()>) {
    for run in runs {
        for bytes in run.out.chunks_mut(4 * S::LANES) {
            simd.store_ints_part(simd.look_up_bytes(table, simd.load_bytes_part(bytes)), bytes);
        }
    }
}

#[inline(always)]
fn write_scaled<S: Simd, T: Sum>(simd: S, scaled: &Scaled, columns: usize, runs: Runs<'_, T>, residual: &[u8]) {
    let (mut values, mut others) = ([0.0; CHUNK], [0.0; CHUNK]);
    let advance = if columns > CHUNK { CHUNK } else { usize::from(CHUNK as u16 % columns as u16) };
    for Run { mut column, mut at, sums, out, .. } in runs {
        for (sums, out) in sums.chunks(CHUNK).zip(out.chunks_mut(CHUNK * scaled.result.storage.size())) {
            let values = &mut values[..sums.len()];
            T::scale(simd, sums, &scaled.multipliers[column..], values);
            match &scaled.then {
                Then::Nothing => {}
                &Then::Add(Residual { clamp, multiplier, other }) => {
                    let others = other.decode(simd, residual, at, &mut others[..sums.len()]);
                    map_lanes!(simd: S, in place values, |others| rounded(simd, values, clamp) * simd.splat(multiplier) + others);
                }
                &Then::Leak(slope, through) => {
                    if let Some(through) = through {
                        map_lanes!(simd: S, in place values, | | through.real(simd, values));
                    }
                    map_lanes!(simd: S, in place values, | | math::leak(simd, values, simd.splat(slope)));
                }
                Then::Prelu(Prelu { clamp, factors, slopes }) => {
                    let slopes = &slopes[column..];
                    map_lanes!(simd: S, in place values, |slopes| sloped(simd, rounded(simd, values, *clamp), slopes, *factors));
                }
            }
            scaled.result.encode(simd, values, out);
            (column, at) = (column + advance, at + CHUNK);
            column -= if column >= columns { columns } else { 0 };
        }
    }
}
