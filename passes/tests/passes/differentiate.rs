use qcc_ir::ops::{BinaryKind, FakeQuant, UnaryKind};
use qcc_ir::testing::{Tolerance, compare, seeded_inputs};
use qcc_ir::{Builder, Graph, Storage, Tensor, interpret};
use qcc_passes::{Differentiate, Pipeline};

fn differentiated(graph: &Graph) -> Graph {
    Pipeline::new().with(Differentiate).apply(graph.clone()).unwrap_or_else(|error| panic!("{error}\n{graph}"))
}

/// Multiplies the output by `weights`, which are then its gradient.
fn weigh(graph: &mut Graph, weights: impl FnOnce(&[usize]) -> Tensor) {
    let y = graph.take_outputs()[0].value;
    let builder = Builder::new(graph, "weighted");
    let weighted = builder.mul(y, builder.constant(weights(&builder.shape(y).unwrap()))).unwrap();
    graph.add_output("y", weighted);
}

/// Checks the gradient of `%y` against central differences. The inputs are `%a`, `%b`, .., within `range`.
fn check_within(range: [f32; 2], shapes: &[&str], body: &str) {
    const STEP: f32 = 1.0 / 1024.0;
    let inputs: String =
        shapes.iter().zip('a'..).map(|(shape, name)| format!("%{name} = input : f32[{shape}]\n")).collect();
    let mut graph: Graph =
        format!("qir 1\n{inputs}{body}\noutput y = %y").parse().unwrap_or_else(|e| panic!("{e}\n{body}"));
    weigh(&mut graph, |shape| Tensor::seeded(qcc_ir::ElemType::F32, shape, 9).unwrap());
    let mapped = |x: &Tensor, f: &dyn Fn(usize, f32) -> f32| {
        Tensor::from_vec(x.shape(), x.to_f32().iter().enumerate().map(|(at, &x)| f(at, x)).collect())
    };
    let within = |x: &Tensor| mapped(x, &|_, x| range[0] + (x + 1.0) / 2.0 * (range[1] - range[0]));
    let inputs: Vec<_> = seeded_inputs(&graph, 1).iter().map(within).collect();
    let mut backward = differentiated(&graph);
    let found = interpret(&backward, &inputs).unwrap();

    for (index, gradient) in found[1..].iter().enumerate() {
        for (element, &found) in gradient.to_f64().iter().enumerate().step_by(1 + gradient.len() / 40) {
            let [below, here, above] = [-STEP, 0.0, STEP].map(|step| {
                let mut inputs = inputs.clone();
                inputs[index] = mapped(&inputs[index], &|at, x| if at == element { x + step } else { x });
                interpret(&graph, &inputs).unwrap()[0].to_f64().iter().sum::<f64>() / f64::from(STEP)
            });
            // The two one-sided slopes differ at a kink, where anything between them is right.
            let (slope, kink) = ((above - below) / 2.0, (above - 2.0 * here + below).abs());
            assert!(
                (found - slope).abs() <= kink + 2e-3 * (1.0 + slope.abs()),
                "{body}: input {index}[{element}]: {found} against {slope}"
            );
        }
    }

    // A back end may lack the operators that only gradients use.
    for id in backward.live_order() {
        if matches!(backward[id].op().name(), "pass_within" | "conv_weight_gradient") {
            let values = backward[id].shared_op().expand(&mut backward, id).unwrap().unwrap();
            backward.replace(id.value(), values[0]).unwrap();
        }
    }
    compare(&backward, &found, &interpret(&backward, &inputs).unwrap(), Tolerance::Relative(1e-5)).unwrap();
}

fn check(shapes: &[&str], body: &str) {
    check_within([-1.0, 1.0], shapes, body);
}

#[test]
fn functions_of_one_value() {
    use UnaryKind::*;
    for &kind in UnaryKind::ALL.iter().filter(|kind| !matches!(kind, IsInf | IsNan | Not)) {
        let range = match kind {
            Acos | Asin | Atanh | Tan => [-0.9, 0.9],
            Acosh | Log | Reciprocal | Rsqrt | Sqrt => [1.2, 3.0],
            Cosh | Exp | Sinh => [-2.0, 2.0],
            _ => [-4.0, 4.0],
        };
        check_within(range, &["20"], &format!("%y = {}(%a) {{alpha=0.3, beta=0.6}}", kind.name()));
    }
    check(&["20"], "%y = clip(%a) {clamp=[-0.5, 0.4]}");
}

#[test]
fn functions_of_two_values() {
    use BinaryKind::*;
    for kind in [Add, Sub, Mul, Div, FloorDiv, Mod, Rem, Pow, Min, Max, Prelu] {
        let range = if matches!(kind, Div | Pow | Mod | Rem) { [0.5, 2.0] } else { [-1.0, 1.0] };
        check_within(range, &["3,1,4", "2,1"], &format!("%y = {}(%a, %b) {{clamp=[-0.5, 2.0]}}", kind.name()));
    }
    check(&["9"], "%square = mul(%a, %a)\n%y = add(%square, %a)");
    check(&["3,4", "4"], "%less = less(%a, %b)\n%y = where(%less, %a, %b)");
}

#[test]
fn convolutions() {
    for op in ["conv", "conv_transpose"] {
        for (shapes, attributes) in [
            (["2,5,6,3", "4,3,3,3", "4"], "padding=same, clamp=[0.0, inf]"),
            (["1,8,7,4", "6,2,3,2", "6"], "stride=[2, 3], padding=[1, 0, 0, 2], groups=2"),
            (["1,7,6,3", "3,3,2,1", "3"], "stride=[2, 2], dilation=[2, 1], padding=same_lower, groups=3"),
            (["1,6,6,2", "3,1,1,2", "3"], "stride=[2, 2], padding=same"),
            (["2,9,2", "3,4,2", "3"], "stride=[1, 2]"),
        ] {
            check(&shapes, &format!("%y = {op}(%a, %b, %c) {{{attributes}}}"));
        }
    }
}

#[test]
fn matrix_products() {
    for a in ["4", "3,4", "2,1,3,4"] {
        for (b, transposed) in [("4,5", false), ("5,4", true), ("2,4,5", false), ("2,5,4", true)] {
            check(&[a, b, "5"], &format!("%y = matmul(%a, %b, %c) {{transpose_b={transposed}}}"));
        }
    }
}

#[test]
fn pools_reductions_and_norms() {
    for op in ["max_pool", "avg_pool"] {
        check(&["2,6,5,2"], &format!("%y = {op}(%a) {{kernel=[3, 2], stride=[2, 1], padding=same}}"));
        check(&["1,8,3"], &format!("%y = {op}(%a) {{kernel=[1, 3], stride=[1, 2], ceil=true}}"));
    }
    for kind in ["sum", "mean", "max", "min", "prod"] {
        check(&["2,3,2"], &format!("%y = reduce(%a) {{kind={kind}, axes=[0, 2]}}"));
    }
    for flag in [false, true] {
        check(&["2,5,3"], &format!("%y = softmax(%a) {{axis=1, log={flag}}}"));
        check(&["3,6", "6", "6"], &format!("%y = layer_norm(%a, %b, %c) {{rms={flag}}}"));
    }
    check(&["4,2", "2", "2"], "%v = const : f32[2] = [0.5, 2.0]\n%y = batch_norm(%a, %b, %c, %v, %v)");
}

#[test]
fn movements() {
    for body in [
        "%y = reshape(%a) {shape=[10, -1]}",
        "%y = transpose(%a) {perm=[2, 0, 3, 1]}",
        "%y = slice(%a) {axes=[1, 2], starts=[-1, 1], ends=[0, 9], steps=[-2, 2]}",
        "%y = pad(%a) {pads=[[0, 0], [2, -1], [0, 1], [0, 0]], value=3.0}",
        "%y = pad(%a) {pads=[[0, 0], [2, 1], [0, 3], [0, 0]], mode=reflect}",
        "%n = neg(%a)\n%y = concat(%a, %n, %a) {axis=2}",
        "%s = const : i64[4] = [3, 1, 1, 1]\n%y = expand(%a, %s)",
        "%i = const : i64[2,2] = [0, -1, 2, 0]\n%y = gather(%a, %i) {axis=1}",
        "%y = resize(%a) {size=[7, 3]}",
        "%y = resize(%a) {size=[7, 3], interpolation=linear}",
    ] {
        check(&["1,5,4,2"], body);
    }
}

#[test]
fn operators_with_no_rule_go_through_their_expansions() {
    check(&["1,3,2,4"; 3], "%y = attention(%a, %b, %c)");
    check(&["3,2,8", "8,2"], "%y, %h, %c = recurrent(%a, %b)");
}

#[test]
fn an_operator_with_neither_is_named() {
    let graph: Graph =
        "qir 1\n%x = input : f32[3]\n%y = cast(%x) : f64[3]\n%z = cast(%y) : f32[3]\noutput z = %z".parse().unwrap();
    let error = Pipeline::new().with(Differentiate).apply(graph).unwrap_err().to_string();
    assert!(error.contains("node `z`") && error.contains("the gradient of `cast`"), "{error}");
}

/// The value of a ranged fake-quant times `dy`, then the gradients of `x`, `min` and `max`.
fn fake_quant_gradients(op: FakeQuant, operands: [Tensor; 3], dy: Tensor) -> [Tensor; 4] {
    let mut graph = Graph::new();
    let inputs: Vec<_> =
        operands.iter().zip(["x", "min", "max"]).map(|(x, name)| graph.add_input(name, x.ty()).unwrap()).collect();
    let y = graph.add("y", op, &inputs).unwrap();
    graph.add_output("y", y);
    let value = interpret(&graph, &operands).unwrap().remove(0);
    weigh(&mut graph, |_| dy);
    let mut outputs = interpret(&differentiated(&graph), &operands).unwrap();
    outputs[0] = value;
    outputs.try_into().unwrap()
}

#[test]
fn fake_quant_matches_tensorflow() {
    fn flatten(json: &serde_json::Value) -> Vec<f32> {
        json.as_array()
            .map_or_else(|| vec![json.as_f64().unwrap() as f32], |items| items.iter().flat_map(flatten).collect())
    }
    let cases = include_str!("../data/tensorflow-fake-quant.jsonl").lines();
    assert_eq!(cases.clone().count(), 40);
    for line in cases {
        let case: serde_json::Value = serde_json::from_str(line).unwrap();
        let channels = flatten(&case["min"]).len();
        let tensor =
            |key: &str| Tensor::from_vec(&[flatten(&case[key]).len() / channels, channels], flatten(&case[key]));
        let storage = Storage::new(case["bits"].as_u64().unwrap() as u8, false, case["narrow_range"] == true).unwrap();
        let mut op = FakeQuant::ranged(storage, (channels > 1).then_some(1));
        op.tensorflow = true;
        let found = fake_quant_gradients(op, ["x", "min", "max"].map(tensor), tensor("dy"));
        for (key, found) in ["y", "dx", "dmin", "dmax"].into_iter().zip(found) {
            assert_eq!(found.to_f32(), tensor(key).to_f32(), "{key} of {line}");
        }
    }
}

#[test]
fn a_range_also_learns_from_the_rounding_error() {
    // The grid is 0, 1, 2, 3. Widening it by 1 moves the point 1 by a third, and the rounding error 1 - 1.25 with it.
    let operands = [Tensor::vector(vec![-1f32, 1.25, 5.0]), Tensor::scalar(0f32), Tensor::scalar(3f32)];
    let op = FakeQuant::ranged(Storage::new(2, false, false).unwrap(), None);
    let [_, dx, d_min, d_max] = fake_quant_gradients(op, operands, Tensor::vector(vec![10f32, 12.0, 100.0]));
    assert_eq!([&*dx.to_f32(), &d_min.to_f32(), &d_max.to_f32()], [&[0.0, 12.0, 0.0][..], &[11.0], &[99.0]]);
}

#[test]
fn a_stopped_gradient_makes_rounding_pass_straight_through() {
    let text = "qir 1
        %x = input : f32[2]
        %rounded = round(%x)
        %error = sub(%rounded, %x)
        %constant = stop_gradient(%error)
        %y = add(%x, %constant)
        output y = %y";
    let outputs = interpret(&differentiated(&text.parse().unwrap()), &[Tensor::vector(vec![0.25f32, 1.75])]).unwrap();
    assert_eq!([&*outputs[0].to_f32(), &outputs[1].to_f32()], [[0.0, 2.0], [1.0, 1.0]]);
}

#[test]
fn the_backward_graph_of_a_layer() {
    let text = "qir 1
        %x = input : f32[2,6,6,3]
        %w = input : f32[4,3,3,3]
        %bias = input : f32[4]
        %y = conv(%x, %w, %bias) {stride=[2, 2], padding=same, clamp=[0.0, inf]}
        output y = %y";
    insta::assert_snapshot!(differentiated(&text.parse().unwrap()));
}
