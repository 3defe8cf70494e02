//! Branches and loops: what they compute, their text, their limits, and their flat form.

use qcc_ir::flat::BodyStart;
use qcc_ir::limits::{MAX_BODY_DEPTH, MAX_LOOP_STEPS};
use qcc_ir::ops::If;
use qcc_ir::{Binding, DType, Graph, Rounding, Tensor, TensorType, interpret, text};

/// Negates `x`, or else repeats it. Both bodies call their result `y`.
const BRANCH: &str = "qir 2
    %c = input : bool[]
    %x = input : f32[n]
    %y = if(%c, %x) body {
        %x = input : f32[n]
        %y = neg(%x)
        output y = %y
    } body {
        %x = input : f32[n]
        %y = concat(%x, %x)
        output y = %y
    }
    output y = %y";

/// Doubles `x` until it reaches `bound`, or for `most` steps. It collects each value, and appends each step to a list.
const DOUBLING: &str = "qir 2
    %most = input : i64[]
    %x = input : f32[]
    %bound = input : f32[]
    %starts = less(%x, %bound)
    %none = const : i64[0] = []
    %last, %steps, %all = loop(%most, %starts, %x, %none, %bound) {carried=2} body {
        %step = input : i64[]
        %x = input : f32[]
        %steps = input : i64[?]
        %bound = input : f32[]
        %twice = add(%x, %x)
        %goes_on = less(%twice, %bound)
        %listed = reshape(%step) {shape=[1]}
        %longer = concat(%steps, %listed)
        output goes_on = %goes_on
        output x = %twice
        output steps = %longer
        output each = %twice
    }
    output last = %last
    output steps = %steps
    output all = %all";

fn truth(holds: bool) -> Tensor {
    Tensor::from_i64(DType::Bool, &[], &[holds.into()]).unwrap()
}

fn lists(graph: &Graph, inputs: &[Tensor]) -> Vec<Vec<f64>> {
    interpret(graph, inputs).unwrap().iter().map(Tensor::to_f64).collect()
}

fn doubling(most: i64, bound: f32) -> [Tensor; 3] {
    [Tensor::scalar(most), Tensor::scalar(1.0f32), Tensor::scalar(bound)]
}

fn refusal(source: &str) -> String {
    source.parse::<Graph>().unwrap_err().message
}

#[test]
fn a_branch_runs_one_body_and_may_give_either_size() {
    let graph: Graph = BRANCH.parse().unwrap();
    assert_eq!(graph.ty(graph.outputs()[0].value).summary(), "f32[?]");
    let x = Tensor::vector(vec![1.0f32, 2.0]);
    assert_eq!(lists(&graph, &[truth(true), x.clone()]), [[-1.0, -2.0]]);
    assert_eq!(lists(&graph, &[truth(false), x]), [[1.0, 2.0, 1.0, 2.0]]);
}

#[test]
fn a_loop_ends_by_its_count_or_its_condition_and_may_never_start() {
    let graph: Graph = DOUBLING.parse().unwrap();
    assert_eq!(lists(&graph, &doubling(9, 5.0)), [vec![8.0], vec![0.0, 1.0, 2.0], vec![2.0, 4.0, 8.0]]);
    assert_eq!(lists(&graph, &doubling(2, 99.0)), [vec![4.0], vec![0.0, 1.0], vec![2.0, 4.0]]);
    for inputs in [doubling(9, 1.0), doubling(-1, 5.0)] {
        assert_eq!(lists(&graph, &inputs), [vec![1.0], vec![], vec![]]);
    }
}

#[test]
fn only_a_graph_with_bodies_is_written_as_version_2() {
    for source in [BRANCH, DOUBLING] {
        let printed = source.parse::<Graph>().unwrap().to_string();
        assert!(printed.starts_with("qir 2\n"));
        assert_eq!(printed.parse::<Graph>().unwrap().to_string(), printed);
        assert!(refusal(&source.replace("qir 2", "qir 1")).contains("`qir 2`"));
    }
    let plain: Graph = "qir 2\n%x = input : f32[1]\noutput y = %x".parse().unwrap();
    assert!(plain.to_string().starts_with("qir 1\n"));
}

#[test]
fn a_body_must_fit_its_operator_and_sees_no_outer_name() {
    for (from, to, phrase) in [
        ("%y = neg(%x)", "%y = neg(%c)", "no value of this name"),
        ("%y = neg(%x)", "%y = cast(%x) : i32[n]", "one element type and rank"),
        ("if(%c, %x)", "if(%c)", "a body has 1 inputs, but is given 0"),
        ("if(%c, %x)", "if(%x, %x)", "its condition should be one bool"),
        ("if(%c, %x)", "relu(%x)", "takes no bodies"),
        ("%y = neg(%x)", "%y = neg(%x)\nrounding float", "rounds as the graph around it"),
    ] {
        let message = refusal(&BRANCH.replace(from, to));
        assert!(message.contains(phrase), "{message}");
    }
    assert!(
        refusal(&DOUBLING.replace("%steps = input : i64[?]", "%steps = input : i64[0]")).contains("carried value 1")
    );
}

#[test]
fn bodies_round_as_the_graph_around_them() {
    let mut graph: Graph = BRANCH.parse().unwrap();
    let other = *Rounding::ALL.iter().find(|&&rounding| rounding != graph.rounding()).unwrap();
    graph.set_rounding(other);
    let reread: Graph = graph.to_string().parse().unwrap();
    for graph in [graph, reread] {
        assert_eq!(graph.with_all_bodies().iter().map(|graph| graph.rounding()).collect::<Vec<_>>(), [other; 3]);
    }
}

/// `depth` branches inside each other.
fn nest(depth: usize) -> Graph {
    let with_input = || {
        let mut graph = Graph::new();
        let c = graph.add_input("c", TensorType::new(DType::Bool, [0usize; 0])).unwrap();
        (graph, c)
    };
    let (mut leaf, c) = with_input();
    leaf.add_output("y", c);
    let mut inner = leaf.clone();
    for _ in 0..depth {
        let (mut graph, c) = with_input();
        let y = graph.add("y", If::new(inner, leaf.clone()), &[c, c]).unwrap();
        graph.add_output("y", y);
        inner = graph;
    }
    inner
}

#[test]
fn bodies_nest_up_to_a_limit() {
    let deepest = nest(MAX_BODY_DEPTH);
    assert_eq!(lists(&deepest.to_string().parse().unwrap(), &[truth(true)]), [[1.0]]);
    assert_eq!(deepest.specialised(&[]).unwrap().with_all_bodies().len(), 2 * MAX_BODY_DEPTH + 1);
    let too_deep = nest(MAX_BODY_DEPTH + 1);
    let limit = format!("limit of {MAX_BODY_DEPTH}");
    assert!(too_deep.verify().unwrap_err().to_string().contains(&limit));
    assert!(too_deep.flattened().unwrap_err().to_string().contains(&limit));
    assert!(refusal(&too_deep.to_string()).contains(&limit));
}

#[test]
fn a_loop_that_does_not_end_meets_the_limit() {
    let source = |goes_on: &str| {
        format!(
            "qir 2\n%x = input : bool[]\n%y = loop(_, _, %x) {{carried=1}} body {{\n%step = input : i64[]
            %x = input : bool[]\n%true = const : bool[] = 1\noutput goes_on = {goes_on}\noutput x = %x\n}}\noutput y = %y"
        )
    };
    let limit = format!("limit of {MAX_LOOP_STEPS} steps");
    let certain: Graph = source("%true").parse().unwrap();
    assert!(interpret(&certain, &[truth(true)]).unwrap_err().to_string().contains(&limit));

    let by_value: Graph = source("%x").parse().unwrap();
    let mut steps = 0;
    let yes = truth(true);
    let mut body = |_, _: &[Tensor]| {
        steps += 1;
        Ok(vec![yes.clone(), yes.clone()])
    };
    let outcome = by_value[by_value.outputs()[0].value.node()].op().drive(&[None, None, Some(&yes)], &mut body);
    assert!(outcome.unwrap_err().to_string().contains(&limit));
    assert_eq!(steps, MAX_LOOP_STEPS);
}

#[test]
fn specialising_reaches_into_bodies_and_decides_branches() {
    let graph: Graph = BRANCH.parse().unwrap();
    let sized = graph.specialised(&[Binding::Free, Binding::Shape(vec![3])]).unwrap();
    let result = |graph: &Graph| graph.ty(graph.outputs()[0].value).summary();
    assert_eq!(sized.with_all_bodies().into_iter().map(result).collect::<Vec<_>>(), ["f32[?]", "f32[3]", "f32[6]"]);
    let decided = graph.specialised(&[Binding::Value(truth(false)), Binding::Shape(vec![3])]).unwrap();
    assert!(!decided.has_bodies());
    assert_eq!(result(&decided), "f32[6]");
}

#[test]
fn a_branch_that_does_not_suit_the_shapes_fails_only_when_it_is_picked() {
    let graph: Graph = BRANCH.replace("neg(%x)", "reshape(%x) {shape=[2]}").parse().unwrap();
    let bindings = [Binding::Free, Binding::Shape(vec![3])];
    let flat = graph.flattened().unwrap();
    let sized_flat = flat.specialised(&bindings).unwrap();
    assert_eq!(sized_flat.live_order().len(), flat.live_order().len());
    let x = Tensor::vector(vec![1.0f32; 3]);
    for sized in [graph.specialised(&bindings).unwrap(), sized_flat] {
        sized.verify().unwrap();
        assert_eq!(lists(&sized, &[truth(false), x.clone()]), [[1.0; 6]]);
        assert!(interpret(&sized, &[truth(true), x.clone()]).unwrap_err().to_string().contains("cannot be reshaped"));
    }
}

#[test]
fn the_flat_form_parts_names_and_nests_to_the_same_function() {
    let graph: Graph = BRANCH.parse().unwrap();
    let flat = graph.flattened().unwrap();
    let names: Vec<_> = flat.live_order().into_iter().map(|id| flat[id].name().to_owned()).collect();
    assert!(["y/then/y", "y/else/y", "y"].iter().all(|name| names.contains(&name.to_string())), "{names:?}");

    let graph: Graph = DOUBLING.parse().unwrap();
    let flat: Graph = graph.flattened().unwrap().to_string().parse().unwrap();
    let nested = flat.nested().unwrap();
    assert!(nested.has_bodies() && !nested.is_flat());
    assert_eq!(lists(&nested, &doubling(9, 5.0)), lists(&graph, &doubling(9, 5.0)));
}

#[test]
fn an_output_inside_a_body_gives_the_values_that_it_took() {
    let watching = |source: &str, name: &str| {
        let mut flat = source.parse::<Graph>().unwrap().flattened().unwrap().into_owned();
        let order = flat.live_order();
        let start = order.iter().find(|&&id| flat[id].is::<BodyStart>()).unwrap().value();
        let value = order.iter().find(|&&id| flat[id].name() == name).unwrap().value();
        flat.add_output("ran", start);
        flat.add_output("watched", value);
        flat
    };
    let flat = watching(BRANCH, "y/then/y");
    let x = Tensor::vector(vec![1.0f32, 2.0]);
    assert_eq!(lists(&flat, &[truth(true), x.clone()])[1..], [vec![0.0], vec![-1.0, -2.0]]);
    assert_eq!(lists(&flat, &[truth(false), x])[1..], [[0.0; 0]; 2]);

    let flat = watching(DOUBLING, "longer");
    assert_eq!(lists(&flat, &doubling(9, 5.0))[3..], [vec![0.0, 1.0, 2.0], vec![0.0, 0.0, 1.0, 0.0, 1.0, 2.0]]);
    // A long loop is thinned evenly.
    let flat = watching(&DOUBLING.replace("add(%x, %x)", "abs(%x)"), "twice");
    let steps = lists(&flat, &doubling(600, 5.0)).remove(3);
    assert_eq!(steps, (0..600).step_by(4).map(f64::from).collect::<Vec<_>>());
}

#[test]
fn two_bodies_store_a_shared_weight_once() {
    let body = "body {\n%x = input : f32[512]\n%w = input : f32[512]\n%y = mul(%x, %w)\noutput y = %y\n}";
    let source = format!(
        "qir 2\n%c = input : bool[]\n%x = input : f32[512]\n%w = const : f32[512] = seeded(1)
        %y = if(%c, %x, %w) {body} {body}\noutput y = %y"
    );
    let graph = source.parse::<Graph>().unwrap().specialised(&[]).unwrap();
    assert_eq!(graph.to_string().matches("= const").count(), 2);
    assert_eq!(text::split(&graph).tensors().len(), 1);
}
