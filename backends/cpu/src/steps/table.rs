//! Elementwise nodes whose every possible result the reference works out while compiling.
//!
//! This serves any operator and any rounding scheme, and turns a chain such as `x * sigmoid(x)` into one lookup.

use std::collections::{BTreeMap, HashMap};

use qcc_ir::{DType, ElemType, NodeId, Tensor, Value, evaluate_node};
use qcc_kernels::elementwise::Lookup;

use crate::context::Context;
use crate::step::Planned;

/// The most nodes that one table stands for.
const MAX_CHAIN: usize = 12;

/// A lookup for several nodes, ending in `id`, that are a function of one 8-bit tensor.
pub(crate) fn plan_chain(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let (mut nodes, mut longest) = (Vec::new(), None);
    let mut frontier = BTreeMap::from([((cx.position(id), 0), id.value())]);
    while let Some((_, value)) = frontier.pop_last().filter(|_| nodes.len() < MAX_CHAIN) {
        let Some(operands) = varying_operands(cx, value.node()) else { break };
        nodes.push(value.node());
        frontier.extend(operands.into_iter().map(|operand| ((cx.position(operand.node()), operand.index()), operand)));
        if let Some(&source) = frontier.values().next().filter(|&&source| frontier.len() == 1 && size(cx, source) == 1)
        {
            longest = Some((nodes.len(), source));
        }
    }
    let (count, source) = longest.filter(|&(count, _)| count > 1)?;
    lookup(cx, &nodes[..count], &[source])
}

/// A lookup for one node that reads one tensor of up to 16 bits, or two of 8.
pub(crate) fn plan(cx: &Context<'_>, id: NodeId) -> Option<Planned> {
    let sources = varying_operands(cx, id)?;
    let key_size: usize = sources.iter().map(|&source| size(cx, source)).sum();
    (1..=2).contains(&key_size).then(|| lookup(cx, &[id], &sources)).flatten()
}

/// Whether `id` is a function from the bytes `x` alone to bytes.
pub(super) fn is_of_bytes(cx: &Context<'_>, id: NodeId, x: Value) -> bool {
    varying_operands(cx, id).is_some_and(|operands| operands == [x]) && size(cx, x) == 1 && size(cx, id.value()) == 1
}

/// The table of a node that [is a function of bytes](is_of_bytes).
pub(super) fn of_bytes(cx: &Context<'_>, id: NodeId) -> Option<[u8; 256]> {
    tabulate(cx, &[id], &varying_operands(cx, id)?)?.bytes().try_into().ok()
}

fn size(cx: &Context<'_>, value: Value) -> usize {
    cx.graph.ty(value).elem.dtype().size()
}

/// The operands of an elementwise node that are not constant scalars, if none of them is broadcast.
pub(super) fn varying_operands(cx: &Context<'_>, id: NodeId) -> Option<Vec<Value>> {
    let node = &cx.graph[id];
    let mut operands: Vec<_> =
        node.present_operands().filter(|&x| !(cx.is_constant(x) && cx.fixed_len(x) == Some(1))).collect();
    operands.dedup();
    let is_uniform = |value: Value| {
        cx.are_alike(value, id.value()) && cx.graph.ty(value).elem.grid().is_none_or(|grid| grid.is_per_tensor())
    };
    let fits = node.op().is_elementwise() && node.types().len() == 1 && is_uniform(id.value());
    (fits && operands.iter().all(|&operand| is_uniform(operand))).then_some(operands)
}

/// Every pattern of bits in order, with those that the type cannot hold moved into its range.
fn every_key(elem: &ElemType, shape: &[usize]) -> Option<Tensor> {
    let keys: Vec<u8> = match elem.dtype().size() {
        1 => (0..=u8::MAX).collect(),
        _ => (0..=u16::MAX).flat_map(u16::to_le_bytes).collect(),
    };
    match elem {
        ElemType::Quantized(grid) => {
            let (low, high) = (grid.storage().min().into(), grid.storage().max().into());
            let stored = Tensor::from_bytes(elem.dtype(), shape, &keys).ok()?.to_i64();
            let stored: Vec<_> = stored.into_iter().map(|key| key.clamp(low, high)).collect();
            Tensor::from_i64(elem.dtype(), shape, &stored).ok()?.with_elem(elem.clone()).ok()
        }
        ElemType::Plain(DType::Bool) => {
            Tensor::from_bytes(DType::Bool, shape, &keys.iter().map(|&key| key.min(1)).collect::<Vec<_>>()).ok()
        }
        ElemType::Plain(dtype) => Tensor::from_bytes(*dtype, shape, &keys).ok(),
    }
}

/// The result of the first of `nodes`, which are listed readers first, given `values` for their varying operands.
pub(super) fn evaluate(cx: &Context<'_>, nodes: &[NodeId], mut values: HashMap<Value, Tensor>) -> Option<Tensor> {
    for &id in nodes.iter().rev() {
        let operand = |value: Value| values.get(&value).cloned().or_else(|| cx.constant(value));
        let operands: Vec<_> = cx.graph[id].operands().iter().map(|slot| slot.and_then(operand)).collect();
        let operands: Vec<_> = operands.iter().map(Option::as_ref).collect();
        values.insert(id.value(), evaluate_node(&cx.graph[id], &operands, cx.graph.rounding()).ok()?.pop()?);
    }
    values.remove(&nodes[0].value())
}

/// The result of `nodes` for every key.
fn tabulate(cx: &Context<'_>, nodes: &[NodeId], sources: &[Value]) -> Option<Tensor> {
    let mut values = HashMap::new();
    for (index, &source) in sources.iter().enumerate() {
        let mut shape = vec![1; sources.len()];
        shape[index] = 1 << (8 * size(cx, source));
        values.insert(source, every_key(&cx.graph.ty(source).elem, &shape)?);
    }
    evaluate(cx, nodes, values)
}

fn lookup(cx: &Context<'_>, nodes: &[NodeId], sources: &[Value]) -> Option<Planned> {
    let key_size: usize = sources.iter().map(|&source| size(cx, source)).sum();
    let table =
        tabulate(cx, nodes, sources).filter(|table| table.len() == 1 << (8 * key_size) && table.dtype().size() <= 4)?;
    let (kernel, isa) = (Lookup::new(table.bytes().to_vec(), key_size), cx.isa);
    let name = if nodes.len() == 1 { "table".to_owned() } else { format!("table of {} nodes", nodes.len()) };
    let planned = Planned::from_fn(name, sources.iter().copied(), move |io| match *io.inputs {
        [high, low] => kernel.run_pairs([high, low], io.outputs[0], io.pool),
        _ => kernel.run(isa, io.inputs[0], io.outputs[0], io.pool),
    });
    Some(planned.without_broadcasting(sources.iter().copied()))
}
