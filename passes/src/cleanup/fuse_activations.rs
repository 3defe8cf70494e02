//! `fuse-activations`.

use qcc_ir::ops::{Binary, BinaryKind, Clip, MaxPool, Reshape, Transpose};
use qcc_ir::settings::Rules;
use qcc_ir::{Clamp, DType, Graph, NodeId};

use super::copy_chain;
use crate::{Match, Patch, Rewrite, Skip};

/// How many nodes may stand between an operator and its activation.
const MAX_BETWEEN: usize = 4;

pub(super) fn pass(rules: &Rules) -> Rewrite {
    let rules = rules.clone();
    Rewrite::new("fuse-activations", move |graph, node| fuse(graph, node, &rules))
        .or(merge_clips)
        .or(bound_to_clip)
        .described("Fuses relu, relu6 and clip into the conv, matmul, add or mul before them")
}

fn fuse(graph: &Graph, node: NodeId, rules: &Rules) -> Result<Patch, Skip> {
    let (clip, [mut value]) = graph.matches::<Clip, 1>(node)?;
    // These keep the order of values, so a clamp before them is a clamp after them.
    let passes_clamp =
        |id: NodeId| graph[id].is::<Reshape>() || graph[id].is::<Transpose>() || graph[id].is::<MaxPool>();
    let mut between = Vec::new();
    while passes_clamp(value.node()) && between.len() < MAX_BETWEEN {
        between.push(value.node());
        value = graph[value.node()].operand(0).ok_or(Skip::NoMatch)?;
    }
    let (producer, elem) = (&graph[value.node()], &graph.ty(value).elem);
    let clamp = producer.op().fused_clamp().ok_or(Skip::NoMatch)?.followed_by(clip.clamp);
    if !elem.is_float() && !elem.is_quantized() {
        return Err(Skip::NoMatch);
    }
    between.iter().map(|node| node.value()).chain([value]).try_for_each(|value| graph.require_one_use(value))?;
    if *elem != graph[node].ty().elem {
        return Err(Skip::because("it also moves its values to another grid"));
    }
    if !rules.fuses(clamp) {
        return Err(Skip::because("the target does not fuse this activation"));
    }
    let op = producer.op().with_fused_clamp(clamp).ok_or(Skip::NoMatch)?;
    let fused = producer.with_operands(producer.operands().iter().copied()).with_shared_op(op);
    let patch = Patch::build(move |graph| {
        let fused = graph.insert(fused)?.value();
        copy_chain(graph, &between, fused)
    });
    Ok(patch.keeping_name_of(node).noting(format!("fused into `{}`", producer.name().escape_debug())))
}

fn merge_clips(graph: &Graph, node: NodeId) -> Result<Patch, Skip> {
    let (second, [between]) = graph.matches::<Clip, 1>(node)?;
    let (first, [x]) = graph.matches::<Clip, 1>(between.node())?;
    if !graph.ty(x).elem.is_float() {
        return Err(Skip::NoMatch);
    }
    graph.require_one_use(between)?;
    let merged = graph[node].with_operands([x]).with_op(Clip::new(first.clamp.followed_by(second.clamp)));
    Ok(Patch::replace(node, merged).noting("merged with the clip before it"))
}

/// Some exporters write a relu6 as `min(max(x, 0), 6)`.
fn bound_to_clip(graph: &Graph, node: NodeId) -> Result<Patch, Skip> {
    let (binary, [a, b]) = graph.matches::<Binary, 2>(node)?;
    let (x, bound) = if graph.constant(b).is_some() { (a, b) } else { (b, a) };
    let bound = graph.matches_constant(bound)?;
    if bound.len() != 1 || bound.dtype() != DType::F32 || bound.rank() > graph.ty(x).rank() {
        return Err(Skip::NoMatch);
    }
    let clamp = match (binary.kind, bound.to_f32()[0]) {
        (BinaryKind::Max, min) if !min.is_nan() => Clamp { min, ..Clamp::NONE },
        (BinaryKind::Min, max) if !max.is_nan() => Clamp { max, ..Clamp::NONE },
        _ => return Err(Skip::NoMatch),
    };
    Ok(Patch::replace(node, graph[node].with_operands([x]).with_op(Clip::new(clamp.followed_by(binary.clamp)))))
}
