//! Pipelines, patches, remarks and blame.

use std::sync::mpsc;

use qcc_ir::ops::{Cast, Clip, Unary, UnaryKind};
use qcc_ir::{DType, Graph, NodeId, Use};
use qcc_passes::testing::Snapshots;
use qcc_passes::{Context, Match, Pass, PassError, Patch, Pipeline, Rewrite, Skip};

fn three_relus() -> Graph {
    "qir 1\n%x = input : f32[4]\n%a = relu(%x)\n%b = relu(%a)\n%c = relu(%b)\noutput y = %c".parse().unwrap()
}

fn relu_to_abs(graph: &Graph, node: NodeId) -> Result<Patch, Skip> {
    let (_, [x]) = graph.matches::<Clip, 1>(node)?;
    Ok(Patch::replace(node, graph[node].with_operands([x]).with_op(Unary::new(UnaryKind::Abs))))
}

struct MakeCycle;

impl Pass for MakeCycle {
    fn name(&self) -> &str {
        "make-cycle"
    }

    fn run(&self, graph: &mut Graph, _: &mut Context) -> Result<(), PassError> {
        graph.set_use(Use::Operand(graph.live_order()[1], 0), graph.outputs()[0].value);
        Ok(())
    }
}

#[test]
fn a_pipeline_can_be_listed_reordered_and_extended() {
    let pipeline = Pipeline::builtin().select(["fold-pads", "remove-dead", "fold-constants"]).unwrap();
    let pipeline = pipeline.with_after("fold-pads", MakeCycle).unwrap().without("remove-dead").unwrap();
    let pipeline = pipeline.with_before("fold-pads", Rewrite::new("mine", relu_to_abs)).unwrap();
    assert_eq!(pipeline.names(), ["mine", "fold-pads", "make-cycle", "fold-constants"]);
}

#[test]
fn an_unknown_name_gets_the_nearest_ones() {
    let error = Pipeline::builtin().select(["fold-constant"]).unwrap_err().to_string();
    assert!(error.contains("no pass `fold-constant`") && error.contains("names are `fold-constants`"), "{error}");
}

#[test]
fn a_broken_graph_is_blamed_on_the_pass_that_broke_it() {
    let pipeline =
        Pipeline::new().with(Rewrite::new("innocent", relu_to_abs)).with(MakeCycle).then(Pipeline::cleanup());
    let mut graph = three_relus();
    let error = pipeline.run(&mut graph, &mut Context::new()).unwrap_err();
    assert!(matches!(&error, PassError::BrokeGraph { pass, .. } if pass == "make-cycle"), "{error}");
    assert!(matches!(pipeline.apply(graph), Err(PassError::BrokenInput { .. })));
}

#[test]
fn a_patch_of_another_type_is_refused() {
    let to_integers = |graph: &Graph, node| {
        let (_, [x]) = graph.matches::<Clip, 1>(node)?;
        Ok(Patch::build(move |graph| graph.add_as("cast", Cast, &[x], DType::I32)))
    };
    let error =
        Pipeline::new().with(Rewrite::new("careless", to_integers)).apply(three_relus()).unwrap_err().to_string();
    assert!(
        error.starts_with("pass `careless` broke the graph: node `a`: its replacement should be f32[4]"),
        "{error}"
    );
}

#[test]
fn a_rule_that_matches_its_own_result_is_stopped() {
    let again = |graph: &Graph, node| {
        let (_, operands) = graph.matches::<Clip, 1>(node)?;
        Ok(Patch::replace(node, graph[node].with_operands(operands)))
    };
    let error = Pipeline::new().with(Rewrite::new("endless", again)).apply(three_relus()).unwrap_err();
    assert!(matches!(&error, PassError::Failed { pass, .. } if pass == "endless"), "{error}");
}

#[test]
fn stop_after_allows_only_the_first_rewrites_and_the_observer_sees_them() {
    let (sender, seen) = mpsc::channel();
    let observer = move |pass: &str, graph: &Graph| sender.send(format!("{pass}: {graph}")).unwrap();
    let mut context = Context::new().stop_after(2).after_each(observer);
    context.run(&Rewrite::new("abs", relu_to_abs), &mut three_relus()).unwrap();
    let seen = seen.try_recv().unwrap();
    assert!(seen.starts_with("abs: ") && seen.contains("%b = abs(%a)") && seen.contains("%c = relu(%b)"), "{seen}");
    assert_eq!((context.rewrite_count(), context.remarks().len()), (2, 2));
}

#[test]
#[should_panic(expected = "output `y` differs")]
fn the_snapshot_helper_catches_a_pass_that_changes_the_numbers() {
    Snapshots::new(Pipeline::new().with(Rewrite::new("wrong", relu_to_abs))).check("tests/cases/remove-dead");
}
