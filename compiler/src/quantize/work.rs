//! How much work each node of a graph does on one sample.

use std::collections::HashMap;

use qcc_ir::diagnostic::Result;
use qcc_ir::ops::{Attention, Conv, ConvTranspose, MatMul, ShapeOf};
use qcc_ir::{Graph, NodeId, Value};

use super::sampler::Calibration;

/// The depth that a product of two activations is taken to have, where its type does not say.
const USUAL_DEPTH: usize = 64;

#[derive(Default)]
pub(super) struct Work {
    /// The number of elements of each value whose type leaves it open.
    seen: HashMap<Value, usize>,
}

impl Work {
    /// Runs the first sample if any size is free, since a size may also depend on values.
    pub fn measure(graph: &Graph, samples: &Calibration<'_>) -> Result<Self> {
        let results = graph.live_order().into_iter().map(NodeId::value);
        let is_open = |value: &Value| graph.ty(*value).elem.is_float() && graph.ty(*value).element_count().is_none();
        let open: Vec<_> = results.filter(is_open).collect();
        if open.is_empty() {
            return Ok(Self::default());
        }
        let mut probe = graph.clone();
        probe.take_outputs();
        for (index, &value) in open.iter().enumerate() {
            let shape = probe.add("qcc.shape", ShapeOf, &[value])?;
            probe.add_output(&format!("qcc.shape.{index}"), shape);
        }
        let mut seen = HashMap::new();
        for (value, shapes) in open.into_iter().zip(samples.run_first(&probe)?) {
            // A value in a loop has a shape for each turn.
            let counts =
                shapes.to_i64().chunks(graph.ty(value).rank()).map(|shape| shape.iter().product::<i64>()).sum::<i64>();
            seen.insert(value, counts as usize);
        }
        Ok(Self { seen })
    }

    pub fn values(&self, graph: &Graph, value: Value) -> usize {
        graph.ty(value).element_count().or(self.seen.get(&value).copied()).unwrap_or(1)
    }

    /// How many multiply-adds the node does, if it is a convolution, a matrix product or attention.
    pub fn multiply_adds(&self, graph: &Graph, id: NodeId) -> usize {
        let node = &graph[id];
        let (Some(data), Some(weights)) = (node.operand(0), node.operand(1)) else { return 0 };
        let shape = graph.ty(weights).fixed_shape().unwrap_or_default();
        let (count, for_each) = if node.is::<MatMul>() {
            (id.value(), graph.ty(data).shape.last().and_then(|depth| depth.fixed()).unwrap_or(USUAL_DEPTH))
        } else if node.is::<Attention>() {
            let row: usize = graph.ty(weights).shape[2..].iter().map(|size| size.fixed().unwrap_or(1)).product();
            (id.value(), 2 * self.values(graph, weights) / row.max(1))
        } else if node.is::<Conv>() {
            (id.value(), shape.iter().skip(1).product())
        } else if node.is::<ConvTranspose>() {
            let channels = graph.ty(data).shape.last().and_then(|channels| channels.fixed()).unwrap_or(1);
            (data, shape.iter().product::<usize>() / channels.max(1))
        } else {
            return 0;
        };
        self.values(graph, count).saturating_mul(for_each)
    }
}
