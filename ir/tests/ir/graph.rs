//! Building, checking and specialising graphs.

use qcc_ir::ops::Clip;
use qcc_ir::{Binding, DType, Graph, Tensor, TensorType, Use, interpret};

fn parse(body: &str) -> Graph {
    format!("qir 1\n{body}").parse().unwrap()
}

#[test]
fn symbolic_sizes_survive_shape_arithmetic() {
    let graph = parse(
        "%x = input : f32[batch,length,6]
         %shape = shape(%x)
         %leading = slice(%shape) {axes=[0], starts=[0], ends=[2]}
         %heads = const : i64[2] = [2, -1]
         %target = concat(%leading, %heads)
         %split = reshape(%x, %target)
         %rows = reshape(%split) {shape=[-1, 3]}
         output split = %split
         output rows = %rows",
    );
    let shapes =
        |graph: &Graph| graph.outputs().iter().map(|output| graph.ty(output.value).shape_text()).collect::<Vec<_>>();
    assert_eq!(shapes(&graph), ["[batch,length,2,3]", "[2*batch*length,3]"]);
    assert_eq!(shapes(&graph.specialised(&[Binding::Shape(vec![4, 5, 6])]).unwrap()), ["[4,5,2,3]", "[40,3]"]);
    assert_eq!(interpret(&graph, &[Tensor::zeros(DType::F32, &[1, 2, 6]).unwrap()]).unwrap()[1].shape(), [4, 3]);
}

#[test]
fn the_verifier_names_every_broken_node() {
    let mut graph = parse(
        "%x = input : f32[2] %n = input : i32[2] %a = relu(%x) %b = relu(%a) %c = relu(%x) output b = %b output c = %c",
    );
    let (b, c) = (graph.outputs()[0].value, graph.outputs()[1].value);
    let a = graph[b.node()].operand(0).unwrap();
    graph.set_use(Use::Operand(a.node(), 0), b);
    graph.set_use(Use::Operand(c.node(), 0), graph.inputs()[1]);
    let faults: Vec<_> = graph.faults().iter().map(ToString::to_string).collect();
    assert_eq!(
        faults,
        [
            "node `a`: it depends on its own result, through a cycle",
            "node `c`: the result type should be i32[2], but is f32[2]"
        ]
    );
}

#[test]
fn conflicting_grids_are_a_type_error() {
    let text = "qir 1 %a = input : q<u8, 0.5, 0>[2] %b = input : q<u8, 0.25, 0>[2] %c = concat(%a, %b) output c = %c";
    assert!(text.parse::<Graph>().unwrap_err().message.contains("like q<u8, 0.5, 0>[2], but is q<u8, 0.25, 0>[2]"));
}

#[test]
fn the_order_does_not_depend_on_how_the_graph_was_built() {
    let [a, b] = ["%p = relu(%x) %q = neg(%x)", "%q = neg(%x) %p = relu(%x)"]
        .map(|middle| parse(&format!("%x = input : f32[2] {middle} %y = add(%p, %q) output y = %y")).to_string());
    assert_eq!(a, b);
}

#[test]
fn a_deep_graph_needs_no_deep_stack() {
    let mut graph = Graph::new();
    let x = graph.add_input("x", TensorType::new(DType::F32, [1])).unwrap();
    let y = (0..50_000).fold(x, |value, _| graph.add("relu", Clip::RELU, &[value]).unwrap());
    graph.add_output("y", y);
    assert_eq!(*interpret(&graph, &[Tensor::vector(vec![2f32])]).unwrap()[0].to_f32(), [2.0]);
}
