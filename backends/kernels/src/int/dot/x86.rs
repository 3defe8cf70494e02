//! The steps for AVX2 and AVX-512 without VNNI, which have no dot product that is both fast and exact for all weights.

pub(super) mod crossed;
mod shifted;
mod vector;

use std::arch::x86_64::*;
use std::marker::PhantomData;

use bytemuck::{Zeroable, cast};
use crossed::Crossed;
use vector::{Vector, vectors};

use super::{Dot, Form, Job, Kernel, RunSpread, Spread, panel, spread};
use crate::Isa;
use crate::int::limit::{Extra, LANES, Limit};
use crate::int::panels::Rows;
use crate::int::shuffled::SHUFFLE_BYTES;

/// The rows of a tile, with 16 registers and with 32.
const ROWS_256: usize = 4;
const ROWS_512: usize = 6;
/// Those of [`ShortWords`], which holds fewer operands.
const SHORT_ROWS: usize = 6;

/// The kernels that both widths have. Rates are those of AVX2 times `$gain`, but for the two that shuffle.
macro_rules! kernels {
    ($set:literal, $vector:ty, $run:ident, $rows:expr, $gain:expr, $shuffled:expr) => {{
        const WORDS: Kernel = Kernel {
            name: concat!($set, " words"),
            form: Form::Words,
            weight_size: 2,
            lanes: <$vector>::LANES,
            group: 2,
            step: 4,
            rows: $rows,
            rate: 72.0 * $gain,
            limit: None,
            crossing: None,
            has_matrix_registers: false,
            run: $run::<Words<$vector, false>>,
        };
        const PAIRS: Kernel = Kernel {
            name: concat!($set, " pairs"),
            form: Form::UnsignedBytes,
            weight_size: 1,
            group: 4,
            rate: 90.0 * $gain,
            limit: Some(Limit::Pairs),
            run: $run::<Pairs<$vector>>,
            ..WORDS
        };
        const FOURS: Kernel = Kernel {
            name: concat!($set, " fours"),
            step: 8,
            rate: 114.0 * $gain,
            limit: Some(Limit::Fours),
            run: $run::<Fours<$vector>>,
            ..PAIRS
        };
        let [shuffled_fours, shuffled_pairs] = $shuffled;
        [
            FOURS,
            PAIRS,
            Kernel {
                name: concat!($set, " shuffled fours"),
                form: Form::Mirrored,
                rate: shuffled_fours,
                run: $run::<Shuffled<$vector, true>>,
                ..FOURS
            },
            Kernel {
                name: concat!($set, " shuffled pairs"),
                form: Form::Mirrored,
                step: 8,
                rate: shuffled_pairs,
                run: $run::<Shuffled<$vector, false>>,
                ..PAIRS
            },
            WORDS,
            Kernel {
                name: concat!($set, " widened"),
                weight_size: 1,
                rate: 64.0 * $gain,
                run: $run::<Words<$vector, true>>,
                ..WORDS
            },
        ]
    }};
}

/// The rates were measured on Zen 3, whose additions and shuffles have ports of their own.
static AVX2: [Kernel; 8] = {
    let [fours, pairs, shuffled_fours, shuffled_pairs, words, widened] =
        kernels!("avx2", __m256i, run_256, ROWS_256, 1.0, [106.0, 88.0]);
    let crossed = Kernel {
        name: "avx2 crossed",
        rate: 80.0,
        crossing: Some(Crossed::CROSSING),
        run: run_256::<Crossed>,
        ..words
    };
    let short = Kernel { step: 2, rows: SHORT_ROWS, rate: 65.0, run: run_short, ..words };
    [fours, pairs, shuffled_fours, shuffled_pairs, crossed, words, widened, short]
};

/// The rates were measured on Zen 2.
static ONE_MULTIPLIER: [Kernel; 8] = {
    let [fours, pairs, shuffled_fours, shuffled_pairs, crossed, words, widened, short] = &AVX2;
    [
        Kernel { rate: 81.0, run: shifted::run::<Fours<__m256i>>, ..*fours },
        Kernel { rate: 67.0, run: shifted::run::<Pairs<__m256i>>, ..*pairs },
        Kernel { rate: 78.0, run: shifted::run::<Shuffled<__m256i, true>>, ..*shuffled_fours },
        Kernel { rate: 64.0, run: shifted::run::<Shuffled<__m256i, false>>, ..*shuffled_pairs },
        Kernel { rate: 66.0, ..*crossed },
        Kernel { rate: 52.0, ..*words },
        Kernel { rate: 51.0, ..*widened },
        Kernel { rate: 50.0, ..*short },
    ]
};

/// The narrower kernels are for layers of few columns. The rates are Skylake's, where two ports run all instructions on
/// 512 bits, and three those on 256.
static AVX512: [[Kernel; 6]; 2] = [
    kernels!("avx512", __m512i, run_512, ROWS_512, 4.0 / 3.0, [127.0, 105.0]),
    kernels!("avx2", __m256i, run_256, ROWS_256, 1.0, [95.0, 76.0]),
];

pub(super) fn kernels(isa: Isa) -> &'static [Kernel] {
    match isa.has_avx512() {
        true => AVX512.as_flattened(),
        false if isa.has_one_multiplier() => &ONE_MULTIPLIER,
        false => &AVX2,
    }
}

pub(super) fn spread(kernel: &'static Kernel) -> Option<(RunSpread, bool)> {
    let is_short = [&AVX2, &ONE_MULTIPLIER].iter().any(|[.., short]| std::ptr::eq(kernel, short));
    is_short.then_some((run_spread, false))
}

#[target_feature(enable = "avx2")]
unsafe fn run_spread(job: &Job<'_>, spread: &Spread<'_>) {
    // SAFETY: the caller vouches for the job.
    unsafe { spread::panels::<ShortWords, SHORT_ROWS, false>(job, spread) }
}

unsafe fn run_short(job: &Job<'_>) {
    // SAFETY: the caller vouches for the job.
    unsafe { run_spread(job, &Spread::NONE) }
}

#[target_feature(enable = "avx2")]
unsafe fn run_256<D: Dot>(job: &Job<'_>) {
    // SAFETY: the caller vouches for the job.
    unsafe { panel::<D, ROWS_256>(job) }
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq")]
unsafe fn run_512<D: Dot>(job: &Job<'_>) {
    // SAFETY: the caller vouches for the job.
    unsafe { panel::<D, ROWS_512>(job) }
}

/// `vpmaddwd`: exact for any operands. With `WIDEN`, the weights are stored as bytes.
struct Words<T, const WIDEN: bool>(PhantomData<T>);

impl<T: Vector, const WIDEN: bool> Dot for Words<T, WIDEN> {
    type Sums = T;
    const LANES: usize = T::LANES;
    const X_BYTES: usize = 8;
    const WEIGHT_BYTES: usize = T::LANES * if WIDEN { 4 } else { 8 };

    #[inline(always)]
    unsafe fn step<const R: usize, const V: usize>(sums: &mut [[T; V]; R], x: [*const u8; R], w: *const u8) {
        // SAFETY: a step has two groups of weights, and four words in each row.
        unsafe {
            for half in 0..2 {
                let mut weights = [T::zeroed(); V];
                for (vector, weights) in weights.iter_mut().enumerate() {
                    *weights = match WIDEN {
                        true => T::widen(w.add(2 * T::LANES * (half * V + vector))),
                        false => vectors::<T, 1>(w, half * V + vector)[0],
                    };
                }
                for (sums, x) in sums.iter_mut().zip(x) {
                    let x = T::broadcast(x.add(4 * half));
                    for (sum, weights) in sums.iter_mut().zip(weights) {
                        *sum = sum.add_words(x, weights);
                    }
                }
            }
        }
    }
}

/// Half a step of [`Words`], which wastes less on the lines of a window of few channels.
struct ShortWords;

impl Dot for ShortWords {
    type Sums = __m256i;
    const LANES: usize = 8;
    const X_BYTES: usize = 4;
    const WEIGHT_BYTES: usize = 32;

    #[inline(always)]
    unsafe fn step<const R: usize, const V: usize>(sums: &mut [[__m256i; V]; R], x: [*const u8; R], w: *const u8) {
        // SAFETY: a step has one group of weights, and two words in each row.
        unsafe {
            let weights = vectors::<_, V>(w, 0);
            for (sums, x) in sums.iter_mut().zip(x) {
                let x = __m256i::broadcast(x);
                for (sum, weights) in sums.iter_mut().zip(weights) {
                    *sum = sum.add_words(x, weights);
                }
            }
        }
    }
}

/// `vpmaddubsw`, widened each time: exact under [`Limit::Pairs`].
struct Pairs<T>(PhantomData<T>);

impl<T: Vector> Dot for Pairs<T> {
    type Sums = T;
    const LANES: usize = T::LANES;
    const X_BYTES: usize = 4;
    const WEIGHT_BYTES: usize = 4 * T::LANES;

    #[inline(always)]
    unsafe fn step<const R: usize, const V: usize>(sums: &mut [[T; V]; R], x: [*const u8; R], w: *const u8) {
        // SAFETY: a step has one group of weights, and four bytes in each row.
        unsafe {
            let weights = vectors::<T, V>(w, 0);
            for (sums, x) in sums.iter_mut().zip(x) {
                let x = T::broadcast(x);
                for (sum, weights) in sums.iter_mut().zip(weights) {
                    *sum = sum.add_pairs(x, weights);
                }
            }
        }
    }
}

/// Two `vpmaddubsw` added in 16 bits, then widened: exact under [`Limit::Fours`].
struct Fours<T>(PhantomData<T>);

impl<T: Vector> Dot for Fours<T> {
    type Sums = T;
    const LANES: usize = T::LANES;
    const X_BYTES: usize = 8;
    const WEIGHT_BYTES: usize = 8 * T::LANES;

    #[inline(always)]
    unsafe fn step<const R: usize, const V: usize>(sums: &mut [[T; V]; R], x: [*const u8; R], w: *const u8) {
        // SAFETY: a step has two groups of weights, and eight bytes in each row.
        unsafe {
            let weights = [vectors::<T, V>(w, 0), vectors::<T, V>(w, V)];
            for (sums, x) in sums.iter_mut().zip(x) {
                T::add_fours_to_row(sums, [T::broadcast(x), T::broadcast(x.add(4))], weights, w);
            }
        }
    }
}

/// [`Fours`] or [`Pairs`] on inputs that each lane picks for itself, so that nearly all weights meet the limit.
struct Shuffled<T, const FOURS: bool>(PhantomData<T>);

impl<T: Vector, const FOURS: bool> Dot for Shuffled<T, FOURS> {
    type Sums = T;
    const LANES: usize = T::LANES;
    const X_BYTES: usize = 16;
    const WEIGHT_BYTES: usize = 8 * T::LANES;
    const SHARED_BYTES: usize = SHUFFLE_BYTES * T::LANES / 8;

    #[inline(always)]
    unsafe fn step<const R: usize, const V: usize>(sums: &mut [[T; V]; R], x: [*const u8; R], w: *const u8) {
        // SAFETY: a step has two shuffles and two groups of weights, and 16 bytes in each row.
        unsafe {
            let (shuffles, w) = (w, w.add(Self::SHARED_BYTES));
            let weights = [vectors::<T, V>(w, 0), vectors::<T, V>(w, V)];
            for (sums, x) in sums.iter_mut().zip(x) {
                let x = T::deal(x, shuffles);
                if FOURS {
                    T::add_fours_to_row(sums, x, weights, w);
                    continue;
                }
                for (x, weights) in x.into_iter().zip(weights) {
                    for (sum, weights) in sums.iter_mut().zip(weights) {
                        *sum = sum.add_pairs(x, weights);
                    }
                }
            }
        }
    }
}

/// Adds the products with `extras` to eight sums of each row.
///
/// # Safety
/// The CPU must have AVX2, `x` must cover the depth of the extras, and `sums` eight in each of its rows.
#[target_feature(enable = "avx2")]
pub(in crate::int) unsafe fn add_remainder(extras: &[Extra], x: &Rows<'_>, sums: *mut i32, stride: usize) {
    #[inline(always)]
    unsafe fn tile<const R: usize>(
        extras: &[Extra],
        x: *const u8,
        x_stride: usize,
        sums: *mut [i32; LANES],
        stride: usize,
    ) {
        let mut tile = [__m256i::zeroed(); R];
        // SAFETY: the caller's promises.
        unsafe {
            for (row, sum) in tile.iter_mut().enumerate() {
                *sum = cast(sums.byte_add(4 * row * stride).read());
            }
            for extra in extras {
                for (row, sum) in tile.iter_mut().enumerate() {
                    *sum = sum
                        .add_pairs(__m256i::broadcast(x.add(row * x_stride + extra.at as usize)), cast(extra.weights));
                }
            }
            for (row, sum) in tile.into_iter().enumerate() {
                sums.byte_add(4 * row * stride).write(cast(sum));
            }
        }
    }
    let mut row = 0;
    while row < x.count {
        let (first, sums) = (x.bytes[row * x.stride..].as_ptr(), sums.wrapping_add(row * stride).cast());
        // SAFETY: the caller's promises.
        unsafe {
            if row + ROWS_512 <= x.count {
                tile::<ROWS_512>(extras, first, x.stride, sums, stride);
                row += ROWS_512;
            } else {
                tile::<1>(extras, first, x.stride, sums, stride);
                row += 1;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::int::panels::Panels;

    /// A processor picks only one of the two lists, so both are run here.
    #[test]
    fn the_loops_on_bytes_are_exact_for_either_kind_of_core() {
        if !Isa::best().has_avx2() {
            return;
        }
        let kernels = AVX2.iter().chain(&ONE_MULTIPLIER).filter(|kernel| kernel.limit.is_some());
        for (kernel, seed) in kernels.flat_map(|kernel| (0..60).map(move |seed| (kernel, seed))) {
            let mut rng = Rng::with_seed(seed);
            let (rows, columns) = (rng.usize(1..10), rng.usize(5..=16));
            let depth = 8 * rng.choice([1, 2, 3, 7, 32, 33, 64, 65, 300]).unwrap();
            // Those of one value reach the limits, or leave the greatest low bytes.
            let sizes = rng.choice([-128..=127, -32..=32, 32..=32, -32..=-32, 64..=64, -64..=-64, -1..=0]).unwrap();
            let weights: Vec<_> = (0..columns * depth).map(|_| rng.i16(sizes.clone())).collect();
            let codes = rng.choice([0..=255, 255..=255, 0..=0, 1..=1]).unwrap();
            let x: Vec<_> = (0..rows * depth).map(|_| rng.u8(codes.clone())).collect();
            let bytes = x.iter().flat_map(|&code| [code, !code].into_iter().take(kernel.form.size()));

            let (mut panels, mut sums) = (Panels::new(kernel, depth, 1, columns), vec![0; rows * 16]);
            panels.push(&weights, |column| 1000 * column as i32);
            let (bytes, stride) = (&bytes.collect::<Vec<_>>(), depth * kernel.form.size());
            panels.multiply(
                0..1,
                &Rows { bytes, stride, count: rows, terms: &[], lines: [1, 0], share_ahead: None },
                &mut sums,
                16,
            );
            for (x, sums) in x.chunks(depth).zip(sums.chunks(16)) {
                for (column, weights) in weights.chunks(depth).enumerate() {
                    let exact: i32 = x.iter().zip(weights).map(|(&x, &weight)| i32::from(x) * i32::from(weight)).sum();
                    assert_eq!(sums[column], exact + 1000 * column as i32, "{}, seed {seed}", kernel.name);
                }
            }
        }
    }
}
