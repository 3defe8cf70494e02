//! Inputs that are added to attention scores, where −∞ is a proper value.

use qcc_ir::ops::{Attention, Binary, Cast, ShapeOf, Softmax};
use qcc_ir::{Graph, Role, Use, Value};

/// How many reshapes and sums may lie between a mask and its softmax.
const MAX_STEPS: usize = 6;

pub(super) fn is_mask(graph: &Graph, input: Value) -> bool {
    graph.ty(input).elem.is_float() && only_masks(graph, input, false, MAX_STEPS)
}

fn only_masks(graph: &Graph, value: Value, is_added: bool, steps: usize) -> bool {
    let masks = |place: Use| {
        let Use::Operand(reader, slot) = place else { return false };
        let node = &graph[reader];
        let adds = node.op_as() == Some(&Binary::ADD);
        let passes_on = adds || node.is::<Cast>() || node.op().role() == Role::MovesValues;
        (node.is::<Attention>() && slot == 3)
            || (node.is::<Softmax>() && is_added)
            || (passes_on && steps > 0 && only_masks(graph, reader.value(), is_added || adds, steps - 1))
    };
    let mut uses = graph.uses(value);
    uses.retain(|&place| !matches!(place, Use::Operand(reader, _) if graph[reader].is::<ShapeOf>()));
    !uses.is_empty() && uses.into_iter().all(masks)
}
