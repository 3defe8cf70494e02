use fastrand::Rng;
use qcc_kernels::float::{Conv, ConvShape, ConvTranspose, Finish, MatMul, Matrices, WeightGradient};
use qcc_kernels::pool::Pool;
use qcc_kernels::{Isa, Window};

/// Small integers, whose sums are exact in any order.
fn integers(rng: &mut Rng, len: usize) -> Vec<f32> {
    (0..len).map(|_| f32::from(rng.i8(-4..=4))).collect()
}

fn random_shape(rng: &mut Rng) -> ConvShape {
    let mut pair = |low, high| [rng.usize(low..=high), rng.usize(low..=high)];
    let (kernel, stride, dilation, pad, output) = (pair(1, 3), pair(1, 3), pair(1, 2), pair(0, 2), pair(1, 6));
    // Square windows have depthwise kernels of their own.
    let kernel = rng.choice([kernel, kernel, kernel, [3, 3], [5, 5]]).unwrap();
    let window = Window { batch: rng.usize(1..=2), input: [0, 0], output, kernel, stride, dilation, pad };
    let input = [0, 1].map(|axis| {
        let reach = (output[axis] - 1) * stride[axis] + (kernel[axis] - 1) * dilation[axis] + 1;
        (reach + 1).saturating_sub(pad[axis] + rng.usize(0..3)).max(1)
    });
    let (groups, inputs, outputs) = match rng.u8(0..8) {
        0 | 1 | 7 => (rng.usize(2..90), 1, 1),
        2 | 3 => (rng.usize(2..4), rng.usize(1..6), rng.usize(1..20)),
        4 => (1, rng.usize(250..300), rng.usize(1..4)),
        _ => (1, rng.usize(1..20), rng.usize(1..40)),
    };
    ConvShape { window: Window { input, ..window }, inputs: groups * inputs, outputs: groups * outputs, groups }
}

/// Calls `term(input, weight, output)` with the positions of each product in a convolution.
fn each_term(shape: &ConvShape, mut term: impl FnMut(usize, usize, usize)) {
    let (w, inputs, outputs) = (shape.window, shape.inputs / shape.groups, shape.outputs / shape.groups);
    for (pixel, tap) in (0..w.output_pixels()).flat_map(|pixel| (0..w.taps()).map(move |tap| (pixel, tap))) {
        let at = [(pixel / w.output[1] % w.output[0], tap / w.kernel[1]), (pixel % w.output[1], tap % w.kernel[1])];
        let [y, x] = [0, 1].map(|a| (at[a].0 * w.stride[a] + at[a].1 * w.dilation[a]).wrapping_sub(w.pad[a]));
        if y < w.input[0] && x < w.input[1] {
            let source = ((pixel / w.output[0] / w.output[1] * w.input[0] + y) * w.input[1] + x) * shape.inputs;
            for (o, i) in (0..shape.outputs).flat_map(|o| (0..inputs).map(move |i| (o, i))) {
                term(source + o / outputs * inputs + i, (o * w.taps() + tap) * inputs + i, pixel * shape.outputs + o);
            }
        }
    }
}

fn dirty(len: usize) -> Vec<f32> {
    vec![f32::NAN; len]
}

#[test]
fn convolutions_and_their_gradients_match_plain_loops() {
    let (mut rng, mut pools) = (Rng::with_seed(1), [Pool::new(1), Pool::new(3)]);
    for case in 0..300 {
        let (shape, pool) = (random_shape(&mut rng), &mut pools[case % 2]);
        let (taps, inputs) = (shape.window.taps(), shape.inputs / shape.groups);
        let x = integers(&mut rng, shape.window.input_pixels() * shape.inputs);
        let w = integers(&mut rng, shape.outputs * taps * inputs);
        let dy = integers(&mut rng, shape.window.output_pixels() * shape.outputs);
        let bias = integers(&mut rng, shape.outputs);
        let (mut y, mut dx, mut dw) = (vec![0.0; dy.len()], vec![0.0; x.len()], vec![0.0; w.len()]);
        each_term(&shape, |input, weight, output| {
            y[output] += x[input] * w[weight];
            dx[input] += dy[output] * w[weight];
            dw[weight] += dy[output] * x[input];
        });
        for (at, y) in y.iter_mut().enumerate() {
            *y = ((*y + bias[at % bias.len()]).clamp(-20.0, 90.0) + dy[at]).max(-21.0);
        }
        let finish = Finish { bias: Some(&bias), clamp: [-20.0, 90.0], residual: Some((&dy, [-21.0, f32::INFINITY])) };

        for isa in Isa::available() {
            let conv = Conv::new(shape);
            let (mut packed, mut out) = (dirty(conv.packed_len()), dirty(y.len()));
            conv.pack(&w, &mut packed);
            conv.run(isa, [&x, &packed], finish, &mut out, &mut dirty(conv.workspace_len()), pool);
            assert_eq!(out, y, "{isa} {shape:?}");

            let back = ConvTranspose::new(shape);
            let (mut packed, mut out) = (dirty(back.packed_len()), dirty(x.len()));
            back.pack(&w, [taps * inputs, 1], inputs, &mut packed);
            back.run(isa, [&dy, &packed], Finish::NONE, &mut out, &mut dirty(back.workspace_len()), pool);
            assert_eq!(out, dx, "{isa} {shape:?}");

            let (gradient, mut out) = (WeightGradient::new(shape), dirty(w.len()));
            gradient.run(isa, [&x, &dy], &mut out, &mut dirty(gradient.workspace_len()), pool);
            assert_eq!(out, dw, "{isa} {shape:?}");
        }
    }
}

#[test]
fn matrix_products_match_plain_loops() {
    let (mut rng, mut pools) = (Rng::with_seed(2), [Pool::new(1), Pool::new(2)]);
    for case in 0..120 {
        let depth = if case % 15 == 0 { 4500 } else { rng.usize(1..40) };
        let ([m, k, n], batch) = ([rng.usize(1..20), depth, rng.usize(1..40)], rng.usize(1..6));
        let [left, right] = [(); 2].map(|()| {
            let step = rng.usize(0..2);
            Matrices { order: (0..batch).map(|index| index * step).collect(), transposed: rng.bool() }
        });
        let (a, b) = (integers(&mut rng, batch * m * k), integers(&mut rng, batch * k * n));
        let element = |at: usize| {
            let (index, i, j) = (at / n / m, at / n % m, at % n);
            let a = |p| a[left.order[index] * m * k + if left.transposed { p * m + i } else { i * k + p }];
            let b = |p| b[right.order[index] * k * n + if right.transposed { j * k + p } else { p * n + j }];
            (0..k).map(|p| a(p) * b(p)).sum()
        };
        let expected: Vec<f32> = (0..batch * m * n).map(element).collect();
        let matmul = MatMul::new([m, k, n], left.clone(), right.clone());
        for isa in Isa::available() {
            let (mut packed, mut out) = (dirty(matmul.packed_len()), dirty(expected.len()));
            matmul.pack(&b, &mut packed, &mut pools[case % 2]);
            matmul.run(isa, [&a, &packed], Finish::NONE, &mut out, &mut pools[case % 2]);
            assert_eq!(out, expected, "{isa} {matmul:?}");
        }
    }
}
