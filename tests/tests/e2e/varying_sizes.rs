//! Samples and outputs whose sizes differ from one inference to the next.

use qcc::ir::DType;
use qcc::{Compiler, Dataset, EvalOptions, Graph, Model, QuantizeOptions, Tensor};

use crate::quantize_faults::parse;
use crate::support::{Scratch, assert_mentions, identity};

fn seeded(shape: &[usize], seed: u64) -> Tensor {
    Tensor::seeded(DType::F32, shape, seed).unwrap()
}

/// The shapes of each sample that these arrays give a model.
fn sample_shapes(model: &str, arrays: Vec<(&str, Tensor)>) -> Vec<Vec<Vec<usize>>> {
    let samples = Dataset::from_arrays(arrays).samples(&Model::from(parse(model)).inputs()).unwrap();
    let shapes = |index| samples.get(index).unwrap().iter().map(|input| input.shape().to_vec()).collect();
    (0..samples.len()).map(shapes).collect()
}

#[test]
fn arrays_in_the_inputs_own_shapes_are_one_inference_unless_axis_0_is_a_batch() {
    let named = "%x = input : f32[steps,batch,4] output y = %x";
    assert_eq!(sample_shapes(named, vec![("x", seeded(&[5, 3, 4], 1))]), [[[5, 3, 4]]]);

    let recurrent = "%x = input : f32[a,b,4] %lengths = input : i32[b] %w = const : f32[4,4] = seeded(1)
        %y, %last = recurrent(%x, %w) {cell=plain} output y = %y output n = %lengths";
    let arrays = vec![("x", seeded(&[3, 3, 4], 1)), ("lengths", Tensor::vector(vec![3i32, 2, 1]))];
    assert_eq!(sample_shapes(recurrent, arrays), [[vec![3, 3, 4], vec![3]]]);

    let with_scalar = "%x = input : f32[n,4] %gain = input : f32[] %y = mul(%x, %gain) output y = %y";
    let arrays = vec![("x", seeded(&[6, 4], 1)), ("gain", Tensor::scalar(2f32))];
    assert_eq!(sample_shapes(with_scalar, arrays), [[vec![6, 4], vec![]]]);

    let sound = "%x = input : f32[n] %y = reduce(%x) {axes=[0]} output y = %y";
    assert_eq!(sample_shapes(sound, vec![("x", seeded(&[9], 1))]), [[[9]]]);
    for rows in ["%x = input : f32[n] output y = %x", "%x = input : f32[n,1] output y = %x"] {
        let shape = if rows.contains("n,1") { &[9, 1][..] } else { &[9] };
        assert_eq!(sample_shapes(rows, vec![("x", seeded(shape, 1))]).len(), 9);
    }
}

#[test]
fn outputs_that_cannot_be_joined_get_a_file_each_which_eval_reads() {
    let scratch = Scratch::new();
    scratch.write("model.qir", identity("f32[batch,length]"));
    for length in 1..4 {
        scratch.save_arrays(&format!("data/{length}.npz"), [("x", seeded(&[1, length], 1))]);
    }
    for command in ["-o out.npz", "-o out", "-o out/"] {
        let (_, warnings) = scratch.expect(0, &format!("run model.qir --data data {command}"));
        assert_eq!(warnings.contains("a file in the folder out"), command == "-o out.npz", "{warnings}");
        assert_eq!(scratch.array("out/002.npz", "y"), seeded(&[1, 3], 1));
        assert_eq!(scratch.listing(), ["data", "model.qir", "out"]);
    }
    assert_eq!(scratch.json("eval model.qir --data data --outputs out")["outputs"][0]["sqnr_db"], 999.0);

    scratch.qcc("run model.qir --data data --limit 1 -o out/");
    assert!(scratch.path("out/000.npz").exists() && !scratch.path("out/001.npz").exists());
}

#[test]
fn a_folder_of_outputs_replaces_nothing_that_someone_else_wrote() {
    let scratch = Scratch::new();
    scratch.write("model.qir", identity("f32[batch,length]"));
    for folder in ["data", "other"] {
        for length in 1..3 {
            scratch.save_arrays(&format!("{folder}/{length}.npz"), [("x", seeded(&[1, length], 1))]);
        }
    }
    scratch.refuses("run model.qir --data data -o data.npz", &["cannot be joined", "read for --data"]);
    scratch.refuses("run model.qir --data data -o other/", &["other", "did not write"]);
    scratch.qcc("run model.qir --data data -o out/");
    scratch.write("out/notes.txt", "mine");
    scratch.refuses("run model.qir --data data -o out/", &["did not write"]);
    assert_eq!(scratch.array("other/2.npz", "x"), scratch.array("out/001.npz", "y"));
}

/// Scores 64 places, and gives the boxes and scores of the best, as many as score above 1.
fn detector(box_seed: u64) -> Graph {
    parse(&format!(
        "%x = input : f32[64,16] %v = const : f32[16,1] = seeded(1) %w = const : f32[16,4] = seeded({box_seed})
         %column = matmul(%x, %v) %flat = const : i64[1] = [64] %all = reshape(%column, %flat) %every_box = matmul(%x, %w)
         %sorted, %order = top_k(%all) {{axis=0, count=64}}
         %one = const : f32[] = 0.1 %is_good = greater(%sorted, %one) %ones = cast(%is_good) : i64[64]
         %count = reduce(%ones) {{kind=sum, axes=[0], keep_dims=true}} %start = const : i64[1] = [0]
         %kept = slice(%order, %start, %count) {{axes=[0]}}
         %boxes = gather(%every_box, %kept) {{axis=0}} %scores = gather(%all, %kept) {{axis=0}}
         output boxes = %boxes output scores = %scores output places = %kept"
    ))
}

fn data(shape: &[usize], seeds: std::ops::Range<u64>) -> Dataset {
    Dataset::from_batches(seeds.map(|seed| [("x", seeded(shape, seed))]))
}

fn against(float: &Graph) -> EvalOptions {
    EvalOptions::default().against(float.clone().into()).timing(std::time::Duration::ZERO)
}

#[test]
fn a_detector_s_entries_are_paired_whatever_their_order_and_number() {
    let float = detector(2);
    let options = QuantizeOptions::default().calibration(data(&[64, 16], 0..32));
    let quantized = Compiler::new().quantize(float.clone().into(), &options).unwrap();
    let check = quantized.check.unwrap();
    assert!(check.raised.is_empty(), "{check}");
    assert_mentions(&check.to_string(), &["of its entries are found"]);

    let test = data(&[64, 16], 50..82);
    let report = Compiler::new().report(&quantized.model, &test, &against(&float)).unwrap();
    let boxes = &report.evaluation().outputs[0];
    assert!(boxes.other_sizes > 0 && boxes.sqnr_db > Some(30.0), "{boxes:?}");
    assert!(boxes.matched.is_some_and(|matched| (95.0..100.0).contains(&matched)), "{boxes:?}");

    let wrong = Compiler::new().report(&detector(3).into(), &test, &against(&float)).unwrap();
    assert!(wrong.evaluation().outputs[0].matched < Some(5.0));
    assert_eq!(wrong.verdict(), "It is measurably worse than the float model");
}

/// A tone that lasts as long as a layer says.
fn speaker(pitch: f32, steps: f32) -> Graph {
    parse(&format!(
        "%x = input : f32[1,16] %w = const : f32[16,1] = seeded(1) %s = matmul(%x, %w) %size = sigmoid(%s)
         %far = const : f32[] = {steps:?} %long = mul(%size, %far) %limit = reduce(%long) {{axes=[0, 1]}}
         %zero = const : f32[] = 0.0 %one = const : f32[] = 1.0 %time = range(%zero, %limit, %one)
         %pitch = const : f32[] = {pitch:?} %phase = mul(%time, %pitch) %y = sin(%phase) output y = %y"
    ))
}

#[test]
fn a_sound_is_compared_by_its_spectrum_and_its_length() {
    let float = speaker(0.3, 4000.0);
    let sqnr = |graph: Graph| {
        let evaluation = Compiler::new().evaluate(&graph.into(), &data(&[1, 16], 0..4), &against(&float)).unwrap();
        assert_mentions(&evaluation.warnings.join("\n"), &["output `y`", "spectrum"]);
        evaluation.outputs[0].sqnr_db.unwrap()
    };
    assert!(sqnr(speaker(0.3, 4020.0)) > 25.0);
    assert!(sqnr(speaker(0.3, 5000.0)) < 15.0 && sqnr(speaker(0.6, 4000.0)) < 5.0);
}

#[test]
fn a_node_without_a_kernel_is_named_by_compile_and_quantize_and_timed_by_bench() {
    let scratch = Scratch::new();
    let model = "qir 1 %x = input : f32[batch,16] %w = const : f32[16,16] = seeded(1) %h = matmul(%x, %w)
        %wide = cast(%h) : f64[batch,16] %odd = erf(%wide) output y = %odd";
    scratch.write("slow.qir", model);
    for command in ["compile slow.qir -o out.qcm", "quantize slow.qir --mode dynamic -o out.qcm"] {
        assert_mentions(&scratch.expect(0, command).1, &["`odd`", "reference evaluation"]);
    }
    assert!(scratch.json("bench slow.qir --seconds 0")["reference_share"].as_f64() > Some(0.0));
    assert_mentions(&scratch.qcc("bench slow.qir --seconds 0"), &["% of the time", "`erf`"]);

    scratch.write("fast.qir", model.replace("y = %odd", "y = %h"));
    assert_eq!(scratch.expect(0, "compile fast.qir -o out.qcm").1, "");
    assert_eq!(scratch.json("bench fast.qir --seconds 0")["reference_share"], 0.0);
}
