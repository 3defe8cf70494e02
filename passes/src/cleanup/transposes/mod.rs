//! `sink-transposes`: one sweep moves each transpose towards the outputs, until it meets another or a weight.

mod absorb;
pub(super) mod permutation;
mod sink;

use qcc_ir::ops::{Reshape, Transpose};
use qcc_ir::{Graph, NodeId};

pub(super) use sink::sunk;

use crate::{Context, Match, Pass, PassError, Patch, Rewrite, Skip};

pub(super) struct SinkTransposes;

impl Pass for SinkTransposes {
    fn name(&self) -> &str {
        "sink-transposes"
    }

    fn summary(&self) -> &str {
        "Moves transposes towards the outputs, where they cancel or become part of a weight"
    }

    fn run(&self, graph: &mut Graph, context: &mut Context) -> Result<(), PassError> {
        let sink = Rewrite::new(self.name(), absorb::into_transpose)
            .or(absorb::into_transpose_after_reshape)
            .or(absorb::into_matmul)
            .or(absorb::into_weights_after_flatten)
            .or(absorb::shape_before_transpose)
            .or(sink::through_node);
        sink.run(graph, context)?;
        // Only now: as a reshape, it would no longer sink and cancel.
        Rewrite::new(self.name(), transpose_as_reshape).or(merge_reshapes).run(graph, context)
    }
}

fn transpose_as_reshape(graph: &Graph, node: NodeId) -> Result<Patch, Skip> {
    let (transpose, [x]) = graph.matches::<Transpose, 1>(node)?;
    let reshape = permutation::as_reshape(graph.ty(x), &transpose.perm).ok_or(Skip::NoMatch)?;
    Ok(Patch::replace(node, graph[node].with_operands([x]).with_op(reshape)).noting("it moves no element: a reshape"))
}

fn merge_reshapes(graph: &Graph, node: NodeId) -> Result<Patch, Skip> {
    let (_, [between]) = graph.matches::<Reshape, 1>(node)?;
    let x = graph.matches::<Reshape, 1>(between.node()).map_or(between, |(_, [x])| x);
    let (from, to) = (graph.ty(x), graph[node].ty());
    if permutation::is_same_type(from, to) {
        return Ok(Patch::forward(x).noting("it restores the shape"));
    }
    let reshape = permutation::reshape_to(from, to).filter(|_| x != between).ok_or(Skip::NoMatch)?;
    Ok(Patch::replace(node, graph[node].with_operands([x]).with_op(reshape))
        .noting("merged with the reshape before it"))
}
