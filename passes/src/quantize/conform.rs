//! Making what a model already has obey the target's rules.

use qcc_ir::ops::{Clip, Dequantize, FakeQuant};
use qcc_ir::{Clamp, Granularity, Graph, Grid, NewNode, NodeId, OpError, OperandRole, Storage, Tensor, Use};

use super::config::{Config, power_of_two_above};
use super::flow;
use super::weights::ranges_along;
use crate::{Context, Pass, PassError};

/// Splits off activations that the target cannot fuse, and checks trained grids against its rules.
///
/// A change of sign loses nothing, and is made at once. Any other breach is refused by name or, if the
/// [`Config`] allows, the grid is moved and the loss reported. It expects the form that [`Raise`](super::Raise) leaves.
#[derive(Clone, Debug, Default)]
pub struct Conform(Config);

impl Pass for Conform {
    fn name(&self) -> &str {
        "conform"
    }

    fn summary(&self) -> &str {
        "Checks trained grids and fused activations against the target's rules"
    }

    fn run(&self, graph: &mut Graph, context: &mut Context) -> Result<(), PassError> {
        let mut refused = String::new();
        for id in graph.live_order() {
            self.unfuse(graph, id, context)?;
            let Some(grid) = flow::own_grid(graph, id.value()).filter(|_| is_trained(graph, id)).cloned() else {
                continue;
            };
            let name = graph[id].name().to_owned();
            let role = self.role(graph, id);
            let Some(breach) = self.breach(graph, id, &grid, role) else {
                self.settle_sign(graph, id, &grid, role)?;
                continue;
            };
            // qcc chose such widths itself, for another target.
            let is_own_width = grid.storage().bits() > 8 && graph.metadata().contains_key("qcc_version");
            if self.0.move_trained_grids || is_own_width {
                let loss =
                    self.move_grid(graph, id, &grid, role).map_err(|cause| PassError::failed(cause.at(&name)))?;
                context.warn(&name, format!("its trained grid {breach}, so it was moved: {loss}"));
            } else {
                refused += &format!("\n  `{}` {breach}", name.escape_debug());
            }
        }
        graph.remove_dead();
        if refused.is_empty() {
            return Ok(());
        }
        Err(PassError::failed(format!(
            "these trained grids break the target's rules:{refused}\n  help: choose another --target, or allow \
             --move-trained-grids, which reports the loss"
        )))
    }
}

fn integers(graph: &Graph, id: NodeId) -> Option<&Tensor> {
    graph.constant(graph[id].operand(0)?).filter(|_| graph[id].is::<Dequantize>())
}

fn is_trained(graph: &Graph, id: NodeId) -> bool {
    integers(graph, id).is_some() || graph[id].op_as::<FakeQuant>().is_some_and(|op| !op.movable)
}

impl Conform {
    /// The pass, for this configuration.
    pub fn new(config: &Config) -> Self {
        Self(config.clone())
    }

    fn unfuse(&self, graph: &mut Graph, id: NodeId, context: &mut Context) -> Result<(), qcc_ir::Error> {
        let clamp = graph[id].op().fused_clamp().filter(|&clamp| !self.0.rules.fuses(clamp));
        let Some((clamp, plain)) = clamp.zip(graph[id].op().with_fused_clamp(Clamp::NONE)) else { return Ok(()) };
        let (name, result) = (graph[id].name().to_owned(), graph.value_name(id.value()).to_owned());
        let plain = graph.insert(NewNode::shared(&name, plain, graph[id].operands().to_vec()))?;
        let clipped = graph.add(&result, Clip::new(clamp), &[plain.value()])?;
        context.applied(&name, "the target cannot fuse its activation, so that is a node of its own");
        graph.replace(id.value(), clipped)
    }

    /// What the constant is to its readers. Anything else is data.
    fn role(&self, graph: &Graph, id: NodeId) -> OperandRole {
        let roles = graph.uses(id.value()).into_iter().filter_map(|place| match place {
            Use::Operand(reader, slot) if flow::computes(graph, reader) || flow::moves(graph, reader) => {
                Some(graph[reader].op().operand_role(slot, graph[id].ty()))
            }
            _ => None,
        });
        match integers(graph, id) {
            Some(_) => roles.min_by_key(|&role| role == OperandRole::Data).unwrap_or(OperandRole::Index),
            None => OperandRole::Data,
        }
    }

    fn required_grid(&self, graph: &Graph, id: NodeId) -> Option<&Grid> {
        let producer = graph[graph[id].operand(0)?.node()].op().name();
        self.0.rules.fixed_grids.iter().find(|fixed| fixed.0 == producer).map(|fixed| &fixed.1)
    }

    fn breach(&self, graph: &Graph, id: NodeId, grid: &Grid, role: OperandRole) -> Option<String> {
        let (rules, bits) = (&self.0.rules, grid.storage().bits());
        let (widths, symmetric, per_channel) = match role {
            OperandRole::Weight { .. } => (&rules.weight_bits, rules.symmetric_weights, rules.per_channel_weights),
            OperandRole::Data => (&rules.activation_bits, rules.symmetric_activations, true),
            _ => return None,
        };
        let is_centred = grid.with_sign(true).is_ok_and(|signed| signed.zero_points().iter().all(|&point| point == 0));
        Some(if !widths.contains(&bits) {
            format!("has {bits} bits, where the target takes {widths:?}")
        } else if symmetric && !is_centred {
            "is not symmetric".into()
        } else if !per_channel && !grid.is_per_tensor() {
            "has a scale for each channel".into()
        } else if rules.power_of_two_scales && grid.scales().iter().any(|&scale| power_of_two_above(scale) != scale) {
            "has a scale that is not a power of two".into()
        } else {
            format!(
                "is not the {} that the target fixes",
                self.required_grid(graph, id).filter(|fixed| !flow::same_levels(fixed, grid))?
            )
        })
    }

    /// Gives weights signed integers, and activations the target's sign.
    fn settle_sign(&self, graph: &mut Graph, id: NodeId, grid: &Grid, role: OperandRole) -> Result<(), qcc_ir::Error> {
        let signed = role != OperandRole::Data || grid.storage().bits() > 8 || self.0.signed_activations();
        let settled = self.required_grid(graph, id).cloned().or(grid.with_sign(signed).ok());
        let Some(settled) = settled.filter(|settled| settled != grid && role != OperandRole::Index) else {
            return Ok(());
        };
        put_on(graph, id, settled)
    }

    /// Moves to the nearest grid that the rules allow, and says what that loses.
    fn move_grid(&self, graph: &mut Graph, id: NodeId, grid: &Grid, role: OperandRole) -> Result<String, OpError> {
        let (config, settings) = (&self.0, self.0.settings(graph, id));
        let moved = match (role, integers(graph, id)) {
            (OperandRole::Weight { axis }, Some(weights)) => {
                let (storage, axis) =
                    (config.weight_storage(&settings)?.0, axis.filter(|_| config.rules.per_channel_weights));
                config.cover(
                    storage,
                    axis.map_or(Granularity::Tensor, Granularity::Axis),
                    &ranges_along(weights, axis),
                    true,
                )?
            }
            _ => {
                let (storage, symmetric) =
                    (config.activation_storage(&settings, false)?, config.symmetric_activations(&settings));
                let range = integers(graph, id).map_or(grid.range(), |values| ranges_along(values, None)[0]);
                self.required_grid(graph, id)
                    .cloned()
                    .map_or_else(|| config.cover(storage, Granularity::Tensor, &[range], symmetric), Ok)?
            }
        };
        // An activation is taken to use each of its levels equally.
        let levels = || {
            let levels: Vec<_> = (Storage::I16.min().max(grid.storage().min())..=grid.storage().max().min(1 << 16))
                .map(|q| grid.dequantize(q))
                .collect();
            Tensor::vector(levels)
        };
        let before = integers(graph, id).cloned().unwrap_or_else(levels);
        let after = before.converted(moved.clone())?;
        let (signal, noise) = before
            .to_f64()
            .iter()
            .zip(after.to_f64())
            .fold((0.0, 0.0), |(signal, noise), (a, b)| (signal + a * a, noise + (a - b) * (a - b)));
        put_on(graph, id, moved).map_err(|error| error.cause().clone())?;
        Ok(if noise > 0.0 {
            format!("its values keep an SQNR of {:.1} dB", 10.0 * f64::log10(signal / noise))
        } else {
            "no value changes".into()
        })
    }
}

fn put_on(graph: &mut Graph, id: NodeId, grid: Grid) -> Result<(), qcc_ir::Error> {
    let Some((source, tensor)) = graph[id].operand(0).zip(integers(graph, id)) else {
        return flow::regrid(graph, id, grid, false).map(drop);
    };
    let name = graph.value_name(source).to_owned();
    let moved = tensor.converted(grid).map_err(|cause| cause.at(&name))?;
    let real = flow::add_dequantized(graph, &name, moved)?;
    graph.replace(id.value(), real)
}
