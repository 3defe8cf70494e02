//! What a node means where it stands: in its operator set, its function or its branch, and with the user's flags.

use qcc::ir::{DType, interpret};
use qcc::{Model, Tensor};

use super::file::{File, Message, assert_close, counting, float_list, floats, int, ints, list, named, node, text};

#[test]
fn a_function_is_read_in_its_own_operator_set() {
    // Before set 13, a softmax takes all the axes from the second on together.
    for (version, share) in [(11, 0.25), (18, 0.5)] {
        let function = named("Head").words(4, "a").words(5, "b").bytes(7, node("b = Softmax a", &[]));
        let function = function.bytes(9, Message::default().int(2, version)).bytes(10, "local");
        let mut file = File::of("1 2 2").node("y = local.Head x", &[]);
        file.model = file.model.bytes(25, function);
        file.opset = named("local").int(2, 1);
        assert_eq!(*file.run(&[floats(&[1, 2, 2], &[0.0; 4])]).to_f32(), [share; 4]);
    }
}

#[test]
fn operator_set_6_lines_operands_up_with_channels() {
    let file = || File::of("1 2 2").weight("w", floats(&[2], &[10.0, 100.0]));
    let x = [floats(&[1, 2, 2], &[-1.0; 4])];
    assert_eq!(*file().node("y = PRelu x w", &[]).run(&x).to_f32(), [-10.0, -100.0, -10.0, -100.0]);
    assert_eq!(*file().in_opset(6).node("y = PRelu x w", &[]).run(&x).to_f32(), [-10.0, -10.0, -100.0, -100.0]);
    let add = |attributes: &[Message]| file().in_opset(6).node("y = Add x w", attributes).run(&x);
    assert_eq!(*add(&[int("broadcast", 1), int("axis", 1)]).to_f32(), [9.0, 9.0, 99.0, 99.0]);
    assert_eq!(*add(&[int("broadcast", 1)]).to_f32(), [9.0, 99.0, 9.0, 99.0]);
    assert_eq!(file().in_opset(4).node("y = Reshape x", &[ints("shape", &[0, -1])]).run(&x).shape(), [1, 4]);
}

#[test]
fn a_resize_of_set_10_rounds_up_only_along_an_axis_that_shrinks() {
    let resized = |scales: [f32; 2]| {
        let file = File::of("1 1 2 4").in_opset(10).weight("s", floats(&[4], &[1.0, 1.0, scales[0], scales[1]]));
        file.node("y = Resize x s", &[text("mode", "nearest")]).run(&[counting(&[1, 1, 2, 4])])
    };
    assert_eq!(*resized([0.6, 0.6]).to_f32(), [0.0, 2.0]);
    assert_eq!(*resized([1.5, 0.6]).to_f32(), [0.0, 2.0, 0.0, 2.0, 4.0, 6.0]);
}

#[test]
fn a_resize_may_size_one_axis_and_leave_the_other_free() {
    let file = File::of("1 1 h w").weight("s", list(&[2])).node("y = Resize x _ _ s", &[ints("axes", &[2])]);
    assert_eq!(file.run(&[counting(&[1, 1, 1, 3])]), floats(&[1, 1, 2, 3], &[0.0, 1.0, 2.0, 0.0, 1.0, 2.0]));
}

#[test]
fn gates_take_their_slopes_in_order_and_keep_them_in_a_written_file() {
    let lstm = |slopes: &[f32]| {
        let functions = named("activations").words(9, "HardSigmoid Softsign HardSigmoid");
        let file =
            File::of("1 1 1").weight("w", floats(&[1, 4, 1], &[1.0; 4])).weight("r", floats(&[1, 4, 1], &[0.0; 4]));
        file.node("y = LSTM x w r", &[functions, float_list("activation_alpha", slopes)])
    };
    let x = [floats(&[1, 1, 1], &[1.5])];
    let expected = floats(&[1, 1, 1, 1], &[0.75 * (0.2 * (0.75 * 0.6) + 0.5)]);
    let file = lstm(&[1.0 / 6.0, 0.2]);
    assert_close(&file.run(&x), &expected);
    let scratch = file.saved();
    scratch.qcc("opt m.onnx -o again.onnx");
    assert_close(&interpret(Model::load(scratch.path("again.onnx")).unwrap().graph(), &x).unwrap()[0], &expected);
    lstm(&[0.3]).is_refused(&["a hard sigmoid of slope 0.3"]);
}

fn branch(name: &str, body: File) -> Message {
    named(name).bytes(6, body.graph)
}

#[test]
fn a_branch_has_names_of_its_own() {
    let adding = |name, value| {
        branch(name, File::default().weight("c", floats(&[], &[value])).node("sum = Add x c", &[]).output("sum"))
    };
    let file = File::of("1").weight("t", Tensor::from_i64(DType::Bool, &[], &[1]).unwrap());
    let file = file.weight("c", floats(&[], &[1000.0])).node("before = Add x c", &[]);
    let file = file.node("a = If t", &[adding("then_branch", 1.0), adding("else_branch", 2.0)]);
    let file = file.node("b = If t", &[adding("then_branch", 10.0), adding("else_branch", 20.0)]);
    let file = file.node("sum = Add b c", &[]).node("y = Concat before a b sum", &[int("axis", 0)]);
    assert_eq!(*file.run(&[floats(&[1], &[0.0])]).to_f32(), [1000.0, 1.0, 10.0, 1010.0]);
}

#[test]
fn a_given_shape_or_value_decides_a_branch() {
    let branches = [
        branch("then_branch", File::default().node("t = Neg x", &[]).output("t")),
        branch("else_branch", File::default().node("e = Abs x", &[]).output("e")),
    ];
    let file = File::of("n").input("rate", DType::I64, "").weight("eight", Tensor::scalar(8i64));
    let file = file.node("size = Size x", &[]).node("all = Mul size rate", &[]).node("c = Equal all eight", &[]);
    let scratch = file.node("y = If c", &branches).saved();
    scratch.save_arrays("x.npz", [("x", floats(&[2], &[1.0, -2.0]))]);
    let run = |flags: &str| format!("run m.onnx --input x.npz -o y.npz {flags}");
    for (flags, expected) in [("--shape x=2 --fix rate=4", [-1.0, 2.0]), ("--shape n=2 --fix rate=5", [1.0, 2.0])] {
        scratch.qcc(&run(flags));
        assert_eq!(*scratch.array("y.npz", "y").to_f32(), expected);
    }
    scratch.refuses(&run("--shape x=2"), &["no array is named `rate`"]);
    scratch.refuses(&run("--fix rate=4.5"), &["input `rate`", "does not fit"]);
    scratch.refuses(&run("--fix rate=4,5"), &["input `rate`", "2 numbers do not fill"]);
    scratch.refuses(&run("--fix rat=4"), &["no input `rat`", "`rate`"]);
}

#[test]
fn an_input_of_any_format_can_be_given_a_value() {
    let scratch = File::of("3").input("gain", DType::F32, "n").node("y = Mul x gain", &[]).saved();
    scratch.save_arrays("x.npz", [("x", floats(&[3], &[1.0, 2.0, 3.0]))]);
    scratch.qcc("opt m.onnx -o m.qir");
    for (flags, expected) in
        [("m.qir --fix gain=-2", [-2.0, -4.0, -6.0]), ("m.onnx --fix gain=[1,0.5,0]", [1.0, 1.0, 0.0])]
    {
        scratch.qcc(&format!("run {flags} --input x.npz -o y.npz"));
        assert_eq!(*scratch.array("y.npz", "y").to_f32(), expected);
    }
}

#[test]
fn one_flag_serves_a_model_and_the_file_that_was_made_from_it() {
    let scratch = File::of("n 3").input("gain", DType::F32, "").node("y = Mul x gain", &[]).saved();
    scratch.save_arrays("x.npz", [("x", counting(&[4, 3]))]);
    for made in ["made.qir", "made.onnx"] {
        scratch.qcc(&format!("opt m.onnx --fix gain=2 -o {made}"));
        let eval = format!("eval {made} --against m.onnx --data x.npz --seconds 0 --min-sqnr 90");
        scratch.qcc(&format!("{eval} --fix gain=2.0"));
        scratch.refuses(&format!("{eval} --fix gain=3"), &[made, "was made with gain=2"]);
    }
}

#[test]
fn bfloat16_is_computed_in_float_and_refused_as_an_output() {
    let x = [floats(&[2], &[1.0, -2.5])];
    assert_eq!(File::of("2").node("h = Cast x", &[int("to", 16)]).node("y = Cast h", &[int("to", 1)]).run(&x), x[0]);
    let port = named("y").bytes(2, Message::default().bytes(1, Message::default().int(1, 16)));
    let file = File::default().input("x", DType::F32, "2").with(12, port);
    file.node("y = Cast x", &[int("to", 16)]).is_refused(&["an output of the element type bfloat16"]);
}
