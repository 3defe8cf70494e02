//! Float convolutions and their gradients. An element is one multiply-add.

use std::time::Duration;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use qcc_kernels::float::{Conv, ConvShape, ConvTranspose, Finish, WeightGradient};
use qcc_kernels::pool::{Pool, Scratch};
use qcc_kernels::{Isa, Window};

/// Batch, side, kernel, stride, input channels, output channels, groups.
const LAYERS: [[usize; 7]; 6] = [
    [1, 224, 7, 2, 3, 64, 1],
    [1, 56, 3, 1, 64, 64, 1],
    [1, 7, 3, 1, 512, 512, 1],
    [1, 14, 1, 1, 1024, 256, 1],
    [1, 56, 3, 1, 144, 144, 144],
    [32, 32, 3, 1, 16, 16, 1],
];

fn layers(criterion: &mut Criterion) {
    let (isa, mut pool, mut memory) = (Isa::best(), Pool::new(1), Scratch::default());
    for [batch, side, kernel, stride, inputs, outputs, groups] in LAYERS {
        let mut group =
            criterion.benchmark_group(format!("{batch}x{side}x{side}x{inputs} to {outputs}, k{kernel} s{stride}"));
        let [input, output, kernel, stride, pad] = [side, side / stride, kernel, stride, kernel / 2].map(|n| [n; 2]);
        let window = Window { batch, input, output, kernel, stride, dilation: [1, 1], pad };
        let (shape, weights) =
            (ConvShape { window, inputs, outputs, groups }, outputs * window.taps() * inputs / groups);
        let (forward, backward, gradient) = (Conv::new(shape), ConvTranspose::new(shape), WeightGradient::new(shape));
        let lens = [
            window.input_pixels() * inputs,
            window.output_pixels() * outputs,
            forward.packed_len().max(backward.packed_len()),
            forward.workspace_len().max(backward.workspace_len()).max(gradient.workspace_len()),
        ];
        let mut carver = memory.carve(lens.map(Scratch::bytes_for::<f32>).iter().sum());
        let [x, y, w, room] = lens.map(|len| carver.take::<f32>(len));
        // Untouched memory is all one page, which would flatter the caches.
        [&mut *x, &mut *y, &mut *w].into_iter().for_each(|values| values.fill(0.0));

        group.warm_up_time(Duration::from_millis(100)).measurement_time(Duration::from_millis(500)).sample_size(20);
        group.throughput(Throughput::Elements((window.output_pixels() * weights) as u64));
        group.bench_function("forward", |timer| {
            timer.iter(|| forward.run(isa, [x, w], Finish::NONE, y, room, &mut pool))
        });
        group.bench_function("transposed", |timer| {
            timer.iter(|| backward.run(isa, [y, w], Finish::NONE, x, room, &mut pool))
        });
        group.bench_function("weight gradient", |timer| {
            timer.iter(|| gradient.run(isa, [x, y], &mut w[..weights], room, &mut pool))
        });
    }
}

criterion_group!(benches, layers);
criterion_main!(benches);
