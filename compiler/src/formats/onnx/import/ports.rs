//! A model's inputs and outputs.

use qcc_ir::ops::{Input, Reinterpret};
use qcc_ir::{Dim, Graph, OpError, TensorType, Use, Value, Values, ensure};

use crate::formats::onnx::{elements, proto};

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

/// Whether the file says that this output is `float16`.
pub fn is_half(output: &proto::ValueInfo) -> bool {
    let code = output.ty.as_ref().and_then(|ty| ty.tensor_type.as_ref()).map(|ty| ty.elem_type);
    code.is_some_and(|code| elements::dtype(code) == Ok(qcc_ir::DType::F16))
}

/// The graph with a grid on each integer input that is only ever read through that grid.
pub fn with_quantized_inputs(graph: Graph) -> Result<Graph, qcc_ir::Error> {
    let quantized_type = |input: Value| {
        let view = |place| match place {
            Use::Operand(reader, _) if graph[reader].is::<Reinterpret>() => Some(graph[reader].ty()),
            _ => None,
        };
        let views: Vec<_> = graph.uses(input).into_iter().map(view).collect::<Option<_>>()?;
        views.first().copied().filter(|ty| ty.elem.per_tensor_grid().is_ok() && views.iter().all(|view| view == ty))
    };
    let types: std::collections::HashMap<_, _> =
        graph.inputs().iter().filter_map(|&input| Some((input, quantized_type(input)?.clone()))).collect();
    if types.is_empty() {
        return Ok(graph);
    }
    graph.rebuilt(|new, id, operands| match (types.get(&id.value()), graph[id].operand(0)) {
        (Some(ty), _) if graph[id].is::<Input>() => {
            Ok(Values::from_elem(new.add_input(graph.value_name(id.value()), ty.clone())?, 1))
        }
        (_, Some(input)) if types.contains_key(&input) => Ok(operands.into_iter().flatten().collect()),
        _ => new.copy_node(&graph, id, operands),
    })
}
