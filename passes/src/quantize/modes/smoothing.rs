//! Moves outliers from a layer's input into its weights: each channel is divided by what its weights are multiplied by.

use ndarray::{Array1, Array2, Axis};
use qcc_ir::ops::{Binary, LayerNorm};
use qcc_ir::{Error, Graph, NewNode, OpError, Tensor, Value};

use super::layers::Layer;
use super::noise::Trial;
use super::rounding::Format;

/// This share of the mean is added to each channel's energy, so that one that was quiet in calibration is not blown up.
const DAMPING: f32 = 0.05;

/// A smaller gain in decibels may be chance.
const LEAST_GAIN: f32 = 0.2;

/// Each channel's mean square, with every row scaled to the same size, as it is by a grid of its own.
pub(super) fn typical_energies(rows: &Array2<f32>) -> Array1<f32> {
    let mut energies = Array1::zeros(rows.ncols());
    for row in rows.rows() {
        let peak = row.fold(0.0, |peak: f32, x| peak.max(x.abs()));
        let squares = row.mapv(|x| (x / peak).powi(2));
        energies.scaled_add(1.0 / squares.sum(), &squares);
    }
    energies
}

/// The factors that give each channel's input and weights equal `energies`, if the trial shows that they help, and the
/// signal-to-noise ratio that results.
pub(super) fn choose(
    graph: &Graph,
    layers: &[Layer],
    energies: Array1<f32>,
    trial: &Trial,
    format: Format,
) -> Result<(Option<Vec<f32>>, f32), OpError> {
    let plain = trial.decibels(format, None)?;
    // Weights that something else reads would have to be stored twice.
    if layers.iter().any(|layer| graph.only_use(layer.source).is_none()) {
        return Ok((None, plain));
    }
    let mut weights = Array1::zeros(energies.len());
    layers.iter().for_each(|layer| weights += &layer.weights().mapv(|weight| weight * weight).sum_axis(Axis(0)));
    let damped = |energies: Array1<f32>| &energies / energies.mean().unwrap_or(1.0) + DAMPING;
    let factors = (damped(energies) / damped(weights)).mapv(|ratio| ratio.sqrt().sqrt()).to_vec();
    if !factors.iter().all(|factor| factor.is_normal()) {
        return Ok((None, plain));
    }
    let smoothed = trial.decibels(format, Some(&factors))?;
    Ok(if smoothed > plain + LEAST_GAIN { (Some(factors), smoothed) } else { (None, plain) })
}

/// Whether [`divided`] costs no extra operator.
pub(super) fn folds(graph: &Graph, input: Value) -> bool {
    let node = &graph[input.node()];
    node.is::<LayerNorm>() && node.present_operands().skip(1).all(|parameter| graph.constant(parameter).is_some())
}

/// Adds `input / factors`. A norm takes them into its gamma and beta; its other readers keep the old one.
pub(super) fn divided(graph: &mut Graph, input: Value, factors: &[f32]) -> Result<Value, Error> {
    let (node, name) = (graph[input.node()].clone(), &format!("{}/smoothed", graph.value_name(input)));
    let folds = folds(graph, input);
    let mut quotient = |parameter: Option<Value>| {
        let values = parameter.and_then(|value| graph.constant(value)).map(|tensor| tensor.to_f32().into_owned());
        let values = values.unwrap_or(vec![1.0; factors.len()]).into_iter().zip(factors).map(|(x, factor)| x / factor);
        graph.add_constant(name, Tensor::vector(values.collect()))
    };
    let new = if folds {
        let operands =
            [node.operand(0), Some(quotient(node.operand(1))), node.operand(2).map(|beta| quotient(Some(beta)))];
        NewNode::shared(name, node.shared_op(), operands)
    } else {
        NewNode::new(name, Binary::MUL, [input, quotient(None)])
    };
    Ok(graph.insert(new)?.value())
}
