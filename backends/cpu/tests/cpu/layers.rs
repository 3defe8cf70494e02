use fastrand::Rng;
use qcc_ir::ops::*;
use qcc_ir::testing::Tolerance;
use qcc_ir::{ElemType, Graph, Grid, Operator, Storage, Tensor};

use crate::harness::{check, check_on, clamp, elems, grid, input, shape, single, window};

/// Checks a float layer whose weights may be constant, and which may have a bias and a residual add.
fn check_layer(rng: &mut Rng, op: impl Operator, x: &[usize], weights: &[usize], channels: usize) {
    let mut graph = Graph::new();
    let mut operands = vec![input(&mut graph, &ElemType::F32, x)];
    for shape in [weights, &[channels]].into_iter().take(rng.usize(1..3)) {
        operands.push(match rng.bool() {
            true => graph.add_constant("w", Tensor::seeded(ElemType::F32, shape, 5).unwrap()),
            false => input(&mut graph, &ElemType::F32, shape),
        });
    }
    let mut y = graph.add("layer", op, &operands).unwrap();
    if rng.bool() {
        let shape = graph.ty(y).fixed_shape().unwrap();
        let mut operands = [y, input(&mut graph, &ElemType::F32, &shape)];
        rng.shuffle(&mut operands);
        y = graph.add("sum", Binary::ADD.with_clamp(clamp(rng)), &operands).unwrap();
    }
    graph.add_output("y", y);
    assert_eq!(check(&graph).len(), 1);
}

#[test]
fn float_convolutions() {
    let mut rng = Rng::with_seed(1);
    for case in 0..60 {
        let ([height, width], window) = window(&mut rng);
        let [groups, inputs, outputs] = [[1, 7, 35], [19, 1, 1], [3, 2, 9], [4, 1, 2]][case % 4];
        let x = [rng.usize(1..3), rng.usize(5..12), rng.usize(5..12), groups * inputs];
        let op = Conv::new(window, groups).with_clamp(clamp(&mut rng));
        check_layer(&mut rng, op, &x, &[groups * outputs, height, width, inputs], groups * outputs);
    }
    check_layer(&mut rng, Conv::new(Window::new([1, 2], Padding::Same), 1), &[2, 30, 3], &[5, 4, 3], 5);
}

#[test]
fn float_matrix_products() {
    let mut rng = Rng::with_seed(2);
    let batches: [(&[usize], &[usize]); 6] =
        [(&[], &[]), (&[9], &[]), (&[3, 7], &[]), (&[7], &[3]), (&[2, 1, 5], &[4]), (&[2, 4, 13], &[2, 4])];
    for (leading, batch) in batches.repeat(6) {
        let (depth, columns, op) = (rng.usize(1..70), rng.usize(1..50), MatMul::new(rng.bool()));
        let b = [batch, &if op.transpose_b { [columns, depth] } else { [depth, columns] }].concat();
        let op = op.with_clamp(clamp(&mut rng));
        check_layer(&mut rng, op, &[leading, &[depth]].concat(), &b, columns);
    }
}

#[test]
fn pools() {
    let mut rng = Rng::with_seed(3);
    for _ in 0..60 {
        let ((kernel, mut window), [elem, result]) = (window(&mut rng), elems(&mut rng));
        window.ceil = rng.bool();
        let x = [rng.usize(1..3), rng.usize(5..20), rng.usize(5..20), rng.choice([1, 3, 32, 75]).unwrap()];
        check(&single(MaxPool::new(kernel, window), &[(&elem, &x)], &elem));
        let mut average = AvgPool::new(kernel, window);
        average.count_padding = rng.bool();
        check(&single(average, &[(&elem, &x)], &result));
    }
}

#[test]
fn reductions_along_any_axes() {
    let mut rng = Rng::with_seed(4);
    for kind in [ReduceKind::Sum, ReduceKind::Mean, ReduceKind::Max, ReduceKind::Min].repeat(30) {
        let (mut x, [elem, result]) = (shape(&mut rng, 4), elems(&mut rng));
        x[0] = x[0].min(3);
        let op = Reduce::new(kind, (0..4).filter(|_| rng.bool()).collect(), rng.bool());
        check(&single(op, &[(&elem, &x)], &result));
    }
}

#[test]
fn extremes_leave_out_a_nan_wherever_it_is() {
    for kind in [ReduceKind::Max, ReduceKind::Min] {
        let graph = single(Reduce::new(kind, vec![0], true), &[(&ElemType::F32, &[700])], &ElemType::F32);
        for places in [0..1, 600..601, 0..700] {
            let mut values: Vec<f32> = (0..700_u16).map(|index| f32::from(index).sin()).collect();
            values[places].fill(f32::NAN);
            check_on(&graph, &[Tensor::vector(values)], Tolerance::Exact);
        }
    }
}

#[test]
fn transposed_convolutions() {
    let mut rng = Rng::with_seed(5);
    for case in 0..24 {
        let (([height, width], window), [groups, inputs, outputs]) =
            (window(&mut rng), [[1, 7, 19], [9, 1, 1], [3, 2, 4]][case % 3]);
        let op = ConvTranspose::new(window, [rng.usize(..2), rng.usize(..2)], groups).with_clamp(clamp(&mut rng));
        let (x, weights) = ([2, 5, 6, groups * inputs], [groups * outputs, height, width, inputs]);
        let [data, result] = elems(&mut rng);
        let codes = Grid::per_tensor(Storage::I8, 0.002, 0).unwrap().into();
        let mut graph = Graph::new();
        let weights = Tensor::seeded(if data.is_float() { ElemType::F32 } else { codes }, &weights, 1).unwrap();
        let operands = [input(&mut graph, &data, &x), graph.add_constant("w", weights)];
        let y = graph.add_as("y", op, &operands, result).unwrap();
        graph.add_output("y", y);
        check(&graph);
    }
}

#[test]
fn training_operators() {
    let graph = "qir 1
        %x = input : f32[2,7,6,4]
        %dy = input : f32[2,4,3,6]
        %dw = conv_weight_gradient(%x, %dy) {kernel=[3, 3], stride=[2, 2], padding=same, groups=2}
        %min = const : f32[4] = [-0.5, 0.0, -1.0, -0.1]
        %max = const : f32[4] = [0.5, 0.7, 0.0, 2.0]
        %own = fake_quant(%x, %min, %max) {storage=u4, axis=3}
        %nudged = fake_quant(%x, %min, %max) {storage=u4, axis=3, tensorflow=true}
        %open = pass_within(%x, %own, %min, %max)
        %closed = pass_within(%x, %nudged, %min, %max) {closed=true}
        %columns = transpose(%x) {perm=[0, 1, 3, 2]}
        %product = matmul(%columns, %x)
        output dw = %dw
        output own = %own
        output nudged = %nudged
        output open = %open
        output closed = %closed
        output product = %product";
    assert_eq!(check(&graph.parse().unwrap()).len(), 6);
}

#[test]
fn resizing() {
    let mut rng = Rng::with_seed(6);
    for &interpolation in Interpolation::ALL.iter().cycle().take(24) {
        let op = Resize::new(
            Some([rng.usize(1..20), rng.usize(1..20)]),
            interpolation,
            *rng.choice(Coordinates::ALL).unwrap(),
        );
        let codes = Grid::per_tensor(Storage::I8, 0.01, -7).unwrap().into();
        let [elem, result] = if rng.bool() { [ElemType::F32, ElemType::F32] } else { [codes, grid(&mut rng)] };
        check(&single(op, &[(&elem, &[2, 7, 5, rng.usize(1..40)])], &result));
    }
}

#[test]
fn recurrent_layers() {
    let mut rng = Rng::with_seed(7);
    for &cell in Cell::ALL.iter().cycle().take(24) {
        let (size, [data, result], mut graph) = (rng.usize(1..40), elems(&mut rng), Graph::new());
        let (width, codes) = (cell.gate_count() * size, Grid::per_tensor(Storage::I8, 0.002, 0).unwrap().into());
        let weights = Tensor::seeded(if data.is_float() { ElemType::F32 } else { codes }, &[width, size], 1).unwrap();
        let gates = input(&mut graph, &data, &[3, 2, width]);
        let operands = [gates, graph.add_constant("w", weights), input(&mut graph, &data, &[2, size])];
        let op = Recurrent { cell, reverse: rng.bool(), ..Recurrent::default() };
        let y = graph.add_as("y", op, &operands[..rng.usize(2..4)], result).unwrap();
        graph
            .results(y.node())
            .into_iter()
            .for_each(|result| graph.add_output(&format!("y{}", result.index()), result));
        check(&graph);
    }
}

#[test]
fn positions_of_extremes() {
    let mut rng = Rng::with_seed(8);
    for _ in 0..24 {
        let (mut op, [elem]) = (ArgExtreme::new(rng.bool(), rng.usize(..3)), elems(&mut rng));
        op.last = rng.bool();
        let index = rng.choice([qcc_ir::DType::I32, qcc_ir::DType::I64]).unwrap();
        check(&single(op, &[(&elem, &shape(&mut rng, 3))], &index.into()));
    }
}
