//! The steps for VNNI, whose dot products are exact. They are written over [`Vnni`], so that a CPU without it can
//! test all but the two instructions.

use std::marker::PhantomData;

use super::{Dot, Form, Job, Kernel};

/// A vector of `LANES` sums. Every method needs the instruction set of its implementation.
trait Vnni: Copy {
    const LANES: usize;

    unsafe fn splat(value: i32) -> Self;

    /// `vpdpbusd`: adds to each lane the products of four unsigned and four signed bytes.
    unsafe fn add_bytes(self, x: Self, weights: Self) -> Self;

    /// `vpdpwssd`: adds to each lane the products of two pairs of words.
    unsafe fn add_words(self, x: Self, weights: Self) -> Self;
}

struct Step<T, const WORDS: bool>(PhantomData<T>);

impl<T: Vnni, const WORDS: bool> Dot for Step<T, WORDS> {
    type Sums = T;
    const LANES: usize = T::LANES;
    const X_BYTES: usize = 4;
    const WEIGHT_BYTES: usize = 4 * T::LANES;

    #[inline(always)]
    unsafe fn step<const R: usize, const V: usize>(sums: &mut [[T; V]; R], x: [*const u8; R], w: *const u8) {
        // SAFETY: a step has one group of weights, and four bytes in each row.
        unsafe {
            let weights = w.cast::<[T; V]>().read_unaligned();
            for (sums, x) in sums.iter_mut().zip(x) {
                let x = T::splat(x.cast::<i32>().read_unaligned());
                for (sum, weights) in sums.iter_mut().zip(weights) {
                    *sum = if WORDS { sum.add_words(x, weights) } else { sum.add_bytes(x, weights) };
                }
            }
        }
    }
}

/// The kernels for bytes and for words, given the `rate` of the first.
const fn kernels<T: Vnni>(
    names: [&'static str; 2],
    rows: usize,
    rate: f32,
    run: [unsafe fn(&Job<'_>); 2],
) -> [Kernel; 2] {
    let bytes = Kernel {
        name: names[0],
        form: Form::UnsignedBytes,
        weight_size: 1,
        lanes: T::LANES,
        group: 4,
        step: 4,
        rows,
        rate,
        limit: None,
        crossing: None,
        has_matrix_registers: false,
        run: run[0],
    };
    let words = Kernel {
        name: names[1],
        form: Form::Words,
        weight_size: 2,
        group: 2,
        step: 2,
        rate: rate / 2.0,
        run: run[1],
        ..bytes
    };
    [bytes, words]
}

/// The rows of a tile, with 16 registers and with 32.
const ROWS_256: usize = 6;
const ROWS_512: usize = 8;

#[cfg(target_arch = "x86_64")]
pub(super) mod x86 {
    use std::arch::x86_64::*;
    use std::sync::LazyLock;

    use super::{Job, Kernel, ROWS_256, ROWS_512, Step, Vnni, kernels};
    use crate::int::dot::x86::crossed::MostlyCrossed;
    use crate::int::dot::{Dot, RunSpread, Spread, amx, check, panel, spread};
    use crate::{InstructionSet, Isa};

    // The rates are what `llvm-mca` gives these loops on Alder Lake and on Ice Lake.
    static AVX: [Kernel; 2] =
        kernels::<__m256i>(["avx-vnni bytes", "avx-vnni words"], ROWS_256, 186.0, [avx::<false>, avx::<true>]);
    static AVX512: [Kernel; 2] = kernels::<__m512i>(
        ["avx512-vnni bytes", "avx512-vnni words"],
        ROWS_512,
        335.0,
        [avx512::<Step<__m512i, false>>, avx512::<Step<__m512i, true>>],
    );

    static AMX: [Kernel; 3] = [Kernel { ..AVX512[0] }, Kernel { ..AVX512[1] }, amx::KERNEL];

    // These rates were measured.
    pub(super) static ZEN_4: [Kernel; 3] = for_zen(230.0, 160.0);
    pub(super) static ZEN_5: [Kernel; 3] = for_zen(410.0, 280.0);

    /// Only half of Zen's vector ports multiply, so crossed products pay there.
    const fn for_zen(bytes_rate: f32, crossed_rate: f32) -> [Kernel; 3] {
        let [bytes, words] = &AVX512;
        let crossed = Kernel {
            name: "avx512-vnni crossed",
            step: MostlyCrossed::STEP,
            rate: crossed_rate,
            crossing: Some(MostlyCrossed::CROSSING),
            run: avx512::<MostlyCrossed>,
            ..*words
        };
        [Kernel { rate: bytes_rate, ..*bytes }, Kernel { rate: bytes_rate / 2.0, ..*words }, crossed]
    }

    /// The VNNI kernels of `isa`, if it has any and they agree with plain arithmetic on this CPU.
    pub(in crate::int::dot) fn checked(isa: Isa) -> Option<&'static [Kernel]> {
        static AVX_WORKS: LazyLock<bool> = LazyLock::new(|| AVX.iter().all(check::is_exact));
        static AVX512_WORKS: LazyLock<bool> = LazyLock::new(|| AVX512.iter().all(check::is_exact));
        static ZEN_4_WORKS: LazyLock<bool> = LazyLock::new(|| ZEN_4.iter().all(check::is_exact));
        static ZEN_5_WORKS: LazyLock<bool> = LazyLock::new(|| ZEN_5.iter().all(check::is_exact));
        static AMX_WORKS: LazyLock<bool> = LazyLock::new(|| AMX.iter().all(check::is_exact));
        match isa.set() {
            _ if isa.is_zen_4() && *ZEN_4_WORKS => Some(&ZEN_4),
            _ if isa.is_zen_5() && *ZEN_5_WORKS => Some(&ZEN_5),
            InstructionSet::AvxVnni if *AVX_WORKS => Some(&AVX),
            InstructionSet::Amx if *AMX_WORKS => Some(&AMX),
            InstructionSet::Avx512Vnni | InstructionSet::Amx if *AVX512_WORKS => Some(&AVX512),
            _ => None,
        }
    }

    pub(in crate::int::dot) fn spread(kernel: &'static Kernel) -> Option<(RunSpread, bool)> {
        let all: [(_, RunSpread, _); 10] = [
            (&AVX[0], avx_spread, false),
            (&AVX512[0], avx512_spread::<false>, true),
            (&AVX512[1], avx512_spread::<true>, true),
            (&AMX[0], avx512_spread::<false>, true),
            (&AMX[1], avx512_spread::<true>, true),
            (&AMX[2], amx::run_spread, false),
            (&ZEN_4[0], avx512_spread::<false>, true),
            (&ZEN_4[1], avx512_spread::<true>, true),
            (&ZEN_5[0], avx512_spread::<false>, true),
            (&ZEN_5[1], avx512_spread::<true>, true),
        ];
        all.into_iter().find(|(own, ..)| std::ptr::eq(*own, kernel)).map(|(_, run, twins)| (run, twins))
    }

    #[target_feature(enable = "avx2,avxvnni")]
    unsafe fn avx_spread(job: &Job<'_>, spread: &Spread<'_>) {
        // SAFETY: the caller vouches for the job.
        unsafe { spread::panels::<Step<__m256i, false>, ROWS_256, false>(job, spread) }
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
    unsafe fn avx512_spread<const WORDS: bool>(job: &Job<'_>, spread: &Spread<'_>) {
        // SAFETY: the caller vouches for the job.
        unsafe { spread::panels::<Step<__m512i, WORDS>, ROWS_512, true>(job, spread) }
    }

    #[target_feature(enable = "avx2,avxvnni")]
    unsafe fn avx<const WORDS: bool>(job: &Job<'_>) {
        // SAFETY: the caller vouches for the job.
        unsafe { panel::<Step<__m256i, WORDS>, ROWS_256>(job) }
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
    unsafe fn avx512<D: Dot>(job: &Job<'_>) {
        // SAFETY: the caller vouches for the job.
        unsafe { panel::<D, ROWS_512>(job) }
    }

    macro_rules! vnni {
        ($vector:ty, $lanes:literal, $splat:ident, $bytes:ident, $features:literal, $words:literal, $class:ident) => {
            impl Vnni for $vector {
                const LANES: usize = $lanes;

                #[inline(always)]
                unsafe fn splat(value: i32) -> Self {
                    // SAFETY: the caller vouches for the instruction set.
                    unsafe { $splat(value) }
                }

                #[inline(always)]
                unsafe fn add_bytes(self, x: Self, weights: Self) -> Self {
                    // SAFETY: the caller vouches for the instruction set.
                    unsafe { $bytes(self, x, weights) }
                }

                /// The compiler would split half of the intrinsics into a multiply and an addition.
                #[inline]
                #[target_feature(enable = $features)]
                unsafe fn add_words(mut self, x: Self, weights: Self) -> Self {
                    // SAFETY: an enabled instruction on registers alone.
                    unsafe {
                        std::arch::asm!(
                            $words,
                            inout($class) self, in($class) x, in($class) weights,
                            options(pure, nomem, nostack, preserves_flags),
                        );
                    }
                    self
                }
            }
        };
    }
    vnni!(
        __m256i,
        8,
        _mm256_set1_epi32,
        _mm256_dpbusd_avx_epi32,
        "avx2,avxvnni",
        "{{vex}} vpdpwssd {}, {}, {}",
        ymm_reg
    );
    vnni!(__m512i, 16, _mm512_set1_epi32, _mm512_dpbusd_epi32, "avx512f,avx512vnni", "vpdpwssd {}, {}, {}", zmm_reg);
}

#[cfg(test)]
mod tests {
    use std::array::from_fn;

    use super::*;
    use crate::int::dot::{check, panel};

    /// The two instructions as the manual defines them.
    impl<const N: usize> Vnni for [i32; N] {
        const LANES: usize = N;

        unsafe fn splat(value: i32) -> Self {
            [value; N]
        }

        unsafe fn add_bytes(self, x: Self, weights: Self) -> Self {
            from_fn(|lane| {
                let pairs = x[lane].to_ne_bytes().into_iter().zip(weights[lane].to_ne_bytes());
                pairs.fold(self[lane], |sum, (x, weight)| sum.wrapping_add(i32::from(x) * i32::from(weight as i8)))
            })
        }

        unsafe fn add_words(self, x: Self, weights: Self) -> Self {
            from_fn(|lane| {
                let [x, weights] =
                    [x[lane], weights[lane]].map(|pair| bytemuck::cast::<_, [i16; 2]>(pair).map(i32::from));
                self[lane].wrapping_add(x[0] * weights[0]).wrapping_add(x[1] * weights[1])
            })
        }
    }

    fn stand_ins<const N: usize, const R: usize>() -> &'static [Kernel] {
        let run = [panel::<Step<[i32; N], false>, R>, panel::<Step<[i32; N], true>, R>];
        Vec::from(kernels::<[i32; N]>(["bytes", "words"], R, 1.0, run)).leak()
    }

    #[test]
    fn both_tilings_are_exact_with_a_stand_in_for_the_instructions() {
        assert!(stand_ins::<8, ROWS_256>().iter().all(check::is_exact));
        assert!(stand_ins::<16, ROWS_512>().iter().all(check::is_exact));
    }

    #[cfg(target_arch = "x86_64")]
    #[test]
    fn the_kernels_for_zen_are_exact_wherever_they_can_run() {
        use crate::int::panels::Panels;

        if crate::Isa::new(crate::InstructionSet::Avx512Vnni).is_none() {
            return;
        }
        assert!(x86::ZEN_4.iter().chain(&x86::ZEN_5).all(check::is_exact));
        let [.., crossed] = &x86::ZEN_4;
        for mut rng in (0..200).map(fastrand::Rng::with_seed) {
            let (rows, depth, columns) = (rng.usize(1..20), rng.usize(1..100), rng.usize(1..=crossed.width()));
            let (mut panels, most) = (Panels::new(crossed, depth, 1, columns), rng.i16(1..i16::MAX));
            let mut draw = |most: i16| [-most, most, rng.i16(-most..=most)][rng.usize(..3)];
            let weights: Vec<_> = (0..columns * depth).map(|_| draw(most)).collect();
            panels.push(&weights, |_| 0);
            // The padding of a row holds anything.
            let (stride, width) = (panels.depth(), crossed.width());
            let x: Vec<_> = (0..rows.next_multiple_of(4) * stride).map(|_| draw(i16::MAX - most)).collect();
            let (mut sums, mut terms) = (vec![0; rows * width], vec![0; rows + 3]);
            let x_rows = panels.row_terms(bytemuck::cast_slice(&x), 2 * stride, rows, &mut terms);
            panels.multiply(0..1, &x_rows, &mut sums, width);
            for (x, sums) in x.chunks(stride).zip(sums.chunks(width)) {
                for (weights, &sum) in weights.chunks(depth).zip(sums) {
                    let exact: i64 = x.iter().zip(weights).map(|(&x, &weight)| i64::from(x) * i64::from(weight)).sum();
                    assert_eq!(sum, exact as i32, "{rows} rows of {depth} by {columns} columns");
                }
            }
        }
    }

    #[test]
    fn the_self_check_finds_a_wrong_instruction() {
        let [bytes, words] = stand_ins::<8, ROWS_256>() else { unreachable!() };
        assert!(!check::is_exact(Box::leak(Box::new(Kernel { run: words.run, ..*bytes }))));
    }
}
