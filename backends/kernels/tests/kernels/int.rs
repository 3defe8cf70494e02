//! Integer convolutions against plain loops, bit for bit, on every instruction set that this CPU has.

use std::collections::BTreeSet;

use fastrand::Rng;
use qcc_kernels::int::{Codes, Conv, Filter, Requantizer, ScaledRows, matrix_rows};
use qcc_kernels::pool::Pool;
use qcc_kernels::{Decoder, Encoder, InstructionSet, Isa, Scaling, Storage, Window};

const BYTES: [Storage; 2] = [Storage::U8, Storage::I8];
const ALL: [Storage; 4] = [Storage::U8, Storage::I8, Storage::U16, Storage::I16];

fn range(storage: Storage) -> [i32; 2] {
    match storage {
        Storage::U8 => [0, 255],
        Storage::I8 => [-128, 127],
        Storage::U16 => [0, 65535],
        _ => [-32768, 32767],
    }
}

fn any_code(rng: &mut Rng, storage: Storage) -> i32 {
    let [low, high] = range(storage);
    rng.i32(low..=high)
}

fn bytes_of(codes: &[i32], size: usize) -> Vec<u8> {
    codes.iter().flat_map(|code| code.to_le_bytes().into_iter().take(size)).collect()
}

struct Case {
    window: Window,
    inputs: usize,
    outputs: usize,
    groups: usize,
    codes: Codes,
    x: Vec<i32>,
    weights: Vec<i16>,
    bias: Vec<i64>,
}

impl Case {
    fn new(rng: &mut Rng, window: Window, [inputs, outputs, groups]: [usize; 3], storage: Storage) -> Self {
        // Sizes that meet each limit, that nearly do, that do not, and that had a zero point.
        let sizes = [(32, 32), (32, 127), (64, 64), (64, 127), (64, 254), (100, 127), (127, 127), (255, 255)];
        let (usual, rare) = sizes[rng.usize(..sizes.len())];
        let weight = |rng: &mut Rng| {
            if rng.u8(..) < 2 {
                rng.choice([-rare - 1, rare, rng.clone().i16(-rare..=rare)]).unwrap()
            } else {
                rng.i16(-usual..=usual)
            }
        };
        let [low, high] = range(storage);
        let extreme = rng.bool();
        let code = |rng: &mut Rng| if extreme { [low, high, high][rng.usize(..3)] } else { rng.i32(low..=high) };
        Self {
            window,
            inputs,
            outputs,
            groups,
            codes: Codes { storage, zero: any_code(rng, storage) },
            x: (0..window.input_pixels() * inputs).map(|_| code(rng)).collect(),
            weights: (0..outputs * window.taps() * inputs / groups).map(|_| weight(rng)).collect(),
            bias: (0..outputs).map(|_| rng.i64(-50_000..50_000)).collect(),
        }
    }

    fn filled(window: Window, channels: [usize; 3], code: i32, weight: impl Fn(usize) -> i16) -> Self {
        let mut case = Self::new(&mut Rng::with_seed(0), window, channels, Storage::U8);
        case.x.fill(code);
        case.weights = (0..case.weights.len()).map(weight).collect();
        Self { bias: Vec::new(), codes: Codes { storage: Storage::U8, zero: 0 }, ..case }
    }

    fn pack(&self, isa: Isa) -> Conv {
        let Self { inputs, outputs, groups, .. } = *self;
        let filter = Filter { weights: &self.weights, bias: &self.bias, inputs, outputs, groups };
        Conv::new(isa, &filter, self.codes, &self.window).unwrap()
    }

    fn sums(&self) -> Vec<i64> {
        let (w, depth) = (&self.window, self.inputs / self.groups);
        let sum = |index: usize| {
            let (pixel, output) = (index / self.outputs, index % self.outputs);
            let (image, at) =
                (pixel / w.output[1] / w.output[0], [pixel / w.output[1] % w.output[0], pixel % w.output[1]]);
            let mut sum = self.bias.get(output).copied().unwrap_or(0);
            for tap in 0..w.taps() {
                let taps = [tap / w.kernel[1], tap % w.kernel[1]];
                let [y, x] = [0, 1].map(|a| (at[a] * w.stride[a] + taps[a] * w.dilation[a]).wrapping_sub(w.pad[a]));
                if y < w.input[0] && x < w.input[1] {
                    let group = output / (self.outputs / self.groups);
                    let codes = &self.x[((image * w.input[0] + y) * w.input[1] + x) * self.inputs + group * depth..];
                    let terms = codes.iter().zip(&self.weights[(output * w.taps() + tap) * depth..][..depth]);
                    sum += terms
                        .map(|(&code, &weight)| i64::from(code - self.codes.zero) * i64::from(weight))
                        .sum::<i64>();
                }
            }
            sum
        };
        (0..w.output_pixels() * self.outputs).map(sum).collect()
    }

    fn run(&self, conv: &Conv, requantizer: &Requantizer, residual: &[u8], size: usize, pool: &mut Pool) -> Vec<u8> {
        let mut out = vec![0x55; self.window.output_pixels() * self.outputs * size];
        conv.run(&self.window, &bytes_of(&self.x, self.codes.storage.size()), requantizer, residual, &mut out, pool);
        out
    }

    /// Checks the exact sums, then a random store. Gives the names of the kernels that ran.
    fn check(&self, rng: &mut Rng, pools: &mut [Pool; 2]) -> Vec<String> {
        let sums = self.sums();
        let mixed = |sum: i64| (sum ^ sum >> 32) as i32;
        let exact = bytes_of(&sums.iter().map(|&sum| mixed(sum)).collect::<Vec<_>>(), 4);
        let store = Store::new(rng, &sums, self.outputs);
        let check = |isa: Isa| {
            let conv = self.pack(isa);
            let what = format!("{conv:?} in {} groups on {isa}, {:?}, {:?}", self.groups, self.codes, self.window);
            let custom = Requantizer::custom(self.outputs, 4, move |_, sum| mixed(sum));
            assert!(self.run(&conv, &custom, &[], 4, &mut pools[0]) == exact, "wrong sums: {what}");
            let (requantizer, residual) = store.requantizer(isa);
            for pool in &mut *pools {
                let results = self.run(&conv, &requantizer, &residual, store.result().storage.size(), pool);
                assert!(results == store.expected(&sums), "wrong results: {what}, {:?}", store.result());
            }
            conv.name()
        };
        Isa::available().map(check).collect()
    }
}

struct Store {
    multipliers: Vec<f32>,
    own: Encoder,
    added: Option<(f32, Decoder, Vec<i32>, Encoder)>,
}

impl Store {
    fn new(rng: &mut Rng, sums: &[i64], outputs: usize) -> Self {
        let encoder = |rng: &mut Rng| {
            let storage =
                [Storage::U8, Storage::U8, Storage::I8, Storage::I8, Storage::I16, Storage::F32][rng.usize(..6)];
            let [low, high] = range(storage);
            let zero = if storage == Storage::F32 { 0 } else { [low, any_code(rng, storage)][rng.usize(..2)] };
            let clamp = if rng.bool() { [low, high] } else { [zero, rng.i32(zero..=high)] };
            Encoder { storage, zero, scaling: Scaling::Times(1.0), clamp: clamp.map(|bound| (bound - zero) as f32) }
        };
        let greatest = sums.iter().map(|sum| sum.abs()).max().unwrap_or(0) as f32 + 1.0;
        // Powers of two make ties; a huge multiplier must saturate.
        let scale = |rng: &mut Rng| match rng.u16(..1000) {
            0 => 1e9,
            1..300 => (256.0 / greatest).log2().round().exp2(),
            _ => (rng.f32() + 0.1) * 300.0 / greatest,
        };
        let own = encoder(rng);
        let added = (own.storage != Storage::F32 && rng.u8(..3) == 0).then(|| {
            let storage = ALL[rng.usize(..4)];
            let other = Decoder { storage, zero: any_code(rng, storage), scale: rng.f32() };
            (rng.f32(), other, sums.iter().map(|_| any_code(rng, storage)).collect(), encoder(rng))
        });
        Self { multipliers: (0..outputs).map(|_| scale(rng)).collect(), own, added }
    }

    fn result(&self) -> Encoder {
        self.added.as_ref().map_or(self.own, |added| added.3)
    }

    fn requantizer(&self, isa: Isa) -> (Requantizer, Vec<u8>) {
        let own = Requantizer::new(isa, &self.multipliers, self.own.storage, self.own.zero, self.own.clamp);
        match &self.added {
            Some((multiplier, other, codes, total)) => {
                (own.then_add(*multiplier, *other, *total).unwrap(), bytes_of(codes, other.storage.size()))
            }
            None => (own, Vec::new()),
        }
    }

    fn expected(&self, sums: &[i64]) -> Vec<u8> {
        let Encoder { storage, zero, clamp: [low, high], .. } = self.result();
        let result = |(index, &sum): (usize, &i64)| {
            let mut value = sum as f32 * self.multipliers[index % self.multipliers.len()];
            if let Some((multiplier, other, codes, _)) = &self.added {
                let own = value.clamp(self.own.clamp[0], self.own.clamp[1]).round_ties_even() as i32;
                value = own as f32 * multiplier + (codes[index] - other.zero) as f32 * other.scale;
            }
            match storage {
                Storage::F32 => value.clamp(low, high).to_bits() as i32,
                _ => value.clamp(low, high).round_ties_even() as i32 + zero,
            }
        };
        bytes_of(&sums.iter().enumerate().map(result).collect::<Vec<_>>(), storage.size())
    }
}

fn window(rng: &mut Rng, kernel: [usize; 2], stride: [usize; 2], dilation: [usize; 2], side: usize) -> Window {
    let span = [0, 1].map(|axis| (kernel[axis] - 1) * dilation[axis] + 1);
    // Now and then the padding is so wide that a window sees nothing else.
    let pad =
        |rng: &mut Rng| span.map(|span| if rng.u8(..8) == 0 { rng.usize(..=span + 1) } else { rng.usize(..=span / 2) });
    let (before, after) = (pad(rng), pad(rng));
    let input = [0, 1].map(|axis| rng.usize(1..=side).max(span[axis].saturating_sub(before[axis] + after[axis])));
    let output = [0, 1].map(|axis| (input[axis] + before[axis] + after[axis] - span[axis]) / stride[axis] + 1);
    Window { batch: rng.usize(1..=2), input, output, kernel, stride, dilation, pad: before }
}

fn any_window(rng: &mut Rng, side: usize) -> Window {
    let mut pair = |most: usize| [rng.usize(1..=most), rng.usize(1..=most)];
    let (kernel, stride, dilation) = (pair(5), pair(3), pair(2));
    window(rng, kernel, stride, dilation, side)
}

fn same_window(side: usize) -> Window {
    Window {
        batch: 1,
        input: [side; 2],
        output: [side; 2],
        kernel: [3, 3],
        stride: [1, 1],
        dilation: [1, 1],
        pad: [1, 1],
    }
}

/// Checks `count` seeded cases, and gives the names of the kernels that ran.
fn check_all(count: u64, case: impl Fn(&mut Rng) -> Case) -> BTreeSet<String> {
    let mut pools = [Pool::new(1), Pool::new(3)];
    (0..count).map(Rng::with_seed).flat_map(|mut rng| case(&mut rng).check(&mut rng, &mut pools)).collect()
}

fn assert_ran_on_avx2(names: &BTreeSet<String>, expected: &[&str]) {
    if Isa::new(InstructionSet::Avx2).is_some() {
        assert!(expected.iter().all(|name| names.contains(*name)), "only these ran: {names:?}");
    }
    if Isa::new(InstructionSet::Avx512).is_some() {
        // This set has no `crossed`, and the wider remainder pays so seldom that it has a test of its own.
        let mut wide = expected.iter().filter(|name| !name.contains("crossed") && !name.contains("remainder"));
        assert!(wide.all(|name| names.contains(&name.replace("avx2", "avx512"))), "only these ran: {names:?}");
    }
}

fn assert_ran_on_amx(names: &BTreeSet<String>, expected: &str) {
    assert_eq!(names.contains(expected), Isa::new(InstructionSet::Amx).is_some(), "these ran: {names:?}");
}

#[test]
fn matrix_products_are_exact() {
    let names = check_all(200, |rng| {
        let (rows, inputs) = (rng.usize(1..40), if rng.bool() { 8 * rng.usize(1..24) } else { rng.usize(1..100) });
        let (outputs, storage) =
            (if rng.bool() { rng.usize(1..34) } else { rng.usize(1..230) }, ALL[rng.usize(..7) % 4]);
        Case::new(rng, matrix_rows(rows), [inputs, outputs, 1], storage)
    });
    assert_ran_on_amx(&names, "amx bytes");
    let plain = ["avx2 fours", "avx2 pairs", "avx2 crossed", "avx2 words", "avx2 widened"];
    assert_ran_on_avx2(
        &names,
        &[
            &plain[..],
            &[
                "avx2 fours + remainder",
                "avx2 pairs + remainder",
                "avx2 shuffled fours",
                "avx2 shuffled fours + remainder",
                "avx2 shuffled pairs",
                "avx2 shuffled pairs + remainder",
            ],
        ]
        .concat(),
    );
}

#[test]
fn convolutions_are_exact() {
    check_all(200, |rng| {
        let (window, groups) = (any_window(rng, 14), [1, 1, 2, 3][rng.usize(..4)]);
        let channels = [groups * [1, 2, 3, 8, 17, 36][rng.usize(..6)], groups * rng.usize(1..40), groups];
        let storage = ALL[rng.usize(..6) % 4];
        Case::new(rng, window, channels, storage)
    });
}

#[test]
fn large_windows_are_exact_by_winograd_s_method() {
    let names = check_all(40, |rng| {
        let (kernel, stride) = [([7, 7], [2, 2]), ([5, 5], [1, 1]), ([6, 8], [1, 2]), ([9, 5], [1, 1])][rng.usize(..4)];
        let (input, pad) = ([rng.usize(12..24), rng.usize(12..140)], kernel.map(|side| rng.usize(..side)));
        let output = [0, 1].map(|axis| (input[axis] + 2 * pad[axis] - kernel[axis]) / stride[axis] + 1);
        let window = Window { batch: rng.usize(1..3), input, output, kernel, stride, dilation: [1, 1], pad };
        let (channels, storage) = ([[3, 8][rng.usize(..2)], rng.usize(40..70), 1], ALL[rng.usize(..2)]);
        Case::new(rng, window, channels, storage)
    });
    assert!(names.iter().any(|name| name.ends_with("stacked")), "{names:?}");
}

#[test]
fn long_lines_of_few_channels_are_exact() {
    let names = check_all(80, |rng| {
        let (kernel, stride) = ([rng.usize(2..5), rng.usize(1..5)], [rng.usize(1..3), rng.usize(1..4)]);
        let (input, pad) = ([rng.usize(4..6), rng.usize(50..300)], kernel.map(|side| rng.usize(..side)));
        let output = [0, 1].map(|axis| (input[axis] + 2 * pad[axis] - kernel[axis]) / stride[axis] + 1);
        let window = Window { batch: rng.usize(1..3), input, output, kernel, stride, dilation: [1, 1], pad };
        let (channels, storage) =
            ([rng.usize(1..7), rng.choice([1, 2, 3, 5, 8, 12, 16, 24, 64]).unwrap(), 1], ALL[rng.usize(..4)]);
        Case::new(rng, window, channels, storage)
    });
    assert_eq!(Isa::best().has_avx2(), names.iter().any(|name| name.ends_with("in place")), "{names:?}");
}

#[test]
fn lines_of_many_channels_are_exact() {
    let names = check_all(30, |rng| {
        let (kernel, stride) = ([rng.usize(2..4), rng.usize(1..4)], [rng.usize(1..3), rng.usize(1..3)]);
        let window = window(rng, kernel, stride, [1, 1], 40);
        let (channels, storage) = ([rng.usize(8..70), rng.usize(8..=64), 1], BYTES[rng.usize(..2)]);
        let mut case = Case::new(rng, window, channels, storage);
        case.weights.fill_with(|| rng.i8(..).into());
        case
    });
    assert_ran_on_amx(&names, "amx bytes in place");
}

#[test]
fn products_of_many_blocks_of_rows_are_exact() {
    let names = check_all(6, |rng| {
        let (rows, channels) = (rng.usize(100..400), [rng.usize(700..1500), rng.usize(20..200), 1]);
        let storage = BYTES[rng.usize(..2)];
        let mut case = Case::new(rng, matrix_rows(rows), channels, storage);
        case.weights.fill_with(|| rng.i8(..).into());
        case
    });
    assert_ran_on_amx(&names, "amx bytes");
}

#[test]
fn convolutions_in_many_narrow_groups_are_exact() {
    check_all(80, |rng| {
        let (window, groups) = (any_window(rng, 9), rng.usize(2..24));
        let [inputs, outputs] = [[2, 4, 8, 16, 24, 32], [1, 4, 8, 12, 16, 32]].map(|widths| widths[rng.usize(..6)]);
        let storage = ALL[rng.usize(..6) % 4];
        Case::new(rng, window, [groups * inputs, groups * outputs, groups], storage)
    });
}

#[test]
fn winograd_is_exact() {
    let names = check_all(50, |rng| {
        let window = window(rng, [3, 3], [1, 1], [1, 1], 22);
        let (channels, storage) = ([rng.usize(4..70), rng.usize(1..80), 1], BYTES[rng.usize(..2)]);
        Case::new(rng, window, channels, storage)
    });
    assert!(names.iter().any(|name| name.starts_with("winograd")));
    assert_ran_on_avx2(&names, &["winograd, avx2 words", "winograd, avx2 crossed"]);
}

#[test]
fn depthwise_convolutions_are_exact() {
    let names = check_all(400, |rng| {
        let stride = rng.usize(1..=2);
        let window = match rng.u8(..9) {
            0 => window(rng, [1, 1], [1, 1], [1, 1], 12),
            1..=4 => any_window(rng, 16),
            5 | 6 => window(rng, [5, 5], [stride; 2], [1, 1], 14),
            _ => window(rng, [3, 3], [stride; 2], [1, 1], 20),
        };
        let (inputs, storage) = (rng.usize(2..72), ALL[rng.usize(..10).saturating_sub(2) % 6 % 4]);
        let outputs = inputs * [1, 1, 1, 1, 2, 3][rng.usize(..6)];
        Case::new(rng, window, [inputs, outputs, inputs], storage)
    });
    assert_ran_on_avx2(
        &names,
        &["depthwise 1x1, avx2", "depthwise sliding, avx2", "depthwise floats, avx2", "depthwise words, avx2"],
    );
    assert!(names.contains("depthwise bytes, portable"));
}

#[test]
fn depthwise_sums_are_short_only_while_they_fit_16_bits() {
    let mut pools = [Pool::new(1), Pool::new(3)];
    let fitting: [[i16; 9]; 4] = [
        [64, 0, 1, 64, 64, 0, 0, 64, 0],
        [-128, 0, 0, 0, -1, 0, 0, 0, -128],
        [127, -1, 0, -128, 0, 0, 1, 0, 0],
        [28, -29, 28, -29, 29, 28, -29, 28, 29],
    ];
    let too_large = [[64, 0, 2, 64, 64, 0, 0, 64, 0], [65, 0, 0, 64, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0, -1, -128, 0]];
    for mut rng in (0..24).map(Rng::with_seed) {
        let (stride, channels) = (rng.usize(1..=2), rng.usize(16..150));
        let window = Window { pad: [1, rng.usize(..2)], stride: [stride; 2], ..same_window(rng.usize(1..40)) };
        let mut case = Case::new(&mut rng, window, [channels; 3], Storage::U8);
        case.weights = (0..channels).flat_map(|_| rng.choice(fitting).unwrap()).collect();
        let is_short = rng.u8(..4) > 0;
        if !is_short {
            case.weights[9 * rng.usize(..channels)..][..9].copy_from_slice(&rng.choice(too_large).unwrap());
        }
        let names = case.check(&mut rng, &mut pools);
        assert_eq!(
            names.contains(&"depthwise short sums, avx2".into()),
            is_short && Isa::best().has_avx2(),
            "{names:?}"
        );
    }
}

#[test]
fn extreme_values_are_exact() {
    let (mut rng, mut pools) = (Rng::with_seed(1), [Pool::new(1), Pool::new(2)]);
    let shapes = [
        (matrix_rows(9), [256, 40, 1]),
        (matrix_rows(1), [96, 17, 1]),
        (same_window(9), [32, 32, 1]),
        (same_window(6), [24; 3]),
    ];
    for (window, channels) in shapes {
        for pattern in
            [[127; 2], [-127; 2], [-128; 2], [127, -128], [64; 2], [-64; 2], [32; 2], [-32; 2], [65, 64], [-255, 255]]
        {
            for (storage, code) in [(Storage::U8, 255), (Storage::U8, 0), (Storage::I8, 127), (Storage::I8, -128)] {
                let case = Case::filled(window, channels, code, |index| pattern[index % 2]);
                let [low, high] = range(storage);
                Case { codes: Codes { storage, zero: low + high - code }, ..case }.check(&mut rng, &mut pools);
            }
        }
    }
}

#[test]
fn weights_at_the_ends_of_their_range_are_exact_among_small_ones() {
    let mut pools = [Pool::new(1), Pool::new(2)];
    for (seed, ends) in [[-128, -128], [-128, 127], [128, -129], [255, -255]].into_iter().enumerate() {
        let mut rng = Rng::with_seed(seed as u64);
        let mut case = Case::new(&mut rng, matrix_rows(21), [72, 200, 1], BYTES[seed % 2]);
        let rarity = if ends[0] == -128 { 30 } else { 300 };
        case.weights.fill_with(|| if rng.u16(..rarity) == 0 { ends[rng.usize(..2)] } else { rng.i16(-50..=50) });
        let names = case.check(&mut rng, &mut pools);
        assert!(names.iter().all(|name| !name.starts_with("avx2") || name.contains("shuffled")), "{names:?}");
    }
}

#[test]
fn a_few_large_weights_go_to_the_remainder() {
    let mut pools = [Pool::new(1), Pool::new(2)];
    for (usual, kernel) in [(31, "fours + remainder"), (64, "pairs + remainder")] {
        let mut rng = Rng::with_seed(6);
        let mut case = Case::new(&mut rng, matrix_rows(1), [256, 96, 1], Storage::U8);
        case.weights.fill_with(|| [-usual, usual][rng.usize(..2)]);
        case.weights.iter_mut().step_by(2333).for_each(|weight| *weight = 127);
        let names = case.check(&mut rng, &mut pools);
        let saturating = names.iter().filter(|name| name.starts_with("avx2 ") || name.starts_with("avx512 "));
        assert!(saturating.into_iter().all(|name| name.ends_with(kernel)), "{names:?}");
    }
}

#[test]
fn winograd_is_used_only_while_its_results_fit() {
    // 128 · 9 · 127 · 229 is just below 2²⁵.
    for (inputs, tiled) in [(229, true), (230, false)] {
        let case = Case::filled(same_window(8), [inputs, 16, 1], 0, |_| -127);
        let names = Case { codes: Codes { storage: Storage::U8, zero: 9 }, ..case };
        let names = names.check(&mut Rng::with_seed(2), &mut [Pool::new(1), Pool::new(2)]);
        assert_eq!(names[0].starts_with("winograd"), tiled);
    }
}

#[test]
fn weights_of_several_megabytes_are_exact() {
    let mut rng = Rng::with_seed(5);
    let case = Case::new(&mut rng, matrix_rows(2), [2100, 1030, 1], Storage::U8);
    case.check(&mut rng, &mut [Pool::new(1), Pool::new(2)]);
}

#[test]
fn two_large_products_do_not_saturate() {
    let case = Case::filled(matrix_rows(1), [2, 1, 1], 255, |_| 127);
    for isa in Isa::available() {
        let out = case.run(&case.pack(isa), &Requantizer::custom(1, 4, |_, sum| sum as i32), &[], 4, &mut Pool::new(1));
        assert_eq!(out, 64_770_i32.to_ne_bytes());
    }
}

#[test]
fn a_sum_past_i32_is_taken_in_parts() {
    let case = Case::filled(matrix_rows(2), [70_000, 3, 1], 255, |_| 127);
    assert_eq!(case.sums()[0], 2_266_950_000);
    let names = case.check(&mut Rng::with_seed(3), &mut [Pool::new(1), Pool::new(2)]);
    assert!(names.iter().all(|name| name.ends_with("in parts")));
}

#[test]
fn sixteen_bit_rows_are_exact_on_both_sides_of_where_they_could_overflow() {
    let mut pools = [Pool::new(1), Pool::new(2)];
    // 127 · 258 · 65,535 is just below 2³¹.
    for (large, bias) in [(0, 0), (258, 0), (258, 200_000), (259, 0), (0, 1 << 31)] {
        let case = Case::filled(matrix_rows(11), [600, 70, 1], -32768, |_| 127);
        let mut case = Case { codes: Codes { storage: Storage::I16, zero: -32768 }, bias: vec![bias; 70], ..case };
        case.x[7 * 600..][..large].fill(32767);
        let names = case.check(&mut Rng::with_seed(3), &mut pools);
        assert!(names.iter().all(|name| name.ends_with("in parts")));
    }
}

#[test]
fn rows_with_grids_of_their_own_are_exact() {
    let (mut rng, [rows, depth, columns]) = (Rng::with_seed(4), [11, 72, 203]);
    let case = Case::new(&mut rng, matrix_rows(rows), [depth, columns, 1], Storage::U8);
    let case = Case { bias: Vec::new(), codes: Codes { storage: Storage::U8, zero: 0 }, ..case };
    let row_zero_points: Vec<_> = (0..rows).map(|_| rng.i32(0..256)).collect();
    let [row_scales, column_scales, bias, residual] =
        &[rows, columns, columns, rows * columns].map(|len| (0..len).map(|_| rng.f32()).collect::<Vec<_>>());
    let column_sums: Vec<i32> =
        case.weights.chunks(depth).map(|column| column.iter().map(|&w| i32::from(w)).sum()).collect();
    let result = |(index, sum): (usize, i64)| {
        let (row, column) = (index / columns, index % columns);
        let centred = sum - i64::from(row_zero_points[row] * column_sums[column]);
        centred as f32 * (row_scales[row] * column_scales[column]) + bias[column] + residual[index]
    };
    let expected: Vec<_> = case.sums().into_iter().enumerate().map(result).collect();
    let scales = ScaledRows {
        row_scales,
        row_zero_points: &row_zero_points,
        column_scales,
        column_sums: &column_sums,
        bias,
        residual,
    };
    for isa in Isa::available() {
        let mut out = vec![0.0; rows * columns];
        case.pack(isa).run_scaled(&case.window, &bytes_of(&case.x, 1), &scales, &mut out, &mut Pool::new(2));
        assert_eq!(out, expected);
    }
}
