//! Grids and weights that a target's rules allow.

use qcc_ir::{ElemType, Granularity, Grid, Rounding, Storage, Tensor, Value};

use super::builder::Builder;

impl Builder<'_> {
    /// Mostly 8, and otherwise any width that is allowed.
    fn bits(&mut self, allowed: &[u8]) -> Option<u8> {
        let usual: Vec<_> = allowed.iter().copied().filter(|bits| [4, 8, 16].contains(bits)).collect();
        if allowed.contains(&8) && !self.chance(5) {
            return Some(8);
        }
        self.rng.choice(if usual.is_empty() { allowed } else { &usual }).copied()
    }

    fn grid(&self, storage: Storage, layout: Granularity, ranges: &[(f32, f32)], symmetric: bool) -> Option<Grid> {
        let grid = Grid::covering(storage, layout, ranges, symmetric).ok()?;
        if !self.rules.power_of_two_scales && self.rules.rounding != Rounding::Shift {
            return Some(grid);
        }
        const EXPONENT: u32 = 0xff80_0000;
        let scales = grid.scales().iter().map(|scale| f32::from_bits((scale * 1.5).to_bits() & EXPONENT)).collect();
        Grid::new(storage, layout, scales, grid.zero_points().to_vec()).ok()
    }

    /// A grid for a range. It usually has the storage of `beside`, and always if widths may not mix.
    pub fn activation_grid(&mut self, min: f32, max: f32, beside: Option<Value>) -> Option<Grid> {
        let rules = self.rules;
        let storage = match beside.and_then(|value| self.elem(value).grid().map(Grid::storage)) {
            Some(storage) if !rules.mixed_widths || !self.chance(6) => storage,
            _ => {
                let bits = self.bits(&rules.activation_bits)?;
                Storage::new(bits, bits > 8 || rules.signed_activations.unwrap_or_else(|| self.chance(3)), false)
                    .ok()?
            }
        };
        let symmetric = rules.symmetric_activations || self.chance(5);
        self.grid(storage, Granularity::Tensor, &[(min, max)], symmetric)
    }

    /// Weights of `shape` for `x`, with output channels along `axis`, and often a bias.
    pub fn parameters(&mut self, x: Value, shape: &[usize], axis: usize) -> Option<Vec<Value>> {
        let channels = shape[axis];
        let size = 2.0 / ((shape.iter().product::<usize>() / channels) as f32).sqrt();
        let (weights, bias) = match self.elem(x).grid() {
            Some(data) => {
                let weights = self.integer_weights(shape, axis, size)?;
                let reach = i32::from(data.storage().bits() + weights.elem().grid()?.storage().bits()) - 5;
                let reach = 1 << reach.clamp(1, 24);
                (weights, Tensor::vector((0..channels).map(|_| self.rng.i32(-reach..reach)).collect()))
            }
            None => {
                let values = self.seeded(ElemType::F32, shape)?.to_f32().iter().map(|weight| weight * size).collect();
                (Tensor::from_vec(shape, values), self.seeded(ElemType::F32, &[channels])?)
            }
        };
        let mut operands = vec![x, self.constant(weights)];
        if !self.chance(4) {
            operands.push(self.constant(bias));
        }
        Some(operands)
    }

    fn integer_weights(&mut self, shape: &[usize], axis: usize, size: f32) -> Option<Tensor> {
        let rules = self.rules;
        let symmetric = rules.symmetric_weights || rules.required_limit.is_some() || !self.chance(4);
        let storage = Storage::new(self.bits(&rules.weight_bits)?, symmetric, symmetric).ok()?;
        let per_channel = rules.per_channel_weights && !self.chance(4);
        let (layout, count) =
            if per_channel { (Granularity::Axis(axis), shape[axis]) } else { (Granularity::Tensor, 1) };
        let ranges: Vec<_> =
            (0..count).map(|_| (-size * (0.4 + self.rng.f32()), size * (0.4 + self.rng.f32()))).collect();
        let weights = self.seeded(self.grid(storage, layout, &ranges, symmetric)?.into(), shape)?;
        let Some(limit) = rules.required_limit else { return Some(weights) };
        let largest = i64::from(limit.limit) / limit.size.max(1) as i64;
        let limited: Vec<_> = weights.to_i64().into_iter().map(|weight| weight.clamp(-largest, largest)).collect();
        Tensor::from_i64(weights.elem().clone(), shape, &limited).ok()
    }
}
