//! Every rule against the reference interpreter, on seeded regions.

use std::collections::HashMap;

use fastrand::Rng;
use qcc_ir::ops::{Binary, Clip, Concat, Dequantize, FakeQuant, Pad, PadMode, Quantize, Reshape, Slice, Transpose};
use qcc_ir::testing::seeded_inputs;
use qcc_ir::{DType, Error, Granularity, Graph, Grid, Storage, Tensor, TensorType, Value, interpret};

use super::regions::{self, Region};
use super::{emit, extract, rules, runner};

fn random_grid(rng: &mut Rng, shape: &[usize]) -> Grid {
    let axis = rng.usize(..shape.len());
    let per_axis = (Granularity::Axis(axis), (1..=shape[axis]).map(|step| step as f32 / 50.0).collect());
    let (layout, scales) =
        if rng.u8(..4) == 0 { per_axis } else { (Granularity::Tensor, vec![[0.03, 0.1][rng.usize(..2)]]) };
    Grid::new(Storage::U8, layout, scales, vec![100]).unwrap()
}

fn add_random_node(graph: &mut Graph, rng: &mut Rng, values: &[Value]) -> Result<Value, Error> {
    let (x, other) = (values[values.len() - 1], values[rng.usize(..values.len())]);
    let (mut shape, elem) = (graph.ty(x).fixed_shape().unwrap(), graph.ty(x).elem.clone());
    let axis = rng.usize(..shape.len());
    match rng.u8(..14) {
        0..3 => {
            let mut perm: Vec<_> = (0..shape.len()).collect();
            rng.shuffle(&mut perm);
            graph.add("transpose", Transpose::new(perm), &[x])
        }
        3..5 => {
            let (size, count) = (shape[axis], shape.iter().product::<usize>());
            match rng.u8(..3) {
                0 if axis > 0 => drop(shape.splice(axis - 1..=axis, [shape[axis - 1] * size])),
                1 if size.is_multiple_of(2) => drop(shape.splice(axis..=axis, [size / 2, 2])),
                _ => shape = vec![shape[axis], 1, count / size],
            }
            graph.add("reshape", Reshape::to(&shape), &[x])
        }
        5..8 if elem.is_quantized() => graph.add("dequantize", Dequantize, &[x]),
        5..8 => graph.add_as("quantize", Quantize, &[x], random_grid(rng, &shape)),
        8 if rng.bool() => graph.add_as("relu", Clip::RELU, &[x], elem),
        8 => graph.add("fake_quant", FakeQuant::fixed(random_grid(rng, &shape)), &[x]),
        9 => graph.add_as("sub", Binary::SUB, &[other, x], elem),
        10 => {
            let constant = graph.add_constant(
                "constant",
                Tensor::seeded(elem.clone(), &shape[axis + 1..], 1).unwrap_or(Tensor::scalar(1f32)),
            );
            graph.add_as("mul", Binary::MUL, &[x, constant], elem)
        }
        11 => graph.add("concat", Concat::new(axis), &[x, other]),
        12 => graph.add("slice", Slice::new(vec![axis], vec![0], vec![2]), &[x]),
        _ => {
            let mut pad = Pad::new((0..shape.len()).map(|at| [i64::from(at == axis), 0]).collect(), PadMode::Constant);
            pad.value = 0.4;
            graph.add("pad", pad, &[x])
        }
    }
}

fn random_graph(seed: u64) -> Graph {
    let (mut graph, mut rng) = (Graph::new(), Rng::with_seed(seed));
    let shape: Vec<_> = (0..rng.usize(2..=4)).map(|_| [1, 2, 2, 3, 4][rng.usize(..5)]).collect();
    let elem = if rng.bool() { DType::F32.into() } else { qcc_ir::ElemType::from(random_grid(&mut rng, &shape)) };
    let mut values = vec![graph.add_input("x", TensorType::new(elem, shape)).unwrap()];
    while values.len() < 7 {
        values.extend(add_random_node(&mut graph, &mut rng, &values).ok());
    }
    graph.add_output("y", values[6]);
    graph
}

/// Runs every term of every class, and checks that those of one class agree.
fn assert_classes_are_equal(graph: &Graph, region: &Region, rule: &str) {
    let (mut all, terms) = (graph.clone(), &region.terms);
    let classes: Vec<_> = terms.classes().filter(|class| class.data.is_some()).map(|class| class.id).collect();
    let mut values = HashMap::new();
    for (class, term) in extract::cheapest(terms, &classes) {
        let value = emit::add_term(&mut all, region, class, &term, &values).unwrap();
        values.insert(class, value);
    }
    all.take_outputs();
    for (class, term) in classes.iter().flat_map(|&class| terms[class].iter().map(move |term| (class, term))) {
        let value = emit::add_term(&mut all, region, class, term, &values).unwrap();
        all.add_output("term", value);
        all.add_output("class", values[&class]);
    }
    let outputs = interpret(&all, &seeded_inputs(&all, 1)).unwrap();
    assert!(outputs.chunks(2).all(|pair| pair[0] == pair[1]), "`{rule}` is not an equality on\n{graph}");
}

#[test]
fn every_rule_is_an_equality() {
    let graphs: Vec<_> = (0..600).map(random_graph).collect();
    for rule in &*rules::ALL {
        let mut uses = 0;
        for (index, graph) in graphs.iter().enumerate() {
            if uses == 20 {
                break;
            }
            let mut region = Region::new(graph, &regions::find(graph)[0]);
            // On every other graph, the rule also meets what the others have made.
            let prepared = runner(std::mem::take(&mut region.terms), index % 2, 1000).run(&*rules::ALL).egraph;
            let run = runner(prepared, 2, 1000).run([rule]);
            region.terms = run.egraph;
            if run.iterations.iter().any(|iteration| !iteration.applied.is_empty()) {
                assert_classes_are_equal(graph, &region, rule.name.as_str());
                uses += 1;
            }
        }
        assert!(uses >= 5, "`{}` was tried only {uses} times", rule.name);
    }
}
