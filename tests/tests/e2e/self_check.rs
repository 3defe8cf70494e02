//! `quantize` measures what it wrote, mends what falls short, and otherwise says so.

use qcc::ir::settings::{Recipe, Selector, Settings};
use qcc::ir::testing::seeded_inputs;
use qcc::ir::{DType, Grid};
use qcc::passes::quantize::Io;
use qcc::{Compiler, Dataset, EvalOptions, Graph, Mode, Model, QuantizeOptions, Repair, Session, Tensor};

use crate::hard_models::{centred_sqnr, detector, readings, regressor};
use crate::quantize_faults::{calibrated_on, parse, quantize};
use crate::stages::Warnings;
use crate::support::{Scratch, assert_mentions};

fn on_seeded(graph: &Graph) -> QuantizeOptions {
    calibrated_on(graph, (0..64).map(|seed| seeded_inputs(graph, seed)))
}

/// A chain of layers. In the middle, a large offset is added before a function and taken off after it.
fn with_one_bad_tensor(layers: usize) -> Graph {
    let mut body = "%t0 = input : f32[1,16] %offset = const : f32[] = [300]".to_owned();
    for layer in 0..layers {
        let mut data = format!("%t{layer}");
        if layer == layers / 2 {
            body += &format!(" %high = add({data}, %offset) %kept = abs(%high) %low = sub(%kept, %offset)");
            data = "%low".into();
        }
        let weights: Vec<_> =
            (0..256).map(|i| f32::from(i % 16 == (i / 16 + layer + 1) % 16) + 0.01 * (i as f32).sin()).collect();
        body += &format!(" %w{layer} = const : f32[16,16] = {weights:?} %t{} = matmul({data}, %w{layer})", layer + 1);
    }
    parse(&format!("{body} output y = %t{layers}"))
}

#[test]
fn the_figure_is_printed_and_stored_and_new_data_bears_it_out() {
    let scratch = Scratch::new();
    scratch.write(
        "float.qir",
        "qir 1 %x = input : f32[1,16] %w = const : f32[16,32] = seeded(1) %y = matmul(%x, %w) output y = %y",
    );
    for (name, seed) in [("calib.npz", 1), ("test.npz", 2)] {
        scratch.save_arrays(name, [("x", Tensor::seeded(DType::F32, &[128, 16], seed).unwrap())]);
    }
    let said = scratch.qcc("quantize float.qir --calib calib.npz -o out.qir");
    assert_mentions(&said, &["integer-only", "on 16 samples that set no range"]);
    let figure = said.split("`y` ").nth(1).unwrap().split(" dB").next().unwrap();
    assert_mentions(scratch.json("inspect out.qir")["provenance"]["closeness"].as_str().unwrap(), &[figure]);
    let output = &scratch.json("eval out.qir --against float.qir --data test.npz --seconds 0")["outputs"][0];
    assert!((output["closeness_db"].as_f64().unwrap() - figure.parse::<f64>().unwrap()).abs() < 2.0, "{output} {said}");

    assert_mentions(&scratch.qcc("quantize float.qir --mode dynamic -o out.qir"), &["nothing was checked", "--calib"]);
    assert_mentions(
        &scratch.qcc("quantize float.qir --calib calib.npz --limit 2 -o out.qir"),
        &["also set its ranges"],
    );
}

#[test]
fn of_very_many_outputs_the_first_and_the_worst_are_printed() {
    let scratch = Scratch::new();
    let mut text = "qir 1 %x = input : f32[1,16]".to_owned();
    for at in 0..20 {
        text += &format!(" %w{at} = const : f32[16,8] = seeded({at}) %y{at} = matmul(%x, %w{at})");
    }
    text.extend((0..20).map(|at| format!(" output y{at} = %y{at}")));
    scratch.write("float.qir", &text);
    scratch.save_arrays("calib.npz", [("x", Tensor::seeded(DType::F32, &[64, 16], 1).unwrap())]);
    let said = scratch.qcc("quantize float.qir --calib calib.npz -o out.qir");
    assert_mentions(&said, &["`y7` ", "and 12 more outputs, of which the least close is `y"]);
    assert_eq!(said.matches("`y").count(), 9, "{said}");
}

#[test]
fn auto_raises_only_the_tensors_at_fault() {
    let graph = with_one_bad_tensor(6);
    for (target, raise) in [("cpu", "16-bit result"), ("tflite", "float")] {
        let warnings = Warnings::default();
        let quantized = warnings.compiler().quantize(graph.clone().into(), &on_seeded(&graph).target(target)).unwrap();
        let raised = quantized.check.unwrap().raised;
        assert!(raised.contains(&format!("`kept`: {raise}")) && raised.len() <= 4, "{raised:?}");
        assert_eq!(quantized.model.is_integer_only(), target == "cpu");
        assert!(centred_sqnr(&graph, &quantized.model, &seeded_inputs, 0, |_, _| true) > 20.0);
        assert_eq!(warnings.text(), "");

        let again = on_seeded(&graph).target(target).recipe(quantized.recipe).without(Repair::Raise);
        assert!(quantize(&graph, &again).check.unwrap().outputs[0].closeness_db > Some(20.0));
    }
}

#[test]
fn a_dynamic_layer_that_falls_short_is_raised_too() {
    // One input channel is a thousand times the rest, and the layer ignores it.
    let weights: Vec<_> = (0..64 * 8).map(|i| if i < 8 { 0.0 } else { (i as f32).sin() }).collect();
    let gains: Vec<_> = (0..64).map(|i| if i == 0 { 1000.0 } else { 1.0 }).collect();
    let graph = parse(&format!(
        "%x = input : f32[1,64] %gains = const : f32[64] = {gains:?} %w = const : f32[64,8] = {weights:?}
         %scaled = mul(%x, %gains) %loud = abs(%scaled) %y = matmul(%loud, %w) output y = %y"
    ));
    let quantized = quantize(&graph, &on_seeded(&graph).mode(Mode::Dynamic).min_sqnr(25.0));
    assert_eq!(quantized.check.unwrap().raised, ["`y`: weight-only"]);
    assert!(centred_sqnr(&graph, &quantized.model, &seeded_inputs, 0, |_, _| true) > 25.0);
}

#[test]
fn the_search_runs_the_model_no_more_often_when_it_is_deeper() {
    use std::sync::atomic::{AtomicUsize, Ordering};
    #[derive(Clone, Default)]
    struct Runs(std::sync::Arc<AtomicUsize>);
    impl qcc::Observer for Runs {
        fn begin(&self, task: &str, _: usize) {
            self.0.fetch_add(usize::from(task == "measuring"), Ordering::Relaxed);
        }
    }
    let [shallow, deep] = [24, 60].map(|layers| {
        let graph = with_one_bad_tensor(layers);
        let runs = Runs::default();
        let options = calibrated_on(&graph, (0..8).map(|seed| seeded_inputs(&graph, seed)));
        Compiler::new().with_progress(qcc::Progress::new(runs.clone())).quantize(graph.into(), &options).unwrap();
        runs.0.load(Ordering::Relaxed)
    });
    assert!(shallow > 40 && deep <= shallow + 16, "{shallow} and {deep}");
}

#[test]
fn a_flag_that_forbids_the_repair_gets_a_model_and_a_warning() {
    let graph = with_one_bad_tensor(4);
    let options = || on_seeded(&graph);
    let cases = [
        (options().mode(Mode::Static), "--mode static"),
        (options().weight_bits(8), "--weight-bits"),
        (options().require_integer(true), "--require-integer"),
        (options().io(Io::Int8), "--io int8"),
    ];
    for (options, flag) in cases {
        let warnings = Warnings::default();
        let quantized = warnings.compiler().quantize(graph.clone().into(), &options).unwrap();
        assert!(quantized.model.is_integer_only() && quantized.check.unwrap().raised.is_empty());
        let told = warnings.text();
        assert_mentions(&told, &["not close to float", "output `y`", &format!("leave out {flag}")]);
        assert!(told.contains("tensor `high`") || told.contains("tensor `kept`"), "{told}");
    }
}

#[test]
fn scores_that_byte_outputs_cannot_hold_beside_boxes_are_named() {
    let graph = detector("%y = concat(%boxes, %scores) {axis=1}");
    let warnings = Warnings::default();
    warnings.compiler().quantize(graph.clone().into(), &on_seeded(&graph).io(Io::Int8)).unwrap();
    assert_mentions(&warnings.text(), &["output `y`", "columns 4, 5"]);
}

#[test]
fn eval_and_the_report_see_through_an_offset() {
    let graph = parse(&regressor());
    let samples = |seeds: std::ops::Range<u64>| seeds.map(|seed| readings(&graph, seed));
    let stuck = quantize(&graph, &calibrated_on(&graph, samples(0..32)).require_integer(true)).model;
    let data = Dataset::from_batches(samples(50..82).map(|mut inputs| [("x", inputs.remove(0))]));
    let options = EvalOptions::default().against(graph.clone().into()).timing(std::time::Duration::ZERO);
    let report = Compiler::new().report(&stuck, &data, &options).unwrap();
    let output = &report.evaluation().outputs[0];
    assert!(output.sqnr_db > Some(35.0) && output.closeness_db < Some(10.0), "{output:?}");
    assert_eq!(output.agreement, None, "two quantities are not classes");
    assert_mentions(&report.evaluation().to_string(), &["closeness", "output `y`, column"]);
    assert_eq!(report.verdict(), "It is measurably worse than the float model");
    assert_mentions(report.html(), &["the furthest from float is output `y`"]);
}

#[test]
fn a_score_for_each_place_has_no_top_class() {
    for (shape, is_classes) in [("1,40,1", false), ("1,40", true), ("1,40,1,1", true)] {
        let model = Model::from(parse(&format!("%x = input : f32[{shape}] output y = %x")));
        let data = Dataset::from_batches((0..4).map(|seed| [("x", seeded_inputs(model.graph(), seed).remove(0))]));
        let options = EvalOptions::default().against(model.clone()).timing(std::time::Duration::ZERO);
        assert_eq!(
            Compiler::new().evaluate(&model, &data, &options).unwrap().outputs[0].agreement.is_some(),
            is_classes
        );
    }
}

/// 400 inputs to a model with these outputs, and the top class at each place of its last one.
fn labelled(outputs: &str) -> (Graph, Tensor, Vec<i64>) {
    let graph = parse(&format!(
        "%x = input : f32[batch,16] %v = const : f32[16,4] = seeded(1) %w = const : f32[16,5] = seeded(2)
         %u = const : f32[16,15] = seeded(3) %box = matmul(%x, %v) %classes = matmul(%x, %w) %flat = matmul(%x, %u)
         %shape = const : i64[3] = [-1, 3, 5] %pixels = reshape(%flat, %shape) {outputs}"
    ));
    let x = Tensor::seeded(DType::F32, &[400, 16], 7).unwrap();
    let labels = top_classes(&graph.clone().into(), &x);
    (graph, x, labels)
}

fn top_classes(model: &Model, x: &Tensor) -> Vec<i64> {
    let scores = Session::new(model).unwrap().run(std::slice::from_ref(x)).unwrap().pop().unwrap();
    scores.to_f32().chunks(5).map(|row| (0..5).max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap() as i64).collect()
}

fn with_max_drop(graph: &Graph, x: &Tensor, labels: Tensor) -> qcc::Result<Model> {
    let data = Dataset::from_arrays([("x", x.clone()), ("labels", labels)]);
    let options = QuantizeOptions::default().calibration(data).weight_bits(2).max_drop(1.0);
    Ok(Compiler::new().quantize(graph.clone().into(), &options)?.model)
}

#[test]
fn a_limit_on_the_drop_holds_for_labels_of_every_form() {
    let one_hot = |labels: &[i64]| {
        Tensor::from_vec(
            &[400, 5],
            labels.iter().flat_map(|&label| (0..5).map(move |class| f32::from(class == label))).collect(),
        )
    };
    type Form<'a> = &'a dyn Fn(&[i64]) -> Tensor;
    let cases: [(&str, Form<'_>); 3] = [
        ("output y = %classes", &one_hot),
        ("output box = %box output y = %classes", &|labels| Tensor::vector(labels.to_vec())),
        ("output y = %pixels", &|labels| Tensor::from_vec(&[400, 3], labels.to_vec())),
    ];
    for (outputs, form) in cases {
        let (graph, x, labels) = labelled(outputs);
        let found = top_classes(&with_max_drop(&graph, &x, form(&labels)).unwrap(), &x);
        let lost = found.iter().zip(&labels).filter(|(found, label)| found != label).count();
        assert!(lost * 100 <= 3 * labels.len(), "{outputs}: {lost} of {}", labels.len());
    }
}

#[test]
fn a_limit_on_the_drop_refuses_the_labels_that_eval_refuses() {
    let (graph, x, mut labels) = labelled("output y = %classes");
    labels[399] = 5;
    let refusal = |labels| with_max_drop(&graph, &x, labels).unwrap_err().to_string();
    assert_mentions(&refusal(Tensor::vector(labels)), &["sample 399", "not one of the model's 5 classes"]);
    assert_mentions(&refusal(Tensor::seeded(DType::F32, &[400, 5], 1).unwrap()), &["not classes of any output"]);
}

#[test]
fn a_named_sqnr_keeps_a_margin_that_fits_the_number_of_samples() {
    let graph = parse("%x = input : f32[1,16] %w = const : f32[16,16] = seeded(1) %y = matmul(%x, %w) output y = %y");
    let options = |count: u64| calibrated_on(&graph, (0..count).map(|seed| seeded_inputs(&graph, seed))).weight_bits(5);
    let is_raised_for_one_db_to_spare = |count| {
        let reached = quantize(&graph, &options(count).min_sqnr(0.0)).check.unwrap().outputs[0].sqnr_db.unwrap();
        !quantize(&graph, &options(count).min_sqnr(reached - 1.0)).check.unwrap().raised.is_empty()
    };
    assert!(is_raised_for_one_db_to_spare(16) && !is_raised_for_one_db_to_spare(800));
}

#[test]
fn a_fixed_batch_gives_the_grids_of_a_batch_of_one() {
    let grids = |batch: usize| {
        let graph = parse(&format!(
            "%x = input : f32[{batch},6,6,3] %w = const : f32[8,3,3,3] = seeded(1) %v = const : f32[4,3,3,8] = seeded(2)
             %a = conv(%x, %w) {{clamp=[0, inf]}} %y = conv(%a, %v) output y = %y"
        ));
        let data = Dataset::from_arrays([("x", Tensor::seeded(DType::F32, &[50, 6, 6, 3], 1).unwrap())]);
        let graph = quantize(&graph, &QuantizeOptions::default().calibration(data)).model.into_graph();
        graph.live_order().into_iter().filter_map(|id| graph[id].ty().elem.grid().cloned()).collect::<Vec<Grid>>()
    };
    assert!(grids(1).len() >= 5 && grids(1) == grids(16));
}

#[test]
fn a_model_that_is_quantized_dynamically_is_told_so() {
    let graph = parse("%x = input : f32[1,16] %w = const : f32[16,16] = seeded(1) %y = matmul(%x, %w) output y = %y");
    for mode in [Mode::Dynamic, Mode::WeightOnly] {
        let model = quantize(&graph, &QuantizeOptions::default().mode(mode)).model;
        let refusal = Compiler::new().quantize(model, &QuantizeOptions::default()).unwrap_err().to_string();
        assert_mentions(&refusal, &["already quantized", "dynamically", "run it as it is"]);
    }
}

#[test]
fn a_first_axis_that_is_no_batch_keeps_its_rows_together() {
    let graph = parse(
        "%x = input : f32[4,8] %w = const : f32[8,8] = seeded(1) %h = matmul(%x, %w)
         %mean = reduce(%h) {kind=mean, axes=[0], keep_dims=true} %y = sub(%h, %mean) output y = %y",
    );
    // The rows of one sample are alike, so shuffled ones would give the result a far wider range.
    let sample = |graph: &Graph, seed| {
        let noise = seeded_inputs(graph, seed).remove(0).to_f32().into_owned();
        vec![Tensor::from_vec(&[4, 8], (0..32).map(|i| noise[i % 8] + 0.3 * noise[31 - i]).collect())]
    };
    let quantized = quantize(&graph, &calibrated_on(&graph, (0..64).map(|seed| sample(&graph, seed))));
    assert_eq!(quantized.model.graph().metadata()["calibration_samples"], "64");
    assert!(centred_sqnr(&graph, &quantized.model, &sample, 0, |_, _| true) > 30.0);
}

#[test]
fn an_offset_does_not_fool_a_handful_of_samples() {
    let graph = parse(&regressor());
    let warnings = Warnings::default();
    let options = calibrated_on(&graph, (0..10).map(|seed| readings(&graph, seed))).io(Io::Int8);
    warnings.compiler().quantize(graph.clone().into(), &options).unwrap();
    assert_mentions(&warnings.text(), &["not close to float", "column"]);
}

#[test]
fn a_recipe_that_a_repair_wrote_may_name_the_nodes_that_qcc_adds() {
    let graph = parse(&regressor());
    let options = || calibrated_on(&graph, (0..64).map(|seed| readings(&graph, seed)));
    let entry = |name: &str| Recipe::new().with(Selector::Exact(name.into()), Settings::default().activation_bits(16));
    assert!(quantize(&graph, &options().recipe(entry("last.unscaled")).target("onnx")).check.is_some());

    let warnings = Warnings::default();
    warnings.compiler().quantize(graph.clone().into(), &options().recipe(entry("scaled"))).unwrap();
    assert_mentions(&warnings.text(), &["`scaled` has no effect"]);
    assert!(Compiler::new().quantize(graph.clone().into(), &options().recipe(entry("scald"))).is_err());
}

#[test]
fn an_output_of_another_size_counts_as_noisy_and_hides_no_other_output() {
    let graph = parse(
        "%x = input : f32[1,16] %w = const : f32[16,1] = seeded(1) %s = matmul(%x, %w) %size = abs(%s)
         %far = const : f32[] = [3000] %long = mul(%size, %far) %limit = reduce(%long) {axes=[0, 1]}
         %zero = const : f32[] = [0] %one = const : f32[] = [1] %steps = range(%zero, %limit, %one)
         output s = %s output steps = %steps",
    );
    let options = on_seeded(&graph).weight_bits(2).without(Repair::Compensate);
    let check = quantize(&graph, &options).check.unwrap();
    assert!(check.outputs[0].sqnr_db < Some(20.0) && check.outputs[1].sqnr_db < Some(20.0));
    assert_mentions(&check.to_string(), &["`steps`", "by its spectrum and length"]);
    assert!(!quantize(&graph, &options.min_sqnr(10.0)).check.unwrap().raised.is_empty());
}
