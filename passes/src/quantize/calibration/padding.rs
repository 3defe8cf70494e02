//! Padded positions, which hold values that nothing reads and so must not set a range.

use indexmap::IndexSet;
use qcc_ir::ops::{Attention, Binary, MatMul, Softmax, Where};
use qcc_ir::{DType, Graph, NodeId, Tensor, Value};

/// The longest run of scales and masks between a product and its softmax.
const MAX_STEPS: usize = 6;

/// Whether the graph has attention, as one operator or as a softmax of masked scores.
pub fn has_attention(graph: &Graph) -> bool {
    graph.live_order().into_iter().any(|id| graph[id].is::<Attention>() || masked_softmax(graph, id).is_some())
}

/// The masks of the graph's attention, recognised or not. Their values say which positions are padding.
pub(super) fn attention_masks(graph: &Graph) -> Vec<Value> {
    let mask = |id: NodeId| match graph[id].is::<Attention>() {
        true => graph[id].operand(3),
        false => masked_softmax(graph, id)?.mask,
    };
    graph.live_order().into_iter().filter_map(mask).collect::<IndexSet<_>>().into_iter().collect()
}

/// A softmax of masked scores that is not part of an [`Attention`], as when its probabilities are a model output.
pub(crate) struct MaskedSoftmax {
    /// The nodes from the softmax back to the product that gives the scores.
    pub nodes: Vec<NodeId>,
    /// The mask, if it is added.
    mask: Option<Value>,
}

pub(crate) fn masked_softmax(graph: &Graph, id: NodeId) -> Option<MaskedSoftmax> {
    let mut value = graph[id].operand(0).filter(|_| graph[id].is::<Softmax>() && graph[id].ty().rank() > 2)?;
    let (mut found, mut is_masked) = (MaskedSoftmax { nodes: vec![id], mask: None }, false);
    while !graph[value.node()].is::<MatMul>() {
        let node = &graph[value.node()];
        let scores = node.present_operands().find(|&operand| is_scores(graph, operand, MAX_STEPS))?;
        if node.op_as() == Some(&Binary::ADD) {
            found.mask = found.mask.or(node.present_operands().find(|&operand| operand != scores));
        }
        is_masked |= found.mask.is_some() || node.is::<Where>();
        found.nodes.push(Some(value.node()).filter(|_| is_step(graph, value))?);
        value = scores;
    }
    found.nodes.push(value.node());
    is_masked.then_some(found)
}

fn is_step(graph: &Graph, value: Value) -> bool {
    graph[value.node()].op().is_elementwise() && graph.ty(value).elem.is_float()
}

/// Whether `value` comes from a product of two activations, element by element.
fn is_scores(graph: &Graph, value: Value, steps: usize) -> bool {
    let node = &graph[value.node()];
    if node.is::<MatMul>() {
        return node.present_operands().all(|operand| graph.constant(operand).is_none());
    }
    steps > 0 && is_step(graph, value) && node.present_operands().any(|operand| is_scores(graph, operand, steps - 1))
}

/// The positions of one sample that no query attends to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct PaddedPositions {
    /// For each mask that has any, for each sequence of the batch, whether each position is padding.
    masks: Vec<Vec<Vec<bool>>>,
}

impl PaddedPositions {
    /// Reads the values that the [`attention_masks`] took.
    pub fn new(masks: &[Tensor]) -> Self {
        let padding = |mask: &Tensor| {
            let keys = *mask.shape().last().filter(|&&keys| keys > 1 && !mask.is_empty())?;
            let sequences = if mask.rank() > 2 { mask.shape()[0] } else { 1 };
            let shuts_out = |x: f32| if mask.dtype() == DType::Bool { x == 0.0 } else { x <= Attention::SHUTS_OUT };
            let sequence =
                |rows: &[f32]| (0..keys).map(|key| rows[key..].iter().step_by(keys).all(|&x| shuts_out(x))).collect();
            let padded: Vec<Vec<bool>> = mask.to_f32().chunks(mask.len() / sequences).map(sequence).collect();
            padded.iter().flatten().any(|&padded| padded).then_some(padded)
        };
        Self { masks: masks.iter().filter_map(padding).collect() }
    }

    /// The tensor without its padded positions, with the axes before theirs folded into it. Its rank stays.
    ///
    /// Positions lie along the first axis, other than the last and the batch, that is as long as a mask.
    pub fn remove_from(&self, tensor: &Tensor) -> Tensor {
        let shape = tensor.shape();
        let without = |padded: &Vec<Vec<bool>>| {
            let has_batch = shape.len() > 2 && shape[0] == padded.len();
            let axis =
                (usize::from(has_batch)..shape.len().checked_sub(1)?).find(|&axis| shape[axis] == padded[0].len())?;
            let (count, row) = (shape[..=axis].iter().product::<usize>(), tensor.bytes().len());
            let is_padding = |at: usize| match has_batch {
                true => padded[at / (count / shape[0])][at % shape[axis]],
                false => padded.iter().all(|sequence| sequence[at % shape[axis]]),
            };
            let rows = tensor.bytes().chunks(row.checked_div(count).filter(|&row| row > 0)?).enumerate();
            let kept: Vec<_> = rows.filter(|&(at, _)| !is_padding(at)).map(|(_, row)| row).collect();
            let shape = [&vec![1; axis][..], &[kept.len()], &shape[axis + 1..]].concat();
            Tensor::from_bytes(tensor.elem().clone(), &shape, &kept.concat()).ok().filter(|kept| !kept.is_empty())
        };
        self.masks.iter().find_map(without).unwrap_or_else(|| tensor.clone())
    }
}
