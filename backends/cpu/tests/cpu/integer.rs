use fastrand::Rng;
use qcc_backend::{Backend, CompileOptions};
use qcc_cpu::{Cpu, Isa};
use qcc_ir::arithmetic::Rounding;
use qcc_ir::ops::*;
use qcc_ir::{Clamp, DType, ElemType, Granularity, Graph, Grid, Operator, Storage, Tensor, Value};

use crate::harness::{check, clamp, grid, input, window};

/// A grid that covers about -1 to 1, with a scale that every rounding scheme can take.
fn byte_grid(rng: &mut Rng) -> ElemType {
    let storage = Storage::new(8, rng.bool(), false).unwrap();
    Grid::per_tensor(storage, 1.0 / 128.0, rng.i32(storage.min()..=storage.max())).unwrap().into()
}

fn word_grid(rng: &mut Rng) -> ElemType {
    let storage = Storage::new(16, rng.bool(), false).unwrap();
    Grid::per_tensor(storage, 1.0 / 32768.0, rng.i32(storage.min()..=storage.max())).unwrap().into()
}

/// Symmetric or not, per tensor or along `axis`. The scales keep sums near 1.
fn weights(rng: &mut Rng, shape: &[usize], axis: usize) -> Tensor {
    let (bits, symmetric, per_channel) = (rng.choice([8, 8, 8, 7, 4, 12]).unwrap(), rng.bool(), rng.bool());
    let storage = Storage::new(bits, symmetric || rng.bool(), false).unwrap();
    let (count, depth) = (if per_channel { shape[axis] } else { 1 }, shape.iter().product::<usize>() / shape[axis]);
    let scales =
        (0..count).map(|_| 1.0 / (1_u64 << (u32::from(bits) + depth.ilog2() / 2 + rng.u32(..3))) as f32).collect();
    let zeros = (0..count).map(|_| if symmetric { 0 } else { rng.i32(storage.min()..=storage.max()) }).collect();
    let granularity = if per_channel { Granularity::Axis(axis) } else { Granularity::Tensor };
    let grid = Grid::new(storage, granularity, scales, zeros).unwrap();
    let codes: Vec<_> =
        (0..shape.iter().product()).map(|_| i64::from(rng.i32(storage.min()..=storage.max()))).collect();
    Tensor::from_i64(storage.dtype(), shape, &codes).unwrap().with_elem(grid).unwrap()
}

/// Checks a layer that may have a bias and a residual add, under any rounding scheme.
fn check_layer(rng: &mut Rng, mut graph: Graph, op: impl Operator, operands: [Value; 2], channels: usize) {
    let is_power_of_two = graph.ty(operands[0]).elem.grid().unwrap().scale().to_bits() << 9 == 0;
    let rounding = match rng.u8(..5) {
        // `FixedPoint` gives a fully connected layer a formula of its own, which has no kernel.
        0 => Rounding::FixedPointMicro,
        1 if is_power_of_two => Rounding::Shift,
        _ => Rounding::Float,
    };
    graph.set_rounding(rounding);
    let result = |rng: &mut Rng| if rounding == Rounding::Float && rng.bool() { grid(rng) } else { byte_grid(rng) };

    let mut operands = operands.to_vec();
    if rng.bool() {
        let bias: Vec<_> = (0..channels).map(|_| rng.i64(-9000..9000)).collect();
        operands.push(graph.add_constant("bias", Tensor::from_i64(DType::I32, &[channels], &bias).unwrap()));
    }
    let elem = if rng.u8(..5) == 0 { ElemType::F32 } else { result(rng) };
    let is_unclamped = op.fused_clamp().is_none_or(Clamp::is_none);
    let mut y = graph.add_as("layer", op, &operands, elem.clone()).unwrap();
    if rounding == Rounding::Float && elem != ElemType::F32 && rng.bool() {
        let shape = graph.ty(y).fixed_shape().unwrap();
        let mut operands = [y, input(&mut graph, &result(rng), &shape)];
        rng.shuffle(&mut operands);
        y = graph.add_as("sum", Binary::ADD.with_clamp(clamp(rng)), &operands, result(rng)).unwrap();
    }
    if rounding == Rounding::Float && elem == ElemType::F32 && is_unclamped && rng.u8(..4) > 0 {
        let mut relu = Unary::new(UnaryKind::LeakyRelu);
        relu.alpha = rng.choice([0.1, 0.125, -0.5, 1.5]).unwrap();
        y = graph.add("leaky", relu, &[y]).unwrap();
        y = graph.add_as("rounded", Quantize, &[y], result(rng)).unwrap();
    }
    graph.add_output("y", y);
    assert_eq!(check(&graph).len(), 1);
}

fn check_conv(rng: &mut Rng, op: Conv, x: &[usize], shape: &[usize]) {
    let mut graph = Graph::new();
    let elem = if rng.bool() { grid(rng) } else { byte_grid(rng) };
    let operands = [input(&mut graph, &elem, x), graph.add_constant("w", weights(rng, shape, 0))];
    let op = op.with_clamp(clamp(rng));
    check_layer(rng, graph, op, operands, shape[0]);
}

#[test]
fn integer_convolutions() {
    let mut rng = Rng::with_seed(1);
    for case in 0..100 {
        let ([height, width], window) = window(&mut rng);
        let [groups, inputs, outputs] = [[1, 7, 35], [19, 1, 1], [3, 2, 9], [4, 1, 2], [1, 16, 32]][case % 5];
        let x = [rng.usize(1..3), rng.usize(5..12), rng.usize(5..12), groups * inputs];
        check_conv(&mut rng, Conv::new(window, groups), &x, &[groups * outputs, height, width, inputs]);
    }
    for [groups, inputs, outputs] in [[1, 18, 20], [21, 1, 1]].repeat(8) {
        let x = [1, rng.usize(9..15), rng.usize(9..15), groups * inputs];
        check_conv(
            &mut rng,
            Conv::new(Window::new([1, 1], Padding::Same), groups),
            &x,
            &[groups * outputs, 3, 3, inputs],
        );
    }
    check_conv(&mut rng, Conv::new(Window::new([1, 2], Padding::Same), 1), &[2, 30, 3], &[5, 4, 3]);
}

#[test]
fn integer_matrix_products() {
    let mut rng = Rng::with_seed(2);
    for leading in [&[][..], &[1], &[9], &[3, 7]].repeat(15) {
        let (depth, columns, op) = (rng.usize(1..150), rng.usize(1..80), MatMul::new(rng.bool()));
        let (shape, axis) = if op.transpose_b { ([columns, depth], 0) } else { ([depth, columns], 1) };
        let (mut graph, elem) = (Graph::new(), grid(&mut rng));
        let a = input(&mut graph, &elem, &[leading, &[depth]].concat());
        let b = graph.add_constant("w", weights(&mut rng, &shape, axis));
        let op = op.with_clamp(clamp(&mut rng));
        check_layer(&mut rng, graph, op, [a, b], columns);
    }
}

#[test]
fn products_of_two_activations() {
    let mut rng = Rng::with_seed(3);
    let batches: [(&[usize], &[usize]); 6] =
        [(&[], &[]), (&[70], &[]), (&[3, 7], &[]), (&[7], &[3]), (&[2, 1, 5], &[4]), (&[2, 4, 13], &[2, 4])];
    for (leading, batch) in batches.repeat(8) {
        let (depth, columns, op) = (rng.usize(1..20), rng.usize(1..100), MatMul::new(rng.bool()));
        let b = [batch, &if op.transpose_b { [columns, depth] } else { [depth, columns] }].concat();
        let mut graph = Graph::new();
        let mut elem = || if rng.u8(..4) == 0 { word_grid(&mut rng) } else { byte_grid(&mut rng) };
        let operands = [[leading, &[depth]].concat(), b].map(|shape| input(&mut graph, &elem(), &shape));
        check_layer(&mut rng, graph, op, operands, columns);
    }
}

/// The demo's network as `qcc quantize` wrote it on x86-64, and what the reference back end gave there.
#[test]
fn a_model_quantized_on_x86_gives_the_same_bits_here() {
    let graph: Graph = include_str!("quantized_on_x86.qir").parse().unwrap();
    let on_x86: [f32; 10] = [
        -1.0750299,
        -4.681833,
        -1.8034016,
        -0.01635915,
        -6.8926554,
        -6.097289,
        0.29758072,
        -3.8366103,
        -0.3053708,
        -6.0256205,
    ];
    let image = Tensor::from_vec(&[1, 1, 28, 28], (0..784).map(|at| ((at * at / 7 + 3 * at) % 256) as f32).collect());
    for (isa, threads) in Isa::available().flat_map(|isa| [(isa, 1), (isa, 2)]) {
        let program = Cpu::new(isa).compile(&graph, &CompileOptions::default().with_threads(threads)).unwrap();
        let outputs = program.executor().unwrap().run(std::slice::from_ref(&image)).unwrap();
        assert_eq!(*outputs[0].to_f32(), on_x86, "{isa} on {threads} threads");
        println!("{isa} on {threads} threads gives the same bits");
    }
}
