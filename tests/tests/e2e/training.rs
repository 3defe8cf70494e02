//! `qcc train`.

use std::sync::atomic::{AtomicUsize, Ordering};

use qcc::ir::ops::{StopGradient, UnaryKind};
use qcc::ir::{ElemType, interpret};
use qcc::{Compiler, Dataset, ErrorKind, Graph, Loss, Model, Observer, Progress, Tensor, TrainOptions};

use crate::support::{Scratch, assert_mentions};

/// A classifier whose batch is fixed at 1, as exporters often leave it.
const CLASSIFIER: &str = "qir 1
    %x = input : f32[1,6,6,2]
    %w1 = const : f32[8,3,3,2] = seeded(1)
    %b1 = const : f32[8] = seeded(2)
    %conv = conv(%x, %w1, %b1) {stride=[2, 2], padding=same}
    %relu = relu(%conv)
    %pool = max_pool(%relu) {kernel=[2, 2]}
    %flat = reshape(%pool) {shape=[1, 32]}
    %w2 = const : f32[32,4] = seeded(3)
    %logits = matmul(%flat, %w2)
    %y = softmax(%logits) {axis=1}
    output y = %y";

fn seeded(shape: &[usize]) -> Tensor {
    Tensor::seeded(ElemType::F32, shape, 7).unwrap()
}

/// `float.qir`, and `data.npz` with labels that the float model has never learned.
fn classifier() -> Scratch {
    let (scratch, x) = (Scratch::new(), seeded(&[256, 6, 6, 2]));
    let label = |sample: &[f32]| i64::from(sample[..36].iter().sum::<f32>() > 0.0);
    let labels = Tensor::vector(x.to_f32().chunks(72).map(label).collect());
    scratch.write("float.qir", CLASSIFIER);
    scratch.save_arrays("data.npz", [("x", x), ("labels", labels)]);
    scratch
}

fn losses(output: &str) -> Vec<f64> {
    let loss = |line: &str| line.strip_prefix("epoch ")?.split([' ', ',']).nth(2)?.parse().ok();
    output.lines().filter_map(loss).collect()
}

fn quality(scratch: &Scratch, model: &str, key: &str) -> f64 {
    let report = scratch.json(&format!("eval {model} --data data.npz --against float.qir --seconds 0"));
    report["outputs"][0][key].as_f64().unwrap_or_else(|| panic!("{report}"))
}

const TRAIN: &str = "train float.qir --data data.npz";

#[test]
fn distilling_brings_the_converted_model_closer_to_float() {
    let scratch = classifier();
    let narrow = format!("{TRAIN} --weight-bits 3 --without compensate,search");
    scratch.qcc(&format!("{narrow} --epochs 0 -o before.qir"));
    let before = quality(&scratch, "before.qir", "sqnr_db");
    for flags in ["", "--optimizer sgd", "--ranges averaged --delay 5", "--ranges fixed"] {
        let (output, warnings) = scratch.expect(0, &format!("{narrow} --epochs 20 --lr 0.02 {flags} -o after.qir"));
        assert_mentions(&output, &["fake-quant took", "integer-only", "the converted model"]);
        assert!(losses(&output).len() == 20 && !warnings.contains("trains on one"), "{output}{warnings}");
        let after = quality(&scratch, "after.qir", "sqnr_db");
        assert!(after > before + 1.0, "{flags}: {before} dB, then {after}");
    }
    assert!(!scratch.listing().iter().any(|name| name.contains("checkpoint")));
}

#[test]
fn labels_teach_what_the_float_model_does_not_know() {
    let scratch = classifier();
    let losses =
        losses(&scratch.qcc(&format!("{TRAIN} --loss labels --epochs 30 --lr 4 -o out.qir --simulated sim.qir")));
    assert!(losses[29] < losses[0] / 3.0, "{losses:?}");
    let [float, trained, simulated] = ["float.qir", "out.qir", "sim.qir"].map(|model| quality(&scratch, model, "top1"));
    assert!(trained > float * 1.4 && (trained / simulated - 1.0).abs() < 0.03, "{float}, {trained}, {simulated}");
    assert!(scratch.json("inspect sim.qir")["ops"]["fake_quant"].as_u64() > Some(2));
}

#[test]
fn shifted_labels_train_and_score_as_plain_ones_do() {
    let scratch = classifier();
    let shifted = scratch.array("data.npz", "labels").to_i64().iter().map(|label| label + 7).collect();
    scratch.save_arrays("shifted.npz", [("x", scratch.array("data.npz", "x")), ("labels", Tensor::vector(shifted))]);
    let train = |flags: &str| format!("train float.qir --loss labels --epochs 2 --lr 1 {flags} -o out.qir");
    scratch.refuses(&train("--data shifted.npz"), &["shifted.npz", "--label-offset"]);
    let [plain, shifted] = ["--data data.npz", "--data shifted.npz --label-offset -7"].map(|flags| {
        let output = scratch.qcc(&train(flags));
        (losses(&output), output.lines().find(|line| line.contains("top-1")).unwrap().to_owned())
    });
    assert_eq!(plain, shifted);
}

#[test]
fn training_that_does_harm_is_undone() {
    let scratch = classifier();
    scratch.qcc(&format!("{TRAIN} --epochs 0 -o start.qir"));
    let (_, warnings) = scratch.expect(0, &format!("{TRAIN} --epochs 1 --lr 20 --schedule constant -o out.qir"));
    assert_mentions(&warnings, &["the untrained model is kept"]);
    assert_eq!(quality(&scratch, "out.qir", "sqnr_db"), quality(&scratch, "start.qir", "sqnr_db"));
}

struct StopAfter(AtomicUsize);

impl Observer for StopAfter {
    fn begin(&self, task: &str, _: usize) {
        if task.starts_with("epoch 2") {
            self.0.store(3, Ordering::Relaxed);
        }
    }

    fn should_stop(&self) -> bool {
        self.0.fetch_sub(1, Ordering::Relaxed) == 1
    }
}

#[test]
fn a_resumed_run_ends_as_an_unbroken_one_does() {
    let (scratch, train) = (classifier(), format!("{TRAIN} --loss labels --lr 0.005"));
    scratch.qcc(&format!("{train} --threads 2 -o whole.qir"));
    let stopping = Compiler::new().with_progress(Progress::new(StopAfter(AtomicUsize::new(usize::MAX))));
    let (model, data) =
        (Model::load(scratch.path("float.qir")).unwrap(), Dataset::open(scratch.path("data.npz")).unwrap());
    let stopped = stopping.train(
        model,
        &data,
        &TrainOptions::default().loss(Loss::Labels).learning_rate(0.005).checkpoint(scratch.path("out.qir.checkpoint")),
    );
    assert_eq!(stopped.unwrap_err().kind(), ErrorKind::Interrupted);

    scratch.refuses(&format!("{train} --seed 1 -o out.qir"), &["out.qir.checkpoint", "other settings", "delete it"]);
    let (output, warnings) = scratch.expect(0, &format!("{train} --threads 1 -o out.qir"));
    assert_mentions(&warnings, &["resuming", "step 11 of 32"]);
    assert_eq!(losses(&output).len(), 3);
    assert_eq!(scratch.qcc("opt out.qir"), scratch.qcc("opt whole.qir"));
    scratch.qcc(&format!("{train} --seed 1 -o other.qir"));
    assert_ne!(scratch.qcc("opt other.qir"), scratch.qcc("opt whole.qir"));
}

#[test]
fn trouble_stops_training_with_its_cause() {
    let scratch = classifier();
    scratch.refuses(&format!("{TRAIN} --lr 1e30 -o out.qir"), &["training stopped at step", "--learning-rate"]);
    scratch.refuses(&format!("{TRAIN} --lr 0 -o out.qir"), &["learning rate must be a positive number"]);
    scratch.refuses(&format!("{TRAIN} --mode dynamic -o out.qir"), &["static models"]);
    scratch.refuses(&format!("{TRAIN} --delay 32 -o out.qir"), &["a delay of 32 steps"]);
    scratch.save_arrays("bare.npz", [("x", seeded(&[4, 6, 6, 2]))]);
    scratch.refuses("train float.qir --data bare.npz --loss labels -o out.qir", &["bare.npz", "no label"]);
    scratch.save_arrays("bad.npz", [("x", seeded(&[2, 6, 6, 2])), ("labels", Tensor::vector(vec![1i64, 4]))]);
    scratch.refuses("train float.qir --data bad.npz --loss labels -o out.qir", &["bad.npz", "label 4", "0 to 3"]);
    assert!(!scratch.listing().iter().any(|name| name.starts_with("out")));
}

#[test]
fn a_model_that_mixes_its_batch_trains_a_sample_at_a_time() {
    let scratch = Scratch::new();
    let model = "qir 1
        %x = input : f32[1,3,4]
        %w = const : f32[4,4] = seeded(1)
        %rows = matmul(%x, %w)
        %y = reduce(%rows) {kind=mean, axes=[0, 1]}
        output y = %y";
    scratch.write("float.qir", model);
    scratch.save_arrays("data.npz", [("x", seeded(&[8, 3, 4]))]);
    assert_mentions(&scratch.expect(0, &format!("{TRAIN} --epochs 1 -o out.qir")).1, &["each step trains on one"]);
}

#[test]
fn the_trace_shows_each_operator_and_its_back_end() {
    let scratch = classifier();
    scratch.qcc(&format!("{TRAIN} --epochs 1 -o out.qir --trace trace.json"));
    let events: Vec<serde_json::Value> =
        serde_json::from_slice(&std::fs::read(scratch.path("trace.json")).unwrap()).unwrap();
    let rows: Vec<_> = events.iter().map(|event| &event["args"]).filter(|row| row["op"].is_string()).collect();
    for op in ["fake_quant", "pass_within", "conv", "conv_weight_gradient", "matmul"] {
        assert!(rows.iter().any(|row| row["op"] == op), "no {op}");
    }
    assert!(rows.iter().all(|row| row["backend"] == "cpu" && row["kernel"] != "reference"));
}

#[test]
fn cuda_trains_as_the_cpu_does() {
    let scratch = Scratch::new();
    let model = "qir 1
        %x = input : f32[batch,4,4,2]
        %w1 = const : f32[3,1,1,2] = seeded(1)
        %hidden = conv(%x, %w1) {clamp=[0.0, inf]}
        %w2 = const : f32[2,2,2,3] = seeded(2)
        %y = conv(%hidden, %w2) {stride=[2, 2]}
        output y = %y";
    scratch.write("float.qir", model);
    scratch.save_arrays("data.npz", [("x", seeded(&[4, 4, 4, 2]))]);
    let [cpu, cuda] = ["cpu", "cuda-emulated"].map(|backend| {
        let flags = "--epochs 3 --batch-size 2 --weight-bits 3 --lr 0.1 --without equalize,compensate";
        let (output, warnings) = scratch.expect(0, &format!("{TRAIN} {flags} --backend {backend} -o out.qir"));
        assert!(!warnings.contains("CPU"), "{warnings}");
        losses(&output)
    });
    assert!(
        cpu[0] != cpu[2] && cpu.iter().zip(&cuda).all(|(cpu, cuda)| (cpu / cuda - 1.0).abs() < 0.02),
        "{cpu:?} {cuda:?}"
    );
}

#[test]
fn a_custom_fake_quant_decides_the_converted_weights() {
    // Every weight is the top of its range, or minus that.
    let options = TrainOptions::default().epochs(2).fake_quant(|b, site| {
        let rounded = b.mul(b.unary(UnaryKind::Sign, site.x)?, site.max)?;
        Ok(Some(b.add(site.x, b.node(StopGradient, &[b.sub(rounded, site.x)?])?)?).filter(|_| site.is_weight))
    });
    let (float, data) = (CLASSIFIER.parse::<Graph>().unwrap(), Dataset::from_arrays([("x", seeded(&[64, 6, 6, 2]))]));
    let graph = Compiler::new().train(float.into(), &data, &options).unwrap().quantized.model.into_graph();
    let constants = graph.live_order().into_iter().filter_map(|id| graph.constant(id.value()));
    let weights: Vec<_> = constants.filter(|tensor| tensor.elem().is_quantized()).flat_map(Tensor::to_i64).collect();
    assert!(weights.len() == 8 * 18 + 32 * 4 && weights.iter().all(|weight| weight.abs() == 127), "{weights:?}");
    interpret(&graph, &[seeded(&[1, 6, 6, 2])]).unwrap();
}
