//! Subgraphs, resource variables, and the ends of detectors.

use qcc::ir::DType::{Bool, F32, I32, I64};
use qcc::ir::interpret;
use qcc::{Model, Session, Tensor};

use super::file::Item::{Int, Text};
use super::file::{File, SLICE};
use crate::support::Scratch;

const ADD: i32 = 0;
const MUL: i32 = 18;
const LESS: i32 = 58;
const WHERE: i32 = 109;
const IF: i32 = 118;
const WHILE: i32 = 119;
const NON_MAX_SUPPRESSION_V4: i32 = 120;
const CALL_ONCE: i32 = 129;
const VAR_HANDLE: i32 = 142;
const READ_VARIABLE: i32 = 143;
const ASSIGN_VARIABLE: i32 = 144;
const DYNAMIC_UPDATE_SLICE: i32 = 151;

fn saved(file: File) -> Scratch {
    let scratch = Scratch::new();
    scratch.write("m.tflite", file.bytes());
    scratch
}

fn load(file: File) -> Model {
    Model::load(saved(file).path("m.tflite")).unwrap()
}

/// The outputs as lists, on which the reference and the CPU agree.
fn run(model: &Model, inputs: &[Tensor]) -> Vec<Vec<f64>> {
    let outputs = interpret(model.graph(), inputs).unwrap();
    assert_eq!(Session::new(model).unwrap().run(inputs).unwrap(), outputs);
    outputs.iter().map(Tensor::to_f64).collect()
}

fn floats(values: &[f32]) -> Tensor {
    Tensor::vector(values.to_vec())
}

fn truth(holds: bool) -> Tensor {
    Tensor::from_i64(Bool, &[1], &[holds.into()]).unwrap()
}

#[test]
fn a_while_loop_reads_and_writes_at_its_counter() {
    let mut file = File::default();
    let inputs = |file: &mut File| [file.input("i", I32, &[1]), file.input("y", F32, &[3]), file.input("x", F32, &[3])];
    let ([i, ..], three, more) = (inputs(&mut file), file.ints(&[3]), file.output("more", Bool));
    file.operator(LESS, &[i, three], more, vec![]);
    let condition = file.end_subgraph();

    let ([i, y, x], one) = (inputs(&mut file), file.ints(&[1]));
    let (next_i, next_y) = (file.output("next_i", I32), file.output("next_y", F32));
    let (item, square) = (file.tensor("item", F32, &[1]), file.tensor("square", F32, &[1]));
    file.hand_on(x);
    file.operator(SLICE, &[x, i, one], item, vec![]);
    file.operator(MUL, &[item, item], square, vec![]);
    file.operator(DYNAMIC_UPDATE_SLICE, &[y, square, i], next_y, vec![]);
    file.operator(ADD, &[i, one], next_i, vec![]);
    let body = file.end_subgraph();

    let first = [file.input("i", I32, &[1]), file.constant(floats(&[0.0; 3])), file.input("x", F32, &[3])];
    let last = [file.tensor("end", I32, &[1]), file.output("y", F32), file.tensor("same", F32, &[3])];
    file.operator_with(WHILE, &first, &last, vec![(0, Int(condition)), (1, Int(body))]);
    let model = load(file);
    assert_eq!(model.outputs()[0].ty.summary(), "f32[3]");
    for (start, expected) in [(0, [4.0, 9.0, 16.0]), (2, [0.0, 0.0, 16.0]), (3, [0.0; 3])] {
        assert_eq!(run(&model, &[Tensor::vector(vec![start]), floats(&[2.0, 3.0, 4.0])]), [expected]);
    }
}

fn variable(file: &mut File, name: &str) -> i32 {
    let handle = file.tensor("handle", I32, &[]);
    file.operator(VAR_HANDLE, &[], handle, vec![(1, Text(name.into()))]);
    handle
}

fn read(file: &mut File, handle: i32) -> i32 {
    let value = file.tensor("read", F32, &[1]);
    file.operator(READ_VARIABLE, &[handle], value, vec![]);
    value
}

/// Where `adds`, it adds `x` times the variable `gain` to the variable `total`, which starts at `first`. It gives that.
fn accumulator(first: f32) -> Model {
    let mut file = File::default();
    for (name, value) in [("total", first), ("gain", 2.0)] {
        let operands = [variable(&mut file, name), file.constant(floats(&[value]))];
        file.operator_with(ASSIGN_VARIABLE, &operands, &[], vec![]);
    }
    let start = file.end_subgraph();

    let (x, total, gain) = (file.input("x", F32, &[1]), file.input("total", I32, &[]), variable(&mut file, "gain"));
    let (before, gain) = (read(&mut file, total), read(&mut file, gain));
    let (scaled, sum) = (file.tensor("scaled", F32, &[1]), file.tensor("sum", F32, &[1]));
    file.operator(MUL, &[x, gain], scaled, vec![]);
    file.operator(ADD, &[before, scaled], sum, vec![]);
    file.operator_with(ASSIGN_VARIABLE, &[total, sum], &[], vec![]);
    let then = file.end_subgraph();
    file.input("x", F32, &[1]);
    file.input("total", I32, &[]);
    let otherwise = file.end_subgraph();

    file.operator_with(CALL_ONCE, &[], &[], vec![(0, Int(start))]);
    let operands = [file.input("adds", Bool, &[1]), file.input("x", F32, &[1]), variable(&mut file, "total")];
    file.operator_with(IF, &operands, &[], vec![(0, Int(then)), (1, Int(otherwise))]);
    let y = file.output("y", F32);
    file.operator(READ_VARIABLE, &[operands[2]], y, vec![]);
    load(file)
}

#[test]
fn a_variable_that_changes_becomes_state_and_any_other_a_constant() {
    let model = accumulator(0.0);
    assert_eq!(model.graph().metadata()["state"], r#"[["total.next","total"]]"#);
    assert_eq!(run(&model, &[truth(true), floats(&[3.0]), floats(&[10.0])]), [[16.0]; 2]);
    assert_eq!(run(&model, &[truth(false), floats(&[3.0]), floats(&[10.0])]), [[10.0]; 2]);
}

#[test]
fn state_of_zeros_starts_a_variable_at_its_first_value() {
    let model = accumulator(5.0);
    assert_eq!(model.graph().metadata()["state"], r#"[["total.next","total"],["has_run.next","has_run"]]"#);
    assert_eq!(run(&model, &[truth(true), floats(&[3.0]), floats(&[0.0]), truth(false)]), [[11.0], [11.0], [1.0]]);
    assert_eq!(run(&model, &[truth(true), floats(&[3.0]), floats(&[11.0]), truth(true)])[0], [17.0]);
}

#[test]
fn a_subgraph_that_calls_itself_or_is_missing_is_refused() {
    for (callee, phrase) in [(1, "call themselves"), (5, "subgraph 5 of 2")] {
        let mut file = File::default();
        for is_last in [false, true] {
            let (c, y) = (file.input("c", Bool, &[1]), file.output("y", Bool));
            file.operator(IF, &[c, c], y, vec![(0, Int(callee)), (1, Int(callee))]);
            if !is_last {
                file.end_subgraph();
            }
        }
        saved(file).refuses("inspect m.tflite", &[phrase]);
    }
}

#[test]
fn where_gives_a_row_for_each_place() {
    let mut file = File::default();
    let (x, y) = (file.input("x", F32, &[2, 2]), file.output("y", I64));
    file.operator(WHERE, &[x], y, vec![]);
    assert_eq!(run(&load(file), &[Tensor::from_vec(&[2, 2], vec![0.0f32, 3.0, 0.0, 1.0])]), [[0.0, 1.0, 1.0, 1.0]]);
}

#[test]
fn suppression_drops_a_box_at_its_bound_and_fills_its_list_with_zeros() {
    let mut file = File::default();
    let boxes = vec![0.0f32, 0.0, 1.0, 1.0, 0.0, 0.0, 1.0, 2.0, 5.0, 5.0, 6.0, 6.0];
    let mut operands = vec![file.constant(Tensor::from_vec(&[3, 4], boxes)), file.input("scores", F32, &[3])];
    operands.extend([Tensor::scalar(4), Tensor::scalar(0.5f32), Tensor::scalar(0.0f32)].map(|x| file.constant(x)));
    let results = [file.output("picks", I32), file.output("count", I32)];
    file.operator_with(NON_MAX_SUPPRESSION_V4, &operands, &results, vec![]);
    assert_eq!(run(&load(file), &[floats(&[0.5, 0.6, 0.7])]), [vec![2.0, 1.0, 0.0, 0.0], vec![2.0]]);
}

#[test]
fn a_detector_ends_by_its_best_class_or_by_each() {
    let detections = |by_each_class: bool| {
        let mut options = flexbuffers::Builder::default();
        let mut map = options.start_map();
        [("max_detections", 4), ("max_classes_per_detection", 1), ("num_classes", 2)]
            .iter()
            .for_each(|&(key, value)| map.push(key, value));
        ["y_scale", "x_scale", "h_scale", "w_scale"].iter().for_each(|key| map.push(key, 2.0f32));
        map.push("nms_score_threshold", 0.25f32);
        map.push("nms_iou_threshold", 0.5f32);
        map.push("use_regular_nms", by_each_class);
        map.end_map();

        let mut file = File::default();
        let anchors = Tensor::from_vec(&[3, 4], [0.5f32, 0.5, 1.0, 1.0].repeat(3));
        let operands =
            [file.input("boxes", F32, &[1, 3, 4]), file.input("scores", F32, &[1, 3, 3]), file.constant(anchors)];
        let results = ["corners", "classes", "best", "count"].map(|name| file.output(name, F32));
        file.custom_with("TFLite_Detection_PostProcess", &operands, &results, options.view().into());
        // The first two boxes are one, and the third lies two to the right.
        let boxes = Tensor::from_vec(&[1, 3, 4], [[0.0f32; 4], [0.0; 4], [0.0, 4.0, 0.0, 0.0]].concat());
        let scores = Tensor::from_vec(&[1, 3, 3], vec![1.0f32, 0.75, 0.0, 1.0, 0.0, 0.5, 1.0, 0.0, 0.25]);
        run(&load(file), &[boxes, scores])
    };
    let (first, third, none) = ([0.0, 0.0, 1.0, 1.0], [0.0, 2.0, 1.0, 3.0], [0.0; 4]);
    let best = [[first, third, none, none].concat(), vec![0.0, 1.0, 0.0, 0.0], vec![0.75, 0.25, 0.0, 0.0], vec![2.0]];
    assert_eq!(detections(false), best);
    let each = [[first, first, third, none].concat(), vec![0.0, 1.0, 1.0, 0.0], vec![0.75, 0.5, 0.25, 0.0], vec![3.0]];
    assert_eq!(detections(true), each);
}
