//! State that the user names, carried through `run`, `eval`, `report` and `bench`, and kept in the quantized file.

use qcc::{Compiler, Model, SessionOptions, Tensor};

use crate::support::{Scratch, assert_mentions};

/// Its output is the sum of its inputs so far.
const SUMMER: &str = "qir 1
    %x = input : f32[batch,2]
    %before = input : f32[batch,2]
    %after = add(%before, %x)
    %w = const : f32[2,2] = [1.0, 0.0, 0.0, 1.0]
    %y = matmul(%after, %w)
    output y = %y
    output after = %after";

fn frames(firsts: &[f32]) -> Tensor {
    Tensor::from_vec(&[firsts.len(), 2], firsts.iter().flat_map(|&x| [x, -x]).collect())
}

fn summer() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("model.qir", SUMMER);
    scratch.save_arrays("clips/a.npz", [("x", frames(&[1.0, 2.0, 3.0]))]);
    scratch.save_arrays("clips/b.npz", [("x", frames(&[4.0, 1.0]))]);
    scratch
}

#[test]
fn state_is_carried_within_each_file() {
    let scratch = summer();
    scratch.qcc("run model.qir --state after=before --data clips -o y.npz --threads 2");
    assert_eq!(scratch.array("y.npz", "y"), frames(&[1.0, 3.0, 6.0, 4.0, 5.0]));
    scratch.qcc("run model.qir --state after=before --data clips --limit 2 -o y.npz");
    assert_eq!(scratch.array("y.npz", "y"), frames(&[1.0, 3.0]));
    scratch.refuses("run model.qir --data clips -o y.npz", &["before"]);
    scratch.refuses("run model.qir --state later=before --data clips -o y.npz", &["no output `later`"]);
}

#[test]
fn a_folder_of_single_frames_is_one_stream() {
    let scratch = summer();
    for (name, x) in [("frames/0.npz", 1.0), ("frames/1.npz", 2.0)] {
        scratch.save_arrays(name, [("x", frames(&[x])), ("before", frames(&[9.0]))]);
    }
    scratch.qcc("run model.qir --state after=before --data frames -o y.npz");
    assert_eq!(scratch.array("y.npz", "y"), frames(&[1.0, 3.0]));
    // State that only the file names gives way to arrays that the data has.
    scratch.qcc("compile model.qir --state after=before -o model.qcm");
    scratch.qcc("run model.qcm --data frames -o y.npz");
    assert_eq!(scratch.array("y.npz", "y"), frames(&[10.0, 11.0]));
}

#[test]
fn the_quantized_file_keeps_its_state() {
    let scratch = summer();
    for file in ["small.qcm", "small.onnx"] {
        scratch.qcc(&format!("quantize model.qir --state after=before --calib clips/a.npz -o {file}"));
        assert_eq!(Model::load(scratch.path(file)).unwrap().state(), [("after".into(), "before".into())]);
    }
    scratch.qcc("run small.qcm --data clips/a.npz -o y.npz");
    assert!((scratch.array("y.npz", "y").to_f32()[4] - 6.0).abs() < 0.2);
    let test = "small.qcm --against model.qir --data clips/a.npz --seconds 0";
    assert!(scratch.json(&format!("eval {test}"))["outputs"][0]["sqnr_db"].as_f64().unwrap() > 25.0);
    scratch.qcc(&format!("report {test} -o page.html"));
    scratch.save_arrays("one.npz", [("x", frames(&[1.0]))]);
    assert!(scratch.json("bench small.qcm --input one.npz --seconds 0")["min_ms"].is_number());
}

#[test]
fn a_stream_keeps_named_state_on_every_back_end() {
    let model = Model::from(SUMMER.parse::<qcc::Graph>().unwrap()).with_state([("after", "before")]).unwrap();
    for backend in ["cpu", "reference", "cuda-emulated"] {
        let session = Compiler::new().session(&model, &SessionOptions::default().backend(backend)).unwrap();
        let mut stream = session.stream().unwrap();
        let sums = [[1.0, 5.0], [2.0, 1.0], [3.0, 1.0]].map(|x| stream.run(&[frames(&x)]).unwrap());
        assert_eq!(sums[2], [frames(&[6.0, 7.0])]);
        assert_eq!(stream.state().unwrap(), [("before".into(), frames(&[6.0, 7.0]))]);
    }
}

#[test]
fn axes_of_one_name_may_differ() {
    let scratch = Scratch::new();
    let model = "qir 1
        %a = input : f32[n,6]
        %b = input : f32[n]
        %rest = const : i64[1] = [-1]
        %rows = shape(%b)
        %shape = concat(%rows, %rest)
        %y = reshape(%a, %shape)
        output y = %y";
    scratch.write("model.qir", model);
    let a = Tensor::seeded(qcc::ir::DType::F32, &[2, 6], 1).unwrap();
    scratch.save_arrays("x.npz", [("a", a), ("b", Tensor::vector(vec![0f32; 3]))]);
    scratch.qcc("run model.qir --input x.npz -o y.npz");
    assert_eq!(scratch.array("y.npz", "y").shape(), [3, 4]);
}

#[test]
fn one_scalar_serves_every_frame_of_a_file() {
    let scratch = Scratch::new();
    let text = "qir 1 %x = input : f32[batch,1] %gain = input : f32[] %sum = input : f32[batch,1]
        %scaled = mul(%x, %gain) %next = add(%scaled, %sum) output next = %next";
    scratch.write("m.qir", text);
    let arrays = [("x", Tensor::from_vec(&[3, 1], vec![1f32; 3])), ("gain", Tensor::scalar(2f32))];
    qcc::write_npz(scratch.path("frames.npz"), arrays).unwrap();
    scratch.qcc("run m.qir --data frames.npz --state next=sum -o y.npz");
    assert_eq!(*qcc::read_npz(scratch.path("y.npz")).unwrap()[0].1.to_f32(), [2.0, 4.0, 6.0]);
    assert_mentions(&scratch.qcc("quantize m.qir --calib frames.npz --state next=sum -o q.qir"), &["on 3 samples"]);
}
