//! The changes that [`Compress`](super::Compress) makes to a graph.

use std::collections::HashMap;

use indexmap::IndexMap;
use qcc_ir::ops::{BlockMatMul, Clip, DynamicMatMul, MatMul, QuantizeRows};
use qcc_ir::settings::GroupLimit;
use qcc_ir::{Error, Graph, NewNode, NodeId, OpError, Tensor, Use, Value};

use super::layers::Layer;
use super::rounding::Format;
use super::{smoothing, stored};
use crate::{Context, Fact, LayerForm};

/// How the layers that read one value multiply in integers.
pub(super) struct Choice {
    pub limit: Option<GroupLimit>,
    pub factors: Option<Vec<f32>>,
    /// What the layers' results keep, if that was measured.
    pub decibels: Option<f32>,
}

/// How one layer's weights are rounded, where its rows get no grid of their own.
pub(super) struct Weights {
    pub format: Format,
    /// What the samples made of them.
    pub rounded: Option<Tensor>,
    /// For the layer's remark.
    pub note: String,
}

/// Adds what `layer` computes, with its rows quantized in blocks and these `[columns, depth]` weights.
pub(super) fn product_in_blocks(graph: &mut Graph, layer: &Layer, weights: Value) -> Result<Value, Error> {
    let node = graph[layer.node].clone();
    let operands = [node.operand(0), Some(weights), node.operand(2)];
    let product = graph.insert(NewNode::new(node.name(), BlockMatMul::new(), operands))?.value();
    clamped(graph, layer, product)
}

fn clamped(graph: &mut Graph, layer: &Layer, product: Value) -> Result<Value, Error> {
    let name = graph[layer.node].name().to_owned();
    if layer.clamp.is_none() { Ok(product) } else { graph.add(&name, Clip::new(layer.clamp), &[product]) }
}

/// Results are replaced only at the end, since the samples are of the old values.
#[derive(Default)]
pub(super) struct Edits {
    replacements: IndexMap<Value, Value>,
    /// What was made of each constant, with its output channels along an axis, so that a shared one is stored once.
    stored: HashMap<Value, Vec<(usize, Option<Format>, Tensor)>>,
}

impl Edits {
    pub fn replaces(&self, id: NodeId) -> bool {
        self.replacements.contains_key(&id.value())
    }

    pub fn finish(self, graph: &mut Graph) -> Result<(), Error> {
        for (old, new) in self.replacements {
            let name = graph.value_name(old).to_owned();
            graph.rename_value(new, &name);
            graph.replace(old, new)?;
        }
        graph.remove_dead();
        Ok(())
    }

    fn once(
        &mut self,
        (source, axis, format): (Value, usize, Option<Format>),
        make: impl FnOnce() -> Result<Tensor, OpError>,
    ) -> Result<Tensor, OpError> {
        let made = self.stored.entry(source).or_default();
        if let Some((.., tensor)) = made.iter().find(|other| (other.0, other.1) == (axis, format)) {
            return Ok(tensor.clone());
        }
        made.push((axis, format, make()?));
        Ok(made[made.len() - 1].2.clone())
    }

    /// Adds the layer's weights as a `[columns, depth]` constant.
    fn matrix(
        &mut self,
        graph: &mut Graph,
        layer: &Layer,
        format: Format,
        round: impl FnOnce() -> Result<Tensor, OpError>,
    ) -> Result<Value, Error> {
        // A matrix that was turned, or flattened from a kernel, cannot stand for the original.
        let rank = graph.ty(layer.source).rank();
        let axis = if layer.by_column && rank == 2 { 0 } else { rank };
        let tensor = self.once((layer.source, axis, Some(format)), round);
        let (tensor, name) =
            (tensor.map_err(|cause| cause.at(graph[layer.node].name()))?, graph.value_name(layer.source).to_owned());
        Ok(graph.add_constant(&name, tensor))
    }

    fn rounded_matrix(&mut self, graph: &mut Graph, layer: &Layer, weights: &Weights) -> Result<Value, Error> {
        self.matrix(graph, layer, weights.format, || match &weights.rounded {
            Some(tensor) => Ok(tensor.clone()),
            None => weights.format.round(layer.weights(), None)?.into_tensor(),
        })
    }

    /// The format in which a layer has stored the table, with `bits` or more, if a lookup can read that.
    fn tied_format(&self, table: Value, bits: u8) -> Option<Format> {
        self.stored.get(&table)?.iter().find_map(|(axis, format, tensor)| {
            format.filter(|&format| *axis == 0 && format.bits >= bits && stored::can_be_looked_up(format, tensor))
        })
    }

    pub fn multiply_dynamically(
        &mut self,
        graph: &mut Graph,
        input: Value,
        layers: &[Layer],
        widths: &[u8],
        Choice { limit, factors, decibels }: &Choice,
        context: &mut Context,
    ) -> Result<(), Error> {
        let form = if factors.is_some() { LayerForm::SmoothedDynamic } else { LayerForm::Dynamic };
        let mut note = if factors.is_some() { ", smoothed".to_owned() } else { String::new() };
        if let Some(decibels) = decibels {
            note += &format!(", {decibels:.0} dB");
        }
        let name = format!("{}/rows", graph.value_name(input));
        let input = factors.as_ref().map_or(Ok(input), |factors| smoothing::divided(graph, input, factors))?;
        let rows = graph.add(&name, QuantizeRows, &[input])?.node();
        for (layer, &bits) in layers.iter().zip(widths) {
            let format = Format::per_row(bits, *limit);
            let round = || format.round(layer.weights(), factors.as_deref())?.into_tensor();
            let weights = self.matrix(graph, layer, format, round)?;
            let (name, bias) = (graph[layer.node].name().to_owned(), graph[layer.node].operand(2));
            let operands = graph.results(rows).into_iter().chain([weights]).chain(bias);
            let product = graph.insert(NewNode::new(&name, DynamicMatMul, operands))?.value();
            self.replacements.insert(layer.node.value(), clamped(graph, layer, product)?);
            context.applied_with(Fact::Compressed(form), &name, format!("dynamic, {bits}-bit weights{note}"));
        }
        Ok(())
    }

    pub fn multiply_in_blocks(
        &mut self,
        graph: &mut Graph,
        layer: &Layer,
        weights: &Weights,
        context: &mut Context,
    ) -> Result<(), Error> {
        let stored = self.rounded_matrix(graph, layer, weights)?;
        self.replacements.insert(layer.node.value(), product_in_blocks(graph, layer, stored)?);
        let message = format!("dynamic in blocks, {}-bit weights{}", weights.format.bits, weights.note);
        context.applied_with(Fact::Compressed(LayerForm::Dynamic), graph[layer.node].name(), message);
        Ok(())
    }

    /// The layer is a matmul. Convolutions are left to [`store_small`](Self::store_small).
    pub fn multiply_in_float(
        &mut self,
        graph: &mut Graph,
        layer: &Layer,
        weights: &Weights,
        context: &mut Context,
    ) -> Result<(), Error> {
        let node = graph[layer.node].clone();
        let stored = self.rounded_matrix(graph, layer, weights)?;
        let operands = [node.operand(0), Some(stored::widened(graph, node.name(), stored)?), node.operand(2)];
        let product = node.with_operands(operands).with_op(MatMul::new(true).with_clamp(layer.clamp));
        self.replacements.insert(layer.node.value(), graph.insert(product)?.value());
        let message = format!("weight-only, {}-bit weights{}", weights.format.bits, weights.note);
        context.applied_with(Fact::Compressed(LayerForm::WeightOnly), node.name(), message);
        Ok(())
    }

    /// Shrinks the node's weights or table to `bits`, or else to half-size floats.
    pub fn store_small(
        &mut self,
        graph: &mut Graph,
        id: NodeId,
        bits: Option<u8>,
        is_symmetric: bool,
        context: &mut Context,
    ) -> Result<(), Error> {
        let (name, lookup) = (&graph[id].name().to_owned(), stored::lookup(graph, id));
        for (slot, axis) in if lookup.is_some() { vec![(0, 0)] } else { stored::weight_slots(graph, id) } {
            let source = graph[id].operand(slot).expect("the slot holds a constant");
            let float = graph.constant(source).expect("the slot holds a constant");
            let tied = lookup.and(bits).and_then(|bits| self.tied_format(source, bits));
            let format = bits.map(|bits| match (tied, lookup) {
                (Some(format), _) => format,
                (None, Some(_)) => stored::table_format(float, bits, is_symmetric),
                // Other runtimes' convolutions and recurrent layers expect no zero points.
                (None, None) => Format::for_width(bits, true),
            });
            let made = self.once((source, axis, format), || match format {
                Some(format) => stored::quantized(float, axis, format),
                None => Ok(stored::halved(float).unwrap_or_else(|| float.clone())),
            });
            let tensor = made.map_err(|cause| cause.at(name))?;
            if tensor.elem() == float.elem() {
                context.warn(name, "its weights stay in f32, since some are too large for fp16");
                continue;
            }
            if let Some([_, ids]) = lookup {
                self.replacements.insert(id.value(), stored::looked_up(graph, name, &tensor, ids)?);
            } else {
                let source_name = graph.value_name(source).to_owned();
                let constant = graph.add_constant(&source_name, tensor);
                let widened = stored::widened(graph, name, constant)?;
                graph.set_use(Use::Operand(id, slot), widened);
            }
            let what = match lookup {
                Some(_) if tied.is_some() => "table, shared with a layer",
                Some(_) => "table",
                None => "weights",
            };
            let (form, message) = match format {
                Some(format) => (LayerForm::WeightOnly, format!("weight-only, {}-bit {what}", format.bits)),
                None => (LayerForm::Fp16, format!("fp16 {what}")),
            };
            context.applied_with(Fact::Compressed(form), name, message);
        }
        Ok(())
    }
}
