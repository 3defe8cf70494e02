//! `fold-pads`.

use qcc_ir::ops::{Conv, Pad, PadMode, Padding, Transpose};
use qcc_ir::{Graph, NodeId};

use super::{copy_chain, with_first_operand};
use crate::{Match, Patch, Rewrite, Skip};

pub(super) fn pass() -> Rewrite {
    Rewrite::new("fold-pads", fold_pad).described("Makes a border of zeros part of the conv that reads it")
}

fn fold_pad(graph: &Graph, node: NodeId) -> Result<Patch, Skip> {
    let (conv, [operand]) = graph.matches::<Conv, 1>(node)?;
    // A channels-first model that begins with a pad has its one transpose between the two.
    let transpose = graph.matches::<Transpose, 1>(operand.node()).ok();
    let (pad, [x]) = graph.matches::<Pad, 1>(transpose.map_or(operand, |(_, [padded])| padded).node())?;
    let pads = transpose.map_or(pad.pads.clone(), |(op, _)| op.perm.iter().map(|&axis| pad.pads[axis]).collect());
    if pad.mode != PadMode::Constant || pad.value != 0.0 || pads.iter().flatten().any(|&amount| amount < 0) {
        return Err(Skip::because("the pad before it does more than add zeros"));
    }
    let ([top, bottom], [left, right]) = match pads[..] {
        [[0, 0], width, [0, 0]] => ([0, 0], width),
        [[0, 0], height, width, [0, 0]] => (height, width),
        _ => return Err(Skip::because("the pad before it adds channels or images")),
    };
    let Padding::Explicit(own) = conv.window.padding else {
        return Err(Skip::because("its own padding depends on the size of its input"));
    };
    let chain = transpose.map(|_| graph.require_one_use(operand).map(|()| operand.node())).transpose()?;
    let (mut conv, added) = (conv.clone(), [top, left, bottom, right]);
    conv.window.padding = Padding::Explicit(std::array::from_fn(|side| own[side] + added[side] as usize));
    let patch = Patch::build(move |graph| {
        let x = copy_chain(graph, chain.as_slice(), x)?;
        Ok(graph.insert(with_first_operand(graph, node, x).with_op(conv))?.value())
    });
    Ok(patch.noting("took over the pad before it"))
}
