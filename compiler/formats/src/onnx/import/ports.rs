//! A model's inputs and outputs.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;
use qcc_ir::ops::{Expand, Gather, Reinterpret, Reshape, ShapeOf, Slice, Transpose};
use qcc_ir::{Dim, ElemType, Graph, Node, NodeId, OpError, TensorType, Use, Value, Values, ensure};

use crate::onnx::{elements, proto};

/// The type of an input. `given` is the shape that the user asked for, which supplies a missing rank.
pub fn input_type(input: &proto::ValueInfo, given: Option<&[Dim]>) -> Result<TensorType, OpError> {
    let ty = input.ty.as_ref().and_then(|ty| ty.tensor_type.as_ref());
    let ty = ty.ok_or_else(|| OpError::Unsupported("an input that is a sequence, a map or an optional".into()))?;
    ensure!(ty.shape.is_some() || given.is_some(), "this input has no shape; give it one with `--shape`");
    let dim = |(axis, dim): (usize, &proto::Dimension)| match (dim.dim_value, dim.dim_param.as_deref()) {
        (Some(size @ 0..), _) => Dim::from(size as usize),
        // Exporters write these for any free size, so two of them need not be equal.
        (_, None | Some("" | "?" | "None" | "-1")) => Dim::symbol(&format!("{}_dim{axis}", input.name)),
        (_, Some(name)) => Dim::symbol(name),
    };
    let shape = ty.shape.as_ref().map(|shape| shape.dim.iter().enumerate().map(dim).collect::<Vec<_>>());
    Ok(TensorType::new(elements::dtype(ty.elem_type)?, shape.as_deref().or(given).unwrap_or_default()))
}

/// Words that exporters write for any free size.
const VAGUE_NAMES: [&str; 6] = ["dynamic", "dyn", "unk", "unknown", "none", "*"];

/// Gives an axis a name of its own where the file's does not say that it equals the earlier axes of that name.
///
/// That is so of a vague word, and of a name that stands twice in one input. A name that `is_given` a size stays.
pub fn part_vague_names(inputs: &mut IndexMap<&str, TensorType>, is_given: impl Fn(&str) -> bool) {
    let mut vague = HashSet::new();
    for ty in inputs.values() {
        let mut seen = HashSet::new();
        for name in ty.shape.iter().filter_map(Dim::as_symbol) {
            if (!seen.insert(name) || VAGUE_NAMES.contains(&name.to_lowercase().as_str())) && !is_given(name) {
                vague.insert(Dim::symbol(name));
            }
        }
    }
    let mut seen = HashSet::new();
    for (input, ty) in inputs {
        for (axis, dim) in ty.shape.iter_mut().enumerate() {
            if vague.contains(dim) && !seen.insert(dim.clone()) {
                *dim = Dim::symbol(&format!("{input}_dim{axis}"));
            }
        }
    }
}

/// Whether the node's result holds nothing but elements of its first operand.
fn rearranges(node: &Node) -> bool {
    node.is::<Transpose>() || node.is::<Reshape>() || node.is::<Slice>() || node.is::<Gather>() || node.is::<Expand>()
}

/// The one grid that an input's values are read through, however they are rearranged first, and the nodes that give it.
fn only_grid(graph: &Graph, input: Value) -> Option<(&ElemType, Vec<NodeId>)> {
    let (mut pending, mut views) = (vec![input], Vec::new());
    while let Some(value) = pending.pop() {
        for place in graph.uses(value) {
            match place {
                Use::Operand(reader, 0) if graph[reader].is::<Reinterpret>() => views.push(reader),
                Use::Operand(reader, 0) if rearranges(&graph[reader]) => pending.push(reader.value()),
                Use::Operand(reader, 0) if graph[reader].is::<ShapeOf>() => {}
                _ => return None,
            }
        }
    }
    let elem = &graph[*views.first()?].ty().elem;
    (elem.per_tensor_grid().is_ok() && views.iter().all(|&view| graph[view].ty().elem == *elem))
        .then_some((elem, views))
}

/// The graph with a grid on each integer input that is only ever read through that grid.
pub fn with_quantized_inputs(graph: Graph) -> Result<Graph, qcc_ir::Error> {
    let (mut elems, mut views) = (HashMap::new(), HashSet::new());
    for &input in graph.inputs() {
        if let Some((elem, own_views)) = only_grid(&graph, input) {
            elems.insert(input.node(), elem.clone());
            views.extend(own_views);
        }
    }
    if elems.is_empty() {
        return Ok(graph);
    }
    graph.rebuilt(|new, id, operands| match elems.get(&id) {
        Some(elem) => {
            let input = new.add_input(graph.value_name(id.value()), graph[id].ty().with_elem(elem.clone()))?;
            Ok(Values::from_elem(input, 1))
        }
        None if views.contains(&id) => Ok(operands.into_iter().flatten().collect()),
        None => new.copy_node(&graph, id, operands),
    })
}
