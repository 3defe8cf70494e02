//! Branches and loops. A body reads what it captures by the names that those tensors have around it.

use qcc_ir::ops::{If, Loop};
use qcc_ir::{DType, Graph, OpError, TensorType, Value};

use super::draft::{graph, port};
use super::site::{Site, lacks};
use super::writer::{Result, Writer, natural};
use crate::onnx::proto;

/// `body` as an attribute. `own` are the tensors of its first inputs, `inputs` its ports, and it captures the rest.
fn body_attribute(
    s: &Site,
    name: &str,
    body: &Graph,
    own: &[String],
    inputs: Vec<proto::ValueInfo>,
) -> Result<proto::Attribute> {
    let operands: Vec<_> = s.node.present_operands().collect();
    let captured = &operands[operands.len() - (body.inputs().len() - own.len())..];
    let mut tensors: Vec<_> = own
        .iter()
        .zip(body.inputs())
        .map(|(tensor, &input)| (tensor.clone(), natural(body.ty(input).rank())))
        .collect();
    for &value in captured {
        let order = s.own_order(value).unwrap_or_else(|| natural(s.graph.ty(value).rank()));
        tensors.push((s.stored(value, &order)?, order));
    }

    let first_node = s.draft.borrow().node_count();
    let writer = Writer::new(body, s.draft, s.opset, s.runtime);
    for (&input, (tensor, order)) in body.inputs().iter().zip(tensors) {
        writer.define(input, tensor, order);
    }
    let results = super::write_nodes(&writer).map_err(|fault| match fault.cause() {
        OpError::Unsupported(what) => OpError::Unsupported(format!("{what} in its body")),
        _ => fault.in_body(),
    })?;
    s.require_opset(writer.needed_opset.get());
    let types = body.outputs().iter().map(|output| body.ty(output.value));
    Ok(graph(name, s.draft.borrow_mut().take_body(first_node, name, inputs, results.iter().zip(types))))
}

/// Adds the node, whose results are stored as the bodies store them.
fn finish(s: &Site, op_type: &str, inputs: &[String], attributes: Vec<proto::Attribute>) {
    let inputs: Vec<_> = inputs.iter().map(String::as_str).collect();
    let tensors = s.draft.borrow_mut().node(op_type, &inputs, attributes, s.node.types().len());
    for (value, tensor) in s.graph.results(s.id).into_iter().zip(tensors) {
        s.draft.borrow_mut().name_result(&tensor, s.graph.value_name(value));
        s.define(value, tensor, natural(s.graph.ty(value).rank()));
    }
}

fn stored(s: &Site, value: Value) -> Result {
    s.stored(value, &natural(s.graph.ty(value).rank()))
}

pub fn branch(s: &Site, _: &If) -> Result<()> {
    let condition = s.input(0)?;
    let bodies = ["then_branch", "else_branch"].into_iter().zip(s.node.op().bodies());
    let attributes =
        bodies.map(|(name, body)| body_attribute(s, name, body, &[], Vec::new())).collect::<Result<_>>()?;
    finish(s, "If", &[condition], attributes);
    Ok(())
}

pub fn repeat(s: &Site, op: &Loop) -> Result<()> {
    let [body] = s.node.op().bodies() else { return lacks("a loop without a body") };
    let as_scalar = |slot: usize| match s.node.operand(slot) {
        Some(value) if s.graph.ty(value).rank() > 0 => Ok(s.op("Squeeze", &[&s.input(slot)?])),
        _ => s.input(slot),
    };
    // Without a first condition, ONNX lets a runtime ignore the body's.
    let starts =
        if s.node.operand(Loop::CONDITION).is_some() { as_scalar(Loop::CONDITION)? } else { s.scalar(DType::Bool, 1)? };
    let mut inputs = vec![as_scalar(Loop::STEPS)?, starts];
    for index in 0..op.carried {
        inputs.push(stored(s, s.operand(Loop::FIRST_CARRIED + index)?)?);
    }

    let passed = &body.inputs()[..=op.carried];
    let own: Vec<_> = passed.iter().map(|&input| s.draft.borrow_mut().fresh_name(body.value_name(input))).collect();
    let mut ports: Vec<_> = own.iter().zip(passed).map(|(name, &input)| port(name, body.ty(input))).collect();
    let goes_on = s.draft.borrow_mut().fresh_name("goes_on");
    ports.insert(1, port(&goes_on, &TensorType::new(DType::Bool, [0usize; 0])));
    finish(s, "Loop", &inputs, vec![body_attribute(s, "body", body, &own, ports)?]);
    Ok(())
}
