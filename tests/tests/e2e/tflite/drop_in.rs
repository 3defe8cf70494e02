//! A file that qcc writes stands in for the one that it read.

use std::io::{Cursor, Read, Seek, SeekFrom, Write};

use qcc::ir::DType::{F32, I32};
use qcc::ir::interpret;
use qcc::ir::testing::seeded_inputs;
use qcc::{Model, Tensor};

use super::file::Item::Int;
use super::file::*;
use crate::support::{Scratch, assert_mentions};

const TASK_METADATA: &[u8] = b"\x00\xff what the task library reads";

/// A folder with samples and `app.tflite`, a classifier with all that an app may rely on.
fn with_classifier() -> Scratch {
    let mut file = File::default();
    let x = file.input("serving_default_photo:0", F32, &[-1, 4]);
    let weights = file.constant(Tensor::seeded(F32, &[3, 4], 1).unwrap());
    let logits = file.tensor("logits", F32, &[-1, 3]);
    let y = file.output("StatefulPartitionedCall:0", F32);
    file.operator(FULLY_CONNECTED, &[x, weights], logits, Vec::new());
    file.operator(RELU, &[logits], y, Vec::new());
    file.signature("classify", 0, ("photo", x), ("scores", y));
    file.signature("embed", 1, ("photo", 0), ("vector", 1));
    file.metadata("TFLITE_METADATA", TASK_METADATA);
    file.metadata("OfflineMemoryAllocation", b"offsets of tensors that will be gone");

    let mut model = Cursor::new(file.bytes());
    model.seek(SeekFrom::End(0)).unwrap();
    let mut packed = zip::ZipWriter::new(model);
    packed.start_file("labels.txt", zip::write::SimpleFileOptions::default()).unwrap();
    packed.write_all(b"cat\ndog\neel\n").unwrap();
    let scratch = Scratch::new();
    scratch.write("app.tflite", packed.finish().unwrap().into_inner());
    scratch.save_arrays("calib.npz", [("x", Tensor::seeded(F32, &[16, 4], 2).unwrap())]);
    scratch
}

fn holds(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

fn source_of(scratch: &Scratch, name: &str) -> serde_json::Value {
    serde_json::from_str(&Model::load(scratch.path(name)).unwrap().graph().metadata()["tflite_source"]).unwrap()
}

#[test]
fn signatures_metadata_labels_and_the_batch_survive_quantizing_and_other_formats() {
    let scratch = with_classifier();
    for between in ["m.qir", "m.qcm"] {
        scratch.qcc(&format!("quantize app.tflite --calib calib.npz --target tflite -o {between}"));
        assert_mentions(&scratch.expect(0, &format!("opt {between} -o out.tflite")).1, &["left out", "`embed`"]);
        let expected = serde_json::json!([{
            "key": "classify",
            "inputs": [["photo", "serving_default_photo:0"]],
            "outputs": [["scores", "StatefulPartitionedCall:0"]],
        }]);
        assert_eq!(source_of(&scratch, "out.tflite")["signatures"], expected);
        assert_eq!(Model::load(scratch.path("out.tflite")).unwrap().inputs()[0].ty.shape_text(), "[batch,4]");

        let bytes = std::fs::read(scratch.path("out.tflite")).unwrap();
        assert!(holds(&bytes, TASK_METADATA) && !holds(&bytes, b"OfflineMemoryAllocation"));
        let mut packed = zip::ZipArchive::new(Cursor::new(bytes)).unwrap();
        let mut labels = String::new();
        packed.by_name("labels.txt").unwrap().read_to_string(&mut labels).unwrap();
        assert_eq!(labels, "cat\ndog\neel\n");
        assert_eq!(packed.offset(), 0, "offsets should count from the start of the model");
    }
}

#[test]
fn a_file_with_signatures_that_are_not_read_is_not_rewritten_in_place() {
    let scratch = with_classifier();
    let before = std::fs::read(scratch.path("app.tflite")).unwrap();
    scratch.refuses("opt app.tflite -o ./app.tflite", &["`embed`", "another name"]);
    assert_eq!(std::fs::read(scratch.path("app.tflite")).unwrap(), before);
}

#[test]
fn task_metadata_is_not_kept_for_another_layout_without_a_word() {
    let mut file = File::default();
    let x = file.input("photo", F32, &[1, 4, 4, 2]);
    let y = file.output("y", F32);
    file.operator(RELU, &[x], y, Vec::new());
    file.metadata("TFLITE_METADATA", TASK_METADATA);
    let scratch = Scratch::new();
    scratch.write("app.tflite", file.bytes());
    let mut graph: qcc::Graph =
        "qir 1 %photo = input : f32[1,4,4,2] %y = max_pool(%photo) {kernel=[1, 1]} output y = %y".parse().unwrap();
    *graph.metadata_mut() = Model::load(scratch.path("app.tflite")).unwrap().graph().metadata().clone();
    let warnings = crate::stages::Warnings::default();
    let turned = Model::from(graph).with_io_layout(qcc::Layout::Nchw).unwrap();
    turned.save_with(scratch.path("turned.tflite"), &qcc::Progress::new(warnings.clone())).unwrap();
    assert_mentions(&warnings.text(), &["`photo` has another shape or layout"]);
}

#[test]
fn task_metadata_is_not_kept_for_other_ends_without_a_word() {
    let scratch = with_classifier();
    let warnings = scratch.expect(0, "opt app.tflite --cut-at logits -o cut.tflite").1;
    assert_mentions(&warnings, &["TFLITE_METADATA is left out"]);
    assert!(!holds(&std::fs::read(scratch.path("cut.tflite")).unwrap(), TASK_METADATA));
    assert_eq!(
        source_of(&scratch, "cut.tflite")["signatures"][0]["outputs"],
        serde_json::json!([["logits", "logits"]])
    );

    let warnings = scratch.expect(0, "quantize app.tflite --calib calib.npz --io uint8 -o bytes.tflite").1;
    assert_mentions(&warnings, &["`serving_default_photo:0` has another type"]);
}

#[test]
fn a_batch_that_the_source_computes_sizes_from_stays_free() {
    let mut file = File::default();
    let x = file.input("x", F32, &[-1, 2, 2, 1]);
    let [shape, batch, sizes] = [4, 1, 4].map(|length| file.tensor("", I32, &[length]));
    file.operator(SHAPE, &[x], shape, Vec::new());
    let operands = [shape, file.ints(&[0]), file.ints(&[1])];
    file.operator(SLICE, &operands, batch, Vec::new());
    let operands = [batch, file.ints(&[4, 4, 1])];
    file.operator(CONCATENATION, &operands, sizes, Vec::new());
    let operands = [sizes, file.constant(Tensor::seeded(F32, &[1, 2, 2, 1], 1).unwrap()), x];
    let y = file.output("y", F32);
    file.operator(TRANSPOSE_CONV, &operands, y, vec![(1, Int(2)), (2, Int(2))]);

    let scratch = Scratch::new();
    scratch.write("m.tflite", file.bytes());
    assert_eq!(scratch.expect(0, "opt m.tflite -o out.tflite").1, "");
    let [source, written] =
        ["m.tflite", "out.tflite"].map(|name| Model::load(scratch.path(name)).unwrap().into_graph());
    let inputs = seeded_inputs(&written, 1);
    assert_eq!(inputs[0].shape(), [3, 2, 2, 1]);
    assert_eq!(interpret(&written, &inputs).unwrap(), interpret(&source, &inputs).unwrap());
}

#[test]
fn a_batch_that_cannot_stay_free_is_fixed_with_a_warning() {
    let scratch = Scratch::new();
    for body in [
        "%w = const : f32[1,2,2,1] = seeded(1)\n%needy = conv_transpose(%x, %w) {stride=[2, 2]}",
        "%needy = slice(%x) {axes=[0], starts=[0], ends=[20]}",
    ] {
        scratch.write("m.qir", format!("qir 1\n%x = input : f32[n,2,2,1]\n{body}\noutput needy = %needy"));
        assert_mentions(&scratch.expect(0, "opt m.qir -o m.tflite").1, &["batch is fixed at 1", "`needy`"]);
        assert_eq!(Model::load(scratch.path("m.tflite")).unwrap().inputs()[0].ty.shape_text(), "[1,2,2,1]");
    }
}
