//! The integer kernels on typical layers, on one thread. An element of throughput is a multiply-add.
//!
//! `cargo bench -p qcc-kernels --bench int -- avx2` runs one instruction set.

use std::time::Duration;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use qcc_kernels::int::{Codes, Conv, Filter, Requantizer};
use qcc_kernels::pool::Pool;
use qcc_kernels::{Isa, Storage, Window};

/// The side of the input, the kernel, the stride, inputs, outputs, groups, and the greatest size of a weight.
const LAYERS: [[usize; 7]; 24] = [
    [224, 7, 2, 3, 64, 1, 127],
    [224, 3, 2, 3, 16, 1, 127],
    [32, 3, 1, 16, 16, 1, 127],
    [56, 3, 1, 64, 64, 1, 127],
    [28, 3, 1, 128, 128, 1, 127],
    [14, 3, 1, 256, 256, 1, 127],
    [7, 3, 1, 512, 512, 1, 32],
    [56, 3, 2, 64, 128, 1, 64],
    [56, 1, 1, 64, 256, 1, 32],
    [14, 1, 1, 1024, 256, 1, 32],
    [14, 1, 1, 1024, 256, 1, 64],
    [14, 1, 1, 1024, 256, 1, 127],
    [112, 1, 1, 16, 96, 1, 127],
    [56, 1, 1, 144, 24, 1, 127],
    [14, 1, 1, 64, 384, 1, 127],
    [40, 1, 1, 64, 10, 1, 127],
    [1, 1, 1, 2048, 1000, 1, 127],
    [112, 3, 1, 32, 32, 32, 127],
    [112, 3, 2, 96, 96, 96, 127],
    [56, 3, 1, 144, 144, 144, 127],
    [14, 3, 1, 384, 384, 384, 127],
    [7, 3, 1, 960, 960, 960, 127],
    [28, 5, 1, 240, 240, 240, 127],
    [28, 3, 1, 256, 256, 32, 127],
];

fn layers(criterion: &mut Criterion) {
    let (mut rng, mut pool) = (fastrand::Rng::with_seed(1), Pool::new(1));
    for isa in Isa::available() {
        let mut group = criterion.benchmark_group(isa.name());
        group.warm_up_time(Duration::from_millis(100)).measurement_time(Duration::from_millis(500)).sample_size(20);
        for [side, kernel, stride, inputs, outputs, groups, greatest] in LAYERS {
            let [input, output, kernel, stride, pad] =
                [side, side / stride, kernel, stride, kernel / 2].map(|n| [n; 2]);
            let window = Window { batch: 1, input, output, kernel, stride, dilation: [1, 1], pad };
            let greatest = greatest as i16;
            let weights: Vec<_> =
                (0..outputs * window.taps() * inputs / groups).map(|_| rng.i16(-greatest..=greatest)).collect();
            let filter = Filter { weights: &weights, bias: &[], inputs, outputs, groups };
            let conv = Conv::new(isa, &filter, Codes { storage: Storage::U8, zero: 0 }, &window).expect("bytes");
            let requantizer = Requantizer::new(isa, &vec![1e-3; outputs], Storage::U8, 0, [0.0, 255.0]);
            let x: Vec<_> = (0..window.input_pixels() * inputs).map(|_| rng.u8(..)).collect();
            let mut out = vec![0; window.output_pixels() * outputs];
            let layer = format!("{side}x{side}x{inputs} to {outputs}, k{} s{}", kernel[0], stride[0]);
            let name = format!("{layer}, weights to {greatest}: {}", conv.name());
            group.throughput(Throughput::Elements((window.output_pixels() * weights.len()) as u64));
            group.bench_function(name, |timer| {
                timer.iter(|| conv.run(&window, &x, &requantizer, &[], &mut out, &mut pool))
            });
        }
    }
}

criterion_group!(benches, layers);
criterion_main!(benches);
