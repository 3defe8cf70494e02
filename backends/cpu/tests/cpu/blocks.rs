use fastrand::Rng;
use qcc_ir::ops::{Binary, BlockMatMul};
use qcc_ir::testing::{Tolerance, seeded_inputs};
use qcc_ir::{DType, ElemType, Granularity, Graph, Grid, Storage, Tensor};

use crate::harness::{check_on, input};

/// A product of `rows` rows with `weights`, and if `adds`, a bias and a residual.
fn layer(rows: usize, weights: Tensor, adds: bool) -> Graph {
    let (columns, depth) = (weights.shape()[0], weights.shape()[1]);
    let mut graph = Graph::new();
    let mut operands = vec![input(&mut graph, &ElemType::F32, &[rows, depth]), graph.add_constant("w", weights)];
    if adds {
        operands.push(graph.add_constant("bias", Tensor::seeded(DType::F32, &[columns], 1).unwrap()));
    }
    let mut y = graph.add("product", BlockMatMul::new(), &operands).unwrap();
    if adds {
        let other = input(&mut graph, &ElemType::F32, &[rows, columns]);
        y = graph.add("y", Binary::ADD, &[y, other]).unwrap();
    }
    graph.add_output("y", y);
    graph
}

#[test]
fn products_in_blocks_give_the_same_bits_for_every_width_and_grid() {
    let mut rng = Rng::with_seed(1);
    for case in 0..28 {
        let rows = [1, 2, 37][case % 3];
        let depth = rng.choice([5, 32, 70, 160]).unwrap();
        let columns = rng.choice([1, 32, 45, 130]).unwrap();
        let storage = Storage::new(2 + case as u8 % 7, rng.bool(), false).unwrap();
        let (granularity, count) = match case % 4 {
            0 => (Granularity::Tensor, 1),
            1 => (Granularity::Axis(0), columns),
            2 => (Granularity::Block { axis: 1, size: 32 }, columns * usize::div_ceil(depth, 32)),
            _ => (Granularity::Block { axis: 1, size: 64 }, columns * usize::div_ceil(depth, 64)),
        };
        // The first kind of scale is kept in 16 bits.
        let unit = if rng.bool() { 1.0 / 4096.0 } else { 1e-4 };
        let scales = (0..count).map(|_| unit * f32::from(rng.u8(1..))).collect();
        let zero_points = (0..count).map(|_| rng.i32(storage.min()..=storage.max())).collect();
        let grid = Grid::new(storage, granularity, scales, zero_points).unwrap();
        let graph = layer(rows, Tensor::seeded(grid, &[columns, depth], case as u64).unwrap(), rng.bool());
        let kernels = check_on(&graph, &seeded_inputs(&graph, 1), Tolerance::Exact);
        assert!(matches!(&kernels[..], [only] if only.starts_with("matmul in blocks")), "{kernels:?}");
    }
}

#[test]
fn the_largest_sums_do_not_saturate_and_odd_rows_stay_apart() {
    let mut rows = [1.0, -1.0, 0.0, 1e-42, 3e30, 1.0, 1.0].map(|x| [x; 64]);
    rows[5][40] = f32::NAN;
    rows[6][3] = f32::INFINITY;
    let x = Tensor::from_vec(&[rows.len(), 64], rows.concat());
    for bits in [4, 8] {
        let storage = Storage::new(bits, false, false).unwrap();
        let grid = Grid::new(storage, Granularity::Axis(0), vec![0.5; 2], vec![0, storage.max()]).unwrap();
        let weights = Tensor::from_i64(grid, &[2, 64], &[[storage.max().into(); 64], [0; 64]].concat()).unwrap();
        let graph = layer(rows.len(), weights, false);
        let y = qcc_ir::interpret(&graph, std::slice::from_ref(&x)).unwrap().remove(0);
        let y = y.to_f32();
        assert!((y[0] / (32.0 * storage.max() as f32) - 1.0).abs() < 1e-6 && y[1] == -y[0]);
        assert!(y[..10].iter().all(|y| y.is_finite()) && y[10..].iter().all(|y| y.is_nan()));
        check_on(&graph, std::slice::from_ref(&x), Tolerance::Exact);
    }
}
