use fastrand::Rng;
use qcc_ir::ops::*;
use qcc_ir::testing::{Tolerance, seeded_inputs};
use qcc_ir::{DType, ElemType, Graph, Grid, Rounding, Storage, Tensor};

use crate::harness::{check, check_on, clamp, elems, grid, input, shape, single};

const F32: &ElemType = &ElemType::F32;

fn byte_grid(scale: f32, zero_point: i32) -> ElemType {
    Grid::per_tensor(Storage::U8, scale, zero_point).unwrap().into()
}

#[test]
fn binary_operators_broadcast() {
    use BinaryKind::*;
    let mut rng = Rng::with_seed(1);
    for case in 0..150 {
        let whole = shape(&mut rng, case % 5);
        let [a, b]: [Vec<_>; 2] = [(); 2].map(|()| {
            let (skipped, is_dense) = (rng.usize(..=whole.len()) / 3, rng.bool());
            whole[skipped..].iter().map(|&size| if is_dense || rng.bool() { size } else { 1 }).collect()
        });
        let [x, y, result] = elems(&mut rng);
        let op = Binary::new([Add, Sub, Mul, Min, Max, Prelu][case % 6]).with_clamp(clamp(&mut rng));
        check(&single(op, &[(&x, &a), (&y, &b)], &result));
    }
    for kind in [Div, Equal, NotEqual, Less, LessEqual, Greater, GreaterEqual] {
        check(&single(Binary::new(kind), &[(F32, &[5, 37]), (F32, &[37])], F32));
    }
    let codes = grid(&mut rng);
    check(&single(Where, &[(&DType::Bool.into(), &[5, 1]), (&codes, &[5, 37]), (&codes, &[37])], &codes));
}

#[test]
fn bytes_are_added_multiplied_and_rescaled_in_one_pass_with_the_same_bits() {
    let mut rng = Rng::with_seed(9);
    for case in 0..48 {
        let [x, y, result] = [(); 3].map(|()| {
            let storage = if rng.bool() { Storage::U8 } else { Storage::new(8, true, false).unwrap() };
            let scale = [1.0 / 128.0, 0.02 * rng.f32() + 0.001][rng.usize(..2)];
            ElemType::from(Grid::per_tensor(storage, scale, rng.i32(storage.min()..=storage.max())).unwrap())
        });
        let (batch, channels) = (rng.usize(1..3), rng.choice([3, 24, 64, 1100]).unwrap());
        let whole = [batch, 7, 9, channels];
        let other = [whole, [batch, 1, 1, channels], [batch, 7, 9, 1]][case % 3];
        let mut operands = [(&x, &whole[..]), (&y, &other[..])];
        rng.shuffle(&mut operands);
        let kind = [BinaryKind::Add, BinaryKind::Mul][case % 2];
        check(&single(Binary::new(kind).with_clamp(clamp(&mut rng)), &operands, &result));
        check(&single(Requantize, &operands[..1], &result));
    }
}

#[test]
fn conversions_give_the_same_bits() {
    let mut rng = Rng::with_seed(2);
    for _ in 0..30 {
        let (shape, from, to) = (shape(&mut rng, 3), grid(&mut rng), grid(&mut rng));
        check(&single(Dequantize, &[(&from, &shape)], F32));
        check(&single(Requantize, &[(&from, &shape)], &to));
        check(&single(Clip::new(clamp(&mut rng)), &[(&from, &shape)], &to));

        let half_steps = (-50..50).map(|step| (step as f32 + 0.5) * to.grid().unwrap().scale());
        let odd = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 3e38, -0.0];
        let x = [Tensor::vector(odd.into_iter().chain(half_steps).chain(odd).collect())];
        let operands = [(F32, x[0].shape())];
        assert_eq!(check_on(&single(Quantize, &operands, &to), &x, Tolerance::Exact), ["elementwise"]);
        let fake = FakeQuant::fixed(to.grid().unwrap().clone());
        assert_eq!(check_on(&single(fake, &operands, F32), &x, Tolerance::Exact), ["fake quant"]);
    }
}

#[test]
fn functions_of_floats_are_close_at_every_size() {
    for &kind in UnaryKind::ALL {
        let graph = single(Unary::with_parameters(kind, 0.2, 0.5), &[(F32, &[70])], F32);
        let unit = seeded_inputs(&graph, 3).remove(0);
        for size in [1e-30, 1e-3, 1.0, 8.0, 80.0] {
            let x = Tensor::vector(unit.to_f32().iter().map(|x| x * size).collect());
            assert_eq!(check_on(&graph, &[x], Tolerance::Relative(2e-6)), ["elementwise"]);
        }
    }
    for kind in [UnaryKind::Exp, UnaryKind::Log, UnaryKind::Sigmoid, UnaryKind::Tanh, UnaryKind::Erf] {
        let x = Tensor::vector(vec![f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 0.0, -1e30, 1e30, 1e-42, 200.0]);
        check_on(&single(Unary::new(kind), &[(F32, &[8])], F32), &[x], Tolerance::Relative(2e-6));
    }
}

#[test]
fn waves_are_close_at_large_angles() {
    let angles = (-300..300).map(|step| step as f32 * 51.7).chain([f32::NAN, f32::INFINITY, 3e9, -1e30]);
    let x = [Tensor::vector(angles.collect())];
    for kind in [UnaryKind::Sin, UnaryKind::Cos] {
        check_on(&single(Unary::new(kind), &[(F32, x[0].shape())], F32), &x, Tolerance::Relative(2e-6));
    }
}

#[test]
fn functions_of_codes_are_tables() {
    let mut rng = Rng::with_seed(4);
    for kind in [UnaryKind::Sigmoid, UnaryKind::Gelu, UnaryKind::Log].repeat(4) {
        let (shape, from, to) = (shape(&mut rng, 3), grid(&mut rng), grid(&mut rng));
        assert_eq!(check(&single(Unary::new(kind), &[(&from, &shape)], &to)), ["table"]);
    }
}

#[test]
fn a_chain_of_functions_is_one_table() {
    let mut graph = Graph::new();
    let x = input(&mut graph, &byte_grid(0.05, 120), &[7, 45]);
    let gate = graph.add_as("gate", Unary::new(UnaryKind::Sigmoid), &[x], byte_grid(1.0 / 255.0, 0)).unwrap();
    let y = graph.add_as("y", Binary::MUL, &[x, gate], byte_grid(0.03, 10)).unwrap();
    graph.add_output("y", y);
    assert_eq!(check(&graph), ["table of 2 nodes"]);
    graph.add_output("gate", gate);
    assert_eq!(check(&graph), ["table", "table of 2 nodes"]);
}

#[test]
fn fixed_point_adds_are_tables() {
    let (a, b) = (byte_grid(0.05, 120), Grid::per_tensor(Storage::I8, 0.02, -3).unwrap().into());
    let mut graph = single(Binary::SUB, &[(&a, &[9, 50]), (&b, &[9, 50])], &byte_grid(0.06, 100));
    graph.set_rounding(Rounding::FixedPoint);
    assert_eq!(check(&graph), ["table"]);
}

#[test]
fn an_image_is_quantized_and_transposed_in_one_step() {
    for (channels, quantize_first) in [(1, true), (2, false), (3, true), (3, false), (4, true), (5, false)] {
        let (mut graph, codes) = (Graph::new(), byte_grid(0.007, 128));
        let mut x = input(&mut graph, F32, &[2, channels, 71, 67]);
        for quantizes in [quantize_first, !quantize_first] {
            let added = match quantizes {
                true => graph.add_as("q", Quantize, &[x], codes.clone()),
                false => graph.add("t", Transpose::channels_last(4), &[x]),
            };
            x = added.unwrap();
        }
        graph.add_output("y", x);
        assert_eq!(check(&graph), ["quantize + transpose"]);
    }
}

#[test]
fn batch_norm_with_constant_parameters_has_a_kernel() {
    let text = "qir 1
        %x = input : f32[3,9,5]
        %p = const : f32[5] = seeded(1)
        %variance = const : f32[5] = [1.0, 2.0, 0.5, 0.1, 3.0]
        %y = batch_norm(%x, %p, %variance, %p, %variance)
        output y = %y";
    assert_eq!(check(&text.parse().unwrap()), ["elementwise"]);
}

#[test]
fn half_floats_are_cast_exactly() {
    let half = &DType::F16.into();
    for (from, to, kernel) in [(half, F32, "widen f16"), (F32, half, "narrow to f16")] {
        let graph = single(Cast, &[(from, &[77])], to);
        assert_eq!(check_on(&graph, &seeded_inputs(&graph, 1), Tolerance::Exact), [kernel]);
    }
}
