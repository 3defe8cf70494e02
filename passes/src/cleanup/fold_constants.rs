//! `fold-constants`.

use qcc_ir::ops::{Cast, Constant, Dequantize, FakeQuant, MatMul, Reshape, Slice, Transpose};
use qcc_ir::{Graph, NodeId, Tensor, evaluate_node};

use super::bodies;
use super::constants::{Move, MovedConstant, stored_constant};
use crate::{Context, Match, Pass, PassError, Patch, Rewrite, Skip};

/// A result may be larger than its operands up to this many bytes, which holds masks and tables of positions.
const MAX_GROWN_BYTES: usize = 1 << 20;

pub(super) struct FoldConstants;

impl Pass for FoldConstants {
    fn name(&self) -> &str {
        "fold-constants"
    }

    fn summary(&self) -> &str {
        "Computes what depends only on constants and fixed shapes; weights stay on their grids"
    }

    fn run(&self, graph: &mut Graph, context: &mut Context) -> Result<(), PassError> {
        let rewrite = Rewrite::new(self.name(), fold_known)
            .or(fold_operator)
            .or(move_stored_constant)
            .or(fix_reshape)
            .or(fix_slice)
            .or(bodies::pick_branch)
            .or(bodies::read_directly)
            .or(bodies::drop_met_requirement);
        loop {
            let before = context.rewrite_count();
            rewrite.run(graph, context)?;
            let free = free_sizes(graph);
            if context.rewrite_count() == before || free == 0 {
                return Ok(());
            }
            // New constants may settle sizes further on, and those may let more fold.
            let inferred = graph.specialised(&[])?;
            if free_sizes(&inferred) >= free {
                return Ok(());
            }
            *graph = inferred;
        }
    }
}

fn free_sizes(graph: &Graph) -> usize {
    let types = graph.live_order().into_iter().flat_map(|node| graph[node].types());
    types.flat_map(|ty| &ty.shape).filter(|dim| dim.fixed().is_none()).count()
}

fn replace_by_constants(node: NodeId, tensors: Vec<Tensor>) -> Patch {
    let patch = Patch::build_all(move |graph| {
        let name = graph[node].name().to_owned();
        Ok(tensors.into_iter().map(|tensor| graph.add_constant(&name, tensor)).collect())
    });
    patch.keeping_name_of(node).noting("folded")
}

/// A weight that is stored in fewer bits than it is computed with stays that way.
fn is_stored_weight(graph: &Graph, node: NodeId) -> bool {
    let (node, result) = (&graph[node], graph[node].ty());
    let widens = || node.present_operands().any(|x| graph.ty(x).elem.dtype().size() < result.elem.dtype().size());
    node.is::<Dequantize>()
        || node.is::<FakeQuant>()
        || node.is::<Cast>() && result.elem.is_float() && result.rank() >= 2 && widens()
}

/// Shape arithmetic, which type inference has worked out already.
fn fold_known(graph: &Graph, node: NodeId) -> Result<Patch, Skip> {
    let stays =
        graph[node].is::<Constant>() || is_stored_weight(graph, node) || is_transpose_of_shared_weight(graph, node);
    let known = graph.known(node.value()).filter(|_| !stays);
    Ok(replace_by_constants(node, vec![known.ok_or(Skip::NoMatch)?.clone()]))
}

fn fold_operator(graph: &Graph, id: NodeId) -> Result<Patch, Skip> {
    let node = &graph[id];
    if node.operands().is_empty() || is_stored_weight(graph, id) || is_transpose_of_shared_weight(graph, id) {
        return Err(Skip::NoMatch);
    }
    let operands = node.operands().iter().map(|slot| slot.map(|value| graph.matches_constant(value)).transpose());
    let operands: Vec<_> = operands.collect::<Result<_, _>>()?;
    let read: usize = operands.iter().flatten().map(|tensor| tensor.bytes().len()).sum();
    let check_size = |bytes: usize| match bytes > read.max(MAX_GROWN_BYTES) {
        true => Err(Skip::because(format!("it would turn {read} bytes of constants into {bytes}"))),
        false => Ok(()),
    };
    check_size(node.types().iter().map(|ty| ty.element_count().unwrap_or(0) * ty.elem.dtype().size()).sum())?;
    let results = evaluate_node(node, &operands, graph.rounding()).map_err(|error| error.cause().clone())?;
    check_size(results.iter().map(|tensor| tensor.bytes().len()).sum())?;
    Ok(replace_by_constants(id, results))
}

/// A tied weight, such as an embedding that is also the last layer. The matmul reads it transposed, without a copy.
fn is_transpose_of_shared_weight(graph: &Graph, node: NodeId) -> bool {
    let Ok((transpose, [weight])) = graph.matches::<Transpose, 1>(node) else { return false };
    let is_weight_of = |reader: NodeId| graph[reader].is::<MatMul>() && graph[reader].operand(1) == Some(node.value());
    transpose.perm == [1, 0]
        && graph.only_use(weight).is_none()
        && graph.only_reader(node.value()).is_some_and(is_weight_of)
}

/// `transpose(dequantize(w))` becomes `dequantize(w')`, and likewise for reshapes, fake-quants and casts.
fn move_stored_constant(graph: &Graph, node: NodeId) -> Result<Patch, Skip> {
    let x = graph[node].operand(0).filter(|&x| stored_constant(graph, x).is_some_and(|stored| stored != x));
    let x = x.filter(|_| !is_transpose_of_shared_weight(graph, node)).ok_or(Skip::NoMatch)?;
    let step = match graph[node].op_as::<Transpose>() {
        Some(transpose) => Move::Transpose(transpose.perm.clone()),
        None if graph[node].is::<Reshape>() => Move::Reshape(graph[node].ty().fixed_shape().ok_or(Skip::NoMatch)?),
        None => return Err(Skip::NoMatch),
    };
    let moved = MovedConstant::new(graph, x, &[step])?;
    Ok(Patch::build(|graph| moved.add_to(graph)).noting("applied to the stored weights"))
}

/// A reshape whose result's shape follows from its operand's needs no shape arithmetic.
fn fix_reshape(graph: &Graph, node: NodeId) -> Result<Patch, Skip> {
    let (_, [x, _]) = graph.matches::<Reshape, 2>(node)?;
    let reshape = Reshape::between(&graph.ty(x).shape, &graph[node].ty().shape).ok_or(Skip::NoMatch)?;
    Ok(Patch::replace(node, graph[node].with_operands([x]).with_op(reshape)).noting("its shape is now an attribute"))
}

fn fix_slice(graph: &Graph, node: NodeId) -> Result<Patch, Skip> {
    let (slice, [x, starts, ends]) = graph.matches::<Slice, 3>(node)?;
    let mut slice = slice.clone();
    (slice.starts, slice.ends) = (graph.matches_constant(starts)?.to_i64(), graph.matches_constant(ends)?.to_i64());
    Ok(Patch::replace(node, graph[node].with_operands([x]).with_op(slice)).noting("its bounds are now attributes"))
}
