//! Moving a transpose from a node's operands to its result.

use std::sync::Arc;

use qcc_ir::ops::{ArgExtreme, Concat, FakeQuant, Gather, Pad, Reduce, Reshape, Slice, Softmax, Transpose};
use qcc_ir::{Dim, Error, Graph, NodeId, OperandRole, Operator, TensorType, Use, Value};

use super::permutation::{as_reshape, inverse};
use crate::cleanup::constants::{Move, MovedConstant, moved_fake_quant, stored_constant};
use crate::{Match, Patch, Skip};

/// How many readers of an operand are searched for a transpose that already gives it the other layout.
const MAX_READERS_SEARCHED: usize = 8;

/// An operator that works on untransposed operands, and the transpose that its result then needs.
pub(crate) struct Sunk {
    pub op: Arc<dyn Operator>,
    pub perm: Vec<usize>,
}

/// What `op`, whose result has type `ty`, becomes when `perm` is taken off its data operands.
pub(crate) fn sunk(op: &Arc<dyn Operator>, ty: &TensorType, perm: &[usize]) -> Option<Sunk> {
    let back = inverse(perm);
    let same_rank = |op: Arc<dyn Operator>| Some(Sunk { op, perm: perm.to_vec() });
    let source_axes = |axes: &[usize]| axes.iter().map(|&axis| perm[axis]).collect::<Vec<_>>();
    let without = |removed: &[usize]| {
        let kept = perm.iter().filter(|axis| !removed.contains(axis));
        kept.clone().map(|axis| kept.clone().filter(|other| *other < axis).count()).collect()
    };
    if let Some(reduce) = op.downcast::<Reduce>() {
        let mut axes = source_axes(&reduce.axes);
        axes.sort();
        let perm = if reduce.keep_dims { perm.to_vec() } else { without(&axes) };
        return Some(Sunk { op: Arc::new(Reduce::new(reduce.kind, axes, reduce.keep_dims)), perm });
    }
    if let Some(mut search) = op.downcast::<ArgExtreme>().cloned() {
        search.axis = perm[search.axis];
        let perm = if search.keep_dims { perm.to_vec() } else { without(&[search.axis]) };
        return Some(Sunk { op: Arc::new(search), perm });
    }
    if let Some(gather) = op.downcast::<Gather>().filter(|_| ty.rank() + 1 == perm.len()) {
        return Some(Sunk { op: Arc::new(Gather::new(perm[gather.axis])), perm: without(&[perm[gather.axis]]) });
    }
    if ty.rank() != perm.len() {
        None
    } else if op.is_elementwise() {
        same_rank(op.clone())
    } else if let Some(fake_quant) = op.downcast::<FakeQuant>() {
        same_rank(Arc::new(moved_fake_quant(fake_quant, ty, &[Move::Transpose(back)]).ok()?))
    } else if let Some(concat) = op.downcast::<Concat>() {
        same_rank(Arc::new(Concat::new(perm[concat.axis])))
    } else if let Some(gather) = op.downcast::<Gather>() {
        same_rank(Arc::new(Gather::new(perm[gather.axis])))
    } else if let Some(mut pad) = op.downcast::<Pad>().cloned() {
        pad.pads = back.iter().map(|&axis| pad.pads[axis]).collect();
        same_rank(Arc::new(pad))
    } else if let Some(mut slice) = op.downcast::<Slice>().cloned() {
        slice.axes = source_axes(&slice.axes);
        same_rank(Arc::new(slice))
    } else if let Some(mut softmax) = op.downcast::<Softmax>().cloned() {
        // Rows are what kernels and file formats are good at.
        let leaves_last_axis = softmax.axis + 1 == perm.len() && perm[softmax.axis] != softmax.axis;
        softmax.axis = perm[softmax.axis];
        same_rank(Arc::new(softmax)).filter(|_| !leaves_last_axis)
    } else {
        None
    }
}

/// Whether the operand at `index` is laid out like the result.
fn follows_layout(op: &dyn Operator, index: usize, ty: &TensorType) -> bool {
    op.is_elementwise() || op.operand_role(index, ty) == OperandRole::Data
}

/// An operand without the transpose, which costs nothing to get.
enum Untransposed {
    Existing(Option<Value>),
    Constant(MovedConstant),
    Reshaped(Value, Reshape),
}

impl Untransposed {
    fn of(graph: &Graph, value: Value, decider: Value, broadcasts: bool) -> Result<Self, Skip> {
        let (ty, perm) = (graph.ty(value), &graph.matches::<Transpose, 1>(decider.node())?.0.perm);
        if let Ok((transpose, [x])) = graph.matches::<Transpose, 1>(value.node())
            && transpose.perm == *perm
        {
            return Ok(Self::Existing(Some(x)));
        }
        if broadcasts && ty.element_count() == Some(1) {
            return Ok(Self::Existing(Some(value)));
        }
        let ones = std::iter::repeat_n(Dim::from(1), perm.len() - ty.rank());
        let (padded, back) = (ty.with_shape(ones.chain(ty.shape.iter().cloned())), inverse(perm));
        // Only if the sinking transpose then goes, or the node could turn back and forth between the two.
        let may_turn = |reader: NodeId| reader != decider.node() && graph.only_use(decider).is_some();
        let undoes = |&id: &NodeId| graph[id].op_as::<Transpose>().is_some_and(|op| op.perm == back) && may_turn(id);
        let reader = |place| if let Use::Operand(reader, _) = place { Some(reader) } else { None };
        if let Some(twin) = graph.each_use(value).take(MAX_READERS_SEARCHED).filter_map(reader).find(undoes) {
            return Ok(Self::Existing(Some(twin.value())));
        }
        if let Some(shape) = stored_constant(graph, value).and(padded.fixed_shape()) {
            return MovedConstant::new(graph, value, &[Move::Reshape(shape), Move::Transpose(back)])
                .map(Self::Constant);
        }
        let reshape = as_reshape(&padded, &back).and_then(|_| {
            Reshape::between(&ty.shape, &back.iter().map(|&axis| padded.shape[axis].clone()).collect::<Vec<_>>())
        });
        let blocked = || Skip::because(format!("`{}` is laid out another way", graph.value_name(value).escape_debug()));
        Ok(Self::Reshaped(value, reshape.ok_or_else(blocked)?))
    }

    fn add_to(self, graph: &mut Graph) -> Result<Option<Value>, Error> {
        match self {
            Self::Existing(slot) => Ok(slot),
            Self::Constant(constant) => constant.add_to(graph).map(Some),
            Self::Reshaped(value, reshape) => {
                let name = format!("{}.reshaped", graph.value_name(value));
                graph.add(&name, reshape, &[value]).map(Some)
            }
        }
    }
}

pub(super) fn through_node(graph: &Graph, id: NodeId) -> Result<Patch, Skip> {
    let node = &graph[id];
    let is_moved = |index: usize| node.operand(index).filter(|&x| follows_layout(node.op(), index, graph.ty(x)));
    let moved = || (0..node.operands().len()).filter_map(is_moved);
    let rank = moved().map(|x| graph.ty(x).rank()).max().filter(|_| node.types().len() == 1).ok_or(Skip::NoMatch)?;
    let transposed = moved().filter(|&x| graph.ty(x).rank() == rank && graph[x.node()].is::<Transpose>());
    // The largest operand decides: a smaller one may follow it by a mere reshape.
    let decider = transposed.min_by_key(|&x| graph.ty(x).shape.iter().filter(|dim| dim.is(1)).count());
    let decider = decider.ok_or(Skip::NoMatch)?;
    let (transpose, [_]) = graph.matches::<Transpose, 1>(decider.node())?;
    let Sunk { op, perm } = sunk(&node.shared_op(), node.ty(), &transpose.perm).ok_or(Skip::NoMatch)?;
    let operand = |index: usize| match is_moved(index) {
        Some(value) => Untransposed::of(graph, value, decider, op.is_elementwise()),
        None => Ok(Untransposed::Existing(node.operand(index))),
    };
    let operands: Vec<_> = (0..node.operands().len()).map(operand).collect::<Result<_, _>>()?;
    let (elem, name) = (node.ty().transposed(&inverse(&perm))?.elem, format!("{}.transposed", node.name()));
    let patch = Patch::build(move |graph| {
        let operands: Vec<_> = operands.into_iter().map(|operand| operand.add_to(graph)).collect::<Result<_, _>>()?;
        let result = graph.insert(graph[id].with_operands(operands).with_shared_op(op).declaring([elem]))?.value();
        if perm.is_sorted() { Ok(result) } else { graph.add(&name, Transpose::new(perm), &[result]) }
    });
    Ok(patch.noting("the transpose before it now follows it"))
}
