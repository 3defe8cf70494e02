//! Branches and loops through every command.

use qcc::ir::ops::MatMul;
use qcc::ir::{DType, Graph};
use qcc::{Model, Tensor};

use crate::support::{Scratch, assert_mentions};

/// Two layers in each branch, with the same names, after one that both share.
fn branching() -> String {
    let body = |seed: u64| {
        format!(
            "body {{
            %x = input : f32[4,16]
            %w = const : f32[16,16] = seeded({seed})
            %hidden = matmul(%x, %w) {{clamp=[0.0, inf]}}
            %v = const : f32[16,8] = seeded(1{seed})
            %head = matmul(%hidden, %v)
            output y = %head
            }}"
        )
    };
    format!(
        "qir 2\n%x = input : f32[4,16]\n%c = input : bool[]\n%u = const : f32[16,16] = seeded(9)\n%shared = matmul(%x, %u)
        %pick = if(%c, %shared) {} {}\noutput y = %pick",
        body(1),
        body(2)
    )
}

/// A recurrent cell, written as a loop. `steps` is the line that defines the count.
fn recurring(steps: &str) -> String {
    format!(
        "qir 2
        %x = input : f32[4,16]
        {steps}
        %first = const : f32[1,16] = seeded(3)
        %last, %all = loop(%steps, _, %first, %x) {{carried=1}} body {{
            %step = input : i64[]
            %h = input : f32[1,16]
            %x = input : f32[4,16]
            %row = gather(%x, %step)
            %w = const : q<i8n, 0.001, 0>[16,16] = seeded(1)
            %real = dequantize(%w)
            %product = matmul(%h, %real)
            %sum = add(%product, %row)
            %next = tanh(%sum)
            %true = const : bool[] = 1
            output goes_on = %true
            output h = %next
            output each = %next
        }}
        output y = %all"
    )
}

fn x(seed: usize) -> Tensor {
    Tensor::seeded(DType::F32, &[4, 16], seed as u64).unwrap()
}

/// The branching model, with samples in `data` that take the first branch where `takes_first` says.
fn with_branches(takes_first: impl Fn(usize) -> bool) -> Scratch {
    let scratch = Scratch::new();
    scratch.write("m.qir", branching());
    for index in 0..96 {
        let c = |holds: bool| Tensor::from_i64(DType::Bool, &[], &[holds.into()]).unwrap();
        scratch.save_arrays(&format!("data/{index}.npz"), [("x", x(index)), ("c", c(takes_first(index)))]);
        scratch.save_arrays(&format!("both/{index}.npz"), [("x", x(99 + index)), ("c", c(index % 2 == 0))]);
    }
    scratch
}

/// The recurring model, with samples in `data` that take from 1 to 4 steps.
fn with_loop() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("m.qir", recurring("%steps = input : i64[]"));
    for index in 0..16 {
        let steps = Tensor::scalar(1 + index as i64 % 4);
        scratch.save_arrays(&format!("data/{index}.npz"), [("x", x(index)), ("steps", steps)]);
    }
    scratch
}

/// For the main graph and then each body, whether each product's data is integer.
fn integer_products(scratch: &Scratch, name: &str) -> Vec<Vec<bool>> {
    let of_graph = |graph: &Graph| {
        let products = graph.live_order().into_iter().filter(|&id| graph[id].is::<MatMul>());
        products.map(|id| graph.ty(graph[id].operand(0).unwrap()).elem.is_quantized()).collect()
    };
    Model::load(scratch.path(name)).unwrap().graph().with_all_bodies().into_iter().map(of_graph).collect()
}

#[test]
fn a_branch_that_few_samples_reach_is_calibrated_on_those() {
    let scratch = with_branches(|index| index % 4 != 0);
    for name in ["q.qir", "q.qcm", "q.onnx"] {
        scratch.qcc(&format!("quantize m.qir --calib data -o {name}"));
        scratch.qcc(&format!("eval {name} --against m.qir --data both --seconds 0 --min-sqnr 25"));
    }
    assert_eq!(integer_products(&scratch, "q.qir"), [vec![true], vec![true; 2], vec![true; 2]]);
    let model = Model::load(scratch.path("q.qcm")).unwrap();
    let body = model.graph().with_all_bodies()[1];
    assert!(body.ty(body.inputs()[0]).elem.is_quantized(), "integers enter a body as they are");
    assert_eq!(scratch.json("inspect q.qcm")["ops"]["matmul"], 5);
}

#[test]
fn a_branch_that_no_sample_reaches_gets_integer_weights_only() {
    let scratch = with_branches(|_| true);
    scratch.qcc("calibrate m.qir --calib data -o profile.json");
    for statistics in ["--calib data", "--profile profile.json"] {
        let (_, warnings) = scratch.expect(0, &format!("quantize m.qir {statistics} -o q.qir"));
        assert_mentions(&warnings, &["`pick/else`", "no sample reaches"]);
        assert_eq!(integer_products(&scratch, "q.qir"), [vec![true], vec![true; 2], vec![false; 2]]);
        assert_eq!(scratch.json("inspect q.qir")["weights"]["i8 per channel"], 16 * (3 * 16 + 2 * 8));
        scratch.qcc("eval q.qir --against m.qir --data both --seconds 0 --min-sqnr 25");
    }
}

#[test]
fn a_recipe_and_a_repair_reach_into_bodies() {
    let scratch = with_branches(|index| index % 2 == 0);
    scratch.write("r.toml", "version = 1\n[[layer]]\nname = \"pick/else/*\"\nfloat = true\n");
    scratch.qcc("quantize m.qir --calib data --recipe r.toml -o q.qir");
    assert_eq!(integer_products(&scratch, "q.qir")[1..], [[true; 2], [false; 2]]);
    scratch.qcc("quantize m.qir --calib data --min-sqnr 50 -o close.qir");
    scratch.qcc("eval close.qir --against m.qir --data both --seconds 0 --min-sqnr 45");
}

#[test]
fn the_body_of_a_loop_is_quantized_in_each_mode_and_reported_on() {
    let scratch = with_loop();
    for (flags, name) in [("--mode static", "q.qir"), ("--mode static", "q.onnx"), ("--mode weight-only", "w.qcm")] {
        scratch.qcc(&format!("quantize m.qir --calib data {flags} -o {name}"));
        scratch.qcc(&format!("eval {name} --against m.qir --data data --seconds 0 --min-sqnr 25"));
    }
    assert_eq!(integer_products(&scratch, "q.qir"), [vec![], vec![true]]);
    scratch.qcc("report q.qir --against m.qir --data data --seconds 0 -o report.html");
    assert_mentions(&std::fs::read_to_string(scratch.path("report.html")).unwrap(), &["product", "tanh"]);
}

#[test]
fn what_cannot_hold_a_body_unrolls_a_short_loop_and_refuses_any_other_by_name() {
    let scratch = with_loop();
    scratch.refuses("opt m.qir -o m.tflite", &["`last`", "depends on the data"]);
    scratch.refuses("train m.qir --data data -o q.qir", &["`last`", "cannot train through"]);
    scratch.refuses(
        "run m.qir --backend cuda-emulated --input data/3.npz -o y.npz --fix steps=0",
        &["`last`", "--cpu-fallback"],
    );

    scratch.write("fixed.qir", recurring("%steps = const : i64[] = 4"));
    scratch.save_arrays("x.npz", [("x", x(1))]);
    scratch.qcc("opt fixed.qir -o fixed.tflite");
    scratch.qcc("eval fixed.tflite --against fixed.qir --data x.npz --seconds 0 --min-sqnr 80");
    scratch.qcc("train fixed.qir --data x.npz --epochs 1 -o trained.qir");
    assert_eq!(integer_products(&scratch, "trained.qir").len(), 1);
}

#[test]
fn with_a_fallback_the_layers_of_a_body_stay_on_the_back_end() {
    let scratch = with_branches(|index| index % 2 == 0);
    scratch.qcc("quantize m.qir --calib data -o q.qir");
    scratch.refuses("run q.qir --backend cuda-emulated --data both -o y.npz", &["`pick`", "--cpu-fallback"]);
    let flags = "--backend cuda-emulated --cpu-fallback --threads 1";
    scratch.qcc("run q.qir --data both -o cpu.npz");
    let (_, warnings) = scratch.expect(0, &format!("run q.qir {flags} --data both -o y.npz"));
    assert_mentions(&warnings, &["node `pick` is decided on the CPU, and its bodies go to `cuda-emulated`"]);
    assert_eq!(scratch.array("y.npz", "y"), scratch.array("cpu.npz", "y"));

    let timings = scratch.json(&format!("bench q.qir {flags} --input both/0.npz --seconds 0 --profile"));
    let mut steps = timings["profile"].as_array().unwrap().iter();
    let kernel = &steps.find(|step| step["node"] == "hidden").unwrap()["kernel"];
    assert!(kernel.as_str().unwrap().ends_with("_hidden"), "{kernel}");
}

#[test]
fn files_of_version_2_open_and_give_their_results() {
    let scratch = Scratch::new();
    let samples = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/e2e/samples");
    for name in ["version2.qir", "version2.qcm"] {
        let model = Model::load(samples.join(name)).unwrap();
        let session = qcc::Session::new(&model).unwrap();
        let run = |first: f32| session.run(&[Tensor::vector(vec![first, 1.0])]).unwrap().remove(0);
        assert_eq!(run(1.0), Tensor::from_vec(&[3, 2], vec![2.0f32, 2.0, 4.0, 4.0, 8.0, 8.0]));
        assert_eq!(run(-5.0), Tensor::from_vec(&[2, 2], vec![5.0f32, 0.0, 10.0, 0.0]));
        model.save(scratch.path("again.qcm")).unwrap();
        assert_eq!(std::fs::read(scratch.path("again.qcm")).unwrap()[8], 2, "the version in its header");
    }
}
