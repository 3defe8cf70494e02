//! Bringing every spelling of quantization to one: floats between fixed fake-quants, and dequantized constants.

use std::collections::HashMap;

use qcc_ir::ops::{BlockMatMul, Cast, Constant, Dequantize, FakeQuant, Input, MatMul, Quantize, Requantize};
use qcc_ir::{
    ElemType, Error, Granularity, Graph, Grid, NodeId, OpError, Operands, Storage, Value, Values, evaluate_node,
};

use super::flow::{self, add_dequantized, fake_quant};
use crate::{Context, Pass, PassError};

/// Turns integer operators, quantize-dequantize pairs and fake-quants with constant ranges into the simulated form.
///
/// Their grids are kept, and marked as trained. Quantized inputs and outputs become floats.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Raise;

impl Raise {
    /// The pass.
    pub fn new() -> Self {
        Self
    }
}

impl Pass for Raise {
    fn name(&self) -> &str {
        "raise"
    }

    fn summary(&self) -> &str {
        "Rewrites integer operators and quantize-dequantize pairs as floats between fake-quants"
    }

    fn run(&self, graph: &mut Graph, _: &mut Context) -> Result<(), PassError> {
        let mut raiser = Raiser { old: graph, integers: HashMap::new() };
        let mut raised = graph.rebuilt(|new, id, operands| raiser.node(new, id, operands))?;
        raised.remove_dead();
        *graph = raised;
        Ok(())
    }
}

struct Raiser<'a> {
    old: &'a Graph,
    /// For a raised value, the integers that it was dequantized from.
    integers: HashMap<Value, Value>,
}

impl Raiser<'_> {
    fn node(&mut self, new: &mut Graph, id: NodeId, mut operands: Operands) -> Result<Values, Error> {
        let (old, node) = (self.old, &self.old[id]);
        let (name, one) = (old.value_name(id.value()), |value| Values::from_elem(value, 1));
        let reads_integers = node.present_operands().any(|operand| old.ty(operand).elem.is_quantized());
        let first = operands.first().copied().flatten();
        let raised = match (node.ty().elem.grid(), first) {
            (Some(grid), _) if node.is::<Input>() => {
                let input = new.add_input(name, node.ty().with_elem(ElemType::F32))?;
                self.round(new, name, input, grid)?
            }
            (Some(grid), Some(x)) if node.is::<Quantize>() || node.is::<Requantize>() => {
                let x = cast(new, name, x, &ElemType::F32)?;
                self.round(new, name, x, grid)?
            }
            (None, Some(x)) if node.is::<Dequantize>() => cast(new, name, x, &node.ty().elem)?,
            (None, _) if node.is::<BlockMatMul>() => {
                new.insert(node.with_operands(operands).with_op(MatMul::new(true)))?.value()
            }
            (None, Some(x)) if node.is::<FakeQuant>() => return self.fake_quant(new, id, x, operands),
            (grid, _) if reads_integers && flow::computes(old, id) => {
                if let Some(slot) = flow::bias_slot(old, id).filter(|&slot| node.operand(slot).is_some()) {
                    operands[slot] = Some(self.bias(new, id, slot)?);
                }
                let result = new.insert(node.with_operands(operands))?.value();
                grid.map_or(Ok(result), |grid| self.round(new, name, result, grid))?
            }
            _ if flow::moves(old, id) => return new.copy_node(old, id, operands),
            _ => return self.copy_on_integers(new, id, operands),
        };
        Ok(one(raised))
    }

    fn round(&mut self, new: &mut Graph, name: &str, x: Value, grid: &Grid) -> Result<Value, Error> {
        match new.constant(x).map(|tensor| tensor.converted(grid.clone())) {
            Some(integers) => add_dequantized(new, name, integers.map_err(|cause| cause.at(name))?),
            None => new.add(&format!("{name}.fq"), fake_quant(grid.clone(), false), &[x]),
        }
    }

    fn fake_quant(&mut self, new: &mut Graph, id: NodeId, x: Value, operands: Operands) -> Result<Values, Error> {
        let (node, known) = (&self.old[id], |slot: usize| new.known(operands.get(slot).copied()??));
        let Some(op) = node.op_as::<FakeQuant>().filter(|op| !op.movable) else {
            return new.copy_node(self.old, id, operands);
        };
        let grid = match (&op.grid, known(1).zip(known(2))) {
            (Some(grid), _) => grid.clone(),
            (None, Some((min, max))) => {
                op.grid_for(&min.to_f32(), &max.to_f32()).map_err(|cause| cause.at(node.name()))?
            }
            (None, None) => return new.copy_node(self.old, id, operands),
        };
        // The node's own rounding decides a weight's integers, since TensorFlow's differs at ties.
        let x = match new.constant(x) {
            Some(tensor) => {
                let rounded =
                    evaluate_node(node, &[Some(tensor), known(1), known(2)][..operands.len()], new.rounding())?;
                new.add_constant(node.name(), rounded[0].clone())
            }
            None => x,
        };
        let x = cast(new, node.name(), x, &ElemType::F32)?;
        let rounded = self.round(new, node.name().trim_end_matches(".fq"), x, &grid)?;
        Ok(Values::from_elem(cast(new, node.name(), rounded, &node.ty().elem)?, 1))
    }

    /// An integer bias, on the grid that its node's data and weights imply.
    fn bias(&self, new: &mut Graph, id: NodeId, slot: usize) -> Result<Value, Error> {
        let (old, node) = (self.old, &self.old[id]);
        let grid = |slot: usize| old.ty(node.operand(slot)?).elem.grid();
        let bias = node.operand(slot).and_then(|bias| Some((old.value_name(bias), old.constant(bias)?)));
        let (Some(data), Some(weights), Some((name, bias))) = (grid(0), grid(slot - 1), bias) else {
            return Err(OpError::Unsupported("an integer bias that is not a constant".into()).at(node.name()));
        };
        let granularity = if weights.is_per_tensor() { Granularity::Tensor } else { Granularity::Axis(0) };
        let scales = weights.scales().iter().map(|scale| scale * data.scale()).collect();
        let integers = Grid::new(Storage::I32, granularity, scales, vec![0]).and_then(|grid| bias.with_elem(grid));
        add_dequantized(new, name, integers.map_err(|cause| cause.at(node.name()))?)
    }

    /// Copies a node that has no float form, with its quantized operands and results as they were.
    fn copy_on_integers(&mut self, new: &mut Graph, id: NodeId, mut operands: Operands) -> Result<Values, Error> {
        let (old, node) = (self.old, &self.old[id]);
        for (operand, source) in operands.iter_mut().flatten().zip(node.present_operands()) {
            if old.ty(source).elem.is_quantized() {
                let name = old.value_name(source);
                *operand = match self.integers.get(operand) {
                    Some(&integers) => integers,
                    None => new.add_as(name, Quantize, &[*operand], old.ty(source).elem.clone())?,
                };
            }
        }
        let mut results = match node.op_as::<Constant>().map(Constant::tensor).cloned() {
            Some(tensor) => Values::from_elem(new.add_constant(old.value_name(id.value()), tensor), 1),
            None => new.copy_node(old, id, operands)?,
        };
        for result in &mut results {
            if new.ty(*result).elem.is_quantized() {
                let real = new.add(&format!("{}.real", new.value_name(*result)), Dequantize, &[*result])?;
                self.integers.insert(real, std::mem::replace(result, real));
            }
        }
        Ok(results)
    }
}

fn cast(graph: &mut Graph, name: &str, x: Value, elem: &ElemType) -> Result<Value, Error> {
    if graph.ty(x).elem == *elem { Ok(x) } else { graph.add_as(name, Cast, &[x], elem.clone()) }
}
