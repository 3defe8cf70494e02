//! The form that TensorRT asks for: symmetric `int8`, and pairs of conversions only where they pay.
//!
//! TensorRT does not read a pair after each operator as an integer graph. It fuses a layer with its bias, its residual
//! add and its activation, and each pair in between would stop that. So only what a layer reads stays on its grid, with
//! the skip input of a residual add. Biases are floats, and so are 16-bit activations.

use std::collections::HashSet;

use qcc_ir::ops::{
    AvgPool, Binary, BinaryKind, BlockMatMul, Cast, Dequantize, DynamicMatMul, MatMul, Quantize, QuantizeRows, Reduce,
    ReduceKind, Requantize, Transpose,
};
use qcc_ir::settings::Rules;
use qcc_ir::{
    DType, ElemType, Error, Graph, Grid, NodeId, OpError, OperandRole, Operands, Role, Tensor, Use, Value, Values,
};

/// The target's name, which a model that was quantized for it carries in its metadata.
pub const TARGET: &str = "tensorrt";

pub fn rules() -> Rules {
    let mut rules = Rules::default();
    rules.activation_bits = vec![8, 16];
    rules.signed_activations = Some(true);
    rules.symmetric_activations = true;
    rules.symmetric_weights = true;
    rules.fuses_residuals = true;
    rules
}

/// TensorRT takes no ranges as it runs, so a layer that would keeps only its integer weights.
pub fn without_dynamic_layers(graph: &Graph) -> Result<Graph, Error> {
    graph.rebuilt(|new, id, operands| {
        let node = &graph[id];
        let operand = |slot: usize| operands.get(slot).copied().flatten();
        let rows = operand(0).filter(|&x| node.is::<DynamicMatMul>() && new.producer::<QuantizeRows>(x).is_some());
        let [x, weights, bias] = match rows {
            Some(rows) => [new[rows.node()].operand(0), operand(3), operand(4)],
            None if node.is::<BlockMatMul>() => [0, 1, 2].map(operand),
            None => [None; 3],
        };
        let Some(weights) = weights else { return new.copy_node(graph, id, operands) };
        let weights = new.add(node.name(), Dequantize, &[weights])?;
        let operands = [x, Some(weights), bias];
        let product = new.insert(node.with_operands(operands).with_op(MatMul::new(true)))?;
        Ok(new.results(product))
    })
}

/// The graph with float operators, and a `quantize` and a `dequantize` wherever TensorRT wants a pair.
pub fn with_pairs_placed(graph: &Graph) -> Result<Graph, Error> {
    let paired = paired_values(graph);
    let mut new = graph.rebuilt(|new, id, operands| {
        let mut results = in_float(graph, new, id, operands)?;
        for (result, source) in results.iter_mut().zip(graph.results(id)) {
            let name = graph.value_name(source);
            let elem = &graph.ty(source).elem;
            if elem.is_quantized() && paired.contains(&source) && !new.ty(*result).elem.is_quantized() {
                *result = new.add_as(name, Quantize, &[*result], elem.clone())?;
            }
            if let Some(grid) = new.ty(*result).elem.grid() {
                check(grid).map_err(|cause| cause.at(name))?;
                *result = new.add(name, Dequantize, &[*result])?;
            }
        }
        Ok(results)
    })?;
    for (index, output) in graph.outputs().iter().enumerate() {
        let elem = &graph.ty(output.value).elem;
        if let Some(grid) = elem.grid() {
            check(grid).map_err(|cause| cause.at(&output.name))?;
            let integers = new.add_as(&output.name, Quantize, &[new.outputs()[index].value], elem.clone())?;
            new.set_use(Use::Output(index), integers);
        }
    }
    Ok(new)
}

fn check(grid: &Grid) -> Result<(), OpError> {
    if grid.storage().dtype() == DType::I8 && grid.zero_points().iter().all(|&zero_point| zero_point == 0) {
        return Ok(());
    }
    Err(OpError::Unsupported("for TensorRT, a grid that is not signed, symmetric and of at most 8 bits".into()))
}

/// Adds node `id` of `old` on the real values of its operands. Only inputs and weights come out as integers.
fn in_float(old: &Graph, new: &mut Graph, id: NodeId, mut operands: Operands) -> Result<Values, Error> {
    let node = &old[id];
    let name = old.value_name(id.value());
    let blame = |cause: OpError| cause.at(node.name());
    let real_elem = |elem: &ElemType| if elem.is_quantized() { ElemType::F32 } else { elem.clone() };
    if let Some(tensor) =
        old.constant(id.value()).filter(|tensor| tensor.elem().is_quantized() && tensor.dtype().size() > 1)
    {
        return Ok(Values::from_elem(new.add_constant(name, tensor.converted(DType::F32).map_err(blame)?), 1));
    }
    let Some(first) = operands.first().copied().flatten() else { return new.copy_node(old, id, operands) };
    if node.is::<Quantize>() || node.is::<Requantize>() || node.is::<Dequantize>() {
        let elem = real_elem(&node.ty().elem);
        let result = match new.constant(first).filter(|_| node.is::<Quantize>()) {
            Some(weights) => new.add_constant(name, weights.converted(node.ty().elem.clone()).map_err(blame)?),
            None if new.ty(first).elem == elem => first,
            None => new.add_as(name, Cast, &[first], elem)?,
        };
        return Ok(Values::from_elem(result, 1));
    }
    for (slot, operand) in operands.iter_mut().enumerate() {
        if let Some(bias) = real_bias(old, id, slot) {
            *operand = Some(new.add_constant(&format!("{name}/bias"), bias));
        }
    }
    let copy = new.insert(node.with_operands(operands).declaring(node.types().iter().map(|ty| real_elem(&ty.elem))))?;
    Ok(new.results(copy))
}

/// The real values of the operand at `slot`, if it is an integer bias.
fn real_bias(graph: &Graph, id: NodeId, slot: usize) -> Option<Tensor> {
    let node = &graph[id];
    let bias = node.operand(slot).filter(|&bias| node.op().operand_role(slot, graph.ty(bias)) == OperandRole::Bias)?;
    let data = graph.ty(node.operand(0)?).elem.grid()?;
    let weights = graph.ty(node.operand(slot.checked_sub(1)?)?).elem.grid()?;
    let bias = graph.constant(bias)?;
    let real = |(channel, &steps): (usize, &f64)| steps as f32 * data.scale() * weights.channel(channel).0;
    Some(Tensor::from_vec(bias.shape(), bias.to_f64().iter().enumerate().map(real).collect()))
}

/// The values that should lie on a grid, if they have one of 8 bits or fewer.
fn paired_values(graph: &Graph) -> HashSet<Value> {
    let mut wanted = HashSet::new();
    for id in graph.live_order().into_iter().rev() {
        let node = &graph[id];
        let is_wanted = graph.results(id).iter().any(|result| wanted.contains(result));
        let is_pool = node.is::<AvgPool>() || node.op_as::<Reduce>().is_some_and(|op| op.kind == ReduceKind::Mean);
        let moves = matches!(node.op().role(), Role::MovesValues | Role::JoinsValues) || node.is::<Dequantize>();
        if is_layer(graph, id) || (is_wanted && (moves || is_pool)) {
            wanted.extend(node.present_operands());
        } else if let Some(skip) = skip_input(graph, id) {
            wanted.insert(skip);
        }
    }
    // Most transposes are never written, and TensorRT moves a pair across the rest.
    wanted.retain(|&value| graph.ty(value).elem.dtype().size() == 1 && graph.producer::<Transpose>(value).is_none());
    wanted
}

fn is_layer(graph: &Graph, id: NodeId) -> bool {
    let is_weight = |(slot, operand): (usize, &Option<Value>)| {
        operand.is_some_and(|x| matches!(graph[id].op().operand_role(slot, graph.ty(x)), OperandRole::Weight { .. }))
    };
    graph[id].operands().iter().enumerate().any(is_weight)
}

/// What an add joins to the result of a layer that it alone reads.
fn skip_input(graph: &Graph, id: NodeId) -> Option<Value> {
    let node = &graph[id];
    node.op_as::<Binary>().filter(|op| op.kind == BinaryKind::Add)?;
    let is_fused = |mut value: Value| {
        while graph.only_use(value).is_some() && graph[value.node()].op().role() == Role::Converts {
            let Some(earlier) = graph[value.node()].operand(0) else { break };
            value = earlier;
        }
        graph.only_use(value).is_some() && is_layer(graph, value.node())
    };
    let (first, second) = (node.operand(0)?, node.operand(1)?);
    if is_fused(first) { Some(second) } else { is_fused(second).then_some(first) }
}
