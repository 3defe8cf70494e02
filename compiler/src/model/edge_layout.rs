//! Changing the axis order of the images that a model takes and gives.

use std::collections::{HashMap, HashSet, VecDeque};

use qcc_ir::ops::{AvgPool, Concat, Conv, ConvTranspose, MaxPool, Pad, Reshape, Resize, Slice, Softmax, Transpose};
use qcc_ir::{Graph, Node, Role, Use, Value, Values};
use qcc_passes::Pipeline;

use crate::Layout;
use crate::error::{Error, Result};

const TO_LAST: [usize; 4] = [0, 2, 3, 1];
const TO_FIRST: [usize; 4] = [0, 3, 1, 2];

/// The layouts of a node's first operand and of its result, if the node shows them.
fn layouts(graph: &Graph, node: &Node) -> Option<[Layout; 2]> {
    if node.is::<Conv>()
        || node.is::<ConvTranspose>()
        || node.is::<MaxPool>()
        || node.is::<AvgPool>()
        || node.is::<Resize>()
    {
        return Some([Layout::Nhwc; 2]);
    }
    // With one channel, or one pixel, a transpose may have become a reshape.
    let x = graph.ty(node.operand(0)?);
    let permutes = |perm: [usize; 4]| match node.op_as::<Transpose>() {
        Some(transpose) => transpose.perm == perm,
        None => node.is::<Reshape>() && x.transposed(&perm).is_ok_and(|moved| moved.shape == node.ty().shape),
    };
    let directions = [(TO_LAST, [Layout::Nchw, Layout::Nhwc]), (TO_FIRST, [Layout::Nhwc, Layout::Nchw])];
    directions.into_iter().find(|(perm, _)| permutes(*perm)).map(|(_, layouts)| layouts)
}

fn keeps_axes(node: &Node) -> bool {
    let moves = node.is::<Pad>() || node.is::<Slice>() || node.is::<Concat>();
    moves || node.is::<Softmax>() || node.op().is_elementwise() || node.op().role() == Role::Converts
}

/// The layout of an input or output, as the nearest node that shows one has it.
fn layout_of(graph: &Graph, edge: Value, is_input: bool) -> Option<Layout> {
    let (mut pending, mut seen) = (VecDeque::from([edge]), HashSet::new());
    while let Some(value) = pending.pop_front() {
        let reader = |place| if let Use::Operand(reader, _) = place { Some(reader) } else { None };
        let neighbours =
            if is_input { graph.uses(value).into_iter().filter_map(reader).collect() } else { vec![value.node()] };
        for id in neighbours.into_iter().filter(|&id| graph.ty(value).rank() == 4 && seen.insert(id)) {
            match layouts(graph, &graph[id]) {
                Some([before, after]) => return Some(if is_input { before } else { after }),
                None if !keeps_axes(&graph[id]) => {}
                None if is_input => pending.push_back(id.value()),
                None => pending.extend(graph[id].present_operands()),
            }
        }
    }
    None
}

pub(super) fn with_layout(graph: &Graph, wanted: Layout) -> Result<Graph> {
    let found = |edge, is_input| Some((edge, layout_of(graph, edge, is_input)?));
    let inputs: HashMap<_, _> = graph.inputs().iter().filter_map(|&input| found(input, true)).collect();
    let outputs: HashMap<_, _> = graph.outputs().iter().filter_map(|output| found(output.value, false)).collect();
    if inputs.is_empty() && outputs.is_empty() {
        return Err(Error::options(
            "no input or output of this model is an image of 4 axes, so it has no layout to change",
        ));
    }
    let is_other = |layout: Option<&Layout>| layout.is_some_and(|&layout| layout != wanted);
    let [there, back] = if wanted == Layout::Nhwc { [TO_LAST, TO_FIRST] } else { [TO_FIRST, TO_LAST] };
    let mut new = graph.rebuilt(|new, id, operands| {
        if !is_other(inputs.get(&id.value())) {
            return new.copy_node(graph, id, operands);
        }
        let name = graph.value_name(id.value());
        let input = new.add_input(name, graph[id].ty().transposed(&there).map_err(|cause| cause.at(name))?)?;
        Ok(Values::from_elem(new.add(&format!("{name}.layout"), Transpose::new(back), &[input])?, 1))
    })?;
    for (index, output) in graph.outputs().iter().enumerate().filter(|(_, output)| is_other(outputs.get(&output.value)))
    {
        let moved = new.add(&output.name, Transpose::new(there), &[new.outputs()[index].value])?;
        new.set_use(Use::Output(index), moved);
    }
    Ok(Pipeline::cleanup().select(["sink-transposes"])?.apply(new)?)
}
