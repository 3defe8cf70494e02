//! A model as a stream runs it: the state first among the inputs and last among the outputs, and caches time-first.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use qcc_ir::diagnostic::Result;
use qcc_ir::ops::{Cast, Concat, Dequantize, Gather, Input, Quantize, Requantize, Transpose};
use qcc_ir::{ElemType, Graph, Tensor, TensorType, Value, Values};

use crate::model::{Cache, StatePair};

/// How a stream holds one piece of state.
pub(super) struct Holding {
    /// What makes the model's input into the held tensor.
    to_held: Transpose,
    held_elem: ElemType,
    elem: ElemType,
}

impl Holding {
    /// With time as the first axis, a longer cache starts with the bytes of the shorter one, and so grows in place.
    pub fn of(graph: &Graph, pair: &StatePair) -> Self {
        let ty = graph.ty(graph.inputs()[pair.input]);
        let (perm, held_elem) = match &pair.cache {
            Some(cache) => {
                let perm = time_first(cache, cache.axis).perm.iter().map(|&axis| cache.input_axes[axis]).collect();
                (perm, graph.ty(cache.joined).elem.clone())
            }
            None => ((0..ty.rank()).collect::<Vec<_>>(), ty.elem.clone()),
        };
        Self { to_held: Transpose::new(perm), held_elem, elem: ty.elem.clone() }
    }

    pub fn held(&self, input: &Tensor) -> Result<Tensor> {
        Ok(input.transposed(&self.to_held.perm)?.converted(self.held_elem.clone())?)
    }

    pub fn as_input(&self, held: &Tensor) -> Result<Tensor> {
        Ok(held.transposed(&self.to_held.inverse().perm)?.converted(self.elem.clone())?)
    }

    fn held_type(&self, input: &TensorType) -> Result<TensorType> {
        Ok(input.transposed(&self.to_held.perm)?.with_elem(self.held_elem.clone()))
    }

    /// Adds the nodes that give the model its own input. Mostly only its shape is read, so they never run.
    fn add_input_of(&self, graph: &mut Graph, name: &str, held: Value) -> Result<Value> {
        let turned = graph.add(name, self.to_held.inverse(), &[held])?;
        let elem = self.elem.clone();
        Ok(match (self.held_elem.is_quantized(), elem.is_quantized()) {
            _ if self.held_elem == elem => turned,
            (false, false) => graph.add_as(name, Cast, &[turned], elem)?,
            (false, true) => graph.add_as(name, Quantize, &[turned], elem)?,
            (true, true) => graph.add_as(name, Requantize, &[turned], elem)?,
            (true, false) => {
                let real = graph.add(name, Dequantize, &[turned])?;
                graph.add_as(name, Cast, &[real], elem)?
            }
        })
    }
}

fn time_first(cache: &Cache, time: usize) -> Transpose {
    let others = (0..cache.input_axes.len()).filter(|&axis| axis != time);
    Transpose::new([time].into_iter().chain(others).collect::<Vec<_>>())
}

/// The graph for a stream. With `only_last`, its one other output is the last position of that output.
pub(super) fn rearranged(source: &Graph, pairs: &[StatePair], only_last: Option<usize>) -> Result<Graph> {
    let mut graph = source.empty_like();
    let mut copies = HashMap::<_, Values>::new();
    let mut held = Vec::new();
    for pair in pairs {
        let (input, holding) = (source.inputs()[pair.input], Holding::of(source, pair));
        let name = source.value_name(input);
        held.push(graph.add_input(name, holding.held_type(source.ty(input))?)?);
        copies
            .insert(input.node(), Values::from_elem(holding.add_input_of(&mut graph, name, held[held.len() - 1])?, 1));
    }
    for &input in source.inputs() {
        if let Entry::Vacant(copy) = copies.entry(input.node()) {
            copy.insert(graph.copy_node(source, input.node(), Default::default())?);
        }
    }

    let caches = pairs.iter().enumerate().filter_map(|(number, pair)| Some((number, pair.cache.as_ref()?)));
    let caches: HashMap<_, _> = caches.map(|(number, cache)| (cache.joined.node(), (number, cache))).collect();
    let mut grown = HashMap::new();
    for id in source.live_order().into_iter().filter(|&id| !source[id].is::<Input>()) {
        let copy = |value: Value| copies[&value.node()][value.index()];
        let name = source[id].name();
        let results = match caches.get(&id) {
            Some(&(number, cache)) => {
                let new = graph.add(name, time_first(cache, cache.new_axis), &[copy(cache.new)])?;
                let joined = graph.add(name, Concat::new(0), &[held[number], new])?;
                grown.insert(number, joined);
                Values::from_elem(graph.add(name, time_first(cache, cache.axis).inverse(), &[joined])?, 1)
            }
            None => graph.copy_node(source, id, source[id].operands().iter().map(|slot| slot.map(copy)).collect())?,
        };
        copies.insert(id, results);
    }

    let copy = |value: Value| copies[&value.node()][value.index()];
    for (position, output) in source.outputs().iter().enumerate() {
        let value = copy(output.value);
        if only_last == Some(position) && graph.ty(value).rank() == 3 {
            let last = graph.add_constant(&output.name, Tensor::scalar(-1i64));
            let last = graph.add(&output.name, Gather::new(1), &[value, last])?;
            graph.add_output(&output.name, last);
        } else if only_last.map_or(pairs.iter().all(|pair| pair.output != position), |only| only == position) {
            graph.add_output(&output.name, value);
        }
    }
    for (number, pair) in pairs.iter().enumerate() {
        let output = &source.outputs()[pair.output];
        graph.add_output(&output.name, grown.get(&number).copied().unwrap_or_else(|| copy(output.value)));
    }
    graph.remove_dead();
    Ok(graph)
}
