//! The optimizers and the schedule. Updates are nodes, so they run where the gradients are.

use qcc_ir::ops::{ReduceKind, UnaryKind};
use qcc_ir::{Builder, Error, Value};

use super::network::Update;
use super::options::{Optimizer, Schedule, Settings};

const MOMENTUM: f32 = 0.9;
const SQUARE_DECAY: f32 = 0.999;
/// Only keeps a gradient of 0 from being divided by 0.
const EPSILON: f32 = 1e-16;

impl Optimizer {
    /// How many running averages it keeps for each variable.
    pub(super) fn moments(self) -> usize {
        match self {
            Self::Adam => 2,
            Self::Sgd => 1,
        }
    }

    /// The next value of `variable`. `moments` are replaced by their next values.
    pub(super) fn update(
        self,
        b: &Builder<'_>,
        update: &Update,
        [variable, gradient, rate]: [Value; 3],
        moments: &mut [Value],
    ) -> Result<Value, Error> {
        // A scaled variable is the exponential of what is really trained.
        let gradient = if let Update::Scaled { .. } = update { b.mul(gradient, variable)? } else { gradient };
        let average = |old, new, decay: f32| b.add(b.mul(old, decay)?, b.mul(new, 1.0 - decay)?);
        let over_root = |x, square| b.div(x, b.add(b.unary(UnaryKind::Sqrt, square)?, EPSILON)?);
        let square = b.unary(UnaryKind::Square, gradient)?;
        let direction = match self {
            Self::Adam => {
                moments[0] = average(moments[0], gradient, MOMENTUM)?;
                moments[1] = average(moments[1], square, SQUARE_DECAY)?;
                over_root(moments[0], moments[1])?
            }
            Self::Sgd => {
                moments[0] =
                    average(moments[0], over_root(gradient, b.reduce_all(ReduceKind::Mean, square)?)?, MOMENTUM)?;
                moments[0]
            }
        };
        match update {
            Update::Shifted { units } => b.sub(variable, b.mul(direction, b.mul(rate, b.constant(units.clone()))?)?),
            Update::Scaled { unit } => {
                b.mul(variable, b.unary(UnaryKind::Exp, b.mul(direction, b.mul(rate, -unit)?)?)?)
            }
            Update::Averaged => Ok(variable),
        }
    }
}

/// The factor on the update of `step`, out of `steps`.
pub(super) fn rate(settings: &Settings, step: usize, steps: usize) -> f32 {
    let share = match settings.schedule {
        Schedule::Cosine => 0.5 + 0.5 * (std::f64::consts::PI * step as f64 / steps as f64).cos(),
        Schedule::Constant => 1.0,
    };
    // Averages that start at 0 are too small at first.
    let filled = |decay: f32| 1.0 - f64::from(decay).powf(step as f64 + 1.0);
    let correction =
        if settings.optimizer == Optimizer::Adam { filled(SQUARE_DECAY).sqrt() / filled(MOMENTUM) } else { 1.0 };
    (f64::from(settings.learning_rate) * share * correction) as f32
}
