//! Language models in small files: weights of a few bits, and a table that is also the last layer.

use std::fs;

use qcc::ir::DType;
use qcc::{Model, Session, Tensor};

use crate::support::{Scratch, assert_mentions};

const WORDS: usize = 1024;
const WIDTH: usize = 64;

/// A model whose last layer is a transposed copy of its table, as PyTorch exports one.
fn with_tied_model() -> Scratch {
    let table = Tensor::seeded(DType::F32, &[WORDS, WIDTH], 1).unwrap();
    let model = format!(
        "qir 1
        %ids = input : i64[1,5]
        %table = const : f32[{WORDS},{WIDTH}] = seeded(1)
        %copy = const : f32[{WIDTH},{WORDS}] = {:?}
        %x = gather(%table, %ids)
        %hidden = tanh(%x)
        %y = matmul(%hidden, %copy)
        output y = %y",
        table.transposed(&[1, 0]).unwrap().to_f32()
    );
    let scratch = Scratch::new();
    scratch.write("float.qir", model);
    scratch.save_arrays("ids.npz", [("ids", Tensor::from_vec(&[1, 5], vec![0i64, 7, 1023, -2, 500]))]);
    scratch
}

fn output(scratch: &Scratch, model: &str) -> Vec<f32> {
    scratch.qcc(&format!("run {model} --input ids.npz -o out.npz"));
    scratch.array("out.npz", "y").to_f32().into_owned()
}

fn decibels(exact: &[f32], found: &[f32]) -> f32 {
    let noise: f32 = exact.iter().zip(found).map(|(a, b)| (a - b).powi(2)).sum();
    10.0 * (exact.iter().map(|x| x * x).sum::<f32>() / noise).log10()
}

fn bits_for_each_weight(scratch: &Scratch, file: &str) -> f32 {
    8.0 * fs::metadata(scratch.path(file)).unwrap().len() as f32 / (WORDS * WIDTH) as f32
}

#[test]
fn a_tied_table_is_stored_once_in_every_format() {
    let scratch = with_tied_model();
    let exact = output(&scratch, "float.qir");
    for (flags, bits, least) in [
        ("--mode dynamic", 8.0, 35.0),
        ("--mode weight-only", 8.0, 40.0),
        ("--mode dynamic --weight-bits 4", 4.0, 19.0),
        ("--mode weight-only --weight-bits 4", 4.0, 19.0),
        ("--mode fp16", 16.0, 60.0),
    ] {
        for file in ["small.qcm", "small.onnx", "small.tflite"] {
            scratch.qcc(&format!("quantize float.qir {flags} -o {file}"));
            // At 4 bits, a second copy would take 8 and its grids more than 1 besides.
            let size = bits_for_each_weight(&scratch, file);
            assert!(size < bits + 4.9, "{flags}, {file}: {size} bits");
            assert!(decibels(&exact, &output(&scratch, file)) > least, "{flags}, {file}");
        }
    }
}

#[test]
fn a_file_holds_each_width_in_just_that_many_bits() {
    let scratch = with_tied_model();
    let exact = output(&scratch, "float.qir");
    for bits in [2u8, 3, 5, 6] {
        for file in ["small.qcm", "small.qir"] {
            scratch.qcc(&format!("quantize float.qir --mode dynamic --weight-bits {bits} -o {file}"));
        }
        // Each 32 weights have a scale of 16 bits and a zero point.
        let size = bits_for_each_weight(&scratch, "small.qcm");
        assert!(size < f32::from(bits) + 1.0, "{bits}: {size}");
        let found = output(&scratch, "small.qcm");
        assert_eq!(output(&scratch, "small.qir"), found);
        assert!(decibels(&exact, &found) > 6.0 * f32::from(bits) - 5.0, "{bits}");
    }
}

#[test]
fn products_in_blocks_return_from_onnx_with_the_same_bits() {
    let scratch = with_tied_model();
    scratch.qcc("quantize float.qir --mode dynamic --weight-bits 3 -o small.qcm");
    scratch.qcc("opt small.qcm -o small.onnx");
    scratch.qcc("opt small.onnx -o back.qir");
    assert_mentions(&fs::read_to_string(scratch.path("back.qir")).unwrap(), &["block_matmul"]);
    assert_eq!(output(&scratch, "small.onnx"), output(&scratch, "small.qcm"));
}

/// This file never changes: every later release must read it. It has 3-bit codes and zero points, and 16-bit scales.
#[test]
fn version_2_with_weights_in_blocks_still_loads_and_runs() {
    let model = Model::load(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/samples/version2-blocks.qcm")).unwrap();
    let row = Tensor::from_vec(&[1, 64], (0..64).map(|at| (at * 7 % 23 - 11) as f32).collect());
    let outputs = Session::new(&model).unwrap().run(&[row]).unwrap();
    let expected: [f32; 9] =
        [-26.06464, 0.7417817, 54.690445, -16.202265, 0.7773814, -3.2607827, -16.162924, -1.6974125, 34.646202];
    assert_eq!(*outputs[0].to_f32(), expected);
}

#[test]
fn cuda_runs_a_product_in_blocks_through_its_expansion() {
    let scratch = Scratch::new();
    let model = "qir 2
        %x = input : f32[1,300]
        %w = const : q<u4, axis=1, block=128, [0.1, 0.2, 0.3, 0.4, 0.5, 0.6], [8, 0, 15, 3, 7, 9]>[2,300] = seeded(4)
        %y = block_matmul(%x, %w)
        output y = %y";
    scratch.write("blocks.qir", model);
    scratch.save_arrays("ids.npz", [("x", Tensor::seeded(DType::F32, &[1, 300], 1).unwrap())]);
    let found = output(&scratch, "blocks.qir --backend cuda-emulated");
    assert!(decibels(&output(&scratch, "blocks.qir"), &found) > 90.0);
}
