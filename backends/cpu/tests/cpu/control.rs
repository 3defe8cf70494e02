//! Branches, loops, and sizes that depend on values.

use qcc_backend::{Backend, CompileOptions};
use qcc_cpu::Cpu;
use qcc_ir::testing::{Tolerance, compare};
use qcc_ir::{DType, Graph, Tensor, interpret};

use crate::harness::check_on;

/// Each step keeps the rows whose first element is positive, and multiplies them. In odd steps it then negates them.
const FILTER: &str = "qir 2
    %steps = input : i64[]
    %x = input : f32[n,8]
    %y, %counts = loop(%steps, _, %x) {carried=1} body {
        %step = input : i64[]
        %x = input : f32[?,8]
        %zero = const : i64[] = 0
        %first = gather(%x, %zero) {axis=1}
        %bound = const : f32[] = 0
        %is_kept = greater(%first, %bound)
        %places = non_zero(%is_kept)
        %rows = reshape(%places) {shape=[axis1]}
        %kept = gather(%x, %rows)
        %w = const : f32[8,8] = seeded(1)
        %product = matmul(%kept, %w)
        %two = const : i64[] = 2
        %remainder = mod(%step, %two)
        %is_odd = greater(%remainder, %zero)
        %next = if(%is_odd, %product) body {
            %x = input : f32[?,8]
            %y = neg(%x)
            output y = %y
        } body {
            %x = input : f32[?,8]
            output y = %x
        }
        %ones = cast(%is_kept) : i64[?]
        %count = reduce(%ones) {axes=[0]}
        %true = const : bool[] = 1
        output goes_on = %true
        output x = %next
        output count = %count
    }
    output y = %y
    output counts = %counts";

fn inputs(steps: i64, rows: usize) -> [Tensor; 2] {
    [Tensor::scalar(steps), Tensor::seeded(DType::F32, &[rows, 8], rows as u64).unwrap()]
}

#[test]
fn bodies_run_on_kernels_and_each_of_their_steps_is_one_row_of_a_profile() {
    let kernels = check_on(&FILTER.parse().unwrap(), &inputs(3, 200), Tolerance::Relative(2e-5));
    assert!(!kernels.contains(&"reference".to_owned()), "{kernels:?}");
    assert_eq!(kernels.iter().filter(|kernel| *kernel == "scan").count(), 1, "{kernels:?}");
}

#[test]
fn one_executor_follows_sizes_that_shrink_to_nothing_and_grow_again() {
    let graph: Graph = FILTER.parse().unwrap();
    let mut executor = Cpu::default().compile(&graph, &CompileOptions::default()).unwrap().executor().unwrap();
    for (steps, rows) in [(2, 40), (12, 5), (0, 3), (3, 90), (2, 0), (2, 40)] {
        let inputs = inputs(steps, rows);
        let (expected, found) = (interpret(&graph, &inputs).unwrap(), executor.run(&inputs).unwrap());
        compare(&graph, &expected, &found, Tolerance::Relative(2e-5)).unwrap();
    }
}

#[test]
fn an_error_in_a_body_names_its_node() {
    let graph: Graph = FILTER.replace("%two = const : i64[] = 2", "%two = sub(%step, %step)").parse().unwrap();
    let mut executor = Cpu::default().compile(&graph, &CompileOptions::default()).unwrap().executor().unwrap();
    assert!(executor.run(&inputs(1, 4)).unwrap_err().to_string().contains("`remainder`"));
}

#[test]
fn whole_numbers_are_reduced_along_any_axes() {
    for (elem, kind) in [("i64", "sum"), ("i32", "mean"), ("i64", "prod"), ("bool", "max"), ("i64", "min")] {
        for axes in ["[0]", "[2]", "[0, 2]", "[0, 1, 2]"] {
            let source = format!(
                "qir 1\n%x = input : {elem}[3,4,2]\n%y = reduce(%x) {{kind={kind}, axes={axes}}}\noutput y = %y"
            );
            crate::harness::check(&source.parse().unwrap());
        }
    }
}

#[test]
fn a_scatter_of_nothing_is_a_copy() {
    let source = "qir 1\n%x = input : f32[5]\n%places = input : i64[0,1]\n%updates = input : f32[0]
        %y = scatter(%x, %places, %updates)\noutput y = %y";
    assert_eq!(crate::harness::check(&source.parse().unwrap()), ["copy"]);
}

#[test]
fn a_float_is_true_unless_it_is_zero() {
    let graph = "qir 1\n%x = input : f32[4]\n%y = cast(%x) : bool[4]\noutput y = %y".parse().unwrap();
    let x = Tensor::vector(vec![0.0f32, -0.0, 0.25, f32::NAN]);
    assert_eq!(check_on(&graph, &[x], Tolerance::Exact), ["is not zero"]);
}
