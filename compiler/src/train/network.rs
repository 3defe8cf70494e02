//! A simulated model with its weights, biases and ranges as variables, and the way back.

use std::collections::HashMap;

use qcc_ir::ops::{Dequantize, FakeQuant};
use qcc_ir::{Builder, ElemType, Error, Graph, Grid, NodeId, OperandRole, Tensor, Value, Values, interpret};

use super::copy::{Copied, copy};
use super::options::{CustomFakeQuant, Ranges};
use super::range::Range;

/// What the name of every node that belongs to a fake-quant holds.
pub(super) const FAKE_QUANT_MARK: &str = ".fq";

/// How far from its integer a weight may start, in steps: just short of rounding to the next.
const STARTING_REACH: f32 = 0.45;

/// The step that a float tensor is taken to have, as a share of its root mean square. An 8-bit grid has about this.
const FLOAT_STEP: f32 = 1.0 / 40.0;

pub(super) struct Variable {
    pub name: String,
    pub start: Tensor,
    pub update: Update,
}

/// How a variable moves. A unit is its move at a learning rate of 1.
pub(super) enum Update {
    /// By a sum. The units broadcast to the variable.
    Shifted { units: Tensor },
    /// By a factor, so that it keeps its sign.
    Scaled { unit: f32 },
    /// Not by its gradient.
    Averaged,
}

enum Site {
    /// A float constant that is a weight or a bias.
    Float(usize),
    /// `dequantize(constant)`: a variable, and its range.
    Weights(usize, Range),
    /// A fake-quant, with the position of its range among the shared ones.
    Activation(usize),
}

pub(super) struct Network<'a> {
    pub graph: &'a Graph,
    pub variables: Vec<Variable>,
    sites: HashMap<NodeId, Site>,
    /// The ranges of activations. Those that start on one grid stay on one, as a concat's operands must.
    shared: Vec<Range>,
    averages: bool,
    custom: Option<&'a CustomFakeQuant>,
}

fn root_mean_square(tensor: &Tensor) -> f32 {
    let values = tensor.to_f32();
    (values.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() / values.len().max(1) as f64).sqrt() as f32
}

fn marked(name: &str) -> String {
    if name.contains(FAKE_QUANT_MARK) { name.to_owned() } else { format!("{name}{FAKE_QUANT_MARK}") }
}

impl<'a> Network<'a> {
    /// `float` is the model before it was simulated as `graph`.
    pub fn new(graph: &'a Graph, float: &Graph, ranges: Ranges, custom: Option<&'a CustomFakeQuant>) -> Self {
        let averages = ranges == Ranges::Averaged;
        let mut network =
            Self { graph, variables: Vec::new(), sites: HashMap::new(), shared: Vec::new(), averages, custom };
        let mut unrounded = HashMap::<_, Vec<_>>::new();
        for value in float.live_order().into_iter().map(NodeId::value) {
            let tensor = float.constant(value).filter(|tensor| *tensor.elem() == ElemType::F32);
            unrounded.entry(float.value_name(value)).or_default().extend(tensor);
        }
        let mut positions = HashMap::new();
        for id in graph.live_order() {
            network.add_layer(id, &unrounded, ranges != Ranges::Fixed);
            let Some((op, grid)) = graph[id].op_as::<FakeQuant>().and_then(|op| Some((op, op.grid.as_ref()?))) else {
                continue;
            };
            let moves = op.movable && ranges != Ranges::Fixed && grid.is_per_tensor();
            let position = *positions.entry((moves, format!("{grid:?}"))).or_insert_with(|| {
                let moving = || Range::moving(grid, &marked(graph[id].name()), averages, &mut network.variables);
                network.shared.push(moves.then(moving).unwrap_or_else(|| Range::fixed(grid)));
                network.shared.len() - 1
            });
            network.sites.insert(id, Site::Activation(position));
        }
        network
    }

    /// Makes variables of the node's weights and bias, if they are constants that are not variables yet.
    fn add_layer(&mut self, id: NodeId, unrounded: &HashMap<&str, Vec<&Tensor>>, learns_ranges: bool) {
        let (graph, mut step_share, mut size) = (self.graph, FLOAT_STEP, 0.0);
        for (slot, value) in graph[id].operands().iter().enumerate().filter_map(|(slot, value)| Some((slot, (*value)?)))
        {
            let role = graph[id].op().operand_role(slot, graph.ty(value));
            let is_parameter = matches!(role, OperandRole::Weight { .. } | OperandRole::Bias);
            if !is_parameter || graph.ty(value).elem != ElemType::F32 || self.sites.contains_key(&value.node()) {
                continue;
            }
            let source = graph[value.node()].operand(0).filter(|_| graph[value.node()].is::<Dequantize>());
            let Some(stored) = graph.constant(source.unwrap_or(value)) else { continue };
            let (name, index) = (graph.value_name(source.unwrap_or(value)).to_owned(), self.variables.len());
            size = root_mean_square(stored).max(size);
            let Some(grid) = stored.elem().grid().filter(|_| role != OperandRole::Bias) else {
                // A bias moves by as large a share of itself as its layer's weights do.
                let start = Tensor::from_vec(stored.shape(), stored.to_f32().into_owned());
                self.variables.push(Variable {
                    name,
                    start,
                    update: Update::Shifted { units: Tensor::scalar(size * step_share) },
                });
                self.sites.insert(value.node(), Site::Float(index));
                continue;
            };
            let original = unrounded.get(&*name).and_then(|all| all.iter().find(|all| all.shape() == stored.shape()));
            let steps = steps(grid, stored.shape());
            step_share = (root_mean_square(&steps) / size).min(1.0);
            let start = start_within_reach(stored, original.copied(), &steps);
            let per_channel = Range::fixed(grid).spread_shape(stored.shape());
            let fits = per_channel.iter().product::<usize>() == grid.scales().len();
            let units = if fits { Tensor::from_vec(&per_channel, grid.scales().to_vec()) } else { steps };
            self.variables.push(Variable { name: name.clone(), start, update: Update::Shifted { units } });
            let range = match original {
                Some(_) if learns_ranges => Range::moving(grid, &marked(&name), false, &mut self.variables),
                _ => Range::fixed(grid),
            };
            self.sites.insert(value.node(), Site::Weights(index, range));
        }
    }

    /// Adds the model to `target`, with or without its fake-quants. `variables` holds a value for each variable; those
    /// of averaged ranges are replaced by their next values.
    pub fn forward(
        &self,
        target: &mut Graph,
        inputs: &[Value],
        variables: &mut [Value],
        quantizes: bool,
    ) -> Result<Copied, Error> {
        let mut observed = vec![Vec::new(); self.shared.len()];
        let copied = copy(target, self.graph, inputs, "", |target, id, operands| {
            let (x, range, is_weight) = match (self.sites.get(&id), operands.first().copied().flatten()) {
                (Some(&Site::Float(variable)), _) => return Ok(Some(variables[variable])),
                (Some(Site::Weights(variable, range)), _) => (variables[*variable], range, true),
                (Some(&Site::Activation(position)), Some(x)) => {
                    observed[position].push(x);
                    (x, &self.shared[position], false)
                }
                _ => return Ok(None),
            };
            let name = self.graph[id].name();
            let rounded =
                || range.apply(&Builder::new(target, marked(name)), (name, is_weight, x), variables, self.custom);
            quantizes.then(rounded).unwrap_or(Ok(x)).map(Some)
        })?;
        for (range, tensors) in self.shared.iter().zip(observed).filter(|_| self.averages) {
            let name = format!("{}/range", marked(target.value_name(tensors[0])));
            range.average(&Builder::new(target, name), &tensors, variables)?;
        }
        Ok(copied)
    }

    /// The simulated model with these values of the variables, and every grid fixed.
    pub fn frozen(&self, variables: &[Tensor]) -> Result<Graph, Error> {
        self.graph
            .rebuilt(|new, id, operands| {
                let node = &self.graph[id];
                let grid = |range: &Range| range.frozen(variables).map_err(|cause| cause.at(node.name()));
                let value = match self.sites.get(&id) {
                    None => return new.copy_node(self.graph, id, operands),
                    Some(&Site::Float(variable)) => {
                        new.add_constant(&self.variables[variable].name, variables[variable].clone())
                    }
                    Some(Site::Weights(variable, range)) => {
                        let weights = self.rounded(node.name(), *variable, range, variables)?;
                        let integers = weights.converted(grid(range)?).map_err(|cause| cause.at(node.name()))?;
                        let integers = new.add_constant(&self.variables[*variable].name, integers);
                        new.insert(node.with_operands([integers]))?.value()
                    }
                    Some(&Site::Activation(position)) => new
                        .insert(node.with_operands(operands).with_op(FakeQuant::fixed(grid(&self.shared[position])?)))?
                        .value(),
                };
                Ok(Values::from_elem(value, 1))
            })
            .map(|mut graph| {
                graph.remove_dead();
                graph
            })
    }

    /// The weights as training last saw them.
    fn rounded(&self, name: &str, variable: usize, range: &Range, variables: &[Tensor]) -> Result<Tensor, Error> {
        if self.custom.is_none() {
            return Ok(variables[variable].clone());
        }
        let mut graph = Graph::new();
        let builder = Builder::new(&mut graph, name);
        let values: Vec<_> = variables.iter().map(|tensor| builder.constant(tensor.clone())).collect();
        let rounded = range.apply(&builder, (name, true, values[variable]), &values, self.custom)?;
        graph.add_output(name, rounded);
        Ok(interpret(&graph, &[])?.remove(0))
    }
}

/// The scale of each element.
fn steps(grid: &Grid, shape: &[usize]) -> Tensor {
    let mut steps = vec![0.0; shape.iter().product()];
    grid.for_each_run(shape, |run, index| steps[run].fill(grid.scales()[index]));
    Tensor::from_vec(shape, steps)
}

/// The floats nearest to `original` that still round to `integers`. Training then starts from the repaired model, yet
/// knows which weights are close to their next integer.
fn start_within_reach(integers: &Tensor, original: Option<&Tensor>, steps: &Tensor) -> Tensor {
    let (rounded, original) = (integers.to_f32(), original.unwrap_or(integers).to_f32());
    let nearest = |((rounded, original), step): ((&f32, &f32), &f32)| {
        original.max(rounded - STARTING_REACH * step).min(rounded + STARTING_REACH * step)
    };
    Tensor::from_vec(
        integers.shape(),
        rounded.iter().zip(original.iter()).zip(steps.to_f32().iter()).map(nearest).collect(),
    )
}
