//! What the readers of a value say about the range that it needs.

use std::collections::HashSet;

use qcc_ir::ops::{FakeQuant, Unary, UnaryKind};
use qcc_ir::{Graph, NodeId, Value};

use crate::quantize::flow;

/// The nodes whose pixels reach an output that is an image too, such as a detector's scores, with no pool over all.
pub(super) fn behind_maps(graph: &Graph) -> HashSet<NodeId> {
    let keeps_places = |value: &Value| {
        let shape = &graph.ty(*value).shape;
        shape.len() >= 3 && shape[1..].iter().filter(|dim| !dim.is(1)).count() >= 2
    };
    let mut found: HashSet<_> = graph.outputs().iter().map(|output| output.value.node()).collect();
    for id in graph.live_order().into_iter().rev() {
        // Only moving keeps the places of a map that is flattened.
        let passes_on = flow::moves(graph, id) || keeps_places(&id.value()) || graph[id].op().is_elementwise();
        if passes_on && found.contains(&id) {
            found.extend(graph[id].present_operands().map(Value::node));
        }
    }
    let is_image = |id: &NodeId| graph[*id].ty().rank() == 4 && keeps_places(&id.value());
    found.into_iter().filter(is_image).collect()
}

/// A continuous function with a flat end that alone reads a value, and whose own result is rounded.
#[derive(Clone, Debug)]
pub(super) struct Function {
    op: Unary,
    bits: u8,
}

impl Function {
    /// The one after the fake-quant `id`.
    pub fn after(graph: &Graph, id: NodeId) -> Option<Self> {
        use UnaryKind::{Elu, Erf, Gelu, GeluTanh, HardSigmoid, HardSwish, Mish, Sigmoid, Silu, Softplus, Tanh};
        // Beside a jump, as in `sign`, half a step of the range's end would decide the whole tail.
        let levels_off = |op: &&Unary| {
            [Elu, Erf, Gelu, GeluTanh, HardSigmoid, HardSwish, Mish, Sigmoid, Silu, Softplus, Tanh].contains(&op.kind)
        };
        let reader = graph.only_reader(id.value())?;
        let rounding = graph[graph.only_reader(reader.value())?].op_as::<FakeQuant>()?;
        Some(Self { op: graph[reader].op_as::<Unary>().filter(levels_off)?.clone(), bits: rounding.storage.bits() })
    }

    /// `range` without the ends where the result moves by under a quarter of its step, as below a swish's dip.
    pub fn without_flat_ends(&self, (min, max): (f32, f32)) -> (f32, f32) {
        const POINTS: u16 = 1024;
        let place =
            |index: u16| f64::from(min) + (f64::from(max) - f64::from(min)) * f64::from(index) / f64::from(POINTS);
        let points: Vec<_> = (0..=POINTS).map(place).map(|x| (x, self.op.apply(x))).collect();
        let widened = |(low, high): (f64, f64), y: f64| (low.min(y), high.max(y));
        let (low, high) = points.iter().fold((0.0, 0.0), |span, point| widened(span, point.1));
        let tolerance = (high - low) / f64::from(self.bits).exp2() / 4.0;
        if points.iter().any(|point| !point.1.is_finite()) {
            return (min, max);
        }
        let end = |inwards: &mut dyn Iterator<Item = &(f64, f64)>| {
            let mut span = (f64::INFINITY, f64::NEG_INFINITY);
            let flat = inwards.take_while(|point| {
                span = widened(span, point.1);
                span.1 - span.0 <= tolerance
            });
            flat.last().map_or(0.0, |point| point.0 as f32)
        };
        let (low, high) = (end(&mut points.iter()).min(0.0), end(&mut points.iter().rev()).max(0.0));
        if low < high { (low, high) } else { (min, max) }
    }
}

/// Where a function with a trained grid is the only reader: the range beyond which its rounded result stays the same.
///
/// Frameworks treat such a function, as in conv and leaky relu, as part of the layer, and train no range before it.
pub(super) fn range_that_matters(graph: &Graph, id: NodeId) -> Option<(f32, f32)> {
    const FARTHEST: f64 = 1e4;
    let reader = graph.only_reader(id.value())?;
    let (function, grid) = (graph[reader].op_as::<Unary>()?, flow::downstream_grid(graph, reader.value(), |_| false)?);
    let level = |x: f64| grid.quantize(function.apply(x) as f32);
    let end = |far: f64| {
        let inwards = std::iter::successors(Some(far), |x| Some(x * 0.99)).take(2000);
        inwards.take_while(|&x| level(x) == level(far)).last().filter(|end| end.abs() < FARTHEST / 2.0)
    };
    Some((end(-FARTHEST)? as f32, end(FARTHEST)? as f32))
}
