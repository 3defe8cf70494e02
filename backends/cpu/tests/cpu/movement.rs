use fastrand::Rng;
use qcc_ir::ops::*;
use qcc_ir::{DType, ElemType, Graph, Grid, Storage, Tensor};

use crate::harness::{check, elems, input, shape, single};

fn each_case(seed: u64, mut case: impl FnMut(&mut Rng, &ElemType, &[usize])) {
    let mut rng = Rng::with_seed(seed);
    for index in 0..60 {
        let [elem] = if index % 7 == 0 { [DType::I64.into()] } else { elems(&mut rng) };
        let shape = shape(&mut rng, 1 + index % 4);
        case(&mut rng, &elem, &shape);
    }
}

#[test]
fn transposes() {
    each_case(1, |rng, elem, shape| {
        let mut perm: Vec<_> = (0..shape.len()).collect();
        rng.shuffle(&mut perm);
        check(&single(Transpose::new(perm), &[(elem, shape)], elem));
    });
    check(&single(Transpose::new([0, 2, 1]), &[(&ElemType::F32, &[2, 131, 70])], &ElemType::F32));
    let bytes = Grid::per_tensor(Storage::U8, 1.0, 0).unwrap().into();
    for shape in [[2, 131, 70], [3, 8, 33], [1, 33, 9]] {
        check(&single(Transpose::new([0, 2, 1]), &[(&bytes, &shape)], &bytes));
    }
}

#[test]
fn slices_forwards_and_backwards() {
    each_case(2, |rng, elem, shape| {
        let axes: Vec<_> = (0..shape.len()).filter(|_| rng.bool()).collect();
        let steps: Vec<_> = axes.iter().map(|_| rng.choice([1, 1, 2, -1, -3]).unwrap()).collect();
        let starts = axes.iter().map(|&axis| rng.i64(0..shape[axis] as i64)).collect();
        let mut op = Slice::new(axes, starts, steps.iter().map(|step| step * 9999).collect());
        op.steps = steps;
        check(&single(op, &[(elem, shape)], elem));
    });
}

#[test]
fn joins() {
    each_case(3, |rng, elem, shape| {
        let (axis, mut other) = (rng.usize(..shape.len()), shape.to_vec());
        other[axis] = rng.usize(1..9);
        check(&single(Concat::new(axis), &[(elem, shape), (elem, &other), (elem, shape)], elem));
    });
}

#[test]
fn borders_and_crops() {
    each_case(4, |rng, elem, shape| {
        let pads = shape.iter().map(|&size| [(); 2].map(|()| rng.i64(-i64::from(size > 2)..2))).collect();
        let mut op = Pad::new(pads, if rng.bool() { PadMode::Constant } else { *rng.choice(PadMode::ALL).unwrap() });
        op.value = rng.f32();
        check(&single(op, &[(elem, shape)], elem));
    });
}

#[test]
fn gathers_and_broadcasts() {
    each_case(5, |rng, elem, shape| {
        let (mut graph, axis) = (Graph::new(), rng.usize(..shape.len()));
        let (x, size) = (input(&mut graph, elem, shape), shape[axis] as i64);
        let indices = graph.add_constant("i", Tensor::vector((0..5).map(|_| rng.i64(-size..size)).collect()));
        let picked = graph.add("picked", Gather::new(axis), &[x, indices]).unwrap();
        let wider = [2].into_iter().chain(shape.iter().map(|&size| if size == 1 { 3 } else { 1 }));
        let wider = graph.add_constant("shape", Tensor::vector(wider.collect::<Vec<i64>>()));
        let spread = graph.add("spread", Expand, &[x, wider]).unwrap();
        graph.add_output("picked", picked);
        graph.add_output("spread", spread);
        check(&graph);
    });
}

#[test]
fn scatters_at_constant_places() {
    let graph = "qir 1
        %x = input : f32[5,3]
        %rows = input : f32[2,3]
        %places = const : i64[2,1] = [3, 1]
        %y = scatter(%x, %places, %rows)
        output y = %y";
    assert_eq!(check(&graph.parse().unwrap()), ["scatter"]);
}
