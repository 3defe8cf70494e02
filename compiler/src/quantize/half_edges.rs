//! Taking `float16` off a model's edges, where integers are to replace it.

use qcc_ir::ops::{Cast, Input};
use qcc_ir::{DType, ElemType, Error, Graph, Use, Values};

/// The graph with `f32` for each `f16` input that is only cast, and for each output that is a cast to `f16`.
pub(super) fn widened(graph: &Graph) -> Result<Graph, Error> {
    let mut new = graph.rebuilt(|new, id, operands| {
        let is_cast = |place| matches!(place, Use::Operand(reader, _) if graph[reader].is::<Cast>());
        let (value, ty) = (id.value(), graph[id].ty());
        if graph[id].is::<Input>() && ty.elem.dtype() == DType::F16 && graph.uses(value).into_iter().all(is_cast) {
            return Ok(Values::from_elem(new.add_input(graph.value_name(value), ty.with_elem(ElemType::F32))?, 1));
        }
        new.copy_node(graph, id, operands)
    })?;
    for (index, output) in new.outputs().to_vec().into_iter().enumerate() {
        let node = &new[output.value.node()];
        let narrows = node.is::<Cast>() && node.ty().elem.dtype() == DType::F16;
        if let Some(wide) = node.operand(0).filter(|&x| narrows && new.ty(x).elem == ElemType::F32) {
            new.set_use(Use::Output(index), wide);
        }
    }
    Ok(new)
}
