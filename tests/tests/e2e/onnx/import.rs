use qcc::ir::{DType, interpret};
use qcc::{Model, Session, Tensor};

use super::file::{File, Message, assert_close, counting, floats, header, int, ints, list, named, node, text};

#[test]
fn operators_give_the_values_that_onnx_defines() {
    let file = |shape| File::of(shape).weight("one", list(&[1])).weight("w", floats(&[2, 2], &[1.0, 2.0, 3.0, 4.0]));
    let check = |file: File, shape: &[usize], expected: &[f32]| {
        let model = file.load();
        let x = [counting(&model.inputs()[0].ty.fixed_shape().unwrap())];
        assert_eq!(interpret(model.graph(), &x).unwrap()[0], floats(shape, expected), "{}", model.graph());
    };
    check(file("2 2").node("y = Gemm x w", &[int("transA", 1), int("transB", 1)]), &[2, 2], &[4.0, 8.0, 7.0, 15.0]);
    check(file("2 2").node("y = Einsum x w", &[text("equation", "ij,kj->k")]), &[2], &[10.0, 22.0]);
    check(file("2 2").node("y = Trilu x", &[int("upper", 0)]), &[2, 2], &[0.0, 0.0, 2.0, 3.0]);
    check(file("2 2").node("y = ReduceSumSquare x one", &[int("keepdims", 0)]), &[2], &[1.0, 13.0]);
    check(
        file("3").node("y = CumSum x z", &[int("reverse", 1)]).weight("z", Tensor::scalar(0i64)),
        &[3],
        &[3.0, 3.0, 2.0],
    );
    check(file("3").node("y i = TopK x one", &[]), &[1], &[2.0]);
    check(file("5").node("a b y = Split x", &[int("num_outputs", 3)]), &[1], &[4.0]);
    check(file("2").node("y = Tile x r", &[]).weight("r", list(&[2])), &[4], &[0.0, 1.0, 0.0, 1.0]);
    check(
        file("3").node("y = Pad x p", &[text("mode", "reflect")]).weight("p", list(&[1, -1])),
        &[3],
        &[1.0, 0.0, 1.0],
    );
    check(
        file("2 2").node("y = GatherND x i", &[]).weight("i", Tensor::from_vec(&[1, 2], vec![-1i64, 0])),
        &[1],
        &[2.0],
    );
    let scatter = file("2 2").node("y = ScatterElements x i w", &[int("axis", 1), text("reduction", "add")]);
    check(scatter.weight("i", Tensor::from_vec(&[2, 2], vec![0i64, 0, 1, 0])), &[2, 2], &[3.0, 1.0, 6.0, 6.0]);
    let shuffle = |mode| file("1 8 1 1").node("y = DepthToSpace x", &[int("blocksize", 2), text("mode", mode)]);
    check(shuffle("DCR"), &[1, 2, 2, 2], &[0.0, 2.0, 4.0, 6.0, 1.0, 3.0, 5.0, 7.0]);
    check(shuffle("CRD"), &[1, 2, 2, 2], &[0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]);
    let resize = file("1 1 2").node("y = Resize x _ s", &[text("mode", "linear")]);
    check(resize.weight("s", floats(&[3], &[1.0, 1.0, 2.0])), &[1, 1, 4], &[0.0, 0.25, 0.75, 1.0]);
    let sample = file("1 1 2 2").node("y = GridSample x g", &[int("align_corners", 1)]);
    check(sample.weight("g", floats(&[1, 1, 2, 2], &[0.0, 1.0, 2.0, -1.0])), &[1, 1, 1, 2], &[2.5, 0.5]);
    let rnn =
        file("2 1 2").node("y = RNN x k k", &[text("direction", "reverse"), named("activations").bytes(9, "Relu")]);
    check(rnn.weight("k", floats(&[1, 2, 2], &[1.0, 0.0, 0.0, 2.0])), &[2, 1, 1, 2], &[2.0, 14.0, 2.0, 6.0]);
}

#[test]
fn a_1d_dilated_grouped_conv_with_an_even_kernel_pads_on_the_stated_side() {
    let conv = |padding, dilation| {
        let attributes = [text("auto_pad", padding), ints("dilations", &[dilation]), int("group", 2)];
        let file = File::of("1 2 3").weight("w", floats(&[2, 1, 2], &[1.0, 10.0, -1.0, 0.0]));
        file.node("y = Conv x w", &attributes).run(&[counting(&[1, 2, 3])]).to_f32().into_owned()
    };
    assert_eq!(conv("SAME_UPPER", 1), [10.0, 21.0, 2.0, -3.0, -4.0, -5.0]);
    assert_eq!(conv("SAME_LOWER", 1), [0.0, 10.0, 21.0, 0.0, -3.0, -4.0]);
    assert_eq!(conv("SAME_UPPER", 2), [10.0, 20.0, 1.0, 0.0, -3.0, -4.0]);
}

#[test]
fn shape_arithmetic_leaves_free_sizes_named() {
    let file = File::of("batch time 6").weight("heads", list(&[-1, 3])).node("s = Shape x", &[int("end", 2)]);
    let model = file.node("t = Concat s heads", &[int("axis", 0)]).node("y = Reshape x t", &[]).load();
    assert_eq!(model.outputs()[0].ty.shape_text(), "[batch,time,2,3]");
    assert_eq!(model.graph().node_count(), 2);
}

#[test]
fn axes_that_are_an_input_are_specialised_on_and_survive_saving() {
    let scratch =
        File::of("2 3").input("axes", DType::I64, "1").node("y = ReduceSum x axes", &[int("keepdims", 0)]).saved();
    for file in ["m.onnx", "copy.qir", "copy.onnx"] {
        Model::load(scratch.path("m.onnx")).unwrap().save(scratch.path(file)).unwrap();
        let session = Session::new(&Model::load(scratch.path(file)).unwrap()).unwrap();
        assert_eq!(*session.run(&[counting(&[2, 3]), list(&[0])]).unwrap()[0].to_f32(), [3.0, 5.0, 7.0]);
        assert_eq!(*session.run(&[counting(&[2, 3]), list(&[-1])]).unwrap()[0].to_f32(), [3.0, 12.0]);
    }
}

#[test]
fn half_precision_is_kept_at_the_edges() {
    let half = |values: &[f32]| Tensor::from_f32(DType::F16, &[2], values).unwrap();
    let file =
        File::default().input("x", DType::F16, "2").port(12, "y", DType::F16, "2").weight("w", half(&[0.5, 3.0]));
    assert_eq!(file.node("y = Mul x w", &[]).run(&[half(&[1.0, 2.0])]), half(&[0.5, 6.0]));
}

#[test]
fn functions_and_branches_with_known_conditions_are_inlined_in_any_node_order() {
    let body = node("b = Concat a a", &[named("axis").bytes(21, "along")]);
    let function = named("Twice").words(4, "a").words(5, "b").bytes(7, body).bytes(10, "local");
    let branch = |name, formula, attributes: &[Message]| {
        named(name).bytes(6, File::default().node(formula, attributes).output(&formula[..1]).graph)
    };
    let branches =
        [branch("then_branch", "t = local.Twice x", &[int("along", 1)]), branch("else_branch", "e = Det x", &[])];
    let file = File { model: Message::default().bytes(25, function), ..File::of("1 2") }.node("y = If c", &branches);
    let file = file.node("c = Equal n two", &[]).node("n = Size x", &[]).weight("two", Tensor::scalar(2i64));
    assert_eq!(file.run(&[counting(&[1, 2])]), floats(&[1, 4], &[0.0, 1.0, 0.0, 1.0]));
}

#[test]
fn a_refusal_lists_everything_at_once_and_its_cut_works() {
    let file = File::of("2").node("scores = Neg x", &[]).node("a = TfIdfVectorizer scores", &[]);
    let file = file.node("b = Abs x", &[int("sideways", 1)]).node("c = vendor.Fancy a b", &[]).node("y = Relu c", &[]);
    file.is_refused(&[
        "m.onnx",
        "TfIdfVectorizer",
        "vendor.Fancy",
        "Abs with the attribute `sideways`",
        "--cut-at scores",
    ]);
    let scratch = file.saved();
    scratch.save_arrays("x.npz", [("x", counting(&[2]))]);
    scratch.qcc("run m.onnx --cut-at scores --input x.npz -o y.npz");
    assert_eq!(*scratch.array("y.npz", "scores").to_f32(), [0.0, -1.0]);
    scratch.refuses("inspect m.onnx --cut-at score", &["no tensor `score`", "`scores`"]);
}

#[test]
fn a_cut_that_would_lose_most_of_the_weights_is_not_suggested() {
    let hint = |[before, after]: [usize; 2]| {
        let file = File::of("1").weight("a", counting(&[before])).weight("b", counting(&[after, 1]));
        let file = file.node("s = Add x a", &[]).node("t = vendor.Fancy s", &[]).node("y = Add t b", &[]);
        file.saved().expect(1, "inspect m.onnx").1
    };
    assert!(hint([8, 2]).contains("--cut-at s") && !hint([2, 8]).contains("--cut-at"));
}

fn with_external_weights(location: &str, offset: &str) -> File {
    let entry = |key, value| named(key).bytes(2, value);
    let weights =
        header("w", DType::F32, &[2]).bytes(13, entry("location", location)).bytes(13, entry("offset", offset));
    File::of("2").input("w", DType::F32, "2").with(5, weights.int(14, 1)).node("y = Add x w", &[])
}

#[test]
fn external_weights_load_even_past_2_gib_and_when_listed_as_inputs() {
    use std::io::{Seek, SeekFrom, Write};
    for offset in [3, 1 << 31] {
        let scratch = with_external_weights("w.bin", &offset.to_string()).saved();
        let mut sparse = std::fs::File::create(scratch.path("w.bin")).unwrap();
        sparse.seek(SeekFrom::Start(offset)).unwrap();
        sparse.write_all(floats(&[2], &[5.0, 7.0]).bytes()).unwrap();
        let model = Model::load(scratch.path("m.onnx")).unwrap();
        assert_eq!(*interpret(model.graph(), &[counting(&[2])]).unwrap()[0].to_f32(), [5.0, 8.0]);
    }
}

#[test]
fn weights_outside_the_folder_missing_or_short_are_refused() {
    let scratch = crate::support::Scratch::new();
    scratch.write("outside.bin", [0; 8]);
    scratch.write("model/short.bin", [0; 7]);
    let mut cases = vec![
        ("../outside.bin".to_owned(), "outside the model's folder"),
        (scratch.path("outside.bin").display().to_string(), "outside the model's folder"),
        ("absent.bin".into(), "not there"),
        ("short.bin".into(), "truncated"),
    ];
    #[cfg(unix)]
    std::os::unix::fs::symlink("../outside.bin", scratch.path("model/link.bin")).unwrap();
    cases.extend(cfg!(unix).then(|| ("link.bin".into(), "outside the model's folder")));
    for (location, cause) in cases {
        scratch.write("model/m.onnx", with_external_weights(&location, "0").bytes());
        scratch.refuses("inspect model/m.onnx", &["`w`", &location, cause]);
    }
}

#[test]
fn a_free_length_keeps_its_name_past_a_table_of_positions() {
    let positions = |rows: usize| {
        File::of("batch length 2")
            .weight("zero", list(&[0]))
            .weight("ids", Tensor::vector((0..rows as i64).rev().collect()))
            .weight("table", counting(&[rows, 2]))
            .node("end = Shape x", &[int("start", 1), int("end", 2)])
            .node("first = Slice ids zero end", &[])
            .node("rows = Gather table first", &[])
    };
    let added = positions(3).node("y = Add x rows", &[]);
    assert_eq!(added.load().outputs()[0].ty.shape_text(), "[batch,length,2]");
    assert_eq!(added.run(&[counting(&[1, 2, 2])]), floats(&[1, 2, 2], &[4.0, 6.0, 4.0, 6.0]));
    assert!(interpret(added.load().graph(), &[counting(&[1, 4, 2])]).is_err());
    // A slice may stop at the table's end where nothing needs all of it.
    assert_eq!(positions(3).node("y = Neg rows", &[]).run(&[counting(&[1, 4, 2])]).shape(), [3, 2]);
    assert_eq!(positions(1).node("y = Add x rows", &[]).run(&[counting(&[1, 4, 2])]).shape(), [1, 4, 2]);
}

#[test]
fn sequences_of_a_known_length_are_followed_and_others_refused() {
    let file = File::of("n 5").weight("two", Tensor::scalar(2i64)).weight("last", Tensor::scalar(-1i64));
    let file = file.weight("first", Tensor::scalar(0i64)).node("parts = SplitToSequence x two", &[int("axis", 1)]);
    let file = file.node("tail = SequenceAt parts last", &[]).node("rest = SequenceErase parts", &[]);
    let file = file
        .node("turned = SequenceInsert rest tail first", &[])
        .node("columns = SplitToSequence x", &[int("axis", 1), int("keepdims", 0)]);
    let run = |formula, attributes: &[Message]| file.clone().node(formula, attributes).run(&[counting(&[1, 5])]);
    assert_eq!(*run("y = ConcatFromSequence turned", &[int("axis", 1)]).to_f32(), [4.0, 0.0, 1.0, 2.0, 3.0]);
    assert_eq!(run("y = ConcatFromSequence columns", &[int("axis", 0), int("new_axis", 1)]), counting(&[5, 1]));
    assert_eq!(run("y = SequenceLength turned", &[]).to_i64(), [3]);
    file.clone().node("y = Identity parts", &[]).is_refused(&["an output that is a sequence"]);
    file.clone().node("y = Neg parts", &[]).is_refused(&["Neg with a sequence as an input"]);
    file.clone().node("y = SequenceAt rest two", &[]).is_refused(&["no position 2 among 2"]);
    file.node("rows = SplitToSequence x", &[]).node("y = SequenceAt rows first", &[]).is_refused(&["a free size"]);
}

#[test]
fn a_fourier_transform_has_the_known_values_and_its_inverse_undoes_it() {
    let x = [counting(&[1, 4, 1])];
    let spectrum = floats(&[1, 4, 2], &[6.0, 0.0, -2.0, 2.0, -2.0, 0.0, -2.0, -2.0]);
    let file = File::of("n 4 1").node("all = DFT x", &[]).node("half = DFT x", &[int("onesided", 1)]);
    assert_close(&file.clone().node("y = Identity all", &[]).run(&x), &spectrum);
    let complex = floats(&[1, 4, 2], &[0.0, 0.0, 1.0, 0.0, 2.0, 0.0, 3.0, 0.0]);
    assert_close(&file.clone().node("y = DFT all", &[int("inverse", 1)]).run(&x), &complex);
    assert_close(&file.clone().node("y = DFT half", &[int("inverse", 1), int("onesided", 1)]).run(&x), &x[0]);
    let shortened = file.weight("two", Tensor::scalar(2i64)).node("y = DFT x two", &[]).run(&x);
    assert_close(&shortened, &floats(&[1, 2, 2], &[1.0, 0.0, -1.0, 0.0]));
}
