//! Seeded random graphs through every pass and every back end that runs here, against the reference.

use qcc::backend::conformance::RandomGraphs;
use qcc::ir::settings::Rules;
use qcc::ir::testing::{Tolerance, compare, seeded_inputs};
use qcc::ir::{Rounding, interpret};
use qcc::passes::Pipeline;
use qcc::{Compiler, Graph, Isa, Model, SessionOptions, Tensor};

fn graphs(count: u64, rules: Rules) -> impl Iterator<Item = (Graph, Tolerance)> {
    (0..count).map(move |seed| {
        let mut rules = rules.clone();
        rules.rounding =
            [Rounding::Float, Rounding::Float, Rounding::FixedPoint, Rounding::Shift][seed as usize / 2 % 4];
        match seed % 2 {
            0 => (RandomGraphs::integer(&rules).mixed(seed, 14), Tolerance::Exact),
            _ => (RandomGraphs::float(&rules).mixed(seed, 14), Tolerance::Relative(1e-4)),
        }
    })
}

#[track_caller]
fn check(what: &str, graph: &Graph, expected: &[Tensor], found: &[Tensor], tolerance: Tolerance) {
    if let Err(difference) = compare(graph, expected, found, tolerance) {
        panic!("{what}: {difference}\n{}", qcc::ir::text::split(graph).text(None));
    }
}

#[test]
fn each_clean_up_pass_keeps_the_results_and_the_text_round_trips() {
    let (cleanup, mut removed) = (Pipeline::cleanup(), 0);
    for (graph, tolerance) in graphs(120, Rules::default()) {
        let inputs = seeded_inputs(&graph, 1);
        let (expected, mut current) = (interpret(&graph, &inputs).unwrap(), graph.clone());
        for name in cleanup.names() {
            let before = current.to_string();
            current =
                cleanup.select([name]).unwrap().apply(current).unwrap_or_else(|error| panic!("{error}\n{before}"));
            let text = current.to_string();
            if text != before {
                check(name, &graph, &expected, &interpret(&current, &inputs).unwrap(), tolerance);
                assert_eq!(text.parse::<Graph>().unwrap().to_string(), text);
            }
        }
        assert_eq!(cleanup.apply(graph.clone()).unwrap().to_string(), current.to_string());
        removed += graph.node_count().saturating_sub(current.node_count());
    }
    assert!(removed > 100, "the graphs gave the passes too little to do: {removed} nodes went");
}

#[test]
fn the_cpu_agrees_with_the_reference_on_every_instruction_set() {
    // A session turns a dequantize and a quantize into one requantize, which rounds ties in its own way.
    let mut rules = Rules::default();
    rules.integer_only = true;
    for (index, (graph, tolerance)) in graphs(64, rules).enumerate() {
        let inputs = seeded_inputs(&graph, 1);
        let (expected, model) = (interpret(&graph, &inputs).unwrap(), Model::from(graph.clone()));
        for isa in Isa::available() {
            let options = SessionOptions::default().threads(1 + index % 3);
            let found = Compiler::new().with_isa(isa).session(&model, &options).unwrap().run(&inputs).unwrap();
            check(isa.name(), &graph, &expected, &found, tolerance);
        }
    }
}
