//! `saturate`: equality saturation over the transposes, reshapes and quantize/dequantize pairs that a greedy pass leaves.
//!
//! The graph is cut into small regions of cheap operators. Each goes into an e-graph of its own, whose leaves are the
//! values that it reads. Only counts bound the search, so the result does not depend on how fast the machine is.

mod emit;
mod extract;
mod regions;
mod rules;
mod terms;
#[cfg(test)]
mod tests;

use std::time::Duration;

use egg::{Runner, SimpleScheduler, StopReason};
use qcc_ir::Graph;
use regions::Region;
use terms::{Term, Terms, Types};

use crate::{Context, Pass, PassError};

const MAX_ITERATIONS: usize = 24;
const MAX_TERMS_PER_NODE: usize = 40;

pub(super) struct Saturate;

impl Pass for Saturate {
    fn name(&self) -> &str {
        "saturate"
    }

    fn summary(&self) -> &str {
        "Searches for the cheapest places for transposes, reshapes and quantize/dequantize pairs"
    }

    fn run(&self, graph: &mut Graph, context: &mut Context) -> Result<(), PassError> {
        graph.remove_dead();
        for nodes in regions::find(graph) {
            if regions::may_improve(graph, &nodes) {
                improve(graph, context, Region::new(graph, &nodes))?;
            }
        }
        graph.remove_dead();
        Ok(())
    }
}

fn runner(terms: Terms, iterations: usize, size: usize) -> Runner<Term, Types> {
    let runner = Runner::default().with_egraph(terms).with_scheduler(SimpleScheduler).with_time_limit(Duration::MAX);
    runner.with_iter_limit(iterations).with_node_limit(size)
}

fn improve(graph: &mut Graph, context: &mut Context, mut region: Region) -> Result<(), PassError> {
    let size = MAX_TERMS_PER_NODE * region.nodes.len();
    let run = runner(std::mem::take(&mut region.terms), MAX_ITERATIONS, size).run(&*rules::ALL);
    region.terms = run.egraph;
    let ending = match run.stop_reason {
        Some(StopReason::NodeLimit(_)) => ", within the limit on terms",
        Some(StopReason::IterationLimit(_)) => ", within the limit on iterations",
        _ => "",
    };
    let (name, before) = (graph[region.nodes[0].0].name().to_owned(), region.nodes.len());
    let Some(choices) = extract::cheaper(&region) else {
        context.declined(&name, format!("the region of {before} nodes that starts here has no cheaper form{ending}"));
        return Ok(());
    };
    if context.may_rewrite() {
        let after = emit::replace_region(graph, &region, &choices)?;
        context.applied(
            &name,
            format!("the region of {before} nodes that starts here has a cheaper form of {after}{ending}"),
        );
    }
    Ok(())
}
