//! `If`, `Loop` and `Scan`, and the operators that pick by value or by chance.

use qcc::ir::{DType, interpret};
use qcc::{Model, Session, Tensor};

use super::file::{File, Message, assert_close, counting, float, floats, int, ints, list, named};

fn body(name: &str, inputs: &str, nodes: File, outputs: &str) -> Message {
    let with_inputs = inputs.split_whitespace().fold(nodes, |file, input| file.with(11, named(input)));
    named(name).bytes(6, outputs.split_whitespace().fold(with_inputs, File::output).graph)
}

fn nodes(formulas: &[&str]) -> File {
    formulas.iter().fold(File::default(), |file, formula| file.node(formula, &[]))
}

fn truth(holds: bool) -> Tensor {
    Tensor::from_i64(DType::Bool, &[], &[holds.into()]).unwrap()
}

/// The outputs, on which the reference, the CPU, and the file that qcc writes from this one all agree.
#[track_caller]
fn outputs(file: &File, inputs: &[Tensor]) -> Vec<Tensor> {
    let (scratch, model) = (file.saved(), file.load());
    let expected = interpret(model.graph(), inputs).unwrap();
    model.save(scratch.path("again.onnx")).unwrap();
    for model in [model, Model::load(scratch.path("again.onnx")).unwrap()] {
        let found = Session::new(&model).unwrap().run(inputs).unwrap();
        found.iter().zip(&expected).for_each(|(found, expected)| assert_close(found, expected));
    }
    expected
}

#[test]
fn a_branch_inside_a_branch_reads_the_names_around_both() {
    let inner =
        [body("then_branch", "", nodes(&["t = Mul x doubled"]), "t"), body("else_branch", "", File::default(), "x")];
    let outer = [
        body("then_branch", "", nodes(&["doubled = Add x x"]).node("t = If d", &inner), "t"),
        body("else_branch", "", File::default().weight("t", floats(&[1], &[7.0])), "t"),
    ];
    let file = File::of("2").input("c", DType::Bool, "").input("d", DType::Bool, "").node("y = If c", &outer);
    for (c, d, expected) in [(true, true, &[2.0, 18.0][..]), (true, false, &[1.0, 3.0]), (false, true, &[7.0])] {
        assert_eq!(*outputs(&file, &[floats(&[2], &[1.0, 3.0]), truth(c), truth(d)])[0].to_f32(), *expected);
    }
}

#[test]
fn a_squeeze_of_a_free_axis_is_taken_and_checked() {
    let branches =
        [body("then_branch", "", nodes(&["t = Squeeze x one"]), "t"), body("else_branch", "", File::default(), "x")];
    let file = File::of("2 n").weight("one", list(&[1])).node("n = Shape x", &[int("start", 1)]);
    let file = file.node("c = Equal n one", &[]).node("y = If c", &branches);
    assert_eq!(outputs(&file, &[counting(&[2, 1])])[0], counting(&[2]));
    assert!(Session::new(&file.load()).unwrap().run(&[counting(&[2, 3])]).is_err());

    let stated = File::default().input("x", DType::F32, "2 n").port(12, "y", DType::F32, "2 n");
    let stated = stated.weight("one", list(&[1])).node("n = Shape x", &[int("start", 1)]);
    let stated = stated.node("c = Equal n one", &[]).node("y = If c", &branches);
    assert_eq!(outputs(&stated, &[counting(&[2, 3])])[0], counting(&[2, 3]));
    let error = Session::new(&stated.load()).unwrap().run(&[counting(&[2, 1])]).unwrap_err();
    assert!(error.to_string().contains("another rank"), "{error}");
}

#[test]
fn a_given_shape_need_only_suit_the_branch_that_runs() {
    let branches =
        [body("then_branch", "", nodes(&["t = Reshape x two"]), "t"), body("else_branch", "", File::default(), "x")];
    let scratch =
        File::of("n").input("c", DType::Bool, "").weight("two", list(&[2])).node("y = If c", &branches).saved();
    for (name, c) in [("else.npz", false), ("then.npz", true)] {
        scratch.save_arrays(name, [("x", counting(&[3])), ("c", truth(c))]);
    }
    scratch.qcc("run m.onnx --shape n=3 --input else.npz -o y.npz");
    assert_eq!(scratch.array("y.npz", "y"), counting(&[3]));
    scratch.refuses("run m.onnx --shape n=3 --input then.npz -o y.npz", &["do not suit", "`t`"]);
}

#[test]
fn a_loop_grows_what_it_carries_until_its_condition_fails() {
    let step = File::default().node("longer = Concat list x", &[int("axis", 0)]);
    let step = step.node("total = ReduceSum longer", &[int("keepdims", 0)]).node("more = Less total bound", &[]);
    let file = File::of("1").output("totals").weight("bound", floats(&[], &[7.0])).weight("yes", truth(true));
    let file = file.node("y totals = Loop _ yes x", &[body("body", "i c list", step, "more longer total")]);
    let found = outputs(&file, &[floats(&[1], &[2.0])]);
    assert_eq!(found, [floats(&[4], &[2.0; 4]), floats(&[3], &[4.0, 6.0, 8.0])]);
}

#[test]
fn a_list_that_a_loop_appends_to_can_be_joined_indexed_and_counted() {
    let step = nodes(&["row = Gather x i", "longer = SequenceInsert list row"]);
    let file = File::of("3 2").output("last").output("length").input("n", DType::I64, "");
    let file = file.weight("end", Tensor::scalar(-1i64)).node("empty = SequenceEmpty", &[]);
    let file = file.node("rows = Loop n _ empty", &[body("body", "i c list", step, "c longer")]);
    let file = file.node("last = SequenceAt rows end", &[]).node("length = SequenceLength rows", &[]);
    let inputs = [counting(&[3, 2]), Tensor::scalar(2i64)];
    let joined = outputs(&file.clone().node("y = ConcatFromSequence rows", &[int("axis", 0)]), &inputs);
    assert_eq!(joined, [counting(&[4]), floats(&[2], &[2.0, 3.0]), Tensor::scalar(2i64)]);
    let stacked = file.node("y = ConcatFromSequence rows", &[int("axis", 1), int("new_axis", 1)]);
    assert_eq!(outputs(&stacked, &inputs)[0], floats(&[2, 2], &[0.0, 2.0, 1.0, 3.0]));
}

#[test]
fn a_scan_follows_its_axes_and_directions() {
    let scan = |settings: &[Message]| {
        let step = body("body", "sum column", nodes(&["next = Add sum column"]), "next next");
        let file = File::of("2 n").weight("zeros", floats(&[2], &[0.0; 2]));
        let attributes = [&[step, int("num_scan_inputs", 1), ints("scan_input_axes", &[1])], settings].concat();
        outputs(&file.node("total y = Scan zeros x", &attributes), &[counting(&[2, 3])]).remove(0)
    };
    assert_eq!(scan(&[]), floats(&[3, 2], &[0.0, 3.0, 1.0, 7.0, 3.0, 12.0]));
    let backwards =
        [ints("scan_input_directions", &[1]), ints("scan_output_directions", &[1]), ints("scan_output_axes", &[-1])];
    assert_eq!(scan(&backwards), floats(&[2, 3], &[3.0, 3.0, 2.0, 12.0, 9.0, 5.0]));
}

#[test]
fn what_a_body_lacks_and_bodies_nested_too_deep_are_refused() {
    let around = |inner: File| {
        let branches = [body("then_branch", "", inner, "y"), body("else_branch", "", File::default(), "x")];
        File::default().node("y = If c", &branches)
    };
    let model = |inner: File| {
        let file = File::of("1").input("c", DType::Bool, "");
        File { graph: Message([file.graph.0.clone(), inner.graph.0].concat()), ..file }
    };
    model(around(nodes(&["y = vendor.Fancy x"]))).is_refused(&["vendor.Fancy"]);
    let nested = |depth| model((0..depth).fold(nodes(&["y = Neg x"]), |inner, _| around(inner)));
    assert_eq!(nested(16).run(&[counting(&[1]), truth(true)]), floats(&[1], &[-0.0]));
    nested(17).is_refused(&["limit of 16"]);
}

#[test]
fn operators_that_pick_by_value_survive_a_written_file() {
    let file = File::of("2 3").weight("one", floats(&[], &[1.5])).node("c = Greater x one", &[]);
    let x = [floats(&[2, 3], &[2.0, 0.0, 2.0, 1.0, 5.0, 3.0])];
    let one = |file: File| outputs(&file, &x).remove(0);
    assert_eq!(one(file.clone().node("y = NonZero c", &[])).to_i64(), [0, 0, 1, 1, 0, 2, 1, 2]);
    let flat = file.weight("all", list(&[-1])).node("mask = Reshape c all", &[]);
    assert_eq!(*one(flat.clone().node("y = Compress x mask", &[])).to_f32(), [2.0, 2.0, 5.0, 3.0]);
    assert_eq!(*one(flat.clone().node("y = Compress x mask", &[int("axis", 1)])).to_f32(), [2.0, 2.0, 1.0, 3.0]);
    assert_eq!(*one(flat.clone().node("y = Unique x", &[int("sorted", 0)])).to_f32(), [2.0, 0.0, 1.0, 5.0, 3.0]);
    let counted = flat.node("ones = Cast mask", &[int("to", 7)]).node("k = ReduceSum ones", &[]);
    let best = counted.node("list = Reshape x all", &[]).node("y places = TopK list k", &[]);
    assert_eq!(*one(best).to_f32(), [5.0, 3.0, 2.0, 2.0]);
}

#[test]
fn a_detector_keeps_its_suppression_and_its_regions_in_a_written_file() {
    let file = File::of("1 2 4 4").output("picks").weight("most", list(&[9])).weight("overlap", floats(&[1], &[0.5]));
    let file = file.weight("boxes", floats(&[1, 3, 4], &[1.0, 1.0, 3.0, 3.0, 1.0, 1.0, 3.0, 3.5, 0.5, 0.5, 1.5, 1.5]));
    let file =
        file.input("scores", DType::F32, "1 1 3").node("picks = NonMaxSuppression boxes scores most overlap", &[]);
    let file = file.weight("first", Tensor::scalar(0i64)).weight("third", Tensor::scalar(2i64));
    let file = file.node("images = Gather picks first", &[int("axis", 1)]);
    let file = file.node("rows = Gather picks third", &[int("axis", 1)]).node("all = Gather boxes first", &[]);
    let file = file.node("regions = Gather all rows", &[]).node("y = RoiAlign x regions images", &[]);
    let found = outputs(&file, &[counting(&[1, 2, 4, 4]), floats(&[1, 1, 3], &[0.9, 0.8, 0.7])]);
    assert_eq!(found[1].to_i64(), [0, 0, 0, 0, 0, 2]);
    assert_close(&found[0], &floats(&[2, 2, 1, 1], &[7.5, 23.5, 2.5, 18.5]));
}

#[test]
fn random_nodes_differ_from_each_other_and_from_step_to_step_but_not_from_run_to_run() {
    let file = File::of("n").output("z").node("y = RandomUniformLike x", &[float("low", 2.0), float("high", 3.0)]);
    let file = file.node("z = RandomUniformLike x", &[float("low", 2.0), float("high", 3.0)]);
    let found = outputs(&file, &[counting(&[100])]);
    assert!(found[0].to_f32().iter().all(|x| (2.0..3.0).contains(x)));
    assert_ne!(found[0], found[1]);

    let step = File::default().node("noise = RandomNormal", &[ints("shape", &[4])]);
    let file =
        File::of("").weight("n", Tensor::scalar(2i64)).node("y = Loop n _", &[body("body", "i c", step, "c noise")]);
    let steps = outputs(&file, &[counting(&[])]).remove(0).to_f64();
    assert_ne!(steps[..4], steps[4..]);
}

#[test]
fn draws_follow_their_chances() {
    let logits = floats(&[1, 3], &[0.1f32.ln(), f32::NEG_INFINITY, 0.9f32.ln()]);
    let draws = File::of("1 3").node("y = Multinomial x", &[int("sample_size", 2000)]).run(&[logits]).to_i64();
    let count = |class| draws.iter().filter(|&&draw| draw == class).count();
    assert!((150..250).contains(&count(0)) && count(0) + count(2) == 2000);
    let coins = File::of("2000").node("y = Bernoulli x", &[]).run(&[floats(&[2000], &[0.25; 2000])]);
    assert!((430.0..570.0).contains(&coins.to_f64().iter().sum::<f64>()));
}

#[test]
fn a_pad_that_sizes_decide_runs_on_a_kernel() {
    let file = File::of("n").node("n = Shape x", &[]).node("pads = Concat n n", &[int("axis", 0)]);
    let scratch = file.node("y = Pad x pads", &[]).saved();
    scratch.save_arrays("x.npz", [("x", floats(&[2], &[1.0, 2.0]))]);
    let (_, warnings) = scratch.expect(0, "run m.onnx --input x.npz -o y.npz");
    assert_eq!(*scratch.array("y.npz", "y").to_f32(), [0.0, 0.0, 1.0, 2.0, 0.0, 0.0]);
    assert!(!warnings.contains("reference"), "{warnings}");
}

#[test]
fn an_affine_grid_places_each_pixel() {
    let grid = |aligns| {
        let file = File::of("1 2 3").weight("size", list(&[1, 1, 1, 2]));
        let shift = floats(&[1, 2, 3], &[2.0, 0.0, 0.5, 0.0, 1.0, 0.0]);
        file.node("y = AffineGrid x size", &[int("align_corners", aligns)]).run(&[shift])
    };
    assert_eq!(grid(0), floats(&[1, 1, 2, 2], &[-0.5, 0.0, 1.5, 0.0]));
    assert_eq!(grid(1), floats(&[1, 1, 2, 2], &[-1.5, -1.0, 2.5, -1.0]));
}
