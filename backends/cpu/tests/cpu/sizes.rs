//! One program, run at many sizes.

use qcc_backend::{Backend, CompileOptions, legalize};
use qcc_cpu::Cpu;
use qcc_ir::testing::{Tolerance, compare};
use qcc_ir::{Graph, Tensor, interpret};

/// Runs one executor on each set of inputs in turn, and returns the kernels of the last run.
fn check_all(body: &str, runs: impl IntoIterator<Item = Vec<Tensor>>) -> Vec<String> {
    let (graph, cpu): (Graph, _) = (format!("qir 1\n{body}\noutput y = %y").parse().unwrap(), Cpu::default());
    let program = cpu.compile(&legalize(&cpu, graph.clone()).unwrap(), &CompileOptions::default()).unwrap();
    let (mut executor, mut kernels) = (program.clone().executor().unwrap(), Vec::new());
    for inputs in runs {
        match (interpret(&graph, &inputs), executor.run(&inputs)) {
            (Ok(expected), Ok(found)) => compare(&graph, &expected, &found, Tolerance::Relative(2e-5)).unwrap(),
            (Err(expected), Err(found)) => assert_eq!(expected.to_string(), found.to_string()),
            (expected, found) => panic!("{expected:?} against {found:?}"),
        }
        if let Ok(steps) = executor.profile(&inputs) {
            kernels = steps.into_iter().map(|step| step.kernel).collect();
        }
    }
    assert_eq!(program.remarks(), [""; 0]);
    kernels
}

fn floats(shape: &[usize]) -> Tensor {
    Tensor::seeded(qcc_ir::ElemType::F32, shape, shape.iter().sum::<usize>() as u64).unwrap()
}

#[test]
fn an_integer_image_network_runs_at_every_size() {
    let body = "%x = input : f32[n,h,w,3]
        %q = quantize(%x) : q<u8, 0.01, 128>[n,h,w,3]
        %w = const : q<i8n, 0.01, 0>[8,3,3,3] = seeded(1)
        %c = conv(%q, %w) {stride=[2, 2], padding=same} : q<u8, 0.05, 128>[n,?,?,8]
        %v = const : q<i8n, 0.01, 0>[8,3,3,8] = seeded(2)
        %d = conv(%c, %v) {padding=same} : q<u8, 0.1, 128>[n,?,?,8]
        %s = add(%c, %d) : q<u8, 0.1, 128>[n,?,?,8]
        %p = avg_pool(%s) {kernel=[3, 3], padding=same} : q<u8, 0.1, 128>[n,?,?,8]
        %r = resize(%p) {scale=[2.0, 2.0]}
        %t = conv_transpose(%r, %v) {stride=[2, 2], padding=[1, 0, 1, 1]} : q<u8, 0.2, 128>[n,?,?,8]
        %y = pad(%t) {pads=[[0, 0], [1, 1], [2, 0], [0, 0]], mode=reflect}";
    let shapes = [[1, 9, 12, 3], [2, 5, 3, 3], [0, 4, 4, 3], [1, 1, 1, 3], [1, 20, 17, 3], [1, 9, 12, 3]];
    let kernels = check_all(body, shapes.map(|shape| vec![floats(&shape)]));
    assert!(kernels.iter().any(|kernel| kernel.ends_with("+ add")), "{kernels:?}");
}

#[test]
fn what_depends_on_sizes_alone_follows_them() {
    let body = "%x = input : f32[n,4]
        %shape = shape(%x)
        %zero = const : i64[] = 0
        %one = const : i64[] = 1
        %count = gather(%shape, %zero)
        %positions = range(%zero, %count, %one)
        %table = const : f32[100,4] = seeded(1)
        %rows = gather(%table, %positions)
        %waves = tanh(%rows)
        %y = mul(%x, %waves)";
    let graph: Graph = format!("qir 1\n{body}\noutput y = %y").parse().unwrap();
    let mut executor = Cpu::default().compile(&graph, &CompileOptions::default()).unwrap().executor().unwrap();
    for rows in [3, 3, 90, 101, 90, 0, 3] {
        let inputs = [floats(&[rows, 4])];
        match interpret(&graph, &inputs) {
            Ok(expected) => {
                compare(&graph, &expected, &executor.run(&inputs).unwrap(), Tolerance::Relative(2e-5)).unwrap()
            }
            Err(error) => assert_eq!(executor.run(&inputs).unwrap_err().to_string(), error.to_string()),
        }
    }
}

#[test]
fn a_value_may_decide_a_size() {
    let body = "%x = input : f32[10,4]
        %ends = input : i64[1]
        %starts = const : i64[1] = [1]
        %later = add(%ends, %starts)
        %part = slice(%x, %starts, %later) {axes=[0]}
        %w = const : f32[4,6] = seeded(1)
        %y = matmul(%part, %w)";
    let runs = [3i64, 7, 7, 0, 20].map(|end| vec![floats(&[10, 4]), Tensor::vector(vec![end])]);
    assert_eq!(check_all(body, runs), ["plain integers", "copy", "f32 matmul"]);
}

#[test]
fn a_fused_add_that_turns_out_to_broadcast_runs_apart() {
    let body = "%x = input : f32[n,4]
        %other = input : f32[m,6]
        %w = const : f32[4,6] = seeded(1)
        %product = matmul(%x, %w)
        %y = add(%product, %other)";
    let runs = [[5, 1], [1, 5], [2, 3], [5, 5]].map(|[n, m]| vec![floats(&[n, 4]), floats(&[m, 6])]);
    assert_eq!(check_all(body, runs), ["f32 matmul + add"]);
}

#[test]
fn an_empty_part_is_joined_by_the_kernel() {
    let body = "%past = input : f32[2,past,3]\n%new = input : f32[2,n,3]\n%y = concat(%past, %new) {axis=1}";
    let runs = [[4, 1], [0, 0], [0, 3]].map(|[past, n]| vec![floats(&[2, past, 3]), floats(&[2, n, 3])]);
    assert_eq!(check_all(body, runs), ["copy"]);
}

#[test]
fn scatters_and_gathers_take_indices_from_the_run() {
    let body = "%x = input : f32[n,3]
        %indices = input : i64[m,3]
        %picked = gather_elements(%x, %indices) {axis=0}
        %summed = scatter(%x, %indices, %picked) {axis=0, combine=add}
        %places = slice(%indices) {axes=[1], starts=[0], ends=[1]}
        %y = scatter(%summed, %places, %picked)";
    let indices = |all: Vec<i64>| Tensor::from_vec(&[all.len() / 3, 3], all);
    let runs = [(4, vec![0, 3, -1, 2, 3, 1]), (2, vec![0, 5, 0]), (9, vec![8, 0, -9])];
    let kernels = check_all(body, runs.map(|(rows, all)| vec![floats(&[rows, 3]), indices(all)]));
    assert_eq!(kernels.iter().filter(|kernel| *kernel == "scatter").count(), 2);
}

#[test]
fn like_layers_follow_their_own_operands_and_constants() {
    let body = "%x = input : f32[n,4]
        %other = input : f32[m,4]
        %w = const : f32[4,4] = seeded(1)
        %v = const : f32[4,4] = seeded(2)
        %first = matmul(%x, %w)
        %second = matmul(%first, %v)
        %third = matmul(%other, %w)
        %fourth = matmul(%third, %v)
        %short = slice(%first) {axes=[0], starts=[0], ends=[2]}
        %long = slice(%second) {axes=[0], starts=[0], ends=[5]}
        %y = concat(%second, %fourth, %short, %long) {axis=0}";
    let runs = [[3, 3], [7, 2], [0, 4], [7, 0], [1, 9]].map(|[n, m]| vec![floats(&[n, 4]), floats(&[m, 4])]);
    assert_eq!(check_all(body, runs).iter().filter(|kernel| *kernel == "f32 matmul").count(), 4);
}
