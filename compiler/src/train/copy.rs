//! Copying a model into the graph of a training step, for a whole batch.

use std::collections::HashMap;

use qcc_ir::ops::{Constant, Reshape};
use qcc_ir::{Error, Graph, NewNode, NodeId, Operands, Value};

/// What each value of a model has become.
pub(super) type Copied = HashMap<Value, Value>;

/// Copies `source` into `target`, reading `inputs`, which may have more rows than its own.
///
/// `replace` may give a value to stand for a node, from the node's new operands. Other nodes get `prefix` before their
/// names.
pub(super) fn copy(
    target: &mut Graph,
    source: &Graph,
    inputs: &[Value],
    prefix: &str,
    mut replace: impl FnMut(&mut Graph, NodeId, &Operands) -> Result<Option<Value>, Error>,
) -> Result<Copied, Error> {
    let mut copied: Copied = source.inputs().iter().copied().zip(inputs.iter().copied()).collect();
    for id in source.live_order() {
        if copied.contains_key(&id.value()) {
            continue;
        }
        let (node, name) = (&source[id], format!("{prefix}{}", source[id].name()));
        let operands: Operands = node.operands().iter().map(|slot| slot.map(|operand| copied[&operand])).collect();
        let new = if let Some(value) = replace(target, id, &operands)? {
            copied.insert(id.value(), value);
            continue;
        } else if let Some(constant) = node.op_as::<Constant>() {
            target.add_constant(&name, constant.tensor().clone()).node()
        } else if let Some(reshape) = widened(target, source, id, &operands) {
            target.insert(NewNode::new(&name, reshape, [operands[0]]))?
        } else {
            let elems = node.types().iter().map(|ty| ty.elem.clone());
            target.insert(NewNode::shared(&name, node.shared_op(), operands).declaring(elems))?
        };
        copied.extend(source.results(id).into_iter().zip(target.results(new)));
    }
    Ok(copied)
}

/// Exporters write a fixed batch of 1 into reshapes. This guesses that the first axis holds it; the caller checks.
fn widened(target: &Graph, source: &Graph, id: NodeId, operands: &Operands) -> Option<Reshape> {
    let ty = source[id].is::<Reshape>().then(|| source[id].ty())?;
    let mut shape = ty.fixed_shape()?;
    *shape.first_mut()? *= target.ty(operands[0]?).element_count()?.checked_div(ty.element_count()?)?;
    Some(Reshape::to(&shape))
}
