use qcc_ir::ops::Recurrent;
use qcc_ir::testing::{Tolerance, compare, seeded_inputs};
use qcc_ir::{Graph, Tensor, interpret};

/// A layer of 5 values over 4 steps of 2 sequences.
fn layer(gate_count: usize, weights: &str, optional: &str, attributes: &str) -> Graph {
    let (width, results) = (5 * gate_count, if gate_count == 4 { "%y, %h, %c" } else { "%y, %h" });
    let source = format!(
        "qir 1
        %gates = input : f32[4,2,{width}]
        %h0 = input : f32[2,5]
        %c0 = input : f32[2,5]
        %r = const : {weights}[{width},5] = seeded(1)
        %bias = const : f32[5] = seeded(2)
        %peepholes = const : f32[15] = seeded(3)
        {results} = recurrent(%gates, %r{optional}) {{{attributes}}}
        output y = %y
        output h = %h"
    );
    source.parse().unwrap()
}

fn unrolled(graph: &Graph) -> Graph {
    let mut graph = graph.clone();
    let node = graph.outputs()[0].value.node();
    let op = graph[node].op_as::<Recurrent>().unwrap().clone();
    for (index, value) in qcc_ir::Operator::expand(&op, &mut graph, node).unwrap().unwrap().into_iter().enumerate() {
        graph.replace(node.result(index), value).unwrap();
    }
    graph
}

#[test]
fn every_cell_computes_what_its_unrolled_form_does() {
    for (gate_count, weights, optional, attributes) in [
        (4, "f32", "", "cell=lstm"),
        (4, "f32", ", %h0, %c0, _, %peepholes", "reverse=true, gate_clip=0.8, cell_clip=0.6"),
        (4, "f32", ", %h0, %c0", "coupled=true, activations=[hard_sigmoid, relu, sigmoid]"),
        (3, "f32", ", %h0", "cell=gru"),
        (3, "f32", ", %h0, _, %bias", "cell=gru_reset_after, reverse=true"),
        (1, "f32", ", %h0", "cell=plain"),
        (4, "q<i8, 0.01, 0>", ", %h0", "cell=lstm"),
        (3, "q<u8, 0.01, 120>", ", %h0", "cell=gru"),
    ] {
        let graph = layer(gate_count, weights, optional, attributes);
        let inputs = seeded_inputs(&graph, 7);
        let [looped, flat] = [&graph, &unrolled(&graph)].map(|graph| interpret(graph, &inputs).unwrap());
        let tolerance = Tolerance::Relative(if weights == "f32" { 1e-5 } else { 2e-3 });
        compare(&graph, &flat, &looped, tolerance).unwrap_or_else(|difference| panic!("{attributes}: {difference}"));
    }
}

#[test]
fn an_lstm_step_takes_its_gates_as_input_output_forget_candidate() {
    let source = "qir 1
        %gates = const : f32[1,1,4] = [0.1, 0.2, 0.3, 0.4]
        %r = const : f32[4,1] = [1, 2, 3, 4]
        %state = const : f32[1,1] = [0.5]
        %y, %h, %c = recurrent(%gates, %r, %state, %state)
        output h = %h";
    let sigmoid = |x: f32| 1.0 / (1.0 + (-x).exp());
    let expected = sigmoid(1.2) * (sigmoid(1.8) * 0.5 + sigmoid(0.6) * 2.4f32.tanh()).tanh();
    let found = interpret(&source.parse().unwrap(), &[]).unwrap()[0].to_f32()[0];
    assert!((found - expected).abs() < 1e-6, "{found} is not {expected}");
}

#[test]
fn a_short_sequence_stops_at_its_length() {
    let source = "qir 1
        %lengths = input : i32[2]
        %gates = const : f32[3,2,1] = [1, 1, 2, 2, 4, 4]
        %r = const : f32[1,1] = [1]
        %y, %h = recurrent(%gates, %r, _, _, _, _, %lengths) {cell=plain, reverse=true, activations=[relu, relu, relu]}
        output y = %y
        output h = %h";
    let graph = source.parse().unwrap();
    let outputs = interpret(&graph, &[Tensor::vector(vec![3, 2])]).unwrap();
    assert_eq!(*outputs[0].to_f32(), [7.0, 3.0, 6.0, 2.0, 4.0, 0.0]);
    assert_eq!(*outputs[1].to_f32(), [7.0, 3.0]);
    let refusal = interpret(&graph, &[Tensor::vector(vec![3, 4])]).unwrap_err();
    assert!(refusal.to_string().contains("a length should be 0 to 3, but is 4"), "{refusal}");
}
