use std::sync::Arc;

use fastrand::Rng;
use qcc_backend::conformance::Suite;
use qcc_backend::{Backend, CompileOptions, MemoryPlan, Program, schedule};
use qcc_cpu::Cpu;
use qcc_ir::ops::*;
use qcc_ir::testing::{Tolerance, seeded_inputs};
use qcc_ir::{ElemType, Graph, Tensor};

use crate::harness::{check, check_on, grid, input};

fn parse(body: &str) -> Graph {
    format!("qir 1\n{body}\noutput y = %y").parse().unwrap()
}

fn compile(graph: &Graph) -> Arc<dyn Program> {
    Cpu::default().compile(graph, &CompileOptions::default()).unwrap()
}

#[test]
fn values_survive_in_the_buffers_of_random_graphs() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..15 {
        let mut graph = Graph::new();
        let mut values = vec![input(&mut graph, &grid(&mut rng), &[600])];
        for _ in 0..30 {
            let [a, b] = [(); 2].map(|()| *rng.choice(&values).unwrap());
            let len = graph.ty(a).element_count().unwrap();
            let added = match rng.u8(..4) {
                0 => graph.add("view", Reshape::to(&[len]), &[a]),
                1 if len < 2000 => graph.add("twice", Concat::new(0), &[a, a]),
                _ if graph.ty(a).shape == graph.ty(b).shape => {
                    graph.add_as("sum", Binary::ADD, &[a, b], grid(&mut rng))
                }
                _ => graph.add("part", Slice::new(vec![0], vec![-600], vec![9999]), &[a]),
            };
            values.push(added.unwrap());
        }
        values.iter().rev().step_by(7).enumerate().for_each(|(n, &value)| graph.add_output(&format!("y{n}"), value));
        check(&graph);
    }
}

#[test]
fn reshapes_and_nodes_on_constants_take_no_step() {
    let graph = parse(
        "%x = input : f32[2,3,4]
        %rows = reshape(%x) {shape=[6, 4]}
        %w = const : q<i8n, axis=1, [0.5, 0.25], 0>[4,2] = seeded(1)
        %real = dequantize(%w)
        %negated = neg(%real)
        %y = matmul(%rows, %negated)",
    );
    assert_eq!(check(&graph), ["f32 matmul"]);
}

#[test]
fn a_node_with_no_kernel_runs_by_reference_and_says_so() {
    let graph = parse("%x = input : f64[5]\n%y = exp(%x)");
    assert_eq!(check_on(&graph, &seeded_inputs(&graph, 1), Tolerance::Exact), ["reference"]);
    assert!(compile(&graph).remarks()[0].contains("`exp` in node `y`"));
}

#[test]
fn empty_tensors_and_open_shapes_run() {
    let graph = parse("%a = input : f32[0,3]\n%b = input : f32[2,3]\n%n = neg(%a)\n%y = concat(%n, %b) {axis=0}");
    check_on(&graph, &seeded_inputs(&graph, 1), Tolerance::Exact);
    let graph = parse("%x = input : f32[n]\n%y = neg(%x)");
    assert_eq!(check_on(&graph, &seeded_inputs(&graph, 1), Tolerance::Exact), ["elementwise"]);
}

#[test]
fn bad_inputs_are_refused_by_name() {
    let graph = parse("%i = input : i64[2]\n%table = const : f32[4,3] = seeded(1)\n%y = gather(%table, %i)");
    let mut executor = compile(&graph).executor().unwrap();
    let mut refusal = |indices: Vec<i64>| executor.run(&[Tensor::vector(indices)]).unwrap_err().to_string();
    assert_eq!(refusal(vec![0]), "node `i`: the input should be i64[2], but is i64[1]");
    assert_eq!(refusal(vec![0, 4]), "node `y`: the index 4 is outside an axis of 4");
}

#[test]
fn the_conformance_suite_passes() {
    Suite::new(&Cpu::default()).with_seeds(3).with_options(CompileOptions::default().with_threads(2)).check();
}

#[test]
fn a_long_chain_needs_room_for_two_values() {
    let mut graph = Graph::new();
    let x = input(&mut graph, &ElemType::F32, &[1024]);
    let y = (0..50).fold(x, |x, _| graph.add("relu", Clip::RELU, &[x]).unwrap());
    graph.add_output("y", y);
    let stages = schedule(&graph, |id| Ok::<_, ()>(((), graph[id].present_operands().collect()))).unwrap();
    assert_eq!(MemoryPlan::new(&graph, stages.iter().map(|(_, stage)| stage)).unwrap().size(), 2 * 4096);
}
