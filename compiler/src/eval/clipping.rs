//! Whether the data lies in the range that the model's inputs were calibrated for.

use qcc_ir::{Graph, Grid, Role, Tensor, Use, Value};
use serde::{Deserialize, Serialize};

use crate::text::significant;
use qcc_ir::diagnostic::quoted;

/// Calibration clips a few outliers on purpose.
const NOTABLE_SHARE: f64 = 0.01;
/// Data that spans less of the grid than this has lost more than four bits.
const NARROW_SHARE: f32 = 0.05;

/// The values that one quantized input has been given.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct InputRange {
    pub input: usize,
    /// The ends of its grid, and the step between points.
    ends: (f32, f32),
    step: f32,
    seen: Seen,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Seen {
    values: usize,
    clipped: usize,
    min: f32,
    max: f32,
}

const NOTHING: Seen = Seen { values: 0, clipped: 0, min: f32::INFINITY, max: f32::NEG_INFINITY };

/// The grid that `value` is on, or is put on as soon as it has been moved.
fn first_grid(graph: &Graph, value: Value) -> Option<Grid> {
    let mut pending = vec![value];
    while let Some(value) = pending.pop() {
        let fake = graph.producer::<qcc_ir::ops::FakeQuant>(value).and_then(|fake| fake.grid.as_ref());
        if let Some(grid) = graph.ty(value).elem.grid().or(fake) {
            return grid.is_per_tensor().then(|| grid.clone());
        }
        let readers = graph.uses(value).into_iter().filter_map(|place| match place {
            Use::Operand(reader, 0) => Some(reader),
            _ => None,
        });
        let passes_on = |role| matches!(role, Role::MovesValues | Role::Converts);
        pending.extend(readers.filter(|&reader| passes_on(graph[reader].op().role())).map(|reader| reader.value()));
    }
    None
}

impl InputRange {
    pub fn of_inputs(graph: &Graph) -> Vec<Self> {
        let range = |(input, &value)| {
            let grid = first_grid(graph, value)?;
            Some(Self { input, ends: grid.range(), step: grid.scale(), seen: NOTHING })
        };
        graph.inputs().iter().enumerate().filter_map(range).collect()
    }

    /// Looks at an input's real values.
    pub fn measure(&self, tensor: &Tensor) -> Seen {
        let ((low, high), half_step) = (self.ends, self.step / 2.0);
        tensor.to_f32().iter().fold(Seen { values: tensor.len(), ..NOTHING }, |seen, &value| Seen {
            clipped: seen.clipped + usize::from(value < low - half_step || value > high + half_step),
            min: seen.min.min(value),
            max: seen.max.max(value),
            ..seen
        })
    }

    pub fn add(&mut self, other: Seen) {
        let Seen { values, clipped, min, max } = self.seen;
        let (min, max) = (min.min(other.min), max.max(other.max));
        self.seen = Seen { values: values + other.values, clipped: clipped + other.clipped, min, max };
    }

    pub fn merge(&mut self, other: &Self) {
        self.add(other.seen);
    }

    pub fn clipped_percent(&self) -> f64 {
        100.0 * self.seen.clipped as f64 / self.seen.values.max(1) as f64
    }

    pub fn warning(&self, name: &str) -> Option<String> {
        let ((low, high), Seen { min, max, .. }) = (self.ends, self.seen);
        let problem = if self.clipped_percent() > 100.0 * NOTABLE_SHARE {
            format!("{:.1}% of the values of input {} are clipped", self.clipped_percent(), quoted(name))
        } else if min < max && max.max(0.0) - min.min(0.0) < NARROW_SHARE * (high - low) {
            format!("input {} uses little of its range", quoted(name))
        } else {
            return None;
        };
        let [low, high, min, max] = [low, high, min, max].map(|value| significant(value.into()));
        Some(format!(
            "{problem}: the data spans {min} to {max}, and the model was calibrated for {low} to {high}; \
             prepare both sets in the same way"
        ))
    }
}
