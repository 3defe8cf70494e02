//! Letting float attention multiply in integers, as narrow as the samples allow.

use qcc_ir::ops::Attention;
use qcc_ir::{ElemType, Error, Graph, NewNode, NodeId, Tensor};

use crate::quantize::calibration::{Sampler, watch};
use crate::{Context, Fact, LayerForm, PassError};

/// Attention gets 8 bits if its result keeps this many decibels with them, and else 16.
const LEAST_DECIBELS: f64 = 36.0;
/// With fewer positions than this, attention is too little of a model's time to be worth the noise of 8 bits.
const LONG: usize = 512;
/// Only long sequences are rounded, and a few of those have rows enough.
const SAMPLES: usize = 4;

/// The width that one attention gets.
pub(super) struct Rounded {
    node: NodeId,
    bits: usize,
    /// What 8 bits leave of its result.
    decibels: f64,
}

pub(super) fn is_float_attention(graph: &Graph, id: NodeId) -> bool {
    graph[id].is::<Attention>() && graph[id].operand(0).is_some_and(|query| graph.ty(query).elem == ElemType::F32)
}

fn with_bits(graph: &Graph, id: NodeId, bits: usize) -> NewNode {
    let mut attention = graph[id].op_as::<Attention>().cloned().unwrap_or_default();
    attention.bits = bits;
    graph[id].with_operands(graph[id].operands().iter().copied()).with_op(attention)
}

/// Measures each of `nodes`, which come with their least widths. One that the back end did not round is left out.
pub(super) fn choose(
    graph: &Graph,
    nodes: &[(NodeId, usize)],
    sampler: &dyn Sampler,
) -> Result<Vec<Rounded>, PassError> {
    if nodes.is_empty() {
        return Ok(Vec::new());
    }
    let (mut probe, mut watched) = (graph.clone(), Vec::new());
    for &(id, _) in nodes {
        watched.extend([id.value(), probe.insert(with_bits(graph, id, 8))?.value()]);
    }
    let mut totals = vec![[0.0; 2]; nodes.len()];
    let mut longest = vec![0; nodes.len()];
    let measure = |pair: &[Tensor; 2]| (signal_and_noise(pair), pair[0].shape()[1]);
    let digest = |_, tensors: &[Tensor]| tensors.as_chunks().0.iter().map(measure).collect::<Vec<_>>();
    watch(sampler, "measuring attention", probe, &watched, sampler.count().min(SAMPLES), digest, |sums| {
        for (at, ([signal, noise], positions)) in sums.into_iter().enumerate() {
            totals[at] = [totals[at][0] + signal, totals[at][1] + noise];
            longest[at] = positions.max(longest[at]);
        }
    })?;
    let rounded = |(at, &(node, least)): (usize, &(NodeId, usize))| {
        let [signal, noise] = totals[at];
        let decibels = 10.0 * (signal / noise).log10();
        decibels.is_finite().then_some(Rounded {
            node,
            bits: if decibels < LEAST_DECIBELS || longest[at] < LONG { 16 } else { least },
            decibels,
        })
    };
    Ok(nodes.iter().enumerate().filter_map(rounded).collect())
}

fn signal_and_noise([exact, rounded]: &[Tensor; 2]) -> [f64; 2] {
    let mut sums = [0.0; 2];
    for (&exact, &rounded) in exact.to_f32().iter().zip(rounded.to_f32().iter()) {
        sums = [sums[0] + f64::from(exact).powi(2), sums[1] + f64::from(exact - rounded).powi(2)];
    }
    sums
}

impl Rounded {
    pub fn apply(&self, graph: &mut Graph, context: &mut Context) -> Result<(), Error> {
        let name = graph[self.node].name().to_owned();
        let rounded = graph.insert(with_bits(graph, self.node, self.bits))?.value();
        graph.replace(self.node.value(), rounded)?;
        match self.bits {
            8 => {
                let message = format!("dynamic, 8-bit attention, {:.0} dB", self.decibels);
                context.applied_with(Fact::Compressed(LayerForm::SmoothedDynamic), &name, message);
            }
            _ => context.applied(&name, format!("16-bit attention; 8 bits would leave {:.0} dB", self.decibels)),
        }
        Ok(())
    }
}
