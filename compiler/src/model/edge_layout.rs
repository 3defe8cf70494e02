//! Changing the axis order of the images that a model takes and gives.

use std::collections::{HashSet, VecDeque};

use qcc_ir::ops::{AvgPool, Concat, Conv, ConvTranspose, MaxPool, Pad, Reshape, Resize, Slice, Softmax, Transpose};
use qcc_ir::{Graph, Node, Role, Use, Value, Values};
use qcc_passes::Pipeline;

/// Where an input has its colour channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum Layout {
    /// Before the height and width
    Nchw,
    /// After the height and width
    Nhwc,
}

use qcc_ir::diagnostic::{Error, Result};

/// The permutation that takes an image from one layout to the other.
pub(crate) type Turn = [usize; 4];

const TO_LAST: Turn = [0, 2, 3, 1];
const TO_FIRST: Turn = [0, 3, 1, 2];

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
    let permutes = |perm: Turn| match node.op_as::<Transpose>() {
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

fn turn_to(layout: Layout) -> Turn {
    if layout == Layout::Nhwc { TO_LAST } else { TO_FIRST }
}

/// What gives one graph's input or output the layout of another's, if they are the same image in different layouts.
pub(crate) fn turn_between(from: (&Graph, Value), to: (&Graph, Value), is_input: bool) -> Option<Turn> {
    let [source, target] = [from, to].map(|(graph, edge)| &graph.ty(edge).shape);
    if source.len() != 4 || target.len() != 4 {
        return None;
    }
    let fits = |turn: &Turn| (1..4).all(|axis| source[turn[axis]].may_equal(&target[axis]));
    let shown = match [from, to].map(|(graph, edge)| layout_of(graph, edge, is_input)) {
        [Some(from), Some(to)] if from != to => Some(turn_to(to)),
        _ => None,
    };
    // Shapes alone decide only where the two could not be the same as they are.
    let by_shape = [TO_LAST, TO_FIRST].into_iter().filter(|_| !fits(&[0, 1, 2, 3]));
    shown.into_iter().chain(by_shape).find(fits)
}

/// The graph with these turns of its inputs and outputs, each in order.
pub(crate) fn with_turned_edges(graph: &Graph, inputs: &[Option<Turn>], outputs: &[Option<Turn>]) -> Result<Graph> {
    let mut new = graph.rebuilt(|new, id, operands| {
        let place = graph.inputs().iter().position(|input| input.node() == id);
        let Some(turn) = place.and_then(|place| inputs[place]) else { return new.copy_node(graph, id, operands) };
        let name = graph.value_name(id.value());
        let input = new.add_input(name, graph[id].ty().transposed(&turn).map_err(|cause| cause.at(name))?)?;
        Ok(Values::from_elem(new.add(&format!("{name}.layout"), Transpose::new(turn).inverse(), &[input])?, 1))
    })?;
    for (index, (output, turn)) in graph.outputs().iter().zip(outputs).enumerate() {
        let Some(turn) = *turn else { continue };
        let moved = new.add(&output.name, Transpose::new(turn), &[new.outputs()[index].value])?;
        new.set_use(Use::Output(index), moved);
    }
    Ok(new)
}

pub(super) fn with_layout(graph: &Graph, wanted: Layout) -> Result<Graph> {
    let inputs: Vec<_> = graph.inputs().iter().map(|&input| layout_of(graph, input, true)).collect();
    let outputs: Vec<_> = graph.outputs().iter().map(|output| layout_of(graph, output.value, false)).collect();
    if inputs.iter().chain(&outputs).all(Option::is_none) {
        return Err(Error::options(
            "no input or output of this model is an image of 4 axes, so it has no layout to change",
        ));
    }
    let turn = |layout: Option<Layout>| layout.filter(|&layout| layout != wanted).map(|_| turn_to(wanted));
    let [inputs, outputs] = [inputs, outputs].map(|layouts| layouts.into_iter().map(turn).collect::<Vec<_>>());
    Ok(Pipeline::cleanup()
        .select(["sink-transposes", "saturate"])?
        .apply(with_turned_edges(graph, &inputs, &outputs)?)?)
}
