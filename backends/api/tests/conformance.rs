//! The conformance suite passes a right back end, catches wrong ones, and keeps to a target's rules.

use std::sync::Arc;

use qcc_backend::conformance::{RandomGraphs, Suite};
use qcc_backend::{Backend, CompileOptions, Error, Program, Reference, legalize};
use qcc_ir::ops::{Conv, Softmax};
use qcc_ir::settings::Rules;
use qcc_ir::testing::seeded_inputs;
use qcc_ir::{Clamp, Graph, NodeId, Rounding, interpret};

/// Rounds by another scheme than the graph's, and refuses softmax.
struct Careless;

impl Backend for Careless {
    fn name(&self) -> &str {
        "careless"
    }

    fn supports(&self, graph: &Graph, node: NodeId) -> Result<(), String> {
        if graph[node].is::<Softmax>() { Err("no exponential".into()) } else { Ok(()) }
    }

    fn compile(&self, graph: &Graph, options: &CompileOptions) -> Result<Arc<dyn Program>, Error> {
        let mut graph = graph.clone();
        graph.set_rounding(Rounding::FixedPoint);
        Reference.compile(&graph, options)
    }
}

/// Fuses no activation.
struct Unfused;

impl Backend for Unfused {
    fn name(&self) -> &str {
        "unfused"
    }

    fn rules(&self) -> Rules {
        let mut rules = Rules::default();
        rules.fused_activations = Some(Vec::new());
        rules
    }

    fn supports(&self, graph: &Graph, node: NodeId) -> Result<(), String> {
        if graph[node].op().fused_clamp().is_none_or(Clamp::is_none) { Ok(()) } else { Err("a fused clamp".into()) }
    }

    fn compile(&self, graph: &Graph, options: &CompileOptions) -> Result<Arc<dyn Program>, Error> {
        Reference.compile(graph, options)
    }
}

#[test]
fn the_reference_passes_a_case_of_every_operator() {
    let report = Suite::new(&Reference).with_seeds(2).check();
    for operator in RandomGraphs::operators() {
        assert!(report.passed.iter().any(|name| name.starts_with(&format!("float {operator} "))), "{operator}");
    }
    assert!(report.skipped.is_empty());
}

#[test]
fn a_back_end_that_rounds_differently_fails_and_what_it_refuses_is_skipped() {
    let report = Suite::new(&Careless).with_seeds(2).run();
    assert!(report.failed.iter().any(|failure| failure.name.starts_with("integer conv")), "{report}");
    assert!(report.failed.iter().all(|failure| failure.name.starts_with("integer")), "{report}");
    assert!(report.skipped.contains(&("float softmax 0".into(), "no exponential".into())));
}

#[test]
fn random_graphs_obey_the_rules_and_do_not_saturate() {
    let mut rules = Rules::default();
    (rules.symmetric_activations, rules.symmetric_weights, rules.signed_activations) = (true, true, Some(true));
    (rules.per_channel_weights, rules.power_of_two_scales, rules.integer_only) = (false, true, true);
    (rules.activation_bits, rules.weight_bits) = (vec![8], vec![8]);
    let (mut outputs, mut varied) = (0, 0);
    for seed in 0..20 {
        let graph = RandomGraphs::integer(&rules).mixed(seed, 10);
        for ty in graph.order().into_iter().map(|node| graph[node].ty()) {
            assert!(!ty.elem.is_float() || ty.rank() == 1, "{graph}");
            let Some(grid) = ty.elem.grid() else { continue };
            assert!(grid.is_per_tensor() && grid.zero_point() == 0 && grid.scale().log2().fract() == 0.0, "{grid}");
        }
        for output in interpret(&graph, &seeded_inputs(&graph, 5)).unwrap() {
            let mut values = output.to_i64();
            values.sort();
            values.dedup();
            (outputs, varied) = (outputs + 1, varied + usize::from(values.len() > output.len().min(16) / 2));
        }
    }
    assert!(varied * 10 >= outputs * 7, "only {varied} of {outputs} outputs hold many different values");
}

#[test]
fn an_activation_that_the_back_end_does_not_fuse_is_taken_apart() {
    let text = "qir 1
        %x = input : q<i8, 0.1, 3>[1,4,2]
        %w = const : q<i8n, 0.01, 0>[2,1,2] = seeded(1)
        %y = conv(%x, %w) {clamp=[0.0, 6.0]} : q<i8, 0.1, -20>[1,4,2]
        output y = %y";
    let fused: Graph = text.parse().unwrap();
    let (apart, inputs) = (legalize(&Unfused, fused.clone()).unwrap(), seeded_inputs(&fused, 1));
    assert!(apart.producer::<Conv>(apart.outputs()[0].value).is_none());
    assert_eq!(interpret(&apart, &inputs).unwrap(), interpret(&fused, &inputs).unwrap());
}
