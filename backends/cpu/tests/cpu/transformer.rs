use fastrand::Rng;
use qcc_ir::ops::*;
use qcc_ir::testing::{Tolerance, seeded_inputs};
use qcc_ir::{DType, ElemType, Granularity, Graph, Grid, Storage, Tensor, Value};

use crate::harness::{check, check_on, clamp, elems, input, shape, single};

fn constant(graph: &mut Graph, elem: impl Into<ElemType>, shape: &[usize], rng: &mut Rng) -> Value {
    graph.add_constant("constant", Tensor::seeded(elem, shape, rng.u64(..)).unwrap())
}

#[test]
fn norms_and_softmax_match_the_reference() {
    let mut rng = Rng::with_seed(1);
    for case in 0..40 {
        let ([from, to], shape) = (elems(&mut rng), shape(&mut rng, 1 + case % 3));
        check(&single(Softmax::new(case % 3), &[(&from, &shape)], &to));

        let mut graph = Graph::new();
        let mut operands = vec![input(&mut graph, &from, &shape)];
        (0..rng.usize(..3)).for_each(|_| operands.push(constant(&mut graph, DType::F32, &shape[case % 3..], &mut rng)));
        let y = graph.add_as("y", LayerNorm::new(1e-3, rng.bool()), &operands, to).unwrap();
        graph.add_output("y", y);
        check(&graph);
    }
}

#[test]
fn attention_matches_the_reference_under_every_kind_of_mask() {
    let mut rng = Rng::with_seed(2);
    for _ in 0..40 {
        let [batch, queries, keys, heads, depth, width] = [3, 30, 30, 4, 20, 20].map(|end| rng.usize(1..end));
        let ([query, key, value, result], mut graph) = (elems(&mut rng), Graph::new());
        let mut operands = vec![
            input(&mut graph, &query, &[batch, queries, heads, depth]),
            input(&mut graph, &key, &[batch, keys, heads, depth]),
            input(&mut graph, &value, &[batch, keys, heads, width]),
        ];
        let mask = [batch, heads, queries, keys].map(|size| if rng.bool() { size } else { 1 });
        if let Some(dtype) = rng.choice([None, Some(DType::Bool), Some(DType::F32)]).unwrap() {
            operands.push(constant(&mut graph, dtype, &mask[rng.usize(..4)..], &mut rng));
        }
        let op = Attention::new(0.1 + rng.f32(), rng.choice([f32::NEG_INFINITY, f32::MIN]).unwrap());
        let y = graph.add_as("y", op, &operands, result).unwrap();
        graph.add_output("y", y);
        check(&graph);
    }
}

fn weight_grid(storage: Storage, granularity: Granularity, count: usize, rng: &mut Rng) -> Grid {
    let scales = (0..count).map(|_| 0.01 + 0.01 * rng.f32()).collect();
    let zero_points = (0..count).map(|_| if storage.is_narrow() { 0 } else { rng.i32(storage.min()..=storage.max()) });
    Grid::new(storage, granularity, scales, zero_points.collect()).unwrap()
}

/// `x + dynamic_matmul(quantize_rows(producer(x) · factors))`.
fn dynamic_layer(producer: Option<UnaryKind>, rows: usize, width: usize, rng: &mut Rng) -> Graph {
    let mut graph = Graph::new();
    let x = input(&mut graph, &ElemType::F32, &[rows, width]);
    let produced = match producer {
        Some(UnaryKind::Abs) => graph.add("norm", LayerNorm::default(), &[x]).unwrap(),
        Some(kind) => graph.add("activation", Unary::new(kind), &[x]).unwrap(),
        None => x,
    };
    let factors = constant(&mut graph, DType::F32, &[width], rng);
    let smoothed = graph.add("smoothed", Binary::MUL, &[produced, factors]).unwrap();
    let codes = graph.add("codes", QuantizeRows, &[smoothed]).unwrap();
    let grid = weight_grid(Storage::I8_NARROW, Granularity::Axis(0), width, rng);
    let mut operands = graph.results(codes.node()).to_vec();
    operands
        .extend([constant(&mut graph, grid, &[width, width], rng), constant(&mut graph, DType::F32, &[width], rng)]);
    let product = graph.add("product", DynamicMatMul, &operands).unwrap();
    let y = graph.add("y", Binary::ADD, &[x, product]).unwrap();
    graph.add_output("y", y);
    graph
}

#[test]
fn a_dynamic_layer_is_two_steps() {
    let mut rng = Rng::with_seed(3);
    for (rows, width) in [(1, 5), (7, 64), (70, 45)] {
        let graph = dynamic_layer(None, rows, width, &mut rng);
        assert_eq!(check_on(&graph, &seeded_inputs(&graph, 1), Tolerance::Exact).len(), 2);
        for kind in [UnaryKind::Abs, UnaryKind::Gelu, UnaryKind::GeluTanh, UnaryKind::Silu] {
            // The producer's last bit may move a value to the next code.
            let graph = dynamic_layer(Some(kind), rows, width, &mut rng);
            assert_eq!(check_on(&graph, &seeded_inputs(&graph, 1), Tolerance::Relative(5e-3)).len(), 2);
        }
    }
}

#[test]
fn stored_weights_are_unpacked_inside_the_kernel() {
    let mut rng = Rng::with_seed(4);
    for case in 0..24 {
        let ([rows, depth, columns], op) =
            ([1..9, 60..130, 35..75].map(|sizes| rng.usize(sizes)), MatMul::new(rng.bool()));
        let ([depth_axis, column_axis], mut graph) = (op.b_axes(2), Graph::new());
        let storage = Storage::new(rng.choice([4, 8]).unwrap(), rng.bool(), false).unwrap();
        let blocks = Granularity::Block { axis: depth_axis, size: 16 };
        let elem: ElemType = match case % 4 {
            0 => DType::F16.into(),
            1 => weight_grid(storage, Granularity::Tensor, 1, &mut rng).into(),
            2 => weight_grid(storage, Granularity::Axis(column_axis), columns, &mut rng).into(),
            _ => weight_grid(storage, blocks, columns * depth.div_ceil(16), &mut rng).into(),
        };
        let shape = if op.transpose_b { [columns, depth] } else { [depth, columns] };
        let stored = constant(&mut graph, elem, &shape, &mut rng);
        let weights = match case % 4 {
            0 => graph.add_as("weights", Cast, &[stored], DType::F32).unwrap(),
            _ => graph.add("weights", Dequantize, &[stored]).unwrap(),
        };
        let (x, bias) =
            (input(&mut graph, &ElemType::F32, &[rows, depth]), constant(&mut graph, DType::F32, &[columns], &mut rng));
        let product = graph.add("product", op.with_clamp(clamp(&mut rng)), &[x, weights, bias]).unwrap();
        let other = input(&mut graph, &ElemType::F32, &[rows, columns]);
        let y = graph.add("y", Binary::ADD, &[product, other]).unwrap();
        graph.add_output("y", y);
        let kernels = check(&graph);
        assert!(matches!(&kernels[..], [only] if only.ends_with("weights + add")), "{kernels:?}");
    }
}

#[test]
fn masks_become_booleans_without_the_reference() {
    let (flags, whole) = (ElemType::from(DType::Bool), ElemType::from(DType::I64));
    check(&single(Cast, &[(&whole, &[3, 7])], &flags));
    for kind in [BinaryKind::And, BinaryKind::Or] {
        check(&single(Binary::new(kind), &[(&flags, &[1, 5, 1]), (&flags, &[2, 1, 9])], &flags));
    }
}
